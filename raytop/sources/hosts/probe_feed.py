"""One task that opens, reads and reopens the channels to all probes.

The main thread leaves an Order; the pump fills `state["ssh:KEY"]` with each host's HostSample.
Its own time-outs are real seconds, whatever the poller's clock.
"""

import contextlib
import math
import os
import selectors
import threading
import time
from typing import Dict, List, NamedTuple, Optional, Set, Tuple

from raytop.polling.poller import Feed, OnDemand, Poller, Reading
from raytop.sources.hosts.channels import Channel, Fallback, Host, Link
from raytop.sources.hosts.roster import Roster, Targets
from raytop.sources.hosts.samples import NO_ADDRESS, PATIENCE, PROBES, probe_name
from raytop.sources.ssh import command as ssh
from raytop.sources.ssh.children import Child, Reaper, allow_open_files

OPENING = 8  # below the 10 unfinished logins at which a jump host's sshd starts to refuse
OPENING_S = 0.6  # after this, a login that hangs no longer keeps the next from starting
GIVE_UP_S = 45.0
GATHER_S = 0.5  # failures within this time share one fallback channel
_BATCH_S = 0.1
_KILL_AFTER_S = 2.0


class Round(NamedTuple):
    targets: Targets
    round_started: float


class ProbeFeed(Feed):
    def __init__(self, roster: Roster, remote: bool, fallback: Optional[Fallback] = None) -> None:
        self._roster, self._remote, self._fallback = roster, remote, fallback
        self._loop: Optional[ProbeLoop] = None

    def tick(self, poller: Poller, on_demand: OnDemand) -> None:
        order = Round(self._roster.current(poller), poller.round_started)
        if self._loop is None or self._loop.ended.is_set():
            if self._loop is not None and self._loop.order.round_started == order.round_started:
                return
            self.close()
            self._loop = ProbeLoop(poller, order, self._remote, self._fallback)
            poller.publish(PROBES, None)
            if not poller.spawn("ssh", self._loop.run):
                poller.fail(PROBES, "no thread could be started to read the hosts: see ulimit -u")
                self._loop.ended.set()
        last = self._loop.order
        if last.targets is not order.targets or last.round_started != order.round_started:
            self._loop.give(order)

    def settled(self, poller: Poller) -> bool:
        pump = self._loop
        return pump is not None and (pump.done is pump.order or pump.ended.is_set())

    def close(self) -> None:
        if self._loop is not None:
            self._loop.close()
            self._loop = None


class ProbeLoop:
    def __init__(
        self, poller: Poller, order: Round, remote: bool, fallback: Optional[Fallback]
    ) -> None:
        self.order = order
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
        self._stopped: List[Tuple[Child, float]] = []
        self._gather_until = math.inf

    def give(self, order: Round) -> None:
        self.order = order
        with contextlib.suppress(OSError):
            os.write(self._wake_w, b"\0")

    def close(self) -> None:
        self._closing = True
        self.give(self.order)
        if self.ended.wait(1.0):
            os.close(self._wake_r)
            os.close(self._wake_w)

    def run(self) -> None:
        try:
            self._poller.attempt(PROBES, self._serve)
        finally:
            self.ended.set()
            self._poller.wake()

    def _serve(self) -> None:
        self._reaper = Reaper()
        with contextlib.closing(self._reaper), selectors.DefaultSelector() as self._selector:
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
                        # Tending walks every host, so a burst of news shares one walk.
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
        until = time.monotonic() + 0.3
        while self._collect(time.monotonic()) < math.inf and time.monotonic() < until:
            time.sleep(0.005)

    def _read(self, link: Link, descriptor: int) -> bool:
        """True if there is news. A routine answer is none, unless it is the round's last."""
        lines, now = link.child.read(descriptor), time.monotonic()
        news = False
        if descriptor == link.child.stderr:
            for line in lines or ():
                link.complain(line)
            if lines is None:
                self._selector.unregister(descriptor)
        elif lines is None:
            for line in link.child.read(link.child.stderr) or ():
                link.complain(line)
            cause = ssh.cause(link.said)
            lost = "the connection was lost" + (f" ({cause})" if cause else "")
            self._lose(link, lost if link.greeted else cause or "it hung up without a word", now)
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
        probe, name = host.probe, probe_name(host.target.key)
        if probe is None or not probe.heard:
            return
        if probe.silent_since is None:
            taken = self._poller.clock.steady() - probe.age_s(now)
            self._poller.state[name] = Reading(probe.sample, taken)
        if probe.whole:
            host.recovered(probe.sample.via in ("ssh", "local"))

    def _fail(self, host: Host, error: str) -> None:
        self._poller.fail(probe_name(host.target.key), error)
        host.settled = True

    def _run_due(self, now: float) -> float:
        """Does all that is due, and says when more will be."""
        order, last = self.order, self._taken
        if order.targets is not last.targets:
            self._sync_hosts(order.targets)
        self._taken = order
        new_round = order.round_started != last.round_started
        times = [self._run_link(link, now, new_round) for link in list(self._links)]
        times += [self._open_due(now), self._fall_back(now), self._collect(now)]
        if self.done is not order:
            hosts = self._hosts.values()
            until = {host: host.probe.expected_until(self._grace_s) for host in hosts if host.probe}
            self._awaited = {host for host in until if until[host] > now}
            if self._awaited:
                times.append(min(until[host] for host in self._awaited))
            elif all(host.settled for host in hosts):
                self.done = order
                self._poller.wake()
        return min(times)

    def _sync_hosts(self, targets: Targets) -> None:
        wanted = {target.key: target for target in targets if self._remote or target.local}
        for key in self._hosts.keys() - wanted.keys():
            host = self._hosts.pop(key)
            link, host.link = host.link, None
            if link is not None and not any(each.link is link for each in link.hosts):
                self._stop(link)
            self._poller.forget(probe_name(key))
        allow_open_files(3 * len(wanted) + 512)
        for key, target in wanted.items():
            if key not in self._hosts:
                self._hosts[key] = Host(target)
                if not target.names:
                    self._fail(self._hosts[key], NO_ADDRESS)
            elif target.names:
                self._hosts[key].target = target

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
        first_try = link.channel.name == "ssh" and not link.greeted and not hosts[0].failures
        if first_try and self._fallback:  # leaves the fallback time within the first snapshot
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
            if host.link is None and host.target.names and not host.wants_fallback
        ]
        due = sorted((host for host in waiting if host.retry_at <= now), key=lambda h: h.failures)
        room = max(OPENING - len(opening), 0)
        for host in due[:room]:
            self._open(host.channel(), [host], now)
        if room and due:
            return now
        return min(opening) if due else min((host.retry_at for host in waiting), default=math.inf)

    def _fall_back(self, now: float) -> float:
        hosts = {
            name: host
            for host in self._hosts.values()
            if host.wants_fallback
            for name in host.target.names[:1]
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
        channel = self._fallback(list(hosts))
        for host in hosts.values():
            host.use_fallback(now)
        carried = [hosts.pop(name) for name in channel.hosts] if channel else []
        for host in hosts.values():
            self._fail(host, f"ssh: {host.error}")
        if channel and carried:
            self._open(channel, carried, now)
        return now

    def _open(self, channel: Channel, hosts: List[Host], now: float) -> None:
        try:
            link = Link(channel, hosts, self._reaper, now)
        except OSError as error:
            for host in hosts:
                problem = f"cannot run {channel.argv[0]}: {os.strerror(error.errno or 0)}"
                if channel.name == "ssh":
                    host.ssh_errors[host.name] = problem
                self._give_up(host, channel, problem, now, refused=False)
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
            if link.channel.name == "ssh" and not link.greeted:
                if host.try_again(link.said, error, now):
                    continue
                error = host.error
            message = self._why(link, host, error)
            self._give_up(host, link.channel, message, now, ssh.was_refused(link.said))

    def _give_up(self, host: Host, channel: Channel, error: str, now: float, refused: bool) -> None:
        host.back_off(now, refused)
        kept_out = channel.name == "ssh" and bool(host.ssh_errors)
        host.wants_fallback = kept_out and self._fallback is not None and now >= host.fallback_at
        if host.settled or not host.wants_fallback:
            self._fail(host, error)

    def _stop(self, link: Link) -> None:
        self._links.remove(link)
        for descriptor in (link.child.stdout, link.child.stderr):
            with contextlib.suppress(KeyError):
                self._selector.unregister(descriptor)
        link.child.stop()
        self._stopped.append((link.child, time.monotonic() + _KILL_AFTER_S))

    def _collect(self, now: float) -> float:
        self._stopped = [each for each in self._stopped if not each[0].collected(now >= each[1])]
        return now + 0.1 if self._stopped else math.inf
