"""The table of the top-cluster.py script, which other programs read: its form never changes."""

from typing import Iterable, List, Optional, Sequence

from raytop import text
from raytop.model import Cluster, Node, percent
from raytop.units import UNKNOWN, local_time

_CELL = 10


def top_cluster(cluster: Cluster) -> str:
    """With its last newline. Means and sums leave out what is unknown."""
    rows = [["name", "util", "power", "memory", "nprocs"], _row("cluster", cluster.nodes)]
    rows += (_row(node.hostname, [node]) for node in cluster.nodes)
    lines = ("\t".join(" " * (_CELL - text.width(cell)) + cell for cell in row) for row in rows)
    seconds, micro = divmod(round(cluster.time * 1e6), 1000000)
    return "\n".join([f"==={local_time(seconds)}.{micro:06}", *lines, "===\n"])


def _row(name: str, nodes: Sequence[Node]) -> List[str]:
    gpus = [gpu for node in nodes if node.fresh for gpu in node.gpus]
    counts = [len(gpu.processes) for gpu in gpus if gpu.processes is not None]
    return [
        name,
        _mean(gpu.util_percent for gpu in gpus),
        _mean(percent(gpu.power_watts, gpu.power_limit_watts) for gpu in gpus),
        _mean(gpu.mem_percent for gpu in gpus),
        str(sum(counts)) if counts else UNKNOWN,
    ]


def _mean(values: Iterable[Optional[float]]) -> str:
    known = [value for value in values if value is not None]
    return f"{sum(known) / len(known):.1f}%" if known else UNKNOWN
