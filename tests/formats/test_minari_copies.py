"""A Minari copy of each real data set is that data set, by our reader and by Minari's."""

import numpy as np
import pytest

import garage_batches as gb
from garage_batches.core.nest import leaves

minari = pytest.importorskip("minari")
for module in ("h5py", "pyarrow", "PIL", "av", "zarr", "google_crc32c"):
    pytest.importorskip(module)

pytestmark = pytest.mark.filterwarnings("ignore::garage_batches.DataWarning")

SETTLED = {"unknown_ending": "timeout", "missing_final": "drop"}
NO_REWARDS = SETTLED | {"columns": {"rewards": None}}
# To be quick, three episodes of each are copied, and two sets leave out their large frames.
SETS = {
    "minari/door-human-v2": {},
    "d4rl/door-v0_demos_clipped.hdf5": SETTLED | {"ends": "terminals"},
    "d4rl/guda-physical/10_episodes.hdf5": SETTLED,
    "d3rlpy/cartpole_v1.1.0.h5": SETTLED,
    "d3rlpy/cartpole_replay_old.h5": {},
    "imitation/cartpole_0_final.npz": {"max_episode_length": 500},
    "sb2/expert_cartpole.npz": SETTLED,
    "robomimic/robosuite-lift": NO_REWARDS,
    "maniskill/ms3-pickcube": {},
    "maniskill/ms2-pickcube": NO_REWARDS,
    "rlds/bridge": SETTLED,
    "zarr/pusht-v2": NO_REWARDS,
    "episode-npz/ivideogpt-door-lock": SETTLED,
    "lerobot/derived-v30-video": NO_REWARDS,
    "lerobot/derived-v30-image": NO_REWARDS,
    "lerobot/v30-rerun-novideo": NO_REWARDS,
    "lerobot/v20-gr00t": SETTLED | {"columns": {"observations": "observation.state"}},
    "lerobot/v21-cr5-part": SETTLED
    | {"on_invalid": "skip", "columns": {"observations": "observation.state", "rewards": None}},
}


def assert_same(theirs, ours, rows=slice(None)):
    theirs, ours = dict(leaves(theirs)), dict(leaves(ours))
    assert theirs.keys() == ours.keys()
    for path, x in ours.items():
        y = np.asarray(theirs[path])[rows]
        if x.dtype.kind == "U":  # Minari gives the text among infos as bytes
            y = np.char.decode(y.astype(bytes), "utf-8").astype(x.dtype)
        assert np.array_equal(y, x) and y.dtype == x.dtype, path


@pytest.mark.parametrize("name", SETS)
def test_a_copy_equals_its_source(real_data, tmp_path, name):
    with gb.Dataset(real_data / name, **SETS[name]) as dataset:
        source = dataset.select(np.arange(min(len(dataset), 3)))
        gb.write(source, tmp_path / "copy-v0", format="minari")
        batch, metadata = source[:], source.metadata
    with gb.Dataset(tmp_path / "copy-v0") as copy:
        assert (copy[:], copy.metadata) == (batch, metadata)

    loaded = minari.MinariDataset(tmp_path / "copy-v0/data")
    spec = batch.env_spec
    assert loaded.observation_space == spec.observation_space
    assert loaded.action_space == spec.action_space
    for key in metadata.keys() - {"env_spec", "author", "author_email", "episode_seeds"}:
        assert (
            key in ("dataset_id", "total_episodes") or loaded.storage.metadata[key] == metadata[key]
        )
    for episode, run in zip(loaded, batch, strict=True):
        assert_same(episode.observations, run.observations, slice(-1))
        assert_same(episode.actions, run.actions)
        assert_same(episode.infos, run.env_infos, slice(1, None))
        assert_same(
            (episode.rewards, episode.terminations, episode.truncations),
            (run.rewards, run.terminals, run.timeouts),
        )
        assert_same(episode.observations, run.last_observations, slice(-1, None))


@pytest.mark.parametrize(
    ("options", "argument"),
    [
        ({"missing_final": "drop", "columns": {"rewards": None}}, "unknown_ending"),
        ({"unknown_ending": "timeout", "columns": {"rewards": None}}, "missing_final"),
        (SETTLED, "rewards"),
    ],
)
def test_minari_cannot_leave_anything_unknown(real_data, tmp_path, options, argument):
    dataset = gb.Dataset(real_data / "robomimic/robosuite-lift", **options)
    with dataset, pytest.raises(gb.UnknownError, match=argument):
        gb.write(dataset, tmp_path / "copy-v0", format="minari")
    assert not list(tmp_path.iterdir())
