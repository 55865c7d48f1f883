"""Actors: reads their rows, why they died included, and fetches the list of the live ones."""

import functools
import re
from collections import defaultdict
from typing import (
    Any,
    DefaultDict,
    Dict,
    FrozenSet,
    Hashable,
    Iterable,
    List,
    NamedTuple,
    Optional,
    Tuple,
)

from raytop.logs.cause import cause_in
from raytop.model import ALIVE, CRASHED, DEAD, ENDED, NODE_DIED, OUT_OF_MEMORY, Actor, Sources
from raytop.polling.poller import Key
from raytop.sources.ray.api import Api, Listing, only
from raytop.sources.ray.fields import (
    amounts,
    common_identifier,
    common_string,
    identifier,
    integer,
    last_lines,
    record,
    string,
    strings,
)
from raytop.sources.ray.job_names import submission_of
from raytop.sources.ray.route import OLDEST_S, SLOW_S, Context, FetchContext, Route

TRAIN_WORKER, TRAIN_CONTROLLER, TRAIN_STATE = "RayTrainWorker", "TrainController", "TrainStateActor"
SERVE_CONTROLLER, PENDING = "ServeController", "PENDING_CREATION"
# The actors that Ray and its libraries run for themselves.
INTERNAL = frozenset((
    "JobSupervisor", "_StatsActor", "ActorLocationTracker", "AutoscalingRequester",
    "_AutoscalingRequester", "_AutoscalingCoordinatorActor", "SplitCoordinator", "DatasetManager",
    TRAIN_CONTROLLER, TRAIN_STATE, "SynchronizationActor", "PlacementGroupCleaner",
    "PreemptionWatcher", SERVE_CONTROLLER, "ProxyActor", "_QueueActor",
))  # fmt: skip

_GROUP_ID_DIGITS = 36
_MANY_ALIVE = 1000
_ENDED_REASONS = ("OWNER_DIED", "RAY_KILL", "OUT_OF_SCOPE", "REF_DELETED")
_ENDED = (
    r"ray\.kill|owner has died|references to the actor|INTENDED_(USER|SYSTEM)_EXIT|out of scope"
    r"|placement group( \S+){0,3} (removed|deleted)|\bjob( \S+){0,2} finished"
)
_OUT_OF_MEMORY = r"NODE_OUT_OF_MEMORY|low on memory|OutOfMemoryError|CUDA out of memory"


class Actors(NamedTuple):
    by_id: Dict[str, Actor]
    living: Dict[str, Actor]  # in any state but dead
    dead: Dict[str, Actor]
    selectors: Dict[str, Dict[str, str]]  # the label selectors of those that wait to be placed
    total: Optional[int]  # in every state
    cut: bool  # actors that matter may be missing
    dated: Dict[str, Hashable]  # state and restarts, of those whose dates are needed
    train_nodes: FrozenSet[str]  # of Train's workers
    controller_nodes: FrozenSet[str]
    classes: FrozenSet[Optional[str]]
    without_gpus: Dict[Optional[str], List[Actor]]  # by node id
    job_ids: FrozenSet[str]  # of the living, and of those that failed or died lately
    supervisors: Dict[str, Optional[str]]  # their states by submission id, likewise
    listed_at: float = 0.0  # on the steady clock
    # Of the list that has the dead.
    unlisted: int = 0  # dead actors that Ray's limit left out
    unknown_job_count: int = 0  # rises when actors came and went that belong to no known job


ACTORS: Key[Actors] = Key(Sources.ACTORS)  # the live ones
OTHER_ACTORS: Key[Actors] = Key(Sources.OTHER_ACTORS)  # the pending and the dead
RARE_ACTORS: Key[Actors] = Key(Sources.RARE_ACTORS)
LISTS = (ACTORS, RARE_ACTORS, OTHER_ACTORS)


def listed_actor(row: Any, earlier: Optional[Dict[str, Actor]] = None) -> Optional[Actor]:
    """One that has not changed is taken from `earlier`."""
    get = record(row).get
    actor_id, state, name = get("actor_id"), get("state"), get("name") or get("repr_name")
    restarts = integer(get("num_restarts"))
    last = earlier.get(actor_id) if earlier and type(actor_id) is str else None
    if last and last.state == state == DEAD:
        return last
    if last and (last.state, last.restarts, last.pid, last.name) == (
        state, restarts, get("pid"), name or None,
    ):  # fmt: skip
        return last
    actor_id = identifier(actor_id)
    if not actor_id:
        return None
    actor = Actor(
        actor_id,
        common_string(get("class_name")),
        string(name),
        common_string(state),
        common_identifier(get("job_id")),
        common_identifier(get("node_id")),
        integer(get("pid")) or None,
        restarts,
    )
    if actor.class_name in INTERNAL:
        actor = actor._replace(internal=True)
    if actor.state == DEAD:
        return with_death(actor, record(get("death_cause")))
    required = get("required_resources")
    if type(required) is not dict:
        return actor
    resources, group_id = _resources(required)
    return actor._replace(resources=resources, placement_group_id=group_id)


def _resources(required: Dict[str, Any]) -> Tuple[Dict[str, float], Optional[str]]:
    """With the placement group's id. In one, Ray names each resource NAME_group_[INDEX_]ID."""
    resources, group_id = {}, None
    for name, amount in required.items():
        plain, grouped, rest = name.rpartition("_group_")
        if grouped and len(rest) >= _GROUP_ID_DIGITS:
            name, group_id = plain, rest[-_GROUP_ID_DIGITS:]
        if name != "bundle" and type(amount) in (int, float):
            resources[name] = amount
    return _shared(tuple(resources.items())), common_identifier(group_id)


@functools.lru_cache(maxsize=256)
def _shared(resources: Tuple[Tuple[str, float], ...]) -> Dict[str, float]:
    """Thousands of actors ask for the same."""
    return amounts(dict(resources))


def is_waiting(actor: Actor) -> bool:
    """Whether it waits for a node."""
    return actor.state not in (ALIVE, DEAD, "DEPENDENCIES_UNREADY") and not actor.pid


def _needs_life(actor: Actor) -> bool:
    """The findings date failures and restarts; Train's shares need a worker's start."""
    if actor.state == DEAD:
        return actor.death_kind != ENDED
    return bool(actor.restarts) or actor.class_name == TRAIN_WORKER


def indexed(
    living: Dict[str, Actor],
    dead: Dict[str, Actor],
    selectors: Dict[str, Dict[str, str]],
    total: Optional[int],
    cut: bool,
) -> Actors:
    """In the worker, so that the main thread never walks 10,000 actors."""
    notable = [actor for actor in dead.values() if actor.death_kind != ENDED or actor.end_time]
    notable += living.values()
    without_gpus: DefaultDict[Optional[str], List[Actor]] = defaultdict(list)
    job_ids, supervisors = set(), {}
    for actor in notable:
        submission_id = submission_of(actor)
        if submission_id:
            supervisors[submission_id] = actor.state
        elif actor.job_id:
            job_ids.add(actor.job_id)
            if actor.state == ALIVE and "GPU" not in (actor.resources or ()):
                without_gpus[actor.node_id].append(actor)

    def nodes_of(class_name: str) -> FrozenSet[str]:
        return frozenset(a.node_id for a in notable if a.class_name == class_name and a.node_id)

    return Actors(
        {**living, **dead} if dead else living,
        living,
        dead,
        selectors,
        total,
        cut,
        {actor.id: (actor.state, actor.restarts) for actor in notable if _needs_life(actor)},
        nodes_of(TRAIN_WORKER),
        nodes_of(TRAIN_CONTROLLER),
        frozenset(actor.class_name for actor in notable),
        dict(without_gpus),
        frozenset(job_ids),
        supervisors,
    )


def list_actors(
    api: Api,
    filters: str,
    earlier: Dict[str, Actor],
    selectors: Optional[Dict[str, Dict[str, str]]] = None,
) -> Listing:
    """Only `=` on the state, the job or the actor is applied before Ray's limit."""

    def parse(row: Any) -> Optional[Actor]:
        actor = listed_actor(row, earlier)
        # With a fallback, a selector that no node meets holds nothing up.
        if selectors is not None and actor and not row.get("fallback_strategy"):
            selector = strings(row.get("label_selector"))
            if selector:
                selectors[actor.id] = selector
        return actor

    return api.listing("actors", parse, "&detail=1" + filters)


def _fetch_live(context: FetchContext) -> Actors:
    """A long list is read again when its counts change, and slowly for the sake of restarts."""
    api, filters = context.api, only("state", ALIVE)
    last = context.value(ACTORS)
    now = api.clock.steady()
    may_stand = last and len(last.living) > _MANY_ALIVE and now - last.listed_at < SLOW_S
    if last and may_stand and api.counts("actors", filters) == (len(last.living), last.total):
        return last
    listing = list_actors(api, filters, last.living if last else {})
    living = {actor.id: actor for actor in listing.rows}
    if last and (living, listing.total, listing.cut) == (last.living, last.total, last.cut):
        return last._replace(listed_at=now)
    return indexed(living, {}, {}, listing.total, listing.cut)._replace(listed_at=now)


def actor_lists(context: Context) -> List[Actors]:
    """The live ones first: where two lists disagree, that one is the newest."""
    return [actors for actors in map(context.value, LISTS) if actors]


def pick(ids: Iterable[str], lists: List[Actors]) -> List[Actor]:
    found: Dict[str, Actor] = {}
    for actors in reversed(lists):
        found.update((key, actors.by_id[key]) for key in ids if key in actors.by_id)
    return list(found.values())


def population(context: FetchContext) -> Hashable:
    """Changes when actors come or go."""
    live = context.value(ACTORS)
    return (len(live.by_id), live.total) if live else None


def has_live(context: Context, class_name: str) -> bool:
    live = context.value(ACTORS)
    return live is not None and class_name in live.classes


LIVE = Route(ACTORS, _fetch_live, oldest_s=OLDEST_S)


def with_death(actor: Actor, contexts: Dict[str, Any]) -> Actor:
    if not contexts:
        return actor
    name = next(iter(contexts))
    context = record(contexts, name)
    raised = context.get("formatted_exception_string")
    lines = last_lines(raised or context.get("error_message"), 200)
    said = " ".join(lines)
    quotes_a_log = raised or name == "runtime_env_failed_context"
    by_reason = context.get("reason") in _ENDED_REASONS
    if not quotes_a_log and (by_reason or re.search(_ENDED, _own_words(lines), re.I)):
        kind = ENDED
    elif name == "oom_context" or re.search(_OUT_OF_MEMORY, said):
        kind = OUT_OF_MEMORY
    elif context.get("reason") == "NODE_DIED" or re.search("node (has )?died", said):
        kind = NODE_DIED
    else:
        kind = CRASHED
    traceback = raised or "Traceback (most recent" in said
    cause = _raised(lines) if traceback else _first_sentence(said)
    detail = () if kind == ENDED else lines[-12:] if traceback else lines[:12]
    return actor._replace(death_kind=kind, death_cause=common_string(cause), death_detail=detail)


def _first_sentence(said: str) -> str:
    gist = said.partition("Worker exit detail: ")[2] or said
    if "owner has died" in said:
        gist = said
    return re.sub("^The actor is dead because ", "", gist).partition(". ")[0].rstrip(".")[:300]


def _own_words(lines: Tuple[str, ...]) -> str:
    """Ray's sentences, without the traceback or the log that may follow them."""
    return " ".join(lines[:3]).partition("Traceback (most recent")[0]


def _raised(lines: Tuple[str, ...]) -> Optional[str]:
    return cause_in("\n".join(lines)).line or next(reversed(lines), None)
