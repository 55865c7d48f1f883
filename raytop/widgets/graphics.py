"""Bars, sparklines and graphs, in blocks or in ASCII."""

import bisect
import math
from itertools import groupby
from typing import Callable, List, NamedTuple, Optional, Sequence

from raytop import units
from raytop.history import Sample
from raytop.widgets.line import BORDER, DIM, PLAIN, Line, fit, width

WORK, FILL = "work", "fill"
# Where each of a ramp's colours ends. Memory that is 80 % full is no cause for alarm.
_RAMP_ENDS = {WORK: (0.2, 0.4, 0.6, 0.8, 1.0), FILL: (0.3, 0.6, 0.85, 0.95, 1.0)}
_SPARK_STEPS = 6  # full blocks would run into the row above


class Glyphs(NamedTuple):
    bar_parts: str  # a cell, from nearly empty to full
    track: str
    brackets: str
    levels: str  # a column, from lowest to full
    box: Sequence[str]  # top left, top right, bottom left, bottom right, across, down
    cut: str
    arrows: str  # up, down
    cells: str  # the map's busy, half busy, barely busy


BLOCKS = Glyphs("▖▆", "▁", "", "▁▂▃▄▅▆▇█", "╭╮╰╯─│", "…", "▲▼", "▆▄▂")
ASCII = Glyphs("#", ".", "[]", "_.-=#", "++++-|", "~", "^v", "#+-")


def shade(ramp: str, fraction: float) -> str:
    return f"{ramp}{bisect.bisect_right(_RAMP_ENDS[ramp][:-1], fraction)}"


def bar(percent: Optional[float], cells: int, ramp: str, glyphs: Glyphs) -> Line:
    """Unknown has no track at all, so that it cannot pass for an empty bar."""
    inner = cells - len(glyphs.brackets)
    if percent is None or inner < 1:
        return [(" " * cells, PLAIN)]
    steps = len(glyphs.bar_parts)
    full, part = divmod(int(min(max(percent, 0), 100) * inner * steps / 100 + 0.5), steps)
    drawn = glyphs.bar_parts[-1] * full + (glyphs.bar_parts[part - 1] if part else "")
    line: Line = [(glyphs.brackets[:1], DIM)]
    start = 0
    for step, fraction in enumerate(_RAMP_ENDS[ramp]):
        end = round(inner * fraction)
        if drawn[start:end]:
            line.append((drawn[start:end], f"{ramp}{step}"))
        start = end
    return [*line, (glyphs.track * (inner - len(drawn)), BORDER), (glyphs.brackets[1:], DIM)]


def columns(
    samples: Sequence[Sample], end: float, window_s: float, count: int
) -> List[Optional[float]]:
    """The mean in each of `count` equal slices of the window. None is a gap."""
    sums, hits = [0.0] * count, [0] * count
    start, per_second = end - window_s, count / window_s
    for time, span_s, value in samples:
        if value is not None and time <= end:
            first = int((time - span_s - start) * per_second)
            last = math.ceil((time - start) * per_second)
            for place in range(first if first > 0 else 0, last if last < count else count):
                sums[place] += value
                hits[place] += 1
    return [total / hit if hit else None for total, hit in zip(sums, hits)]


def graph(
    values: Sequence[Optional[float]], top: float, height: int, ramp: str, glyphs: Glyphs
) -> List[Line]:
    """Zero keeps the lowest mark; only a gap is blank. One row high, it is a sparkline."""
    steps = len(glyphs.levels) if height > 1 else min(len(glyphs.levels), _SPARK_STEPS)
    fractions = [None if value is None else min(value / top, 1.0) for value in values]
    heights = [0 if part is None else max(round(part * height * steps), 1) for part in fractions]
    lines = []
    for row in reversed(range(height)):
        by_height = " " * (row * steps + 1) + glyphs.levels[:steps]
        marks = "".join([by_height[tall if tall < len(by_height) else -1] for tall in heights])
        if height > 1:
            lines.append([(marks, shade(ramp, (row + 0.5) / height))])
        else:
            lines.append(_shaded(marks, fractions, ramp))
    return lines


def _shaded(marks: str, fractions: Sequence[Optional[float]], ramp: str) -> Line:
    drawn, start = [], 0
    for style, run in groupby([shade(ramp, part or 0) for part in fractions]):
        end = start + len(list(run))
        drawn.append((marks[start:end], style))
        start = end
    return drawn


class Plot(NamedTuple):
    title: str
    samples: Sequence[Sample]
    show: Callable[[Optional[float]], str]
    top: Optional[float] = None  # else the highest value in the window
    ramp: str = WORK


def framed_graph(
    plot: Plot, end: float, window_s: float, cells: int, height: int, glyphs: Glyphs
) -> List[Line]:
    values = columns(plot.samples, end, window_s, max(cells - 1, 1))
    top = plot.top or max((value or 0 for value in values), default=0)
    latest = next((each.value for each in reversed(plot.samples) if each.time <= end), None)
    title = [(f"{plot.title} ", DIM), (plot.show(latest), PLAIN)]
    span = units.duration(window_s)
    scales = (f"  0-{plot.show(top)}, {span}", f"  0-{plot.show(top)}") if top else ()
    title.append((next((each for each in scales if width(title) + len(each) <= cells), ""), BORDER))
    rows = graph(values, top or 1, height, plot.ramp, glyphs)
    return [fit(title, cells), *([(glyphs.box[5], BORDER), *row] for row in rows)]
