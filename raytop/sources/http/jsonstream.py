"""Decodes the one big collection in a JSON reply an item at a time.

One `json.loads` of 20 MB would hold the GIL, and so the keys, and take over 100 MiB.
"""

import codecs
import json
import re
from typing import Any, Callable, Iterable, Optional

from raytop.errors import Problem
from raytop.latency import yield_to_ui
from raytop.model import MIB

LONGEST_VALUE = 4 * MIB  # of one item, and of all that stands around the collection
MOST_ITEMS = 100_000

_decode_at = json.JSONDecoder().raw_decode
_between = re.compile(r"[\s,]*").match
_member_name = re.compile(r'"[^"\\]*"\s*:\s*').match


class _Text:
    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces = iter(pieces)
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self.held = ""

    def read_on(self, start: int = 0) -> bool:
        """Drops what is before `start` and doubles the rest, so retries stay linear."""
        parts = [self.held[start:]]
        wanted = len(parts[0])
        if wanted > LONGEST_VALUE:
            raise Problem(f"a value in the reply is over the limit of {LONGEST_VALUE // MIB} MiB")
        for piece in self._pieces:
            parts.append(self._decode(piece))
            wanted -= len(piece)
            if wanted < 0:
                break
        self.held = "".join(parts)
        return len(parts) > 1

    def rest(self) -> str:
        while self.read_on():
            pass
        return self.held


def decode(pieces: Iterable[bytes]) -> Any:
    return json.loads(_Text(pieces).rest())


def decode_around(pieces: Iterable[bytes], opening: str, take: Callable[[Any], None]) -> Any:
    """Hands `take` each value of the list or object whose bracket `opening` ends with.

    Returns the reply with that collection empty. Raises ValueError if there is none.
    """
    text = _Text(pieces)
    found: Optional[Any] = None
    while not found:
        if not text.read_on():
            reply = json.loads(text.held)
            said = reply.get("msg") if isinstance(reply, dict) else None
            raise ValueError(str(said)[:200] if said else "JSON of another shape")
        found = re.search(opening, text.held)
    before, position = text.held[: found.end()], found.end()
    closing = "]" if before.endswith("[") else "}"
    for _ in range(MOST_ITEMS):
        while True:
            held = text.held
            start = position = _between(held, position).end()  # type: ignore[union-attr]
            if held.startswith(closing, start):
                text.read_on(start)
                return json.loads(before + text.rest())
            name = _member_name(held, start) if closing == "}" else None
            try:
                item, position = _decode_at(held, name.end() if name else start)
                if position < len(held) and (name or closing == "]"):
                    break
            except ValueError:
                pass
            if not text.read_on(start):
                raise ValueError("JSON that is broken or cut short")
            position = 0
        take(item)
        yield_to_ui()
    raise Problem(f"the reply is over the limit of {MOST_ITEMS:,} records")
