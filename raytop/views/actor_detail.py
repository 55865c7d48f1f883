"""What Enter shows of an actor."""

from typing import List

from raytop import units
from raytop.model import ALIVE, DEAD, ENDED, Sources
from raytop.views import actors, gpus
from raytop.views.job_detail import demand_text
from raytop.views.sheet import Sheet, gone, when
from raytop.widgets.context import Context, Viewport
from raytop.widgets.line import CRIT, DIM, WARN
from raytop.widgets.panes import Pane


def actor_page(actor_id: str, context: Context, room: Viewport) -> List[Pane]:
    actor = context.actors.get(actor_id)
    if actor is None:
        return gone("actor", context, room)
    sheet = Sheet(
        f"Actor {actor.label}" + (f" ({actor.class_name})" if actor.name else ""), context, room
    )
    if actor.state == DEAD:
        sheet.say(
            actor.death_cause or "Ray gives no cause.", DIM if actor.death_kind == ENDED else CRIT
        )
    if actor.cause:
        if actor.cause.frame:
            sheet.fact("in", actor.cause.frame)
        if actor.cause.gpu and not actor.gpus:
            sheet.fact("held", actor.cause.gpu)
        sheet.say(actor.cause.note and f"Note: {actor.cause.note}.", WARN)
    sheet.findings(lambda finding: finding.actor_id == actor.id and actor.state != DEAD)
    sheet.fact("state", actor.state, style=actors.state_style(actor, context))
    job = next((job for job in context.cluster.jobs if job.label == actor.job), None)
    sheet.fact("job", job.title if job else actor.job, ("job", actor.job) if actor.job else None)
    if actor.rank is not None:
        sheet.fact("rank", str(actor.rank))
    if actor.node_id:
        place = f"{context.hostname(actor.node_id)}, pid {units.whole(actor.pid)}"
        sheet.fact("node", place, ("node", actor.node_id))
    for demand in context.unfiltered.demands:
        is_its_own = demand.name == actor.class_name or demand.kind == "job"
        if not actor.pid and demand.job == actor.job and is_its_own:
            sheet.fact("waits for", demand_text(demand), style=WARN)
    facts = [("started", when(actor.start_time, context))] if actor.pid else []
    if actor.state == DEAD:
        facts.append(("died", when(actor.end_time, context)))
    facts.append(("restarts", units.whole(actor.restarts)))
    if actor.restart_time:
        facts.append(("restarted", when(actor.restart_time, context)))
    if actor.state == ALIVE:
        shown = (
            ("running", "method"),
            ("CPU", "cpu"),
            ("RAM", "mem"),
            ("GPU", "util"),
            ("GRAM", "gram"),
        )
        columns = {column.id: column for column in actors.COLUMNS}
        facts += [(label, columns[name].cell(actor, context)) for label, name in shown]
    sheet.facts(facts)
    sheet.fact("id", actor.id)
    unrecorded = context.recorded and actor.state == ALIVE and actor.cpu_percent is None
    error = context.error_of(Sources.ACTOR_STATS) if actor.state == ALIVE else None
    sheet.say(
        actor.note or ("Its CPU, RAM and method were not recorded." if unrecorded else error), WARN
    )
    sheet.table(gpus.table_for(context), context.gpus_named(actor.node_id, actor.gpus))
    if actor.death_detail:
        sheet.section("Ray's message")
        for said in actor.death_detail:
            sheet.say(said, DIM)
    return sheet.page()
