"""What stands around the panes: the clock, the banners and the footer."""

import time
from typing import List, Optional, Sequence, Tuple

from raytop import units
from raytop.model import STALE_S, Sources
from raytop.tui import keys
from raytop.tui.player import Player, Replay
from raytop.views import catalog
from raytop.widgets import graphics, line
from raytop.widgets.context import Context
from raytop.widgets.line import CRIT, DIM, KEY, MATCH, PLAIN, SELECTED, WARN, Line


def corner(player: Player, context: Context) -> Line:
    """The time, and how old the data is."""
    status = player.status()
    badge: Line = [(status, MATCH)] if status else []
    age_s = player.age_s()
    if age_s is None:
        form = "%m-%d %H:%M:%S" if player.is_replay else "%H:%M:%S"
        return line.join(
            [
                badge,
                [(units.local_time(context.now if player.shown else time.time(), form), PLAIN)],
            ],
            " ",
        )
    readings = [node.age_s for node in context.unfiltered.nodes[:50] if node.age_s is not None]
    listed = [
        each.age_s
        for each in context.unfiltered.sources
        if each.name == Sources.NODES and each.age_s
    ]
    age_s += max(listed, default=0.0) if context.unfiltered.ray else min(readings, default=0.0)
    late = age_s > max(STALE_S / 2, 2 * player.poller.interval_s)
    age = (f"+{units.duration(age_s)}".rjust(3), WARN if late else DIM)
    return line.join(
        [
            badge,
            [(units.local_time(time.time(), "%H:%M:%S"), PLAIN)],
            [age] * context.unfiltered.has_data,
        ],
        " ",
    )


def trouble(context: Optional[Context]) -> Optional[str]:
    """Why the head cannot be seen."""
    sources = context.unfiltered.sources if context else ()
    failed = (
        each
        for each in sources
        if each.name == Sources.RAYTOP
        or (each.name == Sources.NODES and each.failing_s is not None)
    )
    return next((source.error for source in failed), None)


def banners(player: Player, context: Context, job: Optional[str], width: int) -> List[Line]:
    said = []
    error = trouble(context)
    if error:
        age_s = next(
            (each.age_s for each in context.unfiltered.sources if each.name == Sources.NODES), None
        )
        old = f"Last data {units.duration(age_s)} old: " if age_s is not None else ""
        said.append(
            (old + error.rstrip(".") + "." + " Still trying." * (not player.is_replay), CRIT)
        )
    elif not context.unfiltered.nodes:
        said.append((f"Waiting for {context.unfiltered.address or 'the first readings'}...", DIM))
    elif job is not None and not context.cluster.jobs:
        said.append((f"There is no job '{job}'.", WARN))
    for source in () if error else context.unfiltered.sources:
        old_s = source.age_s or 0
        late = old_s > STALE_S + player.poller.interval_s
        if source.name in (Sources.JOBS, Sources.ACTORS) and old_s and (source.error or late):
            why = source.error or "the head is slow to list them"
            said.append((f"The {source.name} are {units.duration(old_s)} old: {why}", WARN))
    notice = player.notice()
    said += [(notice, WARN)] if notice else []
    lines = [[(part, style)] for words, style in said for part in line.wrap(words, width)[:4]]
    if isinstance(player, Replay) and player.progress < 1:
        done = 100 * player.progress
        lines.append(
            [
                ("Indexing ", DIM),
                *graphics.bar(done, 30, graphics.WORK, context.glyphs),
                (f" {done:.0f}%", DIM),
            ]
        )
    return lines


def _tabs(current: str, context: Context) -> List[Tuple[str, Line]]:
    digits, made = dict(zip(catalog.NAMES, keys.DIGITS)), []
    for view in catalog.views():
        tab = [(f" {digits.get(view.name, ':')}", KEY), (f" {view.name} ", DIM)]
        if view.name == current:
            made.append((view.name, line.restyle(tab, SELECTED)))
        elif view.has_tab(context.unfiltered):
            made.append((view.name, tab))
    return made


def tabs(current: str, context: Context) -> Line:
    return [span for _, tab in _tabs(current, context) for span in tab]


def tab_at(x: int, current: str, context: Context) -> Optional[str]:
    for name, tab in _tabs(current, context):
        x -= line.width(tab)
        if x < 0:
            return name
    return None


def footer(modes: Sequence[str], state: Line, width: int) -> Line:
    """`state` is the filter, the sort and the like. The keys take what room is left."""
    hinted = [binding for binding in keys.active(modes) if binding.hint]
    while True:
        hints = line.join([(each.label, KEY), (f" {each.hint}", DIM)] for each in hinted)
        if len(hinted) <= 2 or line.width(hints) + line.width(state) + 2 * bool(state) <= width:
            return line.spread(hints, state, width) if state else hints
        hinted.remove(max(hinted, key=lambda binding: binding.drop))
