"""Who listens on a local port. On a shared login node that can be anyone."""

import os
import socket
import sys
from typing import Iterator, Optional, Set, Tuple

_LISTEN = "0A"
_TABLES = ("/proc/net/tcp", "/proc/net/tcp6")


def foreign_listener_at(host: str, port: int) -> Optional[str]:
    """Who listens there, unless it is this user or root."""
    if not os.path.exists(_TABLES[0]):
        return None  # not Linux, so not a login node
    owners = _owners(host, port)
    if not owners:
        return "a listener that /proc/net/tcp does not list"
    foreign_uids = owners - {0, os.getuid()}
    return f"a listener of another user (uid {min(foreign_uids)})" if foreign_uids else None


def _owners(host: str, port: int) -> Set[int]:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    wanted = _unmapped(socket.inet_pton(family, host.partition("%")[0]))
    owners: Set[int] = set()
    for table in _TABLES if len(wanted) == 4 else _TABLES[1:]:
        for address, uid in _listeners(table, port):
            if address == wanted or not any(address):
                owners.add(uid)
        if owners:
            break  # the kernel too prefers an IPv4 listener to a dual-stack one
    return owners


def _listeners(table: str, port: int) -> Iterator[Tuple[bytes, int]]:
    try:
        with open(table, encoding="ascii") as lines:
            next(lines, None)
            for line in lines:
                cells = line.split()
                if cells[3] != _LISTEN:
                    return  # listeners come first, and a login node has very many connections
                words, _, number = cells[1].partition(":")
                if int(number, 16) == port:
                    starts = range(0, len(words), 8)
                    packed = (int(words[n : n + 8], 16).to_bytes(4, sys.byteorder) for n in starts)
                    yield _unmapped(b"".join(packed)), int(cells[7])
    except OSError:
        return


def _unmapped(address: bytes) -> bytes:
    return address[12:] if address.startswith(bytes(10) + b"\xff\xff") else address
