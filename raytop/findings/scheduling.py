"""Requests that Ray has not placed: those that never fit, and those that are held up."""

import re
from collections import Counter
from typing import Dict, Iterator, List, Optional, Sequence, Tuple

from raytop import units
from raytop.findings.context import SUPERVISOR, RuleContext, labels, listed, plural
from raytop.findings.rule import rule
from raytop.model import ALIVE, INFO, WARNING, Demand, Finding, Node, Sources

PATIENCE_S = 60.0
JOB_START_TIMEOUT_S = 900.0  # Ray's default; its API does not tell of another

_SLACK = 1e-4  # Ray counts resources in steps of this size
# Not a node's own: a placement group's copy of a resource, or one that every node has unlisted.
_VIRTUAL = r"bundle$|node:__internal_implicit|.*(_group_|Group)[0-9A-Fa-f_]{8,}$"

Wanted = Dict[str, float]


class _Capacity:
    """The live nodes' resources. Equal nodes are tested once."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = [node for node in nodes if node.state == ALIVE]
        self.known = bool(self.nodes) and all(node.resources for node in self.nodes)
        self._having: Dict[str, List[Node]] = {}
        for node in self.nodes:
            for name in node.resources:
                self._having.setdefault(name, []).append(node)
        self._lists_addresses = any(name.startswith("node:") for name in self._having)
        self._kinds: Dict[Tuple[Tuple[str, ...], bool], List[List[Node]]] = {}

    def real(self, bundle: Wanted) -> Wanted:
        return {
            name: value
            for name, value in bundle.items()
            if value > 0
            and not re.match(_VIRTUAL, name)
            and (self._lists_addresses or not name.startswith("node:"))
        }

    def most(self, name: str) -> float:
        return max((_has(kind[0], name) for kind in self._alike({name: 0}, False)), default=0.0)

    def total(self, name: str) -> float:
        return sum(_has(kind[0], name) * len(kind) for kind in self._alike({name: 0}, False))

    def room(self, wanted: Wanted, free: bool = False) -> List[Tuple[List[Node], int]]:
        """The nodes that can take `wanted`, and how many times each can."""
        found = []
        for kind in self._alike(wanted, free):
            times = [(_has(kind[0], name, free) + _SLACK / 2) / wanted[name] for name in wanted]
            if min(times, default=1) >= 1:
                found.append((kind, int(min([*times, 1e9]))))
        return found

    def _alike(self, wanted: Wanted, free: bool) -> List[List[Node]]:
        names = tuple(sorted(wanted))
        if (names, free) not in self._kinds:
            kinds: Dict[Tuple[float, ...], List[Node]] = {}
            having = (self._having.get(name, []) for name in names)
            for node in min(having, key=len, default=self.nodes):
                kinds.setdefault(tuple([_has(node, name, free) for name in names]), []).append(node)
            self._kinds[names, free] = list(kinds.values())
        return self._kinds[names, free]


@rule("cannot_fit", "a request fits no current node", order=110)
@rule("waiting", "a request fits, but is held up", order=120)
def unplaced(context: RuleContext) -> Iterator[Finding]:
    """cannot_fit at once, for a request too large for the nodes even if they were empty.

    Any other is `waiting`: info for a minute, then a warning if it lacks room.
    """
    demands = [each for each in context.cluster.demands if not context.has_ended(each.job)]
    if not demands:
        return
    capacity = _Capacity(context.cluster.nodes)
    awaiting_groups = {each.job for each in demands if each.kind == "placement_group"}
    for demand in demands:
        if demand.in_group and demand.job in awaiting_groups:
            continue
        bundles = [capacity.real(bundle) for bundle in demand.bundles]
        bundles = [_sum(bundles)] if demand.strategy == "STRICT_PACK" or not bundles else bundles
        obstacle = None if demand.in_group else _obstacle(capacity, demand, bundles)
        if obstacle:
            message = f"{_who(demand, 'want')} {_what(bundles)}; {obstacle}"
            yield _finding(context, "cannot_fit", WARNING, demand, message)
        else:
            yield from _waiting(context, capacity, demand, bundles)


def _obstacle(capacity: _Capacity, demand: Demand, bundles: List[Wanted]) -> Optional[str]:
    """Only what is certain: a packing that this cannot rule out counts as one that fits."""
    if not capacity.known:
        return None
    spread = demand.strategy == "STRICT_SPREAD"
    for shape, count in _shapes(bundles).items():
        wanted = dict(shape)
        room = capacity.room(wanted)
        if not room:
            most = {name: capacity.most(name) for name in wanted}
            short = {name: has for name, has in most.items() if has + _SLACK / 2 < wanted[name]}
            absent = sorted(name for name, has in short.items() if not has)
            if absent:
                return f"no node has any {listed(absent)}"
            return f"no node has over {units.resources(short)}" if short else "no node has them all"
        places = sum(len(nodes) * (1 if spread else times) for nodes, times in room)
        if places < count and (spread or wanted):
            return f"only {plural(places, 'node')} can hold one" if spread else f"only {places} fit"
    if spread and len(bundles) > len(capacity.nodes):
        return f"the cluster has {plural(len(capacity.nodes), 'node')}"
    for name, value in _sum(bundles).items():
        if capacity.total(name) + _SLACK / 2 < value:
            return f"the cluster has {units.resources({name: capacity.total(name)})}"
    return None


def _waiting(
    context: RuleContext, capacity: _Capacity, demand: Demand, bundles: List[Wanted]
) -> Iterator[Finding]:
    key = ("waiting", demand.kind, demand.job, demand.name, tuple(_shapes(bundles)))
    unseen = _failing(context, Sources.OTHER_ACTORS, Sources.GROUPS, Sources.DEMANDS)
    streak = context.memory.pause(key) if unseen else context.memory.streak(key, PATIENCE_S)
    waited_s = streak.held_s if streak else 0.0
    if demand.start_time is not None:
        waited_s = context.now - demand.start_time
    overdue = waited_s >= PATIENCE_S
    who = _who(demand, "wait")
    if _is_starting(capacity, demand, bundles):
        if overdue and demand.kind != "task":
            message = f"{who} to start, though not for lack of room on the nodes"
            yield _finding(context, "waiting", INFO, demand, message)
        return
    holders = _holders(context, capacity, bundles)
    # Tasks queue behind their own job's tasks all day, and that is how Ray works.
    queued = demand.kind == "task" and (not demand.job or not holders or demand.job in holders)
    message = f"{who} for {_what(bundles)}" + (f", held by {listed(holders)}" if holders else "")
    yield _finding(context, "waiting", WARNING if overdue and not queued else INFO, demand, message)


def _failing(context: RuleContext, *names: str) -> bool:
    return any(not source.ok and source.name in names for source in context.cluster.sources)


def _is_starting(capacity: _Capacity, demand: Demand, bundles: List[Wanted]) -> bool:
    """Ray also calls a request pending while it builds its runtime environment."""
    if demand.kind == "placement_group":
        return False
    return demand.in_group or not bundles[0] or bool(capacity.room(bundles[0], free=True))


def _holders(context: RuleContext, capacity: _Capacity, bundles: List[Wanted]) -> Tuple[str, ...]:
    """The jobs on the nodes that could take it. Ray says who holds GPUs, but not who holds CPUs."""
    jobs: List[Optional[str]] = []
    for shape in _shapes(bundles):
        wanted = dict(shape)
        for kind, _ in capacity.room(wanted):
            for node in kind:
                short = [name for name in wanted if _has(node, name, free=True) < wanted[name]]
                if "GPU" in short or ("GPU" in wanted and not short):
                    jobs += [owner.job for gpu in node.gpus for owner in gpu.owners]
                else:
                    actors = context.residents.get(node.id, ())
                    jobs += [actor.job for actor in actors if actor.class_name != SUPERVISOR]
    return labels(jobs)


def _finding(
    context: RuleContext, kind: str, severity: str, demand: Demand, message: str
) -> Finding:
    if demand.kind == "job" and demand.start_time is not None:
        left_s = demand.start_time + JOB_START_TIMEOUT_S - context.now
        message += f"; Ray gives up in {units.duration(left_s)}" if left_s > 0 else ""
    jobs = labels([demand.job or (demand.name if demand.kind == "job" else None)])
    return Finding(kind, severity, demand.name, message, demand.start_time, jobs)


def _who(demand: Demand, verb: str) -> str:
    noun = "group" if demand.kind == "placement_group" else demand.kind
    name = f"{demand.job}/{demand.name}" if demand.job and noun != "job" else demand.name
    if demand.amount == 1:
        return f"{noun} {name} {verb}s"
    return f"{demand.amount} {name} {noun}s {'each ' if verb == 'want' else ''}{verb}"


def _what(bundles: List[Wanted]) -> str:
    shapes = _shapes(bundles)
    if len(shapes) > 1:
        return f"{units.resources(_sum(bundles))} in {len(bundles)} bundles"
    each = units.resources(bundles[0]) or "a node"
    return each if len(bundles) == 1 else f"{len(bundles)} x {each}"


def _shapes(bundles: List[Wanted]) -> Dict[Tuple[Tuple[str, float], ...], int]:
    return Counter(tuple(sorted(bundle.items())) for bundle in bundles)


def _sum(bundles: List[Wanted]) -> Wanted:
    total: Wanted = {}
    for bundle in bundles:
        for name, value in bundle.items():
            total[name] = total.get(name, 0.0) + value
    return total


def _has(node: Node, name: str, free: bool = False) -> float:
    """Nothing counts as free where the use is unknown."""
    used, total = node.resources.get(name, (None, None))
    if total is None or (free and used is None):
        return 0.0
    return total - (used or 0.0) if free else total
