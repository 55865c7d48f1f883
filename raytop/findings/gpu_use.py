"""GPUs that do no useful work: idle, hung, or far behind their peers."""

from typing import Dict, Iterator, List, Tuple

from raytop import units
from raytop.findings.context import RuleContext, about_gpus, plural, shortened
from raytop.findings.rule import rule
from raytop.health import gpus
from raytop.health.gpus import (
    BUSY_PERCENT,
    IDLE_PERCENT,
    SPINNING_PERCENT,
    STRAGGLING_S,
    GpuRef,
    PeerGroup,
    median,
)
from raytop.health.job import STALLED
from raytop.model import GIB, INFO, WARNING, Finding

IDLE_S = 600.0  # for which all of a job's GPUs must be idle
LOADING_BYTES = GIB // 4  # a GPU's memory moves by more while a model loads
EMPTY_BYTES = 2 * GIB  # a GPU that holds less has no model yet
START_UP_S = 1800.0  # a job this young may leave empty GPUs idle while it fetches its model
FEWEST_PEERS = 3  # peers must work for a GPU to be an outlier


@rule(
    "gpu_idle",
    "all of a job's GPUs have been idle for ten minutes",
    order=190,
    gpu_reading="util_percent",
    ends_with_job=True,
)
def gpu_idle(context: RuleContext) -> Iterator[Finding]:
    """Every GPU of a job under 5% for ten minutes, while their memory stands still.

    Info while they are still empty in the job's first half hour, and for Serve's replicas.
    """
    for label, health in context.health.items():
        job, key, peer_groups = context.jobs[label], ("idle", label), health.groups
        if not peer_groups or not job.active or health.is_pausing:
            continue
        if any(
            (gpu.util_percent or 0) >= IDLE_PERCENT
            for group in peer_groups
            for _, gpu in group.places
        ):
            context.memory.keep(("was busy", label), True)
            continue
        worked = context.memory.recall(("was busy", label), False)
        context.memory.keep(("was busy", label), worked)
        places = [place for group in peer_groups for place in group.places]
        if gpus.are_partly_unseen(peer_groups) or len(places) < (job.gpus_held or 0) - 0.01:
            context.memory.pause(key)
            continue
        held_bytes = sum(gpu.mem_used_bytes or 0 for _, gpu in places) / len(places)
        streak = context.memory.streak(key, IDLE_S, level=held_bytes, drift=LOADING_BYTES)
        if streak.proven:
            young = job.start_time is not None and context.now - job.start_time < START_UP_S
            starting = young and not worked and held_bytes < EMPTY_BYTES
            said = f"has left its {plural(len(places), 'GPU')} idle"
            said += f" for {units.duration(streak.held_s)}"
            said += "; it may still be starting" if starting else ""
            is_expected = starting or all(group.serves for group in peer_groups)
            severity, since = INFO if is_expected else WARNING, context.began(streak)
            finding = Finding("gpu_idle", severity, label, f"job {job.title} {said}", since)
            yield finding._replace(jobs=(label,), gpus=gpus.ids(places), gist=f"it {said}")


@rule(
    "hang_suspected",
    "a job's GPUs spin near 100% at a flat, low power",
    order=60,
    gpu_reading="power_watts",
    ends_with_job=True,
)
def hang_suspected(context: RuleContext) -> Iterator[Finding]:
    """For three minutes a job's GPUs are at 95% or idle, and those at 95% draw a flat power
    (within 10%) that is under half of their own earlier draw: a collective that waits forever.
    """
    suspects = [
        (f"job {context.title(label)}", label, health.groups, health.power_drop)
        for label, health in context.health.items()
    ]
    for launch in (group for group in context.peer_groups if not group.jobs):
        drop = gpus.power_drop(context.memory, launch.name, [launch])
        suspects.append((shortened(launch.name, 40), "", [launch], drop))
    for who, label, groups, drop in suspects:
        if drop:
            places = gpus.places_in(groups)
            busy = sum((gpu.util_percent or 0) >= SPINNING_PERCENT for _, gpu in places)
            gist = f"{plural(busy, 'GPU')} near 100% at a flat {drop.watts:.0f} W"
            gist += f", down from {drop.earlier_watts:.0f} W"
            finding = Finding("hang_suspected", WARNING, label or who, f"{who} may hang: {gist}")
            since, jobs = context.began(drop.streak), (label,) if label else ()
            yield finding._replace(since=since, jobs=jobs, gpus=gpus.ids(places), gist=gist)


@rule(
    "gpu_outlier",
    "a few GPUs are far less busy than their peers",
    order=200,
    gpu_reading="util_percent",
    ends_with_job=True,
)
def gpu_outlier(context: RuleContext) -> Iterator[Finding]:
    """Up to a quarter of a class's GPUs under half the median, while three or more peers work.

    Info for the first minute. A GPU that has given up its memory is asleep, not slow.
    """
    for group in (each for each in context.peer_groups if not each.serves):
        utils = [gpu.util_percent for _, gpu in group.places if gpu.util_percent is not None]
        typical = median(utils) if len(utils) > FEWEST_PEERS else 0.0
        if typical < BUSY_PERCENT:
            # Between two steps, or in another phase: nothing is learnt about a straggler.
            note = ("outliers", group.jobs, group.name)
            suspects = context.memory.recall(note, ())
            context.memory.keep(note, [key for key in suspects if context.memory.pause(key)])
            continue
        if min(utils) >= typical / 2 or any(_makes_no_steps(context, job) for job in group.jobs):
            continue
        low = [place for place in group.places if _is_under(place, typical / 2)]
        if len(low) > len(utils) // 4:
            continue
        awake_bytes = median(gpu.mem_used_bytes or 0 for _, gpu in group.places) / 4
        low = [each for each in low if not _rests(each) or not _holds_under(each, awake_bytes)]
        yield from _outliers(context, group, low, typical)


def _outliers(
    context: RuleContext, group: PeerGroup, low: List[GpuRef], typical: float
) -> Iterator[Finding]:
    """One line for each node, and a proven straggler apart from a passing dip."""
    keys = [("outlier", node.id, gpu.label) for node, gpu in low]
    context.memory.keep(("outliers", group.jobs, group.name), keys)
    alike: Dict[Tuple[str, bool], List[GpuRef]] = {}
    for key, (node, gpu) in zip(keys, low):
        proven = context.memory.streak(key, STRAGGLING_S, node.id).proven
        alike.setdefault((node.id, proven), []).append((node, gpu))
    for (_, proven), places in alike.items():
        util = max(gpu.util_percent or 0.0 for _, gpu in places)
        peers = "/".join([*map(context.title, group.jobs[:1]), shortened(group.name, 30)])
        text = f"at {util:.0f}% while the rest of {peers} is at {typical:.0f}%"
        yield about_gpus("gpu_outlier", WARNING if proven else INFO, places, text)


def _makes_no_steps(context: RuleContext, label: str) -> bool:
    """Then job_stalled is the one to tell a stuck rank from a pause."""
    health = context.health.get(label)
    if health is None:
        return False
    is_timed = bool(health.stuck) and health.due_s is not None and health.progress is None
    return is_timed or health.is_pausing or health.is_late or health.state == STALLED


def _rests(place: GpuRef) -> bool:
    return _is_under(place, IDLE_PERCENT)


def _is_under(place: GpuRef, percent: float) -> bool:
    util = place[1].util_percent
    return util is not None and util < percent


def _holds_under(place: GpuRef, size_bytes: float) -> bool:
    held = place[1].mem_used_bytes
    return held is not None and held < size_bytes
