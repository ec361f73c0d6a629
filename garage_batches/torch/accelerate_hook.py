"""Routes Accelerate's `prepare` through `accelerate_loader`, without importing Accelerate.

Accelerate has no way for a data set to say that it shards itself, so its function is wrapped.
"""

import importlib
import sys
from importlib.abc import MetaPathFinder


def install() -> None:
    """Wrap `prepare_data_loader` now if Accelerate is imported, and otherwise when it is."""
    if not _wrap() and not any(isinstance(finder, _WrapOnImport) for finder in sys.meta_path):
        sys.meta_path.insert(0, _WrapOnImport())


def _wrap() -> bool:
    caller = sys.modules.get("accelerate.accelerator")
    if not hasattr(caller, "Accelerator"):
        return False
    ours = importlib.import_module("garage_batches.torch.accelerate_loader").prepare_data_loader
    for module in (caller, sys.modules["accelerate.data_loader"]):
        vars(module)["prepare_data_loader"] = ours
    return True


class _WrapOnImport(MetaPathFinder):
    """Finds no module. It is asked for those that Accelerate imports after `Accelerator`."""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name.startswith("accelerate."):
            _wrap()
