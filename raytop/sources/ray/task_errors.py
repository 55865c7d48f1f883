"""Groups one name's failed attempts by their error, and finds out whether retries helped."""

import re
from collections import Counter
from typing import Any, Container, Dict, List, Optional, Sequence, Tuple

from raytop.logs.errors import cause_in, is_echo
from raytop.model import Cause, TaskFailure
from raytop.sources.ray.api import Api, only
from raytop.sources.ray.failed_tasks import INTERRUPTIONS, FailedTask
from raytop.sources.ray.fields import integer, last_lines, record, string

MOST_ERRORS = 20  # kept for one name
MOST_PARSED = 100  # messages of one name that differ in more than numbers, paths and quoted text
MOST_LOOKUPS = 12  # tasks asked about in one reading
DETAIL_LINES = 30

_VARYING = r"""'[^'\n]*'|"[^"\n]*"|[^\s\d/]*[\d/]\S*"""
# Ray's message for these is about its own workings.
_BY_RAY = {
    "OUT_OF_MEMORY": Cause("killed by Ray, as its node was low on memory", "host_memory"),
    "WORKER_DIED": Cause("its worker process died", "signal"),
}
_OTHER = Cause("other errors")


def _cause_of(task: FailedTask) -> Cause:
    if task.error_type in _BY_RAY:
        return _BY_RAY[task.error_type]
    # A failed set-up ends with a line of Ray's own ids.
    cause = cause_in(task.message.partition("\n lease_id=")[0])
    line = cause.line or "".join(last_lines(task.message, 1)) or task.error_type or "unknown error"
    if task.error_type == "RUNTIME_ENV_SETUP_FAILED":
        return Cause(f"its runtime_env could not be set up: {line}", "environment")
    return cause._replace(line=line)


def _shape(text: str) -> str:
    """The same for messages that differ only in numbers, paths and quoted text."""
    return re.sub(_VARYING, "", "\n".join(line[:300] for line in text.rsplit("\n", 6)[-6:]))


def by_error(tasks: Sequence[FailedTask]) -> List[Tuple[Cause, List[FailedTask]]]:
    """The commonest first, but echoes last. Each list has the newest attempt first."""
    parsed: Dict[Tuple[Optional[str], str], str] = {}
    groups: Dict[str, Tuple[Cause, List[FailedTask]]] = {}
    for task in sorted(tasks, key=lambda each: -(each.end_time or 0)):
        key = (task.error_type, "" if task.error_type in _BY_RAY else _shape(task.message))
        if key not in parsed:
            cause = _cause_of(task) if len(parsed) < MOST_PARSED else _OTHER
            parsed[key] = _shape(cause.line or "")
            groups.setdefault(parsed[key], (cause, []))
        groups[parsed[key]][1].append(task)
    ordered = sorted(groups.values(), key=lambda each: (is_echo(each[0].line or ""), -len(each[1])))
    return ordered[:MOST_ERRORS]


class Outcomes:
    """Asks Ray what became of a task after its last failure, which the failures do not tell."""

    def __init__(
        self, api: Api, earlier: Dict[Tuple[str, int], str], jobs: Container[Optional[str]]
    ) -> None:
        """Only the tasks of `jobs` are asked about."""
        self._api, self._earlier, self._jobs = api, earlier, jobs
        self._lookups = 0
        self.settled: Dict[Tuple[str, int], str] = {}

    def of(self, task: FailedTask) -> Optional[str]:
        key = (task.task_id, task.attempt)
        outcome = self.settled.get(key) or self._earlier.get(key)
        if outcome is None and self._lookups < MOST_LOOKUPS and task.job_id in self._jobs:
            self._lookups += 1
            rows = self._api.listing("tasks", _attempt, only("task_id", task.task_id)).rows
            outcome = _outcome(task, rows)
        if outcome and outcome != "retrying":
            self.settled[key] = outcome
        return outcome


def _attempt(row: Any) -> Tuple[int, Optional[str], Optional[str]]:
    get = record(row).get
    return integer(get("attempt_number")) or 0, string(get("state")), string(get("error_type"))


def _outcome(task: FailedTask, attempts: Sequence[Any]) -> Optional[str]:
    if not attempts:
        return None
    number, state, error_type = max(attempts, key=lambda each: each[0])
    if state == "FINISHED":
        return "recovered"
    if state != "FAILED":
        return "retrying"
    return "cancelled" if number > task.attempt and error_type in INTERRUPTIONS else "gave_up"


def failure(cause: Cause, attempts: List[FailedTask], outcomes: Outcomes) -> TaskFailure:
    """`attempts` has the newest first.

    A task gives up at its highest allowed attempt. So the first of those that were tried most
    often tells whether any has given up, and the newest whether one is still being tried.
    """
    counts = Counter(task.task_id for task in attempts)
    newest, most_tried = attempts[0], max(reversed(attempts), key=lambda task: task.attempt)
    shown, outcome = most_tried, outcomes.of(most_tried)
    if outcome == "recovered" and counts[newest.task_id] > 1 and newest.task_id != shown.task_id:
        latest = outcomes.of(newest)
        if latest in ("retrying", "gave_up"):
            shown, outcome = newest, latest
    gave_up = None if outcome is None else 0
    if outcome == "gave_up":
        last_attempts = [task for task in attempts if task.attempt == shown.attempt]
        shown, gave_up = last_attempts[0], len(last_attempts)
    if shown is not newest and cause is not _OTHER:
        cause = _cause_of(shown)
    return TaskFailure(
        error=cause.line or "",
        kind=cause.kind,
        attempts=len(attempts),
        tasks=len(counts),
        in_a_row=counts[shown.task_id],
        outcome=outcome,
        gave_up=gave_up,
        trial=shown.name.endswith(".train") and "ray/tune/" in shown.message,
        first_time=attempts[-1].end_time,
        last_time=newest.end_time,
        task_id=shown.task_id,
        attempt=shown.attempt,
        actor_id=shown.actor_id,
        node_id=shown.node_id,
        pid=shown.pid,
        detail=last_lines(shown.message, DETAIL_LINES),
    )
