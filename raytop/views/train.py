"""Ray Train: its runs, their ranks, and the nodes that those run on."""

from typing import Any, Callable, List, NamedTuple, Optional, Sequence

from raytop import history, units
from raytop.model import Node, Rank, Sources, TrainRun
from raytop.views import jobs, nodes
from raytop.views.machine_details import machine_plots
from raytop.views.view import View, has_ray
from raytop.widgets import graphics, line
from raytop.widgets.context import Context, Query, Target, Viewport, graphs_across
from raytop.widgets.line import BOLD, CRIT, DIM, GOOD, PLAIN, WARN, Line
from raytop.widgets.panes import Pane, Row, RowsPane, TablePane, notes
from raytop.widgets.table import (
    HIDDEN,
    NONE,
    Column,
    Getter,
    Table,
    job_title,
    mean,
    no_match,
    number,
    percent,
    size_of,
    sparkline,
    total,
)

_EXPORT_LAG_S = 20
_SHORT_ID = 8
_LEAST_GRAPH, _TALLEST_GRAPH = 2, 7
_MARKS = {"slow": "SLOW", "stalled": "STUCK"}  # by the state of the diagnosis


class RankRow(NamedTuple):
    run: TrainRun
    rank: Rank


def run_key(run: TrainRun) -> str:
    return run.id or f"job {run.job_id}"


def seconds(value: Optional[float]) -> str:
    return units.duration(value) if value is None or value >= 1000 else f"{value:.1f}s"


def state_text(run: TrainRun) -> Optional[str]:
    old = run.state and (run.state_age_s or 0) > _EXPORT_LAG_S
    state = f"{run.state} {units.duration(run.state_age_s)} ago" if old else run.state
    return state if run.active else f"ended, last {state}" if state else "ended"


def _rank_rows(context: Context) -> List[RankRow]:
    """A run with no workers yet has one empty row, so that a filter can find it."""
    runs = context.cluster.train_runs
    return [RankRow(run, rank) for run in runs for rank in run.ranks or (Rank(),)]


def _of_node(get: Callable[[Node], Any]) -> Getter:
    def getter(row: RankRow, context: Context) -> Any:
        node = context.nodes.get(row.rank.node_id or "")
        return get(node) if node else None

    return getter


def _of_gpus(field: str, combine: Callable[[Any], Any]) -> Getter:
    def getter(row: RankRow, context: Context) -> Any:
        rows = context.gpus_named(row.rank.node_id, row.rank.gpus)
        if not rows:
            return NONE if row.rank.node_id else None
        is_reading = field not in ("index", "name")
        stale = is_reading and not rows[0].node.fresh
        return None if stale else combine([getattr(each.gpu, field) for each in rows])

    return getter


def _listed(values: Sequence[Any]) -> str:
    return ",".join({str(value): 0 for value in values if value is not None})


def _share(field: str) -> Callable[[RankRow, Context], Optional[float]]:
    return lambda row, _context: getattr(row.rank, field)


def _mark(row: RankRow, context: Context) -> str:
    """A slow rank waits the least, so its figures alone look like the best."""
    job, rank = context.jobs.get(row.run.job), row.rank
    if not job or not job.diagnosis or not rank.actor_id:
        return NONE
    for suspect in job.diagnosis.suspects:
        if suspect.actor_id == rank.actor_id or (not suspect.actor_id and suspect.gpu in rank.gpus):
            return _MARKS.get(job.diagnosis.state, NONE)
    return NONE


def _rank_text(row: RankRow, context: Context) -> str:
    return f"{units.whole(row.rank.rank)} {_mark(row, context)}".rstrip()


def _marked_style(row: RankRow, context: Context) -> str:
    return WARN if _mark(row, context) else PLAIN


def _state_style(run: TrainRun, _context: Context) -> str:
    return CRIT if run.state == "ERRORED" else GOOD if run.active else DIM


def _short_id(full: str) -> str:
    return full[:_SHORT_ID]


def _per_second(value: Optional[float]) -> str:
    return units.UNKNOWN if value is None else f"{units.count(value)}/s"


def _blocked_bar(row: RankRow, context: Context, cells: int) -> Line:
    share = row.rank.blocked_percent
    words = ("~" if row.rank.lifetime else "") + percent(share)
    drawn = graphics.bar(share, cells - 6, graphics.FILL, context.glyphs)
    if _mark(row, context) == _MARKS["slow"]:
        drawn = line.fit([("holds up the rest" if cells >= 23 else "slowest", WARN)], cells - 6)
    return [*drawn, (words.rjust(6), PLAIN)]


def _cores(node: Node) -> Optional[float]:
    known = node.cpu_percent is not None and node.cpu_count is not None
    return round((node.cpu_percent or 0) * (node.cpu_count or 0) / 100, 1) if known else None


def _disk(field: str) -> Callable[[Node], Any]:
    return lambda node: getattr(node.disks[0], field) if node.disks else None


def _fresh(get: Callable[[Node], Any]) -> Getter:
    return nodes.reading(lambda node: get(node) if node.fresh else None)


def _pair(
    name: str, title: str, about: str, fields: str, show: Callable[[Any], str], drop: int
) -> Column:
    """It shows two readings, and sorts by their sum."""

    def both(node: Node) -> List[Optional[float]]:
        return [getattr(node, field) if node.fresh else None for field in fields.split()]

    return number(
        name,
        title,
        about,
        _fresh(lambda node: total(both(node))),
        show,
        drop=drop,
        text=lambda node, _: ", ".join(map(show, both(node))),
    )


def _memory(node: Node, _context: Context) -> str:
    return size_of(node.mem_used_bytes if node.fresh else None, node.mem_total_bytes)


def _rank_target(row: RankRow) -> Target:
    return ("actor", row.rank.actor_id) if row.rank.actor_id else ("run", run_key(row.run))


# fmt: off
RUNS = Table(
    "runs",
    (
        Column("run", "RUN", "its name", lambda run, _: run.name, min_width=12, max_width=40,
               style=lambda *_: BOLD),
        Column("state", "STATE", "the controller's, with its age if the series has expired",
               lambda run, _: state_text(run), min_width=16,
               style=_state_style),
        Column("job", "JOB", "its job", lambda run, _: run.job, min_width=10, max_width=32,
               text=job_title),
        number("ranks", "RANKS", "workers", lambda run, _: len(run.ranks), str),
        number("start", "STARTUP", "total time starting worker groups",
               lambda run, _: run.worker_group_start_s, seconds, unit="s"),
        number("shutdown", "SHUTDOWN", "total time shutting them down",
               lambda run, _: run.worker_group_shutdown_s, seconds, unit="s"),
        Column("run_id", "ID", "its id", lambda run, _: run.id, _short_id, drop=1),
    ),
    lambda context: context.cluster.train_runs,
    key=run_key,
    target=lambda run: ("run", run_key(run)),
)
RANKS = Table(
    "ranks",
    (
        Column("run", "RUN", "its run", lambda row, _: row.run.name, drop=1, min_width=6,
           max_width=24),
        Column("rank", "RANK", "world rank; SLOW or STUCK where the diagnosis suspects it",
               lambda row, _: row.rank.rank,
               text=_rank_text, style=_marked_style),
        Column("node", "NODE", "its host", lambda row, context: context.hostname(row.rank.node_id),
               min_width=8, max_width=24),
        Column("gpu", "GPU", "its GPUs' indexes", _of_gpus("index", _listed), min_width=3,
           max_width=16),
        number("util", "UTIL", "its GPUs' utilization", _of_gpus("util_percent", mean), percent,
               unit="percent"),
        number("gram", "GRAM", "its GPUs' memory in use", _of_gpus("mem_used_bytes", total),
               units.size, unit="bytes", drop=6),
        number("blocked", "WAITS IN report()",
               "share of recent time in report(); ~ is since the worker started",
               _share("blocked_percent"), percent, unit="percent", min_width=17, max_width=24,
               draw=_blocked_bar),
        number("blocked_total", "WAITED", "all its time in report(), sync and transfer included",
               _share("blocked_s"), seconds, unit="s", alias="total"),
        sparkline("the blocked share over the window",
                  lambda row: history.rank_key(row.rank.actor_id), "blocked", 7),
        number("sync", "CKPT SYNC", "share of recent time in a checkpoint's barrier",
               _share("sync_percent"), percent, unit="percent"),
        number("sync_total", "SYNC TIME", "all its time in checkpoint sync", _share("sync_s"),
               seconds, unit="s", drop=5),
        number("transfer", "CKPT UPLOAD", "share of recent time in checkpoint transfer",
               _share("transfer_percent"), percent, unit="percent", alias="xfer"),
        number("transfer_total", "UPLOAD TIME", "all its time in checkpoint transfer",
               _share("transfer_s"), seconds, unit="s", drop=5),
        number("age", "DATA AGE", "since its series were last seen", _share("age_s"),
               units.duration, unit="s", drop=2),
        Column("actor", "ACTOR", "its actor's id", lambda row, _: row.rank.actor_id, _short_id,
               drop=4),
        Column("run_id", "", "its run's id", lambda row, _: row.run.id, drop=HIDDEN),
        Column("state", "", "its run's state", lambda row, _: row.run.state, drop=HIDDEN),
        Column("job", "", "its job", lambda row, _: row.run.job, drop=HIDDEN,
               text=lambda row, context: job_title(row.run, context)),
        Column("ip", "", "its node's address", _of_node(lambda node: node.ip), drop=HIDDEN),
        Column("type", "", "its node's type", _of_node(lambda node: node.node_type), drop=HIDDEN),
        Column("model", "", "its GPUs' model", _of_gpus("name", _listed), drop=HIDDEN),
    ),
    _rank_rows,
    key=lambda row: (run_key(row.run), row.rank.actor_id),
    target=_rank_target,
    faded=lambda row: not row.run.active,
)
NODES = nodes.TABLE._replace(name="train nodes", columns=(
    nodes.COLUMNS[0]._replace(min_width=8),
    number("cores", "CORES BUSY", "CPU cores in use", _fresh(_cores), units.amount, drop=1),
    number("mem", "MEM", "memory in use, of all", _fresh(lambda node: node.mem_used_bytes),
           units.size, text=_memory),
    number("available", "MEM FREE", "memory available",
           _fresh(lambda node: node.mem_available_bytes), units.size, drop=5, alias="avail"),
    number("shared", "SHARED", "shared memory", _fresh(lambda node: node.mem_shared_bytes),
           units.size, drop=6, alias="shm"),
    number("util", "GPU", "mean GPU utilization", _fresh(nodes.gpu_util), percent),
    number("gram", "GRAM", "share of GPU memory in use", _fresh(nodes.gpu_memory), percent),
    number("disk", "DISK USED", "disk space in use", _fresh(_disk("used_bytes")), units.size,
           drop=6),
    number("disk_free", "DISK FREE", "disk space free", _fresh(_disk("free_bytes")), units.size,
           drop=3, alias="free"),
    _pair("disk_io", "DISK READ, WRITE", "disk throughput",
          "disk_read_bytes_per_s disk_write_bytes_per_s", units.speed, 2),
    _pair("iops", "READS, WRITES", "disk operations a second",
          "disk_reads_per_s disk_writes_per_s", _per_second, 7),
    _pair("net", "NET IN, OUT", "network throughput", "net_rx_bytes_per_s net_tx_bytes_per_s",
          units.speed, 0),
    _pair("net_total", "RECEIVED, SENT", "network totals", "net_rx_bytes net_tx_bytes", units.size,
          8),
))
# fmt: on


def nodes_of(ranks: Sequence[Rank], context: Context) -> List[Node]:
    used = {rank.node_id for rank in ranks}
    return [node for node in context.unfiltered.nodes if node.id in used]


def remarks(runs: Sequence[TrainRun], context: Context) -> List[str]:
    said = [f"{context.job_title(run.job) or run.name}: {run.note}." for run in runs if run.note]
    if any(rank.lifetime for run in runs for rank in run.ranks):
        said.append(
            "~ is the mean since the worker started; recent shares need a minute's watching."
        )
    metrics = [each for each in context.unfiltered.sources if each.name == Sources.METRICS]
    said += [f"Metrics: {each.error or each.note}." for each in metrics if each.error or each.note]
    return said if runs else []


def _graphs(hosts: Sequence[Node], context: Context, room: Viewport, rows: int) -> Pane:
    """A band of graphs for each node, as far as `rows` go. One node may have several."""
    width, bands = room.width or 0, rows // (_LEAST_GRAPH + 1)
    across, hosts = graphs_across(width), hosts[:bands]
    plots = []
    for node in hosts:
        own = machine_plots(node, context)
        count = max(min(bands // len(hosts), len(own) // across), 1) * across
        plots += [each._replace(title=f"{node.hostname} {each.title}") for each in own[:count]]
    height = min(rows // -(-len(plots) // across) - 1, _TALLEST_GRAPH) if plots else 0
    drawn = context.graphs(plots, width, height) if plots else []
    pane = RowsPane("History", list(map(Row, drawn)), width)
    pane.focusable = False
    return pane


def page(context: Context, query: Query, room: Viewport) -> List[Pane]:
    rows = RANKS.select(context, query)
    keys = {run_key(row.run) for row in rows}
    runs = RUNS.ordered(
        [r for r in context.cluster.train_runs if run_key(r) in keys], context, query
    )
    empty = jobs.nothing(context, "Ray Train runs", Sources.ACTORS)
    top = TablePane("Train runs", RUNS, context, query, room.width, runs, empty)
    if not rows:
        if context.cluster.train_runs:
            top.empty = no_match("ranks", query.filter, [RANKS], context)
        return [top]
    ranks = TablePane("Ranks", RANKS, context, query, room.width, rows)
    hosts = NODES.ordered(nodes_of([row.rank for row in rows], context), context, query)
    bottom = TablePane("Their nodes", NODES, context, query, room.width, hosts)
    top.min_rows, bottom.min_rows, ranks.main = min(top.count, 3), min(bottom.count, 4), True
    said = notes(remarks(runs, context), room)
    taken = sum(pane.count + 1 + room.frame_rows for pane in (top, ranks, bottom)) + said.count
    free = max((room.height or 0) - taken - room.frame_rows, 0)
    return [top, ranks, bottom, _graphs(hosts, context, room, free), said]


VIEW = View(
    "train", page, RANKS, "train_runs", child="ranks", log_kind="rank", also_sorted=(RUNS, NODES),
    has_tab=has_ray,
)  # fmt: skip
