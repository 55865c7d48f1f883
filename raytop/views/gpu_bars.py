"""The overview's fullest form: each node's GPUs with their bars and owners, side by side."""

from collections import Counter
from functools import partial
from itertools import islice
from typing import Callable, Dict, Hashable, List, NamedTuple, Optional, Sequence, Union

from raytop import text
from raytop.model import ALIVE, Node
from raytop.views import gpus, nodes
from raytop.widgets import line
from raytop.widgets.context import Context, GpuRow, Query, Target
from raytop.widgets.line import BOLD, DIM, HEADING, Line
from raytop.widgets.panes import Layout, Pane, highlighted
from raytop.widgets.table import Column

# Cells for one GPU: with two bars, with its memory in numbers too, and with all of its columns.
_LEAST_CELLS, _NUMBERS_FROM, _FULL_FROM = 34, 47, 62
_GAP, _LONGEST_NAME = 2, 12
_TITLE = "NODE/GPU"


class Selection(NamedTuple):
    nodes: Sequence[Node]
    gpus: Dict[str, List[GpuRow]]  # by node id
    free: Sequence[GpuRow] = ()  # taken out of `gpus`, to share one line

    @property
    def leading(self) -> Sequence[Node]:
        """The nodes that must be in view. Those after the last one with GPUs may scroll."""
        with_gpus = [at for at, node in enumerate(self.nodes) if self.gpus[node.id]]
        if with_gpus or self.free:
            return self.nodes[: max(with_gpus, default=-1) + 1]
        return [node for node in self.nodes if node.state == ALIVE]

    def folded(self, context: Context) -> "Selection":
        """A node that has only free GPUs moves behind those that are at work."""
        free: List[GpuRow] = []
        held: Dict[str, List[GpuRow]] = {node.id: [] for node in self.nodes}
        for node in self.nodes:
            for row in self.gpus[node.id]:
                (free if gpus.is_free(row, context) else held[node.id]).append(row)
        found = sorted(self.nodes, key=lambda node: bool(self.gpus[node.id]) > bool(held[node.id]))
        return Selection(found, held, free) if len(free) > 1 else self


class Grid(NamedTuple):
    across: int = 1
    headlines: bool = True  # a line of its own for each node, and a heading over all

    def has_headline(self, node: Node, rows: Sequence[GpuRow]) -> bool:
        return self.headlines or not rows or not node.fresh

    def gpu_lines(self, rows: Sequence[GpuRow]) -> int:
        return -(-len(rows) // self.across)

    def height(self, found: Sequence[Node], chosen: Selection) -> int:
        held = chosen.gpus
        lines = (self.has_headline(n, held[n.id]) + self.gpu_lines(held[n.id]) for n in found)
        return self.headlines + sum(lines) + bool(chosen.free)


def _name_cells(found: Sequence[Node]) -> int:
    return min(max((text.width(node.hostname) for node in found[:500]), default=0), _LONGEST_NAME)


def _cells_each(grid: Grid, width: int, name_cells: int) -> int:
    margin = 0 if grid.headlines else name_cells + 1
    return (width - margin + _GAP) // grid.across - _GAP


def grids(chosen: Selection, width: int) -> List[Grid]:
    """Those that the width allows, the fullest first. Headlines go before numbers do."""
    most, name_cells = max(map(len, chosen.gpus.values()), default=1), _name_cells(chosen.nodes)
    every = (Grid(n, headlines) for headlines in (True, False) for n in (1, 2, 3, 4, 8))
    cells = {grid: _cells_each(grid, width, name_cells) for grid in every}
    found = [g for g in cells if g.across == 1 or (g.across <= most and cells[g] >= _LEAST_CELLS)]
    return sorted(found, key=lambda grid: grid.across > 1 and cells[grid] < _NUMBERS_FROM)


def _free_line(free: Sequence[GpuRow]) -> Line:
    counts = Counter(row.node.hostname for row in free)
    where = ", ".join(f"{count} on {name}" for name, count in islice(counts.items(), 20))
    return [(f"{len(free):,} GPUs are free", BOLD), (f": {where}", DIM)]


def _label(row: GpuRow, context: Context) -> str:
    return f"{row.gpu.label}!" if row.id in context.flagged else row.gpu.label


def _columns(context: Context, grid: Grid, cells: Optional[int]) -> List[Column]:
    by_id = {column.id: column for column in gpus.table_for(context).columns}
    label = by_id.pop("gpu")._replace(title="", get=_label, flagged=None, min_width=0)
    if grid.headlines:
        label = label._replace(get=lambda row, context: f"  {_label(row, context)}")
    if grid.headlines and (cells is None or cells >= _FULL_FROM):
        label = label._replace(title=_TITLE if grid.across == 1 else "GPU")
        if grid.across > 1:  # the owner needs the room more than the bars do
            for name in ("util", "gram"):
                by_id[name] = by_id[name]._replace(max_width=by_id[name].min_width + 1)
        return [label, *(each for each in by_id.values() if cells or each.id != "model")]
    util, gram = partial(gpus.util_bar, unit="%"), partial(gpus.gram_bar, unit="G")
    least, most = (12, 17) if cells and cells >= _NUMBERS_FROM else (6, 8)
    return [
        label,
        by_id["util"]._replace(title="UTIL", draw=util, min_width=10, max_width=15),
        by_id["gram"]._replace(title="GRAM", draw=gram, min_width=least, max_width=most),
        by_id["owner"]._replace(min_width=13),
    ]


class BarsPane(Pane):
    """Its items are headlines, GPUs, and None for the free ones. GPUs run down, then across."""

    def __init__(
        self, chosen: Selection, grid: Grid, context: Context, query: Query, cells: Optional[int]
    ) -> None:
        self.title, self._context, self._grid, self._cells = "GPUs", context, grid, cells
        self._items: List[Union[Node, GpuRow, None]] = []
        self._lines: List[range] = []  # the items on each line
        self._line_of: List[int] = []
        self._free, leading = chosen.free, len(chosen.leading)
        for node in chosen.nodes[:leading]:
            self._add(node, chosen.gpus[node.id])
        if chosen.free:
            self._add(None, ())
        for node in chosen.nodes[leading:]:
            self._add(node, ())
        self.count, self._name_cells = len(self._items), _name_cells(chosen.nodes)
        self._margin = 0 if grid.headlines else self._name_cells + 1
        self._each = cells and max(_cells_each(grid, cells, self._name_cells), 1)
        columns = _columns(context, grid, self._each)
        rows = [row for held in chosen.gpus.values() for row in held]
        self._layout = Layout(columns, rows, context, self._each, query.sort)
        self._only_free = bool(chosen.free and not rows)
        self.sortable = [each for each in columns if each.get and each.title]

    def _add(self, node: Optional[Node], rows: Sequence[GpuRow]) -> None:
        if node is None or self._grid.has_headline(node, rows):
            self._line_of.append(len(self._lines))
            self._lines.append(range(len(self._items), len(self._items) + 1))
            self._items.append(node)
        first, top, height = len(self._items), len(self._lines), self._grid.gpu_lines(rows)
        self._items += rows
        self._lines += [range(first + at, first + len(rows), height) for at in range(height)]
        self._line_of += [top + at % height for at in range(len(rows))]

    @property
    def line_count(self) -> int:
        return len(self._lines)

    def line_of(self, item: int) -> int:
        return self._line_of[item] if self.count else 0

    def items_on(self, lines: range) -> Sequence[int]:
        return [item for number in lines for item in self._lines[number]]

    def below(self, item: int, lines: int) -> int:
        number = self.line_of(item) + lines
        if abs(lines) == 1 or not 0 <= number < self.line_count:
            return item + lines * (1 if abs(lines) == 1 else self.count)
        return self._lines[number][0]

    def beside(self, item: int, direction: int) -> int:
        neighbours = self._lines[self.line_of(item)]
        wanted = item + direction * neighbours.step
        return wanted if wanted in neighbours else item

    def heading(self) -> List[Line]:
        if not self._grid.headlines or self._only_free:
            return []
        drawn = [*self._layout.heading(), (" " * _GAP, HEADING)] * self._grid.across
        return [line.fit(drawn[:-1], self._cells, fill=HEADING) if self._cells else drawn[:-1]]

    def line(self, number: int, selected: Optional[int] = None) -> Line:
        items, cut = self._lines[number], self._context.glyphs.cut
        first = self._items[items[0]]
        if not isinstance(first, GpuRow):
            named = first and nodes.headline(first, self._context, self._name_cells + 1)
            drawn = named or _free_line(self._free)
            drawn = line.clip(drawn, self._cells, cut) if self._cells else drawn
            return highlighted(drawn, self._cells) if selected in items else drawn
        drawn = []
        if self._margin:
            before = self._items[items[0] - 1] if items[0] else None
            starts = first.node is not (before.node if isinstance(before, GpuRow) else before)
            name = nodes.short_name(first.node, self._name_cells, cut) if starts else ""
            drawn = line.fit([(name, BOLD)], self._margin)
        return drawn + line.join(self._gpu(item, item == selected) for item in items)

    def _gpu(self, item: int, is_selected: bool) -> Line:
        row = self._items[item]
        drawn = self._layout.row(row)
        if isinstance(row, GpuRow) and not row.node.fresh:
            drawn = line.restyle(drawn, DIM)
        if is_selected:
            return highlighted(drawn, self._each)
        return line.fit(drawn, self._each, self._context.glyphs.cut) if self._each else drawn

    def key(self, item: int) -> Hashable:
        return self.target(item)

    def target(self, item: int) -> Optional[Target]:
        found = self._items[item]
        if found is None:
            return ("view", "gpus", "owner=free" if self._context.cluster.ray else "")
        return found.target if isinstance(found, GpuRow) else ("node", found.id)

    def item_at(self, number: int, x: int) -> int:
        if number >= self.line_count:
            return self.count
        items = self._lines[number]
        return items[min(max(x - self._margin, 0) // ((self._each or 1) + _GAP), len(items) - 1)]

    def column_at(self, x: int) -> Optional[Column]:
        return self._layout.column_at(x % ((self._each or 1) + _GAP))

    def finder(self, wanted: str) -> Callable[[int], bool]:
        found = {
            table.target(row)
            for table in (nodes.TABLE, gpus.TABLE)
            for row in table.matching(self._context, wanted)
        }
        in_free = any(row.target in found for row in self._free)
        return lambda item: self.target(item) in found if self._items[item] else in_free
