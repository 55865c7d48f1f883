"""Reads a log's end and its age from a node's agent. The dashboard tells no log's age."""

import email.utils
from typing import Dict, NamedTuple, Optional, Tuple
from urllib.parse import quote, urlsplit

from raytop.errors import Problem
from raytop.logs.lines import decode
from raytop.sources.http.address import is_host, is_loopback
from raytop.sources.http.metrics_port import MetricsClient
from raytop.sources.ray.api import Api
from raytop.sources.ray.fields import record, string

RETRY_S = 60.0  # an agent's port is often closed
_TIMEOUT_S = 2.0

Endpoint = Tuple[str, int]


class FileEnd(NamedTuple):
    text: str
    age_s: Optional[float]


class Agents:
    def __init__(self, api: Api) -> None:
        self._api, self._client = api, MetricsClient(api.client)
        self._closed_until: Dict[Endpoint, float] = {}

    def of_job(self, submission_id: str) -> Optional[Endpoint]:
        job = record(self._api.decoded(f"/api/jobs/{quote(submission_id, safe='')}"))
        try:
            url = urlsplit(string(job.get("driver_agent_http_address")) or "")
            return (url.hostname, url.port) if url.hostname and url.port else None
        except ValueError:
            return None

    def is_closed(self, agent: Endpoint) -> bool:
        host = agent[0]
        if not is_host(host) or (is_loopback(host) and not self._api.client.access.is_local):
            return True
        return self._api.clock.steady() < self._closed_until.get(agent, float("-inf"))

    def read(self, agent: Endpoint, name: str, size: int) -> Optional[FileEnd]:
        """The last `size` bytes of a file in the node's log folder; None if they cannot be had."""
        if self.is_closed(agent):
            return None
        path, wanted = f"/logs/{quote(name, safe='')}", {"Range": f"bytes=-{size}"}
        try:
            answer = self._client.get(*agent, path, wanted, _TIMEOUT_S)
        except Problem as problem:
            if not str(problem).endswith(("HTTP 404", "HTTP 416")):  # one file, missing or empty
                self._closed_until[agent] = self._api.clock.steady() + RETRY_S
            return None
        if "Last-Modified" not in answer.headers:
            return None  # a proxy's own page, and not a file
        text = decode(answer.body[-size:])
        if len(answer.body) >= size:  # it starts inside a line
            text = text[min(text.find(end) % (len(text) + 1) for end in "\r\n") :]
        # Both times are the node's own, so its clock may be off.
        sent, written = (_time(answer.headers.get(key)) for key in ("Date", "Last-Modified"))
        return FileEnd(text, max(sent - written, 0) if sent and written else None)


def _time(header: Optional[str]) -> Optional[float]:
    try:
        parts = email.utils.parsedate_tz(header or "")
        return email.utils.mktime_tz(parts) if parts else None
    except (ValueError, OverflowError):
        return None
