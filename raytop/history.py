"""The last hour of readings, in bounded memory, for graphs and findings.

A History is immutable, so the screen can draw from one while a worker makes the next.
"""

import functools
import math
from array import array
from operator import attrgetter
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

from raytop.model import FREE, MIB, UNMANAGED, Cluster, Gpu, Node, RdmaPort, percent

KEEP_S = 3600.0
FULL_DETAIL_S = 120.0
CAP_BYTES = 24 * MIB
_KEY_BYTES = 300

Key = Tuple[str, ...]

# A key's first item names its fields.
FIELDS = {
    "cluster": ("util",),
    "gpu": ("util", "mem", "power"),
    "link": ("tensor", "pcie_rx", "pcie_tx", "nvlink_rx", "nvlink_tx"),  # only where known
    "node": (
        "cpu", "mem", "util", "gpu_mem", "net_rx", "net_tx",
        "disk_read", "disk_write", "disk_reads", "disk_writes",
    ),
    "job": ("util", "gpus"),
    "rank": ("blocked",),
    "rdma": ("rx", "tx"),
}  # fmt: skip
CLUSTER_KEY: Key = ("cluster",)


def node_key(node: Node) -> Key:
    return ("node", node.id)


def gpu_key(node: Node, gpu: Gpu) -> Key:
    return ("gpu", node.id, gpu.label)


def link_key(node: Node, gpu: Gpu) -> Key:
    return ("link", node.id, gpu.label)


def rdma_key(node: Node, port: RdmaPort) -> Key:
    return ("rdma", node.id, f"{port.device}:{port.port}")


def job_key(label: str) -> Key:
    return ("job", label)


def rank_key(actor_id: Optional[str]) -> Key:
    return ("rank", actor_id or "")


class Sample(NamedTuple):
    time: float
    span_s: float  # how long before `time` it stands for; whatever no span covers is a gap
    value: Optional[float]


# Up to twice as quick as Sample(...), and a screen of sparklines makes thousands.
_sample: Callable[[Tuple[Any, ...]], Any] = functools.partial(tuple.__new__, Sample)


# By a key's first two items: where its values start, and the third items of the keys there. A
# node's GPUs share one entry, since a dictionary of 8,000 keys is slow to make and to compare.
_Layout = Dict[Key, Tuple[int, Sequence[str]]]
_NAN = math.nan
_NO_LINKS = (None,) * len(FIELDS["link"])
_links_of = attrgetter(
    "tensor_percent", "pcie_rx_bytes_per_s", "pcie_tx_bytes_per_s", "nvlink_rx_bytes_per_s",
    "nvlink_tx_bytes_per_s",
)  # fmt: skip


class HistoryFrame(NamedTuple):
    """The readings of one snapshot."""

    time: float
    span_s: float
    layout: _Layout  # shared between frames while nothing comes or goes
    values: "array[float]"


class History(NamedTuple):
    frames: Tuple[HistoryFrame, ...] = ()
    step_s: float = 10.0  # between the frames kept beyond FULL_DETAIL_S

    def add(self, cluster: Cluster, interval_s: float) -> "History":
        """Adds a snapshot. A silence of more than a few `interval_s` stays a gap."""
        layout, flat = _readings(cluster)
        values = array("f", [_NAN if value is None else value for value in flat])
        frames = [each for each in self.frames if 0 < cluster.time - each.time <= KEEP_S]
        span_s = cluster.time - frames[-1].time if frames else interval_s
        if span_s > 3 * interval_s + 5:
            span_s = interval_s
        if frames and frames[-1].layout == layout:
            layout = frames[-1].layout
        frames.append(HistoryFrame(cluster.time, span_s, layout, values))
        step_s = self.step_s
        frames = _thin(frames, step_s, FULL_DETAIL_S)
        while _size(frames) > CAP_BYTES and len(frames) > 2:
            if step_s < KEEP_S / 30:
                step_s *= 1.5
                frames = _thin(frames, step_s, FULL_DETAIL_S)
            else:
                frames = frames[1:]
        return History(tuple(frames), step_s)

    def series(self, key: Key, field: str, since: float = 0.0) -> List[Sample]:
        """One field's samples, oldest first. The value is None where it was unknown or stale."""
        column = FIELDS[key[0]].index(field)
        samples = []
        last_layout = offset = None
        for time, span_s, layout, values in reversed(self.frames):
            if time < since:
                break
            if layout is not last_layout:
                last_layout, offset = layout, _offset(layout, key)
            value = math.nan if offset is None else values[offset + column]
            samples.append(_sample((time, span_s, None if value != value else value)))
        return samples[::-1]

    @property
    def size_bytes(self) -> int:
        return _size(list(self.frames))


def _offset(layout: _Layout, key: Key) -> Optional[int]:
    start, members = layout.get(key[:2]) or (None, ())
    if start is None or len(key) < 3:
        return start
    return start + members.index(key[2]) * len(FIELDS[key[0]]) if key[2] in members else None


def _thin(frames: List[HistoryFrame], step_s: float, detail_s: float) -> List[HistoryFrame]:
    """Of the old frames in each step, the last one stands for the rest."""
    recent = frames[-1].time - detail_s
    kept: List[HistoryFrame] = []
    for frame in frames:
        if kept and frame.time < recent and frame.time // step_s == kept[-1].time // step_s:
            frame = frame._replace(span_s=frame.span_s + kept.pop().span_s)
        kept.append(frame)
    return kept


def _size(frames: List[HistoryFrame]) -> int:
    layouts = {id(frame.layout): len(frame.layout) for frame in frames}
    return sum(4 * len(frame.values) for frame in frames) + _KEY_BYTES * sum(layouts.values())


def _mean(values: List[Optional[float]]) -> Optional[float]:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


@functools.lru_cache(256)
def _labels(indexes_and_kinds: Tuple[Tuple[int, str], ...]) -> Tuple[str, ...]:
    """Most nodes have the same, so they share one tuple."""
    return tuple(Gpu(index, kind=kind).label for index, kind in indexes_and_kinds)


def _readings(cluster: Cluster) -> Tuple[_Layout, List[Optional[float]]]:
    layout: _Layout = {}
    flat: List[Optional[float]] = []

    def put(key: Key, values: Sequence[Optional[float]], members: Sequence[str] = ()) -> None:
        layout[key] = (len(flat), members)
        flat.extend(values)

    everywhere: List[Optional[float]] = []
    allocated: List[Optional[float]] = []  # as in the header, these count if there are any
    name_of = attrgetter("index", "kind")
    for node in cluster.nodes:
        if not node.fresh:
            continue
        gpus, labels = node.gpus, _labels(tuple(map(name_of, node.gpus)))
        of_gpus: List[Optional[float]] = []
        for gpu in gpus:
            used, total = gpu.mem_used_bytes, gpu.mem_total_bytes
            fill = 100 * used / total if total and used is not None else None
            of_gpus += (gpu.util_percent, fill, gpu.power_watts)
            if gpu.owners or gpu.allocation not in (FREE, UNMANAGED, None):
                allocated.append(gpu.util_percent)
        put(("gpu", node.id), of_gpus, labels)
        links = list(map(_links_of, gpus))
        if links.count(_NO_LINKS) < len(links):
            put(("link", node.id), [value for each in links for value in each], labels)
        if node.rdma:
            rates = [
                rate for port in node.rdma for rate in (port.rx_bytes_per_s, port.tx_bytes_per_s)
            ]
            put(("rdma", node.id), rates, [rdma_key(node, port)[2] for port in node.rdma])
        utils, fills = of_gpus[0::3], of_gpus[1::3]
        everywhere += utils
        put(node_key(node), (
            node.cpu_percent, percent(node.mem_used_bytes, node.mem_total_bytes),
            _mean(utils), _mean(fills), node.net_rx_bytes_per_s, node.net_tx_bytes_per_s,
            node.disk_read_bytes_per_s, node.disk_write_bytes_per_s,
            node.disk_reads_per_s, node.disk_writes_per_s,
        ))  # fmt: skip
    put(CLUSTER_KEY, [_mean(allocated or everywhere)])
    for job in cluster.jobs:
        if job.active:
            put(job_key(job.label), (job.gpu_util_percent, job.gpus_held))
    for rank in (rank for run in cluster.train_runs if run.active for rank in run.ranks):
        put(rank_key(rank.actor_id), [None if rank.lifetime else rank.blocked_percent])
    return layout, flat
