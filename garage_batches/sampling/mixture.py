"""Drawing each batch from several samplers, in fixed shares."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from garage_batches.batches.concatenate import join_fields
from garage_batches.batches.runs import TrajectoryBatch
from garage_batches.batches.segments import SegmentBatch
from garage_batches.batches.windows import WindowBatch, join_windows
from garage_batches.core.arguments import fraction, positive
from garage_batches.core.arrays import Rows, offsets_of, take_rows, to_host
from garage_batches.core.casts import real_array
from garage_batches.core.conventions import require_agreement
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import KeyPath, place
from garage_batches.core.layout import layout_of
from garage_batches.core.nest import Nest, map_leaves
from garage_batches.core.schema import contents, trusted
from garage_batches.core.types import ArrayLike, Seed
from garage_batches.core.unknown import KNOWN
from garage_batches.sampling.ids import tagged
from garage_batches.sampling.sampler import (
    BETA,
    NOT_YET,
    B,
    Draw,
    Fields,
    Outline,
    Places,
    Sampler,
    check_weights,
    device_of_fields,
)


class Mixture(Sampler[B]):
    """A sampler that gives each of several its share of every batch, in the order given.

    A share is exact where it is a whole number of items, and otherwise on average. Infos that only
    some sources have are zero-filled and marked. Samples fit the least spec that holds all the
    sources' bounds, and are tensors if any sampler's are. Indexing counts one sampler's items
    after another's, and `draw` gives each item's run and step in its own source.

    Args:
        samplers: All of one kind of item, with equal nests and shapes after any `map`. Sources
            whose metadata has the same feature names in another order are refused.
        weights: A finite, non-negative number for each. Its share is in proportion.
        seed: An integer, or a `np.random.Generator`. The samplers' own streams are not used.
    """

    _is_uniform = False

    def __init__(
        self, samplers: Sequence[Sampler[B]], weights: ArrayLike, *, seed: Seed = None
    ) -> None:
        super().__init__(seed, None)
        self._samplers = _checked(samplers)
        _compare(outlines := [x._outline() for x in self._samplers])
        shares = to_host(real_array("weights", weights)).astype(np.float64)
        if shares.shape != (count := len(self._samplers),):
            raise ValueError(f"weights has shape {shares.shape}, but there are {count} samplers.")
        check_weights(shares)
        sums = np.cumsum(shares / shares.max())
        self._bounds: list[float] = (sums / sums[-1]).tolist()
        self._drawn = [(i, self._samplers[i]) for i in np.flatnonzero(shares).tolist()]
        self._batch_type = self._samplers[0]._batch_type
        self._env_spec = functools.reduce(_hull, (x.env_spec for x in outlines))
        self._device = next(filter(None, (x._device for x in self._samplers)), None)
        self._is_live = any(x._is_live for x in self._samplers)
        self._is_mapped = any(x._is_mapped for x in self._samplers)
        self._follow_members()
        self._num_prioritized = sum(x._num_prioritized for x in self._samplers)
        if self._num_prioritized > 1:
            raise ValueError(
                "A mixture takes at most one Prioritized, whose update() then takes all of a "
                "draw's ids. Draw from each of several by itself."
            )

    def _follow_members(self) -> None:
        self._unknown = KNOWN.union(*(x._unknown for x in self._samplers))

    @property
    def _is_ragged(self) -> bool:
        """Whether an item has several rows in some field, as an episode has of steps."""
        return self._batch_type in (SegmentBatch, TrajectoryBatch)

    @functools.cached_property
    def _alike(self) -> bool:
        """Whether all give numpy arrays of one layout, now and always, and so simply join."""
        if self._is_live or self._is_mapped or self._is_ragged:
            return False
        parts = [sampler._fields(np.arange(0)) for sampler in self._samplers]
        layouts = list(map(layout_of, parts))
        return not any(map(device_of_fields, parts)) and layouts.count(layouts[0]) == len(layouts)

    def draw(self, batch_size: int, *, beta: float = BETA) -> Draw[B]:
        """As `sample`, with where each item came from. `beta` is for a `Prioritized` member."""
        return self._weighted_draw(positive("batch_size", batch_size), fraction("beta", beta))

    def state_dict(self) -> dict[str, Any]:
        """The random stream and any member's priorities. JSON and `torch.save` take it."""
        members = [x.state_dict() if x._num_prioritized else None for x in self._samplers]
        return super().state_dict() | {"members": members}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state_dict()`, with the same samplers in the same order."""
        if "members" in state:  # one from 0.2.0 has none, and its member's was saved beside it
            saved = {i: x for i, x in enumerate(state["members"]) if x is not None}
            own = [i for i, x in enumerate(self._samplers) if x._num_prioritized]
            if own != list(saved):
                raise ValueError(
                    f"The state has priorities for samplers {list(saved)}, but here samplers {own} "
                    "have them. Give the samplers as they were when it was saved."
                )
            for position, member in saved.items():
                self._samplers[position].load_state_dict(member)
        super().load_state_dict(state)

    def __len__(self) -> int:
        return sum(map(len, self._samplers))

    def _outline(self) -> Outline:
        outlines = [sampler._outline() for sampler in self._samplers]
        conventions = {path: x for outline in outlines for path, x in outline.conventions.items()}
        return Outline(self._env_spec, outlines[0].shapes, conventions)

    @property
    def _tag(self) -> int:
        return 0  # its ids have their tags

    def _fields(self, items: Rows) -> Fields:
        starts = offsets_of([len(sampler) for sampler in self._samplers])
        owners = starts[1:].searchsorted(items, "right")
        parts = [x._fields(items[owners == i] - starts[i]) for i, x in enumerate(self._samplers)]
        joined, order = self._joined(parts), owners.argsort(kind="stable").argsort()
        if self._is_ragged:
            return contents(trusted(self._batch_type, self._env_spec, joined, KNOWN)[order])
        return dict(take_rows(joined, order))

    def _drawn_fields(
        self, rng: np.random.Generator, count: int, *, places: bool
    ) -> tuple[Fields, Places | None]:
        # One shift for all the bounds rounds each share up or down, without bias. The bounds are
        # rounded first, so that a whole share stays whole where floats cannot spell it.
        shift, start, parts, found = rng.random(), 0, [], []
        for position, sampler in self._drawn:
            stop = min(int(round(self._bounds[position] * count, 6) + shift), count)
            fields, where = sampler._drawn_fields(rng, stop - start, places=places)
            parts.append(fields)
            found.append(where)
            start = stop
        return self._joined(parts), self._joined_places(found) if places else None

    def _joined_places(self, parts: list[Any]) -> Places:
        runs, steps = (np.concatenate([x[i] for x in parts]) for i in (0, 1))
        ids = []
        for (_, sampler), part in zip(self._drawn, parts, strict=True):
            own = tagged(part.ids, sampler._tag)
            is_inverted = sampler._num_prioritized < self._num_prioritized
            ids.append(np.minimum(own, ~own) if is_inverted else own)
        if not self._num_prioritized:
            return Places(runs, steps, np.concatenate(ids))
        rarities = [np.ones(len(x.runs)) if x.rarities is None else x.rarities for x in parts]
        return Places(runs, steps, np.concatenate(ids), np.concatenate(rarities))

    def _joined(self, parts: list[Fields]) -> Fields:
        if self._alike:
            return {name: _concatenated([part[name] for part in parts]) for name in parts[0]}
        if self._is_live or self._is_mapped:
            self._follow_members()
        devices = list(map(device_of_fields, parts))
        if len(set(devices)) > 1:
            device = self._device or next(filter(None, devices))
            parts = [contents(self._batch(part, device)) for part in parts]
        if self._batch_type is WindowBatch:
            return join_windows(parts, self._env_spec, fill_missing=True)
        return join_fields(self._batch_type, self._env_spec, parts, fill_missing=True)


def _concatenated(nests: list[Nest]) -> Nest:
    if type(nests[0]) is np.ndarray:
        return np.concatenate(nests)
    return nests[0] and map_leaves(lambda *xs: np.concatenate(xs), *nests)


def _checked(samplers: Any) -> list[Sampler[Any]]:
    if not isinstance(samplers, (list, tuple)) or not samplers:
        raise TypeError(f"Mixture needs a list of samplers, but got {samplers!r:.80}.")
    for position, sampler in enumerate(samplers):
        if not isinstance(sampler, Sampler):
            raise TypeError(
                f"samplers[{position}] is a {type(sampler).__name__}, not a sampler. Make a "
                "TransitionSampler or a WindowSampler of it."
            )
        kinds = [x._batch_type.__name__ for x in (samplers[0], sampler)]
        if kinds[0] != kinds[1]:
            raise ValueError(f"Sampler 0 gives a {kinds[0]}, but sampler {position} a {kinds[1]}.")
    return list(samplers)


def _compare(outlines: list[Outline]) -> None:
    first = outlines[0].shapes
    for position, (_, other, _) in enumerate(outlines):
        for where in first | other:
            shapes = first.get(where), other.get(where)
            if shapes[0] != shapes[1] and NOT_YET not in shapes:
                a, b = (f"of shape {x[where]}" if where in x else "absent" for x in (first, other))
                raise ValueError(
                    f"A mixture needs equal nests and shapes, but {where} is {a} in sampler 0 and "
                    f"{b} in sampler {position}. sampler.map() can pad or rename."
                )
    require_agreement([x.conventions for x in outlines], "sampler", only_order=True)


def _hull(a: EnvSpec, b: EnvSpec) -> EnvSpec:
    """The least spec that holds what either does."""
    if a == b:
        return a
    limits = a.max_episode_length, b.max_episode_length
    return EnvSpec(
        _space_hull(a._observation_leaves, b._observation_leaves, ("observations",)),
        _space_hull(a._action_leaves, b._action_leaves, ("actions",)),
        max(filter(None, limits)) if all(limits) else None,
        strict_bounds=a.strict_bounds and b.strict_bounds,
        reward_shape=a.reward_shape,
    )


def _space_hull(a: Nest, b: Nest, path: KeyPath) -> Any:
    """Members that differ in nest or shape are ones that windows do not read. They stay as `a`."""
    if isinstance(a, dict):
        other = b if isinstance(b, dict) else a
        return spaces.Dict([(k, _space_hull(x, other.get(k, x), (*path, k))) for k, x in a.items()])
    if isinstance(a, tuple):
        others = b if isinstance(b, tuple) and len(b) == len(a) else a
        return spaces.Tuple([_space_hull(x, others[i], (*path, i)) for i, x in enumerate(a)])
    b = b if getattr(b, "shape", None) == a.shape else a
    if (a.kind == "Text") != (b.kind == "Text"):
        raise ValueError(f"{place(str(path[0]), path[1:])} is text in only some of the samplers.")
    dtype = np.result_type(a.low, b.low)
    low, high = (
        np.asarray(x, dtype) for x in (np.minimum(a.low, b.low), np.maximum(a.high, b.high))
    )
    if a.kind == "Text":
        return spaces.Text(int(high), min_length=int(low), charset=a.charset | b.charset)
    if a.kind == b.kind == "MultiBinary":
        return spaces.MultiBinary(a.shape)
    if a.kind == b.kind == "Discrete":
        return spaces.Discrete(int(high) - int(low) + 1, start=int(low))
    if a.kind == b.kind == "MultiDiscrete":
        return spaces.MultiDiscrete(high.astype(np.int64) - low + 1, start=low)
    return spaces.Box(low, high, a.shape, dtype.type)
