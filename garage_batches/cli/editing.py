"""The edits of `convert`: from its sources and options to the runs that it writes."""

import functools
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from garage_batches.audit.cameras import frame_axes, is_picture
from garage_batches.cli.terminal import WrongCall, as_wrong_call, complain, progress
from garage_batches.core.env_spec import EnvSpec
from garage_batches.core.errors import KeyPath, require
from garage_batches.core.nest import leaves, member
from garage_batches.datasets import views
from garage_batches.datasets.dataset import Dataset
from garage_batches.datasets.reading import Reader
from garage_batches.datasets.streaming import Streamed


def check_edits(arguments: Namespace, readers: Sequence[Reader]) -> None:
    """Refuse options that suit no source, before any is read."""
    keys = list(dict.fromkeys(key for reader in readers for key in _keys(reader.env_spec)))
    kept = [key for key in keys if key not in arguments.drop]
    names = arguments.rename or {}
    renamed = list(dict.fromkeys(names.get(key, key) for key in kept))
    sized = arguments.resize if isinstance(arguments.resize, dict) else {}
    for flag, named, known in (
        ("--drop", arguments.drop, keys),
        ("--rename", names, kept),
        ("--resize", sized, renamed),
    ):
        if odd := [key for key in named if key not in known]:
            has = f"have the keys {known}" if keys else "are not a dict"
            raise WrongCall(f"{flag} names {odd[0]!r}, but the observations {has}.")
    if bool(arguments.resample) != bool(arguments.actions):
        raise WrongCall(
            "--resample and --actions go together. Say whether a merged step has the first or "
            "the last of its actions, or for relative actions their sum."
        )
    for reader in readers if arguments.resample and not arguments.fps else ():
        if type(reader.metadata.get("fps")) not in (int, float):
            raise WrongCall(f"{reader.path} does not state its rate. Give it, as in --fps 30.")
    for reader in readers if arguments.fps else ():
        if type(fps := reader.metadata.get("fps")) in (int, float) and fps != arguments.fps:
            complain(
                "warning",
                f"{reader.path} states {fps:g} steps a second. --fps {arguments.fps:g} replaces "
                "that number and drops no step, so the speed changes. --resample keeps the speed.",
            )


def read_edited(
    arguments: Namespace, readers: Sequence[Reader]
) -> tuple[list[Streamed], Dataset[Any, Any]]:
    """Check the sources. Gives their streams, and a view of them all with the edits made."""
    streams, edited, done = [], [], 0
    tasks = np.full(total := sum(reader.episodes for reader in readers), None)
    for parts, task in arguments.task:
        tasks[_named("--task", parts, total)] = task
    with progress(total, "checking") as tell:
        for reader, chosen in zip(readers, _chosen_episodes(arguments, readers), strict=True):
            reader.on_progress = functools.partial(lambda before, n: tell(before + n), done)
            streams.append(Streamed(reader, arguments.on_invalid, chosen))
            edited.append(_edited(arguments, streams[-1], tasks[done:][streams[-1].episodes]))
            if len(readers) > 1:
                streams[-1].release()
            done += reader.episodes
    return streams, Dataset.concatenate(*edited, fill_missing=True)


def _chosen_episodes(arguments: Namespace, readers: Sequence[Reader]) -> list[NDArray[np.bool_]]:
    """Which stored episodes of each source to write. They are numbered through all the sources."""
    counts = [reader.episodes for reader in readers]
    chosen = _named("--episodes", arguments.episodes, total := sum(counts))
    chosen |= not arguments.episodes
    chosen &= ~_named("--drop-episodes", arguments.drop_episodes, total)
    if total and not chosen.any():
        raise WrongCall("No episode is left to write.")
    return np.split(chosen, np.cumsum(counts)[:-1])


def _named(flag: str, parts: Sequence[slice], total: int) -> NDArray[np.bool_]:
    """A mask of the episodes that an option names."""
    named = np.zeros(total, bool)
    for part in parts:
        if (last := max(part.start or 0, (part.stop or 0) - 1)) >= total:
            raise WrongCall(f"{flag} names episode {last}, but there are {total:,}, from 0.")
        named[part] = True
    return named


def _relabelled(view: Dataset[Any, Any], tasks: NDArray[Any]) -> Dataset[Any, Any]:
    """Runs whose new task is None keep the one that they have."""
    bare = view._view(views.without_step_tasks)
    if not all(tasks):
        old: Any = view.episode_infos_by_episode.get("task", view.metadata.get("task", ""))
        is_text = np.asarray(old).dtype.kind == "U" and np.ndim(old) <= 1
        if views.has_step_tasks(view._table) or not is_text:
            raise WrongCall(
                f"The tasks of {view.path} are not one text for each episode, so --task must name "
                "all of them or none. Write some apart with --episodes, and then join the two."
            )
        tasks = np.where(tasks.astype(bool), tasks, old)
    return bare.with_episode_infos(task=tasks.tolist())


def _edited(arguments: Namespace, source: Streamed, tasks: NDArray[Any]) -> Dataset[Any, Any]:
    """A source with the edits that the options name, in the order that the manual gives."""
    view: Dataset[Any, Any] = Dataset._over(source)
    with as_wrong_call():
        if arguments.fps:
            view = view.with_metadata(fps=arguments.fps)
        if any(tasks):
            view = _relabelled(view, tasks)
        if (crop := arguments.crop) is not None:
            for episode, length in zip(source.episodes, view.lengths.tolist(), strict=True):
                if not range(length)[crop]:
                    raise WrongCall(
                        f"--crop leaves none of the {length} steps of episode {episode} of "
                        f"{source.path}. Leave it out, with --drop-episodes."
                    )
            view = view.crop(crop.start, crop.stop)
        if arguments.resample:
            view = view.resample(arguments.resample, actions=arguments.actions)
        keys = _keys(view.env_spec)
        if (kept := [key for key in keys if key not in arguments.drop]) != keys:
            if not kept:
                raise WrongCall(f"--drop leaves {source.path} no observation.")
            view = view.select(observations=kept)
        if names := {key: new for key, new in (arguments.rename or {}).items() if key in kept}:
            view = view.rename(names)
        for path, size in _new_sizes(arguments.resize, view.env_spec):
            functions: Any = functools.partial(_resized, size)
            for key in reversed(path):
                functions = {key: functions}
            view = view.map(observations=functions)
    return view


def _keys(spec: EnvSpec) -> list[Any]:
    return list(specs) if isinstance(specs := spec._observation_leaves, dict) else []


def _new_sizes(resize: Any, spec: EnvSpec) -> list[tuple[KeyPath, tuple[int, int]]]:
    """The height and width for each picture that does not have them already."""
    by_key = resize.items() if isinstance(resize, dict) else ()
    sizes = {(key,): size for key, size in by_key if key in _keys(spec)}
    sizes |= {(): resize} if isinstance(resize, tuple) else {}
    found = []
    for start, size in sizes.items():
        members = leaves(member(spec._observation_leaves, start), start)
        if not (shapes := {path: leaf.shape for path, leaf in members if is_picture(leaf)}):
            where = f" under {start[0]!r}" if start else ""
            raise WrongCall(f"--resize finds no picture among the observations{where}.")
        for path, shape in shapes.items():
            if tuple(shape[axis] for axis in frame_axes(shape)) != size:
                found.append((path, size))
    return found


def _resized(size: tuple[int, int], frames: NDArray[Any]) -> NDArray[Any]:
    """8-bit colour is filtered. Depths and masks take the nearest pixel, which invents no value."""
    axes = [1 + axis for axis in frame_axes(frames.shape[1:])]
    frames = np.moveaxis(frames, axes, (-2, -1))
    if frames.dtype != np.uint8 or frames.ndim < 4 or frames.shape[-3] != 3:
        for axis, new in zip((-2, -1), size, strict=True):
            frames = frames.take((2 * np.arange(new) + 1) * frames.shape[axis] // (2 * new), axis)
        return np.moveaxis(frames, (-2, -1), axes)
    pillow = require("PIL.Image", "lerobot")
    frames = np.moveaxis(frames, -3, -1)
    resized = np.empty((*frames.shape[:-3], *size, 3), np.uint8)
    for at in np.ndindex(frames.shape[:-3]):
        resized[at] = pillow.fromarray(frames[at]).resize(size[::-1], pillow.Resampling.BILINEAR)
    return np.moveaxis(np.moveaxis(resized, -1, -3), (-2, -1), axes)
