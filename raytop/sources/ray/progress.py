"""Reads every running job's log for its progress, each at a pace of its own."""

import contextlib
import re
from typing import Dict, List, NamedTuple, Optional, Tuple

from raytop.errors import Problem
from raytop.logs.progress import Track, follow, progress_of, with_writer_age
from raytop.model import LOG_NOT_READ, Actor, Cluster, Job, Source, Sources
from raytop.polling.poller import NOTHING, Key, Reading
from raytop.sources.ray.actors import ACTORS
from raytop.sources.ray.api import VERSION
from raytop.sources.ray.fields import record, string
from raytop.sources.ray.jobs import active_jobs, all_jobs, asked_jobs, shown_jobs
from raytop.sources.ray.log_tail import Agents, LogFile, job_file, tail, worker_files
from raytop.sources.ray.nodes import NODES, head_time, live_reports
from raytop.sources.ray.route import FetchContext, JoinContext, PerKeyRoute

FIRST_LINES, FOLLOW_LINES = 2000, 200
FIRST_BYTES, FOLLOW_BYTES = 256 * 1024, 32 * 1024
WATCHED_S, SHORTEST_S, LONGEST_S = 2.0, 4.0, 24.0  # from one reading of a log to the next
SILENT_S = 15.0  # for a log that shows no progress
LOGS_A_SECOND = 8  # with more jobs each waits longer, though never past LONGEST_S
_WRITER_AGAIN_S = 30.0


class JobLog(NamedTuple):
    track: Optional[Track] = None
    every_s: float = 0.0
    writer_asked_at: float = float("-inf")


PROGRESS: Key[Dict[str, Reading]] = Key(Sources.PROGRESS)  # a JobLog for each label


class HeadZone:
    """The head's time zone."""

    _offset: Optional[str] = None

    def local_time(self, context: FetchContext) -> Optional[float]:
        """The head's clock in its own zone. Old Ray does not tell the zone."""
        if self._offset is None:
            reply = record(context.api.decoded_if_found("/timezone"))
            self._offset = string(reply.get("offset")) or ""
        zone = re.fullmatch(r"([-+])(\d\d):(\d\d)", self._offset)
        if not zone:
            return None
        sign, hours, minutes = zone.groups()
        return head_time(context) + int(sign + "1") * (3600 * int(hours) + 60 * int(minutes))


def _has_log(job: Job) -> bool:
    return job.status == "RUNNING" and bool(job.submission_id)


def _labels(context: FetchContext) -> List[str]:
    return [job.label for job in shown_jobs(context, active_jobs(context)) if _has_log(job)]


def _last(context: FetchContext, label: str) -> JobLog:
    return (context.value(PROGRESS) or {}).get(label, NOTHING).value or JobLog()


def _is_watched(context: FetchContext, label: str) -> bool:
    return any(job.label == label for job in asked_jobs(context))


def _every_s(context: FetchContext, label: str) -> float:
    if _is_watched(context, label):
        return WATCHED_S
    crowded_s = len(context.value(PROGRESS) or ()) / LOGS_A_SECOND
    return min(max(_last(context, label).every_s, crowded_s), LONGEST_S)


def _fetch(context: FetchContext, label: str) -> JobLog:
    job, log = all_jobs(context).by_label.get(label), _last(context, label)
    if job is None:
        return log
    alive = live_reports(context)
    if alive and job.driver_node_id not in alive:  # Ray would never answer
        raise Problem("its driver's node is dead")
    with contextlib.suppress(Problem):
        context.kept(Agents).learn_port(context, job)
    track, is_from_agent = _followed(context, job_file(job), log.track)
    is_undated = track.points and not track.dated
    if is_undated and is_from_agent and track.read_at - log.writer_asked_at > _WRITER_AGAIN_S:
        with contextlib.suppress(Problem):
            track = _dated_by_writer(context, job, track)
            log = log._replace(writer_asked_at=track.read_at)
    progress = progress_of(track, track.read_at)
    every_s = max((progress.interval_s or 0) / 4, SHORTEST_S) if progress else SILENT_S
    return log._replace(track=track, every_s=every_s)


def _followed(context: FetchContext, file: LogFile, last: Optional[Track]) -> Tuple[Track, bool]:
    """With whether the file's age is known."""
    lines, size = (FOLLOW_LINES, FOLLOW_BYTES) if last else (FIRST_LINES, FIRST_BYTES)
    end = None
    with contextlib.suppress(Problem):
        end = context.kept(Agents).read(context, file, size)
    text, age_s = end or tail(context.api, file, lines, size)
    now = context.api.clock.steady()
    track = follow(last, text, now, age_s)
    if age_s is None and track.points and not track.dated and track.last_stamp:
        with contextlib.suppress(Problem):
            track = follow(track, text, now, local_time=context.kept(HeadZone).local_time(context))
    return track, age_s is not None


def _dated_by_writer(context: FetchContext, job: Job, track: Track) -> Track:
    """Ray copies the autoscaler's and raylets' messages to every job's log, which keeps it new."""
    writer, reports = track.writer, live_reports(context).values()
    at_address = (each.node.id for each in reports if each.node.ip == writer.ip)
    node_id = next(at_address, None) if writer.ip else job.driver_node_id
    if not writer.pid or not node_id:
        return track
    files = worker_files(Actor("", node_id=node_id, pid=writer.pid))
    ends = [context.kept(Agents).read(context, file, 1) for file in files]
    ages = [end.age_s for end in ends if end and end.age_s is not None]
    return with_writer_age(track, min(ages)) if len(ages) == len(files) else track


def _join(cluster: Cluster, context: JoinContext) -> Cluster:
    readings = context.value(PROGRESS) or {}
    jobs = [
        _with_log(job, readings.get(job.label, NOTHING), cluster.time, context.now)
        if _has_log(job)
        else job
        for job in cluster.jobs
    ]
    running = [job for job in shown_jobs(context, jobs) if _has_log(job)]
    sources = (_source(running, readings, context.now),) if running else ()
    return cluster._replace(jobs=tuple(jobs), sources=cluster.sources + sources)


def _with_log(job: Job, reading: Reading, wall: float, now: float) -> Job:
    if reading is NOTHING:
        return job._replace(log_note=LOG_NOT_READ, log_pending=True)
    log: JobLog = reading.value or JobLog()
    run_s = job.start_time and wall - job.start_time
    return job._replace(
        progress=log.track and progress_of(log.track, now, run_s),
        log_note=reading.error and f"its log could not be read: {reading.error}".rstrip("."),
    )


def _source(running: List[Job], readings: Dict[str, Reading], now: float) -> Source:
    """The logs as one source, which is good only if each of them was read."""
    each = [readings.get(job.label, NOTHING).source(PROGRESS, now) for job in running]
    age_s = max((source.age_s for source in each if source.age_s is not None), default=None)
    unread = [job for job in running if job.log_note]
    if not unread:
        return Source(Sources.PROGRESS, True, age_s)
    error = (
        f"the logs of {len(unread):,} of {len(running):,} running jobs are unread "
        f"({unread[0].title}: {unread[0].log_note})"
    )
    return Source(
        Sources.PROGRESS,
        False,
        age_s,
        error,
        None,
        max(source.failing_s or 0 for source in each) or None,
    )


ROUTE = PerKeyRoute(
    PROGRESS, _labels, _fetch, _join, _every_s, _is_watched, "logs", (VERSION, NODES, ACTORS)
)
