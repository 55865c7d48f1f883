"""Runs the rules, dates their findings, and keeps those whose evidence has gone out of sight."""

from typing import Callable, Dict, Iterator, List, NamedTuple, Optional, Set, Tuple

from raytop import units
from raytop.findings.catalog import RULES
from raytop.findings.context import RuleContext
from raytop.findings.recent import recent
from raytop.findings.rule import Identity, identity
from raytop.health.job import Health, assess
from raytop.health.memory import Memory
from raytop.history import History
from raytop.model import DEAD, INFO, SEVERITY_RANK, Cluster, Finding

_CHECKS = tuple({each.check: None for each in RULES.values()})


class _Seen(NamedTuple):
    finding: Finding
    first_s: float  # on Memory.uptime_s
    last_s: float


class Judge:
    """One for each cluster watched. `review` is not to be called from two threads at once."""

    def __init__(
        self, since_s: float = 3600.0, on_bug: Optional[Callable[[Exception], None]] = None
    ) -> None:
        """With `on_bug`, a rule that raises costs no other rule, and keeps what it had found."""
        self._on_bug = on_bug
        self.since_s = since_s
        self.memory = Memory()
        self.health: Dict[str, Health] = {}  # of the last review, by Job.label
        self._seen: Dict[Identity, _Seen] = {}

    def review(self, cluster: Cluster, history: History) -> Tuple[Finding, ...]:
        """Worst first. `history` ends with this cluster; it tells which time was watched."""
        context = RuleContext(recent(cluster, self.since_s), self.memory, self.since_s)
        unseen = {node.id for node in cluster.nodes if node.state != DEAD and not node.fresh}
        self.memory.begin(cluster.time, history, unseen)
        now_s = self.memory.uptime_s
        earlier, self._seen = self._seen, {}
        findings: List[Finding] = []
        found, broken = self._run_rules(context)
        for finding in found:
            key = identity(finding)
            first_s = earlier[key].first_s if key in earlier else now_s
            self._seen.setdefault(key, _Seen(finding, first_s, now_s))
            findings.append(self._dated(finding, first_s, cluster.time))
        lapsed = [seen for key, seen in earlier.items() if key not in self._seen]
        for seen in _out_of_sight(context, lapsed, broken):
            self._seen[identity(seen.finding)] = seen
            message = (
                f"{seen.finding.message} (last seen {units.duration(now_s - seen.last_s)} ago)"
            )
            finding = seen.finding._replace(message=message)
            findings.append(self._dated(finding, seen.first_s, cluster.time))
        return tuple(sorted(findings, key=_rank))

    def _run_rules(self, context: RuleContext) -> Tuple[List[Finding], Set[str]]:
        """The findings, and the kinds that could not be judged."""
        found: List[Finding] = []
        broken: Set[str] = set()
        self.health = {}
        for check in (self._assess, *_CHECKS):
            try:
                found += check(context)
            except Exception as bug:
                if self._on_bug is None:
                    raise
                self._on_bug(bug)
                broken.update(kind for kind, each in RULES.items() if each.check is check)
        if broken:
            self.memory.keep_the_untouched()
        return found, broken

    def _assess(self, context: RuleContext) -> Iterator[Finding]:
        self.health = context.health = assess(context.cluster, self.memory, context.peer_groups)
        return iter(())

    def _dated(self, finding: Finding, first_s: float, now: float) -> Finding:
        """At the very first look nobody knows how long a condition has held."""
        if finding.since is not None:
            return finding if finding.since <= now else finding._replace(since=now)
        uptime_s = self.memory.uptime_s
        return finding._replace(since=round(now - (uptime_s - first_s), 1)) if uptime_s else finding


def _rank(finding: Finding) -> Tuple[int, int, int, str, Tuple[str, ...]]:
    subject = finding.subject  # by length first, so that n9 comes before n10
    severity = -SEVERITY_RANK[finding.severity]
    return severity, RULES[finding.kind].order, len(subject), subject, finding.jobs


def _out_of_sight(context: RuleContext, lapsed: List[_Seen], broken: Set[str]) -> Iterator[_Seen]:
    """The warnings that ended for lack of a reading, and not because a reading cleared them."""
    hosts: Optional[Dict[str, List[str]]] = None
    for seen in lapsed:
        finding, rule = seen.finding, RULES[seen.finding.kind]
        if finding.severity == INFO:
            continue
        if rule.ends_with_job and any(map(context.has_ended, finding.jobs)):
            continue
        if finding.kind in broken:
            yield seen
        elif rule.node_reading:
            node = context.nodes.get(finding.node_id or "")
            reading = getattr(node, rule.node_reading, None)
            if node and node.state != DEAD and (not node.fresh or reading in (None, ())):
                yield seen
        elif rule.gpu_reading:
            hosts = hosts or _ids_by_hostname(context)
            if _is_any_gpu_unread(context, hosts, finding, rule.gpu_reading):
                yield seen


def _ids_by_hostname(context: RuleContext) -> Dict[str, List[str]]:
    hosts: Dict[str, List[str]] = {}
    for node in context.cluster.nodes:
        if node.state != DEAD:
            hosts.setdefault(node.hostname, []).append(node.id)
    return hosts


def _is_any_gpu_unread(
    context: RuleContext, hosts: Dict[str, List[str]], finding: Finding, field: str
) -> bool:
    wanted: Dict[str, Set[str]] = {}
    for name in finding.gpus:
        hostname, _, label = name.rpartition(":")
        wanted.setdefault(hostname, set()).add(label)
    for hostname, labels in wanted.items():
        for node in (context.nodes[each] for each in hosts.get(hostname, ())):
            if finding.node_id not in (None, node.id):
                continue
            named = [gpu for gpu in node.gpus if gpu.label in labels]
            if not node.fresh or not named or any(getattr(gpu, field) is None for gpu in named):
                return True
    return False
