"""Data sets that other people recorded, against figures taken from them with h5py and numpy."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.cli import main
from tests.builders import MID, TERMINAL, TIMEOUT
from tests.formats.files import endings, read_warned
from tests.formats.test_in_place import assert_same_as_read
from tests.formats.test_metadata import through_every_format

h5py = pytest.importorskip("h5py")

MINARI, DOOR = "minari/door-human-v2", "d4rl/door-v0_demos_clipped.hdf5"
NOISE, ONE_ROW = "d4rl/flow-ring-v0-idm-noise-test.hdf5", "d4rl/flow-ring-v0-idm.hdf5"
NEW, OLD = "d3rlpy/cartpole_v1.1.0.h5", "d3rlpy/cartpole_replay_old.h5"
IMITATION, SB2 = "imitation/cartpole_0_final.npz", "sb2/expert_cartpole.npz"
MISSING = "missing-final-observation"


@pytest.mark.parametrize(
    ("name", "limit", "steps", "terminated", "timed_out", "cut"),
    [
        (MINARI, None, 6729, 0, 25, 0),
        (ONE_ROW, None, 1, 0, 0, 1),
        (NEW, None, 99866, 1448, 134, 0),
        (OLD, None, 100000 - 1240, 1045, 195, 0),
        (IMITATION, 500, 26964, 42, 15, 0),
        (SB2, 500, 49527, 1, 99, 0),
    ],
)
def test_every_step_is_kept(real_data, name, limit, steps, terminated, timed_out, cut):
    batch, _ = read_warned(real_data / name, max_episode_length=limit)
    assert batch.num_steps == steps
    assert list(map(endings(batch).count, (TERMINAL, TIMEOUT, MID))) == [terminated, timed_out, cut]
    if "cartpole" in name:
        assert (batch.rewards == 1).all()
        assert batch.env_spec.action_space.n == 2
    assert batch.evolve() == batch  # passes the constructor's checks


@pytest.mark.parametrize(("name", "steps"), [(IMITATION, 26964), (SB2, 49527)])
def test_complete_episodes_are_not_taken_for_terminations(real_data, name, steps):
    batch, _ = read_warned(real_data / name)
    assert "endings" in batch.unknown and batch.total_rewards.sum() == steps
    assert sum(len(x.actions) for x in gb.minibatches(batch, 4096, seed=0)) == steps
    with pytest.raises(gb.UnknownError, match="max_episode_length"):
        _ = batch.terminals


def test_imitations_terminations_are_the_episodes_that_end_out_of_bounds(real_data):
    batch, _ = read_warned(real_data / IMITATION, max_episode_length=500)
    outside = (np.abs(batch.next_observations[:, [0, 2]]) > [2.4, np.radians(12)]).any(1)
    assert np.array_equal(batch.terminals, outside) and outside.sum() == 42


def test_the_door_demonstrations_agree_across_formats(real_data):
    expected = json.loads((real_data / "expected.json").read_text())
    minari = gb.read(real_data / MINARI)
    flat, _ = read_warned(real_data / DOOR, ends="terminals")
    assert (minari.lengths == flat.lengths).all()
    assert (minari.actions == flat.actions).all()
    for name, batch in ((MINARI, minari), (DOOR, flat)):
        assert batch.total_rewards.sum() == pytest.approx(expected[name]["reward_sum"], rel=1e-12)
    assert minari.env_spec.max_episode_length == 200
    assert minari.env_infos["success"].shape == (6729,)
    assert flat.env_infos["qpos"].shape == (6729, 30)


def test_old_d3rlpy_episodes_end_out_of_bounds_only_at_their_final_observation(real_data):
    batch, _ = read_warned(real_data / OLD)
    outside = (np.abs(batch.next_observations[:, [0, 2]]) > [2.4, np.radians(12)]).any(1)
    assert outside[batch.terminals].all()
    assert not outside[~batch.terminals & ~batch.timeouts].any()


def test_nan_actions_are_refused_or_skipped(real_data):
    with pytest.raises(gb.BatchError, match="and others: 26 in all") as caught:
        gb.read(real_data / NOISE)
    assert (caught.value.field, caught.value.row) == ("actions", 261)
    with h5py.File(real_data / NOISE) as file:
        clean = ~np.isnan(file["actions"][:]).reshape(3, -1).any(1)
    assert len(read_warned(real_data / NOISE, on_invalid="skip")[0]) == clean.sum()


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        (MINARI, {"longer-than-limit": 25}),
        (DOOR, {MISSING: 50, "timeout-carries-on": 25}),
        (NOISE, {MISSING: 3, "nan": 26, "unknown-ending": 3}),
        (ONE_ROW, {MISSING: 1, "unflagged-tail": 1}),
        (NEW, {MISSING: 1582, "ignored-flag": 1448}),
        (OLD, {"late-rewards": 1240}),
        (IMITATION, {"skipped": 0, "unknown-ending": 57}),
        (SB2, {MISSING: 100, "unknown-ending": 100}),
    ],
)
def test_check_finds_the_oddities_and_nothing_else(real_data, capsys, name, counts):
    assert main(["check", "--json", str(real_data / name)]) == (name == NOISE)
    found = {}
    for finding in json.loads(capsys.readouterr().out)["findings"]:
        found[finding["kind"]] = found.get(finding["kind"], 0) + finding["count"]
        if finding["kind"] == "timeout-carries-on":
            assert {place["step"] for place in finding["places"]} == {199}
    assert found == counts


@pytest.mark.parametrize("format", ["dataset", "parquet"])
@pytest.mark.parametrize(("name", "steps"), [(MINARI, 6729), (DOOR, 6729), (SB2, 49527)])
def test_converting_keeps_every_step(real_data, tmp_path, name, steps, format):
    pytest.importorskip("pyarrow")
    assert main(["convert", str(real_data / name), str(tmp_path / "out"), "--to", format]) == 0
    copy = read_warned(tmp_path / "out")[0]
    assert copy.num_steps == steps and copy == read_warned(real_data / name)[0]


def test_the_default_keeps_the_perfect_scores(real_data):
    assert sorted(gb.read(real_data / SB2).total_rewards) == [27] + [500] * 99
    _, warned = read_warned(real_data / SB2, max_episode_length=500, missing_final="drop")
    assert "reward lost is 99 in all" in warned


@pytest.mark.parametrize("name", [MINARI, DOOR, ONE_ROW, NEW, OLD, IMITATION, SB2])
def test_they_open_in_place_as_they_read(real_data, name):
    assert_same_as_read(real_data / name)


def test_a_robots_table_has_ten_episodes(real_data):
    (path,) = (real_data / "d4rl/guda-physical").glob("*.hdf5")
    for format in (None, "table"):
        batch = gb.read(path, format=format)
        assert batch.lengths.tolist() == [2000] * 10
        assert batch.total_rewards.sum() == pytest.approx(232.7773, abs=1e-4)


def test_the_manuals_recipe_reads_a_csv_file(real_data):
    pytest.importorskip("pandas")
    (path,) = (real_data / "csv/cartpole-arrays").glob("*.csv")
    with pytest.raises(gb.StorageError, match="CSV"):
        gb.read(path)
    manual = (Path(__file__).parents[2] / "docs/reference/formats.md").read_text("utf-8")
    (recipe,) = re.findall(r"```python\n(import pandas.*?)```", manual, re.DOTALL)
    exec(recipe.replace('"steps.csv"', repr(str(path))), names := {"gb": gb, "np": np})
    batch = names["batch"]
    assert (len(batch), batch.num_steps, batch.rewards.sum()) == (100, 2427, 2427)
    assert (batch.actions.sum(), batch.observations.shape) == (1203, (2427, 4))


def test_a_copy_of_a_minari_set_has_its_environment_and_scores(real_data, tmp_path):
    minari = pytest.importorskip("minari")
    source = gb.Dataset(real_data / MINARI)
    path = through_every_format(source, tmp_path)
    ours, theirs = (minari.MinariDataset(x / "data") for x in (path, real_data / MINARI))
    assert ours.env_spec == theirs.env_spec
    assert ours.env_spec.id == "AdroitHandDoor-v1"
    returns = np.array([-45.80706024169922, 2940.578369140625])
    assert minari.get_normalized_score(ours, returns).tolist() == [0, 1]
    assert gb.Dataset(path).metadata == source.metadata
