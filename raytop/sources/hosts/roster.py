"""Which machines are watched, and by what names they are reached."""

import collections
import socket
from typing import Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

from raytop.model import Node
from raytop.polling.poller import Poller, State
from raytop.sources.http.address import is_loopback
from raytop.sources.ssh.hostlist import is_host, without_user

# What any machine calls itself. Only a test rig gives its nodes other loopback addresses.
_EVERY_MACHINE = ("127.0.0.1", "127.0.1.1", "0.0.0.0", "::1", "::", "localhost")


class Target(NamedTuple):
    key: str  # as the user gave it, or else made from Ray's name and address
    names: Tuple[str, ...] = ()  # tried in turn; none if it has no name that works from here
    local: bool = False
    node_ids: Tuple[str, ...] = ()  # the Ray nodes on it
    named: bool = True  # by the user


Targets = Tuple[Target, ...]


class Roster:
    def __init__(
        self,
        hosts: Sequence[str],
        local: bool = False,
        live_nodes: Optional[Callable[[State], Tuple[Node, ...]]] = None,
        loopback_is_the_node: bool = False,
    ) -> None:
        self._here = socket.gethostname()
        self._named = [Target(host, (host,)) for host in hosts if not local or host != self._here]
        if local:
            self._named.insert(0, Target(self._here, ("127.0.0.1",), local=True))
        self._live_nodes, self._loopback_is_the_node = live_nodes, loopback_is_the_node
        self._known: Tuple[object, Targets] = ([], tuple(self._named))
        self._seen: Tuple[Optional[float], bool] = (None, False)

    def current(self, poller: Poller) -> Targets:
        """For the main thread: Ray's nodes are walked once a round, and until they first come."""
        if self._live_nodes and self._seen != (poller.round_started, True):
            self.targets(poller.state)
            self._seen = (poller.round_started, bool(self._known[0]))
        return self._known[1]

    def targets(self, state: State) -> Targets:
        nodes = self._live_nodes(state) if self._live_nodes else ()
        members = [(node.id, node.hostname, node.ip or "") for node in nodes]
        known = self._known
        if members != known[0]:
            known = self._known = (members, self._join(members))
        return known[1]

    def _join(self, members: List[Tuple[str, str, str]]) -> Targets:
        machines: Dict[Tuple[str, str], Tuple[str, ...]] = {}
        for node_id, hostname, ip in members:
            machines[hostname, ip] = (*machines.get((hostname, ip), ()), node_id)
        # Containers on different machines may share one name, which then leads to none of them.
        uses = collections.Counter(hostname for hostname, _ in machines)
        named = {target.key: target for target in self._named}
        by_name = {_short(without_user(key)): key for key in reversed(list(named))}
        by_name.update({without_user(key).lower(): key for key in named})
        found = []
        for (hostname, ip), node_ids in machines.items():
            names = [hostname] if uses[hostname] == 1 and not is_loopback(hostname) else []
            if not is_loopback(ip) or (self._loopback_is_the_node and ip not in _EVERY_MACHINE):
                names.append(ip)
            names = [name for name in names if is_host(name) and "@" not in name]
            spellings = [spelling for name in names for spelling in (name.lower(), _short(name))]
            key = next((by_name[each] for each in spellings if each in by_name), None)
            if key is not None and not named[key].node_ids:
                named[key] = named[key]._replace(node_ids=node_ids)
            elif hostname == self._here and (uses[hostname] == 1 or is_loopback(ip)):
                found.append(Target(f"{hostname} {ip}", ("127.0.0.1",), True, node_ids, False))
            else:
                names = sorted(set(names), key=names.index)
                found.append(Target(f"{hostname} {ip}", tuple(names), False, node_ids, False))
        return (*named.values(), *found)


def _short(name: str) -> str:
    """`gpu01` for `gpu01.example.org`. An address stays whole."""
    return name if name.replace(".", "").isdigit() else name.partition(".")[0].lower()
