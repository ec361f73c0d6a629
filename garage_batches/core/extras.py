"""Importing what only an extra installs."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import `module`, or raise an ImportError that names the extra which provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, which could not be imported ({error}). It comes with the "
            f"'{extra}' extra: run pip install \".[{extra}]\" in a checkout of garage_batches."
        ) from error
