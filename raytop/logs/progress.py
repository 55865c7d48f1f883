"""Turns successive tails of a log into its job's Progress."""

import math
from typing import Dict, Iterable, List, NamedTuple, Optional, Sequence, Tuple

from raytop.logs import lines, steps
from raytop.logs.steps import Step
from raytop.model import Progress

LONGEST_TAIL = 256 * 1024  # characters; the rest of a longer text is not read
SLOWER = 2.0  # times the usual, for a step to count as slow
OLD_READ_S = 120.0  # past this, the time since the last step is unknown
_MOST_POINTS, _GRAPH_POINTS = 400, 40
_SHORTEST_SPAN_S = 5.0  # a bar's clock counts whole seconds
_RECENT = 5
_MINOR_BARS = (steps.NAMED_BAR, steps.BARE_BAR)
_FEWEST_STEPS = 10  # for a mean, or for a bar with no readings, to tell the usual pace
_ENDING = 8000  # characters
_LAST_LINES = 200  # of those after the last step, the most that are searched


class Point(NamedTuple):
    """One report of progress."""

    step: Step
    steps: int = 0  # made since the point before; 0 if there is none, or the count began again
    took_s: Optional[float] = None  # since the point before


class Track(NamedTuple):
    """All that is remembered of one log. Times are on the clock that `follow` is given."""

    points: Tuple[Point, ...] = ()
    total: Optional[int] = None
    read_at: float = 0.0
    ending: str = ""  # of the last tail, to tell whether the log has grown
    written_by: float = 0.0  # the log's last line was written at or before this
    stepped_by: float = 0.0  # and so was its last step
    dated: bool = False  # whether the step was written at about that time
    point_at: Optional[float] = None  # when the last point was written, if that is known
    after_s: Optional[float] = None  # from the last step to the last line, if that is known
    last_stamp: float = 0.0  # of the last step's line
    latest: Optional[Step] = None  # that any process reported, even one that lags
    writer: lines.Writer = lines.Writer()  # of `latest`
    writer_went_on: bool = False  # it has written more since
    activity: Optional[str] = None
    longest_s: float = 0.0
    is_log_dated: bool = False  # its age was given, or it was seen to grow
    is_within_step: bool = False  # no more lines follow the last step than followed the others


class _Tail(NamedTuple):
    points: List[Point]
    total: Optional[int]
    latest: Optional[Step]
    most_between: int  # lines between two steps
    writer: lines.Writer
    after: List[lines.Line]  # the lines after the last step


def follow(
    track: Optional[Track],
    text: str,
    now: float,
    log_age_s: Optional[float] = None,
    local_time: Optional[float] = None,
) -> Track:
    """Adds a tail that was read at `now`. `log_age_s` is the time since the log was written.

    `local_time` is the writer's clock in its own zone. Without `log_age_s`, it dates time stamps.
    """
    text = text[-LONGEST_TAIL:]
    earlier = track or Track(stepped_by=now)
    written_by = now if log_age_s is None else now - max(log_age_s, 0.0)
    has_grown = track is not None and text[-_ENDING:] != track.ending
    if track and not has_grown:
        new = earlier._replace(written_by=min(earlier.written_by, written_by))
    else:
        new = _extended(earlier, text)._replace(written_by=written_by)
    moved = _position(new) != _position(earlier)
    watched = moved and track is not None and now - earlier.read_at <= OLD_READ_S
    stepped_by, dated = (new.written_by, watched) if moved else (new.stepped_by, new.dated)
    if log_age_s is not None and new.after_s is not None:
        stepped_by, dated = min(stepped_by, written_by - new.after_s), True
    elif log_age_s is None and not dated and local_time and 0 < new.last_stamp <= local_time:
        stepped_by, dated = now - (local_time - new.last_stamp), True
    points = new.points
    point_at = earlier.point_at
    if points and earlier.points and points[-1].step[:4] != earlier.points[-1].step[:4]:
        if point_at is not None and dated:
            points = _timed(points, earlier.points[-1], stepped_by - point_at)
        point_at = None
    if point_at is None and dated and points and (watched or points[-1].step[:4] == _position(new)):
        point_at = stepped_by
    # The first step includes start-up.
    unmerged = points[2:][-_MOST_POINTS // 3 :] if earlier.points else points[2:]
    longest_s = max([new.longest_s, *(point.took_s or 0.0 for point in unmerged)])
    return new._replace(
        points=_thinned(points),
        read_at=now,
        point_at=point_at,
        ending=text[-_ENDING:],
        stepped_by=min(stepped_by, new.written_by),
        dated=dated and bool(points),
        longest_s=longest_s,
        is_log_dated=new.is_log_dated or log_age_s is not None or has_grown,
    )


def with_writer_age(track: Track, age_s: float) -> Track:
    """Dates the last step by its process's own files, which hold none of the others' lines."""
    stepped_by = min(track.stepped_by, track.read_at - age_s)
    return track._replace(stepped_by=stepped_by, dated=track.dated or not track.writer_went_on)


def progress_of(track: Track, now: float, run_s: Optional[float] = None) -> Optional[Progress]:
    """None if the log shows no progress. `run_s` is how long the job has run."""
    if not track.points:
        return None
    points, last = track.points, track.points[-1].step
    if last.form in _MINOR_BARS and _is_full(last) and not any(p.step.metrics for p in points):
        return None
    count = last.step or 0
    total = last.total or track.total
    if total is not None and total < count:
        total = None
    spans = _spans(points)
    paces = [span.took_s / span.steps for span in spans if span.took_s]
    step_s = _median(paces[-_RECENT:]) if paces else None
    if last.step_s and (last.form in steps.BARS or not paces):
        step_s = step_s if len(paces) >= _RECENT else last.step_s
    stepping_s = run_s and run_s - (now - track.stepped_by)
    usual_s, slow_steps = _slowdown(spans, _untimed_pace_s(points, stepping_s))
    measured = [point.step for point in points if point.step.metrics]
    timed = [point.step.phases_s for point in points if point.step.phases_s]
    metrics = {name: value for each in measured[-3:] for name, value in each.metrics.items()}
    age_s = now - track.stepped_by
    is_dated = track.dated and now - track.read_at <= OLD_READ_S
    quiet_s = track.read_at - track.stepped_by
    if run_s is not None and age_s > run_s + _SHORTEST_SPAN_S:
        is_dated, quiet_s = False, 0.0  # an earlier run's log, or stamps in another zone
    interval_s = _interval_s(points, step_s, stepping_s)
    return Progress(
        step=count,
        total_steps=total,
        step_s=_rounded(step_s),
        eta_s=round((total - count) * step_s) if total and step_s else None,
        age_s=round(age_s, 1) if is_dated else None,
        metrics={name: value for name, value in metrics.items() if math.isfinite(value)},
        phases_s=timed[-1] if timed else {},
        unit="epoch" if last.form == steps.EPOCH_LINE else "step",
        epoch=last.epoch if _counts_within_epochs(points) else None,
        quiet_s=round(quiet_s, 1),
        interval_s=_rounded(interval_s),
        most_age_s=_rounded(age_s if is_dated else _most_age_s(track, now, run_s, interval_s)),
        longest_interval_s=_rounded(track.longest_s or None),
        usual_step_s=_rounded(usual_s),
        usual_phases_s=_usual_phases(timed) if slow_steps else {},
        slow_steps=slow_steps,
        diverged_step=_diverged_step(measured),
        activity=track.activity,
        log_age_s=round(track.read_at - track.written_by, 1) if track.is_log_dated else None,
        data_age_s=round(now - track.read_at, 1),
        past=_past(measured, paces),
        past_steps=sum(point.steps for point in points),
    )


def _most_age_s(
    track: Track, now: float, run_s: Optional[float], interval_s: Optional[float]
) -> Optional[float]:
    """The longest ago that an undated step can have been made."""
    bounds, last = [], track.points[-1].step
    if track.is_log_dated and track.is_within_step:
        bounds.append(now - track.written_by + (interval_s or 0))
    stepping_s = sum(point.took_s or 0 for point in track.points)
    if last.form in steps.BARS:
        stepping_s = max(stepping_s, last.clock_s or 0)
    if run_s is not None and 0 < stepping_s <= run_s:
        bounds.append(run_s - stepping_s)
    return min(bounds, default=None)


def _position(track: Track) -> Optional[Tuple[Optional[int], ...]]:
    return track.latest[:4] if track.latest else None


def _extended(track: Track, text: str) -> Track:
    tail = _read(text, track.points[-1].step if track.points else None)
    activity = None if tail.points else track.activity
    # Ray copies the autoscaler's and the raylets' lines to every job's log.
    own = [line for line in tail.after if line.writer.pid or not line.writer.name]
    for line in own:
        activity = steps.activity(line.text, activity)
    track = track._replace(
        total=tail.total or track.total, activity=activity, after_s=None, is_within_step=False
    )
    if not tail.points:
        return track
    last = tail.points[-1].step
    last_stamp = 0.0 if last.form in steps.BARS else last.clock_s or 0.0
    after_s = None if tail.after else 0.0
    stamps = list(filter(None, (steps.stamp(line.text) for line in tail.after[-_RECENT:])))
    # Another library may stamp its lines in another zone, and zones differ by half hours.
    if last_stamp and stamps and 0 <= stamps[-1] - last_stamp < 1700:
        after_s = stamps[-1] - last_stamp
    return track._replace(
        points=_joined(track.points, tail.points),
        after_s=after_s,
        last_stamp=last_stamp,
        latest=tail.latest,
        is_within_step=len(own) == len(tail.after) <= tail.most_between,
        writer=tail.writer,
        writer_went_on=any(line.writer == tail.writer and not line.repeats for line in tail.after),
    )


def _read(text: str, known: Optional[Step]) -> _Tail:
    """`known` is the last step of earlier tails."""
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
    return _Tail(points, total, latest, most_between, writer, parsed[end:][-_LAST_LINES:])


def _counter(found: Sequence[Step], known: Optional[Step]) -> Optional[Step]:
    """The last report of the counter that counts the job's own steps."""
    latest = {(step.form, step.name): (at, step) for at, step in enumerate(found)}
    last_read = max((at for at, step in enumerate(found) if step.metrics and step.step), default=0)
    has_readings = any(step.metrics for step in found)
    candidates = []
    for at, step in latest.values():
        is_minor = step.form in _MINOR_BARS
        # A full bar was a stage of start-up if it has no readings, or if steps follow it.
        is_over = _is_full(step) and (at + 1 < last_read or (is_minor and not has_readings))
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
    if known and not _is_same_counter(best, known) and not _is_full(known):
        inner = form == known.form and 0 < elapsed_s < (known.clock_s or 0) and not has_readings
        if form < known.form or inner:
            return None
    return best


def _is_full(step: Step) -> bool:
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
    return folded or (other_writer and (count > top / 2 or top - count <= _RECENT))


def _append(points: List[Point], step: Step) -> None:
    if not points:
        points.append(Point(step))
    elif points[-1].step[:4] == step[:4]:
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


def _joined(old: Tuple[Point, ...], new: List[Point]) -> Tuple[Point, ...]:
    if not old or not _is_same_counter(old[-1].step, new[-1].step):
        return tuple(new)
    last = old[-1].step
    for at in reversed(range(len(new))):
        if new[at].step[:4] == last[:4]:
            return (*old[:-1], _with_readings(old[-1], new[at].step), *new[at + 1 :])
    return (*old, _after(last, new[0].step), *new[1:])


def _timed(points: Tuple[Point, ...], last: Point, took_s: float) -> Tuple[Point, ...]:
    """Spreads the time that was seen to pass over the new points, if the log does not time them."""
    known = [at for at, point in enumerate(points) if point.step[:4] == last.step[:4]]
    new = points[known[-1] + 1 :] if known else ()
    made = sum(point.steps for point in new)
    if took_s <= 0 or not new or not all(each.steps and each.took_s is None for each in new):
        return points
    timed = (point._replace(took_s=took_s * point.steps / made) for point in new)
    return (*points[: -len(new)], *timed)


def _thinned(points: Tuple[Point, ...]) -> Tuple[Point, ...]:
    """Merges the older half's points in pairs, so that a long past costs no more."""
    while len(points) > _MOST_POINTS:
        half = len(points) // 4 * 2
        points = (*map(_merged, points[:half:2], points[1:half:2]), *points[half:])
    return points


def _merged(first: Point, second: Point) -> Point:
    took_s = None
    if first.took_s is not None and second.took_s is not None:
        took_s = first.took_s + second.took_s
    step = second.step if second.step.metrics else second.step._replace(metrics=first.step.metrics)
    return Point(step, first.steps + second.steps, took_s)


def _spans(points: Sequence[Point]) -> List[Point]:
    """The timed points, merged until each is long enough to be measured. Oldest first."""
    spans: List[Point] = []
    span = None
    for point in reversed(points):
        if point.took_s is not None:
            span = point if span is None else _merged(point, span)
            is_reported = point.step.step_s and point.step.form not in steps.BARS
            if is_reported or (span.took_s or 0) >= _SHORTEST_SPAN_S:
                spans.append(span)
                span = None
    if not spans and span and span.took_s:
        spans.append(span)
    return spans[::-1]


def _untimed_pace_s(points: Sequence[Point], stepping_s: Optional[float]) -> Optional[float]:
    """The most that the steps before raytop's first look can have taken on average."""
    untimed = sum(point.steps for point in points if point.took_s is None)
    rest_s = (stepping_s or 0) - sum(point.took_s or 0 for point in points)
    return rest_s / untimed if rest_s > 0 and untimed >= _FEWEST_STEPS else None


def _slowdown(spans: Sequence[Point], untimed_s: Optional[float]) -> Tuple[Optional[float], int]:
    """The time that earlier steps took, and how many in a row have now taken far longer."""
    paces = [(span.took_s or 0.0) / span.steps for span in spans]
    earlier = [_median(paces[: max(len(paces) // 3, 3)])] if len(paces) >= _RECENT else []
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


def _usual_phases(timed: Sequence[Dict[str, float]]) -> Dict[str, float]:
    early = timed[: max(len(timed) // 3, 3)]
    names = timed[-1] if timed else ()
    return {name: _median(each.get(name, 0.0) for each in early) for name in names}


def _interval_s(
    points: Sequence[Point], step_s: Optional[float], stepping_s: Optional[float]
) -> Optional[float]:
    strides, last = [point.steps for point in points if point.steps], points[-1].step
    is_unproven = last.form in _MINOR_BARS and not any(point.step.metrics for point in points)
    if is_unproven and (last.step or 0) < _FEWEST_STEPS:
        return None  # it may count stages of start-up, whose lengths differ widely
    if step_s and strides:
        return step_s * max(_median(strides[-20:]), last.resolution)
    if step_s and last.form in steps.BARS:
        return step_s * last.resolution
    # Start-up is counted in, so the true time is less.
    return stepping_s / len(strides) if strides and stepping_s and stepping_s > 0 else None


def _counts_within_epochs(points: Sequence[Point]) -> bool:
    """A line may name its epoch beside a count that runs on through all of them."""
    for before, point in zip(points[-2::-1], points[::-1]):
        if before.step.epoch != point.step.epoch:
            return not point.steps
    return points[-1].step.form in steps.BARS or points[-1].step.total is not None


def _diverged_step(measured: Sequence[Step]) -> Optional[int]:
    since = None
    for step in reversed([each for each in measured if "loss" in each.metrics]):
        if math.isfinite(step.metrics["loss"]):
            break
        since = step.step
    return since


def _past(measured: Sequence[Step], paces: List[float]) -> Dict[str, Tuple[float, ...]]:
    series = {"step_s": paces}
    for name in ("loss", "reward"):
        values = (step.metrics.get(name, math.nan) for step in measured)
        series[name] = list(filter(math.isfinite, values))
    return {name: _sampled(values) for name, values in series.items() if len(values) > 1}


def _sampled(values: List[float]) -> Tuple[float, ...]:
    count = min(len(values), _GRAPH_POINTS)
    places = (place * (len(values) - 1) // (count - 1) for place in range(count))
    return tuple(float(f"{values[place]:.3g}") for place in places)


def _rounded(seconds: Optional[float]) -> Optional[float]:
    return None if seconds is None else float(f"{seconds:.4g}")


def _median(values: Iterable[float]) -> float:
    ordered = sorted(values)
    return ordered[len(ordered) // 2]
