"""The step that turns probes and exporters into nodes, or adds them to Ray's."""

from typing import Dict, List, Optional, Sequence, Tuple

from raytop.model import ALIVE, CONNECTING, STALE_S, UNREACHABLE, Cluster, Node, Source, Sources
from raytop.polling.poller import NOTHING, Reading, State
from raytop.sources.hosts import merge
from raytop.sources.hosts.meter import Meter
from raytop.sources.hosts.probe_answers import NO_GPU_TOOL
from raytop.sources.hosts.roster import Machine, Roster
from raytop.sources.hosts.samples import exporter_name, probe_name


class HostsStep:
    def __init__(self, roster: Roster, remote: bool, exporter_ports: Sequence[int]) -> None:
        self._roster, self._remote, self._ports = roster, remote, exporter_ports
        self._meters: Dict[str, Meter] = {}

    def __call__(self, cluster: Cluster, state: State, now: float) -> Cluster:
        nodes = {node.id: node for node in cluster.nodes}
        by_source: Dict[str, List[Tuple[Machine, Reading]]] = {}
        meters, self._meters = self._meters, {}
        for machine in self._roster.machines(state):
            answers, errors = [], []
            for source, name, reading in self._readings(machine, state):
                by_source.setdefault(source, []).append((machine, reading))
                meter = self._meters[name] = meters.get(name) or Meter()
                if reading.error:
                    errors.append(reading.error)
                elif reading.time is not None:
                    age_s = round(max(now - reading.time, 0.0), 1)
                    answers.append(meter.read(reading.value)._replace(age_s=age_s))
            for node_id in machine.node_ids:
                if node_id in nodes and nodes[node_id].state == ALIVE:
                    nodes[node_id] = _ray_node(nodes[node_id], answers, errors)
            if machine.named and not machine.node_ids:
                nodes.setdefault(machine.key, _host(machine.key, answers, errors))
        sources = [_source(name, readings, now) for name, readings in by_source.items()]
        return cluster._replace(
            nodes=name_rdma_actors(cluster, tuple(nodes.values())),
            sources=(*cluster.sources, *sources),
        )

    def _readings(self, machine: Machine, state: State) -> List[Tuple[str, str, Reading]]:
        readings = []
        if self._remote or machine.local:
            name, loop = probe_name(machine.key), state.get(Sources.SSH, NOTHING)
            reading = loop if loop.error else state.get(name, NOTHING)
            readings.append((Sources.SSH if self._remote else Sources.LOCAL, name, reading))
        for port in self._ports:
            name = exporter_name(port, machine.key)
            readings.append((f"{Sources.EXPORTER} {port}", name, state.get(name, NOTHING)))
        return readings


def name_rdma_actors(cluster: Cluster, nodes: Tuple[Node, ...]) -> Tuple[Node, ...]:
    used = {node.id for node in nodes for port in node.rdma if port.users}
    if not used or not cluster.actors:
        return nodes
    actors: Dict[Tuple[Optional[str], Optional[int]], str] = {
        (actor.node_id, actor.pid): f"{actor.job}/{actor.label}" if actor.job else actor.label
        for actor in cluster.actors
        if actor.node_id in used and actor.state == ALIVE
    }
    return tuple(merge.with_actors(n, actors) if n.id in used else n for n in nodes)


def _host(name: str, answers: List[Node], errors: List[str]) -> Node:
    if not answers:
        return Node(name, name, state=UNREACHABLE, state_message="; ".join(errors) or CONNECTING)
    fresh = [answer for answer in answers if answer.fresh] or answers[:1]
    node = fresh[0]._replace(id=name, hostname=name)
    for answer in fresh[1:]:
        node = merge.merge(node, answer)
    notes = [answer.note for answer in fresh if not (answer.note == NO_GPU_TOOL and node.gpus)]
    return node._replace(
        age_s=max(answer.age_s or 0.0 for answer in fresh), note=_joined(*notes, *errors)
    )


def _ray_node(node: Node, answers: List[Node], errors: List[str]) -> Node:
    fresh = [answer for answer in answers if answer.fresh]
    for answer in fresh:
        node = merge.merge(node, answer)
    # A node without GPUs may well have an nvidia-smi that finds no driver.
    has_gpus = bool(node.gpus) or "GPU" in node.resources
    notes = [answer.note for answer in fresh if has_gpus]
    return node._replace(note=_joined(node.note, *notes, *errors))


def _joined(*notes: Optional[str]) -> Optional[str]:
    return "; ".join(filter(None, notes)) or None


def _source(name: str, readings: List[Tuple[Machine, Reading]], now: float) -> Source:
    """All the machines as one source, which is good only when each of them answers."""
    times = [reading.time for _, reading in readings if reading.time is not None]
    age_s = round(max(now - max(times), 0.0), 1) if times else None
    missing = [(machine, each) for machine, each in readings if each.error or each.time is None]
    if not missing:
        old = sum(now - time > STALE_S for time in times)
        return Source(name, True, age_s, note=f"{old} with old readings" if old else None)
    machine, worst = min(missing, key=lambda each: each[1].error is None)
    error = f"{machine.key.partition(' ')[0]}: {worst.error or CONNECTING}"
    if len(readings) > 1:
        error = f"no answer from {len(missing)} of {len(readings)} hosts; {error}"
    since = [each.failing_since for _, each in missing if each.failing_since is not None]
    return Source(name, False, age_s, error, None, round(now - min(since), 1) if since else None)
