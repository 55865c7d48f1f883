"""Logs that grow by a line every few seconds. Only the tail that is asked for is made."""

from typing import Callable, List

from raytop.demo.loads import wobble
from raytop.demo.world import Job, Worker, traceback

LINE_S = 5


def _tail(line: Callable[[int], str], age_s: float, ending: str, count: int) -> str:
    written = max(int(age_s // LINE_S), 0) + 1
    lines: List[str] = [line(number) for number in range(max(written - count, 0), written)]
    lines += ending.splitlines()
    return "".join(text + "\n" for text in lines[-count:])


def _progress(title: str) -> str:
    """A bar that redraws itself with carriage returns, as tqdm does."""
    frames = (f"\r{title}: {25 * n:3}%|{'#' * 3 * n:12}| {16 * n}/64" for n in range(5))
    return "".join(frames)


def _loss(step: int) -> str:
    return f"loss {0.2 + 90 / (step + 40) + 0.02 * wobble(step * 5, 1):.4f}"


def job_tail(job: Job, t: float, count: int) -> str:
    def line(step: int) -> str:
        if step == 0:
            return f"Running entrypoint for job {job.name}: {job.entrypoint}"
        if step % 6 == 0:
            return _progress(f"epoch {step // 6}")
        reward = step / (step + 700) + 0.03 * wobble(step * 5, 2)
        return (
            f"\x1b[36m(trainer pid={job.pid})\x1b[0m step {step} {_loss(step)} reward {reward:.3f}"
        )

    ending = traceback("<module>", job.error) if job.error and t >= job.end else ""
    return _tail(line, min(t, job.end) - job.start, ending, count)


def actor_tail(actor: Worker, suffix: str, t: float, count: int) -> str:
    def out(step: int) -> str:
        if step == 0:
            return f":actor_name:{actor.class_name}"
        return f"\x1b[32mINFO\x1b[0m {actor.method or 'heartbeat'} step {step} {_loss(step)}"

    def err(step: int) -> str:
        if step % 2:
            return f"\x1b[33mWARNING\x1b[0m batch {step * 12} was slow to arrive"
        return _progress("Loading shards")

    age_s = min(t, actor.died) - actor.born
    if suffix == "out":
        return _tail(out, age_s, "", count)
    crashed = t >= actor.died and actor.death.reason == "CREATION"
    return _tail(err, age_s / 12, actor.death.text if crashed else "", count)
