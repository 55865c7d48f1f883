"""Gives actors their ranks: from Train's metrics, from Train's log, or from their names."""

import math
import re
from typing import Dict, Iterable, List, NamedTuple, Optional, Tuple

from raytop.model import DEAD, Actor, Cluster, Gpu, Node, Sources, TrainRun
from raytop.polling.poller import NOTHING, Key, Reading
from raytop.sources.ray.actors import ACTORS, TRAIN_CONTROLLER, TRAIN_WORKER
from raytop.sources.ray.api import VERSION
from raytop.sources.ray.jobs import JOBS, find_job
from raytop.sources.ray.log_tail import job_file, tail, worker_files
from raytop.sources.ray.nodes import NODES, live_reports
from raytop.sources.ray.route import Context, FetchContext, JoinContext, PerKeyRoute

LOG_LINES = 10_000
_EVERY_S, _QUICK_TRIES, _SELDOM_S = 15.0, 6, 90.0
_MOST_CONTROLLERS, _MOST_ENDED = 4, 50  # of one job; jobs
_FAILED_S = 86400.0  # for so long a failed job's dead actors keep their ranks
_LOGGED = r"ip=([^\s,]+), pid=(\d{1,9})\) world_rank=(\d{1,7})"
_VERL_NAME = r"(.*)_(\d{1,4}):(\d{1,4})"  # the placement group's number, then the rank in it
_NAMED = r"(?i)(?<!local)(?<!local.)(?<!node)(?<!node.)(?<![a-z])rank[-_= ]?(\d{1,7})(?!\d)"


class Logged(NamedTuple):
    ranks: Dict[str, int] = {}  # by actor id
    misses: int = 0  # readings in a row that found none


_ByJob = Dict[Optional[str], List[Actor]]
RANKS: Key[Dict[Optional[str], Reading]] = Key(Sources.RANKS)  # a Logged for each job id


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


def ranks_from_logs(context: Context) -> Dict[str, int]:
    """By actor id."""
    readings = (context.value(RANKS) or {}).values()
    return {key: rank for each in readings if each.value for key, rank in each.value.ranks.items()}


def _members(context: Context) -> _ByJob:
    live = context.value(ACTORS)
    return context.cached(_by_job, live.living) if live and TRAIN_WORKER in live.classes else {}


def _by_job(living: Dict[str, Actor]) -> _ByJob:
    members: _ByJob = {}
    for actor in living.values():
        if actor.class_name in (TRAIN_WORKER, TRAIN_CONTROLLER):
            members.setdefault(actor.job_id, []).append(actor)
    return members


def _job_ids(context: FetchContext) -> List[Optional[str]]:
    """When the workers are gone their ranks stay, since a job's cause of death names one."""
    earlier = [key for key in context.value(RANKS) or () if key not in _members(context)]
    return [*earlier[-_MOST_ENDED:], *_members(context)]


def _last(context: FetchContext, job_id: Optional[str]) -> Logged:
    return (context.value(RANKS) or {}).get(job_id, NOTHING).value or Logged()


def _lacking(context: FetchContext, job_id: Optional[str]) -> List[Actor]:
    return context.cached(_unranked, _members(context), context.value(RANKS) or {}).get(job_id, [])


def _unranked(members: _ByJob, readings: Dict[Optional[str], Reading]) -> _ByJob:
    unranked = {}
    for job_id, actors in members.items():
        ranks = (readings.get(job_id, NOTHING).value or Logged()).ranks
        unranked[job_id] = [a for a in actors if a.class_name == TRAIN_WORKER and a.id not in ranks]
    return unranked


def _every_s(context: FetchContext, job_id: Optional[str]) -> float:
    """Train logs its ranks only when the whole group has started."""
    if not _lacking(context, job_id):
        return math.inf
    return _EVERY_S if _last(context, job_id).misses < _QUICK_TRIES else _SELDOM_S


def _fetch(context: FetchContext, job_id: Optional[str]) -> Logged:
    """A controller's own log is short, and a plain driver's run has one too. Train v1 has none."""
    last, lacking, alive = _last(context, job_id), _lacking(context, job_id), live_reports(context)
    members, job = _members(context).get(job_id, ()), find_job(context, job_id or "")
    files = [worker_files(each)[1] for each in members if each.class_name == TRAIN_CONTROLLER]
    if not files and job and job.submission_id:
        files = [job_file(job)]
    readable = [file for file in files if file.node_id in alive][:_MOST_CONTROLLERS]
    logged = logged_ranks("\n".join(tail(context.api, file, LOG_LINES).text for file in readable))
    places = {
        each.id: (alive[each.node_id].node.ip or "", each.pid or 0)
        for each in lacking
        if each.node_id in alive
    }
    found = {key: logged[place] for key, place in places.items() if place in logged}
    kept = list(last.ranks.items())[-max(4 * len(members), 1000) :]
    return Logged({**dict(kept), **found}, 0 if found else last.misses + 1)


def _join(cluster: Cluster, context: JoinContext) -> Cluster:
    failed = {
        job.label
        for job in cluster.jobs
        if job.status == "FAILED" and cluster.time - (job.end_time or 0) < _FAILED_S
    }
    ranks = named_ranks(
        each for each in cluster.actors if each.name and (each.state != DEAD or each.job in failed)
    )
    ranks.update(ranks_from_logs(context))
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


ROUTE = PerKeyRoute(
    RANKS, _job_ids, _fetch, _join, _every_s, "logs", (VERSION, NODES, ACTORS, JOBS)
)
