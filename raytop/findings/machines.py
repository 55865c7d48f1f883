"""A machine that does not answer, or is running out of something."""

import math
from itertools import accumulate
from typing import Iterator, List, NamedTuple, Optional, Tuple

from raytop import units
from raytop.findings.context import RuleContext, labels, shortened
from raytop.findings.rule import rule
from raytop.model import (
    CONNECTING,
    CRITICAL,
    GIB,
    INFO,
    STALE_S,
    UNREACHABLE,
    WARNING,
    Disk,
    Finding,
    Node,
    Process,
    percent,
)

MEMORY_PERCENT = 90.0  # of memory; by default Ray kills workers at 95%
DISK_PERCENT = 90.0  # of a disk; Ray cannot spill past 95%
OBJECT_STORE_PERCENT = 75.0  # of an object store; Ray spills from 80%
CLEARS_POINTS = 2.0  # a reading must fall this far under its threshold, so that it does not flap

RISING_FROM_PERCENT = 75.0  # of memory; under it, a rise may be a cache that fills
RISING_S = 120.0  # is the shortest steady rise
STEADY_SHARE = 0.6  # of a steady rise's fastest third is the least for its slowest
FORECAST_FACTOR = 2.0  # a forecast reaches this many times as far as the rise has lasted
GROWER_SHARE = 0.5  # of the rise must be in Ray's workers for one to be named
_SAMPLE_S, _STRIDES = RISING_S / 3, (1, 2, 4, 8, 16, 32)

# Ray's defaults.
_KILLS_PERCENT = 95
_FAILS_PERCENT = 95
_SPILLS_PERCENT = 80


class _Peak(NamedTuple):
    at_s: float
    used: int  # the most since the sample before
    workers: Tuple[Process, ...]


@rule("host_unreachable", "a host does not answer", order=20)
def host_unreachable(context: RuleContext) -> Iterator[Finding]:
    """Critical: a watched host does not answer. Info for 30 s while it is only connecting."""
    for node in context.cluster.nodes:
        if node.state != UNREACHABLE:
            continue
        connecting = node.state_message == CONNECTING
        if connecting and context.memory.known_for_s(("connecting", node.id)) < STALE_S:
            yield _about("host_unreachable", INFO, node, "has not answered yet")
        else:
            reason = "no answer" if connecting else shortened(node.state_message or "no answer")
            finding = _about("host_unreachable", CRITICAL, node, f"is unreachable: {reason}")
            yield finding._replace(since=node.end_time)


@rule("agent_port_taken", "a node's Ray agent could not bind its port", order=125)
def agent_port_taken(context: RuleContext) -> Iterator[Finding]:
    """A warning on the head, whose agent starts the submitted jobs. Info on any other node."""
    for node in context.cluster.nodes:
        if node.agent_unbound:
            text = (
                "takes no job submissions: its Ray agent could not bind its port, which another "
                "Ray on that machine may hold. Start Ray with a free --dashboard-agent-listen-port"
            )
            yield _about("agent_port_taken", WARNING if node.head else INFO, node, text)


@rule(
    "memory_high",
    "a node's memory is near the level where Ray kills workers",
    order=130,
    node_reading="mem_used_bytes",
)
def memory_high(context: RuleContext) -> Iterator[Finding]:
    """A node's memory is 90% full."""
    for node in context.fresh:
        used, total = node.mem_used_bytes, node.mem_total_bytes
        fill = percent(used, total)
        if _is_over(context, "memory", node, fill, MEMORY_PERCENT):
            text = f"memory is {fill:.0f}% full ({units.size(used)} of {units.size(total)})"
            if context.cluster.ray:
                text += f"; Ray kills workers at {_KILLS_PERCENT}%"
            yield _about("memory_high", WARNING, node, text)


@rule("memory_rising", "a node's memory rises steadily towards a kill", order=129)
def memory_rising(context: RuleContext) -> Iterator[Finding]:
    """75% full, and its peaks have risen steadily for two minutes to an hour."""
    now_s = context.memory.uptime_s
    for node in context.cluster.nodes:
        peaks: List[_Peak] = context.memory.recall(("peaks", node.id), [])
        context.memory.keep(("peaks", node.id), peaks)
        used, total = node.mem_used_bytes, node.mem_total_bytes
        if not node.fresh or not used or not total:
            continue
        is_open = peaks and math.ceil(peaks[-1].at_s / _SAMPLE_S) == math.ceil(now_s / _SAMPLE_S)
        peaks.append(_Peak(now_s, max(used, peaks.pop().used if is_open else 0), node.workers))
        del peaks[: -3 * _STRIDES[-1] - 2]
        limit = total * (_KILLS_PERCENT / 100 if context.cluster.ray else 1)
        rise = _steady_rise(peaks, limit) if 100 * used >= RISING_FROM_PERCENT * total else None
        if rise:
            began_s, rate, left_s = rise
            end = "Ray will kill a worker" if context.cluster.ray else "it will run out"
            end += f" in about {units.duration(left_s)}" if left_s > 0 else " at any moment"
            text = (
                f"memory is {used / total:.0%} full and rises by {units.size(60 * rate)} a minute"
            )
            finding = _about("memory_rising", WARNING, node, f"{text}: {end}")
            read = [each for each in peaks if each.at_s >= began_s and each.workers]
            yield _with_grower(context, finding, read, rate)


def _steady_rise(peaks: List[_Peak], limit: float) -> Optional[Tuple[float, float, float]]:
    """When it began, its bytes a second, and the time left. Only new highs count as a rise."""
    highs = list(zip((each.at_s for each in peaks), accumulate((each.used for each in peaks), max)))
    now_s, high = highs[-1]
    earlier = [each for each in highs if now_s - each[0] >= _SAMPLE_S]
    for stride in _STRIDES:
        points = [(now_s, high), *earlier[-stride::-stride][:3]]
        rates = [(new[1] - old[1]) / (new[0] - old[0]) for new, old in zip(points, points[1:])]
        span_s = now_s - points[-1][0]
        if len(rates) == 3 and span_s >= RISING_S and min(rates) >= STEADY_SHARE * max(rates) > 0:
            left_s = (limit - high) / rates[0]
            if left_s <= FORECAST_FACTOR * span_s:
                return points[-1][0], rates[0], left_s
    return None


def _with_grower(context: RuleContext, finding: Finding, read: List[_Peak], rate: float) -> Finding:
    """Names the worker that grew most, if Ray's workers together account for the rise."""
    actors = {actor.pid: actor for actor in context.residents.get(finding.node_id, ())}
    finding = finding._replace(jobs=labels(actor.job for actor in actors.values()))
    if len(read) < 2:
        return finding
    before = {each.pid: each.mem_bytes or 0 for each in read[0].workers}
    now = {each.pid: each.mem_bytes or 0 for each in read[-1].workers}
    grown = {pid: now[pid] - before.get(pid, now[pid]) for pid in now}
    pid = max(grown, key=grown.__getitem__)
    if sum(grown.values()) < GROWER_SHARE * rate * (read[-1].at_s - read[0].at_s):
        return finding
    actor = actors.get(pid)
    who = f"{actor.label} (pid {pid})" if actor else f"pid {pid}"
    message = f"{finding.message}; {who} grows most, and holds {units.size(now[pid])}"
    jobs = labels([actor.job]) if actor else finding.jobs
    return finding._replace(message=message, jobs=jobs, actor_id=actor.id if actor else None)


@rule(
    "disk_full",
    "a disk is near the level where Ray fails to spill",
    order=140,
    node_reading="disks",
)
def disk_full(context: RuleContext) -> Iterator[Finding]:
    """A node's fullest disk is 90% full. A container's read-only image is only info."""
    for node in context.fresh:
        disks = [disk for disk in node.disks if (disk.total_bytes or GIB) >= GIB]
        full = [disk for disk in disks if _fill(disk) >= DISK_PERCENT - CLEARS_POINTS]
        if not full:
            continue
        images = [disk for disk in full if len(full) < len(disks) and _is_image(disk)]
        disk = max(full, key=lambda each: (each not in images, _fill(each)))
        if _is_over(context, "disk", node, _fill(disk), DISK_PERCENT):
            text = f"disk {disk.mount} is {_fill(disk):.0f}% full"
            text += "" if disk.free_bytes is None else f" ({units.size(disk.free_bytes)} left)"
            if disk in images:
                text += "; it may be a read-only image"
            elif context.cluster.ray:
                text += f"; Ray cannot spill past {_FAILS_PERCENT}%"
            yield _about("disk_full", INFO if disk in images else WARNING, node, text)


@rule(
    "object_store_full",
    "an object store is near the level where Ray spills",
    order=150,
    node_reading="object_store_total_bytes",
)
def object_store_full(context: RuleContext) -> Iterator[Finding]:
    """A node's object store is 75% full, or is spilling. Info once objects only remain on disk."""
    for node in context.fresh:
        total = node.object_store_total_bytes
        fill = percent(node.object_store_used_bytes, total)
        is_full = _is_over(context, "store", node, fill, OBJECT_STORE_PERCENT)
        if is_full or node.spilling or node.spilled_bytes:
            text = f"object store is {units.whole(fill, '%')} full (of {units.size(total)})"
            severity = WARNING if is_full or node.spilling else INFO
            yield _about("object_store_full", severity, node, f"{text}; {_spill(node)}")


def _spill(node: Node) -> str:
    if node.spilled_bytes is None:
        return f"Ray spills to disk from {_SPILLS_PERCENT}%"
    if not node.spilled_bytes and not node.spilling:
        return f"nothing is spilled to disk, which starts at {_SPILLS_PERCENT}%"
    spilled = f"{units.size(node.spilled_bytes)} has spilled to disk"
    if node.spilling is None:
        return spilled
    return f"{spilled}, and it is {'still' if node.spilling else 'no longer'} spilling"


def _is_over(
    context: RuleContext, what: str, node: Node, fill: Optional[float], limit: float
) -> bool:
    if fill is None or fill < limit - CLEARS_POINTS:
        return False
    over = fill >= limit or context.memory.recall((what, node.id), False)
    context.memory.keep((what, node.id), over)
    return bool(over)


def _fill(disk: Disk) -> float:
    """As df has it: the blocks kept for root are of no use to a job."""
    used, free = disk.used_bytes, disk.free_bytes
    return percent(used, disk.total_bytes if used is None or free is None else used + free) or 0.0


def _is_image(disk: Disk) -> bool:
    return disk.mount == "/" and disk.free_bytes == 0 and disk.used_bytes == disk.total_bytes


def _about(kind: str, severity: str, node: Node, text: str) -> Finding:
    return Finding(kind, severity, node.hostname, f"{node.hostname} {text}", node_id=node.id)
