"""--record without the screen. Whatever becomes of the output, the recording goes on."""

import argparse
import contextlib
import time
from typing import Dict, Optional

from raytop import stdio
from raytop.model import Cluster
from raytop.output.outlet import Outlet, goes_nowhere
from raytop.recording.archive import EVERY_S, Archive

_LAST_WORDS_S = 1.0  # for what is still waiting when a signal ends the run


class BatchRecording:
    def __init__(self, options: argparse.Namespace, count: Optional[int]) -> None:
        self._archive = Archive(options.record, options.interval, options.since)
        self._endless, self._own_interval = count is None, options.interval is None
        self._outlets: Dict[int, Outlet] = {}
        self._discarded = self._endless and goes_nowhere(1)
        self._several = count != 1

    def __enter__(self) -> "BatchRecording":
        with contextlib.suppress(RuntimeError):  # under `ulimit -u`, the writes block
            if self._several:
                self._outlets = {descriptor: Outlet(descriptor) for descriptor in (1, 2)}
        stdio.diverted.update((key, outlet.write) for key, outlet in self._outlets.items())
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._archive.close()
        for outlet in self._outlets.values():
            outlet.drain(_LAST_WORDS_S if kind else None)
        stdio.diverted.clear()

    @property
    def stored(self) -> int:
        return self._archive.stored

    @property
    def is_unread(self) -> bool:
        """Whether nobody will see the output, so that it need not be made."""
        outlet = self._outlets.get(1)
        return self._discarded or (outlet is not None and isinstance(outlet.error, BrokenPipeError))

    def interval_s(self, usual_s: float) -> float:
        """With no reader, only the snapshots that are kept are worth taking."""
        return EVERY_S if self.is_unread and self._endless and self._own_interval else usual_s

    def offer(self, cluster: Cluster, last: bool) -> None:
        self._archive.offer(cluster, time.monotonic(), always=last or not self._endless)

    def troubles(self) -> Dict[str, Optional[str]]:
        outlet, said = self._outlets.get(1), None
        if outlet and outlet.error:
            said = f"cannot write the output: {outlet.error.strerror}; the recording goes on"
        elif outlet and outlet.dropped:
            said = "the output is not being read, so some is left out; the recording goes on"
        return {"record": self._archive.error, "output": said}
