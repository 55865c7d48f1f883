"""The overview: findings, the nodes in the fullest form that fits, and the jobs."""

from typing import Dict, Hashable, List, NamedTuple, Optional, Sequence, Union

from raytop import history
from raytop.model import FREE, Cluster, Node
from raytop.views import findings, gpu_map, gpus, jobs, nodes
from raytop.views.view import View
from raytop.widgets import line
from raytop.widgets.context import Context, GpuRow, Query, Target, Viewport
from raytop.widgets.graphics import Plot
from raytop.widgets.line import DIM, Line
from raytop.widgets.panes import Layout, Pane, Row, RowsPane, TablePane, highlighted, notes
from raytop.widgets.table import Column, percent

BARS, ROWS, MAP, DOTS = FORMS = ("bars", "rows", "map", "dots")
SOME_SCROLLING = 1.35  # bars and owners are worth it
MOST_PRINTED_BARS = 256
_JOB_ROWS = 3


class _Run(NamedTuple):
    """Neighbouring GPUs that are free and empty, shown as one."""

    first: GpuRow
    last: GpuRow


_Item = Union[Node, GpuRow, _Run]


class BarsPane(Pane):
    def __init__(
        self, items: Sequence[_Item], context: Context, query: Query, cells: Optional[int]
    ) -> None:
        self.title, self.count, self._items, self._context = "Nodes", len(items), items, context
        names = [item.hostname for item in items[:500] if isinstance(item, Node)]
        self._name_cells = min(max(map(len, ["NODE/GPU", *names])), 12)
        table = gpus.table_for(context)
        label = table.columns[0]._replace(
            title="NODE/GPU".ljust(self._name_cells),
            get=lambda row, _: f"  {row.gpu.label}",
            min_width=0,
        )
        rows = [item for item in items if isinstance(item, GpuRow)]
        columns = [label, *(each for each in table.columns[1:] if cells or each.id != "model")]
        self._layout = Layout(columns, rows, context, cells, query.sort)
        self.sortable = [each for each in columns if each.get and each.title]

    def heading(self) -> List[Line]:
        return [self._layout.heading()]

    def line(self, number: int, selected: Optional[int] = None) -> Line:
        item, layout = self._items[number], self._layout
        if isinstance(item, Node):
            drawn = nodes.headline(item, self._context, self._name_cells + layout.gap - 1)
            drawn = (
                line.clip(drawn, layout.cells, self._context.glyphs.cut) if layout.cells else drawn
            )
        elif isinstance(item, GpuRow):
            drawn = layout.row(item) if item.node.fresh else line.restyle(layout.row(item), DIM)
        else:
            label = f"  {item.first.gpu.label}-{item.last.gpu.label}"
            drawn = [(label.ljust(self._name_cells + layout.gap) + "free, idle and empty", DIM)]
        return highlighted(drawn, layout.cells) if number == selected else drawn

    def key(self, item: int) -> Hashable:
        found = self._items[item]
        return found.first.target if isinstance(found, _Run) else self.target(item)

    def target(self, item: int) -> Optional[Target]:
        found = self._items[item]
        if isinstance(found, GpuRow):
            return found.target
        return ("node", found.id if isinstance(found, Node) else found.first.node.id)

    def column_at(self, x: int) -> Optional[Column]:
        return self._layout.column_at(x)


class Selection(NamedTuple):
    nodes: Sequence[Node]
    gpus: Dict[str, List[GpuRow]]  # by node id


def selection(context: Context, query: Query) -> Selection:
    """A filter finds a node by its own row or by any of its GPUs'."""

    def make() -> Selection:
        held: Dict[str, List[GpuRow]] = {}
        for row in gpus.TABLE.select(context, query):
            held.setdefault(row.node.id, []).append(row)
        named = {node.id for node in nodes.TABLE.select(context, Query(query.filter))}
        found = [node for node in context.cluster.nodes if node.id in named or node.id in held]
        for node in found:
            if node.id not in held:
                held[node.id] = [GpuRow(node, gpu) for gpu in node.gpus]
        return Selection(nodes.TABLE.ordered(found, context, query), held)

    return context.once("selection", make, query[:3])


def _is_blank(row: GpuRow, context: Context) -> bool:
    gpu = row.gpu
    empty = gpu.mem_used_bytes is not None and gpu.mem_used_bytes < gpus.IN_USE_BYTES
    quiet = gpu.allocation == FREE and gpu.util_percent == 0 and row.id not in context.flagged
    return empty and quiet and row.node.fresh


def _items(chosen: Selection, context: Context, fold: bool) -> List[_Item]:
    items: List[_Item] = []
    for node in chosen.nodes:
        items.append(node)
        run: Optional[_Run] = None
        for row in chosen.gpus[node.id]:
            if not fold or not _is_blank(row, context):
                run = None
            elif run and run.last.gpu.index + 1 == row.gpu.index:
                items[-1] = run = _Run(run.first, row)
                continue
            else:
                run = _Run(row, row)
            items.append(row)
    return items


def _nodes_pane(
    context: Context, query: Query, width: Optional[int], rows: int, spare: int
) -> Pane:
    """`rows` are free beside the jobs; a map may also take the jobs' `spare` ones."""
    chosen, form = selection(context, query), query.form
    needed = len(chosen.nodes) + sum(map(len, chosen.gpus.values()))
    if form == BARS or (form is None and needed <= rows):
        return BarsPane(_items(chosen, context, False), context, query, width)
    if form is None and width and len(chosen.nodes) <= rows:
        folded = _items(chosen, context, True)
        if len(folded) <= rows * SOME_SCROLLING:
            return BarsPane(folded, context, query, width)
    if (
        width is None
        or form == ROWS
        or (form is None and len(chosen.nodes) <= rows * SOME_SCROLLING)
    ):
        return TablePane("Nodes", nodes.table_for(context), context, query, width, chosen.nodes)
    placed = chosen.nodes if query.sort else _by_name(chosen.nodes, context, query)
    pane = gpu_map.MapPane(placed, context, width, form == DOTS)
    if form is None and pane.line_count > rows + spare:
        pane = gpu_map.MapPane(placed, context, width, True)
    pane.sortable = nodes.TABLE.valued
    return pane


def _by_name(found: Sequence[Node], context: Context, query: Query) -> Sequence[Node]:
    """On the map a node keeps its place when it dies, or every row's label would shift."""
    by_name = query._replace(sort="node")
    return context.once("by name", lambda: nodes.TABLE.ordered(found, context, by_name), query[:3])


def _graph(context: Context, width: int, rows: int) -> Pane:
    plot = Plot("all GPUs", context.samples(history.CLUSTER_KEY, "util"), percent, 100)
    pane = RowsPane("Utilization", list(map(Row, context.graphs([plot], width, rows - 1))), width)
    pane.min_rows, pane.focusable = rows, False
    return pane


def page(context: Context, query: Query, room: Viewport) -> List[Pane]:
    top = findings.top(context, room)
    below: List[Pane] = [jobs.pane(context, query, room)] if context.cluster.ray else []
    if room.width is None or room.height is None:
        main = _nodes_pane(context, query, None, MOST_PRINTED_BARS + len(context.cluster.nodes), 0)
        main.empty = main.empty or (query.filter and f"No node matches '{query.filter}'.")
        limits = [f"{each.name}: {each.note}" for each in context.unfiltered.sources if each.note]
        return [top, main, *below, notes(limits, room)]
    job_rows = 0
    for pane in below:
        pane.min_rows = min(max(pane.count, 1), max(_JOB_ROWS, room.height // 8))
        job_rows = pane.min_rows + 1 + room.frame_rows
    free = room.height - (top.count and top.count + room.frame_rows) - room.frame_rows - 1
    main = _nodes_pane(context, query, room.width, free - job_rows + room.lent_rows, job_rows)
    main.main = True
    main.empty = f"No node matches '{query.filter}'." if query.filter else main.empty or "No nodes."
    if isinstance(main, gpu_map.MapPane) and main.line_count > free - job_rows:
        return [top, main]
    unused = (
        free - main.line_count - sum(max(pane.count, 1) + 1 + room.frame_rows for pane in below)
    )
    if unused - room.frame_rows >= 4 and context.gpu_rows:
        return [
            top,
            _graph(context, room.width, min(unused - room.frame_rows, room.height // 3, 13)),
            main,
            *below,
        ]
    return [top, main, *below]


def _as_json(context: Context, query: Query) -> Cluster:
    found, held = selection(context, query)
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
)
