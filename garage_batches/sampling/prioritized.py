"""Prioritised replay, over any transition or window sampler."""

import base64
import functools
import threading
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from garage_batches.batches.segments import SegmentBatch
from garage_batches.core.arguments import fraction, positive
from garage_batches.core.arrays import Rows, to_host
from garage_batches.core.casts import real_array
from garage_batches.core.types import ArrayLike, Index, Seed
from garage_batches.sampling.ids import untagged
from garage_batches.sampling.mapped import MappedSampler
from garage_batches.sampling.sampler import (
    BETA,
    B,
    Draw,
    Fields,
    Outline,
    Places,
    Sampler,
    StepSampler,
)
from garage_batches.sampling.sources import Source
from garage_batches.sampling.sum_tree import Floats, SumTree
from garage_batches.sampling.windows import WindowSampler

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
        sampler: One of transitions, windows, segments or episodes, with no weights. It may be
            mapped.
        alpha: How much priorities count. At 0, all items are equally likely.
        seed: An integer, or a `np.random.Generator`. The sampler's own stream is not used.
    """

    _is_uniform, _is_live, _num_prioritized = False, True, 1
    _mapped: MappedSampler[B] | None = None
    """What it was given, if that is a map of `_sampler`."""

    def __init__(self, sampler: Sampler[B], *, alpha: float = 0.6, seed: Seed = None) -> None:
        if isinstance(sampler, MappedSampler):
            self._mapped, self._is_mapped, sampler = sampler, True, sampler._sampler
        if not isinstance(sampler, StepSampler):
            raise TypeError(
                "Prioritized needs a sampler of transitions, windows, segments or episodes, "
                f"but got a {type(sampler).__name__}."
            )
        if not sampler._is_uniform:
            raise ValueError("The sampler has weights, which priorities would replace. Give none.")
        super().__init__(seed, None)
        self._sampler: StepSampler[B] = sampler
        self._alpha = fraction("alpha", alpha, MAX_ALPHA)
        self._batch_type, self._device = sampler._batch_type, self._given._device
        self._greatest = 1.0
        self._own_lock = threading.RLock()
        with (source := sampler._items).lock:
            source.refresh()
            self._tree = SumTree(source.capacity)  # with a leaf for each slot
        # The ids below `_seen` have their leaves, but for those that wait for their runs to grow.
        self._seen, self._waiting = 0, np.arange(0)

    @property
    def _given(self) -> Sampler[B]:
        return self._sampler if self._mapped is None else self._mapped

    @property
    def _lock(self) -> Any:
        source = self._sampler._items
        return source.lock if source.is_live else self._own_lock

    def __len__(self) -> int:
        return len(self._sampler)

    def __getitem__(self, key: Index) -> B:
        """Select as from the other sampler. Nothing is drawn."""
        return self._given[key]

    def _fields(self, items: Rows) -> Fields:
        return self._finished(self._sampler._fields(items))

    def _finished(self, fields: Fields) -> Fields:
        """The other sampler's fields, after any map."""
        if self._mapped is not None:
            fields = self._mapped._mapped(fields)
        self._env_spec, self._unknown = self._given._env_spec, self._given._unknown
        return fields

    def _outline(self) -> Outline:
        return self._given._outline()

    @property
    def _tag(self) -> int:
        return self._sampler._tag

    def draw(self, batch_size: int, *, beta: float = BETA) -> Draw[B]:
        """As `sample`, with each item's id and its weight, `(N * probability) ** -beta`.

        The weights are divided by the batch's greatest.
        """
        return self._weighted_draw(positive("batch_size", batch_size), fraction("beta", beta))

    def update(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Give the items of `draw.ids` these priorities, such as their absolute TD errors.

        A step that has since been overwritten is ignored. Of an id's priorities, the last stays.
        A segment takes one priority for its row of ids. An episode takes that of its last step, so
        pass `np.repeat(priorities, draw.batch.lengths)`.

        Raises:
            ValueError: A priority is negative or not finite. Nothing has changed.
        """
        if self._batch_type is SegmentBatch and np.ndim(ids) == 2:
            ids = to_host(ids)[:, 0]
        names, values = _checked(ids, priorities)
        with self._lock:
            source = self._catch_up()
            if len(names) and names.item(names.argmax()) >= self._seen:
                names = untagged(names)
                if (newest := names.max()) >= self._seen:
                    raise ValueError(f"ids has {newest}, which this sampler has never drawn.")
            held = source.holds(names)
            if np.count_nonzero(held) < len(held):
                names, values = names[held], values[held]
            self._tree.set(source.slots_of(names), values**self._alpha)
            if len(values) and (greatest := values.item(values.argmax())) > self._greatest:
                self._greatest = greatest

    def _catch_up(self) -> Source:
        """Give the greatest priority to the items that are new, and none to other new slots."""
        source = self._sampler._items
        source.refresh()
        if (total := source.total) > self._seen:
            ids, waiting = source.ids_from(self._seen), self._waiting
            if len(waiting):
                ids = np.concatenate((waiting[waiting >= source.oldest], ids))
            slots = source.slots_of(ids)
            fit = source.are_items(slots)
            self._tree.set(slots, fit * self._greatest**self._alpha)
            self._seen, self._waiting = total, ids[source.may_become_items(slots) > fit]
        return source

    def _drawn_fields(
        self, rng: np.random.Generator, count: int, *, places: bool
    ) -> tuple[Fields, Places | None]:
        with self._lock:
            source = self._catch_up()
            slots = self._draw_slots(rng, count)
            # An item is lost when the steps or frames before it are overwritten.
            while np.count_nonzero(fit := source.are_items(slots)) < count:
                lost = slots[~fit]
                self._tree.set(lost, 0.0)
                # A segment's row may be lost for a time, when another run comes to follow its own.
                lost = lost[source.may_become_items(lost)]
                self._waiting = np.union1d(self._waiting, source.ids_in(lost))
                slots[~fit] = self._draw_slots(rng, count - int(fit.sum()))
            fields, found = self._sampler._fields_in(slots, rng), None
            if places:
                masses = self._tree.leaves.take(slots)
                least = masses.item(masses.argmin()) if count else 1.0
                found = Places(*source.places(slots)[:3], least / masses)
        return self._finished(fields), found

    def _draw_slots(self, rng: np.random.Generator, count: int) -> Rows:
        slots = self._tree.draw(rng, count) if count else np.arange(0)
        if slots is not None:
            return slots
        if not len(self):
            self._sampler._items.draw(rng, count)  # which says why there is no item
        raise ValueError("All priorities are 0, so nothing can be drawn. Add a little to each.")

    def state_dict(self) -> dict[str, Any]:
        """The random stream and the priorities, but no steps. JSON and `torch.save` take it."""
        with self._lock:
            is_live = self._catch_up().is_live
            masses = self._tree.leaves[: self._seen].astype("<f8")
            return super().state_dict() | {
                "alpha": self._alpha,
                "size": len(self._tree.leaves),
                "greatest": self._greatest,
                "seen": self._seen,
                "waiting": self._waiting.tolist(),
                "masses": base64.b64encode(masses.data).decode(),
                **({"probes": self._probes()} if is_live else {"checksum": self._checksum}),
            }

    @functools.cached_property
    def _checksum(self) -> int:
        """That of a fixed source's items, in order."""
        hashes = self._sampler._items.hashes(np.arange(len(self)))
        return zlib.crc32(hashes.astype("<u8").data)

    def _probes(self, ids: Rows | None = None) -> list[list[int]]:
        """The id and hash of each of these steps that a buffer still holds. By default, of some.

        A checksum of them all would not do, since a buffer that was saved later has lost some.
        """
        source = self._sampler._items
        if ids is None:
            count = min(source.total - source.oldest, _PROBES)
            ids = np.linspace(source.oldest, source.total - 1, count).astype(np.int64)
        ids = ids[source.holds(ids)]
        hashes = source.hashes(source.slots_of(ids))
        probes: list[list[int]] = np.c_[ids, (hashes >> np.uint64(32)).astype(np.int64)].tolist()
        return probes

    def _has_steps_of(self, state: Mapping[str, Any]) -> bool:
        """Whether the state's priorities are of these steps. One from 0.2.0 does not say."""
        if not self._sampler._items.is_live:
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
            if "checksum" not in state and "probes" not in state:
                state = self._with_final_windows(state)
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

    def _with_final_windows(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """A state from 0.2.0, whose windows never reached a final observation. Those are new."""
        if not isinstance(self._sampler, WindowSampler):
            return state
        source, masses = (
            self._sampler._items,
            np.frombuffer(base64.b64decode(state["masses"]), "<f8"),
        )
        slots = np.arange(min(len(masses), source.total) if source.is_live else len(self))
        is_new = source.are_items(slots)
        is_new[is_new] = self._sampler._hold_finals(slots[is_new])
        # A buffer had a slot for each of them, with no priority. A fixed source had none.
        kept = masses[~is_new] if source.is_live and len(masses) == len(slots) else masses
        if not is_new.any() or len(kept) != np.count_nonzero(~is_new):
            return state
        every = np.full(len(slots), state["greatest"] ** self._alpha, "<f8")
        every[~is_new] = kept
        sizes = {} if source.is_live else dict.fromkeys(("size", "seen"), len(every))
        return {**state, **sizes, "masses": base64.b64encode(every.data)}

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:  # so that the priorities are of one moment, no later than the buffer's
            return vars(self) | {"_own_lock": None, "_tree": self._tree.leaves.copy()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        masses = state["_tree"]
        vars(self).update(state, _own_lock=threading.RLock(), _tree=SumTree(len(masses)))
        self._tree.set(np.arange(len(masses)), masses)


def _checked(ids: ArrayLike, priorities: ArrayLike) -> tuple[Rows, Floats]:
    names, values = to_host(real_array("ids", ids)), to_host(real_array("priorities", priorities))
    if names.ndim != 1 or (len(names) and names.dtype.kind not in "iu"):
        raise ValueError(
            f"ids must be a draw's ids, but has dtype {names.dtype} and shape {names.shape}."
        )
    if values.shape not in (names.shape, (len(names), 1)):
        raise ValueError(f"priorities has shape {values.shape}, but there are {len(names)} ids.")
    values = values.ravel().astype(np.float64, copy=False)
    # argmin and argmax find a NaN too, and cost less than comparing every value.
    if (
        len(values)
        and not 0 <= values.item(values.argmin()) <= values.item(values.argmax()) <= MAX_PRIORITY
    ):
        row = int(((values >= 0) & (values <= MAX_PRIORITY)).argmin())
        raise ValueError(
            f"priorities has {values[row]} at row {row}, but must be from 0 to {MAX_PRIORITY:g}. "
            "None was changed."
        )
    return names.astype(np.int64, copy=False), values
