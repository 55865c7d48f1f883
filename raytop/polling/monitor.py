"""Runs the feeds in rounds, and turns each round's readings into a snapshot."""

import time
from typing import Callable, Iterable, List, Mapping, NamedTuple, Optional, Sequence

from raytop.diagnosis import diagnose
from raytop.errors import Problem
from raytop.findings import Judge
from raytop.health.job import Health
from raytop.history import History
from raytop.model import ALIVE, Cluster, Source, Sources
from raytop.polling.poller import NOTHING, WATCH_S, Feed, OnDemand, Poller, State
from raytop.polling.schedule import REST_FACTOR, Cost

Step = Callable[[Cluster, State, float], Cluster]

SNAPSHOT = "snapshot"
SLOW_ROUND_S = 1.0  # the screen waits no longer than this for a round's last source
RENEWED_S = 5.0  # Ray's readings change no more often
_NODES_A_SECOND = 150
_NOTHING_EXTRA = OnDemand()


class Snapshot(NamedTuple):
    cluster: Cluster
    history: History
    made: float  # on the steady clock


def rest_s(took_s: float, unhurried: bool) -> float:
    """Between two snapshots. Unless the user waits for one, a large cluster's come less often."""
    return max(3 * took_s, min(REST_FACTOR * took_s, RENEWED_S - took_s) * unhurried)


def least_round_s(nodes: int) -> float:
    """Unless the user waits for more, a large cluster is read no more often than Ray renews it."""
    return min(nodes / _NODES_A_SECOND, RENEWED_S)


class Monitor:
    def __init__(
        self,
        poller: Poller,
        feeds: Sequence[Feed],
        steps: Iterable[Step],
        blank: Cluster,
        since_s: float,
    ) -> None:
        """`blank` says what is watched, before anything is known of it.

        `steps` is walked anew for each snapshot, so it may change with what is watched.
        """
        self.poller, self.blank = poller, blank
        poller.since_s = since_s
        self.history = History()
        self.health: Mapping[str, Health] = {}  # of the last snapshot's jobs
        self.on_snapshot: Callable[[Snapshot], None] = lambda _: None  # called in the worker
        self._feeds, self._steps, self._since_s = feeds, steps, since_s
        self._bugs: List[str] = []
        self._judge: Optional[Judge] = None
        self._session: Optional[str] = None
        self._assembled: State = {}
        self._assembled_round: Optional[float] = None
        self._assembled_at = float("-inf")
        self._assembling = False
        self._live_nodes = 0
        self._not_before, self._cost = float("-inf"), Cost()

    def close(self) -> None:
        for feed in self._feeds:
            feed.close()
        self.poller.close()

    def snapshot(
        self, on_demand: OnDemand = _NOTHING_EXTRA, timeout_s: Optional[float] = None
    ) -> Cluster:
        """Runs one round and waits for it, though never past the time-out."""
        self.begin(on_demand)
        return self.finish(on_demand, timeout_s)

    def begin(self, on_demand: OnDemand) -> None:
        self.poller.round_started = self.poller.clock.steady()
        self._advance(on_demand)

    def finish(self, on_demand: OnDemand, timeout_s: Optional[float] = None) -> Cluster:
        """Called again in the same round, it fetches only what `wants` adds."""
        poller = self.poller
        limit_s = poller.timeout_s + 2 * WATCH_S if timeout_s is None else timeout_s
        give_up = time.monotonic() + limit_s
        while not self._advance(on_demand) and time.monotonic() < give_up:
            poller.wait(min(WATCH_S, give_up - time.monotonic()))
        return self._assemble(poller.state.copy()).cluster

    def idle(self, seconds: float) -> None:
        """Sleeps between rounds, while the deadlines of late requests are still kept."""
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            self.poller.wait(min(until - time.monotonic(), 5 * WATCH_S))

    def tick(self, on_demand: OnDemand) -> float:
        """For the screen: never blocks, and says how soon to call again.

        `state[SNAPSHOT]` is made in a worker, once for each round, and again if more comes late.
        """
        poller = self.poller
        now = poller.clock.steady()
        waiting = on_demand.actor_ids or on_demand.train or on_demand.log
        least_s = 0.0 if waiting else least_round_s(self._live_nodes)
        round_s = max(poller.interval_s, least_s)
        if now - poller.round_started >= round_s:
            poller.round_started = now
        settled, running_s = self._advance(on_demand), now - poller.round_started
        if self._assembled_round != poller.round_started:
            due = settled or running_s >= max(min(SLOW_ROUND_S, poller.interval_s / 2), least_s / 2)
        else:
            due = settled and self._has_news()
        if least_s > poller.interval_s and now - self._assembled_at < 1.5 * round_s:
            due = due and not self._awaits_readings()
        if due and not self._assembling and now >= self._not_before:
            self._assembling, self._assembled_round = True, poller.round_started
            self._assembled_at = now
            earlier, self._assembled = self._assembled, poller.state.copy()
            state = self._assembled
            unhurried = settled and not (on_demand.actor_ids or on_demand.train)
            poller.run("assemble", lambda: self._publish(state, unhurried))
            poller.run("assemble", earlier.clear)  # freeing large readings would hold up a key
        elif due or not settled:
            return WATCH_S
        return round_s - running_s

    def _advance(self, on_demand: OnDemand) -> bool:
        # A worker that finishes during the ticks may have unblocked a feed that has had its turn.
        poller = self.poller
        finished = poller.finished
        for feed in self._feeds:
            feed.tick(poller, on_demand)
        if poller.busy or poller.finished != finished:
            return False
        return all(feed.settled(poller) for feed in self._feeds)

    def _has_news(self) -> bool:
        """Whether a polled source has a new reading. Pushed ones wait for the next round."""
        state = self.poller.state
        return any(state.get(name) is not self._assembled.get(name) for name in self.poller.polled)

    def _awaits_readings(self) -> bool:
        """A large cluster's summary keeps a pace of its own, and a snapshot before it is waste."""
        summary = self.poller.state.get(Sources.NODES)
        return summary is not None and summary is self._assembled.get(Sources.NODES)

    def _publish(self, state: State, unhurried: bool) -> None:
        def make() -> Snapshot:
            snapshot = self._assemble(state)
            self._live_nodes = sum(node.state == ALIVE for node in snapshot.cluster.nodes)
            self.on_snapshot(snapshot)
            return snapshot

        started = self.poller.clock.steady()
        try:
            self.poller.attempt(SNAPSHOT, make)
        finally:
            ended = self.poller.clock.steady()
            self._not_before = ended + rest_s(self._cost.after(ended - started), unhurried)
            self._assembling = False
            self.poller.wake()

    def _assemble(self, state: State) -> Snapshot:
        clock = self.poller.clock
        now, cluster = clock.steady(), self.blank._replace(time=round(clock.wall(), 3))
        self._bugs = []
        for step in list(self._steps):
            cluster = self._step(step, cluster, state, now)
        cluster = self._with_bugs(cluster, state)
        for step in (self._review, self._diagnose):
            cluster = self._step(step, cluster, state, now)
        return Snapshot(self._with_bugs(cluster, state), self.history, now)

    def _step(self, step: Step, cluster: Cluster, state: State, now: float) -> Cluster:
        """One step's fault must not cost the others' results."""
        try:
            return step(cluster, state, now)
        except Exception as bug:
            self._note_bug(bug)
            return cluster

    def _note_bug(self, bug: Exception) -> None:
        self.poller.on_bug()
        self._bugs.append(
            str(bug) if isinstance(bug, Problem) else f"a bug in raytop: {bug!r:.200}"
        )

    def _with_bugs(self, cluster: Cluster, state: State) -> Cluster:
        said = next(iter(self._bugs), state.get(Sources.RAYTOP, NOTHING).error)
        if not said or any(source.name == Sources.RAYTOP for source in cluster.sources):
            return cluster
        return cluster._replace(
            sources=(*cluster.sources, Source(Sources.RAYTOP, False, None, said))
        )

    def _diagnose(self, cluster: Cluster, _state: State, _now: float) -> Cluster:
        return diagnose(cluster, self._since_s, self.health)

    def _review(self, cluster: Cluster, _state: State, now: float) -> Cluster:
        if self._bugs and self._judge and not cluster.has_data:
            return cluster  # reviewing an empty cluster would end every finding
        restarted = (
            None not in (self._session, cluster.session) and self._session != cluster.session
        )
        if self._judge is None or restarted:
            self._judge, self.history = Judge(self._since_s, self._note_bug), History()
        self._session = cluster.session or self._session
        # Count time spent waiting for a slow source as observed, or timed rules never fire.
        poller = self.poller
        waited_s = min(now - poller.round_started, poller.timeout_s)
        self.history = self.history.add(cluster, max(poller.interval_s, waited_s))
        findings = self._judge.review(cluster, self.history)
        self.health = self._judge.health
        return cluster._replace(findings=findings)
