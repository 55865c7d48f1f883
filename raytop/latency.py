"""Lets a key press have the GIL to itself: workers step aside, and the cycle collector waits."""

import contextlib
import gc
import sys
import threading
from typing import Iterator

_LONGEST_WAIT_S = 0.05
_GIL_TURN_S = 0.001
_COLLECT_EVERY_S, _LULL_S = 60.0, 3.0
_ui_idle = threading.Event()
_ui_idle.set()


def shorten_gil_turns() -> None:
    """Busy workers then delay a key by milliseconds, not by tens of them."""
    sys.setswitchinterval(_GIL_TURN_S)


@contextlib.contextmanager
def handling_input() -> Iterator[None]:
    _ui_idle.clear()
    try:
        yield
    finally:
        _ui_idle.set()


def yield_to_ui() -> None:
    if not _ui_idle.is_set() and threading.current_thread() is not threading.main_thread():
        _ui_idle.wait(_LONGEST_WAIT_S)


class Collector:
    """Runs the cycle collector in a lull between keys, since it stops every thread.

    Snapshots hold no cycles. Only failed requests leave some, so once a minute is enough.
    """

    def __init__(self, now: float) -> None:
        gc.disable()
        self._typed, self._collected = float("-inf"), now

    def turn(self, now: float, typed: bool) -> None:
        self._typed = now if typed else self._typed
        waited_s, in_a_lull = now - self._collected, now - self._typed >= _LULL_S
        if waited_s >= (_COLLECT_EVERY_S if in_a_lull else 5 * _COLLECT_EVERY_S):
            self._collected = now
            gc.collect()
