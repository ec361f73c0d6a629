"""The file system: the one place that opens, lists and writes files."""
