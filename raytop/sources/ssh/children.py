"""Child processes whose pipes never block, and which do not outlive us."""

import contextlib
import os
import resource
import signal
import subprocess
from typing import IO, Dict, List, Optional, Sequence

_LONGEST_LINE = 1 << 16
_MOST_UNSENT = 1 << 16

# Keeps a set of process groups, and kills them when its input ends: when we die, however we do.
_REAPER = """
$1 == "+" { groups[$2] = 1 }
$1 == "-" { delete groups[$2] }
END { for (group in groups) all = all " -" group; if (all != "") system("kill -s TERM --" all) }
"""


class Reaper:
    """A connected ssh ends with its input. One that is still connecting needs this."""

    def __init__(self) -> None:
        self._process: Optional[subprocess.Popen[bytes]] = None
        with contextlib.suppress(OSError):
            self._process = subprocess.Popen(
                ["awk", _REAPER],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def tell(self, sign: str, group: int) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(OSError, ValueError):
                self._process.stdin.write(f"{sign} {group}\n".encode())

    def close(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(0.2)


class Child:
    """In a session of its own: it has no terminal to prompt on, and Ctrl-C is ours to handle."""

    def __init__(self, argv: Sequence[str], env: Dict[str, str], reaper: Reaper) -> None:
        pipe = subprocess.PIPE
        self._process = process = subprocess.Popen(
            argv, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True
        )
        self._reaper = reaper
        reaper.tell("+", process.pid)
        self._pipes: List[IO[bytes]] = [
            each for each in (process.stdin, process.stdout, process.stderr) if each
        ]
        self.stdin, self.stdout, self.stderr = (each.fileno() for each in self._pipes)
        for each in self._pipes:
            os.set_blocking(each.fileno(), False)
        self.unsent = b""
        self._partial = {self.stdout: b"", self.stderr: b""}

    def send(self, data: bytes = b"") -> None:
        """What the pipe does not take now stays in `unsent`."""
        if len(self.unsent) < _MOST_UNSENT:
            self.unsent += data
        try:
            self.unsent = self.unsent[os.write(self.stdin, self.unsent) :]
        except BlockingIOError:
            pass
        except OSError:  # it has gone, which its output is about to show
            self.unsent = b""

    def read(self, descriptor: int) -> Optional[List[str]]:
        """The whole lines that have come, or None at the end."""
        try:
            data = os.read(descriptor, 1 << 16)
        except BlockingIOError:
            return []
        if not data and not self._partial[descriptor]:
            return None
        lines, newline, rest = (self._partial[descriptor] + (data or b"\n")).rpartition(b"\n")
        self._partial[descriptor] = rest[:_LONGEST_LINE]
        return lines.decode("utf-8", "replace").split("\n") if newline else []

    def stop(self) -> None:
        """TERM, not KILL, so that srun can end its step. The probe ends with its input."""
        self._signal(signal.SIGTERM)
        for each in self._pipes:
            each.close()

    def collected(self, force: bool) -> bool:
        """After `stop`: whether it has ended. Until it has, its pid cannot be someone else's."""
        if force:
            self._signal(signal.SIGKILL)
        if self._process.poll() is None:
            return False
        self._reaper.tell("-", self._process.pid)
        return True

    def _signal(self, number: int) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, number)


def allow_open_files(wanted: int) -> None:
    """The usual soft limit of 1,024 would stop at about 330 hosts."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard)
            )
