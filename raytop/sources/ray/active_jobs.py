"""Asks about single jobs: the active ones while their list is long or slow, and unlisted drivers.

Ray lists a submission only under its last driver's id. Asked for an earlier one's, it names it.
"""

import time
from typing import Dict, FrozenSet, List, Optional, Set, Tuple
from urllib.parse import quote

from raytop.errors import Problem
from raytop.model import ALIVE, DEAD, Job, Sources
from raytop.sources.http.client import Refused
from raytop.sources.ray.actors import LISTS, PENDING, actor_lists
from raytop.sources.ray.api import Api
from raytop.sources.ray.jobs import SLOW_ANSWER_S, Followed, JobList, listed_job, recent_jobs
from raytop.sources.ray.route import FetchContext, Route

_MOST_ASKED = 32  # in a round, of each kind
_WITH_JOB_IDS = (*LISTS, Sources.NODES, Sources.GROUPS)
_SUPERVISOR_STATES = {"RUNNING": ALIVE, "PENDING": PENDING}


def _ask(api: Api, key: str) -> Optional[Job]:
    try:
        return listed_job(api.decoded(f"/api/jobs/{quote(key, safe='')}"))
    except Refused as refusal:
        if refusal.status != 404:
            raise
        return None


def _fetch(context: FetchContext) -> Followed:
    listing: JobList = context.value(Sources.JOBS) or JobList()
    last: Followed = context.value(Sources.ACTIVE_JOBS) or Followed()
    give_up = time.monotonic() + context.api.client.timeout_s / 2
    jobs = dict(last.jobs)
    submissions = dict(last.submissions)
    unlisted = _unlisted_drivers(context)
    for job_id in sorted(unlisted)[:_MOST_ASKED]:
        if time.monotonic() > give_up:
            break
        job = _ask(context.api, job_id)
        submissions[job_id] = job.label if job else None
        if job and job.label not in listing.by_label:
            jobs.setdefault(job.label, job)
    if not _is_following(context):
        return Followed({}, submissions)
    supervisors: Dict[str, Optional[str]] = {}
    for actors in reversed(actor_lists(context.value)):
        supervisors.update(actors.supervisors)
    active = {job.label: job for job in recent_jobs(context) if job.active}
    asked_at = {key: at for key, at in last.asked_at.items() if key in supervisors or key in active}
    urgent, steady = _to_ask(active, supervisors, asked_at, listing)
    unasked = set(urgent)
    for label in urgent[:_MOST_ASKED] + steady[:1]:
        if time.monotonic() > give_up:
            break
        job = _ask(context.api, label)
        if job:
            jobs[label] = job
        elif label in active:
            raise Problem(f"Ray lists job {label}, but does not answer for it")
        asked_at[label] = context.api.clock.steady()
        unasked.discard(label)
    is_complete = not unasked and unlisted <= set(submissions)
    news = {key: job for key, job in jobs.items() if job != listing.by_label.get(key)}
    return Followed(news, submissions, asked_at, is_complete)


def _to_ask(
    active: Dict[str, Job],
    supervisors: Dict[str, Optional[str]],
    asked_at: Dict[str, float],
    listing: JobList,
) -> Tuple[List[str], List[str]]:
    """The labels that may have changed, and those whose supervisors show that they have not."""
    urgent = [
        label
        for label, state in supervisors.items()
        if label not in active
        and (state != DEAD or (label not in listing.by_label and label not in asked_at))
    ]
    steady: List[str] = []
    for label, job in sorted(active.items(), key=lambda item: asked_at.get(item[0], 0.0)):
        agrees = supervisors.get(label) == _SUPERVISOR_STATES[job.status or ""]
        (steady if agrees and (job.id or job.status == "PENDING") else urgent).append(label)
    return urgent, steady


def _unlisted_drivers(context: FetchContext) -> FrozenSet[str]:
    """The job ids of actors, workers and groups that nothing has explained yet."""

    def unlisted() -> FrozenSet[str]:
        seen: Set[str] = set()
        for name in _WITH_JOB_IDS:
            value = context.value(name)
            seen.update(value.job_ids if value else ())
        if _is_following(context) and context.value(Sources.NODES):
            seen.update(context.value(Sources.NODES).driver_ids)
        listing: JobList = context.value(Sources.JOBS) or JobList()
        followed: Followed = context.value(Sources.ACTIVE_JOBS) or Followed()
        return frozenset(key for key in seen - listing.ids if key not in followed.submissions)

    sources = (*_WITH_JOB_IDS, Sources.JOBS, Sources.ACTIVE_JOBS)
    return context.derived("unlisted drivers", sources, unlisted)


def _is_following(context: FetchContext) -> bool:
    listing: Optional[JobList] = context.value(Sources.JOBS)
    return not listing or listing.is_long or listing.is_slow


def _is_ready(context: FetchContext) -> bool:
    if not context.value(Sources.JOBS):
        # A list of tens of thousands may never come in time, and the active jobs need not wait.
        first_asked = context.derived("jobs first asked", (), context.api.clock.steady)
        is_late = context.api.clock.steady() - first_asked > SLOW_ANSWER_S
        return is_late and bool(context.value(Sources.ACTORS))
    if any(context.is_out(name) and not context.value(name) for name in _WITH_JOB_IDS):
        return False  # a single snapshot has one turn
    last = context.reading(Sources.ACTIVE_JOBS)
    is_left_over = last.error or (last.value and last.value.jobs)
    return _is_following(context) or bool(is_left_over or _unlisted_drivers(context))


ROUTE = Route(Sources.ACTIVE_JOBS, _fetch, ready=_is_ready, version=_unlisted_drivers)
