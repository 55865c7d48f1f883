"""Joins the summary, the list and the scrapes into nodes."""

from typing import Any, Dict, List, Optional, Set, Tuple

from raytop.latency import yield_to_ui
from raytop.model import ALIVE, DEAD, STALE_S, Gpu, Node, Usage
from raytop.polling.poller import Reading
from raytop.sources.ray.clocks import corrected
from raytop.sources.ray.metrics import Scrape, scrape_name
from raytop.sources.ray.nodes import NODE_CLOCKS, NODE_LIST, NODES, Summary, live_nodes
from raytop.sources.ray.route import JoinContext
from raytop.text import natural_keys

FROZEN_S = 15.0  # a live node's CPU and memory readings never stay the same for this long
_SCRAPE_LEAD_S = 3.0  # a scrape this much older still holds the same reading, or the one before
_READINGS = ("util_percent", "mem_used_bytes", "mem_total_bytes", "power_watts", "temperature_c")
_DOUBTED = "none that look new, but its clock may be behind"


def join_live_nodes(context: JoinContext) -> List[Node]:
    """By name."""
    reading = context.reading(NODES)
    summary: Summary = reading.value or Summary()
    listed = _listed(context)
    checked = corrected(summary.clocks, context.value(NODE_CLOCKS))
    waited_s = 0.0 if reading.time is None else context.now - reading.time
    nodes = []
    # The list is older than the summary, so it stands in only when it is all that we have.
    for node in [report.node for report in summary.reports] or listed.values():
        if node.state != ALIVE:
            continue
        yield_to_ui()
        resources = summary.resources.get(node.id)
        changes = _with_listed(node, listed, resources.usage if resources else {}, context.skew_s)
        age_s = None if node.id in checked.doubted else checked.ages_s.get(node.id)
        scraped = context.reading(scrape_name(node.id))
        age_s = None if age_s is None else age_s + waited_s
        changes.update(_best_readings(node, age_s, scraped, context.now))
        if node.id in checked.doubted and "age_s" not in changes:
            changes["note"] = _DOUBTED
        nodes.append(node._replace(**changes))
    return _by_name(nodes)


def join_dead_nodes(context: JoinContext) -> List[Node]:
    summary = context.value(NODES) or Summary()
    reported = [report.node for report in summary.reports if report.node.state == DEAD]
    alive = {node.id for node in live_nodes(summary)}
    return context.cached(_dead_nodes, reported, alive, _listed(context), context.skew_s)


def _dead_nodes(
    reported: List[Node], alive: Set[str], listed: Dict[str, Node], skew_s: float
) -> List[Node]:
    known = {**listed, **{node.id: node for node in reported}}
    dead = [node for node in known.values() if node.state == DEAD and node.id not in alive]
    return _by_name([node._replace(**_with_listed(node, listed, {}, skew_s)) for node in dead])


def _listed(context: JoinContext) -> Dict[str, Node]:
    listing = context.value(NODE_LIST)
    return listing.by_id if listing else {}


def _by_name(nodes: List[Node]) -> List[Node]:
    keys = natural_keys(node.hostname for node in nodes)
    return [nodes[at] for at in sorted(range(len(nodes)), key=keys.__getitem__)]


def _with_listed(
    node: Node, all_listed: Dict[str, Node], usage: Dict[str, Usage], skew_s: float
) -> Dict[str, Any]:
    listed = all_listed.get(node.id, node)
    resources = dict(listed.resources or node.resources)
    for name in usage.keys() & resources.keys():
        used, total = usage[name], resources[name].total
        # Ray's text rounds bytes.
        resources[name] = used if used.total == total else Usage(used.used, total)
    ip = node.ip or listed.ip
    start, end = node.start_time or listed.start_time, node.end_time or listed.end_time
    return {
        "hostname": node.hostname or ip or node.id[:8],
        "ip": ip,
        "head": node.head or listed.head,
        "node_type": node.node_type or ("head" if node.head or listed.head else "worker"),
        "start_time": start and start - skew_s,
        "end_time": end and end - skew_s,
        "state_message": listed.state_message or node.state_message,
        "expected_death": node.expected_death or listed.expected_death,
        "resources": resources or usage,
        "labels": listed.labels,
    }


def _best_readings(
    node: Node, age_s: Optional[float], scraped: Reading, now: float
) -> Dict[str, Any]:
    scrape: Optional[Scrape] = scraped.value
    if scrape and scraped.time is not None and (scrape.gpus or (scrape.host and not node.gpus)):
        frozen = scraped.time - scrape.changed_at > FROZEN_S
        scrape_age_s = now - (scrape.changed_at if frozen else scraped.time)
        if age_s is None or scrape_age_s <= age_s + _SCRAPE_LEAD_S:
            stale = age_s is None or age_s > STALE_S
            return {
                **scrape.host,
                "gpus": _scraped_gpus(node.gpus, scrape.gpus, stale),
                "age_s": round(scrape_age_s, 1),
                "source": "metrics",
            }
    if age_s is None:
        return {"note": "its Ray agent has not reported"}
    return {"age_s": round(age_s, 1), "source": "dashboard"}


def _scraped_gpus(listed: Tuple[Gpu, ...], scraped: Dict[int, Gpu], stale: bool) -> Tuple[Gpu, ...]:
    """What a scrape lacks comes from the summary, unless that is too old to stand beside it."""
    gpus = []
    unlisted = dict(scraped)
    for gpu in listed:
        new = unlisted.pop(gpu.index, None) if gpu.kind in ("GPU", "MIG") else None
        readings: Dict[str, Any] = {}
        for field in _READINGS:
            value = getattr(new, field) if new else None
            readings[field] = getattr(gpu, field) if value is None and not stale else value
        if gpu.util_percent is None:
            readings["util_percent"] = None  # old Ray exports "not supported" as 0
        gpus.append(gpu._replace(**readings))
    if listed and not stale:
        return tuple(gpus)  # the series of a GPU that is lost may linger
    return (*gpus, *(unlisted[index] for index in sorted(unlisted)))
