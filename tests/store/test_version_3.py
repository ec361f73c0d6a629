"""What is unknown, as docs/reference/format.md says that it is stored."""

import numpy as np
import pytest

import garage_batches as gb
from tests.builders import two_episodes
from tests.store.samples import manifest_of, rewrite_manifest

ROWS = np.float32([[0], [1], [10], [11]])


def only_done(**options):
    table = {"observations": ROWS, "actions": ROWS, "rewards": np.ones(4), "done": [0, 1, 0, 1]}
    return gb.read({name: np.asarray(x) for name, x in table.items()}, **options)


def test_runs_have_their_bits_in_a_file(tmp_path):
    gb.save(only_done(), tmp_path)
    manifest = manifest_of(tmp_path)
    flags = np.load(tmp_path / manifest["shards"][0]["name"] / "unknown_flags.0.npy")
    assert (manifest["version"], "unknown" in manifest, flags.tolist()) == (3, False, [17, 17])
    assert gb.load(tmp_path) == only_done()


def test_settled_runs_have_no_bits(tmp_path):
    gb.save(only_done(), tmp_path)
    gb.save(gb.Dataset(tmp_path).with_endings("terminated"), tmp_path)
    assert "unknown_flags" not in manifest_of(tmp_path)["layouts"][0]
    assert gb.load(tmp_path).terminals.tolist() == [False, True] * 2


def test_transitions_have_names_in_the_manifest(tmp_path):
    steps = gb.TransitionSampler(only_done())[:]
    gb.save(steps, tmp_path)
    manifest = manifest_of(tmp_path)
    assert (manifest["version"], manifest["unknown"]) == (3, ["endings", "final_observations"])
    assert "next_observations" not in manifest["layouts"][0]
    assert gb.load(tmp_path) == steps
    for unknown in ([], ["moon"]):
        rewrite_manifest(tmp_path, manifest | {"unknown": unknown})
        with pytest.raises(gb.StorageError, match="damaged"):
            gb.load(tmp_path)


def test_transitions_of_several_steps_are_not_read_as_runs(tmp_path):
    gb.save(gb.n_step(two_episodes(), 3, gamma=0.5), tmp_path)
    with pytest.raises(gb.StorageError, match=r"load\(\)"):
        gb.read(tmp_path)
    with pytest.raises(gb.StorageError, match=r"load\(\)"):
        gb.Dataset(tmp_path)
    assert gb.load(tmp_path).discounts[0] == 0.125
