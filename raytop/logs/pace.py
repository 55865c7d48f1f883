"""How fast a job steps, and whether it has slowed."""

from itertools import accumulate
from typing import Dict, Iterable, List, NamedTuple, Optional, Sequence, Tuple

from raytop.logs import formats, totals
from raytop.logs.points import Point, merged

SLOWER = 2.0  # times the usual, for a step to count as slow
RECENT = 5  # spans
SHORTEST_SPAN_S = 5.0  # a bar's clock counts whole seconds
_MOST_STRIDES = 3
_FEWEST_STEPS = 10  # for a mean, or for a bar with no readings, to tell the usual pace


def timed_spans(points: Sequence[Point]) -> List[Point]:
    """The timed points, merged until each is long enough to be measured. Oldest first."""
    spans: List[Point] = []
    span = None
    for point in reversed(points):
        if point.took_s is not None:
            span = point if span is None else merged(point, span)
            is_reported = point.step.step_s and not point.step.is_bar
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
    # The early ones are a third of the steps, and not of the spans, of which slow steps fill more.
    # But very quick steps weigh little: a resumed job races through those that it skips.
    made = list(accumulate(min(span.steps, SHORTEST_SPAN_S) for span in spans))
    early = max(sum(3 * steps <= made[-1] for steps in made), 3)
    earlier = [median(paces[:early])] if len(paces) >= RECENT else []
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


class Pauses(NamedTuple):
    """The saves and evaluations between steps. The times are spread over the steps."""

    each_step_s: float  # that they add, with any other long step that recurs
    latest_s: Dict[str, float]
    usual_s: Dict[str, float]
    longest_s: Dict[str, float]  # of one whole pause
    slow_steps: int  # that the latest pauses, having grown, made far slower


def pauses(points: Sequence[Point], step_s: Optional[float]) -> Pauses:
    timed = [point for point in points[2:] if point.took_s is not None and point.steps]
    plain = [(point.took_s or 0) / point.steps for point in timed if not point.pause]
    # A bar's clock counts whole seconds, so quick steps are timed by their mean.
    base_s = step_s or 0.0
    if plain:
        base_s = median(plain) if median(plain) > 2 else sum(plain) / len(plain)
    found: Dict[str, List[Tuple[float, int]]] = {}  # each one's time, and its steps since the last
    made_at: Dict[str, int] = {}
    made, usual_stride = 0, stride(points) or 1
    for before, point in zip((*timed[:1], *timed), timed):
        made += point.steps
        if point.steps > _MOST_STRIDES * max(usual_stride, before.steps):
            made_at = dict.fromkeys(made_at, made)
            continue  # across lines that were never read, which may hold any number of pauses
        extra_s = max((point.took_s or 0) + point.untold_s - base_s * point.steps, 0)
        if point.pause or extra_s > max(base_s * point.steps / 2, SHORTEST_SPAN_S):
            name = point.pause or ""
            found.setdefault(name, []).append((extra_s, made - made_at.get(name, 0)))
            made_at[name] = made
    unnamed = found.pop("", [])
    # Long steps in a row are the job's pace, and no pause.
    unnamed = [each for each in unnamed if each[1] > 2 * timed[-1].steps]
    each_step_s = sum(took for took, _ in unnamed) / made if len(unnamed) > 1 else 0.0
    latest_s, usual_s, slow_steps = {}, {}, 0
    for name, seen in found.items():
        period = median(steps for _, steps in seen[1:]) if len(seen) > 1 else made
        times = [took / period for took, _ in seen]
        usual_s[name], latest_s[name] = median(times[: max(len(times) // 3, 1)]), median(times[-3:])
        if len(times) > 2 and base_s + min(times[-2:]) >= SLOWER * (base_s + usual_s[name]):
            slow_steps = max(slow_steps, int(2 * period))
    longest_s = {name: max(took for took, _ in seen) for name, seen in found.items()}
    if each_step_s or found:  # the recent pace may already hold some of them
        each_step_s = max(base_s + each_step_s + sum(latest_s.values()) - (step_s or 0), 0)
    return Pauses(each_step_s, latest_s, usual_s, longest_s, slow_steps)


def stride(points: Sequence[Point]) -> Optional[int]:
    """How many steps have lately been made from one report to the next."""
    strides = [point.steps for point in points if point.steps][-20:]
    return int(median(strides)) if strides else None


def longest_interval_s(points: Sequence[Point]) -> float:
    """Between two reports in a row, and not across lines that were never read."""
    most_steps = _MOST_STRIDES * (stride(points) or 1)
    begins_again = bool(points) and totals.counts_within_epochs(points)
    times = (
        point.took_s or 0.0
        for before, point in zip(points, points[1:])
        if point.steps <= most_steps
        if before.step.epoch == point.step.epoch or not begins_again
    )
    return max(times, default=0.0)


def usual_interval_s(
    points: Sequence[Point], step_s: Optional[float], stepping_s: Optional[float]
) -> Optional[float]:
    strides, last = [point.steps for point in points if point.steps], points[-1].step
    is_unproven = last.counts in formats.MINOR_BARS and not any(
        point.step.metrics for point in points
    )
    if is_unproven and (last.step or 0) < _FEWEST_STEPS:
        return None  # it may count stages of start-up, whose lengths differ widely
    if step_s and strides:
        return step_s * max(stride(points) or 1, last.resolution)
    if step_s and last.is_bar:
        return step_s * last.resolution
    # Start-up is counted in, so the true time is less.
    return stepping_s / len(strides) if strides and stepping_s and stepping_s > 0 else None


def median(values: Iterable[float]) -> float:
    ordered = sorted(values)
    return ordered[len(ordered) // 2]
