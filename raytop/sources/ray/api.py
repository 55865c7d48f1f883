"""Requests to the dashboard, with each version's quirks. They block, so only workers call them."""

import re
import time
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Tuple, TypeVar

from raytop.errors import Problem
from raytop.model import Sources
from raytop.polling.poller import Clock, Key
from raytop.sources.http import jsonstream
from raytop.sources.http.client import Client, Refused
from raytop.sources.ray.fields import integer, record, records, string

LIST_LIMIT = 10_000  # the most that the state API allows
IDS_PER_REQUEST = 200  # the most that fits the dashboard's request line
CACHE_TOO_OLD_S = 10.0
CACHE_REFILL_S = 0.3
HONOURS_IDS, _HONOURS_NOCACHE = (2, 41), (2, 45)

T = TypeVar("T")


class Version(NamedTuple):
    ray_version: str
    session: Optional[str]
    release: Tuple[int, int]


VERSION: Key[Version] = Key(Sources.VERSION)


class Listing(NamedTuple):
    rows: Tuple[Any, ...]
    total: Optional[int]
    cut: bool


def collect(into: List[T], parse: Callable[[Any], Optional[T]]) -> Callable[[Any], None]:
    def take(item: Any) -> None:
        parsed = parse(item)
        if parsed is not None:
            into.append(parsed)

    return take


def only(key: str, value: str) -> str:
    return f"&filter_keys={key}&filter_predicates=%3D&filter_values={value}"


def except_for(key: str, value: str) -> str:
    """Ray applies this one after its limit."""
    return f"&filter_keys={key}&filter_predicates=!%3D&filter_values={value}"


class Api:
    def __init__(self, client: Client, clock: Clock) -> None:
        self.client, self.clock = client, clock
        self.release = (99, 0)
        self._asked_at: Dict[str, float] = {}

    @property
    def bypasses_cache(self) -> bool:
        """Whether this Ray is known to honour `nocache=1`."""
        return _HONOURS_NOCACHE <= self.release < (99, 0)

    def decoded(self, path: str) -> Any:
        with self.client.get(path) as reply:
            return jsonstream.decode(reply.pieces)

    def decoded_if_found(self, path: str) -> Any:
        """None for a 404, which is an answer. Any other refusal is a failure."""
        try:
            return self.decoded(path)
        except Refused as refusal:
            if refusal.status != 404:
                raise
            return None

    def each(self, path: str, opening: str, take: Callable[[Any], None]) -> Any:
        with self.client.get(path) as reply:
            return jsonstream.decode_around(reply.pieces, opening, take)

    def listing(self, name: str, parse: Callable[[Any], Any], query: str = "&detail=1") -> Listing:
        rows: List[Any] = []
        path = f"/api/v0/{name}?limit={LIST_LIMIT}{query}"
        reply = self.each(path, r'"result":\s*\[', collect(rows, parse))
        page = record(reply, "data", "result")
        total, looked_at = integer(page.get("total")), integer(page.get("num_after_truncation"))
        cut = (integer(page.get("num_filtered")) or 0) > LIST_LIMIT
        cut = cut or (looked_at is not None and looked_at < (total or 0))
        return Listing(tuple(rows), total, cut)

    def counts(self, name: str, filters: str) -> Tuple[Optional[int], Optional[int]]:
        """How many rows pass the filters, and how many there are."""
        page = record(self.decoded(f"/api/v0/{name}?limit=1{filters}"), "data", "result")
        return integer(page.get("num_filtered")), integer(page.get("total"))

    def version(self) -> Version:
        reply = record(self.decoded("/api/version"))
        version = string(reply.get("ray_version"))
        if not version:
            where = self.client.access.address.label
            raise Problem(f"{where} is not a Ray dashboard: /api/version names no Ray version.")
        numbers = re.match(r"(\d{1,4})\.(\d{1,4})", version)
        self.release = (int(numbers.group(1)), int(numbers.group(2))) if numbers else (99, 0)
        return Version(version, string(reply.get("session_name")), self.release)

    def metrics_targets(self) -> Tuple[str, ...]:
        groups = records(self.decoded("/api/prometheus/sd"))
        lists = [group["targets"] for group in groups if type(group.get("targets")) is list]
        return tuple(target for targets in lists for target in targets if type(target) is str)

    def refilled(self, paths: List[str]) -> List[str]:
        """These replies carry no time, so in old Ray one that we have not kept warm is suspect."""
        if self.release >= _HONOURS_NOCACHE:
            return paths
        now = self.clock.steady()
        warm = {path: at for path, at in self._asked_at.items() if now - at < CACHE_TOO_OLD_S}
        self._asked_at = {**warm, **dict.fromkeys(paths, now)}
        cold = [path for path in paths if path not in warm]
        for path in cold:
            with self.client.get(path):
                pass
        time.sleep(CACHE_REFILL_S if cold else 0)
        return paths
