"""A node's Prometheus text."""

import zlib
from typing import Dict, Iterator, List

from raytop.demo import hardware, libraries
from raytop.demo.hardware import MIB, Json
from raytop.demo.libraries import Series
from raytop.demo.world import RAY_VERSION, Node, World

PADDED_SCRAPE_LINES = 290  # of series that raytop does not want: about 130 KB a scrape in all
EXPORT_S = 10
_SCOPE = (
    'otel_scope_name="ray._private.telemetry.open_telemetry_metric_recorder",'
    'otel_scope_schema_url="",otel_scope_version=""'
)


def _host_series(host: Json, labels: str) -> Iterator[Series]:
    disk = host["disk"]["/"]
    values = {
        "cpu_utilization": host["cpu"],
        "cpu_count": host["cpus"][0],
        "mem_used": host["mem"][3],
        "mem_available": host["mem"][1],
        "mem_total": host["mem"][0],
        "mem_shared_bytes": host["shm"],
        "disk_usage": disk["used"],
        "disk_free": disk["free"],
        "disk_utilization_percentage": disk["percent"],
    }
    for key, names in (
        ("diskIo", "disk_io_read disk_io_write disk_io_read_count disk_io_write_count"),
        ("diskIoSpeed", "disk_io_read_speed disk_io_write_speed disk_read_iops disk_write_iops"),
        ("network", "network_sent network_received"),
        ("networkSpeed", "network_send_speed network_receive_speed"),
    ):
        values.update(zip(names.split(), host[key]))
    return ((f"node_{name}", labels, value) for name, value in values.items())


def _device_series(host: Json, labels: str) -> Iterator[Series]:
    for gpu in host["gpus"]:
        own = f'GpuDeviceName="{gpu["name"]}",GpuIndex="{gpu["index"]}",GpuUuid="{gpu["uuid"]}",'
        own += labels
        util = gpu["utilizationGpu"]
        yield "node_gpus_available", own, 1
        yield "node_gpus_utilization", own, None if util < 0 else util
        yield "node_gram_used", own, gpu["memoryUsed"]
        yield "node_gram_available", own, gpu["memoryTotal"] - gpu["memoryUsed"]
        yield "node_gpu_power_milliwatts", own, gpu["powerMw"]
        yield "node_gpu_temperature_celsius", own, gpu["temperatureC"]
    for npu in host["npus"]:
        own = f'NpuDeviceName="{npu["name"]}",NpuIndex="{npu["index"]}",{labels}'
        yield "node_npus_utilization", own, npu["utilizationAicore"]
        yield "node_npu_hbm_used", own, npu["memoryUsed"] // MIB
        yield "node_npu_hbm_available", own, (npu["memoryTotal"] - npu["memoryUsed"]) // MIB
    for tpu in host["tpus"]:
        own = f'TpuDeviceName="{tpu["name"]}",TpuIndex="{tpu["index"]}",{labels}'
        yield "tpu_tensorcore_utilization", own, tpu["tensorcoreUtilization"]
        yield "tpu_memory_used", own, tpu["memoryUsed"]
        yield "tpu_memory_total", own, tpu["memoryTotal"]


def _train_series(world: World, node: Node, t: float, of_worker: str) -> Iterator[Series]:
    exported = t // EXPORT_S * EXPORT_S
    for run in world.runs:
        controller = run.controller
        labels = f'{of_worker},ray_train_run_id="{controller.worker_id[:32]}"'
        labels += f',ray_train_run_name="{run.name}"'
        if controller.node is node and controller.state(t) == "ALIVE":
            own = labels % controller.worker_id
            for state in ("INITIALIZING", "SCHEDULING", "RUNNING"):
                marked = f'{own},ray_train_controller_state="{state}"'
                yield "train_controller_state", marked, state == "RUNNING"
            yield "train_worker_group_start_total_time_s", own, 14.2
            yield "train_worker_group_shutdown_total_time_s", own, 0.0
        for rank, (worker, share) in enumerate(run.ranks):
            if worker.node is node and worker.state(t) == "ALIVE":
                own = labels % worker.worker_id
                own += f',ray_train_worker_actor_id="{worker.id}"'
                own += f',ray_train_worker_world_rank="{rank}"'
                age_s = max(exported - worker.born, 0)
                yield "train_report_total_blocked_time_s", own, age_s * share
                yield "train_checkpoint_sync_total_time_s", own, age_s * (share - 0.015)
                yield "train_checkpoint_transfer_total_time_s", own, age_s * 0.012


def _text(series: List[Series]) -> bytes:
    families: Dict[str, List[str]] = {}
    for name, labels, value in series:
        if isinstance(value, (int, float)):
            families.setdefault(name, []).append(f"ray_{name}{{{labels}}} {float(value)}\n")
    return "".join(
        f"# HELP ray_{name} Simulated.\n# TYPE ray_{name} gauge\n{''.join(lines)}"
        for name, lines in families.items()
    ).encode()


class Scrapes:
    """Every scrape opens with the same unwanted series, which are compressed only once."""

    def __init__(self, world: World, padded: bool) -> None:
        self._world = world
        self._common = f'SessionName="{world.session}",Version="{RAY_VERSION}"'
        labels = (
            'Component="raylet",Method="NodeManagerService.grpc_server.Call%d",'
            f'NodeAddress="127.0.0.1",{self._common},WorkerId="",le="%d.0",{_SCOPE}'
        )
        name = "grpc_server_req_process_time_ms_bucket"
        count = PADDED_SCRAPE_LINES if padded else 6
        self._opening = _text(
            [(name, labels % (n // 6, 10 ** (n % 6)), n * n % 977) for n in range(count)]
        )
        self._packer = zlib.compressobj(1, zlib.DEFLATED, 31)
        self._packed = self._packer.compress(self._opening)

    def encode(self, node: Node, t: float, gzip: bool) -> bytes:
        host = hardware.readings(self._world, node, t)
        kind = 'IsHeadNode="true",RayNodeType="head"'
        kind = kind if node.head else 'IsHeadNode="false",RayNodeType="worker"'
        labels = f'{kind},{self._common},ip="{node.ip}",{_SCOPE}'
        of_worker = f'Component="core_worker",NodeAddress="{node.ip}",{self._common}'
        of_worker += f',WorkerId="%s",{_SCOPE}'
        series = [*_host_series(host, labels), *_device_series(host, labels)]
        series += _train_series(self._world, node, t, of_worker)
        series += libraries.series(self._world, node, t, of_worker)
        body = _text(series)
        if not gzip:
            return self._opening + body
        packer = self._packer.copy()
        return self._packed + packer.compress(body) + packer.flush()
