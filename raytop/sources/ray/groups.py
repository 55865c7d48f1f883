"""Placement groups: fetches those that are not removed."""

from collections import defaultdict
from typing import (
    Any,
    DefaultDict,
    Dict,
    FrozenSet,
    Hashable,
    List,
    NamedTuple,
    Optional,
    Tuple,
)

from raytop.model import Bundle, PlacementGroup, Sources
from raytop.polling.poller import Key
from raytop.sources.ray.actors import ACTORS, population
from raytop.sources.ray.api import except_for
from raytop.sources.ray.demands import DEMANDS, Status
from raytop.sources.ray.fields import (
    amounts,
    common_identifier,
    identifier,
    moment,
    record,
    records,
    string,
    strings,
)
from raytop.sources.ray.nodes import NODES, Summary
from raytop.sources.ray.route import SLOW_S, FetchContext, JoinContext, Route

_LONG = 1000  # groups, the removed ones too, or bundles
_SELDOM_S = 300.0


class Groups(NamedTuple):
    rows: Tuple[PlacementGroup, ...]
    cut: bool
    job_ids: FrozenSet[str]
    is_long: bool
    signs: Hashable  # of change, when this was asked for
    listed_at: float  # on the steady clock


GROUPS: Key[Groups] = Key(Sources.GROUPS)


def listed_group(row: Any) -> Optional[PlacementGroup]:
    get = record(row).get
    group_id, stats = identifier(get("placement_group_id")), record(get("stats"))
    if not group_id or get("state") == "REMOVED":
        return None
    return PlacementGroup(
        id=group_id,
        name=string(get("name")),
        job_id=identifier(get("creator_job_id")),
        state=string(get("state")),
        scheduling_state=string(stats.get("scheduling_state")),
        start_time=moment(stats.get("creation_request_received_ns"), 1e9),
        bundles=tuple(map(_bundle, records(get("bundles")))),
    )


def _bundle(entry: Dict[str, Any]) -> Bundle:
    get = entry.get
    resources, node_id = amounts(get("unit_resources")), common_identifier(get("node_id"))
    selector = get("label_selector")
    return Bundle(resources, node_id, strings(selector)) if selector else Bundle(resources, node_id)


def _signs(context: FetchContext) -> Hashable:
    """They change when a group comes or goes. None until each source has answered or failed."""
    names = (NODES, ACTORS, DEMANDS)
    if any(
        context.reading(name).time is None and not context.reading(name).error for name in names
    ):
        return None
    summary = context.value(NODES) or Summary()
    status = context.value(DEMANDS) or Status()
    return population(context), summary.reserved, status.pending_groups


def _fetch(context: FetchContext) -> Groups:
    last = context.value(GROUPS)
    signs, now = _signs(context), context.api.clock.steady()
    if last and last.is_long and signs and signs == last.signs and now - last.listed_at < _SELDOM_S:
        return last
    query = "&detail=1" + except_for("state", "REMOVED")
    listing = context.api.listing("placement_groups", listed_group, query)
    rows: Tuple[PlacementGroup, ...] = listing.rows
    size = max(listing.total or 0, sum(len(group.bundles) for group in rows))
    job_ids = frozenset(group.job_id for group in rows if group.job_id)
    return Groups(rows, listing.cut, job_ids, size > _LONG, signs, now)


def join_groups(context: JoinContext) -> List[PlacementGroup]:
    groups = context.value(GROUPS)
    if not groups:
        return []
    return [
        group._replace(
            job=context.names.label(group.job_id),
            start_time=group.start_time and group.start_time - context.skew_s,
        )
        for group in groups.rows
    ]


def some_are_missing(groups: Groups, status: Optional[Status]) -> bool:
    """Ray cuts the list before it drops the removed groups, but its own sums show what is left."""
    if not groups.cut or status is None:
        return groups.cut
    placed: DefaultDict[str, float] = defaultdict(float)
    for group in groups.rows:
        for bundle in group.bundles:
            if bundle.node_id:
                for name, amount in bundle.resources.items():
                    placed[name] += amount
    pending = sum(group.state != "CREATED" for group in groups.rows)
    # Ray's text rounds bytes.
    return pending < status.pending_groups or any(
        amount - placed[name] > (0.01 * amount if "memory" in name else 0.001)
        for name, amount in status.resources.reserved.items()
    )


ROUTE = Route(GROUPS, _fetch, every_s=SLOW_S, version=_signs)
