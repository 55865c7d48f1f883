"""Puts a job's health into words: its state, whom to suspect, why, and what to do next."""

from typing import Dict, List, Mapping

from raytop.diagnosis.case import Case
from raytop.diagnosis.ended import ended, failed
from raytop.diagnosis.running import running
from raytop.health.gpus import peer_groups
from raytop.health.job import ENDED, FAILED, Health, assess
from raytop.health.memory import Memory
from raytop.model import Cluster, Diagnosis, Finding, Job


def diagnose(cluster: Cluster, since_s: float, health: Mapping[str, Health] = {}) -> Cluster:
    """Fills in the jobs that are active, or ended within `since_s`.

    `health` is of the review that made the cluster's findings. A job that it lacks gets one look.
    """
    due = {
        job.label: job
        for job in cluster.jobs
        if job.active or job.end_time is None or cluster.time - job.end_time <= since_s
    }
    unassessed = tuple(job for label, job in due.items() if label not in health)
    if unassessed:
        health = {**health, **_at_one_look(cluster._replace(jobs=unassessed))}
    findings: Dict[str, List[Finding]] = {}
    for finding in cluster.findings:
        for label in finding.jobs:
            findings.setdefault(label, []).append(finding)
    jobs = list(cluster.jobs)
    for at, job in enumerate(jobs):
        if due.get(job.label) is job:
            case = Case(cluster, job, health[job.label], findings.get(job.label, []))
            jobs[at] = job._replace(diagnosis=_diagnosis(case))
    return cluster._replace(jobs=tuple(jobs))


def diagnosis_of(job: Job, cluster: Cluster) -> Diagnosis:
    """Also for a job that has none: an old one, or one in an old recording."""
    if job.diagnosis:
        return job.diagnosis
    health = _at_one_look(cluster._replace(jobs=(job,)))[job.label]
    findings = [each for each in cluster.findings if job.label in each.jobs]
    return _diagnosis(Case(cluster, job, health, findings))


def _at_one_look(cluster: Cluster) -> Dict[str, Health]:
    return assess(cluster, Memory(), peer_groups(cluster))


def _diagnosis(case: Case) -> Diagnosis:
    return {FAILED: failed, ENDED: ended}.get(case.health.state, running)(case)
