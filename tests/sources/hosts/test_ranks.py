"""Ranks without Ray: the probe reads them from real processes, which then own their GPUs."""

import contextlib
import subprocess

from raytop.model import Allocation, Cluster, Gpu, Job, Node, Owner, Process
from raytop.sources.hosts.ranks import own_gpus
from tests.sources.hosts.test_probe import ask


def probed(machine, *environments):
    with contextlib.ExitStack() as stack:
        pids = []
        for env in environments:
            process = subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, env=env)
            pids.append(stack.enter_context(process).pid)
        machine.apps(*(f"GPU-0, {pid}, 1000, python" for pid in pids))
        return [(each.rank, each.slurm_job) for each in ask(machine, "g").gpus[0].processes]


def test_the_launchers_rank_comes_before_slurms(machine):
    array = {"SLURM_JOB_ID": "15", "SLURM_ARRAY_JOB_ID": "12", "SLURM_ARRAY_TASK_ID": "3"}
    assert probed(
        machine,
        {"RANK": "5", "SLURM_PROCID": "1", "SLURM_JOB_ID": "7", "LOCAL_RANK": "1"},
        {"SLURM_PROCID": "2", **array},
        {"OMPI_COMM_WORLD_RANK": "9"},
        {"RANK": "x", "NOTE": "a\nRANK=3"},
    ) == [(5, "7"), (2, "12_3"), (9, None), (None, None)]


def test_a_task_number_that_several_processes_share_is_no_rank(machine):
    assert probed(machine, *[{"SLURM_PROCID": "0", "SLURM_JOB_ID": "7"}] * 2) == [(None, "7")] * 2


def owners(*gpus, slurm=None):
    cluster = Cluster(0, slurm=slurm, nodes=(Node("n", "n", gpus=gpus),), jobs=(Job("7"),))
    return [gpu.owners for gpu in own_gpus(cluster, {}, 0).nodes[0].gpus]


def test_a_gpu_belongs_to_the_rank_with_the_most_memory_on_it():
    processes = (Process(1, 500, rank=1), Process(2, 9000, command="python /a/sft.py", rank=0))
    assert owners(Gpu(0, processes=processes), Gpu(1, processes=(Process(3, 9000),))) == [
        (Owner("7", class_name="sft", job="7", pid=2, rank=0),),
        (),
    ]


def test_on_a_shared_node_only_this_slurm_jobs_ranks_own():
    gpus = (Gpu(n, processes=(Process(n, rank=0, slurm_job=job),)) for n, job in enumerate("78"))
    assert list(map(len, owners(*gpus, slurm=Allocation("7")))) == [1, 0]
