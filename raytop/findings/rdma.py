"""RDMA ports that are down or count faults."""

from collections import Counter
from typing import Dict, Iterator, List, NamedTuple, Set, Tuple

from raytop import units
from raytop.findings.context import RuleContext, listed
from raytop.findings.rule import rule
from raytop.model import DEAD, WARNING, Finding, Node, RdmaPort

QUIET_S = 300.0  # after a fault counter's last rise, the finding goes

_UP = ("ACTIVE", "ACTIVE_DEFER")

PortName = Tuple[str, int]
Counters = Dict[str, float]


class _Burst(NamedTuple):
    """A port's faults since its last quiet spell."""

    latest_s: float
    rises: Counters


@rule(
    "rdma_link_down",
    "an RDMA port is down that was up, or is up on its peers",
    order=40,
    node_reading="rdma",
)
def rdma_link_down(context: RuleContext) -> Iterator[Finding]:
    """A port is down or gone that was up, or that is up on at least half of the other hosts.

    A port without a cable is down everywhere and always, and is no fault.
    """
    before: Dict[str, Set[PortName]] = context.memory.recall("ports", {})
    ever_up = {
        node.id: before[node.id]
        for node in context.cluster.nodes
        if node.id in before and node.state != DEAD
    }
    suspects: List[Tuple[Node, PortName, str]] = []
    up_on: "Counter[PortName]" = Counter()
    for node in context.fresh:
        if not node.rdma:
            continue
        up = {(port.device, port.port) for port in node.rdma if port.state in _UP}
        up_on.update(up)
        ever_up[node.id] = up.union(ever_up.get(node.id, ()))
        if len(up) < max(len(node.rdma), len(ever_up[node.id])):
            states = {(port.device, port.port): port.state for port in node.rdma}
            for name in sorted(ever_up[node.id].union(states) - up):
                state = states.get(name, "gone")
                if state:
                    suspects.append((node, name, state))
    context.memory.keep("ports", ever_up)
    down_on = Counter(name for _, name, _ in suspects)
    for node, name, state in suspects:
        if name in ever_up[node.id]:
            yield _about("rdma_link_down", node, name, f"is {state}; it was up")
        elif up_on[name] >= max(down_on[name] - 1, 1):
            hosts = f"{up_on[name]} of {up_on[name] + down_on[name] - 1} other hosts"
            yield _about("rdma_link_down", node, name, f"is {state}, but up on {hosts}")


@rule("rdma_errors", "an RDMA port's fault counters rose", order=180, node_reading="rdma")
def rdma_errors(context: RuleContext) -> Iterator[Finding]:
    """A fault counter rose in the last five minutes. A total, however high, is only the past."""
    now_s = context.memory.uptime_s
    before: Dict[Tuple[str, str, int], Counters] = context.memory.recall("fault totals", {})
    bursts: Dict[Tuple[str, str, int], _Burst] = {
        key: burst
        for key, burst in context.memory.recall("fault bursts", {}).items()
        if now_s - burst.latest_s <= min(QUIET_S, context.since_s)
    }
    totals = {}
    for node in context.cluster.nodes:
        fresh = node.fresh
        for port in node.rdma:
            key = (node.id, port.device, port.port)
            earlier = before.get(key, {})
            totals[key] = port.health_events if fresh else earlier
            if not fresh:
                continue
            rises = _rises(earlier, port) if port.health_rises or earlier != totals[key] else None
            if rises:
                summed = dict(bursts[key].rises) if key in bursts else {}
                summed.update((name, summed.get(name, 0) + rises[name]) for name in rises)
                bursts[key] = _Burst(now_s, summed)
            if key in bursts:
                worst = sorted(bursts[key].rises.items(), key=lambda item: (-item[1], item[0]))
                counts = [f"{name} +{units.count(rise)}" for name, rise in worst]
                yield _about("rdma_errors", node, key[1:], f"counts faults: {listed(counts, 2)}")
    context.memory.keep("fault totals", totals)
    context.memory.keep("fault bursts", bursts)


def _rises(earlier: Counters, port: RdmaPort) -> Counters:
    """One sample may be reviewed twice, or not at all, so the totals decide where they can."""
    totals = port.health_events
    rises = {name: rise for name, rise in port.health_rises.items() if name not in earlier}
    rises.update((name, totals[name] - earlier[name]) for name in totals if name in earlier)
    return {name: rise for name, rise in rises.items() if rise > 0}


def _about(kind: str, node: Node, name: PortName, text: str) -> Finding:
    subject = f"{node.hostname}:{name[0]}/{name[1]}"
    return Finding(kind, WARNING, subject, f"{subject} {text}", node_id=node.id)
