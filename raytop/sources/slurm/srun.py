"""Job steps in place of ssh. A job may have only so many steps, so each is long-lived."""

import binascii
import contextlib
import itertools
import selectors
import shlex
import socket
import threading
from typing import Dict, List, Optional, Sequence

from raytop.errors import Problem
from raytop.model import MIB
from raytop.polling import schedule
from raytop.sources.hosts.channels import Channel
from raytop.sources.hosts.probe_script import COMMAND
from raytop.sources.slurm import squeue
from raytop.sources.ssh.tunnel import Tunnel, report_command

_PIECE_BYTES = 3000  # a request at most; its line stays under PIPE_BUF
_MOST_UNREAD = 256 * MIB
_ONLY_ON = 'case ",$0," in *,"$SLURMD_NODENAME",*) exec "$@";; esac'

# The relay's far end, for Python 2.7 or 3. `N +` opens connection N, `N BASE64` carries its data,
# `N ` closes it, and an empty line asks who listens.
_FAR_END = """
import binascii, os, select, socket, subprocess, sys
host, port, report = sys.argv[1], int(sys.argv[2]), sys.argv[3]
out = getattr(sys.stdout, "buffer", sys.stdout)
links, unread = {}, b"\\n"
def send(name, data):
    out.write(b"@ " + name + b" " + binascii.b2a_base64(data))
    out.flush()
    if not data and name in links:
        links.pop(name).close()
while True:
    lines = unread.split(b"\\n")
    unread = lines.pop()
    for line in lines:
        if not line:
            subprocess.call(report, shell=True)
            continue
        name, _, data = line.partition(b" ")
        try:
            if data == b"+":
                links[name] = socket.create_connection((host, port), 10)
            elif data and name in links:
                links[name].sendall(binascii.a2b_base64(data))
            elif name in links:
                links.pop(name).close()
        except socket.error as error:
            sys.stderr.write("open failed: %s\\n" % error)
            sys.stderr.flush()
            send(name, b"")
    ready = select.select([0] + list(links.values()), [], [])[0]
    for name, link in list(links.items()):
        if link in ready:
            try:
                data = link.recv(30000)
            except socket.error:
                data = b""
            send(name, data)
    if 0 in ready:
        data = os.read(0, 65536)
        if not data:
            break
        unread += data
"""


def step_command(job: squeue.SlurmJob, *rest: str, only: Optional[str] = None) -> List[str]:
    """One task a node, beside the job's own. No task's end takes down the others."""
    count = 1 if only else len(job.hosts)
    return [
        *("srun", f"--jobid={job.number}", "--overlap", "--job-name=raytop", "--quiet"),
        *(f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1"),
        *([f"--nodelist={only}"] if only else []),
        *("--mpi=none", "--chdir=/", "--no-kill", "--kill-on-bad-exit=0", "--wait=0", *rest),
    ]


def probe_channel(site: squeue.Site, job: squeue.SlurmJob, hosts: Sequence[str]) -> Channel:
    """The step spans the job: Slurm refuses one on fewer nodes the job's `--gpus=TOTAL`."""
    guard = ("/bin/sh", "-c", _ONLY_ON, ",".join(hosts)) if len(hosts) < len(job.hosts) else ()
    command = site.command(step_command(job, "--label", *guard, *COMMAND))
    return Channel(command, hosts, env=squeue.environment())


class _Client:
    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self.unread = bytearray()
        self.ended = False  # at the far end


class Relay(Tunnel):
    """A tunnel whose connections all travel over the input and output of one step on `via`."""

    _note = "ssh cannot reach the dashboard, so a step of the job relays it"

    def __init__(self, site: squeue.Site, job: squeue.SlurmJob, via: str, host: str, port: int):
        self._site, self._job = site, job
        self._clients: Dict[int, _Client] = {}
        self._numbers = itertools.count(1)
        self._door = socket.socket(socket.AF_UNIX)
        self._thread = threading.Thread(target=self._serve, name="raytop-relay", daemon=True)
        super().__init__(via, host, port)
        self._shell_in_doubt = False

    @property
    def label(self) -> str:
        return f"srun on {self.via}"

    def open(self, timeout_s: float) -> None:
        try:
            self._door.bind(self.socket_path)
            self._door.listen(32)
            self._door.setblocking(False)
            super().open(timeout_s)
            self._thread.start()
        except (OSError, RuntimeError) as error:
            raise Problem(f"{self.label}: {error}") from None

    def close(self) -> None:
        with self._lock:
            super().close()
            self._door.close()

    def _command(self) -> List[str]:
        words = ("--gres=none", "/bin/sh", "-s", "raytop-relay")
        return self._site.command(step_command(self._job, *words, only=self.via))

    def _environment(self) -> Dict[str, str]:
        return squeue.environment()

    def _script(self) -> str:
        words = (_FAR_END, self.host, str(self.port), report_command(self.port))
        return (
            "{ for python in python3 /usr/libexec/platform-python python; do "
            f"command -v $python >/dev/null && exec $python -Sc {' '.join(map(shlex.quote, words))}"
            "; done; echo 'the node has no Python for a relay'; exit; }\n"
        )

    def _janitor_words(self) -> List[str]:
        return []

    def _backoff(self) -> schedule.Backoff:
        return schedule.JOB_STEP

    def _remove_dead_socket(self) -> None:
        """The socket is ours, and stays."""

    def _listen(self) -> None:
        """Once our thread runs it alone reads, or it might sleep on with a reply to pass on."""
        if not self._thread.is_alive() or threading.current_thread() is self._thread:
            super()._listen()

    def _hear(self, line: str) -> None:
        if not line.startswith("@ "):
            super()._hear(line)
            return
        number, _, encoded = line[2:].partition(" ")
        with contextlib.suppress(KeyError, ValueError):
            client = self._clients[int(number)]
            client.unread += binascii.a2b_base64(encoded)
            client.ended = not encoded
            if len(client.unread) > _MOST_UNREAD:
                self._hang_up(int(number))

    def _lose(self, reason: str) -> None:
        super()._lose(reason)
        for number in list(self._clients):
            self._hang_up(number)

    def _serve(self) -> None:
        while not self._closed:
            with selectors.PollSelector() as selector:
                with self._lock:
                    if self._closed:
                        return
                    self._listen()
                    self._admit()
                    for number in list(self._clients):
                        self._carry(number)
                    self._watch(selector)
                selector.select(1.0)

    def _watch(self, selector: selectors.BaseSelector) -> None:
        selector.register(self._door, selectors.EVENT_READ)
        if self._child:
            selector.register(self._child.stdout, selectors.EVENT_READ)
            if self._child.unsent:
                self._child.send()
        for client in self._clients.values():
            writing = selectors.EVENT_WRITE if client.unread else 0
            selector.register(client.socket, selectors.EVENT_READ | writing)

    def _admit(self) -> None:
        with contextlib.suppress(OSError):
            connected = self._door.accept()[0]
            if self._up and self._child:
                connected.setblocking(False)
                number = next(self._numbers)
                self._clients[number] = _Client(connected)
                self._child.send(f"{number} +\n".encode())
            else:
                connected.close()

    def _carry(self, number: int) -> None:
        client = self._clients[number]
        request: Optional[bytes] = None
        try:
            with contextlib.suppress(BlockingIOError):
                if client.unread:
                    del client.unread[: client.socket.send(client.unread)]
            with contextlib.suppress(BlockingIOError):
                request = client.socket.recv(_PIECE_BYTES)
        except OSError:
            request = b""
        if request:
            self._send(number, request)
        elif request == b"" or (client.ended and not client.unread):
            self._hang_up(number)

    def _send(self, number: int, data: bytes) -> None:
        if self._child:
            self._child.send(f"{number} ".encode() + binascii.b2a_base64(data))

    def _hang_up(self, number: int) -> None:
        self._clients.pop(number).socket.close()
        self._send(number, b"")
