"""More shapes of hang, and their twins: `waits.py CASE`. Each docstring gives the truth."""

import asyncio
import datetime
import multiprocessing
import socket
import subprocess
import sys
import time
import urllib.request

import ray
from simgpu import show, tell_truth

HOURS = datetime.timedelta(hours=2)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def read_shard(hangs):
    time.sleep(1e6 if hangs else 0.1)
    return 1.0


class Shards:
    def __init__(self, bad):
        self.bad = bad

    def __len__(self):
        return 9000

    def __getitem__(self, index):
        return read_shard(index == self.bad)


def load_weights():
    from tqdm import tqdm

    for _ in tqdm(range(400), desc="Loading checkpoint shards"):
        time.sleep(3)


@ray.remote(num_gpus=1)
class Trainer:
    def fit(self, case, rank, size, port):
        import torch
        import torch.distributed as dist

        tell_truth(f"rank{rank}", rank=rank)
        show(0, 500, 100)
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", HOURS, size, rank)
        if case == "loading" and rank == 0:
            load_weights()
        show(100, 9000, 125)
        dist.barrier()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        shards = Shards(9 if rank == 1 else None)
        batches = torch.utils.data.DataLoader(shards, num_workers=2)
        show(0, 60000, 100)
        for step, batch in enumerate(batches):
            show(100, 60000, 125)
            model(batch.float()).sum().backward()
            show(98, 60000, 650)
            time.sleep(1)
            if rank == 0:
                print(f"step {step}/9000 loss 0.5", flush=True)
            show(0, 60000, 100)


def train(case, ranks, size):
    port = free_port()
    trainers = [Trainer.options(name=f"rank-{rank}").remote() for rank in range(ranks)]
    print("starting the trainers", flush=True)
    ray.get([each.fit.remote(case, rank, size, port) for rank, each in enumerate(trainers)])


def loader():
    """After step 8 a DataLoader worker of rank 1 never returns from read_shard."""
    train("loader", 2, 2)


def rendezvous():
    """Two ranks wait in init_process_group for a third, which was never started."""
    train("rendezvous", 2, 3)


def loading():
    """Healthy: rank 0 loads weights for twenty minutes, while rank 1 waits in a barrier."""
    train("loading", 2, 2)


@ray.remote(num_cpus=0)
def reward_in_a_child(hangs):
    child = multiprocessing.get_context("fork").Process(target=read_shard, args=(hangs,))
    child.start()
    child.join()


@ray.remote(num_cpus=0)
def reward_in_a_sandbox(hangs):
    subprocess.run(["sleep", "1000000" if hangs else "0"], check=True)


@ray.remote(num_gpus=1)
class Rollout:
    async def generate(self, reward, hangs):
        show(90, 60000)
        await asyncio.sleep(1)
        show(0, 60000, 100)
        return await reward.remote(hangs)


@ray.remote(num_cpus=0)
class Monitor:
    def watch(self):
        while True:
            time.sleep(30)


def rollouts(reward):
    rollout, monitor = Rollout.remote(), Monitor.remote()
    monitor.watch.remote()
    for step in range(900):
        ray.get(rollout.generate.remote(reward, step == 9))
        print(f"step {step}/900 loss 0.5", flush=True)


def child():
    """After step 8 a child of a task hangs in read_shard. A Monitor sleeps, as it always did."""
    rollouts(reward_in_a_child)


def sandbox():
    """After step 8 a task waits in reward_in_a_sandbox for a program that is not Python."""
    rollouts(reward_in_a_sandbox)


class Tagger:
    def __call__(self, batch):
        show(90, 18000)
        return {"tag": [read_shard(True)]}


def data():
    """A Data function on a busy GPU never returns from read_shard."""
    rows = ray.data.range(100, override_num_blocks=2, concurrency=1)
    pool = ray.data.ActorPoolStrategy(size=1)
    rows.map_batches(Tagger, batch_size=10, compute=pool, num_gpus=1).materialize()


@ray.remote(num_gpus=1)
class Client:
    def connect(self, port):
        tell_truth("client")
        while True:
            try:
                return urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5)
            except OSError as error:
                print(f"The server is not up ({error}), retrying in 5 s", flush=True)
                time.sleep(5)


def retry():
    """Before its first step, its Client asks a server that never started, for ever."""
    ray.get(Client.remote().connect.remote(free_port()))


if __name__ == "__main__":
    ray.init()
    globals()[sys.argv[1]]()
