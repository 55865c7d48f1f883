"""A row for each RDMA port."""

from typing import Callable, List, NamedTuple, Optional

from raytop import history, units
from raytop.model import Node, RdmaPort, RdmaUser, Sources, percent
from raytop.views.view import View
from raytop.widgets import graphics
from raytop.widgets.context import Context, Query, Viewport
from raytop.widgets.line import CRIT, DIM, GOOD, PLAIN, WARN, Line
from raytop.widgets.panes import Pane, TablePane, notes
from raytop.widgets.table import HIDDEN, Column, Table, number


class PortRow(NamedTuple):
    node: Node
    port: RdmaPort


def user_text(user: RdmaUser) -> str:
    who = user.actor or f"{user.user or units.UNKNOWN}/{user.command or units.UNKNOWN}"
    pairs = "" if user.queue_pairs is None else f", {user.queue_pairs} QP"
    return f"{who} (pid {user.pid}{pairs})"


def events_text(port: RdmaPort) -> str:
    return ", ".join(
        f"{name} {total:.0f}"
        + (f" (+{port.health_rises[name]:.0f})" if port.health_rises.get(name) else "")
        for name, total in port.health_events.items()
        if total
    )


def _users(row: PortRow, _context: Context) -> Optional[str]:
    return None if row.port.users is None else ", ".join(map(user_text, row.port.users))


def _traffic_bar(field: str) -> Callable[[PortRow, Context, int], Line]:
    def draw(row: PortRow, context: Context, cells: int) -> Line:
        rate = getattr(row.port, field)
        share = percent(rate, row.port.rate_bytes_per_s)
        drawn = graphics.bar(share, cells - 6, graphics.WORK, context.glyphs)
        return [*drawn, (units.gigabits(rate).rjust(6), PLAIN)]

    return draw


def _sparkline(row: PortRow, context: Context, cells: int) -> Line:
    return context.sparkline(history.rdma_key(*row), "tx", cells, row.port.rate_bytes_per_s)


def _traffic(column_id: str, title: str, field: str) -> Column:
    return number(
        column_id, title, f"traffic {column_id}, against the link's rate",
        lambda row, _: getattr(row.port, field), units.gigabits,
        unit="bytes_per_s", min_width=12, max_width=24, draw=_traffic_bar(field),
        scale=units.GIGABIT,
    )  # fmt: skip


def _rate(
    column_id: str, title: str, about: str, field: str, drop: int, bad: bool = False
) -> Column:
    return number(
        column_id,
        f"{title}/s",
        f"{about} a second",
        lambda row, _: getattr(row.port, field),
        units.count,
        unit="per_s",
        drop=drop,
        alias=title,
        style=lambda row, _: WARN if bad and getattr(row.port, field) else PLAIN,
    )


# fmt: off
COLUMNS = (
    Column("node", "NODE", "its host", lambda row, _: row.node.hostname, min_width=8, max_width=24),
    Column("port", "PORT", "device and port", lambda row, _: f"{row.port.device}:{row.port.port}",
           min_width=10),
    Column("state", "STATE", "of the link", lambda row, _: row.port.state,
           style=lambda row, _: GOOD if row.port.state == "ACTIVE" else CRIT),
    number("rate", "Gb/s", "the link's rate", lambda row, _: row.port.rate_bytes_per_s,
           lambda rate: units.amount(rate / units.GIGABIT), unit="bytes_per_s", drop=1,
           scale=units.GIGABIT),
    _traffic("in", "IN Gb/s", "rx_bytes_per_s"),
    _traffic("out", "OUT Gb/s", "tx_bytes_per_s"),
    Column("history", "HISTORY", "traffic out over the window", None, drop=5, min_width=10,
           max_width=40,
           draw=_sparkline),
    _rate("packets_in", "PKT IN", "packets in", "rx_packets_per_s", 6),
    _rate("packets_out", "PKT OUT", "packets out", "tx_packets_per_s", 6),
    _rate("drops", "DROP", "drops", "drops_per_s", 2, bad=True),
    _rate("reads", "READ", "RDMA reads", "reads_per_s", 7),
    _rate("writes", "WRITE", "RDMA writes", "writes_per_s", 7),
    _rate("retransmits", "RETX", "retransmits", "retransmits_per_s", 2, bad=True),
    Column("events", "EVENTS", "fault counters that are not 0, and their rise",
           lambda row, _: events_text(row.port), drop=4, min_width=12, max_width=40,
           style=lambda row, _: WARN if any(row.port.health_rises.values()) else DIM),
    Column("users", "USERS", "the processes that use the device", _users, drop=3, min_width=10),
    Column("link", "", "InfiniBand, RoCE or EFA", lambda row, _: row.port.link_layer, drop=HIDDEN),
    number("age", "", "of its readings", lambda row, _: row.node.age_s, units.duration, unit="s",
           drop=HIDDEN),
)
# fmt: on
TABLE = Table(
    "rdma",
    COLUMNS,
    lambda context: [PortRow(node, port) for node in context.cluster.nodes for port in node.rdma],
    key=lambda row: history.rdma_key(*row),
    target=lambda row: ("node", row.node.id),
    faded=lambda row: not row.node.fresh,
)


def page(context: Context, query: Query, room: Viewport) -> List[Pane]:
    probes = [
        each
        for each in context.unfiltered.sources
        if each.name.startswith((Sources.SSH, Sources.EXPORTER))
    ]
    empty = "No RDMA devices were found."
    if context.cluster.ray and not probes:
        empty = "Ray knows nothing of RDMA: add --ssh, or --exporter PORT."
    pane = TablePane("RDMA", TABLE, context, query, room.width, empty=empty)
    said = [f"{each.name}: {each.error}" for each in probes if each.error]
    said += [
        f"{node.hostname} {port.device}: {port.note}" for node, port in pane.rows if port.note
    ][:20]
    old = {node.hostname: node.age_s for node, _ in pane.rows if not node.fresh}
    said += [f"{name}: {units.duration(age_s)} old" for name, age_s in old.items()][:20]
    return [pane, notes(said, room)]


VIEW = View("rdma", page, TABLE, field="nodes", child="rdma", of_job=None, log_kind="rdma")
