"""Whether a request fits the nodes, as Ray's scheduler would judge it."""

import re
from typing import Dict, List, Optional, Sequence, Tuple

from raytop.model import ALIVE, Node

SLACK = 1e-4  # Ray counts resources in steps of this size
# Not a node's own: a placement group's copy of a resource, or one that every node has unlisted.
_VIRTUAL = r"bundle$|node:__internal_implicit|.*(_group_|Group)[0-9A-Fa-f_]{8,}$"

Wanted = Dict[str, float]
Selector = Dict[str, str]


class Capacity:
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
        self._selected: Dict[Tuple[Tuple[str, str], ...], Capacity] = {}

    def selecting(self, selector: Selector) -> "Capacity":
        """Of the nodes whose labels meet `selector`, or may: old Ray does not list them."""
        key = tuple(sorted(selector.items()))
        if key and key not in self._selected:
            meeting = [n for n in self.nodes if all(_meets(n, *pair) for pair in key)]
            self._selected[key] = Capacity(meeting)
        return self._selected[key] if key else self

    def real(self, bundle: Wanted) -> Wanted:
        return {
            name: value
            for name, value in bundle.items()
            if value > 0
            and not re.match(_VIRTUAL, name)
            and (self._lists_addresses or not name.startswith("node:"))
        }

    def most(self, name: str) -> float:
        return max((has(kind[0], name) for kind in self._alike({name: 0}, False)), default=0.0)

    def total(self, name: str) -> float:
        return sum(has(kind[0], name) * len(kind) for kind in self._alike({name: 0}, False))

    def room(self, wanted: Wanted, free: bool = False) -> List[Tuple[List[Node], int]]:
        """The nodes that can take `wanted`, and how many times each can."""
        found = []
        for kind in self._alike(wanted, free):
            times = [(has(kind[0], name, free) + SLACK / 2) / wanted[name] for name in wanted]
            if min(times, default=1) >= 1:
                found.append((kind, int(min([*times, 1e9]))))
        return found

    def _alike(self, wanted: Wanted, free: bool) -> List[List[Node]]:
        names = tuple(sorted(wanted))
        if (names, free) not in self._kinds:
            kinds: Dict[Tuple[float, ...], List[Node]] = {}
            having = (self._having.get(name, []) for name in names)
            for node in min(having, key=len, default=self.nodes):
                kinds.setdefault(tuple([has(node, name, free) for name in names]), []).append(node)
            self._kinds[names, free] = list(kinds.values())
        return self._kinds[names, free]


def has(node: Node, name: str, free: bool = False) -> float:
    """Nothing counts as free where the use is unknown."""
    used, total = node.resources.get(name, (None, None))
    if total is None or (free and used is None):
        return 0.0
    return total - (used or 0.0) if free else total


def _meets(node: Node, key: str, condition: str) -> bool:
    """A condition is `value`, `!value`, `in(a,b)` or `!in(a,b)`."""
    if node.labels is None:
        return True
    label: Optional[str] = node.id if key == "ray.io/node-id" else node.labels.get(key)
    negated = condition.startswith("!")
    values = condition[1:] if negated else condition
    among = re.fullmatch(r"in\((.*)\)", values)
    allowed = [each.strip() for each in among.group(1).split(",")] if among else [values]
    return (label in allowed) != negated
