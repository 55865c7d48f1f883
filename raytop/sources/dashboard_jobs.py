"""The dashboard's records of jobs and what they ask for, cut down to what raytop keeps."""

import re
from typing import Any, Dict, FrozenSet, NamedTuple, Optional, Tuple

from raytop.model import Bundle, Demand, Job, PlacementGroup, Rank, TrainRun, Usage
from raytop.sources.dashboard_nodes import usage_lines
from raytop.sources.fields import (
    amounts,
    identifier,
    integer,
    last_lines,
    moment,
    number,
    record,
    records,
    root_cause_line,
    string,
)
from raytop.text import clean

Shape = Tuple[Tuple[str, float], ...]


class Task(NamedTuple):
    worker_id: str
    name: Optional[str]
    node_id: Optional[str]


class Status(NamedTuple):
    """Its demands have shapes but no names."""

    usage: Dict[str, Usage] = {}
    tasks: Tuple[Demand, ...] = ()  # and actors
    strategies: Dict[FrozenSet[Tuple[Shape, int]], str] = {}  # by a group's bundles, counted


def listed_job(row: Any) -> Optional[Job]:
    get = record(row).get
    job_id, submission_id = identifier(get("job_id")), string(get("submission_id"))
    if not job_id and not submission_id:
        return None
    status = string(get("status"))
    lines = last_lines(get("message"), 60 if status == "FAILED" else 2)
    if "runtime_env" in str(get("message"))[:200]:
        lines = lines[-1:]  # a failed set-up quotes the whole runtime_env, secrets and all
    exit_code = get("driver_exit_code")
    return Job(
        id=job_id,
        submission_id=submission_id,
        status=status,
        entrypoint=string(get("entrypoint")),
        start_time=moment(get("start_time")),
        end_time=moment(get("end_time")),
        driver_pid=integer(record(get("driver_info")).get("pid")) or None,
        driver_node_id=identifier(get("driver_node_id")),
        exit_code=exit_code if type(exit_code) is int and abs(exit_code) < 1 << 32 else None,
        error=root_cause_line(lines) if status == "FAILED" else None,
        message=lines[-12:],
    )


def listed_group(row: Any) -> Optional[PlacementGroup]:
    get = record(row).get
    group_id, stats = identifier(get("placement_group_id")), record(get("stats"))
    if not group_id or get("state") == "REMOVED":
        return None
    return PlacementGroup(
        id=group_id,
        name=string(get("name")),
        job_id=identifier(get("creator_job_id")),
        state=string(get("state")),
        scheduling_state=string(stats.get("scheduling_state")),
        start_time=moment(stats.get("creation_request_received_ns"), 1e9),
        bundles=tuple(
            Bundle(amounts(bundle.get("unit_resources")), identifier(bundle.get("node_id")))
            for bundle in records(get("bundles"))
        ),
    )


def listed_task(row: Any) -> Optional[Task]:
    get = record(row).get
    worker_id = identifier(get("worker_id"))
    return Task(worker_id, string(get("name")), identifier(get("node_id"))) if worker_id else None


def cluster_status(reply: Any) -> Status:
    """From the text form: under autoscaler v2 the structured one is null."""
    status = record(reply, "data").get("clusterStatus")
    status = status if type(status) is str else ""
    tasks, strategies = [], {}
    for wanted, count, kind, grouped in re.findall(
        r"^ (\{.{0,2000}): (\d{1,9})\+ pending (tasks|placement)\S*( \(\d+\+ using)?", status, re.M
    ):
        strategy = re.search(r"\((\w+)\)$", wanted)
        if kind == "tasks":
            bundles = (_resources(wanted),)
            tasks.append(Demand("task", "tasks", bundles, int(count), in_group=bool(grouped)))
        elif strategy:
            parts = re.findall(r"(\{.*?\}) \* (\d{1,9})", wanted)
            counted = frozenset((shape(_resources(each)), int(times)) for each, times in parts)
            strategies[counted] = strategy.group(1)
    return Status(usage_lines(status), tuple(tasks), strategies)


def shape(resources: Dict[str, float]) -> Shape:
    return tuple(sorted(resources.items()))


def _resources(written: str) -> Dict[str, float]:
    pairs = re.findall(r"'(.*?)': ([\d.e+-]+)", written)
    return {clean(name): number(amount) or 0.0 for name, amount in pairs}


def tracked_run(entry: Any) -> Optional[TrainRun]:
    get = record(entry).get
    attempts = records(get("attempts"))
    attempts.sort(key=lambda attempt: number(attempt.get("start_time_ns")) or 0)
    workers = records(attempts[-1].get("workers")) if attempts else []
    ranks = (Rank(integer(w.get("world_rank")), identifier(w.get("actor_id"))) for w in workers)
    run = TrainRun(
        name=string(get("name")),
        id=string(get("id")),
        job_id=identifier(get("job_id")),
        state=string(get("status")),
        ranks=tuple(ranks),
    )
    return run if run.id else None
