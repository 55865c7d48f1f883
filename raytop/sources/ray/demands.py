"""The requests that Ray has not placed, and the nodes that are on their way."""

import contextlib
import re
from collections import Counter
from typing import Any, Dict, FrozenSet, Hashable, List, NamedTuple, Optional, Sequence, Tuple

from raytop.errors import Problem
from raytop.model import Actor, Demand, Job, PlacementGroup, Sources
from raytop.polling.poller import Key
from raytop.sources.ray.actors import is_waiting, population
from raytop.sources.ray.api import only
from raytop.sources.ray.fields import identifier, number, record
from raytop.sources.ray.job_names import submission_of
from raytop.sources.ray.nodes import NODES
from raytop.sources.ray.route import SLOW_S, FetchContext, Route
from raytop.sources.ray.usage import Resources, usage_lines
from raytop.text import clean

Shape = Tuple[Tuple[str, float], ...]
_Selector = Tuple[Tuple[str, str], ...]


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


def _fetch(context: FetchContext) -> Status:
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


ROUTE = Route(DEMANDS, _fetch, every_s=SLOW_S, version=_changes)
