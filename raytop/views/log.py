"""A log's streams, each a pane that follows its end."""

from typing import Callable, Hashable, List, NamedTuple, Optional, Tuple

from raytop import text
from raytop.model import Log, LogStream
from raytop.widgets import line
from raytop.widgets.context import Context, Viewport
from raytop.widgets.line import HEADING, MATCH, PLAIN, WARN, Line
from raytop.widgets.panes import Pane, highlighted, notes


class Reader(NamedTuple):
    """How the user reads it."""

    search: str = ""
    wrapped: bool = True
    shift: int = 0  # cells scrolled to the right, when not wrapped


class LogPane(Pane):
    follows = True

    def __init__(self, title: str, stream: LogStream, reader: Reader, room: Viewport) -> None:
        self.title, self._stream, self._reader = f"{title}: {stream.name}", stream, reader
        self._cells, self._framed = max(room.width or 80, 2), bool(room.frame_rows)
        self._parts: List[Tuple[int, int, int]] = []  # line, start, end
        for number, words in enumerate(stream.lines):
            start = 0
            while reader.wrapped and 2 * (len(words) - start) > self._cells:
                end = start + len(text.clip(words[start : start + self._cells], self._cells))
                if end >= len(words):
                    break
                self._parts.append((number, start, end))
                start = end
            self._parts.append((number, start if reader.wrapped else reader.shift, len(words)))
        self.count, self.empty = len(self._parts), f"{self.title} is empty."

    def heading(self) -> List[Line]:
        return (
            [] if self._framed else [line.fit([(self.title, HEADING)], self._cells, fill=HEADING)]
        )

    def line(self, number: int, selected: Optional[int] = None) -> Line:
        place, start, end = self._parts[number]
        words, wanted = self._stream.lines[place], self._reader.search.lower()
        drawn: Line = []
        found = words.lower().find(wanted, max(start - len(wanted) + 1, 0)) if wanted else -1
        while 0 <= found < end:
            after = min(found + len(wanted), end)
            drawn += [(words[start:found], PLAIN), (words[max(found, start) : after], MATCH)]
            start, found = after, words.lower().find(wanted, found + len(wanted))
        drawn.append((words[start:end], PLAIN))
        at_rest = number != selected or number == self.count - 1
        return drawn if at_rest else highlighted(drawn, self._cells)

    def key(self, item: int) -> Hashable:
        place, start, _ = self._parts[item]
        return place + self._stream.dropped, start if self._reader.wrapped else 0

    def finder(self, wanted: str) -> Callable[[int], bool]:
        def matches(item: int) -> bool:
            place, start, end = self._parts[item]
            words = self._stream.lines[place].lower()
            return 0 <= words.find(wanted.lower(), start if self._reader.wrapped else 0) < end

        return matches


def page(
    subject: Tuple[str, str], log: Optional[Log], reader: Reader, context: Context, room: Viewport
) -> List[Pane]:
    actor = context.actors.get(subject[1])
    title = f"{subject[0]} {actor.label if actor else context.job_title(subject[1])}"
    if context.recorded:
        return [notes([f"The log of {title} was not recorded."], room, WARN)]
    if log is None or log.subject != subject:
        return [notes([f"Reading the log of {title}..."], room)]
    panes: List[Pane] = [LogPane(title, stream, reader, room) for stream in log.streams]
    for pane in panes:
        pane.min_rows = min(max(pane.count, 1), max((room.height or 24) // 2 - 3, 1))
    return [*panes, notes([f"Log of {title}: {log.note}"] if log.note else [], room, WARN)]
