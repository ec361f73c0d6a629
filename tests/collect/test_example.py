import runpy
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "ppo_cartpole.py"


def test_ppo_improves_on_a_random_policy(torch, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "--updates", "3"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    report = capsys.readouterr().out.splitlines()[0]
    assert float(report.split()[-1]) > 40  # random play lasts about 22 steps


@pytest.mark.slow
def test_dqn_improves_on_a_random_policy(torch):
    assert runpy.run_path(str(EXAMPLE.with_name("dqn_cartpole.py")))["main"](short=True) > 60
