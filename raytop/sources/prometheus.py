"""A parser for Prometheus text 0.0.4, which reads OpenMetrics samples too.

Unwanted lines are passed over by one regular expression before anything is decoded. Samples are
keyed on their own names; HELP and TYPE are comments. A bad line is counted and skipped.
"""

import re
from typing import Dict, Iterable, List, NamedTuple, Optional, Tuple

from raytop.errors import Problem

LONGEST_LINE = 1 << 20
MOST_LINES = 100_000  # that are wanted; a node has about a hundred

_QUOTED = r'"([^"\\]*(?:\\.[^"\\]*)*)"'
_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")
_ITEM = rf"[ \t]*(?:([a-zA-Z_][a-zA-Z0-9_]*)|{_QUOTED})[ \t]*(?:=[ \t]*{_QUOTED}[ \t]*)?(,?)"
_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
_TAIL = rf"(?ai)[ \t]*({_NUMBER}|[-+]?inf(?:inity)?|nan)(?:[ \t]+({_NUMBER}))?(?:[ \t]+#.*)?[ \t]*"
_ESCAPES = {"\\\\": "\\", '\\"': '"', "\\n": "\n"}


class Sample(NamedTuple):
    name: str
    labels: Dict[str, str]  # shared between samples: do not change it
    value: float
    timestamp: Optional[float] = None  # as written: milliseconds, but seconds in OpenMetrics


class Parsed(NamedTuple):
    samples: List[Sample]
    bad_lines: int


class Parser:
    """Keeps the samples whose names start with one of `prefixes`, or all of them."""

    def __init__(self, prefixes: Optional[Iterable[str]] = None) -> None:
        self._prefixes = ("",) if prefixes is None else tuple(prefixes)
        wanted = b"|".join(re.escape(prefix.encode()) for prefix in self._prefixes)
        # A line that opens with a brace has its name inside, so it must be parsed to be judged.
        start = rb"(?:[^# \t\r\n]|\r[^\n])" if prefixes is None else rb"(?:%s|\{)" % wanted
        self._lines = re.compile(rb"\n[ \t]*(%s[^\n]*)" % start)

    def parse(self, body: bytes) -> Parsed:
        samples = []
        bad_lines = 0
        seen: Dict[str, Dict[str, str]] = {}
        for count, found in enumerate(self._lines.finditer(b"\n" + body)):
            if count == MOST_LINES:
                raise Problem(f"the reply is over the limit of {MOST_LINES:,} series")
            raw = found.group(1)
            try:
                if len(raw) > LONGEST_LINE:
                    raise ValueError
                line = raw.decode("utf-8", "replace")
                sample = _plain_sample(line, seen) or _any_sample(line)
            except ValueError:
                bad_lines += 1
                continue
            if sample.name.startswith(self._prefixes):
                samples.append(sample)
        return Parsed(samples, bad_lines)


def _plain_sample(line: str, seen: Dict[str, Dict[str, str]]) -> Optional[Sample]:
    """The form that exporters write, `name{a="b",c="d"} 1.0`, by splitting alone."""
    name, _, rest = line.partition("{")
    inside, _, value = rest.rpartition('"} ')
    if not inside or value.strip("0123456789.e+-") or not _NAME.fullmatch(name):
        return None
    labels = seen.get(inside)
    if labels is None:
        if "\\" in inside:
            return None
        parts = inside.split('"')
        if len(parts) % 2:
            return None
        keys = _label_names('"'.join(parts[::2]))
        if keys is None:
            return None
        labels = seen[inside] = dict(zip(keys, parts[1::2]))
    return Sample(name, labels, float(value))


_known_names: Dict[str, Optional[List[str]]] = {}


def _label_names(joined: str) -> Optional[List[str]]:
    """`a=",b=` gives a and b. A scrape has few such shapes, so each is checked once."""
    try:
        return _known_names[joined]
    except KeyError:
        names = joined[:-1].split('=",')
        plain = joined.endswith("=") and "__name__" not in names and len(set(names)) == len(names)
        plain = plain and all(_NAME.fullmatch(name) and ":" not in name for name in names)
        if len(_known_names) < 1000 and len(joined) < 1000:
            _known_names[joined] = names if plain else None
        return names if plain else None


def _any_sample(line: str) -> Sample:
    named = _NAME.match(line)
    name, rest = (named.group(), line[named.end() :]) if named else ("", line)
    labels: Dict[str, str] = {}
    if rest.lstrip(" \t").startswith("{"):
        labels, rest = _labels(rest.lstrip(" \t"))
    elif not rest.startswith((" ", "\t")):
        raise ValueError
    if "__name__" in labels:
        if name:
            raise ValueError
        name = labels.pop("__name__")
    tail = re.fullmatch(_TAIL, rest.rstrip("\r"))
    if not name or not tail:
        raise ValueError
    value, timestamp = tail.groups()
    return Sample(name, labels, float(value), float(timestamp) if timestamp else None)


def _labels(text: str) -> Tuple[Dict[str, str], str]:
    """The labels that `text` opens with, and what follows their closing brace."""
    labels: Dict[str, str] = {}
    position, more = 1, True
    match_item = re.compile(_ITEM).match
    while more:
        item = match_item(text, position)
        if not item:
            break
        bare, quoted, value, comma = item.groups()
        if value is None and quoted is None:
            raise ValueError
        key, value = ("__name__", quoted) if value is None else (bare or _unescape(quoted), value)
        if key in labels:
            raise ValueError
        labels[key] = _unescape(value)
        position, more = item.end(), bool(comma)
    rest = text[position:].lstrip(" \t")
    if not rest.startswith("}"):
        raise ValueError
    return labels, rest[1:]


def _unescape(text: str) -> str:
    return re.sub(r"\\.", lambda escape: _ESCAPES.get(escape.group(), escape.group()), text)
