"""Where a lab keeps its files, and how to ask its dashboard."""

import json
import os
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

NAME = os.environ.get("RAYLAB", "raylab")
STATE = Path(tempfile.gettempdir(), NAME)
DASHBOARD = "http://127.0.0.1:8265"
MACHINES = {  # hostname: (address, GPUs)
    "head": ("127.0.0.10", 0),
    **{f"gpu-{letter}": (f"127.0.0.{11 + n}", 8) for n, letter in enumerate("abcdef")},
    "small": ("127.0.0.17", 2),
}


def request(url, body=None):
    """Return the status, content type and text. With a body it is a POST."""
    token = (STATE / "token").read_text()
    headers = {
        "Content-Type": "application/json",
        **({"Authorization": f"Bearer {token}"} if token else {}),
    }
    data = None if body is None else json.dumps(body).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        reply = opener.open(urllib.request.Request(url, data, headers), timeout=60)
    except urllib.error.HTTPError as error:
        reply = error
    return reply.code, reply.headers.get("Content-Type"), reply.read().decode()
