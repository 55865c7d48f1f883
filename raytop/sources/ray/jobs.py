"""Jobs: their whole list each round while that is cheap. Else seldom, and the active ones singly.

Ray lists a submission only under its last driver's id. Asked for an earlier one's, it names it.
"""

import functools
import itertools
import math
import re
import time
from typing import Any, Dict, FrozenSet, List, NamedTuple, Optional, Sequence, Tuple
from urllib.parse import quote

from raytop.errors import Problem
from raytop.model import ALIVE, DEAD, Job, Sources
from raytop.polling.incremental import IncrementalList
from raytop.polling.poller import NOTHING, Key
from raytop.sources.ray.actors import ACTORS, LISTS, OTHER_ACTORS, PENDING, actor_lists
from raytop.sources.ray.api import Api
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
from raytop.sources.ray.job_names import JobNames, script_names
from raytop.sources.ray.nodes import NODES, head_time
from raytop.sources.ray.route import OLDEST_S, SLOW_S, Context, FetchContext, Route
from raytop.sources.ray.scheduling import GROUPS

_FAILURE_LINES = 60
_LONG_CHARS, _ROW_CHARS = 100_000, 1000  # a long list, and a row less its message
_SELDOM_S, _SELDOM_S_PER_JOB = 600.0, 0.1
_MANY_JOBS, _WORK_AFTER_PARSING = 2000, 2.0
_SLOW_ANSWER_S = 1.0
_MOST_ASKED = 32  # singly in a round, of each kind
_SUPERVISOR_STATES = {"RUNNING": ALIVE, "PENDING": PENDING}


class Jobs(NamedTuple):
    """Times are on the head's clock."""

    revision: int = 0
    by_label: Dict[str, Job] = {}
    latest_first: Tuple[Job, ...] = ()  # the active, then the rest by their ends
    ids: FrozenSet[str] = frozenset()
    script_names: Dict[str, str] = {}  # of the plain drivers, by label


class JobList(NamedTuple):
    jobs: Jobs
    is_long: bool
    is_slow: bool
    unknown_job_count: int  # that of the dead actors, when this was asked for


class Followed(NamedTuple):
    """After the questions about single jobs."""

    jobs: Jobs = Jobs()
    # By the id of a driver that is not listed. None: Ray knows no such job.
    submissions: Dict[str, Optional[str]] = {}
    asked_at: Dict[str, float] = {}  # by label, on the steady clock
    is_complete: bool = False  # every active job was seen, or its supervisor was


JOBS: Key[JobList] = Key(Sources.JOBS)
ACTIVE_JOBS: Key[Followed] = Key(Sources.ACTIVE_JOBS)
ONLY_JOB: Key[str] = Key("only job")  # OnDemand.only_job, for the joins too


class _Table(IncrementalList[Job]):
    """What both routes have been told."""

    first_asked = math.inf  # on the steady clock
    _jobs = Jobs()

    def jobs(self) -> Jobs:
        with self.lock:
            if self._jobs.revision != self.revision:
                jobs = sorted(self.rows.values(), key=_last_seen, reverse=True)
                ids = frozenset(job.id for job in jobs if job.id)
                self._jobs = Jobs(self.revision, self.rows, tuple(jobs), ids, script_names(jobs))
            return self._jobs


def _last_seen(job: Job) -> float:
    return math.inf if job.active else job.end_time or job.start_time or math.inf


def all_jobs(context: Context) -> Jobs:
    readings = (context.value(JOBS), context.value(ACTIVE_JOBS))
    return max(
        (each.jobs for each in readings if each), key=lambda jobs: jobs.revision, default=Jobs()
    )


def recent_jobs(context: FetchContext) -> Tuple[Job, ...]:
    """Those that are active or ended within --since. For the latter, a route needs NODES."""
    since = head_time(context) - context.since_s
    jobs = all_jobs(context).latest_first
    return tuple(itertools.takewhile(lambda job: _last_seen(job) >= since, jobs))


def recent_job_ids(context: FetchContext) -> FrozenSet[str]:
    return frozenset(job.id for job in recent_jobs(context) if job.id)


def active_jobs(context: Context) -> List[Job]:
    undated = itertools.takewhile(
        lambda job: _last_seen(job) == math.inf, all_jobs(context).latest_first
    )
    return [job for job in undated if job.active]


def find_job(context: Context, name: str) -> Optional[Job]:
    """By its label, its id or its script's name."""
    jobs = all_jobs(context)
    label = name if name in jobs.by_label else context.cached(_aliases, jobs).get(name)
    return jobs.by_label.get(label or "")


def _aliases(jobs: Jobs) -> Dict[str, str]:
    scripts = {name: label for label, name in jobs.script_names.items()}
    return {**scripts, **{job.id: job.label for job in jobs.latest_first if job.id}}


def only_job(context: Context) -> Optional[Job]:
    """The one job that the output shows, if it shows no other."""
    name = context.value(ONLY_JOB)
    return find_job(context, name) if name else None


def shown_jobs(context: Context, jobs: Sequence[Job]) -> Sequence[Job]:
    only = only_job(context)
    return [job for job in jobs if job.label == only.label] if only else jobs


def asked_jobs(context: FetchContext) -> List[Job]:
    """Those that the user looks at."""
    return list(filter(None, (find_job(context, name) for name in context.on_demand.jobs)))


def driver_ids(context: Context, *jobs: Job) -> List[str]:
    """Ray lists a submission under one driver's id, but it may have started several."""
    labels, followed = {job.label for job in jobs}, context.value(ACTIVE_JOBS) or Followed()
    others = [key for key, label in followed.submissions.items() if label in labels]
    return sorted({*others, *(job.id for job in jobs if job.id)})


def job_names(context: Context) -> JobNames:
    followed = context.value(ACTIVE_JOBS) or Followed()
    return context.cached(_job_names, all_jobs(context), followed.submissions)


def _job_names(jobs: Jobs, submissions: Dict[str, Optional[str]]) -> JobNames:
    # A submission's own id goes last, so that its supervisor is filed under it.
    more = {key: label for key, label in submissions.items() if label and key not in jobs.ids}
    return JobNames({**more, **{job.id: label for label, job in jobs.by_label.items() if job.id}})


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


def _fetch_list(context: FetchContext) -> JobList:
    table, unknown_job_count = context.kept(_Table), _unknown_job_count(context)
    table.first_asked = min(table.first_asked, context.api.clock.steady())
    ticket, earlier, started = table.ticket(), table.rows, time.monotonic()
    jobs: Dict[str, Job] = {}
    timeout_s, parsing_s = context.api.client.timeout_s, 0.0
    is_first = context.reading(JOBS) is NOTHING

    def take(row: Any) -> None:
        nonlocal parsing_s
        began = time.monotonic()
        job = listed_job(row, earlier)
        if job:
            jobs[job.label] = job
        parsing_s += time.monotonic() - began
        # A single snapshot must also be joined and printed in time. Later tries may take it all.
        needs_s = began - started + _WORK_AFTER_PARSING * parsing_s
        if is_first and len(jobs) > _MANY_JOBS and needs_s > 0.85 * timeout_s:
            raise Problem(
                f"the list is too long to read in {timeout_s:g} s, so only the active jobs are "
                "shown. For the rest, raise --timeout."
            )

    context.api.each("/api/jobs/", r"^\s*\[", take)
    table.replace(jobs, ticket)
    # A plain driver has no supervisor, so following it would cost a request each round.
    sizes = (
        _ROW_CHARS + sum(map(len, job.message))
        for job in jobs.values()
        if job.submission_id or not job.active
    )
    is_slow = time.monotonic() - started > _SLOW_ANSWER_S
    return JobList(table.jobs(), sum(sizes) > _LONG_CHARS, is_slow, unknown_job_count)


def _unknown_job_count(context: FetchContext) -> int:
    others = context.value(OTHER_ACTORS)
    return others.unknown_job_count if others else 0


def _is_list_due(context: FetchContext) -> bool:
    """A long list waits for as long as following the active jobs tells all."""
    reading, following = context.reading(JOBS), context.reading(ACTIVE_JOBS)
    listing = context.value(JOBS)
    if not listing or not listing.is_long or reading.time is None or reading.error:
        return True
    age_s = context.api.clock.steady() - reading.time
    if following.error or (following.value and not following.value.is_complete):
        return True
    if _unknown_job_count(context) > listing.unknown_job_count:
        return age_s >= SLOW_S
    return age_s >= max(_SELDOM_S, _SELDOM_S_PER_JOB * len(listing.jobs.by_label))


def job_row(api: Api, key: str) -> Dict[str, Any]:
    """By a submission's or a driver's id. Empty if Ray knows no such job."""
    return record(api.decoded_if_found(f"/api/jobs/{quote(key, safe='')}"))


def _fetch_active(context: FetchContext) -> Followed:
    table, last = context.kept(_Table), context.value(ACTIVE_JOBS) or Followed()
    give_up = time.monotonic() + context.api.client.timeout_s / 2

    def ask(keys: List[str]) -> Dict[str, Optional[Job]]:
        ticket = table.ticket()
        in_time = itertools.takewhile(lambda _: time.monotonic() < give_up, keys)
        answers = {key: listed_job(job_row(context.api, key)) for key in in_time}
        # Asked for by an earlier driver's id, a job comes under that id.
        news = {
            job.label: job
            for key, job in answers.items()
            if job and (key == job.label or job.label not in table.rows)
        }
        table.update(news, ticket)
        return answers

    unlisted = _unlisted_drivers(context)
    drivers = ask(sorted(unlisted)[:_MOST_ASKED])
    submissions = {
        **last.submissions,
        **{key: job.label if job else None for key, job in drivers.items()},
    }
    if not _is_following(context):
        return Followed(table.jobs(), submissions)
    supervisors: Dict[str, Optional[str]] = {}
    for actors in reversed(actor_lists(context)):
        supervisors.update(actors.supervisors)
    active = {label: job for label, job in table.rows.items() if job.active}
    asked_at = {key: at for key, at in last.asked_at.items() if key in supervisors or key in active}
    urgent, steady = _to_ask(active, supervisors, asked_at, table.rows)
    answers = ask(urgent[:_MOST_ASKED] + steady[:1])
    asked_at.update(dict.fromkeys(answers, context.api.clock.steady()))
    # Only the whole list proves that a job was deleted: a proxy too may answer 404.
    is_missing = any(job is None and label in active for label, job in answers.items())
    is_complete = (
        not is_missing and answers.keys() >= set(urgent) and submissions.keys() >= unlisted
    )
    return Followed(table.jobs(), submissions, asked_at, is_complete)


def _to_ask(
    active: Dict[str, Job],
    supervisors: Dict[str, Optional[str]],
    asked_at: Dict[str, float],
    listed: Dict[str, Job],
) -> Tuple[List[str], List[str]]:
    """The labels that may have changed, and those whose supervisors show that they have not."""
    urgent = [
        label
        for label, state in supervisors.items()
        if label not in active
        and (state != DEAD or (label not in listed and label not in asked_at))
    ]
    steady: List[str] = []
    for label, job in sorted(active.items(), key=lambda item: asked_at.get(item[0], 0.0)):
        agrees = supervisors.get(label) == _SUPERVISOR_STATES[job.status or ""]
        (steady if agrees and (job.id or job.status == "PENDING") else urgent).append(label)
    return urgent, steady


def _unlisted_drivers(context: FetchContext) -> FrozenSet[str]:
    """The job ids of actors, workers and groups that nothing has explained yet."""
    summary, followed = context.value(NODES), context.value(ACTIVE_JOBS) or Followed()
    seen = [
        each.job_ids for each in (*actor_lists(context), summary, context.value(GROUPS)) if each
    ]
    if summary and _is_following(context):
        seen.append(summary.driver_ids)
    return context.cached(_unexplained, seen, all_jobs(context).ids, followed.submissions)


def _unexplained(
    seen: List[FrozenSet[str]], listed: FrozenSet[str], asked: Dict[str, Optional[str]]
) -> FrozenSet[str]:
    return frozenset(key for ids in seen for key in ids - listed if key not in asked)


def _is_following(context: FetchContext) -> bool:
    listing = context.value(JOBS)
    return not listing or listing.is_long or listing.is_slow


def _has_questions(context: FetchContext) -> bool:
    if not context.value(JOBS):
        return bool(context.value(ACTORS)) and _is_list_late(context)
    return _is_following(context) or bool(
        context.reading(ACTIVE_JOBS).error or _unlisted_drivers(context)
    )


def _is_list_late(context: FetchContext) -> bool:
    return context.api.clock.steady() - context.kept(_Table).first_asked > _SLOW_ANSWER_S


def _first_answers(context: FetchContext) -> Tuple[str, ...]:
    """A list of tens of thousands may never come in time, and the active jobs need not wait."""
    if not context.value(JOBS) and _is_list_late(context):
        return ()
    return tuple(name for name in (JOBS, NODES, GROUPS, *LISTS) if not context.reading(name).value)


ROUTE = Route(JOBS, _fetch_list, ready=_is_list_due, oldest_s=OLDEST_S)
ACTIVE = Route(
    ACTIVE_JOBS,
    _fetch_active,
    ready=_has_questions,
    version=_unlisted_drivers,
    also_needs=_first_answers,
)
