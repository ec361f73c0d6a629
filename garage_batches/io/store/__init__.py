"""The stored format: a folder of immutable shards, and one manifest that lists them."""

from garage_batches.io.store.dataset import Dataset, load
from garage_batches.io.store.writer import DatasetWriter, save

__all__ = ["Dataset", "DatasetWriter", "load", "save"]
