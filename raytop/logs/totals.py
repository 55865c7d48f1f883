"""What a job's count runs through, an epoch or the whole run, and how near it is to the end."""

from itertools import dropwhile
from typing import Optional, Sequence

from raytop.logs import formats
from raytop.logs.counters import LONG_BAR_S
from raytop.logs.formats import Step
from raytop.logs.points import Point

# A job that logs every 50 steps, or counts from 0, may be done though it never logs its total.
MORE_DUE, UNKNOWN, NONE_DUE, AT_TOTAL = "more due", "unknown", "none due", "at total"

_FEWEST_POINTS = 3  # before that, what it says after each of them looks like a last word
_EPOCHS_APART = 1.5  # epochs may count from 0 or from 1


def reports_due(points: Sequence[Point], total: Optional[int]) -> str:
    """Whether more reports of steps are to come."""
    if not points or not is_training(points):
        return UNKNOWN
    last, total = points[-1].step, points[-1].step.total or total
    if total and _is_at_total(points, total):
        return AT_TOTAL
    may_be_from_zero = any(0 in (each.step.step, each.step.epoch) for each in points)
    next_count = (last.step or 0) + max(points[-1].steps, 1)
    if len(points) < _FEWEST_POINTS or (
        total and next_count <= _last_count(total, may_be_from_zero)
    ):
        return MORE_DUE
    if last.epoch is None or (total and not counts_within_epochs(points)):
        is_outermost = last.unit == "epoch" or _has_one_round(points)
        return NONE_DUE if total and not last.is_bar and is_outermost else UNKNOWN
    if not last.epochs:
        return UNKNOWN
    if last.epoch < _last_count(last.epochs, any(each.step.epoch == 0 for each in points)):
        return MORE_DUE
    return NONE_DUE if total else UNKNOWN


def _is_at_total(points: Sequence[Point], total: int) -> bool:
    first, last = points[0].step, points[-1].step
    if last.epoch is None:
        is_last_round = _has_one_round(points)
    else:
        is_last_round = last.epoch == last.epochs or not counts_within_epochs(points)
    # A bar starts at 0 too, and so may an evaluation before the first step.
    is_from_zero = first.step == 0 and first.metrics and not last.is_bar and last.name != "nemo-rl"
    # A count that is only ever seen full may be an inner loop's, or a checkpoint's.
    is_bare = total == 1 or last.counts == formats.NUMBERED
    is_brief = (last.clock_s or 0) < LONG_BAR_S if last.is_bar else is_bare
    has_counted = any(each.step.reach != last.reach for each in points) or not is_brief
    is_last = last.step in (total, _last_count(total, bool(is_from_zero)))
    return is_last and is_last_round and has_counted


def _last_count(total: int, is_from_zero: bool) -> int:
    """A program that counts from 0 may show its last count as the total, as in `Epoch 0/24`."""
    is_one_short = total % 5 == 4 and total > 10
    return total - (is_from_zero and not is_one_short)


def _has_one_round(points: Sequence[Point]) -> bool:
    """Whether its count has never begun again, as that of an inner loop does."""
    points = list(dropwhile(lambda each: points[-1].step.total and not each.step.total, points))
    return all(map(_counts_on, points, points[1:]))


def is_training(points: Sequence[Point]) -> bool:
    """A bar with no telling title and no loss may count anything."""
    is_minor = points[-1].step.counts in formats.MINOR_BARS
    return not is_minor or any(each.step.metrics for each in points)


def counts_within_epochs(points: Sequence[Point]) -> bool:
    """A line may name its epoch beside a count that runs on through all of them."""
    for before, point in zip(points[-2::-1], points[::-1]):
        if before.step.epoch != point.step.epoch:
            is_reset = before.step.is_bar and not before.step.step  # before it gets its new title
            return is_reset or not _counts_on(before, point) or _is_off_its_epoch(point.step)
    return points[-1].step.is_bar or points[-1].step.total is not None


def _is_off_its_epoch(step: Step) -> bool:
    """A count of the whole run's steps would have come as far through its total as the epochs."""
    if not (step.total and step.epochs and step.epoch is not None):
        return False
    return abs((step.step or 0) / step.total * step.epochs - step.epoch) > _EPOCHS_APART


def _counts_on(before: Point, point: Point) -> bool:
    """An old point stands for many reports, among which the count may have begun again."""
    return 0 < point.steps <= (point.step.step or 0) - (before.step.step or 0)
