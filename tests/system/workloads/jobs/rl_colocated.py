"""verl-style RL on six GPUs: `rl_colocated.py MODE [SECONDS_A_STEP]`.

Four GPUs  WorkerDict x4, 1/3 GPU each, group `global_poolverl_group_4:0`, 20,000 MiB each.
           vLLMHttpServer x2 (num_gpus=0, TP=2): CHILD processes hold 45,000 MiB on each GPU.
Two GPUs   LLMRayActor (num_gpus=0, OpenRLHF's TP=2 engine) in group `vllm_engines`, which reserves
           both; its CHILD processes hold 70,000 MiB on each.
A step is generation (the last GPU has the long tail), reward (GPUs idle) and the update.

healthy   it goes on.
stall     in step 6 TaskRunner waits for ever in compute_reward, and every GPU is idle.
hang      in step 6 rank 2 never returns from its update; the others wait in a collective.
slowdown  from step 11 generation takes eight times as long.
laggard   from step 11 only the last GPU's generation does, while the others are idle.
"""

import os
import subprocess
import sys
import time

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as InGroup
from simgpu import show, tell_truth

NOSET = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
FAULT_STEP = 6


def load_micro_batch():
    time.sleep(1e6)


def all_gather_parameters():
    show(100, 32000, watts=130)
    time.sleep(1e6)


def compute_reward(seconds):
    time.sleep(seconds)


@ray.remote(num_gpus=1 / 3, num_cpus=0, runtime_env=NOSET)
class WorkerDict:
    def init_model(self, rank):
        self.rank = rank
        tell_truth(f"rank{rank}", rank=rank)
        show(0, 20000)
        return ray.get_runtime_context().get_node_id(), ray.get_gpu_ids()[0]

    def actor_rollout_update_actor(self, seconds, hang):
        if hang:
            (load_micro_batch if self.rank == 2 else all_gather_parameters)()
        show(96, 32000)
        time.sleep(seconds)
        show(0, 20000)


class Engine:
    def __init__(self, gpus, mib):
        self.mib, self.children = mib, {}
        for number, gpu in enumerate(gpus):
            command = f"exec -a VLLM::Worker_TP{number} tail --pid={os.getpid()} -f /dev/null"
            self.children[gpu] = subprocess.Popen(["bash", "-c", command]).pid

    def generate(self, utils, asleep=False):
        for util, (gpu, pid) in zip(utils, self.children.items()):
            show(util, 900 if asleep else self.mib, pid=pid, index=gpu)


@ray.remote(num_cpus=0, runtime_env=NOSET)
class vLLMHttpServer(Engine):  # noqa: N801
    pass


@ray.remote(num_cpus=0, num_gpus=0, runtime_env=NOSET)
class LLMRayActor(Engine):
    pass


@ray.remote(num_cpus=0, num_gpus=1)
def find_gpu(role):
    tell_truth(role)
    return ray.get_gpu_ids()[0]


@ray.remote(num_cpus=1)
class TaskRunner:
    def start(self):
        tell_truth("runner")
        bundle = {"CPU": 1, "GPU": 1}
        pool = placement_group([bundle] * 4, "STRICT_PACK", "global_poolverl_group_4:0")
        engines = placement_group([bundle] * 2, "STRICT_PACK", "vllm_engines")
        ray.get([pool.ready(), engines.ready()])
        self.workers = [
            WorkerDict.options(
                name=f"Xk3fQzWorkerDict_0:{rank}", scheduling_strategy=InGroup(pool, rank)
            ).remote()
            for rank in range(4)
        ]
        places = ray.get([each.init_model.remote(n) for n, each in enumerate(self.workers)])
        self.servers = [
            vLLMHttpServer.options(
                name=f"vllm_server_{n}_0", scheduling_strategy=OnNode(places[0][0], soft=False)
            ).remote([gpu for _, gpu in places[2 * n : 2 * n + 2]], 45000)
            for n in range(2)
        ]
        gpus = [
            find_gpu.options(scheduling_strategy=InGroup(engines, n)).remote(f"engine{n}")
            for n in range(2)
        ]
        engine = LLMRayActor.options(scheduling_strategy=InGroup(engines, 0))
        self.engine = engine.remote(ray.get(gpus), 70000)
        self.generate([0] * 4)
        ray.get(self.engine.generate.remote([85, 85]))

    def generate(self, utils, asleep=False):
        halves = zip(self.servers, (utils[:2], utils[2:]))
        ray.get([server.generate.remote(half, asleep) for server, half in halves])

    def step(self, mode, step, seconds):
        fault = mode if step == FAULT_STEP else None
        generation = seconds / 2 * (8 if mode == "slowdown" and step > 10 else 1)
        times = [time.time()]
        for utils in ([80, 80, 80, 80], [0, 0, 0, 60]):
            self.generate(utils)
            lags = mode == "laggard" and step > 10 and not utils[0]
            time.sleep(generation / 2 * (16 if lags else 1))
        self.generate([0] * 4, asleep=True)
        times.append(time.time())
        if fault in ("stall", "hang"):
            ray.get(self.engine.generate.remote([0, 0]))
        compute_reward(1e6 if fault == "stall" else seconds / 6)
        times.append(time.time())
        update = [each.actor_rollout_update_actor for each in self.workers]
        ray.get([each.remote(seconds / 3, fault == "hang") for each in update])
        times.append(time.time())
        phases = zip(("gen", "reward", "update_actor"), times, times[1:])
        return {**{name: end - start for name, start, end in phases}, "step": times[-1] - times[0]}

    def run(self, mode, seconds):
        from tqdm import tqdm

        self.start()
        print("Total training steps: 500", flush=True)
        for step in tqdm(range(1, 501), desc="Training Progress"):
            timing = self.step(mode, step, seconds)
            metrics = {
                "global_seqlen/mean": 51234.5,
                "actor/entropy": 0.41,
                "actor/pg_loss": 1 / step,
                "actor/grad_norm": 0.8,
                "critic/score/mean": 0.3 + step / 1000,
                "critic/rewards/mean": 0.3 + step / 1000,
                **{f"timing_s/{name}": value for name, value in timing.items()},
                "perf/mfu/actor": 0.38,
                "perf/throughput": 34385 / timing["step"],
            }
            fields = (f"{name}:{value:.3f}" for name, value in metrics.items())
            print(" - ".join([f"step:{step}", *fields]), flush=True)


ray.init()
runner = TaskRunner.remote()
ray.get(runner.run.remote(sys.argv[1], float(sys.argv[2]) if sys.argv[2:] else 6))
