"""Reads the running jobs' logs for their progress, a few jobs at a time."""

import contextlib
import re
from typing import TYPE_CHECKING, Dict, List, NamedTuple, Optional

from raytop.errors import Problem
from raytop.model import LOG_NOT_READ, Cluster, Job, Node, Sources
from raytop.sources.ray.fields import record, string
from raytop.sources.ray.jobs import recent_jobs
from raytop.sources.ray.logs import job_tail
from raytop.sources.ray.nodes import Summary, live_nodes
from raytop.sources.ray.route import FetchContext, JoinContext, Route
from raytop.text import clean

if TYPE_CHECKING:
    from raytop.logs.progress import Track
    from raytop.sources.ray.agent import Agents, Endpoint

JOBS_A_ROUND = 8
FIRST_LINES, FOLLOW_LINES = 2000, 200
FIRST_BYTES, FOLLOW_BYTES = 256 * 1024, 32 * 1024
SHORTEST_REST_S, LONGEST_REST_S = 4.0, 30.0
SILENT_REST_S = 15.0  # for a log that shows no progress, or cannot be read
_ROUND_S = 2.0  # no further job is begun after this long


class JobLog(NamedTuple):
    track: Optional["Track"] = None
    tried_at: float = float("-inf")
    rest_s: float = 0.0
    agent: Optional["Endpoint"] = None
    asked_for_agent: bool = False
    writer_asked_at: float = float("-inf")
    note: Optional[str] = LOG_NOT_READ


def _running(context: FetchContext) -> List[Job]:
    def find() -> List[Job]:
        jobs = recent_jobs(context)
        return [job for job in jobs if job.status == "RUNNING" and job.submission_id]

    return context.derived("submitted jobs that run", (Sources.JOBS, Sources.ACTIVE_JOBS), find)


def _fetch(context: FetchContext) -> Dict[str, JobLog]:
    clock, watched = context.api.clock, context.on_demand.jobs
    earlier: Dict[str, JobLog] = context.value(Sources.PROGRESS) or {}
    # Ray never answers for a log on a dead node.
    alive = {node.id for node in live_nodes(context.value(Sources.NODES))}
    jobs = [job for job in _running(context) if job.driver_node_id in alive]
    logs = {job.label: earlier.get(job.label, JobLog()) for job in jobs}
    started = clock.steady()

    def is_watched(job: Job) -> bool:
        return job.label in watched or job.id in watched

    def is_due(job: Job) -> bool:
        log = logs[job.label]
        rest_s = min(log.rest_s, SHORTEST_REST_S / 2) if is_watched(job) else log.rest_s
        return started - log.tried_at >= rest_s

    due = list(filter(is_due, jobs))
    due.sort(key=lambda job: (not is_watched(job), logs[job.label].tried_at))
    for job in due[:JOBS_A_ROUND]:
        log = logs[job.label]._replace(tried_at=clock.steady(), rest_s=SILENT_REST_S)
        try:
            logs[job.label] = _read(context, job, log._replace(note=None))
        except Problem as problem:
            note = clean(f"its log could not be read: {problem}").rstrip(".")
            logs[job.label] = log._replace(note=note)
        if clock.steady() - started > _ROUND_S:
            break
    return logs


def _read(context: FetchContext, job: Job, log: JobLog) -> JobLog:
    api, name = context.api, f"job-driver-{job.submission_id}.log"
    is_first = log.track is None
    size = FIRST_BYTES if is_first else FOLLOW_BYTES
    end = _agents(context).read(log.agent, name, size) if log.agent else None
    text = end.text if end else job_tail(api, job, FIRST_LINES if is_first else FOLLOW_LINES, size)
    from raytop.logs.progress import follow, progress_of

    track = follow(log.track, text, api.clock.steady(), end.age_s if end else None)
    if not track.points:
        return log._replace(track=track)
    if not log.asked_for_agent:
        log = log._replace(asked_for_agent=True)
        with contextlib.suppress(Problem):
            log = log._replace(agent=_agents(context).of_job(job.label))
        end = _agents(context).read(log.agent, name, 1) if log.agent else None
        if end:
            track = follow(track, text, api.clock.steady(), end.age_s)
    with contextlib.suppress(Problem):
        if not track.dated and not end and track.last_stamp:
            track = follow(track, text, api.clock.steady(), local_time=_local_time(context))
        elif not track.dated and track.read_at - log.writer_asked_at > LONGEST_REST_S:
            log = log._replace(writer_asked_at=track.read_at)
            track = _dated_by_writer(context, job, log.agent, track)
    progress = progress_of(track, track.read_at)
    interval_s = progress and progress.interval_s
    rest_s = min(max((interval_s or 0) / 4, SHORTEST_REST_S), LONGEST_REST_S)
    return log._replace(track=track, rest_s=rest_s)


def _agents(context: FetchContext) -> "Agents":
    from raytop.sources.ray.agent import Agents

    return context.derived("agents", (), lambda: Agents(context.api))


def _local_time(context: FetchContext) -> Optional[float]:
    """The head's clock in its own zone."""

    def offset() -> Optional[str]:
        try:
            return string(record(context.api.decoded("/timezone")).get("offset"))
        except Problem:  # old Ray has no such route
            return None

    zone = re.fullmatch(r"([-+])(\d\d):(\d\d)", context.derived("zone", (), offset) or "")
    summary: Optional[Summary] = context.value(Sources.NODES)
    if not zone or not summary:
        return None
    offset_s = int(zone.group(1) + "1") * (3600 * int(zone.group(2)) + 60 * int(zone.group(3)))
    return context.api.clock.wall() + summary.skew_s + offset_s


def _dated_by_writer(
    context: FetchContext, job: Job, job_agent: Optional["Endpoint"], track: "Track"
) -> "Track":
    """Ray copies the autoscaler's and raylets' messages to every job's log, which keeps it new."""
    from raytop.logs.progress import with_writer_age

    summary: Summary = context.value(Sources.NODES)
    writer = track.writer

    def is_writers(node: Node) -> bool:
        return node.ip == writer.ip if writer.ip else node.id == job.driver_node_id

    report = next((each for each in summary.reports if is_writers(each.node)), None)
    if not writer.pid or not job_agent or not report or report.node not in live_nodes(summary):
        return track
    agent = (report.node.ip or "", report.agent_port or job_agent[1])
    if _agents(context).is_closed(job_agent):
        return track
    query = f"node_id={report.node.id}&glob=worker-*-{writer.pid}.*"
    files = record(context.api.decoded(f"/api/v0/logs?{query}"), "data", "result")
    names = [each[0] for each in files.values() if type(each) is list and len(each) == 1]
    ends = [_agents(context).read(agent, str(name), 1) for name in names[:2]]
    ages = [end.age_s for end in ends if end and end.age_s is not None]
    return with_writer_age(track, min(ages)) if ages and len(ages) == len(files) else track


def _join(cluster: Cluster, context: JoinContext) -> Cluster:
    logs: Dict[str, JobLog] = context.value(Sources.PROGRESS) or {}
    jobs = list(cluster.jobs)
    for at, job in enumerate(jobs):
        if job.status != "RUNNING" or not job.submission_id or job.progress:
            continue
        log, progress = logs.get(job.label, JobLog()), None
        if log.track:
            from raytop.logs.progress import progress_of

            run_s = job.start_time and cluster.time - job.start_time
            progress = progress_of(log.track, context.now, run_s)
        jobs[at] = job._replace(progress=progress, log_note=log.note)
    return cluster._replace(jobs=tuple(jobs))


def _is_ready(context: FetchContext) -> bool:
    return all(context.value(name) is not None for name in (Sources.VERSION, Sources.NODES))


ROUTE = Route(Sources.PROGRESS, _fetch, _join, wanted=_running, ready=_is_ready, pool="progress")
