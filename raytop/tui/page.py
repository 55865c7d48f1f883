"""One place that the user can be: its panes, their cursors, and how they share the window."""

from typing import Dict, Hashable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from raytop.widgets import line
from raytop.widgets.context import Query, Target, Viewport
from raytop.widgets.graphics import Glyphs
from raytop.widgets.line import ACCENT, BOLD, BORDER, DIM, HEADING, KEY, PLAIN, Line
from raytop.widgets.panes import Pane, RowsPane

_MOST_KEPT_LINES = 1000


class Cursor:
    def __init__(self) -> None:
        self.item = 0
        self.top = 0  # the first line in view
        self.key: Hashable = None  # of its row, once the user has moved it
        self.left_the_end = False


class Slot(NamedTuple):
    pane: Pane
    cursor: Cursor
    y: int  # of its first row of items
    rows: int

    @property
    def lines(self) -> range:
        return range(self.cursor.top, min(self.cursor.top + self.rows, self.pane.line_count))

    @property
    def items(self) -> Sequence[int]:
        return self.pane.items_on(self.lines)

    def hidden(self, glyphs: Glyphs) -> str:
        """How many lines lie above and below."""
        counts = (self.lines.start, self.pane.line_count - self.lines.stop)
        return " ".join(
            f"{arrow}{count}" for arrow, count in zip(glyphs.arrows, counts) if count > 0
        )

    def select(self, item: int) -> None:
        pane, cursor = self.pane, self.cursor
        if pane.count:
            cursor.item = min(max(item, 0), pane.count - 1)
            cursor.key, cursor.left_the_end = pane.key(cursor.item), cursor.item < pane.count - 1
            self.scroll_to_cursor()

    def scroll_to_cursor(self) -> None:
        cursor, number = self.cursor, self.pane.line_of(self.cursor.item)
        top = min(max(cursor.top, number - self.rows + 1), number)
        cursor.top = max(min(top, self.pane.line_count - self.rows), 0)

    def move(self, lines: int) -> None:
        """Among ready-made rows it goes to the next that leads somewhere, or else scrolls."""
        pane, item = self.pane, self.cursor.item
        if abs(lines) == 1 and isinstance(pane, RowsPane):
            edge = self.lines.stop if lines > 0 else self.lines.start - 1
            ahead = (at for at in range(item + lines, edge, lines) if pane.target(at))
            found = next(ahead, edge)
            self.select(found if 0 <= found < pane.count else item)
        elif abs(lines) == 1 or pane.line_count != pane.count:
            self.select(pane.below(item, lines))
        else:
            self.cursor.top = max(min(self.cursor.top + lines, pane.line_count - self.rows), 0)
            self.select(item + lines)

    def next_match(self, wanted: str, start: int, direction: int) -> Optional[int]:
        """The first item from `start` on that matches. It goes round at either end."""
        count, matches = self.pane.count, self.pane.finder(wanted)
        items = ((start + direction * step) % count for step in range(count))
        return next(filter(matches, items), None)


def _name(pane: Pane) -> str:
    return "main" if pane.main else pane.title


def _heading_rows(pane: Pane) -> int:
    return len(pane.heading()) if pane.count else 0


def _frame_rows(pane: Pane, room: Viewport) -> int:
    return room.frame_rows if pane.title else 0


def _heights(panes: List[Pane], room: Viewport) -> List[int]:
    """Rows of items for each pane; 0 leaves it out. Each gets its least, then the main its fill."""
    heights, free = [0] * len(panes), room.height or 0
    needed = [pane.line_count or len(pane.empty_lines(room.width)) for pane in panes]
    order = sorted(range(len(panes)), key=lambda at: not panes[at].main)
    for at in order:
        pane = panes[at]
        edges = _heading_rows(pane) + _frame_rows(pane, room)
        least = max(pane.min_rows, 3) if pane.main or not pane.count else pane.min_rows
        rows = min(least, needed[at], free - edges)
        if rows > 0:
            heights[at], free = rows, free - rows - edges
    for at in order:
        if heights[at]:
            more = min(needed[at] - heights[at], free)
            heights[at], free = heights[at] + more, free - more
    titled = [at for at, pane in enumerate(panes) if heights[at] and pane.title]
    if titled and room.frame_rows:  # frames reach the bottom of the window
        heights[titled[-1]] += free
    return heights


class Page:
    def __init__(self, target: Target, query: Query) -> None:
        self.target, self.query = target, query
        self.slots: List[Slot] = []
        self._cursors: Dict[str, Cursor] = {}
        self._focus: Optional[str] = None
        self._drawn: Dict[Tuple[int, int], Line] = {}

    @property
    def focused(self) -> Optional[Slot]:
        slots = [slot for slot in self.slots if slot.pane.focusable]
        slots.sort(key=lambda slot: (_name(slot.pane) != self._focus, not slot.pane.main))
        return slots[0] if slots else None

    @property
    def selection(self) -> Optional[Target]:
        slot = self.focused
        return slot.pane.target(slot.cursor.item) if slot and slot.pane.count else None

    def focus(self, slot: Slot) -> None:
        self._focus = _name(slot.pane)

    def cycle_focus(self, direction: int) -> None:
        slots, current = [slot for slot in self.slots if slot.pane.focusable], self.focused
        if current:
            self.focus(slots[(slots.index(current) + direction) % len(slots)])

    def release(self) -> None:
        """Lets go of the snapshot. Else each page that was left would keep one in memory."""
        self.slots, self._drawn = [], {}

    def rewind(self) -> None:
        """After a new sort or filter, the top is what the user wants to see."""
        self._cursors.clear()

    def arrange(self, panes: List[Pane], top: int, room: Viewport) -> None:
        panes = [pane for pane in panes if pane.count or pane.empty]
        self.slots, self._drawn, y = [], {}, top
        for pane, rows in zip(panes, _heights(panes, room)):
            if rows:
                edge = _frame_rows(pane, room) // 2
                y += edge + _heading_rows(pane)
                slot = Slot(pane, self._cursors.setdefault(_name(pane), Cursor()), y, rows)
                _follow(slot)
                self.slots.append(slot)
                y += rows + edge

    def draw(self, width: int, glyphs: Glyphs, room: Viewport) -> Iterator[Line]:
        focused = self.focused
        for slot in self.slots:
            pane, has_focus, more = slot.pane, slot is focused, slot.hidden(glyphs)
            heading = pane.heading() if pane.count else []
            body = [self._line(slot, number, has_focus) for number in slot.lines]
            body = body or pane.empty_lines(room.width)[: slot.rows]
            body += [[]] * (slot.rows - len(body))
            if room.frame_rows and pane.title:
                yield from _framed(pane.title, heading + body, more, width, glyphs, has_focus)
                continue
            if heading and more and not has_focus:  # the footer tells of the focused one
                heading = [line.fit(heading[0], width - len(more)) + [(more, HEADING)]]
            yield from heading + body

    def _line(self, slot: Slot, number: int, has_focus: bool) -> Line:
        """Moving the cursor redraws two lines, not all."""
        if has_focus and number == slot.pane.line_of(slot.cursor.item):
            return slot.pane.line(number, slot.cursor.item)
        if len(self._drawn) > _MOST_KEPT_LINES:
            self._drawn.clear()
        if (slot.y, number) not in self._drawn:
            self._drawn[slot.y, number] = slot.pane.line(number)
        return self._drawn[slot.y, number]


def _follow(slot: Slot) -> None:
    """The selection follows its row when the order changes."""
    pane, cursor = slot.pane, slot.cursor
    cursor.item = max(min(cursor.item, pane.count - 1), 0)
    if pane.follows and not cursor.left_the_end:
        cursor.item = max(pane.count - 1, 0)
    elif cursor.key is None and isinstance(pane, RowsPane):
        cursor.item = next((at for at in range(min(pane.count, slot.rows)) if pane.target(at)), 0)
    elif cursor.key is not None and pane.count and pane.key(cursor.item) != cursor.key:
        found = next((at for at in range(pane.count) if pane.key(at) == cursor.key), cursor.item)
        cursor.top += pane.line_of(found) - pane.line_of(cursor.item)
        cursor.item = found
    slot.scroll_to_cursor()


def _framed(
    title: str, body: List[Line], more: str, width: int, glyphs: Glyphs, has_focus: bool
) -> Iterator[Line]:
    top_left, top_right, bottom_left, bottom_right, across, down = glyphs.box
    style = ACCENT if has_focus else BORDER
    name = line.clip([(f" {title} ", KEY if has_focus else BOLD)], width - 4)
    yield [
        (top_left + across, style),
        *name,
        (across * (width - 3 - line.width(name)) + top_right, style),
    ]
    for row in body:
        yield [(down, style), (" ", PLAIN), *line.fit(row, width - 4), (" ", PLAIN), (down, style)]
    more = more and f" {more} "
    yield [
        (bottom_left + across * (width - 3 - len(more)), style),
        (more, DIM),
        (across + bottom_right, style),
    ]
