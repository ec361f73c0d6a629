"""`read`, a `Dataset`, its views and `convert` are one table, held in more or less of memory."""

import contextlib
import pickle
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import garage_batches as gb
from garage_batches.core.layout import RowType
from garage_batches.core.nodes import Map
from garage_batches.core.table import Table
from garage_batches.datasets import reading, streaming
from garage_batches.datasets.streaming import Streamed
from garage_batches.files import file as file_layer
from garage_batches.testing import assert_batches_equal
from tests.builders import two_episodes
from tests.formats.builders import BUILDERS
from tests.formats.files import d4rl, minari_set
from tests.formats.lerobot_files import lerobot_set

pytestmark = pytest.mark.filterwarnings("ignore::garage_batches.DataWarning")


def test_saved_episodes_open_as_they_read(tmp_path):
    gb.save(two_episodes(), tmp_path)
    assert gb.Dataset(tmp_path)[:] == gb.read(tmp_path) == gb.load(tmp_path)


def test_joining_in_a_loop_reads_as_one_join_does(tmp_path, monkeypatch):
    gb.save(two_episodes(), tmp_path)
    joined = part = gb.Dataset(tmp_path)
    for i in range(300):
        joined = gb.Dataset.concatenate(joined, part)
        joined = joined.with_rewards(np.full(joined.num_steps, i, np.int16))
    data = pickle.dumps(joined)
    assert len(data) < 30_000  # with the rewards of every turn, it would take 600 kB
    wanted = gb.EpisodeBatch.concatenate(*[two_episodes()] * 301)
    assert pickle.loads(data)[:] == joined[:] == wanted.evolve(rewards=np.full(7 * 301, 299))

    column, reads = part._table.steps["actions"], []
    monkeypatch.setattr(column, "take", lambda x, take=column.take: reads.append(x) or take(x))
    gb.TransitionSampler(joined, seed=0).sample(256)
    assert len(reads) == 1


def test_rewards_that_still_show_are_pickled(tmp_path):
    gb.save(two_episodes(), tmp_path)
    first = gb.Dataset(tmp_path).with_rewards(np.full(7, 2))
    both = gb.Dataset.concatenate(first.with_rewards(np.full(7, 3)), first)
    assert pickle.loads(pickle.dumps(both)).rewards.tolist() == [3] * 7 + [2] * 7


def test_a_new_view_is_one_function(tmp_path):
    def with_clipped_rewards(limit, table):
        rewards = table.steps["rewards"]
        clipped = Map(lambda x: x.clip(max=limit), RowType.of(rewards), rewards)
        return Table(table.env_spec, table.index, {**table.steps, "rewards": clipped}, table.runs)

    gb.save(two_episodes(rewards=np.arange(7.0)), tmp_path / "a")
    view = gb.Dataset(tmp_path / "a")._view(with_clipped_rewards, 5).select([1, 0])
    assert view.rewards.tolist() == [4, 5, 5, 0, 1, 2, 3]
    assert gb.TransitionSampler(view, seed=0).sample(99).rewards.max() == 5
    gb.save(view, tmp_path / "b")
    assert gb.load(tmp_path / "b") == view[:]
    (stored,) = (tmp_path / "a").glob("*/rewards*.npy")
    stored.write_bytes(stored.read_bytes()[:-1] + b"\x01")
    with pytest.raises(gb.StorageError, match="checksum"):
        view.verify()


@pytest.fixture
def opened(monkeypatch):
    """The names of the files that are opened."""
    names, usual = set(), file_layer.open_file
    monkeypatch.setattr(file_layer, "open_file", lambda x: names.add(Path(x).name) or usual(x))
    return names


@pytest.mark.parametrize(
    ("version", "needed"),
    [
        ("v2.1", {"episode_000004.parquet", "episode_000004.mp4"}),
        ("v3.0", {"file-002.parquet", "file-002.mp4"}),
    ],
)
def test_a_worker_opens_only_the_files_of_its_view(tmp_path, opened, version, needed):
    pytest.importorskip("av"), pytest.importorskip("pyarrow")
    dataset = gb.Dataset(lerobot_set(tmp_path, version, (5, 3, 4, 2, 3, 4)))
    view = dataset.with_rewards(np.arange(21)).with_endings("timeout").select([1, 4]).select(1)
    data, wanted = pickle.dumps(view), view[:]
    assert len(data) < 4000
    opened.clear()
    copy = pickle.loads(pickle.dumps(pickle.loads(data)))
    assert_batches_equal(copy[:], wanted)
    assert (copy.rewards.tolist(), copy.metadata) == ([14, 15, 16], view.metadata)
    others = {"tasks.parquet", "file-000.parquet"}  # the second lists the episodes
    assert {name for name in opened if name.endswith((".parquet", ".mp4"))} - others == needed


@pytest.mark.parametrize("name", ["aloha", "aloha-jpeg", "episode_npz", "rlds"])
def test_a_worker_leaves_the_other_episodes_files_alone(tmp_path, opened, name):
    view = gb.Dataset(BUILDERS[name](tmp_path)).select(1)
    data, wanted, episodes = pickle.dumps(view), view[:], {x for x in opened if ".json" not in x}
    opened.clear()
    assert_batches_equal(pickle.loads(data)[:], wanted)
    assert (len(episodes), len(opened & episodes)) == (2, 1)


def test_a_worker_opens_one_file_of_a_set_that_its_view_leaves_out(tmp_path, opened):
    path = BUILDERS["episode_npz"](tmp_path)
    view = gb.Dataset.concatenate(gb.Dataset(path), gb.Dataset(path)).select(0)
    data, wanted = pickle.dumps(view), view[:]
    opened.clear()
    assert_batches_equal(pickle.loads(data)[:], wanted)
    assert len(opened) == 1


@pytest.mark.parametrize("name", BUILDERS)
def test_a_view_of_any_format_unpickles_as_it_was(tmp_path, name):
    dataset = gb.Dataset(BUILDERS[name](tmp_path), format=name.partition("-")[0])
    view = gb.Dataset.concatenate(dataset, dataset).select([3, 1])
    copy = pickle.loads(pickle.dumps(view))
    assert_batches_equal(copy[:], view[:])
    assert copy.metadata == view.metadata


@pytest.mark.parametrize("first", [np.ones(3), np.ones((3, 2))])
def test_an_episode_keeps_the_infos_that_it_had_among_the_others(tmp_path, first):
    path = minari_set(tmp_path, {"infos/a": first, "infos/b": [1, 2, 3]}, {"infos/a": [4, 5, 6]})
    copy = pickle.loads(pickle.dumps(gb.Dataset(path).select(1)))
    assert copy.env_infos["_b"].tolist() == [False] * 3
    # Beside an earlier episode's info of another shape, its own was left out.
    assert copy.env_infos["a"].tolist() == ([4, 5, 6] if first.ndim == 1 else [[0, 0]] * 3)


def test_an_old_pickle_of_a_flat_file_keeps_its_dropped_rows(tmp_path):
    path = d4rl(tmp_path / "a.npz", range(4), timeouts=[1, 3])
    reopen, (_, options, *rest) = gb.Dataset(path, missing_final="drop")._source.__reduce__()
    del options["missing_final"]  # which was the default
    with contextlib.closing(reopen(str(path), options, *rest)) as source:
        assert source.lengths.tolist() == [1, 1]


def test_many_episodes_are_repaired_at_once(tmp_path, monkeypatch):
    calls, usual = [], reading.repair
    monkeypatch.setattr(reading, "repair", lambda *x: calls.append(len(x[0].origins)) or usual(*x))
    path = minari_set(tmp_path, *[{}] * 5, {"rewards": [0, np.nan, 0]}, {"actions": [0.5] * 3}, {})
    assert len(gb.read(path, on_invalid="skip")) == 6
    assert calls == [7]


def test_read_inflates_each_byte_once(tmp_path, monkeypatch):
    frames = np.random.default_rng(0).integers(0, 256, (404, 16, 16), np.uint8)
    keys = {"acts": np.zeros(400), "indices": [100, 200, 300], "terminal": [True] * 4}
    np.savez_compressed(tmp_path / "a.npz", obs=frames, **keys)
    sizes, usual = [], zipfile.ZipExtFile.read

    def read(member, size=-1):
        sizes.append(len(data := usual(member, size)))
        return data

    monkeypatch.setattr(zipfile.ZipExtFile, "read", read)
    assert np.array_equal(gb.read(tmp_path / "a.npz").last_observations, frames[100::101])
    assert frames.nbytes < sum(sizes) < 1.2 * frames.nbytes


@pytest.mark.parametrize(("dtype", "odd"), [(np.float32, np.nan), (np.uint8, 200)])
def test_skipping_sees_images(tmp_path, dtype, odd):
    frames = np.zeros((4, 32, 32), dtype)
    frames[1, 5, 5] = odd
    path = d4rl(tmp_path / "a.npz", range(4), terminals=[1, 3], observations=frames)
    spec = gb.EnvSpec(
        spaces.Box(0, 9, (32, 32), dtype), gb.read(path, on_invalid="skip").env_spec.action_space
    )
    wanted = gb.read(path, env_spec=spec, on_invalid="skip")
    assert wanted.lengths.tolist() == [2]
    assert gb.Dataset(path, env_spec=spec, on_invalid="skip")[:] == wanted
    with reading.Reader(path, env_spec=spec) as reader:
        assert list(Streamed(reader, "skip").batches()) == [wanted]
        with pytest.raises(gb.StorageError, match="episode 0 step 1"):
            Streamed(reader, "raise").verify()


def test_converting_holds_one_piece_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "CHUNK_BYTES", 1 << 17)
    monkeypatch.setattr(streaming, "WHOLE_BYTES", 1 << 18)
    episode = {"observations": np.zeros(4, np.float32), "infos/wide": np.ones((4, 8192))}
    with reading.Reader(minari_set(tmp_path, *[episode] * 40)) as reader:
        tracemalloc.start()
        steps = sum(batch.num_steps for batch in Streamed(reader, "raise").batches())
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert steps == 120
    assert peak < 3 << 20  # of 10 MB


@pytest.mark.parametrize("name", BUILDERS)
def test_a_second_pass_gives_what_read_does(tmp_path, monkeypatch, name):
    path, format = BUILDERS[name](tmp_path), name.partition("-")[0]
    wanted = gb.read(path, format=format, missing_final="drop")
    monkeypatch.setattr(reading, "CHUNK_BYTES", 1)
    monkeypatch.setattr(streaming, "WHOLE_BYTES", 0)
    with reading.Reader(path, format, missing_final="drop") as reader:
        source = Streamed(reader, "raise")
        assert_batches_equal(gb.TrajectoryBatch.concatenate(*source.batches()), wanted)
        assert_batches_equal(source.read(slice(0, 1)), wanted[0])


@pytest.mark.parametrize("missing_final", ["drop", "repeat"])
def test_converting_inflates_compressed_images_once(tmp_path, monkeypatch, missing_final):
    images = np.arange(200, dtype=np.uint8).repeat(32 * 32 * 3).reshape(200, 32, 32, 3)
    flat = {"actions": np.zeros(200), "rewards": np.ones(200), "timeouts": np.arange(200) % 5 == 4}
    np.savez_compressed(tmp_path / "a.npz", observations=images, terminals=[False] * 200, **flat)
    wanted = gb.read(tmp_path / "a.npz", missing_final=missing_final)
    for module in (reading, streaming):
        monkeypatch.setattr(module, "CHUNK_BYTES", 1 << 16)
    monkeypatch.setattr(streaming, "WHOLE_BYTES", 0)
    sizes, read = [], zipfile.ZipExtFile.read
    monkeypatch.setattr(
        zipfile.ZipExtFile, "read", lambda *args: (x := read(*args), sizes.append(len(x)))[0]
    )
    with reading.Reader(tmp_path / "a.npz", missing_final=missing_final) as reader:
        batches = list(Streamed(reader, "raise").batches())
    assert len(batches) > 5
    assert_batches_equal(gb.TrajectoryBatch.concatenate(*batches), wanted)
    assert images.nbytes <= sum(sizes) < 1.2 * images.nbytes
