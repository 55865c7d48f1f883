"""Looks into recent failures of jobs and deaths of actors, each until its cause is known."""

import functools
from collections import Counter
from typing import TYPE_CHECKING, Any, FrozenSet, List, Optional, Tuple

from raytop.errors import Problem
from raytop.model import CRASHED, DEAD, OUT_OF_MEMORY, Actor, Cause, Job, Sources
from raytop.polling.poller import NOTHING
from raytop.sources.http.client import Refused
from raytop.sources.ray.actors import LISTS, Actors
from raytop.sources.ray.api import Api, only
from raytop.sources.ray.cause_join import (
    WITH_THE_END_S,
    Answer,
    Answers,
    join,
    last_to_die,
)
from raytop.sources.ray.fields import identifier, record
from raytop.sources.ray.job_names import submission_of
from raytop.sources.ray.jobs import driver_ids, find_job, recent_jobs
from raytop.sources.ray.nodes import Summary, live_nodes
from raytop.sources.ray.route import FetchContext, Route

if TYPE_CHECKING:
    from raytop.sources.ray.evidence import Evidence

JOBS_A_ROUND, ACTORS_A_ROUND = 16, 16
ACTORS_A_CLASS = 4  # of one job. The first to die know the most.
_SHARE_OF_TIMEOUT = 0.4  # after which a round starts on no more
_AGAIN_S, _MOST_TRIES = 15.0, 3


def _head_time(context: FetchContext) -> float:
    summary: Optional[Summary] = context.value(Sources.NODES)
    return context.api.clock.wall() + (summary.skew_s if summary else 0.0)


def _crashed(context: FetchContext) -> List[Actor]:
    """The dated crashes, the earliest first, with times on the head's clock."""

    def dated() -> List[Actor]:
        others: Optional[Actors] = context.value(Sources.OTHER_ACTORS)
        times = context.value(Sources.ACTOR_TIMES)
        if not others or not times:
            return []
        actors = []
        for actor_id in others.dated.keys() & times.lives.keys():
            actor, life = others.by_id[actor_id], times.lives[actor_id]
            if _is_crash(actor):
                actors.append(actor._replace(end_time=life.end_time or life.changed_time))
        return sorted(actors, key=lambda actor: (actor.end_time or 0, actor.id))

    return context.derived("crashed", (Sources.OTHER_ACTORS, Sources.ACTOR_TIMES), dated)


def _is_crash(actor: Actor) -> bool:
    if actor.state != DEAD or actor.death_kind not in (CRASHED, OUT_OF_MEMORY):
        return False
    return submission_of(actor) is None


def _is_due(context: FetchContext, key: Tuple[str, str]) -> bool:
    answer: Optional[Answer] = (context.value(Sources.CAUSES) or {}).get(key)
    if answer is None:
        return True
    return answer.again_at is not None and context.api.clock.steady() >= answer.again_at


def _asked_jobs(context: FetchContext) -> List[Job]:
    return [job for job in (find_job(context, label) for label in context.on_demand.jobs) if job]


def _may_have_failed(job: Job) -> bool:
    """Ray calls a plain driver SUCCEEDED however it ended."""
    return job.status == "FAILED" or (job.status == "SUCCEEDED" and not job.submission_id)


def _due_jobs(context: FetchContext) -> List[Job]:
    """Those that the user asked for, then those that Ray calls FAILED, the latest first."""
    ended = filter(_may_have_failed, recent_jobs(context))
    recent = sorted(ended, key=lambda job: (job.status != "FAILED", -(job.end_time or 0)))
    jobs = {job.label: job for job in [*_asked_jobs(context), *recent] if _may_have_failed(job)}
    return [job for job in jobs.values() if _is_due(context, ("job", job.label))]


def _due_actors(context: FetchContext) -> List[Actor]:
    since = _head_time(context) - context.since_s
    asked = {key for job in _asked_jobs(context) for key in driver_ids(context, job)}
    seen: "Counter[Tuple[Optional[str], ...]]" = Counter()
    due = []
    for actor in _crashed(context):
        is_shown = len(context.on_demand.actor_ids) == 1 and actor.id in context.on_demand.actor_ids
        if is_shown or actor.job_id in asked or (actor.end_time or since) >= since:
            seen[actor.job_id, actor.class_name] += 1
            is_early = seen[actor.job_id, actor.class_name] <= ACTORS_A_CLASS
            if (is_shown or is_early) and _is_due(context, ("actor", actor.id)):
                due.append(actor)
    return sorted(due, key=lambda actor: actor.job_id in asked)[-ACTORS_A_ROUND:]


def _is_ready(context: FetchContext) -> bool:
    if context.reading(Sources.NODES) is NOTHING or not context.value(Sources.JOBS):
        return False
    others = context.reading(Sources.OTHER_ACTORS)
    if others is NOTHING:
        return False
    # The list of the dead may have come in since their dates could last be asked for.
    has_dates = context.reading(Sources.ACTOR_TIMES) is not NOTHING
    if others.value and others.value.dated and context.value(Sources.ACTORS) and not has_dates:
        return False
    if context.is_out(Sources.CAUSES, Sources.VERSION, Sources.ACTOR_TIMES, *LISTS):
        return False
    return bool(_due_jobs(context) or _due_actors(context))


def _drivers_that_raised(api: Api) -> FrozenSet[str]:
    """Their job ids. Ray's hook for an uncaught exception writes a driver's row anew, as pid 0."""

    def job_id(row: Any) -> Optional[str]:
        worker_id = identifier(record(row).get("worker_id"))
        return worker_id[:8] if worker_id and row.get("pid") == 0 else None

    try:
        return frozenset(api.listing("workers", job_id, only("worker_type", "DRIVER")).rows)
    except Refused as refusal:
        if refusal.status != 404:
            raise
        return frozenset()


def _evidence(context: FetchContext) -> "Evidence":
    from raytop.sources.ray.evidence import Evidence  # a healthy cluster never needs the parser

    summary: Optional[Summary] = context.value(Sources.NODES)
    return Evidence(context.api, live_nodes(summary) if summary else None)


def _still_listed(context: FetchContext) -> Answers:
    earlier: Answers = context.value(Sources.CAUSES) or {}
    others: Optional[Actors] = context.value(Sources.OTHER_ACTORS)

    def is_listed(kind: str, name: str) -> bool:
        if kind == "job":
            return find_job(context, name) is not None
        return others is None or name in others.dated

    return {key: answer for key, answer in earlier.items() if is_listed(*key)}


def _fetch(context: FetchContext) -> Answers:
    clock, head_time = context.api.clock, _head_time(context)
    until = clock.steady() + _SHARE_OF_TIMEOUT * context.api.client.timeout_s
    answers: Answers = _still_listed(context)
    evidence = functools.lru_cache()(lambda: _evidence(context))

    def keep(key: Tuple[str, str], cause: Cause, end_time: Optional[float]) -> None:
        # Ray lists a job's dead actors and failed tasks some seconds after the job's end.
        is_vague = bool(cause.note or not cause.kind)
        is_early = head_time - (end_time or 0) < WITH_THE_END_S
        tries = answers[key].tries + 1 if key in answers else 1
        again = is_vague and (is_early or evidence().was_refused) and tries < _MOST_TRIES
        answers[key] = Answer(cause, tries, clock.steady() + _AGAIN_S * tries if again else None)

    jobs = _due_jobs(context)
    drivers = [job.label for job in jobs if job.status != "FAILED"]
    try:
        raised = _drivers_that_raised(context.api) if drivers else frozenset()
    except Problem:
        is_asked = any(job.label in drivers for job in _asked_jobs(context))
        if is_asked or (len(drivers) == len(jobs) and not _due_actors(context)):
            raise
        drivers, raised = [], frozenset()  # they stay due, and the others are not held up
    answers.update({("job", label): Answer() for label in drivers if label not in raised})
    for job in [job for job in jobs if job.status == "FAILED" or job.label in raised][
        :JOBS_A_ROUND
    ]:
        ids = driver_ids(context, job)
        crashed = last_to_die(job, [actor for actor in _crashed(context) if actor.job_id in ids])
        if job.status == "FAILED":
            keep(("job", job.label), evidence().of_job(job, ids, crashed), job.end_time)
        else:
            keep(("job", job.label), evidence().of_driver(job, crashed), job.end_time)
        if clock.steady() > until:
            return answers
    for actor in _due_actors(context):
        keep(("actor", actor.id), evidence().of_actor(actor), actor.end_time)
        if clock.steady() > until:
            break
    return answers


ROUTE = Route(Sources.CAUSES, _fetch, join, ready=_is_ready, pool="causes")
