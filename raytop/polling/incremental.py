"""A long list that is read whole now and then, and a few rows at a time in between."""

import itertools
import threading
from typing import Dict, Generic, Tuple, TypeVar

T = TypeVar("T")


class IncrementalList(Generic[T]):
    """A full list replaces every partial answer older than itself, and no newer one.

    Answers may arrive in any order, so take a ticket before each request. `rows` is replaced and
    never changed, so a reading may hold it. It stays the same object while nothing changes.
    """

    def __init__(self) -> None:
        self.rows: Dict[str, T] = {}
        self.revision = 0  # of `rows`
        self.lock = threading.RLock()
        self._tickets = itertools.count(1)
        self._full_ticket = 0
        self._partial: Dict[str, Tuple[int, T]] = {}

    def ticket(self) -> int:
        return next(self._tickets)

    def replace(self, rows: Dict[str, T], ticket: int) -> None:
        with self.lock:
            self._full_ticket = ticket
            self._partial = {key: each for key, each in self._partial.items() if each[0] > ticket}
            self._set({**rows, **{key: row for key, (_, row) in self._partial.items()}})

    def update(self, rows: Dict[str, T], ticket: int) -> None:
        with self.lock:
            if rows and ticket > self._full_ticket:
                self._partial.update((key, (ticket, row)) for key, row in rows.items())
                self._set({**self.rows, **rows})

    def _set(self, rows: Dict[str, T]) -> None:
        if rows != self.rows:
            self.rows = rows
            self.revision += 1
