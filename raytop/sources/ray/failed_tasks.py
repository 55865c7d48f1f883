"""Fetches the failed attempts of tasks, with Ray's message for each."""

import re
from typing import Any, List, NamedTuple, Optional

from raytop.sources.ray.api import Api, only
from raytop.sources.ray.fields import (
    common_identifier,
    common_string,
    identifier,
    integer,
    moment,
    number,
    record,
)

FAILED = "&detail=1" + only("state", "FAILED")

_LONGEST_MESSAGE = 20_000
# Such a task was called off, or ended with its actor, its owner or its node.
INTERRUPTIONS = (
    "TASK_CANCELLED",
    "ACTOR_DIED",
    "ACTOR_UNAVAILABLE",
    "ACTOR_UNSCHEDULABLE_ERROR",
    "ACTOR_PLACEMENT_GROUP_REMOVED",
    "TASK_PLACEMENT_GROUP_REMOVED",
    "OWNER_DIED",
    "NODE_DIED",
    "LOCAL_RAYLET_DIED",
)
_INTENDED_EXIT = (
    r"(?i)job finishes|INTENDED_(USER|SYSTEM)_EXIT|owner .*died|placement group"
    r"|leased worker has unrecoverable|by a signal\. SystemExit"
)


class FailedTask(NamedTuple):
    """One failed attempt."""

    task_id: str
    attempt: int
    name: str
    job_id: Optional[str]
    actor_id: Optional[str]
    node_id: Optional[str]
    pid: Optional[int]
    error_type: Optional[str]
    message: str  # as Ray gives it, not yet cleaned
    end_time: Optional[float]  # on the head's clock
    gpus: Optional[float]
    function: str = ""  # the name may be the user's, or the actor's repr

    @property
    def interrupted(self) -> bool:
        """Whether it failed through no fault of its own."""
        if self.error_type == "WORKER_DIED":
            return bool(self.actor_id or re.search(_INTENDED_EXIT, self.message))
        return self.error_type in INTERRUPTIONS


def failed_task(row: Any) -> Optional[FailedTask]:
    get = record(row).get
    task_id, message = identifier(get("task_id")), get("error_message")
    if not task_id or get("state") != "FAILED":
        return None
    return FailedTask(
        task_id,
        integer(get("attempt_number")) or 0,
        task_name(row),
        common_identifier(get("job_id")),
        common_identifier(get("actor_id")),
        common_identifier(get("node_id")),
        integer(get("worker_pid")) or None,
        common_string(get("error_type")),
        message[-_LONGEST_MESSAGE:] if type(message) is str else "",
        moment(get("end_time_ms")),
        gpus_asked(row),
        function_name(row),
    )


def task_name(row: Any) -> str:
    return common_string(record(row).get("name")) or function_name(row) or "(unnamed)"


def function_name(row: Any) -> str:
    return common_string(record(row).get("func_or_class_name")) or ""


def gpus_asked(row: Any) -> Optional[float]:
    """In a placement group the resource is named GPU_group_ID."""
    asked = record(row, "required_resources")
    return next((number(asked[name]) for name in asked if name.split("_group_")[0] == "GPU"), 0.0)


def fetch_failed(api: Api, job_id: str) -> List[FailedTask]:
    """One job's failed attempts, the oldest first."""
    rows = api.listing("tasks", failed_task, FAILED + only("job_id", job_id)).rows
    return sorted(rows, key=lambda task: task.end_time or float("inf"))
