"""A copy of a real data set equals its source, by our reader and by the format's own."""

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.core.nest import leaves
from garage_batches.testing import assert_batches_equal
from tests.formats.files import reported

h5py = pytest.importorskip("h5py")
pq = pytest.importorskip("pyarrow.parquet")

pytestmark = pytest.mark.filterwarnings("ignore::garage_batches.DataWarning")

SETS = [
    "csv/cartpole-arrays/*.csv",
    "d3rlpy/cartpole_replay_old.h5",
    "d3rlpy/cartpole_v1.1.0.h5",
    "d4rl/door-v0_demos_clipped.hdf5",
    "d4rl/flow-ring-v0-idm.hdf5",
    "d4rl/guda-physical/*.hdf5",
    "episode-npz/ivideogpt-door-lock",
    "imitation/cartpole_0_final.npz",
    "lerobot/derived-v30-image",
    "lerobot/derived-v30-video",
    "lerobot/v20-gr00t",
    "lerobot/v21-cr5-part",
    "lerobot/v30-rerun-novideo",
    "maniskill/ms2-pickcube/*.h5",
    "maniskill/ms3-pickcube/*.h5",
    "minari/door-human-v2",
    "rlds/bridge",
    "robomimic/robosuite-lift/*.hdf5",
    "sb2/expert_cartpole.npz",
    "zarr/pusht-v2",
]
EXTRAS = {"lerobot": "av", "rlds": "google.protobuf", "zarr": "numcodecs"}


def frame_of(path):
    frame = pytest.importorskip("pandas").read_csv(path)
    for key in ("observation", "next_observation"):
        frame[key] = [np.float32(cell.strip("[]").split()) for cell in frame[key]]
    return frame


def sample_of(real_data, name, **options):
    """The ends of the last two runs, and their metadata."""
    pytest.importorskip(EXTRAS.get(name.partition("/")[0], "numpy"))
    (path,) = real_data.glob(name)
    source = frame_of(path) if path.suffix == ".csv" else path
    with gb.Dataset(source, on_invalid="skip", **options) as dataset:
        view = dataset.select(np.arange(len(dataset))[-2:])
        return gb.crop(view, starts=-4), view.metadata


def assert_equal_copy(path, batch, metadata):
    with gb.Dataset(path) as copy:
        assert_batches_equal(copy[:], batch)
        assert (copy.metadata, copy.unknown) == (metadata, batch.unknown)


def assert_parquet_holds(path, batch):
    table = pq.read_table(path)
    lasts, endings = np.cumsum(batch.lengths) - 1, np.array(reported(batch))
    nests = {"observations": batch.observations, "actions": batch.actions}
    nests |= {"env_infos": batch.env_infos, "episode_infos": batch.episode_infos}
    for keys, x in leaves(nests):
        column = table["/".join(key.replace("/", "%2F") for key in keys)].combine_chunks()
        values = (column.flatten() if x.ndim > 1 else column).to_numpy(zero_copy_only=False)
        np.testing.assert_array_equal(values.reshape(x.shape), x)
    rewards = [None] * batch.num_steps if "rewards" in batch.unknown else batch.rewards.tolist()
    assert table["rewards"].to_pylist() == rewards
    for name, ending in (("terminals", "TERMINATED"), ("timeouts", "TIMED_OUT")):
        expected = np.where(np.isin(endings, ["COMPLETE", "UNKNOWN"]), None, endings == ending)
        assert table[name].take(lasts).to_pylist() == expected.tolist()
    missing = batch.episode_infos_by_episode.get("last_observation_missing", lasts < 0)
    for name in (x for x in table.column_names if x.startswith("next_observations")):
        assert np.flatnonzero(table[name].is_null()).tolist() == lasts[missing].tolist()


def assert_d4rl_holds(path, batch):
    with h5py.File(path) as file:
        lasts = np.flatnonzero(file["terminals"][:] | file["timeouts"][:])
        assert np.diff(lasts, prepend=-1).tolist() == batch.lengths.tolist()
        names = ["observations", "actions", "rewards", "terminals"]
        if np.any(batch.episode_infos_by_episode.get("last_observation_missing", False)):
            assert "next_observations" not in file
        else:
            names.append("next_observations")
        for name in names:
            assert np.array_equal(file[name][:], getattr(batch, name))


@pytest.mark.parametrize("name", SETS)
def test_a_copy_equals_its_source(real_data, tmp_path, name):
    batch, metadata = sample_of(real_data, name)
    gb.save(batch, tmp_path / "folder", metadata=metadata)
    assert_equal_copy(tmp_path / "folder", batch, metadata)
    gb.write(batch, path := tmp_path / "a.parquet", format="parquet", metadata=metadata)
    assert_equal_copy(path, batch, metadata)
    assert_parquet_holds(path, batch)
    if isinstance(batch.observations, dict):
        return
    if batch.unknown & {"endings", "rewards"}:
        with pytest.raises(gb.UnknownError):
            gb.write(batch, tmp_path / "a.hdf5", format="d4rl")
        columns = {"rewards": None} if "rewards" in batch.unknown else None
        batch, metadata = sample_of(real_data, name, unknown_ending="timeout", columns=columns)
    gb.write(batch, path := tmp_path / "a.hdf5", format="d4rl", metadata=metadata)
    assert_equal_copy(path, batch, metadata)
    assert_d4rl_holds(path, batch)


def test_the_csv_files_episodes_have_unknown_endings_and_all_fell(real_data):
    frame = frame_of(*real_data.glob(SETS[0]))
    assert reported(gb.read(frame)) == ["UNKNOWN"] * 100
    batch = gb.read(frame, max_episode_length=500)
    fell = (np.abs(np.stack(frame["next_observation"])[:, [0, 2]]) > [2.4, np.radians(12)]).any(1)
    assert (fell.sum(), batch.terminals.tolist()) == (100, fell.tolist())
