"""Placement groups, the requests that Ray has not placed, and the nodes on their way."""

import contextlib
import re
from collections import Counter, defaultdict
from typing import (
    Any,
    DefaultDict,
    Dict,
    FrozenSet,
    Hashable,
    List,
    NamedTuple,
    Optional,
    Sequence,
    Tuple,
)

from raytop.errors import Problem
from raytop.model import Actor, Bundle, Demand, Job, PlacementGroup, Sources
from raytop.polling.poller import Key
from raytop.sources.ray.actors import ACTORS, is_waiting, population
from raytop.sources.ray.api import except_for, only
from raytop.sources.ray.fields import (
    Resources,
    amounts,
    common_identifier,
    identifier,
    moment,
    number,
    record,
    records,
    string,
    strings,
    usage_lines,
)
from raytop.sources.ray.job_names import submission_of
from raytop.sources.ray.nodes import NODES, Summary
from raytop.sources.ray.route import SLOW_S, FetchContext, JoinContext, Route
from raytop.text import clean

Shape = Tuple[Tuple[str, float], ...]
_Selector = Tuple[Tuple[str, str], ...]
_LONG = 1000  # groups, the removed ones too, or bundles
_SELDOM_S = 300.0


class Status(NamedTuple):
    """What `ray status` prints. Its demands have shapes but no names."""

    resources: Resources = Resources()
    tasks: Tuple[Demand, ...] = ()  # and actors
    strategies: Dict[FrozenSet[Tuple[Shape, int]], str] = {}  # by a group's bundles, counted
    pending_groups: int = 0
    launching: Dict[str, int] = {}  # by node type
    askers: FrozenSet[Tuple[Shape, Optional[str]]] = frozenset()  # of waiting tasks, by job id


DEMANDS: Key[Status] = Key(Sources.DEMANDS)


def cluster_status(reply: Any) -> Status:
    """From the text form: under autoscaler v2 the structured one is null."""
    status = record(reply, "data").get("clusterStatus")
    status = status if type(status) is str else ""
    tasks, strategies, pending_groups = [], {}, 0
    for wanted, count, kind, grouped in re.findall(
        r"^ (\{.{0,2000}): (\d{1,9})\+ pending (tasks|placement)\S*( \(\d+\+ using)?", status, re.M
    ):
        strategy = re.search(r"\((\w+)\)$", wanted)
        if kind == "tasks":
            bundles = (_resources(wanted),)
            tasks.append(Demand("task", "tasks", bundles, int(count), in_group=bool(grouped)))
        elif strategy:
            parts = re.findall(r"(\{.*?\}) \* (\d{1,9})", wanted)
            counted = frozenset((shape(_resources(each)), int(times)) for each, times in parts)
            strategies[counted] = strategy.group(1)
            pending_groups += int(count)
    usage = usage_lines(status.partition("Usage:")[2])
    return Status(usage, tuple(tasks), strategies, pending_groups, _launching(status))


def _launching(status: str) -> Dict[str, int]:
    """From lines such as `gpu, 2 launching` and `10.0.0.7: gpu, setting-up`."""
    section = status.partition("\nPending:\n")[2].partition("\nRecent failures")[0]
    launching: Dict[str, int] = {}
    for line in section.split("\n")[:10_000]:
        node, comma, doing = line.rpartition(", ")
        count = re.match(r"(\d{1,6}) launching", doing)
        node_type = clean(node.rpartition(": ")[2].strip())[:100]
        if comma and node_type:
            launching[node_type] = launching.get(node_type, 0) + int(count.group(1) if count else 1)
    return launching


def shape(resources: Dict[str, float]) -> Shape:
    return tuple(sorted(resources.items()))


def _resources(written: str) -> Dict[str, float]:
    pairs = re.findall(r"'(.*?)': ([\d.e+-]+)", written)
    return {clean(name): number(amount) or 0.0 for name, amount in pairs}


def join_demands(
    jobs: Sequence[Job],
    actors: Sequence[Actor],
    selectors: Dict[str, Dict[str, str]],
    groups: Sequence[PlacementGroup],
    status: Status,
) -> List[Demand]:
    """Of the shapes in `status`, those that no pending actor explains are tasks."""
    demands = []
    alike: "Counter[Tuple[Optional[str], str, Shape, bool, _Selector]]" = Counter()
    explained = set()
    waiting = [actor for actor in actors if not actor.pid and is_waiting(actor)]
    pending = {job.label: job for job in jobs if job.status == "PENDING"} if waiting else {}
    for actor in waiting:
        resources, selector = actor.resources or {}, selectors.get(actor.id, {})
        # Ray's libraries pin their helpers to the driver's node in this way.
        if not resources and selector.keys() <= {"ray.io/node-id"}:
            continue
        explained.add(_without_implicit(resources))
        if not submission_of(actor):
            what = (shape(resources), bool(actor.placement_group_id), tuple(selector.items()))
            alike[(actor.job, actor.class_name or "actor", *what)] += 1
        elif actor.job in pending:
            since, selecting = pending[actor.job].start_time, (selector,) if selector else ()
            demands.append(
                Demand("job", actor.job, (resources,), 1, actor.job, None, False, since, selecting)
            )
    for (label, class_name, wanted, in_group, pairs), count in alike.items():
        demand = Demand("actor", class_name, (dict(wanted),), count, label, None, in_group)
        demands.append(demand._replace(label_selectors=(dict(pairs),)) if pairs else demand)
    demands += filter(None, (_group_demand(group, status) for group in groups))
    running = [job for job in jobs if job.status == "RUNNING"]
    for each in status.tasks:
        wanted = _without_implicit(each.bundles[0])
        askers = [job for job in jobs if (wanted, job.id) in status.askers] or running
        if wanted not in explained:
            demands.append(each._replace(job=askers[0].label) if len(askers) == 1 else each)
    return demands


def _without_implicit(resources: Dict[str, float]) -> Shape:
    """Ray adds a resource of its own to a Serve replica that has `max_replicas_per_node`."""
    return tuple(each for each in shape(resources) if "__internal_implicit" not in each[0])


def _group_demand(group: PlacementGroup, status: Status) -> Optional[Demand]:
    if group.state not in ("PENDING", "RESCHEDULING"):
        return None
    unplaced = [bundle for bundle in group.bundles if not bundle.node_id]
    if not unplaced:
        return None
    bundles = tuple(bundle.resources for bundle in unplaced)
    selectors = tuple(bundle.label_selector for bundle in unplaced)
    return Demand(
        "placement_group",
        group.name or group.id[:8],
        bundles,
        job=group.job,
        strategy=status.strategies.get(frozenset(Counter(map(shape, bundles)).items())),
        start_time=group.start_time,
        label_selectors=selectors if any(selectors) else (),
    )


def _asker(row: Any) -> Tuple[Shape, Optional[str]]:
    asked = record(row, "required_resources")
    wanted = {clean(name): number(asked[name]) or 0.0 for name in asked}
    return shape(wanted), identifier(record(row).get("job_id"))


def _fetch_demands(context: FetchContext) -> Status:
    """Tasks queue for CPUs by the thousand, so only those that want more are worth listing."""
    status = cluster_status(context.api.decoded("/api/cluster_status?format=1"))
    if any(each.bundles[0].keys() - {"CPU", "memory"} for each in status.tasks):
        query = "&detail=1" + only("state", "PENDING_NODE_ASSIGNMENT") + only("type", "NORMAL_TASK")
        with contextlib.suppress(Problem):  # the demands hold without their jobs' names
            status = status._replace(
                askers=frozenset(context.api.listing("tasks", _asker, query).rows)
            )
    return status


def _changes(context: FetchContext) -> Hashable:
    summary = context.value(NODES)
    return summary and population(context) and (population(context), summary.reserved)


DEMANDS_ROUTE = Route(DEMANDS, _fetch_demands, every_s=SLOW_S, version=_changes)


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


def _fetch_groups(context: FetchContext) -> Groups:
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


GROUPS_ROUTE = Route(GROUPS, _fetch_groups, every_s=SLOW_S, version=_signs)
