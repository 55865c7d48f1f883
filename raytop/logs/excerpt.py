"""Keeps of a log of any size only what may tell why it failed."""

import math
import time
from collections import OrderedDict, deque
from typing import IO, Deque, Dict, List, Tuple

from raytop.logs.lines import decode

CHUNK_BYTES = 16 * 1024
TAIL_CHUNKS = 32
MOST_SHAPES = 12  # for each mark
# Every fatal report has one of these in or near it. Each costs a pass over the whole log.
# One byte is found many times faster than a word, so a byte that goes with it is looked for first.
_MARKS = {
    b"rror": b"r",
    b" in <module>": b"<",
    b" received at time=": b"*",
    b"Watchdog caught collective": b"W",
}
_NUMBERS = b"0123456789abcdef."

_Chunk = Tuple[int, bytes]  # its place in the log, and its bytes


class Excerpt:
    """A log's end, and the surroundings of the first and last of each shape of error line."""

    def __init__(self) -> None:
        self._count = 0
        self._tail: Deque[_Chunk] = deque(maxlen=TAIL_CHUNKS)
        self._shapes: Dict[bytes, "OrderedDict[bytes, List[List[_Chunk]]]"] = {
            mark: OrderedDict() for mark in _MARKS
        }
        self._unfinished: List[List[_Chunk]] = []  # these want the next chunk too

    def read(self, file: IO[bytes], until: float = math.inf) -> bool:
        """Takes the file from where it stands. False if it is not done by `until`."""
        for chunk in iter(lambda: file.read(CHUNK_BYTES) + file.readline(CHUNK_BYTES), b""):
            self._add(chunk)
            if time.monotonic() > until:
                return False
        return True

    def _add(self, data: bytes) -> None:
        if self._tail and len(self._tail[-1][1]) < CHUNK_BYTES:
            data = self._tail.pop()[1] + data  # a growing file comes in small pieces
        else:
            self._count += 1
        chunk = (self._count, data)
        for window in self._unfinished:
            window.append(chunk)
        self._unfinished = []
        for mark, shapes in self._shapes.items():
            at = data.find(mark) if _MARKS[mark] in data else -1
            if at >= 0:
                shape = data[at : at + 40].partition(b"\n")[0].translate(None, _NUMBERS)[:16]
                window = [self._tail[-1], chunk] if self._tail else [chunk]
                self._unfinished.append(window)
                shapes[shape] = [*shapes.pop(shape, ())][:1] + [window]
                if len(shapes) > MOST_SHAPES:
                    shapes.popitem(last=False)
        self._tail.append(chunk)

    def tail(self) -> str:
        return decode(b"".join(data for _, data in self._tail))

    def text(self) -> str:
        kept: Dict[int, bytes] = {}
        for shapes in self._shapes.values():
            for windows in shapes.values():
                kept.update(chunk for window in windows for chunk in window)
        kept.update(self._tail)
        parts = (kept[place] + (b"" if place + 1 in kept else b"\n") for place in sorted(kept))
        return decode(b"".join(parts))
