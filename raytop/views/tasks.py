"""Tasks by job and name, and what Enter shows of one name: its failures."""

from typing import List, Optional, Sequence

from raytop import units
from raytop.model import Sources, TaskFailure, TaskGroup
from raytop.views import jobs
from raytop.views.sheet import Sheet, gone, when
from raytop.views.view import ActorAndJob, Detail, View, has_ray
from raytop.widgets.context import Context, Query, Viewport
from raytop.widgets.line import BOLD, CRIT, DIM, PLAIN, WARN
from raytop.widgets.panes import Pane, TablePane, notes
from raytop.widgets.table import HIDDEN, NONE, Column, Table, number, source_age

_MOST_IN_JOB = 12  # rows in a job's detail
_OUTCOMES = {
    "retrying": "it is being tried again",
    "recovered": "a retry then succeeded",
    "cancelled": "it was then cancelled",
    "gave_up": "it will not be tried again",
}


def _count(field: str, title: str, about: str, drop: int = 0) -> Column:
    def text(group: TaskGroup, _: Context) -> str:
        value: Optional[int] = getattr(group, field)
        return units.UNKNOWN if value is None else f"{value}{'+' if group.lower_bounds else ''}"

    return number(
        field, title, about, lambda group, _: getattr(group, field), str, text=text, drop=drop
    )


def _error_style(group: TaskGroup, _: Context) -> str:
    return DIM if group.failures and group.failures[0].outcome == "recovered" else WARN


def _error_text(group: TaskGroup, _: Context) -> str:
    commonest = group.failures[0]
    return (
        f"recovered from {commonest.error}" if commonest.outcome == "recovered" else commonest.error
    )


def _longest(group: TaskGroup, _: Context) -> object:
    return NONE if group.running == 0 else group.longest_s


def _has_ended(group: TaskGroup) -> bool:
    return group.waiting == 0 and group.running == 0 and not group.failed


# fmt: off
TABLE = Table(
    "tasks",
    (
        Column("job", "JOB", "its job", lambda group, _: group.job, min_width=8, max_width=28,
               text=lambda group, context: context.job_title(group.job) or units.UNKNOWN),
        Column("name", "TASK", "its function or method", lambda group, _: group.name, min_width=16,
               max_width=48, style=lambda *_: BOLD),
        _count("waiting", "WAIT", "attempts not yet started; + marks a lower bound"),
        _count("running", "RUN", "running now"),
        _count("finished", "DONE", "finished"),
        _count("failed", "FAILED", "failed attempts, whether or not a retry succeeded"),
        _count("cancelled", "CANCEL", "cancelled, or ended with their actor, node or job", 3),
        number("longest", "LONGEST", "the time of the longest that is running", _longest,
               units.duration, unit="s", drop=1),
        number("gpus", "GPUS", "that each asks for; known once one runs or has failed",
               lambda group, _: group.gpus_each, units.amount, drop=2),
        Column("error", "ERROR", "the root cause of the commonest error",
               lambda group, _: group.failures[0].error if group.failures else NONE,
               min_width=24, max_width=120, style=_error_style, text=_error_text),
        Column("lower_bounds", "", "whether Ray gave only some of the tasks",
               lambda group, _: "true" if group.lower_bounds else "false", drop=HIDDEN),
        source_age(Sources.FAILED_TASKS),
    ),
    lambda context: context.cluster.tasks,
    key=lambda group: (group.job_id, group.name),
    target=lambda group: ("task", group.job_id or "", group.name),
    faded=_has_ended,
)
# fmt: on


def remarks(groups: Sequence[TaskGroup], context: Context) -> List[str]:
    said = []
    if any(group.lower_bounds for group in groups):
        said.append("+ marks a lower bound: Ray gave only some of the tasks, 10,000 at most.")
    for source, what in ((Sources.TASK_COUNTS, "counts"), (Sources.FAILED_TASKS, "failures")):
        error = context.error_of(source)
        if error and groups:
            said.append(f"The {what} are old or unknown: {error}")
    return said


def page(context: Context, query: Query, room: Viewport) -> List[Pane]:
    source = Sources.TASK_COUNTS if context.error_of(Sources.TASK_COUNTS) else Sources.JOBS
    empty = jobs.nothing(context, "tasks of current jobs", source)
    pane = TablePane("Tasks", TABLE, context, query, room.width, empty=empty)
    pane.main = True
    return [pane, notes(remarks(pane.rows, context), room)]


def job_section(sheet: Sheet, label: str, context: Context) -> None:
    """Adds one job's tasks to its detail."""
    groups = [group for group in context.unfiltered.tasks if group.job == label]
    sheet.table(TABLE, groups[:_MOST_IN_JOB], ("job",))
    if len(groups) > _MOST_IN_JOB:
        sheet.say(f"and {len(groups) - _MOST_IN_JOB:,} more, in the tasks view", DIM)
    for said in remarks(groups, context):
        sheet.say(said, DIM)


def _find(job_id: str, name: str, context: Context) -> Optional[TaskGroup]:
    groups = context.unfiltered.tasks
    return next((each for each in groups if (each.job_id or "", each.name) == (job_id, name)), None)


def _task_page(job_id: str, name: str, context: Context, room: Viewport) -> List[Pane]:
    group = _find(job_id, name, context)
    if group is None:
        return gone("task", context, room)
    sheet = Sheet(f"Task {name}", context, room)
    sheet.fact("job", context.job_title(group.job), ("job", group.job) if group.job else None)
    shown = (each for each in TABLE.columns if each.numeric and each.drop != HIDDEN)
    sheet.facts([(column.id, column.cell(group, context)) for column in shown])
    for said in remarks([group], context):
        sheet.say(said, DIM)
    for failure in group.failures:
        _add_failure(sheet, failure, context)
    return sheet.page()


def _add_failure(sheet: Sheet, failure: TaskFailure, context: Context) -> None:
    sheet.add([])
    sheet.say(failure.error, PLAIN if failure.outcome == "recovered" else CRIT)
    tasks = "one task" if failure.tasks == 1 else f"{failure.tasks} tasks"
    times = "once" if failure.attempts == 1 else f"{failure.attempts} times, in {tasks}"
    sheet.fact("failed", f"{times}; last at {when(failure.last_time, context)}")
    example = f"task {(failure.task_id or units.UNKNOWN)[:16]}, attempt {failure.attempt + 1}"
    outcome = _OUTCOMES.get(failure.outcome or "")
    sheet.fact("example", f"{example}; {outcome}" if outcome else example)
    if failure.node_id:
        where = f"{context.hostname(failure.node_id)}, pid {units.whole(failure.pid)}"
        # Ray does not mark where an actor's task starts and ends in the actor's log.
        if failure.actor_id:
            sheet.fact("log", where, ("log", "actor", failure.actor_id))
        else:
            sheet.fact("log", where, ("log", "task", f"{failure.task_id}:{failure.attempt}"))
    for each in failure.detail:
        sheet.say(each, DIM)


def _owner(job_id: str, name: str, context: Context) -> ActorAndJob:
    group = _find(job_id, name, context)
    if group is None:
        return None, None
    return group.failures[0].actor_id if group.failures else None, group.job


VIEW = View(
    "tasks",
    page,
    TABLE,
    "tasks",
    log_kind="task",
    has_tab=has_ray,
    details={"task": Detail(_task_page, _owner)},
)
