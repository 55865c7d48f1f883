"""Turns the flags into feeds and steps. Each family of sources is imported only if it is used."""

import argparse
import contextlib
import os
import shutil
import socket
from typing import TYPE_CHECKING, Callable, Iterable, List, Optional, Sequence, Tuple

from raytop.errors import UsageError
from raytop.model import Cluster
from raytop.polling.monitor import Monitor, Step
from raytop.polling.poller import Clock, Feed, Poller

if TYPE_CHECKING:
    from raytop.sources.followed_file import Run
    from raytop.sources.http.client import Access
    from raytop.sources.slurm.details import Details
    from raytop.sources.slurm.squeue import SlurmJob
    from raytop.sources.slurm.track import Tracker
    from raytop.sources.ssh.tunnel import Tunnel

DEFAULT_INTERVAL_S = 2.0
_FROM_ENVIRONMENT = "RAY_ADDRESS"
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

    def ray(self, url: Optional[str]) -> None:
        options = self.options
        access = self.access(url)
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

    def log(self, found: Sequence[str] = (), run: Optional["Run"] = None) -> None:
        """The files of --log, or else those `found` for a Slurm job; and torch's dumps."""
        from raytop.sources import dump_files, logfile

        options = self.options
        job, (dumps, logs) = options.why or options.job, dump_files.split(options.log)
        if logs:
            self.add(logfile.watch(logs, job=job))
        elif found:
            self.add(logfile.watch(found, run=run, named=False))
        if dumps or not (options.via or options.demo):
            self.steps.append(dump_files.DumpFiles(dumps, job, 0.7 * options.timeout).step)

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


def open_monitor(
    options: argparse.Namespace, clock: Optional[Clock] = None, purpose: str = "batch"
) -> Monitor:
    """`purpose` decides which Slurm job is taken: see sources/slurm/choose.py."""
    clock = clock or Clock()
    if options.slurm is not None:
        return _open_slurm(options, clock, purpose)
    wiring, url, no_job = _Wiring(options, clock), options.master, ""
    if options.bare and not options.via:
        from raytop.sources.slurm import choose, squeue

        url = None if options.log else _ray_in_sight()
        is_id = squeue.is_id(options.why or "")
        if shutil.which("squeue") and (is_id or not (url or options.log)):
            try:
                return _open_slurm(options, clock, purpose)
            except (choose.NoJob, squeue.NoAnswer) as problem:
                if is_id and not (url or options.log):
                    raise
                if isinstance(problem, choose.NoJob):
                    name = options.why or options.job
                    no_job = f"you have no Slurm job{' of that name' if name else ''}, and "
    _wire(wiring, options, url if url != _FROM_ENVIRONMENT else None)
    if options.bare and not (url or options.via or options.log):
        wiring.steps.append(lambda cluster, _state, _now: _with_advice(cluster, no_job))
    return _monitor(wiring, wiring.steps)


def _monitor(wiring: _Wiring, steps: Iterable[Step]) -> Monitor:
    options = wiring.options
    poller = Poller(options.interval or DEFAULT_INTERVAL_S, options.timeout, wiring.clock)
    return Monitor(poller, wiring.feeds, steps, wiring.blank, options.since)


def _ray_in_sight() -> Optional[str]:
    """The Ray that the environment names, or the user's own here, or any at Ray's usual port."""
    from raytop.sources import own_ray
    from raytop.sources.http import address

    if any(os.environ.get(name, "").strip() for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")):
        return _FROM_ENVIRONMENT
    usual = address.parse_address(address.DEFAULT_URL)
    found = usual._replace(port=own_ray.dashboard_port(usual.port) or usual.port)
    with contextlib.suppress(OSError):
        socket.create_connection((found.host, found.port), 1.0).close()
        return found.url
    return None


def _with_advice(cluster: Cluster, no_job: str) -> Cluster:
    """Where nothing answers, the error says what else there is to watch."""
    others = "--local watches this machine, and --demo a simulated cluster."
    sources = (s._replace(error=s.error and f"{no_job}{s.error} {others}") for s in cluster.sources)
    return cluster if cluster.has_data else cluster._replace(sources=tuple(sources))


def _open_slurm(options: argparse.Namespace, clock: Clock, purpose: str) -> Monitor:
    from raytop.sources.slurm import choose, details
    from raytop.sources.slurm.site import Site, countdown

    if options.token_file or options.cacert or options.header:
        _Wiring(options, clock).access("auto")  # a wrong flag is told now, not once Ray is up
    site, left_s = Site(options.via), countdown(options.timeout)
    hint, has_log = options.why or options.job, bool(options.log)
    request = choose.Request(
        options.slurm, purpose, options.bare, hint, has_log, options.since, clock.wall()
    )
    job = choose.Finder(site, request, options.timeout).find()
    known = details.read_details(site, job, left_s() / 2)
    return open_job(options, clock, job, known, left_s, running_only=purpose == choose.ONCE)


def open_job(
    options: argparse.Namespace,
    clock: Clock,
    job: "SlurmJob",
    known: "Details",
    left_s: Callable[[], float],
    running_only: bool = False,
    with_nodes: bool = True,
) -> Monitor:
    """Follows one Slurm job."""
    from raytop.sources.slurm import track
    from raytop.sources.slurm.follow import JobFollower
    from raytop.sources.slurm.site import Site

    site = Site(options.via)

    def watch_log(paths: Sequence[str]) -> _Parts:
        wiring = _Wiring(options, clock)
        run = (lambda words: site.output(words, options.timeout)) if site.via else None
        wiring.log(paths, run)
        wiring.stacks_without_ray()
        return wiring.feeds, wiring.steps

    if options.log and job.over:
        known = known._replace(lack=job.lack)  # that Slurm names no log does not matter
    tracker, wiring = track.Tracker(site, job, known, clock, with_nodes), _Wiring(options, clock)
    track.start(tracker, left_s, running_only)
    follower = JobFollower(tracker, lambda: _Wiring(options, clock).job_nodes(tracker), watch_log)
    wiring.feeds, wiring.blank = [follower], follower.blank(wiring.blank)
    return _monitor(wiring, follower)


def _wire(wiring: _Wiring, options: argparse.Namespace, url: Optional[str]) -> None:
    try:
        if options.demo:
            wiring.demo()
        elif options.names_hosts:
            wiring.hosts(ray=False)
        elif not (options.log and options.bare and not options.via):
            wiring.ray(url)
            if options.ssh or options.exporter:
                wiring.hosts(ray=True)
        wiring.log()
        if options.log and options.names_hosts:
            wiring.stacks_without_ray()
    except BaseException:
        wiring.close()
        raise
