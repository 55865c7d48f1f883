"""Reads the nodes' metrics ports: those that a subject or the screen needs, then the rest."""

import functools
import math
import time
from typing import Dict, FrozenSet, List, NamedTuple, Optional, Tuple

from raytop.latency import yield_to_ui
from raytop.model import ALIVE, STALE_S
from raytop.polling.poller import NOTHING, Feed, OnDemand, Poller, Reading, State
from raytop.polling.schedule import Backoff, PerKeySchedule, Schedule
from raytop.sources.http.address import bracket, is_host, is_loopback
from raytop.sources.http.metrics_port import MetricsClient
from raytop.sources.ray import data, serve, spill
from raytop.sources.ray.actors import ACTORS
from raytop.sources.ray.api import VERSION, Api
from raytop.sources.ray.jobs import ACTIVE_JOBS, JOBS
from raytop.sources.ray.metrics import DRAINING_RELEASES, METRICS, Scrape, read_scrape, scrape_name
from raytop.sources.ray.nodes import NODES, NodeReport, Summary
from raytop.sources.ray.route import SLOW_S, Context, FetchContext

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


class _Endpoint(NamedTuple):
    node_id: str
    host: str
    port: int
    has_gpus: bool


class ScrapeFeed(Feed):
    """`state[METRICS]` holds a note on what is not scraped; each node has an entry of its own."""

    def __init__(self, api: Api, always: bool) -> None:
        self._api, self._always = api, always
        self._client = MetricsClient(api.client)
        self._loopback_is_the_node = api.client.access.is_local
        self._context: Optional[FetchContext] = None
        self._summary: Optional[Summary] = None
        self._targets: Dict[str, _Endpoint] = {}
        self._schedule = PerKeySchedule(self._new_turn)
        self._awaited: Dict[str, float] = {}  # needed nodes with no recent scrape, and until when
        self._round: Optional[float] = None
        self._began = self._closed_until = -math.inf
        self._outcomes: List[bool] = []  # of this round's scrapes
        self._patient = always

    def settled(self, poller: Poller) -> bool:
        now, pending = poller.clock.steady(), self._schedule.pending
        if any(now < until and node_id in pending for node_id, until in self._awaited.items()):
            return False
        return not pending or (not self._patient and now - self._began > PATIENCE_S)

    def tick(self, poller: Poller, on_demand: OnDemand) -> None:
        context = self._context = self._context or FetchContext(self._api, poller)
        context.on_demand, summary = on_demand, context.value(NODES)
        if summary is None or (context.value(VERSION) is None and not self._always):
            return
        if self._round != poller.round_started and not self._schedule.pending:
            if on_demand.train and poller.is_out(ACTORS):
                return
            if not self._find_targets(poller, summary):
                return
            self._start_round(poller, context)
        if not self._is_draining:
            self._await_subjects(poller, context)

    @property
    def _is_draining(self) -> bool:
        first, last = DRAINING_RELEASES
        return first <= self._api.release <= last and not self._always

    def _new_turn(self, node_id: str) -> Schedule:
        """Without GPUs, a node adds only its libraries' series to the dashboard's readings."""
        return Schedule(
            _BACKOFF, READINGS_LAST_S if self._targets[node_id].has_gpus else TRAIN_EXPORT_S
        )

    def _start_round(self, poller: Poller, context: FetchContext) -> None:
        is_first, on_demand = self._round is None, context.on_demand
        self._round, self._patient = poller.round_started, self._always or on_demand.train
        wanted, needed = set(self._targets), _needed_nodes(context)
        note = None if wanted else "not scraped: no node has an address that works from here"
        if self._is_draining:
            wanted &= _train_nodes(context) if on_demand.train else frozenset()
            what = "scraped for the Train view only" if wanted else "not scraped"
            note = f"{what}: in this Ray a scrape blanks the site's own Prometheus"
        elif is_first and not self._patient:
            # A first snapshot need not wait for the head, whose scrape is the slowest by far.
            with_gpus = (key for key, target in self._targets.items() if target.has_gpus)
            wanted = wanted.intersection([*with_gpus, *needed]) or wanted
        poller.publish(METRICS, note)
        now = poller.clock.steady()
        if now >= self._closed_until:
            due = self._schedule.due(now, 0.0, lambda key: 0.0 if key in wanted else math.inf)
            due = self._within_budget(due, on_demand.node_ids.union(needed))
            self._began, self._outcomes = now, []
            is_spaced = not is_first and len(due) <= NODES_PER_ROUND
            self._start(poller, due, SPACING_S if is_spaced else 0.0)

    def _await_subjects(self, poller: Poller, context: FetchContext) -> None:
        """Which nodes a subject needs is known only once the actors are, often after the sweep."""
        now = poller.clock.steady()
        if now < self._closed_until:
            return
        needed = [
            each for each in _needed_nodes(context)[:NODES_PER_ROUND] if each in self._targets
        ]
        self._awaited = {
            node_id: self._awaited.get(node_id, now + SUBJECT_PATIENCE_S)
            for node_id in needed
            if _is_worth_waiting_for(context.reading(scrape_name(node_id)), now)
        }
        turns = self._schedule.turns
        self._start(poller, [key for key in self._awaited if turns[key].started == -math.inf], 0.0)

    def _start(self, poller: Poller, node_ids: List[str], spacing_s: float) -> None:
        self._schedule.enqueue(node_ids, poller.clock.steady(), first=True)
        for place in range(len(node_ids)):
            poller.run(
                "scrape",
                functools.partial(self._scrape, poller, time.monotonic() + place * spacing_s),
            )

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
            poller.forget(scrape_name(node_id))
        self._summary, self._targets = summary, targets
        self._schedule.keep(targets)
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

    def _within_budget(self, due: List[str], first: FrozenSet[str]) -> List[str]:
        urgent = [each for each in due if each in first]
        rest = [each for each in due if each not in first]
        if self._always:
            return urgent + rest
        if not self._patient:
            urgent = urgent[: NODES_PER_ROUND - min(KEPT_FOR_THE_REST, len(rest))]
        return urgent + rest[: max(NODES_PER_ROUND - len(urgent), KEPT_FOR_THE_REST)]

    def _scrape(self, poller: Poller, not_before: float) -> None:
        node_id = self._schedule.take()
        if node_id is None:
            return
        time.sleep(max(not_before - time.monotonic(), 0))
        yield_to_ui()
        target, name, started = self._targets[node_id], scrape_name(node_id), poller.clock.steady()
        last: Optional[Scrape] = poller.state.setdefault(name, NOTHING).value

        def fetch() -> Scrape:
            body = self._client.fetch(target.host, target.port, poller.timeout_s)
            # What only the Train view has scraped must not give findings to that view alone.
            subjects = () if self._is_draining else SUBJECTS
            session = self._summary.session if self._summary else None
            return read_scrape(body, session, last, poller.clock.steady(), subjects)

        ok, ended = poller.attempt(name, fetch), poller.clock.steady()
        self._outcomes.append(ok)
        is_walled = len(self._outcomes) >= CLOSED_AFTER and not any(self._outcomes)
        if is_walled and self._schedule.drop_queue():  # one time-out, not one for each node
            self._closed_until = ended + CLOSED_RETRY_S
        self._schedule.finish(node_id, ok, ended, ended - started)
        if not self._schedule.pending:
            poller.wake()


def _is_worth_waiting_for(scrape: Reading, now: float) -> bool:
    """A needed node's old scrape is. That of a failing one is not."""
    return not scrape.error and (scrape.time is None or now - scrape.time > STALE_S / 2)


def _train_nodes(context: FetchContext) -> FrozenSet[str]:
    live = context.value(ACTORS)
    if live and _wants_runs(context):
        return live.train_nodes | live.controller_nodes
    return live.train_nodes if live else frozenset()


def _wants_runs(context: FetchContext) -> bool:
    """No finding reads a run's state, and its controller is often on the head, which is slow."""
    return context.on_demand.train or context.on_demand.recording


def _needed_nodes(context: FetchContext) -> List[str]:
    """The nodes whose series some subject reads, the first subject's first."""
    readings = {name: context.reading(name) for name in (NODES, ACTORS, JOBS, ACTIVE_JOBS)}
    return context.cached(_subjects_nodes, readings, _train_nodes(context))


def _subjects_nodes(readings: State, train_nodes: FrozenSet[str]) -> List[str]:
    groups = [*(series.nodes(Context(readings)) for series in SUBJECTS), train_nodes]
    return list(dict.fromkeys(node_id for group in groups for node_id in sorted(group)))
