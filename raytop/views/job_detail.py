"""What Enter shows of a job."""

import itertools
from collections import Counter
from typing import List

from raytop import history, units
from raytop.model import Demand, PlacementGroup
from raytop.views import actors, gpus, jobs, train
from raytop.views.sheet import MOST_ROWS, Sheet, gone, when
from raytop.widgets.context import Context, GpuRow, Viewport
from raytop.widgets.graphics import FILL, Plot
from raytop.widgets.line import CRIT, DIM, WARN
from raytop.widgets.panes import Pane
from raytop.widgets.table import percent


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


def demand_text(demand: Demand) -> str:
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
        sheet.fact("waits for", demand_text(demand), style=WARN)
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
