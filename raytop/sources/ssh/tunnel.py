"""A dashboard reached through the system's ssh. Our end is a socket in a private folder."""

import collections
import contextlib
import math
import os
import socket
import threading
import time
from typing import Deque, Dict, List, Optional

from raytop.errors import Problem, UsageError
from raytop.model import Cluster, Sources
from raytop.polling import schedule
from raytop.polling.poller import NOTHING, Feed, OnDemand, Poller, State
from raytop.sources.http import address
from raytop.sources.ssh import command as ssh
from raytop.sources.ssh.children import Child, Reaper
from raytop.sources.ssh.tunnel_parts import Janitor, private_folder, ssh_command
from raytop.stdio import wait_until_ready
from raytop.text import clean

REPORT = "@raytop-tunnel"
_ASK_EVERY_S = 2.0
_GIVE_UP_S = 45.0
_COMPLAINT_LASTS_S = 5.0

_FORWARDING = (
    "ClearAllForwardings=no",
    "ExitOnForwardFailure=no",  # the user's own forwards may be taken; we look for our socket
    "LogLevel=INFO",  # a quieter level hides why the far end refused
)


def report_command(port: int) -> str:
    """Prints REPORT, the user's id there, and the user id of each listener on `port`."""
    owners = f'NR > 1 && $4 != "0A" {{ exit }} $2 ~ /:{port:04X}$/ {{ print $8 }}'
    tables = f"for table in /proc/net/tcp /proc/net/tcp6; do awk '{owners}' $table; done"
    return f"echo {REPORT} $(id -u) $([ -e /proc/net/tcp ] || echo 0; {tables} 2>/dev/null)"


class Tunnel(Feed):
    """To `host:port` as `via` sees it. All methods but `tick` are safe from any thread."""

    _note: Optional[str] = None

    def __init__(self, via: str, host: str, port: int) -> None:
        self.via, self.host, self.port = via, host, port
        ssh_command(via)
        if not address.is_host(host):
            raise UsageError(f"'{clean(host)}' is not a host name")
        self.folder = private_folder()
        self.socket_path = os.path.join(self.folder, "socket")
        self._forward = f"{self.socket_path}:{address.bracket(host)}:{port}"
        self._lock = threading.RLock()
        self._child: Optional[Child] = None
        self._stopped: List[Child] = []
        self._said: Deque[str] = collections.deque(maxlen=30)
        self._up = self._closed = self._no_shell = False
        self._shell_in_doubt = True
        self._error: Optional[str] = None
        self._owners: Optional[List[int]] = None  # the user's id, then the listeners'
        self._started = self._asked = self._complained = -math.inf
        self._failures = 0
        self._retry_at: Optional[float] = None
        self._reaper = Reaper()
        self._janitor = Janitor(self.folder, self._janitor_words())

    @property
    def label(self) -> str:
        return f"ssh to {self.via}"

    def open(self, timeout_s: float) -> None:
        give_up = time.monotonic() + timeout_s
        with self._lock:
            self._start()
        while True:
            with self._lock:
                self._listen()
                child = self._child
                if self._up:
                    return
            if child is None:
                raise Problem(self._error)
            if time.monotonic() >= give_up:
                raise Problem(f"{self.label}: no answer in {timeout_s:.2g} s")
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
        """As `listener.stranger_at`, for the far end: anyone there can listen on its loopback."""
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
            self._collect(force=False)
            self._reaper.close()
            self._janitor.close()

    def _ask_now(self) -> Optional[List[int]]:
        """The listener may have changed since the last report, which serves if no new one comes."""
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
        extra = ["-L", self._forward, *(word for each in _FORWARDING for word in ("-o", each))]
        if self._no_shell:
            return ssh_command(self.via, extra=[*extra, "-N"])
        return ssh_command(self.via, "exec /bin/sh -s raytop-tunnel", extra=extra)

    def _environment(self) -> Dict[str, str]:
        return ssh.environment()

    def _script(self) -> str:
        """One line, so that the shell has read all of it before it reads our requests."""
        return f"while {report_command(self.port)}; read _; do :; done; exit\n"

    def _janitor_words(self) -> List[str]:
        return [self.via, self._forward]

    def _backoff(self) -> schedule.Backoff:
        return schedule.REFUSED_LOGIN if ssh.was_refused(self._said) else schedule.USUAL

    def _retry(self, now: float) -> None:
        if self._retry_at is None:
            self._retry_at = now + self._backoff().after(self._failures)
        if now >= self._retry_at:
            self._start()

    def _start(self) -> None:
        if self._closed:
            return
        self._said.clear()
        self._retry_at, self._complained = None, -math.inf
        self._started = self._asked = time.monotonic()
        self._collect(force=True)  # or the last one's socket would still look alive
        self._remove_dead_socket()
        command = self._command()
        try:
            self._child = Child(command, self._environment(), self._reaper)
        except OSError as error:
            self._lose(f"cannot run {command[0]}: {error.strerror}")
        else:
            self._child.send(self._script().encode())

    def _collect(self, force: bool) -> None:
        give_up = time.monotonic() + 0.3
        while self._stopped and time.monotonic() < give_up:
            self._stopped = [child for child in self._stopped if not child.collected(force)]
            time.sleep(0.002)

    def _remove_dead_socket(self) -> None:
        """A live one is the forward that a master still holds for us."""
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
            self._no_shell, self._shell_in_doubt = True, False
            self._start()
        elif heard is None:
            cause = ssh.cause(self._said)
            lost = "the connection was lost" + (f" ({cause})" if cause else "")
            self._lose(lost if self._up else cause or "it hung up without a word")
        elif not self._up and (self._owners or self._no_shell) and bound:
            self._up, self._shell_in_doubt, self._failures = True, False, 0
            self._said.clear()
        elif self._owners and not bound:
            self._lose(ssh.cause(self._said) or f"{self.socket_path} is gone")

    def _hear(self, line: str) -> None:
        mark, *numbers = line.split() or [""]
        if mark == REPORT and numbers and all(number.isdecimal() for number in numbers):
            self._owners = [int(number) for number in numbers]
        elif not self._up:
            self._complain(line)  # nologin and its kin explain themselves here

    def _complain(self, line: str) -> None:
        line = clean(line[:2000]).strip()[:300]
        if "open failed: " in line:
            self._complained = time.monotonic()
        elif not line or time.monotonic() - self._complained < _COMPLAINT_LASTS_S:
            return
        self._said.append(line)

    def _lose(self, reason: str) -> None:
        if self._child is not None:
            self._child.stop()
            self._stopped.append(self._child)
        self._child, self._owners, self._up = None, None, False
        self._failures += 1
        self._error = f"{self.label}: {reason}"
