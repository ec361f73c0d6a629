"""Write docs/reference/api.md from the source. With --check, fail if it is out of date instead."""

import ast
import functools
import importlib
import inspect
import itertools
import re
import sys
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/reference/api.md"
MODULES = ["", ".functional", ".torch", ".jax", ".pettingzoo", ".ray", ".sb3", ".strategies"]
MODULES += [".testing", ".testing.reference", ".typing"]
PROPERTIES = {"property", "derived", "functools.cached_property"}


def prose(docstring):
    """A docstring as Markdown, with its Args and Attributes sections as lists."""

    def as_list(section):
        return "\n" + re.sub(r"(?m)^    (\*?[\w, ]+):", r"- `\1`:", section[1]).replace(
            " " * 8, "  "
        )

    text = inspect.cleandoc(docstring or "")
    text = re.sub(r"(?m)^(?:Args|Attributes):\n((?:    .*\n?)+)", as_list, text)
    return re.sub(r"(?m)^(Returns|Raises|Yields):\n    ", r"\1: ", text).replace("\n\n\n", "\n\n")


@functools.cache
def tree(module_name):
    return ast.parse(inspect.getsource(sys.modules[module_name]))


def statements(node):
    """The statements of a module or a class, with those that only type checkers read."""
    for child in node.body:
        if not isinstance(child, ast.If):
            yield child
        elif ast.unparse(child.test) == "TYPE_CHECKING":
            yield from statements(child)


def definitions(owner, name):
    """How a module or a class declares a function: its overloads, or else its one definition."""
    found = [x for x in statements(node_of(owner)) if getattr(x, "name", None) == name]
    overloads = [x for x in found if "overload" in map(ast.unparse, x.decorator_list)]
    return overloads or [x for x in found if isinstance(x, ast.FunctionDef)][-1:]


def node_of(owner):
    if inspect.ismodule(owner):
        return tree(owner.__name__)
    found = statements(tree(owner.__module__))
    return next(x for x in found if getattr(x, "name", "") == owner.__name__)


def attributes(cls):
    """The public attributes that a class's own body declares."""
    declared = [x for x in statements(node_of(cls)) if isinstance(x, ast.AnnAssign)]
    return [x for x in declared if not x.target.id.startswith("_")]


def spelled(node, module_name):
    """An annotation or a default as source, with what the module's own constants stand for."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and "[" in node.value:
        return node.value
    if isinstance(node, ast.Name) and node.id.lstrip("_").isupper() and len(node.id) > 1:
        for x in statements(tree(module_name)):
            if isinstance(x, ast.Assign) and ast.unparse(x.targets[0]) == node.id:
                return ast.unparse(x.value)
    return ast.unparse(node)


def signature(name, node, module_name):
    """A definition's first line, on several lines if it is long."""

    def parameter(arg, default=None, stars=""):
        text = stars + arg.arg
        text += f": {spelled(arg.annotation, module_name)}" if arg.annotation else ""
        return text + (f" = {spelled(default, module_name)}" if default else "")

    args = node.args
    positional = [*args.posonlyargs, *args.args]
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    shown = [parameter(*pair) for pair in zip(positional, defaults, strict=True)]
    shown += [parameter(args.vararg, stars="*")] if args.vararg else ["*"] * bool(args.kwonlyargs)
    shown += [parameter(*pair) for pair in zip(args.kwonlyargs, args.kw_defaults, strict=True)]
    shown += [parameter(args.kwarg, stars="**")] if args.kwarg else []
    shown = [text for text in shown if text not in ("self", "cls")]
    result = "" if node.name == "__init__" else f" -> {spelled(node.returns, module_name)}"
    if len(line := f"{name}({', '.join(shown)}){result}") <= 100:
        return line
    return "".join([f"{name}(\n", *(f"    {text},\n" for text in shown), f"){result}"])


def block(name, nodes, module_name):
    lines = "\n".join(signature(name, node, module_name) for node in nodes)
    return f"```py\n{lines}\n```" if nodes else ""


def own_bases(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("garage_batches")]


def members(cls, described):
    """The public members of a class, less those that it inherits from one already `described`."""
    seen = set()
    for owner in (base for base in own_bases(cls) if base not in described):
        module = owner.__module__
        for node in attributes(owner):
            if node.target.id not in seen:
                seen.add(node.target.id)
                yield f"- `{node.target.id}: {spelled(node.annotation, module)}`"
        for node in statements(node_of(owner)):
            public = isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
            if not public or node.name in seen or not ast.get_docstring(node):
                continue
            seen.add(node.name)
            if set(map(ast.unparse, node.decorator_list)) & PROPERTIES:
                heads = [f"{node.name}: {spelled(node.returns, module)}"]
            else:
                heads = [signature(node.name, x, module) for x in definitions(owner, node.name)]
                heads = [
                    re.sub(r",?\n(?=\))|(?<=\()\n +", "", x).replace("\n   ", "") for x in heads
                ]
            text = prose(ast.get_docstring(node)).replace("\n", "\n  ").replace("\n  \n", "\n\n")
            yield f"- {' or '.join(f'**`{head}`**' for head in heads)}: {text}"


def exported(module):
    """The functions and classes that a public module documents, by name."""
    things = {name: getattr(module, name) for name in module.__all__}
    return {
        name: thing
        for name, thing in things.items()
        if (inspect.isfunction(thing) or inspect.isclass(thing))
        and thing.__module__.startswith("garage_batches")
    }


def aliases(module):
    """The type aliases that a public module takes from the package, with what they stand for."""
    for node in statements(tree(module.__name__)):
        is_ours = isinstance(node, ast.ImportFrom) and node.module.startswith("garage_batches")
        for source, doc in itertools.pairwise([*tree(node.module).body, None]) if is_ours else ():
            name = source.target.id if isinstance(source, ast.AnnAssign) else None
            if name in module.__all__:
                text = f": {doc.value.value}" if isinstance(doc, ast.Expr) else ""
                yield f"- `{name} = {ast.unparse(source.value)}`{text}"


def entries(module):
    things = exported(module)
    yield "\n".join(dict.fromkeys(aliases(module)))
    for name, thing in things.items():
        yield f"### {name}"
        owner = sys.modules[thing.__module__] if inspect.isfunction(thing) else thing
        defined = thing.__name__ if inspect.isfunction(thing) else "__init__"
        yield block(name, definitions(owner, defined), thing.__module__)
        yield prose(thing.__doc__)
        if inspect.isclass(thing):
            bases = [base for base in thing.__mro__[1:] if base in things.values()]
            if bases:
                yield f"It has the members of {' and '.join(f'`{b.__name__}`' for b in bases)} too."
            yield "\n".join(members(thing, {owner for base in bases for owner in base.__mro__}))


def page():
    blocks = [
        "# API reference",
        "`python tools/api_reference.py` writes this page from the source.",
    ]
    for suffix in MODULES:
        module = importlib.import_module(f"garage_batches{suffix}")
        blocks += [f"## {module.__name__}", prose(module.__doc__), *entries(module)]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    if "--check" not in sys.argv:
        PAGE.write_text(page(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != page():
        sys.exit("docs/reference/api.md is out of date. Run python tools/api_reference.py.")
