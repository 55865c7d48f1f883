"""Prints a step a second until the file `stop-JOBID` appears, and then fails if that says so."""

import os
import sys
import time
from pathlib import Path


def grade(sample):
    return sample["grade"]


if "--ray" in sys.argv:
    import ray

    if "--no-dashboard" in sys.argv:
        ray.init(include_dashboard=False)
    else:
        ray.init()
stop = Path(f"stop-{os.environ['SLURM_JOB_ID']}")
step = 0
while not stop.exists():
    step += 1
    print(f"step {step}/9000 loss {1 / step:.3f}", flush=True)
    time.sleep(1)
if "fail" in stop.read_text():
    grade({})
