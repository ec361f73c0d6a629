"""The manual's code runs, and its links resolve.

A page's ```python blocks and the `garage-batches` lines of its ```sh blocks run in order, in one
namespace and an empty folder.
"""

import importlib.util
import re
import shlex
import sys
import types
from pathlib import Path

import pytest

from garage_batches.cli import main

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^( *)```(\w*) *\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\(([^)\s]+)\)")
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
# Its code needs a cluster, so tests/ray/on_cluster.py runs it.
RAY = ROOT / "docs/reference/ray.md"
OPTIONAL = {"akro", "h5py", "matplotlib", "minari", "numba", "pandas", "PIL", "pyarrow", "ray"}
OPTIONAL |= {"av", "google_crc32c", "jax", "simplejpeg", "torch", "torchdata", "tqdm", "triton"}
OPTIONAL |= {"stable_baselines3", "tensordict", "zarr", "zstandard"}
OPTIONAL |= {"fsspec", "lerobot", "mo_gymnasium", "mpe2", "pettingzoo"}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks_of(page):
    """Each block's language, its code, and the number of lines before that."""
    text = page.read_text(encoding="utf-8")
    blocks = list(BLOCK.finditer(text))
    assert 2 * len(blocks) == len(re.findall(r"(?m)^ *```", text)), "a fence is odd"
    return [
        (block[2], re.sub(f"(?m)^{block[1]}", "", block[3]), text.count("\n", 0, block.start(3)))
        for block in blocks
    ]


def commands_in(script):
    lines = (shlex.split(line, comments=True) for line in script.replace("\\\n", "").splitlines())
    return [words[1:] for words in lines if words[:1] == ["garage-batches"]]


def has_code(page):
    return any(
        language == "python" or (language == "sh" and commands_in(code))
        for language, code, _ in blocks_of(page)
    )


def run_page(page, namespace):
    for language, code, line in blocks_of(page):
        if language == "python":
            # Blank lines in front make a traceback point at the page's own line.
            exec(compile("\n" * line + code, page, "exec"), namespace)
        elif language == "sh":
            for command in commands_in(code):
                run_command(command)


def run_command(command):
    # The command reports a missing extra as it does any failure, so look for those first.
    if command[0] == "show" or "--plot" in command:
        pytest.importorskip("matplotlib")
    if any(word.endswith(".parquet") for word in command):
        pytest.importorskip("pyarrow")
    assert main(command) == 0, command


def absent_dependency(error):
    """The optional package whose absence caused `error`, if that is what did."""
    while error and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__
    name = error and (error.name or "").partition(".")[0]
    return name if name in OPTIONAL and not importlib.util.find_spec(name) else None


@pytest.mark.parametrize("page", [p for p in PAGES if has_code(p) and p != RAY], ids=name_of)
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


def test_a_broken_block_fails_at_its_own_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\n```text\nx = 1\n```\n  ```python\n  1 / x\n  ```\n")
    with pytest.raises(ZeroDivisionError) as caught:
        run_page(page, {})
    assert caught.tb.tb_next.tb_next.tb_lineno == 8


def test_a_failing_command_fails_its_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = tmp_path / "page.md"
    page.write_text("```sh\nmake demo\ngarage-batches info \\\n  absent  # no such file\n```\n")
    with pytest.raises(AssertionError, match=r"\['info', 'absent'\]"):
        run_page(page, {})


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_code_escapes_under_another_name(page):
    languages = {language for language, _, _ in blocks_of(page)}
    signatures = {"py"} if page.name == "api.md" else set()
    assert languages <= {"python", "sh", "text", "json", *signatures}


def prose_of(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in LINK.findall(re.sub(r"`[^`\n]*`", "", prose_of(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if "://" not in link and not (
            target.exists() and (not anchor or anchor in anchors_of(target))
        ):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`, c\n[1](#a-b-c) [2](page.md#d) [3](gone.md) `x[0](y)` [4](page.md)\n")
    assert list(broken_links(page)) == ["page.md#d", "gone.md"]
