"""From a target to its panes, and to the log that belongs to it."""

from typing import List, Optional, Tuple

from raytop import units
from raytop.tui import keys
from raytop.views import catalog
from raytop.views.details import DETAILS
from raytop.views.sheet import Sheet
from raytop.widgets import line
from raytop.widgets.context import Context, Query, Target, Viewport
from raytop.widgets.line import DIM, KEY, PLAIN, WARN
from raytop.widgets.panes import Pane


def panes(target: Target, context: Context, query: Query, room: Viewport) -> List[Pane]:
    kind, *ids = target
    if kind == "view":
        return catalog.view(ids[0]).page(context, query, room)
    if kind == "help":
        return _help(ids[0], context, room)
    return DETAILS[kind].page(*ids, context, room)


def _help(view: str, context: Context, room: Viewport) -> List[Pane]:
    sheet = Sheet("Help", context, room)

    def entry(name: str, about: str, style: str = PLAIN) -> None:
        for part in line.wrap(about, (room.width or 80) - 18):
            sheet.add([(name.ljust(18), KEY), (part, style)])
            name = ""

    for binding in keys.BINDINGS:
        if binding.help:
            entry(binding.label, binding.help)
    sheet.say("? is unknown, - does not apply; a blank in a graph is a time with no data.", DIM)
    for table in catalog.view(view).tables:
        sheet.section(f"Columns of the {table.name}, as --sort and the filter name them")
        for column in table.valued:
            entry(column.id, column.help or column.title)
    sheet.section("Sources")
    for source in context.unfiltered.sources:
        age = "" if source.age_s is None else f"read {units.duration(source.age_s)} ago"
        said = "; ".join(filter(None, (age, source.error, source.note)))
        entry(source.name, said or "fine", PLAIN if source.ok else WARN)
    return sheet.page()


def log_subject(
    target: Optional[Target], context: Context, of_job: bool
) -> Optional[Tuple[str, str]]:
    kind, *ids = target or ("",)
    if kind == "log":
        kind, *ids = ids
    actor_id = job = None
    if kind == "class":
        job = ids[1]
    elif kind in DETAILS:
        actor_id, job = DETAILS[kind].owner(*ids, context)
    return ("actor", actor_id) if actor_id and not of_job else ("job", job) if job else None
