import re
import subprocess
import sys
from pathlib import Path

import pytest


def test_the_demo_runs_on_the_installed_package(torch, tmp_path):
    pytest.importorskip("numba")
    script = Path(__file__).parents[1] / "examples/demo.py"
    printed = subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True)
    assert printed.count("it is equal: True") == 4
    assert "8 episodes, 1,600 steps" in printed
    assert "observations has NaN at row 417, entry [2]" in printed
    means = [tuple(map(float, pair)) for pair in re.findall(r"go (\S+), mean GAE (\S+)", printed)]
    assert means[0] == pytest.approx(means[1], abs=0.01)
    assert means[2] == pytest.approx(means[3], abs=0.01)
