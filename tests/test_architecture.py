"""Imports point one way, towards the model."""

import ast
import re

import pytest

from tests.support import ROOT

# A module may import from its own layer and from those before it.
LAYERS = [
    "latency errors secrets text units model",
    "stdio history export logs",
    "health",
    "findings",
    "diagnosis polling",
    "sources demo",
    "recording report widgets",
    "views",
    "options completion",
    "connect",
    "output tui",
    "cli __main__",
]
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names.split()}
PURE = ("findings", "views", "report", "widgets", "logs", "health", "diagnosis")
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text("utf-8")
    for path in sorted((ROOT / "raytop").rglob("*.py"))
    if path != ROOT / "raytop" / "__init__.py"
}


def imports(module):
    for node in ast.walk(ast.parse(MODULES[module])):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("module", MODULES)
def test_imports_point_one_way(module):
    part = module.split(".")[1]
    used = {name.split(".")[1] for name in imports(module) if name.startswith("raytop.")}
    used.discard("__version__")
    assert [name for name in used if RANKS[name] > RANKS[part]] == []
    if part in PURE or part == "demo":
        assert not used & {"sources", "polling"}


def importers(*packages):
    return {m for m in MODULES if any(name.split(".")[0] in packages for name in imports(m))}


def test_one_module_imports_curses():
    assert importers("curses") == {"raytop.tui.terminal"}


def test_only_sources_speak_http():
    assert {module.split(".")[1] for module in importers("requests", "urllib3")} == {"sources"}


def test_rays_field_names_stay_in_the_sources():
    names = re.compile(r"utilizationGpu|coreWorkersStats|required_resources|ray_node_|nodeId")
    using = [module for module, source in MODULES.items() if names.search(source)]
    assert using
    assert all(module.startswith(("raytop.sources.ray.", "raytop.demo.")) for module in using)
