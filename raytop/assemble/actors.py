"""Joins the actor lists with their dates, their GPUs and their process statistics."""

from collections import Counter
from typing import Any, Dict, List, Optional, Sequence, Tuple

from raytop.assemble.owners import JobNames
from raytop.courtesy import give_way
from raytop.model import ALIVE, DEAD, STALE_S, Actor, Gpu, Node, gpu_id, setter
from raytop.poller import NOTHING, State
from raytop.sources import dashboard
from raytop.sources.dashboard_actors import Life
from raytop.sources.dashboard_api import Details

_NO_STATS = (
    "Ray gives no process statistics for it. It has none on Windows, and none in an actor's "
    "first seconds."
)

_Held = Tuple[Tuple[str, ...], Optional[float], Optional[int]]  # GPUs, their mean use, memory
_NO_GPUS: _Held = ((), None, None)
_with_job_and_gpus = setter(Actor, "job", "gpus", "gpu_util_percent", "gpu_mem_bytes")


def assemble_actors(
    state: State, now: float, nodes: Sequence[Node], jobs: JobNames, skew_s: float
) -> List[Actor]:
    times: Optional[dashboard.Times] = state.get(dashboard.ACTOR_TIMES, NOTHING).value
    measured = state.get(dashboard.ACTOR_STATS, NOTHING)
    details: Details = measured.value or Details(set(), {}, {})
    if measured.time is not None and now - measured.time > STALE_S:
        details = details._replace(asked=set(), stats={})
    lives = {**(times.lives if times else {}), **details.lives}
    listed: Dict[str, Actor] = {}
    for each in reversed(dashboard.actor_lists(state)):
        listed.update(each.by_id)
    held = _held_by_actor(nodes)
    actors = []
    for actor in listed.values():
        give_way()
        job_id, job = jobs.of_actor(actor)
        actor = _with_job_and_gpus(actor, job, *held.get(actor.id, _NO_GPUS))
        if job_id != actor.job_id:
            actor = actor._replace(job_id=job_id)
        if actor.id in lives:
            actor = actor._replace(**_dates(actor, lives[actor.id], skew_s))
        if actor.id in details.asked and actor.state == ALIVE:
            stats = details.stats.get(actor.id)
            actor = actor._replace(**stats._asdict()) if stats else actor._replace(note=_NO_STATS)
        actors.append(actor)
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
    held: Dict[str, _Held] = {}
    for node in nodes:
        give_way()
        fresh = node.fresh
        for gpu in node.gpus:
            for owner in gpu.owners:
                if owner.actor_id:
                    names = (gpu_id(node, gpu),)
                    util, memory = gpu.util_percent, _own_bytes(gpu, owner.pid)
                    part = (names, util, memory) if fresh else (names, None, None)
                    before = held.get(owner.actor_id)
                    held[owner.actor_id] = _together(before, part) if before else part
    return held


def _together(some: _Held, one: _Held) -> _Held:
    (names, util, memory), (name, more_util, more_memory) = some, one
    count = len(names)
    return (
        names + name,
        None if util is None or more_util is None else (util * count + more_util) / (count + 1),
        None if memory is None or more_memory is None else memory + more_memory,
    )


def _own_bytes(gpu: Gpu, pid: Optional[int]) -> Optional[int]:
    """A sole owner's memory may stand under a child's or a container's pid."""
    for process in gpu.processes or ():
        if process.pid == pid and process.mem_bytes is not None:
            return process.mem_bytes
    return gpu.mem_used_bytes if len(gpu.owners) == 1 else None


def count_states(actors: Sequence[Actor]) -> Dict[str, Optional[int]]:
    return dict(Counter(actor.state or "UNKNOWN" for actor in actors))
