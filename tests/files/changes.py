"""Changing files that are in use."""

import sys

import pytest


def change_or_skip(change, path):
    """Windows refuses to change a file that is open or mapped."""
    try:
        change(path)
    except OSError:
        if sys.platform != "win32":
            raise
        pytest.skip("Windows keeps a file that is in use from changing")
