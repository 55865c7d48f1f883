"""The steps that add a Slurm job to the Cluster: its allocation and, without Ray, a Job."""

import signal
from typing import Dict, Optional, Tuple

from raytop import units
from raytop.model import Allocation, Cluster, Gpu, Job, Node, Owner, Source, Sources
from raytop.polling.poller import NOTHING, State
from raytop.sources.slurm import squeue
from raytop.sources.slurm.track import Status

# A state -> what the job did, and its Job.error_kind.
_ENDS: Dict[str, Tuple[str, Optional[str]]] = {
    "COMPLETED": ("completed", None),
    "FAILED": ("failed", None),
    "CANCELLED": ("was cancelled", None),
    "PREEMPTED": ("was preempted", None),
    "TIMEOUT": ("reached its time limit", "time_limit"),
    "DEADLINE": ("reached its deadline", "time_limit"),
    "OUT_OF_MEMORY": ("ran out of memory", "host_memory"),
    "NODE_FAIL": ("was ended by a node failure", "node"),
    "BOOT_FAIL": ("was ended by a node that did not boot", "node"),
    "LAUNCH_FAILED": ("could not be launched", "node"),
}
# A state -> Job.status. Any other end is a failure.
_STATUSES = {
    "COMPLETED": "SUCCEEDED",
    "CANCELLED": "STOPPED",
    "PREEMPTED": "STOPPED",
    "REVOKED": "STOPPED",
    squeue.COMPLETING: None,
    squeue.FORGOTTEN: None,
}


def allocation(status: Status, wall: float, now: float) -> Allocation:
    job, details = status.job, status.details
    end_time = job.end_time if job.over else None
    if job.running and job.left_s is not None:
        end_time = round(wall - (now - status.asked_at) + job.left_s)
        end_time = end_time if job.left_s else job.end_time or end_time  # past its limit
    return Allocation(
        job.id,
        job.name,
        end_time,
        job.state,
        job.reason,
        None if job.over and not job.nodes else job.start_time,
        job.over,
        details.exit_code if job.over else None,
        details.signal if job.over else None,
        details.restarts,
        details.lack,
    )


def with_job(cluster: Cluster, status: Status, state: State, now: float) -> Cluster:
    held = allocation(status, cluster.time, now)
    error = status.error or state.get(Sources.SLURM, NOTHING).error
    note = "; ".join(filter(None, (status.note, None if held.ended else held.note))) or None
    age_s = round(max(now - status.asked_at, 0), 1)
    source = Source(Sources.SLURM, error is None, age_s, error, note)
    cluster = cluster._replace(slurm=held, sources=(*cluster.sources, source))
    job = _job(status, held, cluster.time)
    if status.reached:
        has_answered = any(each.name == Sources.NODES and each.ok for each in cluster.sources)
        if cluster.nodes or cluster.jobs or not has_answered:
            return cluster
        # Ray's raylet is starting, or has died. With no status, the job's log decides which.
        said = f"Slurm job {job.id} is running, but its Ray has no node"
        return cluster._replace(ray=False, jobs=(job._replace(status=None, message=(said,)),))
    if status.job.running:
        owner = Owner(job.id, None, job.name, "slurm job", job=job.label)
        nodes = tuple(_owned(node, status, owner) for node in cluster.nodes)
        gpus = [gpu for node in nodes if node.fresh for gpu in node.gpus if gpu.owners]
        utils = [gpu.util_percent for gpu in gpus if gpu.util_percent is not None]
        job = job._replace(
            gpus_held=sum(map(len, status.details.gpus.values())) if status.details.gpus else None,
            gpu_util_percent=round(sum(utils) / len(utils), 1) if utils else None,
        )
        cluster = cluster._replace(nodes=nodes)
    return cluster._replace(jobs=(job,))


def _owned(node: Node, status: Status, owner: Owner) -> Node:
    """Where Slurm confines devices, only the job's GPUs are seen, and are numbered from 0."""
    job, indices = status.job, status.details.gpus.get(node.id, [])
    ids = {job.id, *(each.number for each in job.components)}

    def is_held(gpu: Gpu) -> bool:
        # Slurm and nvidia-smi may number them apart, so the processes on a GPU count for more.
        users = {process.user for process in gpu.processes or () if process.user}
        jobs = {process.slurm_job for process in gpu.processes or () if process.slurm_job}
        return (
            bool(jobs & ids) if jobs else gpu.index in indices and (not users or job.user in users)
        )

    sees_only_own = len(node.gpus) <= len(indices)
    gpus = (g._replace(owners=(owner,)) if sees_only_own or is_held(g) else g for g in node.gpus)
    return node._replace(gpus=tuple(gpus))


def _job(status: Status, held: Allocation, wall: float) -> Job:
    job = status.job
    usual = "RUNNING" if job.running else "FAILED" if job.over else "PENDING"
    message: Tuple[Optional[str], ...] = ()
    if job.over:
        message = (_how_it_ended(held), held.note)
    elif not job.running:
        message = (_why_it_waits(held, wall),)
    return Job(
        id=job.id,
        status=_STATUSES.get(job.state, usual),
        entrypoint=status.details.command,
        start_time=held.start_time if job.nodes else None,
        end_time=held.end_time if job.over else None,
        exit_code=-held.signal if held.signal and job.state == "FAILED" else held.exit_code,
        message=tuple(filter(None, message)),
        name=job.name,
    )


def _how_it_ended(held: Allocation) -> str:
    did = _ENDS.get(held.state or "", ("has ended", None))[0]
    if held.state == "FAILED" and held.signal:
        names = {each.value: each.name for each in signal.Signals}
        did = f"was killed by {names.get(held.signal, f'signal {held.signal}')}"
    elif held.state == "FAILED" and held.exit_code:
        did = f"failed with exit code {held.exit_code}"
    if held.start_time and held.end_time:
        did += f" after {units.duration(held.end_time - held.start_time)}"
    elif held.end_time:
        did += " before it started"
    return f"Slurm job {held.job_id} {did}"


def _why_it_waits(held: Allocation, wall: float) -> str:
    said = f"Slurm job {held.job_id} is {(held.state or '').lower().replace('_', ' ')}"
    if held.reason:
        said += f" ({held.reason})"
    if held.start_time and held.start_time > wall:
        said += f", and is expected to start in {units.duration(held.start_time - wall)}"
    return said


def with_slurms_cause(cluster: Cluster, status: Status) -> Cluster:
    """After the log is read. Where Slurm ended the job, the errors in its log are effects."""
    what, kind = _ENDS.get(status.job.state, ("", None))
    if kind is None or not cluster.jobs:
        return cluster
    job = cluster.jobs[0]
    # Slurm's own notice adds nothing, and names the script's node, not the one that failed.
    if job.error_kind != kind or "CANCELLED AT" in (job.error or ""):
        job = job._replace(error=f"the job {what}", error_kind=kind, cause=None)
    return cluster._replace(jobs=(job,))
