"""RDMA ports as sysfs describes them: which counters mean what, and who holds queue pairs."""

import functools
import re
from typing import Dict, List, Optional, Tuple

from raytop.model import Process, RdmaUser
from raytop.sources.hosts.samples import PortCounters, Ports, Users, number
from raytop.text import clean

STATES = {1: "DOWN", 2: "INIT", 3: "ARMED", 4: "ACTIVE", 5: "ACTIVE_DEFER"}

# Of these, the first that a port has counts, times its factor. InfiniBand counts data in units
# of 4 bytes, whatever the number of lanes.
RX_BYTES = (
    ("rx_bytes", 1), ("port_rcv_data_64", 4), ("port_rcv_data", 4),
    ("hw_rx_bytes_cnt", 1), ("rcvd_bytes", 1),
)  # fmt: skip
TX_BYTES = (
    ("tx_bytes", 1), ("port_xmit_data_64", 4), ("port_xmit_data", 4),
    ("hw_tx_bytes_cnt", 1), ("sent_bytes", 1),
)  # fmt: skip
RX_PACKETS = (("rx_pkts", 1), ("port_rcv_packets_64", 1), ("port_rcv_packets", 1), ("rcvd_pkts", 1))
TX_PACKETS = (
    ("tx_pkts", 1), ("port_xmit_packets_64", 1), ("port_xmit_packets", 1), ("sent_pkts", 1),
)  # fmt: skip

# Of these, all that a port has are added up.
READS = ("rx_read_requests", "rdma_read_wrs")
WRITES = ("rx_write_requests", "rdma_write_wrs")
DROPS = ("port_xmit_discards", "port_rcv_discards", "out_of_buffer", "rx_drops")
RETRANSMITS = (
    "packet_seq_err", "implied_nak_seq_err", "local_ack_timeout_err", "rnr_nak_retry_err",
    "roce_adp_retrans", "retrans_pkts", "completer_retry_err",
)  # fmt: skip

# Faults only: congestion and ordinary retries rise on a healthy fabric too.
FAULTS = (
    "link_downed", "link_error_recovery", "symbol_error", "port_rcv_errors",
    "port_rcv_remote_physical_errors", "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
    "req_cqe_error", "resp_cqe_error", "req_transport_retries_exceeded",
    "req_rnr_retries_exceeded", "rx_icrc_encapsulated",
    "rdma_read_wr_err", "rdma_write_wr_err", "retrans_timeout_events",
    "unresponsive_remote_events", "impaired_remote_conn_events",
    "retry_exceeded_err", "retry_rnr_exceeded_err", "send_err",
)  # fmt: skip

# When a queue pair is closed, as at each job's end, its pending requests complete as "flushed",
# and the driver counts them among the errors too.
FLUSHES = {"req_cqe_error": "req_cqe_flush_error", "resp_cqe_error": "resp_cqe_flush_error"}

# The files of counters/, with the widths at which they stop.
_BITS = {
    "port_rcv_data": 32, "port_xmit_data": 32, "port_rcv_packets": 32, "port_xmit_packets": 32,
    "port_xmit_discards": 16, "port_rcv_discards": 16, "symbol_error": 16, "port_rcv_errors": 16,
    "port_rcv_remote_physical_errors": 16, "link_downed": 8, "link_error_recovery": 8,
    "local_link_integrity_errors": 4, "excessive_buffer_overrun_errors": 4,
}  # fmt: skip
MAXIMUM = {name: float((1 << bits) - 1) for name, bits in _BITS.items()}

COUNTERS = (
    tuple(name for name, _ in RX_BYTES + TX_BYTES + RX_PACKETS + TX_PACKETS)
    + READS + WRITES + DROPS + RETRANSMITS + FAULTS + tuple(FLUSHES.values())
)  # fmt: skip

_PORT_LINE = re.compile(
    r"([^\t]+)\t(\d{1,4})\t(\d{1,12}(?:\.\d{1,9})?)\t((?:\w+ \d{1,20} )*)\t(.*)", re.ASCII
)


def port_files() -> List[str]:
    """Under a port's folder. Traffic comes first, so that it is read right after the clock."""
    paths = []
    for name in COUNTERS:
        folder = "counters" if name in _BITS else "hw_counters"
        paths.append(f"{'counters_ext' if name.endswith('_64') else folder}/{name}")
    # Soft-RoCE keeps link_downed among its own counters.
    return [*paths, "hw_counters/link_downed", "state", "rate", "link_layer", "../../node_type"]


def parse_ports(lines: List[str]) -> Ports:
    """Between tabs: DEVICE, PORT, the uptime, `NAME COUNT ` for each counter, and NAME=TEXT."""
    ports = []
    for row in filter(None, map(_PORT_LINE.fullmatch, lines)):
        device, port, time_s, pairs, texts = row.groups()
        words = pairs.split()
        counters = dict(zip(words[::2], map(float, words[1::2])))
        link = _link(texts, "rx_drops" in counters and "tx_bytes" in counters)
        ports.append(PortCounters(clean(device), int(port), float(time_s), *link, counters))
    return in_order(ports)


def without_flushes(ports: Ports, before: Optional[Ports]) -> Ports:
    """Takes flushed completions out of the error counters, in place."""
    earlier = {(port.device, port.port): port.counters for port in before or ()}
    for port in ports:
        counters, last = port.counters, earlier.get((port.device, port.port), {})
        for errors, flushes in FLUSHES.items():
            if errors in counters and flushes in counters:
                # Flushes are read a moment after errors, so the difference may dip for one sample.
                was_reset = counters[flushes] < last.get(flushes, 0)
                at_least = 0.0 if was_reset else min(last.get(errors, 0.0), counters[errors])
                counters[errors] = max(counters[errors] - counters[flushes], at_least)
    return ports


def in_order(ports: List[PortCounters]) -> Ports:
    """mlx5_2 before mlx5_10."""
    return tuple(sorted(ports, key=lambda port: (len(port.device), port.device, port.port)))


@functools.lru_cache(64)
def _link(cells: str, like_efa: bool) -> Tuple[Optional[str], Optional[str], Optional[float]]:
    """The state, the link layer and the rate in bytes a second."""
    texts = dict(cell.partition("=")[::2] for cell in cells.split("\t"))
    state = STATES.get(int(number(texts.get("state", "").partition(":")[0]) or 0))
    gigabits = number(texts.get("rate", "").partition(" ")[0], 1e6)
    over_ethernet = "iWARP" if "RNIC" in texts.get("node_type", "") else "RoCE"
    layers = {"Ethernet": over_ethernet, "InfiniBand": "InfiniBand"}
    layer = layers.get(texts.get("link_layer", ""), "EFA" if like_efa else None)
    return state, layer, gigabits * 1e9 / 8 if gigabits else None


def parse_users(lines: List[str], processes: Dict[int, Process]) -> Users:
    """From `qp DEVICE/PORT PID COUNT NAME`, or from `open DEVICE PID` when rdma is missing."""
    found: Dict[Tuple[str, int], Dict[int, RdmaUser]] = {}
    for line in lines:
        held = re.fullmatch(r"(?a)qp ([^/ ]+)(?:/(\d{1,4}|-))? (\d{1,9}) (\d{1,9}) ?(.*)", line)
        opened = re.fullmatch(r"(?a)open (\S+) (\d{1,9})", line)
        if held:
            device, port, pid, count, name = held.groups()
            user = RdmaUser(int(pid), int(count), command=clean(name) or None)
        elif opened:
            device, port, user = opened.group(1), None, RdmaUser(int(opened.group(2)))
        else:
            continue
        process = processes.get(user.pid)
        if process:
            user = user._replace(user=process.user, command=process.command)
        found.setdefault((clean(device), int(number(port) or 0)), {})[user.pid] = user
    return {key: tuple(users[pid] for pid in sorted(users)) for key, users in found.items()}
