"""The key table. Dispatch, the footer and help all read it."""

from typing import Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

from raytop.tui.state import FILTER, GO_TO, SEARCH, UiState
from raytop.views.catalog import NAMES

LISTS, LOG, DETAIL, PANES, REPLAY = "lists", "log", "detail", "panes", "replay"
SLURM = "slurm"  # on the overview of a job that is one of a list
SEEK_S = 600.0
DIGITS = tuple("1234567890"[: len(NAMES)])


class Binding(NamedTuple):
    keys: Tuple[str, ...]
    label: str
    help: str
    act: Callable[[UiState, int], object]  # with the place of the pressed key in `keys`
    where: Optional[str] = None  # a mode or a view; None is everywhere
    hint: str = ""  # in the footer
    drop: int = 0  # from a narrow footer, the highest first


def _sign(place: int) -> int:
    """Pairs of keys come back first, then forth."""
    return 1 if place % 2 else -1


# The first binding that applies wins.
# fmt: off
BINDINGS: Sequence[Binding] = (
    Binding(DIGITS, "digits", ", ".join(map(" ".join, zip(DIGITS, NAMES))),
            lambda ui, n: ui.show_view(NAMES[n])),
    Binding((":",), ":", "go to a view by the start of its name, as in :nodes",
            lambda ui, _: ui.ask(GO_TO), None, "view", 5),
    Binding(("k", "j", "Up", "Down"), "j k", "move, as do the arrows and the wheel",
            lambda ui, n: ui.move(_sign(n))),
    Binding(("Left", "Right"), "Left Right", "move among GPUs or nodes; scroll a log sideways",
            lambda ui, n: ui.move_sideways(_sign(n))),
    Binding(("PgUp", "PgDn"), "PgUp PgDn", "a page up or down",
            lambda ui, n: ui.turn_page(_sign(n))),
    Binding(("g", "G", "Home", "End"), "g G", "to the top; to the end, where a log follows",
            lambda ui, n: ui.move(_sign(n) * 10**9)),
    Binding(("Enter",), "Enter", "open the selected row, as does a second click",
            lambda ui, _: ui.enter(), LISTS, "detail", 2),
    Binding(("Enter",), "Enter", "", lambda ui, _: ui.enter(), DETAIL, "open", 2),
    Binding(("Esc", "Backspace"), "Esc", "back to the list of your Slurm jobs",
            lambda ui, _: ui.leave_for_job_list(), SLURM, "my jobs"),
    Binding(("Esc", "Backspace"), "Esc", "go back, or clear the filter", lambda ui, _: ui.back(),
            LISTS),
    Binding(("Esc", "Backspace"), "Esc", "", lambda ui, _: ui.back(), DETAIL, "back"),
    Binding(("Esc", "Backspace"), "Esc", "", lambda ui, _: ui.back(), LOG, "back"),
    Binding(("BackTab", "Tab"), "Tab", "the next pane",
            lambda ui, n: ui.page.cycle_focus(_sign(n)), PANES, "focus", 5),
    Binding(("F4", "/"), "/", "filter: word, !word, a|b, gpu-0*, n[01-16], owner=grpo, util<10",
            lambda ui, _: ui.ask(FILTER), LISTS, "filter", 3),
    Binding(("F3",), "F3", "search, without hiding rows; again for the next match",
            lambda ui, _: ui.search()),
    Binding(("<", ">", ",", "."), "< >", "sort by another column, as does a click on its title",
            lambda ui, n: ui.cycle_sort(_sign(n)), LISTS, "sort", 4),
    Binding(("F6",), "F6", "sort by the next column", lambda ui, _: ui.cycle_sort(1), LISTS),
    Binding(("I",), "I", "invert the order",
            lambda ui, _: ui.change_query(inverted=not ui.page.query.inverted), LISTS),
    Binding(("c",), "c", "group the actors by class",
            lambda ui, _: ui.change_query(grouped=not ui.page.query.grouped, sort=None), "actors",
            "classes", 3),
    Binding(("m",), "m", "the map, and back", lambda ui, _: ui.toggle_map(), None, "map", 8),
    Binding(("e",), "e", "the nodes as bars, as rows, as the map, as dots, or as fits",
            lambda ui, _: ui.cycle_form(), "overview"),
    Binding(("!",), "!", "the findings", lambda ui, _: ui.show_view("findings")),
    Binding(("/",), "/", "in a log: search", lambda ui, _: ui.ask(SEARCH), LOG, "search",
            1),
    Binding(("N", "n"), "n N", "in a log: the next or previous match",
            lambda ui, n: ui.to_match(_sign(n)), LOG, "match", 3),
    Binding(("w",), "w", "in a log: wrap long lines or not", lambda ui, _: ui.toggle_wrap(), LOG,
            "wrap", 2),
    Binding(("l", "L"), "l L", "the log of a job, an actor or a GPU's owner; L is its job's",
            lambda ui, n: ui.open_log(of_job=bool(n)), None, "log", 4),
    Binding(("s",), "s", "take the stacks of the selection's job; pauses each worker for a moment",
            lambda ui, _: ui.take_stacks(), None, "stacks", 6),
    Binding(("y",), "y", "copy the selection's id", lambda ui, _: ui.copy_id(), None, "copy", 7),
    Binding((" ",), "Space", "", lambda ui, _: ui.player.toggle_pause(), REPLAY, "pause", 2),
    Binding((" ",), "Space", "pause, or return to the present",
            lambda ui, _: ui.player.toggle_pause(), None, "pause", 7),
    Binding(("[", "]"), "[ ]", "", lambda ui, n: ui.player.step(_sign(n)), REPLAY, "step", 2),
    Binding(("[", "]"), "[ ]", "a snapshot back or on", lambda ui, n: ui.player.step(_sign(n)),
            None, "time", 9),
    Binding(("{", "}"), "{ }", "ten minutes back or on",
            lambda ui, n: ui.player.seek(_sign(n) * SEEK_S)),
    Binding(("(", ")"), "( )", "the first or the last snapshot",
            lambda ui, n: ui.player.go_to(n * 10**9)),
    Binding(("N", "n"), "n N", "the next or previous snapshot with a new finding",
            lambda ui, n: ui.to_finding(_sign(n))),
    Binding(("-", "+", "_", "="), "+ -", "in a replay: faster or slower",
            lambda ui, n: ui.change_speed(_sign(n)), REPLAY, "speed", 3),
    Binding(("W", "w"), "w W", "widen or narrow the graphs' window, up to an hour",
            lambda ui, n: ui.change_window(_sign(n)), None, "window", 9),
    Binding(("t",), "t", "the next theme", lambda ui, _: ui.cycle_theme(), None, "theme", 8),
    Binding(("Ctrl-L",), "Ctrl-L", "redraw", lambda ui, _: setattr(ui, "wants_repaint", True)),
    Binding(("F1", "h", "?"), "?", "this help, as does h", lambda ui, _: ui.toggle_help(), None,
            "help"),
    Binding(("F10", "q"), "q", "quit", lambda ui, _: setattr(ui, "finished", True), None, "quit"),
)
# fmt: on


def _modes(ui: UiState) -> List[str]:
    modes = {"view": [LISTS, ui.view], "log": [LOG]}.get(ui.page.target[0], [DETAIL])
    if sum(slot.pane.focusable for slot in ui.page.slots) > 1:
        modes.append(PANES)
    if ui.player.is_replay:
        modes.append(REPLAY)
    if ui.has_job_list and ui.page.target == ("view", NAMES[0]) and not ui.page.query.filter:
        modes.append(SLURM)
    return modes


def active(ui: UiState) -> Sequence[Binding]:
    """The bindings that apply, less any whose keys an earlier one has taken."""
    modes = _modes(ui)
    found: Dict[str, Binding] = {}
    for binding in BINDINGS:
        if binding.where is None or binding.where in modes:
            found.setdefault(binding.keys[-1], binding)
    return list(found.values())
