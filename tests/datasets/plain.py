"""The edits of a Dataset, done plainly on lists of steps. They share no code with the views."""

import itertools
import math
from fractions import Fraction

import numpy as np

import garage_batches as gb
from tests.builders import FIRST, MID


def make_run(rng, length, ending, *, from_reset=True, has_final=True, reward_shape=()):
    """Small whole numbers, so that sums are exact. An ending is TERMINAL, TIMEOUT or MID (cut)."""

    def observation():
        return {
            "camera": rng.integers(0, 256, (8, 8, 3), np.uint8),
            "state": np.float32(rng.integers(-9, 10, 3)),
        }

    steps = [
        {
            "observation": observation(),
            "action": np.float32(rng.integers(-1, 2, 2)),
            "reward": np.float32(rng.integers(-3, 4, reward_shape)),
            "timestamp": float(t),
            "success": bool(rng.integers(2)),
            "value": float(rng.integers(99)),
        }
        for t in range(length)
    ]
    final = observation() if has_final else None
    tag = int(rng.integers(99))
    return {"steps": steps, "final": final, "ending": ending, "from_reset": from_reset, "tag": tag}


def crop(run, start, stop):
    start, stop, _ = slice(start, stop).indices(len(run["steps"]))
    changes = {"steps": run["steps"][start:stop], "from_reset": run["from_reset"] and not start}
    if stop < len(run["steps"]):
        changes |= {"final": run["steps"][stop]["observation"], "ending": MID}
    return run | changes


def resample(run, old_fps, fps, actions):
    def merged(steps):
        taken = [step["action"] for step in steps]
        return steps[0] | {
            "action": {"first": taken[0], "last": taken[-1], "sum": sum(taken)}[actions],
            "reward": np.sum([step["reward"] for step in steps], 0),
            "success": steps[-1]["success"],
        }

    def interval(pair):
        return math.floor(Fraction(pair[0], old_fps) * fps)

    groups = itertools.groupby(enumerate(run["steps"]), interval)
    return run | {"steps": [merged([step for _, step in group]) for _, group in groups]}


def each_observation(run, function):
    steps = [step | {"observation": function(step["observation"])} for step in run["steps"]]
    return run | {"steps": steps, "final": run["final"] and function(run["final"])}


def each_step(run, key, function):
    return run | {"steps": [step | {key: function(step[key])} for step in run["steps"]]}


def as_batch(runs, env_spec, *, marked):
    """`marked` says whether the batch has the info for missing final observations."""
    steps = [step for run in runs for step in run["steps"]]
    types = []
    for run in runs:
        own = [FIRST if run["from_reset"] else MID] + [MID] * (len(run["steps"]) - 1)
        types += own if run["ending"] == MID else [*own[:-1], run["ending"]]

    def column(key, rows=steps):
        return np.array([row[key] for row in rows])

    def stacked(observations):
        return {key: column(key, observations) for key in observations[0]}

    infos = {"tag": column("tag", runs)}
    if marked:
        infos["last_observation_missing"] = np.array([run["final"] is None for run in runs])
    return gb.TrajectoryBatch(
        env_spec=env_spec,
        observations=stacked([step["observation"] for step in steps]),
        last_observations=stacked([x["final"] or x["steps"][-1]["observation"] for x in runs]),
        actions=column("action"),
        rewards=column("reward"),
        step_types=np.array(types, gb.StepType),
        env_infos={key: column(key) for key in ("timestamp", "success")},
        agent_infos={"value": column("value")},
        episode_infos=infos,
        lengths=np.array([len(run["steps"]) for run in runs]),
        from_reset=column("from_reset", runs),
    )
