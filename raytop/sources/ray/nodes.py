"""Nodes: fetches the dashboard's summary, and the state API's list."""

import re
import time
from typing import Any, Dict, FrozenSet, Hashable, Iterable, List, NamedTuple, Optional, Tuple

from raytop.model import ALIVE, DEAD, Disk, Node, Sources, Usage
from raytop.polling.poller import Key, Reading
from raytop.sources.http import jsonstream
from raytop.sources.http.client import server_time
from raytop.sources.ray.api import CACHE_REFILL_S, CACHE_TOO_OLD_S, Api
from raytop.sources.ray.clocks import RENEWED_S, WATCH_S, Clocks, compare, corrected
from raytop.sources.ray.devices import Worker, devices, listed_workers
from raytop.sources.ray.fields import (
    amounts,
    identifier,
    integer,
    moment,
    number,
    numbers,
    record,
    string,
    strings,
)
from raytop.sources.ray.route import OLDEST_S, SLOW_S, Context, FetchContext, Route
from raytop.sources.ray.usage import Resources, usage_lines
from raytop.text import clean

_EXPECTED_DEATHS = ("EXPECTED_TERMINATION", "AUTOSCALER_DRAIN_IDLE")
_CAMEL_CASED = {"objectStoreMemory": "object_store_memory"}
_MANY_NODES = 100
_CLOCK_LOOKS = 3


class NodeReport(NamedTuple):
    node: Node  # its times are on the head's clock
    reported_at: Optional[float]  # on the node's clock
    metrics_port: Optional[int]
    session: Optional[str]
    workers: Tuple[Worker, ...]  # old Ray lists them under the wrong node
    driver_ids: Tuple[str, ...] = ()  # the job ids of the drivers that run on it
    agent_port: Optional[int] = None  # -1: the agent could not bind one. Old Ray does not say.


class Summary(NamedTuple):
    reports: Tuple[NodeReport, ...] = ()
    resources: Dict[str, Resources] = {}  # by node id
    clocks: Clocks = Clocks()
    skew_s: float = 0.0  # the head's clock less ours
    session: Optional[str] = None
    skipped: int = 0
    membership: Hashable = None  # changes when a node comes, goes or dies
    task_workers: Tuple[Optional[str], ...] = ()  # that hold accelerators, and are no actors
    job_ids: FrozenSet[str] = frozenset()  # of the same workers
    driver_ids: FrozenSet[str] = frozenset()  # the job ids of the running drivers
    reserved: Tuple[Tuple[str, float], ...] = ()  # by placement groups, over all nodes


class NodeList(NamedTuple):
    by_id: Dict[str, Node]
    membership: Hashable  # the summary's, when this was read


NODES: Key[Summary] = Key(Sources.NODES)
NODE_LIST: Key[NodeList] = Key(Sources.NODE_LIST)
NODE_CLOCKS: Key[Dict[str, float]] = Key(Sources.NODE_CLOCKS)


def node_report(entry: Any, earlier: Dict[str, NodeReport]) -> Optional[NodeReport]:
    """What never changes in a node's life is read once, and then taken from `earlier`."""
    raylet = record(entry, "raylet")
    node_id = raylet.get("nodeId")
    last = earlier.get(node_id) if type(node_id) is str else None
    # A dead node keeps its last readings, which would look like idle GPUs.
    if raylet.get("state") == DEAD:
        report = last if last and last.node.state == DEAD else _identity(entry, raylet, last)
        misfiled = raylet.get("coreWorkersStats")
        if report and (misfiled is not None or report.workers):
            return report._replace(workers=listed_workers(misfiled)[0])
        return report
    is_known = last and last.node.state == ALIVE and last.reported_at and last.node.resources
    report = last if is_known else _identity(entry, raylet, last)
    if report is None:
        return None
    agent_port = raylet.get("dashboardAgentListenPort")
    return NodeReport(
        report.node._replace(**_readings(entry, raylet)),
        number(entry.get("now")),
        integer(raylet.get("metricsExportPort")),
        report.session,
        *listed_workers(raylet.get("coreWorkersStats")),
        agent_port if type(agent_port) is int and -1 <= agent_port < 65536 else None,
    )


def _identity(
    entry: Dict[str, Any], raylet: Dict[str, Any], last: Optional[NodeReport]
) -> Optional[NodeReport]:
    node_id = identifier(raylet.get("nodeId"))
    if not node_id:
        return None
    hostname = string(entry.get("hostname")) or string(raylet.get("nodeManagerHostname"))
    reason = string(record(raylet, "deathInfo").get("reason")) or ""
    totals = amounts(raylet.get("resourcesTotal"))
    node = Node(
        id=node_id,
        # Ray forgets a dead node's name after ten minutes.
        hostname=hostname or (last.node.hostname if last else ""),
        ip=string(raylet.get("nodeManagerAddress")) or string(entry.get("ip")),
        state=DEAD if raylet.get("state") == DEAD else ALIVE,
        head=raylet.get("isHeadNode") is True,
        node_type=string(raylet.get("nodeTypeName")),
        start_time=moment(raylet.get("startTimeMs")),
        end_time=moment(raylet.get("endTimeMs")),
        state_message=string(raylet.get("stateMessage"))
        or reason.lower().replace("_", " ")
        or None,
        expected_death=reason in _EXPECTED_DEATHS,
        resources={_CAMEL_CASED.get(name, name): Usage(None, totals[name]) for name in totals},
    )
    session = re.search(r"session_[\d_-]+", string(raylet.get("rayletSocketName")) or "")
    return NodeReport(node, None, None, session.group() if session else None, ())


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
        labels=_labels(get("labels")),
    )


def _labels(value: Any) -> Optional[Dict[str, str]]:
    if type(value) is not dict:
        return None
    return {key: label for key, label in strings(value).items() if key != "ray.io/node-id"}


def _fetch_summary(context: FetchContext) -> Summary:
    """Old Ray answers from a cache of any age and refills it afterwards, so ask again."""
    api, last = context.api, context.reading(NODES)
    if last.value:
        checked = corrected(last.value.clocks, context.value(NODE_CLOCKS))
        last = last._replace(value=last.value._replace(clocks=checked))
    summary = _summary(api, last)
    polled_lately = last.time is not None and api.clock.steady() - last.time < CACHE_TOO_OLD_S
    if not polled_lately:
        for wait_s in (CACHE_REFILL_S, 1.0):
            fresh = min(summary.clocks.ages_s.values(), default=0.0) < CACHE_TOO_OLD_S
            if fresh or api.bypasses_cache:
                break
            time.sleep(wait_s)
            summary = _summary(api, last)
    # The client must know where the head is before any node is scraped.
    alive = live_nodes(summary)
    head = next((node for node in alive if node.head), alive[0] if len(alive) == 1 else None)
    if head and head.ip:
        api.client.note_head(head.hostname, head.ip)
    return summary


def _summary(api: Api, last: Reading) -> Summary:
    before: Summary = last.value or Summary()
    earlier = {report.node.id: report for report in before.reports}
    parsed: List[Optional[NodeReport]] = []
    with api.client.get("/nodes?view=summary&nocache=1") as reply:
        head_time = server_time(reply) or api.clock.wall()
        skew_s = head_time - api.clock.wall()
        rest = jsonstream.decode_around(
            reply.pieces,
            r'"summary":\s*\[',
            lambda entry: parsed.append(node_report(entry, earlier)),
        )
    reports = list({report.node.id: report for report in parsed if report}.values())
    alive = [report for report in reports if report.node.state == ALIVE]
    since_last_s = 0.0 if last.time is None else api.clock.steady() - last.time
    reported_at = {each.node.id: each.reported_at for each in alive if each.reported_at is not None}
    resources = _resources_by_node(alive, record(rest, "data", "nodeLogicalResources"))
    tasks = [worker for report in reports for worker in report.workers if not worker.actor_id]
    return Summary(
        tuple(reports),
        resources,
        compare(reported_at, head_time, before.clocks, since_last_s),
        # Date counts whole seconds, so a small skew is noise and would make every time jitter.
        before.skew_s if abs(skew_s - before.skew_s) < 5 else round(skew_s),
        next((report.session for report in alive if report.session), None),
        parsed.count(None),
        (frozenset(report.node.id for report in alive), len(reports)),
        tuple(worker.id for worker in tasks),
        frozenset(worker.job_id for worker in tasks if worker.job_id),
        frozenset(job_id for report in alive for job_id in report.driver_ids),
        _total_reserved(resources),
    )


def _resources_by_node(alive: List[NodeReport], lines: Dict[str, Any]) -> Dict[str, Resources]:
    """A v1 autoscaler files a node's usage under its address, which several nodes may share."""
    only_node_at = only_nodes_by_address((each.node.id, each.node.ip) for each in alive)
    return {only_node_at.get(key) or key: usage_lines(lines[key]) for key in lines}


def only_nodes_by_address(
    nodes: Iterable[Tuple[str, Optional[str]]],
) -> Dict[Optional[str], Optional[str]]:
    """The id of the node at each address, or None where there are several."""
    found: Dict[Optional[str], Optional[str]] = {}
    for node_id, ip in nodes:
        found[ip] = None if ip in found else node_id
    return found


def _total_reserved(resources: Dict[str, Resources]) -> Tuple[Tuple[str, float], ...]:
    totals: Dict[str, float] = {}
    for each in resources.values():
        for name, amount in each.reserved.items():
            totals[name] = round(totals.get(name, 0.0) + amount, 4)
    return tuple(sorted(totals.items()))


def _is_summary_due(context: FetchContext) -> bool:
    """A long summary waits for new readings. Ray cannot leave the dead nodes out of it."""
    last = context.reading(NODES)
    if not last.value or len(last.value.reports) <= _MANY_NODES or last.time is None:
        return True
    age_s = context.api.clock.steady() - last.time
    # Few live nodes mean short rounds, and a summary between two would cost a snapshot more.
    if RENEWED_S <= age_s < 2 * RENEWED_S and len(live_nodes(last.value)) <= _MANY_NODES:
        return context.round_started - last.time >= RENEWED_S
    return age_s >= RENEWED_S


def _doubted(context: FetchContext) -> FrozenSet[str]:
    summary = context.value(NODES)
    return frozenset(summary.clocks.doubted) if summary else frozenset()


def _fetch_clocks(context: FetchContext) -> Dict[str, float]:
    """How far behind each doubted node's clock is. One look cannot tell that from a dead agent."""
    last, doubted = context.reading(NODES), _doubted(context)
    first: Dict[str, float] = last.value.clocks.reported_at
    # Old Ray's cache holds each answer back by one look.
    for _ in range(_CLOCK_LOOKS if context.api.bypasses_cache else _CLOCK_LOOKS + 1):
        time.sleep(WATCH_S / (_CLOCK_LOOKS + 0.5))
        last = Reading(_summary(context.api, last), context.api.clock.steady())
        if all(last.value.clocks.reported_at.get(key) != first.get(key) for key in doubted):
            break
    return {key: last.value.clocks.behind_s.get(key, 0.0) for key in doubted}


def _fetch_list(context: FetchContext) -> NodeList:
    """Nothing in it changes while the same nodes live."""
    last = context.value(NODE_LIST)
    membership = _membership(context)
    if last and membership and last.membership == membership and len(last.by_id) > _MANY_NODES:
        return last
    rows = context.api.listing("nodes", listed_node).rows
    alive = frozenset(node.id for node in rows if node.state == ALIVE)
    summary = context.value(NODES)
    agrees = summary and alive == {node.id for node in live_nodes(summary)}
    return NodeList({node.id: node for node in rows}, _membership(context) if agrees else None)


def live_nodes(summary: Optional[Summary]) -> Tuple[Node, ...]:
    nodes = (report.node for report in summary.reports) if summary else ()
    return tuple(node for node in nodes if node.state == ALIVE)


def live_reports(context: Context) -> Dict[Optional[str], NodeReport]:
    """By node id."""
    return context.cached(_live_reports, (context.value(NODES) or Summary()).reports)


def _live_reports(reports: Tuple[NodeReport, ...]) -> Dict[Optional[str], NodeReport]:
    return {report.node.id: report for report in reports if report.node.state == ALIVE}


def head_time(context: FetchContext) -> float:
    """Now, on the head's clock. A route that asks this needs NODES."""
    return context.api.clock.wall() + (context.value(NODES) or Summary()).skew_s


def _membership(context: FetchContext) -> Hashable:
    summary = context.value(NODES)
    return summary.membership if summary else None


SUMMARY = Route(NODES, _fetch_summary, ready=_is_summary_due, oldest_s=OLDEST_S)
CLOCKS = Route(NODE_CLOCKS, _fetch_clocks, every_s=SLOW_S, wanted=_doubted, version=_doubted)
LIST = Route(NODE_LIST, _fetch_list, every_s=SLOW_S, version=_membership)
