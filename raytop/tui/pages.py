"""From a target to its panes, and to the log that belongs to it."""

from typing import Callable, Dict, List, Optional, Tuple

from raytop import units
from raytop.tui import keys
from raytop.views import actor_detail, catalog, job_detail, machine_details, run_detail
from raytop.views.sheet import Sheet
from raytop.widgets import line
from raytop.widgets.context import Context, Query, Target, Viewport
from raytop.widgets.line import DIM, KEY, PLAIN, WARN
from raytop.widgets.panes import Pane

_DETAILS: Dict[str, Callable[..., List[Pane]]] = {
    "node": machine_details.node_page,
    "gpu": machine_details.gpu_page,
    "job": job_detail.job_page,
    "actor": actor_detail.actor_page,
    "run": run_detail.run_page,
}


def panes(target: Target, context: Context, query: Query, room: Viewport) -> List[Pane]:
    kind, *ids = target
    if kind == "view":
        return catalog.VIEWS[ids[0]].page(context, query, room)
    if kind == "help":
        return _help(ids[0], context, room)
    return _DETAILS[kind](*ids, context, room)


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
    for table in (catalog.VIEWS[view].table, *catalog.VIEWS[view].others):
        sheet.section(f"Columns of the {table.name}, as --sort and the filter name them")
        for column in table.valued:
            entry(column.id, column.help or column.title)
    sheet.section("Sources")
    for source in context.whole.sources:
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
    if kind == "job":
        job = ids[0]
    elif kind == "class":
        job = ids[1]
    elif kind == "actor" and ids[0] in context.actors:
        actor_id, job = ids[0], context.actors[ids[0]].job
    elif kind == "run":
        job = next(
            (
                run.job
                for run in context.whole.train_runs
                if ids[0] in (run.id, f"job {run.job_id}")
            ),
            None,
        )
    elif kind == "gpu":
        row = machine_details.find_gpu(ids[0], ids[1], context)
        if row and row.gpu.owners:
            actor_id, job = row.gpu.owners[0].actor_id, row.gpu.owners[0].job
    return ("actor", actor_id) if actor_id and not of_job else ("job", job) if job else None
