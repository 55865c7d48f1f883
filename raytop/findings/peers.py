"""Compares each GPU with its peers, over a window of readings.

A GPU that waits in a collective reads 100% at a low power, so the one to suspect is the one that
does not wait.
"""

from typing import Dict, FrozenSet, List, NamedTuple, Optional, Sequence

from raytop.findings.context import IDLE_PERCENT, GpuRef, PeerGroup, RuleContext, listed, median
from raytop.model import GIB, Gpu, Job, Owner, gpu_id

BUSY_PERCENT, SPINNING_PERCENT = 50.0, 95.0
BEHIND_POINTS = 25.0
WAITING_POWER_SHARE = 0.3  # of the card's limit
WAITING_WATTS = 170.0  # where the limit is unknown, for a card of 40 GB or more
WRITING_BYTES_PER_S = 50e6
SAMPLE_S = 4.9  # Ray renews its readings every 5 s
_KEPT_SAMPLES, _LONGEST_GAP_S = 120, 29.0

IDLE, WAITING, WORKING = "idle", "waiting", "working"


class Sample(NamedTuple):
    """One look at a job's GPUs."""

    time_s: float = 0.0
    step: Optional[int] = None
    state: Optional[str] = None  # of the job's GPUs as a whole; None if unknown
    awaited: FrozenSet[str] = frozenset()  # the few GPUs whose peers wait
    behind: FrozenSet[str] = frozenset()  # far less busy than peers that work
    idle: FrozenSet[str] = frozenset()  # of both of those
    is_writing: bool = False  # one of its nodes writes or sends as fast as a checkpoint does


def groups_by_job(groups: Sequence[PeerGroup]) -> Dict[str, List[PeerGroup]]:
    jobs: Dict[str, List[PeerGroup]] = {}
    for group in groups:
        for label in group.jobs:
            jobs.setdefault(label, []).append(group)
    return jobs


def window(context: RuleContext, job: Job, groups: Sequence[PeerGroup]) -> List[Sample]:
    """The job's samples, oldest first. Rules that ask in one review share the newest."""
    memory, key = context.memory, ("samples", job.label)
    samples: List[Sample] = memory.recall(key, [])
    if samples and memory.uptime_s - samples[-1].time_s > _LONGEST_GAP_S:
        samples.clear()
    if not samples or memory.uptime_s - samples[-1].time_s >= SAMPLE_S:
        step = job.progress.step if job.progress else None
        samples.append(sample(groups)._replace(time_s=memory.uptime_s, step=step))
        del samples[:-_KEPT_SAMPLES]
    memory.keep(key, samples)
    return samples


def sample(groups: Sequence[PeerGroup]) -> Sample:
    gpus = [gpu for group in groups for _, gpu in group.places]
    if not gpus or any(group.unseen for group in groups):
        return Sample()
    if any(gpu.util_percent is None for gpu in gpus):
        return Sample()
    awaited: List[GpuRef] = []
    behind: List[GpuRef] = []
    states: List[str] = []
    is_partly_working = False
    for group in groups:
        own = _states(group.places)
        states += own
        is_partly_working = is_partly_working or 0 < own.count(WORKING) < len(own)
        others = [place for place, state in zip(group.places, own) if state != WAITING]
        if len(others) < len(own) and len(others) <= len(own) // 2:
            awaited += others
        else:
            behind += _behind(group.places)
    if is_partly_working or states.count(WORKING) > len(states) // 2:
        state = WORKING
    else:
        state = WAITING if WAITING in states else IDLE
    idle = [place for place in awaited + behind if _is_idle(place[1])]
    is_writing = any(
        max(node.disk_write_bytes_per_s or 0, node.net_tx_bytes_per_s or 0) >= WRITING_BYTES_PER_S
        for group in groups
        for node, _ in group.places
    )
    return Sample(0.0, None, state, _ids(awaited), _ids(behind), _ids(idle), is_writing)


def _states(places: Sequence[GpuRef]) -> List[str]:
    gpus = [gpu for _, gpu in places]
    if any(gpu.power_watts is None for gpu in gpus):
        # With no power to go by, ranks at full use beside an idle one are taken to wait for it.
        ranked = any(owner.rank is not None for gpu in gpus for owner in gpu.owners)
        low_watts = float("inf") if ranked and any(map(_is_idle, gpus)) else 0.0
    else:
        low_watts = max(gpu.power_watts or 0.0 for gpu in gpus) * 0.4
    return [_state(gpu, low_watts) for gpu in gpus]


def _state(gpu: Gpu, low_watts: float) -> str:
    if _is_idle(gpu):
        return IDLE
    if gpu.power_watts and gpu.power_limit_watts:
        low_watts = max(low_watts, WAITING_POWER_SHARE * gpu.power_limit_watts)
    elif gpu.power_watts and (gpu.mem_total_bytes or 0) > 37 * GIB:
        low_watts = max(low_watts, WAITING_WATTS)
    spins = (gpu.util_percent or 0) >= SPINNING_PERCENT and (gpu.power_watts or 0) < low_watts
    return WAITING if spins else WORKING


def _behind(places: Sequence[GpuRef]) -> List[GpuRef]:
    typical = median(gpu.util_percent or 0.0 for _, gpu in places)
    low = [place for place in places if (place[1].util_percent or 0) <= typical - BEHIND_POINTS]
    return low if typical >= BUSY_PERCENT and len(low) <= max(len(places) // 4, 1) else []


def _is_idle(gpu: Gpu) -> bool:
    return (gpu.util_percent or 0) < IDLE_PERCENT


def _ids(places: Sequence[GpuRef]) -> FrozenSet[str]:
    return frozenset(gpu_id(*place) for place in places)


def places_of(groups: Sequence[PeerGroup], names: FrozenSet[str]) -> List[GpuRef]:
    if not names:
        return []
    return [place for group in groups for place in group.places if gpu_id(*place) in names]


def owner_of(gpu: Gpu, label: str) -> Owner:
    own = [owner for owner in gpu.owners if owner.job == label]
    return next((owner for owner in own if owner.rank is not None), own[0] if own else Owner())


def may_be_rank_zero(place: GpuRef, groups: Sequence[PeerGroup], label: str) -> bool:
    """Rank 0 often saves and evaluates alone, while the others wait."""
    rank = owner_of(place[1], label).rank
    if rank is not None:
        return rank == 0
    # A launcher gives each node's first GPU to its lowest rank.
    return not any(
        node is place[0] and gpu.index < place[1].index
        for group in groups
        for node, gpu in group.places
    )


def named(places: Sequence[GpuRef], label: str) -> str:
    """`rank 2 (gpu-b:3)`, or the GPU alone."""
    names = []
    for node, gpu in places:
        rank, name = owner_of(gpu, label).rank, gpu_id(node, gpu)
        names.append(name if rank is None else f"rank {rank} ({name})")
    return listed(names)
