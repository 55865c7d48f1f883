"""Tasks by job and name: the failed ones always, and the counts while they are looked at.

The head converts every task that passes a filter, so each list is one request of one page.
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
from raytop.sources.ray.actors import Actors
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
from raytop.sources.ray.jobs import find_job, recent_jobs
from raytop.sources.ray.route import SLOW_S, Joining, Known, Route

SERVE_CONTROLLER, SERVE_REPLICA = "ServeController", "ServeReplica:"

_MOST_EXCLUDED = 50  # jobs in one request line
_LAST_EVENT_S = 30.0  # Ray marks an ended job's tasks as failed 15 s after its end
_STOPPING_S = 10.0  # from a job's SIGTERM until Ray calls it ended
_FAILED_HEALTH_CHECKS = 3  # Serve replaces a replica after this many
# The actors that Ray and its libraries run for themselves.
_INTERNAL = frozenset((
    "JobSupervisor", "_StatsActor", "ActorLocationTracker", "AutoscalingRequester",
    "_AutoscalingCoordinatorActor", "SplitCoordinator", "DatasetManager", "RayTrainWorker",
    "TrainController", "TrainStateActor", "SynchronizationActor", "PlacementGroupCleaner",
    "PreemptionWatcher", SERVE_CONTROLLER, "ProxyActor",
))  # fmt: skip
# These are called every second or so, and would fill the page.
_POLLS = ("JobSupervisor.ping", "RayTrainWorker.poll_status", "ServeController.listen_for_change")

Key = Tuple[Optional[str], str]  # a job's id, and a task's name


class Failures(NamedTuple):
    groups: Dict[Key, TaskGroup] = {}  # with times on the head's clock
    replicas: Dict[str, TaskFailure] = {}  # why Serve gave up on a replica, by its actor's id
    final_jobs: FrozenSet[str] = frozenset()  # ended and read, so not asked about again
    outcomes: Dict[Tuple[str, int], str] = {}
    cut: bool = False


class Counts(NamedTuple):
    groups: Dict[Key, TaskGroup]
    started: Dict[Key, float]  # of the longest running, on the head's clock
    jobs: FrozenSet[str]
    cut: bool


def _is_users(function: str) -> bool:
    """Whether it is the user's own work. An actor's start is shown with the actor."""
    owner, _, method = function.rpartition(".")
    if owner in _INTERNAL or function.startswith(SERVE_REPLICA):
        return False
    return not (owner and method.startswith(("__init__", "__ray_", "get_location")))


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


def _looked_at(known: Known) -> FrozenSet[str]:
    jobs = (find_job(known, label) for label in known.on_demand.jobs)
    return frozenset(job.id for job in jobs if job and job.id)


def _current_jobs(known: Known) -> FrozenSet[str]:
    """Serve's replicas belong to the job that started Serve, which may have ended long ago."""

    def find() -> FrozenSet[str]:
        ids = [job.id for job in recent_jobs(known)]
        live: Optional[Actors] = known.value(Sources.ACTORS)
        if live and SERVE_CONTROLLER in live.classes:
            ids += [a.job_id for a in live.by_id.values() if a.class_name == SERVE_CONTROLLER]
        return frozenset(filter(None, ids))

    return known.derived("jobs with tasks", (Sources.JOBS, Sources.ACTORS), find)


def _jobs_to_check(known: Known) -> FrozenSet[str]:
    return _current_jobs(known) | _looked_at(known)


def _ended_jobs(known: Known) -> FrozenSet[str]:
    summary, live = known.value(Sources.NODES), known.value(Sources.ACTORS)
    before = known.api.clock.wall() + (summary.skew_s if summary else 0.0) - _LAST_EVENT_S
    busy = {actor.job_id for actor in live.by_id.values()} if live else set()
    ended = (job for job in recent_jobs(known) if not job.active and job.id not in busy)
    return frozenset(job.id for job in ended if job.id and job.end_time and job.end_time < before)


def _fetch_failures(known: Known) -> Failures:
    last: Failures = known.value(Sources.FAILED_TASKS) or Failures()
    jobs, ended = _jobs_to_check(known), _ended_jobs(known)
    kept = {key: group for key, group in last.groups.items() if key[0] in last.final_jobs & jobs}
    asked = jobs - last.final_jobs
    if not asked:
        return last._replace(groups=kept, final_jobs=last.final_jobs & jobs)
    listing = known.api.listing("tasks", failed_task, FAILED + _about(asked))
    rows = [task for task in listing.rows if task.job_id in asked]
    found = _grouped(known, rows, last, listing.cut) if rows else Failures()
    return found._replace(groups={**kept, **found.groups}, final_jobs=ended, cut=listing.cut)


def _grouped(known: Known, rows: List[FailedTask], last: Failures, cut: bool) -> Failures:
    by_name: DefaultDict[Key, List[FailedTask]] = defaultdict(list)
    by_replica: DefaultDict[str, List[FailedTask]] = defaultdict(list)
    for task in sorted(rows, key=lambda each: -(each.end_time or 0)):
        if _is_users(task.function):
            by_name[task.job_id, task.name].append(task)
        elif task.function.startswith(SERVE_REPLICA) and task.actor_id and not task.interrupted:
            by_replica[task.actor_id].append(task)
    if not by_name and not by_replica:
        return Failures()
    from raytop.sources.ray import task_errors

    jobs = {job.id: job for job in recent_jobs(known)}
    aborted = {key for key, job in jobs.items() if job.status in ("STOPPED", "FAILED")}
    outcomes = task_errors.Outcomes(known.api, last.outcomes, aborted)
    groups = {}
    for (job_id, name), attempts in by_name.items():
        faults = [task for task in attempts if _is_fault(task, jobs.get(job_id))]
        errors = task_errors.by_error(faults)
        groups[job_id, name] = TaskGroup(
            name,
            job_id,
            failed=len(faults),
            cancelled=len(attempts) - len(faults),
            gpus_each=attempts[0].gpus,
            lower_bounds=cut,
            failures=tuple(task_errors.failure(*error, outcomes) for error in errors),
        )
    fatal = {actor_id: _fatal(tasks) for actor_id, tasks in by_replica.items()}
    replicas = {key: task_errors.single(task) for key, task in fatal.items() if task}
    return Failures(groups, replicas, outcomes=outcomes.settled)


def _is_fault(task: FailedTask, job: Optional[Job]) -> bool:
    """As a job ends, its workers are killed, and their tasks' messages need not say why."""
    if task.error_type == "WORKER_DIED" and job and job.end_time and job.status != "FAILED":
        return not task.interrupted and (task.end_time or 0) < job.end_time - _STOPPING_S
    return not task.interrupted


def _fatal(tasks: List[FailedTask]) -> Optional[FailedTask]:
    """Of a replica's failed calls, the newest first, the one for which Serve kills it."""
    checks = [task for task in tasks if task.name.endswith(".check_health")]
    starts = (".initialize_and_get_metadata", ".reconfigure")
    start = next((task for task in tasks if task.name.endswith(starts)), None)
    return start or (checks[0] if len(checks) >= _FAILED_HEALTH_CHECKS else None)


def _jobs_to_count(known: Known) -> FrozenSet[str]:
    wants = known.on_demand
    one_job = _looked_at(known) if len(wants.jobs) == 1 else frozenset()
    if wants.recording or (wants.view == "tasks" and not one_job):
        return _jobs_to_check(known)
    return one_job


def _counted(row: Any) -> Optional[Tuple[Key, str]]:
    if not _is_users(function_name(row)):
        return None
    get = record(row).get
    state = common_string(get("state")) or ""
    if state.startswith(("RUNNING", "GETTING")):
        state = "RUNNING"
    elif state not in ("FINISHED", "FAILED"):
        state = "WAITING"
    return (common_identifier(get("job_id")), task_name(row)), state


def _running(row: Any) -> Optional[Tuple[Key, Optional[float], Optional[float]]]:
    counted = _counted(row)
    return counted and (counted[0], moment(record(row).get("start_time_ms")), gpus_asked(row))


def _fetch_counts(known: Known) -> Counts:
    jobs = _jobs_to_count(known)
    query = _about(jobs) + _without("name", _POLLS)
    page = known.api.listing("tasks", _counted, query)
    # Only the details have a start time. On a page that was cut, this list is also the fuller.
    running = known.api.listing("tasks", _running, "&detail=1" + only("state", "RUNNING") + query)
    counts = Counter(page.rows)
    running_counts = Counter(key for key, _, _ in running.rows)
    gpus = {key: asked for key, _, asked in running.rows}
    started: Dict[Key, float] = {}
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


def _join(cluster: Cluster, joining: Joining) -> Cluster:
    failures: Optional[Failures] = joining.value(Sources.FAILED_TASKS)
    counts: Optional[Counts] = joining.value(Sources.TASK_COUNTS)
    keys = {*(failures.groups if failures else ()), *(counts.groups if counts else ())}
    groups = [_group(key, failures, counts, cluster.time, joining) for key in keys]
    groups.sort(key=lambda each: (-(each.failed or 0), -(each.running or 0), each.job, each.name))
    return cluster._replace(tasks=tuple(groups)) if groups else cluster


def _group(
    key: Key, failures: Optional[Failures], counts: Optional[Counts], now: float, joining: Joining
) -> TaskGroup:
    job_id, name = key
    group = TaskGroup(name, job_id)
    if failures:
        group = failures.groups.get(key) or group._replace(failed=0, cancelled=0)
    if counts and job_id in counts.jobs:
        counted = counts.groups.get(key) or group._replace(waiting=0, running=0, finished=0)
        start = counts.started.get(key)
        group = group._replace(
            waiting=counted.waiting,
            running=counted.running,
            finished=counted.finished,
            longest_s=start and round(max(now + joining.skew_s - start, 0), 1),
            gpus_each=counted.gpus_each or group.gpus_each,
            lower_bounds=group.lower_bounds or counts.cut,
        )
    errors = tuple(on_our_clock(each, joining) for each in group.failures)
    return group._replace(job=joining.names.label(job_id), failures=errors)


def on_our_clock(failure: TaskFailure, joining: Joining) -> TaskFailure:
    first, last = failure.first_time, failure.last_time
    return failure._replace(
        first_time=first and first - joining.skew_s, last_time=last and last - joining.skew_s
    )


def _knows_jobs(known: Known) -> bool:
    return known.value(Sources.JOBS) is not None and known.value(Sources.ACTORS) is not None


def _counts_version(known: Known) -> Hashable:
    """While the counts are on screen they are due six times as often as for a recording."""
    is_shown = known.on_demand.view == "tasks" or len(known.on_demand.jobs) == 1
    return _jobs_to_count(known), is_shown and known.reading(Sources.NODES).time


ROUTES = (
    Route(
        Sources.FAILED_TASKS,
        _fetch_failures,
        _join,
        every_s=SLOW_S / 2,
        wanted=_jobs_to_check,
        ready=_knows_jobs,
        version=_jobs_to_check,
    ),
    Route(
        Sources.TASK_COUNTS,
        _fetch_counts,
        every_s=SLOW_S,
        wanted=_jobs_to_count,
        ready=_knows_jobs,
        version=_counts_version,
        pool="demand",
    ),
)
