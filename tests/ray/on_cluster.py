"""Tests that need a cluster. `test_on_cluster.py` runs them where one may be started."""

import gc
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import attrs
import gymnasium
import numpy as np
import pytest
import ray

import garage_batches as gb
from garage_batches import ray as gbr
from garage_batches.audit.checks import Audit
from garage_batches.ray import sources
from tests.builders import MID, TERMINAL, TIMEOUT, assert_frozen, runs, two_episodes
from tests.ray.cluster import ROOT, two_nodes
from tests.store.samples import everything, pictures, shard_names, write_shards

# Run i has i % 4 + 1 steps, and sees 100 i, 100 i + 1, ... Every reward is 1.
NUMBERED = runs(
    [range(100 * i, 100 * i + i % 4 + 2) for i in range(24)],
    [TERMINAL, TIMEOUT, MID] * 8,
    env_infos={"row": np.arange(60)},
)


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with two_nodes() as cluster:
        yield cluster


@pytest.fixture
def source(tmp_path):
    return write_shards(tmp_path / "source", [NUMBERED[i : i + 6] for i in range(0, 24, 6)])


def gathered(ds):
    (batch,) = gbr.iter_batches(ds, 10**6, unit="episode")
    return batch


def cartpole():
    return gymnasium.make("CartPole-v1")


def noisy_policy(env, seed):
    rng = np.random.default_rng(seed)
    return lambda _: gb.PolicyStep(
        env.action_space.sample(),
        {"own": rng.random(), "shared": np.random.random()},  # noqa: NPY002
    )


def test_vector_rewards_are_read_mapped_measured_and_written(tmp_path):
    spec = attrs.evolve(NUMBERED.env_spec, reward_shape=(2,))
    batch = NUMBERED.evolve(env_spec=spec, rewards=np.tile([1.0, -2.0], (60, 1)))
    gb.save(batch, tmp_path / "source")
    ds = gbr.read_dataset(tmp_path / "source")
    assert str(ds.schema().types[1]) == "list<item: double>"
    assert [row["total_reward"] for row in ds.take(2)] == [[1, -2], [2, -4]]
    assert [x["mean"] for x in gbr.statistics(ds)["return"]] == [2.5, -5]
    gbr.write_dataset(gbr.map_episodes(ds, lambda x: x), tmp_path / "copy")
    assert gb.load(tmp_path / "copy") == batch


def die_once(marker):
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return
    os.kill(os.getpid(), signal.SIGKILL)


def meet(folder):
    """Wait until a task on the other node has got this far too."""
    (folder / f"node-{ray.get_runtime_context().get_node_id()}").touch()
    deadline = time.monotonic() + 60
    while len(list(folder.glob("node-*"))) < 2:
        assert time.monotonic() < deadline, "only one node is working"
        time.sleep(0.05)


def test_rows_are_episodes_that_ray_can_filter_and_regroup(source):
    ds = gbr.read_dataset(source)
    assert ds.count() == 24
    assert [row["length"] for row in ds.take_all()] == [1, 2, 3, 4] * 6
    assert gathered(ds.filter(lambda row: row["total_reward"] > 3).repartition(4)) == NUMBERED[3::4]
    assert not ray.data.DataContext.get_current().execution_options.preserve_order


def test_every_space_and_differing_infos_pass_through(tmp_path):
    parts = [everything(), everything().evolve(env_infos={"other": np.arange(5)})]
    source = write_shards(tmp_path / "source", parts, fill_missing=True)
    gbr.write_dataset(gbr.read_dataset(source), tmp_path / "copy")
    assert gb.load(tmp_path / "copy") == gb.TrajectoryBatch.concatenate(*parts, fill_missing=True)


def test_the_workers_decode_and_compress_frames(tmp_path):
    pytest.importorskip("zstandard")
    batch = pictures().with_episode_infos(task=np.array(["go\0", b"\xff", "x" * 9], object))
    source, copy = write_shards(tmp_path / "a", batch.split(), compression="zstd"), tmp_path / "b"
    gbr.write_dataset(gbr.read_dataset(source), copy, compression="zstd", metadata={"a": 1})
    gbr.write_dataset(gbr.read_dataset(source).limit(1), copy, append=True, metadata={"b": 2})
    assert (gb.load(copy), gb.Dataset(copy).metadata) == (batch[[0, 1, 2, 0]], {"a": 1, "b": 2})
    assert len(list(copy.glob("*/observations.0.bin"))) == 3


def test_the_workers_read_another_format_with_options(tmp_path, monkeypatch):
    pytest.importorskip("h5py")
    monkeypatch.setattr(sources, "BATCH_BYTES", 150)
    gb.write(NUMBERED.to_episodes(), tmp_path / "a.hdf5", format="d4rl")
    ds = gbr.read_dataset(tmp_path / "a.hdf5", format="d4rl", max_episode_length=9, concurrency=2)
    assert gathered(ds) == gb.read(tmp_path / "a.hdf5", max_episode_length=9)
    assert ds.count() == 16


def test_signed_and_unsigned_64_bit_integers_pass_through(tmp_path):
    seeds = [np.int64([2**62 + 1, 0]), np.uint64([2**63 + 5, 1])]
    source = write_shards(tmp_path, [two_episodes(episode_infos={"seed": x}) for x in seeds])
    found = gathered(gbr.read_dataset(source)).episode_infos_by_episode["seed"]
    assert found.tolist() == [2**62 + 1, 0, 2**63 + 5, 1]


def test_both_nodes_map_and_slow_blocks_keep_their_place(source, tmp_path):
    def double(batch):
        assert_frozen(batch)
        meet(tmp_path)
        time.sleep(0.5 if batch.observations[0] == 0 else 0)
        return batch.evolve(rewards=batch.rewards * 2)[batch.lengths > 1]

    gbr.write_dataset(gbr.map_episodes(gbr.read_dataset(source), double), tmp_path / "out")
    assert (
        gb.load(tmp_path / "out") == NUMBERED.evolve(rewards=np.full(60, 2))[NUMBERED.lengths > 1]
    )
    assert len(list(tmp_path.glob("node-*"))) == 2


def test_statistics_and_audit_equal_those_of_one_process(tmp_path):
    source = write_shards(tmp_path, [NUMBERED[:10], NUMBERED[10:], NUMBERED[5:6]])
    figures = gbr.statistics(gbr.read_dataset(source))
    assert (figures["episodes"], figures["steps"]) == (25, 62)
    assert figures["endings"] == {"terminated": 8, "timed_out": 8, "cut": 9}
    assert figures["return"]["mean"] == pytest.approx(62 / 25)
    found = [finding.as_dict() for finding in gbr.audit(gbr.read_dataset(source))]
    assert "duplicate-episodes" in [finding["kind"] for finding in found]
    assert found == [finding.as_dict() for finding in Audit.of(gb.load(source)).findings()]


def test_collected_data_depends_on_the_seed_and_not_on_workers_or_a_kill(tmp_path):
    def collected(seed, policy_fn=noisy_policy, **options):
        ds = gbr.collect(cartpole, policy_fn, 10, seed=seed, episodes_per_task=3, **options)
        gbr.write_dataset(ds, tmp_path / "out")
        return gb.load(tmp_path / "out")

    def doomed_policy(env, seed):
        policy, calls = noisy_policy(env, seed), iter(range(10**6))
        return lambda seen: (next(calls) == 12 and die_once(tmp_path / "died")) or policy(seen)

    alone = collected(7, concurrency=1)
    assert type(alone) is gb.EpisodeBatch
    assert len({run.observations[0].tobytes() for run in alone}) == len(alone) == 10
    assert collected(7, doomed_policy) == alone
    assert (tmp_path / "died").exists()
    assert not np.array_equal(collected(8).observations[0], alone.observations[0])


def test_two_workers_that_are_asked_for_work_at_once(source, tmp_path):
    for name in ("collect", "map"):
        (tmp_path / name).mkdir()
    ds = gbr.collect(
        lambda: meet(tmp_path / "collect") or cartpole(), noisy_policy, 2, seed=0, concurrency=2
    )
    gbr.write_dataset(ds, tmp_path / "out")
    assert len(gb.load(tmp_path / "out")) == 2
    pool = ray.data.TaskPoolStrategy(2)
    ds = gbr.read_dataset(source, compute=pool)
    ds = gbr.map_episodes(ds, lambda batch: meet(tmp_path / "map") or batch, compute=pool)
    assert gbr.statistics(ds)["steps"] == 60


def test_a_map_can_ask_for_a_gpu(tmp_path):
    def count_gpus(batch):
        return batch.evolve(rewards=np.full(batch.num_steps, len(ray.get_gpu_ids())) * 5)

    gb.save(NUMBERED, tmp_path)  # in one shard, as Ray starts a new worker for each task on a GPU
    for options in ({}, {"batch_size": 4}):
        ds = gbr.map_episodes(gbr.read_dataset(tmp_path), count_gpus, num_gpus=1, **options)
        gbr.write_dataset(ds, tmp_path / "out")
        assert gb.load(tmp_path / "out") == NUMBERED.evolve(rewards=np.full(60, 5))


def test_collecting_can_ask_for_a_gpu(tmp_path):
    def policy_fn():
        return lambda _: gb.PolicyStep(0, {"gpus": len(ray.get_gpu_ids())})

    gbr.write_dataset(gbr.collect(cartpole, policy_fn, 1, seed=0, num_gpus=1), tmp_path)
    assert gb.load(tmp_path).padded_agent_infos["gpus"][:, 0].tolist() == [1]


def test_a_policy_is_not_copied_for_each_task_and_starts_afresh_in_each():
    class Policy:
        copies = calls = 0

        def __getstate__(self):
            Policy.copies += 1
            return {}

        def __call__(self, _):
            self.calls += 1
            return gb.PolicyStep(0, {"calls": self.calls})

    def copies(tasks):
        Policy.copies, policy = 0, Policy()
        batch = gathered(gbr.collect(cartpole, lambda: policy, tasks, seed=0))
        assert batch.padded_agent_infos["calls"][:, 0].tolist() == [1] * tasks
        return Policy.copies

    assert 0 < copies(2) == copies(12)


def test_a_split_data_set_feeds_two_trainers(source):
    def steps(part):
        return [row for batch in gbr.iter_batches(part, 16) for row in batch.env_infos["row"]]

    with ThreadPoolExecutor(2) as pool:
        left, right = pool.map(steps, gbr.read_dataset(source).streaming_split(2))
    assert sorted(left + right) == list(range(60))


def test_collecting_equals_a_collector_with_the_documented_seeds():
    def pair():
        return gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="sync")

    def lean(seen):
        return (seen[:, 2] > 0).astype(np.int64)

    first = int(np.random.SeedSequence(3).generate_state(1)[0]) // 4
    seeds = first + np.arange(6).reshape(3, 2)
    parts = [gb.Collector(pair(), lean, seeds[i]).episodes(n) for i, n in enumerate([4, 4, 1])]
    ds = gbr.collect(pair, lambda: lean, 9, seed=3, episodes_per_task=4)
    assert gathered(ds) == gb.EpisodeBatch.concatenate(*parts)


def test_a_worker_killed_after_writing_a_shard_loses_and_repeats_nothing(source, tmp_path):
    out = tmp_path / "out"

    def kill_the_writer(batch):
        from garage_batches.files import writing

        def sync_and_die(folder, sync=writing.sync):
            sync(folder)
            writing.sync = sync
            die_once(tmp_path / "died")

        if not (tmp_path / "died").exists():
            writing.sync = sync_and_die
        return batch

    gbr.write_dataset(gbr.map_episodes(gbr.read_dataset(source), kill_the_writer), out)
    assert (tmp_path / "died").exists()
    assert gb.load(out) == NUMBERED
    assert len(shard_names(out)) == 4


def test_a_failed_job_leaves_the_old_data(source, tmp_path):
    out = tmp_path / "out"
    gb.save(two_episodes(), out)

    def fail_late(batch):
        return batch if batch.observations[0] < 1800 else batch.to_time_steps()

    with pytest.raises(Exception, match="must return an EpisodeBatch"):
        gbr.write_dataset(gbr.map_episodes(gbr.read_dataset(source), fail_late), out)
    assert gb.load(out) == two_episodes()
    gbr.write_dataset(gbr.read_dataset(source), out, append=True)
    parts = two_episodes().to_trajectories(), NUMBERED
    assert gb.load(out) == gb.TrajectoryBatch.concatenate(*parts, fill_missing=True)
    assert len(shard_names(out)) == 5


def test_a_damaged_shard_fails_the_job_by_name(source):
    file = source / shard_names(source)[0] / "rewards.0.npy"
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    with pytest.raises(gb.StorageError, match=re.escape(str(file))):
        gbr.statistics(gbr.read_dataset(source))


def test_another_spec_is_not_appended(source, tmp_path):
    gb.save(everything(), tmp_path / "out")
    with pytest.raises(gb.BatchError, match="only one spec"):
        gbr.write_dataset(gbr.read_dataset(source), tmp_path / "out", append=True)
    assert gb.load(tmp_path / "out") == everything()


def test_a_folder_can_be_rewritten_from_itself(source):
    ds = gbr.read_dataset(source)
    gc.collect()
    gbr.write_dataset(gbr.map_episodes(ds, lambda batch: batch[:1]), source)
    assert gb.load(source) == NUMBERED[::6]
    assert gathered(ds) == NUMBERED


def test_an_empty_result_needs_a_spec(source, tmp_path):
    nothing = gbr.map_episodes(gbr.read_dataset(source), lambda batch: batch[:0])
    with pytest.raises(ValueError, match="pass env_spec"):
        gbr.write_dataset(nothing, source)
    assert gb.load(source) == NUMBERED
    gbr.write_dataset(nothing, tmp_path / "out", env_spec=NUMBERED.env_spec)
    assert gbr.statistics(gbr.read_dataset(tmp_path / "out"))["episodes"] == 0


def test_a_trainer_gets_every_step_once(source):
    ds = gbr.read_dataset(source).materialize()
    batches = list(gbr.iter_batches(ds, 16))
    assert [len(batch) for batch in batches] == [16, 16, 16, 12]
    assert gb.TimeStepBatch.concatenate(*batches) == NUMBERED.to_time_steps()
    assert len(list(gbr.iter_batches(ds, 16, drop_last=True))) == 3

    def shuffled(seed):
        batches = gbr.iter_batches(ds, 16, shuffle_episodes=10, seed=seed)
        return gb.TimeStepBatch.concatenate(*batches)

    order = shuffled(1).env_infos["row"].argsort()
    assert shuffled(1)[order] == NUMBERED.to_time_steps()
    assert shuffled(1) != shuffled(2)


def test_bad_arguments_are_refused_on_the_driver(source):
    with pytest.raises(TypeError, match="lambda: policy"):
        gbr.collect(cartpole, lambda observation: 0, 4, seed=0)
    with pytest.raises(TypeError, match="env_fn"):
        gbr.collect(cartpole(), noisy_policy, 4, seed=0)
    with pytest.raises(ValueError, match="seed"):
        gbr.collect(cartpole, noisy_policy, 4, seed=None)
    with pytest.raises(ValueError, match="episodes"):
        gbr.collect(cartpole, noisy_policy, 0, seed=0)
    with pytest.raises(TypeError, match=r"ray\.data\.Dataset"):
        gbr.statistics(gb.Dataset(source))
    with pytest.raises(ValueError, match="unit"):
        gbr.iter_batches(gbr.read_dataset(source), 4, unit="row")


def test_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/reference/ray.md").read_text(), re.DOTALL
    )
    assert "ray.init" in blocks[0]
    namespace = {"__name__": "__main__"}
    for block in blocks[1:]:
        assert "ray.init" not in block
        exec(block, namespace)
    assert 0 < len(gb.Dataset("good")) < len(gb.Dataset("expert"))
