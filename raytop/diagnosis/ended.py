"""The diagnosis of a job that is over."""

from raytop import units
from raytop.diagnosis.case import Case
from raytop.findings.context import plural
from raytop.model import Cause, Diagnosis, Job, Suspect

_ADVICE = {
    "gpu_memory": "lower the batch size or sequence length, or see what else holds that GPU",
    "host_memory": "ask for more memory, or run fewer workers and data loaders on a node",
    "hardware": "report that GPU to the site, and run again without its node",
    "collective": "suspect the rank that was silent or behind, and the network between the nodes",
    "signal": "see who sent the signal, or which native library crashed",
    "disk": "free some space, or write elsewhere",
    "node": "ask the site why the node went, and resume from the last checkpoint",
    "environment": "mend the job's packages, paths or arguments, and submit it again",
    "time_limit": "ask for more time, or resume from the last checkpoint",
}


def has_failed(job: Job) -> bool:
    """Ray calls a plain driver SUCCEEDED even when it crashed."""
    return job.status == "FAILED" or (not job.active and job.cause is not None)


def failed(case: Case) -> Diagnosis:
    from raytop.logs.errors import summary

    job = case.job
    cause = job.cause or Cause(job.error, job.error_kind)
    position = case.position()
    place = [f"in {cause.actor}"] if cause.actor and cause.rank is None else []
    if cause.node and not cause.gpu:
        place.append(f"on {cause.node}")
    evidence = [
        *(job.message if case.is_slurms else ()),
        f"it began {' '.join(place)}" if place else None,
        f"{plural(cause.followers, 'other rank')} only followed" if cause.followers else None,
        f"its log ends at {position}" if position else None,
        _ran(case),
        cause.note,
    ]
    suspect = Suspect(cause.actor_id, cause.rank, cause.gpu, cause.frame, cause.pid)
    advice = _ADVICE.get(job.error_kind or cause.kind or "")
    if advice is None:
        advice = f"look at {cause.frame}" if cause.frame else "read the end of its log"
    elif cause.frame and cause.kind == "signal":
        advice = f"look at the native code that {cause.frame} calls"
    return case.verdict(
        "failed",
        f"{job.title} FAILED: {job.error or summary(cause, job.exit_code)}",
        evidence,
        advice,
        [suspect] if suspect != Suspect() else [],
        told=("job_failed", "actor_died", "slurm_job_ended"),
    )


def ended(case: Case) -> Diagnosis:
    job = case.job
    evidence = [_ran(case), *(job.message if case.is_slurms else ())]
    if job.status == "STOPPED":
        summary = f"{job.title} has ended: it was stopped."
    elif job.submission_id or case.is_slurms:
        summary = f"{job.title} has ended: it {(job.status or '').lower()}."
    else:
        summary = f"{job.title} has ended."
        evidence.append("Ray does not record how a plain driver ends; --log FILE reads its output")
    return case.verdict("ended", summary, evidence, told=("slurm_job_ended",))


def _ran(case: Case) -> str:
    job = case.job
    if not job.start_time or not job.end_time:
        return ""
    ago = units.duration(case.cluster.time - job.end_time)
    return f"it ran for {units.duration(job.end_time - job.start_time)}, and ended {ago} ago"
