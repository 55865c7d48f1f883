"""Ray Tune, 12 trials of one GPU: `tune_sweep.py MODE`.

failing  the six trials with lr 0.1 or more raise FloatingPointError; the job SUCCEEDS.
broken   all twelve raise; the job SUCCEEDS too.
waiting  one trial runs and eleven wait their turn for the resource `d`, which is normal.
"""

import os
import sys
import time

import ray
from ray import tune
from simgpu import show

FAILING = sys.argv[1] in ("failing", "broken")
LEAST_FAILING_LR = 0.1 if sys.argv[1] == "failing" else 0


def objective(config):
    show(90, 30000)
    for step in range(3 if FAILING else 5000):
        time.sleep(0.2 if FAILING else 2)
        if FAILING and config["lr"] >= LEAST_FAILING_LR and step == 1:
            raise FloatingPointError(f"loss is NaN at lr={config['lr']}")
        tune.report({"loss": 1 / (step + 1)})


ray.init()
turns = {"c": 50} if FAILING else {"d": 100}
name = f"sweep-{ray.get_runtime_context().get_job_id()}"
tune.Tuner(
    tune.with_resources(objective, {"cpu": 1, "gpu": 1, **turns}),
    param_space={
        "lr": tune.grid_search([0.5, 0.001, 0.1, 0.01]),
        "seed": tune.grid_search([0, 1, 2]),
    },
    run_config=tune.RunConfig(name=name, storage_path=os.path.expanduser("~/runs")),
).fit()
