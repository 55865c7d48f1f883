"""A row for each GPU."""

from collections import Counter
from operator import attrgetter
from typing import Any, Callable, List, Optional, Set

from raytop import history, units
from raytop.model import FREE, GIB, OWNED, RESERVED, UNMANAGED, Gpu, Owner
from raytop.views.view import View
from raytop.widgets import graphics
from raytop.widgets.context import Context, GpuRow, Query, Viewport
from raytop.widgets.line import CRIT, DIM, PLAIN, WARN, Line
from raytop.widgets.panes import Pane, TablePane
from raytop.widgets.table import HIDDEN, NONE, Column, Table, number, percent, sparkline

IN_USE_BYTES = GIB  # an empty card shows up to 500 MiB
HOT_C = 85
_LONGEST_COMMANDS, _LEAST_BAR = 80, 5
_HARMLESS_THROTTLES = ("idle", "app_clocks", "display", "sync_boost")


def owner_name(owner: Owner) -> str:
    """The name that CSV and log lines give, which scripts rely on."""
    return f"{owner.job or units.UNKNOWN}/{_worker_name(owner)}"


def owner_title(owner: Owner, context: Context) -> str:
    """The name to show: `sft/rank 2`, `app/Deployment`, or the job's title and the worker."""
    if owner.deployment:
        return owner.deployment
    who = _worker_name(owner) if owner.rank is None else f"rank {owner.rank}"
    return f"{context.job_title(owner.job) or units.UNKNOWN}/{who}"


def _worker_name(owner: Owner) -> str:
    if not owner.actor_id and owner.name and owner.class_name:
        return f"{owner.class_name} {owner.name}"
    return owner.name or owner.class_name or (owner.actor_id or units.UNKNOWN)[:8]


def owner_text(gpu: Gpu, name: Callable[[Owner], str] = owner_name) -> Optional[str]:
    if len(gpu.owners) == 1:
        return name(gpu.owners[0])
    if gpu.lost:
        return "LOST"
    if gpu.allocation == FREE:
        return "not allocated" if _holds_memory(gpu) else "free"
    if gpu.allocation == RESERVED and not any(owner.actor_id for owner in gpu.owners):
        return "reserved"
    names = list(map(name, gpu.owners))
    if gpu.allocation == UNMANAGED:
        if not gpu.processes:
            return None if gpu.processes is None else "no process"
        names = [
            f"{each.user or units.UNKNOWN}/{_program(each.command, each.pid)}"
            for each in gpu.processes
        ]
    counted = (each if n == 1 else f"{each} x{n}" for each, n in Counter(names).items())
    return ", ".join(counted) or None


def _holds_memory(gpu: Gpu) -> bool:
    return (gpu.mem_used_bytes or 0) > IN_USE_BYTES


def is_free(row: GpuRow, context: Context) -> bool:
    """Nobody holds it, and there is nothing else to see of it."""
    node, gpu = row
    unheld = gpu.allocation == FREE or (gpu.allocation == UNMANAGED and gpu.processes == ())
    if not unheld or not node.fresh or gpu.lost or gpu.util_percent or _holds_memory(gpu):
        return False
    return row.id not in context.flagged and not _alerts(row, context)


def _shown_owners(row: GpuRow, context: Context) -> str:
    said = owner_text(row.gpu, lambda owner: owner_title(owner, context)) or units.UNKNOWN
    if not row.gpu.owners and len(said) > _LONGEST_COMMANDS:  # in print, nothing else cuts them
        return said[: _LONGEST_COMMANDS - 3] + "..."
    return said


def _program(command: Optional[str], pid: int) -> str:
    first, _, rest = (command or f"pid {pid}").partition(" ")
    return f"{first.rpartition('/')[2]} {rest}".rstrip()


def _owner_style(row: GpuRow, context: Context) -> str:
    if row.gpu.lost or row.id in context.flagged:
        return CRIT if row.gpu.lost else WARN
    return PLAIN if row.gpu.allocation == OWNED or row.gpu.processes else DIM


def gram_text(gpu: Gpu) -> str:
    used, total = gpu.mem_used_bytes, gpu.mem_total_bytes
    if used is None and total is None:
        return units.UNKNOWN
    return "/".join(units.whole(None if size is None else size / GIB) for size in (used, total))


def util_bar(row: GpuRow, context: Context, cells: int, unit: str = "") -> Line:
    util = row.gpu.util_percent
    words = units.whole(util, unit).rjust(4 + len(unit))
    drawn = graphics.bar(util, cells - len(words), graphics.WORK, context.glyphs)
    return [*drawn, (words, DIM if util is None else PLAIN)]


def gram_bar(row: GpuRow, context: Context, cells: int, unit: str = "") -> Line:
    """Where both do not fit, the numbers give way to the bar."""
    said, share = gram_text(row.gpu), row.gpu.mem_percent
    room = len(unit) + (8 if (row.gpu.mem_total_bytes or 0) >= 99.5 * GIB else 6)
    words = " " + (said if said == units.UNKNOWN else said + unit).rjust(room - 1)
    if cells - len(words) < _LEAST_BAR:
        words = units.UNKNOWN if share is None else ""
    drawn = graphics.bar(share, cells - len(words), graphics.FILL, context.glyphs)
    return [*drawn, (words, PLAIN)]


def _alerts(row: GpuRow, _context: Context) -> str:
    node, gpu = row
    alerts = [each for each in gpu.throttle_reasons or () if each not in _HARMLESS_THROTTLES]
    if gpu.ecc_uncorrected:
        alerts.append(f"ECC {gpu.ecc_uncorrected}")
    if gpu.xid:
        alerts.append(f"XID {gpu.xid}")
    if gpu.row_remap not in (None, "none"):
        alerts.append(f"remap {gpu.row_remap}")
    if gpu.recovery_action not in (None, "none"):
        alerts.append(f"needs {gpu.recovery_action}")
    if node.age_s and not node.fresh:
        alerts.append(f"{units.duration(node.age_s)} old")
    return ",".join(alerts)


def _throttle(row: GpuRow, _context: Context) -> Optional[str]:
    reasons = row.gpu.throttle_reasons
    return None if reasons is None else ",".join(reasons)


def _pids(row: GpuRow, _context: Context) -> Optional[str]:
    processes = row.gpu.processes
    return None if processes is None else ",".join(str(each.pid) for each in processes)


def _field(name: str) -> Callable[[GpuRow, Context], Any]:
    return lambda row, _: getattr(row.gpu, name)


def _link_rate(column_id: str, title: str, about: str) -> Column:
    get = _field(f"{column_id}_bytes_per_s")
    return number(column_id, title, about, get, units.speed, unit="bytes_per_s", drop=3, added=True)


# Few sources give these, so each is drawn only while some GPU has its reading.
_RARE_COLUMNS = (
    number(
        "tensor", "TENSOR", "how busy the tensor cores are", _field("tensor_percent"), percent,
        unit="percent", drop=1, added=True,
    ),
    _link_rate("nvlink_rx", "NVL IN", "NVLink traffic in"),
    _link_rate("nvlink_tx", "NVL OUT", "NVLink traffic out"),
    _link_rate("pcie_rx", "PCIE IN", "PCIe traffic in"),
    _link_rate("pcie_tx", "PCIE OUT", "PCIe traffic out"),
)  # fmt: skip

# fmt: off
COLUMNS = (
    Column("gpu", "GPU", "host and index", lambda row, _: row.id, min_width=14,
           flagged=lambda row, context: row.id in context.flagged,
           sort_by=lambda row, _: row.node.hostname, keeps=r"(:\w+!?)$"),
    number("util", "UTIL %", "utilization", lambda row, _: row.gpu.util_percent, units.whole,
           unit="percent", min_width=15, max_width=28, draw=util_bar),
    sparkline("utilization over the window",
              lambda row: history.gpu_key(*row), "util", 4),
    number("gram", "GRAM GiB", "GPU memory in use", lambda row, _: row.gpu.mem_used_bytes,
           units.size, unit="bytes", min_width=17, max_width=30, draw=gram_bar, scale=GIB),
    number("gram_total", "", "GPU memory", lambda row, _: row.gpu.mem_total_bytes, units.size,
           unit="bytes", drop=HIDDEN),
    number("power", "W", "power draw", lambda row, _: row.gpu.power_watts, units.whole,
           unit="watts", drop=1),
    number("power_limit", "", "power limit", lambda row, _: row.gpu.power_limit_watts, units.whole,
           unit="watts", drop=HIDDEN),
    number("temp", "TEMP", "temperature", lambda row, _: row.gpu.temperature_c,
           lambda value: units.whole(value, "C"), unit="c", drop=2,
           style=lambda row, _: WARN if (row.gpu.temperature_c or 0) >= HOT_C else PLAIN),
    *_RARE_COLUMNS,
    Column("alerts", "ALERTS", "throttling, the card's faults, and the age of old readings",
           _alerts, min_width=13, style=lambda *_: WARN),
    Column("owner", "OWNER", "job/rank, job/actor or app/deployment; user/command without Ray",
           lambda row, _: owner_text(row.gpu), text=_shown_owners, min_width=20, max_width=60,
           style=_owner_style, keeps=r"^[^,]*?(/rank \d+|[-_: ]x?\d+)$"),
    Column("model", "MODEL", "the device's name", lambda row, _: row.gpu.name, drop=5,
           min_width=21),
    Column("node", "", "its host", lambda row, _: row.node.hostname, drop=HIDDEN),
    Column("index", "", "its index on the host", lambda row, _: row.gpu.index, drop=HIDDEN),
    Column("kind", "", "GPU, MIG, TPU or NPU", lambda row, _: row.gpu.kind, drop=HIDDEN),
    Column("job", "", "its owners' jobs",
           lambda row, _: ",".join({each.job or NONE: 0 for each in row.gpu.owners}), drop=HIDDEN),
    Column("class", "", "its owners' classes",
           lambda row, _: ",".join({each.class_name or NONE: 0 for each in row.gpu.owners}),
           drop=HIDDEN),
    Column("pids", "", "the processes on it", _pids, drop=HIDDEN),
    Column("throttle", "", "why its clocks are held down", _throttle, drop=HIDDEN),
    number("ecc", "", "uncorrected ECC errors", lambda row, _: row.gpu.ecc_uncorrected, str,
           drop=HIDDEN),
    number("age", "", "of its readings", lambda row, _: row.node.age_s, units.duration,
           unit="s", drop=HIDDEN),
    number("pcie_width", "", "lanes of its PCIe link", _field("pcie_width"), str, drop=HIDDEN,
           added=True),
    Column("row_remap", "", "of bad memory: none, pending or failed", _field("row_remap"),
           drop=HIDDEN, added=True),
    Column("recovery", "", "what the driver says it needs, such as a reset",
           _field("recovery_action"), drop=HIDDEN, added=True),
)
# fmt: on
TABLE = Table(
    "gpus",
    COLUMNS,
    lambda context: context.gpu_rows,
    key=lambda row: row.target,
    target=lambda row: row.target,
    faded=lambda row: not row.node.fresh,
)


def table_for(context: Context) -> Table:
    """The table, less the columns that would be empty in every row."""

    def find_empty() -> Set[str]:
        rows = context.gpu_rows
        gpus = [row.gpu for row in rows]
        empty = {
            column.id
            for column in _RARE_COLUMNS
            if set(map(attrgetter(column.field), gpus)) <= {None}
        }
        return empty if any(_alerts(row, context) for row in rows) else {"alerts", *empty}

    empty = context.once("empty GPU columns", find_empty)
    columns = [each._replace(drop=HIDDEN) if each.id in empty else each for each in COLUMNS]
    return TABLE._replace(columns=columns)


def page(context: Context, query: Query, room: Viewport) -> List[Pane]:
    return [TablePane("GPUs", table_for(context), context, query, room.width, empty="No GPUs.")]


VIEW = View("gpus", page, TABLE, field="nodes", child="gpus", of_job=None, log_kind="gpu")
