"""The state API's tasks: each busy worker's own, and the past of each stream of tasks."""

from typing import Iterator, List, Optional

from raytop.demo.hardware import Json
from raytop.demo.world import TaskStream, Worker, World

MOST_ENDED = 60  # of each stream; Ray, too, forgets its oldest tasks


def _row(worker: Worker, number: int, attempt: int, state: str) -> Json:
    name = ".".join(filter(None, (worker.class_name, worker.method)))
    return {
        "task_id": f"{number:08x}{worker.worker_id[-8:]}{worker.id}",
        "attempt_number": attempt,
        "name": name,
        "state": state,
        "job_id": worker.job.id,
        "actor_id": worker.id if worker.class_name else None,
        "type": "ACTOR_TASK" if worker.class_name else "NORMAL_TASK",
        "func_or_class_name": name,
        "parent_task_id": "f" * 40 + worker.job.id,
        "node_id": worker.node.id if worker.node else None,
        "worker_id": worker.worker_id,
        "worker_pid": worker.pid,
        "error_type": "TASK_EXECUTION_EXCEPTION" if state == "FAILED" else None,
    }


def _detail(world: World, worker: Worker, start: float, end: Optional[float]) -> Json:
    return {
        "required_resources": {} if worker.class_name else worker.wants,
        "creation_time_ms": float(world.ms(start)),
        "start_time_ms": float(world.ms(start)),
        "end_time_ms": end and float(world.ms(end)),
        "error_message": None,
    }


def _error_message(worker: Worker, error: str) -> str:
    place = f"pid={worker.pid}, ip={worker.node.ip if worker.node else ''}"
    return (
        f"User exception:\nray::{worker.method}() ({place})\n"
        f'  File "/scratch/{worker.job.entrypoint.split()[1]}", line 31, in {worker.method}\n'
        f"    rows = read(path)\n{error}"
    )


def _stream(world: World, stream: TaskStream, t: float, detail: bool) -> Iterator[Json]:
    worker, every = stream.worker, stream.fails_every

    def fails(turn: int) -> bool:
        return turn % every == 0

    running = int((t - worker.born) // stream.takes_s)
    for turn in range(max(running - MOST_ENDED, 0), running + 1):
        attempt = turn if every == 1 else int(fails(turn - 1) and turn > 0)
        state = "RUNNING" if turn == running else "FAILED" if fails(turn) else "FINISHED"
        row = _row(worker, turn - attempt, attempt, state)
        if detail:
            start = worker.born + turn * stream.takes_s
            end = None if turn == running else start + stream.takes_s
            row.update(_detail(world, worker, start, end))
        if detail and state == "FAILED":
            row["error_message"] = _error_message(worker, stream.error)
        yield row


def rows(world: World, t: float, detail: bool, actors_too: bool) -> List[Json]:
    streams = {stream.worker.id: stream for stream in world.task_streams}
    found: List[Json] = []
    for node in world.nodes:
        for worker in node.running(t):
            if worker.id in streams:
                found += _stream(world, streams[worker.id], t, detail)
            elif worker.method and (actors_too or not worker.class_name):
                found.append(_row(worker, 0, 0, "RUNNING"))
                if detail:
                    start = max(worker.born, t - 3 - worker.number % 20)
                    found[-1].update(_detail(world, worker, start, None))
    return found
