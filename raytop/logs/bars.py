"""Gives each state of a progress bar what it has lost since the state before."""

from typing import Optional

from raytop.logs import formats
from raytop.logs.formats import Step


def mended(state: Step, before: Optional[Step]) -> Step:
    """`before` is the last state of any bar. A bar's clock shows that it is the same one."""
    if not before or (state.clock_s or 0) < (before.clock_s or 0):
        return state
    if _has_overshot(state, before):
        return state._replace(name=before.name, total=before.total)
    if _is_torn(state, before):
        return state._replace(name=before.name, counts=before.counts, activity=before.activity)
    return state


def _has_overshot(state: Step, before: Step) -> bool:
    """tqdm drops a total that it has passed."""
    is_past = before.total and not state.total and (state.step or 0) > before.total
    return bool(is_past) and state.counts == before.counts


def _is_torn(state: Step, before: Step) -> bool:
    """Another line has cut off the title, which said that it counts other work."""
    has_lost_title = before.counts == formats.OTHER_WORK and state.counts == formats.BARE_BAR
    is_later = bool(before.clock_s) and before.reach <= state.reach
    return has_lost_title and before.total == state.total and is_later
