"""Finds the counter of a job's own steps among a run's bars and lines."""

from typing import Dict, List, NamedTuple, Optional, Sequence, Set, Tuple

from raytop.logs import formats
from raytop.logs.formats import Step
from raytop.logs.lines import Writer
from raytop.logs.runs import Entry

MOST_LAG = 5  # steps by which another rank's line may be late
MOST_TIMES = 8  # that one step is reported in a row, as by the ranks of a node
FEWEST_REPORTS = 3  # for a counter to prove itself
LONG_BAR_S = 900.0  # a bar that took this long may have been the job's own work
BRIEF_BAR_S = 5.0  # one that fills up this soon tells little
FINE_UNITS = ("step", "sample")


class Counter:
    """One bar, or one format's lines."""

    def __init__(self, at: int, step: Step) -> None:
        self.first_at = self.last_at = at
        self.last = step
        self.seen: Set[int] = set()
        self.reports = self.resets = 0
        self.reset_at = -1
        self.longest_s = 0.0  # that a bar has run
        self.has_readings = self._is_brief = False
        self._by_writer: Dict[Writer, Step] = {}
        self._moves = [(at, step.step or 0)]  # each new count, and where it stands

    def add(self, at: int, step: Step, writer: Writer) -> None:
        before = self._by_writer.get(writer, step)
        self.reports += 1
        if step.position != self.last.position:
            self._moves.append((at, step.step or 0))
        if (step.step or 0) < (before.step or 0) and step.epoch == before.epoch:
            self.resets, self.reset_at = self.resets + 1, at
        self.has_readings |= bool(step.metrics)
        self._is_brief |= is_full(step) and (step.clock_s or 0) < BRIEF_BAR_S
        self.longest_s = max(self.longest_s, step.is_bar * (step.clock_s or 0))
        self.seen.add(step.step or 0)
        self.last_at, self.last, self._by_writer[writer] = at, step, step

    @property
    def advances(self) -> int:
        return len(self._moves) - 1

    @property
    def is_workers(self) -> bool:
        return all(writer.pid for writer in self._by_writer)

    @property
    def stride(self) -> int:
        return self._moves[-1][1] - self._moves[-2:][0][1]

    def count_at(self, at: int) -> int:
        return next((count for place, count in reversed(self._moves) if place <= at), 0)

    def has_moved_twice_since(self, at: int) -> bool:
        return self.advances > 1 and self._moves[-2][0] > at

    def is_no_work(self) -> bool:
        """A bar with no loss that fills up or has no end is a chore; a few numbers may be any."""
        if self.last.counts == formats.NUMBERED:
            is_of_epochs = self.last.unit == "epoch" and self.last.total
            is_first = self.last.unit in ("epoch", "round") and min(self.seen) <= 1  # no setting
            is_plain = is_of_epochs or is_first or self.last.epoch is not None
            is_new = self.advances < FEWEST_REPORTS - 1 and not is_plain
            are_turns = self.resets and not self.last.total and self.last.unit == "step"
            return is_new or bool(are_turns and not {"loss", "accuracy"} & self.last.metrics.keys())
        if len(self.seen) == 1 and self.advances >= FEWEST_REPORTS and not self.last.total:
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

    def overlaps(self, other: "Counter") -> bool:
        return other.first_at < self.last_at and self.first_at < other.last_at

    def spans(self, other: "Counter") -> bool:
        """Whether this is a bar that has counted on through several of the other's steps."""
        is_one_pass = self.last.is_bar and self.advances > 1 and not self.resets
        return is_one_pass and other.count_at(self.first_at) != other.count_at(self.last_at)

    def is_stale_beside(self, other: "Counter") -> bool:
        """Whether the other began after this one's last report, and has gone on since."""
        is_over = is_full(self.last)
        is_inner = other.last.is_bar and not is_over and self.last.counts > other.last.counts
        is_training = other.has_readings or other.last.counts >= formats.TRAINING_BAR
        is_training |= self.last.epoch is not None and self.last.epoch < (other.last.epoch or 0)
        fewest = 1 if is_over else FEWEST_REPORTS
        is_later = other.first_at > self.last_at and other.advances >= fewest
        is_slight = self.is_slight() or (
            self.last.counts in formats.MINOR_BARS and not self.advances
        )
        if self.last.counts == other.last.counts == formats.BARE_BAR and not self.has_readings:
            is_training |= (other.last.clock_s or 0) >= LONG_BAR_S
            is_later |= is_over and other.has_moved_twice_since(self.last_at)
        is_training |= is_slight and not self.advances and other.last.unit == "step"
        is_finer = other.last.unit in FINE_UNITS or self.seen == {0} or is_slight
        return is_later and is_training and not is_inner and is_finer

    def is_inside(self, other: "Counter") -> bool:
        """Whether this one starts again and again while the other counts on."""
        is_outer = len(other.seen) > 1 and not other.resets and other.last.unit != "epoch"
        is_sure = other.last.counts > formats.NUMBERED or other.last.unit == "round"
        return bool(self.resets and is_outer and is_sure and self.overlaps(other))

    def stands_beside(self, other: "Counter") -> bool:
        """Whether this one says the same again and again while the other counts on."""
        is_undrawn = self.last.is_bar and not self.last.step and not self.last.clock_s
        is_later_count = other.last_at > self.last_at and other.last.total == self.last.total
        if is_undrawn and is_later_count and not self.advances:
            return other.has_readings
        if self.last.total == 1 and not self.advances:  # an inner loop that has one turn
            return self.overlaps(other) and other.advances >= FEWEST_REPORTS
        is_still = self.reports > (1 if is_undrawn else MOST_TIMES) and not self.advances
        is_beside = self.overlaps(other)
        return is_still and is_beside and other.has_readings and other.advances >= FEWEST_REPORTS

    def is_retitled_as(self, other: "Counter") -> bool:
        """Whether it is one bar that went on under another title, or whose title a line hid."""
        own, its = self.last, other.last
        is_later = other.last_at > self.last_at and 0 < (own.clock_s or 0) < (its.clock_s or 0)
        is_same = own.is_bar and its.is_bar and own.total and own.total == its.total
        return bool(is_same and is_later and own.reach < its.reach)

    def is_epochs_behind(self, other: "Counter") -> bool:
        """Whether this bar was last drawn two or more of the other's epochs ago."""
        is_later = other.has_moved_twice_since(self.last_at)
        is_ahead = other.last.unit == "epoch" and (other.last.step or 0) > (self.last.epoch or 0)
        return self.last.is_bar and is_later and is_ahead and self.overlaps(other)

    def is_rarer_than(self, other: "Counter") -> bool:
        """Whether many of the other's epochs or rounds pass between two of this one's lines."""
        is_epochs = other.last.unit == "epoch" and self.last.unit == "step" and not other.resets
        is_epochs |= other.last.unit == "round" and self.last.unit != "round"
        is_rarer = other.advances > MOST_TIMES * (self.advances + 1) and self.overlaps(other)
        return is_epochs and is_rarer and not (self.last.is_bar or self.last.total)

    def is_test_after(self, other: "Counter") -> bool:
        """Whether these are episodes or accuracies with no loss, once the other's work was over."""
        own, its = self.last, other.last
        is_played = own.unit == "episode" and its.counts in (formats.REPORTS, formats.TRAINER)
        is_scored = own.counts in formats.MINOR_BARS and its.unit == "epoch"
        is_scored &= own.metrics.keys() == {"accuracy"}
        is_after = self.first_at > other.last_at and other.advances >= FEWEST_REPORTS
        return (is_played or is_scored) and is_after and "loss" not in own.metrics

    def is_sample_of(self, other: "Counter") -> bool:
        """Whether the other's lines count the same steps, and more often, as those with no loss."""
        own, its = self.last, other.last
        if (own.counts, its.counts) != (formats.STEPS, formats.NUMBERED):
            return False
        is_alike = (own.unit, own.epoch, own.total) == (its.unit, its.epoch, its.total)
        is_finer = other.advances > 2 * (self.advances + 1)
        is_abreast = abs(other.count_at(self.last_at) - (own.step or 0)) <= other.stride
        return is_alike and is_finer and is_abreast and self.overlaps(other)

    def yields_to(self, other: "Counter") -> bool:
        rules = (
            self.is_stale_beside,
            self.is_inside,
            self.stands_beside,
            self.is_retitled_as,
            self.is_epochs_behind,
            self.is_rarer_than,
        )
        return any(rule(other) for rule in rules)

    def goes_with(self, lines: "Counter") -> bool:
        """Whether this bar counts the steps that those lines do."""
        bar, line = self.last, lines.last
        is_same_span = bar.epoch == line.epoch or bar.epochs == 1
        is_same_unit = bar.unit == line.unit or {bar.unit, line.unit} == set(FINE_UNITS)
        # Each stage of a script may have a bar of its own, but lines like those of the last.
        has_begun_again = self.resets or self.count_at(lines.reset_at) > abs(lines.stride)
        if has_begun_again or not is_same_unit or not is_same_span:
            return False
        most = max(bar.total or 0, bar.step or 0)
        fits = line.total in (None, bar.total) and most >= (line.step or 0)
        is_beside = self.first_at <= lines.last_at + 2 and lines.first_at <= self.last_at + 2
        is_near = any(count + by in self.seen for count in lines.seen for by in (-1, 0, 1))
        is_near |= 0 < (bar.step or 0) - (line.step or 0) < lines.stride
        # Lines may wait in a buffer, so they can lag behind their bar, but not be far ahead of it.
        is_near &= lines.count_at(self.last_at) <= 2 * (bar.step or 0) + MOST_LAG
        is_steps = line.counts == formats.TRAINER or (line.counts == formats.STEPS and is_beside)
        return fits and is_near and is_steps

    def standing(self) -> Tuple[float, ...]:
        # Of two minor bars the outer one has run for longer. Of others, the later is in use.
        is_minor = self.last.counts in formats.MINOR_BARS
        is_stray = self.last.counts in (formats.STEPS, formats.EPOCHS)
        is_stray &= not (self.advances or self.last.total)
        is_stray |= is_minor and self._is_brief and not self.last.metrics
        counts = self.last.counts - (1.5 if is_stray else 0)
        often = self.advances * (self.last.counts == formats.NUMBERED)  # the finest of bare counts
        clock_s = (self.last.clock_s or 0.0) * is_minor
        return counts, clock_s, self.advances > 0, often, self.last_at


class Choice(NamedTuple):
    steps: Optional[Counter]
    twin: Optional[Counter]  # counts the same steps
    outer_bars: Set[Tuple[int, str]]  # they run on through the steps, and so are no pause
    summary: Optional[Step]  # with the loss that transformers gives at the end of these steps


def choose(entries: Sequence[Entry], known: Optional[Step]) -> Choice:
    """`known` is the last step of earlier tails."""
    found = [(at, entry.step, entry) for at, entry in enumerate(entries) if entry.step]
    counters = _counters(found)
    ends = [at for at, e in enumerate(entries) if e.notice and "train_runtime" in e.line.text]
    trained = [each for each in counters if ends and each.first_at < ends[-1]]
    if trained:  # transformers' only loss; any later bar is of an evaluation or an export
        max(trained, key=Counter.standing).has_readings = True
    announced = {s.total for _, s, _ in found if s.counts == formats.READINGS and s.total}
    if any(each.last.is_bar and each.last.total in announced for each in counters):
        # Transformers names neither its training bar nor its evaluation's.
        counters = [
            c for c in counters if c.last.counts != formats.BARE_BAR or c.last.total in announced
        ]
    if announced:
        # A trainer that announces its total has a format of its own, so a bare count is a turn.
        counters = [each for each in counters if each.last.name != "bare-step" or each.last.total]
    if any(
        c.last.counts == formats.TRAINING_BAR and c.advances and not c.is_workers for c in counters
    ):
        # Where the driver's bar counts the steps, DeepSpeed counts each model's own updates.
        counters = [c for c in counters if not (c.is_workers and "deepspeed" in c.last.name)]
    chosen = _chosen(counters, known)
    twin = _twin(chosen, counters) if chosen else None
    if chosen and twin and chosen.last.name not in formats.OUTRUN_BY_BARS:
        lead = (twin.last.step or 0) - (chosen.last.step or 0)
        # stdout is buffered, and a bar may stop being drawn
        has_overshot = 0 < (twin.last.total or 0) < (twin.last.step or 0)
        if lead > (1 if is_full(twin.last) else twin.last.resolution) and not has_overshot:
            chosen, twin = twin, chosen
    outer_bars = {each.last.counter for each in counters if chosen and each.spans(chosen)}
    summary = formats.step_of(entries[ends[-1]].line.text) if chosen in trained else None
    return Choice(chosen, twin, outer_bars, summary)


def is_short_and_full(step: Step) -> bool:
    return is_full(step) and (step.counts != formats.BARE_BAR or (step.clock_s or 0) < LONG_BAR_S)


def is_full(step: Step) -> bool:
    return step.is_filled and step.epoch is None


def _counters(found: Sequence[Tuple[int, Step, Entry]]) -> List[Counter]:
    counters: Dict[Tuple[int, str], Counter] = {}
    latest: Optional[Counter] = None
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
                if recent:
                    max(recent, key=lambda c: (c.longest_s, c.last_at)).has_readings = True
            latest = counters[step.counter] = known or Counter(at, step)
            latest.add(at, step, entry.line.writer)
        elif latest and step.counts == formats.READINGS and step.metrics:
            # A bar that is only ever seen full was over before this loss was made.
            latest.has_readings |= latest.advances > 0 or not is_short_and_full(latest.last)
    return list(counters.values())


def _chosen(counters: List[Counter], known: Optional[Step]) -> Optional[Counter]:
    last_bar_at = max((c.first_at for c in counters if c.last.is_bar), default=0)

    def is_chore(c: Counter) -> bool:
        is_left = c.last.step and c.last_at < last_bar_at and not c.has_readings  # for another bar
        return c.is_no_work() or bool(is_left and c.is_slight())

    left = [c for c in counters if not is_chore(c) or (known and known.counter == c.last.counter)]
    left = sorted(left, key=Counter.standing)[-8:]
    left = [c for c in left if not any(c.is_test_after(o) for o in left)]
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


def _twin(chosen: Counter, counters: List[Counter]) -> Optional[Counter]:
    """A bar that counts the same steps as the chosen lines do, as verl's does, or the reverse."""
    for other in sorted(counters, key=Counter.standing, reverse=True):
        bar, lines = (other, chosen) if other.last.is_bar else (chosen, other)
        if bar.last.is_bar and not lines.last.is_bar and bar.goes_with(lines):
            return other
    return None
