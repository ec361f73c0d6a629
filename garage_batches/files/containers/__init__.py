"""Kinds of file that hold named arrays, as nests of columns."""
