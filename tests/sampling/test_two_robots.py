"""The example that mixes two real robots: a humanoid in LeRobot's format, and PushT in zarr."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest

import garage_batches as gb

pytestmark = pytest.mark.filterwarnings(
    "ignore::garage_batches.DataWarning", "ignore:This DataLoader will create"
)


@pytest.fixture
def example(monkeypatch):
    for name in ("torch", "av", "pyarrow", "PIL", "zarr"):
        pytest.importorskip(name)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("two_robots")


@pytest.fixture
def paths(real_data):
    return [real_data / "lerobot/v20-gr00t", real_data / "zarr/pusht-v2"]


def test_each_robots_batches_are_its_own_relative_chunks(example, paths):
    robots = [example.robot(path, seed=0) for path in paths]
    draw = gb.Mixture([robot[0] for robot in robots], [1, 1], seed=0).draw(4)
    seen = draw.batch.observations
    for row, camera, joints in ((0, "images.ego_view", 44), (3, "img", 2)):
        runs = gb.train_val_split(gb.Dataset(paths[row // 2]), 0.2, seed=0, lazy=True)[0]
        states, actions = runs.observations["state"], runs.actions
        stops = np.repeat(np.cumsum(runs.lengths), runs.lengths)
        slots = np.arange(len(states))[:, None] + np.arange(8)
        chunks = actions[np.minimum(slots, stops[:, None] - 1)] - states[:, None, :joints]
        real = chunks[slots < stops[:, None]].astype(float)
        spread = np.where(real.std(0) > 0, real.std(0), 1)
        step = runs.lengths[: draw.runs[row]].sum() + draw.steps[row]
        expected = (chunks[step] - real.mean(0)) / spread
        np.testing.assert_allclose(draw.batch.actions[row, :, :joints], expected, atol=1e-4)
        assert not draw.batch.actions[row, :, joints:].any()
        assert seen["joints"][row].sum() == joints
        state = robots[row // 2][2].invert({"state": seen["state"][row, 0, : states.shape[1]]})
        np.testing.assert_allclose(state["state"], states[step], atol=1e-3)
        frame = gb.WindowSampler(runs, offsets={"observations": {camera: [0]}})[step]
        assert np.array_equal(seen["camera"][row], example.resize(frame.observations[camera][0]))


@pytest.mark.slow
def test_the_policy_learns_both_robots(example, paths, capsys):
    example.main(paths, updates=60)
    errors = re.findall(r"errors ([\d.]+), ([\d.]+)", capsys.readouterr().out)
    before, after = np.array(errors, float)
    assert (after < 0.95 * before).all()
