"""What stands around the panes: the clock, the tabs, the banners and the footer."""

import time
from typing import List, NamedTuple, Optional, Sequence

from raytop import units
from raytop.model import STALE_S, Cluster, Sources
from raytop.recording.player import Player, Replay
from raytop.tui import keys
from raytop.tui.state import FILTER, GO_TO, SEARCH, UiState
from raytop.views import catalog, header
from raytop.widgets import graphics, line
from raytop.widgets.context import Context, Viewport
from raytop.widgets.line import ACCENT, CRIT, DIM, KEY, MATCH, PLAIN, SELECTED, WARN, Line

_PROMPT_HINTS = {
    FILTER: "Enter keeps it, Esc clears it",
    SEARCH: "Enter goes to the match, F3 to the next",
}


def corner(player: Player, context: Context) -> Line:
    """The time, and how old the data is."""
    status, cluster, age_s = player.status(), context.unfiltered, player.age_s()
    badge: Line = [(status, MATCH)] if status else []
    form = "%m-%d %H:%M:%S" if player.is_replay else "%H:%M:%S"
    moment = context.now if age_s is None and player.shown else time.time()
    parts = [badge, [(units.local_time(moment, form), PLAIN)]]
    if age_s is not None and cluster.has_data:
        if cluster.ray:
            age_s += _nodes_age_s(cluster) or 0
        else:
            ages = [node.age_s for node in cluster.nodes[:50] if node.age_s is not None]
            age_s += min(ages, default=0)
        late = age_s > max(STALE_S / 2, 2 * player.poller.interval_s)
        parts.append([(f"+{units.duration(age_s)}".rjust(3), WARN if late else DIM)])
    return line.join(parts, " ")


def _nodes_age_s(cluster: Cluster) -> Optional[float]:
    return next((each.age_s for each in cluster.sources if each.name == Sources.NODES), None)


def trouble(cluster: Cluster) -> Optional[str]:
    """Why the head cannot be seen."""
    failed = (
        each
        for each in cluster.sources
        if each.name == Sources.RAYTOP
        or (each.name == Sources.NODES and each.failing_s is not None)
    )
    return next((source.error for source in failed), None)


def banners(player: Player, context: Context, width: int) -> List[Line]:
    cluster, said = context.unfiltered, []
    error = trouble(cluster)
    if error:
        age_s = _nodes_age_s(cluster)
        old = "" if age_s is None else f"Last data {units.duration(age_s)} old: "
        retry = "" if player.is_replay else " Still trying."
        said.append((f"{old}{error.rstrip('.')}.{retry}", CRIT))
    elif not cluster.nodes and not cluster.jobs:
        said.append((f"Waiting for {cluster.address or 'the first readings'}...", DIM))
    elif context.job is not None and not context.cluster.jobs:
        said.append((f"There is no job '{context.job}'.", WARN))
    if not error:
        said += [(each, WARN) for each in header.old_lists(context)]
    notice = player.notice()
    if notice:
        said.append((notice, WARN))
    lines = [[(part, style)] for words, style in said for part in line.wrap(words, width)[:4]]
    if isinstance(player, Replay) and player.progress < 1:
        done = 100 * player.progress
        drawn = graphics.bar(done, 30, graphics.WORK, context.glyphs)
        lines.append([("Indexing ", DIM), *drawn, (f" {done:.0f}%", DIM)])
    return lines


class Tab(NamedTuple):
    view: str
    line: Line
    end: int  # the first column after it


def tabs(current: str, context: Context, width: int) -> List[Tab]:
    """The fullest form that fits. The narrowest names the current view alone."""
    digits = dict(zip(catalog.NAMES, keys.DIGITS))
    views = catalog.views()
    names = [
        each.name for each in views if each.name == current or each.has_tab(context.unfiltered)
    ]
    with_digits = [name for name in names if name in digits or name == current]
    forms = [
        (names, " {key} ", "{name} "),
        (names, "{key}", "{name} "),
        (with_digits, "{key}", "{name} "),
        (with_digits, "{key}", "{name:.3} "),
        (with_digits, "{key}", " "),
        ([current], "", ""),
    ]
    for shown, key_form, name_form in forms:
        made, end = [], 0
        for name in shown:
            key = key_form.format(key=digits.get(name, ":")).replace(": ", ":")
            drawn = [(key, KEY), (name_form.format(name=name), DIM)]
            if name == current:
                # The brackets say which it is where there is no colour.
                drawn = [(f"[{name}]", SELECTED), (" ", PLAIN)]
                if key.startswith(" "):
                    drawn = [(f"[{key.lstrip()}{name}]", SELECTED)]
            end += line.width(drawn)
            made.append(Tab(name, drawn, end))
        if end - 1 <= width:
            break
    return made


def footer(ui: UiState, bindings: Sequence[keys.Binding], room: Viewport, width: int) -> Line:
    """The prompt or a message; else the filter and the sort, and the keys in what room is left."""
    if ui.prompt:
        return _prompt(ui, ui.prompt, width)
    if ui.message:
        return [(ui.message, WARN)]
    state = line.join([(each, ACCENT)] for each in _page_state(ui, room) if each)
    spare = width - (line.width(state) + 2 if state else 0)
    hinted = [binding for binding in bindings if binding.hint]
    while len(hinted) > 2 and sum(len(b.label) + len(b.hint) + 3 for b in hinted) - 2 > spare:
        hinted.remove(max(hinted, key=lambda binding: binding.drop))
    hints = line.join([(each.label, KEY), (f" {each.hint}", DIM)] for each in hinted)
    return line.spread(hints, state, width) if state else hints


def _prompt(ui: UiState, prompt: str, width: int) -> Line:
    hint = _PROMPT_HINTS.get(prompt) or " ".join(catalog.starting_with(ui.answer.lower()))
    label = ":" if prompt == GO_TO else f"{prompt}: "
    typed = [(label, KEY), (ui.answer[-max(width - 10, 1) :], PLAIN), (" ", SELECTED)]
    return line.join([typed, [(ui.message, WARN) if ui.message else (hint, DIM)]])


def _page_state(ui: UiState, room: Viewport) -> List[str]:
    query, slot, said = ui.page.query, ui.page.focused, []
    if slot and slot.pane.count:
        said.append(slot.pane.describe(slot.cursor.item))
    typed = ui.reader.search if ui.in_log else query.filter
    if typed:
        said.append(f"/{typed}")
    if query.sort or query.inverted:
        said.append(f"by {query.sort or 'default'}{', inverted' if query.inverted else ''}")
    if slot and not room.frame_rows:
        said.append(slot.hidden(ui.context.glyphs))
    return said
