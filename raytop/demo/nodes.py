"""The dashboard's camel-cased routes: /nodes, /nodes/ID and /logical/actors."""

import collections
import functools
import json
from typing import Dict, Iterable, List, Optional, Tuple

from raytop.demo import hardware
from raytop.demo.hardware import Json
from raytop.demo.world import GIB, Node, Resources, Worker, World

PADDED_NODE_BYTES = 20000
PURGED_AFTER_S = 600
NO_ACTOR, NO_NODE = "f" * 32, "f" * 56


@functools.lru_cache(maxsize=256)
def camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(part.title() for part in rest)


def answer(message: str, data: Json) -> Json:
    return {"result": True, "msg": message, "data": data}


def _tally() -> Resources:
    return collections.defaultdict(float)


def reservations(world: World, t: float) -> Dict[str, Resources]:
    """What placement groups hold, by node id."""
    held: Dict[str, Resources] = collections.defaultdict(_tally)
    for group in world.groups:
        if group.asked <= t < group.job.end:
            for resources, node in group.bundles:
                if node:
                    for name, amount in resources.items():
                        held[node.id][name] += amount
    return held


def usage_lines(nodes: Iterable[Node], reserved: Dict[str, Resources], t: float) -> List[str]:
    """Ray's text for logical resources. `used` leaves out what is reserved but has no worker."""
    totals, used, grouped, held = _tally(), _tally(), _tally(), _tally()
    for node in nodes:
        for name, amount in node.totals().items():
            totals[name] += amount
        for name, amount in reserved.get(node.id, {}).items():
            held[name] += amount
        used["object_store_memory"] += node.store_bytes * node.store_share
        for worker in node.running(t):
            for name, amount in worker.wants.items():
                used[name] += amount
                grouped[name] += amount if worker.bundle else 0.0
    lines = []
    for name, total in sorted(totals.items()):
        if name.endswith("memory"):
            part = f"{used[name] / GIB:.2f}GiB" if used[name] else "0B"
            lines.append(f"{part}/{total / GIB:.2f}GiB {name}")
        elif not name.startswith("node:"):
            inside = f" ({grouped[name]} used of {held[name]} reserved in placement groups)"
            lines.append(f"{round(used[name], 4)}/{total} {name}{inside if held[name] else ''}")
    return lines


def _core_stats(worker: Worker, node: Node) -> Json:
    used = {}
    for name, amount in worker.required().items():
        slot = worker.device if name.startswith(node.resource) else 0
        used[name] = {"resourceSlots": [{"slot": str(slot), "allocation": amount}]}
    return {
        "ipAddress": node.ip,
        "port": str(20000 + worker.number % 9000),
        "actorId": worker.id if worker.class_name else NO_ACTOR,
        "usedResources": used,
        "numExecutedTasks": 3,
        "jobId": worker.job.id,
        "workerId": worker.worker_id,
        "pid": worker.pid,
        "numRunningTasks": "1" if worker.method else "0",
        "numPendingTasks": 0,
        "numObjectRefsInScope": 0,
        "numInPlasma": 0,
        "numLocalObjects": 0,
        "usedObjectStoreMemory": "0",
        "taskQueueLength": 0,
        "objectRefs": [],
        "language": "PYTHON",
        "workerType": "WORKER",
        "objectsTotal": "0",
        "numOwnedObjects": "0",
        "numOwnedActors": "0",
    }


def _camel_stats(worker: Worker, node: Node) -> Json:
    stats = _core_stats(worker, node)
    stats["usedResources"] = {camel(name): use for name, use in stats["usedResources"].items()}
    return stats


def _raylet(world: World, node: Node, t: float) -> Json:
    alive = t < node.died
    used = int(node.store_bytes * node.store_share) if alive else 0
    raylet: Json = {
        "objectStoreUsedMemory": used,
        "objectStoreAvailableMemory": node.store_bytes - used if alive else 0,
        "nodeId": node.id,
        "nodeManagerAddress": node.ip if alive else "",
        "rayletSocketName": f"/tmp/ray/{world.session}/sockets/raylet" if alive else "",
        "nodeManagerPort": 46725 if alive else 0,
        "nodeManagerHostname": node.hostname if alive else "",
        "metricsExportPort": node.metrics_port if alive else 0,
        **({"dashboardAgentListenPort": -1} if node.agent_unbound else {}),
        "resourcesTotal": {camel(name): total for name, total in node.totals().items() if alive},
        "nodeName": node.ip if alive else "",
        "startTimeMs": str(world.ms(node.born) if alive else 0),
        "endTimeMs": "0" if alive else str(world.ms(node.died)),
        "labels": {"ray.io/node-id": node.id} if alive else {},
        "state": "ALIVE" if alive else "DEAD",
        "instanceId": "",
        "nodeTypeName": "",
        "instanceTypeName": "",
        "isHeadNode": node.head and alive,
        "stateMessage": None if alive else ": ".join(node.death[1:]),
    }
    if not alive:
        return dict(raylet, deathInfo={"reason": node.death[0], "reasonMessage": node.death[2]})
    stats = [_camel_stats(worker, node) for worker in node.running(t)]
    store = {"objectStoreBytesAvail": str(node.store_bytes), "objectStoreBytesUsed": str(used)}
    return dict(raylet, coreWorkersStats=stats, numWorkers=len(stats), storeStats=store)


def _agent(world: World, node: Node, padded: bool) -> Json:
    started = world.epoch + node.born
    return hardware.process(443, "ray::DashboardAgent", started, 1.6, 1.3e8, 1055 if padded else 0)


class Summary:
    """/nodes?view=summary. Most of a node's bytes rarely change, so those are encoded once."""

    def __init__(self, world: World, padded: bool) -> None:
        self._world, self._padded = world, padded
        self._fixed: Dict[str, Tuple[object, str]] = {}

    def encode(self, t: float, drift_s: float) -> bytes:
        world = self._world
        nodes = [node for node in world.nodes if node.born <= t]
        self._fixed = {node.id: self._fixed[node.id] for node in nodes if node.id in self._fixed}
        held = reservations(world, t)
        usage = {n.id: "\n".join(usage_lines([n], held, t)) for n in nodes if t < n.died}
        frame = answer("Node summary fetched.", {"summary": [], "nodeLogicalResources": usage})
        before, after = json.dumps(frame).split("[]", 1)
        rows = ", ".join(self._node(node, t, drift_s) for node in nodes)
        return f"{before}[{rows}]{after}".encode()

    def _node(self, node: Node, t: float, drift_s: float) -> str:
        world = self._world
        if t >= node.died + PURGED_AFTER_S:
            return json.dumps({"raylet": _raylet(world, node, t)})
        readings = hardware.readings(world, node, t)
        readings["now"] += drift_s
        changing = json.dumps(readings)
        version = (t < node.died, node.store_share, [each.id for each in node.running(t)])
        if self._fixed.get(node.id, (None,))[0] != version:
            fixed = {"raylet": _raylet(world, node, t), "agent": _agent(world, node, self._padded)}
            missing = PADDED_NODE_BYTES - len(changing) - len(json.dumps(fixed))
            flags = ["--option=" + "x" * 150] * (missing // 163 if self._padded else 0)
            encoded = json.dumps({**fixed, "cmdline": ["raylet", *flags]})
            self._fixed[node.id] = (version, encoded[1:])
        return f"{changing[:-1]}, {self._fixed[node.id][1]}"


def node_detail(world: World, node_id: str, t: float, padded: bool) -> Json:
    node = next((each for each in world.nodes if each.id == node_id), None)
    detail: Json = {"raylet": {"stateMessage": None}, "tpus": [], "actors": {}, "workers": []}
    if node:
        detail.update(hardware.readings(world, node, t), raylet=_raylet(world, node, t))
        detail["raylet"].pop("coreWorkersStats", None)
        detail.update(agent=_agent(world, node, padded), cmdline=["raylet"])
        for worker in node.running(t):
            if worker.class_name:
                detail["actors"][worker.id] = _logical_actor(world, worker, t, padded)
            if not world.windows:
                row = hardware.worker_process(world, worker, t, padded)
                row.update(language="PYTHON", jobId=worker.job.id)
                detail["workers"].append(dict(row, coreWorkerStats=[_camel_stats(worker, node)]))
    return answer("Node details fetched.", {"detail": detail})


def _logical_actor(world: World, actor: Worker, t: float, padded: bool) -> Json:
    state = actor.state(t)
    node = actor.node if actor.born <= t else None
    last_start = max([actor.born] + [at for at in actor.restarts if at <= t])
    ended = world.ms(actor.died) if state == "DEAD" else 0
    row: Json = {
        "actorId": actor.id,
        "jobId": actor.job.id,
        "address": {
            "nodeId": node.id if node else NO_NODE,
            "ipAddress": node.ip if node else "",
            "port": 20000 + actor.number % 9000 if node else 0,
            "workerId": actor.worker_id if node else NO_NODE,
        },
        "name": actor.name,
        "className": actor.class_name,
        "actorClass": actor.class_name,
        "state": state,
        "numRestarts": str(actor.restarted(t)),
        "timestamp": float(ended or (world.ms(last_start) if node else 0)),
        "pid": actor.pid if node else 0,
        "startTime": world.ms(actor.born) if node else 0,
        "endTime": ended,
        "reprName": "",
        "labelSelector": {},
        "exitDetail": actor.death.text if ended else "-",
        "requiredResources": {} if ended else actor.wants,
        "gpus": [],
        "npus": [],
        "tpus": [],
        "processStats": None,
        "mem": [],
    }
    if actor.bundle:
        row["placementGroupId"] = actor.bundle[0].id
    if node and state == "ALIVE":
        row.update(_core_stats(actor, node))
        if not world.windows:
            host = hardware.readings(world, node, t)
            row.update(
                processStats=hardware.worker_process(world, actor, t, padded), mem=host["mem"]
            )
            for kind in ("gpus", "npus"):
                row[kind] = [
                    device
                    for device in host[kind]
                    if any(each["pid"] == actor.pid for each in device["processesPids"])
                ]
    return row


def logical_actors(world: World, ids: Optional[List[str]], t: float, padded: bool) -> Json:
    asked = world.actors(t) if ids is None else filter(None, map(world.workers.get, ids))
    known = {actor.id: actor for actor in asked if actor.class_name and actor.asked <= t}
    rows = {
        key: _logical_actor(world, known[key], t, padded) if key in known else None
        for key in (known if ids is None else ids)
    }
    return answer("All actors fetched.", {"actors": rows})
