"""Adds one source's readings of a machine to what is already known of it."""

from typing import Dict, Optional, Sequence, Tuple, TypeVar

from raytop.model import Gpu, Node, RdmaPort, Sources

_Record = TypeVar("_Record", Node, Gpu, RdmaPort)

# Fields that only make sense together come from one source.
_NODE_FIELDS = (
    ("cpu_percent",), ("cpu_count",),
    ("mem_used_bytes", "mem_total_bytes", "mem_available_bytes", "mem_shared_bytes"),
    ("net_rx_bytes_per_s", "net_tx_bytes_per_s"), ("net_rx_bytes", "net_tx_bytes"),
)  # fmt: skip
_GPU_READINGS = (
    ("util_percent",), ("mem_used_bytes", "mem_total_bytes"), ("power_watts",),
    ("power_limit_watts",), ("temperature_c",), ("processes",), ("throttle_reasons",),
    ("ecc_uncorrected",), ("tensor_percent",), ("pcie_rx_bytes_per_s", "pcie_tx_bytes_per_s"),
    ("nvlink_rx_bytes_per_s", "nvlink_tx_bytes_per_s"), ("pcie_width",),
)  # fmt: skip
_GPU_FAULTS = (("xid",), ("row_remap",), ("recovery_action",))  # they may explain a lost GPU
_GPU_FIELDS = (("name",), ("uuid",), *_GPU_READINGS, *_GPU_FAULTS)
_PORT_FIELDS = tuple((name,) for name in RdmaPort._fields if name != "note")
_RAY_ONLY = (
    ("object_store_used_bytes",), ("disk_read_bytes_per_s",), ("disk_write_bytes_per_s",),
    ("disk_reads_per_s",), ("disk_writes_per_s",),
)  # fmt: skip


def merge(node: Node, more: Node) -> Node:
    """Fills the gaps in `node` from `more`. What `node` knows stays, unless it is stale."""
    if not node.fresh:
        node = _cleared(node, _NODE_FIELDS + _RAY_ONLY)._replace(
            age_s=more.age_s,
            disks=(),
            gpus=tuple(_cleared(gpu, _GPU_READINGS + _GPU_FAULTS) for gpu in node.gpus),
        )
    has_readings = any(gpu.mem_used_bytes is not None for gpu in node.gpus)
    return _filled(node, more, _NODE_FIELDS)._replace(
        source=node.source if has_readings or (node.source and not more.gpus) else more.source,
        gpus=_gpus(node, more.gpus, more.source != Sources.EXPORTER),
        rdma=_ports(node.rdma, more.rdma),
    )


def with_actors(node: Node, actors: Dict[Tuple[Optional[str], Optional[int]], str]) -> Node:
    """Names the actor behind each user of an RDMA port. `actors` are by node and pid."""
    ports = (
        port._replace(
            users=tuple(user._replace(actor=actors.get((node.id, user.pid))) for user in port.users)
        )
        if port.users
        else port
        for port in node.rdma
    )
    return node._replace(rdma=tuple(ports))


def _cleared(record: _Record, groups: Sequence[Tuple[str, ...]]) -> _Record:
    return record._replace(**{name: None for group in groups for name in group})  # type: ignore


def _filled(record: _Record, more: _Record, groups: Sequence[Tuple[str, ...]]) -> _Record:
    changes = {
        name: getattr(more, name)
        for group in groups
        if getattr(record, group[0]) is None and getattr(more, group[0]) is not None
        for name in group
    }
    return record._replace(**changes) if changes else record


def _gpus(node: Node, more: Tuple[Gpu, ...], probed: bool) -> Tuple[Gpu, ...]:
    if not more:
        return node.gpus
    # A login confined to part of a node numbers its GPUs from 0, so the UUID comes first.
    by_uuid = {gpu.uuid: gpu for gpu in more if gpu.uuid}
    matched = {gpu.uuid for gpu in node.gpus} & by_uuid.keys()
    by_index = {gpu.index: gpu for gpu in more if gpu.uuid not in matched}
    same_numbers = len(more) >= sum(gpu.kind == "GPU" for gpu in node.gpus)
    gpus = []
    for gpu in node.gpus:
        other = by_uuid.get(gpu.uuid or "")
        placed = by_index.pop(gpu.index, None) if gpu.kind in ("GPU", "MIG") else None
        if other is None and placed and gpu.kind == "GPU" and same_numbers:
            # Ray and rocm-smi spell an AMD GPU's id differently; NVIDIA's are always alike.
            differ = all((each.uuid or "").startswith("GPU-") for each in (gpu, placed))
            other = None if differ else placed
        # Ray's sources only infer a loss, which a probe can refute. An exporter's series linger.
        refuted = probed and other is not None and other.mem_used_bytes is not None
        known = gpu._replace(lost=False, note=None) if gpu.lost and refuted else gpu
        gpus.append(_gpu(known, other) if other else gpu)
    if any(gpu.kind == "MIG" for gpu in gpus):
        return tuple(gpus)  # Ray lists the slices, and the probe their parents
    unlisted = [
        gpu._replace(allocation=None) if "GPU" in node.resources and not node.gpus else gpu
        for gpu in by_index.values()
    ]
    return (*gpus, *unlisted)


def _gpu(gpu: Gpu, other: Gpu) -> Gpu:
    if other.lost:
        gpu = _cleared(gpu, _GPU_READINGS)._replace(lost=True, note=other.note)
    if gpu.lost:
        return _filled(gpu, other, _GPU_FAULTS)
    gpu = _filled(gpu, other, _GPU_FIELDS)
    return gpu._replace(
        # Only a probe knows users and commands.
        processes=gpu.processes if other.processes is None else other.processes,
        note=other.note or gpu.note if gpu.util_percent is None else None,
    )


def _ports(ports: Tuple[RdmaPort, ...], more: Tuple[RdmaPort, ...]) -> Tuple[RdmaPort, ...]:
    if not ports or not more:
        return ports or more
    merged = {(port.device, port.port): port for port in ports}
    for other in more:
        port = merged.setdefault((other.device, other.port), other)
        borrows = port.tx_bytes_per_s is None and other.tx_bytes_per_s is not None
        merged[other.device, other.port] = _filled(port, other, _PORT_FIELDS)._replace(
            health_events=port.health_events or other.health_events,
            health_rises=port.health_rises if port.health_events else other.health_rises,
            note=other.note if borrows else port.note,
        )
    return tuple(merged.values())
