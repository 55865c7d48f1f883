"""The map: a cell for each GPU, or for each node when even that does not fit."""

from itertools import groupby, takewhile
from typing import Callable, Hashable, List, Optional, Sequence, Tuple

from raytop import text
from raytop.model import ALIVE, DEAD, FREE, UNMANAGED, Gpu, Node, Usage, gpu_id
from raytop.widgets import line
from raytop.widgets.context import Context, Target
from raytop.widgets.filter import terms, text_test
from raytop.widgets.line import CRIT, DIM, PLAIN, SELECTED, WARN, Line, Span
from raytop.widgets.panes import Pane
from raytop.widgets.table import mean, percent

MOST_CELLS = 32  # for one node
_IDLE, _FREE, _FINDING = ("_", WARN), (".", DIM), ("!", WARN)
_DEAD, _UNKNOWN = ("X", CRIT), ("?", DIM)
_NAMED, _NUMBERED, _BY_LINE, _BY_NODE = "named", "numbered", "by line", "by node"
_LEAST_LABEL, _MOST_LABEL = 8, 24


def gpu_count(node: Node) -> int:
    return len(node.gpus) or int(node.resources.get("GPU", Usage()).total or 0)


def widest(context: Context) -> int:
    counts = map(gpu_count, context.cluster.nodes)
    return context.once("widest", lambda: min(max(counts, default=1), MOST_CELLS) or 1)


def _busy(util: Optional[float], taken: bool, context: Context) -> Span:
    if util is None:
        return _UNKNOWN
    if util < 1:
        return _IDLE if taken else _FREE
    level = 0 if util >= 70 else 1 if util >= 30 else 2
    return context.glyphs.cells[level], ("work3", "work1", "work0")[level]


def _taken(gpu: Gpu) -> bool:
    return bool(gpu.processes) if gpu.allocation in (UNMANAGED, None) else gpu.allocation != FREE


def _gpu_cell(node: Node, gpu: Gpu, context: Context) -> Span:
    if gpu.lost or (context.flagged and gpu_id(node, gpu) in context.flagged):
        return _DEAD if gpu.lost else _FINDING
    return _busy(gpu.util_percent if node.fresh else None, _taken(gpu), context)


def cells(node: Node, context: Context) -> Line:
    if node.state != ALIVE:
        mark, style = _DEAD if node.state == DEAD else _UNKNOWN
        return [
            (mark * min(gpu_count(node) or 1, MOST_CELLS), DIM if node.expected_death else style)
        ]
    runs = groupby(_gpu_cell(node, gpu, context) for gpu in node.gpus[:MOST_CELLS])
    return [(mark * len(list(run)), style) for (mark, style), run in runs]


def _node_cell(node: Node, context: Context) -> Span:
    if node.state != ALIVE:
        return _DEAD if node.state == DEAD else _UNKNOWN
    hosts = context.once("flagged", lambda: {each.rpartition(":")[0] for each in context.flagged})
    if node.hostname in hosts and any(gpu_id(node, gpu) in context.flagged for gpu in node.gpus):
        return _FINDING
    util = mean([gpu.util_percent for gpu in node.gpus]) if node.fresh else None
    return _busy(util, any(map(_taken, node.gpus)), context)


def _shared_start(names: Sequence[str]) -> str:
    alike = takewhile(lambda pair: pair[0] == pair[1], zip(min(names), max(names)))
    return "".join(char for char, _ in alike).rstrip("0123456789")


def _shared_ends(names: Sequence[str]) -> Tuple[str, str]:
    """What all the names start and end with, short of cutting a number."""
    if len(set(names)) < 2:
        return "", ""
    start = _shared_start(names)
    return start, _shared_start([name[len(start) :][::-1] for name in names])[::-1]


class MapPane(Pane):
    """Each node has its name beside it, or else each line has those of its first and last."""

    def __init__(self, nodes: Sequence[Node], context: Context, width: int, form: str) -> None:
        self._nodes, self._context, self._form = nodes, context, form
        self.count, self.empty = len(nodes), "No GPUs."
        self.title = "Map, a cell a node" if form == _BY_NODE else "Map, a cell a GPU"
        names = [node.hostname for node in nodes]
        start, end = ("", "") if form == _NAMED else _shared_ends(names)
        self._pattern = f"{start}*{end}" if start or end else ""
        self._names = [name[len(start) : len(name) - len(end)] for name in names]
        longest = min(max(map(len, self._names), default=1), _MOST_LABEL)
        self._cells = 1 if form == _BY_NODE else widest(context)
        self._name_cells = longest + 1 if form in (_NAMED, _NUMBERED) else 0
        if self._name_cells:
            self._step, self._label = self._name_cells + self._cells + 2, 0
            across = (width + 2) // self._step
        else:
            self._step = 1 if form == _BY_NODE else self._cells + 1
            self._label = 2 * longest + 2
            across = (width - min(self._label, _LEAST_LABEL)) // self._step
        # Eights keep a rack in a column.
        self.per_line = across // 8 * 8 if form == _BY_NODE and across > 8 else max(across, 1)
        spare = width + 1 - min(self.per_line, self.count) * self._step
        self._label = min(self._label, max(spare - (form == _BY_NODE), 2))

    def heading(self) -> List[Line]:
        busy = [_busy(util, True, self._context) for util in (70, 30, 1)]
        marks = [*busy, _IDLE, _FREE, _FINDING, _DEAD, _UNKNOWN]
        meanings = ("70+%", "30+%", "1+%", "idle", "free", "finding", "dead", "unknown")
        legend = [[mark, (f" {meaning}", DIM)] for mark, meaning in zip(marks, meanings)]
        return [line.join([[(self._pattern, PLAIN)] if self._pattern else [], *legend])]

    def _name(self, words: str, cells: int) -> Line:
        """The end of a host's name is what tells it from its neighbours."""
        kept = line.plain(line.clip([(words[::-1], DIM)], cells - 1, self._context.glyphs.cut))
        return line.fit([(kept[::-1], DIM)], cells)

    def line(self, number: int, selected: Optional[int] = None) -> Line:
        items = self.items_on(range(number, number + 1))
        drawn: Line = []
        if self._label:
            first, last = self._names[items[0]], self._names[items[-1]]
            both = f"{first}-{last}"
            fits = len(items) > 1 and text.width(both) < self._label
            drawn = self._name(both if fits else first, self._label)
        for item in items:
            node = self._nodes[item]
            if self._form == _BY_NODE:
                part = [_node_cell(node, self._context)]
            else:
                part = line.fit(cells(node, self._context), self._cells)
            if self._name_cells:
                part = self._name(self._names[item], self._name_cells) + part
            drawn += line.restyle(part, SELECTED) if item == selected else part
            if item != items[-1] and self._form != _BY_NODE:
                drawn.append((" " * (self._step - self._name_cells - self._cells), PLAIN))
        return drawn

    def key(self, item: int) -> Hashable:
        return self.target(item)

    def target(self, item: int) -> Optional[Target]:
        return ("node", self._nodes[item].id)

    def item_at(self, number: int, x: int) -> int:
        place = (x - self._label) // self._step
        return number * self.per_line + min(max(place, 0), self.per_line - 1)

    def finder(self, wanted: str) -> Callable[[int], bool]:
        tests = [text_test(term) for term in terms(wanted)]
        return lambda item: all(test(self._nodes[item].hostname.lower()) for test in tests)

    def describe(self, item: int) -> str:
        node = self._nodes[item]
        util = mean([gpu.util_percent for gpu in node.gpus]) if node.fresh else None
        said = f"{node.hostname} {percent(util) if node.state == ALIVE else node.state}"
        return f"a cell a node: {said}" if self._form == _BY_NODE else said


def fitting(
    nodes: Sequence[Node], context: Context, width: int, rows: int, most_rows: Optional[int],
    by_node: bool,
) -> MapPane:  # fmt: skip
    """The best labelled map that fits in `rows`. Past `most_rows`, a cell stands for a node."""
    nodes = [node for node in nodes if gpu_count(node) or node.state != ALIVE]
    if not by_node:
        for form, limit in ((_NAMED, rows), (_NUMBERED, rows), (_BY_LINE, most_rows)):
            pane = MapPane(nodes, context, width, form)
            if limit is None or pane.line_count < limit:
                return pane
    return MapPane(nodes, context, width, _BY_NODE)
