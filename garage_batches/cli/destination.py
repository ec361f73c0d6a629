"""Where a command writes."""

from argparse import Namespace
from pathlib import Path

from garage_batches.files.paths import is_url
from garage_batches.files.staging import destination


def destination_of(name: str, arguments: Namespace) -> Path:
    """The path or URL `name`. `--storage-options` is a source's alone if its scheme is another."""
    given = (x for y in vars(arguments).values() for x in (y if isinstance(y, list) else [y]))
    schemes = {str(x).partition(":")[0] for x in given if is_url(x)}
    return destination(name, arguments.storage_options if len(schemes) == 1 else None)
