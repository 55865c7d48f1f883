"""Takes each node's list of workers out of the summary, and decodes only those that changed.

They are half the work of decoding a summary, and Ray renews them only every 15 s.
"""

import json
from typing import Any, Dict, Iterable, Iterator, List, Optional, Tuple

from raytop.sources.ray.devices import Workers, listed_workers

_NAME = b'"coreWorkersStats": '  # inside a string its quotes would be escaped
_KEY_BYTES = 400  # they hold the first worker's address or id
_LONGEST = 1 << 17  # a longer list may stay in its place
_decode_at = json.JSONDecoder().raw_decode

Seen = Tuple[int, int, Workers]  # the length and the hash of a list's text, and its workers
Texts = Dict[bytes, Seen]  # by how each starts


class WorkerLists:
    """Of one reply."""

    def __init__(self, earlier: Texts) -> None:
        self.texts: Texts = {}
        self._earlier = earlier
        self._taken: List[Workers] = []

    def workers(self, listed: Any) -> Workers:
        """From a list, or from the number that stands in its place."""
        if type(listed) is int and 0 <= listed < len(self._taken):
            return self._taken[listed]
        return listed_workers(listed)

    def taken_out(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        held = b""
        for piece in pieces:
            held += piece
            if len(held) > 2 * _LONGEST:
                done, held = self._take(held, len(held) - _LONGEST)
                yield done
        yield b"".join(self._take(held, len(held)))

    def _take(self, held: bytes, stop: int) -> Tuple[bytes, bytes]:
        """Replaces the lists that begin before `stop`. Also gives what is left to look at."""
        parts: List[bytes] = []
        position, text = 0, held.decode("latin-1")  # a character for each byte
        while True:
            found = held.find(_NAME + b"[{", position, stop)
            if found < 0:
                end = max(position, stop - len(_NAME) - 1)
                return b"".join((*parts, held[position:end])), held[end:]
            start = found + len(_NAME)
            parts.append(held[position:start])
            position, known = start, self._list_at(held, text, start)
            if known:
                parts.append(b"%d" % len(self._taken))
                length, _, workers = known
                self._taken.append(workers)
                position += length

    def _list_at(self, held: bytes, text: str, start: int) -> Optional[Seen]:
        key = held[start : start + _KEY_BYTES]
        known = self._earlier.get(key)
        if not known or hash(held[start : start + known[0]]) != known[1]:
            try:
                listed, end = _decode_at(text, start)
            except ValueError:
                return None
            known = (end - start, hash(held[start:end]), listed_workers(listed))
        self.texts[key] = known
        return known
