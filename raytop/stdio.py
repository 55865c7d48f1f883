"""Standard output and error, whatever the locale, and whoever has closed them."""

import contextlib
import io
import locale
import os
import select
import traceback
from typing import Callable, Dict, Iterable, List, Optional, Sequence

from raytop import text
from raytop.errors import Problem

diverted: Dict[int, Callable[[bytes], None]] = {}  # what takes a descriptor's text in its place


def speaks_utf8() -> bool:
    """By the user's locale. Python 3.7 and later replace a C locale before we can see it."""
    with contextlib.suppress(locale.Error):
        locale.setlocale(locale.LC_CTYPE, "")
    if locale.nl_langinfo(locale.CODESET).upper() not in ("UTF-8", "UTF8"):
        return False
    current = os.environ.get("LC_CTYPE", "")
    if os.environ.get("LC_ALL") or current not in ("C.UTF-8", "C.utf8", "UTF-8"):
        return True
    try:
        with open("/proc/self/environ", "rb") as original:
            return f"LC_CTYPE={current}".encode() in original.read().split(b"\0")
    except OSError:
        return True


def wait_until_ready(
    descriptors: Sequence[int], seconds: Optional[float], writing: bool = False
) -> List[int]:
    """The descriptors that are ready within that time."""
    # select() fails from descriptor 1,024 on, and on macOS poll() fails on a terminal.
    if max(descriptors) < 1024:
        reading, written = ([], descriptors) if writing else (descriptors, [])
        return list(select.select(reading, written, [], seconds)[writing])
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLOUT if writing else select.POLLIN)
    return [each for each, _ in poll.poll(None if seconds is None else seconds * 1000)]


def write(descriptor: int, data: bytes) -> None:
    """All of it, unbuffered, so that a snapshot is in the log once this returns."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            wait_until_ready([descriptor], None, writing=True)


def _send(descriptor: int, data: bytes) -> None:
    if descriptor in diverted:
        diverted[descriptor](data)
    else:
        write(descriptor, data)


def output(words: str) -> None:
    output_pieces([words])


def output_pieces(pieces: Iterable[str]) -> None:
    """In one write, once all are made. Raises BrokenPipeError when the reader has left."""
    whole = io.BytesIO()  # a join would hold a large snapshot twice
    whole.writelines(piece.encode("utf-8", "replace") for piece in pieces)
    try:
        _send(1, whole.getvalue())
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Problem(f"cannot write the output: {error.strerror}") from None


def complain(message: str) -> None:
    said = "\n".join(text.clean_lines(f"raytop: {message}")) + "\n"
    with contextlib.suppress(OSError):
        _send(2, said.encode("utf-8" if speaks_utf8() else "ascii", "backslashreplace"))


def traceback_text() -> str:
    return traceback.format_exc()


def print_traceback() -> None:
    complain(traceback_text())


def fill_closed_descriptors() -> None:
    """Else the first socket or recording to be opened would become standard output."""
    for descriptor in (0, 1, 2):
        try:
            os.fstat(descriptor)
        except OSError:
            os.open(os.devnull, os.O_RDWR)
