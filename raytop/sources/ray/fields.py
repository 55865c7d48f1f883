"""Reads one field of a reply. Missing, null, absurd or of another type is unknown."""

import functools
import re
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Tuple

from raytop.model import Usage
from raytop.text import clean, clean_lines, mask

_LARGEST = 10**20
_MOST_REMEMBERED = 8192
_LONGEST_TEXT = 2000
_is_hex = re.compile(r"[0-9a-fA-F]{1,128}").fullmatch
_NO_RECORD: Dict[str, Any] = {}
_AMOUNT = r"(-?\d{1,20}(?:\.\d{1,20})?(?:e-\d{1,3})?)([KMGT]iB|B)?"
_LINE = rf" ?{_AMOUNT}/{_AMOUNT} (\S+)(?: \({_AMOUNT} used of {_AMOUNT} reserved)?"
_BYTES = {None: 1, "B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}


def number(value: Any) -> Optional[float]:
    """Ray writes some numbers as strings, and -1 for a reading that is not supported."""
    kind = type(value)
    if kind is str:
        try:
            value = float(value)
        except ValueError:
            return None
    elif kind is not int and kind is not float:
        return None
    return value if 0 <= value < _LARGEST else None


def integer(value: Any, unit: int = 1) -> Optional[int]:
    if type(value) is int:
        return value * unit if 0 <= value < _LARGEST else None
    found = number(value)
    return None if found is None else int(found * unit)


def moment(value: Any, per_second: float = 1000) -> Optional[float]:
    """Ray writes 0 for a time that has not come."""
    found = number(value)
    return found / per_second if found else None


def string(value: Any) -> Optional[str]:
    return clean(value)[:_LONGEST_TEXT] or None if value and type(value) is str else None


def command(value: Any) -> Optional[str]:
    """A command line, with its credentials masked before any cut could split one."""
    return mask(value[: 10 * _LONGEST_TEXT])[:_LONGEST_TEXT] or None if type(value) is str else None


def identifier(value: Any) -> Optional[str]:
    """Only hex gets through, so an id is safe in a URL. All `f` is Ray's nil."""
    return value if type(value) is str and _is_hex(value) and value.strip("f") else None


def _remembering(read: Callable[[Any], Optional[str]]) -> Callable[[Any], Optional[str]]:
    known: Dict[Optional[str], Optional[str]] = {None: None}

    def read_once(value: Any) -> Optional[str]:
        try:
            return known[value]
        except (KeyError, TypeError):
            found = read(value)
        if type(value) is str and len(value) <= _LONGEST_TEXT:
            if len(known) >= _MOST_REMEMBERED:
                known.clear()
            known[value] = found
        return found

    return read_once


# For a field that thousands of records share, such as a class or a node: read and stored once.
common_string, common_identifier = _remembering(string), _remembering(identifier)


def record(value: Any, *path: str) -> Dict[str, Any]:
    for name in path:
        value = value.get(name) if type(value) is dict else None
    return value if type(value) is dict else _NO_RECORD


def records(value: Any) -> List[Dict[str, Any]]:
    return [item for item in value if type(item) is dict] if type(value) is list else []


def numbers(value: Any, count: int) -> List[Optional[float]]:
    found = [number(item) for item in value[:count]] if type(value) is list else []
    return found + [None] * (count - len(found))


def amounts(value: Any) -> Dict[str, float]:
    pairs = ((clean(name), number(amount)) for name, amount in record(value).items())
    return {name: amount for name, amount in pairs if amount}


def strings(value: Any) -> Dict[str, str]:
    return {clean(key): string(text) or "" for key, text in record(value).items()}


def last_lines(value: Any, count: int) -> Tuple[str, ...]:
    lines = clean_lines(value[-20_000:]) if type(value) is str else []
    return tuple(line[:500] for line in [line for line in lines if line.strip()][-count:])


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
