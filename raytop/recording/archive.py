"""--record: which snapshots go to the file, and what a failed write means."""

from typing import Optional

from raytop import export
from raytop.errors import Problem
from raytop.model import Cluster
from raytop.recording import Recorder

EVERY_S = 10.0


def snapshot_line(cluster: Cluster) -> str:
    return export.to_json(export.without_quiet_actors(cluster))


class Archive:
    def __init__(self, path: str, interval_s: Optional[float]) -> None:
        """An interval that the user chose holds for the recording too."""
        self._recorder = Recorder(path)
        self._every_s = 0.9 * (interval_s or EVERY_S)  # a round may come a little early
        self._written = float("-inf")
        self.error: Optional[str] = None
        self.stored = 0

    def offer(self, cluster: Cluster, now: float, always: bool = False) -> None:
        """`now` is on the steady clock. A full disk is reported, and the watch goes on."""
        if cluster.has_data and (always or now - self._written >= self._every_s):
            self._written = now
            try:
                self._recorder.write(snapshot_line(cluster))
                self.error, self.stored = None, self.stored + 1
            except Problem as problem:
                self.error = str(problem)

    def close(self) -> None:
        self._recorder.close()
