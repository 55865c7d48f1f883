"""What is remembered from one review of a cluster to the next.

Anything that a review does not touch is forgotten, so the memory is never larger than the cluster.
"""

from typing import Any, Dict, Hashable, NamedTuple, Optional, Set

from raytop.history import History

LONGEST_PAUSE_S = 120.0  # an unproven streak that is unseen for longer starts again
_FEWEST_LOOKS = 3  # however long the interval, two readings are no trend


class Streak(NamedTuple):
    """A condition that has held at every look."""

    began_s: float  # on Memory.uptime_s
    held_s: float = 0.0  # only the time that readings cover
    looks: int = 1
    proven: bool = False  # it has held long enough, so now only a reading can end it
    paused_s: float = 0.0
    node_id: Optional[str] = None
    level: float = 0.0


class Memory:
    def __init__(self) -> None:
        self.uptime_s = 0.0  # since the first review; unlike the clock, it never goes back
        self.step_s = 0.0  # the time that this review's readings cover; 0 after a gap
        self._elapsed_s = 0.0
        self._time: Optional[float] = None
        self._streaks: Dict[Hashable, Streak] = {}
        self._earlier_streaks: Dict[Hashable, Streak] = {}
        self._notes: Dict[Hashable, Any] = {}
        self._earlier_notes: Dict[Hashable, Any] = {}

    def begin(self, now: float, history: History, unseen_nodes: Set[str]) -> None:
        self._elapsed_s = 0.0 if self._time is None else max(now - self._time, 0.0)
        self._time = now
        self.uptime_s += self._elapsed_s
        covered_s = history.frames[-1].span_s if history.frames else 0.0
        self.step_s = self._elapsed_s if self._elapsed_s <= covered_s + 0.5 else 0.0
        self._earlier_streaks, self._streaks = self._streaks, {}
        self._earlier_notes, self._notes = self._notes, {}
        if self._elapsed_s - self.step_s > LONGEST_PAUSE_S:
            streaks = self._earlier_streaks.items()
            self._earlier_streaks = {key: streak for key, streak in streaks if streak.proven}
        for key, streak in self._earlier_streaks.items():
            if streak.node_id in unseen_nodes:
                self.pause(key)

    @property
    def follows_a_gap(self) -> bool:
        """Whether time has passed, since the review before, that no reading covers."""
        return self._elapsed_s > self.step_s

    def streak(
        self,
        key: Hashable,
        needs_s: float,
        node_id: Optional[str] = None,
        level: float = 0.0,
        drift: float = 0.0,
    ) -> Streak:
        """Notes that a condition holds now. It pauses by itself while its node is stale.

        It starts again if `level` has moved by more than `drift` since it began.
        """
        streak = self._earlier_streaks.get(key)
        if streak is None or abs(level - streak.level) > drift:
            streak = Streak(self.uptime_s, node_id=node_id, level=level)
        else:
            step_s = 0.0 if streak.paused_s else self.step_s
            held_s, looks = streak.held_s + step_s, streak.looks + (step_s > 0)
            proven = held_s >= needs_s and looks >= _FEWEST_LOOKS
            streak = Streak(streak.began_s, held_s, looks, proven, 0.0, node_id, streak.level)
        self._streaks[key] = streak
        return streak

    def pause(self, key: Hashable) -> Optional[Streak]:
        """Notes that a condition cannot be judged now: its streak neither grows nor ends."""
        last = self._earlier_streaks.get(key)
        if last is None or (last.paused_s > LONGEST_PAUSE_S and not last.proven):
            return None
        self._streaks[key] = last._replace(paused_s=last.paused_s + self._elapsed_s)
        return last

    def keep_the_untouched(self) -> None:
        """For a review in which a rule failed before it reached its streaks and notes."""
        for key in self._earlier_streaks.keys() - self._streaks.keys():
            self.pause(key)
        self._notes = {**self._earlier_notes, **self._notes}

    def recall(self, key: Hashable, default: Any = None) -> Any:
        """What the review before this one kept."""
        return self._earlier_notes.get(key, default)

    def keep(self, key: Hashable, note: object) -> None:
        self._notes[key] = note

    def known_for_s(self, key: Hashable) -> float:
        """How long ago a fact was first noted, gaps included."""
        first_s: float = self.recall(key, self.uptime_s)
        self.keep(key, first_s)
        return self.uptime_s - first_s

    def __len__(self) -> int:
        return len(self._streaks) + len(self._notes)
