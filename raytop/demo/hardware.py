"""A node's readings, as its agent reports them. The summary and the metrics both read these."""

from typing import Any, Dict, List

from raytop.demo.loads import CARD_MIB, IDLE_WATTS, wobble
from raytop.demo.world import GIB, UPTIME_S, Node, Worker, World

Json = Dict[str, Any]
MIB = 1 << 20
DISK_BYTES = 3500 * GIB
SLICES_PER_CARD = 3


def reported_at(node: Node, t: float) -> float:
    """A dead node keeps its last readings, as in Ray."""
    return min(t, node.died - 5, node.frozen)


def cards(node: Node, t: float) -> List[Json]:
    """Every device in the shape of an NVIDIA GPU."""
    utils, watts = [0.0] * node.devices, [IDLE_WATTS] * node.devices
    processes: List[List[Json]] = [[] for _ in utils]
    for worker in node.running(t):
        if worker.load and worker.device is not None:
            draw = worker.load(t, worker.number)
            utils[worker.device] += draw.util
            watts[worker.device] += draw.watts - IDLE_WATTS
            processes[worker.device].append(_process(worker.gpu_pid, int(draw.mib)))
    for device, (pid, mib) in node.strays.items():
        processes[device].append(_process(pid, mib))
    found = []
    for device, util in enumerate(utils):
        blind = device in node.blind
        found.append(
            {
                "index": device,
                "name": "NVIDIA H100 80GB HBM3",
                "uuid": f"GPU-{node.id[:8]}-0000-4000-8000-{device:012}",
                "utilizationGpu": -1 if blind else min(round(util), 100),
                "memoryUsed": sum(each["gpuMemoryUsage"] for each in processes[device]) or 328,
                "memoryTotal": CARD_MIB,
                "processesPids": processes[device],
                "powerMw": int(watts[device]) * 1000 if node.reads_power and not blind else None,
                "temperatureC": None if blind else 27 + int(watts[device] / 15) + device % 3,
            }
        )
    return found


def _process(pid: int, mib: int) -> Json:
    return {"pid": pid, "gpuMemoryUsage": mib, "gpuUtilization": None}


def _slice(card: Json) -> Json:
    parent, part = divmod(card["index"], SLICES_PER_CARD)
    return dict(
        card,
        index=parent * 1000 + part,
        name=card["name"] + " MIG 2g.20gb",
        uuid="MIG" + card["uuid"][3:],
        utilizationGpu=-1,
        memoryTotal=20096,
        powerMw=None,
        temperatureC=None,
    )


def _tpu(card: Json) -> Json:
    return {
        "index": card["index"],
        "name": f"1957404521743012{card['index']}-{card['index']}",
        "tpuType": "tpu-v6e-slice",
        "tpuTopology": "2x2",
        "tensorcoreUtilization": float(card["utilizationGpu"]),
        "hbmUtilization": card["utilizationGpu"] / 2,
        "dutyCycle": min(card["utilizationGpu"] * 1.2, 100.0),
        "memoryUsed": card["memoryUsed"] * MIB,
        "memoryTotal": 32 * GIB,
    }


def _npu(card: Json) -> Json:
    return {
        "index": card["index"],
        "cardId": card["index"],
        "deviceId": 0,
        "physicalId": card["index"],
        "name": "Ascend910B3",
        "utilizationAicore": card["utilizationGpu"],
        "memoryUsed": card["memoryUsed"] * MIB,
        "memoryTotal": 64 * GIB,
        "healthStatus": 0,
        "powerMw": card["powerMw"] // 2,
        "temperatureC": card["temperatureC"],
        "processesPids": [
            {"pid": each["pid"], "npuMemoryUsage": each["gpuMemoryUsage"] * MIB}
            for each in card["processesPids"]
        ],
    }


def readings(world: World, node: Node, t: float) -> Json:
    t = reported_at(node, t)
    devices = cards(node, t)
    busy = sum(max(card["utilizationGpu"], 0) for card in devices) / 800
    noise = wobble(t, node.slot)
    mem_share = node.mem_share or 0.12 + 0.03 * min(len(node.workers), 15) + 0.005 * noise
    mem_share += sum(worker.hoard(t) for worker in node.hoarders) / node.mem_bytes
    total, used = node.mem_bytes, int(node.mem_bytes * mem_share)
    filled = int(DISK_BYTES * node.disk_share)
    disk = {"total": DISK_BYTES, "used": filled, "free": DISK_BYTES - filled}
    speed = 2e7 + 1.6e9 * busy * (1 + 0.3 * noise)
    disk_speed = [speed / 9, speed / 30, speed / 1e6, speed / 4e6]
    age_s = t + UPTIME_S
    cpu = round(9 + 42 * busy + 5 * noise, 1)
    return {
        "now": world.epoch + t,
        "hostname": node.hostname,
        "ip": node.ip,
        "cpu": cpu,
        "cpus": [node.cpus, node.cpus // 2],
        "mem": [total, total - used, round(100 * mem_share, 1), used],
        "hostMem": [used, total],
        "cgroupMem": None,
        "shm": int(node.store_bytes * node.store_share),
        "bootTime": world.epoch - UPTIME_S - 600.0,
        "loadAvg": [[cpu * node.cpus / 100] * 3, [round(cpu / 100, 2)] * 3],
        "disk": {mount: dict(disk, percent=100 * node.disk_share) for mount in ("/", "/tmp/ray")},
        "diskIo": [int(age_s * rate) for rate in (1e8, 3e7, 900, 220)],
        "diskIoSpeed": disk_speed,
        "gpus": devices
        if node.kind == "GPU"
        else [_slice(c) for c in devices if node.kind == "MIG"],
        "npus": [_npu(card) for card in devices] if node.kind == "NPU" else [],
        "tpus": [_tpu(card) for card in devices] if node.kind == "TPU" else [],
        "network": [int(age_s * 8e8), int(age_s * 9e8)],
        "networkSpeed": [speed * 0.9, speed],
        "gcs": None,
    }


def process(pid: int, title: str, started: float, cpu: float, rss: float, padding: int) -> Json:
    """Ray's process titles overwrite the environment, which then reads as empty arguments."""
    return {
        "pid": pid,
        "createTime": started,
        "cpuPercent": cpu,
        "cpuTimes": {"user": 2.5, "system": 0.6, "childrenUser": 0.0, "childrenSystem": 0.0},
        "cmdline": [title] + [""] * padding,
        "memoryInfo": {"rss": rss, "vms": rss * 9, "pfaults": None, "pageins": None},
        "memoryFullInfo": None,
        "numFds": 43,
        "gpuMemoryUsage": None,
        "gpuUtilization": None,
        "npuMemoryUsage": None,
    }


def worker_process(world: World, worker: Worker, t: float, padded: bool) -> Json:
    draw = worker.load(t, worker.number) if worker.load else None
    level = draw.util * 1.4 + 4 if draw else 60 if worker.method else 0.8
    cpu = round(level * (1 + 0.2 * wobble(t, worker.number)), 1)
    rss = float((9000 if draw else 240) * MIB + worker.number % 50 * 4 * MIB) + worker.hoard(t)
    title = "ray::" + ".".join(filter(None, (worker.class_name, worker.method)))
    stats = process(worker.pid, title, world.epoch + worker.born, cpu, rss, 855 if padded else 0)
    seen = draw.mib if draw and worker.gpu_pid == worker.pid else 0
    return dict(stats, gpuMemoryUsage=int(seen), gpuUtilization=0, npuMemoryUsage=0)
