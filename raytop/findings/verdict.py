"""Which findings count, and what --check makes of them."""

from typing import Iterable, Optional, Set, Tuple

from raytop.findings.blind_spots import CRASHES, GPU_READINGS, READINGS
from raytop.model import CRITICAL, DEAD, INFO, WARNING, Cluster, Finding, Sources

FINE, WARNED, CRITICAL_STATUS, COULD_NOT_TELL = range(4)
_SEVERAL = (READINGS, GPU_READINGS, CRASHES)


def select(
    cluster: Cluster, ignore: Iterable[str] = (), job: Optional[str] = None
) -> Tuple[Finding, ...]:
    """With `job`, a Job.label: its own findings, its nodes', and what raytop cannot see."""
    ignored = set(ignore)
    findings = [finding for finding in cluster.findings if finding.kind not in ignored]
    if job is None or not findings:
        return tuple(findings)
    nodes = _nodes_of(cluster, job)
    return tuple(finding for finding in findings if _concerns(finding, job, nodes))


def check_status(cluster: Cluster) -> int:
    """As a monitoring plugin exits, by `cluster.findings`. Not seeing is never 0."""
    if not cluster.has_data:
        return COULD_NOT_TELL
    if any(finding.severity == CRITICAL for finding in cluster.findings):
        return CRITICAL_STATUS
    warnings = {finding.kind for finding in cluster.findings if finding.severity == WARNING}
    if warnings - {"source_stale"}:
        return WARNED
    if any(map(_is_blind_spot, cluster.findings)):
        return COULD_NOT_TELL
    if not any(node.fresh for node in cluster.nodes) or _looks_slow(cluster):
        return COULD_NOT_TELL
    needed: Tuple[str, ...] = (*Sources.CORE, Sources.PROGRESS)
    if any(job.status == "SUCCEEDED" and not job.submission_id for job in cluster.jobs):
        # Only these tell whether a plain driver crashed.
        needed += (Sources.ACTOR_TIMES, Sources.CAUSES)
    for source in cluster.sources:
        if source.name in needed and not source.ok:
            return COULD_NOT_TELL
    return WARNED if warnings else FINE


def _looks_slow(cluster: Cluster) -> bool:
    """--why would say SLOW or STARVED, but it has not been watched for long enough to warn."""
    found = {(label, each.kind) for each in cluster.findings for label in each.jobs}
    return any(
        (job.label, kind) in found
        for job in cluster.jobs
        if job.diagnosis and job.diagnosis.state in ("slow", "starved")
        for kind in job.diagnosis.kinds
    )


def _is_blind_spot(finding: Finding) -> bool:
    """A host that is still connecting, a node without readings, or a crash without a date."""
    if finding.kind != "source_stale":
        return finding.kind == "host_unreachable"
    return finding.severity == INFO and (finding.node_id is not None or finding.subject in _SEVERAL)


def _concerns(finding: Finding, job: str, nodes: Set[Optional[str]]) -> bool:
    if job in finding.jobs:
        return True
    if finding.node_id is None:
        return finding.kind == "source_stale" and finding.subject not in _SEVERAL
    # A broken GPU is the machine's trouble. Whatever else names a job is that job's alone.
    return finding.node_id in nodes and (not finding.jobs or finding.kind == "gpu_error")


def _nodes_of(cluster: Cluster, job: str) -> Set[Optional[str]]:
    """Where it runs now. A dead node's finding names the jobs that it took with it."""
    nodes = {actor.node_id for actor in cluster.actors if actor.job == job and actor.state != DEAD}
    nodes.update(each.driver_node_id for each in cluster.jobs if each.label == job and each.active)
    for group in cluster.placement_groups:
        if group.job == job and group.state != "REMOVED":
            nodes.update(bundle.node_id for bundle in group.bundles)
    for node in cluster.nodes:
        if any(owner.job == job for gpu in node.gpus for owner in gpu.owners):
            nodes.add(node.id)
    return nodes
