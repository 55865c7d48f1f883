"""Finds the counter of a job's own steps among a log's bars and lines, and lists its reports."""

from typing import List, NamedTuple, Optional, Sequence, Tuple

from raytop.logs import lines, steps
from raytop.logs.steps import Step

_MOST_LAG = 5  # steps by which another rank's line may be late
_LAST_LINES = 200  # of those after the last step, the most that are kept


class Point(NamedTuple):
    """One report of progress."""

    step: Step
    steps: int = 0  # made since the point before; 0 if there is none, or the count began again
    took_s: Optional[float] = None  # since the point before


class Tail(NamedTuple):
    points: List[Point]
    total: Optional[int]
    latest: Optional[Step]
    most_between: int  # lines between two steps
    writer: lines.Writer
    after: List[lines.Line]  # the lines after the last step


def read(text: str, known: Optional[Step]) -> Tail:
    """The reports in one tail. `known` is the last step of earlier tails."""
    parsed = list(lines.parse(text))
    recognised = enumerate(steps.recognise(line.text) for line in parsed)
    found = [(at, step) for at, step in recognised if step]
    chosen = _counter([step for _, step in found], known)
    total = None
    points: List[Point] = []
    most_between = 0
    writer, end, bar, latest = lines.Writer(), 0, None, None
    for at, step in found:
        line = parsed[at]
        if chosen and _is_same_counter(step, chosen):
            last = points[-1].step if points else None
            most_between = max(most_between, at - end) if last else 0
            if not (last and _lags(step, last, line.repeats > 0, line.writer != writer)):
                _append(points, step)
                writer, latest = line.writer, step
            elif not line.repeats:
                latest = step
            end = at + 1
        elif step.form in steps.BARS:
            bar = step if step.form == steps.TRAINING_BAR or bar is None else bar
            if points and _is_in_step(step, points[-1].step):
                end = at + 1
        elif step.form != steps.SIDE_BAR:
            if step.form == steps.METRICS:
                total = step.total or total
            if points and not line.repeats:
                own = points[-1].step
                if step.step is not None:  # a second counter, which may report more often
                    latest, end = step, at + 1
                if step.step is not None and own.form not in steps.BARS:
                    step = step._replace(metrics={**step.metrics, **own.metrics})
                points[-1] = _with_readings(points[-1], step)
                end = at + 1 if end == at else end
    if bar and points and _is_in_step(bar, points[-1].step):
        total = bar.total
    return Tail(points, total, latest, most_between, writer, parsed[end:][-_LAST_LINES:])


def _counter(found: Sequence[Step], known: Optional[Step]) -> Optional[Step]:
    """The last report of the counter that counts the job's own steps."""
    latest = {(step.form, step.name): (at, step) for at, step in enumerate(found)}
    last_read = max((at for at, step in enumerate(found) if step.metrics and step.step), default=0)
    has_readings = any(step.metrics for step in found)
    candidates = []
    for at, step in latest.values():
        is_minor = step.form in steps.MINOR_BARS
        # A full bar was a stage of start-up if it has no readings, or if steps follow it.
        is_over = is_full(step) and (at + 1 < last_read or (is_minor and not has_readings))
        if known and _is_same_counter(step, known):
            known = step
        elif is_over:
            continue
        if step.form > steps.METRICS:
            # Of two minor bars the outer one has run for longer. Of others, the later is in use.
            elapsed_s = (step.clock_s or 0.0) if is_minor else 0.0
            candidates.append((not is_over, step.form, elapsed_s, at, step))
    if not candidates:
        return None
    _, form, elapsed_s, _, best = max(candidates)
    if known and not _is_same_counter(best, known) and not is_full(known):
        inner = form == known.form and 0 < elapsed_s < (known.clock_s or 0) and not has_readings
        if form < known.form or inner:
            return None
    return best


def is_full(step: Step) -> bool:
    return step.form in steps.BARS and step.step == step.total and step.epoch is None


def _is_same_counter(step: Step, other: Step) -> bool:
    return (step.form, step.name) == (other.form, other.name)


def _is_in_step(bar: Step, last: Step) -> bool:
    """Whether a bar counts the same steps as the lines do, as verl's does."""
    return last.form not in steps.BARS and abs((bar.step or 0) - (last.step or 0)) <= 1


def _lags(step: Step, last: Step, folded: bool, other_writer: bool) -> bool:
    """Whether it is another rank's late line. Else a lower count is an epoch's or a new run's."""
    count, top = step.step or 0, last.step or 0
    if (step.epoch or 0, count) >= (last.epoch or 0, top):
        return False
    return folded or (other_writer and (count > top / 2 or top - count <= _MOST_LAG))


def _append(points: List[Point], step: Step) -> None:
    if not points:
        points.append(Point(step))
    elif points[-1].step.position == step.position:
        points[-1] = _with_readings(points[-1], step)
    else:
        points.append(_after(points[-1].step, step))


def _after(last: Step, step: Step) -> Point:
    made = max((step.step or 0) - (last.step or 0), 0)
    if made and step.step_s and step.form not in steps.BARS:
        return Point(step, made, step.step_s * made)
    if made and step.clock_s is not None and last.clock_s is not None:
        return Point(
            step, made, step.clock_s - last.clock_s if step.clock_s >= last.clock_s else None
        )
    return Point(step, made)


def _with_readings(point: Point, more: Step) -> Point:
    step = point.step._replace(
        metrics={**point.step.metrics, **more.metrics},
        phases_s={**point.step.phases_s, **more.phases_s},
        step_s=more.step_s or point.step.step_s,
    )
    if more.step_s and more.form not in steps.BARS and point.steps:
        return Point(step, point.steps, more.step_s * point.steps)
    return point._replace(step=step)


def joined(old: Tuple[Point, ...], new: List[Point]) -> Tuple[Point, ...]:
    if not old or not _is_same_counter(old[-1].step, new[-1].step):
        return tuple(new)
    last = old[-1].step
    for at in reversed(range(len(new))):
        if new[at].step.position == last.position:
            return (*old[:-1], _with_readings(old[-1], new[at].step), *new[at + 1 :])
    return (*old, _after(last, new[0].step), *new[1:])


def merged(first: Point, second: Point) -> Point:
    took_s = None
    if first.took_s is not None and second.took_s is not None:
        took_s = first.took_s + second.took_s
    step = second.step if second.step.metrics else second.step._replace(metrics=first.step.metrics)
    return Point(step, first.steps + second.steps, took_s)
