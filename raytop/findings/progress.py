"""GPUs that do no useful work: idle, hung, or far behind their peers."""

from typing import Dict, Iterator, List, Optional, Tuple

from raytop import units
from raytop.findings.context import (
    IDLE_PERCENT,
    GpuRef,
    PeerGroup,
    RuleContext,
    about_gpus,
    median,
    plural,
    shortened,
)
from raytop.findings.peers import BUSY_PERCENT, SPINNING_PERCENT, groups_by_job
from raytop.findings.rule import rule
from raytop.findings.steps import EXCUSED_S, is_late, steps_of
from raytop.model import GIB, INFO, WARNING, Finding, gpu_id

IDLE_S = 600.0
LOADING_BYTES = GIB // 4  # a GPU's memory moves by more while a model loads
EMPTY_BYTES = 2 * GIB
START_UP_S = 1800.0

FEWEST_PEERS = 3
STRAGGLING_S = 60.0

HANG_S = 180.0
HANG_POWER_SHARE = 0.5
FLAT_SHARE = 0.1
_SMOOTHING_S = 30.0


@rule(
    "gpu_idle",
    "all of a job's GPUs have been idle for ten minutes",
    order=190,
    gpu_reading="util_percent",
    ends_with_job=True,
)
def gpu_idle(context: RuleContext) -> Iterator[Finding]:
    """Every GPU of a job under 5% for ten minutes, while their memory stands still.

    Info while they are still empty in the job's first half hour: it may be fetching its model.
    """
    for label, peer_groups in groups_by_job(context.peer_groups).items():
        job, key = context.jobs.get(label), ("idle", label)
        if job is None or not job.active or _is_pausing(context, label):
            continue
        if any(
            (gpu.util_percent or 0) >= IDLE_PERCENT
            for group in peer_groups
            for _, gpu in group.places
        ):
            context.memory.keep(("worked", label), True)
            continue
        worked = context.memory.recall(("worked", label), False)
        context.memory.keep(("worked", label), worked)
        places = [place for group in peer_groups for place in group.places]
        if _partly_unseen(peer_groups) or len(places) < (job.gpus_held or 0) - 0.01:
            context.memory.pause(key)
            continue
        held_bytes = sum(gpu.mem_used_bytes or 0 for _, gpu in places) / len(places)
        streak = context.memory.streak(key, IDLE_S, level=held_bytes, drift=LOADING_BYTES)
        if streak.proven:
            young = job.start_time is not None and context.now - job.start_time < START_UP_S
            starting = young and not worked and held_bytes < EMPTY_BYTES
            message = f"job {job.title} has left its {plural(len(places), 'GPU')} idle"
            message += f" for {units.duration(streak.held_s)}"
            if starting:
                message += "; it may still be starting"
            severity, since = INFO if starting else WARNING, context.began(streak)
            yield Finding("gpu_idle", severity, label, message, since, (label,), gpus=_ids(places))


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
    draws = {id(group): _draw(context, group) for group in context.peer_groups}
    launches = {group.name: [group] for group in context.peer_groups if not group.jobs}
    for name, peer_groups in {**launches, **groups_by_job(context.peer_groups)}.items():
        key = ("hang", name)
        spinning = [draw for draw in (draws[id(group)] for group in peer_groups) if draw]
        if not spinning or any(group.unseen for group in peer_groups):
            if _partly_unseen(peer_groups):
                context.memory.pause(key)
            continue
        if _is_pausing(context, name) or any(
            watts >= HANG_POWER_SHARE * earlier for watts, earlier in spinning
        ):
            continue
        places = [place for group in peer_groups for place in group.places]
        if not all(_spins(place) or _rests(place) for place in places):
            continue
        watts, earlier = spinning[0]
        streak = context.memory.streak(key, HANG_S, level=watts, drift=FLAT_SHARE * watts)
        if streak.proven:
            jobs = () if name in launches else (name,)
            subject = name if jobs else shortened(name, 40)
            busy = plural(sum(map(_spins, places)), "GPU")
            who = f"job {context.title(name)}" if jobs else subject
            message = f"{who} may hang: {busy} near 100%"
            message += f" at a flat {watts:.0f} W, down from {earlier:.0f} W"
            since = context.began(streak)
            yield Finding(
                "hang_suspected", WARNING, subject, message, since, jobs, None, _ids(places)
            )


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
    for group in context.peer_groups:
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


def _draw(context: RuleContext, group: PeerGroup) -> Optional[Tuple[float, float]]:
    """The mean watts of a group's spinning GPUs, and the most that its busy ones have sustained."""
    key = ("draw", group.jobs, group.name)
    smoothed, highest = context.memory.recall(key, (None, 0.0))
    busy = [gpu for _, gpu in group.places if (gpu.util_percent or 0) >= BUSY_PERCENT]
    powers = [gpu.power_watts for gpu in busy if gpu.power_watts]
    if not powers or len(powers) < len(busy):
        context.memory.keep(key, (smoothed, highest))
        return (0.0, 0.0) if busy else None  # at work, for all that anyone can tell
    watts = sum(powers) / len(powers)
    weight = min(context.memory.step_s / _SMOOTHING_S, 1.0)
    smoothed = watts if smoothed is None else smoothed + weight * (watts - smoothed)
    context.memory.keep(key, (smoothed, max(highest, smoothed)))
    return watts, highest


def _is_pausing(context: RuleContext, label: str) -> bool:
    """Whether its log says that it saves, evaluates or compiles."""
    progress = steps_of(context.jobs[label]) if label in context.jobs else None
    return bool(progress and progress.activity and (progress.quiet_s or 0) < EXCUSED_S)


def _makes_no_steps(context: RuleContext, label: str) -> bool:
    """Then job_stalled is the one to tell a stuck rank from a pause."""
    progress = steps_of(context.jobs[label]) if label in context.jobs else None
    return _is_pausing(context, label) or bool(progress and is_late(progress))


def _partly_unseen(peer_groups: List[PeerGroup]) -> bool:
    return any(
        group.unseen or any(gpu.util_percent is None for _, gpu in group.places)
        for group in peer_groups
    )


def _spins(place: GpuRef) -> bool:
    return (place[1].util_percent or 0) >= SPINNING_PERCENT


def _rests(place: GpuRef) -> bool:
    return _is_under(place, IDLE_PERCENT)


def _is_under(place: GpuRef, percent: float) -> bool:
    util = place[1].util_percent
    return util is not None and util < percent


def _holds_under(place: GpuRef, size_bytes: float) -> bool:
    held = place[1].mem_used_bytes
    return held is not None and held < size_bytes


def _ids(places: List[GpuRef]) -> Tuple[str, ...]:
    return tuple(gpu_id(*place) for place in places)
