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
    TaskFailure,
)
from raytop.polling.poller import NOTHING
from raytop.sources.ray.meter import mean_gpu_util
from raytop.sources.ray.route import Joining
from raytop.sources.ray.serve_load import with_load
from raytop.sources.ray.tasks import SERVE_CONTROLLER, SERVE_REPLICA, Failures, on_our_clock

_MOST_DEAD = 5  # replicas listed for one deployment


def with_deployments(cluster: Cluster, joining: Joining) -> Cluster:
    reading = joining.state.get(Sources.SERVE, NOTHING)
    deaths = _deaths(reading.value or (), joining)
    actors = tuple(
        _with_death(actor, deaths[actor.id]) if actor.id in deaths else actor
        for actor in cluster.actors
    )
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
    listed = _from_actors(members) if reading.value is None else reading.value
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
        deployments.append(_with_actors(owned, own, workers, joining.skew_s))
    nodes, shares = _with_owners(cluster.nodes, labels)
    deployments = [each._replace(gpus_held=round(shares[each.label], 3)) for each in deployments]
    deployments.sort(key=lambda each: each.label)
    measured = with_load(deployments, cluster, joining)
    return cluster._replace(nodes=nodes, actors=actors, serve_deployments=tuple(measured))


def _deaths(deployments: Sequence[Deployment], joining: Joining) -> Dict[str, TaskFailure]:
    """By actor id. The call that failed is the better source: Serve tells only its last error."""
    deaths = {
        replica.actor_id: TaskFailure(replica.error, detail=deployment.message)
        for deployment in deployments
        for replica in deployment.replicas
        if replica.error and replica.actor_id
    }
    failures: Failures = joining.value(Sources.FAILED_TASKS) or Failures()
    deaths.update((key, on_our_clock(each, joining)) for key, each in failures.replicas.items())
    return deaths


def _with_death(actor: Actor, failure: TaskFailure) -> Actor:
    """Serve ends a failed replica with ray.kill, and that is all that Ray says of its death."""
    if actor.state != DEAD or actor.death_kind != ENDED:
        return actor
    return actor._replace(
        death_kind=CRASHED,
        death_cause=failure.error,
        death_detail=failure.detail[-12:],
        end_time=actor.end_time or failure.last_time,
        cause=Cause(failure.error, failure.kind, actor.id, actor.label, pid=actor.pid),
    )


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
    """Its actor is named SERVE_REPLICA::APP#DEPLOYMENT#ID."""
    replica_id = (actor.name or actor.id[:8]).rpartition("#")[2]
    return Replica(
        replica_id, actor.state, actor.id, actor.node_id, actor.pid, error=actor.death_cause
    )


def _with_actors(
    deployment: Deployment, own: List[Actor], workers: Dict[str, List[Actor]], skew_s: float
) -> Deployment:
    replicas = []
    for replica in deployment.replicas:
        if not replica.error:
            team = workers.get(replica.actor_id or "", [])
            gpus = tuple(gpu for worker in team for gpu in worker.gpus)
            started = replica.start_time and replica.start_time - skew_s
            replicas.append(
                replica._replace(
                    start_time=started, gpus=gpus, gpu_util_percent=mean_gpu_util(team)
                )
            )
    crashed = [actor for actor in own if actor.state == DEAD and actor.death_kind != ENDED]
    crashed.sort(key=lambda actor: -(actor.end_time or 0))
    replicas += map(_replica, crashed[:_MOST_DEAD])
    error: Optional[str] = deployment.error
    if not error and crashed and deployment.status in ("UNHEALTHY", "DEPLOY_FAILED"):
        error = crashed[0].death_cause  # Serve says only that a health check failed
    util = mean_gpu_util([worker for team in workers.values() for worker in team])
    return deployment._replace(error=error, replicas=tuple(replicas), gpu_util_percent=util)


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
