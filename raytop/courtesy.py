"""Lets a key press have the GIL to itself: workers step aside at their next record."""

import contextlib
import threading
from typing import Iterator

_LONGEST_WAIT_S = 0.05
_calm = threading.Event()
_calm.set()


@contextlib.contextmanager
def hurrying() -> Iterator[None]:
    _calm.clear()
    try:
        yield
    finally:
        _calm.set()


def give_way() -> None:
    if not _calm.is_set() and threading.current_thread() is not threading.main_thread():
        _calm.wait(_LONGEST_WAIT_S)
