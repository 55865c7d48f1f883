"""Joins the lists of actors with their jobs, GPUs and details."""

from collections import Counter
from typing import Dict, List, NamedTuple, Optional, Sequence, Set, Tuple

from raytop.latency import yield_to_ui
from raytop.model import Actor, Gpu, Node, Sources, gpu_id, setter
from raytop.sources.ray.actor_details import with_details
from raytop.sources.ray.actors import Actors, actor_lists
from raytop.sources.ray.job_names import JobNames
from raytop.sources.ray.route import JoinContext

_Held = Tuple[Tuple[str, ...], Optional[float], Optional[int]]  # GPUs, their mean use, memory
_with_gpus = setter(Actor, "gpus", "gpu_util_percent", "gpu_mem_bytes")
_with_job = setter(Actor, "job")
_NONE: Dict[str, Actor] = {}


class Joined(NamedTuple):
    living: List[Actor]
    dead: List[Actor]
    dead_by_job: Dict[Optional[str], int]


class _Named:
    """Actors with their jobs. Most do not change from one round to the next."""

    def __init__(self) -> None:
        self.actors: List[Actor] = []
        self._names = JobNames({})
        self._lists: Sequence[Dict[str, Actor]] = ()
        self._left_out: Set[str] = set()
        self._earlier: Dict[str, Tuple[Actor, Actor]] = {}  # as listed, and with its job

    def update(self, lists: List[Dict[str, Actor]], left_out: Set[str], names: JobNames) -> None:
        """Of an actor in several lists, the last counts. `actors` stays if nothing has changed."""
        if names is self._names and left_out == self._left_out and _same(lists, self._lists):
            return
        listed: Dict[str, Actor] = {}
        for each in lists:
            listed.update(each)
        for key in left_out:
            del listed[key]
        changed = set() if names is self._names else names.changes_from(self._names)
        earlier, self._earlier = self._earlier, {}
        for key, actor in listed.items():
            pair = earlier.get(key)
            if not pair or pair[0] is not actor or pair[1].job in changed:
                pair = (actor, _named(actor, names))
            self._earlier[key] = pair
        self._names, self._lists, self._left_out = names, lists, left_out
        self.actors = [pair[1] for pair in self._earlier.values()]


class _Kept:
    def __init__(self) -> None:
        self.living, self.dead = _Named(), _Named()
        self.detailed_from: Sequence[object] = ()
        self.detailed: List[Actor] = []  # the dead
        self.dead_by_job: Dict[Optional[str], int] = {}


def join_actors(context: JoinContext, nodes: Sequence[Node]) -> Joined:
    kept, lists = context.kept(_Kept), [each.living for each in actor_lists(context.value)]
    live: Optional[Actors] = context.value(Sources.ACTORS)
    others: Optional[Actors] = context.value(Sources.OTHER_ACTORS)
    dead = others.dead if others else _NONE
    # An actor that is both dead and alive counts as alive: that list is asked for more often.
    back = live.living.keys() & dead.keys() if live else set()
    gone = {key for each in lists for key in each.keys() & dead.keys()} - back
    kept.living.update(lists[::-1], gone, context.names)
    kept.dead.update([dead], back, context.names)
    details = (context.value(Sources.ACTOR_TIMES), context.value(Sources.ACTOR_STATS))
    if not _same(kept.detailed_from, (kept.dead.actors, *details)):
        kept.detailed_from = (kept.dead.actors, *details)
        kept.detailed = with_details(kept.dead.actors, context)
        kept.dead_by_job = Counter([actor.job for actor in kept.detailed])
    held = _held_by_actor(nodes)
    living = [
        _with_gpus(actor, *held[actor.id]) if actor.id in held else actor
        for actor in kept.living.actors
    ]
    return Joined(with_details(living, context), kept.detailed, kept.dead_by_job)


def _same(old: Sequence[object], new: Sequence[object]) -> bool:
    return len(old) == len(new) and all(one is other for one, other in zip(old, new))


def _named(actor: Actor, names: JobNames) -> Actor:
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
