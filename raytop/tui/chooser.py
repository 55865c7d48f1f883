"""The list of the user's Slurm jobs, to choose the one to watch."""

import contextlib
import os
from typing import List, Optional, Sequence, Tuple

from raytop import text
from raytop.stdio import wait_until_ready
from raytop.tui.keyboard import Key, Keyboard, Mouse
from raytop.tui.terminal import Terminal
from raytop.widgets import line
from raytop.widgets.line import BOLD, DIM, KEY, PLAIN, SELECTED, Line

Row = Tuple[str, str, str]  # id, name, state
_ABOVE, _BELOW = 3, 1  # lines that are not rows
_LONGEST_NAME = 32
_REDRAW_S, _ESCAPE_WAIT_S = 0.25, 0.03


class Chooser:
    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = rows
        self._cursor = self._top = 0
        self._page = 1
        self.done = self.went_back = False
        self.chosen: Optional[str] = None

    def press(self, key: Key) -> None:
        if isinstance(key, Mouse):
            self._point(key)
            return
        count = len(self._rows)
        moves = {"Up": -1, "k": -1, "Down": 1, "j": 1, "Home": -count, "End": count}
        moves.update(PgUp=-self._page, PgDn=self._page)
        self._cursor = min(max(self._cursor + moves.get(key, 0), 0), count - 1)
        if key == "Enter":
            self.chosen = self._rows[self._cursor][0]
        self.done = key in ("Enter", "q", "Esc", "F10")
        self.went_back = key == "Esc"

    def _point(self, mouse: Mouse) -> None:
        if mouse.button != "Click":
            self.press("Down" if mouse.button == "WheelDown" else "Up")
        elif 0 <= mouse.y - _ABOVE < min(self._page, len(self._rows) - self._top):
            self._cursor = self._top + mouse.y - _ABOVE
            self.press("Enter")

    def render(self, width: int, height: int) -> List[Line]:
        self._page = max(height - _ABOVE - _BELOW, 1)
        self._top = min(max(self._top, self._cursor - self._page + 1), self._cursor)
        id_cells = max(len("JOB"), *(len(row[0]) for row in self._rows))
        name_cells = max(len("NAME"), *(text.width(row[1]) for row in self._rows))
        name_cells = min(name_cells, _LONGEST_NAME)

        def drawn(row: Row, style: str) -> Line:
            name = text.clip(row[1], name_cells)
            name += " " * (name_cells - text.width(name))
            return [(f"{row[0]:{id_cells}}  {name}  {row[2]}".ljust(width), style)]

        title: Line = [("raytop", KEY), ("  Your Slurm jobs", PLAIN)]
        lines = [title, [], drawn(("JOB", "NAME", "STATE"), BOLD)]
        for index, row in enumerate(self._rows[self._top : self._top + self._page], self._top):
            lines.append(drawn(row, SELECTED if index == self._cursor else PLAIN))
        hints = (("Up Down", "select"), ("Enter", "open"), ("q", "quit"))
        footer = line.join([(key, KEY), (f" {what}", DIM)] for key, what in hints)
        return [*[*lines, *[[]] * height][: height - _BELOW], footer]


def choose(chooser: Chooser, terminal: Terminal, keys_fd: int, theme: str) -> None:
    """Shows the list until the user picks a job or leaves."""
    keyboard = Keyboard()
    while True:
        terminal.paint(chooser.render(*terminal.size()), theme)
        typed = b""
        if wait_until_ready([keys_fd], _ESCAPE_WAIT_S if keyboard.pending else _REDRAW_S):
            with contextlib.suppress(OSError):
                typed = os.read(keys_fd, 4096)
            if not typed:
                return  # the terminal is gone
        for key in keyboard.feed(typed):
            chooser.press(key)
            if chooser.done:
                return
