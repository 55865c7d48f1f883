"""Joins successive tails of a log into the lines that its view shows."""

from typing import List, Optional, Sequence

from raytop.model import LogStream
from raytop.text import clean_lines

KEPT_LINES = 10_000
LONGEST_LINE = 4000
_OVERLAP_LINES = 20
_SKIPPED = "[raytop: the log was replaced, or grew faster than it was read]"


def shown_lines(text: str) -> List[str]:
    return [line[:LONGEST_LINE] for line in clean_lines(text)]


def continued(last: LogStream, fresh: List[str]) -> LogStream:
    lines = joined(last.lines, fresh)
    if lines is None:
        lines = fresh if len(last.lines) <= 1 else [*last.lines, _SKIPPED, *fresh]
    extra = max(len(lines) - KEPT_LINES, 0)
    return LogStream(last.name, tuple(lines[extra:]), last.dropped + extra)


def joined(old: Sequence[str], fresh: List[str]) -> Optional[List[str]]:
    """None if they do not overlap. The last old line may have been unfinished, so it gives way."""
    whole = list(old[:-1])
    for end in range(len(fresh) - 1, 0, -1):
        shared = min(end, len(whole), _OVERLAP_LINES)
        if shared and fresh[end - shared : end] == whole[-shared:]:
            return whole + fresh[end:]
    return None
