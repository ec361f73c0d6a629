"""Write docs/api.md from the docstrings. With --check, fail if it is out of date instead."""

import importlib
import inspect
import re
import sys
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/api.md"
MODULES = ["", ".functional", ".torch", ".ray", ".strategies", ".testing", ".testing.reference"]


def prose(thing):
    """A docstring as Markdown, with its Args and Attributes sections as lists."""

    def as_list(section):
        return "\n" + re.sub(r"(?m)^    (\*?[\w, ]+):", r"- `\1`:", section[1]).replace(
            " " * 8, "  "
        )

    text = inspect.cleandoc(thing.__doc__ or "")
    text = re.sub(r"(?m)^(?:Args|Attributes):\n((?:    .*\n?)+)", as_list, text)
    return re.sub(r"(?m)^(Returns|Raises|Yields):\n    ", r"\1: ", text).replace("\n\n\n", "\n\n")


class Spelled(str):
    __repr__ = str.__str__


def signature(function):
    """The parameters, without annotations, and with defaults as a user would write them."""
    shown = []
    for p in inspect.signature(function).parameters.values():
        default = p.default
        if isinstance(default, type) and default is not p.empty:
            default = Spelled(f"{default.__module__}.{default.__name__}")
        if p.name not in ("self", "cls"):
            shown.append(p.replace(annotation=p.empty, default=default))
    return str(inspect.Signature(shown))


def members(cls, described):
    """The public members of a class, less those that it inherits from one already `described`."""
    seen = {field.name for field in getattr(cls, "__attrs_attrs__", ())}
    for owner in cls.__mro__:
        if owner in described or not owner.__module__.startswith("garage_batches"):
            continue
        for name, member in vars(owner).items():
            member = getattr(member, "__func__", member)
            is_method = inspect.isfunction(member)
            documented = member.__doc__ and (is_method or hasattr(member, "__get__"))
            if documented and not name.startswith("_") and name not in seen:
                seen.add(name)
                text = prose(member).replace("\n", "\n  ").replace("\n  \n", "\n\n")
                yield f"- **`{name}{signature(member) if is_method else ''}`**: {text}"


def entries(module):
    names = getattr(module, "__all__", None) or [n for n in vars(module) if n[0] != "_"]
    things = {name: getattr(module, name) for name in names}
    things = {
        name: thing
        for name, thing in things.items()
        if (inspect.isfunction(thing) or inspect.isclass(thing))
        and thing.__module__.startswith("garage_batches")
    }
    for name, thing in things.items():
        yield f"### {name}"
        if inspect.isfunction(thing):
            yield from (f"`{name}{signature(thing)}`", prose(thing))
            continue
        if "__init__" in vars(thing) and inspect.isfunction(thing.__init__):
            yield f"`{name}{signature(thing.__init__)}`"
        yield prose(thing)
        bases = [base for base in thing.__mro__[1:] if base in things.values()]
        if bases:
            yield f"It has the members of {' and '.join(f'`{b.__name__}`' for b in bases)} too."
        yield "\n".join(members(thing, {owner for base in bases for owner in base.__mro__}))


def page():
    blocks = [
        "# API reference",
        "`python tools/api_reference.py` writes this page from the docstrings.",
    ]
    for suffix in MODULES:
        module = importlib.import_module(f"garage_batches{suffix}")
        blocks += [f"## {module.__name__}", prose(module), *entries(module)]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    if "--check" not in sys.argv:
        PAGE.write_text(page(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != page():
        sys.exit("docs/api.md is out of date. Run python tools/api_reference.py.")
