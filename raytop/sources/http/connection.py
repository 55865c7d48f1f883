"""Sends a request under a deadline, guards its token, and reads the reply within a limit."""

import errno
import socket
import time
import zlib
from typing import Any, Callable, Dict, Iterator, Optional, Tuple, Union

import requests
from requests.adapters import HTTPAdapter
from urllib3.connectionpool import HTTPConnectionPool, HTTPSConnectionPool
from urllib3.exceptions import ConnectTimeoutError

from raytop.errors import Problem
from raytop.latency import yield_to_ui
from raytop.model import MIB
from raytop.polling import deadline
from raytop.sources.http.address import Token, is_loopback
from raytop.sources.http.listener import foreign_listener_at

KEPT_CONNECTIONS = 12
PIECE_BYTES = 256 * 1024
_VERDICT_LASTS_S = 0.5  # long enough for connections that open together


class Connector:
    """Makes urllib3 pools whose connections obey deadlines and keep a token from other users."""

    def __init__(
        self,
        token: Optional[Token] = None,
        socket_path: Optional[str] = None,
        far_listener: Callable[[], Optional[str]] = lambda: None,
    ) -> None:
        self._guarded = None if token is None or token.named else f"Bearer {token.value}"
        self._socket_path, self._far_listener = socket_path, far_listener
        self._verdict: Tuple[object, float, Optional[str]] = (None, 0.0, None)
        self.withheld_from: Optional[str] = None
        self.peer_address: Optional[str] = None  # of the latest connection
        self.pools: Dict[str, Any] = {
            "http": self._pool_class(HTTPConnectionPool),
            "https": self._pool_class(HTTPSConnectionPool),
        }

    def _foreign_listener(self, peer: Optional[Tuple[str, int]]) -> Optional[str]:
        if self._socket_path:
            return self._far_listener()
        if peer is None:
            return None
        judged, judged_at, foreign_listener = self._verdict
        if judged != peer or time.monotonic() - judged_at > _VERDICT_LASTS_S:
            foreign_listener = foreign_listener_at(*peer)
            self._verdict = (peer, time.monotonic(), foreign_listener)
        return foreign_listener

    def _pool_class(self, pool: Any) -> Any:
        connector = self

        class Connection(pool.ConnectionCls):  # type: ignore[misc]
            local_peer: Optional[Tuple[str, int]] = None
            judged = False
            foreign_listener: Optional[str] = None

            def _new_conn(self) -> socket.socket:
                path = connector._socket_path
                opened: socket.socket = _unix(path) if path else super()._new_conn()
                deadline.guard(opened)  # the TLS handshake can hang too
                connector.peer_address = None if path else opened.getpeername()[0]
                self.local_peer, self.judged = None if path else _local_peer(opened), False
                return opened

            def putrequest(self, *args: Any, **options: Any) -> None:
                if self.sock is None:
                    self.connect()  # now, since the peer decides whether the token is sent
                else:
                    deadline.guard(self.sock)
                super().putrequest(*args, **options)

            def putheader(self, name: str, *values: Any) -> None:
                if values == (connector._guarded,):
                    if not self.judged:
                        self.judged, self.foreign_listener = (
                            True,
                            connector._foreign_listener(self.local_peer),
                        )
                    connector.withheld_from = self.foreign_listener
                    if self.foreign_listener:
                        return
                super().putheader(name, *values)

        return type(pool.__name__, (pool,), {"ConnectionCls": Connection})


class Adapter(HTTPAdapter):
    """Used without a Session, which would add .netrc, cookies, redirects and proxies."""

    def __init__(self, connector: Connector, verify: Union[bool, str] = True) -> None:
        super().__init__(pool_maxsize=KEPT_CONNECTIONS)
        self.poolmanager.pool_classes_by_scheme = connector.pools
        self._verify = verify

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        manager: Any = super().proxy_manager_for(proxy, **options)
        if not proxy.lower().startswith("socks"):
            manager.pool_classes_by_scheme = Connector().pools
        return manager

    def get(
        self,
        url: str,
        headers: Dict[str, str],
        timeout: Tuple[float, float],
        proxy: Optional[str] = None,
    ) -> Any:
        """Returns urllib3's response, with its body unread. `url` must be quoted already."""
        request = requests.PreparedRequest()
        # prepare_url would resolve a job named ".." into another route.
        request.method, request.url = "GET", url
        request.prepare_headers(headers)
        proxies = {url.partition(":")[0]: proxy} if proxy else {}
        return self.send(request, True, timeout, self._verify, proxies=proxies).raw


def _local_peer(connected: socket.socket) -> Optional[Tuple[str, int]]:
    """The other end, if it is on this machine."""
    host, port = connected.getpeername()[:2]
    return (host, port) if is_loopback(host) or host == connected.getsockname()[0] else None


def _unix(path: str) -> socket.socket:
    opened = socket.socket(socket.AF_UNIX)
    try:
        opened.settimeout(5.0)
        opened.connect(path)
    except OSError:
        opened.close()
        raise
    return opened


def pieces(reply: Any, limit_bytes: int, until: deadline.Deadline) -> Iterator[bytes]:
    """An urllib3 reply's body. We inflate it ourselves, a bounded piece at a time."""
    reply.enforce_content_length = True
    gzipped = reply.headers.get("Content-Encoding", "").lower() == "gzip"
    inflater = zlib.decompressobj(16 + zlib.MAX_WBITS)
    total = 0
    for raw in reply.stream(PIECE_BYTES, decode_content=False):
        while raw:
            piece = inflater.decompress(raw, 4 * PIECE_BYTES) if gzipped else raw
            raw = inflater.unconsumed_tail if gzipped else b""
            total += len(piece)
            if total > limit_bytes or len(inflater.unused_data) > PIECE_BYTES:
                raise Problem(f"the reply is over the limit of {limit_bytes // MIB} MiB")
            if until.left_s <= 0:
                raise socket.timeout
            yield_to_ui()
            yield piece
    if until.left_s <= 0:
        raise socket.timeout  # a shut socket looks like the end of a reply that has no length
    if gzipped:
        yield inflater.flush()
        if not inflater.eof:
            raise EOFError


def root_cause(error: BaseException) -> BaseException:
    """Unwraps what requests and urllib3 put around the operating system's error."""
    for _ in range(10):
        nested = [getattr(error, "reason", None), error.__cause__, *error.args, error.__context__]
        inner = next((each for each in nested if isinstance(each, BaseException)), None)
        if inner is None or (isinstance(error, OSError) and isinstance(error.errno, int)):
            break
        error = inner
    return error


def could_not_connect(error: BaseException) -> bool:
    reason = getattr(error.args[0] if error.args else None, "reason", error)
    return isinstance(reason, ConnectTimeoutError)  # which includes a refused connection


def plain_cause(error: BaseException, until: deadline.Deadline) -> str:
    cause = root_cause(error)
    if isinstance(cause, socket.gaierror):
        return "the name is not known"
    if getattr(cause, "errno", None) == errno.ECONNREFUSED:
        return "connection refused"
    if could_not_connect(error):
        return getattr(cause, "strerror", None) or "packets are dropped"
    if isinstance(cause, socket.timeout) or until.left_s <= 0:
        return f"no whole answer in {until.seconds:g} s"
    if isinstance(cause, zlib.error):
        return "the reply's gzip is broken"
    if type(cause).__name__ == "BadStatusLine":
        return "what answers is not HTTP"
    if isinstance(cause, OSError) and cause.strerror and not isinstance(cause, ConnectionError):
        return cause.strerror
    return "the connection closed before the reply was whole"
