"""Reads a log file as it grows, here or through a command on another machine."""

import gzip
import io
import os
import re
import stat
import time
import zlib
from typing import IO, Callable, List, Optional, Tuple, cast

from raytop import units
from raytop.errors import Problem
from raytop.logs.excerpt import CHUNK_BYTES, TAIL_CHUNKS, Excerpt
from raytop.logs.lines import decode
from raytop.model import MIB

Run = Callable[[List[str]], bytes]

REMOTE_BYTES = 8 * MIB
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
        self.modified = 0.0
        self.note: Optional[str] = None  # what was not read
        self._inode = self._offset = 0
        self._seam = b""  # the bytes just before the offset

    def refresh(self, within_s: float) -> bool:
        """Whether it has changed. Raises Problem if it cannot be read."""
        try:
            return self._remote(self._run) if self._run else self._local(within_s)
        except OSError as error:
            raise Problem(f"{self.path}: {error.strerror or error}") from None

    def _restart(self, inode: int) -> None:
        self.excerpt, self.note = Excerpt(), None
        self._inode, self._offset, self._seam = inode, 0, b""

    def _local(self, within_s: float) -> bool:
        check(self.path)
        with open(self.path, "rb") as file:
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
                self._read_packed(file, within_s)
            else:
                self._read_plain(file, status.st_size, within_s)
            self._offset = status.st_size if is_packed else file.tell()
            file.seek(max(self._offset - _SEAM_BYTES, 0))
            self._seam = file.read(min(self._offset, _SEAM_BYTES))
        return True

    def _read_plain(self, file: IO[bytes], size: int, within_s: float) -> None:
        if self._most_bytes and size - self._offset > self._most_bytes:
            file.seek(size - self._most_bytes)
            self.note = _only_the_end(self.path, self._most_bytes)
        if self.excerpt.read(file, time.monotonic() + within_s):
            return
        skipped = size - _TAIL_BYTES - file.tell()
        if skipped > 0:
            file.seek(skipped, os.SEEK_CUR)
            self.note = (
                f"{units.size(skipped)} in the middle of {self.path} were not searched in time: "
                "raise --timeout"
            )
        self.excerpt.read(io.BytesIO(file.read(2 * _TAIL_BYTES)))

    def _read_packed(self, file: IO[bytes], within_s: float) -> None:
        try:
            unpacked = cast("IO[bytes]", gzip.GzipFile(fileobj=file))
            if not self.excerpt.read(unpacked, time.monotonic() + within_s):
                raise Problem(f"{self.path} takes too long to unpack: raise --timeout")
        except (EOFError, zlib.error):
            self.note = f"{self.path} is cut short or damaged, so its end is missing"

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


def check(path: str) -> None:
    """Raises Problem, or OSError, unless this is a file of text or of gzipped text."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        what = "a folder" if os.path.isdir(path) else "a pipe or a device"
        raise Problem(f"{path} is {what}, not a log file")
    with open(path, "rb") as file:
        start = file.read(CHUNK_BYTES)
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise Problem(f"{path} is in UTF-16. Convert it with: iconv -f utf-16 -t utf-8")
    if start[:4] in _OTHER_PACKINGS:
        raise Problem(f"{path} is packed with {_OTHER_PACKINGS[start[:4]]}. Unpack it first.")


def is_binary(text: str) -> bool:
    sample = text[-CHUNK_BYTES:]
    return len(re.findall("[\0-\x06\x0e-\x1a\ufffd]", sample)) > len(sample) / 4


def _status(run: Run, path: str) -> Tuple[int, int, float]:
    said = decode(run(["stat", "-L", "-c", "%i %s %Y", "--", path]))
    found = re.search(r"^(\d{1,20}) (\d{1,20}) (\d{1,20})$", said, re.M)
    if not found:
        raise Problem(f"{path}: stat gave no size")
    return int(found.group(1)), int(found.group(2)), float(found.group(3))


def _only_the_end(path: str, read_bytes: int) -> str:
    return f"only the last {read_bytes // MIB} MiB of {path} were read"
