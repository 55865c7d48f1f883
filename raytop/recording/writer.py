"""Appends snapshots to a recording, each one whole or not at all."""

import contextlib
import errno
import os
import stat
import zlib

from raytop.errors import Problem, UsageError
from raytop.recording.streams import GZIP_MAGIC, GZIP_WBITS
from raytop.text import clean

_SNIFF_BYTES = 512


class Recorder:
    def __init__(self, path: str) -> None:
        self.path = os.fspath(path)
        self._name = clean(self.path)
        self._gzip = self.path.lower().endswith(".gz")
        self._absolute = os.path.abspath(self.path)
        self._fd, self._closed = -1, False
        self._open()

    def _open(self) -> None:
        try:
            self._fd = _open(self._absolute)
        except OSError as error:
            reason = "nothing reads it" if error.errno == errno.ENXIO else error.strerror
            raise UsageError(f"cannot record to {self._name}: {reason}") from None
        self._is_file = stat.S_ISREG(os.fstat(self._fd).st_mode)
        mismatch = self._mismatch(self._peek(_SNIFF_BYTES, 0))
        if mismatch:
            self._let_go()
            raise UsageError(f"cannot record to {self._name}: {mismatch}; name another file")

    def _has_moved(self) -> bool:
        """Whether the file was deleted or rotated, so that its name leads elsewhere."""
        try:
            return not os.path.samestat(os.fstat(self._fd), os.stat(self._absolute))
        except OSError:
            return True

    def write(self, line: str) -> None:
        """After a Problem, such as a full disk, it may be called again."""
        if self._is_file and not self._closed and self._has_moved():
            self._let_go()
            self._open()
        data = line.encode("utf-8") + b"\n" * (not line.endswith("\n"))
        if self._gzip:
            packer = zlib.compressobj(6, zlib.DEFLATED, GZIP_WBITS)
            data = packer.compress(data) + packer.flush()
        size = written = 0
        try:
            size = os.fstat(self._fd).st_size
            if not self._gzip and size and self._peek(1, size - 1) != b"\n":
                data = b"\n" + data  # a run that was killed left half a line
            while written < len(data):
                written += os.write(self._fd, memoryview(data)[written:])
        except OSError as error:
            self._take_back(size, written)
            raise Problem(f"cannot record to {self._name}: {error.strerror}") from None

    def close(self) -> None:
        self._closed = True
        self._let_go()

    def _let_go(self) -> None:
        fd, self._fd = self._fd, -1
        with contextlib.suppress(OSError):
            os.close(fd)

    def _peek(self, count: int, offset: int) -> bytes:
        try:
            return os.pread(self._fd, count, offset) if self._is_file else b""
        except OSError:
            return b""

    def _mismatch(self, start: bytes) -> str:
        """Why appending would spoil what is there. Other text is fine: a replay skips it."""
        if start and GZIP_MAGIC.startswith(start[:3]):
            if not self._gzip:
                return "it holds gzip data, but its name does not end in .gz"
            try:
                start = zlib.decompressobj(GZIP_WBITS).decompress(start, _SNIFF_BYTES)
            except zlib.error:
                return ""  # torn, and a replay reads past that
        elif start and self._gzip:
            return "its name ends in .gz, but it does not hold gzip data"
        # A crash can leave a recording with a run of NULs, so they count only in other files.
        is_binary = b"\0" in start and not start.startswith(b'{"format"')
        return "it holds something that is not a recording" if is_binary else ""

    def _take_back(self, size: int, written: int) -> None:
        """Removes our half line, so that zcat and jq can still read the file."""
        with contextlib.suppress(OSError):
            if written and self._is_file and os.fstat(self._fd).st_size == size + written:
                os.ftruncate(self._fd, size)


def _open(path: str) -> int:
    is_file = os.path.isfile(path) or not os.path.exists(path)
    # Not blocking, or a FIFO without a reader would hang the start.
    flags = (os.O_RDWR if is_file else os.O_WRONLY) | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
    fd = os.open(path, flags | os.O_NOCTTY, 0o600)
    os.set_blocking(fd, True)
    return fd
