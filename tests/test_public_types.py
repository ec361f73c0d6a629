"""Every type in a public signature can be imported from a public module."""

import ast
import builtins
import importlib
import inspect
import sys

import pytest

from tools import api_reference as reference


def public_modules():
    for extra in ("torch", "jax", "ray", "hypothesis"):
        pytest.importorskip(extra)
    return [importlib.import_module(f"garage_batches{suffix}") for suffix in reference.MODULES]


def annotations(thing):
    """Each annotation in a function's signatures, or in a class's members, with its module."""
    if inspect.isfunction(thing):
        functions = [(sys.modules[thing.__module__], thing.__name__)]
    else:
        functions = []
        for base in reference.own_bases(thing):
            yield from ((base.__module__, x.annotation) for x in reference.attributes(base))
            names = {getattr(x, "name", "_") for x in reference.statements(reference.node_of(base))}
            functions += [
                (base, x) for x in names if x[0] != "_" or x in ("__init__", "__getitem__")
            ]
    for owner, name in functions:
        module = getattr(owner, "__module__", owner.__name__)
        for node in reference.definitions(owner, name):
            args = [x.annotation for x in ast.walk(node.args) if isinstance(x, ast.arg)]
            yield from ((module, x) for x in (*args, node.returns) if x is not None)


def names_in(annotation):
    if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
        annotation = ast.parse(annotation.value)
    return {node.id for node in ast.walk(annotation) if isinstance(node, ast.Name)}


def is_ours(module, name):
    """Whether the package defines what a name in one of its modules stands for."""
    for node in ast.walk(reference.tree(module)):
        imports = isinstance(node, (ast.Import, ast.ImportFrom))
        if imports and name in [alias.asname or alias.name.split(".")[0] for alias in node.names]:
            return getattr(node, "module", "").startswith("garage_batches")
    return not hasattr(builtins, name)


def test_no_public_signature_names_an_internal_type():
    modules = public_modules()
    public = {name for module in modules for name in module.__all__}
    assert not public & {"Array", "Nest"}, "these are aliases of Any"
    internal = {
        f"{name} in {thing.__name__}"
        for public_module in modules
        for thing in reference.exported(public_module).values()
        for module, annotation in annotations(thing)
        for name in names_in(annotation) - public
        if is_ours(module, name)
        and type(getattr(sys.modules[module], name, None)).__name__ != "TypeVar"
    }
    assert not internal, ", ".join(sorted(internal))
