"""Scrapes each machine's exporter ports. A snapshot never waits for one that has failed before."""

import functools
import math
import threading
import time
from typing import Dict, List, Optional, Sequence, Set

from raytop.errors import Problem
from raytop.model import Sources
from raytop.polling.poller import POOL_WORKERS, Feed, OnDemand, Poller
from raytop.polling.schedule import Schedule
from raytop.sources.hosts import exporters
from raytop.sources.hosts.probe import SECOND_SAMPLE_S, SHORTEST_SPAN_S
from raytop.sources.hosts.roster import Machine, Machines, Roster
from raytop.sources.hosts.samples import NO_ADDRESS, PATIENCE, HostSample, exporter_name
from raytop.sources.http.metrics_port import MetricsClient
from raytop.sources.ssh.hostlist import without_user

_MOST_RETRYING = POOL_WORKERS[Sources.EXPORTER] // 4  # the rest stay free for ports that answer
_LONGEST_REST_S = 20.0  # or the readings of a slow exporter would go stale


class _Port:
    def __init__(self, machine: Machine, number: int) -> None:
        self.name, self.number = exporter_name(number, machine.key), number
        # The address first: unlike ssh, a scrape has no use for a name.
        self.hosts = [without_user(name) for name in reversed(machine.names)]
        self.out = False
        self.scrapes = 0
        self.schedule = Schedule(shortest_rest_s=SHORTEST_SPAN_S, longest_rest_s=_LONGEST_REST_S)
        self.second_at = -math.inf  # in real seconds


class ExporterFeed(Feed):
    def __init__(self, roster: Roster, ports: Sequence[int]) -> None:
        self._roster, self._numbers = roster, ports
        self._client = MetricsClient()
        self._machines: Machines = ()
        self._ports: Dict[str, _Port] = {}
        self._round: Optional[float] = None
        self._awaited: Set[str] = set()
        self._retrying: Set[str] = set()
        self._scraped_once: List[_Port] = []  # rates need a second scrape, and soon
        self._closed = threading.Event()

    def settled(self, poller: Poller) -> bool:
        return not self._awaited

    def close(self) -> None:
        self._closed.set()

    def tick(self, poller: Poller, on_demand: OnDemand) -> None:
        machines = self._roster.current(poller)
        if machines is not self._machines or self._round != poller.round_started:
            self._sync_hosts(poller, machines)
            self._round, now = poller.round_started, poller.clock.steady()
            due = [
                port
                for port in self._ports.values()
                if not port.out and now >= port.schedule.not_before
            ]
            for port in sorted(
                due, key=lambda port: (port.schedule.failures > 0, port.schedule.not_before)
            ):
                if not port.schedule.failures or len(self._retrying) < _MOST_RETRYING:
                    port.out = True
                    (self._retrying if port.schedule.failures else self._awaited).add(port.name)
                    poller.run(Sources.EXPORTER, functools.partial(self._work, poller, port))
        while self._scraped_once:
            poller.run(
                Sources.EXPORTER, functools.partial(self._work, poller, self._scraped_once.pop(0))
            )

    def _sync_hosts(self, poller: Poller, machines: Machines) -> None:
        if machines is not self._machines:
            fresh = (_Port(machine, number) for machine in machines for number in self._numbers)
            ports = {port.name: self._ports.get(port.name, port) for port in fresh}
            for name in self._ports.keys() - ports.keys():
                poller.forget(name)
            self._machines, self._ports = machines, ports

    def _work(self, poller: Poller, port: _Port) -> None:
        again = False
        try:
            if not self._closed.wait(max(port.second_at - time.monotonic(), 0)):
                again = self._scrape(poller, port)
        finally:
            if again:
                port.second_at = time.monotonic() + SECOND_SAMPLE_S
                self._scraped_once.append(port)
            else:
                self._awaited.discard(port.name)
                self._retrying.discard(port.name)
                port.out = False
            if port.name not in self._ports:
                poller.forget(port.name)
            if again or not self._awaited:
                poller.wake()

    def _scrape(self, poller: Poller, port: _Port) -> bool:
        """True if it is the first scrape, and holds counters."""
        started = poller.clock.steady()
        ok = poller.attempt(port.name, lambda: self._fetch(poller, port))
        ended = poller.clock.steady()
        port.scrapes += 1
        (port.schedule.succeeded if ok else port.schedule.failed)(ended, ended - started)
        if not ok:
            return False
        sample: Optional[HostSample] = poller.value(port.name)
        return port.scrapes == 1 and sample is not None and bool(sample.machine or sample.ports)

    def _fetch(self, poller: Poller, port: _Port) -> HostSample:
        problem = Problem(NO_ADDRESS)
        for turn, host in enumerate(port.hosts):
            try:
                body = self._client.fetch(host, port.number, PATIENCE * poller.timeout_s)
            except Problem as failure:
                problem = problem if turn else failure
                continue
            port.hosts = [host, *(other for other in port.hosts if other != host)]
            return exporters.read(body, poller.clock.steady(), poller.value(port.name))
        raise Problem(f"exporter: {problem}")
