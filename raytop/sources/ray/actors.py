"""Actors: fetches their lists, and joins them with their jobs and GPUs."""

import re
from collections import Counter
from typing import (
    Any,
    Callable,
    Dict,
    FrozenSet,
    Hashable,
    Iterable,
    List,
    NamedTuple,
    Optional,
    Sequence,
    Tuple,
)

from raytop.latency import yield_to_ui
from raytop.model import (
    ALIVE,
    CRASHED,
    DEAD,
    ENDED,
    NODE_DIED,
    OUT_OF_MEMORY,
    Actor,
    Gpu,
    Node,
    Sources,
    gpu_id,
    setter,
)
from raytop.sources.ray.api import (
    Api,
    only,
)
from raytop.sources.ray.fields import (
    amounts,
    common_identifier,
    common_string,
    identifier,
    integer,
    last_lines,
    record,
    root_cause_line,
    string,
)
from raytop.sources.ray.route import SLOW_S, Joining, Known, Route

TRAIN_WORKER, TRAIN_CONTROLLER, TRAIN_STATE = "RayTrainWorker", "TrainController", "TrainStateActor"

_ENDED_REASONS = ("OWNER_DIED", "RAY_KILL", "OUT_OF_SCOPE", "REF_DELETED")
_ENDED = (
    r"ray\.kill|owner has died|references to the actor|INTENDED_(USER|SYSTEM)_EXIT"
    r"|placement group.* (removed|deleted)|job.* (has )?finished|out of scope"
)
_OUT_OF_MEMORY = r"NODE_OUT_OF_MEMORY|low on memory|OutOfMemoryError|CUDA out of memory"
OTHER_STATES = (DEAD, "PENDING_CREATION")
_RARE_STATES = ("RESTARTING", "DEPENDENCIES_UNREADY")
LISTS = (Sources.ACTORS, Sources.RARE_ACTORS, Sources.OTHER_ACTORS)


_Held = Tuple[Tuple[str, ...], Optional[float], Optional[int]]  # GPUs, their mean use, memory
_NO_GPUS: _Held = ((), None, None)
_with_job_and_gpus = setter(Actor, "job", "gpus", "gpu_util_percent", "gpu_mem_bytes")


class Request(NamedTuple):
    resources: Dict[str, float]
    in_group: bool


class Actors(NamedTuple):
    by_id: Dict[str, Actor]
    requests: Dict[str, Request]  # of those that wait to be placed
    total: Optional[int]  # in every state
    cut: bool
    dated: Dict[str, Hashable]  # state and restarts, of those whose dates are needed
    train_nodes: FrozenSet[str]
    classes: FrozenSet[Optional[str]]


def listed_actor(row: Any) -> Optional[Actor]:
    get = record(row).get
    actor_id = identifier(get("actor_id"))
    if not actor_id:
        return None
    actor = Actor(
        actor_id,
        common_string(get("class_name")),
        string(get("name") or get("repr_name")),
        common_string(get("state")),
        common_identifier(get("job_id")),
        common_identifier(get("node_id")),
        integer(get("pid")) or None,
        integer(get("num_restarts")),
    )
    return _with_death(actor, record(get("death_cause"))) if actor.state == DEAD else actor


def _with_death(actor: Actor, contexts: Dict[str, Any]) -> Actor:
    if not contexts:
        return actor
    name = next(iter(contexts))
    context = record(contexts, name)
    raised = context.get("formatted_exception_string")
    lines = last_lines(raised or context.get("error_message"), 200)
    said = " ".join(lines)
    if not raised and (context.get("reason") in _ENDED_REASONS or re.search(_ENDED, said, re.I)):
        kind = ENDED
    elif name == "oom_context" or re.search(_OUT_OF_MEMORY, said):
        kind = OUT_OF_MEMORY
    elif context.get("reason") == "NODE_DIED" or re.search("node (has )?died", said):
        kind = NODE_DIED
    else:
        kind = CRASHED
    traceback = raised or "Traceback (most recent" in said
    cause = root_cause_line(lines) if traceback else _first_sentence(said)
    detail = () if kind == ENDED else lines[-12:] if traceback else lines[:12]
    return actor._replace(death_kind=kind, death_cause=common_string(cause), death_detail=detail)


def _first_sentence(said: str) -> str:
    gist = said.partition("Worker exit detail: ")[2] or said
    if "owner has died" in said:
        gist = said
    return re.sub("^The actor is dead because ", "", gist).partition(". ")[0].rstrip(".")[:300]


def waiting_request(actor: Actor, row: Any) -> Optional[Request]:
    if actor.state in (ALIVE, DEAD, "DEPENDENCIES_UNREADY") or actor.pid:
        return None
    resources, in_group = {}, False
    for name, amount in amounts(row.get("required_resources")).items():
        grouped = re.fullmatch(r"(.+?)_group_(\d+_)?[0-9a-f]{36}", name)
        in_group = in_group or bool(grouped)
        if not grouped or grouped.group(1) != "bundle":
            resources[grouped.group(1) if grouped else name] = amount
    return Request(resources, in_group)


def _needs_life(actor: Actor) -> Optional[Tuple[Optional[str], Optional[int]]]:
    """The findings date failures and restarts; Train's shares need a worker's start."""
    failed = actor.state == DEAD and actor.death_kind != ENDED
    running = actor.state != DEAD and (actor.restarts or actor.class_name == TRAIN_WORKER)
    return (actor.state, actor.restarts) if failed or running else None


def indexed(
    actors: Sequence[Actor], requests: Dict[str, Request], total: Optional[int], cut: bool
) -> Actors:
    """In the worker, so that the main thread never walks 10,000 actors."""
    marks = zip(actors, map(_needs_life, actors))
    training = (each for each in actors if each.class_name in (TRAIN_WORKER, TRAIN_CONTROLLER))
    return Actors(
        {actor.id: actor for actor in actors},
        requests,
        total,
        cut,
        {actor.id: mark for actor, mark in marks if mark},
        frozenset(actor.node_id for actor in training if actor.node_id),
        frozenset(actor.class_name for actor in actors),
    )


def fetch_actors(api: Api, *states: str) -> Actors:
    """State by state, since only `=` is applied before Ray's limit."""
    requests: Dict[str, Request] = {}

    def parse(row: Any) -> Optional[Actor]:
        actor = listed_actor(row)
        if actor and actor.state != ALIVE:
            request = waiting_request(actor, row)
            if request:
                requests[actor.id] = request
        return actor

    lists = [api.listing("actors", parse, "&detail=1" + only("state", each)) for each in states]
    rows = [actor for each in lists for actor in each.rows]
    cut = any(each.cut for each in lists)
    return indexed(rows, requests, lists[-1].total, cut)


def actor_lists(value: Callable[[str], Any]) -> List[Actors]:
    """The live ones first: where two lists disagree, that one is the newest."""
    return [actors for actors in map(value, LISTS) if actors]


def pick(ids: Iterable[str], lists: List[Actors]) -> List[Actor]:
    found: Dict[str, Actor] = {}
    for actors in reversed(lists):
        found.update((key, actors.by_id[key]) for key in ids if key in actors.by_id)
    return list(found.values())


def population(known: Known) -> Hashable:
    """Changes when actors come or go."""
    live: Optional[Actors] = known.value(Sources.ACTORS)
    return (len(live.by_id), live.total) if live else None


def has_live(known: Known, class_name: str) -> bool:
    live: Optional[Actors] = known.value(Sources.ACTORS)
    return live is not None and class_name in live.classes


def are_listed(known: Known) -> bool:
    """Whether the lists of actors, and Ray's version, have settled in this round."""
    return bool(known.value(Sources.ACTORS)) and not known.is_out(Sources.VERSION, *LISTS)


def _some_unlisted(known: Known) -> bool:
    """Whether the usual states do not add up to Ray's total."""
    live: Actors = known.value(Sources.ACTORS)
    others: Optional[Actors] = known.value(Sources.OTHER_ACTORS)
    return others is not None and others.total != len(live.by_id) + len(others.by_id)


def assemble_actors(joining: Joining, nodes: Sequence[Node]) -> List[Actor]:
    listed: Dict[str, Actor] = {}
    for each in reversed(actor_lists(joining.value)):
        listed.update(each.by_id)
    held = _held_by_actor(nodes)
    actors = []
    for actor in listed.values():
        yield_to_ui()
        job_id, job = joining.names.of_actor(actor)
        actor = _with_job_and_gpus(actor, job, *held.get(actor.id, _NO_GPUS))
        if job_id != actor.job_id:
            actor = actor._replace(job_id=job_id)
        actors.append(actor)
    return actors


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


def count_states(actors: Sequence[Actor]) -> Dict[str, Optional[int]]:
    return dict(Counter(actor.state or "UNKNOWN" for actor in actors))


LIVE = Route(Sources.ACTORS, lambda known: fetch_actors(known.api, ALIVE))
OTHERS = Route(
    Sources.OTHER_ACTORS,
    lambda known: fetch_actors(known.api, *OTHER_STATES),
    every_s=SLOW_S,
    version=population,
)
RARE = Route(
    Sources.RARE_ACTORS,
    lambda known: fetch_actors(known.api, *_RARE_STATES),
    every_s=SLOW_S,
    ready=are_listed,
    wanted=_some_unlisted,
    version=population,
)
