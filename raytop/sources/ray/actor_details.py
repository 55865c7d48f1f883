"""Actors' dates and process statistics, from the dashboard's heavy route."""

import time
from typing import Any, Dict, Hashable, Iterable, List, NamedTuple, Optional, Set, Tuple

from raytop.errors import Problem
from raytop.model import ALIVE, DEAD, STALE_S, Actor, Sources
from raytop.polling.poller import NOTHING
from raytop.sources.ray.actors import LISTS, Actors, actor_lists, are_listed, pick
from raytop.sources.ray.api import HONOURS_IDS, IDS_PER_REQUEST, Api
from raytop.sources.ray.fields import identifier, integer, moment, number, record, records, string
from raytop.sources.ray.jobs import old_job_ids
from raytop.sources.ray.route import SLOW_S, FetchContext, JoinContext, Route

_FEW_ACTORS = 2000
_MOST_NODE_DETAILS = 32
_NO_STATS = (
    "Ray gives no process statistics for it. It has none on Windows, and none in an actor's "
    "first seconds."
)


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


class Details(NamedTuple):
    asked: Set[str]
    lives: Dict[str, Life]
    stats: Dict[str, Stats]


class Times(NamedTuple):
    lives: Dict[str, Life]
    asked: Dict[str, Hashable]  # each actor's state and restarts when it was asked about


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


def fetch_details(api: Api, ids: Optional[Iterable[str]]) -> Details:
    """The heavy route, for these actors or for all. Old Ray sends all anyway."""
    wanted = sorted(ids or ())
    details = Details(set(wanted), {}, {})

    def take(entry: Any) -> None:
        actor_id = identifier(record(entry).get("actorId"))
        if actor_id:
            details.lives[actor_id] = actor_life(entry)
            stats = process_stats(entry.get("processStats"))
            if stats:
                details.stats[actor_id] = stats

    queries = [
        "&ids=" + ",".join(wanted[start : start + IDS_PER_REQUEST])
        for start in range(0, len(wanted), IDS_PER_REQUEST)
    ]
    if ids is None or len(wanted) > _FEW_ACTORS or api.release < HONOURS_IDS:
        queries = [""]
    for path in api.refilled([f"/logical/actors?nocache=1{query}" for query in queries]):
        api.each(path, r'"actors":\s*\{', take)
    return details


def _with_stats(api: Api, actors: List[Actor]) -> Details:
    """Old Ray has process statistics only in each node's own detail."""
    details = fetch_details(api, (actor.id for actor in actors))
    lacking = [a for a in actors if a.state == ALIVE and a.node_id and a.id not in details.stats]
    node_ids = sorted({str(actor.node_id) for actor in lacking})[:_MOST_NODE_DETAILS]
    paths = api.refilled([f"/nodes/{node_id}?nocache=1" for node_id in node_ids])
    workers: Dict[Tuple[Optional[str], Optional[int]], Optional[Stats]] = {}
    for node_id, path in zip(node_ids, paths):
        try:
            detail = record(api.decoded(path), "data", "detail")
        except Problem:
            break
        for worker in records(detail.get("workers")):
            workers[node_id, integer(worker.get("pid"))] = process_stats(worker)
    for actor in lacking:
        stats = workers.get((actor.node_id, actor.pid))
        if stats:
            details.stats[actor.id] = stats
    return details


def _more_times(api: Api, last: Times, dated: Dict[str, Hashable]) -> Times:
    """A death has one date, so each is asked for once; the newest jobs' come first."""
    give_up = time.monotonic() + api.client.timeout_s / 2
    asked = {key: mark for key, mark in last.asked.items() if dated.get(key) == mark}
    lives = {key: life for key, life in last.lives.items() if key in asked}
    missing = sorted(dated.keys() - asked.keys(), key=_job_order)
    while missing:
        count = IDS_PER_REQUEST if api.release >= HONOURS_IDS else len(missing)
        missing, batch = missing[:-count], missing[-count:]
        lives.update(fetch_details(api, batch).lives)
        asked.update((key, dated[key]) for key in batch)
        if time.monotonic() > give_up:
            break
    return Times(lives, asked)


def _job_order(actor_id: str) -> List[str]:
    """An actor's id ends with its job's, which is a little-endian count."""
    return [actor_id[start : start + 2] for start in (30, 28, 26, 24)]


def _to_date(context: FetchContext) -> Dict[str, Hashable]:
    """All but the deaths in jobs that ended before --since; of those, only the latest."""

    def merged() -> Dict[str, Hashable]:
        lists = reversed(actor_lists(context.value))
        dated = {key: mark for each in lists for key, mark in each.dated.items()}
        if len(dated) > IDS_PER_REQUEST:
            live: Optional[Actors] = context.value(Sources.ACTORS)
            old_ids = old_job_ids(context) - (live.job_ids if live else frozenset())
            old = sorted((key for key in dated if key[24:] in old_ids), key=_job_order)
            for key in old[:-IDS_PER_REQUEST]:
                del dated[key]
        return dated

    return context.derived("to date", (*LISTS, Sources.JOBS), merged)


def _can_date(context: FetchContext) -> bool:
    if not are_listed(context) or _lists_lack_restarts(context):
        return False
    # Among many deaths, the list of jobs tells which ones matter.
    waits = context.is_out(Sources.JOBS) and not context.value(Sources.JOBS)
    return _lacks_times(context) and not (waits and len(_to_date(context)) > IDS_PER_REQUEST)


def _lists_lack_restarts(context: FetchContext) -> bool:
    """Old Ray has restarts only in the heavy route."""
    listed = (actor for each in actor_lists(context.value) for actor in each.by_id.values())
    sample = next(listed, None)
    return sample is not None and sample.restarts is None


def _lacks_times(context: FetchContext) -> bool:
    times: Times = context.value(Sources.ACTOR_TIMES) or Times({}, {})
    return not _to_date(context) or _to_date(context) != times.asked


def _fetch_times(context: FetchContext) -> Times:
    return _more_times(
        context.api, context.value(Sources.ACTOR_TIMES) or Times({}, {}), _to_date(context)
    )


def _fetch_all_times(context: FetchContext) -> Times:
    dated = _to_date(context)
    return Times(fetch_details(context.api, None).lives, dated)


def _fetch_stats(context: FetchContext) -> Details:
    return _with_stats(context.api, pick(context.on_demand.actor_ids, actor_lists(context.value)))


def with_details(actors: List[Actor], context: JoinContext) -> List[Actor]:
    times: Optional[Times] = context.value(Sources.ACTOR_TIMES)
    measured = context.state.get(Sources.ACTOR_STATS, NOTHING)
    details: Details = measured.value or Details(set(), {}, {})
    if measured.time is not None and context.now - measured.time > STALE_S:
        details = details._replace(asked=set(), stats={})
    lives = {**(times.lives if times else {}), **details.lives}

    def detailed(actor: Actor) -> Actor:
        if actor.id in lives:
            actor = actor._replace(**_dates(actor, lives[actor.id], context.skew_s))
        if actor.id in details.asked and actor.state == ALIVE:
            stats = details.stats.get(actor.id)
            actor = actor._replace(**stats._asdict()) if stats else actor._replace(note=_NO_STATS)
        return actor

    wanted = details.asked.union(lives)
    if not wanted:
        return actors
    return [detailed(actor) if actor.id in wanted else actor for actor in actors]


def _dates(actor: Actor, life: Life, skew_s: float) -> Dict[str, Any]:
    restarts = life.restarts if actor.restarts is None else actor.restarts
    dates = {
        "start_time": life.start_time,
        "restart_time": life.changed_time if restarts and actor.state != DEAD else None,
        "end_time": (life.end_time or life.changed_time) if actor.state == DEAD else None,
    }
    return {"restarts": restarts, **{key: at - skew_s for key, at in dates.items() if at}}


TIMES = Route(Sources.ACTOR_TIMES, _fetch_times, ready=_can_date, wanted=_to_date)
OLD_RAY_TIMES = Route(
    Sources.ACTOR_TIMES,
    _fetch_all_times,
    every_s=SLOW_S,
    ready=lambda context: are_listed(context) and _lists_lack_restarts(context),
    version=lambda context: len(_to_date(context)),
)
STATS = Route(
    Sources.ACTOR_STATS,
    _fetch_stats,
    ready=are_listed,
    wanted=lambda context: context.on_demand.actor_ids,
    version=lambda context: context.on_demand.actor_ids,
    pool="demand",
)
