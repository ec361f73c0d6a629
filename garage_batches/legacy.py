"""The modules that earlier releases' pickles name, and where their classes are now."""

import importlib
import sys
import types

_MOVED = {
    "batches.episodes": "batches.runs",
    "batches.trajectories": "batches.runs",
    "collect.replay": "replay.replay_buffer",
    "formats.in_place": "datasets.in_place",
    "frames.stack": "transforms.frame_stack",
    "io.store.dataset": "datasets.dataset",
    "sampling.normalizer": "transforms.normalizer",
    "sampling.replay": "replay.replay_buffer",
    "sampling.window_batch": "batches.windows",
    "store.dataset": "datasets.dataset",
    "store.views": "datasets.views",
}
_REMOVED_PACKAGES = ("frames", "io", "io.store")


def register_old_modules() -> None:
    """Make each old name importable, as pickle needs it to be."""
    for old in _REMOVED_PACKAGES:
        package = types.ModuleType(f"garage_batches.{old}")
        package.__path__ = []
        sys.modules[package.__name__] = package
    for old in _MOVED:
        sys.modules[f"garage_batches.{old}"] = _Moved(f"garage_batches.{old}")


class _Moved(types.ModuleType):
    """An old module. The new one is imported when a class is asked for."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # which tools ask of every module
            raise AttributeError(name)
        new = _MOVED[self.__name__.removeprefix("garage_batches.")]
        return getattr(importlib.import_module(f"garage_batches.{new}"), name)
