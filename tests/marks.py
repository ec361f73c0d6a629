"""Marks for some of a test's parameters."""

import pytest


def slow(*values):
    """These values, as parameters that are left to `make test-slow`."""
    return [pytest.param(x, marks=pytest.mark.slow) for x in values]
