"""The demo with many jobs. `python -m tests.support.old_cluster ENDED [RUNNING]` serves it."""

import os
import sys
import time

from raytop.demo import Demo, training
from raytop.demo import world as ray

DAY_S = 86400
CRASH = ray.Death("CREATION", ray.traceback("__init__", "KeyError: 'grade'"))


def add_ended_job(world, name, start, end, workers=(), failed=False):
    """`workers` has the node of each. World.end_job would search every worker for the job's."""
    job = world.add_job(name, f"python train.py --seed {len(world.jobs)}", start)
    job.end = end
    if failed:
        job.outcome, job.error = "FAILED", ray.traceback("main", "KeyError: 'grade'")
    if name:
        world.nodes[0].workers[-1].end(end, ray.EXITED)
    for node in workers:
        world.add_worker(job, "Trainer", node).end(end, CRASH if failed else ray.OWNER_DIED)
    return job


def add_past(demo, jobs=5000, nodes=1000, actors=12000):
    """A job in ten failed, and its actors crashed. Each job has a supervisor among `actors`."""
    with demo.changing():
        world = demo.world
        world.nodes[0].born = -91 * DAY_S
        drained = [world.add_node(f"spot-{number}", slot=1) for number in range(nodes)]
        for number, node in enumerate(drained):
            node.born = -90 * DAY_S + number * 80 * DAY_S / nodes
            world.kill(node, node.born + DAY_S, ray.SCALED_DOWN)
        homes, workers = drained or world.nodes[:1], max(actors - jobs, 0)
        for number in range(jobs):
            start = -90 * DAY_S + number * 80 * DAY_S / jobs
            count = workers * (number + 1) // jobs - workers * number // jobs
            home = homes[number * len(homes) // jobs]
            add_ended_job(
                world, f"old-{number}", start, start + 600, [home] * count, not number % 10
            )


def add_running_jobs(demo, count, stalled=None, stamped=False, step_s=10):
    """Each has stepped for 25 minutes, but that numbered `stalled` stopped 20 minutes ago."""

    def with_time(run, step):
        at = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(demo.world.epoch + run.time_of(step)))
        return [f"{at},000 INFO step: {step}  loss: {run.loss(step):.4f}"]

    with demo.changing():
        world, style = demo.world, with_time if stamped else training.transformers
        for number in range(count):
            job = world.add_job(f"run-{number}", f"python train.py --seed {number}", -3000)
            job.speaker = world.add_worker(job, "Trainer", world.nodes[-1])
            stalls = -1200 if number == stalled else training.NEVER
            job.training = training.Training(style, -1500, step_s, 9000, stalls)


def add_comings_and_goings(demo, every_s=30, count=20):
    """A short job with two actors starts that often."""
    with demo.changing():
        for number in range(count):
            start = 10 + number * every_s
            add_ended_job(demo.world, f"new-{number}", start, start + 20, demo.world.nodes[1:3])


def serve(jobs, running=0):
    scenario = "healthy" if running else "default"
    with Demo(scenario=scenario, padded=True, metrics=not running) as demo:
        if jobs:
            add_past(demo, jobs)
        add_running_jobs(demo, running, step_s=1)
        add_comings_and_goings(demo)
        demo.warm_up()
        print(demo.url, flush=True)
        while os.read(0, 4096):
            pass


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
