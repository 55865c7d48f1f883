"""The ranks of a job without Ray, which its launcher puts in each process's environment."""

import re
from collections import Counter
from typing import Dict, List, Optional

from raytop.model import Cluster, Gpu, Job, Owner, Process
from raytop.polling.poller import State

_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")  # the first that is set counts
VARIABLES = (*_RANKS, "SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID")


def from_environments(processes: Dict[int, Process], lines: List[str]) -> Dict[int, Process]:
    found: Dict[int, Dict[str, str]] = {pid: {} for pid in processes}
    for line in lines:
        row = re.fullmatch(r"/proc/([0-9]{1,10})/environ:(\w+)=([0-9]{1,10})", line)
        if row:
            found.get(int(row.group(1)), {})[row.group(2)] = row.group(3)
    tasks = Counter((own.get("SLURM_JOB_ID"), own.get("SLURM_PROCID")) for own in found.values())
    described = {}
    for pid, own in found.items():
        job = own.get("SLURM_JOB_ID")
        if tasks[job, own.get("SLURM_PROCID")] > 1:  # the number of the task that spawned them all
            own.pop("SLURM_PROCID", None)
        if "SLURM_ARRAY_JOB_ID" in own and "SLURM_ARRAY_TASK_ID" in own:
            job = f"{own['SLURM_ARRAY_JOB_ID']}_{own['SLURM_ARRAY_TASK_ID']}"
        rank = next((int(own[name]) for name in _RANKS if name in own), None)
        described[pid] = processes[pid]._replace(rank=rank, slurm_job=job)
    return described


def own_gpus(cluster: Cluster, state: State, now: float) -> Cluster:
    """The step that gives each GPU to the rank with the most memory on it."""
    if cluster.ray or len(cluster.jobs) != 1:
        return cluster
    job = cluster.jobs[0]
    slurm_job = cluster.slurm.job_id if cluster.slurm else None
    nodes = (
        node._replace(gpus=tuple(_owned(gpu, job, slurm_job) for gpu in node.gpus))
        for node in cluster.nodes
    )
    return cluster._replace(nodes=tuple(nodes))


def _owned(gpu: Gpu, job: Job, slurm_job: Optional[str]) -> Gpu:
    ranked = [each for each in gpu.processes or () if each.rank is not None]
    if slurm_job and not gpu.owners:  # a node that other jobs share
        ranked = [each for each in ranked if each.slurm_job == slurm_job]
    if not ranked:
        return gpu
    process = max(ranked, key=lambda each: each.mem_bytes or 0)
    script = re.search(r"([^\s/]+)\.py\b| -m (\S+)", process.command or "")
    program = (script.group(1) or script.group(2)) if script else "process"
    owner = gpu.owners[0] if gpu.owners else Owner(job.id, class_name=program, job=job.label)
    return gpu._replace(owners=(owner._replace(pid=process.pid, rank=process.rank),))
