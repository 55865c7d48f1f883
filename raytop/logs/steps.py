"""Lists the reports of a job's own steps in one tail of its log."""

from collections import defaultdict
from itertools import takewhile
from typing import Dict, List, NamedTuple, Optional, Sequence, Set, Tuple

from raytop.logs import counters, formats
from raytop.logs.counters import (
    FEWEST_REPORTS,
    FINE_UNITS,
    LONG_BAR_S,
    MOST_LAG,
    MOST_TIMES,
    Counter,
    is_full,
)
from raytop.logs.epochs import Epochs
from raytop.logs.formats import Step
from raytop.logs.lines import Writer
from raytop.logs.points import Point, following, with_readings
from raytop.logs.runs import Entry

_EPOCH_GAP = 5  # lines whose epochs are further apart count different things
_MOST_LATE_LOSSES = 20  # that may reach a log after the bar, which is on another stream
_PAUSES = ("checkpoint", "evaluation")


class Tail(NamedTuple):
    points: List[Point]
    total: Optional[int]
    latest: Optional[Step]  # that any process reported, even one that lags
    writer: Writer  # of `latest`
    most_between: int  # lines between two steps
    end: int  # the index of the first line after the last step
    outer_bars: Set[Tuple[int, str]]
    bar_step_s: Optional[float]  # by a bar that counts the same steps as the lines do


def read(entries: Sequence[Entry], known: Optional[Step]) -> Tail:
    """The reports in one tail. `known` is the last step of earlier tails."""
    tail = _read(entries, known)
    is_stray = len(tail.points) == 1 and tail.points[0].step.counts == formats.NUMBERED
    is_counted = bool((tail.points and not is_stray) or (known and known.unit != formats.PERCENT))
    if tail.points and _is_outrun(tail.points[-1].step, entries):
        entries = [e._replace(step=None) if e.step and e.step.is_bar else e for e in entries]
        is_counted = False
    if is_counted or not any("'epoch'" in each.line.text for each in entries):
        return tail
    shares = [
        each._replace(step=formats.share_of_epoch(each.line.text) or each.step) for each in entries
    ]
    return _read(shares, known)


def _is_outrun(bar: Step, entries: Sequence[Entry]) -> bool:
    """Whether transformers has logged more losses since this bar than a buffer can have held."""
    if not bar.is_bar:
        return False
    since = list(takewhile(lambda e: not e.step or e.step.counter != bar.counter, entries[::-1]))
    losses = len({e.line.text for e in since if e.step and e.line.text.startswith("{'loss': ")})
    if losses < FEWEST_REPORTS:
        return False
    if _span_s(since) > (bar.clock_s or 0) + LONG_BAR_S:
        return True
    if losses > (bar.step or 0) + FEWEST_REPORTS:  # it logs at most one for each step
        return True
    is_flushed_at_exit = is_full(bar) or any(each.in_report for each in since)
    return losses > _MOST_LATE_LOSSES and not is_flushed_at_exit


def _span_s(newest_first: Sequence[Entry]) -> float:
    stamps = list(filter(None, (each.line.stamp for each in newest_first)))
    return stamps[0] - stamps[-1] if stamps else 0.0


def _read(entries: Sequence[Entry], known: Optional[Step]) -> Tail:
    chosen, twin, outer, summary = counters.choose(entries, known)
    walk = _Walk(chosen, twin, known)
    for at, entry in enumerate(entries):
        walk.take(at, entry)
    if summary and walk.points and not any(each.step.metrics for each in walk.points):
        walk.points[-1] = with_readings(walk.points[-1], summary)
    bar = twin.last if twin and twin.last.is_bar else None
    total, bar_step_s = (bar.total, bar.step_s) if bar else (walk.total, None)
    return Tail(
        walk.points, total, walk.latest, walk.writer, walk.most_between, walk.end, outer, bar_step_s
    )


class _Walk:
    """Turns the chosen counter's lines into points, and adds to them what the other lines say."""

    def __init__(
        self, chosen: Optional[Counter], twin: Optional[Counter], known: Optional[Step]
    ) -> None:
        self._chosen, self._twin = chosen, twin
        self.points: List[Point] = []
        self.total: Optional[int] = None
        self.latest: Optional[Step] = None
        self.writer = Writer()
        self.most_between = self.end = 0
        self._epochs = Epochs(known)
        self._pause: Optional[str] = None
        self._times: Dict[object, int] = defaultdict(int)  # that each step was reported, by counter
        self._is_begun = False  # a banner has announced a step
        self._seen: Set[Tuple[Optional[str], Optional[int]]] = set()  # trials and their counts

    def take(self, at: int, entry: Entry) -> None:
        step = entry.step
        doing = step.activity if step else entry.notice and entry.notice.means
        self._pause = doing if doing in _PAUSES else self._pause
        if step is None or step.counts == formats.OTHER_WORK:
            return
        if self._is_said_too_often(step, entry.line.writer):
            return
        first, last = (self.points[0].step, self.points[-1].step) if self.points else (None, None)
        if step.unit != "epoch":
            self._epochs.note_mention(entry.line.text)
        if self._chosen and step.counter == self._chosen.last.counter:
            self._report(at, entry, self._placed(step, last, self._chosen))
        elif last and _is_next_count(step, self.points[-1]):
            self._report(at, entry, last._replace(step=step.step, metrics={}))
        elif step.unit == "epoch":
            self._epochs.name(step, first, last)
        elif step.is_bar:
            if self._twin and step.counter == self._twin.last.counter and self.points:
                self.end = at + 1
        else:
            self._readings(at, entry, step)

    def _is_said_too_often(self, step: Step, writer: Writer) -> bool:
        """A line that keeps naming the same step, as while it waits, does not date that step."""
        if step.is_bar or step.step is None or step.metrics or step.counts == formats.REPORTS:
            return False
        key = (step.position, writer, len(self.points))
        self._times[key] += 1
        return self._times[key] > MOST_TIMES

    def _placed(self, step: Step, last: Optional[Step], chosen: Counter) -> Step:
        """With its epoch and its totals, where other lines give them."""
        self._epochs.note_step(step, last)
        epoch = self._epochs.current
        is_other_count = step.epoch and epoch and abs(step.epoch - epoch) > _EPOCH_GAP
        step = step._replace(epochs=step.epochs or (None if is_other_count else self._epochs.total))
        if not step.total and not step.is_bar:
            step = step._replace(total=self._known_total(step, last))
        is_afterwards = step.counts in formats.MINOR_BARS and self._epochs.before_steps > MOST_TIMES
        is_apart = self._twin or is_afterwards or not (step.total or step.metrics)
        is_always_full = chosen.seen == {step.total} and chosen.reports > 1
        is_within = chosen.resets or is_always_full or step.name in formats.WITHIN_EPOCHS
        is_within = is_within or (step.is_bar and not is_apart)
        if step.epoch is None and step.unit in FINE_UNITS and is_within and epoch is not None:
            # Some logs keep only a bar's end, and then each is another epoch's.
            is_redrawn = last and step.is_bar and last[1:3] == step[1:3] and chosen.advances > 0
            return step._replace(epoch=last.epoch if last and is_redrawn else epoch)
        return step

    def _known_total(self, step: Step, last: Optional[Step]) -> Optional[int]:
        """A banner may give the number of epochs, and only some lines that of steps."""
        total = self._epochs.total if step.unit == "epoch" else None
        total = total or (last.total if last and last.reach == step.reach else None)
        return total if total and total >= (step.step or 0) else None

    def _report(self, at: int, entry: Entry, step: Step) -> None:
        line, last = entry.line, self.points[-1].step if self.points else None
        if not step.is_bar:
            step = step._replace(clock_s=line.stamp)
        is_trial = step.name == "tune"  # they count side by side, and Tune lists them all again
        if not (
            last and _lags(step, last, line.repeats > 0 or is_trial, line.writer != self.writer)
        ):
            self._append(step)
            self.writer = line.writer
        if is_trial and last and (step.trial is None or (step.trial, step.step) in self._seen):
            return
        self.most_between = max(self.most_between, at - self.end) if last else 0
        # Where all ranks print each step, Ray may fold every line, and those are all there is.
        is_late = line.repeats and last and step.reach <= last.reach
        if not is_late:
            self.latest = step
        self._seen.add((step.trial, step.step))
        self.end, self._is_begun = at + 1, step.name == "nemo-rl"

    def _append(self, step: Step) -> None:
        if self.points and self.points[-1].step.position == step.position:
            self.points[-1] = with_readings(self.points[-1], step)
            return
        point = following(self.points[-1].step, step) if self.points else Point(step)
        self.points.append(point._replace(pause=self._pause))
        self._pause = None

    def _readings(self, at: int, entry: Entry, step: Step) -> None:
        if step.counts == formats.READINGS:
            self.total = step.total or self.total
            self._epochs.total = step.epochs or self._epochs.total
        if not self.points or entry.line.repeats:
            return
        own = self.points[-1].step
        if self._is_begun and step.step_s:  # its time is printed when it is done
            self.latest = own._replace(step=(own.step or 0) + 1, step_s=step.step_s, clock_s=None)
            self._append(self.latest)
            self._is_begun, self.end = False, at + 1
            return
        if step.step is not None:  # a second counter, which may report more often
            self.latest, self.end = step, at + 1
        # A loss that is printed apart may be the next step's, so a step's own line counts first.
        has_its_own = step.step is not None or (
            self._chosen and "loss" in self._chosen.last.metrics
        )
        if has_its_own and not own.is_bar:
            step = step._replace(metrics={**step.metrics, **own.metrics})
        self.points[-1] = with_readings(self.points[-1], step)
        self.end += self.end == at


def _is_next_count(step: Step, point: Point) -> bool:
    """Whether a line with no loss counts on: one that was cut short, or an epoch's last."""
    last = point.step
    if step.counts != formats.NUMBERED or last.is_bar or not step.unit == last.unit == "step":
        return False
    is_due = point.steps > 1 and last.epoch in (None, step.epoch)  # else it may announce a step
    is_due &= 0 < (step.step or 0) - (last.step or 0) <= point.steps
    return is_due and step.total == last.total and bool(step.total or step.epoch is not None)


def _lags(step: Step, last: Step, is_late: bool, other_writer: bool) -> bool:
    """Whether it is another rank's late line. Else a lower count is an epoch's or a new run's."""
    count, top = step.step or 0, last.step or 0
    if step.reach >= last.reach:
        return False
    return is_late or (other_writer and (count > top / 2 or top - count <= MOST_LAG))
