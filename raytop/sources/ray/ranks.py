"""Gives actors their ranks: from Train's metrics, from Train's log, or from their names."""

import re
from typing import Dict, FrozenSet, Iterable, List, NamedTuple, Optional, Sequence, Tuple

from raytop.errors import Problem
from raytop.model import DEAD, Actor, Cluster, Gpu, Node, Sources, TrainRun
from raytop.polling.poller import Key
from raytop.sources.ray.actors import ACTORS, TRAIN_CONTROLLER, TRAIN_WORKER, has_live
from raytop.sources.ray.api import VERSION
from raytop.sources.ray.jobs import JOBS, active_jobs
from raytop.sources.ray.log_tail import actor_tail, job_file, tail
from raytop.sources.ray.nodes import NODES, live_nodes
from raytop.sources.ray.route import FetchContext, JoinContext, Route

LOGS_A_ROUND, LOG_LINES = 4, 10_000
# Train logs its ranks only when the whole group has started. Later tries are this many turns apart.
QUICK_TRIES = 6
_EVERY_S = 15.0
_FAILED_S = 86400.0  # for so long a failed job's dead actors keep their ranks
_LOGGED = r"ip=([^\s,]+), pid=(\d{1,9})\) world_rank=(\d{1,7})"
_VERL_NAME = r"(.*)_(\d{1,4}):(\d{1,4})"  # the placement group's number, then the rank in it
_NAMED = r"(?i)(?<!local)(?<!local.)(?<!node)(?<!node.)(?<![a-z])rank[-_= ]?(\d{1,7})(?!\d)"


class Logged(NamedTuple):
    ranks: Dict[str, int] = {}  # by actor id
    tries: Dict[str, int] = {}  # the turns that each worker has been without one


RANKS: Key[Logged] = Key(Sources.RANKS)


def logged_ranks(text: str) -> Dict[Tuple[str, int], int]:
    """By address and pid."""
    found = re.findall(_LOGGED, text)
    return {(ip, int(pid)): int(rank) for ip, pid, rank in found}


def named_ranks(actors: Iterable[Actor]) -> Dict[str, int]:
    ranks: Dict[str, int] = {}
    pools: Dict[Tuple[Optional[str], str], List[Tuple[str, int, int]]] = {}
    for actor in actors:
        name = actor.name or ""
        verl = re.fullmatch(_VERL_NAME, name) if ":" in name else None
        named = re.search(_NAMED, name) if "rank" in name.lower() else None
        if verl:
            member = (actor.id, int(verl.group(2)), int(verl.group(3)))
            pools.setdefault((actor.job_id, verl.group(1)), []).append(member)
        elif named:
            ranks[actor.id] = int(named.group(1))
    for members in pools.values():
        group_size = 1 + max(local for _, _, local in members)
        ranks.update({key: group * group_size + local for key, group, local in members})
    return ranks


def _members(context: FetchContext) -> List[Actor]:
    live = context.value(ACTORS)
    classes = (TRAIN_WORKER, TRAIN_CONTROLLER)
    return [actor for actor in live.living.values() if actor.class_name in classes] if live else []


def _fetch(context: FetchContext) -> Logged:
    earlier = context.value(RANKS) or Logged()
    ips = {node.id: node.ip or "" for node in live_nodes(context.value(NODES))}
    members = [actor for actor in _members(context) if actor.node_id in ips]
    workers = [actor for actor in members if actor.class_name == TRAIN_WORKER]
    # Those of dead workers are kept for a while, since a job's cause of death names one.
    ranks = dict(list(earlier.ranks.items())[-max(4 * len(workers), 1000) :])
    tries = {each.id: earlier.tries.get(each.id, 0) for each in workers if each.id not in ranks}
    lacking = [each for each in workers if each.id in tries and _is_due(tries[each.id])]
    tries = {key: count if _is_due(count) else count + 1 for key, count in tries.items()}
    lacking.sort(key=lambda worker: tries[worker.id])
    for job_id in list(dict.fromkeys(worker.job_id for worker in lacking))[:LOGS_A_ROUND]:
        logged = logged_ranks(_text(context, job_id, members, frozenset(ips)))
        for worker in lacking:
            if worker.job_id == job_id:
                tries[worker.id] += 1
                place = (ips[worker.node_id or ""], worker.pid or 0)
                if place in logged:
                    ranks[worker.id] = logged[place]
    return Logged(ranks, tries)


def _is_due(tries: int) -> bool:
    return tries < QUICK_TRIES or tries % QUICK_TRIES == 0


def _text(
    context: FetchContext, job_id: Optional[str], members: Sequence[Actor], alive: FrozenSet[str]
) -> str:
    """A controller's own log is short, and a plain driver's run has one too. Train v1 has none."""
    own = [each for each in members if (each.job_id, each.class_name) == (job_id, TRAIN_CONTROLLER)]
    jobs = [job for job in active_jobs(context) if job.id == job_id and job.driver_node_id in alive]
    try:
        if own:
            tails = (actor_tail(context.api, each, "err", LOG_LINES) for each in own[:LOGS_A_ROUND])
            return "\n".join(tails)
        return tail(context.api, job_file(jobs[0]), LOG_LINES).text if jobs else ""
    except Problem:
        return ""


def _join(cluster: Cluster, context: JoinContext) -> Cluster:
    logged = context.value(RANKS) or Logged()
    failed = {
        job.label
        for job in cluster.jobs
        if job.status == "FAILED" and cluster.time - (job.end_time or 0) < _FAILED_S
    }
    ranks = named_ranks(
        each for each in cluster.actors if each.name and (each.state != DEAD or each.job in failed)
    )
    ranks.update(logged.ranks)
    for run in cluster.train_runs:
        for rank in run.ranks:
            # What only the Train view asks for must not change a finding.
            if rank.actor_id and None not in (rank.rank, rank.age_s) and not run.on_demand:
                ranks[rank.actor_id] = rank.rank or 0
    if not ranks:
        return cluster
    actors = [a._replace(rank=ranks[a.id]) if a.id in ranks else a for a in cluster.actors]
    return cluster._replace(
        actors=tuple(actors),
        nodes=tuple(_ranked_node(node, ranks) for node in cluster.nodes),
        train_runs=tuple(_ranked_run(run, ranks) for run in cluster.train_runs),
    )


def _ranked_node(node: Node, ranks: Dict[str, int]) -> Node:
    ids = [owner.actor_id for gpu in node.gpus for owner in gpu.owners]
    if ranks.keys().isdisjoint(ids):
        return node

    def ranked(gpu: Gpu) -> Gpu:
        owners = [each._replace(rank=ranks.get(each.actor_id or "")) for each in gpu.owners]
        return gpu._replace(owners=tuple(owners))

    return node._replace(gpus=tuple(map(ranked, node.gpus)))


def _ranked_run(run: TrainRun, ranks: Dict[str, int]) -> TrainRun:
    filled = [each._replace(rank=ranks.get(each.actor_id or "", each.rank)) for each in run.ranks]
    filled.sort(key=lambda rank: (rank.rank is None, rank.rank))
    return run._replace(ranks=tuple(filled))


def _has_workers(context: FetchContext) -> bool:
    """When the workers are gone, their ranks stay."""
    return has_live(context, TRAIN_WORKER) and context.value(NODES) is not None


ROUTE = Route(
    RANKS,
    _fetch,
    _join,
    _EVERY_S,
    ready=_has_workers,
    pool="ranks",
    needs=(VERSION, NODES, ACTORS, JOBS),
)
