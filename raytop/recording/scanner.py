"""Finds the whole snapshots in text that may hold anything else as well."""

import json
import re
from collections import Counter
from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Tuple

from raytop.export import FORMAT
from raytop.model import MIB, Finding
from raytop.recording.timeline import Alarms, alarms_of

LONGEST_LINE_BYTES = 64 * MIB
MOST_CONTAINERS = 2_000_000  # lists and objects in one line: each costs memory out of all measure
_CHECKED_WHOLE_BYTES = MIB // 2  # decoding more at once would hold the GIL and freeze the keys
_MOST_STARTS = 16  # tried in one line, after ones that led nowhere
_MOST_LABELS = 64

# Why a line was skipped.
OTHER, TORN, NEWER, TOO_LONG = "other", "torn", "newer", "too long"

# Inside a JSON string a quote is escaped, so these match only the structure.
_START = re.compile(rb'\{\s*"format"\s*:')
_OUR_START = re.compile(rb'\{"format":(\d{1,9}),"time":(\d{1,12}(?:\.\d+)?),')
_FINDINGS = b',"findings":['
_LABEL = re.compile(rb" *\d{1,7}: ")  # as `srun --label` puts before each line
_decode = json.JSONDecoder().raw_decode


class Entry(NamedTuple):
    time: float
    alarms: Alarms
    offset: int
    length: int
    label: bytes = b""  # set when srun cut the snapshot into lines that each start with it
    fields: Optional[Dict[str, Any]] = None  # the decoded snapshot, if the scanner keeps them


class _Pieces(NamedTuple):
    offset: int
    text: bytearray


class Scanner:
    def __init__(self, offset: int = 0) -> None:
        self.keeps_fields = False  # for a reader that would decode each snapshot again at once
        self.skipped: "Counter[str]" = Counter()
        self.newer_format: Optional[int] = None  # of the latest snapshot, if it is too new
        self._offset = offset  # of the line being gathered
        self._line: List[bytes] = []
        self._line_bytes = 0
        self._pieces: Dict[bytes, _Pieces] = {}

    def feed(self, chunk: bytes) -> Iterator[Entry]:
        first, newline, rest = chunk.partition(b"\n")
        self._gather(first)
        if not newline:
            return
        yield from self._end_line()
        lines = rest.split(b"\n")
        last = lines.pop()
        if b'"format"' in rest or self._pieces:
            for line in lines:
                yield from self._read_line(line)
                self._offset += len(line) + 1
        else:
            self.skipped[OTHER] += len(lines) - lines.count(b"") - lines.count(b"\r")
            self._offset += len(rest) - len(last)
        self._gather(last)

    def finish(self) -> Iterator[Entry]:
        yield from self._end_line()
        self.skipped[TORN] += len(self._pieces)
        self._pieces = {}

    def _gather(self, part: bytes) -> None:
        self._line_bytes += len(part)
        self._line.append(part)
        if self._line_bytes > LONGEST_LINE_BYTES:
            self._line = []

    def _end_line(self) -> Iterator[Entry]:
        line, self._line = b"".join(self._line), []
        if self._line_bytes > LONGEST_LINE_BYTES:
            self.skipped[TOO_LONG] += 1
        else:
            yield from self._read_line(line)
        self._offset += self._line_bytes + 1
        self._line_bytes = 0

    def _read_line(self, line: bytes) -> Iterator[Entry]:
        labelled = _LABEL.match(line)
        label = labelled.group() if labelled else b""
        has_start = b'"format"' in line and _START.search(line) is not None
        if label in self._pieces:
            if not has_start:
                yield from self._continue(label, line)
                return
            del self._pieces[label]
            self.skipped[TORN] += 1
        entries, torn, others = self._search(line) if b'"format"' in line else ([], 0, 0)
        yield from (each._replace(offset=self._offset + each.offset) for each in entries)
        if torn and label and not entries and len(self._pieces) < _MOST_LABELS:
            self._pieces[label] = _Pieces(self._offset, bytearray(_unlabelled(line, label)))
        elif torn:
            self.skipped[TORN] += torn
        elif not entries and not others and line.strip():
            self.skipped[OTHER] += 1

    def _continue(self, label: bytes, line: bytes) -> Iterator[Entry]:
        offset, text = self._pieces[label]
        text += _unlabelled(line, label)
        length = self._offset + len(line) - offset
        if length > LONGEST_LINE_BYTES:
            del self._pieces[label]
            self.skipped[TOO_LONG] += 1
        elif text.endswith(b"]}") and b'"sources":' in text[-MIB:]:
            entries, torn, _ = self._search(bytes(text))
            if entries or not torn:
                del self._pieces[label]
                yield from (Entry(*each[:2], offset, length, label) for each in entries[:1])

    def _search(self, line: bytes) -> Tuple[List[Entry], int, int]:
        """A line's snapshots, how many more it starts, and how many were skipped for a reason."""
        if len(line) > MOST_CONTAINERS and line.count(b"{") + line.count(b"[") > MOST_CONTAINERS:
            self.skipped[TOO_LONG] += 1
            return [], 0, 1
        if len(line) > _CHECKED_WHOLE_BYTES and not self.keeps_fields:
            entry = _by_its_ends(line)
            if entry:
                self.newer_format = None
                return [entry], 0, 0
        text = line.decode("ascii", "replace")  # a character for each byte, so offsets hold
        keeps = self.keeps_fields and "\ufffd" not in text
        entries: List[Entry] = []
        torn = newer = misses = 0
        start = line.find(b"{")
        while start >= 0 and misses < _MOST_STARTS:
            fields, end = _object_at(text, start)
            version, time = fields.get("format"), fields.get("time")
            if type(version) is int and version > FORMAT and _is_ours(fields, line, start):
                self.newer_format, newer = version, newer + 1
            elif type(version) is int and isinstance(time, (int, float)) and 0 <= time < 1e12:
                self.newer_format = None
                kept = fields if keeps else None
                entries.append(Entry(time, _alarms(fields), start, end - start, b"", kept))
            else:
                misses += 1
                torn += not fields and _START.match(line, start) is not None
            following = _START.search(line, end)
            start = following.start() if following else -1
        self.skipped[NEWER] += newer
        return entries, torn, newer


def snapshot_text(span: bytes, label: bytes) -> bytes:
    """The JSON in the stretch of the recording that an Entry points at."""
    if not label:
        return span
    lines = (line for line in span.split(b"\n") if line.startswith(label))
    text = b"".join(_unlabelled(line, label) for line in lines)
    start = _START.search(text)
    return text[start.start() :] if start else text


def _unlabelled(line: bytes, label: bytes) -> bytes:
    return line[len(label) :].rstrip(b"\r")


def _object_at(text: str, start: int) -> Tuple[Dict[str, Any], int]:
    try:
        return _decode(text, start)
    except (ValueError, RecursionError):
        return {}, start + 1


def _is_ours(fields: Dict[str, Any], line: bytes, start: int) -> bool:
    """A log's own JSON lines may have a `format` too."""
    if "time" in fields and ("cluster" in fields or "nodes" in fields):
        return True
    return _START.match(line, start) is not None and set(fields) <= {"format", "time"}


def _by_its_ends(line: bytes) -> Optional[Entry]:
    """A long line as raytop writes it. Damage in its middle shows only when it is loaded."""
    head = _OUR_START.search(line, 0, 256)
    tail = line.rfind(_FINDINGS)
    if not head or int(head.group(1)) > FORMAT or tail < 0 or b'{"format":' in line[head.end() :]:
        return None
    fields, end = _object_at("{" + line[tail + 1 :].decode("latin-1"), 0)
    if not fields:
        return None
    return Entry(float(head.group(2)), _alarms(fields), head.start(), tail + end - head.start())


def _alarms(fields: Dict[str, Any]) -> Alarms:
    try:
        return alarms_of(
            Finding(
                each["kind"],
                each["severity"],
                each["subject"],
                "",
                jobs=tuple(each.get("jobs") or ()),
                node_id=each.get("node_id"),
            )
            for each in fields.get("findings") or ()
        )
    except (KeyError, TypeError, AttributeError):
        return frozenset()
