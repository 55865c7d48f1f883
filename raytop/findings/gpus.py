"""What is wrong with a GPU itself: its memory, its clocks, its errors."""

from collections import Counter
from typing import Dict, Iterator, List, Optional, Set, Tuple

from raytop import units
from raytop.findings.context import RuleContext, about_gpus, labels, listed
from raytop.findings.rule import rule
from raytop.health.gpus import IDLE_PERCENT, GpuRef, median
from raytop.model import CRITICAL, FREE, GIB, INFO, SEVERITY_RANK, WARNING, Finding, Gpu, Node

UNACCOUNTED_BYTES = GIB  # held on a GPU that Ray counts as free is unaccounted
HANDOVER_S = 20.0  # of that make it a warning, since Ray's owners lag

FULL_PERCENT = 97.0  # a GPU's memory is full
WATCHED_PERCENT = 95.0  # from here on its peaks are kept
RISE_POINTS = 0.15  # make a new peak
RISING_S = 900.0  # within which two new peaks are a rise
ABOVE_PEERS_POINTS = 15.0  # over its peers' median is far above them
ABOVE_PEERS_S = 60.0  # of that make it a warning

# A power cap under load, and the clocks of an idle card, are normal.
_THROTTLES = {
    "hw_thermal": "too hot",
    "sw_thermal": "too hot",
    "power_brake": "power brake",
    "hw_slowdown": "hardware slowdown",
}
_XIDS = {
    13: (INFO, "a program's fault"),
    31: (INFO, "a program's bad address"),
    43: (INFO, "a program's fault"),
    # dcgm-exporter keeps only the last XID, and a fatal one is often followed by 45.
    45: (INFO, "a program was ended; this may be the trace of an earlier error, see dmesg"),
    48: (CRITICAL, "double-bit ECC error"),
    63: (INFO, "a memory row awaits remapping"),
    64: (CRITICAL, "memory remapping failed"),
    74: (CRITICAL, "NVLink error"),
    79: (CRITICAL, "fell off the bus"),
    94: (WARNING, "contained ECC error"),
    95: (CRITICAL, "uncontained ECC error"),
    119: (CRITICAL, "firmware timed out"),
    120: (CRITICAL, "firmware error"),
    154: (WARNING, "its driver advises a recovery from an earlier error, see dmesg"),
    **dict.fromkeys((46, 62, 109, 110, 136, 140, 143, 155, 156, 158), (CRITICAL, "needs a reset")),
    **dict.fromkeys((92, 93, 121, 137, 160), (INFO, "needs no action")),
}

_RECOVERIES = {
    "reset": (CRITICAL, "needs a reset, says its driver"),
    "reboot": (CRITICAL, "needs its node rebooted, says its driver"),
    "drain p2p": (CRITICAL, "needs its peer-to-peer traffic stopped, says its driver"),
    "drain and reset": (WARNING, "needs a reset once its work has ended, says its driver"),
    "recover imex domain": (CRITICAL, "needs its IMEX domain recovered, says its driver"),
    "bus reset": (CRITICAL, "needs its PCIe bus reset, says its driver"),
    "system reboot": (CRITICAL, "needs its whole system rebooted, says its driver"),
}

_NEVER = float("-inf")
# The highest fill, when the last two new highs came, and when it was last near full.
_Climb = Tuple[float, float, float, float]


@rule(
    "gpu_unaccounted",
    "a GPU that Ray counts as free holds over 1 GiB",
    order=70,
    gpu_reading="allocation",
)
def gpu_unaccounted(context: RuleContext) -> Iterator[Finding]:
    """Over 1 GiB on a GPU that Ray counts as free. If it was seen to begin, info for 20 s."""
    for node in context.fresh:
        for gpu in node.gpus:
            if gpu.allocation != FREE or (gpu.mem_used_bytes or 0) <= UNACCOUNTED_BYTES:
                continue
            streak = context.memory.streak(("unaccounted", node.id, gpu.label), HANDOVER_S, node.id)
            settled = streak.began_s < HANDOVER_S or streak.proven
            text = f"holds {units.size(gpu.mem_used_bytes)}, but Ray thinks it is free"
            finding = about_gpus(
                "gpu_unaccounted", WARNING if settled else INFO, [(node, gpu)], text
            )
            yield _with_culprit(context, node, gpu, finding)


@rule(
    "gpu_memory_high",
    "a GPU's memory is 97% full, and rising or far above its peers",
    order=160,
    gpu_reading="mem_used_bytes",
    ends_with_job=True,
)
def gpu_memory_high(context: RuleContext) -> Iterator[Finding]:
    """97% full, and either rising or 15 points above the median of two or more peers.

    Rising is two new highs, each by 0.15 points, in 15 minutes: the same peak in every
    step is not. Above its peers is info for the first minute.
    """
    rising = _rising(context)
    if not rising:
        return
    for group in context.peer_groups:
        full = [place for place in group.places if id(place[1]) in rising]
        climbing = [place for place in full if rising.pop(id(place[1]))[1]]
        if climbing:
            yield _filling(climbing)
        elif full:
            fills = [gpu.mem_percent for _, gpu in group.places]
            peers = [fill for fill in fills if fill is not None and fill < FULL_PERCENT]
            if len(peers) > len(full) and median(peers) <= _fill(full) - ABOVE_PEERS_POINTS:
                key = ("fuller", group.jobs, group.name)
                streak = context.memory.streak(key, ABOVE_PEERS_S, full[0][0].id)
                text = f"memory is {_fill(full):.0f}% full; its peers are at {median(peers):.0f}%"
                severity = WARNING if streak.proven else INFO
                yield about_gpus("gpu_memory_high", severity, full, text)
    yield from (_filling([place]) for place, is_rising in rising.values() if is_rising)


@rule(
    "gpu_throttled", "heat or a power fault slows a GPU", order=170, gpu_reading="throttle_reasons"
)
def gpu_throttled(context: RuleContext) -> Iterator[Finding]:
    """The driver slows a GPU for heat or a power fault. One line for each node."""
    for node in context.fresh:
        slowed = [gpu for gpu in node.gpus if gpu.throttle_reasons and _throttle(gpu)]
        if slowed:
            causes = sorted({_throttle(gpu) or "" for gpu in slowed})
            heat = max(gpu.temperature_c or 0 for gpu in slowed)
            text = f"throttled: {', '.join(causes)}" + (f" ({heat:.0f} C)" if heat else "")
            yield about_gpus("gpu_throttled", WARNING, [(node, gpu) for gpu in slowed], text)


@rule(
    "gpu_error",
    "a GPU is lost, needs a reset, or has bad memory, an XID or a narrow PCIe link",
    order=30,
    gpu_reading="mem_used_bytes",
)
def gpu_error(context: RuleContext) -> Iterator[Finding]:
    """Critical: a lost GPU, an uncorrected ECC error, a failed remap, a reset, a fatal XID.

    A pending remap and a narrow PCIe link are warnings. A program's own XID is info.
    """
    narrow = _narrow_links(context)
    for node in context.fresh:
        alike: Dict[Tuple[str, str], List[GpuRef]] = {}
        for gpu in node.gpus:
            has_health = gpu.row_remap or gpu.recovery_action or narrow
            if gpu.lost or gpu.ecc_uncorrected or gpu.xid or has_health:
                errors = _errors(gpu, narrow.get((node.id, gpu.label)))
                if errors:
                    severity = max((each for each, _ in errors), key=SEVERITY_RANK.__getitem__)
                    text = "; ".join(text for _, text in errors)
                    alike.setdefault((severity, text), []).append((node, gpu))
        for (severity, text), places in alike.items():
            yield about_gpus("gpu_error", severity, places, text)


def _with_culprit(context: RuleContext, node: Node, gpu: Gpu, finding: Finding) -> Finding:
    processes = sorted(gpu.processes or (), key=lambda process: -(process.mem_bytes or 0))
    if not processes:
        return finding
    pid, user = processes[0].pid, processes[0].user
    for actor in context.residents.get(node.id, ()):
        if actor.pid == pid:
            message = f"{finding.message} (pid {pid}, actor {actor.label})"
            return finding._replace(message=message, jobs=labels([actor.job]), actor_id=actor.id)
    pids = listed([str(process.pid) for process in processes], 1)
    who = f"pid {pids}, {user}" if user else f"pid {pids}"
    return finding._replace(message=f"{finding.message} ({who})")


def _rising(context: RuleContext) -> Dict[int, Tuple[GpuRef, bool]]:
    """The full GPUs, by id(), and whether each is rising."""
    now_s = context.memory.uptime_s
    climbs: Dict[Tuple[str, str, int], _Climb] = {
        key: climb
        for key, climb in context.memory.recall("climbs", {}).items()
        if now_s - climb[3] <= RISING_S
    }
    full = {}
    for node in context.fresh:
        for gpu in node.gpus:
            used, total = gpu.mem_used_bytes, gpu.mem_total_bytes
            if not used or not total or 100 * used < WATCHED_PERCENT * total:
                continue
            fill, key = 100 * used / total, (node.id, gpu.kind, gpu.index)
            high, before_s, latest_s, _ = climbs.get(key) or (fill, _NEVER, _NEVER, now_s)
            if fill >= high + RISE_POINTS:
                high, before_s, latest_s = fill, latest_s, now_s
            climbs[key] = (high, before_s, latest_s, now_s)
            if fill >= FULL_PERCENT:
                full[id(gpu)] = ((node, gpu), now_s - before_s <= RISING_S)
    context.memory.keep("climbs", climbs)
    return full


def _fill(places: List[GpuRef]) -> float:
    return max(gpu.mem_percent or 0.0 for _, gpu in places)


def _filling(places: List[GpuRef]) -> Finding:
    left = min((gpu.mem_total_bytes or 0) - (gpu.mem_used_bytes or 0) for _, gpu in places)
    text = f"memory is {_fill(places):.0f}% full and rising: {units.size(max(left, 0))} left"
    return about_gpus("gpu_memory_high", WARNING, places, text)


def _throttle(gpu: Gpu) -> Optional[str]:
    reasons = gpu.throttle_reasons or ()
    for reason, cause in _THROTTLES.items():
        if reason in reasons:
            # Some cards raise the software flag whenever they rest.
            resting = gpu.util_percent is not None and gpu.util_percent < IDLE_PERCENT
            if reason != "sw_thermal" or not resting:
                return cause
    return None


def _errors(gpu: Gpu, peers_width: Optional[int]) -> List[Tuple[str, str]]:
    """Each fault's severity and text."""
    errors = []
    if gpu.lost:
        errors.append((CRITICAL, "lost: the driver cannot reach it"))
    if gpu.ecc_uncorrected:
        errors.append((CRITICAL, f"reports uncorrected ECC errors: {gpu.ecc_uncorrected}"))
    if gpu.row_remap == "failed":
        errors.append((CRITICAL, "failed to remap a bad memory row: the card may need replacing"))
    if gpu.recovery_action in _RECOVERIES:
        errors.append(_RECOVERIES[gpu.recovery_action])
    if gpu.row_remap == "pending":
        errors.append((WARNING, "has a bad memory row that is remapped only at the next reset"))
    if peers_width:
        errors.append(
            (WARNING, f"has a PCIe link of x{gpu.pcie_width}; its peers have x{peers_width}")
        )
    if gpu.xid:
        severity, meaning = _XIDS.get(gpu.xid, (WARNING, ""))
        errors.append(
            (severity, f"last reported XID {gpu.xid}" + (f": {meaning}" if meaning else ""))
        )
    return errors


def _narrow_links(context: RuleContext) -> Dict[Tuple[str, str], int]:
    """By node and GPU, the width that most of its peers have, where its own link is narrower.

    Peers are cards of its model in its node; with fewer than three there, in all such nodes.
    """
    groups: Dict[object, List[GpuRef]] = {}
    for node in context.fresh:
        for gpu in node.gpus:
            if gpu.pcie_width:
                place = node.id if len(node.gpus) > 2 else len(node.gpus)
                groups.setdefault((place, gpu.name), []).append((node, gpu))
    before: Set[Tuple[str, str]] = context.memory.recall("narrow links", set())
    narrow = {}
    for places in groups.values():
        usual, count = Counter(gpu.pcie_width or 0 for _, gpu in places).most_common(1)[0]
        if len(places) / 2 < count < len(places):
            for node, gpu in places:
                # An idle card may narrow its link to save power, so it must be seen under load.
                loaded = (gpu.util_percent or 0) >= IDLE_PERCENT or (node.id, gpu.label) in before
                if loaded and (gpu.pcie_width or 0) < usual:
                    narrow[node.id, gpu.label] = usual
    context.memory.keep("narrow links", set(narrow))
    return narrow
