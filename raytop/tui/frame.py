"""What is on screen, and its lines. It knows nothing of keys or of curses."""

import argparse
from typing import Hashable, List, Optional, Sequence, Tuple

from raytop.history import History
from raytop.model import ALIVE
from raytop.polling.monitor import Snapshot
from raytop.polling.poller import NOTHING, OnDemand
from raytop.tui import chrome, keys, pages
from raytop.tui.page import Page
from raytop.tui.player import Player
from raytop.views import actors, catalog, header, log, selection, warm
from raytop.widgets import line, table
from raytop.widgets.context import WINDOWS_S, Context, Query, Viewport
from raytop.widgets.graphics import Glyphs
from raytop.widgets.line import ACCENT, DIM, KEY, PLAIN, SELECTED, WARN, Line
from raytop.widgets.panes import Pane, notes

FRAMED_FROM = (100, 32)  # columns and rows; a smaller window has no room for frames


class Frame:
    def __init__(self, player: Player, options: argparse.Namespace, glyphs: Glyphs) -> None:
        self.player: Player = player
        self._options, self._glyphs = options, glyphs
        self.theme: str = options.theme
        self.finished = self.wants_repaint = False
        query = selection.make_query(options.view, options.filter, options.sort)
        self._views = {options.view: Page(("view", options.view), query)}
        self._stack = [self._views[options.view]]
        self._window_s = WINDOWS_S[1]
        self._reader = log.Reader()
        self._typing = False
        self._message = ""
        self._size, self._room = (80, 24), Viewport(80, 20)
        self._blank = Context(player.blank, History(), glyphs)
        self._arranged: Hashable = None
        self._arranged_from: Sequence[object] = ()
        self._top: List[Line] = []
        self._body: Optional[List[Line]] = None
        self._bottom: Line = []
        self._wanted: Optional[Tuple[object, OnDemand]] = None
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
        shown = selection.narrowed(snapshot.cluster, self._options.job, self._options.ignore)
        context = Context(shown, snapshot.history, self._glyphs, snapshot.cluster, recorded)
        header.totals_of(context)
        warm.warm_up(context)
        page = self.page
        if self._typing:
            warm.gather_words(catalog.view(self._view), context)
        beneath = self._stack[0]
        if beneath is not page and beneath.query.filter:  # Esc leads back to it
            self._panes(beneath, beneath.query, context)
        if page.target[0] != "log":
            self._panes(page, page.query, context)
        return context

    def _usable_query(self, page: Page, context: Context) -> Query:
        """A large cluster's text is gathered in a worker: a typed letter shows before its rows."""
        view, poller = self._view, self.player.poller
        under_way = context.has(("gathering", view))  # it may outlast the typing
        if not (self._typing or under_way) or warm.can_filter_at_once(catalog.view(view), context):
            return page.query

        def gather() -> None:
            poller.attempt("filter", lambda: warm.gather_words(catalog.view(view), context))
            poller.wake()

        context.once(("gathering", view), lambda: poller.run("filter", gather))
        return page.query._replace(filter="")

    def _panes(self, page: Page, query: Query, context: Context) -> List[Pane]:
        context.window_s = self._window_s
        try:
            if page.target[0] == "log":
                subject = (page.target[1], page.target[2])
                return log.page(subject, self.player.log(), self._reader, context, self._room)
            return pages.panes(page.target, context, query, self._room)
        except Exception as bug:  # the other pages may still work
            self.player.poller.on_bug()
            return [notes([f"This page could not be drawn ({bug!r:.200})."], self._room, WARN)]

    def _arrange(self) -> None:
        """Only when something that it depends on has changed: the clock alone costs one line."""
        (width, height), page, context = self._size, self.page, self._context
        sources = (page, context, self.player.log() if page.target[0] == "log" else None)
        banners = chrome.banners(self.player, context, self._options.job, width)
        query = self._usable_query(page, context)
        fault = table.filter_fault(page.query.filter, catalog.view(self._view).filtered_tables)
        banners += [[(part, WARN)] for part in line.wrap(f"Filter: {fault}", width)[:3] if fault]
        settings = (self._size, query, self._window_s, self._reader, str(banners))
        if settings == self._arranged and all(a is b for a, b in zip(sources, self._arranged_from)):
            return
        self._arranged, self._arranged_from, self._body = settings, sources, None
        framed = width >= FRAMED_FROM[0] and height >= FRAMED_FROM[1]
        in_view = page.target[0] == "view"
        self._top = header.summary(context, width) if framed or (in_view and height >= 12) else []
        self._tabs_y = 1 + len(self._top) if framed else None
        self._top += [chrome.tabs(self._view, context)] * framed + banners
        rows = max(height - 2 - len(self._top), 0)
        self._room = Viewport(max(width - 4 * framed, 1), rows, 2 * framed, len(banners))
        panes = (
            self._panes(page, query, context)
            if context.unfiltered.nodes or not in_view or context.unfiltered.jobs
            else []
        )
        page.arrange(panes, 1 + len(self._top), rows, self._room.frame_rows)

    def showing(self) -> Tuple[object, ...]:
        """Equal from one call to the next unless a worker has brought something to show."""
        state = self.player.poller.state
        filter_ready, log_read = (state.get(name, NOTHING).time for name in ("filter", "log"))
        return self.player.shown, self.player.status(), filter_ready, log_read

    def render(self, width: int, height: int) -> List[Line]:
        self._size = (width, height)
        self._arrange()
        if self._body is None:
            self._body = list(self.page.draw(width, self._glyphs, bool(self._room.frame_rows)))
            self._bottom = self._footer(width)
        title = header.title(self._context, width, chrome.corner(self.player, self._context))
        lines = [title, *self._top, *self._body, *[[]] * height][: max(height - 1, 1)]
        return [*lines, self._bottom][:height]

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

    def on_demand(self) -> OnDemand:
        if self._wanted is None or self._wanted[0] is not self._body:
            self._wanted = (self._body, self._wants())
        return self._wanted[1]

    def _wants(self) -> OnDemand:
        page, context = self.page, self._context
        kind, *ids = page.target
        if kind == "log":
            return OnDemand(log=None if context.recorded else (ids[0], ids[1]))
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
        return OnDemand(
            actor_ids,
            node_ids,
            train=kind == "run" or page.target == ("view", "train"),
            view=self._view,
        )
