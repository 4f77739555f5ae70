"""Rules for the source that ruff cannot check."""

import ast
import graphlib
import importlib
import inspect
import re

import pytest

from .processes import ROOT

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "gpu_ewc").rglob("*.py")
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield node.module if node.module in SOURCES and whole not in SOURCES else whole


def test_imports_run_one_way():
    graph = {name: set(imports(path)) & SOURCES.keys() for name, path in SOURCES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


@pytest.mark.parametrize("name", sorted(n for n in SOURCES if not n.startswith("gpu_ewc._compat")))
def test_private_names_of_other_libraries_stay_in_compat(name):
    foreign = [module for module in imports(SOURCES[name]) if not module.startswith("gpu_ewc")]
    assert not [module for module in foreign if re.search(r"\._|^numba\.core", module)]
    by_string = r'attr(getter)?\([^()]*"_(?!fields)[a-z]|sys\._getframe|gc\.get_(objects|referrers)'
    assert not re.findall(by_string, SOURCES[name].read_text("utf-8"))


def public_calls():
    for name in "", ".torch", ".transformers", ".jax", ".lightning":
        module = importlib.import_module(f"gpu_ewc{name}")
        for value in (getattr(module, name) for name in module.__all__):
            if inspect.isfunction(value):
                yield value
            elif value.__name__ not in ("ContinualStrategy", "EWCCallback"):  # Others define these.
                methods = inspect.getmembers(value, inspect.isfunction)
                yield from (f for n, f in methods if n[0] != "_" and "gpu_ewc" in f.__module__)


@pytest.mark.parametrize("call", dict.fromkeys(public_calls()), ids=lambda f: f.__qualname__)
def test_public_calls_are_documented(call):
    text, signature = inspect.getdoc(call), inspect.signature(call)
    parameters = text.partition("Parameters\n---")[2]
    assert all(name in parameters for name in signature.parameters if name != "self")
    assert ("Returns\n---" in text) == (signature.return_annotation is not None)
    assert "Raises\n---" in text or call.__name__ in ("reset", "remove")
