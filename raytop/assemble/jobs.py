"""What each job holds, and what it still waits for."""

from collections import Counter, defaultdict
from typing import Any, DefaultDict, Dict, List, Optional, Sequence, Tuple

from raytop.assemble.actors import count_states
from raytop.assemble.owners import Holder
from raytop.model import Actor, Demand, Job, Node, PlacementGroup
from raytop.sources.dashboard_actors import SUPERVISOR_PREFIX, Request

_Shape = Tuple[Tuple[str, float], ...]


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
    reported: Sequence[Demand],
) -> List[Demand]:
    """`reported` has shapes without names: it gives the strategies, and what is left is tasks."""
    pending_jobs = {job.label: job for job in jobs if job.status == "PENDING"}
    demands = []
    alike: "Counter[Tuple[Optional[str], str, _Shape, bool]]" = Counter()
    explained = set()
    for actor in actors if requests else ():
        request = requests.get(actor.id)
        if not request or not request.resources or actor.pid:
            continue
        shape = _shape(request.resources)
        explained.add(shape)
        if not (actor.name or "").startswith(SUPERVISOR_PREFIX):
            alike[actor.job, actor.class_name or "actor", shape, request.in_group] += 1
        elif actor.job in pending_jobs:
            job = pending_jobs[actor.job]
            bundles = (request.resources,)
            demands.append(
                Demand("job", job.label, bundles, 1, job.label, None, False, job.start_time)
            )
    for (label, class_name, shape, in_group), count in alike.items():
        demands.append(Demand("actor", class_name, (dict(shape),), count, label, None, in_group))
    strategies = {tuple(sorted(map(_shape, each.bundles))): each.strategy for each in reported}
    for group in groups:
        wanted = tuple(bundle.resources for bundle in group.bundles if not bundle.node_id)
        if wanted and group.state in ("PENDING", "RESCHEDULING"):
            strategy = strategies.get(tuple(sorted(map(_shape, wanted))))
            name, since = group.name or group.id[:8], group.start_time
            demands.append(
                Demand("placement_group", name, wanted, 1, group.job, strategy, False, since)
            )
    tasks = (each for each in reported if each.kind == "task")
    return demands + [each for each in tasks if _shape(each.bundles[0]) not in explained]


def _shape(resources: Dict[str, float]) -> _Shape:
    return tuple(sorted(resources.items()))
