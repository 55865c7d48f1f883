"""Finds the counter of a job's own steps among a run's bars and lines, and lists its reports."""

from collections import Counter
from itertools import takewhile
from typing import Dict, List, NamedTuple, Optional, Sequence, Set, Tuple

from raytop.logs import formats
from raytop.logs.epochs import Epochs
from raytop.logs.formats import Step
from raytop.logs.lines import Writer
from raytop.logs.runs import Entry

_MOST_LAG = 5  # steps by which another rank's line may be late
_EPOCH_GAP = 5  # lines whose epochs are further apart count different things
_MOST_TIMES = 8  # that one step is reported in a row, as by the ranks of a node
_FEWEST_REPORTS = 3  # for a counter to prove itself
_MOST_LATE_LOSSES = 20  # that may reach a log after the bar, which is on another stream
LONG_BAR_S = 900.0  # a bar that took this long may have been the job's own work
BRIEF_BAR_S = 5.0  # one that fills up this soon tells little
_PAUSES = ("checkpoint", "evaluation")
_FINE_UNITS = ("step", "sample")


class Point(NamedTuple):
    """One report of progress."""

    step: Step
    steps: int = 0  # made since the point before; 0 if there is none, or the count began again
    took_s: Optional[float] = None  # since the point before
    pause: Optional[str] = None  # checkpoint or evaluation, if the log showed one in that time
    untold_s: float = 0.0  # that passed besides, where the program reports the steps' own time


class Tail(NamedTuple):
    points: List[Point]
    total: Optional[int]
    latest: Optional[Step]  # that any process reported, even one that lags
    writer: Writer  # of `latest`
    most_between: int  # lines between two steps
    end: int  # the index of the first line after the last step
    outer_bars: Set[Tuple[int, str]]  # they run on through the steps, and so are no pause


class _Counter:
    """One bar, or one format's lines."""

    def __init__(self, at: int, step: Step) -> None:
        self.first_at = self.last_at = at
        self.last = step
        self.seen: Set[int] = set()
        self.reports = self.resets = 0
        self.longest_s = 0.0  # that a bar has run
        self.has_readings = self._is_brief = False
        self._by_writer: Dict[Writer, Step] = {}
        self._moves = [(at, step.step or 0)]  # each new count, and where it stands

    def add(self, at: int, step: Step, writer: Writer) -> None:
        before = self._by_writer.get(writer, step)
        self.reports += 1
        if step.position != self.last.position:
            self._moves.append((at, step.step or 0))
        self.resets += (step.step or 0) < (before.step or 0) and step.epoch == before.epoch
        self.has_readings |= bool(step.metrics)
        self._is_brief |= is_full(step) and (step.clock_s or 0) < BRIEF_BAR_S
        self.longest_s = max(self.longest_s, step.is_bar * (step.clock_s or 0))
        self.seen.add(step.step or 0)
        self.last_at, self.last, self._by_writer[writer] = at, step, step

    @property
    def advances(self) -> int:
        return len(self._moves) - 1

    @property
    def stride(self) -> int:
        return self._moves[-1][1] - self._moves[-2:][0][1]

    def count_at(self, at: int) -> int:
        return next((count for place, count in reversed(self._moves) if place <= at), 0)

    def is_no_work(self) -> bool:
        """A bar with no loss that fills up or has no end is a chore; a few numbers may be any."""
        if self.last.counts == formats.NUMBERED:
            is_of_epochs = self.last.unit == "epoch" and self.last.total
            is_first = self.last.unit in ("epoch", "round") and min(self.seen) <= 1  # no setting
            is_plain = is_of_epochs or is_first or self.last.epoch is not None
            is_new = self.advances < _FEWEST_REPORTS - 1 and not is_plain
            are_turns = self.resets and not self.last.total and self.last.unit == "step"
            return is_new or bool(are_turns and not {"loss", "accuracy"} & self.last.metrics.keys())
        if len(self.seen) == 1 and self.advances >= _FEWEST_REPORTS and not self.last.total:
            return True  # the same in every epoch, so it is their length
        is_brief = self.last.is_bar and (self.last.clock_s or 0) < BRIEF_BAR_S
        if is_brief and self.resets and not (self.last.total or self.has_readings):
            return True  # a solver's turns
        is_unbounded = (self.last.total or 0) <= 1 or self.resets > 0
        is_idle = is_short_and_full(self.last) or (
            is_unbounded and (self.last.clock_s or 0) < LONG_BAR_S
        )
        return self.last.counts in formats.MINOR_BARS and is_idle and not self.has_readings

    def is_slight(self) -> bool:
        return self.last.counts in formats.MINOR_BARS and (self.last.clock_s or 0) < BRIEF_BAR_S

    def overlaps(self, other: "_Counter") -> bool:
        return other.first_at < self.last_at and self.first_at < other.last_at

    def spans(self, other: "_Counter") -> bool:
        """Whether this is a bar that has counted on through several of the other's steps."""
        has_gone_on = other.count_at(self.first_at) != other.count_at(self.last_at)
        return self.last.is_bar and self.advances > 1 and not self.resets and has_gone_on

    def is_stale_beside(self, other: "_Counter") -> bool:
        """Whether the other began after this one's last report, and has gone on since."""
        is_over = is_full(self.last)
        is_inner = other.last.is_bar and not is_over and self.last.counts > other.last.counts
        is_training = other.has_readings or other.last.counts >= formats.TRAINING_BAR
        is_training |= self.last.epoch is not None and self.last.epoch < (other.last.epoch or 0)
        fewest = 1 if is_over else _FEWEST_REPORTS
        is_later = other.first_at > self.last_at and other.advances >= fewest
        is_slight = self.is_slight() or (
            self.last.counts in formats.MINOR_BARS and not self.advances
        )
        if self.last.counts == other.last.counts == formats.BARE_BAR and not self.has_readings:
            is_training |= (other.last.clock_s or 0) >= LONG_BAR_S
        is_training |= is_slight and not self.advances and other.last.unit == "step"
        is_finer = other.last.unit in _FINE_UNITS or self.seen == {0} or is_slight
        return is_later and is_training and not is_inner and is_finer

    def is_inside(self, other: "_Counter") -> bool:
        """Whether this one starts again and again while the other counts on."""
        is_outer = len(other.seen) > 1 and not other.resets and other.last.unit != "epoch"
        is_beside = self.overlaps(other)
        return bool(self.resets and is_outer and is_beside and other.last.counts > formats.NUMBERED)

    def stands_beside(self, other: "_Counter") -> bool:
        """Whether this one says the same again and again while the other counts on."""
        is_undrawn = self.last.is_bar and not self.last.step and not self.last.clock_s
        is_later_count = other.last_at > self.last_at and other.last.total == self.last.total
        if is_undrawn and is_later_count and not self.advances:
            return other.has_readings
        if self.last.total == 1 and not self.advances:  # an inner loop that has one turn
            return self.overlaps(other) and other.advances >= _FEWEST_REPORTS
        is_still = self.reports > (1 if is_undrawn else _MOST_TIMES) and not self.advances
        is_beside = self.overlaps(other)
        return is_still and is_beside and other.has_readings and other.advances >= _FEWEST_REPORTS

    def is_retitled_as(self, other: "_Counter") -> bool:
        """Whether it is one bar that went on under another title, or whose title a line hid."""
        own, its = self.last, other.last
        is_later = other.last_at > self.last_at and 0 < (own.clock_s or 0) < (its.clock_s or 0)
        is_same = own.is_bar and its.is_bar and own.total and own.total == its.total
        return bool(is_same and is_later and own.reach < its.reach)

    def is_epochs_behind(self, other: "_Counter") -> bool:
        """Whether this bar was last drawn two or more of the other's epochs ago."""
        is_later = other.advances > 1 and other._moves[-2][0] > self.last_at
        is_ahead = other.last.unit == "epoch" and (other.last.step or 0) > (self.last.epoch or 0)
        return self.last.is_bar and is_later and is_ahead and self.overlaps(other)

    def is_rarer_than(self, other: "_Counter") -> bool:
        """Whether many of the other's epochs or rounds pass between two of this one's lines."""
        is_epochs = other.last.unit == "epoch" and self.last.unit == "step" and not other.resets
        is_epochs |= other.last.unit == "round" and self.last.unit != "round"
        is_rarer = other.advances > _MOST_TIMES * (self.advances + 1) and self.overlaps(other)
        return is_epochs and is_rarer and not (self.last.is_bar or self.last.total)

    def is_sample_of(self, other: "_Counter") -> bool:
        """Whether the other's lines count the same steps, and more often, as those with no loss."""
        own, its = self.last, other.last
        is_alike = (own.unit, own.epoch, own.total) == (its.unit, its.epoch, its.total)
        is_finer = its.counts == formats.NUMBERED and other.advances > 2 * (self.advances + 1)
        is_abreast = abs(other.count_at(self.last_at) - (own.step or 0)) <= other.stride
        return (
            is_alike
            and is_finer
            and is_abreast
            and own.counts == formats.STEPS
            and self.overlaps(other)
        )

    def yields_to(self, other: "_Counter") -> bool:
        rules = (
            self.is_stale_beside,
            self.is_inside,
            self.stands_beside,
            self.is_retitled_as,
            self.is_epochs_behind,
            self.is_rarer_than,
        )
        return any(rule(other) for rule in rules)

    def goes_with(self, lines: "_Counter") -> bool:
        """Whether this bar counts the steps that those lines do."""
        bar, line = self.last, lines.last
        is_same_span = bar.epoch == line.epoch or bar.epochs == 1
        if self.resets or lines.resets or bar.unit != line.unit or not is_same_span:
            return False
        most = max(bar.total or 0, bar.step or 0)
        fits = line.total in (None, bar.total) and most >= (line.step or 0)
        is_beside = self.first_at <= lines.last_at + 2 and lines.first_at <= self.last_at + 2
        is_near = any(count + by in self.seen for count in lines.seen for by in (-1, 0, 1))
        is_near |= 0 < (bar.step or 0) - (line.step or 0) < lines.stride
        # Lines may wait in a buffer, so they can lag behind their bar but not run ahead of it.
        is_near &= lines.count_at(self.last_at) <= 2 * (bar.step or 0) + _MOST_LAG
        is_steps = line.counts == formats.TRAINER or (line.counts == formats.STEPS and is_beside)
        return fits and is_near and is_steps

    def standing(self) -> Tuple[float, ...]:
        # Of two minor bars the outer one has run for longer. Of others, the later is in use.
        is_minor = self.last.counts in formats.MINOR_BARS
        is_stray = self.last.counts == formats.STEPS and not self.advances and not self.last.total
        is_stray |= is_minor and self._is_brief and not self.last.metrics
        counts = self.last.counts - (1.5 if is_stray else 0)
        often = self.advances * (self.last.counts == formats.NUMBERED)  # the finest of bare counts
        clock_s = (self.last.clock_s or 0.0) * is_minor
        return counts, clock_s, self.advances > 0, often, self.last_at


def is_short_and_full(step: Step) -> bool:
    return is_full(step) and (step.counts != formats.BARE_BAR or (step.clock_s or 0) < LONG_BAR_S)


def is_full(step: Step) -> bool:
    return step.is_filled and step.epoch is None


def _counters(found: Sequence[Tuple[int, Step, Entry]]) -> List[_Counter]:
    counters: Dict[Tuple[int, str], _Counter] = {}
    latest: Optional[_Counter] = None
    for at, step, entry in found:
        is_retitled = latest and latest.last.counts == formats.BARE_BAR and latest.seen == {0}
        # A bar is drawn once before it is given a title.
        if latest and is_retitled and step.is_bar and step.total == latest.last.total:
            counters.pop(latest.last.counter, None)
        known = counters.get(step.counter)
        is_late = known and entry.line.repeats and step.reach <= known.last.reach
        if step.counts > formats.READINGS and not is_late:
            if step.unit == "epoch" and not step.is_bar and step.metrics:
                # It is the loss of the epoch's longest bar, which others of evaluation may follow.
                since = known.last_at if known else -1
                recent = [each for each in counters.values() if each.last_at > since]
                for each in sorted(recent, key=lambda c: (c.longest_s, c.last_at))[-1:]:
                    each.has_readings = True
            latest = counters.setdefault(step.counter, _Counter(at, step))
            latest.add(at, step, entry.line.writer)
        elif latest and step.counts == formats.READINGS and step.metrics:
            # A bar that is only ever seen full was over before this loss was made.
            latest.has_readings |= latest.advances > 0 or not is_short_and_full(latest.last)
    return list(counters.values())


def _chosen(counters: List[_Counter], known: Optional[Step]) -> Optional[_Counter]:
    last_bar_at = max((c.first_at for c in counters if c.last.is_bar), default=0)

    def is_chore(c: _Counter) -> bool:
        is_left = c.last.step and c.last_at < last_bar_at and not c.has_readings  # for another bar
        return c.is_no_work() or bool(is_left and c.is_slight())

    left = [c for c in counters if not is_chore(c) or (known and known.counter == c.last.counter)]
    left = sorted(left, key=_Counter.standing)[-8:]
    left = [c for c in left if not any(c.yields_to(o) for o in left)] or left
    if not left:
        return None
    best = next(filter(left[-1].is_sample_of, left), left[-1])
    if not known or is_full(known) or any(each.last.counter == known.counter for each in counters):
        return best
    # The known counter has been silent through this tail.
    last = best.last
    if last.counts == known.counts and last.is_bar and not best.has_readings:
        return None if 0 < (last.clock_s or 0) < (known.clock_s or 0) else best
    has_taken_over = known.is_bar and best.has_readings and not last.is_bar
    return best if last.counts >= known.counts or has_taken_over else None


def _twin(chosen: _Counter, counters: List[_Counter]) -> Optional[_Counter]:
    """A bar that counts the same steps as the chosen lines do, as verl's does, or the reverse."""
    for other in sorted(counters, key=_Counter.standing, reverse=True):
        bar, lines = (other, chosen) if other.last.is_bar else (chosen, other)
        if bar.last.is_bar and not lines.last.is_bar and bar.goes_with(lines):
            return other
    return None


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
    after = list(takewhile(lambda e: not e.step or e.step.counter != bar.counter, entries[::-1]))
    losses = {e.line.text for e in after if e.step and e.line.text.startswith("{'loss': ")}
    stamps = list(filter(None, (each.line.stamp for each in after))) or [0.0]
    if len(losses) >= _FEWEST_REPORTS and stamps[0] - stamps[-1] > (bar.clock_s or 0) + LONG_BAR_S:
        return True  # they span more time than the bar has run for
    may_be_flushed = is_full(bar) or any(each.in_report for each in after)  # at the exit
    most = (bar.step or 0) + _FEWEST_REPORTS
    return len(losses) > (most if may_be_flushed else min(most, _MOST_LATE_LOSSES))


def _read(entries: Sequence[Entry], known: Optional[Step]) -> Tail:
    found = [(at, entry.step, entry) for at, entry in enumerate(entries) if entry.step]
    counters = _counters(found)
    ends = [at for at, e in enumerate(entries) if e.notice and "train_runtime" in e.line.text]
    trained = [each for each in counters if ends and each.first_at < ends[-1]]
    if trained:  # transformers' only loss; any later bar is of an evaluation or an export
        max(trained, key=_Counter.standing).has_readings = True
    if any(step.counts == formats.READINGS and step.total for _, step, _ in found):
        # A trainer that announces its total has a format of its own, so a bare count is a turn.
        counters = [each for each in counters if each.last.name != "bare-step" or each.last.total]
    chosen = _chosen(counters, known)
    twin = _twin(chosen, counters) if chosen else None
    if chosen and twin and chosen.last.name not in formats.OUTRUN_BY_BARS:
        lead = (twin.last.step or 0) - (chosen.last.step or 0)
        # stdout is buffered, and a bar may stop being drawn
        has_overshot = 0 < (twin.last.total or 0) < (twin.last.step or 0)
        if lead > (1 if is_full(twin.last) else twin.last.resolution) and not has_overshot:
            chosen, twin = twin, chosen
    walk = _Walk(chosen, twin, known)
    for at, entry in enumerate(entries):
        walk.take(at, entry)
    summary = formats.step_of(entries[ends[-1]].line.text) if chosen in trained else None
    if summary and walk.points and not any(each.step.metrics for each in walk.points):
        walk.points[-1] = _with_readings(walk.points[-1], summary)
    total = twin.last.total if twin and twin.last.is_bar else walk.total
    outer = {each.last.counter for each in counters if chosen and each.spans(chosen)}
    return Tail(walk.points, total, walk.latest, walk.writer, walk.most_between, walk.end, outer)


class _Walk:
    """Turns the chosen counter's lines into points, and adds to them what the other lines say."""

    def __init__(
        self, chosen: Optional[_Counter], twin: Optional[_Counter], known: Optional[Step]
    ) -> None:
        self._chosen, self._twin = chosen, twin
        self.points: List[Point] = []
        self.total: Optional[int] = None
        self.latest: Optional[Step] = None
        self.writer = Writer()
        self.most_between = self.end = 0
        self._epochs = Epochs(known)
        self._pause: Optional[str] = None
        self._times: "Counter[object]" = Counter()  # that each step was reported, by counter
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
        return self._times[key] > _MOST_TIMES

    def _placed(self, step: Step, last: Optional[Step], chosen: _Counter) -> Step:
        """With its epoch and its totals, where other lines give them."""
        self._epochs.note_step(step, last)
        epoch = self._epochs.current
        is_other_count = step.epoch and epoch and abs(step.epoch - epoch) > _EPOCH_GAP
        step = step._replace(epochs=step.epochs or (None if is_other_count else self._epochs.total))
        if not step.total and not step.is_bar:
            step = step._replace(total=self._known_total(step, last))
        is_afterwards = (
            step.counts in formats.MINOR_BARS and self._epochs.before_steps > _MOST_TIMES
        )
        is_apart = self._twin or is_afterwards or not (step.total or step.metrics)
        is_always_full = chosen.seen == {step.total} and chosen.reports > 1
        is_within = chosen.resets or is_always_full or step.name in formats.WITHIN_EPOCHS
        is_within = is_within or (step.is_bar and not is_apart)
        if step.epoch is None and step.unit in _FINE_UNITS and is_within and epoch is not None:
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
            self.points[-1] = _with_readings(self.points[-1], step)
            return
        point = _after(self.points[-1].step, step) if self.points else Point(step)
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
            step = step if own.is_bar else step._replace(metrics={**step.metrics, **own.metrics})
        self.points[-1] = _with_readings(self.points[-1], step)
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
    return is_late or (other_writer and (count > top / 2 or top - count <= _MOST_LAG))


def _after(last: Step, step: Step) -> Point:
    made = max((step.step or 0) - (last.step or 0), 0)
    passed_s = None
    if made and step.clock_s is not None and last.clock_s is not None:
        passed_s = step.clock_s - last.clock_s if step.clock_s >= last.clock_s else None
    if made and step.trial and step.trial == last.trial and step.step_s and last.step_s:
        # Tune's table gives the mean since the trial began.
        took_s = step.step_s * (step.step or 0) - last.step_s * (last.step or 0)
        return Point(step, made, took_s if took_s > 0 else None)
    if made and step.step_s and not step.is_bar:
        return Point(
            step, made, step.step_s * made, None, max((passed_s or 0) - step.step_s * made, 0)
        )
    return Point(step, made, passed_s)


def _with_readings(point: Point, more: Step) -> Point:
    step = point.step._replace(
        metrics={**point.step.metrics, **more.metrics},
        phases_s={**point.step.phases_s, **more.phases_s},
        step_s=more.step_s or point.step.step_s,
    )
    if more.step_s and not more.is_bar and point.steps:
        point = point._replace(took_s=more.step_s * point.steps)
    return point._replace(step=step)


def joined(old: Tuple[Point, ...], new: List[Point]) -> Tuple[Point, ...]:
    if not old or old[-1].step.counter != new[-1].step.counter:
        return tuple(new)
    last = old[-1].step
    for at in reversed(range(len(new))):
        if new[at].step.position == last.position:
            return (*old[:-1], _with_readings(old[-1], new[at].step), *new[at + 1 :])
    return (*old, _after(last, new[0].step)._replace(pause=new[0].pause), *new[1:])


def merged(first: Point, second: Point) -> Point:
    took_s = None
    if first.took_s is not None and second.took_s is not None:
        took_s = first.took_s + second.took_s
    step = second.step if second.step.metrics else second.step._replace(metrics=first.step.metrics)
    pause, untold_s = second.pause or first.pause, first.untold_s + second.untold_s
    return Point(step, first.steps + second.steps, took_s, pause, untold_s)
