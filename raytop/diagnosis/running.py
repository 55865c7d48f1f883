"""The diagnosis of a job that waits or runs. The first of the checks that applies gives it."""

import re
from typing import List, Optional

from raytop import units
from raytop.diagnosis.case import Case, awaited_stacks
from raytop.findings import peers, steps
from raytop.findings.steps import step_time
from raytop.model import CRITICAL, INFO, STALE_S, Diagnosis, Progress, Sources, Suspect

START_UP_S = 600.0
_PAUSES = {
    "checkpoint": "saving a checkpoint",
    "evaluation": "evaluating",
    "compilation": "compiling",
    "bar": "at other work, which has a bar of its own",
    "finished": "past its last step",
}
# With no steps to go by, these are the news. Each has its advice.
_FAULTS = {
    "serve_unhealthy": "mend that deployment; --view serve shows its replicas",
    "task_failing": "mend that task; --view tasks shows its failures",
    "actor_died": "read that actor's log; --view actors lists it",
    "actor_restarted": "read that actor's log; --view actors lists it",
    "gpu_error": "report that GPU to the site, and run again without its node",
}
_PAUSING_FRAMES = r"sav(?:e|ing)|checkpoint|ckpt|eval|valid|compil|upload"


def running(case: Case) -> Diagnosis:
    for check in (_out_of_date, _stalled, _not_serving, _waiting, _slow, _starved, _by_steps):
        diagnosis = check(case)
        if diagnosis:
            return diagnosis
    return _without_steps(case)


def _out_of_date(case: Case) -> Optional[Diagnosis]:
    for source in case.cluster.sources:
        if source.name == Sources.JOBS and not source.ok and (source.age_s or 0) > STALE_S:
            summary = f"{case.job.title} is UNKNOWN: it was {(case.job.status or '').lower()} "
            summary += f"{units.duration(source.age_s)} ago, when Ray last listed its jobs."
            return case.verdict("unknown", summary, [source.error], "check Ray's dashboard")
    return None


def _stalled(case: Case) -> Optional[Diagnosis]:
    job, progress = case.job, steps.steps_of(case.job)
    finding = case.found("job_stalled", "hang_suspected")
    stacks = case.stacks((progress.quiet_s or 0) + STALE_S if progress else None)
    if finding is None and not (progress and _stacks_show_a_hang(case, progress)):
        return None
    is_by_power = finding is not None and finding.kind == "hang_suspected"
    if is_by_power and progress and _has_just_stepped(progress):
        return None
    named = finding.gpus if finding and not is_by_power else ()
    odd = frozenset(named) or case.sample.awaited
    if progress:
        summary = f"{_no_step(progress)}{_usual(progress)} ({case.position()})"
    else:
        summary = finding.message if finding else ""
    suspects = case.suspects(odd, stacks)
    evidence = [
        case.gpu_use(odd),
        *case.stack_lines(),
        _last_words(progress),
        "a log alone cannot tell a stall from a kill" if case.is_log_alone else None,
    ]
    return case.verdict(
        "stalled",
        f"{job.title} is STALLED: {summary}.",
        evidence,
        _where_to_look(case, suspects),
        suspects,
        told=("job_stalled", "gpu_outlier", "gpu_idle", "slow_rank"),
    )


def _stacks_show_a_hang(case: Case, progress: Progress) -> bool:
    quiet_s = progress.quiet_s or 0
    if progress.activity or not steps.is_late(progress) or quiet_s < steps.AWAITED_RANK_S:
        return False
    stacks = case.stacks(quiet_s - steps.LATE * (progress.interval_s or 0))  # once it was late
    if not any(group.waits_in == "collective" for group in stacks):
        return False
    # Rank 0 often saves or evaluates alone, so it is given longer.
    ranks = {
        rank
        for group in awaited_stacks(stacks)
        if not re.search(_PAUSING_FRAMES, " ".join(group.frames), re.I)
        for rank in group.ranks
    }
    is_working = case.sample.state == peers.WORKING
    return bool(ranks - {0}) or (bool(ranks) and quiet_s >= steps.QUIET_S and not is_working)


def _where_to_look(case: Case, suspects: List[Suspect]) -> str:
    if case.is_log_alone:
        return "see whether the job still runs, and what the scheduler says of it"
    who = _who(suspects[0]) if suspects else "each worker"
    if suspects and suspects[0].frame:
        return f"look at what {who} waits for in {suspects[0].frame}"
    if case.stacks():
        return "look at the first of the stacks above: it has the fewest workers"
    if not suspects and case.stacks_hint:
        return case.stacks_hint
    return f"look at what {who} is doing: {case.stacks_hint or 'run py-spy dump on its node'}"


def _with_hint(advice: str, case: Case) -> str:
    return f"{advice}; {case.stacks_hint}" if case.stacks_hint else advice


def _who(suspect: Suspect) -> str:
    if suspect.rank is not None:
        return f"rank {suspect.rank}"
    if suspect.gpu:
        return f"the process on {suspect.gpu}"
    return f"pid {suspect.pid}" if suspect.pid else "it"


def _not_serving(case: Case) -> Optional[Diagnosis]:
    finding = case.found("serve_unhealthy")
    if finding is None or finding.severity != CRITICAL:
        return None
    summary = f"{case.job.title} runs, but a deployment has FAILED: {case.gist(finding)}."
    return case.verdict("failed", summary, case.stack_lines(), _FAULTS[finding.kind])


def _waiting(case: Case) -> Optional[Diagnosis]:
    job, finding = case.job, case.found("cannot_fit", "waiting")
    if job.status != "PENDING":
        # Some of a job's requests may wait their turn while the rest of it works.
        if finding is None or job.progress or case.sample.state == peers.WORKING:
            return None
        if job.gpus_held and finding.severity == INFO:
            return None
    elif case.is_slurms:
        reason = job.message[0] if job.message else "Slurm has not started it"
        return case.verdict("waiting", f"{job.title} is WAITING: {reason}", job.message[1:])
    if finding is None:
        said = f"{job.title} is starting: Ray has not run its command yet."
        return case.verdict("starting", said, job.message[-1:])
    if finding.kind == "cannot_fit":
        advice = "change the request, or add a node that fits it"
    else:
        advice = "wait, ask for less, or stop what holds the resources"
    return case.verdict("waiting", f"{job.title} is WAITING: {case.gist(finding)}.", (), advice)


def _slow(case: Case) -> Optional[Diagnosis]:
    job, progress = case.job, steps.steps_of(case.job)
    finding = case.found("slow_rank", "job_slowed", "serve_overloaded")
    if finding is None:
        return None
    odd = frozenset(finding.gpus if finding.kind == "slow_rank" else ())
    suspects = case.suspects(odd, case.stacks()) if odd else []
    if finding.kind == "slow_rank" and not suspects:  # a Train run without GPUs
        workers = (each for each in case.cluster.actors if each.id == finding.actor_id)
        suspects = [Suspect(each.id, each.rank, pid=each.pid) for each in workers]
    summary = case.gist(finding)
    if suspects:
        summary = f"the others wait for {_who(suspects[0])}"
        advice = f"compare what {_who(suspects[0])} reads and computes with its peers"
        advice = _with_hint(advice, case)
    elif finding.kind == "job_slowed" and progress:
        summary = finding.message.partition("has slowed: ")[2]
        advice = "look at what changed: its data, its storage, or its nodes' other work"
        if " grew " in summary:
            advice = "look at the phase that grew"
    else:
        advice = "add replicas, or send fewer requests; --view serve shows the queues"
    slowed, sample = case.found("job_slowed"), case.sample
    evidence = [
        finding.message if suspects else None,
        slowed.message if slowed and slowed is not finding else None,
        case.gpu_use(odd & (sample.awaited | sample.behind)),
        *case.stack_lines(),
        _pace(case) if suspects else case.position(),
        *case.readings(),
    ]
    told = ("slow_rank", "job_slowed", "gpu_outlier") if suspects else ("job_slowed",)
    return case.verdict(
        "slow", f"{job.title} is SLOW: {summary}.", evidence, advice, suspects, told
    )


def _starved(case: Case) -> Optional[Diagnosis]:
    finding = case.found("input_starved")
    if finding is None:
        return None
    return case.verdict(
        "starved",
        f"{case.job.title} is STARVED: {case.gist(finding)}.",
        [case.gpu_use(), _pace(case), *case.stack_lines()],
        "give that stage more tasks or CPUs; --view data shows each stage",
    )


def _by_steps(case: Case) -> Optional[Diagnosis]:
    job, progress = case.job, case.job.progress
    if progress is None:
        return None
    if progress.unit == "row":
        return _progressing(case) if progress.step_s else None
    if job.status is None and steps.is_finished(progress):
        return case.verdict("ended", f"{job.title} has ended: it finished at {case.position()}.")
    if _has_just_stepped(progress) and progress.past_steps + (progress.step or 0):
        return _progressing(case)
    sample, quiet_s = case.sample, progress.quiet_s or 0.0
    evidence = [case.gpu_use(sample.awaited), *case.stack_lines(), _last_words(progress)]
    if (progress.data_age_s or 0) > 2 * steps.QUIET_S:
        summary = f"its log was last read {units.duration(progress.data_age_s)} ago"
    elif not progress.step and not progress.past_steps and quiet_s < steps.EXCUSED_S:
        return case.verdict("starting", f"{job.title} is starting: no step is done yet.", evidence)
    elif _is_in_a_pause(case, progress):
        doing = _PAUSES.get(progress.activity or "")
        said = f"its log says that it is {doing}" if doing else None
        wait = _no_step(progress) if steps.is_late(progress) else _undated(progress)
        return _progressing(
            case, f"{wait}, but {said}" if said else f"{wait}, but {_excuse(sample)}"
        )
    elif steps.is_late(progress):
        summary = (
            f"{_no_step(progress)}{_usual(progress)}: a stall, or a pause that it does not log"
        )
    elif progress.age_s is not None:
        summary = f"{_no_step(progress)}, and its log does not tell how long a step takes"
    else:
        summary = _undated(progress)
        if job.status and progress.log_age_s is None:
            evidence.append("a log's age comes from the node's agent, whose port may be closed")
    suspects = (
        case.suspects(sample.awaited, case.stacks(quiet_s)) if steps.is_late(progress) else []
    )
    advice = _with_hint("watch for longer, as with --window 2m", case) if job.status else None
    summary = f"{job.title} is UNKNOWN: {summary} ({case.position()})."
    return case.verdict("unknown", summary, evidence, advice, suspects)


def _has_just_stepped(progress: Progress) -> bool:
    usual_s = progress.interval_s
    limit_s = 2 * steps.QUIET_S if usual_s is None else max((steps.LATE + 1) * usual_s, STALE_S)
    is_recent = progress.most_age_s is not None and progress.most_age_s <= limit_s
    return is_recent and not steps.is_late(progress)


def _is_in_a_pause(case: Case, progress: Progress) -> bool:
    """Whether there is a sign of life, or a precedent, for the time without a step."""
    quiet_s = progress.quiet_s or 0.0
    if progress.activity == "bar":
        return (progress.log_age_s or 0) < 2 * steps.QUIET_S and _is_log_dated(progress)
    if quiet_s >= max(steps.SAVING_S, steps.STALLED * (progress.interval_s or 0)):
        return False
    if progress.activity and _is_log_dated(progress):
        return True
    if _gpus_work(case):
        return True
    usual_s = max(steps.AWAITED_RANK_S, 1.5 * (progress.longest_interval_s or 0))
    return progress.age_s is not None and progress.age_s <= usual_s and not case.sample.idle


def _is_log_dated(progress: Progress) -> bool:
    return progress.age_s is not None or progress.log_age_s is not None


def _gpus_work(case: Case) -> bool:
    """Full use alone proves nothing, since a GPU that waits in a collective shows it too."""
    gpus = [gpu for group in case.groups for _, gpu in group.places]
    is_told = all(g.power_watts or (g.util_percent or 0) < peers.SPINNING_PERCENT for g in gpus)
    return case.sample.state == peers.WORKING and is_told and not case.sample.idle


def _excuse(sample: peers.Sample) -> str:
    return "its GPUs are at work" if sample.state == peers.WORKING else "such a pause is usual"


def _progressing(case: Case, remark: Optional[str] = None) -> Diagnosis:
    job, diverged = case.job, case.found("job_diverged")
    evidence = [diverged and diverged.message, remark, *case.readings(), case.gpu_use()]
    summary, advice = f"{job.title} is progressing: {_pace(case)}.", None
    awaited = peers.places_of(case.groups, case.sample.awaited)
    if awaited and not remark:
        evidence.append(f"at this look the others wait for {peers.named(awaited, job.label)}")
        advice = "watch for longer, as with --window 2m, to see whether that lasts"
    if diverged and diverged.severity != INFO:
        summary = f"{job.title} is stepping, but has DIVERGED: {_pace(case)}."
        advice = "stop it, and resume from a checkpoint before that step with a lower learning rate"
    return case.verdict("progressing", summary, [*evidence, *case.stack_lines()], advice)


def _without_steps(case: Case) -> Diagnosis:
    job, sample = case.job, case.sample
    unseen = _why_no_steps(case)
    evidence = [case.gpu_use(sample.awaited), *case.stack_lines()]
    fault = next((f for f in case.findings if f.kind in _FAULTS and f.severity != INFO), None)
    if fault:
        summary = f"{job.title} runs, but {case.gist(fault)}."
        suspects = [Suspect(fault.actor_id, gpu=next(iter(fault.gpus), None))]
        advice = _FAULTS[fault.kind]
        return case.verdict(
            "unknown", summary, [*evidence, unseen], advice, suspects if fault.actor_id else []
        )
    if _gpus_work(case) and not sample.awaited:
        summary = f"{job.title} is progressing, as far as its GPUs tell: they are at work."
        return case.verdict("progressing", summary, [*evidence, unseen])
    run_s = case.cluster.time - job.start_time if job.start_time else None
    has_log = job.submission_id is not None or case.is_slurms
    is_young = run_s is not None and run_s < START_UP_S
    if has_log and is_young and not job.log_note and not sample.awaited:
        summary = (
            f"{job.title} may be starting: no step in the {units.duration(run_s)} that it has run."
        )
        return case.verdict("starting", summary, evidence)
    advice = "print `step N loss X` now and then" if has_log else "give its output with --log FILE"
    if job.log_note:
        advice = "ask again with --why JOB, which reads that log first"
    advice = _with_hint(advice, case)
    stuck = sample.awaited & sample.idle  # at one look, a rank that works may just be the last
    suspects = case.suspects(stuck, case.stacks(STALE_S * 2)) if stuck else []
    summary = f"{job.title} is UNKNOWN: {unseen}."
    return case.verdict("unknown", summary, evidence, advice if job.status else None, suspects)


def _why_no_steps(case: Case) -> str:
    job = case.job
    if job.progress:
        return f"its dataset is at {case.position()}, and has not been seen to move"
    if job.log_note:
        return job.log_note
    if job.status is None:
        return "its log shows no fatal error, and no steps in a form that raytop knows"
    if job.submission_id or case.is_slurms:
        return "its log shows no steps in a form that raytop knows"
    return "it is a plain driver, whose log Ray does not keep"


def _pace(case: Case) -> Optional[str]:
    """`step 41 of 500, 24s a step, 3h03m left`."""
    progress = case.job.progress
    if progress is None:
        return None
    parts = [case.position() or ""]
    if progress.step_s and progress.unit == "row":
        parts.append(f"{units.count(1 / progress.step_s)} rows a second")
    elif progress.step_s:
        article = "an" if progress.unit == "epoch" else "a"
        parts.append(f"{step_time(progress.step_s)} {article} {progress.unit}")
    if progress.eta_s:
        within = "" if progress.epoch is None else " of it"
        parts.append(f"{units.duration(progress.eta_s)} left{within}")
    return ", ".join(parts)


def _no_step(progress: Progress) -> str:
    least = "at least " if progress.age_s is None else ""
    return f"no step for {least}{units.duration(progress.quiet_s)}"


def _undated(progress: Progress) -> str:
    watched = f", and none came in {units.duration(progress.quiet_s)}" if progress.quiet_s else ""
    return f"its last step cannot be dated{watched}"


def _usual(progress: Progress) -> str:
    if progress.step_s:
        return f", where a step took {step_time(progress.step_s)}"
    if progress.interval_s:
        return f", where it logged one every {step_time(progress.interval_s)} or less"
    return ""


def _last_words(progress: Optional[Progress]) -> Optional[str]:
    doing = _PAUSES.get(progress.activity or "") if progress else None
    return f"by its log it was last {doing}" if doing else None
