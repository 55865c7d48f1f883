"""A row for each node."""

import re
from collections import Counter
from typing import Any, Callable, List, Optional, Sequence

from raytop import history, text, units
from raytop.model import ALIVE, CONNECTING, DEAD, FREE, Node, RdmaPort
from raytop.model import percent as percent_of
from raytop.views import gpu_map, gpus
from raytop.views.view import View
from raytop.widgets import graphics, line
from raytop.widgets.context import Context, GpuRow, Query, Viewport
from raytop.widgets.line import BOLD, CRIT, DIM, PLAIN, WARN, Line
from raytop.widgets.panes import Pane, TablePane
from raytop.widgets.table import (
    HIDDEN,
    NONE,
    Column,
    Getter,
    Table,
    mean,
    number,
    percent,
    size_of,
    sparkline,
    total,
)

_OWNER = next(column for column in gpus.COLUMNS if column.id == "owner")


def reading(get: Callable[[Node], Any]) -> Getter:
    """A dead node has no readings, rather than unknown ones."""
    return lambda node, _context: NONE if node.state == DEAD else get(node)


def over_gpus(get: Callable[[Node], Any]) -> Getter:
    return reading(lambda node: get(node) if node.gpus else NONE if node.state == ALIVE else None)


def gpu_util(node: Node) -> Optional[float]:
    return mean([gpu.util_percent for gpu in node.gpus])


def gpu_memory(node: Node) -> Optional[float]:
    return mean([gpu.mem_percent for gpu in node.gpus])


def power_share(node: Node) -> Optional[float]:
    return mean([percent_of(gpu.power_watts, gpu.power_limit_watts) for gpu in node.gpus])


def process_count(node: Node) -> Optional[float]:
    return total([None if gpu.processes is None else len(gpu.processes) for gpu in node.gpus])


def network(node: Node) -> Optional[float]:
    return total([node.net_rx_bytes_per_s, node.net_tx_bytes_per_s])


def rdma_traffic(ports: Sequence[RdmaPort]) -> Optional[float]:
    rates = [total([port.rx_bytes_per_s, port.tx_bytes_per_s]) for port in ports]
    known = [rate for rate in rates if rate is not None]
    return sum(known) if known else None


def trouble(node: Node, context: Context) -> Line:
    """Why a node has no readings, or no fresh ones."""
    if node.state == DEAD:
        when = f" for {units.duration(context.age(node.end_time))}" if node.end_time else ""
        reason = (node.state_message or "").rpartition("termination: ")[2]
        return [
            (f"DEAD{when}", DIM if node.expected_death else CRIT),
            (reason and f": {reason}", DIM),
        ]
    if node.state != ALIVE:
        if node.state_message == CONNECTING:
            return [("connecting", DIM)]
        return [(node.state, CRIT), (f": {node.state_message or units.UNKNOWN}", PLAIN)]
    old = node.age_s is not None and not node.fresh
    age: Line = [(f"{units.duration(node.age_s)} old", WARN)] if old else []
    return line.join([age, [(node.note, WARN)] if node.note else []])


def short_name(node: Node, cells: int, mark: str) -> str:
    """The end of a host's name is what tells it from its neighbours."""
    name = node.hostname if text.width(node.hostname) <= cells else _without_domain(node.hostname)
    return line.plain(line.clip([(name[::-1], PLAIN)], cells, mark))[::-1]


def _without_domain(name: str) -> str:
    return name if name[-1:].isdigit() else name.partition(".")[0]


def headline(node: Node, context: Context, name_cells: int) -> Line:
    """The line above a node's GPUs."""
    name = line.fit([(node.hostname, BOLD)], max(name_cells, len(node.hostname)))
    if node.state != ALIVE:
        return line.join([name, trouble(node, context)], " ")
    facts = [
        ("cpu ", percent(node.cpu_percent)),
        ("mem ", size_of(node.mem_used_bytes, node.mem_total_bytes)),
        ("net ", units.speed(network(node))),
    ]
    if node.rdma:
        facts.append(("rdma ", units.gigabits(rdma_traffic(node.rdma)) + " Gb/s"))
    if context.cluster.ray:
        facts.append(("actors ", units.whole(node.actor_count)))
    elif node.gpus:
        facts[:0] = [("gpu ", percent(gpu_util(node))), ("power ", percent(power_share(node)))]
        facts.insert(2, ("gram ", percent(gpu_memory(node))))
        facts.insert(3, ("procs ", units.whole(process_count(node))))
    parts = [[(label, DIM), (value, PLAIN if node.fresh else DIM)] for label, value in facts]
    parts.insert(len(parts) if node.fresh else 0, trouble(node, context))
    return line.join(
        [
            name,
            line.join([*parts, [("head", DIM)] if node.head and node.hostname != "head" else []]),
        ],
        " ",
    )


def _owners(node: Node, context: Context) -> Optional[str]:
    names: List[Optional[str]] = [owner.job for gpu in node.gpus for owner in gpu.owners]
    if not context.cluster.ray:
        names = [_OWNER.cell(GpuRow(node, gpu), context) for gpu in node.gpus if gpu.processes]
    said = line.plain(trouble(node, context))
    return "; ".join(filter(None, (said, ", ".join({name or units.UNKNOWN: 0 for name in names}))))


def _owners_text(node: Node, context: Context) -> str:
    """Counts the GPUs of each job; with one job, of each kind of worker: `grpo/policy x8`."""
    owners = [
        name for gpu in node.gpus for name in _OWNER.cell(GpuRow(node, gpu), context).split(", ")
    ]
    several = len({name.partition("/")[0] for name in owners if "/" in name}) > 1
    ending = r"/.*" if several else r"[-_ :]+[0-9:]+$| x[0-9]+$"
    names = Counter(re.sub(ending, "", name) if "/" in name else name for name in owners)
    listed = sorted(names.items(), key=lambda each: each[0] == FREE)
    held = ", ".join(name if n == 1 else f"{name} x{n}" for name, n in listed)
    return "; ".join(filter(None, (line.plain(trouble(node, context)), held)))


def _util_bar(node: Node, context: Context, cells: int) -> Line:
    util = gpu_util(node)
    words = units.whole(util) if node.gpus else "-"
    return [*graphics.bar(util, cells - 4, graphics.WORK, context.glyphs), (words.rjust(4), PLAIN)]


def _state_style(node: Node, _context: Context) -> str:
    return CRIT if node.state != ALIVE else WARN if node.note or not node.fresh else PLAIN


# fmt: off
COLUMNS = (
    Column("node", "NODE", "host name", lambda node, _: node.hostname, min_width=14,
           style=lambda *_: BOLD),
    number("gpus", "GPUS", "a cell for each GPU, as on the map",
           lambda node, _: gpu_map.gpu_count(node), str, min_width=8, max_width=8,
           draw=lambda node, context, _: gpu_map.cells(node, context)),
    number("util", "UTIL %", "mean GPU utilization", over_gpus(gpu_util), units.whole,
           unit="percent", min_width=10, max_width=24, draw=_util_bar),
    sparkline("mean GPU utilization over the window",
              history.node_key, "util", 6),
    number("gram", "GRAM", "mean share of GPU memory in use", over_gpus(gpu_memory), percent,
           unit="percent"),
    number("power", "POWER", "mean share of the power limit", over_gpus(power_share), percent,
           unit="percent", drop=2),
    number("procs", "PROCS", "processes on its GPUs", over_gpus(process_count), units.whole,
           drop=2),
    number("cpu", "CPU", "CPU utilization", reading(lambda node: node.cpu_percent), percent,
           unit="percent", drop=1),
    number("mem", "MEM", "memory in use", reading(lambda node: node.mem_used_bytes), units.size,
           unit="bytes", drop=1),
    number("mem_total", "", "memory", reading(lambda node: node.mem_total_bytes), units.size,
           unit="bytes", drop=HIDDEN),
    number("net", "NET", "network traffic, in and out", reading(network), units.speed,
           unit="bytes_per_s", drop=4),
    number("rdma", "RDMA Gb/s", "RDMA traffic, in and out, in Gb/s",
           reading(lambda node: rdma_traffic(node.rdma)), units.gigabits, unit="bytes_per_s",
           drop=3, scale=units.GIGABIT),
    number("actors", "ACTORS", "live actors", reading(lambda node: node.actor_count), str, drop=5),
    Column("owner", "OWNER", "who holds its GPUs, or why it has no readings", _owners,
           min_width=34, style=_state_style, text=_owners_text),
    Column("state", "", "ALIVE, DEAD or UNREACHABLE", lambda node, _: node.state, drop=HIDDEN),
    Column("ip", "", "its address", lambda node, _: node.ip, drop=HIDDEN),
    Column("type", "", "its node type", lambda node, _: node.node_type, drop=HIDDEN),
    Column("id", "", "Ray's id for it", lambda node, _: node.id, drop=HIDDEN),
    number("age", "", "of its readings", reading(lambda node: node.age_s), units.duration,
           unit="s", drop=HIDDEN),
)
# fmt: on
TABLE = Table(
    "nodes",
    COLUMNS,
    lambda context: context.cluster.nodes,
    key=lambda node: ("node", node.id),
    target=lambda node: ("node", node.id),
    faded=lambda node: node.state == ALIVE and not node.fresh,
)


def table_for(context: Context) -> Table:
    """Without the columns that this kind of cluster can never fill."""
    cluster = context.cluster
    idle = ["power", "procs"] if cluster.ray else ["actors"]
    if not any(node.rdma for node in cluster.nodes):
        idle.append("rdma")
    widest = max(4, gpu_map.widest(context))
    columns = [each._replace(drop=HIDDEN) if each.id in idle else each for each in COLUMNS]
    columns[1] = columns[1]._replace(min_width=widest, max_width=widest)
    return TABLE._replace(columns=columns)


def page(context: Context, query: Query, room: Viewport) -> List[Pane]:
    return [TablePane("Nodes", table_for(context), context, query, room.width, empty="No nodes.")]


VIEW = View("nodes", page, TABLE, field="nodes", of_job=None, log_kind="node")
