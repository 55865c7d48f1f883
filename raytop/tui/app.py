"""The live screen without its terminal: it takes keys and snapshots, and gives lines.

All of it runs on the main thread. What a large snapshot needs before it can be drawn is derived in
short steps, and keys are answered between them.
"""

import argparse
import time
from typing import Iterator, List, Optional, Tuple

from raytop.history import History
from raytop.model import Sources
from raytop.polling.poller import NOTHING, OnDemand
from raytop.recording.player import Player, Shown
from raytop.tui import demand, keys
from raytop.tui.display import Display
from raytop.tui.keyboard import Key, Mouse
from raytop.tui.state import FILTER, SEARCH, UiState
from raytop.views import actors, catalog, gpus, header, overview, selection
from raytop.widgets.context import Context, Query
from raytop.widgets.filter import terms
from raytop.widgets.graphics import Glyphs
from raytop.widgets.line import Line

_WHEEL_LINES = 3
_WORK_S = 0.003  # between two looks at the keyboard
_ATTENTIVE_S = 60.0  # after a key, another is likely for this long
_EDITING_KEYS = ("Enter", "Esc", "Backspace", "Ctrl-U")
_LEAVING_KEYS = ("Esc", "Backspace", "q", *keys.DIGITS)


def _work_on(steps: Iterator[None]) -> bool:
    """Takes steps for a short while. True once there are no more."""
    until = time.monotonic() + _WORK_S
    return all(time.monotonic() < until for _ in steps)


def _likely_needs(context: Context) -> Iterator[None]:
    """Derives what the largest views share, so that the key that opens one need not."""
    _ = context.actors, context.gpu_rows
    yield
    gpus.table_for(context)
    yield
    actors.TABLE.all_rows(context)
    yield
    overview.selection(overview.VIEW.scope(context), Query())
    yield


class App:
    def __init__(self, player: Player, options: argparse.Namespace, glyphs: Glyphs) -> None:
        self.player, self._options = player, options
        self.ui = UiState(player, options, Context(player.blank, History(), glyphs))
        self._display = Display(self.ui)
        self._taken: Optional[Shown] = None
        self._taking: Optional[Iterator[None]] = None
        self._replaced: Optional[Context] = None
        self._has_words = True  # all that the filter needs is gathered
        self._on_demand = OnDemand()
        self._pressed_at = float("-inf")

    def prepare(self) -> None:
        """Works for a moment on what the filter needs, or else on the latest snapshot."""
        if self._replaced:
            self._replaced = None  # freeing a large snapshot is a step of its own
            return
        if not self._has_words:
            self._has_words = _work_on(self._gather_words(self.ui.context))
            return
        if self._taking is None and self.player.shown and self.player.shown is not self._taken:
            self._taken = self.player.shown
            self._taking = self._take(self._taken)
        if self._taking and _work_on(self._taking):
            self._taking = None

    def _take(self, shown: Shown) -> Iterator[None]:
        ui = self.ui
        context = selection.make_context(
            shown.cluster, shown.history, ui.context.glyphs, self._options, shown.recorded
        )
        try:
            header.totals_of(context)
            yield
            if time.monotonic() < self._pressed_at + _ATTENTIVE_S:
                yield from _likely_needs(context)
            yield from self._gather_words(context)
            view = catalog.view(ui.view)
            view.table.all_rows(view.scope(context))
            yield
            selection.rows(view, view.scope(context), ui.view_page.query)
            yield
        except Exception:  # the page will fail in the same way, and say so
            self.player.poller.on_bug()
        self._replaced, ui.context = ui.context, context

    def _gather_words(self, context: Context) -> Iterator[None]:
        ui = self.ui
        has_plain_word = any(not term.column for term in terms(ui.view_page.query.filter))
        if has_plain_word or (ui.prompt in (FILTER, SEARCH) and ui.page is ui.view_page):
            view = catalog.view(ui.view)
            for table in view.filtered_tables:
                yield from table.gather_words(view.scope(context))

    def showing(self) -> Tuple[object, ...]:
        """Equal from one call to the next unless there is something new to show."""
        log_read = self.player.poller.state.get(Sources.LOG, NOTHING).time
        return self.ui.context, self.player.status(), self._has_words, log_read

    def render(self, width: int, height: int) -> List[Line]:
        # On a large cluster, a typed letter shows before its rows do.
        self._has_words = _work_on(self._gather_words(self.ui.context))
        self._display.size = (width, height)
        self._display.arrange(self._query())
        lines = self._display.lines()
        self._on_demand = demand.on_demand(self.ui)
        return lines

    def _query(self) -> Query:
        query = self.ui.page.query
        return query if self._has_words else query._replace(filter="")

    def tick(self) -> float:
        """Starts what is due, and returns the seconds until the next call."""
        wait_s = self.player.tick(self._on_demand)
        has_work = self._taking or self._replaced or not self._has_words
        return 0.0 if has_work or self.player.shown is not self._taken else wait_s

    def press(self, key: Key) -> None:
        ui = self.ui
        ui.message, self._pressed_at = "", time.monotonic()
        self._display.invalidate()
        is_text = isinstance(key, str) and (len(key) == 1 or key in _EDITING_KEYS)
        # Several keys may come between two paints, and most act on the rows as they then are.
        if not (is_text and ui.prompt == FILTER) and key not in _LEAVING_KEYS:
            self._display.arrange(ui.page.query)
        if isinstance(key, Mouse):
            self._point(key)
        elif is_text and ui.prompt:
            ui.edit_answer(key)
        else:
            binding = next((each for each in keys.active(ui) if key in each.keys), None)
            if binding:
                binding.act(ui, binding.keys.index(key))

    def _point(self, mouse: Mouse) -> None:
        ui, display = self.ui, self._display
        if mouse.button == "Click" and mouse.y == display.tabs_y:
            ui.show_view(next((tab.view for tab in display.tabs if mouse.x < tab.end), ui.view))
            return
        page, x = ui.page, mouse.x - display.room.frame_rows
        slot = next((each for each in page.slots if -1 <= mouse.y - each.y < each.rows), None)
        slot = slot if slot and slot.pane.focusable else None
        was_focused = slot is page.focused
        if slot:
            page.focus(slot)
        if mouse.button != "Click":
            ui.move(_WHEEL_LINES if mouse.button == "WheelDown" else -_WHEEL_LINES)
        elif slot and mouse.y < slot.y:
            column, query = slot.pane.column_at(x), page.query
            if column and column.get:
                inverted = column.id == query.sort and not query.inverted
                ui.change_query(sort=column.id, inverted=inverted)
        elif slot:
            item = slot.pane.item_at(slot.cursor.top + mouse.y - slot.y, x)
            if item == slot.cursor.item and was_focused:
                ui.enter()
            elif item < slot.pane.count:
                slot.select(item)
