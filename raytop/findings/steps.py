"""Jobs whose steps have stopped, slowed or gone wrong."""

from typing import FrozenSet, Iterator, Optional, Sequence

from raytop import units
from raytop.findings import peers
from raytop.findings.context import PeerGroup, RuleContext
from raytop.findings.peers import Sample
from raytop.findings.rule import rule
from raytop.model import INFO, WARNING, Finding, Job, Progress, gpu_id

# How long a job may go without a step. The less the evidence, the longer.
AWAITED_RANK_S = 30.0  # one rank, not rank 0, is idle while its peers wait
QUIET_S = 60.0  # its GPUs are idle, all wait, or cannot be seen
RANK_ZERO_S = 180.0  # the others wait for rank 0, or for a rank that works
SAVING_S = 600.0  # a silent checkpoint is likely: the step is round, or its nodes write much
EXCUSED_S = 1800.0  # its GPUs work, its log names a pause, or it has no usual step yet
LATE, STALLED = 3, 5  # times the usual interval
SLOWED_S = 30.0
_CHECKPOINT_STEPS = 50


def steps_of(job: Job) -> Optional[Progress]:
    """The progress of a job that may be running. A log read alone has no status."""
    progress = job.progress
    is_running = job.status in ("RUNNING", None)
    return progress if progress and is_running and progress.unit != "row" else None


def is_late(progress: Progress) -> bool:
    usual_s = progress.interval_s or EXCUSED_S
    return (progress.quiet_s or 0) > max(LATE * usual_s, AWAITED_RANK_S / 3)


def is_finished(progress: Progress) -> bool:
    at_end = progress.step == progress.total_steps and progress.epoch is None
    return at_end or progress.activity == "finished"


@rule(
    "job_stalled", "a job has made no step for many times the usual", order=55, ends_with_job=True
)
def job_stalled(context: RuleContext) -> Iterator[Finding]:
    """No step for longer than the evidence allows, or a rank that stays idle while all wait.

    Once found, it stays until the next step.
    """
    by_job = peers.groups_by_job(context.peer_groups)
    for job in context.cluster.jobs:
        if job.status not in ("RUNNING", None):
            continue
        groups, progress = by_job.get(job.label, []), steps_of(job)
        samples = peers.window(context, job, groups)
        stuck = frozenset.intersection(*(each.awaited & each.idle for each in samples[-3:]))
        places = peers.places_of(groups, stuck)
        is_plain = bool(places) and not all(
            peers.may_be_rank_zero(place, groups, job.label) for place in places
        )
        held_s = _held_s(samples, stuck)
        key = ("stalled", job.label, progress and (progress.epoch, progress.step))
        if progress is None:
            is_old = context.now - (job.start_time or context.now) >= SAVING_S
            has_started = is_old or any(each.state == peers.WORKING for each in samples)
            stalled = is_plain and has_started and held_s >= QUIET_S and not job.progress
            quiet_s = held_s
        else:
            quiet_s = progress.quiet_s or 0.0
            stalled = context.memory.recall(key) or _is_stalled(progress, samples, is_plain, held_s)
        if stalled and not (job.status is None and progress and is_finished(progress)):
            context.memory.keep(key, True)
            yield _stall(context, job, groups, stuck, quiet_s)


def _held_s(samples: Sequence[Sample], stuck: FrozenSet[str]) -> float:
    """For how long those GPUs have been idle, and awaited, at every look."""
    first = last = samples[-1]
    for each in reversed(samples):
        if not stuck or not stuck <= each.awaited & each.idle or each.step != last.step:
            break
        first = each
    return last.time_s - first.time_s


def _is_stalled(
    progress: Progress, samples: Sequence[Sample], is_plain: bool, held_s: float
) -> bool:
    """`is_plain`: a rank is idle and awaited, and it is not the one that saves and evaluates."""
    quiet_s, usual_s = progress.quiet_s or 0.0, progress.interval_s
    states = {each.state for each in samples[-3:]}
    if is_finished(progress) and peers.WORKING in states:
        return False  # it has gone on to other work
    if progress.activity == "bar":  # which may still move
        return (progress.log_age_s or 0) >= max(SAVING_S, STALLED * (usual_s or 0))
    excused = progress.activity or not progress.step or is_finished(progress)
    if is_plain and not excused:
        by_log = usual_s is not None and quiet_s >= max(AWAITED_RANK_S, LATE * usual_s)
        return by_log or held_s >= max(AWAITED_RANK_S, LATE * (progress.step_s or 0))
    if usual_s is None:  # it may print only now and then, so only its GPUs can tell
        return quiet_s >= EXCUSED_S and not states & {peers.WORKING, None}
    if excused or peers.WORKING in states:
        limit_s = EXCUSED_S
    elif _is_round(progress) or any(each.is_writing for each in samples[-3:]):
        limit_s = SAVING_S
    elif any(each.awaited for each in samples[-3:]):
        limit_s = RANK_ZERO_S
    else:
        limit_s = QUIET_S
    return quiet_s >= max(limit_s, STALLED * usual_s, 2 * (progress.longest_interval_s or 0))


def _is_round(progress: Progress) -> bool:
    """Whether it is a step at which jobs save: a round one, or the last of a run or an epoch."""
    step = progress.step or 0
    # Some count from 0, and a bar shows the step before the one that saves.
    if step > 1 and (step + 1) % _CHECKPOINT_STEPS <= 1:
        return True
    stride = (progress.interval_s or 0) / progress.step_s if progress.step_s else 1
    return progress.total_steps is not None and progress.total_steps - step < stride + 0.5


def _stall(
    context: RuleContext,
    job: Job,
    groups: Sequence[PeerGroup],
    stuck: FrozenSet[str],
    quiet_s: float,
) -> Finding:
    places, progress = peers.places_of(groups, stuck), job.progress
    is_exact = progress is not None and progress.age_s is not None
    message = f"{job.title} has made no step for {'' if is_exact else 'at least '}"
    message += units.duration(quiet_s)
    if places:
        verb = "looks" if len(places) == 1 else "look"
        message += f"; {peers.named(places, job.label)} {verb} stuck"
    elif progress and progress.step_s:
        message += f", where a step took {step_time(progress.step_s)}"
    return Finding(
        "job_stalled",
        WARNING,
        job.label,
        message,
        round(context.now - quiet_s - ((progress and progress.data_age_s) or 0), 1),
        (job.label,),
        gpus=tuple(gpu_id(*place) for place in places),
        actor_id=peers.owner_of(places[0][1], job.label).actor_id if places else None,
    )


@rule("job_slowed", "a job's steps take far longer than they did", order=205, ends_with_job=True)
def job_slowed(context: RuleContext) -> Iterator[Finding]:
    """Three steps or more in a row at twice the job's early ones. Info for the first 30 s."""
    for job in context.cluster.jobs:
        progress = steps_of(job)
        if progress and progress.slow_steps and progress.step_s and progress.usual_step_s:
            message = f"{job.title} has slowed: a step takes {step_time(progress.step_s)}"
            message += f", up from {step_time(progress.usual_step_s)}"
            if min(progress.past.get("step_s", (0,))) > progress.usual_step_s * 1.1:
                message += " or less"  # its early steps were not timed
            message += _grown_phase(progress)
            severity = WARNING if progress.slow_steps * progress.step_s >= SLOWED_S else INFO
            yield Finding("job_slowed", severity, job.label, message, jobs=(job.label,))


def _grown_phase(progress: Progress) -> str:
    now, usual = progress.phases_s, progress.usual_phases_s
    name = max(now, key=lambda each: now[each] - usual.get(each, 0), default=None)
    growth_s = (progress.step_s or 0) - (progress.usual_step_s or 0)
    if name is None or now[name] - usual.get(name, 0) < growth_s / 4:
        return ""
    return f"; {name} grew from {step_time(usual.get(name, 0))} to {step_time(now[name])}"


@rule("job_diverged", "a job's loss is NaN or infinite", order=58, ends_with_job=True)
def job_diverged(context: RuleContext) -> Iterator[Finding]:
    """The latest loss is not finite. Info for one step alone: mixed precision skips such a step."""
    for job in context.cluster.jobs:
        progress = steps_of(job)
        if progress and progress.diverged_step is not None:
            since = f"{progress.unit} {progress.diverged_step}"
            if progress.diverged_step == progress.step and not is_late(progress):
                severity, message = INFO, f"{job.title}'s loss is NaN or infinite at {since}"
            else:
                severity = WARNING
                message = f"{job.title} has diverged: its loss is NaN or infinite since {since}"
            yield Finding("job_diverged", severity, job.label, message, jobs=(job.label,))


def step_time(seconds: float) -> str:
    """Finer than `units.duration`, since steps are compared."""
    if seconds >= 600:
        return units.duration(seconds)
    return f"{seconds:.0f}s" if seconds >= 9.95 else f"{seconds:.2g}s"
