"""Ray Data on two GPUs: `data_pipeline.py MODE`. A dataset has 8,000 rows in 400 blocks.

starved          `decode` (2 CPU tasks, 8 s a block) starves 2 Predictors, which need 0.3 s.
fed              `decode` takes 0.3 s, and the Predictors, at 4 s a block, are always busy.
looping          a Predictor never returns from its first batch, and keeps its GPU busy.
trainer_starved  the slow `decode` feeds two Ray Train workers, which wait on their iterators.
trainer_fed      the quick one does.
spill            no dataset: the driver keeps 600 MB on the node `small`, whose store has 200 MB.
"""

import os
import sys
import time

import numpy as np
import ray
from simgpu import show

MODE = sys.argv[1]
STARVED = MODE.endswith("starved")


def decode(batch):
    time.sleep(8 if STARVED else 0.3)
    return {"image": np.zeros((len(batch["id"]), 1000), np.uint8)}


def compute():
    show(90, 18000)
    time.sleep(0.3 if STARVED else 1e6 if MODE == "looping" else 4)
    show(0, 18000)


class Predictor:
    def __init__(self):
        show(0, 18000)

    def __call__(self, batch):
        compute()
        return {"label": np.zeros(len(batch["image"]))}


def loop():
    show(0, 18000)
    for step, _ in enumerate(ray.train.get_dataset_shard("train").iter_batches(batch_size=20)):
        compute()
        if ray.train.get_context().get_world_rank() == 0:
            print(f"step {step} loss {2.5 / (1 + step / 50):.3f}", flush=True)


def images():
    # Without a limit, reading would start a worker for each of the lab's simulated CPUs.
    rows = ray.data.range(8000, override_num_blocks=400, concurrency=1)
    pool = ray.data.TaskPoolStrategy(size=2)
    return rows.map_batches(decode, batch_size=20, compute=pool, num_cpus=2)


def predict():
    pool = ray.data.ActorPoolStrategy(size=2)
    images().map_batches(
        Predictor, batch_size=20, compute=pool, num_gpus=1, num_cpus=1
    ).materialize()


def train():
    from ray.train import RunConfig, ScalingConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    name = f"{MODE}-{ray.get_runtime_context().get_job_id()}"
    DataParallelTrainer(
        loop,
        datasets={"train": images()},
        scaling_config=ScalingConfig(
            num_workers=2, use_gpu=True, resources_per_worker={"GPU": 1, "CPU": 1}
        ),
        run_config=RunConfig(name=name, storage_path=os.path.expanduser("~/runs")),
    ).fit()


@ray.remote(num_cpus=0, resources={"small": 1})
class Loader:
    def shard(self):
        return np.ones(30_000_000, np.uint8)


def spill():
    loader = Loader.remote()
    kept = [loader.shard.remote() for _ in range(20)]
    ray.wait(kept, num_returns=20, fetch_local=False)
    print("all shards are stored", flush=True)
    time.sleep(1e6)


ray.init()
if MODE == "spill":
    spill()
elif MODE.startswith("trainer"):
    train()
else:
    predict()
