"""The programs in each release's manual still run, or CHANGELOG.md has their upgrade step."""

import subprocess
import sys
import types

import pytest

from tests.test_docs import ROOT, run_page

RELEASES = {"0.1.0": "04e9398", "0.2.0": "0b59af1"}
UPGRADES = {'gb.read("flat.npz")': 'missing_final="drop"'}
"""A call that must change, and the argument that the changelog says to add."""


def git(*arguments):
    done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, encoding="utf-8")
    if done.returncode:
        pytest.skip("needs the repository's history")
    return done.stdout


@pytest.mark.slow
@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("release", RELEASES)
def test_a_released_manual_runs(torch, release, tmp_path, monkeypatch):
    names = git("ls-tree", "-r", "--name-only", RELEASES[release]).split()
    pages = [name for name in names if name.endswith(".md")]
    assert len(pages) > 10
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    for number, name in enumerate(pages):
        text = git("show", f"{RELEASES[release]}:{name}").replace("```sh", "```text")
        for call, argument in UPGRADES.items():
            assert argument in changelog
            text = text.replace(call, f"{call[:-1]}, {argument})")
        (folder := tmp_path / str(number)).mkdir()
        (page := folder / name.rpartition("/")[2]).write_text(text, encoding="utf-8")
        monkeypatch.chdir(folder)
        monkeypatch.setitem(sys.modules, "page", types.ModuleType("page"))
        run_page(page, vars(sys.modules["page"]))
