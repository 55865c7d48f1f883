"""A total time limit for a request.

A socket's time-out is per read, so a reply that drips never meets it. Each request instead
lends its socket to a Deadline, and the main thread shuts the sockets of those that are overdue.
"""

import contextlib
import socket
import threading
import time
from typing import Optional, Set

_lock = threading.RLock()
_open: Set["Deadline"] = set()
_local = threading.local()


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds
        self._socket: Optional[socket.socket] = None

    def __enter__(self) -> "Deadline":
        _local.deadline = self
        with _lock:
            _open.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        _local.deadline = None
        with _lock:
            _open.discard(self)
            self._hold(None)

    @property
    def left_s(self) -> float:
        return self._end - time.monotonic()

    def _hold(self, held: Optional[socket.socket]) -> None:
        if self._socket is not None:
            self._socket.close()
        self._socket = held

    def _shut(self) -> None:
        if self._socket is not None:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)


def guard(connected: socket.socket) -> None:
    """Puts a socket under this thread's deadline, if it has one."""
    deadline: Optional[Deadline] = getattr(_local, "deadline", None)
    if deadline is not None:
        # A copy, because TLS and http.client both give up the original while still reading.
        copy = socket.fromfd(connected.fileno(), socket.AF_INET, socket.SOCK_STREAM)
        with _lock:
            deadline._hold(copy)
            if deadline.left_s <= 0:
                deadline._shut()


def shut_overdue(everything: bool = False) -> None:
    with _lock:
        for deadline in list(_open):
            if everything or deadline.left_s <= 0:
                deadline._shut()
