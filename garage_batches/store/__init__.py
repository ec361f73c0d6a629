"""The stored format: a folder of immutable shards, and one manifest that lists them."""
