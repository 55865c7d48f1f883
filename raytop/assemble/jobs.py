"""What each job holds, and what it still waits for."""

from collections import Counter, defaultdict
from typing import Any, DefaultDict, Dict, List, Optional, Sequence, Tuple

from raytop.assemble.actors import count_states
from raytop.assemble.owners import Holder
from raytop.courtesy import give_way
from raytop.model import Actor, Demand, Job, Node, PlacementGroup
from raytop.sources.dashboard_actors import SUPERVISOR_PREFIX, Request
from raytop.sources.dashboard_jobs import Shape, Status, shape


def assemble_jobs(
    jobs: Sequence[Job],
    nodes: Sequence[Node],
    holders: Optional[Dict[str, List[Holder]]],
    groups: Sequence[PlacementGroup],
    actors: Optional[Sequence[Actor]],
    skew_s: float,
) -> List[Job]:
    """`holders` and `actors` are None when their source has not answered."""
    held = _gpus_held(nodes, holders or {}, groups)
    utils: DefaultDict[Optional[str], List[float]] = defaultdict(list)
    for node in nodes:
        give_way()
        for gpu in node.gpus if node.fresh else ():
            if gpu.util_percent is not None:
                for label in {owner.job for owner in gpu.owners}:
                    utils[label].append(gpu.util_percent)
    members: DefaultDict[Optional[str], List[Actor]] = defaultdict(list)
    for actor in actors or ():
        members[actor.job].append(actor)
    result = []
    for job in jobs:
        label, known = job.label, utils.get(job.label)
        result.append(
            job._replace(
                start_time=job.start_time and job.start_time - skew_s,
                end_time=job.end_time and job.end_time - skew_s,
                gpus_held=None if holders is None else round(held.get(label, 0), 3),
                gpu_util_percent=round(sum(known) / len(known), 1) if known else None,
                actor_counts=None if actors is None else count_states(members.get(label, ())),
            )
        )
    result.sort(key=_place)
    return result


def _place(job: Job) -> Tuple[Any, ...]:
    running = job.status == "RUNNING"
    latest = job.end_time or job.start_time or 0
    return (not running, not job.active, -(job.gpus_held or 0), -latest, job.label)


def _gpus_held(
    nodes: Sequence[Node], holders: Dict[str, List[Holder]], groups: Sequence[PlacementGroup]
) -> Dict[Optional[str], float]:
    """A bundle is held whether or not a worker uses it."""
    direct: DefaultDict[Optional[str], float] = defaultdict(float)
    grouped: DefaultDict[Optional[str], float] = defaultdict(float)
    bundled: DefaultDict[Optional[str], float] = defaultdict(float)
    live = {node.id for node in nodes if node.gpus}
    for node_id in live:
        give_way()
        for holder in holders.get(node_id, ()):
            tally = grouped if holder.worker.in_group else direct
            tally[holder.job] += sum(holder.worker.shares.values())
    for group in groups:
        placed = (bundle for bundle in group.bundles if bundle.node_id in live)
        bundled[group.job] += sum(bundle.resources.get("GPU", 0) for bundle in placed)
    labels = {*direct, *grouped, *bundled}
    return {label: direct[label] + max(grouped[label], bundled[label]) for label in labels}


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
