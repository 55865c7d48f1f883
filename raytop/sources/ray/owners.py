"""Who holds each GPU, from the slots of Ray's workers and the bundles of placement groups."""

import math
from collections import defaultdict
from typing import DefaultDict, Dict, List, NamedTuple, Optional, Sequence, Tuple

from raytop.latency import yield_to_ui
from raytop.model import (
    ALIVE,
    FREE,
    OWNED,
    RESERVED,
    UNMANAGED,
    Gpu,
    Node,
    Owner,
    PlacementGroup,
    Usage,
    setter,
)
from raytop.sources.ray.actors import Actors
from raytop.sources.ray.devices import ACCELERATORS, Worker
from raytop.sources.ray.gpu_tasks import Task
from raytop.sources.ray.job_names import JobNames
from raytop.sources.ray.nodes import NodeReport

_with_owners = setter(Gpu, "allocation", "owners")


class Holder(NamedTuple):
    worker: Worker
    job_id: Optional[str]
    job: Optional[str]
    name: Optional[str]
    class_name: Optional[str]


def find_holders(
    reports: Sequence[NodeReport], live: Optional[Actors], tasks: Dict[str, Task], jobs: JobNames
) -> Dict[str, List[Holder]]:
    """By node id. Old Ray lists workers under the wrong node, and some twice."""
    alive = [report.node for report in reports if report.node.state == ALIVE]
    only_node_at: Dict[Optional[str], Optional[str]] = {}
    for node in alive:
        only_node_at[node.ip] = None if node.ip in only_node_at else node.id
    holders: DefaultDict[str, List[Holder]] = defaultdict(list)
    seen = set()
    for report in sorted(reports, key=lambda each: each.node.state != ALIVE):
        yield_to_ui()
        for worker in report.workers:
            identity = (worker.id or worker.ip, worker.pid)
            if identity in seen:
                continue
            seen.add(identity)
            actor = live.by_id.get(worker.actor_id or "") if live else None
            task = None if worker.actor_id else tasks.get(worker.id or "")
            if actor and (actor.pid == worker.pid or not worker.pid):
                node_id = actor.node_id
                holder = Holder(worker, *jobs.of_actor(actor), actor.name, actor.class_name)
            elif worker.actor_id and live and (actor or not live.cut):
                continue  # it has died or restarted since Ray last listed the slots
            else:
                at_home = worker.ip in (None, report.node.ip) or worker.ip not in only_node_at
                node_id = report.node.id if at_home else only_node_at[worker.ip]
                node_id = task.node_id if task else node_id
                name, class_name = task.name if task else None, None if worker.actor_id else "task"
                holder = Holder(worker, worker.job_id, jobs.label(worker.job_id), name, class_name)
            if node_id:
                holders[node_id].append(holder)
    return holders


def reservers(groups: Sequence[PlacementGroup]) -> Dict[str, List[Owner]]:
    """By node id, the jobs whose bundles hold GPUs there."""
    found: DefaultDict[str, Dict[Optional[str], Owner]] = defaultdict(dict)
    for group in groups:
        owner = Owner(group.job_id, None, group.name, "reserved", 1.0, group.job)
        for bundle in group.bundles:
            if bundle.node_id and "GPU" in bundle.resources:
                found[bundle.node_id][group.job] = owner
    return {node_id: list(owners.values()) for node_id, owners in found.items()}


def owned_gpus(node: Node, holders: Sequence[Holder], reserving: List[Owner]) -> Tuple[Gpu, ...]:
    yield_to_ui()
    result: List[Gpu] = []
    for kind in ACCELERATORS:
        gpus = [gpu for gpu in node.gpus if gpu.kind == kind or (kind, gpu.kind) == ("GPU", "MIG")]
        if not gpus:
            continue
        owners = _owners(gpus, [holder for holder in holders if holder.worker.kind == kind])
        usage = node.resources.get(kind, Usage(0, 0) if node.resources else Usage())
        rest = _unowned_allocation(usage, len(gpus), len(owners))
        stand_in = tuple(reserving) if rest == RESERVED and len(reserving) == 1 else ()
        for place, gpu in enumerate(gpus):
            held = owners.get(place)
            allocation, holding = (OWNED, tuple(held)) if held else (rest, stand_in)
            result.append(_with_owners(gpu, allocation, holding))
    return tuple(result)


def _owners(gpus: List[Gpu], holders: List[Holder]) -> Dict[int, List[Owner]]:
    """By place in `gpus`."""
    if gpus[-1].kind == "MIG" or gpus[0].kind == "MIG":
        place_of = {place: place for place in range(len(gpus))}  # a slice's index is no slot
    else:
        place_of = {gpu.index: place for place, gpu in enumerate(gpus)}
    running_on: DefaultDict[Optional[int], List[int]] = defaultdict(list)
    for place, gpu in enumerate(gpus):
        for process in gpu.processes or ():
            running_on[process.pid].append(place)
    owners: DefaultDict[int, List[Owner]] = defaultdict(list)
    for worker, job_id, job, name, class_name in holders:
        places = [place_of.get(slot) for slot in worker.shares]
        seen_on = running_on.get(worker.pid, [])
        # Under CUDA_VISIBLE_DEVICES a slot indexes that list, so the pid knows better.
        if seen_on != places and len(seen_on) >= len(places) and not set(places) <= set(seen_on):
            places = [*sorted(seen_on, key=lambda at: -_held_bytes(gpus[at], worker.pid))]
        for at, share in zip(places, worker.shares.values()):
            if at is not None:
                owner = Owner(job_id, worker.actor_id, name, class_name, share, job, worker.pid)
                owners[at].append(owner)
    return owners


def _held_bytes(gpu: Gpu, pid: Optional[int]) -> int:
    return sum(process.mem_bytes or 0 for process in gpu.processes or () if process.pid == pid)


def _unowned_allocation(usage: Usage, present: int, owned: int) -> Optional[str]:
    """Of a reserved bundle Ray tells only the count, so we may not know which GPU it is."""
    if usage.total == 0:
        return UNMANAGED
    if usage.used is None or usage.total is None or usage.total < present:
        return None
    unplaced = math.ceil(usage.used - 1e-6) - owned
    if unplaced <= 0:
        return FREE
    return RESERVED if unplaced >= present - owned else None
