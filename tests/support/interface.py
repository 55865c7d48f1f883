"""Describes what scripts may rely on: `python -m tests.support.interface` prints it as JSON."""

import ast
import importlib
import inspect
import json
import re

from raytop.findings import KINDS
from raytop.options import build_parser
from tests.support import run_raytop
from tests.support.staging import LONG_AGO, Stage

WHOLE_MODULES = ("cli", "model", "export", "sources.prometheus")
PACKAGES = ("demo", "findings", "recording", "report")
VIEWS = "overview gpus jobs actors train rdma findings tasks data serve nodes".split()


def _defined(module):
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        for target in getattr(node, "targets", [getattr(node, "target", None)]):
            yield from (each.id for each in getattr(target, "elts", [target]) if each)


def _parts(name, thing):
    """A record's fields and a function's parameters, in order, and a class's methods."""
    if hasattr(thing, "_fields"):
        yield name, list(thing._fields)
    elif inspect.isfunction(thing):
        yield name, list(inspect.signature(thing).parameters)
    else:
        yield name, []
    for member, value in inspect.getmembers(thing) if inspect.isclass(thing) else ():
        ours = getattr(getattr(value, "fget", value), "__module__", None) or ""
        if ours.startswith("raytop") and (member == "__init__" or not member.startswith("_")):
            yield from _parts(f"{name}.{member}", value)


def python_names():
    for path in WHOLE_MODULES + PACKAGES:
        module = importlib.import_module(f"raytop.{path}")
        for name in module.__all__ if path in PACKAGES else _defined(module):
            if not name.startswith("_"):
                yield from _parts(f"{path}.{name}", getattr(module, name))


def described():
    """Each list may only grow, at its end."""
    found = dict(python_names())
    found.update((f"kind {kind}", []) for kind in KINDS)
    for action in build_parser()._actions:
        found.update((f"flag {name}", []) for name in action.option_strings)
        found.update((f"flag {action.dest} {each}", []) for each in action.choices or ())
    with Stage() as stage:
        flags = ["--master", stage.url, "--timeout", "60", "--since", LONG_AGO]
        for view in VIEWS:
            printed = run_raytop(*flags, "--view", view, "--format", "csv").stdout
            found[f"csv {view}"] = printed.split("\n")[0].split(",")
        summary = run_raytop(*flags, "--format", "log").stdout.split("\n")[0]
    found["log summary"] = re.findall(r" (\w+)=", summary)
    return found


if __name__ == "__main__":
    entries = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in described().items())
    print("{\n" + ",\n".join(entries) + "\n}")
