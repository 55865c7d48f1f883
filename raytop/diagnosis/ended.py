"""The diagnosis of a job that is over."""

import math
from typing import List, Optional

from raytop import units
from raytop.diagnosis.case import ENDINGS, Case
from raytop.diagnosis.evidence import failed_rounds, trial_counts
from raytop.findings.context import listed, plural, shortened
from raytop.findings.failures import followers_text
from raytop.findings.steps import first_nan, restarts_text
from raytop.health.silence import SHORTEST_PAUSE_S, USUAL_PAUSES
from raytop.health.stacks import error_text
from raytop.logs.cause import summary
from raytop.logs.signatures import notice_of, signature_of
from raytop.model import Cause, Diagnosis, Job, Progress, Sources, StuckCollective, Suspect

_ADVICE = {
    "gpu_memory": "lower the batch size or sequence length, or see what else holds that device",
    "host_memory": "ask for more memory, or run fewer workers and data loaders on a node",
    "hardware": "report that GPU to the site, and run again without its node",
    "collective": "suspect the rank that was silent or behind, and the network between the nodes",
    "signal": "see who sent the signal, or which native library crashed",
    "disk": "free some space, or write elsewhere",
    "node": "ask the site why the node went, and resume from the last checkpoint",
    "environment": "fix the job's packages, paths or arguments, and submit it again",
    "time_limit": "ask for more time, or resume from the last checkpoint",
}
_TIME_WITHOUT_WORK = "raytop finds no progress in its log: rule out a hang, then ask for more time"
GIVE_STDERR = "give --log its stderr too, if that is another file"
_FAILED_KINDS = ("job_failed", "actor_died", "slurm_job_ended")


def failed(case: Case) -> Diagnosis:
    job, position, restarts = case.job, case.position(), case.health.restarts
    if case.health.failed_trials:
        return _trials(case, "failed", "FAILED: all of its trials failed")
    cause = job.cause or Cause(job.error, job.error_kind)
    cause = cause._replace(kind=job.error_kind or cause.kind)
    ending = "time_limit" if cause.kind == "time_limit" else case.facts.ending
    if ending in ("time_limit", "preempted") and cause.kind in ("time_limit", "node"):
        said = f"{job.title} {ENDINGS[ending]}" + (f" {_at(job)} {position}" if position else "")
        ago = f", {units.duration(case.cluster.time - job.end_time)} ago" if job.end_time else ""
        evidence = [
            *(job.message if case.is_slurms else (cause.line,)),
            *case.how_far(),
            trial_counts(case),
            cause.note,
        ]
        advice = advice_for(cause)
        if ending == "time_limit" and not cause.advice and _shows_no_work(case):
            warned = notice_of(case.facts.rays_warning or "")
            advice = (warned and warned.advice) or _TIME_WITHOUT_WORK
        elif not cause.advice and _fell_silent(case):
            silent = units.duration(case.facts.silent_at_limit_s)
            evidence.append(f"its last line is dated at least {silent} before that")
            advice = "rule out a hang, then ask for more time or resume from the last checkpoint"
        return case.verdict("failed", f"{said}{ago}.", evidence, advice, skip_kinds=_FAILED_KINDS)
    place = [f"in {cause.actor}"] if cause.actor and cause.rank is None else []
    if cause.node and not cause.gpu:
        place.append(f"on {cause.node}")
    same = cause.same_error
    suspects, advice = suspects_of(cause), advice_for(cause)
    if not (cause.line or case.cluster.ray or case.is_slurms):
        advice += f", and {GIVE_STDERR}"
    dumps = job.stuck_collective or StuckCollective()
    if dumps.ranks and (cause.kind == "collective" or not cause.line):
        suspects = [Suspect(rank=rank) for rank in dumps.ranks]
        place = []
        advice = f"look at the log and the node of rank {listed([str(n) for n in dumps.ranks])}"
    evidence = [
        *(job.message if case.is_slurms else ()),
        *(f"by the flight recorder, {each}" for each in dumps.evidence),
        dumps.note,
        f"it began {' '.join(place)}" if place else None,
        followers_text(cause, "other rank"),
        f"{plural(same, 'other rank')} had the same error" if same else None,
        f"it had {restarts_text(restarts, False, None)}" if restarts else None,
        f"the last progress in its log: {position}" if position else None,
        *case.how_far(),
        trial_counts(case),
        _ran(case),
        cause.note,
    ]
    line = job.error or summary(cause, job.exit_code)
    return case.verdict(
        "failed",
        f"{job.title} FAILED: {shortened(line) if signature_of(line).runs_on else line}",
        evidence,
        advice,
        suspects,
        skip_kinds=_FAILED_KINDS,
    )


def _shows_no_work(case: Case) -> bool:
    """Its log was read, and has no step, count or finished trial."""
    has_stepped = case.job.progress and (case.job.progress.step or case.job.progress.epoch)
    has_worked = has_stepped or any(case.how_far()) or "TERMINATED" in case.facts.trials
    has_worked = has_worked or "finished" in case.facts.earlier_runs  # of a sweep
    return bool(case.facts.last_line) and not has_worked


def _fell_silent(case: Case) -> bool:
    """Before its time limit, in no named pause, and far longer than ever between two steps."""
    progress = case.job.progress
    longest_s = progress.longest_interval_s if progress and not progress.activity else None
    least_s = max(SHORTEST_PAUSE_S, USUAL_PAUSES * (longest_s or math.inf))
    return (case.facts.silent_at_limit_s or 0) > least_s


def _at(job: Job) -> str:
    """A full bar with no loss may be of a stage that was over long before."""
    progress = job.progress or Progress()
    is_past = progress.may_not_be_training and progress.step == progress.total_steps
    return "after" if is_past else "at"


def advice_for(cause: Cause) -> str:
    if cause.advice:
        return cause.advice
    if cause.frame and cause.kind == "signal":
        return f"look at the native code that {cause.frame} calls"
    by_frame = f"look at {cause.frame}" if cause.frame else "read the end of its log"
    return _ADVICE.get(cause.kind or "", by_frame)


def suspects_of(cause: Cause) -> List[Suspect]:
    suspect = Suspect(cause.actor_id, cause.rank, cause.gpu, cause.frame, cause.pid)
    name = cause.actor if cause.rank is None else None
    return [suspect._replace(name=name)] if suspect != Suspect() else []


def ended(case: Case) -> Diagnosis:
    job, progress, position = case.job, case.job.progress, case.position()
    if case.health.failed_trials:
        count = case.health.failed_trials
        return _trials(case, "ended", f"has ended, but {count} of its trials failed")
    evidence = [*case.how_far(), trial_counts(case), _ran(case)]
    evidence += job.message if case.is_slurms else ()
    if case.facts.restarts:
        evidence.append(f"it had {restarts_text(case.facts.restarts, False, None)}")
    if case.facts.last_error and case.facts.ending:
        evidence.append(error_text(case.facts.last_error))
    did = ENDINGS.get(case.facts.ending or "", None if job.status else "finished")
    unread = [s for s in case.cluster.sources if s.name == Sources.FAILED_TASKS and not s.ok]
    if unread and job.status == "SUCCEEDED":
        said = "; whether any of its tasks or trials failed could not be read"
        evidence.append(f"Ray's list of failed tasks: {unread[0].error}")
    elif did and did != "failed":
        is_short = progress and (progress.step or 0) < (progress.total_steps or 0)
        # It may have gone far past the last count in its log.
        is_sparse = progress and (progress.unit == "epoch" or (progress.stride or 1) > 1)
        at = ", and last logged" if (is_short if did == "finished" else is_sparse) else " at"
        said = f": it {did}" + (f"{at} {position}" if position else "")
    elif job.status == "STOPPED":
        said = ": it was stopped"
    elif job.submission_id or case.is_slurms:
        said = f": it {(job.status or '').lower()}"
    else:
        said = ""
        evidence.append("Ray does not record how a plain driver ends; --log FILE reads its output")
    if progress and progress.diverged_step is not None:
        evidence.append(f"it had diverged by {first_nan(progress)}")
    if case.facts.failed_rounds:
        said += f", but {failed_rounds(case)}"
    said = f"{job.title} has ended{said}."
    return case.verdict("ended", said, evidence, skip_kinds=("slurm_job_ended",))


def _trials(case: Case, state: str, said: str) -> Diagnosis:
    """Ray calls a sweep SUCCEEDED whatever became of its trials."""
    failures = [each for each in case.findings if each.kind == "task_failing"]
    evidence = [*(each.gist for each in failures), _ran(case)]
    advice = "fix that error; the tasks view shows each trial's"
    return case.verdict(state, f"{case.job.title} {said}.", evidence, advice, quoted=failures)


def _ran(case: Case) -> Optional[str]:
    job = case.job
    if not job.end_time:
        return None
    ago = f"ended {units.duration(case.cluster.time - job.end_time)} ago"
    ran = f"ran for {units.duration(job.end_time - job.start_time)}, and " if job.start_time else ""
    return f"it {ran}{ago}"
