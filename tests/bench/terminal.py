"""raytop's live screen on a pty, with the time of every write."""

import fcntl
import os
import re
import select
import struct
import subprocess
import termios
import time
from pathlib import Path

import pyte

from tests.bench.measure import RAYTOP, ROOT, cpu_seconds


class _Screen(pyte.Screen):
    def scroll_up(self, count=1):
        self._scroll(count, self.index, "bottom")

    def scroll_down(self, count=1):
        self._scroll(count, self.reverse_index, "top")

    def _scroll(self, count, step, edge):
        margins = self.margins or pyte.screens.Margins(0, self.lines - 1)
        y, self.cursor.y = self.cursor.y, getattr(margins, edge)
        for _ in range(count or 1):
            step()
        self.cursor.y = y


class _Stream(pyte.ByteStream):
    """curses scrolls with two sequences that pyte lacks."""

    csi = {**pyte.ByteStream.csi, "S": "scroll_up", "T": "scroll_down"}
    events = pyte.ByteStream.events | {"scroll_up", "scroll_down"}


class Terminal:
    def __init__(self, *arguments, columns=200, rows=60):
        self.size = columns, rows
        self.writes = []  # (time, bytes)
        self._pty, theirs = os.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
        env = {
            name: value for name, value in os.environ.items() if name not in ("LINES", "COLUMNS")
        }
        self.started = time.perf_counter()
        self._child = subprocess.Popen(
            [*RAYTOP, *map(str, arguments)],
            cwd=str(ROOT),
            # xterm's entry uses sequences that pyte lacks.
            env={**env, "TERM": "screen-256color", "LC_ALL": "C.UTF-8"},
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            start_new_session=True,
        )
        os.close(theirs)
        self.screen = _Screen(*self.size)
        self._stream, self._shown = _Stream(self.screen), 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._child.kill()
        self._child.wait()
        os.close(self._pty)

    def press(self, keys):
        pressed = time.perf_counter()
        os.write(self._pty, keys.encode())
        return pressed

    def listen(self, seconds):
        """Only reads. Drawing the screen is slow, and is left to `frames`."""
        end = time.perf_counter() + seconds
        while select.select([self._pty], [], [], max(end - time.perf_counter(), 0))[0]:
            try:
                data = os.read(self._pty, 1 << 16)
            except OSError:
                raise RuntimeError("raytop ended:\n" + self.text()) from None
            self.writes.append((time.perf_counter(), data))

    def frames(self):
        """Applies each new write to `screen`, and gives its time."""
        while self._shown < len(self.writes):
            written, data = self.writes[self._shown]
            self._shown += 1
            self._stream.feed(data)
            yield written

    def line(self, row):
        return "".join(self.screen.buffer[row][column].data for column in range(self.size[0]))

    def lines(self):
        return [self.line(row) for row in range(self.size[1])]

    def text(self):
        list(self.frames())
        return "\n".join(self.lines())

    def wait_for(self, pattern, timeout_s=120):
        """The time from the start to the write that put it on the screen."""
        while time.perf_counter() < self.started + timeout_s:
            self.listen(0.1)
            for written in self.frames():
                if re.search(pattern, "\n".join(self.lines())):
                    return written - self.started
        raise RuntimeError(f"{pattern!r} never came:\n{self.text()}")

    def workers_cpu_s(self):
        """Of all threads but the main one, to a clock tick."""
        pid = self._child.pid
        fields = Path(f"/proc/{pid}/task/{pid}/stat").read_text().rpartition(")")[2].split()
        return cpu_seconds(pid) - (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def peak_mib(self):
        status = Path(f"/proc/{self._child.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024
