"""Turns successive tails of a log into its job's Progress."""

import math
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from raytop.logs import counters, lines, pace, steps
from raytop.logs.counters import Point
from raytop.logs.steps import Step
from raytop.model import Progress

LONGEST_TAIL = 256 * 1024  # characters; the rest of a longer text is not read
OLD_READ_S = 120.0  # past this, the time since the last step is unknown
_MOST_POINTS, _GRAPH_POINTS = 400, 40
_ENDING = 8000  # characters
_STAMPED_LINES = 5  # the last ones are searched for a time stamp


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
    has_grown = track is not None and not _ends_alike(text, track.ending)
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
    if points and earlier.points and points[-1].step.position != earlier.points[-1].step.position:
        if point_at is not None and dated:
            points = _timed(points, earlier.points[-1], stepped_by - point_at)
        point_at = None
    if (
        point_at is None
        and dated
        and points
        and (watched or points[-1].step.position == _position(new))
    ):
        point_at = stepped_by
    # The first step includes start-up.
    unmerged = points[2:][-_MOST_POINTS // 3 :] if earlier.points else points[2:]
    longest_s = max([new.longest_s, *(point.took_s or 0.0 for point in unmerged)])
    return new._replace(
        points=_thinned(points),
        read_at=now,
        point_at=point_at,
        ending=text[-_ENDING:] or earlier.ending,
        stepped_by=min(stepped_by, new.written_by),
        dated=dated and bool(points),
        longest_s=longest_s,
        is_log_dated=new.is_log_dated or log_age_s is not None or has_grown,
    )


def _ends_alike(text: str, ending: str) -> bool:
    """Two tails of one log may start at different places."""
    shared = min(len(text), len(ending))
    return text[-shared:] == ending[-shared:] if shared else not text


def with_writer_age(track: Track, age_s: float) -> Track:
    """Dates the last step by its process's own files, which hold none of the others' lines."""
    stepped_by = min(track.stepped_by, track.read_at - age_s)
    return track._replace(stepped_by=stepped_by, dated=track.dated or not track.writer_went_on)


def progress_of(track: Track, now: float, run_s: Optional[float] = None) -> Optional[Progress]:
    """None if the log shows no progress. `run_s` is how long the job has run."""
    if not track.points:
        return None
    points, last = track.points, track.points[-1].step
    if (
        last.form in steps.MINOR_BARS
        and counters.is_full(last)
        and not any(p.step.metrics for p in points)
    ):
        return None
    count = last.step or 0
    total = last.total or track.total
    if total is not None and total < count:
        total = None
    spans = pace.timed_spans(points)
    paces = [span.took_s / span.steps for span in spans if span.took_s]
    step_s = pace.median(paces[-pace.RECENT :]) if paces else None
    if last.step_s and (last.form in steps.BARS or not paces):
        step_s = step_s if len(paces) >= pace.RECENT else last.step_s
    stepping_s = run_s and run_s - (now - track.stepped_by)
    usual_s, slow_steps = pace.slowdown(spans, pace.untimed_pace_s(points, stepping_s))
    measured = [point.step for point in points if point.step.metrics]
    timed = [point.step.phases_s for point in points if point.step.phases_s]
    metrics = {name: value for each in measured[-3:] for name, value in each.metrics.items()}
    age_s = now - track.stepped_by
    is_dated = track.dated and now - track.read_at <= OLD_READ_S
    quiet_s = track.read_at - track.stepped_by
    if run_s is not None and age_s > run_s + pace.SHORTEST_SPAN_S:
        is_dated, quiet_s = False, 0.0  # an earlier run's log, or stamps in another zone
    interval_s = pace.usual_interval_s(points, step_s, stepping_s)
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
        usual_phases_s=pace.usual_phases(timed) if slow_steps else {},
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
    return track.latest.position if track.latest else None


def _extended(track: Track, text: str) -> Track:
    tail = counters.read(text, track.points[-1].step if track.points else None)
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
    stamps = list(filter(None, (steps.stamp(line.text) for line in tail.after[-_STAMPED_LINES:])))
    # Another library may stamp its lines in another zone, and zones differ by half hours.
    if last_stamp and stamps and 0 <= stamps[-1] - last_stamp < 1700:
        after_s = stamps[-1] - last_stamp
    return track._replace(
        points=counters.joined(track.points, tail.points),
        after_s=after_s,
        last_stamp=last_stamp,
        latest=tail.latest,
        is_within_step=len(own) == len(tail.after) <= tail.most_between,
        writer=tail.writer,
        writer_went_on=any(line.writer == tail.writer and not line.repeats for line in tail.after),
    )


def _timed(points: Tuple[Point, ...], last: Point, took_s: float) -> Tuple[Point, ...]:
    """Spreads the time that was seen to pass over the new points, if the log does not time them."""
    known = [at for at, point in enumerate(points) if point.step.position == last.step.position]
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
        points = (*map(counters.merged, points[:half:2], points[1:half:2]), *points[half:])
    return points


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
