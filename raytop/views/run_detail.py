"""What Enter shows of a Train run."""

from typing import List

from raytop import history, units
from raytop.views import nodes, train
from raytop.views.machine_details import machine_facts, machine_plots
from raytop.views.sheet import Sheet, gone
from raytop.widgets import line
from raytop.widgets.context import Context, Viewport
from raytop.widgets.graphics import FILL, Plot
from raytop.widgets.line import DIM, WARN
from raytop.widgets.panes import Pane
from raytop.widgets.table import percent

_MOST_PLOTTED_RANKS, _MOST_PLOTTED_NODES = 8, 4


def run_page(key: str, context: Context, room: Viewport) -> List[Pane]:
    run = next((each for each in context.unfiltered.train_runs if train.run_key(each) == key), None)
    if run is None:
        return gone("run", context, room)
    sheet = Sheet(f"Train run {run.name or units.UNKNOWN}", context, room)
    sheet.findings(lambda finding: finding.kind == "slow_rank" and run.job in finding.jobs)
    sheet.fact("job", context.job_title(run.job), ("job", run.job) if run.job else None)
    sheet.facts([
        ("state", train.state_text(run) or "? (Ray exports it only as it changes)"),
        ("id", run.id or units.UNKNOWN),
        ("startup", train.seconds(run.worker_group_start_s)),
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
