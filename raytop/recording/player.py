"""Which snapshot is on screen: the present, a paused one, an earlier one, or a recording's."""

import contextlib
import time
from typing import NamedTuple, Optional

from raytop import units
from raytop.history import History
from raytop.model import Cluster, Log, Sources
from raytop.polling.monitor import SNAPSHOT, Monitor, Snapshot
from raytop.polling.poller import NOTHING, WATCH_S, OnDemand, Poller
from raytop.polling.schedule import Cost
from raytop.recording import LivePast, Recording, Timeline
from raytop.recording.archive import Archive, snapshot_line

SPEEDS = (1, 2, 5, 10, 30, 60, 300, 1800)
KEEP_EVERY_S = 9.0  # five rounds of 2 s, as in a recording
_KEEPING_SHARE = 200  # a large cluster is kept less often: 1/200 of the time at most
_LOADED = "loaded"
_LONGEST_PAUSE_S = 60.0  # a replay skips the rest of a longer gap
_FOLLOW_EVERY_S = 1.0  # a recording may still be growing
_LEAD_IN_S, _LEAD_IN_WORK_S = 900.0, 0.15  # of graph history, read after a jump


class Shown(NamedTuple):
    cluster: Cluster
    history: History
    recorded: bool  # read back from a timeline


class Player:
    """Its position is a time on the timeline. Snapshots are loaded in a worker."""

    is_replay = False

    def __init__(self, poller: Poller, timeline: Timeline, blank: Cluster) -> None:
        self.poller, self.timeline, self.blank = poller, timeline, blank
        self.shown: Optional[Shown] = None
        self.paused = self.has_had_data = False
        self.position: Optional[float] = None  # None is the present
        self._asked: Optional[float] = None
        self._loading = False

    def tick(self, on_demand: OnDemand) -> float:
        """Returns the seconds until it wants the next call."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def toggle_pause(self) -> None:
        raise NotImplementedError

    def status(self) -> str:
        raise NotImplementedError

    def notice(self) -> Optional[str]:
        return None

    def log(self) -> Optional[Log]:
        return None

    def age_s(self) -> Optional[float]:
        """Of the snapshot on screen, if that is meant to be the present."""
        return None

    def _history_at(self, index: int, cluster: Cluster) -> History:
        raise NotImplementedError

    def _index(self) -> int:
        if self.position is not None:
            return self.timeline.index_at(self.position)
        return self.timeline.index_at(self.shown.cluster.time if self.shown else 0.0)

    def go_to(self, index: int) -> None:
        if len(self.timeline):
            self.position = self.timeline.time_at(index)

    def step(self, count: int) -> None:
        self.paused = True
        self.go_to(self._index() + count)

    def seek(self, seconds: float) -> None:
        if len(self.timeline):
            here = self._index()
            there = self.timeline.index_at(self.timeline.time_at(here) + seconds)
            self.go_to(max(there, here + 1) if seconds > 0 else there)

    def to_finding(self, direction: int) -> bool:
        index = self.timeline.next_finding(self._index(), direction)
        if index is not None:
            self.paused = True
            self.go_to(index)
        return index is not None

    def _load_position(self) -> None:
        if self.position is None or not len(self.timeline):
            self._asked = None
            return
        moment = self.timeline.time_at(self._index())
        if moment != self._asked and not self._loading:
            self._asked, self._loading = moment, True
            self.poller.run("load", lambda: self._load(moment))

    def _load(self, moment: float) -> None:
        def load() -> None:
            index = self.timeline.index_at(moment)
            cluster = self.timeline.load(index)
            shown = Shown(cluster, self._history_at(index, cluster), True)
            if self.position is not None:
                self.shown, self.has_had_data = shown, True

        self.poller.attempt(_LOADED, load)
        self._loading = False
        self.poller.wake()


class Live(Player):
    def __init__(self, monitor: Monitor, archive: Optional[Archive], since_s: float) -> None:
        self._past = LivePast()
        super().__init__(monitor.poller, self._past, monitor.blank)
        self._monitor, self._archive, self._since_s = monitor, archive, since_s
        self._latest: Optional[Shown] = None
        self._latest_made = self._shown_made = 0.0
        self._keep_at, self._keeping = float("-inf"), Cost()
        self._paused_log: Optional[Log] = None
        monitor.on_snapshot = self._take

    def _take(self, snapshot: Snapshot) -> None:
        cluster = snapshot.cluster
        self._latest, self._latest_made = Shown(cluster, snapshot.history, False), snapshot.made
        self._show_latest()
        self.poller.wake()
        self.has_had_data = self.has_had_data or cluster.has_data
        if self._archive:
            self._archive.offer(cluster, snapshot.made)
        if cluster.has_data and snapshot.made >= self._keep_at:
            started = time.monotonic()
            self._past.add(cluster.time, snapshot_line(cluster, self._since_s), cluster.findings)
            cost_s = self._keeping.after(time.monotonic() - started)
            self._keep_at = snapshot.made + max(KEEP_EVERY_S, _KEEPING_SHARE * cost_s)

    def _show_latest(self) -> None:
        if self.position is None and (not self.paused or self.shown is None):
            self.shown, self._shown_made = self._latest, self._latest_made

    def tick(self, on_demand: OnDemand) -> float:
        self._load_position()
        return self._monitor.tick(on_demand._replace(recording=self._archive is not None))

    def close(self) -> None:
        self._monitor.close()
        if self._archive:
            self._archive.close()

    def toggle_pause(self) -> None:
        self._paused_log = self.log()
        self.paused, self.position = not self.paused, None
        self._show_latest()

    def go_to(self, index: int) -> None:
        if index >= len(self.timeline):
            self.paused, self.position = False, None
            self._show_latest()
        elif len(self.timeline):
            self.paused = True
            super().go_to(index)

    def step(self, count: int) -> None:
        index = self._index()
        # From the present, the newest kept snapshot is already a step back.
        present = self.shown if self.position is None and len(self.timeline) else None
        if count < 0 and present and self.timeline.time_at(index) < present.cluster.time:
            count += 1
        self.go_to(index + count)

    def _history_at(self, index: int, cluster: Cluster) -> History:
        return self._monitor.history

    def status(self) -> str:
        if self.position is not None and self._latest:
            return f"PAST -{units.duration(self._latest.cluster.time - self.position)}"
        return "PAUSED" if self.paused else "REC" if self._archive else ""

    def notice(self) -> Optional[str]:
        errors = (self.poller.state.get(name, NOTHING).error for name in (SNAPSHOT, _LOADED))
        return next(filter(None, (self._archive.error if self._archive else None, *errors)), None)

    def log(self) -> Optional[Log]:
        log: Optional[Log] = self.poller.value(Sources.LOG)
        held = self._paused_log
        return held if self.paused and held and log and held.subject == log.subject else log

    def age_s(self) -> Optional[float]:
        return (
            self.poller.clock.steady() - self._shown_made
            if self.position is None and self.shown
            else None
        )


class Replay(Player):
    is_replay = True

    def __init__(self, recording: Recording) -> None:
        super().__init__(Poller(1.0, 1.0), recording, Cluster(recording.time_at(0)))
        self._recording, self.position = recording, recording.time_at(0)
        self.speed = SPEEDS[0]
        self._ticked = time.monotonic()
        self._indexing = self._closed = False
        self._follow_at = 0.0
        self._history, self._history_index = History(), -1

    def tick(self, on_demand: OnDemand) -> float:
        now, timeline = time.monotonic(), self.timeline
        due = self._recording.progress < 1 or now >= self._follow_at
        if due and not self._indexing and self.shown:
            self._indexing, self._follow_at = True, now + _FOLLOW_EVERY_S
            self.poller.run("index", self._index_a_while)
        elapsed_s, self._ticked = now - self._ticked, now
        if not self.paused and self.position is not None:
            self.position = min(
                self.position + elapsed_s * self.speed, timeline.time_at(len(timeline))
            )
            following = timeline.time_at(self._index() + 1)
            self.position = max(self.position, following - _LONGEST_PAUSE_S)
        self._load_position()
        return 1.0 if self.paused or self._at_end() else WATCH_S

    def _index_a_while(self) -> None:
        until = time.monotonic() + WATCH_S
        with contextlib.suppress(Exception):  # closing the file under it, on the way out
            self._recording.follow()
            while not self._closed and self._recording.index_some() and time.monotonic() < until:
                pass
        self._indexing = False
        self.poller.wake()

    def _at_end(self) -> bool:
        return self._recording.progress >= 1 and self._index() >= len(self.timeline) - 1

    def close(self) -> None:
        self._closed = True
        self.poller.close()
        self._recording.close()

    def toggle_pause(self) -> None:
        self.paused, self._ticked = not self.paused, time.monotonic()

    def change_speed(self, direction: int) -> None:
        self.speed = SPEEDS[min(max(SPEEDS.index(self.speed) + direction, 0), len(SPEEDS) - 1)]

    def _history_at(self, index: int, cluster: Cluster) -> History:
        """Playing on extends it. After a jump, as much as can be read at once is read."""
        timeline, here = self.timeline, self.timeline.time_at(index)
        gaps = [
            timeline.time_at(at + 1) - timeline.time_at(at)
            for at in range(max(index - 4, 0), index + 2)
        ]
        interval_s = min((gap for gap in gaps if gap > 0), default=10.0)
        onward = 0 <= self._history_index < index
        earlier, until = [], time.monotonic() + _LEAD_IN_WORK_S
        for at in range(index - 1, self._history_index if onward else -1, -1):
            if time.monotonic() > until or here - timeline.time_at(at) > _LEAD_IN_S:
                break
            earlier.append(timeline.load(at))
        history = self._history if onward else History()
        for each in (*reversed(earlier), cluster):
            history = history.add(each, interval_s)
        self._history, self._history_index = history, index
        return history

    def status(self) -> str:
        state = "END" if self._at_end() else "PAUSED" if self.paused else f"x{self.speed}"
        return f"REPLAY {self._index() + 1}/{len(self.timeline)} {state}"

    @property
    def progress(self) -> float:
        return self._recording.progress

    def notice(self) -> Optional[str]:
        skipped = self._recording.skipped
        return self.poller.state.get(_LOADED, NOTHING).error or (skipped and f"Replay {skipped}.")
