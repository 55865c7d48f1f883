"""Jobs' and workers' logs, and workers' stacks. Only the tail that is asked for is made."""

import time
from typing import Iterator, List

from raytop.demo.world import Job, Worker, World, traceback

_BOOT = (
    "Worker.main_loop (ray/_private/worker.py:1067)",
    "<module> (ray/_private/workers/default_worker.py:329)",
)


def _text(lines: List[str], count: int) -> str:
    return "".join(line + "\n" for line in lines[-count:])


def _prefix(worker: Worker) -> str:
    """What Ray puts before a worker's line in the job's log. The driver's node goes unnamed."""
    place = f", ip={worker.node.ip}" if worker.node and not worker.node.head else ""
    return f"\x1b[36m({worker.class_name} pid={worker.pid}{place})\x1b[0m "


def _steps(job: Job, t: float, count: int) -> List[str]:
    if not job.training:
        return []
    last = job.training.steps_by(min(t, job.end))
    steps = range(max(last - count, 0) + 1, last + 1)
    return [line for step in steps for line in job.training.style(job.training, step)]


def _ranks(world: World, job: Job) -> Iterator[str]:
    for run in world.runs:
        if run.controller.job is job:
            prefix = _prefix(run.controller)
            yield f"{prefix}Started training worker group of size {len(run.ranks)}: "
            for rank, (worker, _) in enumerate(run.ranks):
                address = worker.node.ip if worker.node else ""
                local = f"local_rank={worker.device}, node_rank={rank // 8}"
                yield f"{prefix}- (ip={address}, pid={worker.pid}) world_rank={rank}, {local}"


def job_tail(world: World, job: Job, t: float, count: int) -> str:
    stamp = time.strftime("%Y-%m-%d %H:%M:%S,000", time.gmtime(world.epoch + job.start))
    lines = [
        f"{stamp}\tINFO job_manager.py:588 -- Runtime env is setting up.",
        f"Running entrypoint for job {job.name}: {job.entrypoint}",
        *_ranks(world, job),
    ]
    if job.speaker:
        prefix = _prefix(job.speaker)
        steps = [prefix + line for line in _steps(job, t, count)]
        for retry in range(1, job.retries + 1):
            lines += [*steps, *traceback("training_step", job.error).splitlines()]
            lines += ["[FailurePolicy] RETRY", f"  Error count: {retry} (max allowed: inf)"]
        lines += steps
    if job.error and t >= job.end:
        lines += traceback("<module>", job.error).splitlines()
    return _text(lines, count)


def written_at(job: Job, t: float) -> float:
    """When the job's log last grew."""
    if job.error and t >= job.end:
        return job.end
    if job.training:
        return job.training.time_of(job.training.steps_by(min(t, job.end)))
    return job.start


def worker_tail(world: World, worker: Worker, suffix: str, t: float, count: int) -> str:
    lines = [f":job_id:{worker.job.id}"]
    if worker.class_name:
        lines.append(f":actor_name:{worker.class_name}")
    if worker is worker.job.speaker:
        steps = _steps(worker.job, min(t, worker.died), count)
        lines += [line for line in steps if line.startswith("\r") == (suffix == "err")]
    for second in range(int(t) - 60, int(t)) if suffix == "err" and worker.fails_one_in else ():
        stamp = time.strftime("%Y-%m-%d %H:%M:%S,000", time.gmtime(world.epoch + second))
        fails = second % worker.fails_one_in == 0
        if fails:
            lines.append(f"ERROR {stamp} -- Request failed.")
            lines += traceback("__call__", worker.request_error).splitlines()
        lines.append(f"INFO {stamp} -- POST /chat {500 if fails else 200} 1600.0ms")
    if suffix == "err" and t >= worker.died and worker.death.reason == "CREATION":
        lines += worker.death.text.splitlines()
    return _text(lines, count)


def stack(worker: Worker) -> str:
    """What py-spy prints."""
    title = ".".join(filter(None, (worker.class_name, worker.method)))
    frames = list(worker.frames)
    if worker.method:
        script = worker.job.entrypoint.split()[1]
        frames.append(f"{title} ({script}:{40 + len(title)})")
    return (
        f"Process {worker.pid}: ray::{title}\nPython v3.11.7 (/usr/bin/python3.11)\n\n"
        f'Thread {worker.pid} (idle): "MainThread"\n'
        + "".join(f"    {frame}\n" for frame in (*frames, *_BOOT))
    )
