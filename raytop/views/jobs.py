"""A row for each job."""

from typing import Any, List, Mapping, Optional

from raytop import history, units
from raytop.model import Job, Sources
from raytop.views.view import View
from raytop.widgets.context import Context, Query, Viewport
from raytop.widgets.line import BOLD, CRIT, DIM, GOOD, WARN
from raytop.widgets.panes import Pane, TablePane, notes
from raytop.widgets.table import HIDDEN, NONE, Column, Table, number, percent, source_age, sparkline

_STATUS_STYLES = {"RUNNING": GOOD, "PENDING": WARN, "FAILED": CRIT}
_STATE_WORDS = {"PENDING_CREATION": "pending", "DEPENDENCIES_UNREADY": "unready"}
_STATE_ORDER = ("ALIVE", "RESTARTING", "PENDING_CREATION", "DEPENDENCIES_UNREADY")


def state_word(state: str) -> str:
    return _STATE_WORDS.get(state, state.lower())


def counts_text(counts: Optional[Mapping[str, Optional[int]]]) -> Optional[str]:
    if counts is None:
        return None
    states = sorted(counts, key=lambda each: (*_STATE_ORDER, each).index(each))
    return ", ".join(f"{units.whole(counts[state])} {state_word(state)}" for state in states)


def status_style(job: Job, _context: Context) -> str:
    return _STATUS_STYLES.get(job.status or "", DIM)


def run_time(job: Job, context: Context) -> Optional[float]:
    end = context.now if job.active else job.end_time
    return None if end is None or job.start_time is None else round(max(end - job.start_time, 0), 1)


def _while_running(job: Job, value: Any) -> Any:
    return value if job.status == "RUNNING" or job.gpus_held else NONE


# fmt: off
COLUMNS = (
    Column("job", "JOB", "submission id, or a plain driver's job id", lambda job, _: job.label,
           min_width=14, max_width=32, style=lambda *_: BOLD),
    Column("status", "STATUS", "as Ray has it", lambda job, _: job.status, style=status_style),
    number("time", "TIME", "how long it has run or waited", run_time, units.duration, unit="s"),
    Column("pid", "PID", "its driver's", lambda job, _: job.driver_pid if job.id else NONE, drop=2),
    number("gpus", "GPUS", "GPUs held, reserved bundles included",
           lambda job, _: _while_running(job, job.gpus_held), units.amount),
    number("util", "UTIL", "mean utilization of its GPUs",
           lambda job, _: NONE if job.gpus_held == 0 else _while_running(job, job.gpu_util_percent),
           percent, unit="percent"),
    sparkline("its GPUs' utilization over the window",
              lambda job: history.job_key(job.label), "util", 5),
    Column("actors", "ACTORS", "by state", lambda job, _: counts_text(job.actor_counts), drop=3,
           min_width=24),
    number("started", "STARTED", "when it was submitted", lambda job, _: job.start_time,
           lambda moment: units.local_time(moment, "%m-%d %H:%M"), unit="time", drop=6),
    Column("id", "ID", "Ray's job id", lambda job, _: job.id or NONE, drop=7),
    Column("entrypoint", "ENTRYPOINT", "its command", lambda job, _: job.entrypoint, min_width=24),
    number("ended", "", "when it ended", lambda job, _: NONE if job.active else job.end_time,
           units.local_time, unit="time", drop=HIDDEN),
    source_age(Sources.JOBS),
    Column("error", "", "why it failed", lambda job, _: job.error or NONE, drop=HIDDEN),
)
# fmt: on
TABLE = Table(
    "jobs",
    COLUMNS,
    lambda context: context.cluster.jobs,
    key=lambda job: job.label,
    target=lambda job: ("job", job.label),
)


def nothing(context: Context, what: str, source: str) -> str:
    """Why a list from Ray is empty."""
    if not context.cluster.ray:
        return f"These hosts are watched without Ray, so there are no {what}."
    error = context.error_of(source)
    return f"The {what} are unknown: {error}" if error else f"No {what}."


def pane(context: Context, query: Query, room: Viewport, table: Table = TABLE) -> TablePane:
    empty = nothing(context, "jobs", Sources.JOBS)
    return TablePane("Jobs", table, context, query, room.width, empty=empty)


def page(context: Context, query: Query, room: Viewport) -> List[Pane]:
    # Here, unlike in the overview, the actors are worth showing even if they are cut.
    columns = [each._replace(min_width=17) if each.id == "actors" else each for each in COLUMNS]
    jobs = pane(context, query, room, TABLE._replace(columns=columns))
    errors = [f"{job.label} failed: {job.error}" for job in jobs.rows if job.error]
    jobs.main = True
    return [jobs, notes(errors[:8] if room.width else errors, room)]


VIEW = View(
    "jobs", page, TABLE, field="jobs", of_job=lambda job, label: job.label == label, log_kind="job"
)
