"""The load on Serve's deployments, from the series of their replicas and their callers."""

from collections import defaultdict
from typing import DefaultDict, Dict, Hashable, List, NamedTuple, Optional, Sequence, Tuple

from raytop.model import Cluster, Deployment, Replica
from raytop.sources.prometheus import Sample
from raytop.sources.ray.fields import integer, string
from raytop.sources.ray.meter import Meters, Rise, Totals
from raytop.sources.ray.metrics import scraped
from raytop.sources.ray.route import Joining
from raytop.sources.ray.serve import FIELDS, SERIES

_COUNTERS = ("requests", "errors", "latency_ms", "timed")
_CALLERS_FIELDS = ("queued_ms", "routed")


class _LoadMeters(Meters):
    pass


class _Read(NamedTuple):
    values: DefaultDict[str, float]
    at: float


class _Load:
    """The samples of all nodes, added up over routes and engines."""

    def __init__(self, deployments: Sequence[Deployment]) -> None:
        self.replicas: Dict[Optional[str], _Read] = {}
        self.callers: DefaultDict[str, Dict[Hashable, _Read]] = defaultdict(dict)  # by label
        self._deployments = deployments

    def take(self, node_id: str, sample: Sample, at: float) -> None:
        field, label = FIELDS[sample.name], sample.labels.get
        blank = _Read(defaultdict(float), at)
        if field in _CALLERS_FIELDS:
            callers = self.callers[string(f"{label('application')}/{label('deployment')}") or ""]
            read = callers.setdefault((node_id, label("actor_id"), label("WorkerId")), blank)
        else:
            replica_id = label("replica") or label("ReplicaId") or self._engine_of(node_id, sample)
            read = self.replicas.setdefault(string(replica_id), blank)
        before = read.values[field]
        is_share = field == "kv_cache"
        read.values[field] = max(before, sample.value) if is_share else before + sample.value

    def _engine_of(self, node_id: str, sample: Sample) -> Optional[str]:
        """Older vLLM names no replica. Serve LLM names a deployment after its model."""
        model = sample.labels.get("model_name", "").replace("/", "--").replace(".", "_")
        serving = (each for each in self._deployments if (each.name or "").endswith(f":{model}"))
        replicas = (replica for each in serving for replica in each.replicas if not replica.error)
        return next((replica.id for replica in replicas if replica.node_id == node_id), None)


def with_load(
    deployments: Sequence[Deployment], cluster: Cluster, joining: Joining
) -> List[Deployment]:
    load = _Load(deployments)
    for node in cluster.nodes:
        samples, at, _ = scraped(joining, SERIES, node.id)
        for sample in samples:
            load.take(node.id, sample, at or 0.0)
    joining.kept(_LoadMeters).forget_old(joining.now)
    return [_measured(each, load, cluster.time, joining) for each in deployments]


def _measured(deployment: Deployment, load: _Load, wall: float, joining: Joining) -> Deployment:
    meters = joining.kept(_LoadMeters)
    running = [each for each in deployment.replicas if each.state in ("RUNNING", "ALIVE")]
    reads = {each.id: load.replicas[each.id] for each in running if each.id in load.replicas}
    rises = []
    for replica in running:
        if replica.id in reads:
            values, at = reads[replica.id]
            # A counter is exported only once it has counted something.
            totals: Totals = {name: values.get(name, 0.0) for name in _COUNTERS}
            if "tokens" in values:
                totals["tokens"] = values["tokens"]
            lived_s = replica.start_time and wall - (joining.now - at) - replica.start_time
            rises.append(meters.rise(replica.id, totals, at, lived_s))
    waits = [
        meters.rise((deployment.label, caller), dict(values), at, None)
        for caller, (values, at) in load.callers[deployment.label].items()
    ]
    gauges = {key: dict(read.values) for key, read in reads.items()}

    def added(name: str) -> Optional[int]:
        known = [values[name] for values in gauges.values() if name in values]
        return integer(sum(known)) if known else None

    caches = [100 * values["kv_cache"] for values in gauges.values() if "kv_cache" in values]
    return deployment._replace(
        replicas=tuple(
            each._replace(ongoing_requests=integer(gauges.get(each.id, {}).get("ongoing")))
            for each in deployment.replicas
        ),
        requests_per_s=_rate(rises, "requests"),
        errors_per_s=_rate(rises, "errors"),
        latency_s=_mean_s(rises, "latency_ms", "timed"),
        queued_s=_mean_s(waits, "queued_ms", "routed"),
        ongoing_requests=added("ongoing"),
        tokens_per_s=_rate(rises, "tokens"),
        waiting_requests=added("waiting"),
        kv_cache_percent=round(sum(caches) / len(caches), 1) if caches else None,
        lifetime=any(_are_lifetime(each) for each in (rises, waits)),
        note=deployment.note or _missing(running, tuple(reads), joining),
    )


def _are_lifetime(rises: Sequence[Rise]) -> bool:
    return bool(rises) and all(rise.lifetime for rise in rises)


def _rate(rises: Sequence[Rise], name: str) -> Optional[float]:
    known = [rate for rate in (rise.per_s(name) for rise in rises) if rate is not None]
    return round(sum(known), 3) if known else None


def _mean_s(rises: Sequence[Rise], milliseconds: str, count: str) -> Optional[float]:
    """A lifetime's totals would outweigh a minute's, so the two are never mixed."""
    chosen = [rise.amounts for rise in rises if not rise.lifetime or _are_lifetime(rises)]
    requests = sum(each.get(count, 0) for each in chosen)
    total_s = sum(each.get(milliseconds, 0) for each in chosen) / 1000
    return round(total_s / requests, 4) if requests >= 1 else None


def _missing(running: Sequence[Replica], read: Tuple[str, ...], joining: Joining) -> Optional[str]:
    unread = [replica for replica in running if replica.id not in read]
    if not unread:
        return None
    why = scraped(joining, SERIES, unread[0].node_id).missing or "Serve has exported no series yet"
    if read:
        return f"rates cover {len(read)} of {len(running)} replicas: {why}"
    return f"requests, latency and time queued are unknown: {why}"
