"""The processes that carry probes, and where each host stands with its own."""

import collections
import math
import os
import random
from typing import Callable, Deque, Dict, List, NamedTuple, Optional, Sequence, Tuple

from raytop.polling import schedule
from raytop.sources.hosts.probe import Probe
from raytop.sources.hosts.probe_script import COMMAND, HELLO, script
from raytop.sources.hosts.roster import Target
from raytop.sources.ssh import command as ssh
from raytop.sources.ssh.children import Child, Reaper
from raytop.text import clean

_BUSY_TRIES = 4


class Channel(NamedTuple):
    """A command that runs `probe_script.COMMAND` on each of `hosts`, and gives each its input.

    When `labelled`, every line of output opens with `N: `. N is a place in `hosts`, unless the
    task's SLURMD_NODENAME is one of `hosts`, which then counts instead.
    """

    argv: Sequence[str]
    hosts: Sequence[str]
    name: str = "srun"
    labelled: bool = True
    env: Optional[Dict[str, str]] = None


# Takes the hosts that ssh failed for, and gives a channel to some of them, or None.
Fallback = Callable[[Sequence[str]], Optional[Channel]]


class Host:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.link: Optional[Link] = None
        self.probe: Optional[Probe] = None
        self.settled = False  # it has been whole, or has failed
        self.retry_at = self.fallback_at = -math.inf
        self.failures = self.fallbacks = 0
        self.ssh_errors: Dict[str, str] = {}  # by the name that was tried
        self.wants_fallback = False
        self._turn = self._busy_tries = 0
        self._own_command = False

    @property
    def name(self) -> str:
        return self.target.names[self._turn % len(self.target.names)]

    @property
    def error(self) -> str:
        if len(set(self.ssh_errors.values())) == 1:
            return next(iter(self.ssh_errors.values()))
        return "; ".join(f"as {name}: {error}" for name, error in self.ssh_errors.items())

    def channel(self) -> Channel:
        if self.target.local:
            return Channel(COMMAND, [self.name], "local", False, dict(os.environ))
        argv = ssh.command(self.name, self._own_command)
        return Channel(argv, [self.name], "ssh", False, ssh.environment())

    def try_again(self, said: Sequence[str], error: str, now: float) -> bool:
        """After ssh did not get in. True if there is something else to try before giving up."""
        if ssh.REMOTE_COMMAND_CLASH in error and not self._own_command:
            self._own_command = True
            return True
        if ssh.was_busy(said) and self._busy_tries < _BUSY_TRIES:
            self._busy_tries += 1
            self.retry_at = now + random.uniform(0.1, 0.3) * self._busy_tries
            return True
        self.ssh_errors[self.name] = error
        self._turn += 1
        return self.name not in self.ssh_errors

    def back_off(self, now: float, refused: bool) -> None:
        self.failures += 1
        backoff = schedule.REFUSED_LOGIN if refused else schedule.USUAL
        self.retry_at = now + backoff.after(self.failures)

    def use_fallback(self, now: float) -> None:
        """Each use may cost one of a Slurm job's limited steps."""
        self.fallbacks += 1
        self.fallback_at = now + schedule.JOB_STEP.after(self.fallbacks)
        self.wants_fallback = False

    def recovered(self, by_ssh: bool) -> None:
        self.settled = True
        if by_ssh:
            self.failures = self._busy_tries = 0
            self.ssh_errors.clear()


class Link:
    """One running channel."""

    def __init__(self, channel: Channel, hosts: List[Host], reaper: Reaper, now: float) -> None:
        self.channel, self.hosts, self.started = channel, hosts, now
        self.child = Child(channel.argv, channel.env or ssh.environment(), reaper)
        self.child.send(script())
        self.said: Deque[str] = collections.deque(maxlen=30)
        self.greeted = self.late = False
        self._by_label: Dict[str, Host] = {}

    def complain(self, line: str) -> None:
        line = clean(line[:2000]).strip()
        if line:
            self.said.append(line[:300])

    def route(self, line: str, patience_s: float) -> Tuple[Optional[Host], str]:
        """Whose line this is, and the line without its label. Banners are nobody's."""
        label = "0"
        if self.channel.labelled:
            label, _, line = line.partition(": ")
            label = label.strip()
        host = self._by_label.get(label)
        if host is None and line.startswith(HELLO):
            host = self._greeter(label, line[len(HELLO) :].strip())
            if host is not None:
                self._by_label[label], self.greeted = host, True
                host.probe = Probe(self.channel.name, patience_s)
                self.said.clear()
        elif host is None:
            self.complain(line)  # nologin and its kin explain themselves here
        return (host if host is not None and host.link is self else None), line

    def _greeter(self, label: str, node_name: str) -> Optional[Host]:
        names = list(self.channel.hosts)
        if self.channel.labelled and node_name in names:
            label = str(names.index(node_name))
        host = dict(zip(map(str, range(len(names))), self.hosts)).get(label)
        return host if host is not None and host.link is self and host.probe is None else None
