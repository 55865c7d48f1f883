"""The table of the dashboard's routes, the feed that polls them, and how far each is trusted."""

from typing import List, Optional, Sequence, Tuple, Union

from raytop import units
from raytop.model import STALE_S, Node, Source, Sources
from raytop.polling.poller import NOTHING, Feed, OnDemand, Poller
from raytop.sources.ray import (
    actor_details,
    actors,
    causes,
    data,
    dead_actors,
    jobs,
    log_tail,
    nodes,
    owners,
    progress,
    ranks,
    scheduling,
    serve,
    spill,
    tasks,
    train,
    worker_memory,
)
from raytop.sources.ray.actors import Actors
from raytop.sources.ray.api import LIST_LIMIT, VERSION, Api, Listing
from raytop.sources.ray.jobs import ACTIVE_JOBS, JOBS
from raytop.sources.ray.metrics import scrape_name
from raytop.sources.ray.nodes import Summary
from raytop.sources.ray.route import SLOW_S, FetchContext, JoinContext, PerKeyRoute, Route
from raytop.sources.ray.scheduling import DEMANDS, Groups, some_are_missing

# They are asked, and their joins run, in this order.
ROUTES: Tuple[Union[Route, PerKeyRoute], ...] = (
    nodes.SUMMARY,
    Route(VERSION, lambda context: context.api.version(), every_s=SLOW_S),
    actors.LIVE,
    jobs.ROUTE,
    dead_actors.ROUTE,
    nodes.LIST,
    scheduling.GROUPS_ROUTE,
    scheduling.DEMANDS_ROUTE,
    owners.GPU_TASKS,
    dead_actors.RARE,
    jobs.ACTIVE,
    nodes.CLOCKS,
    actor_details.TIMES,
    actor_details.OLD_RAY_TIMES,
    actor_details.STATS,
    train.ROUTE,
    ranks.ROUTE,
    progress.ROUTE,
    causes.EXITS,
    causes.ROUTE,
    *tasks.ROUTES,
    data.ROUTE,
    *serve.ROUTES,
    worker_memory.ROUTE,
    spill.ROUTE,
    log_tail.ROUTE,
)

# These are told elsewhere: in the log's view, or as part of another source.
_UNLISTED = (
    Sources.LOG,
    Sources.ACTIVE_JOBS,
    Sources.NODE_CLOCKS,
    Sources.DRIVER_EXITS,
    Sources.PROGRESS,
    Sources.CAUSES,
)
# In the order of Cluster.sources.
_LISTED = tuple(dict.fromkeys((
    Sources.NODES, Sources.VERSION, Sources.NODE_LIST, Sources.JOBS, Sources.ACTORS,
    Sources.OTHER_ACTORS, Sources.ACTOR_TIMES,
    *(route.name for route in ROUTES if route.name not in _UNLISTED),
)))  # fmt: skip
_OLD_S = {
    route.name: route.every_s + STALE_S
    for route in ROUTES
    if isinstance(route, Route) and route.name in Sources.CORE
}
_CUT = f"Ray cut this list at {LIST_LIMIT:,}"


class DashboardFeed(Feed):
    def __init__(self, api: Api) -> None:
        self._api = api
        self._context: Optional[FetchContext] = None
        self._session: Optional[str] = None

    def close(self) -> None:
        self._api.client.close()

    def tick(self, poller: Poller, on_demand: OnDemand) -> None:
        self._forget_an_earlier_cluster(poller)
        context = self._context = self._context or FetchContext(self._api, poller)
        context.on_demand, context.unanswered = on_demand, set()
        poller.publish(jobs.ONLY_JOB, on_demand.only_job)
        for route in ROUTES:
            is_held_up = context.awaits(*route.needs, *route.also_needs(context))
            if not is_held_up:
                poller.guarded(route.name, route.poll, poller, context)
            if is_held_up or poller.is_out(route.name):
                context.unanswered.add(route.name)

    def _forget_an_earlier_cluster(self, poller: Poller) -> None:
        summary = self._context.value(nodes.NODES) if self._context else None
        if summary and summary.session not in (None, self._session):
            if self._session:
                self._context = None
                for route in ROUTES[1:]:
                    poller.forget(route.name)
            self._session = summary.session


def dashboard_sources(context: JoinContext) -> List[Source]:
    """One that is cut or old is not a good source."""
    return [_source(name, context) for name in _LISTED if name in context.state]


def _source(name: str, context: JoinContext) -> Source:
    value, source = context.reading(name).value, context.reading(name).source(name, context.now)
    if name == Sources.JOBS:
        source = _with_following(source, context)
    if _lacks_rows(value, context):
        source = source._replace(note=f"{_CUT}; counts are lower bounds")
        return source._replace(ok=False, error=source.error or f"{_CUT}, so some are missing")
    if source.ok and name in _OLD_S and (source.age_s or 0.0) > _OLD_S[name]:
        said = f"last read {units.duration(source.age_s)} ago, as Ray is slow to answer"
        return source._replace(ok=False, error=said)
    if isinstance(value, Listing) and value.cut:
        return source._replace(note=f"{_CUT}; counts are lower bounds")
    if isinstance(value, Summary) and value.skipped:
        return source._replace(note=f"{value.skipped} of its records could not be read")
    return source


def _with_following(source: Source, context: JoinContext) -> Source:
    """While every active job is followed, the list is as new as that."""
    following, listing, now = context.reading(ACTIVE_JOBS), context.value(JOBS), context.now
    if following.error and source.ok and listing and not (listing.is_long or listing.is_slow):
        # All that was asked is whose a driver is, and its actors' findings hang on the answer.
        return following.source(source.name, now)._replace(age_s=source.age_s)
    if source.age_s is None or following.time is None or not following.value.is_complete:
        return source
    return source._replace(age_s=min(source.age_s, round(now - following.time, 1)))


def _lacks_rows(value: object, context: JoinContext) -> bool:
    if isinstance(value, Groups):
        return some_are_missing(value, context.value(DEMANDS))
    return isinstance(value, Actors) and value.cut


def metrics_source(context: JoinContext, alive: Sequence[Node]) -> List[Source]:
    """All the scrapes of these live nodes, as one source."""
    state, now = context.state, context.now
    if Sources.METRICS not in state:
        return []
    names = (scrape_name(node.id) for node in alive)
    tried = [state[name].source(Sources.METRICS, now) for name in names if name in state]
    good = [each.age_s or 0.0 for each in tried if each.ok]
    failed = [each for each in tried if not each.ok]
    scrapes = (state.get(scrape_name(node.id), NOTHING).value for node in alive)
    bad_lines = sum(scrape.bad_lines for scrape in scrapes if scrape)
    note = state[Sources.METRICS].value or (f"{bad_lines} bad lines skipped" if bad_lines else None)
    age_s = max(good, default=None)
    if not failed:
        return [Source(Sources.METRICS, True, age_s, None, note)]
    worst = max(failed, key=lambda each: each.failing_s or 0)
    error = f"{len(failed)} of {len(tried)} ports tried gave nothing ({worst.error})"
    if not state[Sources.NODES].error:
        error += "; those nodes' readings come from the dashboard"
    return [Source(Sources.METRICS, False, age_s, error, note, worst.failing_s)]
