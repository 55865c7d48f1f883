"""One task that opens, reads and reopens the channels to all probes.

The main thread hands over each Round; the loop fills `state["ssh:KEY"]` with each HostSample.
Its own time-outs are real seconds, whatever the poller's clock.
"""

import contextlib
import math
import os
import selectors
import threading
import time
from typing import Dict, List, NamedTuple, Optional, Sequence, Set

from raytop.errors import Problem
from raytop.model import Sources
from raytop.polling.poller import Feed, OnDemand, Poller, Reading
from raytop.sources.hosts.channels import Channel, Fallback, Host, Link
from raytop.sources.hosts.roster import Machines, Roster
from raytop.sources.hosts.samples import NO_ADDRESS, PATIENCE, probe_name
from raytop.sources.ssh import children
from raytop.sources.ssh import command as ssh

OPENING = 8  # below the 10 unfinished logins at which a jump host's sshd starts to refuse
OPENING_S = 0.6  # after this, a login that hangs no longer keeps the next from starting
GIVE_UP_S = 45.0
GATHER_S = 0.5  # failures within this time share one fallback channel
_BATCH_S = 0.1
_NO_THREAD = "no thread could be started to read the hosts: see ulimit -u"


class Round(NamedTuple):
    machines: Machines
    started: float


class ProbeFeed(Feed):
    def __init__(self, roster: Roster, remote: bool, fallback: Optional[Fallback] = None) -> None:
        self._roster, self._remote, self._fallback = roster, remote, fallback
        self._loop: Optional[ProbeLoop] = None

    def tick(self, poller: Poller, on_demand: OnDemand) -> None:
        latest = Round(self._roster.current(poller), poller.round_started)
        if self._loop is None or self._loop.ended.is_set():
            if self._loop is not None and self._loop.round.started == latest.started:
                return
            self.close()
            self._loop = ProbeLoop(poller, latest, self._remote, self._fallback)
            poller.publish(Sources.SSH, None)
            if not poller.spawn(Sources.SSH, self._loop.run):
                poller.fail(Sources.SSH, _NO_THREAD)
                self._loop.end()
        last = self._loop.round
        if last.machines is not latest.machines or last.started != latest.started:
            self._loop.start_round(latest)

    def settled(self, poller: Poller) -> bool:
        loop = self._loop
        return loop is not None and (loop.done is loop.round or loop.ended.is_set())

    def close(self) -> None:
        if self._loop is not None:
            self._loop.close()
            self._loop = None


class ProbeLoop:
    def __init__(
        self, poller: Poller, latest: Round, remote: bool, fallback: Optional[Fallback]
    ) -> None:
        self.round = latest
        self.done: Optional[Round] = None
        self.ended = threading.Event()
        self._poller, self._remote, self._fallback = poller, remote, fallback
        self._patience_s = PATIENCE * poller.timeout_s
        self._grace_s = min(poller.interval_s / 2, self._patience_s)
        self._awaited: Set[Host] = set()
        self._wake_r, self._wake_w = os.pipe()
        os.set_blocking(self._wake_w, False)
        self._closing = False
        self._taken = Round((), math.nan)
        self._hosts: Dict[str, Host] = {}
        self._links: Set[Link] = set()
        self._gather_until = math.inf

    def start_round(self, latest: Round) -> None:
        self.round = latest
        with contextlib.suppress(OSError):
            os.write(self._wake_w, b"\0")

    def close(self) -> None:
        """Tells the loop to end, by closing its pipe, and does not wait for it."""
        self._closing = True
        os.close(self._wake_w)

    def run(self) -> None:
        try:
            self._poller.attempt(Sources.SSH, self._serve)
        finally:
            self.end()

    def end(self) -> None:
        os.close(self._wake_r)
        self.ended.set()
        self._poller.wake()

    def _serve(self) -> None:
        with selectors.DefaultSelector() as self._selector:
            try:
                self._selector.register(self._wake_r, selectors.EVENT_READ)
                run_at = ran_at = -math.inf
                while not self._closing:
                    wait_s = min(max(run_at - time.monotonic(), 0), 60)
                    for key, _ in self._selector.select(wait_s):
                        if key.fd == self._wake_r:
                            os.read(self._wake_r, 4096)
                        elif key.data not in self._links or not self._read(key.data, key.fd):
                            continue
                        # `_run_due` walks every host, so a burst of news shares one walk.
                        run_at = min(run_at, ran_at + 0.01 + 2e-4 * len(self._hosts))
                    if time.monotonic() >= run_at and not self._closing:
                        ran_at = time.monotonic()
                        run_at = max(self._run_due(ran_at), ran_at + 0.01)
                    elif len(self._awaited) > 1:
                        # Answers read in batches cost far less than one wake-up each.
                        time.sleep(
                            max(min(_BATCH_S, self._grace_s / 10, run_at - time.monotonic()), 0)
                        )
            finally:
                self._stop_all()

    def _stop_all(self) -> None:
        for link in list(self._links):
            self._stop(link)
        give_up = time.monotonic() + 0.3
        while children.collect() and time.monotonic() < give_up:
            time.sleep(0.005)

    def _read(self, link: Link, descriptor: int) -> bool:
        """Reads one pipe. True if `_run_due` should run: of usual answers, only for the last."""
        lines, now = link.child.read(descriptor), time.monotonic()
        news = False
        if descriptor == link.child.stderr:
            for line in lines or ():
                link.child.complain(line)
            if lines is None:
                self._selector.unregister(descriptor)
        elif lines is None:
            for line in link.child.read(link.child.stderr) or ():
                link.child.complain(line)
            self._lose(link, ssh.why_ended(link.child.said, link.greeted), now)
            news = True
        else:
            for line in lines:
                host, line = link.route(line, self._patience_s)
                if host is None or host.probe is None:
                    continue
                news = news or not host.probe.routine
                if host.probe.take(line, now):
                    self._publish(host, now)
                    if host in self._awaited and host.probe.expected_until(self._grace_s) <= now:
                        self._awaited.remove(host)
                        news = news or not self._awaited
        return news

    def _publish(self, host: Host, now: float) -> None:
        probe, name = host.probe, probe_name(host.machine.key)
        if probe is None or not probe.heard:
            return
        if probe.silent_since is None:
            taken = self._poller.clock.steady() - probe.age_s(now)
            self._poller.state[name] = Reading(probe.sample, taken)
        if probe.complete:
            host.recovered(probe.sample.via not in (Sources.SSH, Sources.LOCAL), now)

    def _fail(self, host: Host, error: str) -> None:
        self._poller.fail(probe_name(host.machine.key), error)
        host.settled = True

    def _run_due(self, now: float) -> float:
        """Does all that is due, and says when more will be."""
        latest, last = self.round, self._taken
        if latest.machines is not last.machines:
            self._sync_hosts(latest.machines)
        self._taken = latest
        new_round = latest.started != last.started
        times = [self._run_link(link, now, new_round) for link in list(self._links)]
        times += [self._open_due(now), self._fall_back(now)]
        if children.collect():
            times.append(now + 0.1)
        if self.done is not latest:
            hosts = self._hosts.values()
            until = {host: host.probe.expected_until(self._grace_s) for host in hosts if host.probe}
            self._awaited = {host for host in until if until[host] > now}
            if self._awaited:
                times.append(min(until[host] for host in self._awaited))
            elif all(host.settled for host in hosts):
                self.done = latest
                self._poller.wake()
        return min(times)

    def _sync_hosts(self, machines: Machines) -> None:
        wanted = {machine.key: machine for machine in machines if self._remote or machine.local}
        for key in self._hosts.keys() - wanted.keys():
            host = self._hosts.pop(key)
            link, host.link = host.link, None
            if link is not None and not any(each.link is link for each in link.hosts):
                self._stop(link)
            self._poller.forget(probe_name(key))
        children.allow_open_files(3 * len(wanted) + 512)
        for key, machine in wanted.items():
            if key not in self._hosts:
                self._hosts[key] = Host(machine)
                if not machine.names:
                    self._fail(self._hosts[key], NO_ADDRESS)
            elif machine.names:
                self._hosts[key].machine = machine

    def _run_link(self, link: Link, now: float, new_round: bool) -> float:
        hosts = [host for host in link.hosts if host.link is link]
        parts: Set[str] = set()
        times = [math.inf]
        heard_at = link.started
        for host in hosts:
            probe = host.probe
            if probe is None:
                continue
            if probe.expire(now):
                self._publish(host, now)
                if probe.silent_since is not None:
                    self._fail(host, f"it has not answered for {self._patience_s:g} s or more")
            due = probe.due(now, new_round)
            probe.asked(due, now)
            parts.update(due)
            times.append(probe.next_time())
            heard_at = max(heard_at, now if probe.silent_since is None else probe.silent_since)
        if parts or link.child.unsent:
            link.child.send(" ".join(sorted(parts)).encode() + b"\n" if parts else b"")
        if link.child.unsent:
            times.append(now + 0.05)
        give_up_at = heard_at + max(GIVE_UP_S, self._patience_s)
        late_at = math.inf if link.late else link.started + self._patience_s
        connecting = link.channel.name == Sources.SSH and not link.greeted
        if connecting and self._fallback and not hosts[0].schedule.failures:
            # This leaves the fallback time within the first snapshot.
            give_up_at = link.started + self._patience_s / 2
        if now >= give_up_at:
            self._lose(link, f"no answer in {now - heard_at:.0f} s", now)
        elif now >= late_at:
            link.late = True
            for host in hosts:
                if host.probe is None and not host.settled:
                    self._fail(host, self._why(link, host, f"no answer in {self._patience_s:g} s"))
        return min(*times, give_up_at, late_at)

    def _why(self, link: Link, host: Host, error: str) -> str:
        name = link.channel.name
        error = error if error.startswith(f"{name}: ") else f"{name}: {error}"
        return f"ssh: {host.error}; {error}" if link.channel.labelled and host.error else error

    def _open_due(self, now: float) -> float:
        opening = [
            link.started + OPENING_S
            for link in self._links
            if not link.greeted and link.started + OPENING_S > now
        ]
        waiting = [
            host
            for host in self._hosts.values()
            if host.link is None and host.machine.names and not host.wants_fallback
        ]
        due = [host for host in waiting if host.not_before <= now]
        due.sort(key=lambda host: host.schedule.failures)
        room = max(OPENING - len(opening), 0)
        for host in due[:room]:
            self._open(host.channel(), [host], now)
        if room and due:
            return now
        if due:
            return min(opening)
        return min((host.not_before for host in waiting), default=math.inf)

    def _fall_back(self, now: float) -> float:
        hosts = {
            name: host
            for host in self._hosts.values()
            if host.wants_fallback
            for name in host.machine.names[:1]
        }
        if not hosts or self._fallback is None:
            return math.inf
        self._gather_until = min(self._gather_until, now + GATHER_S)
        undecided = (
            h for h in self._hosts.values() if not (h.wants_fallback or h.probe or h.settled)
        )
        if now < self._gather_until and any(undecided):
            return self._gather_until
        self._gather_until = math.inf
        channels = self._fallback(list(hosts))
        for host in hosts.values():
            host.use_fallback(now)
        for channel in channels:
            self._open(channel, [hosts.pop(name) for name in channel.hosts], now)
        for host in hosts.values():
            self._fail(host, f"ssh: {host.error}")
        return now

    def _open(self, channel: Channel, hosts: List[Host], now: float) -> None:
        try:
            link = Link(channel, hosts, now)
        except Problem as problem:
            for host in hosts:
                if channel.name == Sources.SSH:
                    host.ssh_errors[host.name] = str(problem)
                self._give_up(host, channel, str(problem), (), now)
            return
        self._links.add(link)
        for descriptor in (link.child.stdout, link.child.stderr):
            self._selector.register(descriptor, selectors.EVENT_READ, link)
        for host in hosts:
            host.link = link

    def _lose(self, link: Link, error: str, now: float) -> None:
        hosts = [host for host in link.hosts if host.link is link]
        self._stop(link)
        for host in hosts:
            host.link = host.probe = None
            if link.channel.name == Sources.SSH and not link.greeted:
                if host.try_again(link.child.said, error, now):
                    continue
                error = host.error
            message = self._why(link, host, error)
            self._give_up(host, link.channel, message, link.child.said, now)

    def _give_up(
        self, host: Host, channel: Channel, error: str, said: Sequence[str], now: float
    ) -> None:
        host.schedule.failed(now, backoff=ssh.backoff(said))
        kept_out = channel.name == Sources.SSH and bool(host.ssh_errors)
        allowed = self._fallback is not None and now >= host.fallback_schedule.not_before
        host.wants_fallback = kept_out and allowed
        if host.settled or not host.wants_fallback:
            self._fail(host, error)

    def _stop(self, link: Link) -> None:
        self._links.remove(link)
        for descriptor in (link.child.stdout, link.child.stderr):
            with contextlib.suppress(KeyError):
                self._selector.unregister(descriptor)
        link.child.stop()
