"""The short runs of the examples learn, as judged in the real environment."""

import re
import runpy
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")


@pytest.fixture
def mean_returns(monkeypatch, capsys):
    def run(name):
        script = str(Path(__file__).parents[2] / "examples" / name)
        monkeypatch.setattr(sys, "argv", [script, "--short"])
        runpy.run_path(script, run_name="__main__")
        found = re.findall(r"(\w+): mean return ([\d.]+)", capsys.readouterr().out)
        return {who: float(mean) for who, mean in found}

    return run


def test_behaviour_cloning(mean_returns):
    returns = mean_returns("behaviour_cloning.py")
    assert returns["expert"] == 500
    assert returns["clone"] > 400


def test_offline_q_learning(mean_returns):
    returns = mean_returns("offline_q_learning.py")
    assert returns["learner"] > 1.5 * returns["data"]
