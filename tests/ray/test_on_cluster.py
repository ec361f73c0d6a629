"""Runs the tests of `on_cluster.py` in one isolated process, and reports each of them."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.ray.cluster import run_isolated, why_unavailable

INNER = Path(__file__).with_name("on_cluster.py")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    if reason := why_unavailable():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("ray")
    report = folder / "report.xml"
    options = [f"--junitxml={report}", f"--basetemp={folder / 'tmp'}", "-pno:cacheprovider"]
    done = run_isolated("-m", "pytest", str(INNER), *options, timeout=900)
    assert report.exists(), done.stdout + done.stderr
    return {case.get("name"): case for case in ElementTree.parse(report).iter("testcase")}


@pytest.mark.parametrize("name", re.findall(r"^def (test_\w+)", INNER.read_text(), re.MULTILINE))
def test_on_two_nodes(outcomes, name):
    problems = [node for node in outcomes[name] if node.tag in ("failure", "error", "skipped")]
    if problems:
        pytest.fail("\n".join(node.text or node.get("message") for node in problems), pytrace=False)
