"""Nests, spaces, the schema and its checks: what every other part stands on."""
