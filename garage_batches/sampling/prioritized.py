"""Prioritised replay, over any transition or window sampler."""

import base64
import functools
import threading
import zlib
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from garage_batches.core.arguments import fraction, positive
from garage_batches.core.arrays import Rows, ranges, to_host
from garage_batches.core.casts import real_array
from garage_batches.core.nest import Nest
from garage_batches.core.schema import contents
from garage_batches.core.table import RunSource
from garage_batches.core.types import ArrayLike, Index, Seed
from garage_batches.sampling import live
from garage_batches.sampling.hashes import Hashes, columns_of, hash_rows
from garage_batches.sampling.sampler import BETA, B, Draw, Fields, Places, Sampler, StepSampler
from garage_batches.sampling.sum_tree import Floats, SumTree

MAX_ALPHA = 4
MAX_PRIORITY = 1e60
"""With `MAX_ALPHA`, it keeps every sum finite."""

_PROBES = 512
"""How many of a buffer's steps a state has the hashes of."""


class Prioritized(Sampler[B]):
    """A sampler that draws each of another's items in proportion to its priority ** alpha.

    A new item has the greatest priority so far, which is 1 at first. Indexing is the other
    sampler's. Schaul et al. (2016), "Prioritized Experience Replay".

    Args:
        sampler: A `TransitionSampler` or a `WindowSampler` with no weights, over any source.
        alpha: How much priorities count. At 0, all items are equally likely.
        seed: An integer, or a `np.random.Generator`. The sampler's own stream is not used.
    """

    _is_uniform, _is_live, _num_prioritized = False, True, 1

    def __init__(self, sampler: Sampler[B], *, alpha: float = 0.6, seed: Seed = None) -> None:
        if not isinstance(sampler, StepSampler):
            raise TypeError(
                "Prioritized needs a TransitionSampler or a WindowSampler, but got a "
                f"{type(sampler).__name__}."
            )
        if not sampler._is_uniform:
            raise ValueError("The sampler has weights, which priorities would replace. Give none.")
        super().__init__(seed, None)
        self._sampler: StepSampler[B] = sampler
        self._alpha = fraction("alpha", alpha, MAX_ALPHA)
        self._batch_type, self._env_spec = sampler._batch_type, sampler._env_spec
        self._device, self._unknown, self._greatest = sampler._device, sampler._unknown, 1.0
        # The tree has a leaf for each item or, over a live source, for each slot.
        self._index = sampler._ring.index if sampler._is_live else None
        self._lock = sampler._source._lock if self._index else threading.RLock()
        self._tree = SumTree(self._index.capacity if self._index else len(sampler))
        # The ids below `_seen` have their leaves, but for those that wait for their runs to grow.
        self._seen, self._waiting = 0, np.arange(0)

    def __len__(self) -> int:
        return len(self._sampler)

    def __getitem__(self, key: Index) -> B:
        """Select as from the other sampler. Nothing is drawn."""
        return self._sampler[key]

    def _fields(self, items: Rows) -> Fields:
        fields = self._sampler._fields(items)
        self._unknown = self._sampler._unknown
        return fields

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return self._sampler._shapes()

    def draw(self, batch_size: int, *, beta: float = BETA) -> Draw[B]:
        """As `sample`, with each item's id and its weight, `(N * chance) ** -beta`.

        The weights are divided by the batch's greatest.
        """
        return self._weighted_draw(positive("batch_size", batch_size), fraction("beta", beta))

    def update(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Give the items of `draw.ids` these priorities, such as their absolute TD errors.

        A step that has since been overwritten is ignored. Of an id's priorities, the last stays.

        Raises:
            ValueError: A priority is negative or not finite. Nothing has changed.
        """
        names, values = _checked(ids, priorities)
        with self._lock:
            self._catch_up()
            if len(names) and names.max() >= self._seen:
                raise ValueError(f"ids has {names.max()}, which this sampler has never drawn.")
            held = self._index.holds(names) if self._index else names >= 0
            if np.count_nonzero(held) < len(held):
                names, values = names[held], values[held]
            self._tree.set(names % len(self._tree.leaves), values**self._alpha)
            self._greatest = float(values.max(initial=self._greatest))

    def _catch_up(self) -> None:
        """Give the greatest priority to the items that are new, and none to other new slots."""
        index, sampler, mass = self._index, self._sampler, self._greatest**self._alpha
        if index:
            sampler._settle()
        total = index.total if index else len(self._tree.leaves)
        if total == self._seen:
            return
        if not index:
            self._tree.set(np.arange(total), mass)
        else:
            oldest = total - index.filled
            new = np.arange(max(self._seen, oldest), total)
            ids = np.concatenate((self._waiting[self._waiting >= oldest], new))
            slots = ids % index.capacity
            anchors, fit, past_head = live.candidates(index, sampler._margins, slots)
            self._tree.set(slots, fit * mass)
            waiting = ids[past_head & ~fit & index.are_open(anchors.runs)]
            self._seen, self._waiting = total, waiting
        self._seen = total

    def _drawn_fields(
        self, rng: np.random.Generator, count: int, *, places: bool
    ) -> tuple[Fields, Places | None]:
        index, sampler = self._index, self._sampler
        with self._lock:
            self._catch_up()
            leaves = self._leaves(rng, count)
            found: Places | None
            if not index:
                fields, found = sampler._placed_fields(leaves)
            else:
                anchors, fit, _ = live.candidates(index, sampler._margins, leaves)
                while (
                    np.count_nonzero(fit) < count
                ):  # the steps or frames before them have been overwritten
                    self._tree.set(leaves[~fit], 0.0)
                    leaves[~fit] = self._leaves(rng, count - int(fit.sum()))
                    anchors, fit, _ = live.candidates(index, sampler._margins, leaves)
                fields, self._unknown = sampler._live_fields(anchors), sampler._unknown
                found = sampler._live_places(anchors, leaves) if places else None
            masses = self._tree.leaves.take(leaves)
        return fields, found and found._replace(rarities=masses.min(initial=np.inf) / masses)

    def _leaves(self, rng: np.random.Generator, count: int) -> Rows:
        leaves = self._tree.draw(rng, count) if count else np.arange(0)
        if leaves is not None:
            return leaves
        if self._index and not len(self):
            raise live.nothing_to_draw(self._index)
        raise ValueError("All priorities are 0, so nothing can be drawn. Add a little to each.")

    def state_dict(self) -> dict[str, Any]:
        """The random stream and the priorities, but no steps. JSON and `torch.save` take it."""
        with self._lock:
            self._catch_up()
            masses = self._tree.leaves[: self._seen].astype("<f8")
            return super().state_dict() | {
                "alpha": self._alpha,
                "size": len(self._tree.leaves),
                "greatest": self._greatest,
                "seen": self._seen,
                "waiting": self._waiting.tolist(),
                "masses": base64.b64encode(masses.data).decode(),
                **({"probes": self._probes()} if self._index else {"checksum": self._checksum}),
            }

    @functools.cached_property
    def _checksum(self) -> int:
        """That of a fixed source's items, in order."""
        source = self._sampler._source
        if isinstance(source, RunSource):
            anchors = self._sampler._anchors
            hashes = _hash_steps(source._table.steps, ranges(anchors.firsts, anchors.lasts + 1))
        else:
            hashes = _hash_steps(contents(source), np.arange(len(source)))
        return zlib.crc32(hashes.astype("<u8").data)

    def _probes(self, ids: Rows | None = None) -> list[list[int]]:
        """The id and hash of each of these steps that a buffer still holds. By default, of some.

        A checksum of them all would not do, since a buffer that was saved later has lost some.
        """
        index = self._index
        assert index is not None
        if ids is None:
            count = min(index.filled, _PROBES)
            ids = np.linspace(index.total - index.filled, index.total - 1, count).astype(np.int64)
        ids = ids[index.holds(ids)]
        runs, rows = index.runs_at(ids % index.capacity)
        hashes = _hash_steps(self._sampler._ring.table.steps, np.maximum(rows, runs.firsts))
        hashes[rows < runs.firsts] = 0  # a run's first observation, to which no step led
        probes: list[list[int]] = np.c_[ids, (hashes >> np.uint64(32)).astype(np.int64)].tolist()
        return probes

    def _has_steps_of(self, state: Mapping[str, Any]) -> bool:
        """Whether the state's priorities are of these steps. One from 0.2.0 does not say."""
        if not self._index:
            return "probes" not in state and state.get("checksum") in (None, self._checksum)
        saved = dict(state.get("probes", ()))
        held = self._probes(np.array(list(saved), np.int64))
        return "checksum" not in state and all(saved[name] == value for name, value in held)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state_dict()`, over the same data or a buffer saved then or later.

        Raises:
            ValueError: The steps are others, or in another order. Images are not compared.
        """
        if "masses" not in state:
            raise ValueError("The state has no priorities, so it is not that of a Prioritized.")
        with self._lock:
            self._catch_up()
            size, seen = len(self._tree.leaves), int(state["seen"])
            for name, own in (("alpha", self._alpha), ("size", size)):
                if state[name] != own:
                    raise ValueError(f"The state's {name} is {state[name]}, but here it is {own}.")
            if seen > self._seen:
                raise ValueError(
                    "The state has priorities of steps that this buffer has never had. Load the "
                    "buffer that was saved with it, and make the samplers over that."
                )
            if not self._has_steps_of(state):
                raise ValueError(
                    "The state's priorities are those of other steps, or of these in another "
                    "order. Make the sampler over the same runs in the same order, or over the "
                    "buffer that was saved with the state."
                )
            masses = np.frombuffer(base64.b64decode(state["masses"]), "<f8")
            if len(masses) != min(seen, size) or not (np.isfinite(masses) & (masses >= 0)).all():
                raise ValueError("The state's priorities are damaged.")
            greatest = fraction("The state's greatest priority", state["greatest"], MAX_PRIORITY)
            tree, waiting = SumTree(size), np.array(state["waiting"], np.int64)
            tree.set(np.arange(len(masses)), masses)
            super().load_state_dict(state)
            self._tree, self._greatest, self._seen, self._waiting = tree, greatest, seen, waiting

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Prioritized cannot be pickled or copied: a copy, as in a loader's worker, would "
            "miss every update. Use num_workers=0, and state_dict() for a checkpoint."
        )


def _hash_steps(fields: Mapping[str, Nest], rows: Rows) -> Hashes:
    """Without images, which are slow to decode, and may decode otherwise on another machine."""
    nests = tuple(fields[name] for name in ("observations", "actions", "rewards"))
    return hash_rows(columns_of(nests, images=False), rows)


def _checked(ids: ArrayLike, priorities: ArrayLike) -> tuple[Rows, Floats]:
    names, values = to_host(real_array("ids", ids)), to_host(real_array("priorities", priorities))
    if names.ndim != 1 or (len(names) and names.dtype.kind not in "iu"):
        raise ValueError(
            f"ids must be a draw's ids, but has dtype {names.dtype} and shape {names.shape}."
        )
    if values.shape not in (names.shape, (len(names), 1)):
        raise ValueError(f"priorities has shape {values.shape}, but there are {len(names)} ids.")
    values = values.ravel().astype(np.float64, copy=False)
    if np.count_nonzero(fit := (values >= 0) & (values <= MAX_PRIORITY)) < len(values):
        row = int(fit.argmin())
        raise ValueError(
            f"priorities has {values[row]} at row {row}, but must be from 0 to {MAX_PRIORITY:g}. "
            "None was changed."
        )
    return names.astype(np.int64, copy=False), values
