"""Runs the feeds in rounds, and turns each round's readings into a snapshot."""

import time
from typing import TYPE_CHECKING, Callable, NamedTuple, Optional, Sequence

from raytop.errors import Problem
from raytop.history import History
from raytop.model import Cluster, Source
from raytop.poller import REST_FACTOR, WATCH_S, Cost, Feed, Poller, State, Wants

if TYPE_CHECKING:
    from raytop.findings import Judge

Step = Callable[[Cluster, State, float], Cluster]

SNAPSHOT = "snapshot"
SLOW_ROUND_S = 1.0  # the screen waits no longer than this for a round's last source
RENEWED_S = 5.0  # Ray's readings change no more often
_NO_WANTS = Wants()


class Snapshot(NamedTuple):
    cluster: Cluster
    history: History
    made: float  # on the steady clock


def rest_s(took_s: float, unhurried: bool) -> float:
    """Between two snapshots. Unless the user waits for one, a large cluster's come less often."""
    return max(3 * took_s, min(REST_FACTOR * took_s, RENEWED_S - took_s) * unhurried)


class Monitor:
    def __init__(
        self,
        poller: Poller,
        feeds: Sequence[Feed],
        steps: Sequence[Step],
        blank: Cluster,
        since_s: float,
    ) -> None:
        """`blank` says what is watched, before anything is known of it."""
        self.poller, self.blank = poller, blank
        self.history = History()
        self.on_snapshot: Callable[[Snapshot], None] = lambda _: None  # called in the worker
        self._feeds, self._steps, self._since_s = feeds, steps, since_s
        self._judge: Optional["Judge"] = None
        self._session: Optional[str] = None
        self._assembled: State = {}
        self._assembled_round: Optional[float] = None
        self._assembling = False
        self._rested, self._cost = float("-inf"), Cost()

    def close(self) -> None:
        for feed in self._feeds:
            feed.close()
        self.poller.close()

    def snapshot(self, wants: Wants = _NO_WANTS, timeout_s: Optional[float] = None) -> Cluster:
        """Runs one round and waits for it, though never past the time-out."""
        self.begin(wants)
        return self.finish(wants, timeout_s)

    def begin(self, wants: Wants) -> None:
        self.poller.round_started = self.poller.clock.steady()
        self._advance(wants)

    def finish(self, wants: Wants, timeout_s: Optional[float] = None) -> Cluster:
        """Called again in the same round, it fetches only what `wants` adds."""
        poller = self.poller
        limit_s = poller.timeout_s + 2 * WATCH_S if timeout_s is None else timeout_s
        give_up = time.monotonic() + limit_s
        while not self._advance(wants) and time.monotonic() < give_up:
            poller.wait(min(WATCH_S, give_up - time.monotonic()))
        return self._assemble(poller.state.copy()).cluster

    def idle(self, seconds: float) -> None:
        """Sleeps between rounds, while the deadlines of late requests are still kept."""
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            self.poller.wait(min(until - time.monotonic(), 5 * WATCH_S))

    def tick(self, wants: Wants) -> float:
        """For the screen: never blocks, and says how soon to call again.

        `state[SNAPSHOT]` is made in a worker, once for each round, and again if more comes late.
        """
        poller = self.poller
        now = poller.clock.steady()
        if now - poller.round_started >= poller.interval_s:
            poller.round_started = now
        settled, running_s = self._advance(wants), now - poller.round_started
        if self._assembled_round != poller.round_started:
            due = settled or running_s >= min(SLOW_ROUND_S, poller.interval_s / 2)
        else:
            due = settled and self._has_news()
        if due and not self._assembling and now >= self._rested:
            self._assembling, self._assembled_round = True, poller.round_started
            earlier, self._assembled = self._assembled, poller.state.copy()
            state = self._assembled
            unhurried = settled and not (wants.actor_ids or wants.train)
            poller.run("assemble", lambda: self._publish(state, unhurried))
            poller.run("assemble", earlier.clear)  # freeing large readings would hold up a key
        elif due or not settled:
            return WATCH_S
        return poller.interval_s - running_s

    def _advance(self, wants: Wants) -> bool:
        # A worker that finishes during the ticks may have unblocked a feed that has had its turn.
        poller = self.poller
        finished = poller.finished
        for feed in self._feeds:
            feed.tick(poller, wants)
        if poller.busy or poller.finished != finished:
            return False
        return all(feed.settled(poller) for feed in self._feeds)

    def _has_news(self) -> bool:
        """Of what is polled, that is: pushed readings come all the time and wait for the round."""
        state = self.poller.state
        return any(state.get(name) is not self._assembled.get(name) for name in self.poller.polled)

    def _publish(self, state: State, unhurried: bool) -> None:
        def make() -> Snapshot:
            snapshot = self._assemble(state)
            self.on_snapshot(snapshot)
            return snapshot

        started = self.poller.clock.steady()
        try:
            self.poller.attempt(SNAPSHOT, make)
        finally:
            ended = self.poller.clock.steady()
            self._rested = ended + rest_s(self._cost.after(ended - started), unhurried)
            self._assembling = False
            self.poller.wake()

    def _assemble(self, state: State) -> Snapshot:
        clock = self.poller.clock
        now, cluster = clock.steady(), self.blank._replace(time=round(clock.wall(), 3))
        for step in (*self._steps, self._review):
            try:
                cluster = step(cluster, state, now)
            except Exception as bug:  # one step's fault must not cost the others' results
                self.poller.on_bug()
                said = str(bug) if isinstance(bug, Problem) else f"a bug in raytop: {bug!r:.200}"
                cluster = cluster._replace(
                    sources=(*cluster.sources, Source("raytop", False, None, said))
                )
        return Snapshot(cluster, self.history, now)

    def _review(self, cluster: Cluster, _state: State, _now: float) -> Cluster:
        from raytop.findings import Judge  # not before the first requests are out

        restarted = self._session not in (None, cluster.session)
        if self._judge is None or restarted:
            self._judge, self.history = Judge(self._since_s), History()
        self._session = cluster.session
        self.history = self.history.add(cluster, self.poller.interval_s)
        return cluster._replace(findings=self._judge.review(cluster, self.history))
