"""The modules that earlier releases' pickles name, and where their classes are now."""

import importlib
import sys
import types

_MOVED = {
    "batches.episodes": "batches.runs",
    "batches.trajectories": "batches.runs",
    "frames.stack": "transforms.frame_stack",
    "io.store.dataset": "store.dataset",
    "sampling.normalizer": "transforms.normalizer",
    "sampling.replay": "collect.replay",
    "sampling.window_batch": "batches.windows",
}
_REMOVED_PACKAGES = ("frames", "io", "io.store")


def register_old_modules() -> None:
    """Make each old name importable, as pickle needs it to be."""
    for old in _REMOVED_PACKAGES:
        package = types.ModuleType(f"garage_batches.{old}")
        package.__path__ = []
        sys.modules[package.__name__] = package
    for old, new in _MOVED.items():
        sys.modules[f"garage_batches.{old}"] = importlib.import_module(f"garage_batches.{new}")
