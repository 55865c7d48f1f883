"""The overview. Space goes to the findings, then to the GPUs, then to the jobs, then to a graph."""

from itertools import groupby, takewhile
from operator import attrgetter
from typing import Dict, List, Optional, Sequence, Tuple

from raytop import history, units
from raytop.model import DEAD, INFO, Cluster, Node
from raytop.views import findings, gpu_bars, gpu_map, gpus, jobs, nodes
from raytop.views.gpu_bars import BarsPane, Grid, Selection
from raytop.views.view import View
from raytop.widgets.context import Context, GpuRow, Query, Viewport, graphs_across
from raytop.widgets.graphics import Plot
from raytop.widgets.panes import Pane, Row, RowsPane, TablePane, notes
from raytop.widgets.table import HIDDEN, no_match, percent

BARS, ROWS, MAP, DOTS = FORMS = ("bars", "rows", "map", "dots")
MOST_PRINTED_BARS = 256
_SOME_SCROLLING = 1.35  # rows name the owners, which is worth it
_LEAST_JOBS, _USUAL_JOBS, _USUAL_INFOS = 3, 6, 4
_LEAST_GRAPH, _TALLEST_GRAPH = 4, 13
# The rest are in the jobs view. Without them there is room for names and commands.
_JOBS = jobs.TABLE._replace(
    columns=[
        each._replace(drop=HIDDEN) if each.id in ("pid", "actors", "started", "id") else each
        for each in jobs.TABLE.columns
    ]
)


def selection(context: Context, query: Query) -> Selection:
    """A filter finds a node by its own row or by any of its GPUs'."""

    def make() -> Selection:
        held: Dict[str, List[GpuRow]] = {}
        for node_id, rows in groupby(gpus.TABLE.select(context, query), attrgetter("node.id")):
            held.setdefault(node_id, []).extend(rows)
        named = {node.id for node in nodes.TABLE.select(context, Query(query.filter))}
        found = [node for node in context.cluster.nodes if node.id in named or node.id in held]
        for node in found:
            if node.id not in held:
                held[node.id] = [GpuRow(node, gpu) for gpu in node.gpus]
        return Selection(nodes.TABLE.ordered(found, context, query), held)

    return context.once("selection", make, query[:3])


def _fullest_grid(chosen: Selection, width: int, rows: int, roomy_rows: int) -> Optional[Grid]:
    """First one that shows every node in `roomy_rows`, then one that shows the GPUs in `rows`."""
    leading = chosen.leading
    if len(leading) > max(rows, roomy_rows) or not (chosen.free or any(chosen.gpus.values())):
        return None
    grids = gpu_bars.grids(chosen, width)
    fullest = takewhile(attrgetter("headlines"), grids)
    roomy = (grid for grid in fullest if grid.height(chosen.nodes, chosen) <= roomy_rows)
    tight = (grid for grid in grids if grid.height(leading, chosen) <= rows)
    return next(roomy, None) or next(tight, None)


def _nodes_pane(
    context: Context, query: Query, width: int, rows: Sequence[int]
) -> Tuple[Pane, int]:
    """The fullest form that fits, and the rows that it needs, with its heading.

    `rows` are what is left beside all findings and jobs, the usual jobs, the fewest, and none.
    """
    chosen, form = selection(context, query), query.form
    whole, roomy, tight, most = rows
    shown = chosen
    if not (form or query.filter or _fullest_grid(chosen, width, 0, whole)):
        shown = context.once("folded", lambda: chosen.folded(context), query[:3])
    grid = _fullest_grid(shown, width, tight, roomy) if form in (None, BARS) else None
    if form == BARS and not grid:
        grid = [each for each in gpu_bars.grids(chosen, width) if each.headlines][-1]
    if grid:
        needed = min(grid.height(shown.leading, shown), tight)
        return BarsPane(shown, grid, context, query, width), needed
    needed = len(chosen.leading) + 1
    no_map = needed <= tight * _SOME_SCROLLING or not any(chosen.gpus.values())
    if form == ROWS or (form is None and no_map):
        table = nodes.table_for(context)
        return TablePane("Nodes", table, context, query, width, chosen.nodes), min(needed, tight)
    placed = chosen.nodes if query.sort else _by_name(chosen.nodes, context, query)
    pane = gpu_map.fitting(placed, context, width, tight, None if form else most, form == DOTS)
    pane.sortable = nodes.TABLE.valued
    return pane, min(pane.line_count + 1, most)


def _by_name(found: Sequence[Node], context: Context, query: Query) -> Sequence[Node]:
    """On the map a node keeps its place when it dies, or every row's label would shift."""
    by_name = query._replace(sort="node")
    return context.once("by name", lambda: nodes.TABLE.ordered(found, context, by_name), query[:3])


def _graphs(context: Context, width: int, rows: int) -> Pane:
    """The header's figure over time, and beside it that of the largest jobs."""
    holders = [job for job in context.cluster.jobs if job.active and job.gpus_held]
    holders.sort(key=lambda job: -(job.gpus_held or 0))
    keys = [(f"{job.title} busy", history.job_key(job.label)) for job in holders]
    if context.job is None or not keys:
        keys = [("GPUs busy", history.CLUSTER_KEY), *(keys if len(keys) > 1 else ())]
    keys = keys[: graphs_across(width)]
    plots = [Plot(title, context.samples(key, "util"), percent, 100) for title, key in keys]
    pane = RowsPane("History", list(map(Row, context.graphs(plots, width, rows - 1))), width)
    pane.min_rows, pane.focusable = rows, False
    return pane


def _omitted(context: Context) -> List[str]:
    cluster = context.cluster
    counts = ((cluster.jobs_omitted, "job", "jobs"), (cluster.nodes_omitted, "node", "nodes"))
    said = [f"{count:,} {one if count == 1 else many}" for count, one, many in counts if count]
    if not said:
        return []
    if context.recorded:
        return [f"Not shown: {' and '.join(said)} that ended earlier."]
    where = " and ".join(many for count, _, many in counts if count)
    ago = units.duration(context.since_s)
    return [f"Not shown: {' and '.join(said)} that ended over {ago} ago (view {where})."]


def _with_empty(pane: Pane, context: Context, query: Query) -> Pane:
    pane.empty = pane.empty or "No nodes."
    if query.filter and not pane.count:
        pane.empty = no_match("nodes or GPUs", query.filter, (gpus.TABLE, nodes.TABLE), context)
    return pane


def _printed(context: Context, query: Query, below: List[Pane]) -> List[Pane]:
    room, chosen = Viewport(), selection(context, query)
    main: Pane
    if not query.filter:  # a finding has said all that there is to say of a dead node
        told = {each.node_id for each in context.cluster.findings}
        listed = [node for node in chosen.nodes if node.state != DEAD or node.id not in told]
        chosen = chosen._replace(nodes=listed)
    if sum(map(len, chosen.gpus.values())) <= MOST_PRINTED_BARS:
        main = BarsPane(chosen, Grid(), context, query, None)
    else:
        main = TablePane("Nodes", nodes.table_for(context), context, query, None, chosen.nodes)
    limits = [
        f"{each.name}: {each.note}"
        for each in context.unfiltered.sources
        if each.note and not findings.is_about_source(each.name, context)
    ]
    middle = [_with_empty(main, context, query)] if context.unfiltered.nodes else []
    top = findings.top(findings.headlines(context), context, room)
    return [top, *middle, *below, notes(_omitted(context) + limits, room)]


def page(context: Context, query: Query, room: Viewport) -> List[Pane]:
    cluster = context.cluster
    below: List[Pane] = (
        [jobs.pane(context, query, room, _JOBS)] if cluster.ray or cluster.jobs else []
    )
    if room.width is None or room.height is None:
        return _printed(context, query, below)
    frame, omitted = room.frame_rows, notes(_omitted(context), room)

    def job_rows(most: int) -> int:
        return sum(min(pane.count, most) + 1 + frame for pane in below)

    # Findings may take half of the window, and more where the rest needs less.
    headlines = findings.headlines(context)
    warnings = sum(each.severity != INFO for each in headlines)
    height = room.height + room.lent_rows - omitted.count
    listed = min(len(headlines), warnings + _USUAL_INFOS, max(height // 2 - frame, 1))
    free = height - (listed and listed + frame)
    middle = []
    if context.unfiltered.nodes:
        free -= frame
        whole = free - job_rows(len(cluster.jobs)) - (len(headlines) - listed)
        rows = (whole, free - job_rows(_USUAL_JOBS), free - job_rows(_LEAST_JOBS), free)
        main, needed = _nodes_pane(context, query, room.width, rows)
        middle = [_with_empty(main, context, query)]
        heading = len(main.heading())
        main.main = True
        main.min_rows = max(needed - heading - room.lent_rows, 1)
        if not main.count:
            main.min_rows, heading = len(main.empty_lines(room.width)), 0
        free -= main.min_rows + heading
    free -= room.lent_rows
    hidden = sum(max(pane.line_count - pane.min_rows, 0) for pane in middle)
    below = [pane for pane in below if pane.count or free - hidden > frame]
    for pane in below:
        pane.min_rows = max(min(pane.count, _USUAL_JOBS, free - 1 - frame), 1)
        free -= max(pane.count, 1) + frame + (1 if pane.count else 0)
    free -= hidden
    top = findings.top(headlines, context, room, listed + max(free, 0))
    free -= top.count - listed
    graphs = []
    if free - frame >= _LEAST_GRAPH and context.gpu_rows and context.has_past:
        graphs.append(_graphs(context, room.width, min(free - frame, _TALLEST_GRAPH)))
    return [top, *middle, *below, *graphs, omitted]


def _as_json(context: Context, query: Query) -> Cluster:
    found, held, _ = selection(context, query)
    return context.cluster._replace(
        nodes=tuple(node._replace(gpus=tuple(row.gpu for row in held[node.id])) for node in found),
        jobs=tuple(jobs.TABLE.select(context, query)),
    )


VIEW = View(
    "overview",
    page,
    nodes.TABLE,
    also_filtered=(gpus.TABLE, jobs.TABLE),
    rows=lambda context, query: selection(context, query).nodes,
    as_json=_as_json,
    lists_findings=True,
    recent_only=True,
)
