"""How far each of Ray's sources can be trusted. One that is cut or old is not a good source."""

from typing import List, Optional, Sequence

from raytop import units
from raytop.model import STALE_S, Node, Source, Sources
from raytop.polling.poller import NOTHING, State
from raytop.sources.ray.actors import Actors
from raytop.sources.ray.api import LIST_LIMIT, Listing
from raytop.sources.ray.feed import ROUTES
from raytop.sources.ray.groups import some_are_missing
from raytop.sources.ray.jobs import JobList
from raytop.sources.ray.metrics import scrape_name
from raytop.sources.ray.nodes import Summary

# A log says in its own place what went wrong with it. The other two count under jobs and nodes.
_UNLISTED = (Sources.LOG, Sources.ACTIVE_JOBS, Sources.NODE_CLOCKS)
# In the order of Cluster.sources.
_LISTED = tuple(dict.fromkeys((
    Sources.NODES, Sources.VERSION, Sources.NODE_LIST, Sources.JOBS, Sources.ACTORS,
    Sources.OTHER_ACTORS, Sources.ACTOR_TIMES,
    *(route.name for route in ROUTES if route.name not in _UNLISTED),
)))  # fmt: skip
_OLD_S = {route.name: route.every_s + STALE_S for route in ROUTES if route.name in Sources.CORE}
_CUT = f"Ray cut this list at {LIST_LIMIT:,}"


def dashboard_sources(state: State, now: float) -> List[Source]:
    return [_source(name, state, now) for name in _LISTED if name in state]


def _source(name: str, state: State, now: float) -> Source:
    value, source = state[name].value, state[name].source(name, now)
    if name == Sources.JOBS:
        source = _with_following(source, state, now)
    if _lacks_rows(name, state):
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


def _with_following(source: Source, state: State, now: float) -> Source:
    """While every active job is followed, the list is as new as that."""
    following = state.get(Sources.ACTIVE_JOBS, NOTHING)
    listing: Optional[JobList] = state[Sources.JOBS].value
    if following.error and source.ok and listing and not (listing.is_long or listing.is_slow):
        # All that was asked is whose a driver is, and its actors' findings hang on the answer.
        return following.source(source.name, now)._replace(age_s=source.age_s)
    if source.age_s is None or following.time is None or not following.value.is_complete:
        return source
    return source._replace(age_s=min(source.age_s, round(now - following.time, 1)))


def _lacks_rows(name: str, state: State) -> bool:
    value = state[name].value
    if name == Sources.GROUPS and value:
        return some_are_missing(value, state.get(Sources.DEMANDS, NOTHING).value)
    return isinstance(value, Actors) and value.cut


def metrics_source(state: State, nodes: Sequence[Node], now: float) -> List[Source]:
    """All the scrapes of these live nodes, as one source."""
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
