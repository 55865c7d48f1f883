"""The last hour of readings, in bounded memory, for graphs and findings.

A History is immutable, so the screen can draw from one while a worker makes the next.
"""

import functools
import math
from array import array
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Tuple

from raytop.latency import yield_to_ui
from raytop.model import MIB, Cluster, Gpu, Node, RdmaPort, percent

KEEP_S = 3600.0
FULL_DETAIL_S = 120.0
CAP_BYTES = 24 * MIB
_KEY_BYTES = 200

Key = Tuple[str, ...]

# A key's first item names its fields.
FIELDS = {
    "cluster": ("util",),
    "gpu": ("util", "mem", "power"),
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


def rdma_key(node: Node, port: RdmaPort) -> Key:
    return ("rdma", node.id, port.device, str(port.port))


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


class _Frame(NamedTuple):
    time: float
    span_s: float
    offsets: Dict[Key, int]  # shared between frames while nothing comes or goes
    values: "array[float]"


class History(NamedTuple):
    frames: Tuple[_Frame, ...] = ()
    step_s: float = 10.0  # between the frames kept beyond FULL_DETAIL_S

    def add(self, cluster: Cluster, interval_s: float) -> "History":
        """A longer silence than a few `interval_s` stays a gap."""
        offsets: Dict[Key, int] = {}
        flat: List[Optional[float]] = []
        for key, readings in _readings(cluster):
            offsets[key] = len(flat)
            flat += readings
        values = array("f", [math.nan if value is None else value for value in flat])
        frames = [each for each in self.frames if 0 < cluster.time - each.time <= KEEP_S]
        span_s = cluster.time - frames[-1].time if frames else interval_s
        if span_s > 3 * interval_s + 5:
            span_s = interval_s
        if frames and frames[-1].offsets == offsets:
            offsets = frames[-1].offsets
        frames.append(_Frame(cluster.time, span_s, offsets, values))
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
        """Oldest first. The value is None where it was unknown or stale, or the key absent."""
        column = FIELDS[key[0]].index(field)
        samples = []
        layout = offset = None
        for time, span_s, offsets, values in reversed(self.frames):
            if time < since:
                break
            if offsets is not layout:
                layout, offset = offsets, offsets.get(key)
            value = math.nan if offset is None else values[offset + column]
            samples.append(_sample((time, span_s, None if value != value else value)))
        return samples[::-1]

    @property
    def size_bytes(self) -> int:
        return _size(list(self.frames))


def _thin(frames: List[_Frame], step_s: float, detail_s: float) -> List[_Frame]:
    """Of the old frames in each step, the last one stands for the rest."""
    recent = frames[-1].time - detail_s
    kept: List[_Frame] = []
    for frame in frames:
        if kept and frame.time < recent and frame.time // step_s == kept[-1].time // step_s:
            frame = frame._replace(span_s=frame.span_s + kept.pop().span_s)
        kept.append(frame)
    return kept


def _size(frames: List[_Frame]) -> int:
    layouts = {id(frame.offsets): len(frame.offsets) for frame in frames}
    return sum(4 * len(frame.values) for frame in frames) + _KEY_BYTES * sum(layouts.values())


def _mean(values: List[Optional[float]]) -> Optional[float]:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def _readings(cluster: Cluster) -> Iterator[Tuple[Key, Tuple[Optional[float], ...]]]:
    everywhere: List[Optional[float]] = []
    for node in cluster.nodes:
        yield_to_ui()
        if not node.fresh:
            continue
        utils = [gpu.util_percent for gpu in node.gpus]
        fills = [gpu.mem_percent for gpu in node.gpus]
        everywhere += utils
        for gpu, fill in zip(node.gpus, fills):
            yield gpu_key(node, gpu), (gpu.util_percent, fill, gpu.power_watts)
        for port in node.rdma:
            yield rdma_key(node, port), (port.rx_bytes_per_s, port.tx_bytes_per_s)
        yield node_key(node), (
            node.cpu_percent, percent(node.mem_used_bytes, node.mem_total_bytes),
            _mean(utils), _mean(fills), node.net_rx_bytes_per_s, node.net_tx_bytes_per_s,
            node.disk_read_bytes_per_s, node.disk_write_bytes_per_s,
            node.disk_reads_per_s, node.disk_writes_per_s,
        )  # fmt: skip
    yield CLUSTER_KEY, (_mean(everywhere),)
    for job in cluster.jobs:
        if job.active:
            yield job_key(job.label), (job.gpu_util_percent, job.gpus_held)
    for run in cluster.train_runs:
        for rank in run.ranks if run.active else ():
            yield rank_key(rank.actor_id), (None if rank.lifetime else rank.blocked_percent,)
