"""Ray Train on two GPUs, with max_failures=-1: `restarts.py MODE`. A step takes 0.5 s.

crash_loop  rank 1 raises at step 8 of every attempt.
crash_once  it raises only in the first attempt.
lost_node   its ranks need the node gpu-e, which the test kills.
dies        it is not restarted, and rank 1 raises once the file ~/die exists.
"""

import os
import sys
import time
from pathlib import Path

import ray
from ray import train
from ray.train.collective import barrier
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from simgpu import show, tell_truth

MODE = sys.argv[1]


def load_batch(step):
    tried = Path.home() / f"tried-{ray.get_runtime_context().get_job_id()}"
    is_due = step == 8 and (MODE == "crash_loop" or (MODE == "crash_once" and not tried.exists()))
    if is_due or (MODE == "dies" and (Path.home() / "die").exists()):
        tried.touch()
        raise OSError("image file is truncated")


def loop():
    rank = train.get_context().get_world_rank()
    tell_truth(f"rank{rank}", rank=rank)
    show(98, 60000, 600)
    for step in range(1, 9000):
        if rank == 1:
            load_batch(step)
        time.sleep(0.5)
        barrier()
        if rank == 0:
            print(f"step {step}/9000 loss {2.5 / (1 + step / 50):.3f}", flush=True)


ray.init()
needs = {"GPU": 1, "CPU": 0, "e": 1} if MODE == "lost_node" else {"GPU": 1, "CPU": 1}
DataParallelTrainer(
    loop,
    scaling_config=train.ScalingConfig(num_workers=2, use_gpu=True, resources_per_worker=needs),
    run_config=train.RunConfig(
        name=f"{MODE}-{ray.get_runtime_context().get_job_id()}",
        storage_path=os.path.expanduser("~/runs"),
        failure_config=train.FailureConfig(0 if MODE == "dies" else -1),
    ),
).fit()
