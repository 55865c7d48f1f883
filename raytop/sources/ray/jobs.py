"""Jobs: fetches their whole list, each round while that is cheap and else seldom."""

import functools
import re
import time
from typing import Any, Dict, FrozenSet, List, NamedTuple, Optional, Tuple

from raytop.errors import Problem
from raytop.model import Job, Sources
from raytop.polling.poller import NOTHING, Key
from raytop.sources.ray.fields import (
    command,
    common_identifier,
    common_string,
    identifier,
    integer,
    last_lines,
    moment,
    record,
    string,
)
from raytop.sources.ray.renewal import when_old
from raytop.sources.ray.route import SLOW_S, FetchContext, Route

_FAILURE_LINES = 60
_LONG_CHARS, _ROW_CHARS = 100_000, 1000  # the ended jobs in a long list, and a row less its message
_SELDOM_S, _SELDOM_S_PER_JOB = 600.0, 0.1
_MANY_JOBS, _WORK_AFTER_PARSING = 2000, 2.0
SLOW_ANSWER_S = 1.0
_STAGES = {"PENDING": 0, "RUNNING": 1}


class JobList(NamedTuple):
    """Times are on the head's clock."""

    by_label: Dict[str, Job] = {}
    recent: Tuple[Job, ...] = ()  # active, or ended within --since
    old_ids: FrozenSet[str] = frozenset()  # of the rest
    ids: FrozenSet[str] = frozenset()
    is_long: bool = False
    is_slow: bool = False
    surprises: int = 0  # Actors.surprises, when this was asked for


class Followed(NamedTuple):
    """What was asked about single jobs."""

    jobs: Dict[str, Job] = {}  # by label, those that differ from the list
    # By the id of a driver that is not listed. None: Ray knows no such job.
    submissions: Dict[str, Optional[str]] = {}
    asked_at: Dict[str, float] = {}  # by label, on the steady clock
    is_complete: bool = False  # every active job was seen, or its supervisor was


JOBS: Key[JobList] = Key(Sources.JOBS)
ACTIVE_JOBS: Key[Followed] = Key(Sources.ACTIVE_JOBS)


def listed_job(row: Any, earlier: Optional[Dict[str, Job]] = None) -> Optional[Job]:
    """One that had ended is taken from `earlier`."""
    get = record(row).get
    job_id, submission_id = identifier(get("job_id")), string(get("submission_id"))
    label = submission_id or job_id
    if not label:
        return None
    status, end_time = common_string(get("status")), moment(get("end_time"))
    last = earlier.get(label) if earlier else None
    if last and end_time and (last.id, last.status, last.end_time) == (job_id, status, end_time):
        return last
    message, exit_code = get("message"), get("driver_exit_code")
    lines: Tuple[str, ...] = ()
    if type(message) is str:
        lines = _lines(message, _FAILURE_LINES) if status == "FAILED" else _notice(message[:2000])
    return Job(
        id=job_id,
        submission_id=submission_id,
        status=status,
        entrypoint=command(get("entrypoint")),
        start_time=moment(get("start_time")),
        end_time=end_time,
        driver_pid=integer(record(get("driver_info")).get("pid")) or None,
        driver_node_id=common_identifier(get("driver_node_id")),
        exit_code=exit_code if type(exit_code) is int and abs(exit_code) < 1 << 32 else None,
        message=lines,
    )


def _lines(message: str, count: int) -> Tuple[str, ...]:
    if "runtime_env" in message[:200]:
        # A failed set-up quotes the whole runtime_env, secrets and all.
        message = re.sub(r"\{.*", "{...}", message)
    return last_lines(message, count)


@functools.lru_cache(maxsize=16)
def _notice(message: str) -> Tuple[str, ...]:
    """Every job that has not failed has one of a few."""
    return _lines(message, 2)


def newer(listed: Optional[Job], followed: Job) -> Job:
    """A job only moves on, though its id may be used again once it is deleted."""

    def stage(job: Job) -> Tuple[float, int]:
        return job.start_time or 0, _STAGES.get(job.status or "", len(_STAGES))

    return listed if listed and stage(listed) > stage(followed) else followed


def _fetch(context: FetchContext) -> JobList:
    last: JobList = context.value(Sources.JOBS) or JobList()
    surprises, started = _surprises(context), time.monotonic()
    jobs: List[Job] = []
    timeout_s, parsing_s = context.api.client.timeout_s, 0.0
    is_first = context.reading(Sources.JOBS) is NOTHING

    def take(row: Any) -> None:
        nonlocal parsing_s
        began = time.monotonic()
        job = listed_job(row, last.by_label)
        if job:
            jobs.append(job)
        parsing_s += time.monotonic() - began
        # A single snapshot must also be joined and printed in time. Later tries may take it all.
        needs_s = began - started + _WORK_AFTER_PARSING * parsing_s
        if is_first and len(jobs) > _MANY_JOBS and needs_s > 0.85 * timeout_s:
            raise Problem(
                f"the list is too long to read in {timeout_s:g} s, so only the active jobs are "
                "shown. For the rest, raise --timeout."
            )

    context.api.each("/api/jobs/", r"^\s*\[", take)
    cutoff = _cutoff(context)
    ended = [job for job in jobs if not job.active]
    chars = sum(_ROW_CHARS + sum(map(len, job.message)) for job in ended)
    listing = JobList(
        {job.label: job for job in jobs},
        tuple(job for job in jobs if _is_recent(job, cutoff)),
        frozenset(job.id for job in ended if job.id and not _is_recent(job, cutoff)),
        frozenset(job.id for job in jobs if job.id),
        chars > _LONG_CHARS,
        time.monotonic() - started > SLOW_ANSWER_S,
        surprises,
    )
    return last if listing == last else listing


def _surprises(context: FetchContext) -> int:
    others = context.value(Sources.OTHER_ACTORS)
    return int(others.surprises) if others else 0


def _cutoff(context: FetchContext) -> float:
    """The start of --since on the head's clock."""
    summary = context.value(Sources.NODES)
    skew_s: float = summary.skew_s if summary else 0.0
    return context.api.clock.wall() + skew_s - context.since_s


def _is_recent(job: Job, cutoff: float) -> bool:
    return job.active or (job.end_time or job.start_time or cutoff) >= cutoff


def _is_due(context: FetchContext) -> bool:
    """A long list waits for as long as following the active jobs tells all."""
    reading, following = context.reading(Sources.JOBS), context.reading(Sources.ACTIVE_JOBS)
    listing: Optional[JobList] = reading.value
    if not listing or not listing.is_long or reading.time is None or reading.error:
        return True
    age_s = context.api.clock.steady() - reading.time
    if following.error or (following.value and not following.value.is_complete):
        return True
    if _surprises(context) > listing.surprises:
        return age_s >= SLOW_S
    return age_s >= max(_SELDOM_S, _SELDOM_S_PER_JOB * len(listing.by_label))


def recent_jobs(context: FetchContext) -> Tuple[Job, ...]:
    """The jobs that are active or ended within --since, with times on the head's clock."""

    def merged() -> Tuple[Job, ...]:
        listing: JobList = context.value(Sources.JOBS) or JobList()
        followed: Followed = context.value(Sources.ACTIVE_JOBS) or Followed()
        jobs = {job.label: job for job in listing.recent}
        for label, job in followed.jobs.items():
            jobs[label] = newer(listing.by_label.get(label), job)
        cutoff = _cutoff(context)
        return tuple(job for job in jobs.values() if _is_recent(job, cutoff))

    return context.derived("recent jobs", (Sources.JOBS, Sources.ACTIVE_JOBS), merged)


def find_job(context: FetchContext, label: str) -> Optional[Job]:
    listed = (context.value(Sources.JOBS) or JobList()).by_label.get(label)
    followed = (context.value(Sources.ACTIVE_JOBS) or Followed()).jobs.get(label)
    return newer(listed, followed) if followed else listed


def driver_ids(context: FetchContext, job: Job) -> List[str]:
    """Ray lists a submission under one driver's id, but it may have started several."""
    followed: Followed = context.value(Sources.ACTIVE_JOBS) or Followed()
    others = [key for key, label in followed.submissions.items() if label == job.label]
    return sorted({*others, job.id} if job.id else others)


def old_job_ids(context: FetchContext) -> FrozenSet[str]:
    listing: JobList = context.value(Sources.JOBS) or JobList()
    return listing.old_ids


ROUTE = Route(Sources.JOBS, _fetch, ready=_is_due, version=when_old(Sources.JOBS))
