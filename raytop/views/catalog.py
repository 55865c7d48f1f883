"""The list of views. Each is the `VIEW` of the file of its name, imported when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any, List

if TYPE_CHECKING:
    from raytop.views.view import View

# In the order of their digits, 1 to 9 and then 0.
NAMES = (
    "overview",
    "gpus",
    "jobs",
    "actors",
    "train",
    "rdma",
    "findings",
    "nodes",
)


def view(name: str) -> "View":
    module = importlib.import_module(f"raytop.views.{name}")
    if not hasattr(module, "VIEW"):
        from raytop.views.view import View

        if name == "jobs":
            return View(name, module.page, module.TABLE, name, "", lambda j, n: j.label == n, "job")
        return View(name, module.page, module.TABLE, "nodes", name, None, name.rstrip("s"))
    found: View = module.VIEW
    return found


def views() -> List["View"]:
    return [view(name) for name in NAMES]


def _moved(name: str) -> Any:
    def call(*given: Any) -> Any:
        return getattr(importlib.import_module("raytop.views.selection"), name)(*given)

    return call


make_query, narrowed, job_label = map(_moved, ("make_query", "narrowed", "job_label"))
