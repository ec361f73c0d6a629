"""The file formats of other libraries. docs/formats.md describes them."""

from garage_batches.io.formats.reading import read
from garage_batches.io.formats.writing import write

__all__ = ["read", "write"]
