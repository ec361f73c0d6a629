"""The ```python blocks of each page run, in order, in one namespace and an empty folder."""

import importlib.util
import re
import shlex
import sys
import types
from pathlib import Path

import pytest

from garage_batches.cli import main

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^( *)```python *\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^garage-batches (.*)", re.MULTILINE)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))
    if "```python" in page.read_text(encoding="utf-8")
]
OPTIONAL = {"akro", "h5py", "matplotlib", "minari", "numba", "pandas", "PIL", "pyarrow", "ray"}
OPTIONAL |= {"av", "google_crc32c", "jax", "simplejpeg", "torch", "torchdata", "tqdm", "triton"}
OPTIONAL |= {"stable_baselines3", "tensordict", "zarr", "zstandard"}
OPTIONAL |= {"fsspec", "lerobot", "mo_gymnasium", "mpe2", "pettingzoo"}


def run_page(page, namespace):
    text = page.read_text(encoding="utf-8")
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == len(re.findall(r"^ *```python", text, re.MULTILINE)), "a fence is odd"
    for block in blocks:
        code = re.sub(f"(?m)^{block[1]}", "", block[2])
        # Blank lines in front make a traceback point at the page's own line.
        padding = "\n" * text.count("\n", 0, block.start(2))
        exec(compile(padding + code, page, "exec"), namespace)


def absent_dependency(error):
    """The optional package whose absence caused `error`, if that is what did."""
    while error and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__
    name = error and (error.name or "").partition(".")[0]
    return name if name in OPTIONAL and not importlib.util.find_spec(name) else None


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")  # a real module, so that what a page defines can be pickled
    monkeypatch.setitem(sys.modules, "page", module)
    try:
        run_page(page, vars(module))
    except ImportError as error:
        if name := absent_dependency(error):
            pytest.skip(f"{name} is not installed")
        raise
    if page == ROOT / "README.md":  # its commands take the files that its Python has made
        for line in COMMAND.findall(page.read_text(encoding="utf-8")):
            assert "://" in line or main(shlex.split(line, comments=True)) == 0


def test_a_broken_block_fails_at_its_own_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\n```py\nx = 1\n```\n  ```python\n  1 / x\n  ```\n")
    with pytest.raises(ZeroDivisionError) as caught:
        run_page(page, {})
    assert caught.tb.tb_next.tb_next.tb_lineno == 8
