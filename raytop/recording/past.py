"""The live screen's own past."""

import zlib
from typing import Iterable, List

from raytop import export
from raytop.model import MIB, Cluster, Finding
from raytop.recording.timeline import Timeline, alarms_of

CAP_BYTES = 16 * MIB
_OVERHEAD_BYTES = 64  # of a bytes object and its place in the index


class LivePast(Timeline):
    """The newest snapshots that fit the cap, compressed. Indexes shift, so hold on to a time."""

    def __init__(self, cap_bytes: int = CAP_BYTES) -> None:
        super().__init__()
        self.cap_bytes = cap_bytes
        self.size_bytes = 0
        self._packed: List[bytes] = []

    def add(self, time: float, line: str, findings: Iterable[Finding]) -> None:
        packed = zlib.compress(line.encode("utf-8"), 3)
        alarms = alarms_of(findings)
        with self._lock:
            self._packed.append(packed)
            self._append(time, alarms)
            self.size_bytes += len(packed) + _OVERHEAD_BYTES
            while self._packed and self.size_bytes > self.cap_bytes:
                self.size_bytes -= len(self._packed.pop(0)) + _OVERHEAD_BYTES
                del self._times[0], self._raises_alarm[0]

    def load(self, index: int) -> Cluster:
        with self._lock:
            packed = self._packed[self._clamped(index)]
        return export.from_json(zlib.decompress(packed))
