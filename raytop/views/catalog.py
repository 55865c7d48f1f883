"""The views, by name."""

from typing import Dict, List

from raytop.views import NAMES as NAMES
from raytop.views import (
    actors,
    data,
    findings,
    gpus,
    jobs,
    nodes,
    overview,
    rdma,
    serve,
    tasks,
    train,
)
from raytop.views.view import View

_MODULES = (overview, gpus, jobs, actors, train, rdma, findings, tasks, data, serve, nodes)
_VIEWS: Dict[str, View] = {module.VIEW.name: module.VIEW for module in _MODULES}


def view(name: str) -> View:
    return _VIEWS[name]


def views() -> List[View]:
    return [view(name) for name in NAMES]


def starting_with(typed: str) -> List[str]:
    return [name for name in NAMES if name.startswith(typed)]
