"""Windows of real PushT episodes are the sequences that diffusion policy trains on."""

import numpy as np
import pytest

import garage_batches as gb


def test_windows_follow_diffusion_policys_rule(real_data):
    """16 steps may start 1 before their episode and end 7 after it, and repeat its ends."""
    zarr, path = pytest.importorskip("zarr"), real_data / "zarr/pusht-v2"
    stored = zarr.open_group(str(path), mode="r")
    ends, rows = stored["meta/episode_ends"][:].tolist(), []
    for begin, end in zip([0, *ends], ends, strict=False):
        for first in range(begin - 1, end + 7 - 16 + 1):
            rows.append([min(max(row, begin), end - 1) for row in range(first, first + 16)])
    assert len(rows) == 24644 - 7 * 151

    steps = range(-1, 15)
    with gb.Dataset(path) as dataset:
        sampler = gb.WindowSampler(
            dataset,
            offsets={"observations": {"state": steps}, "actions": steps},
            padding="repeat",
            max_padding=(1, 7),
        )
        windows = sampler[:]
    np.testing.assert_array_equal(windows.observations["state"], stored["data/state"][:][rows])
    np.testing.assert_array_equal(windows.actions, stored["data/action"][:][rows])
    assert (~windows.valids["actions"]).sum() == 151 * (1 + sum(range(8)))
