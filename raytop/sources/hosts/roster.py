"""Which machines are watched, and by what names they are reached."""

import collections
import socket
from typing import Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

from raytop.model import Node
from raytop.polling.poller import Poller, State
from raytop.sources.http.address import EVERY_MACHINE, is_loopback, short_name
from raytop.sources.ssh.hostlist import is_destination, without_user


class Machine(NamedTuple):
    key: str  # as the user gave it, or else made from Ray's name and address
    names: Tuple[str, ...] = ()  # tried in turn; none if it has no name that works from here
    local: bool = False
    node_ids: Tuple[str, ...] = ()  # the Ray nodes on it
    named: bool = True  # by the user


Machines = Tuple[Machine, ...]


class Roster:
    def __init__(
        self,
        hosts: Sequence[str],
        local: bool = False,
        live_nodes: Optional[Callable[[State], Tuple[Node, ...]]] = None,
        loopback_is_the_node: bool = False,
    ) -> None:
        self._here = socket.gethostname()
        self._named = [Machine(host, (host,)) for host in hosts if not local or host != self._here]
        if local:
            self._named.insert(0, Machine(self._here, ("127.0.0.1",), local=True))
        self._live_nodes, self._loopback_is_the_node = live_nodes, loopback_is_the_node
        self._joined: Tuple[object, Machines] = ([], tuple(self._named))  # a cache, for any thread
        # Only the main thread writes these: a worker may hold an older state.
        self._current = self._joined[1]
        self._walked_round: Optional[float] = None

    def current(self, poller: Poller) -> Machines:
        """The machines to read. Ray's nodes are walked once a round, and until they first come."""
        if self._live_nodes and self._walked_round != poller.round_started:
            machines = self.machines(poller.state)
            if machines != self._current:
                self._current = machines
            if any(machine.node_ids for machine in machines):
                self._walked_round = poller.round_started
        return self._current

    def machines(self, state: State) -> Machines:
        """The machines according to `state`."""
        nodes = self._live_nodes(state) if self._live_nodes else ()
        members = [(node.id, node.hostname, node.ip or "") for node in nodes]
        joined = self._joined
        if members != joined[0]:
            joined = self._joined = (members, self._join(members))
        return joined[1]

    def _join(self, members: List[Tuple[str, str, str]]) -> Machines:
        ids: Dict[Tuple[str, str], Tuple[str, ...]] = {}
        for node_id, hostname, ip in members:
            ids[hostname, ip] = (*ids.get((hostname, ip), ()), node_id)
        # Containers on different machines may share one name, which then leads to none of them.
        uses = collections.Counter(hostname for hostname, _ in ids)
        named = {machine.key: machine for machine in self._named}
        by_name = {short_name(without_user(key)): key for key in reversed(list(named))}
        by_name.update({without_user(key).lower(): key for key in named})
        found = []
        for (hostname, ip), node_ids in ids.items():
            names = [hostname] if uses[hostname] == 1 and not is_loopback(hostname) else []
            if not is_loopback(ip) or (self._loopback_is_the_node and ip not in EVERY_MACHINE):
                names.append(ip)
            names = [name for name in names if is_destination(name) and "@" not in name]
            spellings = [
                spelling for name in names for spelling in (name.lower(), short_name(name))
            ]
            key = next((by_name[each] for each in spellings if each in by_name), None)
            if key is not None and not named[key].node_ids:
                named[key] = named[key]._replace(node_ids=node_ids)
            elif hostname == self._here and (uses[hostname] == 1 or is_loopback(ip)):
                found.append(Machine(f"{hostname} {ip}", ("127.0.0.1",), True, node_ids, False))
            else:
                names = sorted(set(names), key=names.index)
                found.append(Machine(f"{hostname} {ip}", tuple(names), False, node_ids, False))
        return (*named.values(), *found)
