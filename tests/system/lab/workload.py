"""The lab's jobs: `workload.py rl|train|crash`. docs/development.rst lists what they do."""

import os
import sys
import tempfile
import time
from pathlib import Path

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy


def occupy(util, mib, watts, celsius):
    """Show this process on the simulated GPU that Ray assigned to it."""
    gpu = Path(os.environ["LAB_GPUS"], str(ray.get_gpu_ids()[0]))
    processes = gpu.read_text().splitlines()[1:] + [f"{os.getpid()} {mib}"]
    used = sum(int(line.split()[1]) for line in processes)
    gpu.write_text("\n".join([f"{util} {used} 81559 {watts * 1000} {celsius}", *processes]) + "\n")


class OnGpu:
    def load(self, *reading):
        occupy(*reading)

    def run(self):
        time.sleep(1e6)


@ray.remote(num_gpus=1, num_cpus=1)
class PolicyWorker(OnGpu):
    pass


@ray.remote(num_gpus=0.5, num_cpus=0, resources={"rollout": 1})
class RolloutEngine(OnGpu):
    pass


@ray.remote(num_gpus=1, num_cpus=0, resources={"rollout": 1})
class RewardModel(OnGpu):
    pass


@ray.remote(num_cpus=0, max_restarts=5)
class Flaky:
    def pid(self):
        return os.getpid()


@ray.remote(num_cpus=0)
class BrokenLoader:
    def __init__(self):
        raise FileNotFoundError("shard-0042.parquet is missing")


@ray.remote(num_gpus=16)
class TooBig:
    pass


def rl():
    group = placement_group(
        [{"GPU": 1, "CPU": 1, "policy": 1}] * 4, strategy="STRICT_PACK", name="policy"
    )
    ray.get(group.ready())
    policy = []
    for rank, util in enumerate([97, 96, 98, 31]):
        bundle = PlacementGroupSchedulingStrategy(group, rank)
        policy.append(
            PolicyWorker.options(name=f"policy-{rank}", scheduling_strategy=bundle).remote()
        )
        ray.get(
            policy[-1].load.remote(
                util, 79900 if rank == 0 else 61000, 6 * util + 70, 40 + util // 3
            )
        )
        policy[-1].run.remote()
    engines = []
    for _ in range(2):
        engines.append(RolloutEngine.remote())
        ray.get(engines[-1].load.remote(64, 30000, 410, 58))
    reward = RewardModel.options(name="報酬モデル").remote()
    ray.get(reward.load.remote(0, 14000, 72, 33))

    flaky = Flaky.options(name="flaky").remote()
    for _ in range(2):
        ray.get(flaky.pid.remote())
        ray.kill(flaky, no_restart=False)
        time.sleep(4)
    held = [BrokenLoader.remote(), ray.put(bytes(20 << 20))]
    held += [TooBig.remote() for _ in range(120)]
    held.append(placement_group([{"GPU": 8}] * 2, strategy="STRICT_SPREAD", name="eval"))
    print("rl: ready", flush=True)
    for step in range(100_000):
        print(f"\x1b[36m(PolicyWorker)\x1b[0m step {step} loss {1 / (step + 1):.4f}", flush=True)
        time.sleep(5)


def train():
    import ray.train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    def loop():
        rank = ray.train.get_context().get_world_rank()
        occupy(88, 40000, 520, 66)
        for step in range(100_000):
            time.sleep(5 if rank == 1 else 2)
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, f"rank{rank}.bin").write_bytes(bytes(100_000))
                ray.train.report(
                    {"step": step}, checkpoint=ray.train.Checkpoint.from_directory(folder)
                )

    scaling = ray.train.ScalingConfig(
        num_workers=2, use_gpu=True, resources_per_worker={"GPU": 1, "rollout": 1}
    )
    keep = ray.train.CheckpointConfig(num_to_keep=2)
    run = ray.train.RunConfig(
        name="sft", storage_path=os.path.expanduser("~/checkpoints"), checkpoint_config=keep
    )
    DataParallelTrainer(loop, scaling_config=scaling, run_config=run).fit()


def crash():
    # Or a thread of Ray's may import it as Python exits, and its traceback buries this one.
    import concurrent.futures.thread  # noqa: F401

    raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")


ray.init()
{"rl": rl, "train": train, "crash": crash}[sys.argv[1]]()
