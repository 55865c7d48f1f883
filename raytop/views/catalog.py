"""The list of views. Each is the `VIEW` of the file of its name, imported when it is first used."""

import importlib
from typing import TYPE_CHECKING, List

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
    "tasks",
    "data",
    "serve",
    "nodes",
)


def view(name: str) -> "View":
    found: View = importlib.import_module(f"raytop.views.{name}").VIEW
    return found


def views() -> List["View"]:
    return [view(name) for name in NAMES]


def starting_with(typed: str) -> List[str]:
    return [name for name in NAMES if name.startswith(typed)]
