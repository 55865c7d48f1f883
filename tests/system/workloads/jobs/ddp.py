"""gloo DDP on four GPUs: `ddp.py MODE [bare]`, under Ray Train or, with `bare`, on plain actors.

healthy   a step takes 1.2 s; every 40 steps come an evaluation and a checkpoint, 10 s in all.
slow      rank 2 takes 6 s to load a batch, the others 0.2 s; they wait for it in the all-reduce.
slowdown  from step 40 every rank takes 4 s to load a batch. Its lines have time stamps.
nan       from step 20 the loss is NaN, and training goes on.
hang      at step 20 rank 2 never returns from Shards.__getitem__; the others sit in the all-reduce.
raise     there it raises ValueError, and closes its sockets first, so the others fail before it.
segfault  there it reads address 0.
oom       there it fills the memory of its node, `small`, and Ray kills it. Only with `bare`.
buried    as raise, and the driver prints 2,000 more lines as it exits.
As with NCCL, a GPU that waits in a collective reads 100 % at low power; one without data reads 0 %.
"""

import atexit
import ctypes
import datetime
import gc
import os
import socket
import sys
import time

import ray
from simgpu import show, tell_truth, use_memory

RANKS, CULPRIT, FAULT_STEP, STEPS = 4, 2, 20, 9000


class Shards:
    def __init__(self, mode, rank):
        self.mode, self.rank = mode, rank

    def __len__(self):
        return STEPS

    def __getitem__(self, step):
        fault = self.mode if self.rank == CULPRIT and step == FAULT_STEP else None
        straggles = self.mode == "slow" and self.rank == CULPRIT
        slow = straggles or (self.mode == "slowdown" and step >= 40)
        if fault or slow:
            show(0, 60000, watts=90)
        if fault == "oom":
            use_memory(0.98)
        if fault in ("hang", "oom"):
            time.sleep(1e6)
        if fault in ("raise", "buried"):
            raise ValueError("corrupt sample in shard-0042.tar")
        if fault == "segfault":
            ctypes.string_at(0)
        # A step of 5 s would meet Ray's reading, every 5 s, always in the same phase.
        time.sleep(6 if straggles else 4 if slow else 0.2)
        return float("nan") if self.mode == "nan" and step >= FAULT_STEP else 1.0


def evaluate_and_save(step, rank):
    from tqdm import tqdm

    for _ in tqdm(range(10), desc="Evaluating", disable=rank > 0):
        time.sleep(0.5)
    if rank == 0:
        print(f"Saving checkpoint to checkpoints/global_step_{step}", flush=True)
    show(0, 60000, watts=90)
    time.sleep(5)


def loop(mode, report, unwinding_s=0):
    import torch

    rank = torch.distributed.get_rank()
    tell_truth(f"rank{rank}", rank=rank)
    # torch keeps references to the default group, so only another one can be closed.
    group = torch.distributed.new_group(timeout=datetime.timedelta(hours=2))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
    try:
        for step, batch in enumerate(torch.utils.data.DataLoader(Shards(mode, rank))):
            show(98, 60000, watts=650)
            time.sleep(1)
            loss = (model(batch.float()) * 0).sum() + 2.5 / (1 + step / 50)
            show(100, 60000, watts=130)
            loss.backward()
            show(98, 60000, watts=650)
            report({"step": step, "loss": loss.item()})
            if rank == 0:
                stamp = time.strftime("[%F %T] ") if mode == "slowdown" else ""
                print(f"{stamp}step {step}/{STEPS} loss {loss.item():.3f}", flush=True)
            if mode == "healthy" and step % 40 == 39:
                evaluate_and_save(step, rank)
    finally:
        if rank == CULPRIT:  # as many training scripts do; the peers' sockets close at once
            torch.distributed.destroy_process_group(group)
            model = loss = group = None
            gc.collect()
            time.sleep(unwinding_s)


def with_train(mode):
    from ray import train
    from ray.train.torch import TorchConfig, TorchTrainer

    name = f"ddp-{mode}-{ray.get_runtime_context().get_job_id()}"
    TorchTrainer(
        lambda: loop(mode, train.report),
        torch_config=TorchConfig(backend="gloo", timeout_s=7200),
        scaling_config=train.ScalingConfig(
            num_workers=RANKS, use_gpu=True, resources_per_worker={"GPU": 1, "CPU": 1}
        ),
        run_config=train.RunConfig(name=name, storage_path=os.path.expanduser("~/runs")),
    ).fit()


@ray.remote(num_gpus=1, num_cpus=1)
class Trainer:
    def fit(self, mode, rank, port):
        import torch

        torch.distributed.init_process_group(
            "gloo", f"tcp://127.0.0.1:{port}", datetime.timedelta(hours=2), RANKS, rank
        )
        # The driver then hears from a peer first. Train would kill the rank before it had said why.
        loop(mode, lambda metrics: None, unwinding_s=2)


def upload_artifacts():
    for number in range(2000):
        print(f"uploading artifact {number} of 2000: samples/{number:04}.json", file=sys.stderr)


def with_actors(mode):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    workers = []
    for rank in range(RANKS):
        place = {"num_cpus": 0, "resources": {"small": 1}}
        options = place if mode == "oom" and rank == CULPRIT else {}
        workers.append(Trainer.options(name=f"Trainer_0:{rank}", **options).remote())
    results = [worker.fit.remote(mode, rank, port) for rank, worker in enumerate(workers)]
    try:
        ray.get(results)
    finally:
        if mode == "oom":
            use_memory(0.1)
        # The error is raised once every rank has ended, and Ray has had time to note it.
        ray.wait(results, num_returns=RANKS, timeout=10)
        time.sleep(2)


def main(mode, bare):
    ray.init()
    if mode == "buried":
        atexit.register(upload_artifacts)
    (with_actors if bare else with_train)(mode)


if __name__ == "__main__":
    main(sys.argv[1], "bare" in sys.argv)
