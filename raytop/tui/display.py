"""Turns the state of the user interface into the lines of the screen."""

from typing import Hashable, List, Optional, Sequence

from raytop.tui import chrome, keys, pages
from raytop.tui import help as help_page
from raytop.tui.state import UiState
from raytop.views import catalog, header, log
from raytop.widgets import line, table
from raytop.widgets.context import Query, Viewport
from raytop.widgets.line import WARN, Line
from raytop.widgets.panes import Pane, notes

FRAMED_FROM = (100, 32)  # columns and rows; a smaller window has no room for frames
_SUMMARY_FROM, _FULL_SUMMARY_FROM, _TABS_FROM = 12, 32, 6  # rows


class Display:
    def __init__(self, ui: UiState) -> None:
        self._ui = ui
        self.size, self.room = (80, 24), Viewport(80, 20)
        self.tabs: Sequence[chrome.Tab] = ()
        self.tabs_y: Optional[int] = None
        self._settings: Hashable = None
        self._inputs: Sequence[object] = ()
        self._top: List[Line] = []
        self._body: Optional[List[Line]] = None
        self._footer: Line = []

    def invalidate(self) -> None:
        """After a key, since a cursor may have moved."""
        self._body = None

    def arrange(self, query: Query) -> None:
        """Lays the page out, if anything that it depends on has changed."""
        ui, (width, height) = self._ui, self.size
        page, context = ui.page, ui.context
        inputs = (page, context, ui.player.log() if ui.in_log else None)
        banners = chrome.banners(ui.player, context, width)
        fault = table.filter_fault(page.query.filter, catalog.view(ui.view).filtered_tables)
        if fault:
            banners += [[(part, WARN)] for part in line.wrap(f"Filter: {fault}", width)[:3]]
        settings = (self.size, query, ui.window_s, ui.reader, str(banners))
        same = settings == self._settings and all(a is b for a, b in zip(inputs, self._inputs))
        if same and page.slots:
            return
        self._settings, self._inputs, self._body = settings, inputs, None
        in_view = page.target[0] == "view"
        self._top = []
        if height >= _FULL_SUMMARY_FROM:
            self._top = header.summary(context, width)
        elif height >= _SUMMARY_FROM and context.unfiltered.nodes:
            self._top = [header.short_summary(context, width)]
        self.tabs, self.tabs_y = chrome.tabs(ui.view, context, width), None
        if height >= _TABS_FROM:
            self.tabs_y = 1 + len(self._top)
            self._top.append([span for tab in self.tabs for span in tab.line])
        self._top += banners
        rows = max(height - 2 - len(self._top), 0)
        self.room = Viewport(width, rows, 0, len(banners))
        if width >= FRAMED_FROM[0] and height >= FRAMED_FROM[1]:
            self.room = self.room._replace(width=width - 4, frame_rows=2)
        cluster = context.unfiltered
        has_content = cluster.nodes or cluster.jobs or not in_view
        page.arrange(self._panes(query) if has_content else [], 1 + len(self._top), self.room)

    def _panes(self, query: Query) -> List[Pane]:
        ui, room = self._ui, self.room
        context, (kind, *ids) = ui.context, ui.page.target
        context.window_s = ui.window_s
        try:
            if kind == "log":
                return log.page((ids[0], ids[1]), ui.player.log(), ui.reader, context, room)
            if kind == "help":
                return help_page.page(ids[0], context, room)
            return pages.panes(ui.page.target, context, query, room)
        except Exception as bug:  # the other pages may still work
            ui.player.poller.on_bug()
            return [notes([f"This page could not be drawn ({bug!r:.200})."], room, WARN)]

    def lines(self) -> List[Line]:
        """Of the page as it was last arranged. When only the clock has moved, it costs one line."""
        ui, (width, height) = self._ui, self.size
        if self._body is None:
            self._body = list(ui.page.draw(width, ui.context.glyphs, self.room))
            self._footer = chrome.footer(ui, keys.active(ui), self.room, width)
        corner = chrome.corner(ui.player, ui.context)
        if self.tabs_y is None:
            corner = line.join([[(f"[{ui.view}]", line.SELECTED)], corner], " ")
        lines = [header.title(ui.context, width, corner), *self._top, *self._body, *[[]] * height]
        return [*lines[: max(height - 1, 1)], self._footer][:height]
