"""The one rule for when a source is due, how long it rests, and how it backs off."""

import math
import random
import threading
from collections import deque
from typing import (
    Callable,
    Deque,
    Dict,
    Generic,
    Hashable,
    Iterable,
    List,
    NamedTuple,
    Optional,
    Sequence,
    Set,
    TypeVar,
)

K = TypeVar("K", bound=Hashable)

REST_FACTOR = 10  # a source that takes t seconds is left alone for 10 t


class Backoff(NamedTuple):
    """Doubles with each failure in a row. Jitter takes off up to half."""

    first_s: float = 1.0
    longest_s: float = 15.0

    def after(self, failures: int) -> float:
        delay_s = self.first_s * 2.0 ** min(max(failures - 1, 0), 16)
        return min(delay_s, self.longest_s) * random.uniform(0.5, 1.0)


USUAL = Backoff()
REFUSED_LOGIN = Backoff(15.0, 300.0)  # sites lock out those who keep trying
JOB_STEP = Backoff(5.0, 300.0)  # a Slurm job may have only so many steps


class Cost:
    """What some work takes: the lesser of its last two times, so one stall earns no long rest."""

    _last_s = 1.0  # until it is known

    def after(self, took_s: float) -> float:
        usual_s, self._last_s = min(took_s, self._last_s), took_s
        return usual_s


class Schedule:
    """One source's turns. Times are seconds on any steady clock."""

    def __init__(
        self,
        backoff: Backoff = USUAL,
        shortest_rest_s: float = 0.0,
        longest_rest_s: float = math.inf,
    ) -> None:
        self.started = self.not_before = -math.inf
        self.failures = 0
        self.version: Hashable = None
        self._backoff, self._cost = backoff, Cost()
        self._shortest_rest_s, self._longest_rest_s = shortest_rest_s, longest_rest_s

    def is_due(
        self, round_started: float, every_s: float, slack_s: float, version: Hashable
    ) -> bool:
        """Once a round at most, and every `every_s`; six times sooner if `version` has changed.

        This leaves out `not_before`, which counts from the present and not from the round.
        """
        if self.version is None:
            self.version = version
        waited_s = round_started - self.started
        due = waited_s > 0 and (self.failures > 0 or waited_s >= every_s - slack_s)
        return due or (version != self.version and waited_s >= every_s / 6)

    def succeeded(self, now: float, took_s: float = 0.0) -> None:
        self.failures = 0
        self.not_before = now + self._rest_s(took_s)

    def failed(self, now: float, took_s: float = 0.0, backoff: Optional[Backoff] = None) -> None:
        """A request that timed out has cost the other end as much as a slow answer."""
        self.failures += 1
        delay_s = (backoff or self._backoff).after(self.failures)
        self.not_before = now + max(delay_s, self._rest_s(took_s))

    def retry_now(self) -> None:
        self.started = self.not_before = -math.inf

    def _rest_s(self, took_s: float) -> float:
        rest_s = max(REST_FACTOR * self._cost.after(took_s), self._shortest_rest_s)
        return min(rest_s, self._longest_rest_s)


class PerKeySchedule(Generic[K]):
    """A Schedule for each of many keys, and the queue of those that wait for a worker."""

    def __init__(self, new_turn: Callable[[K], Schedule]) -> None:
        self.turns: Dict[K, Schedule] = {}
        self.pending: Set[K] = set()  # queued, or with a worker
        self._lock = threading.RLock()
        self._new_turn = new_turn
        self._queue: Deque[K] = deque()

    def keep(self, keys: Iterable[K]) -> None:
        """Makes these the keys."""
        self.turns = {key: self.turns.get(key) or self._new_turn(key) for key in keys}

    def due(self, round_started: float, slack_s: float, every_s: Callable[[K], float]) -> List[K]:
        """Each key once a round at most, so that a round ends. The longest wait comes first.

        A key whose `every_s` is infinite has its last answer.
        """
        due = [
            key
            for key, turn in self.turns.items()
            if key not in self.pending
            and turn.not_before <= round_started
            and every_s(key) < math.inf
            and turn.is_due(round_started, every_s(key), slack_s, None)
        ]
        return sorted(due, key=lambda key: self.turns[key].started)

    def enqueue(self, keys: Sequence[K], round_started: float, first: bool = False) -> None:
        with self._lock:
            for key in keys:
                self.turns[key].started = round_started
            self.pending.update(keys)
            if first:
                self._queue.extendleft(reversed(keys))
            else:
                self._queue.extend(keys)

    def take(self) -> Optional[K]:
        with self._lock:
            return self._queue.popleft() if self._queue else None

    def finish(self, key: K, ok: bool, now: float, took_s: float) -> None:
        with self._lock:
            turn = self.turns.get(key)
            if turn:
                (turn.succeeded if ok else turn.failed)(now, took_s)
            self.pending.discard(key)

    def drop_queue(self) -> int:
        """Says how many keys lost their turn."""
        with self._lock:
            dropped, self._queue = self._queue, deque()
            self.pending.difference_update(dropped)
            return len(dropped)
