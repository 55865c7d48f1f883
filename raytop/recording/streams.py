"""A recording's text, whatever holds it: read once from the front, and again at any offset."""

import bisect
import os
import stat
import sys
import tempfile
import threading
import zlib
from array import array
from typing import Any, Dict, Generator, Iterator, List, Optional

from raytop.model import MIB

GZIP_MAGIC = b"\x1f\x8b\x08"
GZIP_WBITS = 31

CHUNK_BYTES = 256 * 1024
_PACKED_CHUNK_BYTES = 16 * 1024
_HELD_BYTES = MIB
_LONGEST_HELD_BYTES = 64 * MIB
_BOOKMARK_BYTES = 4 * MIB  # of text; a bookmark costs about 60 KB


class File:
    """Bytes by offset. What comes from a pipe is kept in a temporary file, as it is asked for."""

    def __init__(self, path: str) -> None:
        self._fd = os.dup(sys.stdin.fileno()) if path == "-" else os.open(path, os.O_RDONLY)
        self._pipe: Optional[int] = None
        self._filling = threading.Lock()
        self.is_pipe = not stat.S_ISREG(os.fstat(self._fd).st_mode)
        if self.is_pipe:
            self._pipe = self._fd
            with tempfile.TemporaryFile(prefix="raytop-") as copy:
                self._fd = os.dup(copy.fileno())

    @property
    def size(self) -> int:
        return os.fstat(self._fd).st_size

    def read(self, offset: int, count: int, least: int = 1) -> bytes:
        """Waits for a pipe to give `least` bytes. Fewer means the end."""
        while self._pipe is not None and self.size < offset + least:
            with self._filling:
                self._fill()
        return os.pread(self._fd, count, offset)

    def _fill(self) -> None:
        if self._pipe is not None:
            data = os.read(self._pipe, CHUNK_BYTES)
            if not data:
                os.close(self._pipe)
                self._pipe = None
            while data:
                data = data[os.write(self._fd, data) :]

    def close(self) -> None:
        descriptors, self._fd, self._pipe = (self._fd, self._pipe), -1, None
        for fd in descriptors:
            if fd is not None and fd >= 0:
                os.close(fd)


class Plain:
    """Offsets count from `start`, the place in the file where reading begins."""

    def __init__(self, file: File, start: int = 0) -> None:
        self.file = file
        self.start = self.position = start
        self.damaged = 0  # stretches that did not decompress, or failed their checksum

    def chunks(self) -> Iterator[bytes]:
        """Each costs little time to make, so some may be empty."""
        while True:
            chunk = self.file.read(self.position, CHUNK_BYTES)
            if not chunk:
                return
            self.position += len(chunk)
            yield chunk

    def read(self, offset: int, count: int) -> bytes:
        return self.file.read(self.start + offset, count)

    def back_up(self, offset: int) -> int:
        """Goes back to where the text was last whole, which is at or after `offset`.

        Returns the offset of the next chunk.
        """
        self.position = self.start + offset
        return offset


class Gzip(Plain):
    """Any number of members of any size. After a broken one, it looks for the next."""

    def __init__(self, file: File, start: int = 0) -> None:
        super().__init__(file, start)
        self._made = 0
        self._last_whole = (start, 0)  # where that member ends, and `damaged` there
        # Where decompression can begin: at each member, and at bookmarks inside a long one.
        self._file_offsets = array("q")
        self._text_offsets = array("q")
        self._bookmarks: Dict[int, Any] = {}

    def chunks(self) -> Iterator[bytes]:
        whole = True
        while True:
            start = self.position
            window = self.file.read(start, len(GZIP_MAGIC), len(GZIP_MAGIC))
            if not window:
                return
            was_whole, made = whole, self._made
            whole = window == GZIP_MAGIC and (yield from self._member(start))
            if whole:
                self._last_whole = (self.position, self.damaged)
                continue
            self.damaged += was_whole or self._made > made
            # A torn member swallows the start of the next, so look again from its own start.
            self.position = start + 1
            yield from self._find_member()
            if self._made > made:
                self._made += 1
                yield b"\n"

    def read(self, offset: int, count: int) -> bytes:
        pieces: List[bytes] = []
        while count > 0:
            point = bisect.bisect_right(self._text_offsets, offset) - 1
            piece = self._read_member(point, offset - self._text_offsets[point], count)
            if not piece:
                break
            pieces.append(piece)
            offset, count = offset + len(piece), count - len(piece)
        return b"".join(pieces)

    def back_up(self, offset: int) -> int:
        self.position, self.damaged = self._last_whole
        return self._made

    def _member(self, start: int) -> Generator[bytes, None, bool]:
        """Holds a snapshot back until its checksum has passed. False if the member is broken."""
        unpacker = zlib.decompressobj(GZIP_WBITS)
        held: Optional[List[bytes]] = []
        size = lines = 0
        bookmarked = self._made
        data = b""
        while not unpacker.eof:
            data = data or self.file.read(self.position, _PACKED_CHUNK_BYTES)
            try:
                text = unpacker.decompress(data, CHUNK_BYTES)
            except zlib.error as error:
                if held and lines > 1 and "data check" not in str(error):
                    yield from self._release(start, self._before_the_tear(start, held))
                return False
            if not data and not text and not unpacker.eof:
                yield from self._release(start, self._before_the_tear(start, held or []))
                return False
            rest = unpacker.unused_data if unpacker.eof else unpacker.unconsumed_tail
            self.position += len(data) - len(rest)
            data = rest
            if held is None:
                self._made += len(text)
                if self._made - bookmarked > self._bookmark_bytes() and not unpacker.eof:
                    bookmarked = self._made
                    self._bookmarks[len(self._text_offsets)] = unpacker.copy()
                    self._mark(self.position)
                yield text
                continue
            held.append(text)
            size += len(text)
            if lines < 2 and b"\n" in text:
                lines += 1 + (text.find(b"\n") != text.rfind(b"\n"))
            if unpacker.eof or size > (_HELD_BYTES if lines > 1 else _LONGEST_HELD_BYTES):
                yield from self._release(start, held)
                held = None
            else:
                yield b""
        return True

    def _before_the_tear(self, start: int, held: List[bytes]) -> List[bytes]:
        """A torn member swallows the later ones, whose bytes may decompress to valid JSON."""
        packed = self.file.read(start, self.position - start) if held else b""
        tear = packed.find(GZIP_MAGIC, 1)
        return held if tear < 0 else [zlib.decompressobj(GZIP_WBITS).decompress(packed[:tear])]

    def _release(self, start: int, held: List[bytes]) -> Iterator[bytes]:
        if any(held):
            self._mark(start)
        for text in held:
            self._made += len(text)
            yield text

    def _mark(self, file_offset: int) -> None:
        self._file_offsets.append(file_offset)  # first, as a reader goes by the other
        self._text_offsets.append(self._made)

    def _bookmark_bytes(self) -> int:
        return _BOOKMARK_BYTES << (len(self._bookmarks) // 100)

    def _find_member(self) -> Iterator[bytes]:
        while True:
            window = self.file.read(self.position, _PACKED_CHUNK_BYTES * 4, len(GZIP_MAGIC))
            found = window.find(GZIP_MAGIC)
            if found >= 0 or len(window) < len(GZIP_MAGIC):
                self.position += len(window) if found < 0 else found
                yield b""
                return
            self.position += len(window) - len(GZIP_MAGIC) + 1
            yield b""

    def _read_member(self, point: int, skip: int, count: int) -> bytes:
        bookmark = self._bookmarks.get(point)
        unpacker = bookmark.copy() if bookmark else zlib.decompressobj(GZIP_WBITS)
        position, data = self._file_offsets[point], b""
        pieces = []
        while count > 0 and not unpacker.eof:
            if not data:
                data = self.file.read(position, _PACKED_CHUNK_BYTES)
                position += len(data)
            try:
                text = unpacker.decompress(data, min(skip, CHUNK_BYTES) or count)
            except zlib.error:
                break
            if not data and not text:
                break
            data = unpacker.unconsumed_tail
            if skip:
                skip -= len(text)
            else:
                pieces.append(text)
                count -= len(text)
        return b"".join(pieces)


def open_stream(file: File, start: int = 0) -> Plain:
    """By the content, whatever the name."""
    is_gzip = file.read(0, 2, 2) == GZIP_MAGIC[:2]
    return Gzip(file, start) if is_gzip else Plain(file, start)
