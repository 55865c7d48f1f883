"""GET requests to the dashboard, with failures put in plain words."""

import contextlib
import email.utils
import json
import os
import re
import socket
import ssl
import zlib
from http.client import HTTPException
from typing import Any, Callable, Dict, Iterator, NamedTuple, Optional, Union

import requests
import urllib3

from raytop import __version__
from raytop.errors import Problem
from raytop.model import MIB
from raytop.polling.deadline import Deadline
from raytop.sources.http import connection
from raytop.sources.http.address import (
    EVERY_MACHINE,
    Address,
    Token,
    is_loopback,
    is_own_address,
    short_name,
)
from raytop.text import clean

LONGEST_REPLY = 1024 * MIB  # it is decoded as it streams in, so never held whole
LONGEST_CONNECT_S = 3.0
TRANSPORT_ERRORS = (OSError, EOFError, HTTPException, zlib.error, urllib3.exceptions.HTTPError)
_TLS_ERRORS = (requests.exceptions.SSLError, urllib3.exceptions.SSLError)


class Refused(Problem):
    def __init__(self, message: str, status: int, said: str, body: str = "") -> None:
        super().__init__(message)
        self.status, self.said, self.body = status, said, body  # the body is not cleaned


class Reply(NamedTuple):
    headers: Any
    pieces: Iterator[bytes]


class Access(NamedTuple):
    address: Address
    token: Optional[Token] = None
    headers: Dict[str, str] = {}
    verify: Union[bool, str] = True
    socket_path: Optional[str] = None  # a tunnel's near end
    tunnel_failure: Callable[[], Optional[str]] = lambda: None
    tunnel_listener: Callable[[], Optional[str]] = lambda: None  # who listens at its far end

    @property
    def is_local(self) -> bool:
        """Only then does a node's loopback address mean that node, and not this machine."""
        return is_loopback(self.address.host) and not self.socket_path


class Client:
    def __init__(self, access: Access, timeout_s: float) -> None:
        self.access, self.timeout_s = access, timeout_s
        self._where = access.address.label
        self._connector = connection.Connector(
            access.token, access.socket_path, access.tunnel_listener
        )
        self._adapter = connection.Adapter(self._connector, access.verify)
        self._proxy: Optional[str] = None  # in use, once going direct has failed
        self.token_for_nodes: Optional[Token] = None  # set by `note_head`
        self._plain_headers = {"User-Agent": f"raytop/{__version__}", "Accept-Encoding": "gzip"}
        self._headers = {**self._plain_headers, **access.headers}
        if access.token:
            name = "X-Ray-Authorization" if "Authorization" in self._headers else "Authorization"
            self._headers.setdefault(name, f"Bearer {access.token.value}")
        if not access.verify:
            urllib3.disable_warnings()

    def close(self) -> None:
        self._adapter.close()

    def note_head(self, hostname: str, ip: str) -> None:
        """Lets the token go to the nodes only if the dashboard is reached at the head itself.

        Behind a tunnel, a proxy or a forwarded port, a node's address may be any machine here.
        """
        host, token = self.access.address.host, self.access.token
        if token is None or self.access.socket_path or self._proxy:
            direct = False
        elif is_loopback(host):
            direct = is_own_address(ip)
            if short_name(hostname) != short_name(socket.gethostname()):
                direct = direct and ip not in EVERY_MACHINE
                token = token._replace(named=False)  # so the listener's owner is checked
        else:
            direct = ip in (host, self._connector.peer_address) or short_name(host) == short_name(
                hostname
            )
        self.token_for_nodes = token if direct else None

    @contextlib.contextmanager
    def get(self, path: str, limit_bytes: int = LONGEST_REPLY) -> Iterator[Reply]:
        route = path.partition("?")[0]
        with Deadline(self.timeout_s) as until:
            try:
                with _released(self._open(path, until)) as response:
                    body = connection.pieces(response, limit_bytes, until)
                    if response.status != 200:
                        raise self._refusal(route, response, next(body, b""))
                    yield Reply(response.headers, body)
            except TRANSPORT_ERRORS as error:
                raise Problem(self._explain(error, until)) from None
            except (ValueError, RecursionError) as error:
                raise Problem(self._not_ray(route, error)) from None

    def _open(self, path: str, until: Deadline) -> Any:
        if self._proxy:
            with contextlib.suppress(*TRANSPORT_ERRORS):
                return self._through(self._proxy, path, until)
            self._proxy = None
        try:
            return self._send(path, until)
        except TRANSPORT_ERRORS as error:
            if not connection.could_not_connect(error):
                if isinstance(connection.root_cause(error), ConnectionError) and until.left_s > 0:
                    return self._send(path, until)  # a kept connection may have just been closed
                raise
            proxy = self._environment_proxy()
            if proxy:
                with contextlib.suppress(*TRANSPORT_ERRORS):
                    return self._through(proxy, path, until)
            raise

    def _environment_proxy(self) -> Optional[str]:
        if self.access.socket_path or is_loopback(self.access.address.host):
            return None
        url = self.access.address.url
        return requests.utils.select_proxy(url, requests.utils.get_environ_proxies(url))

    def _through(self, proxy: str, path: str, until: Deadline) -> Any:
        response = self._send(path, until, proxy)
        ours = "aiohttp" in response.headers.get("Server", "") or response.status in (200, 401)
        if not ours and not (self._proxy and response.status < 502):
            with _released(response):
                raise ConnectionError  # its own page would hide why going direct failed
        self._proxy = proxy
        return response

    def _send(self, path: str, until: Deadline, proxy: Optional[str] = None) -> Any:
        address = self.access.address
        readable_by_proxy = proxy and address.scheme != "https"
        headers = self._plain_headers if readable_by_proxy else self._headers
        left_s = max(until.left_s, 0.01)
        connect_s = min(LONGEST_CONNECT_S, left_s / 2)
        url = requests.utils.requote_uri(address.url) + path
        return self._adapter.get(url, headers, (connect_s, left_s), proxy)

    def _refusal(self, route: str, response: Any, body: bytes) -> Refused:
        status, said = response.status, _gist(body)
        if status in (401, 403):
            message = self._not_let_in(status, body)
        elif 300 <= status < 400:
            target = re.split("[?#;]", response.headers.get("Location", ""))[0][:100]
            message = (
                f"{self._where} redirects to {target or 'another page'}, probably a login page. "
                "Pass its cookie with --header, or give the dashboard's own address."
            )
        elif status == 404:
            message = (
                f"{self._where} is not a Ray dashboard: it has no {route}. "
                "Check the port (8265) and any path prefix."
            )
        elif status == 429 or "in-progress requests" in said:
            message = "the dashboard is throttling requests, because too many are under way"
        elif status == 400 and b"HTTPS" in body:
            message = f"{self._where} speaks TLS. Start the address with https://."
        else:
            message = f"{self._where} answered {route} with HTTP {status}" + (said and f": {said}")
        return Refused(message, status, said, body[:65536].decode("utf-8", "replace"))

    def _not_let_in(self, status: int, body: bytes) -> str:
        token = self.access.token
        if self._proxy and self.access.address.scheme != "https":
            return (
                f"{self._where} wants a token, but is reached only through a proxy, which could "
                "read it. Use https://, or --via HOST."
            )
        if token and self._connector.withheld_from:
            return (
                f"{self._where} wants a token, but it is {self._connector.withheld_from}, so "
                f"the one in {token.origin} was not sent. If you trust it, use --token-file."
            )
        if body.lstrip().startswith(b"<"):
            return (
                f"{self._where} answered HTTP {status} with a login page. "
                "Pass its cookie or credentials with --header."
            )
        if token:
            return (
                f"{self._where} refused the token in {token.origin}. "
                "Give this cluster's token with --token-file FILE."
            )
        return (
            f"{self._where} wants a token and none was found. "
            "Set RAY_AUTH_TOKEN, or use --token-file FILE (the head has ~/.ray/auth_token)."
        )

    def _not_ray(self, route: str, error: BaseException) -> str:
        start = getattr(error, "doc", "").lstrip()[:4096].lower()
        if start.startswith("<") and re.search("log ?in|sign ?in|password|sso|auth", start):
            return f"{self._where} answers with a login page. Pass its cookie with --header."
        what = "a web page" if start.startswith("<") else f"what raytop cannot read ({error})"
        return (
            f"{self._where} is not a Ray dashboard, or a broken one: {route} gave {what}. "
            "Check the port (8265) and any path prefix."
        )

    def _explain(self, error: BaseException, until: Deadline) -> str:
        root, cause = connection.root_cause(error), connection.plain_cause(error, until)
        tunnel = self.access.socket_path and self.access.tunnel_failure()
        if tunnel:
            return f"the tunnel to {self._where} is down: {tunnel}"
        if isinstance(error, _TLS_ERRORS) and until.left_s > 0:
            return self._bad_tls(root)
        if cause == "connection refused":
            return (
                f"nothing listens at {self._where}. If Ray is running, its dashboard may be on "
                "the head's loopback: use --via HEAD, or give its address with --master URL."
            )
        if connection.could_not_connect(error):
            return (
                f"cannot connect to {self._where}: {cause}. "
                "Check the address, or go through ssh with --via HOST."
            )
        if cause.startswith("no whole answer"):
            return f"{self._where} gave {cause}. If the head is busy, raise --timeout."
        return f"{self._where}: {cause}. Check the port (8265), and http:// or https://."

    def _bad_tls(self, root: BaseException) -> str:
        said = re.sub(r"^\[.*?\] | \(_ssl.*", "", str(root))
        if "certificate" in str(root).lower() or "match" in said:
            return (
                f"the certificate of {self._where} is not trusted ({said}). "
                "Give its authority with --cacert FILE, or skip the check with --insecure."
            )
        return f"{self._where} does not speak TLS as expected ({said}). Try http:// instead."


@contextlib.contextmanager
def _released(response: Any) -> Iterator[Any]:
    """A connection whose reply was read to its end is kept, and any other is closed."""
    try:
        yield response
    finally:
        response.close()
        response.release_conn()


def _gist(body: bytes) -> str:
    """Ray's own sentence in an error reply, if it has one."""
    said = body[:65536].decode("utf-8", "replace")
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        said = str(json.loads(said)["msg"])
    lines = said.strip().splitlines()
    return "" if not lines or lines[0].startswith("<") else clean(lines[-1])[:200]


def trusted_authorities(cacert: Optional[str], insecure: bool) -> Union[bool, str]:
    """The system's bundle comes before certifi's: that is where a site puts its own."""
    if insecure or cacert:
        return False if insecure else str(cacert)
    named = [os.environ.get(name) for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")]
    paths = [*named, ssl.get_default_verify_paths().cafile]
    return next((path for path in paths if path and os.path.exists(path)), True)


def server_time(reply: Reply) -> Optional[float]:
    """The head's clock, to the second."""
    with contextlib.suppress(ValueError, OverflowError):
        parsed = email.utils.parsedate_tz(reply.headers.get("Date") or "")
        if parsed:
            return email.utils.mktime_tz(parsed) + 0.5
    return None
