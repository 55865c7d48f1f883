"""The dashboard's two lists of nodes, cut down to what raytop keeps."""

import re
from typing import Any, Dict, List, NamedTuple, Optional, Tuple

from raytop.model import ALIVE, DEAD, MIB, Disk, Gpu, Node, Process, Usage
from raytop.sources.fields import (
    amounts,
    common_identifier,
    common_string,
    identifier,
    integer,
    moment,
    number,
    numbers,
    record,
    records,
    string,
)
from raytop.text import clean

ACCELERATORS = ("GPU", "TPU", "NPU")
_GROUPED = ("Group", "_group_")
_MOST_DEVICES = 1024
_EXPECTED_DEATHS = ("EXPECTED_TERMINATION", "AUTOSCALER_DRAIN_IDLE")
_USAGE_LINE = re.compile(r"^ ?([\d.e+-]+)([KMGT]iB|B)?/([\d.e+-]+)([KMGT]iB|B)? (\S+)", re.M)
_BYTES = {"": 1, "B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}
_CAMEL_CASED = {"objectStoreMemory": "object_store_memory"}


class Worker(NamedTuple):
    """A process that holds accelerators."""

    id: Optional[str]  # its actor's, or for a task Ray's id of the worker
    actor_id: Optional[str]
    job_id: Optional[str]
    pid: Optional[int]
    ip: Optional[str]
    kind: str
    shares: Dict[int, float]  # by slot
    in_group: bool


class NodeReport(NamedTuple):
    node: Node  # its times are on the head's clock
    reported_at: Optional[float]  # on the node's clock
    metrics_port: Optional[int]
    session: Optional[str]
    workers: Tuple[Worker, ...]  # old Ray lists them under the wrong node


class Summary(NamedTuple):
    reports: Tuple[NodeReport, ...]
    usage: Dict[str, Dict[str, Usage]]  # by node id
    ages_s: Dict[str, float]  # of each node's readings, when the reply came
    skew_s: float  # the head's clock less ours
    session: Optional[str]
    skipped: int


def node_report(entry: Any) -> Optional[NodeReport]:
    raylet = record(entry, "raylet")
    node_id = identifier(raylet.get("nodeId"))
    if not node_id:
        return None
    ip = string(raylet.get("nodeManagerAddress")) or string(entry.get("ip"))
    hostname = string(entry.get("hostname")) or string(raylet.get("nodeManagerHostname"))
    death = record(raylet, "deathInfo")
    reason = string(death.get("reason")) or ""
    totals = amounts(raylet.get("resourcesTotal"))
    dead = raylet.get("state") == DEAD
    node = Node(
        id=node_id,
        hostname=hostname or "",
        ip=ip,
        state=DEAD if dead else ALIVE,
        head=raylet.get("isHeadNode") is True,
        node_type=string(raylet.get("nodeTypeName")),
        start_time=moment(raylet.get("startTimeMs")),
        end_time=moment(raylet.get("endTimeMs")),
        state_message=string(raylet.get("stateMessage"))
        or reason.lower().replace("_", " ")
        or None,
        expected_death=reason in _EXPECTED_DEATHS,
        resources={_CAMEL_CASED.get(name, name): Usage(None, totals[name]) for name in totals},
        # A dead node keeps its last readings, which would look like idle GPUs.
        **({} if dead else _readings(entry, raylet)),
    )
    session = re.search(r"session_[\d_-]+", string(raylet.get("rayletSocketName")) or "")
    workers = map(_worker, records(raylet.get("coreWorkersStats")))
    return NodeReport(
        node,
        None if dead else number(entry.get("now")),
        integer(raylet.get("metricsExportPort")),
        session.group() if session else None,
        tuple(worker for worker in workers if worker),
    )


def _readings(entry: Dict[str, Any], raylet: Dict[str, Any]) -> Dict[str, Any]:
    total, available, _, used = numbers(entry.get("mem"), 4)
    if used is None and total is not None and available is not None:
        used = total - available
    sent, received = numbers(entry.get("network"), 2)
    sending, receiving = numbers(entry.get("networkSpeed"), 2)
    reading, writing, reads, writes = numbers(entry.get("diskIoSpeed"), 4)
    stored = integer(raylet.get("objectStoreUsedMemory"))
    room = integer(raylet.get("objectStoreAvailableMemory"))
    # Before a node's first statistics Ray gives 0 of 0.
    store_bytes = stored + room or None if stored is not None and room is not None else None
    disks = record(entry, "disk")
    devices = [
        *map(_gpu, records(entry.get("gpus"))),
        *map(_tpu, records(entry.get("tpus"))),
        *map(_npu, records(entry.get("npus"))),
    ]
    return {
        "cpu_percent": number(entry.get("cpu")),
        "cpu_count": numbers(entry.get("cpus"), 1)[0],
        "mem_used_bytes": integer(used),
        "mem_total_bytes": integer(total),
        "mem_available_bytes": integer(available),
        "mem_shared_bytes": integer(entry.get("shm")),
        "object_store_used_bytes": stored if store_bytes else None,
        "object_store_total_bytes": store_bytes,
        "net_rx_bytes_per_s": receiving,
        "net_tx_bytes_per_s": sending,
        "net_rx_bytes": integer(received),
        "net_tx_bytes": integer(sent),
        "disk_read_bytes_per_s": reading,
        "disk_write_bytes_per_s": writing,
        "disk_reads_per_s": reads,
        "disk_writes_per_s": writes,
        "disks": tuple(_disk(mount, record(disks, mount)) for mount in list(disks)[:16]),
        "gpus": tuple(device for device in devices[:_MOST_DEVICES] if device),
    }


def _disk(mount: str, space: Dict[str, Any]) -> Disk:
    return Disk(clean(mount), *(integer(space.get(part)) for part in ("used", "free", "total")))


def _gpu(entry: Dict[str, Any]) -> Optional[Gpu]:
    get = entry.get
    index, uuid, total = (
        integer(get("index")),
        string(get("uuid")),
        integer(get("memoryTotal"), MIB),
    )
    if index is None:
        return None
    milliwatts = number(get("powerMw"))
    return Gpu(
        index,
        common_string(get("name")),
        number(get("utilizationGpu")),
        integer(get("memoryUsed"), MIB) if total else None,
        total or None,
        number(get("powerDraw")) if milliwatts is None else milliwatts / 1000,
        number(get("enforcedPowerLimit")),
        number(get("temperatureC", get("temperatureGpu"))),
        uuid,
        _processes(get("processesPids", get("processes")), "gpuMemoryUsage", MIB),
        "MIG" if uuid and uuid.startswith("MIG") else "GPU",
    )


def _tpu(entry: Dict[str, Any]) -> Optional[Gpu]:
    util = number(entry.get("tensorcoreUtilization")) or number(entry.get("dutyCycle"))
    return _other_device(entry, "TPU", string(entry.get("tpuType")), util)


def _npu(entry: Dict[str, Any]) -> Optional[Gpu]:
    return _other_device(entry, "NPU", None, number(entry.get("utilizationAicore")))


def _other_device(
    entry: Dict[str, Any], kind: str, name: Optional[str], util: Optional[float]
) -> Optional[Gpu]:
    index, total = integer(entry.get("index")), integer(entry.get("memoryTotal"))
    milliwatts = number(entry.get("powerMw"))
    if index is None:
        return None
    return Gpu(
        index,
        name or string(entry.get("name")),
        util,
        integer(entry.get("memoryUsed")) if total else None,
        total or None,
        None if milliwatts is None else milliwatts / 1000,
        temperature_c=number(entry.get("temperatureC")),
        processes=_processes(entry.get("processesPids"), "npuMemoryUsage", 1),
        kind=kind,
    )


def _processes(listed: Any, memory_key: str, unit: int) -> Optional[Tuple[Process, ...]]:
    if type(listed) is not list:
        return None
    processes = []
    for entry in listed:
        pid = integer(entry.get("pid")) if type(entry) is dict else None
        if pid and "command" in entry:
            user, command = string(entry.get("username")), string(entry["command"])
            processes.append(Process(pid, integer(entry.get(memory_key), unit), user, command))
        elif pid:
            processes.append(Process(pid, integer(entry.get(memory_key), unit)))
    return tuple(processes)


def _worker(stats: Dict[str, Any]) -> Optional[Worker]:
    get = stats.get
    held = record(get("usedResources"))
    # A worker in a placement group lists each slot under two names, so one is enough.
    for name in held:
        if name.startswith(ACCELERATORS) and (len(name) == 3 or name.startswith(_GROUPED, 3)):
            break
    else:
        return None
    shares = {}
    for slot in records(record(held[name]).get("resourceSlots")):
        index, share = integer(slot.get("slot", 0)), number(slot.get("allocation"))
        if index is not None and share:
            shares[index] = share
    actor_id = identifier(get("actorId"))
    return Worker(
        actor_id or identifier(get("workerId")),
        actor_id,
        common_identifier(get("jobId")),
        integer(get("pid")),
        common_string(get("ipAddress")),
        name[:3],
        shares,
        len(name) > 3,
    )


def usage_lines(lines: Any) -> Dict[str, Usage]:
    """Reads `4.0/8.0 GPU (...)`: the one form that has true names under both autoscalers."""
    usage = {}
    for used, used_unit, total, total_unit, name in _USAGE_LINE.findall(
        lines if type(lines) is str else ""
    ):
        taken, whole = number(used), number(total)
        if taken is not None and whole is not None:
            usage[clean(name)] = Usage(taken * _BYTES[used_unit], whole * _BYTES[total_unit])
    return usage


def listed_node(row: Any) -> Optional[Node]:
    """A row of the state API, which keeps a purged node's address and true resource names."""
    get = record(row).get
    node_id, message = identifier(get("node_id")), string(get("state_message"))
    if not node_id:
        return None
    totals = amounts(get("resources_total"))
    return Node(
        id=node_id,
        hostname="",
        ip=string(get("node_ip")),
        state=DEAD if get("state") == DEAD else ALIVE,
        head=get("is_head_node") is True,
        start_time=moment(get("start_time_ms")),
        end_time=moment(get("end_time_ms")),
        state_message=message,
        expected_death=(message or "").startswith(("Expected", "Terminated due to idle")),
        resources={name: Usage(None, total) for name, total in totals.items()},
    )


def reading_ages(
    reports: List[NodeReport], head_time: float, last: Optional[Summary], since_last_s: float
) -> Dict[str, float]:
    """By the head's clock; but a reading that changed is new, whatever its node's clock says."""
    before = {report.node.id: report.reported_at for report in last.reports} if last else {}
    ages = {}
    for report in reports:
        node_id, reported_at = report.node.id, report.reported_at
        if reported_at is None:
            continue
        ages[node_id] = max(head_time - reported_at, 0.0)
        if last and before.get(node_id) == reported_at:
            ages[node_id] = last.ages_s[node_id] + since_last_s
        elif before.get(node_id) is not None:
            ages[node_id] = min(ages[node_id], since_last_s + 5.0)
    return ages
