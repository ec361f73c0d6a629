"""Mutate the checks and the estimators, and print each mutant that no test notices.

No file is changed: each mutant replaces one function's code in a forked process (POSIX only), and
meets the tests that reach its lines, recent killers first. Property tests and slow tests are left
out, so the whole suite kills at least as many. numba kernels run as plain Python.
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
TESTS = [
    "tests/core",
    "tests/batches",
    "tests/targets",
    "tests/laws",
    "tests/torch/test_convert.py",
]
TARGETS = {  # files, and the functions in them
    "core/values.py core/checks.py batches/construction.py functional.py targets/*.py": ".*",
    "batches/runs.py batches/episodes.py batches/trajectories.py batches/time_steps.py "
    "batches/segments.py": "_sizes|_complete|_check_endings|_misplaced|_shift|_refuse",
}
SPARED = "triton|_compiled|_in_registers"  # what needs a GPU or a compiler, or has run on import
SLOWEST = 0.1
HEAVY = "triton|torchrl|compile|machine"  # tests that would pay for large imports in every fork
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


def functions() -> Iterator[tuple[Path, ast.Module, ast.FunctionDef]]:
    """The functions and methods to mutate, each with its file and that file's tree."""
    for globs, names in TARGETS.items():
        for path in sorted(p for g in globs.split() for p in (ROOT / "garage_batches").glob(g)):
            tree = ast.parse(path.read_text())
            for top in tree.body:
                for node in top.body if isinstance(top, ast.ClassDef) else [top]:
                    wanted = isinstance(node, ast.FunctionDef) and re.fullmatch(names, node.name)
                    if wanted and not re.search(SPARED, path.name + node.name):  # type: ignore[attr-defined]
                        yield path, tree, node  # type: ignore[misc]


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


def survey(tests: list[Any], files: set[str]) -> tuple[dict[int, Any], list[str]]:
    """Each quick test's CPU time and the lines of `files` that it reaches, and what they import."""

    def trace(frame: Any, *_: Any) -> Any:
        if frame.f_code.co_filename in files:
            lines.add((frame.f_code.co_filename, frame.f_lineno))
            return trace

    found, imported = {}, []
    for index, test in enumerate(tests):
        start, lines, loaded = time.process_time(), set[Any](), len(sys.modules)
        if not passes(test):
            print(f"{test.nodeid} fails with no mutation, and is left out.", file=sys.stderr)
        elif (cost := max(0.002, time.process_time() - start)) < SLOWEST:
            sys.settrace(trace)
            passes(test)
            sys.settrace(None)
            found[index] = cost, lines
            imported += list(sys.modules)[loaded:]
    return found, imported


class Mutator:
    """A pytest plugin that runs the collected tests against each mutant."""

    def __init__(self, only: Path | None, seconds: float) -> None:
        self.only, self.seconds = only and set(only.read_text().splitlines()), seconds
        self.kills: dict[int | None, float] = {}  # when each test last killed a mutant

    def pytest_runtestloop(self, session: Any) -> bool:
        """Print the survivors, then the counts."""
        tests = [t for t in session.items if not getattr(t.obj, "is_hypothesis_test", False)]
        self.tests = [t for t in tests if not re.search(HEAVY, t.nodeid)]
        self.targets = list(functions())
        files = {str(path) for path, _, _ in self.targets}
        self.reach, imported = forked(survey, self.tests, files, seconds=900)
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
                if before != after and (
                    not self.only or self.only & {path.name, f"survived {label}"}
                ):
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", nargs="*", default=TESTS)
    parser.add_argument("--seconds", type=float, default=10, help="of tests for each mutant")
    parser.add_argument(
        "--only", type=Path, help="an earlier run's output, or source files' names, one to a line"
    )
    options = parser.parse_args()
    mutator = Mutator(options.only, options.seconds)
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
            [*options.tests, "-qq", "--tb=no", "-s", "-p", "no:cacheprovider"],
            [mutator],
        )
    )
