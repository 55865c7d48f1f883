"""Reads Ray's lines of resource usage, the one form with true names under both autoscalers."""

import functools
import re
from typing import Any, Dict, NamedTuple, Optional, Tuple

from raytop.model import Usage
from raytop.text import clean

_AMOUNT = r"(-?\d{1,20}(?:\.\d{1,20})?(?:e-\d{1,3})?)([KMGT]iB|B)?"
_LINE = rf" ?{_AMOUNT}/{_AMOUNT} (\S+)(?: \({_AMOUNT} used of {_AMOUNT} reserved)?"
_BYTES = {None: 1, "B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}


class Resources(NamedTuple):
    usage: Dict[str, Usage] = {}  # what a placement group reserves is used
    reserved: Dict[str, float] = {}


def usage_lines(text: Any) -> Resources:
    resources = Resources({}, {})
    if type(text) is not str:
        return resources
    for line in text.split("\n"):
        parsed = _usage_line(line[:500])
        if parsed:
            name, usage, reserved = parsed
            resources.usage[name] = usage
            if reserved:
                resources.reserved[name] = reserved
    return resources


@functools.lru_cache(maxsize=512)
def _usage_line(line: str) -> Optional[Tuple[str, Usage, float]]:
    """In `U/T GPU (X used of R reserved ...)`, U leaves out the idle part of the reservation."""
    match = re.match(_LINE, line)
    if not match:
        return None
    used, total, used_in_groups, reserved = (
        float(match.group(at) or 0) * _BYTES[match.group(at + 1)] for at in (1, 3, 6, 8)
    )
    taken = max(round(used - used_in_groups + reserved, 4), 0.0)
    return clean(match.group(5)), Usage(taken, max(total, 0.0)), max(reserved, 0.0)
