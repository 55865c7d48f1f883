"""Simulated InfiniBand for --demo: counters that follow each node's GPUs, read as real ones are."""

import math
import zlib
from typing import Dict, List, NamedTuple, Optional, Tuple

from raytop.model import ALIVE, Cluster, Node, RdmaPort, RdmaUser
from raytop.polling.monitor import Step
from raytop.polling.poller import Feed, State
from raytop.sources.hosts import rates
from raytop.sources.hosts.assemble import name_rdma_actors
from raytop.sources.hosts.samples import PortCounters, Ports

_LINK_BYTES_PER_S = 400e9 / 8
_PACKET_BYTES, _WRITE_BYTES, _READ_BYTES = 4096, 1 << 19, 1 << 27
_PORTS, _MOST_NODES = 4, 32  # in a large demo only one partition has InfiniBand, to stay cheap
_SAMPLE_S = 0.5


class _Fabric(NamedTuple):
    counters: Ports
    ports: Tuple[RdmaPort, ...]


def watch_demo() -> Tuple[List[Feed], List[Step]]:
    return [], [_DemoStep()]


class _DemoStep:
    def __init__(self) -> None:
        self._fabrics: Dict[str, _Fabric] = {}

    def __call__(self, cluster: Cluster, state: State, now: float) -> Cluster:
        wired = [node for node in cluster.nodes if node.state == ALIVE and node.gpus]
        fabrics = {n.id: _read(n, self._fabrics.get(n.id), now) for n in wired[:_MOST_NODES]}
        self._fabrics = fabrics
        nodes = tuple(
            node._replace(rdma=fabrics[node.id].ports) if node.id in fabrics else node
            for node in cluster.nodes
        )
        return cluster._replace(nodes=name_rdma_actors(cluster, nodes))


def _read(node: Node, last: Optional[_Fabric], now: float) -> _Fabric:
    if last and now - last.counters[0].time_s < _SAMPLE_S:
        return last
    before = (
        last.counters if last else tuple(_idle(node, place, now - 1) for place in range(_PORTS))
    )
    counters, users = [], {}
    for place, port in enumerate(before):
        gpus = node.gpus[place :: len(before)]
        utils = [gpu.util_percent or 0.0 for gpu in gpus if gpu.owners]
        counters.append(_later(port, sum(utils) / 100 / max(len(gpus), 1), now, _seed(node, place)))
        users[port.device, port.port] = tuple(
            RdmaUser(owner.pid, 16, "demo", f"ray::{owner.class_name}")
            for owner in {owner.pid: owner for gpu in gpus for owner in gpu.owners}.values()
            if owner.pid
        )
    return _Fabric(tuple(counters), rates.ports(tuple(counters), before, users, None))


def _seed(node: Node, place: int) -> int:
    return zlib.crc32(f"{node.hostname} {place}".encode())


def _idle(node: Node, place: int, time_s: float) -> PortCounters:
    # A few ports have had a fault in the past, which is no finding until the count rises.
    past = {"link_downed": float(_seed(node, place) % 7 == 0)}
    port = PortCounters(f"mlx5_{place}", 1, time_s, "ACTIVE", "InfiniBand", _LINK_BYTES_PER_S, past)
    return _later(port, 0.0, time_s, 0)


def _later(port: PortCounters, busy: float, now: float, seed: int) -> PortCounters:
    most = _LINK_BYTES_PER_S * (now - port.time_s) * busy
    sent = most * (0.72 + 0.18 * math.sin(now / 5 + seed % 3))
    received = sent * (0.97 + seed % 7 / 100)
    counters = dict(port.counters)
    for name, rise in (
        ("port_xmit_data", sent / 4),
        ("port_rcv_data", received / 4),
        ("port_xmit_packets", sent / _PACKET_BYTES),
        ("port_rcv_packets", received / _PACKET_BYTES),
        ("rx_write_requests", received / _WRITE_BYTES),
        ("rx_read_requests", received / _READ_BYTES),
        ("packet_seq_err", sent / 1e10 if seed % 5 == 0 else 0),
        ("port_xmit_discards", 0),
    ):
        counters[name] = counters.get(name, 0.0) + int(rise)
    return port._replace(time_s=now, counters=counters)
