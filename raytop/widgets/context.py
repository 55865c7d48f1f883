"""A snapshot as the views read it: lookups made once, and what the user has asked for."""

import math
from typing import Any, Callable, Dict, Hashable, List, NamedTuple, Optional, Tuple, TypeVar

from raytop import history
from raytop.findings.recent import recent
from raytop.history import History
from raytop.model import INFO, Actor, Cluster, Gpu, Job, Node, gpu_id
from raytop.widgets import graphics
from raytop.widgets.graphics import Glyphs, Plot
from raytop.widgets.line import Line

T = TypeVar("T")
# The page that Enter opens: its kind, then its ids. A view's are its name, and perhaps a filter
# and the label of the job that the filter is about. A log's are "job" or "actor", and which one.
Target = Tuple[str, ...]

_SAMPLES_OF_A_PAST, _FIRST_WINDOWS_S = 10, (30.0, 60.0)
WINDOWS_S = (60.0, 120.0, 300.0, 900.0, 1800.0, 3600.0)

_RANDOM_ID, _SHORT_ID = 26, 14  # "raysubmit_", then 16 letters or the first 4


class Query(NamedTuple):
    filter: str = ""
    sort: Optional[str] = None
    inverted: bool = False
    grouped: bool = False  # actors by class
    form: Optional[str] = None  # of the overview's nodes; None picks the fullest that fits


class Viewport(NamedTuple):
    """Inside the panes' frames. Print has no limits."""

    width: Optional[int] = None
    height: Optional[int] = None
    frame_rows: int = 0  # that each pane's frame takes
    lent_rows: int = 0  # to banners, which come and go, and so must not change the layout's form


class GpuRow(NamedTuple):
    node: Node
    gpu: Gpu

    @property
    def id(self) -> str:
        return gpu_id(self.node, self.gpu)

    @property
    def target(self) -> Target:
        return ("gpu", self.node.id, self.gpu.label)


def graphs_across(cells: int) -> int:
    return min(max(cells // 34, 1), 4)


class Context:
    def __init__(
        self,
        cluster: Cluster,
        past: History,
        glyphs: Glyphs,
        unfiltered: Optional[Cluster] = None,
        recorded: bool = False,
        since_s: float = math.inf,
        job: Optional[str] = None,
    ) -> None:
        """`unfiltered` is the cluster before --job narrowed it to the job with the label `job`."""
        self.cluster, self.history, self.glyphs = cluster, past, glyphs
        self.unfiltered, self.recorded = unfiltered or cluster, recorded
        self.whole = self.unfiltered
        self.now, self.since_s, self.job = cluster.time, since_s, job
        self.window_s = WINDOWS_S[1]
        self.nodes = {node.id: node for node in self.unfiltered.nodes}
        self.flagged = {
            gpu for each in cluster.findings if each.severity != INFO for gpu in each.gpus
        }
        self._made: Dict[Hashable, Tuple[Hashable, Any]] = {}

    @property
    def recent(self) -> "Context":
        """The same, less what ended before --since."""

        def make() -> Optional[Context]:
            kept = recent(self.cluster, self.since_s, self.job)
            if kept == self.cluster:
                return None  # not `self`, since only the cycle collector could then free it
            return Context(
                kept,
                self.history,
                self.glyphs,
                self.unfiltered,
                self.recorded,
                self.since_s,
                self.job,
            )

        context = self.once("recent", make) or self
        context.window_s = self.window_s
        return context

    @property
    def has_past(self) -> bool:
        """Whether a graph would show more than the present."""
        return len(self.history.frames) >= _SAMPLES_OF_A_PAST

    def once(self, name: Hashable, make: Callable[[], T], variant: Hashable = None) -> T:
        """Keeps the latest variant of each thing, so that a key press does not redo the work."""
        kept = self._made.get(name)
        if kept is None or kept[0] != variant:
            kept = self._made[name] = (variant, make())
        made: T = kept[1]
        return made

    @property
    def jobs(self) -> Dict[Optional[str], Job]:
        return self.once("by label", lambda: {job.label: job for job in self.unfiltered.jobs})

    @property
    def actors(self) -> Dict[Optional[str], Actor]:
        return self.once("actors", lambda: {actor.id: actor for actor in self.unfiltered.actors})

    @property
    def gpu_rows(self) -> List[GpuRow]:
        def make() -> List[GpuRow]:
            new = tuple.__new__  # twice as quick as GpuRow(...)
            return [new(GpuRow, (node, gpu)) for node in self.cluster.nodes for gpu in node.gpus]

        return self.once("gpus", make)

    def gpus_named(self, node_id: Optional[str], names: Tuple[str, ...]) -> List[GpuRow]:
        node = self.nodes.get(node_id or "")
        return (
            [GpuRow(node, gpu) for gpu in node.gpus if gpu_id(node, gpu) in names] if node else []
        )

    def hostname(self, node_id: Optional[str]) -> Optional[str]:
        node = self.nodes.get(node_id or "")
        return node.hostname if node else node_id and node_id[:8]

    def job_title(self, label: Optional[str]) -> Optional[str]:
        """A job's name beside other words. The jobs table has a random id in full."""
        job = self.jobs.get(label)
        title = job.title if job else label
        if title and title.startswith("raysubmit_") and len(title) == _RANDOM_ID:
            return title[:_SHORT_ID]
        return title

    def age(self, moment: Optional[float]) -> Optional[float]:
        return None if moment is None else round(max(self.now - moment, 0.0), 1)

    def error_of(self, source: str) -> Optional[str]:
        return next((each.error for each in self.unfiltered.sources if each.name == source), None)

    def samples(self, key: history.Key, field: str) -> List[history.Sample]:
        return self.history.series(key, field, self.now - self.window_s)

    def sparkline(
        self, key: history.Key, field: str, cells: int, top: Optional[float] = 100
    ) -> Line:
        values = graphics.columns(self.samples(key, field), self.now, self.window_s, cells)
        top = top or max((value or 0 for value in values), default=0) or 1
        return graphics.graph(values, top, 1, graphics.WORK, self.glyphs)[0]

    def graphs(self, plots: List[Plot], cells: int, height: int) -> List[Line]:
        """Side by side, in as many rows as they need."""
        across = min(graphs_across(cells), len(plots))
        each = (cells - 2 * (across - 1)) // across
        # While there is little past, a shorter window fills more of the graph.
        starts = [plot.samples[0].time for plot in plots if plot.samples]
        past_s = self.now - min(starts, default=self.now)
        window_s = min(each for each in (*_FIRST_WINDOWS_S, math.inf) if each >= past_s)
        window_s = min(window_s, self.window_s)
        drawn = [
            graphics.framed_graph(plot, self.now, window_s, each, height, self.glyphs)
            for plot in plots
        ]
        return [
            [span for part in parts for span in (*part, ("  ", "plain"))][:-1]
            for start in range(0, len(drawn), across)
            for parts in zip(*drawn[start : start + across])
        ]
