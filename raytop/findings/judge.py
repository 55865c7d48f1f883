"""Runs the rules, dates their findings, and keeps those whose evidence has gone out of sight."""

from typing import Callable, Dict, Iterator, List, NamedTuple, Optional, Set, Tuple

from raytop import units
from raytop.courtesy import give_way
from raytop.findings import blind_spots, fabric, failures, gpus, machines, progress, scheduling
from raytop.findings.kinds import KINDS, Identity, identity
from raytop.findings.memory import Memory
from raytop.findings.scene import Scene
from raytop.history import History
from raytop.model import DEAD, INFO, SEVERITY_RANK, Cluster, Finding

Rule = Callable[[Scene], Iterator[Finding]]

RULES: Tuple[Rule, ...] = (
    *failures.RULES, *scheduling.RULES, *gpus.RULES, *progress.RULES, *machines.RULES,
    *fabric.RULES, *blind_spots.RULES,
)  # fmt: skip

_ORDER = {kind: place for place, kind in enumerate(KINDS)}
# The kinds that rest on a node's readings, and the reading that a GPU must have to clear one.
_GPU_READING = {
    "gpu_unaccounted": "allocation",
    "gpu_memory_high": "mem_used_bytes",
    "gpu_throttled": "throttle_reasons",
    "gpu_error": "mem_used_bytes",
    "gpu_idle": "util_percent",
    "gpu_outlier": "util_percent",
    "hang_suspected": "power_watts",
}
_NODE_READING = {
    "memory_high": "mem_used_bytes",
    "disk_full": "disks",
    "object_store_full": "object_store_total_bytes",
    "rdma_link_down": "rdma",
    "rdma_errors": "rdma",
}
_ENDS_WITH_ITS_JOB = ("gpu_idle", "gpu_outlier", "gpu_memory_high", "hang_suspected")


class _Seen(NamedTuple):
    finding: Finding
    first_s: float  # on Memory.uptime_s
    last_s: float


class Judge:
    """One for each cluster watched. `review` is not to be called from two threads at once."""

    def __init__(self, since_s: float = 3600.0) -> None:
        self.since_s = since_s
        self.memory = Memory()
        self._seen: Dict[Identity, _Seen] = {}

    def review(self, cluster: Cluster, history: History) -> Tuple[Finding, ...]:
        """Worst first. `history` ends with this cluster; it tells which time was watched."""
        scene = Scene(cluster, self.memory, self.since_s)
        unseen = {node.id for node in cluster.nodes if node.state != DEAD and not node.fresh}
        self.memory.begin(cluster.time, history, unseen)
        now_s = self.memory.uptime_s
        earlier, self._seen = self._seen, {}
        findings: List[Finding] = []
        for rule in RULES:
            give_way()
            for finding in rule(scene):
                key = identity(finding)
                first_s = earlier[key].first_s if key in earlier else now_s
                self._seen.setdefault(key, _Seen(finding, first_s, now_s))
                findings.append(self._dated(finding, first_s, cluster.time))
        lapsed = [seen for key, seen in earlier.items() if key not in self._seen]
        for seen in _out_of_sight(scene, lapsed):
            self._seen[identity(seen.finding)] = seen
            message = (
                f"{seen.finding.message} (last seen {units.duration(now_s - seen.last_s)} ago)"
            )
            finding = seen.finding._replace(message=message)
            findings.append(self._dated(finding, seen.first_s, cluster.time))
        return tuple(sorted(findings, key=_rank))

    def _dated(self, finding: Finding, first_s: float, now: float) -> Finding:
        """At the very first look nobody knows how long a condition has held."""
        if finding.since is not None:
            return finding if finding.since <= now else finding._replace(since=now)
        uptime_s = self.memory.uptime_s
        return finding._replace(since=round(now - (uptime_s - first_s), 1)) if uptime_s else finding


def _rank(finding: Finding) -> Tuple[int, int, int, str, Tuple[str, ...]]:
    subject = finding.subject  # by length first, so that n9 comes before n10
    severity = -SEVERITY_RANK[finding.severity]
    return severity, _ORDER[finding.kind], len(subject), subject, finding.jobs


def _out_of_sight(scene: Scene, lapsed: List[_Seen]) -> Iterator[_Seen]:
    """The warnings that ended for lack of a reading, and not because a reading cleared them."""
    hosts: Optional[Dict[str, List[str]]] = None
    for seen in lapsed:
        finding = seen.finding
        if finding.severity == INFO:
            continue
        if finding.kind in _ENDS_WITH_ITS_JOB and any(map(scene.has_ended, finding.jobs)):
            continue
        if finding.kind in _NODE_READING:
            node = scene.nodes.get(finding.node_id or "")
            reading = getattr(node, _NODE_READING[finding.kind], None)
            if node and node.state != DEAD and (not node.fresh or reading in (None, ())):
                yield seen
        elif finding.kind in _GPU_READING:
            hosts = hosts or _ids_by_hostname(scene)
            if _is_any_gpu_unread(scene, hosts, finding):
                yield seen


def _ids_by_hostname(scene: Scene) -> Dict[str, List[str]]:
    hosts: Dict[str, List[str]] = {}
    for node in scene.cluster.nodes:
        if node.state != DEAD:
            hosts.setdefault(node.hostname, []).append(node.id)
    return hosts


def _is_any_gpu_unread(scene: Scene, hosts: Dict[str, List[str]], finding: Finding) -> bool:
    wanted: Dict[str, Set[str]] = {}
    for name in finding.gpus:
        hostname, _, label = name.rpartition(":")
        wanted.setdefault(hostname, set()).add(label)
    field = _GPU_READING[finding.kind]
    for hostname, labels in wanted.items():
        for node in (scene.nodes[each] for each in hosts.get(hostname, ())):
            if finding.node_id not in (None, node.id):
                continue
            named = [gpu for gpu in node.gpus if gpu.label in labels]
            if not node.fresh or not named or any(getattr(gpu, field) is None for gpu in named):
                return True
    return False
