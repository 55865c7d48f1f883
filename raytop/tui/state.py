"""Where the user is and what they have chosen, and the actions that change it."""

import argparse
from typing import Any, Dict, List, Optional, Sequence, TypeVar

from raytop import units
from raytop.recording.player import Player, Replay
from raytop.tui import pages
from raytop.tui.page import Page
from raytop.views import catalog, log, overview, selection
from raytop.views.gpu_map import MapPane
from raytop.widgets import THEMES
from raytop.widgets.context import WINDOWS_S, Context, Query, Target

FILTER, SEARCH, GO_TO = "filter", "search", "view"  # what a prompt asks for
_SHIFT_CELLS, _LONGEST_ANSWER, _DEEPEST = 20, 200, 50

T = TypeVar("T")


def _next(choices: Sequence[T], current: T, direction: int = 1) -> T:
    return choices[(choices.index(current) + direction) % len(choices)]


class UiState:
    def __init__(self, player: Player, options: argparse.Namespace, context: Context) -> None:
        self.player, self.context = player, context
        query = selection.make_query(options.view, options.filter, options.sort)
        self._views = {options.view: Page(("view", options.view), query)}
        self._stack = [self._views[options.view]]
        self.theme: str = options.theme
        self.window_s = WINDOWS_S[1]
        self.reader = log.Reader()
        self.prompt: Optional[str] = None
        self.answer = ""  # typed at the prompt so far
        self.message = ""
        self.stacks_asked: Dict[str, int] = {}  # how often, by job label
        self.to_copy = ""
        self.finished = self.wants_repaint = False
        self.has_job_list = self.wants_job_list = False  # of the user's Slurm jobs

    @property
    def page(self) -> Page:
        return self._stack[-1]

    @property
    def view_page(self) -> Page:
        """The view that is shown, or that Esc leads back to."""
        return next(page for page in reversed(self._stack) if page.target[0] == "view")

    @property
    def view(self) -> str:
        return self.view_page.target[1]

    @property
    def in_log(self) -> bool:
        return self.page.target[0] == "log"

    def _leave_for(self, stack: List[Page]) -> None:
        if stack[-1] is not self.page:
            self.page.release()
        self._stack, self.prompt = stack, None

    def show_view(self, name: str) -> None:
        self._leave_for([self._views.setdefault(name, Page(("view", name), Query()))])

    def _open(self, target: Target) -> None:
        if target[0] == "log":
            self.reader = log.Reader(wrapped=self.reader.wrapped)
        if target != self.page.target:
            # A view's target may carry a filter, after the view's name.
            query = Query(target[2]) if target[0] == "view" and target[2:] else Query()
            self._leave_for([self._stack[0], *self._stack[1:][-_DEEPEST:], Page(target, query)])

    def enter(self) -> None:
        if self.page.selection:
            self._open(self.page.selection)

    def back(self) -> None:
        if len(self._stack) > 1:
            self._leave_for(self._stack[:-1])
        elif self.page.query.filter:
            self.change_query(filter="")
        else:
            self.show_view(catalog.NAMES[0])

    def leave_for_job_list(self) -> None:
        self.finished = self.wants_job_list = True

    def toggle_help(self) -> None:
        if self.page.target[0] == "help":
            self.back()
        else:
            self._open(("help", self.view))

    def ask(self, prompt: str) -> None:
        self.prompt, self.answer = prompt, self.page.query.filter if prompt == FILTER else ""

    def edit_answer(self, key: str) -> None:
        prompt, typed = self.prompt, self.answer
        edits = {"Enter": typed, "Esc": "", "Ctrl-U": "", "Backspace": typed[:-1]}
        self.answer = typed = edits.get(key, typed + key)[:_LONGEST_ANSWER]
        if key in ("Enter", "Esc"):
            self.prompt = None
        if prompt == FILTER:
            self.change_query(filter=typed)
        elif prompt == SEARCH:
            self.reader = self.reader._replace(search=typed)
            if typed and key == "Enter":
                self.to_match(-1 if self.in_log else 1, inclusive=True)
        elif typed and key == "Enter":
            self._go_to(typed.strip().lower())

    def _go_to(self, typed: str) -> None:
        names = catalog.starting_with(typed)
        if len(names) == 1:
            self.show_view(names[0])
        elif names:
            self.message = f"'{typed}' may be {' or '.join(names)}: type more of it."
        else:
            self.message = f"No view starts with '{typed}'. Type : to see their names."

    def search(self) -> None:
        """Asks what to search for. While it asks, it goes to the next match, as in htop."""
        if self.prompt == SEARCH:
            self.to_match(1)
        else:
            self.ask(SEARCH)

    def to_match(self, direction: int, inclusive: bool = False) -> None:
        """In the focused pane, or else in another."""
        if not self.reader.search:
            self.message = "Nothing to search for: type /"
            return
        slots = [slot for slot in self.page.slots if slot.pane.focusable]
        for slot in sorted(slots, key=lambda each: each is not self.page.focused):
            start = slot.cursor.item + (0 if inclusive else direction)
            found = slot.next_match(self.reader.search, start, direction)
            if found is not None:
                self.page.focus(slot)
                slot.select(found)
                return
        self.message = "No match."

    def change_query(self, **changes: Any) -> None:
        before, self.page.query = self.page.query, self.page.query._replace(**changes)
        if before.filter != self.page.query.filter or before.grouped != self.page.query.grouped:
            self.page.rewind()

    def cycle_sort(self, direction: int) -> None:
        slot, current = self.page.focused, self.page.query.sort
        columns = slot.pane.sortable if slot else ()
        ids = [None, *(column.id for column in columns if column.title)]
        self.change_query(sort=_next(ids, current if current in ids else None, direction))

    def move(self, lines: int) -> None:
        if self.page.focused:
            self.page.focused.move(lines)

    def turn_page(self, direction: int) -> None:
        if self.page.focused:
            self.move(direction * max(self.page.focused.rows - 1, 2))

    def move_sideways(self, direction: int) -> None:
        slot = self.page.focused
        if self.in_log:
            shift = max(self.reader.shift + direction * _SHIFT_CELLS, 0)
            self.reader = self.reader._replace(shift=shift)
        elif slot and slot.pane.count:
            slot.select(slot.pane.beside(slot.cursor.item, direction))

    def toggle_map(self) -> None:
        on_map = any(isinstance(slot.pane, MapPane) for slot in self.page.slots)
        self.show_view(overview.VIEW.name)
        if not on_map:
            self.change_query(form=overview.MAP)
        else:  # where the map is what fits, the way back is to the rows
            self.change_query(form=None if self.page.query.form else overview.ROWS)

    def cycle_form(self) -> None:
        self.change_query(form=_next((None, *overview.FORMS), self.page.query.form))
        self.message = f"Nodes as {self.page.query.form or 'fits'}"

    def open_log(self, of_job: bool) -> None:
        actor_id, job = pages.owner((self.page.target, self.page.selection), self.context)
        if actor_id and not of_job:
            self._open(("log", "actor", actor_id))
        elif job:
            self._open(("log", "job", job))
        else:
            self.message = "Logs belong to a job, an actor or a GPU's owner: select one first."

    def take_stacks(self) -> None:
        _, label = pages.owner((self.page.target, self.page.selection), self.context)
        job = self.context.jobs.get(label)
        if self.context.recorded:
            self.message = "Stacks can only be taken in the present."
        elif not job:
            self.message = "Stacks belong to a job: select one, or one of its GPUs or actors."
        elif job.status not in ("RUNNING", None):
            self.message = f"{job.title} is not running, so it has no stacks."
        else:
            self.stacks_asked[job.label] = self.stacks_asked.get(job.label, 0) + 1
            self._open(("job", job.label))

    def copy_id(self) -> None:
        ids = (pages.id_of(each, self.context) for each in (self.page.selection, self.page.target))
        found = [each for each in ids if each]
        # On a detail page, the id is the page's own until the user moves the cursor.
        slot = self.page.focused
        moved = slot and slot.cursor.key is not None
        self.to_copy = found[0 if moved else -1] if found else ""
        self.message = f"Copied {self.to_copy}" if found else "Nothing here has an id to copy."

    def toggle_wrap(self) -> None:
        self.reader = self.reader._replace(wrapped=not self.reader.wrapped, shift=0)

    def to_finding(self, direction: int) -> None:
        if not self.player.to_finding(direction):
            which = "later" if direction > 0 else "earlier"
            self.message = f"No {which} snapshot has a new finding."

    def change_speed(self, direction: int) -> None:
        if isinstance(self.player, Replay):
            self.player.change_speed(direction)

    def change_window(self, direction: int) -> None:
        place = min(max(WINDOWS_S.index(self.window_s) + direction, 0), len(WINDOWS_S) - 1)
        self.window_s = WINDOWS_S[place]
        self.message = f"Graphs show the last {units.duration(self.window_s)}"

    def cycle_theme(self) -> None:
        self.theme = _next(THEMES, self.theme)
        self.message = f"Theme: {self.theme}"
