"""What Enter shows of a job, an actor and a Train run."""

import itertools
from collections import Counter
from typing import List

from raytop import history, units
from raytop.model import ALIVE, DEAD, ENDED, Demand, PlacementGroup, Sources
from raytop.views import actors, gpus, jobs, nodes, train
from raytop.views.machine_details import machine_facts, machine_plots
from raytop.views.sheet import MOST_ROWS, Sheet, gone, when
from raytop.widgets import line
from raytop.widgets.context import Context, GpuRow, Viewport
from raytop.widgets.graphics import FILL, Plot
from raytop.widgets.line import CRIT, DIM, WARN
from raytop.widgets.panes import Pane
from raytop.widgets.table import percent

_MOST_PLOTTED_RANKS, _MOST_PLOTTED_NODES = 8, 4


def _group_text(group: PlacementGroup, context: Context) -> str:
    shapes = Counter((tuple(each.resources.items()), each.node_id) for each in group.bundles)
    parts = [
        f"{n} x ({units.resources(dict(shape))})" + (f" on {context.hostname(at)}" if at else "")
        for (shape, at), n in itertools.islice(shapes.items(), 8)
    ]
    more = [f"{len(shapes) - 8} more"] if len(shapes) > 8 else []
    why = (
        f" ({group.scheduling_state})"
        if group.state != "CREATED" and group.scheduling_state
        else ""
    )
    return f"{group.name or group.id[:8]} {group.state}{why}: {', '.join(parts + more)}"


def _demand_text(demand: Demand) -> str:
    shapes = Counter(map(units.resources, demand.bundles))
    wanted = ", ".join(f"{n} x ({shape})" if n > 1 else shape for shape, n in shapes.items())
    who = f"{demand.amount} {demand.name}" if demand.amount > 1 else demand.name
    how = f", {demand.strategy}" if demand.strategy else " each" * (demand.amount > 1)
    return f"{demand.kind.replace('_', ' ')} {who}: {wanted}{how}"


def _held_by(label: str, context: Context) -> List[GpuRow]:
    found = {
        id(row): row for row in context.gpu_rows for each in row.gpu.owners if each.job == label
    }
    return list(found.values())


def job_page(label: str, context: Context, room: Viewport) -> List[Pane]:
    job, cluster = context.jobs.get(label), context.whole
    if job is None:
        return gone("job", context, room)
    sheet = Sheet(
        f"Job {label}" + (f" ({job.id})" if job.id and job.id != label else ""), context, room
    )
    sheet.say(job.error, CRIT)
    sheet.findings(lambda finding: label in finding.jobs and finding.kind != "job_failed")
    status = f"{job.status}, {units.duration(jobs.run_time(job, context))}"
    code = "" if job.exit_code is None else f", exit code {job.exit_code}"
    sheet.fact("status", status + code, style=jobs.status_style(job, context))
    sheet.fact("entrypoint", job.entrypoint)
    facts = [("started", when(job.start_time, context))]
    facts += [("ended", when(job.end_time, context))] * bool(job.end_time)
    if job.driver_pid:
        host = context.hostname(job.driver_node_id)
        facts.append(("driver", f"pid {job.driver_pid}" + (f" on {host}" if host else "")))
    if job.gpus_held:
        facts.append(
            ("GPUs", f"{units.amount(job.gpus_held)}, {percent(job.gpu_util_percent)} busy")
        )
    sheet.facts(facts)
    for demand in [each for each in cluster.demands if each.job == label][:MOST_ROWS]:
        sheet.fact("waits for", _demand_text(demand), style=WARN)
    for group in [each for each in cluster.placement_groups if each.job == label][:MOST_ROWS]:
        sheet.fact("group", _group_text(group, context))
    for run in cluster.train_runs:
        if run.job == label:
            sheet.fact("Train run", run.name, ("run", train.run_key(run)))
    if not job.active and job.message:
        sheet.section("Ray's message")
        for said in job.message:
            sheet.say(said, DIM)
    members = actors.by_class([actor for actor in cluster.actors if actor.job == label])
    sheet.table(actors.GROUPS._replace(name="actors"), members, ("job", "cpu", "mem"))
    if job.status == "RUNNING":
        key = history.job_key(label)
        sheet.graphs([
            Plot("GPU utilization", context.samples(key, "util"), percent, 100),
            Plot("GPUs held", context.samples(key, "gpus"), units.amount, ramp=FILL),
        ])  # fmt: skip
    held = context.once("held", lambda: _held_by(label, context), label)
    sheet.table(gpus.table_for(context), held)
    return sheet.page()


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
    sheet.findings(lambda finding: finding.actor_id == actor.id and actor.state != DEAD)
    sheet.fact("state", actor.state, style=actors.state_style(actor, context))
    sheet.fact("job", actor.job, ("job", actor.job) if actor.job else None)
    if actor.node_id:
        place = f"{context.hostname(actor.node_id)}, pid {units.whole(actor.pid)}"
        sheet.fact("node", place, ("node", actor.node_id))
    for demand in context.whole.demands if not actor.pid else ():
        if demand.job == actor.job and (demand.name == actor.class_name or demand.kind == "job"):
            sheet.fact("waits for", _demand_text(demand), style=WARN)
    facts = [("started", when(actor.start_time, context))] if actor.pid else []
    facts += [("died", when(actor.end_time, context))] * (actor.state == DEAD)
    facts.append(("restarts", units.whole(actor.restarts)))
    facts += [("restarted", when(actor.restart_time, context))] * bool(actor.restart_time)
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


def run_page(key: str, context: Context, room: Viewport) -> List[Pane]:
    run = next((each for each in context.whole.train_runs if train.run_key(each) == key), None)
    if run is None:
        return gone("run", context, room)
    sheet = Sheet(f"Train run {run.name or units.UNKNOWN}", context, room)
    sheet.findings(lambda finding: finding.kind == "slow_rank" and run.job in finding.jobs)
    sheet.fact("job", run.job, ("job", run.job) if run.job else None)
    sheet.facts([
        ("state", train.state_text(run) or "? (Ray exports it only as it changes)"),
        ("id", run.id or units.UNKNOWN),
        ("group start", train.seconds(run.worker_group_start_s)),
        ("shutdown", train.seconds(run.worker_group_shutdown_s)),
    ])  # fmt: skip
    rows = [train.RankRow(run, rank) for rank in run.ranks]
    sheet.table(train.RANKS._replace(name="train"), rows, ("run",))
    for said in train.remarks([run], context):
        sheet.say(said, DIM)
    plots = [
        Plot(
            f"rank {units.whole(each.rank)} blocked",
            context.samples(history.rank_key(each.actor_id), "blocked"),
            percent,
            100,
            FILL,
        )
        for each in run.ranks[:_MOST_PLOTTED_RANKS]
    ]
    sheet.graphs(plots)
    hosts = train.nodes_of(run.ranks, context)
    sheet.table(train.NODES._replace(name="train"), hosts)
    for node in hosts[:_MOST_PLOTTED_NODES]:
        sheet.section(f"Node {node.hostname}")
        sheet.say(line.plain(nodes.trouble(node, context)), WARN)
        sheet.facts(machine_facts(node))
        sheet.graphs(machine_plots(node, context))
    return sheet.page()
