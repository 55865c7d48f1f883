"""Where the dashboard is and how to be let in, from the flags and Ray's own environment."""

import base64
import json
import os
import re
import socket
from typing import Dict, List, Mapping, NamedTuple, Optional, Sequence, Tuple
from urllib.parse import unquote, urlsplit

from raytop import text
from raytop.errors import UsageError

DEFAULT_URL = "http://127.0.0.1:8265"
DASHBOARD_PORT = 8265
# What any machine calls itself. Only a test rig gives its nodes other loopback addresses.
EVERY_MACHINE = ("127.0.0.1", "127.0.1.1", "0.0.0.0", "::1", "::", "localhost")
_OTHER_RAY_PORTS = (6379, 10001)
_HOST = re.compile(r"\w[\w.-]*|[0-9a-fA-F:.]*:[0-9a-fA-F:.]*(%[\w.]+)?", re.ASCII)
_LONGEST_TOKEN = 16384


class Address(NamedTuple):
    scheme: str
    host: str
    port: int
    prefix: str = ""
    login: Optional[str] = None  # user:password, for a proxy in front of the dashboard

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.label}"

    @property
    def label(self) -> str:
        usual = self.port == {"http": 80, "https": 443}[self.scheme]
        return bracket(self.host) + ("" if usual else f":{self.port}") + self.prefix


class Token(NamedTuple):
    value: str
    origin: str  # for messages
    named: bool  # by --token-file, so it may go to any listener


def bracket(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def is_host(name: str) -> bool:
    return bool(_HOST.fullmatch(name))


def is_loopback(host: str) -> bool:
    """Also the wildcard addresses, which reach this machine."""
    host = host.lower().replace("::ffff:", "")
    return host in ("localhost", "::1", "::", "0.0.0.0") or bool(re.fullmatch(r"127[\d.]+", host))


def is_own_address(ip: str) -> bool:
    """Whether this machine has that address. Binding sends nothing."""
    try:
        family, _, _, _, where = socket.getaddrinfo(ip, 0, flags=socket.AI_NUMERICHOST)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as trial:
            trial.bind(where)
    except (OSError, ValueError):
        return False
    return True


def short_name(name: str) -> str:
    """`gpu01` for `gpu01.example.org`. An address stays whole."""
    return name if name.replace(".", "").isdigit() else name.partition(".")[0].lower()


def find_address(given: Optional[str], environ: Mapping[str, str]) -> Address:
    if given is not None:
        return parse_address(given, "--master")
    if environ.get("RAY_API_SERVER_ADDRESS", "").strip():
        return parse_address(environ["RAY_API_SERVER_ADDRESS"], "RAY_API_SERVER_ADDRESS")
    pasted = environ.get("RAY_ADDRESS", "").strip() or "auto"
    address = parse_address(pasted, "RAY_ADDRESS")
    # Without a scheme this variable names Ray's own port, whatever its number.
    return address if "://" in pasted else address._replace(port=DASHBOARD_PORT)


def parse_address(pasted: str, origin: str = "--master") -> Address:
    pasted = pasted.strip()
    if pasted in ("auto", "local"):
        pasted = DEFAULT_URL
    named = re.match(r"(\w+)://", pasted)
    scheme, rest = (named.group(1).lower(), pasted[named.end() :]) if named else ("", pasted)
    if rest.count(":") > 1 and is_host(rest):
        rest = bracket(rest)
    shown = text.clean(pasted.rpartition("@")[2])
    wrong = UsageError(f"{origin} '{shown}' is not an address; it looks like http://HOST:8265")
    try:
        parts = urlsplit("//" + rest)
        host, port = parts.hostname or "", parts.port
    except ValueError:
        raise wrong from None
    known = scheme in ("", "http", "https", "ray")
    if not known or not is_host(host) or port == 0 or not rest.isprintable() or " " in parts.path:
        raise wrong
    if scheme == "ray" or port in _OTHER_RAY_PORTS:
        port = DASHBOARD_PORT
    login = None
    if parts.username:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        text.hide(unquote(parts.password or ""))
    return Address(
        scheme="https" if scheme == "https" else "http",
        host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host),
        port=port or {"http": 80, "https": 443}.get(scheme, DASHBOARD_PORT),
        prefix=re.sub(r"/index\.html$", "", parts.path).rstrip("/"),
        login=login,
    )


def find_token(
    token_file: Optional[str], environ: Mapping[str, str], job_token: Optional[str] = None
) -> Optional[Token]:
    """In Ray's own order, after --token-file and the token found in a Slurm job."""
    if token_file is not None:
        return _token(_read_token(token_file, "--token-file"), token_file, named=True)
    if job_token is not None:
        return _token(job_token, "the Slurm job")
    if environ.get("RAY_AUTH_TOKEN", "").strip():
        return _token(environ["RAY_AUTH_TOKEN"], "RAY_AUTH_TOKEN")
    path = environ.get("RAY_AUTH_TOKEN_PATH")
    if path:
        return _token(_read_token(path, "RAY_AUTH_TOKEN_PATH"), path)
    usual = "~/.ray/auth_token"
    try:
        return _token(_read_token(usual, usual), usual)
    except UsageError:
        return None


def _read_token(path: str, origin: str) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(_LONGEST_TOKEN + 1).decode("utf-8-sig", "replace")
    except OSError as error:
        raise UsageError(f"cannot read {origin} {path}: {error.strerror}") from None


def _token(value: str, origin: str, named: bool = False) -> Token:
    value = value.strip()
    if not re.fullmatch(r"[!-~]+", value) or len(value) > _LONGEST_TOKEN:
        fault = "is not one word of ASCII" if value else "is empty"
        raise UsageError(f"the token in {origin} {fault}")
    text.hide(value)
    return Token(value, origin, named)


def find_headers(
    given: Sequence[str], environ: Mapping[str, str], address: Address
) -> Dict[str, str]:
    """Messages never quote a header: its value is often a secret."""
    pairs: List[Tuple[str, str, str]] = []
    if address.login:
        basic = base64.b64encode(address.login.encode("utf-8", "replace")).decode()
        pairs.append(("the address", "Authorization", f"Basic {basic}"))
    try:
        inherited = json.loads(environ.get("RAY_JOB_HEADERS") or "{}").items()
    except (ValueError, AttributeError):
        raise UsageError('RAY_JOB_HEADERS must be a JSON object, like {"Name": "value"}') from None
    pairs += [("RAY_JOB_HEADERS", name, str(value)) for name, value in inherited]
    for header in given:
        name, colon, value = header.partition(":")
        pairs.append(("--header", name if colon else "", value))
    headers = {}
    for origin, name, value in pairs:
        name, value = name.strip(), value.strip()
        if not re.fullmatch(r"[\w.-]+", name, re.ASCII) or not re.fullmatch(r"[ -~]*", value):
            raise UsageError(f"{origin}: a header is 'Name: value', on one line, in ASCII")
        if re.search("auth|token|cookie|key|secret", name.lower()):
            text.hide(value.rpartition(" ")[2])
        headers[name.title()] = value
    return headers
