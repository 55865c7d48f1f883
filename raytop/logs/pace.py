"""How fast a job steps, and whether it has slowed."""

from typing import Dict, Iterable, List, Optional, Sequence, Tuple

from raytop.logs import steps
from raytop.logs.counters import Point, merged

SLOWER = 2.0  # times the usual, for a step to count as slow
RECENT = 5  # spans
SHORTEST_SPAN_S = 5.0  # a bar's clock counts whole seconds
_FEWEST_STEPS = 10  # for a mean, or for a bar with no readings, to tell the usual pace


def timed_spans(points: Sequence[Point]) -> List[Point]:
    """The timed points, merged until each is long enough to be measured. Oldest first."""
    spans: List[Point] = []
    span = None
    for point in reversed(points):
        if point.took_s is not None:
            span = point if span is None else merged(point, span)
            is_reported = point.step.step_s and point.step.form not in steps.BARS
            if is_reported or (span.took_s or 0) >= SHORTEST_SPAN_S:
                spans.append(span)
                span = None
    if not spans and span and span.took_s:
        spans.append(span)
    return spans[::-1]


def untimed_pace_s(points: Sequence[Point], stepping_s: Optional[float]) -> Optional[float]:
    """The most that the steps before raytop's first look can have taken on average."""
    untimed = sum(point.steps for point in points if point.took_s is None)
    rest_s = (stepping_s or 0) - sum(point.took_s or 0 for point in points)
    return rest_s / untimed if rest_s > 0 and untimed >= _FEWEST_STEPS else None


def slowdown(spans: Sequence[Point], untimed_s: Optional[float]) -> Tuple[Optional[float], int]:
    """The time that earlier steps took, and how many in a row have now taken far longer."""
    paces = [(span.took_s or 0.0) / span.steps for span in spans]
    earlier = [median(paces[: max(len(paces) // 3, 3)])] if len(paces) >= RECENT else []
    if untimed_s and paces and untimed_s < paces[0]:
        earlier.append(untimed_s)
    if not earlier:
        return None, 0
    usual_s = min(earlier)
    slow = 0
    while usual_s and slow < len(paces) and paces[-1 - slow] >= SLOWER * usual_s:
        slow += 1
    # One or two long steps are a checkpoint or an evaluation.
    return usual_s, sum(span.steps for span in spans[-slow:]) if slow >= 3 else 0


def usual_phases(timed: Sequence[Dict[str, float]]) -> Dict[str, float]:
    early = timed[: max(len(timed) // 3, 3)]
    names = timed[-1] if timed else ()
    return {name: median(each.get(name, 0.0) for each in early) for name in names}


def usual_interval_s(
    points: Sequence[Point], step_s: Optional[float], stepping_s: Optional[float]
) -> Optional[float]:
    strides, last = [point.steps for point in points if point.steps], points[-1].step
    is_unproven = last.form in steps.MINOR_BARS and not any(point.step.metrics for point in points)
    if is_unproven and (last.step or 0) < _FEWEST_STEPS:
        return None  # it may count stages of start-up, whose lengths differ widely
    if step_s and strides:
        return step_s * max(median(strides[-20:]), last.resolution)
    if step_s and last.form in steps.BARS:
        return step_s * last.resolution
    # Start-up is counted in, so the true time is less.
    return stepping_s / len(strides) if strides and stepping_s and stepping_s > 0 else None


def median(values: Iterable[float]) -> float:
    ordered = sorted(values)
    return ordered[len(ordered) // 2]
