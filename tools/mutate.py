"""Mutate the checks and the estimators, and print each mutant that no test notices.

No file is changed: each mutant replaces one function's code in a forked process (POSIX only), and
meets the tests that reach its lines, recent killers first. Property tests and slow tests are left
out, so the whole suite kills at least as many. numba kernels run as plain Python.

    python tools/mutate.py                              # everything
    python tools/mutate.py targets functional.py > log  # some files or folders of the package
    python tools/mutate.py targets --only log --skip triton --slowest 5  # survivors, more tests
"""

import argparse
import ast
import collections
import contextlib
import gc
import importlib
import itertools
import multiprocessing
import os
import re
import resource
import sys
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = ROOT / "garage_batches"
CHECK_TESTS = (
    "tests/core tests/batches tests/laws tests/torch/test_convert.py "
    "tests/replay/test_replay_buffer.py"
)
SOURCES = [  # files, the functions in them to mutate, and the tests to run
    ("core/values.py core/validate.py core/casts.py core/layout.py", ".*", CHECK_TESTS),
    ("core/run_index.py core/table.py", ".*", f"{CHECK_TESTS} tests/sampling"),
    ("batches/constructor.py", ".*", CHECK_TESTS),
    (
        "batches/runs.py batches/time_steps.py batches/segments.py",
        "_sizes|_complete|_check_endings|_misplaced|_shift|_refuse",
        CHECK_TESTS,
    ),
    ("functional.py targets/*.py targets/backends/*.py", ".*", "tests/targets"),
]
SPARED = "triton|compiled|_in_registers"  # what needs a GPU or a compiler, or has run on import
HEAVY = "triton|torchrl|compile|machine|jax|long_float32"  # large imports, or long as plain Python
PAIRS = (
    "Lt:LtE Gt:GtE Eq:NotEq Is:IsNot In:NotIn And:Or Add:Sub Mult:Div FloorDiv:Mod BitAnd:BitOr "
    "min:max any:all argmin:argmax low:high floor:ceiling terminated:truncated rho_clip:c_clip"
)
SWAPS = {a: b for pair in PAIRS.split() for a, b in (pair.split(":"), pair.split(":")[::-1])}


def variants(node: ast.AST) -> Iterator[tuple[str, Any]]:
    """Each small change to a node, as the name of a field and its new value."""
    for name, value in ast.iter_fields(node):
        if name == "op" and (other := SWAPS.get(type(value).__name__)):
            yield name, getattr(ast, other)()
        elif name in ("attr", "id") and value in SWAPS:
            yield name, SWAPS[value]
        elif name == "test":
            yield from ((name, ast.Constant(flag)) for flag in (True, False))
        elif isinstance(node, ast.Constant) and name == "value":
            if isinstance(value, (int, float)):
                yield name, not value if isinstance(value, bool) else value + 1
            elif isinstance(value, str) and re.fullmatch(r"\w+", value):  # a name, not a message
                yield name, value.swapcase()
        elif isinstance(value, ast.UnaryOp):
            yield name, value.operand
        elif isinstance(value, list):
            for i, item in enumerate(value):
                for new in _replacements(node, item):
                    yield name, [*value[:i], *new, *value[i + 1 :]]


def _replacements(parent: ast.AST, item: Any) -> Iterator[list[Any]]:
    if isinstance(item, ast.cmpop):
        yield [getattr(ast, SWAPS[type(item).__name__])()]
    if isinstance(item, ast.UnaryOp):
        yield [item.operand]
    if isinstance(parent, ast.BoolOp):
        yield [ast.Constant(isinstance(parent.op, ast.And))]
    if isinstance(item, ast.keyword):
        yield []
    stores = isinstance(item, ast.Assign) and isinstance(item.targets[0], ast.Subscript)
    calls = isinstance(item, ast.Expr) and isinstance(item.value, ast.Call)
    if stores or calls or isinstance(item, (ast.AugAssign, ast.Raise, ast.Continue)):
        yield [ast.Pass()]


def nodes(node: Any) -> Iterator[Any]:
    """The nodes that run: no annotations or decorators."""
    yield node
    for name, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and name not in (
                "annotation",
                "returns",
                "decorator_list",
            ):
                yield from nodes(child)


def sources(chosen: list[str]) -> Iterator[tuple[Path, str, str]]:
    """Each file of `SOURCES` that is among these files and folders, with its names and tests."""
    for globs, names, tests in SOURCES:
        for path in sorted(path for glob in globs.split() for path in PACKAGE.glob(glob)):
            if any(path.is_relative_to(PACKAGE / place) for place in chosen):
                yield path, names, tests


def functions(chosen: list[str]) -> Iterator[tuple[Path, ast.Module, ast.FunctionDef]]:
    """The functions and methods to mutate, each with its file and that file's tree."""
    for path, names, _ in sources(chosen):
        tree = ast.parse(path.read_text())
        for top in tree.body:
            for node in top.body if isinstance(top, ast.ClassDef) else [top]:
                if not isinstance(node, ast.FunctionDef) or not re.fullmatch(names, node.name):
                    continue
                if not re.search(SPARED, path.name + node.name):
                    yield path, tree, node


def change(before: str, after: str) -> str:
    """The part of a statement that a mutation changed, with a little of what surrounds it."""
    before, after = (" ".join(text.split()) for text in (before, after))
    head = len(os.path.commonprefix([before, after]))  # noqa: RUF071 (text, not paths)
    tail = len(os.path.commonprefix([before[head:][::-1], after[head:][::-1]]))  # noqa: RUF071
    was, now = (text[head : len(text) - tail][:70] for text in (before, after))
    return f"{before[:head][-45:]}«{was} → {now}»{before[len(before) - tail :][:25]}"


def install(live: Any, tree: ast.Module, definition: ast.FunctionDef) -> None:
    """Give a function that is already imported the code and defaults of its changed definition."""
    codes = [compile(ast.fix_missing_locations(tree), live.__code__.co_filename, "exec")]
    for code in codes:
        codes += [c for c in code.co_consts if isinstance(c, types.CodeType)]
    live.__code__ = next(c for c in codes if c.co_qualname == live.__code__.co_qualname)
    arguments, scope = definition.args, live.__globals__
    live.__defaults__ = tuple(eval(ast.unparse(x), scope) for x in arguments.defaults)
    keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    live.__kwdefaults__ = {a.arg: eval(ast.unparse(x), scope) for a, x in keywords if x}


def forked(job: Callable[..., Any], *arguments: Any, seconds: int) -> Any:
    """What `job` returns in a child process, or "crash" if that dies or uses up its CPU time."""
    ours, theirs = multiprocessing.Pipe()
    if not (pid := os.fork()):
        try:
            resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
            resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
            theirs.send(job(*arguments))
        finally:
            os._exit(0)
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        return "crash"
    finally:
        os.waitpid(pid, 0)


def passes(test: Any) -> bool:
    """Run one test, with its fixtures."""
    from _pytest.runner import runtestprotocol

    return not any(report.failed for report in runtestprotocol(test, log=False))


def survey(tests: list[Any], files: set[str], slowest: float) -> tuple[dict[int, Any], list[str]]:
    """Each quick test's CPU time and the lines of `files` that it reaches, and what they import."""

    def trace(frame: Any, *_: Any) -> Any:
        if frame.f_code.co_filename in files:
            lines.add((frame.f_code.co_filename, frame.f_lineno))
            return trace

    found, imported = {}, []
    for index, test in enumerate(tests):
        start, lines, loaded = time.process_time(), set[Any](), len(sys.modules)
        sys.settrace(trace)  # on the first run, since a second would skip whatever is cached
        passed = passes(test)
        sys.settrace(None)
        if not passed:
            print(f"{test.nodeid} fails with no mutation, and is left out.", file=sys.stderr)
        elif (cost := max(0.002, time.process_time() - start)) < slowest:
            found[index] = cost, lines
            imported += list(sys.modules)[loaded:]
    return found, imported


class Mutator:
    """A pytest plugin that runs the collected tests against each mutant."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.seconds = options, options.seconds
        self.only = options.only and set(options.only.read_text().splitlines())
        self.kills: dict[int | None, float] = {}  # when each test last killed a mutant

    def pytest_runtestloop(self, session: Any) -> bool:
        """Print the survivors, then the counts."""
        tests = [t for t in session.items if not getattr(t.obj, "is_hypothesis_test", False)]
        self.tests = [t for t in tests if not re.search(self.options.skip, t.nodeid)]
        self.targets = list(functions(self.options.files))
        files = {str(path) for path, _, _ in self.targets}
        self.reach, imported = forked(survey, self.tests, files, self.options.slowest, seconds=900)
        for module in imported:  # once, and not in every fork
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
        self.live = {
            (f.__code__.co_filename, f.__code__.co_firstlineno): f
            for f in gc.get_objects()
            if type(f) is types.FunctionType and "<" not in f.__code__.co_qualname
        }
        gc.freeze()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            counts = sum(pool.imap(work, range(len(self.targets))), collections.Counter[str]())
        print(f"{counts.total()} mutants: {dict(counts)}")
        return True

    def choose(self, lines: set[Any]) -> list[int]:
        """Tests that reach these lines: killers, then a case of each function in turn."""
        turns: dict[Any, Iterator[int]] = collections.defaultdict(itertools.count)
        reaching = sorted((cost, i) for i, (cost, seen) in self.reach.items() if lines & seen)
        ranked = sorted(
            (-self.kills.get(i, 0), next(turns[self.tests[i].obj]), cost, i) for cost, i in reaching
        )
        spent = itertools.accumulate(cost for _, _, cost, _ in ranked)
        return [r[-1] for r, total in zip(ranked, spent, strict=True) if total <= self.seconds]

    def attempt(self, order: list[int], *mutant: Any) -> int | None:
        """The first test that the mutant fails."""
        install(*mutant)
        return next((index for index in order if not passes(self.tests[index])), None)

    def mutate(self, path: Path, tree: ast.Module, definition: ast.FunctionDef) -> Iterator[str]:
        """Try each mutant of one function, and yield its fate."""
        first = min(node.lineno for node in [definition, *definition.decorator_list])
        mutant = self.live[str(path), first], tree, definition
        for node in list(nodes(definition)):
            if isinstance(node, ast.stmt):
                statement, before = node, ast.unparse(node)
                lines = {(str(path), n) for n in range(node.lineno, (node.end_lineno or 0) + 1)}
            for name, new in variants(node):
                old = getattr(node, name)
                setattr(node, name, new)
                after = ast.unparse(statement)
                label = f"{path.name} {definition.name}: {change(before, after)}"
                if before != after and (not self.only or f"survived {label}" in self.only):
                    limit = 3 + int(3 * self.seconds)
                    killer = forked(self.attempt, self.choose(lines), *mutant, seconds=limit)
                    self.kills[killer] = time.monotonic()
                    fate = {None: "survived", "crash": "crashed"}.get(killer, "killed")
                    if fate != "killed":
                        print(fate, label, flush=True)
                    yield fate
                setattr(node, name, old)


def work(index: int) -> collections.Counter[str]:
    """Count the fates of one function's mutants, in a worker that inherited `mutator`."""
    return collections.Counter(mutator.mutate(*mutator.targets[index]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="*", default=["."], help="within garage_batches/")
    parser.add_argument("--tests", nargs="+", help="in place of those that suit the files")
    parser.add_argument("--skip", default=HEAVY, help="a pattern of tests to leave out")
    parser.add_argument("--slowest", type=float, default=0.2, help="seconds that a test may take")
    parser.add_argument("--seconds", type=float, default=10, help="of tests for each mutant")
    parser.add_argument("--only", type=Path, help="an earlier run's output: try its survivors")
    options = parser.parse_args()
    suited = {test for _, _, tests in sources(options.files) for test in tests.split()}
    if not suited:
        parser.error("none of these files is in SOURCES")
    mutator = Mutator(options)
    os.chdir(ROOT)
    sys.path.insert(0, str(ROOT))
    os.environ |= {"NUMBA_DISABLE_JIT": "1", "OMP_NUM_THREADS": "1"}
    import numpy as np
    import pytest

    import garage_batches.torch  # noqa: F401 (loaded once, before the forks)
    from garage_batches.targets.backends import numba as numba_backend

    # Compiled code gives no warning of an overflow, but numpy's scalars do.
    numba_backend._solve = np.errstate(all="ignore")(numba_backend._solve)

    sys.exit(
        pytest.main(
            [*(options.tests or sorted(suited)), "-qq", "--tb=no", "-s", "-p", "no:cacheprovider"],
            [mutator],
        )
    )
