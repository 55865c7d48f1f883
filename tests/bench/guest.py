"""What raytop asks of the head, counted on the wire."""

import contextlib
import select
import socket
import socketserver
import subprocess
import threading
import time
from collections import namedtuple
from urllib.parse import urlsplit

from tests.bench.measure import RAYTOP, ROOT, Row, reported, simulator

REFRESHES = 30  # a minute, so that the routes that are asked every 30 s count in
Traffic = namedtuple("Traffic", "requests reply_bytes")


class _Pipe(socketserver.BaseRequestHandler):
    def handle(self):
        relay, client = self.server, self.request
        with socket.create_connection(relay.target) as head, contextlib.suppress(ConnectionError):
            for end in (client, head):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([client, head], [], [])[0][0]
                data = source.recv(1 << 20)
                if not data:
                    return
                asked = Traffic(data.count(b" HTTP/1.1\r\n"), 0)
                relay.seen.append(asked if source is client else Traffic(0, len(data)))
                if source is client:
                    relay.requests.append((time.monotonic(), data))
                (head if source is client else client).sendall(data)


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    block_on_close = False

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), _Pipe)
        self.target = urlsplit(url).hostname, urlsplit(url).port
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.seen, self.requests = [Traffic(0, 0)], []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def total(self):
        return Traffic(*map(sum, zip(*list(self.seen))))


def traffic(url):
    """That of the first refresh, and the mean of the later ones."""
    with Relay(url) as relay:
        command = [*RAYTOP, "--master", relay.url, "--format", "log", "--timeout", "60"]
        subprocess.run([*command, "--once"], cwd=str(ROOT), stdout=subprocess.DEVNULL, check=True)
        first = relay.total()
        command += ["-n", str(1 + REFRESHES)]
        subprocess.run(command, cwd=str(ROOT), stdout=subprocess.DEVNULL, check=True)
        later = [(total - 2 * once) / REFRESHES for total, once in zip(relay.total(), first)]
        relay.shutdown()
    return first, Traffic(*later)


def requests():
    """Requests and bytes for each refresh, at 4 nodes and at 1,000."""
    with simulator(4) as url:
        small = traffic(url)
    with simulator(1000) as url:
        large = traffic(url)
    for when, few, many in zip(("the first refresh", "a later refresh"), small, large):
        figure = f"{many.requests:.3g} against {few.requests:.3g}"
        work = f"requests, {when}: 1,000 nodes against 4"
        if few is small[0]:  # it dates each dead actor, once
            yield reported(work, figure, "")
        else:
            yield Row(work, figure, "no more", many.requests <= few.requests, "")
        sizes = f"{many.reply_bytes / 1000:,.0f} KB against {few.reply_bytes / 1000:,.0f} KB"
        yield reported(
            "  bytes from the head", f"{many.reply_bytes / few.reply_bytes:.0f} x", sizes
        )
