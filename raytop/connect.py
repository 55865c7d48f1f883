"""Turns the flags into feeds and steps. Each family of sources is imported only if it is used."""

import argparse
import os
from typing import TYPE_CHECKING, Callable, List, Optional, Tuple

from raytop.errors import UsageError
from raytop.model import Cluster
from raytop.polling.monitor import Monitor, Step
from raytop.polling.poller import Clock, Feed, Poller

if TYPE_CHECKING:
    from raytop.sources.http.client import Access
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

    def ray(
        self,
        url: Optional[str],
        tunnel: "Optional[Tunnel]" = None,
        token_file: Optional[str] = None,
    ) -> None:
        from raytop.sources.http import address
        from raytop.sources.http import client as http

        options = self.options
        where = address.find_address(url, os.environ)
        if options.cacert and not os.path.exists(options.cacert):
            raise UsageError(f"--cacert {options.cacert}: no such file")
        access = http.Access(
            where,
            address.find_token(options.token_file, os.environ, token_file),
            address.find_headers(options.header, os.environ, where),
            where.scheme != "https" or http.trusted_authorities(options.cacert, options.insecure),
        )
        if tunnel is None and options.via:
            from raytop.sources.ssh.tunnel import Tunnel

            tunnel = Tunnel(options.via, where.host, where.port)
            self.add(([tunnel], [tunnel.step]))
            tunnel.open(options.timeout)
        if tunnel:
            access = access._replace(
                socket_path=tunnel.socket_path,
                tunnel_failure=tunnel.failure,
                tunnel_listener=tunnel.foreign_listener,
            )
        self.dashboard(access)

    def dashboard(self, access: "Access") -> None:
        from raytop.sources.http.client import Client
        from raytop.sources.ray.api import Api
        from raytop.sources.ray.assemble import RayAssembler
        from raytop.sources.ray.feed import DashboardFeed
        from raytop.sources.ray.scrape import ScrapeFeed

        api = Api(Client(access, self.options.timeout), self.clock)
        self.on_the_head = access.is_local
        self.feeds.append(DashboardFeed(api))
        if self.options.scrape != "never":
            self.feeds.append(ScrapeFeed(api, always=self.options.scrape == "always"))
        self.steps[:0] = RayAssembler().steps()
        self.blank = self.blank._replace(address=access.address.label, ray=True)

    def slurm(self) -> None:
        from raytop.sources.slurm import locate

        options = self.options
        located = locate.locate(options.slurm or None, options.timeout, options.via)
        self.add((located.feeds, located.steps))
        if located.tunnel and located.tunnel not in self.feeds:
            self.feeds.append(located.tunnel)
        ray = located.url is not None
        if ray:
            self.ray(located.url, located.tunnel, located.token_file)
        if not ray or options.ssh or options.exporter:
            ssh = options.ssh or not (ray or options.exporter)
            self.add(locate.watch_nodes(located, ray=ray, ssh=ssh, exporter_ports=options.exporter))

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
    options: argparse.Namespace, clock: Optional[Clock] = None, once: bool = False
) -> Monitor:
    """With `once`, only one snapshot is wanted, so a Slurm job is not waited for."""
    wiring = _Wiring(options, clock or Clock())
    try:
        if options.demo:
            wiring.demo()
        elif options.slurm is not None:
            wiring.slurm()
        elif options.names_hosts:
            wiring.hosts(ray=False)
        else:
            wiring.ray(options.master)
            if options.ssh or options.exporter:
                wiring.hosts(ray=True)
    except BaseException:
        for feed in wiring.feeds:
            feed.close()
        raise
    poller = Poller(options.interval or DEFAULT_INTERVAL_S, options.timeout, wiring.clock)
    return Monitor(poller, wiring.feeds, wiring.steps, wiring.blank, options.since)
