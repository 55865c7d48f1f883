"""The state API (/api/v0), the list of jobs and the autoscaler's report."""

import collections
import json
import time
from typing import Callable, Dict, List, Optional, Sequence, Tuple, TypeVar

from raytop.demo import logs, nodes
from raytop.demo.hardware import Json
from raytop.demo.world import JOB_START_TIMEOUT_S, Group, Job, Node, Worker, World

MOST_ROWS = 10000
Row = TypeVar("Row")
Query = Dict[str, List[str]]


def wants_detail(query: Query) -> bool:
    return query.get("detail", [""])[0].lower() in ("1", "true")


def listing(
    items: Sequence[Row],
    query: Query,
    field: Callable[[Row, str], object],
    encode: Callable[[Row], str],
    early: Sequence[str] = (),
) -> bytes:
    """As in Ray, only `=` on the `early` fields is applied before the cap of 10,000."""
    parts = (query.get(f"filter_{part}", []) for part in ("keys", "predicates", "values"))
    filters = [(key, predicate == "=", value) for key, predicate, value in zip(*parts)]
    rows = list(items)
    for key, equal, value in filters:
        if equal and key in early:
            rows = [row for row in rows if str(field(row, key)) == value]
    cut = max(len(rows) - MOST_ROWS, 0)
    del rows[MOST_ROWS:]
    for key, equal, value in filters:
        if not (equal and key in early):
            rows = [row for row in rows if (str(field(row, key)) == value) == equal]
    result = {
        "total": len(items),
        "num_after_truncation": len(items) - cut,
        "num_filtered": len(rows),
        "result": [],
        "partial_failure_warning": "",
        "warnings": None,
    }
    before, after = json.dumps(nodes.answer("", {"result": result})).split("[]")
    shown = rows[: int(query.get("limit", ["100"])[0])]
    return f"{before}[{', '.join(map(encode, shown))}]{after}".encode()


def node_row(world: World, node: Node, t: float) -> Json:
    alive = t < node.died
    return {
        "node_id": node.id,
        "node_ip": node.ip,
        "is_head_node": node.head,
        "state": "ALIVE" if alive else "DEAD",
        "state_message": None if alive else ": ".join(node.death[1:]),
        "node_name": node.ip,
        "resources_total": node.totals(),
        "labels": {"ray.io/node-id": node.id},
        "start_time_ms": world.ms(node.born),
        "end_time_ms": 0 if alive else world.ms(node.died),
    }


def _death_cause(actor: Worker) -> Json:
    reason, text = actor.death
    if reason == "CREATION":
        context = {"serialized_exception": "", "formatted_exception_string": text}
        return {"creation_task_failure_context": dict(context, language="PYTHON")}
    if reason == "OUT_OF_MEMORY":
        return {"oom_context": {"error_message": text, "fail_immediately": True}}
    return {
        "actor_died_error_context": {
            "error_message": text,
            "owner_id": actor.job.id + "f" * 48,
            "owner_ip_address": "127.0.0.1",
            "node_ip_address": actor.node.ip if actor.node else "",
            "pid": actor.pid if actor.node else 0,
            "name": actor.name,
            "ray_namespace": "demo",
            "class_name": actor.class_name,
            "actor_id": actor.id,
            "reason": reason,
            "never_started": actor.node is None,
        }
    }


def actor_row(actor: Worker, t: float, detail: bool) -> Json:
    state = actor.state(t)
    node = actor.node if actor.born <= t else None
    row = {
        "actor_id": actor.id,
        "class_name": actor.class_name,
        "state": state,
        "job_id": actor.job.id,
        "name": actor.name,
        "node_id": node.id if node else None,
        "pid": actor.pid if node else 0,
        "ray_namespace": "858bc132-6c20-453b-9f1f-29b7a43a2077",
    }
    if not detail:
        return row
    return {
        **row,
        "serialized_runtime_env": "{}",
        "required_resources": {} if state == "DEAD" else actor.required(),
        "death_cause": _death_cause(actor) if state == "DEAD" else None,
        "is_detached": actor.class_name == "JobSupervisor",
        "placement_group_id": actor.bundle[0].id if actor.bundle else None,
        "repr_name": "",
        "num_restarts": str(actor.restarted(t)),
        "num_restarts_due_to_lineage_reconstruction": "0",
        "num_restarts_due_to_node_preemption": "0",
        "call_site": None,
        "label_selector": {},
        "fallback_strategy": None,
    }


class ActorList:
    """/api/v0/actors. A row is encoded again only when its actor's state changes."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._rows: Dict[Tuple[str, bool], Tuple[Tuple[str, int], str]] = {}

    def encode(self, query: Query, t: float) -> bytes:
        detail = wants_detail(query)
        known = self._world.workers
        if len(self._rows) > len(known):
            self._rows = {key: row for key, row in self._rows.items() if key[0] in known}

        def encode_row(actor: Worker) -> str:
            key, version = (actor.id, detail), (actor.state(t), actor.restarted(t))
            if self._rows.get(key, (None,))[0] != version:
                self._rows[key] = (version, json.dumps(actor_row(actor, t, detail)))
            return self._rows[key][1]

        def field(actor: Worker, key: str) -> object:
            return actor.state(t) if key == "state" else actor_row(actor, t, detail=False).get(key)

        early = ("state", "job_id", "actor_id")
        return listing(self._world.actors(t), query, field, encode_row, early)


def group_row(world: World, group: Group, t: float) -> Json:
    asked_ns = str(world.ms(group.asked) * 1000000)
    state = group.state(t)
    scheduling = {"CREATED": "FINISHED", "REMOVED": "REMOVED"}.get(state)
    return {
        "placement_group_id": group.id,
        "name": group.name,
        "creator_job_id": group.job.id,
        "state": state,
        "bundles": [
            {
                "bundle_id": {"placement_group_id": group.id, "bundle_index": index},
                "unit_resources": resources,
                "node_id": node.id if node and t < node.died else "",
                "label_selector": {},
            }
            for index, (resources, node) in enumerate(group.bundles)
        ],
        "is_detached": False,
        "stats": {
            "creation_request_received_ns": asked_ns,
            "scheduling_started_time_ns": asked_ns,
            "scheduling_attempt": 1,
            "highest_retry_delay_ms": 0.0,
            "scheduling_state": scheduling or group.obstacle or "NO_RESOURCES",
            "scheduling_latency_us": "0",
            "end_to_end_creation_latency_us": "0",
        },
        "topology_strategy": {},
        "topology_assignments": {},
    }


def _job_message(world: World, job: Job, status: str, t: float) -> Tuple[str, Optional[str]]:
    if status == "FAILED" and not job.placed:
        text = f"Job supervisor actor failed to start within {JOB_START_TIMEOUT_S} seconds."
        return text, "JOB_SUPERVISOR_ACTOR_START_TIMEOUT"
    if status == "FAILED":
        text = "Job entrypoint command failed with exit code 1, last available logs"
        text += " (truncated to 20,000 chars):\n" + logs.job_tail(world, job, t, 10)
        return text, "JOB_ENTRYPOINT_COMMAND_ERROR"
    return {
        "RUNNING": "Job is currently running.",
        "SUCCEEDED": "Job finished successfully.",
        "STOPPED": "Job was intentionally stopped.",
        "PENDING": "Job has not started yet. It may be waiting for resources "
        "(CPUs, GPUs, memory, custom resources) to become available.",
    }[status], None


def job_row(world: World, job: Job, t: float) -> Json:
    head, status = world.nodes[0], job.status(t)
    message, error_type = _job_message(world, job, status, t) if job.name else (None, None)
    driver = {"id": job.id, "node_ip_address": head.ip, "pid": str(job.pid)}
    supervised = job.placed and job.name
    return {
        "type": "SUBMISSION" if job.name else "DRIVER",
        "job_id": job.id if job.placed else None,
        "submission_id": job.name,
        "driver_info": driver if job.placed else None,
        "status": status,
        "entrypoint": job.entrypoint,
        "message": message,
        "error_type": error_type,
        "start_time": world.ms(job.start),
        "end_time": world.ms(job.end) if t >= job.end else None if job.name else 0,
        "metadata": None,
        "runtime_env": None,
        "driver_agent_http_address": f"http://{head.ip}:{head.metrics_port}"
        if supervised
        else None,
        "driver_node_id": head.id if supervised else None,
        "driver_exit_code": {"SUCCEEDED": 0, "FAILED": 1}.get(status) if supervised else None,
    }


def autoscaler_report(world: World, t: float) -> str:
    alive = [node for node in world.nodes if node.born <= t < node.died]
    pending = (each for each in world.actors(t) if each.state(t) == "PENDING_CREATION")
    shapes = collections.Counter(repr(actor.required()) for actor in pending)
    demands = [f"{shape}: {count}+ pending tasks/actors" for shape, count in shapes.items()]
    for group in world.groups:
        if group.asked <= t and group.state(t) == "PENDING":
            shape = f"{group.bundles[0][0]} * {len(group.bundles)}"
            demands.append(f"{shape} (STRICT_SPREAD): 1+ pending placement groups")
    sections = {
        "Node status\n" + "-" * 63 + "\nActive:": [f"1 node_{node.id}" for node in alive],
        "Pending:": ["(no pending nodes)"],
        "Recent failures:": ["(no failures)"],
        "\nResources\n" + "-" * 63 + "\nTotal Usage:": nodes.usage_lines(
            alive, nodes.reservations(world, t), t
        ),
        "\nFrom request_resources:": ["(none)"],
        "Pending Demands:": demands or ["(no resource demands)"],
    }
    stamp = time.strftime("%Y-%m-%d %H:%M:%S.000000", time.gmtime(world.epoch + t))
    body = "\n".join("\n ".join([title, *lines]) for title, lines in sections.items())
    return f"======== Autoscaler status: {stamp} ========\n{body}"
