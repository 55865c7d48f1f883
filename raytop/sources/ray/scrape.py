"""Reads the nodes' metrics ports: those that a subject or the screen needs, then the rest."""

import collections
import threading
import time
from typing import Deque, Dict, FrozenSet, List, NamedTuple, Optional, Set, Tuple

from raytop.latency import yield_to_ui
from raytop.model import ALIVE, STALE_S, Sources
from raytop.polling.poller import NOTHING, POOL_WORKERS, Feed, OnDemand, Poller
from raytop.polling.schedule import Backoff, Schedule
from raytop.sources.http.address import bracket, is_host, is_loopback
from raytop.sources.http.metrics_port import MetricsClient
from raytop.sources.ray import data, serve, spill
from raytop.sources.ray.actors import Actors
from raytop.sources.ray.api import Api
from raytop.sources.ray.metrics import Scrape, read_scrape, scrape_name
from raytop.sources.ray.nodes import NodeReport, Summary
from raytop.sources.ray.route import SLOW_S, FetchContext

SUBJECTS = (data.SERIES, serve.SERIES, spill.SERIES)

DISCOVERY = "metrics discovery"
PATIENCE_S = 0.8  # how long a snapshot waits for scrapes: the dashboard has the same readings
SUBJECT_PATIENCE_S = 4.0  # and for a node that a subject needs, if its last scrape is old
NODES_PER_ROUND, KEPT_FOR_THE_REST = 48, 12
CLOSED_AFTER, CLOSED_RETRY_S = 8, 30.0
_BACKOFF = Backoff(4.0, CLOSED_RETRY_S)
SPACING_S = 0.008  # sixteen workers that all want the GIL at once would starve the keys
READINGS_LAST_S = 4.5  # Ray renews them every 5 s, so more scrapes would only repeat them
TRAIN_EXPORT_S = 10.0
# In these releases a scrape empties the gauges, and so blanks the site's own Prometheus.
DRAINING_RELEASES = ((2, 50), (2, 56))


class _Endpoint(NamedTuple):
    node_id: str
    host: str
    port: int
    has_gpus: bool


class _Sweep:
    """One round's queue, shared by the workers that empty it."""

    def __init__(self, targets: List[_Endpoint], started: float, spacing_s: float = 0.0) -> None:
        self.queue: Deque[_Endpoint] = collections.deque(targets)
        self.started = started
        self.workers = min(len(targets), POOL_WORKERS["scrape"])
        self.failures = self.successes = 0
        self.lock = threading.Lock()
        self._spacing_s, self._next_start = spacing_s, 0.0

    def take(self) -> Tuple[_Endpoint, float]:
        """Under the lock: the next target, and how long to wait before scraping it."""
        now = time.monotonic()
        start = max(now, self._next_start)
        self._next_start = start + self._spacing_s
        return self.queue.popleft(), start - now


class ScrapeFeed(Feed):
    """`state[METRICS]` holds a note on what is not scraped; each node has an entry of its own."""

    def __init__(self, api: Api, always: bool) -> None:
        access = api.client.access
        self._api, self._always = api, always
        self._client = MetricsClient(api.client)
        self._loopback_is_the_node = access.is_local
        self._summary: Optional[Summary] = None
        self._targets: Dict[str, _Endpoint] = {}
        self._turns: Dict[str, Schedule] = {}
        self._sweep = _Sweep([], 0.0)
        self._subject_sweep = _Sweep([], 0.0)  # for nodes that are needed before their turn
        self._queued: Set[str] = set()  # the nodes that have been in a sweep
        self._awaited: Dict[str, float] = {}  # needed nodes with no recent scrape, and until when
        self._context: Optional[FetchContext] = None
        self._round: Optional[float] = None
        self._closed_until = float("-inf")
        self._patient = always

    def settled(self, poller: Poller) -> bool:
        now = poller.clock.steady()
        if self._is_sweeping:
            awaited = self._awaited.items()
            if any(now < until and self._is_old(node_id, now) for node_id, until in awaited):
                return False
        waited_s = now - self._sweep.started
        return not self._sweep.workers or (not self._patient and waited_s > PATIENCE_S)

    def tick(self, poller: Poller, on_demand: OnDemand) -> None:
        summary: Optional[Summary] = poller.value(Sources.NODES)
        if summary is None or (poller.value(Sources.VERSION) is None and not self._always):
            return
        context = self._context = self._context or FetchContext(self._api, poller)
        context.on_demand = on_demand
        if self._round != poller.round_started and not self._is_sweeping:
            if on_demand.train and poller.is_out(Sources.ACTORS):
                return
            if not self._find_targets(poller, summary):
                return
            self._start_round(poller, on_demand, context, summary.session)
        if not self._is_draining:
            self._await_subjects(poller, context, summary.session)

    @property
    def _is_sweeping(self) -> bool:
        return bool(self._sweep.workers or self._subject_sweep.workers)

    @property
    def _is_draining(self) -> bool:
        first, last = DRAINING_RELEASES
        return first <= self._api.release <= last and not self._always

    def _start_round(
        self, poller: Poller, on_demand: OnDemand, context: FetchContext, session: Optional[str]
    ) -> None:
        is_first = self._round is None
        self._round, self._patient = poller.round_started, self._always or on_demand.train
        targets = list(self._targets.values())
        note = None if targets else "not scraped: no node has an address that works from here"
        if self._is_draining:
            train_nodes = _train_nodes(context) if on_demand.train else frozenset()
            targets = [each for each in targets if each.node_id in train_nodes]
            what = "scraped for the Train view only" if targets else "not scraped"
            note = f"{what}: in this Ray a scrape blanks the site's own Prometheus"
        elif is_first and not self._patient:
            # A first snapshot need not wait for the head, whose scrape is the slowest by far.
            needed = set(_needed_nodes(context))
            targets = [t for t in targets if t.has_gpus or t.node_id in needed] or targets
        poller.publish(Sources.METRICS, note)
        now = poller.clock.steady()
        if now >= self._closed_until:
            due = self._in_turn(targets, on_demand.node_ids.union(_needed_nodes(context)), now)
            spaced = not is_first and len(due) <= NODES_PER_ROUND
            self._sweep = self._start(poller, due, SPACING_S if spaced else 0.0, session)

    def _await_subjects(
        self, poller: Poller, context: FetchContext, session: Optional[str]
    ) -> None:
        """Which nodes a subject needs is known only once the actors are, often after the sweep."""
        now = poller.clock.steady()
        if now < self._closed_until or self._subject_sweep.workers:
            return
        needed = [
            each for each in _needed_nodes(context)[:NODES_PER_ROUND] if each in self._targets
        ]
        self._awaited = {
            node_id: self._awaited.get(node_id, now + SUBJECT_PATIENCE_S)
            for node_id in needed
            if self._is_old(node_id, now)
        }
        left_out = [self._targets[each] for each in self._awaited if each not in self._queued]
        if left_out:
            self._subject_sweep = self._start(poller, left_out, 0.0, session)

    def _is_old(self, node_id: str, now: float) -> bool:
        """Whether a needed node's scrape is worth waiting for. That of a failing one is not."""
        turn = self._turns.get(node_id)
        return turn is None or (not turn.failures and now - turn.started > STALE_S / 2)

    def _start(
        self, poller: Poller, targets: List[_Endpoint], spacing_s: float, session: Optional[str]
    ) -> _Sweep:
        self._queued.update(each.node_id for each in targets)
        sweep = _Sweep(targets, poller.clock.steady(), spacing_s)
        for _ in range(sweep.workers):
            poller.run("scrape", lambda: self._work(poller, sweep, session))
        return sweep

    def _find_targets(self, poller: Poller, summary: Summary) -> bool:
        if summary is self._summary:
            return True
        reports = [report for report in summary.reports if report.node.state == ALIVE]
        if not all(report.metrics_port for report in reports):
            poller.poll(DISCOVERY, self._api.metrics_targets, SLOW_S, len(reports))
            if poller.is_out(DISCOVERY):
                return False
        discovered = poller.value(DISCOVERY) or ()
        found = (self._target(report, discovered) for report in reports)
        targets = {target.node_id: target for target in found if target}
        for node_id in self._targets.keys() - targets.keys():
            self._client.forget(self._targets[node_id].host, self._targets[node_id].port)
            self._turns.pop(node_id, None)
            self._queued.discard(node_id)
            poller.forget(scrape_name(node_id))
        self._summary, self._targets = summary, targets
        return True

    def _target(self, report: NodeReport, discovered: Tuple[str, ...]) -> Optional[_Endpoint]:
        host, port = report.node.ip or "", report.metrics_port
        if not is_host(host) or (is_loopback(host) and not self._loopback_is_the_node):
            return None
        if not port:  # Ray lists a node's own port before the head's other two
            ports = (each.rpartition(":") for each in discovered)
            port = next((int(n) for at, _, n in ports if at == bracket(host) and n.isdecimal()), 0)
        has_gpus = bool(report.node.gpus) or "GPU" in report.node.resources
        return _Endpoint(report.node.id, host, port, has_gpus) if 0 < port < 65536 else None

    def _in_turn(
        self, targets: List[_Endpoint], first: FrozenSet[str], now: float
    ) -> List[_Endpoint]:
        turns = {each.node_id: self._turns.get(each.node_id) or Schedule() for each in targets}
        due = [each for each in targets if turns[each.node_id].not_before <= now]
        due.sort(key=lambda each: turns[each.node_id].started)
        urgent = [each for each in due if each.node_id in first]
        rest = [each for each in due if each.node_id not in first]
        if self._always:
            return urgent + rest
        if not self._patient:
            urgent = urgent[: NODES_PER_ROUND - min(KEPT_FOR_THE_REST, len(rest))]
        return urgent + rest[: max(NODES_PER_ROUND - len(urgent), KEPT_FOR_THE_REST)]

    def _work(self, poller: Poller, sweep: _Sweep, session: Optional[str]) -> None:
        try:
            while True:
                with sweep.lock:
                    if sweep.failures >= CLOSED_AFTER and not sweep.successes and sweep.queue:
                        sweep.queue.clear()  # a firewall: one time-out, not one for each node
                        self._closed_until = poller.clock.steady() + CLOSED_RETRY_S
                    if not sweep.queue:
                        return
                    target, wait_s = sweep.take()
                time.sleep(wait_s)
                yield_to_ui()
                ok = self._scrape(poller, target, session)
                with sweep.lock:
                    sweep.successes += ok
                    sweep.failures += not ok
        finally:
            with sweep.lock:
                sweep.workers -= 1
            if not sweep.workers:
                poller.wake()

    def _scrape(self, poller: Poller, target: _Endpoint, session: Optional[str]) -> bool:
        name, started = scrape_name(target.node_id), poller.clock.steady()
        last: Optional[Scrape] = poller.state.setdefault(name, NOTHING).value

        def fetch() -> Scrape:
            body = self._client.fetch(target.host, target.port, poller.timeout_s)
            # What only the Train view has scraped must not give findings to that view alone.
            subjects = () if self._is_draining else SUBJECTS
            return read_scrape(body, session, last, poller.clock.steady(), subjects)

        ok = poller.attempt(name, fetch)
        ended = poller.clock.steady()
        # Without GPUs, all that a node adds to the dashboard's readings is its libraries' series.
        shortest_rest_s = READINGS_LAST_S if target.has_gpus else TRAIN_EXPORT_S
        turn = self._turns.setdefault(target.node_id, Schedule(_BACKOFF, shortest_rest_s))
        turn.started = started
        (turn.succeeded if ok else turn.failed)(ended, ended - started)
        return ok


def _train_nodes(context: FetchContext) -> FrozenSet[str]:
    live: Optional[Actors] = context.value(Sources.ACTORS)
    if live and _wants_runs(context):
        return live.train_nodes | live.controller_nodes
    return live.train_nodes if live else frozenset()


def _wants_runs(context: FetchContext) -> bool:
    """No finding reads a run's state, and its controller is often on the head, which is slow."""
    return context.on_demand.train or context.on_demand.recording


def _needed_nodes(context: FetchContext) -> List[str]:
    """The nodes whose series some subject reads, the first subject's first."""

    def find() -> List[str]:
        groups = [*(series.nodes(context) for series in SUBJECTS), _train_nodes(context)]
        return list(dict.fromkeys(node_id for group in groups for node_id in sorted(group)))

    inputs = (Sources.NODES, Sources.ACTORS, Sources.JOBS, Sources.ACTIVE_JOBS)
    return context.derived(f"needed nodes {_wants_runs(context)}", inputs, find)
