"""The screen's state: keys go in, lines come out. It knows nothing of curses."""

import argparse
from typing import Any, Hashable, List, Optional, Sequence, TypeVar

from raytop import units
from raytop.history import History
from raytop.model import ALIVE
from raytop.monitor import Snapshot
from raytop.options import THEMES
from raytop.poller import Wants
from raytop.tui import chrome, keys, pages
from raytop.tui.keyboard import Key, Mouse
from raytop.tui.page import Page
from raytop.tui.player import Player, Replay
from raytop.views import actors, catalog, header, line, log, overview
from raytop.views.context import WINDOWS_S, Context, Query, Room, Target
from raytop.views.gpu_map import MapPane
from raytop.views.graphics import Glyphs
from raytop.views.line import ACCENT, DIM, KEY, PLAIN, SELECTED, WARN, Line
from raytop.views.panes import Pane, notes

FRAMED_FROM = (100, 32)  # columns and rows; a smaller window has no room for frames
_WHEEL_LINES, _SHIFT_CELLS, _LONGEST_FILTER, _DEEPEST = 3, 20, 200, 50

T = TypeVar("T")


def _next(choices: Sequence[T], current: T, direction: int = 1) -> T:
    return choices[(choices.index(current) + direction) % len(choices)]


class App:
    def __init__(self, player: Player, options: argparse.Namespace, glyphs: Glyphs) -> None:
        self.player: Player = player
        self._options, self._glyphs = options, glyphs
        self.theme: str = options.theme
        self.finished = self.wants_repaint = False
        query = catalog.make_query(options.view, options.filter, options.sort)
        self._views = {options.view: Page(("view", options.view), query)}
        self._stack = [self._views[options.view]]
        self._window_s = WINDOWS_S[1]
        self._reader = log.Reader()
        self._typing = False
        self._message = ""
        self._size, self._room = (80, 24), Room(80, 20)
        self._blank = Context(player.blank, History(), glyphs)
        self._arranged: Hashable = None
        self._arranged_from: Sequence[object] = ()
        self._top: List[Line] = []
        self._body: Optional[List[Line]] = None
        self._tabs_y: Optional[int] = None
        player.prepare = self._prepare

    @property
    def page(self) -> Page:
        return self._stack[-1]

    @property
    def _context(self) -> Context:
        return self.player.shown or self._blank

    @property
    def _view(self) -> str:
        return next(page.target[1] for page in reversed(self._stack) if page.target[0] == "view")

    @property
    def _modes(self) -> List[str]:
        kind = self.page.target[0]
        modes = (
            [keys.LISTS, self._view]
            if kind == "view"
            else [keys.LOG if kind == "log" else keys.DETAIL]
        )
        several = sum(slot.pane.focusable for slot in self.page.slots) > 1
        return modes + [keys.PANES] * several + [keys.REPLAY] * self.player.is_replay

    def trouble(self) -> Optional[str]:
        return chrome.trouble(self.player.shown)

    def _prepare(self, snapshot: Snapshot, recorded: bool) -> Context:
        """In a worker: what is slow to derive is derived before the main thread sees it."""
        shown = catalog.narrowed(snapshot.cluster, self._options.job, self._options.ignore)
        context = Context(shown, snapshot.history, self._glyphs, snapshot.cluster, recorded)
        context.warm_up()
        header.totals_of(context)
        page = self.page
        if page.target[0] == "view":
            self._panes(page, context)
            if self._typing:
                catalog.warm_up_filter(page.target[1], context)
        return context

    def _panes(self, page: Page, context: Context) -> List[Pane]:
        context.window_s = self._window_s
        try:
            if page.target[0] == "log":
                subject = (page.target[1], page.target[2])
                return log.page(subject, self.player.log(), self._reader, context, self._room)
            return pages.panes(page.target, context, page.query, self._room)
        except Exception as bug:  # the other pages may still work
            self.player.poller.on_bug()
            return [notes([f"This page could not be drawn ({bug!r:.200})."], self._room, WARN)]

    def _arrange(self) -> None:
        """Only when something that it depends on has changed: the clock alone costs one line."""
        (width, height), page, context = self._size, self.page, self._context
        sources = (page, context, self.player.log() if page.target[0] == "log" else None)
        banners = chrome.banners(self.player, context, self._options.job, width)
        fault = catalog.filter_fault(self._view, page.query.filter)
        banners += [[(part, WARN)] for part in line.wrap(f"Filter: {fault}", width)[:3] if fault]
        settings = (self._size, page.query, self._window_s, self._reader, str(banners))
        if settings == self._arranged and all(a is b for a, b in zip(sources, self._arranged_from)):
            return
        self._arranged, self._arranged_from, self._body = settings, sources, None
        framed = width >= FRAMED_FROM[0] and height >= FRAMED_FROM[1]
        in_view = page.target[0] == "view"
        self._top = header.summary(context, width) if framed or (in_view and height >= 12) else []
        self._tabs_y = 1 + len(self._top) if framed else None
        self._top += [chrome.tabs(self._view)] * framed + banners
        rows = max(height - 2 - len(self._top), 0)
        self._room = Room(max(width - 4 * framed, 1), rows, 2 * framed, len(banners))
        panes = (
            self._panes(page, context)
            if context.whole.nodes or not in_view or context.whole.jobs
            else []
        )
        page.arrange(panes, 1 + len(self._top), rows, self._room.frame_rows)

    def render(self, width: int, height: int) -> List[Line]:
        self._size = (width, height)
        self._arrange()
        if self._body is None:
            self._body = list(self.page.draw(width, self._glyphs, bool(self._room.frame_rows)))
        title = header.title(self._context, width, chrome.corner(self.player, self._context))
        lines = [title, *self._top, *self._body, *[[]] * height][: max(height - 1, 1)]
        return [*lines, self._footer(width)][:height]

    def _footer(self, width: int) -> Line:
        in_log, query, slot = self.page.target[0] == "log", self.page.query, self.page.focused
        typed = self._reader.search if in_log else query.filter
        if self._typing:
            prompt = [
                ("search: " if in_log else "filter: ", KEY),
                (typed[-(width - 10) :], PLAIN),
                (" ", SELECTED),
            ]
            return line.join([prompt, [("Enter keeps it, Esc clears it", DIM)]])
        if self._message:
            return [(self._message, WARN)]
        order = f"by {query.sort or 'default'}" + ", inverted" * query.inverted
        state = [
            slot.pane.describe(slot.cursor.item) if slot and slot.pane.count else "",
            typed and f"/{typed}",
            order if query.sort or query.inverted else "",
            slot.hidden(self._glyphs) if slot and not self._room.frame_rows else "",
        ]
        return chrome.footer(
            self._modes, line.join([(each, ACCENT)] for each in state if each), width
        )

    def wants(self) -> Wants:
        page, context = self.page, self._context
        kind, *ids = page.target
        if kind == "log":
            return Wants(log=None if context.recorded else (ids[0], ids[1]))
        shown = [slot.pane.target(item) for slot in page.slots for item in slot.items[:200]]
        targets = [page.target, *filter(None, shown)]
        actor_ids = frozenset(each[1] for each in targets if each[0] == "actor")
        if kind == "view" and ids == ["actors"]:
            if page.query.grouped or actors.needs_every_actor(page.query):
                living = (actor.id for actor in context.cluster.actors if actor.state == ALIVE)
                actor_ids = context.once("living", lambda: frozenset(living))
        elif kind != "actor":
            actor_ids = frozenset()
        node_ids = frozenset(each[1] for each in targets if each[0] in ("node", "gpu"))
        return Wants(actor_ids, node_ids, train=kind == "run" or page.target == ("view", "train"))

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
            self.show_view(chrome.tab_at(mouse.x) or self._view)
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
