"""Turns the flags into feeds and steps. Each family of sources is imported only if it is used."""

import argparse
import contextlib
import os
import socket
from typing import TYPE_CHECKING, Callable, Iterable, List, Optional, Sequence, Tuple

from raytop.errors import UsageError
from raytop.model import Cluster
from raytop.polling.monitor import Monitor, Step
from raytop.polling.poller import Clock, Feed, Poller

if TYPE_CHECKING:
    from raytop.sources.http.client import Access
    from raytop.sources.slurm.follow import JobFollower
    from raytop.sources.slurm.track import Tracker
    from raytop.sources.ssh.tunnel import Tunnel

DEFAULT_INTERVAL_S = 2.0
_Parts = Tuple[List[Feed], List[Step]]


class _Wiring:
    def __init__(self, options: argparse.Namespace, clock: Clock) -> None:
        self.options, self.clock = options, clock
        self.feeds: List[Feed] = []
        self.steps: List[Step] = []
        self.blank = Cluster(clock.wall())
        self.on_the_head = False

    def add(self, parts: _Parts) -> None:
        self.feeds += parts[0]
        self.steps += parts[1]

    def close(self) -> None:
        for feed in self.feeds:
            feed.close()

    def hosts(self, ray: bool) -> None:
        from raytop.sources.hosts import watch

        options = self.options
        named = [] if ray else watch.named_hosts(options.hostfile, options.hosts)
        ssh = options.ssh or (bool(named) and not options.exporter)
        self.add(
            watch.watch(
                named,
                local=options.local,
                ray=ray,
                ssh=ssh,
                exporter_ports=options.exporter,
                loopback_is_the_node=self.on_the_head,
            )
        )

    def access(self, url: Optional[str], job_token: Optional[str] = None) -> "Access":
        from raytop.sources.http import address
        from raytop.sources.http import client as http

        options = self.options
        where = address.find_address(url, os.environ)
        if options.cacert and not os.path.exists(options.cacert):
            raise UsageError(f"--cacert {options.cacert}: no such file")
        return http.Access(
            where,
            address.find_token(options.token_file, os.environ, job_token),
            address.find_headers(options.header, os.environ, where),
            where.scheme != "https" or http.trusted_authorities(options.cacert, options.insecure),
        )

    def ray(self) -> None:
        options = self.options
        access = self.access(options.master)
        if not options.via:
            self.dashboard(access)
            return
        from raytop.sources.ssh.tunnel import Tunnel

        tunnel = Tunnel(options.via, access.address.host, access.address.port)
        self.add(([tunnel], [tunnel.step]))
        tunnel.open(options.timeout)
        self.dashboard_behind(tunnel, access)

    def dashboard_behind(self, tunnel: "Tunnel", access: "Access") -> None:
        from raytop.sources.http.address import is_loopback

        self.dashboard(
            access._replace(
                socket_path=tunnel.socket_path,
                tunnel_failure=tunnel.failure,
                tunnel_listener=tunnel.foreign_listener,
            )
        )
        if is_loopback(tunnel.host):  # that would read as this machine
            head = access.address._replace(host=tunnel.via.rpartition("@")[2])
            self.blank = self.blank._replace(address=head.label)

    def dashboard(self, access: "Access") -> None:
        from raytop.sources.http.client import Client
        from raytop.sources.ray.api import Api
        from raytop.sources.ray.assemble import RayAssembler
        from raytop.sources.ray.feed import DashboardFeed
        from raytop.sources.ray.scrape import ScrapeFeed
        from raytop.sources.ray.stacks import dashboard
        from raytop.sources.stacks import StacksFeed

        api = Api(Client(access, self.options.timeout), self.clock)
        self.on_the_head = access.is_local
        self.feeds.append(DashboardFeed(api))
        if self.options.scrape != "never":
            self.feeds.append(ScrapeFeed(api, always=self.options.scrape == "always"))
        stacks = StacksFeed(self.options.via, dashboard(api))
        self.feeds.append(stacks)
        self.steps[:0] = [*RayAssembler().steps(), stacks.step]
        self.blank = self.blank._replace(address=access.address.label, ray=True)

    def job_nodes(self, tracker: "Tracker") -> _Parts:
        """A running Slurm job's Ray, its nodes as hosts, or both."""
        options, reached = self.options, tracker.status.reached
        if reached:
            access = self.access(reached.url, reached.dashboard.token)
            if reached.tunnel:
                self.add(([reached.tunnel], [reached.tunnel.step]))
                self.dashboard_behind(reached.tunnel, access)
            else:
                self.dashboard(access)
            address = self.blank.address
            self.steps.insert(0, lambda cluster, _state, _now: cluster._replace(address=address))
        if not reached or options.ssh or options.exporter:
            from raytop.sources.hosts import watch

            self.add(
                watch.watch(
                    tracker.status.job.hosts,
                    local=False,
                    ray=bool(reached),
                    ssh=options.ssh or not (reached or options.exporter),
                    exporter_ports=options.exporter,
                    fallback=tracker.steps.probe_channels,
                )
            )
        return self.feeds, self.steps

    def log(self) -> None:
        from raytop.sources import logfile

        self.add(logfile.watch(self.options.log, job=self.options.why or self.options.job))

    def stacks_without_ray(self) -> None:
        """And its ranks. These steps must follow those that make the job."""
        from raytop.sources.hosts.ranks import own_gpus
        from raytop.sources.stacks import StacksFeed

        stacks = StacksFeed(self.options.via)
        self.add(([stacks], [own_gpus, stacks.step]))

    def demo(self) -> None:
        from raytop.demo import Demo
        from raytop.sources.hosts.simulated import watch_demo
        from raytop.sources.http.address import parse_address
        from raytop.sources.http.client import Access

        demo = Demo(self.options.demo)
        demo.warm_up()
        self.feeds.append(_Closer(demo.close))
        self.dashboard(Access(parse_address(demo.url)))
        self.add(watch_demo())
        self.blank = self.blank._replace(demo=True)


class _Closer(Feed):
    def __init__(self, close: Callable[[], None]) -> None:
        self._close = close

    def close(self) -> None:
        self._close()


def _follow_job(options: argparse.Namespace, clock: Clock, once: bool) -> "JobFollower":
    from raytop.sources.slurm import track
    from raytop.sources.slurm.follow import JobFollower
    from raytop.sources.slurm.site import Site

    site = Site(options.via)

    def watch_log(paths: Sequence[str]) -> _Parts:
        wiring = _Wiring(options, clock)
        if options.log:
            wiring.log()
        elif paths:
            from raytop.sources import logfile

            run = (lambda words: site.output(words, options.timeout)) if site.via else None
            wiring.add(logfile.watch(paths, run=run, named=False))
        wiring.stacks_without_ray()
        return wiring.feeds, wiring.steps

    if options.token_file or options.cacert or options.header:
        _Wiring(options, clock).access("auto")  # a wrong flag is told now, not once Ray is up
    running_only = once and options.why is None
    tracker = track.start(
        site, options.slurm or None, options.timeout, clock, running_only, options.bare
    )
    return JobFollower(tracker, lambda: _Wiring(options, clock).job_nodes(tracker), watch_log)


def _job_instead(options: argparse.Namespace, clock: Clock, once: bool) -> "Optional[JobFollower]":
    """The user's Slurm job, if nothing says where Ray is and nothing listens where it would be."""
    if not options.bare or options.via or options.log:
        return None
    if any(os.environ.get(name, "").strip() for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")):
        return None
    if not any(os.access(os.path.join(each, "squeue"), os.X_OK) for each in os.get_exec_path()):
        return None
    from raytop.sources.http import address
    from raytop.sources.slurm.choose import NoJob
    from raytop.sources.slurm.squeue import NoAnswer

    default = address.parse_address(address.DEFAULT_URL)
    with contextlib.suppress(OSError):
        socket.create_connection((default.host, default.port), 1.0).close()
        return None
    try:
        return _follow_job(options, clock, once)
    except (NoJob, NoAnswer):
        return None


def open_monitor(
    options: argparse.Namespace, clock: Optional[Clock] = None, once: bool = False
) -> Monitor:
    """With `once`, only one snapshot is wanted, so a Slurm job is not waited for."""
    clock = clock or Clock()
    wiring = _Wiring(options, clock)
    steps: Iterable[Step]
    follower = (_job_instead if options.slurm is None else _follow_job)(options, clock, once)
    if follower:
        wiring.feeds.append(follower)
        steps, blank = follower, follower.blank(wiring.blank)
    else:
        _wire(wiring, options)
        steps, blank = wiring.steps, wiring.blank
    poller = Poller(options.interval or DEFAULT_INTERVAL_S, options.timeout, clock)
    return Monitor(poller, wiring.feeds, steps, blank, options.since)


def _wire(wiring: _Wiring, options: argparse.Namespace) -> None:
    try:
        if options.demo:
            wiring.demo()
        elif options.names_hosts:
            wiring.hosts(ray=False)
        elif not (options.log and options.bare and not options.via):
            wiring.ray()
            if options.ssh or options.exporter:
                wiring.hosts(ray=True)
        if options.log:
            wiring.log()
        if options.log and options.names_hosts:
            wiring.stacks_without_ray()
    except BaseException:
        wiring.close()
        raise
