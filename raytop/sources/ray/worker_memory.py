"""The memory of Ray's workers on the few fullest nodes, to tell which of them grows."""

from typing import Dict, List, Optional, Tuple

from raytop.model import STALE_S, Cluster, Node, Process, Sources, percent
from raytop.polling.poller import Key
from raytop.sources.ray.fields import integer, record, records
from raytop.sources.ray.nodes import NODES, Summary, live_nodes
from raytop.sources.ray.route import SLOW_S, FetchContext, JoinContext, Route

WORKERS: Key[Dict[str, Tuple[Process, ...]]] = Key(Sources.WORKER_MEMORY)  # by node id
READ_FROM_PERCENT, MOST_NODES, MOST_WORKERS = 60.0, 4, 16


def _fill(node: Node) -> float:
    return percent(node.mem_used_bytes, node.mem_total_bytes) or 0.0


def _fullest(summary: Optional[Summary]) -> List[str]:
    nodes = sorted(live_nodes(summary) if summary else (), key=_fill, reverse=True)
    return [node.id for node in nodes[:MOST_NODES] if _fill(node) >= READ_FROM_PERCENT]


def _wanted(context: FetchContext) -> List[str]:
    return context.cached(_fullest, context.value(NODES))


def _fetch(context: FetchContext) -> Dict[str, Tuple[Process, ...]]:
    found = {}
    for node_id in _wanted(context):
        detail = record(context.api.decoded(f"/nodes/{node_id}?nocache=1"), "data", "detail")
        workers = [
            Process(integer(each.get("pid")) or 0, integer(record(each, "memoryInfo").get("rss")))
            for each in records(detail.get("workers"))
        ]
        found[node_id] = tuple(sorted(workers, key=lambda w: -(w.mem_bytes or 0))[:MOST_WORKERS])
    return found


def _join(cluster: Cluster, context: JoinContext) -> Cluster:
    found, read_at = context.value(WORKERS), context.reading(WORKERS).time
    if not found or read_at is None or context.now - read_at > SLOW_S + STALE_S:
        return cluster
    nodes = (n._replace(workers=found[n.id]) if n.id in found else n for n in cluster.nodes)
    return cluster._replace(nodes=tuple(nodes))


ROUTE = Route(WORKERS, _fetch, _join, SLOW_S, _wanted, needs=(NODES,))
