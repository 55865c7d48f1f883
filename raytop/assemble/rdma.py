"""Two samples of a machine's RDMA counters -> rates and health."""

from typing import Dict, List, Optional, Sequence, Tuple

from raytop.model import RdmaPort, RdmaUser
from raytop.sources import rdma
from raytop.sources.hostdata import PortCounters, Ports, Users

_FAULTS = frozenset(rdma.FAULTS)
_NEVER_FULL = min(rdma.MAXIMUM.values())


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
    # A queue pair has no port until it is set up, so a process may be in both lists.
    pids = {user.pid for user in own}
    return own + tuple(user for user in anywhere if user.pid not in pids)


def _port(
    port: PortCounters,
    before: Optional[PortCounters],
    users: Optional[Tuple[RdmaUser, ...]],
    users_note: Optional[str],
) -> RdmaPort:
    counters = port.counters
    span_s = port.time_s - before.time_s if before else 0.0
    earlier = before.counters if before and span_s > 0 else {}
    stuck = [
        name
        for name, value in counters.items()
        if value >= _NEVER_FULL and value == rdma.MAXIMUM.get(name) and name + "_64" not in counters
    ]
    rises = {name: value - earlier[name] for name, value in counters.items() if name in earlier}

    def rate(names: Sequence[str], factor: int = 1) -> Optional[float]:
        total = None
        for name in names:
            if name in counters:
                if name in stuck or rises.get(name, -1.0) < 0:
                    return None
                total = (total or 0.0) + rises[name]
        return None if total is None else round(total * factor / span_s, 2)

    def first(choices: Sequence[Tuple[str, int]]) -> Optional[float]:
        for name, factor in choices:
            if name in counters:
                return rate((name,), factor)
        return None

    notes: List[str] = []
    if stuck:
        notes.append(f"stuck at the maximum: {', '.join(stuck)}")
    if rises and min(rises.values()) < 0:
        notes.append("a counter was reset or wrapped")
    if not any(name in counters for name, _ in rdma.TX_BYTES):
        notes.append("no byte counters")
    faults: Dict[str, float] = {n: v for n, v in counters.items() if v and n in _FAULTS}
    return RdmaPort(
        device=port.device,
        port=port.port,
        state=port.state,
        link_layer=port.link_layer,
        rate_bytes_per_s=None if port.state == "DOWN" else port.rate_bytes_per_s,  # a placeholder
        rx_bytes_per_s=first(rdma.RX_BYTES),
        tx_bytes_per_s=first(rdma.TX_BYTES),
        rx_packets_per_s=first(rdma.RX_PACKETS),
        tx_packets_per_s=first(rdma.TX_PACKETS),
        drops_per_s=rate(rdma.DROPS),
        reads_per_s=rate(rdma.READS),
        writes_per_s=rate(rdma.WRITES),
        retransmits_per_s=rate(rdma.RETRANSMITS),
        health_events=faults,
        health_rises={name: rises[name] for name in faults if rises.get(name, 0) > 0},
        users=users,
        note="; ".join([*notes, users_note] if users_note else notes) or None,
    )
