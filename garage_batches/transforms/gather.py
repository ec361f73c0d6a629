"""TRANSITIONAL: use `core.table`."""

from garage_batches.core.table import runs_of

ordered = runs_of
