"""Runs tests/ray/over_s3.py, with Ray's own isolation inside that of these tests."""

import pytest

from tests.ray.cluster import run_isolated, why_unavailable


@pytest.mark.slow
def test_over_s3(tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    options = ["-q", f"--basetemp={tmp_path / 'tmp'}", "-pno:cacheprovider"]
    done = run_isolated("-m", "pytest", "tests/ray/over_s3.py", *options, timeout=900)
    if done.returncode:
        pytest.fail(done.stdout + done.stderr, pytrace=False)
