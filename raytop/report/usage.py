"""What each job holds in one snapshot, and the sum of that over time."""

from array import array
from collections import defaultdict
from typing import DefaultDict, Dict, List, NamedTuple, Optional, Sequence, Tuple

from raytop.health.gpus import IDLE_PERCENT, median
from raytop.model import (
    ALIVE,
    DEAD,
    FREE,
    STALE_S,
    UNMANAGED,
    Cluster,
    Gpu,
    Job,
    Progress,
    Restarts,
    Sources,
)

HOUR_S = 3600.0


class Holding:
    """GPUs at one moment. One that is shared counts by its share, in every figure."""

    def __init__(self) -> None:
        self.gpus = 0.0
        self.unseen = 0.0  # on stale nodes; not among `gpus`
        self.rated = 0.0  # those with a utilization reading
        self.busy = 0.0
        self.metered = 0.0  # those with a power reading
        self.watts = 0.0
        self.mem_bytes: Optional[float] = None
        self.fullest_bytes: Optional[int] = None
        self.working = False

    def add(self, gpus: Sequence[Gpu], share: float) -> None:
        utils = [gpu.util_percent for gpu in gpus if gpu.util_percent is not None]
        watts = [gpu.power_watts for gpu in gpus if gpu.power_watts is not None]
        sizes = [gpu.mem_used_bytes for gpu in gpus if gpu.mem_used_bytes is not None]
        self.gpus += share * len(gpus)
        self.rated += share * len(utils)
        self.busy += share * sum(utils) / 100
        self.working = self.working or max(utils, default=0) >= IDLE_PERCENT
        self.metered += share * len(watts)
        self.watts += share * sum(watts)
        if sizes:
            self.mem_bytes = (self.mem_bytes or 0) + share * sum(sizes)
            self.fullest_bytes = max(self.fullest_bytes or 0, *sizes)

    @property
    def idle(self) -> bool:
        whole = self.rated > self.gpus - 1e-6 and not self.unseen
        return self.gpus > 0 and whole and not self.working


class JobUsage(NamedTuple):
    job: Optional[str]  # None: every GPU in use, whoever holds it
    status: Optional[str]
    start_time: Optional[float]
    end_time: Optional[float]
    seen_s: float
    unknown_s: float  # while it ran, with no snapshot or no fresh reading of some of its GPUs
    gpu_hours_held: Optional[float]
    gpu_hours_busy: Optional[float]  # each hour weighted by its utilization
    gpu_hours_unrated: float  # held, with no utilization reading
    mean_util_percent: Optional[float]
    peak_gpu_mem_bytes: Optional[int]  # on any one GPU
    peak_total_gpu_mem_bytes: Optional[int]
    energy_kwh: Optional[float]
    gpu_hours_unmetered: float  # held, with no power reading
    longest_idle_s: Optional[float]
    longest_idle_start: Optional[float]
    name: Optional[str] = None  # Job.title
    first_step: Optional[int] = None
    last_step: Optional[int] = None
    total_steps: Optional[int] = None
    step_unit: Optional[str] = None
    median_step_s: Optional[float] = None
    metrics: Dict[str, float] = {}  # the last that were seen
    restarts: Optional[int] = None  # in a row, of its longest crash loop; so are the next three
    restart_error: Optional[str] = None
    furthest_step: Optional[int] = None
    gpu_hours_lost: Optional[float] = None


class Account:
    def __init__(self, label: Optional[str]) -> None:
        self.label = label
        self.job = Job()  # as last seen
        self.seen_s = self.unknown_s = 0.0
        self._held_s = self._rated_s = self._busy_s = self._metered_s = self._joules = 0.0
        self._progress, self._step_times = Progress(), array("d")
        self._first_step: Optional[int] = None
        self._restarts, self._most_gpus = Restarts(0), 0.0
        self._fullest: Optional[int] = None
        self._most: Optional[float] = None
        self._idle_s = self._longest_idle_s = 0.0
        self._idle_start = self._idle_end = self._longest_idle_start = 0.0

    def note(self, job: Job) -> None:
        """An ended job has no progress, so the last that was seen is kept."""
        self.job, progress = job, job.progress
        self._most_gpus = max(self._most_gpus, job.gpus_held or 0)  # it holds none between attempts
        restarts = job.log_facts.restarts if job.log_facts else None
        if restarts and restarts.times >= self._restarts.times:
            self._restarts = restarts
        if progress and progress.step is not None:
            if progress.step != self._progress.step and progress.step_s:
                self._step_times.append(progress.step_s)
            if self._first_step is None or progress.epoch != self._progress.epoch:
                self._first_step = progress.step
            self._progress = progress

    def add(self, holding: Optional[Holding], start: float, seconds: float) -> None:
        """`holding` stands for `seconds` from `start`. None: nothing is known of that time."""
        if holding is None or holding.unseen:
            self.unknown_s += seconds
        else:
            self.seen_s += seconds
        if holding is None:
            return
        self._held_s += holding.gpus * seconds
        self._rated_s += holding.rated * seconds
        self._busy_s += holding.busy * seconds
        self._metered_s += holding.metered * seconds
        self._joules += holding.watts * seconds
        if holding.mem_bytes is not None:
            self._most = max(self._most or 0, holding.mem_bytes)
            self._fullest = max(self._fullest or 0, holding.fullest_bytes or 0)
        if holding.idle:
            if abs(start - self._idle_end) > 1e-3:
                self._idle_start, self._idle_s = start, 0.0
            self._idle_s, self._idle_end = self._idle_s + seconds, start + seconds
            if self._idle_s > self._longest_idle_s:
                self._longest_idle_s, self._longest_idle_start = self._idle_s, self._idle_start

    def usage(self) -> JobUsage:
        held, rated, metered = self._held_s, self._rated_s, self._metered_s
        known = self.seen_s > 0 or held > 0
        none_held, loop = known and not held, self._restarts
        return JobUsage(
            job=self.label,
            status=self.job.status,
            start_time=self.job.start_time,
            end_time=self.job.end_time,
            seen_s=round(self.seen_s, 3),
            unknown_s=round(self.unknown_s, 3),
            gpu_hours_held=_hours(held) if known else None,
            gpu_hours_busy=_hours(self._busy_s) if rated or none_held else None,
            gpu_hours_unrated=_hours(held - rated),
            mean_util_percent=round(100 * self._busy_s / rated, 3) if rated else None,
            peak_gpu_mem_bytes=self._fullest,
            peak_total_gpu_mem_bytes=None if self._most is None else round(self._most),
            energy_kwh=_hours(self._joules / 1000) if metered or none_held else None,
            gpu_hours_unmetered=_hours(held - metered),
            longest_idle_s=round(self._longest_idle_s, 3) if rated else None,
            longest_idle_start=self._longest_idle_start if self._longest_idle_s else None,
            name=self.job.title if self.label and self.job.label == self.label else self.label,
            first_step=self._first_step,
            last_step=self._progress.step,
            total_steps=self._progress.total_steps,
            step_unit=None if self._first_step is None else self._progress.unit,
            median_step_s=median(self._step_times) if self._step_times else None,
            metrics=self._progress.metrics,
            restarts=loop.times or None,
            restart_error=loop.cause.line if loop.cause else None,
            furthest_step=loop.furthest_step,
            gpu_hours_lost=_hours((loop.lost_s or 0) * self._most_gpus) or None,
        )


def holdings(cluster: Cluster) -> Optional[Dict[Optional[str], Holding]]:
    """By job label, and under None all GPUs in use. None if the snapshot saw nothing."""
    if not any(node.fresh for node in cluster.nodes) or _is_blind(cluster):
        return None
    labels = {job.id: job.label for job in cluster.jobs if job.id}
    held: DefaultDict[Optional[str], Holding] = defaultdict(Holding)
    everyone = held[None]
    alike: DefaultDict[Tuple[Optional[str], float], List[Gpu]] = defaultdict(list)  # by share
    for node in cluster.nodes:
        fresh = node.fresh
        if not fresh and node.state != DEAD and (node.gpus or node.state != ALIVE):
            everyone.unseen += len(node.gpus) or 1
        if node.state != ALIVE:
            continue
        for gpu in node.gpus:
            in_use = 0.0 if gpu.owners else _unowned_use(gpu)
            for owner in gpu.owners:
                label = owner.job or labels.get(owner.job_id or "") or owner.job_id or "?"
                in_use += owner.share
                if fresh:
                    alike[label, owner.share].append(gpu)
                else:
                    held[label].unseen += owner.share
            if fresh and in_use:
                alike[None, in_use if in_use < 1 else 1.0].append(gpu)
    for (holder, share), gpus in alike.items():
        held[holder].add(gpus, share)
    for job in cluster.jobs:
        if job.active and job.gpus_held:
            # Ray may allocate GPUs that it has no readings of.
            holding = held[job.label]
            unlisted = max(job.gpus_held - holding.gpus - holding.unseen, 0.0)
            holding.gpus += unlisted
            everyone.gpus += unlisted
    return dict(held)


def _is_blind(cluster: Cluster) -> bool:
    """Metrics may still flow while the dashboard, which alone knows the owners, is down."""
    return any(
        source.name == Sources.NODES and not source.ok and (source.age_s or 1e9) > STALE_S
        for source in cluster.sources
    )


def _unowned_use(gpu: Gpu) -> float:
    if gpu.allocation in (UNMANAGED, None):
        return float(bool(gpu.processes) or (gpu.util_percent or 0) >= IDLE_PERCENT)
    return float(gpu.allocation != FREE)


def _hours(seconds: float) -> float:
    return round(max(seconds, 0.0) / HOUR_S, 6)
