"""What a source may leave unsaid, how that is recorded, and the one gate that refuses to guess.

A field that is unknown still has arrays, so that indexing, moving and saving need no special case.
They hold placeholders, which only code inside the package can read: zero rewards, the last
observation again, and the step type of a time-out or of a cut.
"""

from typing import Any, Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

from garage_batches.core.errors import UnknownError
from garage_batches.core.messages import Blank, Message, Option, sentences

Unknown: TypeAlias = frozenset[str]
Flags: TypeAlias = NDArray[np.int32]

ENDINGS, REWARDS, FINALS, BOUNDARIES = NAMES = (
    "endings",
    "rewards",
    "final_observations",
    "boundaries",
)
KNOWN: Unknown = frozenset()

FLAGS_FIELD = "_unknown_flags"
"""The optional field that has the `Flag` bits of each run, or of each end in a segment."""


class Flag:
    """The bits that say what is unknown about one run. The first four stand for `NAMES`."""

    ENDING: Final = 1
    REWARDS: Final = 2
    FINAL: Final = 4
    """Stored only for a segment's ends. A run has the episode info `MISSING_FINAL` instead."""
    BOUNDARY: Final = 8
    ENDED: Final = 16
    """With `ENDING`: the run was not cut, so it either terminated or timed out."""
    UNFLAGGED: Final = 32
    """With `BOUNDARY`: episodes may end anywhere in the run, so no step's outcome is certain."""
    BOTH_FLAGS: Final = 64
    """With `BOUNDARY`: the file has a time-out flag on the row that terminates the run."""
    DROPPED: Final = 128
    """`missing_final="drop"` has removed the step that an unknown or doubtful end belongs to."""
    NUMBER: Final = 256
    """With `BOUNDARY`, the bits from this one up let neighbours rejoin: see `tables.boundaries`."""


_BY_BITS = [frozenset(x for i, x in enumerate(NAMES) if bits >> i & 1) for bits in range(16)]

FAULTS = {
    ENDINGS: "the source does not say why some of its episodes ended",
    REWARDS: "the source has no rewards, in all or some of its episodes",
    FINALS: "the source lacks the final observation of a run that may not have terminated",
    BOUNDARIES: "the source's flags do not show where its episodes end",
}
ADVICE = {
    ENDINGS: Message(
        "Open it with $unknown_ending, 'timeout' or 'cut', or with $max_episode_length if "
        "the episodes that reach N steps timed out and the others terminated. A Dataset "
        "also has with_endings(), and a batch evolve(step_types=...).",
        unknown_ending="terminated",
        max_episode_length=Blank.NUMBER,
    ),
    REWARDS: Message(
        "If its file has them under another name, open it with ",
        Option("columns", {"rewards": "NAME"}),
        ". Otherwise give them with a Dataset's with_rewards() or a batch's evolve(rewards=...), "
        "or open it with $columns to make every reward 0, even in episodes that have some.",
        columns={"rewards": None},
    ),
    FINALS: Message(
        "Open it with $missing_final, which ends each such run one step earlier, at its "
        "last real observation. A batch also has evolve(last_observations=...), for the "
        "real ones.",
        missing_final="drop",
    ),
    BOUNDARIES: Message(
        "If no flag is set at all, open it with $max_episode_length to split it every N "
        "steps. Otherwise open it with $ends if the terminal flag marks success and not an "
        "end (and with $max_episode_length too, if time limits are not flagged), or with ",
        Option("ends", "both"),
        " if the flags mark every end and no more.",
        max_episode_length=Blank.NUMBER,
        ends="timeouts",
    ),
}


def names_in(bits: NDArray[Any]) -> Unknown:
    """What is unknown about any of the runs that have these `Flag` bits."""
    return _BY_BITS[int(np.bitwise_or.reduce(bits, None)) & 15]


def require_known(unknown: Unknown, purpose: str, *names: str) -> None:
    """Raise an UnknownError if `purpose`, which depends on `names`, would need a guess."""
    if unknown.isdisjoint(names):
        return
    needed = [name for name in NAMES if name in unknown and name in names]
    if BOUNDARIES in unknown and not unknown.isdisjoint({ENDINGS, FINALS} & set(names)):
        needed = [BOUNDARIES]  # which must be settled first, and may settle the others
    first, *others = needed
    said = [f"{purpose} would be a guess: {FAULTS[first]}.", ADVICE[first]]
    for name in others:
        said += [f"Also, {FAULTS[name]}.", ADVICE[name]]
    raise UnknownError(sentences(*said), first)


def of_transitions(unknown: Unknown) -> Unknown:
    """What is unknown about the transitions of runs.

    A last step that is known to need a missing final observation is no transition. If its ending
    is unknown too, it is one, and then no next observation is given.
    """
    return unknown if ENDINGS in unknown or FINALS not in unknown else unknown - {FINALS}
