"""A total time limit for a request.

A socket's time-out is per read, so a reply that drips never meets it. Each request instead
lends its socket to a Deadline, and the main thread shuts the sockets of those that are overdue.
"""

import contextlib
import socket
import threading
import time
from typing import Iterator, Optional, Set

_open: Set["Deadline"] = set()
_local = threading.local()


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds
        self._owner = getattr(_local, "owner", None)
        self._socket: Optional[socket.socket] = None
        self._lock = threading.RLock()  # its own: behind a shared one, keys would queue too

    def __enter__(self) -> "Deadline":
        _local.deadline = self
        _open.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        _local.deadline = None
        _open.discard(self)
        self._hold(None)

    @property
    def left_s(self) -> float:
        return self._end - time.monotonic()

    def _hold(self, held: Optional[socket.socket]) -> None:
        with self._lock:
            before, self._socket = self._socket, held
        if before is not None:
            before.close()

    def _shut(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._socket is not None:
                self._socket.shutdown(socket.SHUT_RDWR)


def guard(connected: socket.socket) -> None:
    """Puts a socket under this thread's deadline, if it has one."""
    deadline: Optional[Deadline] = getattr(_local, "deadline", None)
    if deadline is not None:
        # A copy, because TLS and http.client both give up the original while still reading.
        copy = socket.fromfd(connected.fileno(), socket.AF_INET, socket.SOCK_STREAM)
        deadline._hold(copy)
        if deadline.left_s <= 0:
            deadline._shut()


@contextlib.contextmanager
def owned_by(owner: object) -> Iterator[None]:
    """Marks the deadlines that this thread makes, for `shut_all`."""
    _local.owner = owner
    try:
        yield
    finally:
        _local.owner = None


def shut_overdue() -> None:
    for deadline in _open.copy():
        if deadline.left_s <= 0:
            deadline._shut()


def shut_all(owner: object) -> None:
    for deadline in _open.copy():
        if deadline._owner is owner:
            deadline._shut()
