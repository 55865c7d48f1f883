"""Follows the epoch of a job that names it on lines of their own, apart from its steps."""

import re
from typing import Optional

from raytop.logs.formats import Step

_MENTION = r"(?i)(?<![\w/])epoch\W{0,3}(\d{1,9})"  # and not Keras's `37s/epoch - 24ms/step`


class Epochs:
    """A round is one pass of the steps' count, after which it begins again."""

    def __init__(self, known: Optional[Step]) -> None:
        """`known` is the last step of earlier tails."""
        self.current, self.total = (known.epoch, known.epochs) if known else (None, None)
        self.before_steps = 0  # the lines that named one before the first step
        self._are_named_last = False  # each one's line follows its steps
        self._is_guessed = False  # the current one
        self._may_guess = True  # until a line shows that a bar's round is no epoch
        self._is_just_named = False  # since the last step
        self._named_in_round = 0
        self._rounds = 0  # that began since the last one was named
        self._rounds_each = 1  # in an epoch

    def name(self, line: Step, first: Optional[Step], last: Optional[Step]) -> None:
        """Takes a line that counts epochs. The job's `first` and `last` steps so far precede it."""
        count = line.step or 0
        if self.current is None and first and last and max(count, first.step or 0) <= 1:
            self._are_named_last = last.step == last.total if last.total else last != first
        # A line with an epoch's loss ends it, and a bar counts those that have ended.
        is_over = line.is_over or line.metrics or line.is_bar or self._are_named_last
        epoch = count + 1 if is_over and count != line.total else count
        self._named_in_round += epoch != self.current
        is_behind = epoch < (self.current or 0) + self._is_guessed
        if is_behind or self._named_in_round > 2:  # the bar is an inner loop's, or an outer one's
            self._may_guess = False
        self.before_steps += not (last or line.is_bar)
        self._is_just_named = True
        if epoch != self.current:
            made = max(epoch - (self.current or epoch), 1)
            self._rounds, self._rounds_each = 0, max(self._rounds // made, 1)
        self.current, self.total, self._is_guessed = epoch, line.total or self.total, False

    def note_mention(self, text: str) -> None:
        """If a line of progress speaks of a later epoch, the one that was named is over."""
        found = self.current is not None and re.search(_MENTION, text[:300])
        if found and int(found.group(1)) > (self.current or 0) + 1:
            self.current = None

    def note_step(self, step: Step, last: Optional[Step]) -> None:
        """A bar that begins again begins an epoch, whose line may be lost or still in a buffer."""
        if last and (step.step or 0) < (last.step or 0):
            is_unnamed = not self._is_just_named and last.epoch == self.current != self.total
            self._rounds += 1
            if self.current is not None and is_unnamed and self._may_guess and step.is_bar:
                self.current, self._is_guessed = self.current + 1, True
            elif self._rounds > self._rounds_each + 1:
                self.current = None
            if step.is_bar:
                self._named_in_round = 0
        self._is_just_named = False
