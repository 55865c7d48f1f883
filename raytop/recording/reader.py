"""A recording on disk: its first snapshot at once, the rest as they are indexed."""

import contextlib
import json
import os
import threading
from array import array
from collections import Counter
from typing import Dict, Iterator, List, Optional, Set

from raytop import export
from raytop.errors import Problem, UsageError
from raytop.model import MIB, Cluster
from raytop.recording import scanner, streams
from raytop.recording.scanner import Entry, Scanner
from raytop.recording.timeline import Timeline
from raytop.text import clean

MOST_SNAPSHOTS = 2_000_000  # 231 days at 10 s
# Of text with no snapshot in it. A plain file has an end in sight; gzip data or a pipe may not.
LONGEST_BARREN_BYTES = 256 * MIB

_SLICE_BYTES = MIB // 2
_SLICE_CHUNKS = 64
_READ_THROUGH_BYTES = 16 * MIB  # `last` reads this much from the front before it turns to the end
_TAIL_BYTES = MIB // 4

_WITHOUT_ACTORS = ((Cluster, " ".join(name for name in Cluster._fields if name != "actors")),)
_SKIPPED = (
    (scanner.TORN, "incomplete snapshot", ""),
    ("unreadable", "damaged snapshot", ""),
    ("gzip", "damaged part", " of the gzip data"),
    (scanner.NEWER, "snapshot", " of a newer format"),
    (scanner.TOO_LONG, "line", " too large to be a snapshot"),
    (scanner.OTHER, "other line", ""),
)
_OTHER_FILES = (
    ((b"\xff\xfe", b"\xfe\xff"), "is UTF-16: convert it with iconv -f UTF-16 -t UTF-8"),
    ((b"PK\x03\x04",), "is a zip archive: unpack it first"),
    ((b"\xfd7zXZ",), "is compressed with xz: unpack it first"),
    ((b"BZh",), "is compressed with bzip2: unpack it first"),
    ((b"\x28\xb5\x2f\xfd",), "is compressed with zstd: unpack it first"),
)


class Recording(Timeline):
    """Raises UsageError if the file cannot be opened, and Problem if it holds no snapshot."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = os.fspath(path)
        self._name = clean(self.path)
        self._offsets, self._lengths = array("q"), array("l")
        self._labels: Dict[int, bytes] = {}
        self._unreadable: Set[int] = set()
        self._tail_skipped: "Counter[str]" = Counter()
        self._cut_short: Optional[str] = None  # why the rest was not read
        self._indexing = threading.Lock()
        self._scanner = Scanner()
        self._text_bytes = self._fruitful_bytes = 0
        self._done = False
        self._decoded: Dict[int, object] = {}  # by index, from the scanner to `_load`
        self._skipped_before: "Counter[str]" = Counter()  # up to the last snapshot
        self._last_time = self._repeats_until = -1.0
        try:
            self._file = streams.File(self.path)
        except OSError as error:
            raise UsageError(f"cannot read {self._name}: {error.strerror}") from None
        try:
            self._find_first()
        except BaseException:
            self.close()
            raise

    @property
    def progress(self) -> float:
        """From 0 to 1. A pipe does not tell its length, so it stays at 0 until it ends."""
        if self._done or self._file.is_pipe:
            return float(self._done)
        return min(self._stream.position / max(self._size, 1), 0.999)

    @property
    def skipped(self) -> Optional[str]:
        """One sentence on what was passed over so far."""
        counts = {"unreadable": len(self._unreadable), "gzip": self._stream.damaged}
        parts = []
        for reason, noun, rest in _SKIPPED:
            count = counts.get(reason, 0) + self._scanner.skipped[reason]
            count += 0 if self._done else self._tail_skipped[reason]
            parts += [f"{count} {noun}{'s' * (count != 1)}{rest}"] if count else []
        parts += [f"the rest ({self._cut_short})"] if self._cut_short else []
        if not parts:
            return None
        return "skipped " + " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))

    def index_some(self) -> bool:
        """Indexes for a few milliseconds, unless a pipe keeps it waiting. True if more remains."""
        with self._indexing:
            goal = self._text_bytes + _SLICE_BYTES
            for _ in range(1 if self._file.is_pipe else _SLICE_CHUNKS):
                if self._done or self._text_bytes >= goal:
                    break
                try:
                    self._index_chunk()
                except OSError as error:
                    self._stop(error.strerror or "it cannot be read")
            return not self._done

    def load(self, index: int) -> Cluster:
        """In place of a snapshot that proves damaged, the nearest that is not."""
        with self._lock:
            index, count = self._clamped(index), len(self)
        for distance in range(min(count, 50)):
            for each in sorted({index - distance, index + distance}):
                cluster = self._load(each) if 0 <= each < count else None
                if cluster:
                    return cluster
        raise Problem(f"{self._name} is damaged here, or has changed since it was opened")

    def last(self) -> Cluster:
        """The last whole snapshot. Of a long file it reads only the two ends."""
        while self._text_bytes < _READ_THROUGH_BYTES and self.index_some():
            pass
        window = _TAIL_BYTES
        while not self._done and not self._file.is_pipe and window < self._size // 2:
            with contextlib.suppress(OSError):
                cluster = self._last_from(self._size - window)
                if cluster:
                    return cluster
            window *= 4
        while self.index_some():
            pass
        self._refuse_newer(self._scanner)
        return self.load(len(self) - 1)

    def __iter__(self) -> Iterator[Cluster]:
        return self.snapshots()

    def snapshots(self, actors: bool = True) -> Iterator[Cluster]:
        """Every whole one, indexing as it goes."""
        return self.selected(None if actors else _WITHOUT_ACTORS)

    def selected(self, only: Optional[export.Selection]) -> Iterator[Cluster]:
        """As `snapshots`, and far quicker where few fields are needed."""
        index, self._scanner.keeps_fields = 0, only is not None
        try:
            while index < len(self) or self.index_some() or index < len(self):
                if index < len(self):
                    cluster = self._load(index, only)
                    index += 1
                    if cluster:
                        yield cluster
        finally:
            self._scanner.keeps_fields, self._decoded = False, {}

    def follow(self) -> bool:
        """Looks whether the file has grown since its end was indexed. If so, indexing goes on."""
        with self._indexing, contextlib.suppress(OSError):
            at_end = self._done and not self._cut_short and not self._file.is_pipe
            if at_end and self._file.size > self._stream.position:
                # What followed the last snapshot may have been the first half of the next.
                self._scanner = Scanner(self._stream.back_up(self._offsets[-1] + self._lengths[-1]))
                self._scanner.skipped = self._skipped_before.copy()
                self._chunks, self._size = self._stream.chunks(), self._file.size
                self._done, self._repeats_until = False, self._last_time
                return True
        return False

    def close(self) -> None:
        self._done = True
        self._file.close()

    def _find_first(self) -> None:
        try:
            self._stream = streams.open_stream(self._file)
            self._size = self._file.size
            start = self._file.read(0, 8)
        except OSError as error:
            raise UsageError(f"cannot read {self._name}: {error.strerror}") from None
        for magics, what in _OTHER_FILES:
            if start.startswith(magics):
                raise Problem(f"{self._name} {what}")
        self._chunks = self._stream.chunks()
        for _ in self:
            return
        self._refuse_newer(self._scanner)
        if not start:
            raise Problem(f"{self._name} is empty")
        raise Problem(
            f"{self._name} holds no whole raytop snapshot ({self.skipped or 'only blank lines'})\n"
            "A recording has one snapshot a line, as --record and --json write them."
        )

    def _index_chunk(self) -> None:
        chunk = next(self._chunks, None)
        self._text_bytes += len(chunk or b"")
        for entry in self._scanner.finish() if chunk is None else self._scanner.feed(chunk):
            if len(self) >= MOST_SNAPSHOTS:
                self._stop(f"it has over {MOST_SNAPSHOTS:,} snapshots: split it")
                return
            self._add(entry)
        if chunk is None:
            self._done = True
        elif not self._times and self._scanner.newer_format:
            self._done = True  # rather than read a day of them before saying so
        elif self._is_barren():
            self._stop(f"{LONGEST_BARREN_BYTES // MIB} MiB went by without a snapshot")

    def _is_barren(self) -> bool:
        if not self._file.is_pipe and not isinstance(self._stream, streams.Gzip):
            return False
        return self._text_bytes - self._fruitful_bytes > LONGEST_BARREN_BYTES

    def _stop(self, reason: str) -> None:
        self._cut_short, self._done = reason, True

    def _add(self, entry: Entry) -> None:
        self._fruitful_bytes = self._text_bytes
        if entry.time <= self._repeats_until and isinstance(self._stream, streams.Gzip):
            return  # `follow` went back to the start of a member that holds many
        self._last_time, self._repeats_until = entry.time, -1.0
        self._skipped_before = self._scanner.skipped.copy()
        if entry.fields:
            self._decoded[len(self)] = entry.fields
        with self._lock:
            if entry.label:
                self._labels[len(self)] = entry.label
            self._offsets.append(entry.offset)
            self._lengths.append(entry.length)
            self._append(entry.time, entry.alarms)

    def _load(self, index: int, only: Optional[export.Selection] = None) -> Optional[Cluster]:
        if index in self._unreadable:
            return None
        place = (self._offsets[index], self._lengths[index], self._labels.get(index, b""))
        cluster = _read(self._stream, *place, self._decoded.pop(index, None), only)
        if cluster is None:
            self._unreadable.add(index)
        return cluster

    def _last_from(self, start: int) -> Optional[Cluster]:
        stream, tail = streams.open_stream(self._file, start), Scanner()
        entries: List[Entry] = []
        before: "Counter[str]" = Counter()  # what precedes the first is only our own cut
        text_bytes = 0
        for chunk in stream.chunks():
            text_bytes += len(chunk)
            if text_bytes > LONGEST_BARREN_BYTES:
                return None
            for entry in tail.feed(chunk):
                before = before if entries else tail.skipped + Counter(gzip=stream.damaged)
                entries = [*entries[-8:], entry]
        entries += tail.finish()
        self._refuse_newer(tail)
        for entry in reversed(entries):
            cluster = _read(stream, entry.offset, entry.length, entry.label)
            if cluster:
                self._tail_skipped = tail.skipped + Counter(gzip=stream.damaged) - before
                return cluster
            tail.skipped["unreadable"] += 1
        return None

    def _refuse_newer(self, scanned: Scanner) -> None:
        if scanned.newer_format:
            raise export.NewerFormat(
                f"{self._name} has format {scanned.newer_format}, and this raytop reads up to "
                f"format {export.FORMAT}: use a newer raytop"
            )


def _read(
    stream: streams.Plain,
    offset: int,
    length: int,
    label: bytes,
    fields: object = None,
    only: Optional[export.Selection] = None,
) -> Optional[Cluster]:
    try:
        if fields is None:
            text = scanner.snapshot_text(stream.read(offset, length), label)
            fields = json.loads(text.decode("utf-8", "replace"))
        return export.from_fields(fields, only)
    except (ValueError, RecursionError, OSError, export.NewerFormat):
        return None
