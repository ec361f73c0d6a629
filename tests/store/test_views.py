"""Views of a Dataset give what the same operations give on a batch."""

import copy
import gc
import pickle
import re
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import garage_batches as gb
from garage_batches import strategies as gbst
from garage_batches.batches import open_table
from tests.builders import MID, TERMINAL, assert_frozen, runs, two_episodes
from tests.store.crashes import EPISODES
from tests.store.samples import assert_identical, pictures, shard_names, write_shards

PICTURES = pictures()


@pytest.fixture
def dataset(tmp_path):
    return gb.Dataset(write_shards(tmp_path / "data", [EPISODES[:2], EPISODES[2:]]))


def saved(batch, folder, **options):
    gb.save(batch, folder, **options)
    return gb.Dataset(folder)


def assert_shows(view, batch):
    assert (len(view), view.num_steps, view.env_spec) == (
        len(batch),
        batch.num_steps,
        batch.env_spec,
    )
    assert_identical(view[:], batch)
    assert list(view) == batch.split()
    assert view.lengths.tolist() == batch.lengths.tolist()
    np.testing.assert_equal(view.total_rewards, batch.total_rewards)
    for name in ("actions", "rewards", "env_infos", "episode_infos_by_episode"):
        np.testing.assert_equal(getattr(view, name), getattr(batch, name))
        assert_frozen(getattr(view, name))
    assert pickle.loads(pickle.dumps(view))[:] == batch
    for make in (
        lambda x: gb.TransitionSampler(x, gamma=0.5, frames=gb.FrameStack(2), seed=0),
        lambda x: gb.WindowSampler(x, 3, padding="zero", seed=0),
    ):
        assert not len(batch) or make(view).sample(16) == make(batch).sample(16)


@pytest.mark.parametrize(
    "key", [None, -1, slice(1, 4), slice(None, None, -2), [4, 0, 4], [], EPISODES.lengths > 3]
)
def test_runs_are_selected_as_a_batch_is_indexed(dataset, key):
    assert_shows(dataset.select(key), EPISODES if key is None else EPISODES[key])


def test_values_follow_the_order_of_a_selection_even_where_it_repeats(dataset):
    def edited(x):
        x = x.with_agent_infos(value=np.arange(14.0), nested={"a": np.ones((14, 2))})
        return x.with_episode_infos(task=np.array(["a", "b", "c"]))

    view = edited(dataset.select([4, 0, 4])).with_rewards(np.arange(14))
    batch = edited(EPISODES[[4, 0, 4]]).evolve(rewards=np.arange(14))
    assert view.total_rewards.tolist() == [15, 13, 63]
    assert_shows(view, batch)
    assert_shows(view.select([2, 1]), batch[[2, 1]])
    assert_shows(dataset, EPISODES)


@settings(max_examples=15)
@given(batch=gbst.trajectory_batches(min_size=1), data=st.data())
def test_any_chain_of_views_is_that_of_batches(batch, data):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # it is still open
        view = saved(batch, folder)
        for _ in range(2):
            picks = data.draw(st.lists(st.integers(0, len(batch) - 1), max_size=3))
            view = gb.Dataset.concatenate(view.select(picks), view)
            batch = gb.TrajectoryBatch.concatenate(batch[picks], batch)
            steps = np.arange(batch.num_steps)
            view, batch = view.with_agent_infos(n=steps), batch.with_agent_infos(n=steps)
        assert_identical(view[::-1], batch[::-1])


def test_observations_are_selected_by_key(tmp_path):
    view = saved(PICTURES, tmp_path / "all").select([2, 0], observations=["depth", "image"])
    assert list(view.env_spec.observation_space) == ["image", "depth"]
    wanted = PICTURES[[2, 0]].evolve(
        env_spec=view.env_spec,
        **{
            name: {key: getattr(PICTURES[[2, 0]], name)[key] for key in ("image", "depth")}
            for name in ("observations", "last_observations")
        },
    )
    assert_shows(view, wanted)
    assert saved(view, tmp_path / "some")[:] == wanted
    assert len(PICTURES.env_spec.observation_space) == len(
        gb.Dataset(tmp_path / "all")[0].observations
    )


def test_data_sets_are_joined_as_batches_are(tmp_path):
    parts = [
        two_episodes(env_infos={"a": {"b": np.arange(7)}, "name": ["x"] * 7}),
        two_episodes(episode_infos={"goal": [1.5, 2]})[:0],
        two_episodes(env_infos={"a": {"b": np.arange(7) / 2}}).to_trajectories(),
    ]
    datasets = [saved(part, tmp_path / str(n)) for n, part in enumerate(parts)]
    with pytest.raises(gb.BatchError, match=r"env_infos\['name'\].*fill_missing=True"):
        gb.Dataset.concatenate(*datasets)
    view = gb.Dataset.concatenate(*datasets, fill_missing=True)
    wanted = gb.TrajectoryBatch.concatenate(parts[0].to_trajectories(), parts[2], fill_missing=True)
    assert_shows(view, wanted)
    assert (repr(view), hasattr(view, "path")) == ("Dataset(runs=4, steps=14)", False)
    assert_identical(saved(view, tmp_path / "all")[:], wanted)


def test_an_info_replaces_its_mark_too(tmp_path):
    batch = two_episodes(agent_infos={"x": np.ones(7), "_x": np.arange(7) > 3, "y": np.ones(7)})
    assert list(saved(batch, tmp_path).with_agent_infos(x=np.zeros(7))[0].agent_infos) == ["x", "y"]


def test_episode_infos_are_shared_by_runs_and_repeated_for_steps(tmp_path):
    batch = runs([[1, 2, 3], [5, 6]], [TERMINAL] * 2)
    for source in (batch, saved(batch, tmp_path)):
        view = source.with_episode_infos(task="Lift.", lab={"day": 3}, score=[0.5, 2])
        assert view.episode_infos_by_episode["task"].tolist() == ["Lift."] * 2
        assert view.episode_infos["lab"]["day"].tolist() == [3] * 3
        assert view.episode_infos["score"].tolist() == [0.5, 0.5, 2]
    assert view.select([1, 0]).episode_infos["score"].tolist() == [2, 0.5, 0.5]


def test_marking_a_missing_final_observation_reaches_the_samplers(tmp_path):
    dataset = saved(runs([[1, 2, 2], [5, 6, 6]], [MID, TERMINAL]), tmp_path)
    marked = dataset.with_episode_infos(last_observation_missing=np.array([True, True]))
    assert gb.TransitionSampler(marked)[:].observations.tolist() == [1, 5, 6]
    unmarked = marked.with_episode_infos(last_observation_missing=np.array([False, False]))
    assert len(gb.TransitionSampler(unmarked)) == 4


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.select([5]), IndexError, "out of range"),
        (lambda x: x.select([True]), IndexError, "mask has 1 entries"),
        (lambda x: x.select(observations=["a"]), ValueError, "'a', but .* are not a dict"),
        (lambda x: x.select(observations="a"), TypeError, "list of keys"),
        (lambda x: x.with_rewards(np.ones(19)), gb.BatchError, "rewards has batch size 19"),
        (lambda x: x.with_rewards(np.ones((20, 1))), gb.BatchError, "rewards has shape"),
        (lambda x: x.with_rewards([0, np.nan] * 10), gb.BatchError, "NaN at row 1"),
        (lambda x: x.with_agent_infos(v=np.ones(5)), gb.BatchError, "'v' in agent_infos has"),
        (lambda x: x.with_agent_infos(v=[1] * 20), gb.BatchError, "must be a numpy array"),
        (lambda x: x.with_episode_infos(v=np.ones(20)), gb.BatchError, "dimension of 5"),
        (lambda x: gb.Dataset.concatenate(), gb.BatchError, "at least one"),
        (lambda x: gb.Dataset.concatenate(x, EPISODES), TypeError, "1 is of type EpisodeBatch"),
        (
            lambda x: gb.Dataset.concatenate(x, saved(PICTURES, x.path.parent / "other")),
            gb.BatchError,
            "0 and 1 have different specs",
        ),
    ],
)
def test_bad_requests(dataset, call, error, message):
    with pytest.raises(error, match=message):
        call(dataset)


def test_concatenate_on_an_instance_is_refused(dataset):
    with pytest.raises(gb.BatchError, match="leaves out a"):
        dataset.concatenate(dataset.select(0))


def test_a_view_does_not_change_with_what_it_was_given(dataset):
    picks, buffer = np.array([1, 0]), np.zeros((2, 5))
    view = dataset.select(picks).with_rewards(buffer[0])
    picks[:], buffer[:] = 4, 7
    assert (view.lengths.tolist(), view.rewards.tolist()) == ([3, 2], [0] * 5)


def test_tensors_are_copied(dataset, torch):
    values = torch.arange(20.0, requires_grad=True)
    view = dataset.with_rewards(values).with_agent_infos(v=values)
    values.data.zero_()
    assert view[0].rewards.tolist() == view[0].agent_infos["v"].tolist() == [0, 1]


def test_a_pass_is_bounded_by_the_decoded_size(tmp_path, monkeypatch):
    monkeypatch.setattr(open_table, "BATCH_BYTES", 6500)  # the episodes take 2.5, 3.4 and 4.2 kB
    view = saved(PICTURES, tmp_path).select([0, 1, 2, 0, 0])
    assert [batch.lengths.tolist() for batch in view.iter_shards()] == [[2, 3], [4], [2, 2]]


def test_a_view_does_not_pass_damage_on(dataset, tmp_path):
    file = max(dataset.path.glob("*/observations.0.npy"), key=lambda file: file.stat().st_size)
    file.write_bytes(file.read_bytes()[:-2] + b"\1\1")
    view = gb.Dataset.concatenate(dataset.select([0]), dataset.select([2]).with_rewards([0] * 4))
    for read in (gb.Dataset.verify, list, lambda x: gb.save(x, tmp_path / "copy")):
        with pytest.raises(gb.StorageError, match=re.escape(f"{file} is damaged")):
            read(view)
    dataset.select([1, 0]).verify()


def test_a_view_can_replace_its_own_folder(dataset):
    gb.save(dataset.select([3, 1]), dataset.path)
    assert (gb.load(dataset.path), dataset[:]) == (EPISODES[[3, 1]], EPISODES)


def test_saving_a_dataset_merges_its_small_shards(dataset):
    gb.save(dataset, dataset.path)
    assert list(gb.Dataset(dataset.path).iter_shards()) == [EPISODES]


def test_an_empty_view_is_saved(dataset, tmp_path):
    assert saved(dataset.select([]), tmp_path / "none")[:] == EPISODES[:0]


def test_the_files_stay_until_the_last_view_is_closed(dataset):
    pair = dataset.select([0]), copy.copy(dataset).select([1])
    first, second = pickle.loads(pickle.dumps(pair))
    del pair
    for closed in (dataset, first):
        closed.close()
        with pytest.raises(gb.StorageError, match="is closed"):
            closed.select([0])
    gc.collect()
    gb.save(EPISODES[4], dataset.path)
    assert second[:] == EPISODES[1]
    second.close()
    gb.save(EPISODES[4], dataset.path)
    assert len(shard_names(dataset.path)) == 1


def test_views_pickle_without_the_data(tmp_path):
    dataset = saved(pictures([50] * 4), tmp_path)
    view = gb.Dataset.concatenate(dataset.select([2, 0]), dataset).select(observations=["image"])
    assert len(pickle.dumps(view)) < 800 + len(str(tmp_path))


def test_a_normalizer_is_fitted_on_the_selected_runs(dataset):
    found, wanted = (gb.Normalizer.fit(x) for x in (dataset.select([3, 1]), EPISODES[[3, 1]]))
    assert found.mean == pytest.approx(353 / 8)
    assert found == wanted


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_loader_workers_read_a_compressed_view(tmp_path, torch, method):
    pytest.importorskip("zstandard")
    from garage_batches.torch import BatchDataset

    view = saved(PICTURES, tmp_path, compression="zstd").select([2, 0]).with_rewards(np.arange(6))
    view[0]  # so that a decoder is in use before the fork
    batches = BatchDataset(gb.TransitionSampler(view, seed=0), 4)
    options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": method}
    seen = {
        reward: corner
        for batch in torch.utils.data.DataLoader(batches, **options)
        for reward, corner in zip(
            batch.rewards.tolist(), batch.observations["image"][:, 0, 0, 0].tolist(), strict=True
        )
    }
    assert seen == {0: 70, 1: 80, 2: 90, 3: 100, 4: 0, 5: 10}
