"""Where work lands: `placement.py MODE`.

unmatched  group `a100s` and actor Ranker select the accelerator type A100, which no node has.
matched    they select H100, which every GPU node has.
masked     two Engines on gpu-e, whose Ray has only GPUs 4 to 7; their children hold the GPUs.
"""

import os
import subprocess
import sys
import time

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as InGroup
from simgpu import show, tell_truth


@ray.remote(num_gpus=1, num_cpus=1)
class Ranker:
    def load(self):
        show(80, 30000)


@ray.remote(num_gpus=1, num_cpus=0, resources={"e": 1})
class Engine:
    def load(self, role):
        tell_truth(role)
        child = subprocess.Popen(["tail", f"--pid={os.getpid()}", "-f", "/dev/null"])
        show(80, 70000, pid=child.pid)


def select(model):
    selector = {"ray.io/accelerator-type": model}
    group = placement_group(
        [{"GPU": 1, "CPU": 1}], name=f"{model.lower()}s", bundle_label_selector=[selector]
    )
    rankers = [Ranker.options(label_selector=selector).remote()]
    print("asked for", model, flush=True)
    ray.get(group.ready())
    rankers.append(Ranker.options(scheduling_strategy=InGroup(group)).remote())
    ray.get([ranker.load.remote() for ranker in rankers])
    return rankers


def masked():
    engines = [Engine.remote() for _ in range(2)]
    ray.get([engine.load.remote(f"engine{n}") for n, engine in enumerate(engines)])
    return engines


ray.init()
mode = sys.argv[1]
held = masked() if mode == "masked" else select("H100" if mode == "matched" else "A100")
print("placed", flush=True)
time.sleep(1e6)
