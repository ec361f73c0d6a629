"""Runs the tests in inside/, where only loopback can be reached."""

from pathlib import Path

import pytest

from tests.marks import slow
from tests.remote.isolation import run_isolated, why_unavailable

INSIDE = Path(__file__).with_name("inside")


@pytest.mark.parametrize("marks", ["not slow", *slow("slow")])
def test_in_isolation(marks, tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    options = ["-q", "-m", marks, f"--basetemp={tmp_path / 'tmp'}", "-pno:cacheprovider"]
    done = run_isolated(
        "-m", "pytest", str(INSIDE), *options, capture_output=True, text=True, timeout=1800
    )
    if done.returncode:
        pytest.fail(done.stdout + done.stderr, pytrace=False)
