"""Joins Serve's deployments with their actors and GPUs, and says why their replicas died."""

from collections import defaultdict
from typing import DefaultDict, Dict, List, Optional, Sequence, Tuple

from raytop.model import (
    ALIVE,
    CRASHED,
    DEAD,
    ENDED,
    Actor,
    Cause,
    Cluster,
    Deployment,
    Node,
    Replica,
    Sources,
)
from raytop.polling.poller import NOTHING
from raytop.sources.ray.meter import mean_gpu_util
from raytop.sources.ray.replica_deaths import Death
from raytop.sources.ray.route import Joining
from raytop.sources.ray.serve import SERVE_CONTROLLER, SERVE_REPLICA, Status
from raytop.sources.ray.serve_load import with_load

_MOST_DEAD = 5  # replicas listed for one deployment


def with_deployments(cluster: Cluster, joining: Joining) -> Cluster:
    reading = joining.state.get(Sources.SERVE, NOTHING)
    status: Status = reading.value or Status()
    actors = tuple(_with_death(actor, status) for actor in cluster.actors)
    members: DefaultDict[str, List[Actor]] = defaultdict(list)
    in_group: DefaultDict[str, List[Actor]] = defaultdict(list)
    controller = Actor("")
    for actor in actors:
        if actor.class_name and actor.class_name.startswith(SERVE_REPLICA):
            members[actor.class_name].append(actor)
        elif actor.state == ALIVE and actor.class_name == SERVE_CONTROLLER:
            controller = actor
        elif actor.state == ALIVE and actor.gpus and actor.placement_group_id:
            in_group[actor.placement_group_id].append(actor)
    listed = _from_actors(members) if reading.value is None else status.deployments
    note = reading.error and f"Serve's status could not be read: {reading.error}"
    deployments = []
    labels: Dict[str, str] = {}  # by actor id
    for each in listed:
        own = members.get(f"{SERVE_REPLICA}{each.app}:{each.name}", [])
        # An engine that spans GPUs holds them through workers in its replica's placement group.
        workers = {
            actor.id: [actor, *in_group.get(actor.placement_group_id or "", ())]
            for actor in own
            if actor.state != DEAD
        }
        labels.update((worker.id, each.label) for team in workers.values() for worker in team)
        owned = each._replace(job_id=controller.job_id, job=controller.job, note=note)
        owned = owned._replace(error=_error(each, own, status.deaths))
        deployments.append(_with_actors(owned, own, workers, joining.skew_s))
    nodes, shares = _with_owners(cluster.nodes, labels)
    deployments = [each._replace(gpus_held=round(shares[each.label], 3)) for each in deployments]
    deployments.sort(key=lambda each: each.label)
    measured = with_load(deployments, cluster, joining)
    return cluster._replace(nodes=nodes, actors=actors, serve_deployments=tuple(measured))


def _replica_id(actor: Actor) -> str:
    """A replica's actor is named SERVE_REPLICA::APP#DEPLOYMENT#ID."""
    return (actor.name or actor.id[:8]).rpartition("#")[2]


def _with_death(actor: Actor, status: Status) -> Actor:
    """Serve ends a failed replica with ray.kill, and that is all that Ray says of its death."""
    if actor.death_kind != ENDED or not (actor.class_name or "").startswith(SERVE_REPLICA):
        return actor
    death = status.deaths.get(_replica_id(actor))
    for each in status.deployments:
        if not death and each.error and any(actor.id in line for line in each.message):
            death = Death(each.label, each.error, detail=each.message[-12:])
    if not death:
        return actor
    return actor._replace(
        death_kind=CRASHED,
        death_cause=death.error,
        death_detail=death.detail,
        cause=Cause(death.error, death.kind, actor.id, actor.label, pid=actor.pid),
    )


def _error(deployment: Deployment, own: List[Actor], deaths: Dict[str, Death]) -> Optional[str]:
    """Of an unhealthy deployment Serve says only that a health check failed."""
    if deployment.error or deployment.status != "UNHEALTHY":
        return deployment.error
    logged = [death.error for death in deaths.values() if death.deployment == deployment.label]
    crashed = [actor for actor in _crashed(own) if _replica_id(actor) not in deaths]
    if crashed and not logged:
        return crashed[0].death_cause
    # With both kinds of death it is not known which came last.
    return logged[-1] if logged and not crashed else None


def _crashed(actors: List[Actor]) -> List[Actor]:
    """The latest first, where the time is known."""
    crashed = [actor for actor in actors if actor.state == DEAD and actor.death_kind != ENDED]
    return sorted(crashed, key=lambda actor: -(actor.end_time or 0))


def _from_actors(members: Dict[str, List[Actor]]) -> List[Deployment]:
    """A replica's class is named ServeReplica:APP:DEPLOYMENT."""
    deployments = []
    for class_name, actors in members.items():
        app, _, name = class_name[len(SERVE_REPLICA) :].partition(":")
        replicas = tuple(_replica(actor) for actor in actors if actor.state != DEAD)
        if replicas:
            deployments.append(Deployment(app, name, replicas=replicas))
    return deployments


def _replica(actor: Actor) -> Replica:
    replica = Replica(_replica_id(actor), actor.state, actor.id, actor.node_id, actor.pid)
    return replica._replace(error=actor.death_cause)


def _with_actors(
    deployment: Deployment, own: List[Actor], workers: Dict[str, List[Actor]], skew_s: float
) -> Deployment:
    replicas = []
    for replica in deployment.replicas:
        team = workers.get(replica.actor_id or "", [])
        gpus = tuple(gpu for worker in team for gpu in worker.gpus)
        started = replica.start_time and replica.start_time - skew_s
        replicas.append(
            replica._replace(start_time=started, gpus=gpus, gpu_util_percent=mean_gpu_util(team))
        )
    dead = [_replica(actor) for actor in _crashed(own)[:_MOST_DEAD]]
    dead_ids = {replica.id for replica in dead}
    replicas = [replica for replica in replicas if replica.id not in dead_ids]
    util = mean_gpu_util([worker for team in workers.values() for worker in team])
    return deployment._replace(replicas=(*replicas, *dead), gpu_util_percent=util)


def _with_owners(
    nodes: Sequence[Node], labels: Dict[str, str]
) -> Tuple[Tuple[Node, ...], Dict[str, float]]:
    """The nodes with each GPU's deployments named, and how many GPUs each deployment holds."""
    shares: DefaultDict[str, float] = defaultdict(float)
    result = []
    for node in nodes:
        gpus = list(node.gpus)
        for place, gpu in enumerate(gpus):
            if any(owner.actor_id in labels for owner in gpu.owners):
                named = [o._replace(deployment=labels.get(o.actor_id or "")) for o in gpu.owners]
                gpus[place] = gpu._replace(owners=tuple(named))
                for owner in named:
                    shares[owner.deployment or ""] += owner.share
        result.append(node if tuple(gpus) == node.gpus else node._replace(gpus=tuple(gpus)))
    return tuple(result), shares
