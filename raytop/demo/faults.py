"""Ways for a reply to go wrong, for `Demo.inject`.

A fault gets the reply that was due. It returns another, or None once it has used the wire itself.
"""

import json
import time
import zlib
from typing import Any, Callable, Optional

from raytop.demo.server import Reply, Wire, plain

Fault = Callable[[Reply, Wire], Optional[Reply]]
DRIP_S = 0.02


def status(code: int, text: str = "Too many requests are in progress.") -> Fault:
    return lambda reply, wire: plain(code, text)


def rewrite(change: Callable[[Any], Any]) -> Fault:
    """Passes the decoded JSON through `change`."""

    def fault(reply: Reply, wire: Wire) -> Reply:
        if "json" not in reply.content_type:
            return reply
        return reply._replace(body=json.dumps(change(json.loads(reply.body))).encode())

    return fault


def hang_up(reply: Reply, wire: Wire) -> None:
    pass


def hang(reply: Reply, wire: Wire) -> None:
    wire.wait_for_hang_up()


def drip(reply: Reply, wire: Wire) -> None:
    wire.send(wire.head(reply))
    _drip(reply.body, wire)


def drip_headers(reply: Reply, wire: Wire) -> None:
    _drip(wire.head(reply)[:-2] + b"X-Padding: " + b"x" * 50000, wire)


def _drip(data: bytes, wire: Wire) -> None:
    for position in range(len(data)):
        wire.send(data[position : position + 1])
        time.sleep(DRIP_S)


def stop_half_way(reply: Reply, wire: Wire) -> None:
    wire.send(wire.head(reply) + reply.body[: len(reply.body) // 2])


def stall_half_way(reply: Reply, wire: Wire) -> None:
    stop_half_way(reply, wire)
    wire.wait_for_hang_up()


def html(reply: Reply, wire: Wire) -> Reply:
    return Reply(200, b"<!DOCTYPE html><html><title>Sign in</title></html>", "text/html")


def endless(reply: Reply, wire: Wire) -> None:
    wire.send(wire.head(reply._replace(gzip=False), sized=False) + b'{"data": {"summary": ["')
    while True:
        wire.send(b"x" * (1 << 16))


def gzip_bomb(reply: Reply, wire: Wire) -> Reply:
    """4 GiB of spaces in 4 MB. After a full flush, every block compresses to the same bytes."""
    packer, block = zlib.compressobj(9, zlib.DEFLATED, 31), b" " * (1 << 20)
    first, again = (packer.compress(block) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return reply._replace(body=first + again * 4095, gzip=True)


def deep_nesting(reply: Reply, wire: Wire) -> Reply:
    nest = b"[" * 200000 + b"]" * 200000
    return Reply(200, b'{"data": {"summary": [%s], "result": {"result": [%s]}}}' % (nest, nest))
