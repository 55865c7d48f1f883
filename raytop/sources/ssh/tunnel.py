"""A dashboard reached through the system's ssh. Our end is a socket in a private folder."""

import contextlib
import math
import os
import shutil
import socket
import tempfile
import threading
import time
from typing import Dict, List, Optional, Sequence

from raytop.errors import Problem, UsageError
from raytop.model import Cluster, Sources
from raytop.polling import schedule
from raytop.polling.poller import NOTHING, Feed, OnDemand, Poller, State
from raytop.sources.http import address
from raytop.sources.ssh import command as ssh
from raytop.sources.ssh.children import Child, Cleanup
from raytop.stdio import wait_until_ready
from raytop.text import clean

REPORT = "@raytop-tunnel"
_ASK_EVERY_S = 2.0
_GIVE_UP_S = 45.0
_COMPLAINT_LASTS_S = 5.0
_LONGEST_SOCKET_PATH = 100

_FORWARDING = (
    "ClearAllForwardings=no",
    "ExitOnForwardFailure=no",  # the user's own forwards may be taken; we look for our socket
    "LogLevel=INFO",  # a quieter level hides why the far end refused
)

# Removes the folder $0 once its input closes. An open master would keep the forward $2 to the
# host $1, so it is told to cancel it.
_JANITOR = """
read _
rm -rf -- "$0"
[ -n "$1" ] || exit
master=$(ssh -G -- "$1" | sed -n 's/^controlpath //p')
[ -S "$master" ] && ssh -F /dev/null -S "$master" -O cancel -L "$2" -- "$1"
"""


def report_command(port: int) -> str:
    """Prints REPORT, the user's id there, and the user id of each listener on `port`."""
    owners = f'NR > 1 && $4 != "0A" {{ exit }} $2 ~ /:{port:04X}$/ {{ print $8 }}'
    tables = f"for table in /proc/net/tcp /proc/net/tcp6; do awk '{owners}' $table; done"
    return f"echo {REPORT} $(id -u) $([ -e /proc/net/tcp ] || echo 0; {tables} 2>/dev/null)"


def _private_folder() -> str:
    """Makes a folder for the socket. Its path must be short, and free of ssh's own syntax."""
    room = _LONGEST_SOCKET_PATH - len("/raytop-12345678/socket")
    for parent in (os.environ.get("XDG_RUNTIME_DIR"), os.environ.get("TMPDIR"), "/tmp", "/dev/shm"):
        if parent and parent.startswith("/") and not set(parent) & set(":%$[]\\ "):
            with contextlib.suppress(OSError):
                if len(os.fsencode(parent)) <= room:
                    return tempfile.mkdtemp(prefix="raytop-", dir=parent)
    raise Problem("cannot make a private folder for the tunnel: point TMPDIR at a short path")


class Tunnel(Feed):
    """A forward to `host:port` as `via` sees it.

    All methods but `tick` are safe from any thread. Only `open` and `foreign_listener` wait.
    """

    _note: Optional[str] = None

    def __init__(self, via: str, host: str, port: int) -> None:
        self.via, self.host, self.port = via, host, port
        ssh.command(via)  # refuses a bad name before anything is made
        if not address.is_host(host):
            raise UsageError(f"'{clean(host)}' is not a host name")
        self.folder = _private_folder()
        self.socket_path = os.path.join(self.folder, "socket")
        self._forward = f"{self.socket_path}:{address.bracket(host)}:{port}"
        self._lock = threading.RLock()
        self._child: Optional[Child] = None
        self._last_child: Optional[Child] = None  # stopped, and perhaps not yet ended
        self._up = self._closed = self._no_shell = False
        self._shell_in_doubt = True
        self._error: Optional[str] = None
        self._owners: Optional[List[int]] = None  # the user's id, then the listeners'
        self._started = self._asked = self._complained = -math.inf
        self._schedule = schedule.Schedule()
        self._failed = False  # a loss that `tick`, which has the clock, has yet to schedule
        self._janitor: Optional[Cleanup] = None
        with contextlib.suppress(OSError):
            words = self._janitor_words()
            self._janitor = Cleanup(["/bin/sh", "-c", _JANITOR, self.folder, *words])

    @property
    def label(self) -> str:
        return f"ssh to {self.via}"

    def open(self, timeout_s: float) -> None:
        give_up = time.monotonic() + timeout_s
        while True:
            with self._lock:
                if self._child is None and not self._failed:
                    self._start()
                self._listen()
                if self._up:
                    return
                if self._failed:
                    raise Problem(self._error)
                child = self._child
            if time.monotonic() >= give_up:
                raise Problem(f"{self.label}: no answer in {timeout_s:.2g} s")
            if child is None:
                time.sleep(0.005)
            else:
                with contextlib.suppress(OSError):
                    wait_until_ready([child.stdout], 0.02)

    def failure(self) -> Optional[str]:
        with self._lock:
            self._listen()
            if not self._up:
                return self._error or f"{self.label} is not open"
            if self._owners and len(self._owners) == 1 and address.is_loopback(self.host):
                return f"nothing listens on port {self.port} of {self.via}"
            if time.monotonic() - self._complained < _COMPLAINT_LASTS_S:
                return f"{self.label}: {self._said[-1].partition('open failed: ')[2]}"
            return None

    def foreign_listener(self) -> Optional[str]:
        """Who listens at the far end, unless it is the user or root: anyone there may listen."""
        if not address.is_loopback(self.host):
            return None
        owners = self._ask_now()
        if owners is None or len(owners) == 1:
            return f"a listener on {self.via} whose owner raytop cannot see"
        foreign_uids = set(owners) - {0, owners[0]}
        return f"a listener of another user (uid {min(foreign_uids)})" if foreign_uids else None

    def tick(self, poller: Poller, on_demand: OnDemand) -> None:
        with self._lock:
            self._listen()
            now = time.monotonic()
            if self._child is None:
                self._retry(poller.clock.steady())
            elif not self._up and now - self._started > _GIVE_UP_S:
                self._lose(f"no answer in {_GIVE_UP_S:g} s")
            elif self._owners and now - self._asked >= _ASK_EVERY_S:
                self._asked = now
                self._child.send(b"\n")
            if self._up:
                self._schedule.succeeded(poller.clock.steady())
                poller.publish(Sources.TUNNEL, None)
            else:
                poller.fail(Sources.TUNNEL, self._error or f"{self.label} is not open")

    def step(self, cluster: Cluster, state: State, now: float) -> Cluster:
        source = state.get(Sources.TUNNEL, NOTHING).source(Sources.TUNNEL, now, self._note)
        return cluster._replace(sources=(*cluster.sources, source))

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._lose("closed")
            shutil.rmtree(self.folder, ignore_errors=True)
            if self._janitor:
                self._janitor.close()

    @property
    def _said(self) -> Sequence[str]:
        child = self._child or self._last_child
        return child.said if child else ()

    def _ask_now(self) -> Optional[List[int]]:
        """Asks for a new report, since the listener may have changed. Else gives the last."""
        give_up = time.monotonic() + _ASK_EVERY_S
        with self._lock:
            self._listen()
            last = self._owners
            if last and self._child:
                self._child.send(b"\n")
        while last and self._owners is last and time.monotonic() < give_up:
            time.sleep(0.005)
            with self._lock:
                self._listen()
        return self._owners

    def _command(self) -> List[str]:
        extra = ["-L", self._forward, *ssh.as_flags(_FORWARDING)]
        if self._no_shell:
            return ssh.command(self.via, extra=[*extra, "-N"])
        return ssh.command(self.via, "exec /bin/sh -s raytop-tunnel", extra=extra)

    def _environment(self) -> Dict[str, str]:
        return ssh.environment()

    def _script(self) -> str:
        """The far end's loop, in one line: the shell must read all of it before our requests."""
        return f"while {report_command(self.port)}; read _; do :; done; exit\n"

    def _janitor_words(self) -> List[str]:
        return [self.via, self._forward]

    def _backoff(self) -> schedule.Backoff:
        return ssh.backoff(self._said)

    def _retry(self, now: float) -> None:
        if self._failed:
            self._failed = False
            self._schedule.failed(now, backoff=self._backoff())
        if now >= self._schedule.not_before:
            self._start()

    def _start(self) -> None:
        # Until the last ssh has ended, its socket still looks alive.
        if self._closed or (self._last_child and not self._last_child.collected):
            return
        self._last_child, self._complained = None, -math.inf
        self._started = self._asked = time.monotonic()
        self._remove_dead_socket()
        try:
            self._child = Child(self._command(), self._environment())
        except Problem as problem:
            self._lose(str(problem))
        else:
            self._child.send(self._script().encode())

    def _remove_dead_socket(self) -> None:
        """Keeps a live one, which is the forward that a master still holds for us."""
        with socket.socket(socket.AF_UNIX) as trial, contextlib.suppress(OSError):
            trial.setblocking(False)
            try:
                trial.connect(self.socket_path)
            except ConnectionRefusedError:
                os.unlink(self.socket_path)

    def _listen(self) -> None:
        """Takes in what the child has written, without waiting."""
        child = self._child
        if child is None:
            return
        heard, said = child.read(child.stdout), child.read(child.stderr)
        if self._no_shell and said is not None:
            heard = []  # ssh -N closes its output at once, and lives on
        for line in said or ():
            self._complain(line)
        for line in heard or ():
            self._hear(line)
        bound = os.path.exists(self.socket_path)
        if heard is None and bound and self._shell_in_doubt:
            # We got in but no shell answered, so this account may forward and no more.
            self._lose("it has no shell for us")
            self._no_shell, self._shell_in_doubt, self._failed = True, False, False
        elif heard is None:
            self._lose(ssh.why_ended(child.said, self._up))
        elif not self._up and (self._owners or self._no_shell) and bound:
            self._up, self._shell_in_doubt = True, False
            child.said.clear()
        elif self._owners and not bound:
            self._lose(ssh.cause(self._said) or f"{self.socket_path} is gone")

    def _hear(self, line: str) -> None:
        mark, *numbers = line.split() or [""]
        if mark == REPORT and numbers and all(number.isdecimal() for number in numbers):
            self._owners = [int(number) for number in numbers]
        elif not self._up:
            self._complain(line)  # a shell such as nologin says here why it refuses

    def _complain(self, line: str) -> None:
        if "open failed: " in line:
            self._complained = time.monotonic()
        elif time.monotonic() - self._complained < _COMPLAINT_LASTS_S:
            return
        if self._child:
            self._child.complain(line)

    def _lose(self, reason: str) -> None:
        if self._child is not None:
            self._child.stop()
            self._last_child = self._child
        self._child, self._owners, self._up, self._failed = None, None, False, True
        self._error = f"{self.label}: {reason}"
