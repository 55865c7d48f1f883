"""Runs, watches and ends child processes. Their pipes never block, and none outlives raytop."""

import collections
import contextlib
import functools
import math
import os
import resource
import signal
import subprocess
import threading
import time
from typing import IO, Deque, Dict, List, NamedTuple, Optional, Sequence

from raytop.errors import Problem
from raytop.text import clean

_LONGEST_LINE = 1 << 16
_MOST_UNSENT = 1 << 16
_KILL_AFTER_S = 2.0
_SHORT_WAIT_S = 0.3

# Keeps a set of process groups, and ends them when its input closes, as it does when raytop dies.
# A connected ssh ends with its own input; one that is still connecting needs this.
_REAPER = """
$1 == "+" { groups[$2] = 1 }
$1 == "-" { delete groups[$2] }
END { for (group in groups) all = all " -" group; if (all != "") system("kill -s TERM --" all) }
"""

_lock = threading.RLock()
_stopped: Dict["subprocess.Popen[bytes]", float] = {}  # not yet collected -> when to kill it


class Cleanup:
    """A process that does its work once its input closes: at `close`, or when raytop dies."""

    def __init__(self, argv: Sequence[str]) -> None:
        self._process = subprocess.Popen(
            argv,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def write(self, line: str) -> None:
        if self._process.stdin:
            self._process.stdin.write(f"{line}\n".encode())

    def close(self) -> None:
        if self._process.stdin:
            self._process.stdin.close()
        with _lock:
            _stopped[self._process] = math.inf


class Child:
    """A process in a session of its own: it has no terminal to prompt on, and gets no Ctrl-C."""

    def __init__(self, argv: Sequence[str], env: Dict[str, str]) -> None:
        pipe = subprocess.PIPE
        try:
            self._process = process = subprocess.Popen(
                argv, 0, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True
            )
        except OSError as error:
            raise Problem(f"cannot run {argv[0]}: {os.strerror(error.errno or 0)}") from None
        _tell_reaper(f"+ {process.pid}")
        self._pipes: List[IO[bytes]] = [
            each for each in (process.stdin, process.stdout, process.stderr) if each
        ]
        self.stdin, self.stdout, self.stderr = (each.fileno() for each in self._pipes)
        for each in self._pipes:
            os.set_blocking(each.fileno(), False)
        self.unsent = b""
        self.said: Deque[str] = collections.deque(maxlen=30)  # its latest complaints
        self._partial = {self.stdout: b"", self.stderr: b""}

    def send(self, data: bytes = b"") -> None:
        """Writes to its input. What the pipe does not take now stays in `unsent`."""
        if len(self.unsent) < _MOST_UNSENT:
            self.unsent += data
        try:
            self.unsent = self.unsent[os.write(self.stdin, self.unsent) :]
        except BlockingIOError:
            pass
        except OSError:  # it has ended, which its output is about to show
            self.unsent = b""

    def read(self, descriptor: int) -> Optional[List[str]]:
        """The complete lines that have come, or None at the end."""
        try:
            data = os.read(descriptor, 1 << 16)
        except BlockingIOError:
            return []
        if not data and not self._partial[descriptor]:
            return None
        lines, newline, rest = (self._partial[descriptor] + (data or b"\n")).rpartition(b"\n")
        self._partial[descriptor] = rest[:_LONGEST_LINE]
        return lines.decode("utf-8", "replace").split("\n") if newline else []

    def complain(self, line: str) -> None:
        """Keeps a line that may explain a failure."""
        self.said.extend(_complaints([line]))

    def communicate(self, script: str, timeout_s: float) -> "Answer":
        """Sends all of its input, and waits for its end."""
        streams = self._process.communicate(script.encode(), timeout_s)
        lines, said = (stream.decode("utf-8", "replace").split("\n") for stream in streams)
        return Answer(self._process.returncode, lines, _complaints(said))

    def stop(self, kill_after_s: float = _KILL_AFTER_S) -> None:
        """Asks it to end, without waiting. TERM comes first, so that srun can end its step."""
        _signal(self._process, signal.SIGTERM)
        for each in self._pipes:
            each.close()
        with _lock:
            _stopped[self._process] = time.monotonic() + kill_after_s

    @property
    def collected(self) -> bool:
        """After `stop`, whether it has ended."""
        collect()
        return self._process.returncode is not None

    def wait(self, seconds: float = _SHORT_WAIT_S) -> None:
        """After `stop`, waits for its end. Not for the main thread while the screen is up."""
        give_up = time.monotonic() + seconds
        while not self.collected and time.monotonic() < give_up:
            time.sleep(0.005)


class Answer(NamedTuple):
    status: int
    lines: List[str]  # of its output
    said: List[str]  # its errors, cleaned

    def marked(self, mark: str) -> List[str]:
        """The rest of each line that opens with `mark`. Login scripts print other lines."""
        return [line[len(mark) :] for line in self.lines if line.startswith(mark)]


def run(
    argv: Sequence[str], script: str, timeout_s: float, what: str, env: Dict[str, str]
) -> Answer:
    """Feeds `script` to a command and waits. At the time-out, all that it started is ended."""
    child = Child(argv, env)
    try:
        return child.communicate(script, max(timeout_s, 0.1))
    except subprocess.TimeoutExpired:
        raise Problem(f"{what} gave no answer in {timeout_s:.2g} s") from None
    finally:
        child.stop(_SHORT_WAIT_S)
        child.wait(2 * _SHORT_WAIT_S)


def collect() -> bool:
    """Collects the stopped children that have ended, and kills the late. True if any remain."""
    with _lock:
        for process, kill_at in list(_stopped.items()):
            if time.monotonic() >= kill_at:
                _signal(process, signal.SIGKILL)
            if process.poll() is not None:
                del _stopped[process]
                _tell_reaper(f"- {process.pid}")
        return bool(_stopped)


def allow_open_files(wanted: int) -> None:
    """Raises the soft limit. The usual one of 1,024 would stop at about 330 hosts."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard)
            )


def _complaints(lines: List[str]) -> List[str]:
    cleaned = (clean(line[:2000]).strip()[:300] for line in lines)
    return [line for line in cleaned if line]


def _signal(process: "subprocess.Popen[bytes]", number: int) -> None:
    # Once it is collected, its pid may be another process's.
    with _lock, contextlib.suppress(OSError):
        if process.returncode is None:
            os.killpg(process.pid, number)


@functools.lru_cache(maxsize=None)
def _reaper() -> Cleanup:
    return Cleanup(["awk", _REAPER])


def _tell_reaper(line: str) -> None:
    with _lock, contextlib.suppress(OSError):
        _reaper().write(line)
