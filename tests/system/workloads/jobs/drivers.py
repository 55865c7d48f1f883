"""A driver with one GPU actor, which prints a step a second: `drivers.py MODE`.

run     it goes on.
finish  it ends well after three steps.
crash   then its actor aborts, and the driver dies of that.
raise   then the driver raises KeyError.
second  it runs a second driver, which ends at once, and then goes on.
"""

import os
import subprocess
import sys
import time

import ray
from simgpu import show, tell_truth


@ray.remote(num_gpus=1, num_cpus=1)
class Simulator:
    def __init__(self):
        tell_truth("simulator")
        show(77, 23000)

    def step(self, abort):
        if abort:
            os.abort()
        time.sleep(1)


mode = sys.argv[1]
ray.init()
simulator = Simulator.remote()
for step in range(3 if mode == "finish" else 100_000):
    ray.get(simulator.step.remote(abort=mode == "crash" and step == 3))
    if mode == "raise" and step == 3:
        raise KeyError("lr")
    if mode == "second" and step == 0:
        subprocess.run([sys.executable, "-c", "import ray; ray.init()"], check=True)
    print(f"step {step} loss {2.5 / (1 + step / 50):.3f}", flush=True)
