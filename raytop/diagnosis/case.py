"""What is known of one job, and the sentences that report it."""

from typing import Dict, FrozenSet, Iterable, List, Optional, Sequence

from raytop import units
from raytop.findings import peers
from raytop.findings.context import IDLE_PERCENT, PeerGroup, peer_groups, plural
from raytop.findings.steps import step_time
from raytop.model import INFO, Cluster, Diagnosis, Finding, Gpu, Job, StackGroup, Suspect, gpu_id

ALSO = "also: "  # starts a warning that the state does not rest on
_MOST_SUSPECTS, _MOST_FINDINGS, _MOST_STACKS = 8, 6, 4


class Cases:
    """One cluster, indexed once for all its jobs."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._groups: Optional[Dict[str, List[PeerGroup]]] = None
        self._findings: Dict[str, List[Finding]] = {}
        for finding in cluster.findings:
            for label in finding.jobs:
                self._findings.setdefault(label, []).append(finding)

    def of(self, job: Job) -> "Case":
        return Case(self, job, self._findings.get(job.label, []))

    def groups(self, label: str) -> List[PeerGroup]:
        if self._groups is None:
            self._groups = peers.groups_by_job(peer_groups(self.cluster))
        return self._groups.get(label, [])


class Case:
    def __init__(self, cases: Cases, job: Job, findings: Sequence[Finding]) -> None:
        self._cases, self.cluster, self.job, self.findings = cases, cases.cluster, job, findings
        self._sample: Optional[peers.Sample] = None

    @property
    def groups(self) -> List[PeerGroup]:
        return self._cases.groups(self.job.label)

    @property
    def sample(self) -> peers.Sample:
        """Its GPUs at this look."""
        self._sample = self._sample or peers.sample(self.groups)
        return self._sample

    @property
    def is_slurms(self) -> bool:
        """Whether it is a Slurm job, whose message is Slurm's account of it."""
        return self.cluster.slurm is not None and self.job.id == self.cluster.slurm.job_id

    @property
    def is_log_alone(self) -> bool:
        """Whether nothing but its log shows that it runs at all."""
        return self.job.status is None and not self.stacks() and not self.groups

    def found(self, *kinds: str) -> Optional[Finding]:
        """The worst finding of the first of these kinds that it has."""
        return next((each for kind in kinds for each in self.findings if each.kind == kind), None)

    def gist(self, finding: Finding) -> str:
        """Its message, for a sentence that has already named the job."""
        message, title = finding.message.rstrip("."), self.job.title
        start = next((s for s in (f"{title}: ", f"job {title} ") if message.startswith(s)), "")
        return ("it " if start.startswith("job ") else "") + message[len(start) :]

    def verdict(
        self,
        state: str,
        summary: str,
        evidence: Iterable[Optional[str]] = (),
        advice: Optional[str] = None,
        suspects: Sequence[Suspect] = (),
        told: Sequence[str] = (),
    ) -> Diagnosis:
        """Its warnings follow the evidence, but for the kinds that `told` says are covered."""
        rest = [self.gist(f) for f in self.findings if f.severity != INFO and f.kind not in told]
        if len(rest) > _MOST_FINDINGS:
            rest[_MOST_FINDINGS:] = [f"and {plural(len(rest) - _MOST_FINDINGS, 'more finding')}"]
        said = dict.fromkeys(each for each in evidence if each and each not in summary)
        news = (each for each in rest if not any(each in old for old in (summary, *said)))
        said = {**said, **dict.fromkeys(ALSO + each for each in news)}
        return Diagnosis(state, summary, tuple(said), advice, tuple(suspects[:_MOST_SUSPECTS]))

    def position(self) -> Optional[str]:
        """`step 812 of 9000`."""
        progress = self.job.progress
        if progress is None or progress.step is None:
            return None
        total = f" of {progress.total_steps}" if progress.total_steps else ""
        epoch = "" if progress.epoch is None else f" in epoch {progress.epoch}"
        return f"{progress.unit} {progress.step}{total}{epoch}"

    def readings(self) -> List[str]:
        """The loss and the like, and where a step's time goes."""
        progress = self.job.progress
        if progress is None:
            return []
        said = [", ".join(f"{name} {metric(each)}" for name, each in progress.metrics.items())]
        if progress.phases_s and progress.step_s:
            whole_s = max(progress.step_s, *progress.phases_s.values())
            longest = sorted(progress.phases_s.items(), key=lambda phase: -phase[1])[:5]
            shares = (f"{name} {step_time(s)} ({100 * s / whole_s:.0f}%)" for name, s in longest)
            said.append(f"of a step: {', '.join(shares)}")
        return said

    def gpu_use(self, odd: FrozenSet[str] = frozenset()) -> Optional[str]:
        """How the odd GPUs differ from their peers, or else how all are used."""
        groups = [each for each in self.groups if peers.places_of([each], odd)] or self.groups
        places = [place for group in groups for place in group.places]
        known = [place for place in places if place[1].util_percent is not None]
        own = [gpu for node, gpu in known if odd and gpu_id(node, gpu) in odd]
        rest = [gpu for node, gpu in known if not odd or gpu_id(node, gpu) not in odd]
        if not rest:
            return "its GPUs' readings are unknown" if self.job.gpus_held else None

        def use(gpus: Sequence[Gpu]) -> str:
            watts = [gpu.power_watts for gpu in gpus if gpu.power_watts]
            power = f" and {sum(watts) / len(watts):.0f} W" if watts else ""
            return f"{sum(gpu.util_percent or 0 for gpu in gpus) / len(gpus):.0f}%{power}"

        if own:
            whose = "its GPU is" if len(own) == 1 else "their GPUs are"
            others = "the other is" if len(rest) == 1 else f"the other {len(rest)} are"
            return f"{whose} at {use(own)} while {others} at {use(rest)}"
        busy = [gpu for gpu in rest if (gpu.util_percent or 0) >= IDLE_PERCENT]
        idle = [gpu for gpu in rest if (gpu.util_percent or 0) < IDLE_PERCENT]
        parts = [f"{len(busy)} at {use(busy)}"] if busy else []
        if idle:
            parts.append(f"{len(idle)} idle")
        unseen = round(self.job.gpus_held or 0) - len(rest)
        if unseen > 0 and not odd:
            parts.append(f"{unseen} unknown")
        return f"its GPUs: {', '.join(parts)}"

    def suspects(self, gpus: Iterable[str], stacks: Sequence[StackGroup] = ()) -> List[Suspect]:
        """The owners of these GPUs. With none, the workers whose stacks the others wait for."""
        frames = {key: group.user_frame for group in stacks for key in group.actor_ids}
        suspects = []
        for node, gpu in peers.places_of(self.groups, frozenset(gpus)):
            owner = peers.owner_of(gpu, self.job.label)
            pid = owner.pid or (gpu.processes[0].pid if gpu.processes else None)
            frame = frames.get(owner.actor_id or "")
            suspects.append(Suspect(owner.actor_id, owner.rank, gpu_id(node, gpu), frame, pid))
        awaited = awaited_stacks(stacks)
        if awaited and not any(group.actor_ids for group in awaited):
            return _of_processes(suspects, awaited)
        if suspects or not awaited:
            return suspects
        ids = {key for group in awaited for key in group.actor_ids}
        return [
            Suspect(each.id, each.rank, next(iter(each.gpus), None), frames[each.id], each.pid)
            for each in self.cluster.actors
            if each.id in ids
        ]

    @property
    def stacks_hint(self) -> Optional[str]:
        """Unless they have been asked for, or there is no worker to take them of."""
        if self.job.stacks is not None or not self.cluster.nodes:
            return None
        return "--stacks shows where each worker is (it pauses each for a moment)"

    def stacks(self, since_s: Optional[float] = None) -> Sequence[StackGroup]:
        """Its workers' stacks, if they were taken within that time."""
        stacks = self.job.stacks
        if stacks is None or (since_s is not None and self.cluster.time - stacks.time > since_s):
            return ()
        return stacks.groups

    def stack_lines(self) -> List[Optional[str]]:
        stacks = self.job.stacks
        if stacks is None:
            return []
        if stacks.taking:
            return ["its stacks are being taken"]
        from raytop.logs.stacks import describe

        age_s = self.cluster.time - stacks.time
        when = f" ({units.duration(age_s)} ago)" if age_s > 60 else ""
        more = len(stacks.groups) - _MOST_STACKS
        return [
            *(describe(group) + when for group in stacks.groups[:_MOST_STACKS]),
            f"and {plural(more, 'more kind')} of stack" if more > 0 else None,
            stacks.note,
        ]


def awaited_stacks(groups: Sequence[StackGroup]) -> List[StackGroup]:
    """The few workers that stand still while more of them wait, or have nothing to do."""
    still = [group for group in groups if not group.moving]
    in_collective = sum(group.size for group in groups if group.waits_in == "collective")
    ranks = [group for group in still if group.ranks and group.waits_in != "collective"]
    if ranks and sum(group.size for group in ranks) <= in_collective:
        return ranks
    waiting = sum(group.size for group in groups if group.waits_in)
    first = next((group for group in still if group.waits_in is None), None)
    return [first] if first and first.size <= waiting else []


def _of_processes(by_gpu: List[Suspect], awaited: Sequence[StackGroup]) -> List[Suspect]:
    """A driver, a task or a process without Ray has no actor id to join a GPU and a stack by."""
    by_stack = [
        Suspect(rank=rank, frame=group.user_frame)
        for group in awaited
        for rank in group.ranks or (None,)
    ]
    if len(by_gpu) == len(by_stack) == 1 and by_gpu[0].actor_id is None:
        return [by_stack[0]._replace(gpu=by_gpu[0].gpu, pid=by_gpu[0].pid)]
    return by_gpu or [each for each in by_stack if each != Suspect()]


def metric(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"
