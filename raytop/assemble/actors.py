"""Joins the actor lists with their dates, their GPUs and their process statistics."""

from collections import Counter, defaultdict
from typing import Any, DefaultDict, Dict, List, NamedTuple, Optional, Sequence, Tuple

from raytop.assemble.owners import JobNames
from raytop.model import ALIVE, DEAD, STALE_S, Actor, Gpu, Node, gpu_id
from raytop.poller import NOTHING, State
from raytop.sources import dashboard
from raytop.sources.dashboard_actors import Actors, Life
from raytop.sources.dashboard_api import Details

_NO_STATS = (
    "Ray gives no process statistics for it. It has none on Windows, and none in an actor's "
    "first seconds."
)


class _Held(NamedTuple):
    gpus: Tuple[str, ...] = ()
    util_percent: Optional[float] = None
    mem_bytes: Optional[int] = None


def assemble_actors(
    state: State, now: float, nodes: Sequence[Node], jobs: JobNames, skew_s: float
) -> List[Actor]:
    live: Optional[Actors] = state.get(dashboard.ACTORS, NOTHING).value
    others: Optional[Actors] = state.get(dashboard.OTHER_ACTORS, NOTHING).value
    times: Optional[dashboard.Times] = state.get(dashboard.ACTOR_TIMES, NOTHING).value
    measured = state.get(dashboard.ACTOR_STATS, NOTHING)
    details: Details = measured.value or Details(set(), {}, {})
    if measured.time is not None and now - measured.time > STALE_S:
        details = details._replace(asked=set(), stats={})
    lives = {**(times.lives if times else {}), **details.lives}
    alive = live.by_id if live else {}
    rest = [actor for actor in others.by_id.values() if actor.id not in alive] if others else []
    held, nothing = _held_by_actor(nodes), _Held()
    actors = []
    for actor in (*alive.values(), *rest):
        job_id, job = jobs.of_actor(actor)
        gpus, util, memory = held.get(actor.id, nothing)
        changes: Dict[str, Any] = {}
        if actor.id in lives:
            changes = _dates(actor, lives[actor.id], skew_s)
        if actor.state == ALIVE and actor.id in details.asked:
            stats = details.stats.get(actor.id)
            changes.update(stats._asdict() if stats else {"note": _NO_STATS})
        actors.append(
            actor._replace(
                job_id=job_id,
                job=job,
                gpus=gpus,
                gpu_util_percent=util,
                gpu_mem_bytes=memory,
                **changes,
            )
        )
    return actors


def _dates(actor: Actor, life: Life, skew_s: float) -> Dict[str, Any]:
    restarts = life.restarts if actor.restarts is None else actor.restarts
    dates = {
        "start_time": life.start_time,
        "restart_time": life.changed_time if restarts and actor.state != DEAD else None,
        "end_time": (life.end_time or life.changed_time) if actor.state == DEAD else None,
    }
    return {"restarts": restarts, **{key: at and at - skew_s for key, at in dates.items()}}


def _held_by_actor(nodes: Sequence[Node]) -> Dict[str, _Held]:
    found: DefaultDict[str, List[Tuple[str, Optional[float], Optional[int]]]] = defaultdict(list)
    for node in nodes:
        fresh = node.fresh
        for gpu in node.gpus:
            for owner in gpu.owners:
                if owner.actor_id:
                    util = gpu.util_percent if fresh else None
                    memory = _own_bytes(gpu, owner.pid) if fresh else None
                    found[owner.actor_id].append((gpu_id(node, gpu), util, memory))
    held = {}
    for actor_id, parts in found.items():
        names, utils, sizes = zip(*parts)
        held[actor_id] = _Held(
            names,
            None if None in utils else sum(utils) / len(utils),
            None if None in sizes else sum(sizes),
        )
    return held


def _own_bytes(gpu: Gpu, pid: Optional[int]) -> Optional[int]:
    """A sole owner's memory may stand under a child's or a container's pid."""
    for process in gpu.processes or ():
        if process.pid == pid and process.mem_bytes is not None:
            return process.mem_bytes
    return gpu.mem_used_bytes if len(gpu.owners) == 1 else None


def count_states(actors: Sequence[Actor]) -> Dict[str, int]:
    return dict(Counter(actor.state or "UNKNOWN" for actor in actors))
