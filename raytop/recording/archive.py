"""--record: which snapshots go to the file, and what a failed write means."""

from typing import Optional

from raytop import export
from raytop.errors import Problem
from raytop.findings.recent import recent
from raytop.model import Cluster
from raytop.recording import Recorder

EVERY_S = 10.0


def snapshot_line(cluster: Cluster, since_s: float = 3600.0) -> str:
    return export.to_json(export.without_quiet_actors(recent(cluster, since_s)))


class Archive:
    def __init__(self, path: str, interval_s: Optional[float], since_s: float = 3600.0) -> None:
        """An interval that the user chose holds for the recording too."""
        self._recorder, self._since_s = Recorder(path), since_s
        self._every_s = 0.9 * (interval_s or EVERY_S)  # a round may come a little early
        self._written = float("-inf")
        self.error: Optional[str] = None
        self.stored = 0

    def offer(self, cluster: Cluster, now: float, always: bool = False) -> None:
        """`now` is on the steady clock. A full disk is reported, and the watch goes on."""
        if cluster.has_data and (always or now - self._written >= self._every_s):
            self._written = now
            try:
                # A job's end is in at least one snapshot, however short --since is.
                self._recorder.write(snapshot_line(cluster, max(self._since_s, self._every_s * 3)))
                self.error, self.stored = None, self.stored + 1
            except Problem as problem:
                self.error = str(problem)

    def close(self) -> None:
        self._recorder.close()
