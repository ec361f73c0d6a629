"""Batches as plain Python lists, read one value at a time."""

import functools

import numpy as np
import pytest
from hypothesis import settings

import garage_batches as gb
from garage_batches import strategies as gbst
from tests.builders import FIRST, MID, TERMINAL


def with_any_rewards(batches):
    """A batch strategy whose drawn specs have scalar or vector rewards."""

    @functools.wraps(batches)
    def strategy(env_spec=None, **options):
        shapes = {} if env_spec else {"reward_shapes": gbst.reward_shapes()}
        return batches(env_spec, **shapes, **options)

    return strategy


time_step_batches, trajectory_batches, episode_batches, segment_batches = STRATEGIES = [
    with_any_rewards(gbst.time_step_batches),
    with_any_rewards(gbst.trajectory_batches),
    with_any_rewards(gbst.episode_batches),
    with_any_rewards(gbst.segment_batches),
]
each_type = pytest.mark.parametrize("batches", STRATEGIES, ids=lambda fn: fn.__name__)
# For a law that draws several batches, or runs on each back end.
half_as_many = settings(max_examples=settings().max_examples // 2)


def row(nest, index):
    """One row of every array in a nest, as Python values."""
    if isinstance(nest, dict):
        return {key: row(sub, index) for key, sub in nest.items()}
    if isinstance(nest, tuple):
        return tuple(row(sub, index) for sub in nest)
    values = np.array(nest.astype(object)[index], object)
    values[values != values] = "NaN"
    return values.tolist()


def step(batch, index):
    names = ("observations", "actions", "rewards", "step_types", "env_infos", "agent_infos")
    return {name: row(getattr(batch, name), index) for name in names}


def runs_of(batch):
    """The runs of a run batch or a segment, each a dict with a list of steps."""
    if isinstance(batch, gb.SegmentBatch):
        return _segment_runs(batch)
    runs, start = [], 0
    for run, length in enumerate(batch.lengths.tolist()):
        runs.append(
            {
                "steps": [step(batch, t) for t in range(start, start + length)],
                "last": row(batch.last_observations, run),
                "from_reset": isinstance(batch, gb.EpisodeBatch) or bool(batch.from_reset[run]),
                "infos": row(batch.episode_infos_by_episode, run),
            }
        )
        start += length
    return runs


def _segment_runs(segment):
    runs, ends = [], 0
    envs, length = segment.shape
    for env in range(envs):
        steps, from_reset = [], bool(segment.from_reset[env])
        for t in range(length):
            if not segment.valids[env, t]:
                from_reset = True
                continue
            steps.append(step(segment, (env, t)))
            if segment.step_types[env, t] not in (FIRST, MID):
                last, ends = row(segment.final_observations, ends), ends + 1
            elif t == length - 1:
                last = row(segment.observations, (env, length))
            else:
                continue
            runs.append({"steps": steps, "last": last, "from_reset": from_reset, "infos": {}})
            steps, from_reset = [], True
    return runs


def transitions_of(batch):
    """The steps of a `TimeStepBatch`."""
    return [
        step(batch, t)
        | {"next": row(batch.next_observations, t), "infos": row(batch.episode_infos, t)}
        for t in range(len(batch))
    ]


def flattened(runs):
    """What `transitions_of` must give for these runs."""
    transitions = []
    for run in runs:
        following = [step["observations"] for step in run["steps"][1:]] + [run["last"]]
        for step, after in zip(run["steps"], following, strict=True):
            transitions.append(step | {"next": after, "infos": run["infos"]})
    return transitions


def is_whole(run):
    return run["from_reset"] and run["steps"][-1]["step_types"] >= TERMINAL
