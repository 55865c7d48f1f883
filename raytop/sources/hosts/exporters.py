"""What node_exporter, the EFA exporter and dcgm-exporter say of a machine."""

import re
from typing import Dict, List, Optional, Tuple

from raytop.errors import Problem
from raytop.model import MIB, Gpu, Sources
from raytop.sources.hosts import nvidia, nvidia_extras, rdma
from raytop.sources.hosts.samples import HostSample, MachineCounters, PortCounters, number, to_int
from raytop.sources.prometheus import Parser, Sample
from raytop.text import clean

_INFINIBAND, _EFA, _DCGM = "node_infiniband_", "node_amazonefa_", "DCGM_FI_"
_MACHINE = (
    "node_cpu_seconds_total", "node_time_seconds", "node_memory_MemTotal_bytes",
    "node_memory_MemAvailable_bytes", "node_memory_Shmem_bytes",
    "node_network_receive_bytes_total", "node_network_transmit_bytes_total",
)  # fmt: skip
_BLANK = 2**31 - 16  # DCGM marks a missing reading with values from here up
_BLANK_PROFILE = 2**47  # its PROF_ fields have larger marks, and a link's rate passes 2**31

# node_exporter's names, less `_total`, for the sysfs files that it renames.
_FILES = {
    "port_data_received_bytes": "port_rcv_data",
    "port_data_transmitted_bytes": "port_xmit_data",
    "legacy_data_received_bytes": "port_rcv_data_64",
    "legacy_data_transmitted_bytes": "port_xmit_data_64",
    "port_packets_received": "port_rcv_packets",
    "port_packets_transmitted": "port_xmit_packets",
    "legacy_packets_received": "port_rcv_packets_64",
    "legacy_packets_transmitted": "port_xmit_packets_64",
    "port_errors_received": "port_rcv_errors",
    "port_discards_received": "port_rcv_discards",
    "port_discards_transmitted": "port_xmit_discards",
    "port_receive_remote_physical_errors": "port_rcv_remote_physical_errors",
    "out_of_buffer_drops": "out_of_buffer",
    "packet_sequence_errors": "packet_seq_err",
    "implied_nak_seq_errors": "implied_nak_seq_err",
    "local_ack_timeout_errors": "local_ack_timeout_err",
    "rnr_nak_retry_packets_received": "rnr_nak_retry_err",
    "roce_adp_retransmits": "roce_adp_retrans",
    "req_cqes_errors": "req_cqe_error",
    "resp_cqes_errors": "resp_cqe_error",
    "req_cqes_flush_errors": "req_cqe_flush_error",
    "resp_cqes_flush_errors": "resp_cqe_flush_error",
    "rx_icrc_encapsulated_errors": "rx_icrc_encapsulated",
}


def read(body: bytes, now: float, last: Optional[HostSample]) -> HostSample:
    """Parses one scrape. `now` times the counters of an exporter that gives no clock."""
    samples = Parser((_INFINIBAND, _EFA, _DCGM, *_MACHINE)).parse(body).samples
    plain = {sample.name: number(sample.value) for sample in samples if not sample.labels}
    time_s = plain.get("node_time_seconds") or now
    machine = _machine(samples, plain, time_s)
    ports = rdma.in_order(_ports(samples, time_s))
    ports, gpus = rdma.without_flushes(ports, last.ports if last else None), _gpus(samples)
    if not (machine or ports or gpus):
        raise Problem("the exporter serves no node_exporter, EFA or DCGM metrics")
    return HostSample(
        machine=machine,
        machine_before=last.machine if last else None,
        ports=ports or None,
        ports_before=last.ports if last else None,
        gpus=gpus or None,
        via=Sources.EXPORTER,
    )


def _machine(
    samples: List[Sample], plain: Dict[str, Optional[float]], time_s: float
) -> Optional[MachineCounters]:
    busy = total = 0.0
    cpus = set()
    received, sent = {}, {}
    for name, labels, value, _ in samples:
        if name not in _MACHINE or number(value) is None:
            continue
        if name == "node_cpu_seconds_total":
            cpus.add(labels.get("cpu"))
            total += value
            busy += 0 if labels.get("mode") in ("idle", "iowait") else value
        elif name == "node_network_receive_bytes_total":
            received[labels.get("device", "")] = value
        elif name == "node_network_transmit_bytes_total":
            sent[labels.get("device", "")] = value
    memory = to_int(plain.get("node_memory_MemTotal_bytes"))
    if not (cpus or memory or received):
        return None
    return MachineCounters(
        time_s=time_s,
        cpu_busy=busy if cpus else None,
        cpu_total=total if cpus else None,
        cpu_count=len(cpus) or None,
        mem_total_bytes=memory,
        mem_available_bytes=to_int(plain.get("node_memory_MemAvailable_bytes")),
        mem_shared_bytes=to_int(plain.get("node_memory_Shmem_bytes")),
        interfaces={name: (received[name], sent[name]) for name in received.keys() & sent.keys()},
    )


def _ports(samples: List[Sample], time_s: float) -> List[PortCounters]:
    values: Dict[Tuple[str, int], Dict[str, float]] = {}
    efa = set()
    for name, labels, value, _ in samples:
        if not name.startswith((_INFINIBAND, _EFA)) or number(value) is None:
            continue
        if "device" not in labels or not re.fullmatch("[0-9]{1,4}", labels.get("port", "")):
            continue
        key = (clean(labels["device"]), int(labels["port"]))
        if name.startswith(_EFA):
            efa.add(key)
            name = name[len(_EFA) :]
        else:
            name = re.sub("_total$", "", name[len(_INFINIBAND) :])
            if "_data_" in name:
                value /= 4  # back to the file's unit: the exporter has multiplied already
        values.setdefault(key, {})[_FILES.get(name, name)] = value
    return [
        PortCounters(
            device=device,
            port=port,
            time_s=time_s,
            state=rdma.STATES.get(int(each.get("state_id", 0))),
            link_layer="EFA" if (device, port) in efa else None,
            rate_bytes_per_s=each.get("rate_bytes_per_second") or None,
            counters={name: each[name] for name in rdma.COUNTERS if name in each},
        )
        for (device, port), each in values.items()
    ]


def _gpus(samples: List[Sample]) -> Tuple[Gpu, ...]:
    labelled: Dict[int, Dict[str, str]] = {}
    # By GPU, field and MIG instance. One row may repeat for each pod or job that shares the GPU.
    values: Dict[int, Dict[str, Dict[Optional[str], float]]] = {}
    for name, labels, value, _ in samples:
        if name.startswith(_DCGM) and re.fullmatch("[0-9]{1,3}", labels.get("gpu", "")):
            index = int(labels["gpu"])
            labelled.setdefault(index, labels)
            fields = values.setdefault(index, {})
            if 0 <= value < (_BLANK_PROFILE if name.startswith(f"{_DCGM}PROF_") else _BLANK):
                fields.setdefault(name[len(_DCGM) :], {})[labels.get("GPU_I_ID")] = value
    return tuple(_gpu(index, labelled[index], values[index]) for index in sorted(values))


def _gpu(index: int, labels: Dict[str, str], fields: Dict[str, Dict[Optional[str], float]]) -> Gpu:
    def shared(*names: str) -> Optional[float]:
        return next((max(fields[name].values()) for name in names if name in fields), None)

    def summed(name: str) -> Optional[float]:
        rows = fields.get(name)
        return rows.get(None, sum(rows.values())) if rows else None

    def flag(name: str) -> Optional[bool]:
        return bool(shared(name)) if name in fields else None

    mig = any(instance is not None for rows in fields.values() for instance in rows)
    used, free, total = summed("DEV_FB_USED"), summed("DEV_FB_FREE"), summed("DEV_FB_TOTAL")
    if total is None and used is not None and free is not None:
        total = used + free + (summed("DEV_FB_RESERVED") or 0)
    util = None if mig else number(shared("DEV_GPU_UTIL"), 100)
    mask = shared("DEV_CLOCKS_EVENT_REASONS", "DEV_CLOCK_THROTTLE_REASONS")
    # Under MIG each instance has its own share of the tensor cores, so the card has no figure.
    tensor = number(fields.get("PROF_PIPE_TENSOR_ACTIVE", {}).get(None), 1)
    action = to_int(shared("DEV_GPU_RECOVERY_ACTION", "DEV_GET_GPU_RECOVERY_ACTION"))
    actions: Dict[Optional[int], str] = dict(enumerate(nvidia_extras.RECOVERY_ACTIONS))
    no_util = nvidia.MIG_NOTE if mig else "dcgm-exporter gives no utilization"
    return Gpu(
        index=index,
        name=clean(labels.get("modelName", "")) or None,
        util_percent=util,
        mem_used_bytes=to_int(used, MIB),
        mem_total_bytes=to_int(total, MIB),
        power_watts=shared("DEV_POWER_USAGE"),
        power_limit_watts=shared("DEV_ENFORCED_POWER_LIMIT", "DEV_POWER_MGMT_LIMIT") or None,
        temperature_c=shared("DEV_GPU_TEMP"),
        uuid=clean(labels.get("UUID") or labels.get("uuid", "")) or None,
        throttle_reasons=None if mask is None else nvidia.throttle_reasons(int(mask)),
        ecc_uncorrected=to_int(shared("DEV_ECC_DBE_VOL_TOTAL")),
        xid=to_int(shared("DEV_XID_ERRORS")) or None,
        note=no_util if util is None else None,
        tensor_percent=None if tensor is None else round(100 * tensor, 1),
        # These four are rates already, whatever TYPE a site has given them.
        pcie_rx_bytes_per_s=shared("PROF_PCIE_RX_BYTES"),
        pcie_tx_bytes_per_s=shared("PROF_PCIE_TX_BYTES"),
        nvlink_rx_bytes_per_s=shared("PROF_NVLINK_RX_BYTES"),
        nvlink_tx_bytes_per_s=shared("PROF_NVLINK_TX_BYTES"),
        pcie_width=to_int(shared("DEV_PCIE_LINK_WIDTH")) or None,
        row_remap=nvidia_extras.row_remap(
            flag("DEV_ROW_REMAP_PENDING"), flag("DEV_ROW_REMAP_FAILURE")
        ),
        recovery_action=actions.get(action),
    )
