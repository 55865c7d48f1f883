"""Reads a log as it grows: a file here, a pipe, or a file on another machine."""

import gzip
import io
import os
import re
import select
import stat
import time
import zlib
from typing import IO, Any, Callable, List, Optional, Sequence, Tuple

from raytop import units
from raytop.errors import Problem, UsageError
from raytop.logs.excerpt import CHUNK_BYTES, TAIL_CHUNKS, Excerpt
from raytop.logs.lines import decode
from raytop.model import MIB

Run = Callable[[List[str]], bytes]

STDIN = "-"
REMOTE_BYTES = 8 * MIB
MOST_FILES = 256
_PIPE_PAUSE_S = 1.0  # a pipe that stays open has given all that it has, once it is silent this long
_TAIL_BYTES = CHUNK_BYTES * TAIL_CHUNKS
_SEAM_BYTES = 64
_GZIP = b"\x1f\x8b"
_OTHER_PACKINGS = {
    b"BZh9": "bzip2",
    b"\xfd7zX": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"PK\x03\x04": "zip",
}


class FollowedFile:
    """Each `refresh` reads only what is new, and starts again if the file was replaced."""

    def __init__(
        self, path: str, most_bytes: Optional[int] = None, run: Optional[Run] = None
    ) -> None:
        self.path, self._most_bytes, self._run = path, most_bytes, run
        self.excerpt = Excerpt()
        self.name = "stdin" if path == STDIN else path
        self.modified: Optional[float] = None  # a pipe does not tell when its lines were written
        self.note: Optional[str] = None  # what was not read
        self._inode = self._offset = 0
        self._seam = b""  # the bytes just before the offset
        self._pipe: Optional[int] = None

    def refresh(self, within_s: float) -> bool:
        """Whether it has changed. Raises Problem if it cannot be read."""
        try:
            if self._run:
                return self._remote(self._run)
            until = time.monotonic() + within_s
            return (
                self._piped(until)
                if self._pipe is not None or _is_pipe(self.path)
                else self._local(until)
            )
        except OSError as error:
            raise Problem(f"{self.name}: {error.strerror or error}") from None

    def _restart(self, inode: int) -> None:
        self.excerpt, self.note = Excerpt(), None
        self._inode, self._offset, self._seam = inode, 0, b""

    def _local(self, until: float) -> bool:
        with open(self.path, "rb") as file:
            _check(self.path, file.read(4))
            file.seek(0)
            status = os.fstat(file.fileno())
            is_packed = file.read(len(_GZIP)) == _GZIP
            file.seek(self._offset - len(self._seam))
            is_same = status.st_ino == self._inode and file.read(len(self._seam)) == self._seam
            self.modified = status.st_mtime
            if is_same and status.st_size == self._offset:
                return False
            if is_packed or not is_same:
                self._restart(status.st_ino)
            file.seek(self._offset)
            if is_packed:
                self._read_packed(file, until)
            else:
                self._read_plain(file, status.st_size, until)
            self._offset = status.st_size if is_packed else file.tell()
            file.seek(max(self._offset - _SEAM_BYTES, 0))
            self._seam = file.read(min(self._offset, _SEAM_BYTES))
        return True

    def _read_plain(self, file: IO[bytes], size: int, until: float) -> None:
        if self._most_bytes and size - self._offset > self._most_bytes:
            file.seek(size - self._most_bytes)
            self.note = _only_the_end(self.path, self._most_bytes)
        if self.excerpt.read(file, until):
            return
        skipped = size - _TAIL_BYTES - file.tell()
        if skipped > 0:
            file.seek(skipped, os.SEEK_CUR)
            self.note = (
                f"{units.size(skipped)} in the middle of {self.path} were not searched in time: "
                "raise --timeout"
            )
        self.excerpt.read(io.BytesIO(file.read(2 * _TAIL_BYTES)))

    def _read_packed(self, file: IO[bytes], until: float) -> None:
        packed = gzip.GzipFile(fileobj=file)

        def unpack(size: int) -> bytes:
            try:
                return packed.read1(size)
            except (EOFError, OSError, zlib.error):
                self.note = f"{self.name} is cut short or damaged, so its end is missing"
                return b""

        if not self.excerpt.read(io.BufferedReader(_Stream(unpack)), until):
            self._restart(0)
            raise Problem(f"{self.name} takes too long to unpack: raise --timeout")

    def _piped(self, until: float) -> bool:
        if self._pipe is None:
            flags = os.O_RDONLY | os.O_NONBLOCK
            self._pipe = 0 if self.path == STDIN else os.open(self.path, flags)
        pipe, offset = self._pipe, self._offset

        def receive(size: int) -> bytes:
            left_s = max(until - time.monotonic(), 0)
            wait_s = min(left_s, _PIPE_PAUSE_S) if self._offset else left_s
            is_ready = left_s and select.select([pipe], [], [], wait_s)[0]
            data = os.read(pipe, size) if is_ready else b""
            self._offset += len(data)
            return data

        stream = io.BufferedReader(_Stream(receive))
        start = b"" if offset else stream.peek(4)[:4]
        _check(self.name, start)
        if start.startswith(_GZIP):
            self._read_packed(stream, until)
        else:
            self.excerpt.read(stream)
            is_late = time.monotonic() >= until
            self.note = f"{self.name} did not end in time: raise --timeout" if is_late else None
        return self._offset > offset

    def _remote(self, run: Run) -> bool:
        inode, size, self.modified = _status(run, self.path)
        if inode == self._inode and size == self._offset:
            return False
        if inode != self._inode or size < self._offset:
            self._restart(inode)
        start = max(self._offset, size - REMOTE_BYTES)
        if start > self._offset:
            self.note = _only_the_end(self.path, REMOTE_BYTES)
        data = run(["tail", "-c", f"+{start + 1}", "--", self.path])
        self.excerpt.read(io.BytesIO(data))
        self._offset = start + len(data)
        return True


class _Stream(io.RawIOBase):
    """A file whose bytes come from a function."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def logs_among(paths: Sequence[str]) -> List[str]:
    """The files that the user named, and the text files in the folders. Raises UsageError."""
    logs: List[str] = []
    for path in paths:
        try:
            if path != STDIN and os.path.isdir(path):
                logs += _logs_in(path)
                continue
            if not _is_pipe(path):
                _check(path, _start(path))
        except OSError as error:
            raise UsageError(f"--log {path}: {error.strerror}") from None
        except Problem as problem:
            raise UsageError(f"--log {problem}") from None
        logs.append(path)
    return logs


def _logs_in(folder: str) -> List[str]:
    os.listdir(folder)  # os.walk would hide that it may not be read
    logs = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (os.path.join(parent, name) for name in sorted(names))
        logs += [path for path in paths if _is_log(path)]
        if len(logs) > MOST_FILES:
            raise Problem(f"{folder} holds more than {MOST_FILES} logs: name those of one job")
    return logs


def _is_log(path: str) -> bool:
    """Its name is like a log's, and it is text."""
    name = re.sub(r"\.gz$", "", os.path.basename(path))
    if not os.path.isfile(path) or not re.fullmatch(
        r"[^.]+|.*\.(?:log|out|err|txt|std\w+|[oe]?\d+)", name
    ):
        return False
    start = _start(path) if os.access(path, os.R_OK) else b"unreadable, which its reading will say"
    return start.startswith(_GZIP) or (start[:1] not in b"\x80" and not is_binary(decode(start)))


def _is_pipe(path: str) -> bool:
    if path == STDIN:
        if os.isatty(0):
            raise Problem("- reads a log from stdin, which is a terminal: pipe the log into it")
        return True
    mode = os.stat(path).st_mode
    if not stat.S_ISREG(mode) and not stat.S_ISFIFO(mode):
        raise Problem(f"{path} is {'a folder' if stat.S_ISDIR(mode) else 'a device'}, not a log")
    return stat.S_ISFIFO(mode)


def _start(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(1024)


def _check(name: str, start: bytes) -> None:
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise Problem(f"{name} is in UTF-16. Convert it with: iconv -f utf-16 -t utf-8")
    if start[:4] in _OTHER_PACKINGS:
        raise Problem(f"{name} is packed with {_OTHER_PACKINGS[start[:4]]}. Unpack it first.")


def is_binary(text: str) -> bool:
    """Of random bytes, 7% are these controls. Text has none, whatever its encoding."""
    sample = text[-CHUNK_BYTES:]
    return len(re.findall("[\x01-\x06\x0e-\x1a]", sample)) > len(sample) / 50


def _status(run: Run, path: str) -> Tuple[int, int, float]:
    said = decode(run(["stat", "-L", "-c", "%i %s %Y", "--", path]))
    found = re.search(r"^(\d{1,20}) (\d{1,20}) (\d{1,20})$", said, re.M)
    if not found:
        raise Problem(f"{path}: stat gave no size")
    return int(found.group(1)), int(found.group(2)), float(found.group(3))


def _only_the_end(path: str, read_bytes: int) -> str:
    return f"only the last {read_bytes // MIB} MiB of {path} were read"
