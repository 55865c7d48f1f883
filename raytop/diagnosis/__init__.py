"""Says of each job what state it is in, whom to suspect, why, and what to do next."""

from raytop.diagnosis.case import Case, Cases
from raytop.diagnosis.ended import ended, failed, has_failed
from raytop.diagnosis.running import running
from raytop.model import Cluster, Diagnosis, Job


def diagnose(cluster: Cluster, since_s: float) -> Cluster:
    """Fills in the jobs that are active, or ended within `since_s`. The findings must be in."""
    cases, jobs = Cases(cluster), list(cluster.jobs)
    for at, job in enumerate(jobs):
        if job.active or job.end_time is None or cluster.time - job.end_time <= since_s:
            jobs[at] = job._replace(diagnosis=_diagnosis(cases.of(job)))
    return cluster._replace(jobs=tuple(jobs))


def diagnosis_of(job: Job, cluster: Cluster) -> Diagnosis:
    """Also for a job that has none: an old one, or one in an old recording."""
    return job.diagnosis or _diagnosis(Cases(cluster).of(job))


def _diagnosis(case: Case) -> Diagnosis:
    job = case.job
    if has_failed(job):
        return failed(case)
    return running(case) if job.active or job.status is None else ended(case)
