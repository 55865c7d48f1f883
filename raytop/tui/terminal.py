"""The one module that imports curses: it paints lines, and always gives the terminal back."""

import contextlib
import curses
import os
import signal
from typing import Dict, List, Optional, Tuple

from raytop import stdio, text
from raytop.tui.keyboard import MOUSE_OFF, MOUSE_ON
from raytop.widgets import line, themes
from raytop.widgets.line import Line

_FALLBACKS = ("xterm-256color", "xterm", "vt100")


def find_terminal() -> bool:
    """Loads the terminal's description. One that is not known here is taken for an xterm."""
    named = os.environ.get("TERM", "")
    if named in ("", "dumb"):
        return False
    for name in (named, *_FALLBACKS):
        with contextlib.suppress(curses.error):
            curses.setupterm(name, 1)
            os.environ["TERM"] = name
            return bool(curses.tigetstr("cup"))
    return False


class Terminal:
    def __init__(self, colour: bool, ascii_only: bool) -> None:
        self._colour, self._ascii = colour, ascii_only
        self._painted: List[Line] = []
        self._theme: Optional[str] = None
        self._attributes: Dict[str, int] = {}
        self._has_mouse = bool(curses.tigetstr("kmous"))

    def __enter__(self) -> "Terminal":
        for name in ("LINES", "COLUMNS"):  # curses would trust them over the window itself
            os.environ.pop(name, None)
        self._window = curses.initscr()
        try:
            self._set_up()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _set_up(self) -> None:
        curses.noecho()
        curses.cbreak()
        curses.typeahead(-1)
        self._window.leaveok(True)
        with contextlib.suppress(curses.error):
            curses.curs_set(0)
        self._colour = self._colour and curses.has_colors()
        if self._colour:
            try:
                curses.start_color()
                curses.use_default_colors()
            except curses.error:
                self._colour = False
        self._mouse(MOUSE_ON)

    def __exit__(self, *_: object) -> None:
        self._mouse(MOUSE_OFF)
        with contextlib.suppress(curses.error):
            curses.endwin()

    def _mouse(self, switch: bytes) -> None:
        if self._has_mouse:
            with contextlib.suppress(OSError):
                stdio.write(1, switch)

    def suspend(self) -> None:
        """Ctrl-Z. The shell must not inherit our mouse mode."""
        self.__exit__()
        ours = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, ours)
        self._window.refresh()
        self._mouse(MOUSE_ON)
        self.repaint_all()

    def repaint_all(self) -> None:
        self._painted = []
        self._window.clear()

    def size(self) -> Tuple[int, int]:
        """Columns and rows."""
        rows, columns = self._window.getmaxyx()
        with contextlib.suppress(OSError, curses.error):
            now = os.get_terminal_size(1)
            if now.columns and now.lines and now != (columns, rows):
                curses.resizeterm(now.lines, now.columns)
                self.repaint_all()
                return now.columns, now.lines
        return columns, rows

    def paint(self, lines: List[Line], theme: str) -> None:
        if theme != self._theme:
            self._use(theme)
        window, (rows, columns) = self._window, self._window.getmaxyx()
        for y, styled in enumerate(lines[:rows]):
            if y < len(self._painted) and self._painted[y] == styled:
                continue
            window.move(y, 0)
            window.clrtoeol()
            # Writing the last cell of the last row succeeds, and then raises.
            with contextlib.suppress(curses.error):
                for words, style in line.clip(styled, columns):
                    safe = text.to_ascii(words) if self._ascii else words
                    window.addstr(safe, self._attributes.get(style, 0))
        self._painted = lines
        window.refresh()

    def _use(self, theme: str) -> None:
        self._theme, self._attributes = theme, {}
        for pair, (style, look) in enumerate(
            themes.looks(theme, curses.COLORS if self._colour else 0).items(), 1
        ):
            switches = (
                (curses.A_BOLD, look.bold),
                (curses.A_REVERSE, look.reverse),
                (curses.A_UNDERLINE, look.underline),
            )
            attribute = sum(flag for flag, is_on in switches if is_on)
            if self._colour:
                with contextlib.suppress(curses.error):
                    curses.init_pair(pair, look.foreground, look.background)
                    attribute |= curses.color_pair(pair)
            self._attributes[style] = attribute
        self.repaint_all()
