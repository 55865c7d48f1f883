"""Fetches the pending and the dead actors. A long list of the dead is read once, then added to."""

import time
from typing import Dict, Hashable, Iterable, Optional, Set

from raytop.errors import Problem
from raytop.model import DEAD, Actor, Sources
from raytop.polling.poller import NOTHING
from raytop.sources.ray.actors import PENDING, Actors, indexed, list_actors, population
from raytop.sources.ray.api import only
from raytop.sources.ray.job_names import submission_of
from raytop.sources.ray.jobs import driver_ids, recent_jobs
from raytop.sources.ray.route import SLOW_S, FetchContext, Route

_MANY_DEAD, _TOO_MANY_DEAD = 200, 2000
_ALL_AGAIN_S = 1800.0  # drops those that Ray has forgotten
_JOBS_AGAIN_S = 300.0  # once Ray forgets an actor for each new one, its total tells nothing
_FEW_GONE = 10
_WITNESSED_S = 120.0  # a death between two looks this close is dated by the second


class _DeadList:
    """The dead actors, and what tells which ones to ask for next."""

    def __init__(self) -> None:
        self.actors: Dict[str, Actor] = {}
        self.surprises = 0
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
    def is_complete(self) -> bool:
        """Whether it has every death in the jobs that are active or ended within --since."""
        if self._unread_jobs or self._cut_jobs:
            return False
        return self._has_jobs or not self.is_cut

    def refresh(self, context: FetchContext, pending: Dict[str, Actor]) -> None:
        give_up = time.monotonic() + 0.8 * context.api.client.timeout_s
        now, earlier = context.api.clock.steady(), self.actors
        was_whole = not self.is_cut
        is_short = len(earlier) <= _MANY_DEAD and not self.is_cut
        if is_short or now - self._all_at > _ALL_AGAIN_S:
            self._read_all(context, now)
        if self.is_cut:
            # Only the list of jobs tells whose deaths matter.
            while context.is_out(Sources.JOBS) and not context.value(Sources.JOBS):
                if time.monotonic() > give_up:
                    break
                time.sleep(0.05)
        living = dict(pending)
        for name in (Sources.RARE_ACTORS, Sources.ACTORS):
            listed: Optional[Actors] = context.value(name)
            living.update(listed.living if listed else {})
        if self.is_cut or self._all_at != now:
            self._read_changes(context, living, now, give_up)
        if now - self._looked_at <= _WITNESSED_S and self.actors is not earlier:
            # Ray's list has no times.
            died_at = context.api.clock.wall()
            for key in self.actors.keys() - earlier.keys():
                if was_whole or key in self._living:
                    self.actors[key] = self.actors[key]._replace(end_time=died_at)
        self._seen.update(living)
        self._living, self._looked_at = living, now

    def _read_all(self, context: FetchContext, now: float) -> None:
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
        self.actors = self.actors if actors == self.actors else actors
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
        self._has_jobs = bool(context.value(Sources.JOBS))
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
            if listing.cut:
                self._cut_jobs.add(job_id)
            self._read_jobs.add(job_id)
            self._unread_jobs.remove(job_id)
        if self._never_seen(context) > self._unseen:
            self._unseen = self._never_seen(context)
            if self._all_at != now:
                self.surprises += 1
        self._running = running

    def _add(self, actors: Iterable[Actor]) -> None:
        """The earlier dict is in a reading, so it stays as it is."""
        new = {
            each.id: each for each in actors if each.state == DEAD and each.id not in self.actors
        }
        if new:
            self.actors = {**self.actors, **new}
            self._seen.update(new)

    def _never_seen(self, context: FetchContext) -> int:
        live: Optional[Actors] = context.value(Sources.ACTORS)
        return (live.total or 0) - len(self._seen) if live else 0


def _job_ids(context: FetchContext, only_running: bool) -> Set[str]:
    """With the ended jobs whose detached actors live on."""
    jobs = [job for job in recent_jobs(context) if job.active or not only_running]
    live: Optional[Actors] = context.value(Sources.ACTORS)
    return set(live.job_ids if live else ()).union(*(driver_ids(context, job) for job in jobs))


def _fetch(context: FetchContext) -> Actors:
    last: Optional[Actors] = context.value(Sources.OTHER_ACTORS)
    kept = context.derived("dead actors", (), lambda: [_DeadList()])
    if context.reading(Sources.OTHER_ACTORS) is NOTHING:
        kept[0] = _DeadList()  # the readings were dropped for a new cluster's
    dead = kept[0]
    selectors: Dict[str, Dict[str, str]] = {}
    listing = list_actors(context.api, only("state", PENDING), {}, selectors)
    pending = {actor.id: actor for actor in listing.rows}
    dead.refresh(context, pending)
    cut = listing.cut or not dead.is_complete
    if last and last.dead is dead.actors and (last.living, last.selectors) == (pending, selectors):
        actors = last._replace(total=listing.total, cut=cut)
    else:
        actors = indexed(pending, dead.actors, selectors, listing.total, cut)
    live: Optional[Actors] = context.value(Sources.ACTORS)
    unlisted = 0
    if dead.is_cut and live:
        unlisted = max((listing.total or 0) - len(live.by_id) - len(actors.by_id), 0)
    return actors._replace(unlisted=unlisted, surprises=dead.surprises)


def _changes(context: FetchContext) -> Hashable:
    """A job that nobody saw run may have dead actors too."""
    return population(context) and (population(context), len(recent_jobs(context)))


ROUTE = Route(Sources.OTHER_ACTORS, _fetch, every_s=SLOW_S, version=_changes)
