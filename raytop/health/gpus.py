"""Compares each GPU with its peers, over a window of readings.

A GPU that waits in a collective reads 100% at a low power, so the one to suspect is the one that
does not wait.
"""

import re
from collections import Counter
from typing import Dict, FrozenSet, Iterable, List, NamedTuple, Optional, Sequence, Tuple

from raytop.health import cards
from raytop.health.memory import Memory, Streak
from raytop.model import ALIVE, GIB, UNMANAGED, Cluster, Gpu, Job, Node, Owner, gpu_id

IDLE_PERCENT = 5.0  # a GPU under this utilization is idle
BUSY_PERCENT = 50.0  # peers whose median is at least this are busy
SPINNING_PERCENT = 95.0  # from this utilization on, a GPU may only be waiting in a collective
PEER_POWER_SHARE = 0.4  # of a peer's power; a GPU at 100% that draws less is waiting
BEHIND_POINTS = 25.0  # a GPU this far under its busy peers' median is behind
WRITING_BYTES_PER_S = 50e6  # a node that writes or sends this fast may be saving a checkpoint
SAMPLE_S = 4.9  # between two readings that count; Ray renews them every 5 s
STRAGGLING_S = 60.0  # of readings in which to look for a slow rank
DROP_SHARE = 0.5  # of their own earlier power; GPUs at 100% that draw less may hang
DROP_S = 180.0  # for which that power must stay flat
FLAT_SHARE = 0.1  # of the power, by which a flat one may move
_SMOOTHING_S = 30.0
_KEPT_SAMPLES, _FEWEST_KEPT = 120, 7

# UNCLEAR: it reads 100%, and its power cannot tell work from a wait.
IDLE, WAITING, WORKING, UNCLEAR = "idle", "waiting", "working", "unclear"

GpuRef = Tuple[Node, Gpu]


class PeerGroup(NamedTuple):
    """GPUs that do the same work: one job's class or deployment, or one user's command."""

    jobs: Tuple[str, ...]
    name: str
    places: List[GpuRef]  # on fresh nodes
    unseen: List[GpuRef]
    serves: bool  # they are Serve's replicas, which work only when a request comes


class Sample(NamedTuple):
    """One look at a job's GPUs."""

    state: Optional[str] = None  # of the job's GPUs as a whole; None if unknown
    awaited: FrozenSet[str] = frozenset()  # the few GPUs whose peers wait
    behind: FrozenSet[str] = frozenset()  # far less busy than peers that work
    idle: FrozenSet[str] = frozenset()  # of both of those
    alone: FrozenSet[str] = frozenset()  # the few that work while their peers are idle
    is_writing: bool = False  # one of its nodes writes or sends as fast as a checkpoint does
    time_s: float = 0.0  # on Memory.uptime_s
    step: Optional[int] = None
    activity: Optional[str] = None  # the pause that its log named

    @property
    def stuck(self) -> FrozenSet[str]:
        """The GPUs that are idle while their peers wait."""
        return self.awaited & self.idle

    @property
    def odd(self) -> FrozenSet[str]:
        return self.awaited | self.behind | self.alone


class Straggler(NamedTuple):
    places: List[GpuRef]
    times: int  # the readings that showed the first of them
    readings: int
    covered_s: float


class PowerDrop(NamedTuple):
    watts: float
    earlier_watts: float
    streak: Streak


def peer_groups(cluster: Cluster) -> List[PeerGroup]:
    groups: Dict[object, PeerGroup] = {}
    for node in (each for each in cluster.nodes if each.state == ALIVE):
        fresh = node.fresh
        for gpu in node.gpus:
            kinds = _kinds_of_work(gpu)
            if not kinds:
                continue
            group = groups.get(kinds)
            if group is None:
                jobs = tuple(sorted({job for job, _ in kinds if job}))
                name = "+".join(sorted({work or "worker" for _, work in kinds}))
                serves = any(owner.deployment for owner in gpu.owners)
                group = groups[kinds] = PeerGroup(jobs, name, [], [], serves)
            (group.places if fresh else group.unseen).append((node, gpu))
    return list(groups.values())


def _kinds_of_work(gpu: Gpu) -> Tuple[Tuple[str, str], ...]:
    """The job and the work of each kind of owner."""
    if gpu.owners:
        return tuple(sorted({(owner.job or "", _work(owner)) for owner in gpu.owners}))
    if gpu.allocation == UNMANAGED and gpu.processes:
        largest = max(gpu.processes, key=lambda process: process.mem_bytes or 0)
        if largest.command and (largest.mem_bytes or 0) > GIB:
            return (("", _program(largest.user, largest.command)),)
    return ()


def _work(owner: Owner) -> str:
    task = owner.name if owner.class_name == "task" else None
    return owner.deployment or task or owner.class_name or ""


def _program(user: Optional[str], command: str) -> str:
    """The same for all ranks of one launch."""
    first, _, rest = command.partition(" ")
    words = re.sub(r" --(local|node)[-_]rank[= ]\d+", "", f"{first.rpartition('/')[2]} {rest}")
    return (f"{user}'s " if user else "") + words.strip()


def groups_by_job(groups: Sequence[PeerGroup]) -> Dict[str, List[PeerGroup]]:
    jobs: Dict[str, List[PeerGroup]] = {}
    for group in groups:
        for label in group.jobs:
            jobs.setdefault(label, []).append(group)
    return jobs


def places_in(groups: Sequence[PeerGroup]) -> List[GpuRef]:
    return [place for group in groups for place in group.places]


def are_partly_unseen(groups: Sequence[PeerGroup]) -> bool:
    return any(
        group.unseen or any(gpu.util_percent is None for _, gpu in group.places) for group in groups
    )


def sample(groups: Sequence[PeerGroup]) -> Sample:
    if not groups or are_partly_unseen(groups):
        return Sample()
    awaited: List[GpuRef] = []
    behind: List[GpuRef] = []
    alone: List[GpuRef] = []
    states: List[str] = []
    is_partly_working = False
    for group in groups:
        own = _states(group.places)
        states += own
        is_partly_working = is_partly_working or 0 < own.count(WORKING) < len(own)
        if group.serves:
            continue
        if own.count(WAITING) >= len(own) / 2:
            awaited += (place for place, state in zip(group.places, own) if state != WAITING)
        elif own.count(IDLE) >= len(own) / 2:
            alone += (place for place, state in zip(group.places, own) if state != IDLE)
        else:
            behind += _behind(group.places)
    if is_partly_working or states.count(WORKING) > len(states) // 2:
        state = WORKING
    elif WAITING in states:
        state = WAITING if len(states) > 1 else UNCLEAR  # one GPU alone has no collective
    else:
        state = UNCLEAR if UNCLEAR in states else WORKING if WORKING in states else IDLE
    idle = [place for place in awaited + behind if _is_idle(place[1])]
    is_writing = any(
        max(node.disk_write_bytes_per_s or 0, node.net_tx_bytes_per_s or 0) >= WRITING_BYTES_PER_S
        for node, _ in places_in(groups)
    )
    awaited_ids, behind_ids, idle_ids, alone_ids = (
        frozenset(ids(each)) for each in (awaited, behind, idle, alone)
    )
    return Sample(state, awaited_ids, behind_ids, idle_ids, alone_ids, is_writing)


def _states(places: Sequence[GpuRef]) -> List[str]:
    gpus = [gpu for _, gpu in places]
    peer_watts = max(gpu.power_watts or 0.0 for gpu in gpus)
    states = [_state(gpu, peer_watts) for gpu in gpus]
    if IDLE in states and any(owner.rank is not None for gpu in gpus for owner in gpu.owners):
        # Ranks step together, so those at 100% beside an idle one wait for it.
        return [WAITING if state == UNCLEAR else state for state in states]
    return states


def _state(gpu: Gpu, peer_watts: float) -> str:
    if (gpu.util_percent or 0) < SPINNING_PERCENT:
        return IDLE if _is_idle(gpu) else WORKING
    if gpu.power_watts and gpu.power_watts < PEER_POWER_SHARE * peer_watts:
        return WAITING
    return {True: WAITING, False: WORKING, None: UNCLEAR}[cards.waits(gpu)]


def _behind(places: Sequence[GpuRef]) -> List[GpuRef]:
    typical = median(gpu.util_percent or 0.0 for _, gpu in places)
    low = [place for place in places if (place[1].util_percent or 0) <= typical - BEHIND_POINTS]
    return low if typical >= BUSY_PERCENT and len(low) <= max(len(places) // 4, 1) else []


def _is_idle(gpu: Gpu) -> bool:
    return (gpu.util_percent or 0) < IDLE_PERCENT


def window(memory: Memory, job: Job, groups: Sequence[PeerGroup]) -> List[Sample]:
    """The job's samples since the last gap in the watch, oldest first. The last is this look's."""
    step, activity = (job.progress.step, job.progress.activity) if job.progress else (None, None)
    now = sample(groups)._replace(time_s=memory.uptime_s, step=step, activity=activity)
    kept: List[Sample] = [] if memory.follows_a_gap else memory.recall(("samples", job.label), [])
    if kept and now.time_s - kept[-1].time_s < SAMPLE_S:  # the same reading, or its successor
        kept, now = kept[:-1], now._replace(time_s=kept[-1].time_s)
    kept = [*kept[1 - _KEPT_SAMPLES :], now]
    memory.keep(("samples", job.label), kept)
    return kept


def stuck_for_s(samples: Sequence[Sample], stuck: FrozenSet[str]) -> float:
    """For how long those GPUs have been idle and awaited at every look, with no step between."""
    first = last = samples[-1]
    for each in reversed(samples):
        if not stuck or not stuck <= each.stuck or each.step != last.step:
            break
        first = each
    return last.time_s - first.time_s


def straggler(
    job: Job, groups: Sequence[PeerGroup], samples: Sequence[Sample]
) -> Optional[Straggler]:
    """The GPUs that are odd in well over half of the readings, and that their peers awaited."""
    spares_zero = logs_pauses(job, samples)
    # Peers that wait in ray.get are idle, and so are spare ones, which are never seen at work.
    all_work = any(each.state == WORKING and not each.odd for each in samples)
    last = last_at_work(job, samples) if all_work else frozenset()
    samples = _of_several_steps(job, samples)
    steps = {each.step for each in samples if each.alone}
    last = last if len(steps) >= 3 and 2 * len(last) < len(places_in(groups)) else frozenset()
    odd = Counter(name for e in samples for name in e.awaited | e.behind | (e.alone & last))
    names = frozenset(
        name
        for name, count in odd.items()
        if count >= len(samples) / 2 + 1.5
        and (name in last or any(name in each.awaited for each in samples))
    )
    places = []
    for place in places_of(groups, names):
        is_zero = may_be_rank_zero(place, groups, job.label)
        name = gpu_id(*place)
        if not (is_zero and spares_zero) and (name in last or _recurs(job, samples, name, is_zero)):
            places.append(place)
    if not places:
        return None
    covered_s = samples[-1].time_s - samples[0].time_s
    return Straggler(places, odd[gpu_id(*places[0])], len(samples), covered_s)


def logs_pauses(job: Job, samples: Sequence[Sample]) -> bool:
    """Then rank 0 may be awaited for its saves. Readings lag, so they cannot be told apart."""
    phases = job.progress.phases_s if job.progress else {}
    return "checkpoint" in phases or any(each.activity for each in samples)


def last_at_work(job: Job, samples: Sequence[Sample]) -> FrozenSet[str]:
    """The GPUs that alone were at work in a third of the readings, and no others ever were."""
    samples = _of_several_steps(job, samples)
    turns = [each.alone for each in samples if each.alone]
    is_one = len(set(turns)) == 1 and len(turns) >= max(len(samples) / 3, 2)
    return turns[0] if is_one else frozenset()


def _of_several_steps(job: Job, samples: Sequence[Sample]) -> List[Sample]:
    step_s = job.progress.step_s if job.progress else None
    since_s = samples[-1].time_s - max(STRAGGLING_S + 2 * SAMPLE_S, 3 * (step_s or 0))
    since_s = min(since_s, samples[-_FEWEST_KEPT:][0].time_s)
    return [each for each in samples if each.time_s >= since_s and each.state]


def _recurs(job: Job, samples: Sequence[Sample], name: str, may_be_zero: bool) -> bool:
    """Whether the readings cover several steps. Within one, a rank may save or finish last."""
    odd = [each for each in samples if name in each.awaited or name in each.behind]
    if len({each.step for each in odd}) >= 3:
        return True
    progress = job.progress
    if progress and progress.activity:
        return False
    # With few steps in the log, only the GPU's own turns between idle and work show them.
    idle = [name in each.idle for each in samples]
    turns = sum(before != after for before, after in zip(idle, idle[1:]))
    covered_s = odd[-1].time_s - odd[0].time_s
    if progress and progress.step_s and covered_s < 2 * progress.step_s:
        return False
    if not any(idle):
        is_stepping = bool(progress and progress.step and progress.step_s)
        return is_stepping and not may_be_zero and covered_s >= STRAGGLING_S
    return turns >= (4 if may_be_zero else 2)


def power_drop(
    memory: Memory, name: str, groups: Sequence[PeerGroup], is_excused: bool = False
) -> Optional[PowerDrop]:
    """Every GPU is idle or at 100%, and the latter have long drawn far less than they used to."""
    draws = [draw for draw in [_draw(memory, group) for group in groups] if draw]
    if are_partly_unseen(groups):
        memory.pause(("power drop", name))
        return None
    if is_excused or not draws or any(now >= DROP_SHARE * earlier for now, earlier in draws):
        return None
    utils = (gpu.util_percent or 0 for _, gpu in places_in(groups))
    if any(IDLE_PERCENT <= util < SPINNING_PERCENT for util in utils):
        return None
    watts, earlier = draws[0]
    streak = memory.streak(("power drop", name), DROP_S, level=watts, drift=FLAT_SHARE * watts)
    return PowerDrop(watts, earlier, streak) if streak.proven else None


def _draw(memory: Memory, group: PeerGroup) -> Optional[Tuple[float, float]]:
    """The mean watts of a group's busy GPUs, and the most that they have sustained."""
    key = ("draw", group.jobs, group.name)
    smoothed, highest = memory.recall(key, (None, 0.0))
    busy = [gpu for _, gpu in group.places if (gpu.util_percent or 0) >= BUSY_PERCENT]
    powers = [gpu.power_watts for gpu in busy if gpu.power_watts]
    if not powers or len(powers) < len(busy):
        memory.keep(key, (smoothed, highest))
        return (0.0, 0.0) if busy else None  # with no power to go by, they count as at work
    watts = sum(powers) / len(powers)
    weight = min(memory.step_s / _SMOOTHING_S, 1.0)
    smoothed = watts if smoothed is None else smoothed + weight * (watts - smoothed)
    memory.keep(key, (smoothed, max(highest, smoothed)))
    return watts, highest


def ids(places: Iterable[GpuRef]) -> Tuple[str, ...]:
    return tuple(gpu_id(*place) for place in places)


def places_of(groups: Sequence[PeerGroup], names: FrozenSet[str]) -> List[GpuRef]:
    return [place for place in places_in(groups) if gpu_id(*place) in names] if names else []


def owner_of(gpu: Gpu, label: str) -> Owner:
    own = [owner for owner in gpu.owners if owner.job == label]
    return next((owner for owner in own if owner.rank is not None), own[0] if own else Owner())


def may_be_rank_zero(place: GpuRef, groups: Sequence[PeerGroup], label: str) -> bool:
    """Rank 0 often saves and evaluates alone, while the others wait."""
    rank = owner_of(place[1], label).rank
    if rank is not None:
        return rank == 0
    # A launcher gives each node's first GPU to its lowest rank.
    node, own = place
    return not any(each is node and gpu.index < own.index for each, gpu in places_in(groups))


def median(values: Iterable[float]) -> float:
    ordered = sorted(values)
    return ordered[len(ordered) // 2]
