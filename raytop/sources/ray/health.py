"""How far each of Ray's sources can be trusted. One that is cut or old is not a good source."""

from typing import List, Sequence

from raytop import units
from raytop.model import STALE_S, Node, Source, Sources
from raytop.polling.poller import NOTHING
from raytop.sources.ray.actors import Actors
from raytop.sources.ray.api import LIST_LIMIT, Listing
from raytop.sources.ray.demands import DEMANDS
from raytop.sources.ray.feed import ROUTES
from raytop.sources.ray.groups import Groups, some_are_missing
from raytop.sources.ray.jobs import ACTIVE_JOBS, JOBS
from raytop.sources.ray.metrics import scrape_name
from raytop.sources.ray.nodes import Summary
from raytop.sources.ray.route import JoinContext, Route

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


def dashboard_sources(context: JoinContext) -> List[Source]:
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


def metrics_source(context: JoinContext, nodes: Sequence[Node]) -> List[Source]:
    """All the scrapes of these live nodes, as one source."""
    state, now = context.state, context.now
    if Sources.METRICS not in state:
        return []
    names = (scrape_name(node.id) for node in nodes)
    tried = [state[name].source(Sources.METRICS, now) for name in names if name in state]
    good = [each.age_s or 0.0 for each in tried if each.ok]
    failed = [each for each in tried if not each.ok]
    scrapes = (state.get(scrape_name(node.id), NOTHING).value for node in nodes)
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
