"""What each job's placement groups reserve on each node."""

from collections import defaultdict
from typing import DefaultDict, Dict, List, NamedTuple, Optional, Sequence, Tuple

from raytop.model import Actor, Owner, PlacementGroup
from raytop.sources.ray.actors import Actors
from raytop.sources.ray.job_names import JobNames


class Reservation(NamedTuple):
    owner: Owner  # stands in for a worker
    gpus: float
    engine: Optional[Owner]  # who may use the GPUs without holding them, if the job runs there


def find_reservations(
    groups: Sequence[PlacementGroup], live: Optional[Actors], names: JobNames
) -> Dict[str, List[Reservation]]:
    """By node id, one for each job."""
    found: DefaultDict[Tuple[str, Optional[str]], Dict[str, float]] = defaultdict(dict)
    for group in groups:
        for resources, node_id, _ in group.bundles:
            if node_id and "GPU" in resources:
                gpus = found[node_id, group.job]
                gpus[group.id] = gpus.get(group.id, 0.0) + resources["GPU"]
    by_id = {group.id: group for group in groups}
    reservations: DefaultDict[str, List[Reservation]] = defaultdict(list)
    for (node_id, job), gpus in found.items():
        present = live.without_gpus.get(node_id, ()) if live else ()
        actors = [actor for actor in present if names.label(actor.job_id) == job]
        engines = [actor for actor in actors if actor.placement_group_id in gpus]
        group = by_id[(engines[0].placement_group_id if engines else None) or next(iter(gpus))]
        owner = Owner(group.job_id, None, group.name, "reserved", 1.0, job)
        engine = _engine(engines, owner) if actors else None
        reservations[node_id].append(Reservation(owner, sum(gpus.values()), engine))
    return reservations


def _engine(engines: List[Actor], stand_in: Owner) -> Owner:
    """Among several engines nothing tells which one has which GPU."""
    if len(engines) != 1:
        return stand_in
    actor = engines[0]
    return stand_in._replace(
        actor_id=actor.id, name=actor.name, class_name=actor.class_name, pid=actor.pid
    )
