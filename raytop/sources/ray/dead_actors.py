"""The actors that are not alive. A long list of the dead is read once, and then added to."""

import time
from typing import Dict, Hashable, Iterable, Set, Tuple

from raytop.errors import Problem
from raytop.model import DEAD, Actor
from raytop.polling.incremental import IncrementalList
from raytop.sources.ray.actors import (
    ACTORS,
    OTHER_ACTORS,
    PENDING,
    RARE_ACTORS,
    Actors,
    indexed,
    list_actors,
    population,
)
from raytop.sources.ray.api import LIST_LIMIT, only
from raytop.sources.ray.job_names import submission_of
from raytop.sources.ray.jobs import JOBS, driver_ids, recent_jobs
from raytop.sources.ray.nodes import NODES
from raytop.sources.ray.route import SLOW_S, FetchContext, Route

_RARE_STATES = ("RESTARTING", "DEPENDENCIES_UNREADY")
_MANY_DEAD, _TOO_MANY_DEAD = 200, 2000
_ALL_AGAIN_S = 1800.0  # drops those that Ray has forgotten
_JOBS_AGAIN_S = 300.0  # once Ray forgets an actor for each new one, its total tells nothing
_FEW_GONE = 10
_WITNESSED_S = 120.0  # a death between two looks this close is dated by the second


class _DeadList:
    """The dead actors, and what tells which ones to ask for next."""

    def __init__(self) -> None:
        self._list: IncrementalList[Actor] = IncrementalList()
        self.unknown_job_count = 0
        self.is_cut = False  # or unread, so it has every death only of the jobs asked for
        self._living: Dict[str, Actor] = {}  # at the last look
        self._seen: Set[str] = set()
        self._unseen = 0  # how many of Ray's total we had never seen
        self._running: Set[str] = set()  # job ids, at the last look
        self._read_jobs: Set[str] = set()
        self._unread_jobs: Set[str] = set()
        self._cut_jobs: Set[str] = set()
        self._has_jobs = False
        self._all_at = self._jobs_at = self._looked_at = float("-inf")

    @property
    def actors(self) -> Dict[str, Actor]:
        return self._list.rows

    @property
    def is_complete(self) -> bool:
        """Whether it has every death in the jobs that are active or ended within --since."""
        if self._unread_jobs or self._cut_jobs:
            return False
        return self._has_jobs or not self.is_cut

    def refresh(self, context: FetchContext, pending: Dict[str, Actor]) -> None:
        give_up = time.monotonic() + 0.8 * context.api.client.timeout_s
        now, earlier = context.api.clock.steady(), self.actors
        was_whole = not self.is_cut
        is_short = len(earlier) <= _MANY_DEAD and not (
            self.is_cut and self._never_seen(context) > _TOO_MANY_DEAD
        )
        if is_short or now - self._all_at > _ALL_AGAIN_S:
            self._read_all(context, now)
        living = dict(pending)
        for name in (RARE_ACTORS, ACTORS):
            listed = context.value(name)
            living.update(listed.living if listed else {})
        if self.is_cut or self._all_at != now:
            self._read_changes(context, living, now, give_up)
        if now - self._looked_at <= _WITNESSED_S and self.actors is not earlier:
            # Ray's list has no times.
            died_at, new = context.api.clock.wall(), self.actors.keys() - earlier.keys()
            witnessed = new if was_whole else new & self._living.keys()
            dated = {key: self.actors[key]._replace(end_time=died_at) for key in witnessed}
            self._list.update(dated, self._list.ticket())
        self._seen.update(living)
        self._living, self._looked_at = living, now

    def _read_all(self, context: FetchContext, now: float) -> None:
        ticket = self._list.ticket()
        try:
            listing = list_actors(context.api, only("state", DEAD), self.actors)
        except Problem:
            if self._never_seen(context) > _TOO_MANY_DEAD:
                # It may never come in time, so the next try asks job by job.
                self.is_cut, self._all_at, self._unseen = True, now, self._never_seen(context)
            raise
        actors = {actor.id: actor for actor in listing.rows}
        if listing.cut:
            actors.update((key, each) for key, each in self.actors.items() if each.end_time)
        self._list.replace(actors, ticket)
        self.is_cut, self._all_at, self._jobs_at = listing.cut, now, now
        self._seen, self._unseen = set(actors), 0
        self._read_jobs = set() if listing.cut else _job_ids(context, only_running=False)
        self._unread_jobs, self._cut_jobs = set(), set()

    def _read_changes(
        self, context: FetchContext, living: Dict[str, Actor], now: float, give_up: float
    ) -> None:
        matter, running = (
            _job_ids(context, only_running=False),
            _job_ids(context, only_running=True),
        )
        self._has_jobs = bool(context.value(JOBS))
        self._unread_jobs |= matter - self._read_jobs
        self._cut_jobs &= matter
        gone = [self._living[key] for key in self._living.keys() - living.keys()]
        gone = [actor for actor in gone if actor.id not in self.actors]
        for actor in gone:
            # Every supervisor is filed under one job, which has thousands of dead ones.
            if (len(gone) <= _FEW_GONE or submission_of(actor)) and time.monotonic() < give_up:
                self._add(list_actors(context.api, only("actor_id", actor.id), self.actors).rows)
            elif actor.job_id and not submission_of(actor):
                self._unread_jobs.add(actor.job_id)
        self._seen.update(living)
        # An actor that came and went between two looks shows only in Ray's total.
        if self._never_seen(context) > self._unseen or now - self._jobs_at > _JOBS_AGAIN_S:
            self._unread_jobs |= running | self._running
            self._jobs_at = now
        for job_id in sorted(self._unread_jobs, key=lambda each: each not in running):
            if time.monotonic() > give_up:
                break
            filters = only("state", DEAD) + only("job_id", job_id)
            listing = list_actors(context.api, filters, self.actors)
            self._add(listing.rows)
            (self._cut_jobs.add if listing.cut else self._cut_jobs.discard)(job_id)
            self._read_jobs.add(job_id)
            self._unread_jobs.remove(job_id)
        if self._never_seen(context) > self._unseen:
            self._unseen = self._never_seen(context)
            if self._all_at != now:
                self.unknown_job_count += 1
        self._running = running

    def _add(self, actors: Iterable[Actor]) -> None:
        new = {
            each.id: each for each in actors if each.state == DEAD and each.id not in self.actors
        }
        self._list.update(new, self._list.ticket())
        self._seen.update(new)

    def _never_seen(self, context: FetchContext) -> int:
        live = context.value(ACTORS)
        return (live.total or 0) - len(self._seen) if live else 0


def _job_ids(context: FetchContext, only_running: bool) -> Set[str]:
    """With the ended jobs whose detached actors live on."""
    jobs = [job for job in recent_jobs(context) if job.active or not only_running]
    live = context.value(ACTORS)
    return {*(live.job_ids if live else ()), *driver_ids(context, *jobs)}


def _fetch(context: FetchContext) -> Actors:
    last = context.value(OTHER_ACTORS)
    dead = context.kept(_DeadList)
    selectors: Dict[str, Dict[str, str]] = {}
    listing = list_actors(context.api, only("state", PENDING), {}, selectors)
    pending = {actor.id: actor for actor in listing.rows}
    dead.refresh(context, pending)
    cut = listing.cut or not dead.is_complete
    if last and last.dead is dead.actors and (last.living, last.selectors) == (pending, selectors):
        actors = last._replace(total=listing.total, cut=cut)
    else:
        actors = indexed(pending, dead.actors, selectors, listing.total, cut)
    live = context.value(ACTORS)
    unlisted = 0
    if dead.is_cut and live:
        unlisted = max((listing.total or 0) - len(live.by_id) - len(actors.by_id), 0)
    return actors._replace(unlisted=unlisted, unknown_job_count=dead.unknown_job_count)


def _changes(context: FetchContext) -> Hashable:
    """A job that nobody saw run may have dead actors too."""
    return population(context) and (population(context), len(recent_jobs(context)))


def _needs_when_cut(context: FetchContext) -> Tuple[str, ...]:
    """Past Ray's limit the dead are asked for job by job, so the jobs and the clock come first."""
    live = context.value(ACTORS)
    is_cut = live is not None and (live.total or 0) - len(live.by_id) > LIST_LIMIT
    return (JOBS, NODES) if is_cut else ()


def _fetch_rare(context: FetchContext) -> Actors:
    selectors: Dict[str, Dict[str, str]] = {}
    lists = [list_actors(context.api, only("state", each), {}, selectors) for each in _RARE_STATES]
    living = {actor.id: actor for each in lists for actor in each.rows}
    return indexed(living, {}, selectors, lists[-1].total, any(each.cut for each in lists))


def _some_unlisted(context: FetchContext) -> bool:
    """Whether the usual states do not add up to Ray's total."""
    live = context.value(ACTORS)
    others = context.value(OTHER_ACTORS)
    return bool(live and others and others.total != len(live.by_id) + len(others.by_id))


ROUTE = Route(
    OTHER_ACTORS,
    _fetch,
    every_s=SLOW_S,
    also_needs=_needs_when_cut,
    version=_changes,
    needs=(ACTORS,),
)
RARE = Route(
    RARE_ACTORS,
    _fetch_rare,
    every_s=SLOW_S,
    wanted=_some_unlisted,
    version=population,
    needs=(ACTORS, OTHER_ACTORS),
)
