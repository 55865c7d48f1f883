"""Turns the samples of one probe or exporter into a Node without a name."""

import re
from typing import Dict, Generic, Optional, Tuple, TypeVar

from raytop.model import UNMANAGED, Gpu, Node, RdmaPort
from raytop.sources.hosts import rates
from raytop.sources.hosts.samples import HostSample, MachineCounters, Ports

_Part = TypeVar("_Part")
_Traffic = Dict[str, Tuple[float, float]]
# Their traffic is local, or is counted again on the physical interface below them.
_VIRTUAL = re.compile(
    r"lo$|veth|docker|br|virbr|vnet|bond|team|vlan|vxlan|tun|tap|cali|cni|cilium|lxc|flannel|kube"
    r"|ovs|dummy|wg|ifb|.*\."
)


class _Span(Generic[_Part]):
    """The two samples of a rate. It starts at the last snapshot's, so that no rise is missed."""

    def __init__(self) -> None:
        self.latest: Optional[_Part] = None
        self.before: Optional[_Part] = None

    def advance(self, latest: Optional[_Part], before: Optional[_Part]) -> bool:
        if latest is self.latest:
            return False
        # No `before` means a new connection, perhaps to a machine that has restarted.
        self.before = before if before is None or self.latest is None else self.latest
        self.latest = latest
        return True


class Meter:
    def __init__(self) -> None:
        self._sample: Optional[HostSample] = None
        self._node = Node("", "")
        self._machine: _Span[MachineCounters] = _Span()
        self._ports: _Span[Ports] = _Span()

    def read(self, sample: HostSample) -> Node:
        if sample is not self._sample:
            self._machine.advance(sample.machine, sample.machine_before)
            node = _machine(self._machine.latest, self._machine.before)
            self._node = node._replace(
                source=sample.via,
                gpus=tuple(_gpu(gpu, sample) for gpu in sample.gpus or ()),
                rdma=self._rdma(sample),
                note="; ".join(filter(None, (sample.gpus_note, sample.ports_note))) or None,
            )
            self._sample = sample
        return self._node

    def _rdma(self, sample: HostSample) -> Tuple[RdmaPort, ...]:
        self._ports.advance(sample.ports, sample.ports_before)
        if sample.ports_note:
            return rates.without_readings(sample.ports or (), sample.ports_note)
        return rates.ports(sample.ports or (), self._ports.before, sample.users, sample.users_note)


def _gpu(gpu: Gpu, sample: HostSample) -> Gpu:
    """Adds what the probe asks seldom. Rates are left out while the GPU gives no readings."""
    more = dict(sample.health.get(gpu.uuid or "") or sample.health.get(gpu.index) or {})
    if gpu.recovery_action:
        more["recovery_action"] = gpu.recovery_action  # this one is newer
    if not (gpu.lost or sample.gpus_note):
        more.update(sample.links.get(gpu.index, {}))
    if not gpu.allocation:
        more["allocation"] = UNMANAGED
    return gpu._replace(**more) if more else gpu


def _machine(now: Optional[MachineCounters], before: Optional[MachineCounters]) -> Node:
    if now is None:
        return Node("", "")
    total, available = now.mem_total_bytes, now.mem_available_bytes
    traffic = _physical(now.interfaces)
    cpu_percent = rx_rate = tx_rate = None
    if before is not None and now.time_s - before.time_s >= rates.SHORTEST_SPAN_S:
        cpu_percent = _cpu_percent(now, before)
        rx_rate, tx_rate = (
            _net_rate(traffic, before.interfaces, way, now.time_s - before.time_s) for way in (0, 1)
        )
    return Node(
        id="",
        hostname="",
        cpu_percent=cpu_percent,
        cpu_count=now.cpu_count,
        mem_used_bytes=None if total is None or available is None else max(total - available, 0),
        mem_total_bytes=total,
        mem_available_bytes=available,
        mem_shared_bytes=now.mem_shared_bytes,
        net_rx_bytes_per_s=rx_rate,
        net_tx_bytes_per_s=tx_rate,
        net_rx_bytes=int(sum(rx for rx, _ in traffic.values())) if traffic else None,
        net_tx_bytes=int(sum(tx for _, tx in traffic.values())) if traffic else None,
    )


def _physical(interfaces: _Traffic) -> _Traffic:
    physical = {name: each for name, each in interfaces.items() if not _VIRTUAL.match(name)}
    return physical or {name: each for name, each in interfaces.items() if name != "lo"}


def _cpu_percent(now: MachineCounters, before: MachineCounters) -> Optional[float]:
    if now.cpu_busy is None or before.cpu_busy is None:
        return None
    busy, total = now.cpu_busy - before.cpu_busy, (now.cpu_total or 0) - (before.cpu_total or 0)
    return round(min(100 * max(busy, 0) / total, 100.0), 1) if total > 0 else None


def _net_rate(now: _Traffic, before: _Traffic, way: int, span_s: float) -> Optional[float]:
    rises = [each[way] - before[name][way] for name, each in now.items() if name in before]
    return round(sum(rises) / span_s, 1) if rises and min(rises) >= 0 else None
