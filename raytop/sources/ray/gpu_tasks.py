"""The names of the running tasks, asked only while one holds a GPU."""

from typing import (
    Any,
    Dict,
    NamedTuple,
    Optional,
    Tuple,
)

from raytop.model import (
    Sources,
)
from raytop.polling.poller import Key
from raytop.sources.ray.api import (
    only,
)
from raytop.sources.ray.fields import (
    identifier,
    record,
    string,
)
from raytop.sources.ray.nodes import NODES
from raytop.sources.ray.route import SLOW_S, FetchContext, Route


class Task(NamedTuple):
    worker_id: str
    name: Optional[str]
    node_id: Optional[str]


TASKS: Key[Dict[str, Task]] = Key(Sources.TASKS)


def listed_task(row: Any) -> Optional[Task]:
    get = record(row).get
    worker_id = identifier(get("worker_id"))
    return Task(worker_id, string(get("name")), identifier(get("node_id"))) if worker_id else None


def _fetch(context: FetchContext) -> Dict[str, Task]:
    query = only("state", "RUNNING") + only("type", "NORMAL_TASK")
    return {task.worker_id: task for task in context.api.listing("tasks", listed_task, query).rows}


def _workers(context: FetchContext) -> Tuple[Optional[str], ...]:
    summary = context.value(NODES)
    return summary.task_workers if summary else ()


ROUTE = Route(TASKS, _fetch, every_s=SLOW_S, wanted=_workers, version=_workers)
