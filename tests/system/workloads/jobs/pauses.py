"""gloo DDP on two GPUs, which pauses or hangs: `pauses.py MODE`. A step takes 0.5 s.

deadlock     under Ray Train, it only reports every ten steps. At step 25 rank 0 alone calls
             one more all_reduce.
reports      the same, but both ranks call it.
eval_hang    in the evaluation after step 20 rank 1 never returns from `score`; rank 0 waits.
eval         that evaluation has a bar, and both ranks work at it for an hour.
silent_eval  the same with no word in the log, at 600 W.
save_hang    in the save after step 20 rank 1 never returns from `write_shard`; rank 0 waits.
saves        every ten steps rank 0 saves for 4 s while rank 1 waits.
"""

import datetime
import os
import socket
import sys
import time

import ray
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


def loop(report=None):
    import torch
    import torch.distributed as dist

    rank = dist.get_rank()
    tell_truth(f"rank{rank}", rank=rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    # On a group of its own, or gloo would match it with the gradients' and raise.
    metrics = dist.new_group(timeout=datetime.timedelta(hours=2))
    for step in range(1, STEPS):
        show(*WORKING)
        time.sleep(0.5)
        loss = (model(torch.ones(1)) * 0).sum() + 2.5 / (1 + step / 50)
        show(*WAITING)
        if step == 25 and (MODE == "reports" or (MODE == "deadlock" and rank == 0)):
            print("reducing the metrics", flush=True)
            dist.all_reduce(torch.ones(1), group=metrics)
        loss.backward()
        show(*WORKING)
        if report:
            if step % 10 == 0:
                report({"step": step, "loss": loss.item()})
        elif rank == 0:
            print(f"step {step}/{STEPS} loss {loss.item():.3f}", flush=True)
        if step == 20 and "eval" in MODE:
            evaluate(dist, rank)
        if (step == 20 and MODE == "save_hang") or (step % 10 == 0 and MODE == "saves"):
            save(dist, rank, step)


def with_train():
    from ray import train
    from ray.train.torch import TorchConfig, TorchTrainer

    name = f"{MODE}-{ray.get_runtime_context().get_job_id()}"
    TorchTrainer(
        lambda: loop(train.report),
        torch_config=TorchConfig(backend="gloo", timeout_s=7200),
        scaling_config=train.ScalingConfig(num_workers=2, use_gpu=True),
        run_config=train.RunConfig(name=name, storage_path=os.path.expanduser("~/runs")),
    ).fit()


@ray.remote(num_gpus=1, num_cpus=1)
class Trainer:
    def fit(self, rank, port):
        import torch.distributed as dist

        address, patience = f"tcp://127.0.0.1:{port}", datetime.timedelta(hours=2)
        dist.init_process_group("gloo", address, patience, 2, rank)
        loop()


def with_actors():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    workers = [Trainer.options(name=f"Trainer_0:{rank}").remote() for rank in range(2)]
    ray.get([worker.fit.remote(rank, port) for rank, worker in enumerate(workers)])


ray.init()
(with_train if MODE in ("deadlock", "reports") else with_actors)()
