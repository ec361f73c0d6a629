"""The short runs of the examples learn, as judged in the real environment."""

import importlib
import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.marks import slow

torch = pytest.importorskip("torch")

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def returns_in(printed):
    return {who: float(x) for who, x in re.findall(r"(\w+): mean return ([\d.]+)", printed)}


@pytest.fixture
def mean_returns(monkeypatch, capsys):
    def run(name):
        script = str(EXAMPLES / name)
        monkeypatch.setattr(sys, "argv", [script, "--short"])
        runpy.run_path(script, run_name="__main__")
        return returns_in(capsys.readouterr().out)

    return run


def test_behaviour_cloning(mean_returns):
    returns = mean_returns("behaviour_cloning.py")
    assert returns["expert"] == 500
    assert returns["clone"] > 400


def test_offline_q_learning(mean_returns):
    returns = mean_returns("offline_q_learning.py")
    assert returns["learner"] > 1.5 * returns["data"]


@pytest.fixture
def action_chunks(monkeypatch):
    """The example as a module, which a spawned worker can import too."""
    for name in ("av", "pyarrow", "PIL"):
        pytest.importorskip(name)
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("action_chunks")


@pytest.mark.slow
def test_action_chunks(action_chunks, capsys):
    action_chunks.main(short=True)
    returns = returns_in(capsys.readouterr().out)
    assert returns["expert"] == 1
    assert returns["clone"] >= 0.9


@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one(action_chunks, tmp_path, capsys):
    action_chunks.record(data := tmp_path / "data", 12, seed=0)
    per_epoch = len(action_chunks.load(data, seed=0)[0])
    assert per_epoch > 2

    def weights(output, updates):
        policy = action_chunks.main(data, tmp_path / output, updates)
        return torch.nn.utils.parameters_to_vector(policy.parameters())

    stopped = weights("broken", per_epoch + 1)
    resumed = weights("broken", 3 * per_epoch)
    assert f"resuming after update {per_epoch + 1}" in capsys.readouterr().out
    assert torch.equal(resumed, weights("unbroken", 3 * per_epoch))
    assert not torch.equal(resumed, stopped)


@pytest.mark.filterwarnings("ignore::garage_batches.DataWarning")
@pytest.mark.parametrize("name", [*slow("derived-v30-video"), "v30-rerun-novideo"])
def test_action_chunks_from_real_folders(action_chunks, real_data, name, capsys):
    action_chunks.main(real_data / "lerobot" / name, updates=2)
    assert re.search(r"update 2: held-out error \d", capsys.readouterr().out)
