"""The key table. Dispatch, the footer and help all read it."""

from typing import TYPE_CHECKING, Callable, Dict, NamedTuple, Optional, Sequence, Tuple

from raytop.views.catalog import NAMES

if TYPE_CHECKING:
    from raytop.tui.app import App

LISTS, LOG, DETAIL, PANES, REPLAY = "lists", "log", "detail", "panes", "replay"
SEEK_S = 600.0
DIGITS = tuple("1234567890"[: len(NAMES)])


class Binding(NamedTuple):
    keys: Tuple[str, ...]
    label: str
    help: str
    act: Callable[["App", int], object]  # with the place of the pressed key in `keys`
    where: Optional[str] = None  # a mode or a view; None is everywhere
    hint: str = ""  # in the footer
    drop: int = 0  # from a narrow footer, the highest first


def _sign(place: int) -> int:
    """Pairs of keys come back first, then forth."""
    return 1 if place % 2 else -1


# The first binding that applies wins.
# fmt: off
BINDINGS: Sequence[Binding] = (
    Binding(DIGITS, "1-9", ", ".join(NAMES), lambda app, n: app.show_view(NAMES[n]), None,
            "views", 1),
    Binding(("k", "j", "Up", "Down"), "j k", "move, as do the arrows and the wheel",
            lambda app, n: app.move(_sign(n))),
    Binding(("Left", "Right"), "Left Right", "move on the map; scroll a log sideways",
            lambda app, n: app.move_sideways(_sign(n))),
    Binding(("PgUp", "PgDn"), "PgUp PgDn", "a page up or down",
            lambda app, n: app.turn_page(_sign(n))),
    Binding(("g", "G", "Home", "End"), "g G", "to the top; to the end, where a log follows",
            lambda app, n: app.move(_sign(n) * 10**9)),
    Binding(("Enter",), "Enter", "open the selected row, as does a second click",
            lambda app, _: app.enter(), LISTS, "detail", 2),
    Binding(("Enter",), "Enter", "", lambda app, _: app.enter(), DETAIL, "open", 2),
    Binding(("Esc", "Backspace"), "Esc", "go back, or clear the filter", lambda app, _: app.back(),
            LISTS),
    Binding(("Esc", "Backspace"), "Esc", "", lambda app, _: app.back(), DETAIL, "back"),
    Binding(("Esc", "Backspace"), "Esc", "", lambda app, _: app.back(), LOG, "back"),
    Binding(("BackTab", "Tab"), "Tab", "the next pane",
            lambda app, n: app.page.cycle_focus(_sign(n)), PANES, "focus", 5),
    Binding(("/",), "/", "filter: words, !word, COLUMN=VALUE, COLUMN<N, COLUMN>N",
            lambda app, _: app.ask(), LISTS, "filter", 3),
    Binding(("<", ">", ",", "."), "< >", "sort by another column, as does a click on its title",
            lambda app, n: app.cycle_sort(_sign(n)), LISTS, "sort", 4),
    Binding(("I",), "I", "invert the order",
            lambda app, _: app.ask_for(inverted=not app.page.query.inverted), LISTS),
    Binding(("c",), "c", "group the actors by class",
            lambda app, _: app.ask_for(grouped=not app.page.query.grouped, sort=None), "actors",
            "classes", 3),
    Binding(("m",), "m", "the map, and back", lambda app, _: app.toggle_map(), None, "map", 8),
    Binding(("e",), "e", "the nodes as bars, as rows, as the map, as dots, or as fits",
            lambda app, _: app.cycle_form(), "overview"),
    Binding(("!",), "!", "the findings", lambda app, _: app.show_view("findings")),
    Binding(("/",), "/", "in a log: search", lambda app, _: app.ask(), LOG, "search", 1),
    Binding(("N", "n"), "n N", "in a log: the next or previous match",
            lambda app, n: app.to_match(_sign(n)), LOG, "match", 3),
    Binding(("w",), "w", "in a log: wrap long lines or not", lambda app, _: app.toggle_wrap(), LOG,
            "wrap", 2),
    Binding(("l", "L"), "l L", "the log of a job, an actor or a GPU's owner; L is its job's",
            lambda app, n: app.open_log(of_job=bool(n)), None, "log", 4),
    Binding((" ",), "Space", "", lambda app, _: app.player.toggle_pause(), REPLAY, "pause", 2),
    Binding((" ",), "Space", "pause, or return to the present",
            lambda app, _: app.player.toggle_pause(), None, "pause", 7),
    Binding(("[", "]"), "[ ]", "", lambda app, n: app.player.step(_sign(n)), REPLAY, "step", 2),
    Binding(("[", "]"), "[ ]", "a snapshot back or on", lambda app, n: app.player.step(_sign(n)),
            None, "time", 9),
    Binding(("{", "}"), "{ }", "ten minutes back or on",
            lambda app, n: app.player.seek(_sign(n) * SEEK_S)),
    Binding(("(", ")"), "( )", "the first or the last snapshot",
            lambda app, n: app.player.go_to(n * 10**9)),
    Binding(("N", "n"), "n N", "the next or previous snapshot with a new finding",
            lambda app, n: app.to_finding(_sign(n))),
    Binding(("-", "+", "_", "="), "+ -", "in a replay: faster or slower",
            lambda app, n: app.change_speed(_sign(n)), REPLAY, "speed", 3),
    Binding(("W", "w"), "w W", "widen or narrow the graphs' window, up to an hour",
            lambda app, n: app.change_window(_sign(n)), None, "window", 9),
    Binding(("t",), "t", "the next theme", lambda app, _: app.cycle_theme(), None, "theme", 6),
    Binding(("Ctrl-L",), "Ctrl-L", "redraw", lambda app, _: setattr(app, "wants_repaint", True)),
    Binding(("?", "h", "F1"), "?", "this help, as does h", lambda app, _: app.toggle_help(), None,
            "help"),
    Binding(("q",), "q", "quit", lambda app, _: setattr(app, "finished", True), None, "quit"),
)
# fmt: on


def active(modes: Sequence[str]) -> Sequence[Binding]:
    """Those that apply, less any whose keys an earlier one has taken."""
    found: Dict[str, Binding] = {}
    for binding in BINDINGS:
        if binding.where is None or binding.where in modes:
            found.setdefault(binding.keys[-1], binding)
    return list(found.values())
