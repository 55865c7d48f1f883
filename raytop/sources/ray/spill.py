"""What each node's object store has spilled to disk."""

from typing import FrozenSet, Optional

from raytop.model import Cluster, Node, percent
from raytop.sources.ray.meter import Meters
from raytop.sources.ray.metrics import Series, scraped
from raytop.sources.ray.nodes import NODES, live_nodes
from raytop.sources.ray.route import Context, JoinContext, Route

_STORED, _MOVED = "ray_object_store_memory", "ray_spill_manager_objects_bytes"
_MAY_SPILL_PERCENT = 50.0


class _SpillMeters(Meters):
    pass


def _filling_nodes(context: Context) -> FrozenSet[str]:
    summary = context.value(NODES)
    return frozenset(
        node.id
        for node in (live_nodes(summary) if summary else ())
        if (percent(node.object_store_used_bytes, node.object_store_total_bytes) or 0)
        >= _MAY_SPILL_PERCENT
    )


SERIES = Series((_STORED,), (_STORED, _MOVED), _filling_nodes)


def _join(cluster: Cluster, context: JoinContext) -> Cluster:
    context.kept(_SpillMeters).forget_old(context.now)
    return cluster._replace(nodes=tuple(_with_spill(node, context) for node in cluster.nodes))


def _with_spill(node: Node, context: JoinContext) -> Node:
    samples, at, _ = scraped(context, SERIES, node.id)
    values = {
        each.labels.get("Location") or each.labels.get("State"): each.value for each in samples
    }
    if at is None or "SPILLED" not in values:
        return node
    on_disk = values["SPILLED"]
    # What is on disk falls as objects are freed; "Spilled" only ever rises.
    ever = values.get("Spilled", on_disk)
    spilling: Optional[bool] = bool(values.get("PendingSpill"))
    if ever:
        rise = context.kept(_SpillMeters).rise(node.id, {"bytes": ever}, at, None)
        spilling = spilling or (None if rise.lifetime else rise.amounts["bytes"] > 0)
    return node._replace(spilled_bytes=int(on_disk), spilling=spilling)


# The dashboard says nothing of spilling, so this route only joins.
ROUTE = Route("spill", lambda _: None, _join, wanted=lambda _: False)
