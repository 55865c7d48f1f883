"""Works out rates and health from two samples of a machine's RDMA counters."""

import functools
from typing import Dict, Optional, Tuple

from raytop.model import RdmaPort, RdmaUser
from raytop.sources.hosts import rdma
from raytop.sources.hosts.samples import PortCounters, Ports, Users

SHORTEST_SPAN_S = 0.001  # between two samples that give a rate
_FAULTS = frozenset(rdma.FAULTS)
_FULL = frozenset(rdma.MAXIMUM.items())
_BYTE_COUNTERS = frozenset(name for name, _ in rdma.TX_BYTES)


def ports(
    now: Ports, before: Optional[Ports], users: Optional[Users], users_note: Optional[str]
) -> Tuple[RdmaPort, ...]:
    earlier = {(port.device, port.port): port for port in before or ()}
    return tuple(
        _port(port, earlier.get((port.device, port.port)), _users(port, users), users_note)
        for port in now
    )


def without_readings(now: Ports, note: str) -> Tuple[RdmaPort, ...]:
    return tuple(RdmaPort(p.device, p.port, link_layer=p.link_layer, note=note) for p in now)


def _users(port: PortCounters, users: Optional[Users]) -> Optional[Tuple[RdmaUser, ...]]:
    if users is None:
        return None
    own, anywhere = users.get((port.device, port.port), ()), users.get((port.device, 0), ())
    if not anywhere:
        return own
    # A queue pair has no port until it is set up, so a process may be in both lists.
    pids = {user.pid for user in own}
    return own + tuple(user for user in anywhere if user.pid not in pids)


@functools.lru_cache(64)
def _plan(names: Tuple[str, ...]) -> Tuple[Tuple[Tuple[str, ...], int], ...]:
    """For each rate of RdmaPort, in order: which of these counters add up to it, and a factor."""
    firsts = [
        next((((name,), factor) for name, factor in choices if name in names), ((), 1))
        for choices in (rdma.RX_BYTES, rdma.TX_BYTES, rdma.RX_PACKETS, rdma.TX_PACKETS)
    ]
    sums = [
        (tuple(name for name in parts if name in names), 1)
        for parts in (rdma.DROPS, rdma.READS, rdma.WRITES, rdma.RETRANSMITS)
    ]
    return (*firsts, *sums)


def _port(
    port: PortCounters,
    before: Optional[PortCounters],
    users: Optional[Tuple[RdmaUser, ...]],
    users_note: Optional[str],
) -> RdmaPort:
    counters = port.counters
    span_s = port.time_s - before.time_s if before else 0.0
    earlier = before.counters if before and span_s >= SHORTEST_SPAN_S else {}
    rises = {name: value - earlier[name] for name, value in counters.items() if name in earlier}
    faults = {name: value for name, value in counters.items() if value and name in _FAULTS}
    fault_rises = {name: rises[name] for name in faults if rises.get(name, 0) > 0}
    notes = []
    stuck = [
        name for name, _ in _FULL.intersection(counters.items()) if name + "_64" not in counters
    ]
    if stuck:
        notes.append(f"stuck at the maximum: {', '.join(sorted(stuck))}")
    if rises and min(rises.values()) < 0:
        notes.append("a counter was reset or wrapped")
    if notes:
        rises = {name: rise for name, rise in rises.items() if rise >= 0 and name not in stuck}
    if _BYTE_COUNTERS.isdisjoint(counters):
        notes.append("no byte counters")
    rx, tx, rx_packets, tx_packets, drops, reads, writes, retransmits = [
        _rate(rises, names, factor, span_s) for names, factor in _plan(tuple(counters))
    ]
    return RdmaPort(
        device=port.device,
        port=port.port,
        state=port.state,
        link_layer=port.link_layer,
        rate_bytes_per_s=None if port.state == "DOWN" else port.rate_bytes_per_s,  # a placeholder
        rx_bytes_per_s=rx,
        tx_bytes_per_s=tx,
        rx_packets_per_s=rx_packets,
        tx_packets_per_s=tx_packets,
        drops_per_s=drops,
        reads_per_s=reads,
        writes_per_s=writes,
        retransmits_per_s=retransmits,
        health_events=faults,
        health_rises=fault_rises,
        users=users,
        note="; ".join([*notes, users_note] if users_note else notes) or None,
    )


def _rate(
    rises: Dict[str, float], names: Tuple[str, ...], factor: int, span_s: float
) -> Optional[float]:
    total = 0.0
    for name in names:
        if name not in rises:
            return None
        total += rises[name]
    return round(total * factor / span_s * 100) / 100 if names else None
