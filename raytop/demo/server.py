"""A small HTTP server on loopback: one thread accepts, and each connection has its own.

Every node needs its own address and port, but a thousand sockets are too many. So the first
MOST_SOCKETS nodes have one each, and the later ones share those under other spellings of the same
address (127.00.0.5, 127.0.00.5), which the Host header tells apart.
"""

import contextlib
import http
import selectors
import socket
import threading
import time
from typing import Callable, Dict, List, NamedTuple, Optional, Tuple
from urllib.parse import parse_qs, urlsplit

MOST_SOCKETS = 120
LONGEST_LINE = 1 << 16
_DAYS = "Mon Tue Wed Thu Fri Sat Sun"
_MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec"


class Request(NamedTuple):
    target: str  # the path with its query
    path: str
    query: Dict[str, List[str]]
    headers: Dict[str, str]  # by lower-case name
    slot: Optional[int]  # of the node whose port was asked; None for the dashboard


class Reply(NamedTuple):
    status: int
    body: bytes
    content_type: str = "application/json; charset=utf-8"
    gzip: bool = False
    modified: Optional[float] = None


def plain(status: int, text: str) -> Reply:
    return Reply(status, text.encode(), "text/plain; charset=utf-8")


def _http_date(now: float) -> str:
    at = time.gmtime(now)  # strftime's names would follow the locale
    day, month = _DAYS.split()[at.tm_wday], _MONTHS.split()[at.tm_mon - 1]
    return time.strftime(f"{day}, %d {month} %Y %H:%M:%S GMT", at)


class Wire:
    """The connection that a reply goes out on."""

    def __init__(self, connection: socket.socket, now: Callable[[], float], keep: bool) -> None:
        self._connection, self._now, self._keep = connection, now, keep
        self.send = connection.sendall

    def head(self, reply: Reply, sized: bool = True) -> bytes:
        lines = [
            f"HTTP/1.1 {reply.status} {http.HTTPStatus(reply.status).phrase}",
            f"Content-Type: {reply.content_type}",
            f"Date: {_http_date(self._now())}",
        ]
        if sized:
            lines.append(f"Content-Length: {len(reply.body)}")
        if not (sized and self._keep):
            lines.append("Connection: close")
        if reply.gzip:
            lines.append("Content-Encoding: gzip")
        if reply.modified is not None:
            lines.append(f"Last-Modified: {_http_date(reply.modified)}")
        return "\r\n".join([*lines, "", ""]).encode()

    def wait_for_hang_up(self) -> None:
        while self._connection.recv(4096):
            pass


Handler = Callable[[Request, Wire], Optional[Reply]]  # None closes the connection


class Server:
    def __init__(self, handler: Handler, now: Callable[[], float]) -> None:
        self._handler, self._now = handler, now
        self._selector = selectors.DefaultSelector()
        self._ports: List[socket.socket] = []
        self._slots: Dict[str, int] = {}
        self._connections: Dict[socket.socket, threading.Thread] = {}
        self._woken, self._waker = socket.socketpair()
        self._selector.register(self._woken, selectors.EVENT_READ)
        self._dashboard = self._bind("127.0.0.1", listen=True)
        self.url = f"http://127.0.0.1:{self._dashboard.getsockname()[1]}"
        self._closed = False
        self._acceptor = threading.Thread(target=self._accept, name="demo", daemon=True)

    def start(self) -> None:
        self._acceptor.start()

    def _bind(self, host: str, listen: bool) -> socket.socket:
        port = socket.socket()
        try:
            port.bind((host, 0))
        except OSError:
            port.bind(("127.0.0.1", 0))  # the only loopback address on macOS
        if listen:
            port.listen(128)
            port.setblocking(False)
            self._selector.register(port, selectors.EVENT_READ)
            self._waker.send(b"\0")
        return port

    def node_address(self, slot: int, listen: bool) -> Tuple[str, int]:
        """A closed port is bound all the same, so that it can never be another program's."""
        spelling, index = divmod(slot, MOST_SOCKETS)
        while len(self._ports) <= index:
            self._ports.append(self._bind(f"127.0.0.{len(self._ports) + 1}", listen))
        host, port = self._ports[index].getsockname()
        second, third = divmod(spelling, 3)
        host = f"127.0{'0' * second}.0{'0' * third}.{host.split('.')[3]}"
        self._slots[f"{host}:{port}"] = slot
        return host, port

    def _accept(self) -> None:
        while not self._closed:
            for key, _ in self._selector.select():
                port = key.fileobj
                assert isinstance(port, socket.socket)
                if port is self._woken:
                    port.recv(4096)
                    continue
                try:
                    connection = port.accept()[0]
                except OSError:
                    time.sleep(0.01)  # out of descriptors, most likely
                    continue
                arguments = (connection, port is self._dashboard)
                thread = threading.Thread(target=self._talk, args=arguments, name="demo")
                thread.daemon = True
                self._connections[connection] = thread
                try:
                    thread.start()
                except RuntimeError:  # under `ulimit -u`
                    self._talk(connection, port is self._dashboard, alone=True)

    def _talk(self, connection: socket.socket, dashboard: bool, alone: bool = False) -> None:
        keep = dashboard and not alone  # Ray's metrics ports close after each reply
        try:
            with contextlib.suppress(OSError), connection, connection.makefile("rb") as stream:
                connection.settimeout(5 if alone else None)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                wire = Wire(connection, self._now, keep)
                while True:
                    request = self._read(lambda: stream.readline(LONGEST_LINE), dashboard)
                    reply = self._handler(request, wire) if request else None
                    if not request or not reply:
                        return
                    wire.send(wire.head(reply))
                    wire.send(reply.body)
                    if not keep or request.headers.get("connection", "").lower() == "close":
                        return
        finally:
            del self._connections[connection]

    def _read(self, readline: Callable[[], bytes], dashboard: bool) -> Optional[Request]:
        words = readline().decode("latin-1").split()
        if len(words) != 3 or words[0] != "GET" or not words[1].startswith("/"):
            return None
        headers = {}
        for _ in range(100):
            name, colon, value = readline().decode("latin-1").partition(":")
            if not colon:
                break
            headers[name.lower()] = value.strip()
        url = urlsplit("http://demo" + words[1])
        slot = None if dashboard else self._slots.get(headers.get("host", ""), -1)
        return Request(words[1], url.path, parse_qs(url.query), headers, slot)

    def hang_up(self) -> None:
        for connection, thread in list(self._connections.items()):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            if thread.is_alive():
                thread.join(5)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._waker.send(b"\0")
        if self._acceptor.is_alive():
            self._acceptor.join(10)
        for port in (self._dashboard, self._woken, self._waker, *self._ports):
            port.close()
        self._selector.close()
        self.hang_up()
