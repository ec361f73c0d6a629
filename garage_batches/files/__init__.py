"""The file system: the one place that opens, lists and writes files.

`paths` lists folders and `file` reads files. The containers read through those two alone.
"""
