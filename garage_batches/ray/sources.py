"""The sources of a Ray data set of episodes: files, or environments."""

import functools
import inspect
import math
import numbers
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import ray.data
from gymnasium.vector import VectorEnv

from garage_batches.batches.open_table import BATCH_BYTES, spans_of
from garage_batches.collect.collector import Collector
from garage_batches.core.arguments import positive
from garage_batches.core.columns import is_encoded
from garage_batches.core.layout import RowType
from garage_batches.core.nest import leaves
from garage_batches.core.table import Table
from garage_batches.datasets import reading as reader
from garage_batches.datasets.dataset import Dataset
from garage_batches.files.paths import PathLike
from garage_batches.files.remote.urls import afresh
from garage_batches.ray.stages import require_cluster, source_stage
from garage_batches.store.folder import StoredFolder
from garage_batches.store.shards import read_widened

_READ_OPTIONS = list(inspect.signature(reader.read).parameters)[1:]
# All the tasks together check at most so many times the data's size in opening it.
_CHECKS = 8


def read_dataset(path: PathLike, **options: object) -> ray.data.Dataset:
    """A lazy `ray.data.Dataset` with one row for each run, in order, which the workers read.

    A stored folder shows the runs that are committed now, and each shard is read and fully checked
    by one task. Any other format is opened here, as by `Dataset`, and again by each task. Ray's own
    operations can use the columns `length` and `total_reward`.

    Args:
        path: Data in any format, at a URL or at the same path on every node.
        options: Those of `read`, and any others for `ray.data.read_datasource`, such as
            `concurrency`.
    """
    require_cluster()
    of_read: dict[str, Any] = {name: options.pop(name) for name in _READ_OPTIONS if name in options}
    dataset: Dataset = Dataset(path, **of_read)
    shape = dataset.env_spec.reward_shape
    if not isinstance(folder := dataset._source, StoredFolder):
        read_spans = functools.partial(_read_spans, pickle.dumps(dataset))
        return source_stage("Runs", read_spans, _tasks(dataset._table), options, dataset, shape)
    read = functools.partial(
        read_widened, afresh(folder.path), folder.batch_type, folder.env_spec, folder.layout
    )
    tasks = [(shard, shard.rows["run"]) for shard in folder.shards]
    return source_stage("Shards", read, tasks, options, dataset, shape)


def _tasks(table: Table) -> list[tuple[list[slice], int]]:
    """The blocks of runs for each task, and their number of runs.

    Each task checks every column but the images when it opens the data, so the more of the data
    those are, the fewer tasks there are.
    """
    spans = list(spans_of(table, BATCH_BYTES))
    columns = [x for _, x in leaves(dict(table.steps)) if x is not None]
    whole = sum(RowType.of(x).row_bytes for x in columns)
    checked = sum(RowType.of(x).row_bytes for x in columns if not is_encoded(x))
    size = math.ceil(len(spans) * checked / (_CHECKS * whole))
    shares = [spans[start : start + size] for start in range(0, len(spans), size)]
    return [(share, share[-1].stop - share[0].start) for share in shares]


def _read_spans(pickled: bytes, spans: list[slice]) -> Iterator[Any]:
    with pickle.loads(pickled) as dataset:
        for span in spans:
            yield from dataset.select(span).iter_shards()


def collect(
    env_fn: Callable[[], object],
    policy_fn: Callable[..., object],
    episodes: int,
    *,
    seed: int,
    episodes_per_task: int | None = None,
    **options: object,
) -> ray.data.Dataset:
    """A lazy `ray.data.Dataset` of whole episodes, collected in parallel.

    Each task makes an environment and a policy, and runs a `Collector`. Its seeds depend only on
    `seed` and its position, so neither the number of workers nor a retry changes the data.

    Args:
        env_fn: Makes a single or a vector environment.
        policy_fn: Makes the policy. It is passed `env` and `seed` if it has parameters of those
            names. The generators of `random`, numpy, torch and the action space are seeded first.
        episodes: How many to collect.
        seed: A non-negative integer.
        episodes_per_task: Changing it changes the data. By default a 64th of `episodes`, up to 100.
        options: For `ray.data.read_datasource`, such as `concurrency` or `num_gpus`.
    """
    require_cluster()
    episodes = positive("episodes", episodes)
    if episodes_per_task is None:
        episodes_per_task = min(-(-episodes // 64), 100)
    most = positive("episodes_per_task", episodes_per_task)
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise ValueError(f"seed must be a non-negative integer, but is {seed!r}.")
    if not callable(env_fn):
        raise TypeError(f"env_fn must be a function that makes an environment, not {env_fn!r:.80}.")
    try:
        signature = inspect.signature(policy_fn)
        wants = signature.parameters.keys() & {"env", "seed"}
        signature.bind(**dict.fromkeys(wants))
    except TypeError as error:
        raise TypeError(
            f"policy_fn must be a function that makes a policy, from nothing but `env` and `seed` "
            f"({error}). For a policy that exists already, pass `lambda: policy`."
        ) from None
    counts = [min(most, episodes - start) for start in range(0, episodes, most)]
    run = functools.partial(_collect, env_fn, policy_fn, wants, int(seed))
    return source_stage(
        "Episodes", run, [(share, share[1]) for share in enumerate(counts)], options
    )


def _collect(
    env_fn: Any, policy_fn: Any, wants: set[str], seed: int, share: tuple[int, int]
) -> list[Any]:
    task, episodes = share
    # Consecutive seeds cannot collide within a job, as random ones would in a large one.
    for_env, for_policy, for_space, for_globals = (
        np.random.SeedSequence(seed).generate_state(4).astype(np.int64) >> 2
    ).tolist()
    _seed_globals(for_globals + task)
    env = env_fn()
    try:
        env.action_space.seed(for_space + task)
        offered = {"env": env, "seed": for_policy + task}
        policy = policy_fn(**{name: offered[name] for name in wants})
        _seed_globals(for_globals + task)  # again, as those two may have been first to import torch
        num_envs = env.num_envs if isinstance(env, VectorEnv) else 1
        first = for_env + task * num_envs
        return [Collector(env, policy, range(first, first + num_envs)).episodes(episodes)]
    finally:
        env.close()


def _seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002 (it is the user's code that draws from it)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
