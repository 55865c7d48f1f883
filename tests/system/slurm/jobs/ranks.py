"""Two ranks that train together. At step 20, rank 1 does as the argument says: hang, or raise."""

import os
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

WORKING, WAITING, IDLE = "97, 600", "100, 115", "0, 110"  # percent and watts


def gpu_is(reading):
    """For the stand-in nvidia-smi beside this file."""
    index = os.environ.get("SLURM_STEP_GPUS")
    if index:
        Path.home().joinpath(f"gpu-{socket.gethostname()}-{index}").write_text(
            f"{os.getpid()} {reading}\n"
        )


def load_batch(step, fault):
    if step == 20 and fault == "hang":
        gpu_is(IDLE if dist.get_rank() == 1 else WAITING)
    if step == 20 and dist.get_rank() == 1:
        if fault == "raise":
            raise ValueError("shard 7 is empty")
        if fault == "hang":
            time.sleep(3600)
    time.sleep(0.5)
    return torch.randn(8, 4)


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
gpu_is(WORKING)
for step in range(1, 9001):
    loss = model(load_batch(step, sys.argv[1])).square().mean()
    loss.backward()
    if dist.get_rank() == 0:
        print(f"step {step}/9000 loss {loss.item():.3f}")
