"""Each agent's own runs, out of joint ones."""

from collections.abc import Collection
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.core.arrays import Rows, ranges, take, take_rows, to_device, to_host
from garage_batches.core.errors import BatchError
from garage_batches.core.layout import is_mark
from garage_batches.core.nest import Nest
from garage_batches.core.run_index import MISSING_FINAL, Ending, RunIndex
from garage_batches.core.schema import trusted
from garage_batches.core.table import RunSource, Table, index_fields, runs_of
from garage_batches.core.types import ArrayT
from garage_batches.core.unknown import BOUNDARIES, Flag, require_known
from garage_batches.sampling.live import LiveSource

_FLAGS = ("alive", "joined", "terminated", "truncated")
_JOINT = (*_FLAGS, "next_joined", "final_missing", "index", "agents")


def by_agent(
    batch: RunSource[Any, Any, ArrayT]
    | SegmentBatch[Any, Any, ArrayT]
    | LiveSource[Any, Any, ArrayT],
) -> dict[Any, TrajectoryBatch[Any, Any, ArrayT]]:
    """Each agent's experience of a `JointEnv`, with a run for each of its lives.

    A run has that life's own ending and final observation, and none of the steps at which the agent
    was absent. Its episode infos `joint_run` and `joint_step` say where in `batch` it begins. In
    other infos, a dict by agent gives the agent's own member, and an array is kept whole.

    Args:
        batch: Runs, a segment, a `TrajectoryBuffer`, or a `Dataset`, which is read into memory.
    """
    table = runs_of(batch, "by_agent()")._table
    index, infos, spec = table.index, table.steps["env_infos"], table.env_spec
    require_known(index.unknown, "by_agent()", BOUNDARIES)
    agents = _agents(table)
    rows = ranges(index.firsts, index.lasts + 1)
    flags = {x: to_host(take(infos[x], rows)) for x in (*_FLAGS, "final_missing") if x in infos}
    names, found = set(map(str, agents)), {}
    for agent in agents:
        name = str(agent)
        places = to_host(take(infos["index"][name], rows)).astype(np.int64)
        own = {key: x[np.arange(len(rows)), places] != 0 for key, x in flags.items()}
        lives, runs = _lives(index, own)
        steps = dict(table.steps) | {
            "observations": table.steps["observations"][agent],
            "actions": table.steps["actions"][agent],
            "env_infos": _own(_without(infos, _JOINT), name, names) | _member(infos, name),
            "agent_infos": _own(table.steps["agent_infos"], name, names),
        }
        fields = dict(take_rows(steps, rows[own["alive"]]))
        entries = np.arange(lives.num_steps), places[own["alive"]]
        fields |= {
            "rewards": fields["rewards"][tuple(to_device(x, table.device) for x in entries)],
            "step_types": to_device(lives.step_types(), table.device),
            "env_infos": _without_full_marks(fields["env_infos"]),
            "last_observations": table.next_observations(runs, lives.lasts, (agent,)),
            "episode_infos_by_episode": _episode_infos(table, lives, runs, name, names),
            **index_fields(lives, table.device),
        }
        own_spec = attrs.evolve(
            spec,
            observation_space=spec.observation_space[agent],
            action_space=spec.action_space[agent],
            reward_shape=spec.reward_shape[1:],
        )
        found[agent] = trusted(TrajectoryBatch, own_spec, fields, lives.unknown)
    return found


def _agents(table: Table) -> list[Any]:
    """The agents, if the table is as a `JointEnv` leaves it."""
    infos, spec = table.steps["env_infos"], table.env_spec
    if lacking := [key for key in (*_FLAGS, "index") if key not in infos]:
        raise BatchError(
            f"by_agent() needs the steps of a JointEnv with their infos, but env_infos lacks "
            f"{lacking[0]!r}.",
            "env_infos",
        )
    names = sorted(key for key in infos["index"] if not is_mark(key, infos["index"]))
    for field in ("observations", "actions"):
        if not isinstance(nest := table.steps[field], dict) or sorted(map(str, nest)) != names:
            raise BatchError(f"by_agent() needs {field} by agent, with the keys {names}.", field)
    if spec.reward_shape[:1] != (len(names),):
        raise BatchError(
            f"by_agent() needs a reward for each of the {len(names)} agents, but reward_shape is "
            f"{spec.reward_shape}.",
            "rewards",
        )
    return list(spec._observation_leaves)


def _lives(index: RunIndex, flags: dict[str, NDArray[np.bool_]]) -> tuple[RunIndex, Rows]:
    """An agent's runs over the joint table's columns, and the joint run of each."""
    alive, ended = flags["alive"], flags["terminated"] | flags["truncated"]
    closes = ended | ~np.roll(alive, -1)
    closes[index.offsets[1:] - 1] = True
    firsts, lasts = (np.flatnonzero(alive & x) for x in (np.roll(closes | ~alive, 1), closes))
    runs = index.run_of_step[firsts].astype(np.int64)
    joint = index.select(runs)
    at_end = lasts == index.offsets[runs + 1] - 1
    # A life with no flag of its own ends as the joint run does, as under an outer time limit.
    endings = np.select(
        [flags["terminated"][lasts], flags["truncated"][lasts], at_end],
        [Ending.TERMINATED, Ending.TIMED_OUT, joint.endings],
        Ending.CUT,
    )
    missing = joint.missing_finals & at_end
    lives = attrs.evolve(
        joint.without(Flag.DROPPED * (ended[lasts] | ~at_end)),
        firsts=joint.firsts + firsts - index.offsets[runs],
        lengths=lasts - firsts + 1,
        endings=endings.astype(np.int8),
        from_reset=flags["joined"][firsts],
        missing_finals=missing | flags["final_missing"][lasts]
        if "final_missing" in flags
        else missing,
    )
    return lives, runs


def _episode_infos(table: Table, lives: RunIndex, runs: Rows, name: str, names: set[str]) -> Nest:
    """The joint run's, less those of its reset, which are not those of a life that began later."""
    infos = _without(table.runs["episode_infos_by_episode"], (*_JOINT, "state", MISSING_FINAL))
    steps = lives.firsts - table.index.firsts[runs]
    added: dict[str, NDArray[Any]] = {"joint_run": runs.copy(), "joint_step": steps}
    if lives.missing_finals.any():
        added[MISSING_FINAL] = lives.missing_finals.copy()
    return {
        **take_rows(_own(infos, name, names), lives.run_rows),
        **{key: to_device(x, table.device) for key, x in added.items()},
    }


def _member(infos: Nest, name: str) -> Nest:
    """The infos that the environment gave this agent."""
    given = infos.get("agents", {}).get(name, {})
    return given if isinstance(given, dict) else {"info": given}


def _without(infos: Nest, keys: Collection[str]) -> dict[str, Nest]:
    """The infos less these keys and their presence masks."""
    return {k: x for k, x in infos.items() if k not in keys and k.removeprefix("_") not in keys}


def _own(infos: Nest, name: str, names: set[str]) -> Nest:
    """The infos with this agent's member in place of each dict by agent."""
    shared: dict[str, Nest] = {}
    for key, x in _without(infos, names).items():
        if not isinstance(x, dict):
            shared.setdefault(key, x)  # not over the presence mask of the agent's own member
        elif not _without(x, names) and not isinstance(x.get(name, {}), dict):
            shared |= {key: x[name]} | ({f"_{key}": x[f"_{name}"]} if f"_{name}" in x else {})
        elif members := _own(x, name, names):
            shared[key] = members
    mine = infos.get(name, {})
    return shared | (mine if isinstance(mine, dict) else {name: mine})


def _without_full_marks(infos: Nest) -> Nest:
    """A key that the agent has at each of its steps needs no presence mask."""
    return {
        key: _without_full_marks(x) if isinstance(x, dict) else x
        for key, x in infos.items()
        if isinstance(x, dict) or not (is_mark(key, infos) and to_host(x).all())
    }
