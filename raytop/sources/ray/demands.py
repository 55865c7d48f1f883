"""Placement groups, and the requests that Ray has not placed."""

import re
from collections import Counter
from typing import (
    Any,
    Dict,
    FrozenSet,
    List,
    NamedTuple,
    Optional,
    Sequence,
    Tuple,
)

from raytop.model import (
    Actor,
    Bundle,
    Demand,
    Job,
    PlacementGroup,
    Sources,
    Usage,
)
from raytop.sources.ray.actors import Request, population
from raytop.sources.ray.api import (
    Listing,
)
from raytop.sources.ray.fields import (
    amounts,
    identifier,
    moment,
    number,
    record,
    records,
    string,
)
from raytop.sources.ray.job_names import SUPERVISOR_PREFIX, JobNames
from raytop.sources.ray.nodes import usage_lines
from raytop.sources.ray.route import SLOW_S, Route
from raytop.text import clean

Shape = Tuple[Tuple[str, float], ...]


class Status(NamedTuple):
    """Its demands have shapes but no names."""

    usage: Dict[str, Usage] = {}
    tasks: Tuple[Demand, ...] = ()  # and actors
    strategies: Dict[FrozenSet[Tuple[Shape, int]], str] = {}  # by a group's bundles, counted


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
        bundles=tuple(
            Bundle(amounts(bundle.get("unit_resources")), identifier(bundle.get("node_id")))
            for bundle in records(get("bundles"))
        ),
    )


def cluster_status(reply: Any) -> Status:
    """From the text form: under autoscaler v2 the structured one is null."""
    status = record(reply, "data").get("clusterStatus")
    status = status if type(status) is str else ""
    tasks, strategies = [], {}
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
    return Status(usage_lines(status), tuple(tasks), strategies)


def shape(resources: Dict[str, float]) -> Shape:
    return tuple(sorted(resources.items()))


def _resources(written: str) -> Dict[str, float]:
    pairs = re.findall(r"'(.*?)': ([\d.e+-]+)", written)
    return {clean(name): number(amount) or 0.0 for name, amount in pairs}


def assemble_groups(
    listing: Optional[Listing], names: JobNames, skew_s: float
) -> List[PlacementGroup]:
    return [
        group._replace(
            job=names.label(group.job_id), start_time=group.start_time and group.start_time - skew_s
        )
        for group in (listing.rows if listing else ())
    ]


def assemble_demands(
    jobs: Sequence[Job],
    actors: Sequence[Actor],
    requests: Dict[str, Request],
    groups: Sequence[PlacementGroup],
    status: Status,
) -> List[Demand]:
    """Of the shapes in `status`, those that no pending actor explains are tasks."""
    pending_since = {job.label: job.start_time for job in jobs if job.status == "PENDING"}
    demands = []
    alike: "Counter[Tuple[Optional[str], str, Shape, bool]]" = Counter()
    explained = set()
    for actor in actors if requests else ():
        request = requests.get(actor.id)
        if not request or not request.resources or actor.pid:
            continue
        wanted = shape(request.resources)
        explained.add(wanted)
        if not (actor.name or "").startswith(SUPERVISOR_PREFIX):
            alike[actor.job, actor.class_name or "actor", wanted, request.in_group] += 1
        elif actor.job in pending_since:
            demand = Demand("job", actor.job, (request.resources,), job=actor.job)
            demands.append(demand._replace(start_time=pending_since[actor.job]))
    for (label, class_name, wanted, in_group), count in alike.items():
        demands.append(Demand("actor", class_name, (dict(wanted),), count, label, None, in_group))
    demands += filter(None, (_group_demand(group, status) for group in groups))
    return demands + [each for each in status.tasks if shape(each.bundles[0]) not in explained]


def _group_demand(group: PlacementGroup, status: Status) -> Optional[Demand]:
    bundles = tuple(bundle.resources for bundle in group.bundles if not bundle.node_id)
    if not bundles or group.state not in ("PENDING", "RESCHEDULING"):
        return None
    return Demand(
        "placement_group",
        group.name or group.id[:8],
        bundles,
        job=group.job,
        strategy=status.strategies.get(frozenset(Counter(map(shape, bundles)).items())),
        start_time=group.start_time,
    )


GROUPS = Route(
    Sources.GROUPS,
    lambda known: known.api.listing("placement_groups", listed_group),
    every_s=SLOW_S,
    version=population,
)
STATUS = Route(
    Sources.DEMANDS,
    lambda known: cluster_status(known.api.decoded("/api/cluster_status?format=1")),
    every_s=SLOW_S,
    version=population,
)
ROUTE = STATUS
