"""Joins the node summary, the node list and the scrapes into one Node each."""

from typing import Any, Dict, List, Optional, Tuple

from raytop.courtesy import give_way
from raytop.model import ALIVE, DEAD, STALE_S, Gpu, Node, Usage
from raytop.poller import NOTHING, Reading, State
from raytop.sources import dashboard
from raytop.sources.dashboard_nodes import ACCELERATORS, Summary
from raytop.sources.node_metrics import Scrape
from raytop.sources.scrape import scrape_name
from raytop.text import natural_keys

FROZEN_S = 15.0  # a live node's CPU and memory readings never stay the same for this long
_SCRAPE_LEAD_S = 3.0  # a scrape this much older still holds the same reading, or the one before
_MOST_UNREAD_DEVICES = 64
_READINGS = ("util_percent", "mem_used_bytes", "mem_total_bytes", "power_watts", "temperature_c")


def assemble_nodes(state: State, now: float, hostnames: Dict[str, str]) -> List[Node]:
    """`hostnames` is what we knew before: Ray forgets a dead node's name after ten minutes."""
    reading, listing = state.get(dashboard.NODES, NOTHING), state.get(dashboard.NODE_LIST, NOTHING)
    summary: Summary = reading.value or Summary((), {}, {}, 0.0, None, 0)
    listed: Dict[str, Node] = listing.value or {}
    reported = {report.node.id: report.node for report in summary.reports}
    # The list is older than the summary, so it adds only the dead, unless it is all that we have.
    unreported = [
        node
        for node in listed.values()
        if node.id not in reported and (node.state == DEAD or not reported)
    ]
    nodes = []
    for node in (*reported.values(), *unreported):
        give_way()
        changes = _identity(node, listed.get(node.id, node), summary, hostnames)
        if node.state == ALIVE:
            age_s = summary.ages_s.get(node.id)
            if age_s is not None and reading.time is not None:
                age_s += now - reading.time
            changes.update(_readings(node, age_s, state.get(scrape_name(node.id), NOTHING), now))
            unread = _unread_devices(changes.get("gpus", node.gpus), changes["resources"])
            if unread:
                changes["gpus"] = changes.get("gpus", node.gpus) + unread
        nodes.append(node._replace(**changes))
    names = dict(zip((node.id for node in nodes), natural_keys(node.hostname for node in nodes)))
    return sorted(nodes, key=lambda node: (node.state != ALIVE, not node.gpus, names[node.id]))


def _identity(node: Node, listed: Node, summary: Summary, names: Dict[str, str]) -> Dict[str, Any]:
    usage = summary.usage.get(node.id, {}) if node.state == ALIVE else {}
    totals = listed.resources or node.resources
    resources = {
        name: Usage(usage[name].used if name in usage else None, total)
        for name, (_, total) in totals.items()
    }
    ip = node.ip or listed.ip
    start, end = node.start_time or listed.start_time, node.end_time or listed.end_time
    return {
        "hostname": node.hostname or names.get(node.id) or ip or node.id[:8],
        "ip": ip,
        "head": node.head or listed.head,
        "node_type": node.node_type or ("head" if node.head or listed.head else "worker"),
        "start_time": start and start - summary.skew_s,
        "end_time": end and end - summary.skew_s,
        "state_message": listed.state_message or node.state_message,
        "expected_death": node.expected_death or listed.expected_death,
        "resources": resources or usage,
    }


def _readings(node: Node, age_s: Optional[float], scraped: Reading, now: float) -> Dict[str, Any]:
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
    return (*gpus, *(unlisted[index] for index in sorted(unlisted)))


def _unread_devices(gpus: Tuple[Gpu, ...], resources: Dict[str, Usage]) -> Tuple[Gpu, ...]:
    """Some machines report no GPUs though Ray allocates them."""
    if gpus:
        return ()
    model = next((name[17:] for name in resources if name.startswith("accelerator_type:")), None)
    return tuple(
        Gpu(index, model, kind=kind, note="Ray allocates it but has no readings of it")
        for kind in ACCELERATORS
        for index in range(min(int(resources.get(kind, Usage()).total or 0), _MOST_UNREAD_DEVICES))
    )
