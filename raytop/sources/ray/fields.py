"""Reads one field of a reply. Missing, null, absurd or of another type is unknown."""

import re
from typing import Any, Callable, Dict, List, Optional, Tuple

from raytop.text import clean, clean_lines, mask

_LARGEST = 10**20
_MOST_REMEMBERED = 8192
_LONGEST_TEXT = 2000
_is_hex = re.compile(r"[0-9a-fA-F]{1,128}").fullmatch
_NO_RECORD: Dict[str, Any] = {}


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
