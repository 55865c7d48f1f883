"""Nodes: fetches the summary and the list, and joins them with the scrapes."""

import re
import time
from typing import (
    Any,
    Dict,
    Hashable,
    List,
    NamedTuple,
    Optional,
    Tuple,
)

from raytop.latency import yield_to_ui
from raytop.model import (
    ALIVE,
    DEAD,
    STALE_S,
    Disk,
    Gpu,
    Node,
    Sources,
    Usage,
)
from raytop.polling.poller import NOTHING, Reading, State
from raytop.sources.http import jsonstream
from raytop.sources.http.client import server_time
from raytop.sources.ray.api import (
    CACHE_REFILL_S,
    CACHE_TOO_OLD_S,
    Api,
)
from raytop.sources.ray.devices import ACCELERATORS, Worker, devices, listed_worker
from raytop.sources.ray.fields import (
    amounts,
    identifier,
    integer,
    moment,
    number,
    numbers,
    record,
    records,
    string,
)
from raytop.sources.ray.metrics import Scrape, scrape_name
from raytop.sources.ray.route import SLOW_S, Known, Route
from raytop.text import clean, natural_keys

_EXPECTED_DEATHS = ("EXPECTED_TERMINATION", "AUTOSCALER_DRAIN_IDLE")
_USAGE_LINE = re.compile(r"^ ?([\d.e+-]+)([KMGT]iB|B)?/([\d.e+-]+)([KMGT]iB|B)? (\S+)", re.M)
_BYTES = {"": 1, "B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}
_CAMEL_CASED = {"objectStoreMemory": "object_store_memory"}
FROZEN_S = 15.0  # a live node's CPU and memory readings never stay the same for this long
_SCRAPE_LEAD_S = 3.0  # a scrape this much older still holds the same reading, or the one before
_MOST_UNREAD_DEVICES = 64
_READINGS = ("util_percent", "mem_used_bytes", "mem_total_bytes", "power_watts", "temperature_c")


class NodeReport(NamedTuple):
    node: Node  # its times are on the head's clock
    reported_at: Optional[float]  # on the node's clock
    metrics_port: Optional[int]
    session: Optional[str]
    workers: Tuple[Worker, ...]  # old Ray lists them under the wrong node


class Summary(NamedTuple):
    reports: Tuple[NodeReport, ...]
    usage: Dict[str, Dict[str, Usage]]  # by node id
    ages_s: Dict[str, float]  # of each node's readings, when the reply came
    skew_s: float  # the head's clock less ours
    session: Optional[str]
    skipped: int
    membership: Hashable = None  # changes when a node comes, goes or dies
    task_workers: Tuple[Optional[str], ...] = ()  # that hold accelerators


def node_report(entry: Any) -> Optional[NodeReport]:
    raylet = record(entry, "raylet")
    node_id = identifier(raylet.get("nodeId"))
    if not node_id:
        return None
    ip = string(raylet.get("nodeManagerAddress")) or string(entry.get("ip"))
    hostname = string(entry.get("hostname")) or string(raylet.get("nodeManagerHostname"))
    death = record(raylet, "deathInfo")
    reason = string(death.get("reason")) or ""
    totals = amounts(raylet.get("resourcesTotal"))
    dead = raylet.get("state") == DEAD
    node = Node(
        id=node_id,
        hostname=hostname or "",
        ip=ip,
        state=DEAD if dead else ALIVE,
        head=raylet.get("isHeadNode") is True,
        node_type=string(raylet.get("nodeTypeName")),
        start_time=moment(raylet.get("startTimeMs")),
        end_time=moment(raylet.get("endTimeMs")),
        state_message=string(raylet.get("stateMessage"))
        or reason.lower().replace("_", " ")
        or None,
        expected_death=reason in _EXPECTED_DEATHS,
        resources={_CAMEL_CASED.get(name, name): Usage(None, totals[name]) for name in totals},
        # A dead node keeps its last readings, which would look like idle GPUs.
        **({} if dead else _readings(entry, raylet)),
    )
    session = re.search(r"session_[\d_-]+", string(raylet.get("rayletSocketName")) or "")
    workers = map(listed_worker, records(raylet.get("coreWorkersStats")))
    return NodeReport(
        node,
        None if dead else number(entry.get("now")),
        integer(raylet.get("metricsExportPort")),
        session.group() if session else None,
        tuple(worker for worker in workers if worker),
    )


def _readings(entry: Dict[str, Any], raylet: Dict[str, Any]) -> Dict[str, Any]:
    total, available, _, used = numbers(entry.get("mem"), 4)
    if used is None and total is not None and available is not None:
        used = total - available
    sent, received = numbers(entry.get("network"), 2)
    sending, receiving = numbers(entry.get("networkSpeed"), 2)
    reading, writing, reads, writes = numbers(entry.get("diskIoSpeed"), 4)
    stored = integer(raylet.get("objectStoreUsedMemory"))
    room = integer(raylet.get("objectStoreAvailableMemory"))
    # Before a node's first statistics Ray gives 0 of 0.
    store_bytes = stored + room or None if stored is not None and room is not None else None
    disks = record(entry, "disk")
    return {
        "cpu_percent": number(entry.get("cpu")),
        "cpu_count": numbers(entry.get("cpus"), 1)[0],
        "mem_used_bytes": integer(used),
        "mem_total_bytes": integer(total),
        "mem_available_bytes": integer(available),
        "mem_shared_bytes": integer(entry.get("shm")),
        "object_store_used_bytes": stored if store_bytes else None,
        "object_store_total_bytes": store_bytes,
        "net_rx_bytes_per_s": receiving,
        "net_tx_bytes_per_s": sending,
        "net_rx_bytes": integer(received),
        "net_tx_bytes": integer(sent),
        "disk_read_bytes_per_s": reading,
        "disk_write_bytes_per_s": writing,
        "disk_reads_per_s": reads,
        "disk_writes_per_s": writes,
        "disks": tuple(_disk(mount, record(disks, mount)) for mount in list(disks)[:16]),
        "gpus": devices(entry),
    }


def _disk(mount: str, space: Dict[str, Any]) -> Disk:
    return Disk(clean(mount), *(integer(space.get(part)) for part in ("used", "free", "total")))


def usage_lines(lines: Any) -> Dict[str, Usage]:
    """Reads `4.0/8.0 GPU (...)`: the one form that has true names under both autoscalers."""
    usage = {}
    for used, used_unit, total, total_unit, name in _USAGE_LINE.findall(
        lines if type(lines) is str else ""
    ):
        taken, whole = number(used), number(total)
        if taken is not None and whole is not None:
            usage[clean(name)] = Usage(taken * _BYTES[used_unit], whole * _BYTES[total_unit])
    return usage


def listed_node(row: Any) -> Optional[Node]:
    """A row of the state API, which keeps a purged node's address and true resource names."""
    get = record(row).get
    node_id, message = identifier(get("node_id")), string(get("state_message"))
    if not node_id:
        return None
    totals = amounts(get("resources_total"))
    return Node(
        id=node_id,
        hostname="",
        ip=string(get("node_ip")),
        state=DEAD if get("state") == DEAD else ALIVE,
        head=get("is_head_node") is True,
        start_time=moment(get("start_time_ms")),
        end_time=moment(get("end_time_ms")),
        state_message=message,
        expected_death=(message or "").startswith(("Expected", "Terminated due to idle")),
        resources={name: Usage(None, total) for name, total in totals.items()},
    )


def reading_ages(
    reports: List[NodeReport], head_time: float, last: Optional[Summary], since_last_s: float
) -> Dict[str, float]:
    """By the head's clock; but a reading that changed is new, whatever its node's clock says."""
    before = {report.node.id: report.reported_at for report in last.reports} if last else {}
    ages = {}
    for report in reports:
        node_id, reported_at = report.node.id, report.reported_at
        if reported_at is None:
            continue
        ages[node_id] = max(head_time - reported_at, 0.0)
        if last and before.get(node_id) == reported_at:
            ages[node_id] = last.ages_s[node_id] + since_last_s
        elif before.get(node_id) is not None:
            ages[node_id] = min(ages[node_id], since_last_s + 5.0)
    return ages


def fetch_summary(api: Api, last: Reading) -> Summary:
    """Old Ray answers from a cache of any age and refills it afterwards, so ask again."""
    summary = _summary(api, last)
    polled_lately = last.time is not None and api.clock.steady() - last.time < CACHE_TOO_OLD_S
    for wait_s in () if polled_lately else (CACHE_REFILL_S, 1.0):
        fresh = min(summary.ages_s.values(), default=0.0) < CACHE_TOO_OLD_S
        if fresh or api.bypasses_cache:
            break
        time.sleep(wait_s)
        summary = _summary(api, last)
    return summary


def _summary(api: Api, last: Reading) -> Summary:
    parsed: List[Optional[NodeReport]] = []
    with api.client.get("/nodes?view=summary&nocache=1") as reply:
        head_time = server_time(reply) or api.clock.wall()
        skew_s = head_time - api.clock.wall()
        rest = jsonstream.decode_around(
            reply.pieces,
            r'"summary":\s*\[',
            lambda entry: parsed.append(node_report(entry)),
        )
    reports = list({report.node.id: report for report in parsed if report}.values())
    before: Optional[Summary] = last.value
    since_last_s = 0.0 if last.time is None else api.clock.steady() - last.time
    # Date counts whole seconds, so a small skew is noise and would make every time jitter.
    known_skew_s = before.skew_s if before else 0.0
    sessions = (each.session for each in reports if each.node.state == ALIVE and each.session)
    lines = record(rest, "data", "nodeLogicalResources")
    return Summary(
        tuple(reports),
        {node_id: usage_lines(lines[node_id]) for node_id in lines},
        reading_ages(reports, head_time, before, since_last_s),
        known_skew_s if abs(skew_s - known_skew_s) < 5 else round(skew_s),
        next(sessions, None),
        parsed.count(None),
        frozenset((each.node.id, each.node.state) for each in reports),
        tuple(w.id for each in reports for w in each.workers if not w.actor_id),
    )


def _fetch_list(known: Known) -> Dict[str, Node]:
    return {node.id: node for node in known.api.listing("nodes", listed_node).rows}


def live_nodes(summary: Optional[Summary]) -> Tuple[Node, ...]:
    nodes = (report.node for report in summary.reports) if summary else ()
    return tuple(node for node in nodes if node.state == ALIVE)


def _membership(known: Known) -> Hashable:
    summary: Optional[Summary] = known.value(Sources.NODES)
    return summary and summary.membership


def assemble_nodes(state: State, now: float, hostnames: Dict[str, str]) -> List[Node]:
    """`hostnames` is what we knew before: Ray forgets a dead node's name after ten minutes."""
    reading, listing = state.get(Sources.NODES, NOTHING), state.get(Sources.NODE_LIST, NOTHING)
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
        yield_to_ui()
        changes = _identity(node, listed.get(node.id, node), summary, hostnames)
        if node.state == ALIVE:
            age_s = summary.ages_s.get(node.id)
            if age_s is not None and reading.time is not None:
                age_s += now - reading.time
            changes.update(
                _best_readings(node, age_s, state.get(scrape_name(node.id), NOTHING), now)
            )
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


SUMMARY = Route(Sources.NODES, lambda known: fetch_summary(known.api, known.reading(Sources.NODES)))
LIST = Route(Sources.NODE_LIST, _fetch_list, every_s=SLOW_S, version=_membership)
CLOCKS = Route(Sources.NODE_CLOCKS, lambda _: None, wanted=lambda _: False)
