"""The processes that carry probes, and the state of each host's connection."""

import os
from typing import Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

from raytop.model import Sources
from raytop.polling.schedule import JOB_STEP, Backoff, Schedule
from raytop.sources.hosts.probe import Probe
from raytop.sources.hosts.probe_script import COMMAND, HELLO, script
from raytop.sources.hosts.roster import Machine
from raytop.sources.ssh import command as ssh
from raytop.sources.ssh.children import Child

# A server past its MaxStartups has room again in a moment.
_BUSY, _BUSY_TRIES = Backoff(0.3, 1.0), 4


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


# Takes the hosts that ssh failed for, and gives channels, each to its own part of them.
Fallback = Callable[[Sequence[str]], Sequence[Channel]]


class Host:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.link: Optional[Link] = None
        self.probe: Optional[Probe] = None
        self.settled = False  # its first sample is complete, or it has failed
        self.schedule = Schedule()
        self.fallback_schedule = Schedule(JOB_STEP)
        self.ssh_errors: Dict[str, str] = {}  # by the name that was tried
        self.wants_fallback = False
        self._busy_schedule = Schedule(_BUSY)
        self._turn = 0

    @property
    def not_before(self) -> float:
        return max(self.schedule.not_before, self._busy_schedule.not_before)

    @property
    def name(self) -> str:
        return self.machine.names[self._turn % len(self.machine.names)]

    @property
    def error(self) -> str:
        if len(set(self.ssh_errors.values())) == 1:
            return next(iter(self.ssh_errors.values()))
        return "; ".join(f"as {name}: {error}" for name, error in self.ssh_errors.items())

    def channel(self) -> Channel:
        if self.machine.local:
            return Channel(COMMAND, [self.name], Sources.LOCAL, False, dict(os.environ))
        argv = ssh.command(self.name, " ".join(("exec", *COMMAND)))
        return Channel(argv, [self.name], Sources.SSH, False, ssh.environment())

    def try_again(self, said: Sequence[str], error: str, now: float) -> bool:
        """After ssh did not get in. True if there is something else to try before giving up."""
        if ssh.was_busy(said) and self._busy_schedule.failures < _BUSY_TRIES:
            self._busy_schedule.failed(now)
            return True
        self.ssh_errors[self.name] = error
        self._turn += 1
        return self.name not in self.ssh_errors

    def use_fallback(self, now: float) -> None:
        """Counts each use as a failure, since it may cost one of a Slurm job's limited steps."""
        self.fallback_schedule.failed(now)
        self.wants_fallback = False

    def recovered(self, by_fallback: bool, now: float) -> None:
        self.settled = True
        if not by_fallback:
            self.schedule.succeeded(now)
            self._busy_schedule.succeeded(now)
            self.ssh_errors.clear()


class Link:
    """One running channel."""

    def __init__(self, channel: Channel, hosts: List[Host], now: float) -> None:
        self.channel, self.hosts, self.started = channel, hosts, now
        self.child = Child(channel.argv, channel.env or ssh.environment())
        self.child.send(script())
        self.greeted = self.late = False
        self._by_label: Dict[str, Host] = {}

    def route(self, line: str, patience_s: float) -> Tuple[Optional[Host], str]:
        """Whose line this is, and the line without its label. A banner has no host."""
        label = "0"
        if self.channel.labelled:
            label, _, line = line.partition(": ")
            label = label.strip()
        host = self._by_label.get(label)
        if host is None and line.startswith(HELLO):
            host = self._host_of(label, line[len(HELLO) :].strip())
            if host is not None:
                self._by_label[label], self.greeted = host, True
                host.probe = Probe(self.channel.name, patience_s)
                self.child.said.clear()
        elif host is None:
            self.child.complain(line)  # a shell such as nologin says here why it refuses
        return (host if host is not None and host.link is self else None), line

    def _host_of(self, label: str, node_name: str) -> Optional[Host]:
        names = list(self.channel.hosts)
        if self.channel.labelled and node_name in names:
            label = str(names.index(node_name))
        host = dict(zip(map(str, range(len(names))), self.hosts)).get(label)
        return host if host is not None and host.link is self and host.probe is None else None
