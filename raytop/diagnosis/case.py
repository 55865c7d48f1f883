"""What is known of one job, and the sentences that report it."""

from collections import Counter
from typing import FrozenSet, Iterable, List, NamedTuple, Optional, Sequence

from raytop import units
from raytop.findings.context import plural, shortened
from raytop.findings.steps import position, times_text
from raytop.health import gpus, stacks
from raytop.health.job import PROGRESSING, Health
from raytop.model import INFO, Cluster, Diagnosis, Finding, Gpu, Job, LogFacts, Suspect, gpu_id

_MOST_SUSPECTS, _MOST_FINDINGS = 8, 6
_LONGEST_BAR = 10**7  # a longer one counts bytes
ENDINGS = {
    "finished": "finished",
    "failed": "failed",
    "interrupted": "was interrupted (Ctrl-C or a hang-up)",
    "cancelled": "was cancelled",
    "shut_down": "was shut down in good order",
    "time_limit": "reached its time limit",
    "preempted": "was preempted or requeued",
}
_EARLIER_ENDINGS = {
    "time_limit": "at the time limit",
    "shut_down": "shut down",
    "preempted": "preempted or requeued",
    "unknown": "with no known ending",
}


class Case(NamedTuple):
    cluster: Cluster
    job: Job
    health: Health
    findings: Sequence[Finding]

    @property
    def facts(self) -> LogFacts:
        return self.job.log_facts or LogFacts()

    @property
    def is_slurms(self) -> bool:
        """Whether it is a Slurm job, whose message is Slurm's account of it."""
        return self.cluster.slurm is not None and self.job.id == self.cluster.slurm.job_id

    @property
    def is_log_alone(self) -> bool:
        """Whether nothing but its log shows that it runs at all."""
        return self.job.status is None and not self.health.stacks and not self.health.groups

    def found(self, *kinds: str) -> Optional[Finding]:
        """The worst finding of the first of these kinds that it has."""
        return next((each for kind in kinds for each in self.findings if each.kind == kind), None)

    def verdict(
        self,
        state: str,
        summary: str,
        evidence: Iterable[Optional[str]] = (),
        advice: Optional[str] = None,
        suspects: Sequence[Suspect] = (),
        quoted: Iterable[Optional[Finding]] = (),
        skip_kinds: Sequence[str] = (),
    ) -> Diagnosis:
        """Its warnings follow, but for those that are `quoted` and the kinds that it covers."""
        used = set(filter(None, quoted))
        rest = (f for f in self.findings if f not in used and f.kind not in skip_kinds)
        also = [each.gist or each.message for each in rest if each.severity != INFO]
        if len(also) > _MOST_FINDINGS:
            also[_MOST_FINDINGS:] = [f"and {plural(len(also) - _MOST_FINDINGS, 'more finding')}"]
        return Diagnosis(
            state,
            summary,
            tuple(dict.fromkeys(filter(None, evidence))),
            advice,
            tuple(suspects[:_MOST_SUSPECTS]),
            (*also, *self._from_its_log()),
            tuple(sorted({f.kind for f in self.findings if f in used or f.kind in skip_kinds})),
        )

    def _from_its_log(self) -> List[str]:
        facts, said = self.facts, []
        if facts.repeated_error and not (self.health.start_up or self.health.restarts):
            line, times, _ = facts.repeated_error
            often = f"at least {times_text(times)}"  # only a part of a long log is read
            said.append(f"it has logged such an error {often}: {shortened(line)}")
        warning, repeated = facts.rays_warning, facts.repeated_line
        is_quoted = repeated and warning and warning in repeated.line
        if warning and not (is_quoted or self.cluster.ray):  # which would tell whom it concerns
            said.append(f"Ray has warned every job: {shortened(warning)}")
        if facts.tcp_collectives and self._has_rdma():
            said.append("NCCL uses TCP sockets, though its nodes have RDMA ports: see NCCL_IB_HCA")
        if set(facts.earlier_runs) == {"unknown"}:  # its first lines come again, and no more
            often = times_text(len(facts.earlier_runs))
            said.append(f"its log starts over at least {often}, for a new run or in a loop")
        elif facts.earlier_runs:
            ends = Counter(_EARLIER_ENDINGS.get(each, each) for each in facts.earlier_runs)
            how = ", ".join(f"{count} {ending}" for ending, count in ends.items())
            runs = plural(len(facts.earlier_runs), "earlier run")
            said.append(f"its log holds at least {runs}: {how}")  # a start may leave no mark
        if facts.earlier_error and facts.earlier_error != self.job.error:
            said.append(f"an earlier run failed with: {shortened(facts.earlier_error)}")
        return said

    def _has_rdma(self) -> bool:
        nodes = [node for node, _ in gpus.places_in(self.health.groups)] or self.cluster.nodes
        return any(node.rdma for node in nodes)

    def position(self) -> str:
        return position(self.job.progress)

    def how_far(self) -> List[Optional[str]]:
        """What places a job that has no steps."""
        if self.job.progress:
            return []
        line, checkpoint = self.facts.numbered_line, self.facts.last_checkpoint
        return [
            self.last_bar(),
            line and f"its log counts up to: {shortened(line)}",
            checkpoint and f"the last checkpoint that it names is {checkpoint}",
        ]

    def last_bar(self) -> Optional[str]:
        bar = self.facts.last_bar
        if bar is None:
            return None
        title = f" ({bar.title})" if bar.title else ""
        if bar.total > _LONGEST_BAR:
            return f"its last progress bar{title} reached {100 * bar.done // bar.total}%"
        return f"its last progress bar{title} reached {bar.done} of {bar.total}"

    def readings(self) -> List[str]:
        """The loss and the like, and where a step's time goes."""
        progress = self.job.progress
        if progress is None:
            return []
        said = [", ".join(f"{name} {units.metric(x)}" for name, x in progress.metrics.items())]
        if progress.phases_s and progress.step_s:
            last_s = progress.past.get("step_s", (progress.step_s,))[-1]
            is_long = last_s > 1.25 * progress.step_s  # its phases would outgrow a usual step
            step, whole_s = "a step", progress.step_s
            if progress.mean_step_s:
                whole_s = progress.mean_step_s
                step = f"a step with its pauses ({units.step_time(whole_s)})"
            elif is_long:
                step, whole_s = f"the last step ({units.step_time(last_s)})", last_s
            whole_s = max(whole_s, *progress.phases_s.values())
            longest = sorted(progress.phases_s.items(), key=lambda phase: -phase[1])[:5]
            longest = [(name, s) for name, s in longest if s > whole_s / 200]  # else it reads 0%
            shares = (f"{name} {units.step_time(s)} ({s / whole_s:.0%})" for name, s in longest)
            said += [f"of {step}: {', '.join(shares)}"] if longest else []
        return said

    def gpu_use(self, odd: FrozenSet[str] = frozenset()) -> Optional[str]:
        """How the odd GPUs differ from their peers, or else how all are used."""
        groups = self.health.groups
        places = gpus.places_in([each for each in groups if gpus.places_of([each], odd)] or groups)
        known = [place for place in places if place[1].util_percent is not None]
        own = [gpu for node, gpu in known if odd and gpu_id(node, gpu) in odd]
        rest = [gpu for node, gpu in known if not odd or gpu_id(node, gpu) not in odd]
        if not rest:
            return "its GPUs' readings are unknown" if self.job.gpus_held else None

        def use(some: Sequence[Gpu]) -> str:
            watts = [gpu.power_watts for gpu in some if gpu.power_watts]
            power = f" and {sum(watts) / len(watts):.0f} W" if watts else ""
            return f"{sum(gpu.util_percent or 0 for gpu in some) / len(some):.0f}%{power}"

        if own:
            whose = "its GPU is" if len(own) == 1 else "their GPUs are"
            others = "the other is" if len(rest) == 1 else f"the other {len(rest)} are"
            return f"{whose} at {use(own)} while {others} at {use(rest)}"
        busy = [gpu for gpu in rest if (gpu.util_percent or 0) >= gpus.IDLE_PERCENT]
        parts = [f"{len(busy)} at {use(busy)}"] if busy else []
        if len(rest) > len(busy):
            parts.append(f"{len(rest) - len(busy)} idle")
        unseen = round(self.job.gpus_held or 0) - len(rest)
        if unseen > 0 and not odd:
            parts.append(f"{unseen} unknown")
        remark = _GPU_REMARKS.get(self.health.sample.state or "") if self.health.is_late else None
        return f"its GPUs: {', '.join(parts)}" + (f"; {remark}" if remark else "")

    def owners(self, names: Iterable[str]) -> List[Suspect]:
        """The workers on these GPUs, each with its frame where stacks were taken."""
        groups = self.health.stacks and self.job.stacks and self.job.stacks.groups
        frames = {key: group.user_frame for group in groups or () for key in group.actor_ids}
        suspects = []
        for node, gpu in gpus.places_of(self.health.groups, frozenset(names)):
            owner = gpus.owner_of(gpu, self.job.label)
            pid = owner.pid or (gpu.processes[0].pid if gpu.processes else None)
            frame = frames.get(owner.actor_id or "")
            suspect = Suspect(owner.actor_id, owner.rank, gpu_id(node, gpu), frame, pid)
            name = owner.deployment or owner.name or owner.class_name
            suspects.append(suspect._replace(name=name if owner.rank is None else None))
        return suspects

    def stack_lines(self) -> Sequence[str]:
        if self.job.stacks and self.job.stacks.taking:
            return ["its stacks are being taken"]
        reading = self.health.stacks or stacks.read(self.job, self.cluster)
        if reading and self.health.state == PROGRESSING:  # then nothing needs a cause
            return [each for each in reading.evidence if each != reading.cause]
        return reading.evidence if reading else ()

    @property
    def stacks_hint(self) -> Optional[str]:
        """Unless they have been asked for, or there is no worker to take them of."""
        if self.job.stacks is not None or not self.cluster.nodes:
            return None
        return "--stacks (the key s) shows where each worker is, and pauses each for a moment"


_GPU_REMARKS = {
    gpus.WAITING: "100% at so low a power is a wait in a collective",
    gpus.UNCLEAR: "a GPU that waits in a collective reads 100% too",
}
