"""Batch in, batch out: normalising, flattening, relabelling and frame stacks."""
