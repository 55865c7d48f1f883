"""Ray Train on two GPUs, which pauses, hangs or restarts: `pauses.py MODE`. A step takes 0.5 s.

deadlock     it only reports, every ten steps. At step 25 rank 0 alone calls one more all_reduce.
reports      the same, but both ranks call it.
eval_hang    in the evaluation after step 20 rank 1 never returns from `score`; rank 0 waits.
eval         that evaluation has a bar, and both ranks work at it for an hour.
silent_eval  the same with no word in the log, at 600 W.
save_hang    in the save after step 20 rank 1 never returns from `write_shard`; rank 0 waits.
saves        every ten steps rank 0 saves for 4 s while rank 1 waits.
crash_loop   rank 1 raises at step 8 of every attempt, and Train restarts it for ever.
crash_once   it raises only in the first attempt.
lost_node    its ranks need the node gpu-e, which the test kills. Train restarts it for ever.
dies         it goes on until the file ~/die exists; then rank 1 raises.
"""

import datetime
import os
import sys
import time
from pathlib import Path

import ray
from ray import train
from ray.train.torch import TorchConfig, TorchTrainer
from simgpu import show, tell_truth

MODE, STEPS = sys.argv[1], 9000
WORKING, WAITING, IDLE = (98, 60000, 600), (100, 60000, 130), (0, 60000, 90)


def score(rank):
    if MODE == "eval_hang" and rank == 1:
        show(*IDLE)
        time.sleep(1e6)
    time.sleep(1)


def write_shard(rank):
    if rank == (1 if MODE == "save_hang" else 0):
        show(*IDLE)
        time.sleep(1e6 if MODE == "save_hang" else 4)


def together(dist):
    show(*WAITING)
    dist.barrier()
    show(*WORKING)


def evaluate(dist, rank):
    from tqdm import tqdm

    for _ in tqdm(range(3600), desc="Evaluating", disable=rank > 0 or MODE == "silent_eval"):
        score(rank)
        if MODE == "eval_hang":
            together(dist)


def save(dist, rank, step):
    if rank == 0:
        print(f"Saving checkpoint to checkpoints/step_{step}", flush=True)
    write_shard(rank)
    together(dist)


def load_batch(rank, step, tried):
    is_due = step == 8 and (MODE == "crash_loop" or (MODE == "crash_once" and not tried.exists()))
    if rank == 1 and (is_due or (MODE == "dies" and (Path.home() / "die").exists())):
        tried.touch()
        raise OSError("image file is truncated")


def loop():
    import torch
    import torch.distributed as dist

    rank = dist.get_rank()
    tell_truth(f"rank{rank}", rank=rank)
    tried = Path.home() / f"tried-{ray.get_runtime_context().get_job_id()}"
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    # On a group of its own, or gloo would match it with the gradients' and raise.
    metrics = dist.new_group(timeout=datetime.timedelta(hours=2))
    for step in range(1, STEPS):
        show(*WORKING)
        load_batch(rank, step, tried)
        time.sleep(0.5)
        loss = (model(torch.ones(1)) * 0).sum() + 2.5 / (1 + step / 50)
        show(*WAITING)
        if step == 25 and (MODE == "reports" or (MODE == "deadlock" and rank == 0)):
            print("reducing the metrics", flush=True)
            dist.all_reduce(torch.ones(1), group=metrics)
        loss.backward()
        show(*WORKING)
        if MODE in ("deadlock", "reports"):
            if step % 10 == 0:
                train.report({"step": step, "loss": loss.item()})
        elif rank == 0:
            print(f"step {step}/{STEPS} loss {loss.item():.3f}", flush=True)
        if step == 20 and "eval" in MODE:
            evaluate(dist, rank)
        if (step == 20 and MODE == "save_hang") or (step % 10 == 0 and MODE == "saves"):
            save(dist, rank, step)


ray.init()
needs = {"GPU": 1, "CPU": 0, "e": 1} if MODE == "lost_node" else {"GPU": 1, "CPU": 1}
TorchTrainer(
    loop,
    torch_config=TorchConfig(backend="gloo", timeout_s=7200),
    scaling_config=train.ScalingConfig(num_workers=2, use_gpu=True, resources_per_worker=needs),
    run_config=train.RunConfig(
        name=f"{MODE}-{ray.get_runtime_context().get_job_id()}",
        storage_path=os.path.expanduser("~/runs"),
        failure_config=train.FailureConfig(0 if MODE == "dies" else -1),
    ),
).fit()
