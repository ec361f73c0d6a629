"""The sources of a Ray data set of episodes: a stored folder, or environments."""

import functools
import inspect
import numbers
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import ray.data

from garage_batches.collect.collector import Collector
from garage_batches.core.arguments import positive
from garage_batches.ray.stages import require_cluster, source_stage
from garage_batches.store.folder import StoredFolder
from garage_batches.store.shards import read_widened
from garage_batches.store.system import PathLike


def read_dataset(path: PathLike, **options: object) -> ray.data.Dataset:
    """A lazy `ray.data.Dataset` with one row for each stored run, in order.

    Each shard is read and fully checked by one task. The data set shows the runs that are
    committed now. Ray's own operations can use the columns `length` and `total_reward`.

    Args:
        path: A folder of runs, at the same path on every node.
        options: For `ray.data.read_datasource`, such as `concurrency`.
    """
    require_cluster()
    folder = StoredFolder(path)
    read = functools.partial(
        read_widened, folder.path, folder.batch_type, folder.env_spec, folder.layout
    )
    tasks = [(shard, shard.rows["run"]) for shard in folder.shards]
    return source_stage("Shards", read, tasks, options, keep=folder)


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
        env_seed = for_env + task * getattr(env, "num_envs", 1)
        return [Collector(env, policy, env_seed).episodes(episodes)]
    finally:
        env.close()


def _seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002 (it is the user's code that draws from it)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
