"""The lines above every view: what is watched, and the cluster's totals."""

from typing import List, NamedTuple, Optional, Sequence, Tuple

from raytop import units
from raytop.model import ALIVE, FREE, GIB, UNMANAGED, Allocation, Cluster, Node, Sources, Usage
from raytop.model import percent as percent_of
from raytop.views import jobs
from raytop.views.findings import is_about_source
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
    known = [(used, limit) for used, limit in pairs if used is not None and limit]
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


def _nodes(context: Context) -> Line:
    """Nodes that ended before --since are not counted."""
    cluster, cutoff = context.unfiltered, context.now - context.since_s
    gone = [n for n in cluster.nodes if n.state != ALIVE and (n.end_time or cutoff) >= cutoff]
    what, state = ("nodes", "dead") if cluster.ray else ("hosts", "unreachable")
    said = [(f"{what} ", DIM), (f"{totals_of(context).alive} alive", PLAIN)]
    if gone:
        planned = all(node.expected_death for node in gone)
        said.append((f", {len(gone)} {state}", DIM if planned else CRIT))
    return said


def _slurm(job: Allocation, now: float) -> Line:
    left_s = job.end_time and job.end_time - now
    if job.state == "PENDING":
        said = f"pending ({job.reason})" if job.reason else "pending"
        if job.start_time and job.start_time > now:
            said += f", starts in {units.duration(job.start_time - now)}"
    elif job.state and job.state != "RUNNING":
        said = job.state
    elif left_s is not None and left_s < 0:
        said = "past its time limit"
    else:
        said = "no time limit" if left_s is None else f"{units.duration(left_s)} left"
    calm = job.state in (None, "RUNNING") and (left_s is None or left_s >= _LITTLE_TIME_S)
    return [(f"Slurm {job.job_id} ", DIM), (said, PLAIN if calm else WARN)]


def _title_parts(context: Context) -> List[Tuple[int, Line]]:
    cluster = context.unfiltered
    parts: List[Tuple[int, Line]] = [(0, [("raytop", KEY)])]
    if cluster.demo:
        parts.append((0, [("DEMO", MATCH)]))
    elif cluster.address:
        parts.append((3, [(cluster.address, PLAIN)]))
    if cluster.ray_version:
        parts.append((2, [(f"Ray {cluster.ray_version}", DIM)]))
    if cluster.start_time:
        parts.append((4, [(f"up {units.duration(context.age(cluster.start_time))}", DIM)]))
    if cluster.nodes:
        parts.append((1, _nodes(context)))
    if cluster.slurm:
        parts.append((0, _slurm(cluster.slurm, context.now)))
    if context.job is not None:
        parts.append((0, [(f"job {context.job_title(context.job)}", ACCENT)]))
    return parts


def title(context: Context, cells: Optional[int], corner: Line) -> Line:
    """`corner` is the clock. A narrow window loses the parts that matter least."""
    parts = context.once("title", lambda: _title_parts(context))
    if cells is None:
        return line.join([*(part for _, part in parts), corner])
    return line.spread(_fitting(parts, cells - line.width(corner) - 1, ("  ", " ")), corner, cells)


def old_lists(context: Context, beside_findings: bool = False) -> List[str]:
    """A sentence for each of Ray's lists that is shown although it is old or cut."""
    said = []
    for each in context.unfiltered.sources:
        if each.name in (Sources.JOBS, Sources.ACTORS, Sources.GROUPS) and each.age_s:
            if each.failing_s is not None:
                said.append(f"The {each.name} are {units.duration(each.age_s)} old: {each.error}")
            elif each.error and not (beside_findings and is_about_source(each.name, context)):
                said.append(f"The {each.name}: {each.error}")
    return said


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


def _fact(label: str, value: str) -> Line:
    return [(f"{label} ", BOLD), (value, PLAIN)]


def _meter(label: str, share: Optional[float], ramp: str, cells: int, context: Context) -> Line:
    if not cells:
        return [(f"{label} ", BOLD)]
    return [(f"{label} ", BOLD), *graphics.bar(share, cells, ramp, context.glyphs), (" ", PLAIN)]


def _allocated_and_busy(usage: Optional[Usage], busy: Optional[float]) -> Line:
    said = [(percent(busy), PLAIN), (" busy", DIM)]
    if usage is None:
        return said
    held = f"{units.amount(usage.used)}/{units.amount(usage.total)}"
    return [(held, PLAIN), (" allocated, ", DIM), *said]


def _gpus(context: Context, bar_cells: int) -> Line:
    resources, sums = context.unfiltered.resources, totals_of(context)
    kind = next((each for each in ("GPU", "TPU", "NPU") if each in resources), "GPU")
    if not sums.gpus and kind not in resources:
        return _fact("GPU", "none")
    usage = resources.get(kind)
    share = percent_of(*usage) if usage else sums.gpu_util_percent
    drawn = _meter(kind, share, graphics.WORK, bar_cells, context)
    return drawn + _allocated_and_busy(usage, sums.gpu_util_percent)


def _gpu_totals(context: Context) -> List[Tuple[int, Line]]:
    sums, ray = totals_of(context), context.unfiltered.ray
    if not sums.gpus:
        return []
    watts = "" if sums.power_watts is None else f"{units.count(sums.power_watts)}W"
    limit = "" if sums.power_percent is None else percent(sums.power_percent)
    parts = [
        (4 if ray else 1, _fact("GRAM", size_of(*sums.gram))),
        (5 if ray else 1, _fact("POWER", f"{watts} {limit}".strip() or units.UNKNOWN)),
    ]
    return parts if ray else [*parts, (2, _fact("PROCS", units.whole(sums.processes)))]


def _actors(context: Context) -> Line:
    said = jobs.counts_text(context.unfiltered.actor_counts)
    return _fact("ACTORS", units.UNKNOWN if said is None else said or "none")


def _reporting(context: Context) -> List[Tuple[int, Line]]:
    sums = totals_of(context)
    if sums.reporting >= sums.alive:
        return []
    return [(0, [(f"{sums.reporting} of {sums.alive} nodes reporting", WARN)])]


def short_summary(context: Context, cells: int) -> Line:
    """The totals in one line, for a low window."""
    sums = totals_of(context)
    parts = [
        (0, _gpus(context, 10)),
        *_gpu_totals(context),
        (3, _fact("CPU", percent(sums.cpu_percent))),
        (3, _fact("MEM", size_of(*sums.memory))),
    ]
    if context.unfiltered.ray:
        parts.append((6, _actors(context)))
    return _fitting(parts + _reporting(context), cells)


def summary(context: Context, cells: Optional[int]) -> List[Line]:
    cluster, sums = context.unfiltered, totals_of(context)
    if not cluster.nodes:
        return []
    bar_cells = 20 if cells and cells >= 120 else 0
    first = [(0, _gpus(context, bar_cells or 10)), *_gpu_totals(context)]
    cpu = _meter("CPU", sums.cpu_percent, graphics.WORK, bar_cells, context)
    cpu += _allocated_and_busy(cluster.resources.get("CPU"), sums.cpu_percent)
    memory = _meter("MEM", percent_of(*sums.memory), graphics.FILL, bar_cells // 2, context)
    memory += [(size_of(*sums.memory), PLAIN), (" used", DIM)]
    reserved = cluster.resources.get("memory", Usage()).used
    if reserved and reserved >= GIB:  # few jobs ask Ray for memory
        memory += [(", ", DIM), (units.size(reserved), PLAIN), (" allocated", DIM)]
    second = [(0, cpu), (1, memory)]
    if cluster.ray:
        first.append((1, _actors(context)))
        second.append((2, _fact("OBJECT STORE", size_of(*sums.object_store))))
    return [_fitting(first, cells), _fitting(second + _reporting(context), cells)]
