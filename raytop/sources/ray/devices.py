"""A node's accelerators, and the workers that hold them, as the node summary lists them."""

from typing import Any, Dict, NamedTuple, Optional, Tuple

from raytop.model import MIB, Gpu, Process
from raytop.sources.ray.fields import (
    command,
    common_identifier,
    common_string,
    identifier,
    integer,
    number,
    record,
    records,
    string,
)

ACCELERATORS = ("GPU", "TPU", "NPU")
_GROUPED = ("Group", "_group_")
_MOST_DEVICES = 1024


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


Workers = Tuple[Tuple[Worker, ...], Tuple[str, ...]]


def devices(entry: Dict[str, Any]) -> Tuple[Gpu, ...]:
    found = [
        *map(_gpu, records(entry.get("gpus"))),
        *map(_tpu, records(entry.get("tpus"))),
        *map(_npu, records(entry.get("npus"))),
    ]
    return tuple(device for device in found[:_MOST_DEVICES] if device)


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
            user, line = string(entry.get("username")), command(entry["command"])
            processes.append(Process(pid, integer(entry.get(memory_key), unit), user, line))
        elif pid:
            processes.append(Process(pid, integer(entry.get(memory_key), unit)))
    return tuple(processes)


def listed_workers(listed: Any) -> Workers:
    """The workers that hold accelerators, and the job ids of the drivers."""
    workers, driver_ids = [], []
    for stats in records(listed):
        worker = _worker(stats)
        if worker:
            workers.append(worker)
        elif stats.get("workerType") == "DRIVER":
            driver_ids.append(common_identifier(stats.get("jobId")))
    return tuple(workers), tuple(filter(None, driver_ids))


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
