"""Turns successive tails of a log into its job's Progress and LogFacts."""

import math
import re
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from raytop.logs import (
    closing,
    counters,
    endings,
    facts,
    lines,
    numbered,
    pace,
    runs,
    signatures,
    split,
    steps,
    totals,
)
from raytop.logs.cause import Errors
from raytop.logs.facts import Activity, Restart
from raytop.logs.formats import PERCENT, Step
from raytop.logs.points import Point, joined, merged
from raytop.model import LogFacts, Progress, Restarts
from raytop.text import mask

OLD_READ_S = 120.0  # past this, the time since the last step is unknown
_MOST_POINTS, _GRAPH_POINTS = 400, 40
_UNSETTLED_LINES = 200  # for so long, later lines may still move a run's start
_SEAM = 8000  # characters
_UNSHOWN = ("grad_norm", "accuracy")
_WRITTEN_APART_S = 60.0  # one job's files may be flushed, or copied, this far apart
_NOT_THE_JOBS = r"(?:worker|scripts)\.py:\d+ -- |^srun: "  # Ray's start-up, or Slurm's lines
_STAMPED_LINES = 5  # the last ones are searched for a time stamp


class Track(NamedTuple):
    """All that is remembered of one log. Times are on the clock that `follow` is given."""

    points: Tuple[Point, ...] = ()
    total: Optional[int] = None
    read_at: float = 0.0
    seam: str = ""  # the end of the last tail, to tell what is new in the next
    size: int = 0  # of the last tail
    written_by: float = 0.0  # the log's last line was written at or before this
    stepped_by: float = 0.0  # and so was its last step
    dated: bool = False  # whether the step was written at about that time
    point_at: Optional[float] = None  # when the last point was written, if that is known
    after_s: Optional[float] = None  # from the last step to the last line, if that is known
    last_stamp: float = 0.0  # of the last step's line
    latest: Optional[Step] = None  # that any process reported, even one that lags
    writer: lines.Writer = lines.Writer()  # of `latest`
    writer_went_on: bool = False  # it has written more since
    activity: Activity = Activity()
    longest_s: float = 0.0
    is_log_dated: bool = False  # its age was given, or it was seen to grow
    is_within_step: bool = False  # no more lines follow the last step than followed the others
    facts: LogFacts = LogFacts()
    restarts: Tuple[Restart, ...] = ()
    run_lines: int = 0  # of the last tail, from its last run's first line on
    own_end: endings.Ending = endings.Ending()  # by this file alone
    has_ray_apart: bool = False
    bar_step_s: Optional[float] = None  # by a bar that counts the same steps


def follow(
    track: Optional[Track],
    text: str,
    now: float,
    log_age_s: Optional[float] = None,
    local_time: Optional[float] = None,
    is_own: Optional[split.IsOwn] = None,
) -> Track:
    """Adds a tail that was read at `now`. `log_age_s` is the time since the log was written.

    `local_time` is the writer's clock in its own zone. Without `log_age_s`, it dates time stamps.
    `is_own` is asked, by address and pid, whether a Ray worker's lines are this job's.
    """
    earlier = track or Track(stepped_by=now)
    written_by = now if log_age_s is None else now - max(log_age_s, 0.0)
    has_grown = track is not None and not _ends_alike(text, track.seam)
    if track and not has_grown:
        new = earlier._replace(written_by=min(earlier.written_by, written_by))
    else:
        is_watched = track is not None and now - earlier.read_at <= OLD_READ_S
        new = _extended(earlier, text, is_own, written_by, is_watched)
    moved = _has_moved(earlier, new)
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
    unmerged = points[1:][-_MOST_POINTS // 3 :] if earlier.points else points[1:]
    longest_s = max(new.longest_s, pace.longest_interval_s(unmerged))
    return new._replace(
        points=_thinned(points),
        read_at=now,
        point_at=point_at,
        seam=text[-_SEAM:] or earlier.seam,
        size=len(text),
        stepped_by=min(stepped_by, new.written_by),
        dated=dated and bool(points),
        longest_s=longest_s,
        is_log_dated=new.is_log_dated or log_age_s is not None or has_grown,
    )


def _ends_alike(text: str, seam: str) -> bool:
    """Two tails of one log may start at different places."""
    shared = min(len(text), len(seam))
    return text[-shared:] == seam[-shared:] if shared else not text


def with_writer_age(track: Track, age_s: float) -> Track:
    """Dates the last step by its process's own files, which hold none of the others' lines."""
    stepped_by = min(track.stepped_by, track.read_at - age_s)
    return track._replace(stepped_by=stepped_by, dated=track.dated or not track.writer_went_on)


def progress_of(track: Track, now: float, run_s: Optional[float] = None) -> Optional[Progress]:
    """None if the log shows no progress. `run_s` is how long the job has run."""
    if not track.points:
        return None
    points, last = track.points, track.points[-1].step
    is_finished = track.facts.ending == "finished"
    if counters.is_full(last) and not totals.is_training(points) and not is_finished:
        # It was a stage of start-up, unless it was long and the job got no further.
        is_last = track.facts.ending or track.facts.looks_finished or track.after_s == 0
        if counters.is_short_and_full(last) or not is_last:
            return None
    count = last.step or 0
    total = last.total or track.total
    if total is not None and total < count:
        total = None
    spans = pace.timed_spans(points)
    paces = [span.took_s / span.steps for span in spans if span.took_s]
    step_s = pace.median(paces[-pace.RECENT :]) if paces else track.bar_step_s
    if last.step_s and (last.is_bar or not paces):
        step_s = step_s if len(paces) >= pace.RECENT else last.step_s
    stepping_s = run_s and run_s - (now - track.stepped_by)
    usual_s, slow_steps = pace.slowdown(spans, pace.untimed_pace_s(points, stepping_s))
    measured = [point.step for point in points if point.step.metrics]
    timed = [point.step.phases_s for point in points if point.step.phases_s]
    latest = {name: value for each in measured[-3:] for name, value in each.metrics.items()}
    metrics = [each for each in latest.items() if each[0] not in _UNSHOWN]
    age_s = now - track.stepped_by
    is_dated = track.dated and now - track.read_at <= OLD_READ_S
    quiet_s = track.read_at - track.stepped_by
    if run_s is not None and age_s > run_s + pace.SHORTEST_SPAN_S:
        is_dated, quiet_s = False, 0.0  # an earlier run's log, or stamps in another zone
    interval_s = pace.usual_interval_s(points, step_s, stepping_s)
    pauses = pace.pauses(points, step_s)
    has_phases = bool(timed)  # its own, which hold its pauses
    epoch = last.epoch if totals.counts_within_epochs(points) else None
    epochs = last.epochs if epoch is not None and (last.epochs or 0) >= epoch else None
    epochs_left = epochs - (epoch or 0) if epochs else 0
    left = total * (1 + epochs_left) - count if total else 0
    usual_phases_s = pace.usual_phases(timed) if slow_steps else {}
    if not has_phases and pauses.slow_steps > slow_steps and step_s and usual_s:
        slow_steps, usual_s = pauses.slow_steps, usual_s + sum(pauses.usual_s.values())
        step_s, pauses = step_s + pauses.each_step_s, pauses._replace(each_step_s=0.0)
    mean_s = step_s and step_s + pauses.each_step_s
    diverged = _first_nan(measured)
    return Progress(
        step=count,
        total_steps=total,
        step_s=_rounded(step_s),
        eta_s=round(left * mean_s) if total and mean_s else None,
        age_s=round(age_s, 1) if is_dated else None,
        metrics={name: value for name, value in metrics if math.isfinite(value)},
        phases_s=timed[-1] if has_phases else _rounded_all(pauses.latest_s),
        unit=last.unit,
        epoch=epoch,
        quiet_s=round(quiet_s, 1),
        interval_s=_rounded(interval_s),
        most_age_s=_rounded(age_s if is_dated else _most_age_s(track, now, run_s, interval_s)),
        longest_interval_s=_rounded(track.longest_s or None),
        usual_step_s=_rounded(usual_s),
        usual_phases_s=usual_phases_s if has_phases else _rounded_all(pauses.usual_s),
        slow_steps=slow_steps,
        diverged_step=diverged.step if diverged else None,
        diverged_epoch=diverged.epoch if diverged and epoch is not None else None,
        activity=track.facts.activity,
        log_age_s=round(track.read_at - track.written_by, 1) if track.is_log_dated else None,
        data_age_s=round(now - track.read_at, 1),
        past=_past(measured, paces),
        past_steps=sum(point.steps for point in points),
        activity_done=track.activity.done,
        activity_total=track.activity.total,
        total_epochs=epochs,
        stride=pace.stride(points),
        usual_pause_s=_rounded(pauses.longest_s.get(track.activity.name or "")),
        may_not_be_training=not totals.is_training(points),
        mean_step_s=_rounded(mean_s) if pauses.latest_s and not has_phases else None,
    )


def facts_of(track: Track, now: float) -> LogFacts:
    silent_s = round(track.read_at - track.written_by, 1)
    return track.facts._replace(
        restarts=_restarts(track, now) if track.restarts else None,
        silent_s=silent_s if silent_s or track.is_log_dated else None,
    )


def progress_of_all(
    tracks: Sequence[Track], now: float, run_s: Optional[float] = None
) -> Optional[Progress]:
    """Of a job's several files. A bar on stderr may give the total of the steps on stdout."""

    def standing(track: Track) -> Tuple[int, ...]:
        last = track.points[-1].step
        return (last.unit != PERCENT, bool(last.metrics), last.counts, *last.reach)

    shown = sorted((each for each in tracks if progress_of(each, now)), key=standing)
    if not shown:
        return None
    best = shown[-1]
    for other in shown[:-1]:
        last, count = other.points[-1].step, best.points[-1].step.step or 0
        if last.is_bar and not best.total and abs((last.step or 0) - count) <= 1:
            best = best._replace(total=last.total, bar_step_s=last.step_s)
    return progress_of(best, now, run_s)


def facts_of_all(tracks: Sequence[Track], now: float) -> LogFacts:
    """Each fact is the newest file's that has it, but only the newest tells what goes on now."""
    tracks = [_without_ending(each) if is_disproved(each, tracks) else each for each in tracks]
    files = [facts_of(track, now) for track in tracks] or [LogFacts()]
    newest, *others = sorted(files, key=lambda each: (not each.last_line, each.silent_s or 0))
    is_over = any(each.has_epilogue for each in files)  # then Slurm wrote last, and not the job
    for other in others:
        newest = newest._replace(
            ending=newest.ending or other.ending,
            earlier_runs=max(newest.earlier_runs, other.earlier_runs, key=len),
            earlier_error=newest.earlier_error or other.earlier_error,
            restarts=newest.restarts or other.restarts,
            looks_finished=newest.looks_finished or (is_over and other.looks_finished),
            has_epilogue=newest.has_epilogue or other.has_epilogue,
            rays_warning=newest.rays_warning or other.rays_warning,
            failed_rounds=newest.failed_rounds or other.failed_rounds,
            trials=newest.trials or other.trials,
            trial_error=newest.trial_error or other.trial_error,
            last_bar=newest.last_bar or other.last_bar,
            numbered_line=newest.numbered_line or other.numbered_line,
            last_checkpoint=newest.last_checkpoint or other.last_checkpoint,
            last_error=newest.last_error or other.last_error,
            repeated_error=newest.repeated_error or other.repeated_error,
            tcp_collectives=newest.tcp_collectives or other.tcp_collectives,
        )
        if is_over and other.last_line and re.search(_NOT_THE_JOBS, newest.last_line or ""):
            newest = newest._replace(last_line=other.last_line)
        if newest.silent_at_limit_s and other.last_line:  # the job may have gone on writing there
            before_s = max((other.silent_s or 0) - (newest.silent_s or 0), 0)
            newest = newest._replace(silent_at_limit_s=min(newest.silent_at_limit_s, before_s))
    return newest


def is_disproved(track: Track, tracks: Sequence[Track]) -> bool:
    """Whether another of the job's files shows that it did not end as this one does."""
    return any(_disproves(each, track) for each in tracks if each is not track)


def _disproves(other: Track, track: Track) -> bool:
    is_later = other.written_by > track.written_by + _WRITTEN_APART_S
    shown = {
        endings.ANY_STEPS: bool(other.points),
        endings.LATER_STEPS: is_later and other.is_within_step and not other.facts.ending,
        endings.A_GOOD_TRIAL: "TERMINATED" in other.facts.trials,
        endings.RAYS_NODES: other.has_ray_apart,
    }
    return shown.get(track.own_end.disproof or "", False)


def _without_ending(track: Track) -> Track:
    """Its error is still quoted."""
    known, end = track.facts._replace(ending=None), track.own_end
    if end.disproof == endings.RAYS_NODES:
        known = known._replace(has_epilogue=True)
    elif end.disproof == endings.LATER_STEPS and end.cause:
        known = known._replace(earlier_error=end.cause.line)
    else:
        known = known._replace(last_error=end.cause)
    return track._replace(facts=known)


def _restarts(track: Track, now: float) -> Restarts:
    restarts, last = track.restarts, track.restarts[-1]
    progress = progress_of(track, now)
    step_s = progress.step_s if progress else None
    furthest: Optional[Tuple[int, int]] = None
    without_gain = same_cause = 0
    losses = []
    for before, each in zip((None, *restarts), restarts):
        has_gained = each.reached is not None and (furthest is None or each.reached > furthest)
        without_gain = 0 if has_gained else without_gain + 1
        furthest = each.reached if has_gained else furthest
        if each is last and before and not each.cause and not each.resumed:
            last = last._replace(cause=before.cause)  # its own has not been printed yet
        else:
            is_same = before and facts.is_alike(before.cause, each.cause)
            same_cause = same_cause + 1 if is_same else int(each.cause is not None)
        between_s = before and _between_s(before, each)
        if between_s and not has_gained:
            losses.append(between_s)
        elif step_s and each.reached and each.resumed and each.reached[0] == each.resumed[0]:
            losses.append(max(each.reached[1] - each.resumed[1] + 1, 0) * step_s)
    if track.points and last.resumed and track.points[-1].step.reach > (furthest or (0, 0)):
        without_gain = 0
    return Restarts(
        times=max(last.number or 0, len(restarts)),
        cause=last.cause,
        same_cause=same_cause,
        furthest_step=furthest[1] if furthest else None,
        without_gain=without_gain,
        lost_s=_rounded(sum(losses)) if losses else None,
        age_s=None if last.seen_at is None else round(now - last.seen_at, 1),
        limit=last.limit,
    )


def _between_s(first: Restart, second: Restart) -> Optional[float]:
    for start, end in ((first.stamp, second.stamp), (first.seen_at, second.seen_at)):
        if start is not None and end is not None and end > start:
            return end - start
    return None


def _most_age_s(
    track: Track, now: float, run_s: Optional[float], interval_s: Optional[float]
) -> Optional[float]:
    """The longest ago that an undated step can have been made."""
    bounds, last = [], track.points[-1].step
    if track.is_log_dated and track.is_within_step:
        bounds.append(now - track.written_by + (interval_s or 0))
    stepping_s = sum(point.took_s or 0 for point in track.points)
    if last.is_bar:
        stepping_s = max(stepping_s, last.clock_s or 0)
    if run_s is not None and 0 < stepping_s <= run_s:
        bounds.append(run_s - stepping_s)
    return min(bounds, default=None)


def _position(track: Track) -> Optional[Tuple[Optional[int], ...]]:
    return track.latest.position if track.latest else None


def _has_moved(old: Track, new: Track) -> bool:
    """A percent of an epoch, or `5K`, may hold many steps, which differ only in their loss."""
    last = old.latest
    is_coarse = last and (last.unit == PERCENT or (last.resolution > 1 and not last.is_bar))
    return new.latest != old.latest if is_coarse else _position(new) != _position(old)


def _extended(
    track: Track, text: str, is_own: Optional[split.IsOwn], written_by: float, is_watched: bool
) -> Track:
    *earlier, run = split.read(text, is_own)
    old_lines = run.size - _new_lines(text, track) if track.seam else 0
    track = _in_last_run(track, earlier, run, old_lines, written_by)
    tail = steps.read(run.entries, track.points[-1].step if track.points else None)
    known = track.facts
    if tail.points and tail.latest != track.latest:
        known = known._replace(repeated_line=None, last_error=None)
    track = _with_steps(track, run, tail)
    after = run.entries[tail.end :]
    # What the autoscaler says is about this job only if the cluster is its own.
    if track.points or not any("local Ray" in each.line.text for each, _ in run.notices):
        after = [each for each in after if not each.line.writer.is_daemon]
    after = [each for each in after if not (each.step and each.step.counter in tail.outer_bars)]
    activity = facts.activity_after(after, Activity() if tail.points else track.activity)
    counted = None if track.points else numbered.last_count(run)
    end = endings.ending_of(run, track.points, track.total, counted)
    ending = end.name
    has_cause = ending not in (None, "finished")  # a run may finish though each item failed
    error = None if has_cause else facts.repeated_error(run, old_lines, known.repeated_error)
    line = None if ending else facts.repeated_line(after, old_lines, known.repeated_line)
    last_error = end.trouble if ending or error else facts.last_error(run) or known.last_error
    restarts = facts.restarts_in(run, track.points[-1].step if track.points else None)
    reported = facts.trials_in(run)
    trials = reported or known.trials
    trial_error = facts.trial_error(run) if "ERROR" in reported else None
    seen_at = written_by if is_watched else None
    newest = next((e.place for e in reversed(run.entries) if not e.line.writer.is_daemon), 0)
    has_written = not track.seam or newest > old_lines
    last = next(closing.last_words(run), None)
    numbered_line = mask(counted.entry.line.message)[:300] if counted else None
    checkpoint = None if track.points else numbered.last_checkpoint(run)
    return track._replace(
        activity=activity,
        own_end=end,
        has_ray_apart=run.has_ray_apart,
        written_by=written_by if has_written else track.written_by,
        restarts=facts.joined_restarts(track.restarts, restarts, old_lines, seen_at),
        facts=known._replace(
            ending=ending,
            repeated_error=error,
            repeated_line=line,
            activity="finished" if ending == "finished" else activity.name,
            last_line=mask(last.line.message)[:300] if last else known.last_line,
            ends_in_a_bar=facts.ends_in_a_bar([e for e in after if not e.line.writer.is_daemon]),
            only_failed_trials=0 if "TERMINATED" in trials else trials.get("ERROR", 0),
            failed_rounds=facts.failed_rounds(run),
            trials=trials,
            trial_error=trial_error or known.trial_error,
            last_bar=facts.last_bar(run),
            numbered_line=numbered_line or known.numbered_line,
            last_checkpoint=checkpoint or known.last_checkpoint,
            looks_finished=end.looks_finished,
            rays_warning=facts.rays_warning(run),
            has_epilogue=closing.is_job_over(run),
            last_error=last_error,
            silent_at_limit_s=facts.silence_at_limit_s(run) if ending == "time_limit" else None,
            tcp_collectives=known.tcp_collectives or bool(run.meaning(signatures.TCP)),
        ),
    )


def _in_last_run(
    track: Track, earlier: List[runs.Run], run: runs.Run, old_lines: int, written_by: float
) -> Track:
    """Starts afresh if the last run is another than at the last reading."""
    start = run.entries[0].place if run.entries else 1
    known_start = old_lines - min(track.run_lines, _UNSETTLED_LINES) + 1
    nexts = [*earlier[1:], run]
    latest = known_start + 1  # a line that was half written counts as a new one
    ended = [each for each, after in zip(earlier, nexts) if after.entries[0].place > latest]
    fates = track.facts.earlier_runs
    if ended:
        new = (endings.ending_of(r, steps.read(r.entries, None).points) for r in ended)
        fates += tuple(each.name or "unknown" for each in new)
    elif fates and start < known_start and track.run_lines < _UNSETTLED_LINES:
        fates = fates[:-1]  # it was no run of its own after all
    if fates != track.facts.earlier_runs:
        failure = Errors(earlier[-1:]).failure() if fates[-1:] == ("failed",) else None
        before = LogFacts(earlier_runs=fates, earlier_error=failure and failure[1].line)
        track = Track(facts=before, stepped_by=written_by)
    return track._replace(run_lines=run.size - start + 1)


def _new_lines(text: str, track: Track) -> int:
    """How many of its lines follow the last tail's end: all, if the two do not overlap."""
    seam = track.seam.rstrip()[-len(text) // 2 :]
    # A log may repeat itself, but the last tail's end has seldom moved further from the start.
    at = max(text.rfind(seam, 0, track.size), text.find(seam))
    return sum(1 for _ in lines.parse(text[at + len(seam) :] if at >= 0 else text))


def _with_steps(track: Track, run: runs.Run, tail: steps.Tail) -> Track:
    track = track._replace(total=tail.total or track.total, after_s=None, is_within_step=False)
    if not tail.points:
        return track
    last, after = tail.points[-1].step, run.entries[tail.end :]
    lines_after = run.size - run.entries[tail.end - 1].place  # other jobs' too
    own_lines = sum(not each.line.writer.is_daemon for each in after)
    last_stamp = 0.0 if last.is_bar else last.clock_s or 0.0
    after_s = None if lines_after else 0.0
    stamps = list(filter(None, (each.line.stamp for each in after[-_STAMPED_LINES:])))
    # Another library may stamp its lines in another zone, and zones differ by half hours.
    if last_stamp and stamps and 0 <= stamps[-1] - last_stamp < 1700:
        after_s = stamps[-1] - last_stamp
    return track._replace(
        points=joined(track.points, tail.points),
        bar_step_s=tail.bar_step_s,
        after_s=after_s,
        last_stamp=last_stamp,
        latest=tail.latest,
        is_within_step=lines_after == own_lines <= tail.most_between,
        writer=tail.writer,
        writer_went_on=any(e.line.writer == tail.writer and not e.line.repeats for e in after),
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
        points = (*map(merged, points[:half:2], points[1:half:2]), *points[half:])
    return points


def _first_nan(measured: Sequence[Step]) -> Optional[Step]:
    """In fp16 a gradient overflows now and then, and at first, so its norm counts only in a row."""
    for name, fewest in (("loss", 1), ("grad_norm", 3)):
        with_it = [each for each in measured if name in each.metrics]
        good = [at for at, each in enumerate(with_it) if math.isfinite(each.metrics[name])]
        bad = with_it[good[-1] + 1 :] if good else with_it
        if len(bad) >= (fewest if good else fewest**2):
            return bad[0]
    return None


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


def _rounded_all(times: Dict[str, float]) -> Dict[str, float]:
    return {name: _rounded(seconds) or 0.0 for name, seconds in times.items()}


def _rounded(seconds: Optional[float]) -> Optional[float]:
    return None if seconds is None else float(f"{seconds:.4g}")
