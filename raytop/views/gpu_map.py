"""The map: a cell for each GPU, or for each node when even that does not fit."""

from itertools import groupby
from typing import Hashable, List, Optional, Sequence

from raytop.model import ALIVE, DEAD, FREE, UNMANAGED, Gpu, Node, Usage, gpu_id
from raytop.widgets import line
from raytop.widgets.context import Context, Target
from raytop.widgets.line import BORDER, CRIT, DIM, PLAIN, SELECTED, WARN, Line, Span
from raytop.widgets.panes import Pane
from raytop.widgets.table import mean, percent

MOST_CELLS = 32  # for one node
_IDLE, _FREE, _FINDING = ("_", WARN), (".", DIM), ("!", WARN)
_DEAD, _UNKNOWN = ("X", CRIT), ("?", DIM)
_LEAST_LABEL, _MOST_LABEL = 4, 16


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


class MapPane(Pane):
    def __init__(self, nodes: Sequence[Node], context: Context, width: int, by_node: bool) -> None:
        self._nodes = [node for node in nodes if gpu_count(node) or node.state != ALIVE]
        self._context, self._by_node, self._width = context, by_node, width
        self._step = 1 if by_node else widest(context) + 1
        self.title = "Map, a cell a node" if by_node else "Map, a cell a GPU"
        self.count, self.empty = len(self._nodes), "No GPUs."
        longest = min(max((len(node.hostname) for node in self._nodes), default=1), _MOST_LABEL)
        across = max((width - (longest + 1 if by_node else _LEAST_LABEL)) // self._step, 1)
        # Whole eights or tens keep a rack in a column.
        self.per_line = across // 8 * 8 if by_node and across > 8 else across
        self._label = max(min(longest, width - min(self.per_line, self.count) * self._step), 1)

    def heading(self) -> List[Line]:
        busy = [_busy(util, True, self._context) for util in (70, 30, 1)]
        marks = [*busy, _IDLE, _FREE, _FINDING, _DEAD, _UNKNOWN]
        meanings = ("70+", "30-69", "1-29", "allocated, idle", "free", "finding", "dead", "unknown")
        return [line.join([mark, (f" {meaning}", DIM)] for mark, meaning in zip(marks, meanings))]

    def line(self, number: int, selected: Optional[int] = None) -> Line:
        first = number * self.per_line
        nodes = self._nodes[first : first + self.per_line]
        # The end of a host's name is what tells it from its neighbours.
        name = line.clip([(nodes[0].hostname[::-1], DIM)], self._label, self._context.glyphs.cut)
        drawn = line.fit([(line.plain(name)[::-1], DIM)], self._label)
        drawn += [(" ", BORDER)] * self._by_node
        for item, node in enumerate(nodes, first):
            if self._by_node:
                part = [_node_cell(node, self._context)]
            else:
                drawn.append((" ", PLAIN))
                part = line.fit(cells(node, self._context), self._step - 1)
            drawn += line.restyle(part, SELECTED) if item == selected else part
        return drawn

    def key(self, item: int) -> Hashable:
        return self.target(item)

    def target(self, item: int) -> Optional[Target]:
        return ("node", self._nodes[item].id)

    def item_at(self, number: int, x: int) -> int:
        place = (x - self._label - 1) // self._step
        return number * self.per_line + min(max(place, 0), self.per_line - 1)

    def describe(self, item: int) -> str:
        node = self._nodes[item]
        util = mean([gpu.util_percent for gpu in node.gpus]) if node.fresh else None
        reading = percent(util) if node.state == ALIVE else node.state
        return "a cell a node: " * self._by_node + f"{node.hostname} {reading}"
