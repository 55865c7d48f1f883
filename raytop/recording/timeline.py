"""Snapshots in the order that they were taken, for one writer and one reader."""

import abc
import bisect
import threading
from array import array
from typing import FrozenSet, Iterable, Optional, Tuple

from raytop.errors import Problem
from raytop.findings.rule import Identity, identity
from raytop.model import INFO, Cluster, Finding

Alarms = FrozenSet[Tuple[Identity, str]]


def alarms_of(findings: Iterable[Finding]) -> Alarms:
    return frozenset((identity(each), each.severity) for each in findings if each.severity != INFO)


class Timeline(abc.ABC):
    """An index out of range means the nearest end: the range may have moved since it was taken."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._times = array("d")
        self._raises_alarm = bytearray()
        self._alarms: Alarms = frozenset()
        self._shift_s = 0.0

    def __len__(self) -> int:
        return len(self._times)

    @abc.abstractmethod
    def load(self, index: int) -> Cluster: ...

    def time_at(self, index: int) -> float:
        """Always rising, so it can stand for a snapshot and pace a replay.

        It is the snapshot's own time except after the clock went back: show `load(index).time`.
        """
        with self._lock:
            return self._times[self._clamped(index)]

    def index_at(self, time: float) -> int:
        """Of the last snapshot at or before `time`, or else the first."""
        with self._lock:
            return max(bisect.bisect_right(self._times, time) - 1, 0)

    def next_finding(self, index: int, step: int = 1) -> Optional[int]:
        """The nearest snapshot that way with a warning or a critical that the one before lacks."""
        with self._lock:
            if step > 0:
                found = self._raises_alarm.find(1, max(index + 1, 0))
            else:
                found = self._raises_alarm.rfind(1, 0, max(index, 0))
        return None if found < 0 else found

    def _clamped(self, index: int) -> int:
        if not self._times:
            raise Problem("there is no earlier snapshot yet")
        return min(max(index, 0), len(self._times) - 1)

    def _append(self, time: float, alarms: Alarms) -> None:
        """Call with the lock held."""
        last = self._times[-1] if self._times else float("-inf")
        if time > last:
            self._shift_s = 0.0
        elif time + self._shift_s <= last:
            self._shift_s = last - time + (0.001 if time + self._shift_s == last else 1.0)
        self._raises_alarm.append(not alarms <= self._alarms)
        self._alarms = alarms
        self._times.append(time + self._shift_s)
