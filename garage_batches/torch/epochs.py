"""The count of epochs that a data set shares with its copies in a loader's workers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

MAX_WORKERS = 255
"""The most workers that one loader may have."""

# Ranks that were handed one dataset by their parent process each keep their own count.
_LOCAL_RANKS = 64
# One more count is of the loops before a process had a rank. Each rank's goes on from it.
_NO_RANK = _LOCAL_RANKS
# A loader's mark is below this bit, which is set in the later loops of persistent workers.
_AGAIN = 1 << 31


class Position(NamedTuple):
    """A batch, by the entropy that seeds every epoch, its epoch, and its number in that.

    `rotation` decides the ranks' shares, so all ranks must agree on it. It advances with the epoch,
    but not after a loop that was abandoned, as when one rank alone looks at a batch.
    """

    entropy: int
    epoch: int
    batch: int
    rotation: int = 0


class Epochs:
    """Where each loop over a data set starts, in memory that the workers share.

    A loader tells a worker nothing of the loop that it serves. So each worker notes, in one word,
    the number of the last loop that it joined and a mark of that loop's loader. A *plan* is a
    loop's number and its `Position`; the loops after it take the epochs after. The plan before the
    latest is kept too, for a worker that is slow to start.
    """

    def __init__(self, entropy: int) -> None:
        self._notes = torch.zeros(_NO_RANK + 1, MAX_WORKERS, dtype=torch.int64, device="cpu")
        self._plans = torch.zeros(_NO_RANK + 1, 2, 5, dtype=torch.int64, device="cpu")
        self._plans[_NO_RANK] = torch.tensor([1, *Position(entropy, 0, 0)], device="cpu")
        # The last loop that came to its end, and its rotation, in one word.
        self._ends = torch.zeros(_NO_RANK + 1, dtype=torch.int64, device="cpu")
        self._has_worked = False
        self._share()

    def begin(self, rank: int | None, worker: Any) -> tuple[int, Position]:
        """Join the loop that another worker has begun, or else begin one. Gives its number too.

        `worker` is what `get_worker_info` gave.
        """
        notes = self._notes.numpy()[_row(rank)]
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

    def end(self, rank: int | None, loop: int, rotation: int) -> None:
        """Note that a loop has come to its end, unless a later one has begun without waiting."""
        if loop == self._loops(rank):
            self._ends.numpy()[_row(rank)] = loop << 32 | rotation

    def upcoming(self, rank: int | None) -> Position:
        """Where the next loop will start, if the latest comes to its end."""
        loops = self._loops(rank)
        start = self._position(rank, loops + 1)
        if self._plan(rank, loops + 1)[0] > loops:
            return start
        return start._replace(rotation=self._position(rank, loops).rotation + 1)

    def plan(self, rank: int | None, start: Position, loop: int | None = None) -> None:
        """Make a loop start there: by default, the next."""
        plans, begun = self._plans.numpy()[_row(rank)], self._loops(rank)
        if plans[1, 0] <= begun:
            plans[0] = plans[1]
        plans[1] = begun + 1 if loop is None else loop, *start

    def _loops(self, rank: int | None) -> int:
        return int(self._notes.numpy()[_row(rank)].max()) >> 32

    def _plan(self, rank: int | None, loop: int) -> tuple[int, Position]:
        earlier, latest = self._plans[_row(rank)].tolist()
        first, *start = latest if latest[0] <= loop else earlier
        if not first:
            return 1, self._position(None, self._loops(None) + 1)
        return first, Position(*start)

    def _position(self, rank: int | None, loop: int) -> Position:
        first, start = self._plan(rank, loop)
        if loop == first:
            return start
        ended, rotation = divmod(int(self._ends[_row(rank)]), 1 << 32)
        rotation = start.rotation if ended < first else rotation + (ended < loop)
        return Position(start.entropy, start.epoch + loop - first, 0, rotation)

    def _share(self) -> None:
        for shared in (self._notes, self._plans, self._ends):
            shared.share_memory_()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        if "_ends" not in state:  # 0.2.0 had no rotations, and counted a lone process as rank 0
            rows = [*range(_LOCAL_RANKS), 0]
            self._notes = self._notes[rows]
            self._plans = torch.nn.functional.pad(self._plans[rows], (0, 1))
            self._ends = torch.zeros_like(self._notes[:, 0])
        self._share()


def _row(rank: int | None) -> int:
    return _NO_RANK if rank is None else rank % _LOCAL_RANKS
