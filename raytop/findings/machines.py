"""A machine that does not answer, or is running out of something."""

from typing import Iterator, Optional

from raytop import units
from raytop.findings.context import RuleContext, shortened
from raytop.findings.rule import rule
from raytop.model import (
    CRITICAL,
    GIB,
    INFO,
    STALE_S,
    UNREACHABLE,
    WARNING,
    Disk,
    Finding,
    Node,
    percent,
)

MEMORY_PERCENT = 90.0
DISK_PERCENT = 90.0
OBJECT_STORE_PERCENT = 75.0
CLEARS_POINTS = 2.0  # a reading must fall this far under its threshold, so that it does not flap

# Ray's defaults.
_KILLS_PERCENT = 95
_FAILS_PERCENT = 95
_SPILLS_PERCENT = 80


@rule("host_unreachable", "a host does not answer", order=20)
def host_unreachable(context: RuleContext) -> Iterator[Finding]:
    """Critical: a watched host does not answer. Info for 30 s while it is only connecting."""
    for node in context.cluster.nodes:
        if node.state != UNREACHABLE:
            continue
        connecting = node.state_message == "connecting"
        if connecting and context.memory.known_for_s(("connecting", node.id)) < STALE_S:
            yield _about("host_unreachable", INFO, node, "has not answered yet")
        else:
            reason = "no answer" if connecting else shortened(node.state_message or "no answer")
            finding = _about("host_unreachable", CRITICAL, node, f"is unreachable: {reason}")
            yield finding._replace(since=node.end_time)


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
