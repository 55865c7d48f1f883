"""The dashboard's records of actors, cut down to what raytop keeps."""

import re
from typing import Any, Dict, FrozenSet, Hashable, NamedTuple, Optional, Sequence, Tuple

from raytop.model import ALIVE, CRASHED, DEAD, ENDED, NODE_DIED, OUT_OF_MEMORY, Actor
from raytop.sources.fields import (
    amounts,
    common_identifier,
    common_string,
    identifier,
    integer,
    last_lines,
    moment,
    number,
    record,
    root_cause_line,
    string,
)

SUPERVISOR_PREFIX = "_ray_internal_job_actor_"
TRAIN_WORKER, TRAIN_CONTROLLER, TRAIN_STATE = "RayTrainWorker", "TrainController", "TrainStateActor"

_ENDED_REASONS = ("OWNER_DIED", "RAY_KILL", "OUT_OF_SCOPE", "REF_DELETED")
_ENDED = (
    r"ray\.kill|owner has died|references to the actor|INTENDED_(USER|SYSTEM)_EXIT"
    r"|placement group.* (removed|deleted)|job.* (has )?finished|out of scope"
)
_OUT_OF_MEMORY = r"NODE_OUT_OF_MEMORY|low on memory|OutOfMemoryError|CUDA out of memory"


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
    tracks_train: bool


class Life(NamedTuple):
    """What only the heavy route knows of an actor."""

    start_time: Optional[float] = None
    changed_time: Optional[float] = None  # of its state: for a live one, its last restart
    end_time: Optional[float] = None
    restarts: Optional[int] = None


class Stats(NamedTuple):
    cpu_percent: Optional[float]
    mem_bytes: Optional[int]
    method: Optional[str]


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


def actor_life(entry: Dict[str, Any]) -> Life:
    start, change, end = (moment(entry.get(key)) for key in ("startTime", "timestamp", "endTime"))
    return Life(start, change, end, integer(entry.get("numRestarts")))


def process_stats(process: Any) -> Optional[Stats]:
    get = record(process).get
    cpu, rss = number(get("cpuPercent")), integer(record(get("memoryInfo")).get("rss"))
    if cpu is None and rss is None:
        return None
    words = get("cmdline")
    title = string(words[0]) if type(words) is list and words else None
    # Ray names the process `ray::Class.method` while a method runs, and `ray::Class` between.
    method = title.partition(".")[2].rstrip("() ") if title and title.startswith("ray::") else None
    return Stats(cpu, rss, method)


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
        any(actor.class_name == TRAIN_STATE for actor in actors),
    )
