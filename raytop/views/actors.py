"""A row for each actor, or for each class of them."""

import re
from collections import Counter
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

from raytop import units
from raytop.model import ALIVE, DEAD, ENDED, Actor, Sources
from raytop.views import jobs
from raytop.views.view import View, has_ray
from raytop.widgets.context import Context, Query, Target, Viewport
from raytop.widgets.filter import terms
from raytop.widgets.line import CRIT, DIM, GOOD, PLAIN, WARN
from raytop.widgets.panes import Pane, TablePane, notes
from raytop.widgets.table import (
    HIDDEN,
    NONE,
    Column,
    Getter,
    Table,
    job_title,
    mean,
    number,
    percent,
    source_age,
    total,
)

_SUPERVISOR = "_ray_internal_job_actor_"
# These work on a thread or an event loop of their own, where Ray names no method.
_OUTSIDE_METHODS = {"RayTrainWorker": "train loop", "ServeReplica": "serve loop"}


def short_name(actor: Actor) -> str:
    return (actor.name or NONE).replace(_SUPERVISOR, "job:")


def _shown_name(actor: Actor, _context: Context) -> str:
    """A replica of Serve is named SERVE_REPLICA::APP#DEPLOYMENT#ID."""
    _, is_replica, rest = (actor.name or "").partition("SERVE_REPLICA::")
    return rest.replace("#", "/", rest.count("#") > 1) if is_replica else short_name(actor)


def state_style(actor: Actor, _context: Context) -> str:
    if actor.state == DEAD:
        return DIM if actor.death_kind == ENDED else CRIT
    return GOOD if actor.state == ALIVE else WARN


def _alive(get: Callable[[Actor], Any]) -> Getter:
    return lambda actor, _context: get(actor) if actor.state == ALIVE else NONE


def _on_gpus(get: Callable[[Actor], Any]) -> Getter:
    return _alive(lambda actor: get(actor) if actor.gpus else NONE)


def _placed(actor: Actor, value: Any) -> Any:
    return value if value is not None or actor.state == ALIVE else NONE


def _age(actor: Actor, context: Context) -> Any:
    if actor.state not in (ALIVE, DEAD):
        return NONE
    return context.age(actor.end_time if actor.state == DEAD else actor.start_time)


def _place(actor: Actor) -> Tuple[Any, ...]:
    """The living first, those on GPUs before the rest; then failures, before what only waits."""
    failed = actor.state == DEAD and actor.death_kind != ENDED
    tier = 0 if actor.state == ALIVE else 1 if failed else 3 if actor.state == DEAD else 2
    name = actor.name or ""
    return (
        tier,
        not actor.gpus,
        actor.job or "",
        actor.class_name or "",
        len(name),
        name,
        actor.id,
    )


def _doing_style(actor: Actor, context: Context) -> str:
    return state_style(actor, context) if actor.state == DEAD else PLAIN


def _doing(actor: Actor, _context: Context) -> Optional[str]:
    if actor.state == DEAD:
        return actor.death_cause
    if actor.state != ALIVE:
        return NONE
    between = _OUTSIDE_METHODS.get((actor.class_name or "").partition(":")[0], "idle")
    return between if actor.method == "" else actor.method


# fmt: off
COLUMNS = (
    Column("class", "CLASS", "its class", lambda actor, _: actor.class_name, min_width=12,
           max_width=30),
    Column("name", "NAME", "its name", lambda actor, _: short_name(actor), min_width=9,
           max_width=30, text=_shown_name),
    Column("state", "STATE", "as Ray has it", lambda actor, _: actor.state,
           lambda state: jobs.state_word(state).upper(), style=state_style),
    Column("job", "JOB", "its job", lambda actor, _: actor.job, drop=3, min_width=6, max_width=24,
           text=job_title, alias="owner"),
    Column("node", "NODE", "its host",
           lambda actor, context: _placed(actor, context.hostname(actor.node_id)), drop=2,
           min_width=12,
           max_width=24),
    Column("pid", "PID", "its process", lambda actor, _: _placed(actor, actor.pid), drop=6),
    number("restarts", "RST", "restarts", lambda actor, _: actor.restarts, str, drop=5,
           style=lambda actor, _: WARN if actor.restarts else DIM),
    number("age", "AGE", "since it started, or since it died", _age, units.duration,
           unit="s", drop=4, on_demand=True),
    number("cpu", "CPU", "its process's; 100% is one core", _alive(lambda actor: actor.cpu_percent),
           percent, unit="percent", on_demand=True),
    number("mem", "RAM", "its resident memory", _alive(lambda actor: actor.mem_bytes), units.size,
           unit="bytes", on_demand=True),
    number("util", "GPU", "utilization of its GPUs", _on_gpus(lambda actor: actor.gpu_util_percent),
           percent, unit="percent"),
    number("gram", "GRAM", "its own GPU memory", _on_gpus(lambda actor: actor.gpu_mem_bytes),
           units.size, unit="bytes"),
    Column("gpus", "GPUS", "the GPUs that it holds", lambda actor, _: ",".join(actor.gpus),
           drop=7, min_width=12, max_width=24),
    Column("method", "METHOD/CAUSE", "the method that it runs, or why it died", _doing, drop=1,
           min_width=12, on_demand=True,
           style=_doing_style),
    Column("cause", "", "why it died", lambda actor, _: actor.death_cause or NONE, drop=HIDDEN),
    source_age(Sources.ACTORS),
    Column("id", "", "Ray's id for it", lambda actor, _: actor.id, drop=HIDDEN),
)
# fmt: on
TABLE = Table(
    "actors",
    COLUMNS,
    lambda context: sorted(context.cluster.actors, key=_place),
    key=lambda actor: actor.id,
    target=lambda actor: ("actor", actor.id),
)


class Group(NamedTuple):
    class_name: Optional[str]
    job: Optional[str]
    actors: List[Actor]

    @property
    def alive(self) -> List[Actor]:
        return [actor for actor in self.actors if actor.state == ALIVE]


def by_class(actors: Sequence[Actor]) -> List[Group]:
    groups: Dict[Tuple[Optional[str], Optional[str]], List[Actor]] = {}
    for actor in actors:
        groups.setdefault((actor.class_name, actor.job), []).append(actor)
    return [Group(*key, members) for key, members in groups.items()]


def _members(group: Group) -> Target:
    """The actors view, filtered to the group. A `?` stands for what a filter cannot spell."""
    wanted = [
        f"{name}={re.sub('[ |<>=!]', '?', value)}"
        for name, value in (("class", group.class_name), ("job", group.job))
        if value
    ]
    return ("view", "actors", " ".join(wanted), group.job or "")


def _over(combine: Callable[[Any], Any], field: str, holding_gpus: bool = False) -> Getter:
    def get(group: Group, _context: Context) -> Any:
        members = [actor for actor in group.alive if actor.gpus or not holding_gpus]
        return combine([getattr(actor, field) for actor in members]) if members else NONE

    return get


# fmt: off
GROUP_COLUMNS = (
    Column("class", "CLASS", "their class", lambda group, _: group.class_name, min_width=16,
           max_width=40),
    Column("job", "JOB", "their job", lambda group, _: group.job, min_width=8, max_width=32,
           text=job_title),
    number("count", "COUNT", "how many", lambda group, _: len(group.actors), str),
    number("restarts", "RST", "restarts",
           lambda group, _: total([each.restarts for each in group.actors]), units.whole, drop=2),
    number("cpu", "CPU", "their sum", _over(total, "cpu_percent"), percent, unit="percent", drop=1),
    number("mem", "RAM", "their sum", _over(total, "mem_bytes"), units.size, unit="bytes", drop=1),
    number("util", "GPU", "their mean", _over(mean, "gpu_util_percent", True), percent,
           unit="percent"),
    number("gram", "GRAM", "their sum", _over(total, "gpu_mem_bytes", True), units.size,
           unit="bytes"),
    Column("state", "STATE", "how many in each",
           lambda group, _: jobs.counts_text(Counter(each.state or "?" for each in group.actors)),
           min_width=12),
)
# fmt: on
GROUPS = Table(
    "actor classes",
    GROUP_COLUMNS,
    lambda context: by_class(context.cluster.actors),
    key=lambda group: group[:2],
    target=_members,
)


def needs_every_actor(query: Query) -> bool:
    """Sorting or filtering on a statistic needs it for the rows that are not shown too."""
    columns = map(TABLE.column, (query.sort, *(term.column for term in terms(query.filter))))
    return any(column and column.on_demand for column in columns)


def _limits(context: Context) -> List[str]:
    cluster = context.cluster
    said = [
        f"{source.name}: {source.error or source.note}"
        for source in context.unfiltered.sources
        if source.name in (Sources.ACTORS, Sources.OTHER_ACTORS, Sources.ACTOR_STATS)
        and (source.note or source.failing_s is not None)
    ]
    if cluster.actors_omitted:
        said.append(f"{cluster.actors_omitted:,} more actors were not recorded.")
    if context.recorded and all(actor.cpu_percent is None for actor in cluster.actors):
        said.append("The actors' CPU, RAM and methods were not recorded.")
    return said


def page(context: Context, query: Query, room: Viewport) -> List[Pane]:
    empty = jobs.nothing(context, "actors", Sources.ACTORS)
    if query.grouped:
        matching = TABLE.select(context, Query(query.filter))
        rows = GROUPS.ordered(by_class(matching), context, query)
        pane = TablePane("Actors by class", GROUPS, context, query, room.width, rows, empty)
    else:
        pane = TablePane("Actors", TABLE, context, query, room.width, empty=empty)
    return [pane, notes(_limits(context), room, WARN)]


VIEW = View("actors", page, TABLE, field="actors", log_kind="actor", has_tab=has_ray)
