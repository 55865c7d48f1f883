"""The lines above every view: what is watched, and the cluster's totals."""

from typing import List, NamedTuple, Optional, Sequence, Tuple

from raytop import units
from raytop.latency import yield_to_ui
from raytop.model import ALIVE, FREE, UNMANAGED, Cluster, Node, Usage
from raytop.model import percent as percent_of
from raytop.views import jobs
from raytop.widgets import graphics, line
from raytop.widgets.context import Context
from raytop.widgets.line import ACCENT, BOLD, CRIT, DIM, KEY, MATCH, PLAIN, WARN, Line
from raytop.widgets.table import mean, percent, size_of

_LITTLE_TIME_S = 900


class Totals(NamedTuple):
    """Over the nodes that have fresh readings: `reporting` of `alive`."""

    alive: int
    dead: int
    reporting: int
    gpus: int
    gpu_util_percent: Optional[float]  # of the allocated GPUs, or of all where Ray has none
    gram: Usage
    power_watts: Optional[float]
    power_percent: Optional[float]
    processes: Optional[int]
    cpu_percent: Optional[float]
    memory: Usage
    object_store: Usage


def _summed(pairs: Sequence[Tuple[Optional[float], Optional[float]]]) -> Usage:
    known = [(used, whole) for used, whole in pairs if used is not None and whole]
    return Usage(*map(sum, zip(*known))) if known else Usage()


def _cpu_time(node: Node) -> Tuple[Optional[float], float]:
    cores = node.cpu_count or 1
    return None if node.cpu_percent is None else node.cpu_percent * cores / 100, cores


def totals(cluster: Cluster) -> Totals:
    alive = [node for node in cluster.nodes if node.state == ALIVE]
    fresh = [node for node in alive if node.fresh]
    gpus = [gpu for node in fresh for gpu in node.gpus]
    taken = [gpu for gpu in gpus if gpu.owners or gpu.allocation not in (FREE, UNMANAGED, None)]
    watts = [gpu.power_watts for gpu in gpus if gpu.power_watts is not None]
    yield_to_ui()
    listed = [len(gpu.processes) for gpu in gpus if gpu.processes is not None]
    return Totals(
        len(alive),
        len(cluster.nodes) - len(alive),
        len(fresh),
        sum(len(node.gpus) for node in alive),
        mean([gpu.util_percent for gpu in taken or gpus]),
        _summed([(gpu.mem_used_bytes, gpu.mem_total_bytes) for gpu in gpus]),
        sum(watts) if watts else None,
        mean([percent_of(gpu.power_watts, gpu.power_limit_watts) for gpu in gpus]),
        sum(listed) if listed else None,
        percent_of(*_summed([_cpu_time(node) for node in fresh])),
        _summed([(node.mem_used_bytes, node.mem_total_bytes) for node in fresh]),
        _summed([(node.object_store_used_bytes, node.object_store_total_bytes) for node in fresh]),
    )


def totals_of(context: Context) -> Totals:
    return context.once("totals", lambda: totals(context.unfiltered))


def title(context: Context, cells: Optional[int], corner: Line) -> Line:
    """`corner` is the clock. A narrow window loses the parts that matter least."""
    cluster, sums = context.unfiltered, totals_of(context)
    parts: List[Tuple[int, Line]] = [(0, [("raytop", KEY)])]
    parts += [(0, [("DEMO", MATCH)])] * cluster.demo
    parts += [(3, [(cluster.address, PLAIN)])] if cluster.address and not cluster.demo else []
    parts += [(2, [(f"Ray {cluster.ray_version}", DIM)])] if cluster.ray_version else []
    if cluster.start_time:
        parts.append((4, [(f"up {units.duration(context.age(cluster.start_time))}", DIM)]))
    if cluster.nodes:
        what, gone = ("nodes", "dead") if cluster.ray else ("hosts", "unreachable")
        lost: Line = [(f", {sums.dead} {gone}", CRIT)] if sums.dead else []
        parts.append((1, [(f"{what} ", DIM), (f"{sums.alive} alive", PLAIN), *lost]))
    if cluster.slurm:
        left_s = cluster.slurm.end_time and cluster.slurm.end_time - context.now
        state = cluster.slurm.state if cluster.slurm.state != "RUNNING" else None
        left = state or ("no time limit" if left_s is None else f"{units.duration(left_s)} left")
        urgent = state or (left_s is not None and left_s < _LITTLE_TIME_S)
        parts.append(
            (0, [(f"Slurm {cluster.slurm.job_id} ", DIM), (left, WARN if urgent else PLAIN)])
        )
    if context.cluster is not cluster and len(context.cluster.jobs) == 1 < len(cluster.jobs):
        parts.append((0, [(f"job {context.cluster.jobs[0].label}", ACCENT)]))
    if cells is None:
        return line.join([*(part for _, part in parts), corner])
    return line.spread(_fitting(parts, cells - line.width(corner) - 1, ("  ", " ")), corner, cells)


def _fitting(
    parts: List[Tuple[int, Line]], cells: Optional[int], gaps: Sequence[str] = ("  ",)
) -> Line:
    """Drops the parts with the highest numbers until the rest fit."""
    for limit in sorted({drop for drop, _ in parts}, reverse=True):
        for gap in gaps:
            joined = line.join((part for drop, part in parts if drop <= limit), gap)
            if cells is None or line.width(joined) <= cells:
                return joined
    return joined


def _fact(label: str, value: str, *more: Tuple[str, str]) -> Line:
    return [(f"{label} ", BOLD), (value, PLAIN), *more]


def _allocated(usage: Usage, as_size: bool = False) -> str:
    return size_of(*usage) if as_size else f"{units.amount(usage.used)}/{units.amount(usage.total)}"


def summary(context: Context, cells: Optional[int]) -> List[Line]:
    cluster, sums = context.unfiltered, totals_of(context)
    if not cluster.nodes:
        return []
    resources, wide = cluster.resources, cells is None or cells >= 120
    alloc = (" allocated, " if wide else " alloc, ", DIM)

    def meter(label: str, share: Optional[float], ramp: str, size: int) -> Line:
        drawn = graphics.bar(share, size, ramp, context.glyphs) if size else []
        return [(f"{label} ", BOLD), *drawn, (" " * bool(size), PLAIN)]

    def beside(name: str, real: str, word: str) -> Line:
        held = (
            [(_allocated(resources[name], name == "memory"), PLAIN), alloc]
            if name in resources
            else []
        )
        return [*held, (real, PLAIN), (f" {word}", DIM)]

    kind = next((each for each in ("GPU", "TPU", "NPU") if each in resources), "GPU")
    share = percent_of(*resources[kind]) if kind in resources else sums.gpu_util_percent
    gpu = meter(kind, share, graphics.WORK, 20 if wide else 10)
    gpu += beside(kind, percent(sums.gpu_util_percent), "busy")
    first = [(0, gpu if sums.gpus else _fact("GPU", "none"))]
    if sums.gpus:
        first.append((2 if cluster.ray else 0, _fact("GRAM", size_of(*sums.gram))))
        watts = "" if sums.power_watts is None else f"{units.count(sums.power_watts)}W"
        limit = "" if sums.power_percent is None else percent(sums.power_percent)
        first.append((3 if cluster.ray else 0, _fact("POWER", f"{watts} {limit}".strip() or "?")))
    if cluster.ray:
        counts = jobs.counts_text(cluster.actor_counts)
        first.append((1, _fact("ACTORS", "?" if counts is None else counts or "none")))
    elif sums.gpus:
        first.append((1, _fact("PROCS", units.whole(sums.processes))))
    size = 20 * wide
    second = [
        (
            0,
            meter("CPU", sums.cpu_percent, graphics.WORK, size)
            + beside("CPU", percent(sums.cpu_percent), "busy"),
        ),
        (
            1,
            meter("MEM", percent_of(*sums.memory), graphics.FILL, size // 2)
            + beside("memory", size_of(*sums.memory), "used"),
        ),
    ]
    second += [(2, _fact("OBJ", size_of(*sums.object_store)))] if cluster.ray else []
    if sums.reporting < sums.alive:
        second.append((0, [(f"{sums.reporting} of {sums.alive} nodes reporting", WARN)]))
    return [_fitting(first, cells), _fitting(second, cells)]
