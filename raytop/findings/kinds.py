"""The kinds of finding. Scripts rely on these names."""

from typing import Dict, Optional, Tuple

from raytop.model import Finding

# Findings of one severity are listed in this order: causes before their symptoms.
KINDS: Dict[str, str] = {
    "node_dead": "a Ray node died",
    "host_unreachable": "a host does not answer",
    "gpu_error": "a GPU is lost, or reports an ECC error or an XID",
    "rdma_link_down": "an RDMA port is down that was up, or is up on its peers",
    "source_stale": "raytop cannot see something",
    "hang_suspected": "a job's GPUs spin near 100% at a flat, low power",
    "gpu_unaccounted": "a GPU that Ray counts as free holds over 1 GiB",
    "job_failed": "a job failed",
    "actor_died": "an actor crashed or was killed for memory",
    "actor_restarted": "Ray restarted an actor",
    "cannot_fit": "a request fits no current node",
    "waiting": "a request fits, but is held up",
    "memory_high": "a node's memory is near the level where Ray kills workers",
    "disk_full": "a disk is near the level where Ray fails to spill",
    "object_store_full": "an object store is near the level where Ray spills",
    "gpu_memory_high": "a GPU's memory is 97% full, and rising or far above its peers",
    "gpu_throttled": "heat or a power fault slows a GPU",
    "rdma_errors": "an RDMA port's fault counters rose",
    "gpu_idle": "all of a job's GPUs have been idle for ten minutes",
    "gpu_outlier": "a few GPUs are far less busy than their peers",
    "slow_rank": "the other ranks of a Train run wait for one",
}

Identity = Tuple[str, str, Optional[str]]


def identity(finding: Finding) -> Identity:
    """Equal for one problem from snapshot to snapshot, while its numbers change."""
    place = finding.node_id or (finding.jobs[0] if finding.jobs else None)
    return finding.kind, finding.subject, place
