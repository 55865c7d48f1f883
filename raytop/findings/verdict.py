"""Which findings count, and what --check makes of them."""

from typing import Iterable, Optional, Set, Tuple

from raytop.model import CRITICAL, DEAD, WARNING, Cluster, Finding, Sources

FINE, WARNED, CRITICAL_STATUS, COULD_NOT_TELL = range(4)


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
    if any(finding.kind == "host_unreachable" for finding in cluster.findings):
        return COULD_NOT_TELL  # it was still connecting
    if not any(node.fresh for node in cluster.nodes):
        return COULD_NOT_TELL
    for source in cluster.sources:
        if source.name in Sources.CORE and not source.ok:
            return COULD_NOT_TELL
    return WARNED if warnings else FINE


def _concerns(finding: Finding, job: str, nodes: Set[Optional[str]]) -> bool:
    if job in finding.jobs:
        return True
    if finding.node_id is None:
        return finding.kind == "source_stale"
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
