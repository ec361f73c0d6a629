"""The count of epochs that a data set shares with its copies in a loader's workers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

MAX_WORKERS = 255
"""The most workers that one loader may have."""

# Ranks that were handed one dataset by their parent process each keep their own count.
_LOCAL_RANKS = 64
# A loader's mark is below this bit, which is set in the later loops of persistent workers.
_AGAIN = 1 << 31


class Position(NamedTuple):
    """A batch, by the entropy that seeds every epoch, its epoch, and its number in that."""

    entropy: int
    epoch: int
    batch: int


class Epochs:
    """Where each loop over a data set starts, in memory that the workers share.

    A loader tells a worker nothing of the loop that it serves. So each worker notes, in one word,
    the number of the last loop that it joined and a mark of that loop's loader. A *plan* is a
    loop's number and its `Position`; the loops after it take the epochs after. The plan before the
    latest is kept too, for a worker that is slow to start.
    """

    def __init__(self, entropy: int) -> None:
        self._notes = torch.zeros(_LOCAL_RANKS, MAX_WORKERS, dtype=torch.int64, device="cpu")
        self._plans = torch.tensor([[[1, entropy, 0, 0]] * 2] * _LOCAL_RANKS, device="cpu")
        self._has_worked = False
        self._share()

    def begin(self, rank: int, worker: Any) -> tuple[int, Position]:
        """Join the loop that another worker has begun, or else begin one. Gives its number too.

        `worker` is what `get_worker_info` gave.
        """
        notes = self._notes.numpy()[rank % _LOCAL_RANKS]
        latest = int(notes.max())
        loop, begun_by = divmod(latest, 1 << 32)
        slot, mark = 0, 0
        if worker:
            if (workers := worker.num_workers) > MAX_WORKERS:
                raise ValueError(
                    f"The loader has {workers} workers, but the limit is {MAX_WORKERS}."
                )
            # A loader gives its workers consecutive seeds.
            slot, mark = worker.id, 1 + (worker.seed - worker.id + workers) % (_AGAIN - 1)
            mark, self._has_worked = mark | _AGAIN * self._has_worked, True
        if not mark or notes[slot] == latest or begun_by not in (mark, mark | _AGAIN):
            loop += 1
        elif begun_by != mark:  # its loader left the first loop before this worker had started
            return loop, self._position(rank, loop)
        notes[slot] = loop << 32 | mark
        return loop, self._position(rank, loop)

    def upcoming(self, rank: int) -> Position:
        """Where the next loop will start."""
        return self._position(rank, self._loops(rank) + 1)

    def plan(self, rank: int, start: Position, loop: int | None = None) -> None:
        """Make a loop start there: by default, the next."""
        plans, begun = self._plans.numpy()[rank % _LOCAL_RANKS], self._loops(rank)
        if plans[1, 0] <= begun:
            plans[0] = plans[1]
        plans[1] = begun + 1 if loop is None else loop, *start

    def _loops(self, rank: int) -> int:
        return int(self._notes.numpy()[rank % _LOCAL_RANKS].max()) >> 32

    def _position(self, rank: int, loop: int) -> Position:
        earlier, latest = self._plans[rank % _LOCAL_RANKS].tolist()
        first, entropy, epoch, batch = latest if latest[0] <= loop else earlier
        return Position(entropy, epoch + loop - first, batch if loop == first else 0)

    def _share(self) -> None:
        for shared in (self._notes, self._plans):
            shared.share_memory_()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        self._share()
