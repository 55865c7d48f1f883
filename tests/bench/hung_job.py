"""Two ranks of Ray Train, a step each half second. At step 60 rank 1 never gets its batch."""

import os
import time

from ray import train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer


def load_batch(rank, step):
    time.sleep(1e6 if (rank, step) == (1, 60) else 0.5)


def loop():
    rank = train.get_context().get_world_rank()
    for step in range(1, 9000):
        load_batch(rank, step)
        train.report({})
        if rank == 0:
            print(f"step {step}/9000 loss {1 / step:.3f}", flush=True)


DataParallelTrainer(
    loop,
    scaling_config=train.ScalingConfig(num_workers=2),
    run_config=train.RunConfig(storage_path=os.path.expanduser("~/runs")),
).fit()
