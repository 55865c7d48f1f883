"""Finds a line that counts up in a form that the table of formats does not know.

What it counts is unknown, so it is only quoted: it tells a reader how far a job with no steps came.
"""

import math
import re
from collections import OrderedDict
from itertools import takewhile
from typing import Dict, List, NamedTuple, Optional, Tuple

from raytop.logs.runs import Entry, Run
from raytop.logs.signatures import ACTIVITY_OVER, compiled

_LAST_LINES, _LONGEST_LOOK = 3000, 200
_FEWEST, _FEWEST_UNEVEN, _FEWEST_UNNAMED = 3, 10, 100  # in a row; layers are numbered too
_MOST_LAG = 8  # parallel work ends out of order
_MOST_FALLS = 0.34  # a count to 3 begins again at every third line
_NUMBER = r"(?<![\w.:/,%-])(\d{1,9})(?: ?(?:/|of) ?(\d{1,9}))?(?![\w/-]|[.:,]\d)"
_WORK = (
    r"(?<![a-z])(?:ep(?:och|isode|i)?|(?:time)?step|it(?:er|eration)?|batch|trial|gen(?:eration)?"
    r"|update|round|fold|image|sample|example|question|problem|item|chunk|game|loop|task)s?\b"
)
_NO_WORK = (
    r"(?:rank|gpu|cuda|device|worker|node|process|pid|port|channel|layer|block|shard|frame|line)"
    r"\W*$|load|fetch|checkpoint|cache"
)
_ITEM_OR_BUILD = r" +\d+,$|\[\d+/\d+\] \S*(?:[cg]\+\+|cc) "  # of a list, or by ninja
_SUMMARY = r"wandb: +(?:\w+/)?(?:global_step|step|epoch|episodes?|iteration) (\d{1,12})(?:\.\d+)?$"
_SAVED = (
    r"(?i)\b(?:sav(?:ed|ing)|successfully created|adding directory to artifact)\b.*[ /]"
    r"((?:global_?step|checkpoint|ckpt|step|iter|epoch)[-_=]?\d{1,12})\b"
)

_Key = Tuple[str, Optional[str]]  # the words before a number, and its total


class Count(NamedTuple):
    entry: Entry
    done: int
    total: int  # 0 if it gives none


def last_count(run: Run) -> Optional[Count]:
    """The newest line of those whose number has risen by equal strides, or set out for a total."""
    series: Dict[_Key, List[int]] = {}
    proved: "OrderedDict[_Key, Count]" = OrderedDict()  # the newest last
    for entry in filter(_may_count, run.entries[-_LAST_LINES:]):
        text = re.sub(r"(?<=[a-z])[:=]", " ", entry.line.text[:_LONGEST_LOOK].lower())
        text = re.sub(r"(?<=\d)_(?=\d{3}\b)", "", text)
        for found in list(compiled(_NUMBER).finditer(text))[:3]:
            words = re.sub(r"\S*\d\S*", "", text[: found.start()])[-40:]
            key = (words[:12] if found.group(2) else words, found.group(2))
            counts = series.setdefault(key, [])
            count = int(found.group(1))
            if counts[-1:] != [count]:
                counts.append(count)
            total = int(found.group(2) or 0)
            if len(counts) < _FEWEST and not total:  # most numbers are constants
                continue
            near = " ".join([words, *text[found.end() :].split()[:1]])
            is_work = compiled(_WORK).search(near, max(len(words) - 14, 0))
            has_risen = _is_rising(counts, _FEWEST if total or is_work else _FEWEST_UNNAMED)
            has_risen |= bool(is_work) and _is_rising_unevenly(counts)
            has_begun = counts[0] <= 1 and count < total and compiled(rf"{_WORK}\W*$").search(words)
            is_proved = (has_risen or has_begun) and not compiled(_NO_WORK).search(words)
            lag = proved[key].done - count if total and key in proved else 0
            if 0 < lag <= _MOST_LAG and counts.count(count) == 1:
                continue
            if is_proved or (total and key in proved):  # it may have begun again since
                proved[key] = Count(entry, count, total)
                proved.move_to_end(key)
    counters = (count for key, count in reversed(proved.items()) if not _wanders(series[key]))
    return next(counters, None) or _in_summary(run)


def _in_summary(run: Run) -> Optional[Count]:
    """As it closes, wandb lists the last of each value, also where the steps went to stdout."""
    starts = (e.place for e, _ in reversed(run.notices) if e.line.text == "wandb: Run summary:")
    start = next(starts, math.inf)
    listed = list(takewhile(lambda each: each.place > start, reversed(run.entries)))
    if any(each.step and each.step.may_be_step_bar for each in listed):
        return None  # it is an earlier training's
    found = ((each, compiled(_SUMMARY).match(each.line.text)) for each in listed)
    counts = (Count(entry, int(count.group(1)), 0) for entry, count in found if count)
    return max(counts, key=lambda each: each.done, default=None)


def last_checkpoint(run: Run) -> Optional[str]:
    """The name of the last one that it saved, if that holds a count."""
    for entry in reversed(run.entries[-_LAST_LINES:]):
        found = compiled(_SAVED).search(entry.line.text[:1000]) if entry.notice else None
        if found:
            return str(found.group(1))
    return None


def _may_count(entry: Entry) -> bool:
    is_known = entry.notice and entry.notice.means not in (ACTIVITY_OVER, "evaluation")
    is_other = entry.step and (entry.step.is_bar or entry.step.name in ("agent-turn", "prose"))
    is_other = is_other or bool(compiled(_ITEM_OR_BUILD).match(entry.line.text))
    return not (
        is_known or is_other or entry.in_report or entry.is_trailer or entry.line.writer.is_daemon
    )


def _is_rising(counts: List[int], fewest: int) -> bool:
    last = counts[-fewest:]
    stride = last[-1] - last[-2] if len(last) == fewest else 0
    return stride > 0 and last[-1] - last[0] == stride * (fewest - 1)


def _wanders(counts: List[int]) -> bool:
    """A score may rise a few times by chance, but it falls about as often."""
    falls = sum(then < first for first, then in zip(counts, counts[1:]))
    return falls > len(counts) * _MOST_FALLS


def _is_rising_unevenly(counts: List[int]) -> bool:
    """As a count of an agent's steps does, which is printed after each episode."""
    last = counts[-_FEWEST_UNEVEN:]
    return len(last) == _FEWEST_UNEVEN and last == sorted(last)
