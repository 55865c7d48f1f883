"""Tasks by job and name: the failed ones always, and the counts while they are looked at.

The head converts every task that passes a filter, and meanwhile answers no other list. So each
list is one request of one page, with all the filters that Ray applies before it converts.
"""

from collections import Counter, defaultdict
from typing import (
    Any,
    DefaultDict,
    Dict,
    FrozenSet,
    Hashable,
    Iterable,
    List,
    NamedTuple,
    Optional,
    Tuple,
)

from raytop.model import Cluster, Job, Sources, TaskFailure, TaskGroup
from raytop.polling.poller import Key
from raytop.sources.ray.actors import ACTORS, INTERNAL, TRAIN_WORKER
from raytop.sources.ray.api import only
from raytop.sources.ray.failed_tasks import (
    FAILED,
    FailedTask,
    failed_task,
    function_name,
    gpus_asked,
    task_name,
)
from raytop.sources.ray.fields import common_identifier, common_string, moment, record
from raytop.sources.ray.jobs import JOBS, asked_jobs, driver_ids, recent_jobs
from raytop.sources.ray.nodes import NODES, head_time
from raytop.sources.ray.route import SLOW_S, FetchContext, JoinContext, Route
from raytop.sources.ray.task_errors import Outcomes, by_error, failure

_ABORTED = ("STOPPED", "FAILED")
_MOST_EXCLUDED = 50  # jobs in one request line
_LAST_EVENT_S = 30.0  # Ray marks an ended job's tasks as failed 15 s after its end
_STOPPING_S = 10.0  # from a job's SIGTERM until Ray calls it ended
_ENDS_OF_ITERATION = ("\nStopIteration", "\nStopAsyncIteration")
# These are called every second or so, and would fill the page.
_POLLS = (
    "JobSupervisor.ping",
    "RayTrainWorker.poll_status",
    "ActorLocationTracker.get_actor_locations",
    "_AutoscalingCoordinatorActor.get_reserved_resources",
    "_AutoscalingCoordinatorActor.request_resources",
    "_StatsActor.update_execution_metrics",
    "_StatsActor.update_iteration_metrics",
)

Kind = Tuple[Optional[str], str]  # a job's id, and a task's name


class Failures(NamedTuple):
    groups: Dict[Kind, TaskGroup] = {}  # with times on the head's clock
    jobs: FrozenSet[str] = frozenset()
    final_jobs: FrozenSet[str] = frozenset()  # ended and read, so not asked about again
    outcomes: Dict[Tuple[str, int], str] = {}


class Counts(NamedTuple):
    groups: Dict[Kind, TaskGroup]
    started: Dict[Kind, float]  # of the longest running, on the head's clock
    jobs: FrozenSet[str]
    cut: bool


FAILED_TASKS: Key[Failures] = Key(Sources.FAILED_TASKS)
TASK_COUNTS: Key[Counts] = Key(Sources.TASK_COUNTS)


def _is_users(function: str) -> bool:
    """Whether it is the user's own work. An actor's start is shown with the actor."""
    owner, _, method = function.rpartition(".")
    if owner in INTERNAL or owner == TRAIN_WORKER or function.startswith("ServeReplica:"):
        return False
    if owner.startswith("MapWorker("):
        return method == "submit"
    return not (owner and method.startswith(("__init__", "__ray_")))


def _without(key: str, values: Iterable[str]) -> str:
    return "".join(only(key, value).replace("%3D", "!%3D") for value in values)


def _about(wanted: FrozenSet[str]) -> str:
    """A filter for those jobs. Ray takes one `=` on the job, but any number of `!=`."""
    if len(wanted) == 1:
        return only("job_id", *wanted)
    # Ray numbers its jobs in turn, and writes the number as four little-endian bytes.
    numbers = [int.from_bytes(bytes.fromhex(each), "little") for each in wanted if len(each) == 8]
    newest = max(numbers, default=0)
    earlier = range(newest, max(newest - _MOST_EXCLUDED - len(wanted), 0), -1)
    ids = [number.to_bytes(4, "little").hex() for number in earlier]
    return _without("job_id", [each for each in ids if each not in wanted][:_MOST_EXCLUDED])


def _ids(context: FetchContext, jobs: Iterable[Job]) -> FrozenSet[str]:
    return frozenset(driver_ids(context, *jobs))


def _recent_ids(context: FetchContext, *without: str) -> FrozenSet[str]:
    """Of the jobs that are active or ended within --since, less those with these statuses."""
    return _ids(context, (job for job in recent_jobs(context) if job.status not in without))


def _jobs_to_count(context: FetchContext) -> FrozenSet[str]:
    wants = context.on_demand
    named = _ids(context, asked_jobs(context))
    if wants.recording or (wants.view == "tasks" and not named):
        return _recent_ids(context) | named
    return named


def _jobs_to_check(context: FetchContext) -> FrozenSet[str]:
    """No finding is about the tasks of a job that failed or was stopped."""
    return _recent_ids(context, *_ABORTED) | _jobs_to_count(context)


def _ended_jobs(context: FetchContext) -> FrozenSet[str]:
    live, before = context.value(ACTORS), head_time(context) - _LAST_EVENT_S
    ended = (
        job for job in recent_jobs(context) if not job.active and (job.end_time or before) < before
    )
    detached = {actor.job_id for actor in live.living.values()} if live else set()
    return _ids(context, ended) - detached


def _fetch_failures(context: FetchContext) -> Failures:
    last = context.value(FAILED_TASKS) or Failures()
    jobs = _jobs_to_check(context)
    final, asked = _ended_jobs(context) & jobs, jobs - last.final_jobs
    kept = {key: group for key, group in last.groups.items() if key[0] in jobs - asked}
    if not asked:
        return last._replace(groups=kept, jobs=jobs, final_jobs=final)
    listing = context.api.listing("tasks", failed_task, FAILED + _about(asked))
    rows = [task for task in listing.rows if task.job_id in asked and _is_users(task.function)]
    found = _grouped(context, rows, last, listing.cut) if rows else Failures()
    return found._replace(groups={**kept, **found.groups}, jobs=jobs, final_jobs=final)


def _grouped(context: FetchContext, rows: List[FailedTask], last: Failures, cut: bool) -> Failures:
    by_name: DefaultDict[Kind, List[FailedTask]] = defaultdict(list)
    for task in sorted(rows, key=lambda each: -(each.end_time or 0)):
        by_name[task.job_id, task.name].append(task)
    jobs = {job.id: job for job in recent_jobs(context)}
    outcomes = Outcomes(context.api, last.outcomes, _recent_ids(context, *_ABORTED))
    groups = {}
    for (job_id, name), attempts in by_name.items():
        faults = [task for task in attempts if _is_fault(task, jobs.get(job_id or ""))]
        errors = by_error(faults)
        groups[job_id, name] = TaskGroup(
            name,
            job_id,
            failed=len(faults),
            cancelled=len(attempts) - len(faults),
            gpus_each=attempts[0].gpus,
            lower_bounds=cut,
            failures=tuple(failure(*error, outcomes) for error in errors),
        )
    return Failures(groups, outcomes=outcomes.settled)


def _is_fault(task: FailedTask, job: Optional[Job]) -> bool:
    """As a job ends, its workers are killed, and their tasks' messages need not say why."""
    if task.error_type == "WORKER_DIED" and job and job.end_time and job.status != "FAILED":
        return not task.interrupted and (task.end_time or 0) < job.end_time - _STOPPING_S
    return not task.interrupted and not task.message.rstrip().endswith(_ENDS_OF_ITERATION)


def _counted(row: Any) -> Optional[Tuple[Kind, str]]:
    if not _is_users(function_name(row)):
        return None
    get = record(row).get
    state = common_string(get("state")) or ""
    if state.startswith(("RUNNING", "GETTING")):
        state = "RUNNING"
    elif state not in ("FINISHED", "FAILED"):
        state = "WAITING"
    return (common_identifier(get("job_id")), task_name(row)), state


def _running(row: Any) -> Optional[Tuple[Kind, Optional[float], Optional[float]]]:
    counted = _counted(row)
    return counted and (counted[0], moment(record(row).get("start_time_ms")), gpus_asked(row))


def _fetch_counts(context: FetchContext) -> Counts:
    jobs = _jobs_to_count(context)
    query = _about(jobs) + _without("name", _POLLS)
    page = context.api.listing("tasks", _counted, query)
    # Only the details have a start time. On a page that was cut, this list is also the fuller.
    running = context.api.listing("tasks", _running, "&detail=1" + only("state", "RUNNING") + query)
    counts = Counter(page.rows)
    running_counts = Counter(key for key, _, _ in running.rows)
    gpus = {key: asked for key, _, asked in running.rows}
    started: Dict[Kind, float] = {}
    for key, start, _ in running.rows:
        if start:
            started[key] = min(start, started.get(key, start))
    groups = {
        key: TaskGroup(
            key[1],
            key[0],
            waiting=counts[key, "WAITING"],
            running=max(counts[key, "RUNNING"], running_counts[key]),
            finished=counts[key, "FINISHED"],
            gpus_each=gpus.get(key),
        )
        for key in {key for key, _ in counts} | running_counts.keys()
        if key[0] in jobs
    }
    return Counts(groups, started, jobs, page.cut)


def _join(cluster: Cluster, context: JoinContext) -> Cluster:
    failures = context.value(FAILED_TASKS)
    counts = context.value(TASK_COUNTS)
    keys = {*(failures.groups if failures else ()), *(counts.groups if counts else ())}
    groups = [_group(key, failures, counts, cluster.time, context) for key in keys]
    groups.sort(key=lambda each: (-(each.failed or 0), -(each.running or 0), each.job, each.name))
    return cluster._replace(tasks=tuple(groups)) if groups else cluster


def _group(
    key: Kind,
    failures: Optional[Failures],
    counts: Optional[Counts],
    now: float,
    context: JoinContext,
) -> TaskGroup:
    job_id, name = key
    group = TaskGroup(name, job_id)
    if failures and job_id in failures.jobs:
        group = failures.groups.get(key) or group._replace(failed=0, cancelled=0)
    if counts and job_id in counts.jobs:
        counted = counts.groups.get(key) or group._replace(waiting=0, running=0, finished=0)
        start = counts.started.get(key)
        group = group._replace(
            waiting=counted.waiting,
            running=counted.running,
            finished=counted.finished,
            longest_s=start and round(max(now + context.skew_s - start, 0), 1),
            gpus_each=counted.gpus_each if group.gpus_each is None else group.gpus_each,
            lower_bounds=group.lower_bounds or counts.cut,
        )
    errors = tuple(_on_our_clock(each, context) for each in group.failures)
    return group._replace(job=context.names.label(job_id), failures=errors)


def _on_our_clock(failure: TaskFailure, context: JoinContext) -> TaskFailure:
    first, last = failure.first_time, failure.last_time
    return failure._replace(
        first_time=first and first - context.skew_s, last_time=last and last - context.skew_s
    )


def _counts_version(context: FetchContext) -> Hashable:
    """While the counts are on screen they are due six times as often as for a recording."""
    is_shown = context.on_demand.view == "tasks" or context.on_demand.jobs
    return _jobs_to_count(context), context.reading(NODES).time if is_shown else None


ROUTES = (
    Route(
        FAILED_TASKS,
        _fetch_failures,
        _join,
        every_s=SLOW_S / 2,
        wanted=_jobs_to_check,
        needs=(JOBS, NODES),
        version=_jobs_to_check,
    ),
    Route(
        TASK_COUNTS,
        _fetch_counts,
        every_s=2 * SLOW_S,
        wanted=_jobs_to_count,
        needs=(JOBS, NODES),
        version=_counts_version,
        pool="demand",
    ),
)
