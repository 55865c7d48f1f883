"""Joins the lists of actors with their jobs, GPUs and details."""

from collections import Counter
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from raytop.latency import yield_to_ui
from raytop.model import Actor, Gpu, Node, Sources, gpu_id, setter
from raytop.sources.ray.actor_details import with_details
from raytop.sources.ray.actors import Actors, actor_lists
from raytop.sources.ray.job_names import JobNames
from raytop.sources.ray.route import Joining

_Held = Tuple[Tuple[str, ...], Optional[float], Optional[int]]  # GPUs, their mean use, memory
_with_gpus = setter(Actor, "gpus", "gpu_util_percent", "gpu_mem_bytes")
_with_job = setter(Actor, "job")


class Joined(NamedTuple):
    living: List[Actor]
    dead: List[Actor]
    dead_by_job: Dict[Optional[str], int]


class _Kept:
    """What was joined before. Most actors do not change from one round to the next."""

    def __init__(self) -> None:
        self.lists: Sequence[object] = ()
        self.living: List[Actor] = []
        self.dead_lists: Sequence[object] = ()
        self.dead: List[Actor] = []
        self.dead_by_job: Dict[Optional[str], int] = {}


def join_actors(joining: Joining, nodes: Sequence[Node]) -> Joined:
    kept, names, lists = joining.kept(_Kept), joining.names, actor_lists(joining.value)
    live: Optional[Actors] = joining.value(Sources.ACTORS)
    others: Optional[Actors] = joining.value(Sources.OTHER_ACTORS)
    # An actor that is in both lists counts as alive: that list is asked for more often.
    both = live.by_id.keys() & others.dead.keys() if live and others else set()
    living_lists = (names, others and others.dead, *(each.living for each in lists))
    if not _same(kept.lists, living_lists):
        listed: Dict[str, Actor] = {}
        for each in reversed(lists):
            listed.update(each.living)
        if others:
            for key in (listed.keys() & others.dead.keys()) - both:
                del listed[key]
        kept.lists, kept.living = living_lists, [_named(each, names) for each in listed.values()]
    details = (joining.value(Sources.ACTOR_TIMES), joining.value(Sources.ACTOR_STATS))
    dead_lists = (names, others.dead if others else None, *details, live if both else None)
    if not _same(kept.dead_lists, dead_lists):
        dead = others.dead.values() if others else ()
        named = [_named(actor, names) for actor in dead if actor.id not in both]
        kept.dead_lists, kept.dead = dead_lists, with_details(named, joining)
        kept.dead_by_job = Counter(actor.job for actor in named)
    held = _held_by_actor(nodes)
    living = [_with_gpus(each, *held[each.id]) if each.id in held else each for each in kept.living]
    return Joined(with_details(living, joining), kept.dead, kept.dead_by_job)


def _same(old: Sequence[object], new: Sequence[object]) -> bool:
    return len(old) == len(new) and all(one is other for one, other in zip(old, new))


def _named(actor: Actor, names: JobNames) -> Actor:
    yield_to_ui()
    job_id, job = names.of_actor(actor)
    actor = _with_job(actor, job)
    return actor if job_id == actor.job_id else actor._replace(job_id=job_id)


def _held_by_actor(nodes: Sequence[Node]) -> Dict[str, _Held]:
    held: Dict[str, _Held] = {}
    for node in nodes:
        yield_to_ui()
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
