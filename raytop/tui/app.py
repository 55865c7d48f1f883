"""What each key and click does to the frame."""

from typing import Any, Sequence, TypeVar

from raytop import units
from raytop.tui import chrome, keys, pages
from raytop.tui.frame import Frame
from raytop.tui.keyboard import Key, Mouse
from raytop.tui.page import Page
from raytop.tui.player import Replay
from raytop.views import log, overview
from raytop.views.gpu_map import MapPane
from raytop.widgets import THEMES
from raytop.widgets.context import WINDOWS_S, Query, Target

_WHEEL_LINES, _SHIFT_CELLS, _LONGEST_FILTER, _DEEPEST = 3, 20, 200, 50

T = TypeVar("T")


def _next(choices: Sequence[T], current: T, direction: int = 1) -> T:
    return choices[(choices.index(current) + direction) % len(choices)]


class App(Frame):
    def press(self, key: Key) -> None:
        self._arrange()  # several keys may come between two paints
        self._message, self._body = "", None
        if isinstance(key, Mouse):
            self._point(key)
        elif self._typing and (len(key) == 1 or key in ("Enter", "Esc", "Backspace", "Ctrl-U")):
            self._type(key)
        else:
            for binding in keys.active(self._modes):
                if key in binding.keys:
                    binding.act(self, binding.keys.index(key))
                    break

    def _type(self, key: str) -> None:
        in_log = self.page.target[0] == "log"
        typed = self._reader.search if in_log else self.page.query.filter
        edits = {"Enter": typed, "Esc": "", "Ctrl-U": "", "Backspace": typed[:-1]}
        typed = edits.get(key, typed + key)[:_LONGEST_FILTER]
        self._typing = key not in ("Enter", "Esc")
        if not in_log:
            self.ask_for(filter=typed)
            return
        self._reader = self._reader._replace(search=typed)
        if key == "Enter" and typed:
            self.to_match(-1, inclusive=True)

    def _point(self, mouse: Mouse) -> None:
        x = mouse.x - self._room.frame_rows
        if mouse.button == "Click" and mouse.y == self._tabs_y:
            self.show_view(chrome.tab_at(mouse.x, self._view, self._context) or self._view)
            return
        slot = next((each for each in self.page.slots if -1 <= mouse.y - each.y < each.rows), None)
        slot = slot if slot and slot.pane.focusable else None
        was_focused = slot is self.page.focused
        if slot:
            self.page.focus(slot)
        if mouse.button != "Click":
            self.move(_WHEEL_LINES * (1 if mouse.button == "WheelDown" else -1))
        elif slot and mouse.y < slot.y:
            column, query = slot.pane.column_at(x), self.page.query
            if column and column.get:
                self.ask_for(
                    sort=column.id, inverted=column.id == query.sort and not query.inverted
                )
        elif slot:
            item = slot.pane.item_at(slot.cursor.top + mouse.y - slot.y, x)
            if item == slot.cursor.item and was_focused:
                self.enter()
            elif item < slot.pane.count:
                slot.select(item)

    def ask(self) -> None:
        self._typing = True

    def ask_for(self, **changes: Any) -> None:
        before, self.page.query = self.page.query, self.page.query._replace(**changes)
        if before.filter != self.page.query.filter or before.grouped != self.page.query.grouped:
            self.page.rewind()

    def show_view(self, name: str) -> None:
        self._stack = [self._views.setdefault(name, Page(("view", name), Query()))]
        self._typing, self._arranged = False, None

    def _open(self, target: Target, query: Query) -> None:
        if target != self.page.target:
            self._stack = [self._stack[0], *self._stack[1:][-_DEEPEST:], Page(target, query)]
            self._typing = False

    def enter(self) -> None:
        target = self.page.selection
        if target and target[0] == "class":
            terms = (
                f"{name}={value}"
                for name, value in zip(("class", "job"), target[1:])
                if value and " " not in value
            )
            self._stack.append(Page(("view", "actors"), Query(" ".join(terms))))
        elif target:
            self._open(target, Query())

    def back(self) -> None:
        if len(self._stack) > 1:
            self._stack.pop()
        elif self.page.query.filter:
            self.ask_for(filter="")
        else:
            self.show_view("overview")

    def toggle_help(self) -> None:
        if self.page.target[0] == "help":
            self.back()
        else:
            self._open(("help", self._view), Query())

    def move(self, lines: int) -> None:
        if self.page.focused:
            self.page.focused.move(lines)

    def turn_page(self, direction: int) -> None:
        self.move(direction * max(self.page.focused.rows - 1, 2) if self.page.focused else 0)

    def move_sideways(self, direction: int) -> None:
        slot = self.page.focused
        if self.page.target[0] == "log":
            self._reader = self._reader._replace(
                shift=max(self._reader.shift + direction * _SHIFT_CELLS, 0)
            )
        elif slot and slot.pane.per_line > 1:
            slot.select(slot.cursor.item + direction)

    def cycle_sort(self, direction: int) -> None:
        slot = self.page.focused
        ids = [
            None,
            *(column.id for column in (slot.pane.sortable if slot else ()) if column.title),
        ]
        current = self.page.query.sort
        self.ask_for(sort=_next(ids, current if current in ids else None, direction))

    def toggle_map(self) -> None:
        slots = self.page.slots if self.page.target == ("view", "overview") else []
        on_map = any(isinstance(slot.pane, MapPane) for slot in slots)
        self.show_view("overview")
        chosen = self.page.query.form is not None
        self.ask_for(form=overview.MAP if not on_map else None if chosen else overview.ROWS)

    def cycle_form(self) -> None:
        self.ask_for(form=_next((None, *overview.FORMS), self.page.query.form))
        self._message = f"Nodes as {self.page.query.form or 'fits'}"

    def open_log(self, of_job: bool) -> None:
        targets = (self.page.target, self.page.selection)
        found = (pages.log_subject(target, self._context, of_job) for target in targets)
        subject = next(filter(None, found), None)
        if subject:
            self._reader = log.Reader(wrapped=self._reader.wrapped)
            self._open(("log", *subject), Query())
        else:
            self._message = "Logs belong to a job, an actor or a GPU's owner: select one first."

    def toggle_wrap(self) -> None:
        self._reader = self._reader._replace(wrapped=not self._reader.wrapped, shift=0)

    def to_match(self, direction: int, inclusive: bool = False) -> None:
        """In the focused stream, or else in the other."""
        self._arrange()
        for slot in sorted(self.page.slots, key=lambda each: each is not self.page.focused):
            if isinstance(slot.pane, log.LogPane):
                found = slot.pane.next_match(slot.cursor.item - direction * inclusive, direction)
                if found is not None:
                    self.page.focus(slot)
                    slot.select(found)
                    return
        self._message = "No match." if self._reader.search else "Type / to search."

    def to_finding(self, direction: int) -> None:
        if not self.player.to_finding(direction):
            self._message = (
                f"No {'later' if direction > 0 else 'earlier'} snapshot has a new finding."
            )

    def change_speed(self, direction: int) -> None:
        if isinstance(self.player, Replay):
            self.player.change_speed(direction)

    def change_window(self, direction: int) -> None:
        place = min(max(WINDOWS_S.index(self._window_s) + direction, 0), len(WINDOWS_S) - 1)
        self._window_s = WINDOWS_S[place]
        self._message = f"Graphs show the last {units.duration(self._window_s)}"

    def cycle_theme(self) -> None:
        self.theme = _next(THEMES, self.theme)
        self._message = f"Theme: {self.theme}"
