"""Reads a state of a progress bar in the light of the lines before it."""

from typing import Optional, Set, Tuple

from raytop.logs import formats
from raytop.logs.formats import Step

_LATE_EPOCHS = 2  # by which a quick bar's count may lag behind its title


class Bars:
    """Follows those of one run."""

    def __init__(self) -> None:
        self._last: Optional[Step] = None  # the last state of any
        self._is_epoch_new = False  # a line has announced it, and Keras has not drawn its bar yet
        self._epoch_lengths: Set[Optional[int]] = set()  # the trials of a sweep may differ
        self._epoch_bars: Set[Tuple[str, Optional[int]]] = set()  # their names and totals

    def in_context(self, step: Step) -> Step:
        """Takes each line of progress, whether a bar or not."""
        if step.is_bar:
            if self._last and _counts_its_title(step, self._last):
                self._epoch_bars.add((step.name, step.total))
            step = self._last = _mended(step, self._last) if self._last else step
            if (step.name, step.total) in self._epoch_bars:
                return step._replace(unit="epoch", epoch=None, epochs=None)
        elif step.name == "keras":  # it draws the same bar to evaluate, but announces no epoch
            if self._is_epoch_new:
                self._epoch_lengths.add(step.total)
            self._is_epoch_new = False
            if self._epoch_lengths and step.total not in self._epoch_lengths:
                return step._replace(counts=formats.OTHER_WORK, activity="evaluation")
        elif step.name == "bare-epoch":
            self._is_epoch_new = True
        return step


def _mended(state: Step, before: Step) -> Step:
    """Gives it back the total or title that it has lost. Its clock shows that it is one bar."""
    if (state.clock_s or 0) < (before.clock_s or 0):
        return state
    if _has_overshot(state, before):
        return state._replace(name=before.name, total=before.total)
    if _is_torn(state, before):
        return state._replace(name=before.name, counts=before.counts, activity=before.activity)
    return state


def _counts_its_title(state: Step, before: Step) -> bool:
    """A bar of epochs may be given the title `Epoch 7`, which then rises with its count."""
    is_next = (
        before.total == state.total and (state.epoch or 0) > (before.epoch or 0) > _LATE_EPOCHS
    )
    is_abreast = all(abs((e.epoch or 0) - (e.step or 0)) <= _LATE_EPOCHS for e in (before, state))
    return (
        is_next and is_abreast and (before.step or 0) <= (state.step or 0) and not before.is_filled
    )


def _has_overshot(state: Step, before: Step) -> bool:
    """tqdm drops a total that it has passed."""
    is_past = before.total and not state.total and (state.step or 0) > before.total
    is_same = state.name == before.name or state.counts == formats.BARE_BAR  # named by its total
    return bool(is_past) and state.counts == before.counts and is_same


def _is_torn(state: Step, before: Step) -> bool:
    """Another line or the log's end has cut off the title or loss that said what it counts."""
    is_bare = before.counts != formats.BARE_BAR == state.counts
    is_cut = state.name != before.name and before.name.endswith(state.name)
    is_later = bool(before.clock_s) and before.reach <= state.reach
    return (is_bare or is_cut) and before.total == state.total and is_later
