"""What Enter shows of a node and of a GPU."""

from typing import List, Optional, Sequence, Tuple

from raytop import history, units
from raytop.model import ALIVE, FREE, RESERVED, Gpu, Node, Process
from raytop.views import actors, gpus, nodes, rdma
from raytop.views.sheet import Sheet, gone, when
from raytop.widgets import line
from raytop.widgets.context import Context, GpuRow, Viewport
from raytop.widgets.graphics import FILL, Plot
from raytop.widgets.line import DIM, WARN
from raytop.widgets.panes import Pane
from raytop.widgets.table import NONE, Column, Table, number, percent, size_of

_UNOWNED = {
    FREE: "nobody: Ray counts it as free",
    RESERVED: "a placement group; Ray names no worker on it",
    None: "unknown: Ray does not tell which of this node's GPUs are taken",
}


def _process_owner(row: Tuple[GpuRow, Process], context: Context) -> str:
    owners = (owner for owner in row[0].gpu.owners if owner.pid == row[1].pid)
    return next((gpus.owner_title(owner, context) for owner in owners), NONE)


# fmt: off
_PROCESSES = Table(
    "gpus",
    (
        Column("gpu", "GPU", "", lambda row, _: row[0].gpu.label),
        Column("pid", "PID", "", lambda row, _: row[1].pid),
        number("gram", "GRAM", "", lambda row, _: row[1].mem_bytes, units.size),
        Column("user", "USER", "", lambda row, _: row[1].user, min_width=8),
        Column("worker", "RAY WORKER", "", _process_owner, min_width=16),
        Column("command", "COMMAND", "", lambda row, _: row[1].command, min_width=16),
    ),
    lambda _: (),
    key=id,
    target=lambda _: None,
)
# fmt: on


def _processes(sheet: Sheet, rows: Sequence[GpuRow], context: Context) -> None:
    found = [(row, process) for row in rows for process in row.gpu.processes or ()]
    probed = any(process.user or process.command for _, process in found)
    without = ([] if probed else ["user", "command"]) + ([] if context.cluster.ray else ["worker"])
    sheet.table(_PROCESSES, found, without)


def machine_facts(node: Node) -> List[Tuple[str, str]]:
    size, speed, count = units.size, units.speed, units.count
    facts = [
        ("CPU", f"{percent(node.cpu_percent)} of {units.amount(node.cpu_count)} cores"),
        ("memory", f"{size_of(node.mem_used_bytes, node.mem_total_bytes)} used"),
        ("available", size(node.mem_available_bytes)),
        ("shared", size(node.mem_shared_bytes)),
        ("network", f"{speed(node.net_rx_bytes_per_s)} in, {speed(node.net_tx_bytes_per_s)} out"),
        ("net total", f"{size(node.net_rx_bytes)} in, {size(node.net_tx_bytes)} out"),
    ]
    if node.disks:
        facts += [
            (
                "disk I/O",
                f"{speed(node.disk_read_bytes_per_s)} r, {speed(node.disk_write_bytes_per_s)} w",
            ),
            ("disk ops/s", f"{count(node.disk_reads_per_s)} r, {count(node.disk_writes_per_s)} w"),
        ]
    return facts


def machine_plots(node: Node, context: Context) -> List[Plot]:
    def samples(field: str) -> List[history.Sample]:
        return context.samples(history.node_key(node), field)

    plots = [
        Plot("GPU", samples("util"), percent, 100),
        Plot("GRAM", samples("gpu_mem"), percent, 100, FILL),
        Plot("CPU", samples("cpu"), percent, 100),
        Plot("memory", samples("mem"), percent, 100, FILL),
        Plot("network in", samples("net_rx"), units.speed),
        Plot("network out", samples("net_tx"), units.speed),
        Plot("disk read", samples("disk_read"), units.speed),
        Plot("disk write", samples("disk_write"), units.speed),
    ]
    return plots[0 if node.gpus else 2 : None if node.disks else 6]


def _resources(node: Node) -> str:
    """Few jobs ask Ray for memory, and `0B/768G memory` would read as memory in use."""
    parts = []
    for name, (used, total) in sorted(node.resources.items(), key=lambda each: each[0] != "GPU"):
        if name.startswith("node:"):
            continue
        if used or not name.startswith(("accelerator_type:", "memory", "object_store_memory")):
            taken = f"{units.resource_amount(name, used)}/" if node.state == ALIVE else ""
            parts.append(f"{taken}{units.resource_amount(name, total)} {name}")
    return ", ".join(parts)


def node_page(node_id: str, context: Context, room: Viewport) -> List[Pane]:
    node = context.nodes.get(node_id)
    if node is None:
        return gone("node", context, room)
    short_id = node.id[:8] if context.cluster.ray else None
    known_as = ", ".join(filter(None, (node.ip, node.node_type, short_id)))
    sheet = Sheet(f"Node {node.hostname}" + (f" ({known_as})" if known_as else ""), context, room)
    sheet.say(line.plain(nodes.trouble(node, context)), WARN)
    sheet.findings(lambda finding: finding.node_id == node.id)
    if node.state == ALIVE:
        sheet.facts(machine_facts(node))
    elif node.end_time:
        sheet.fact("died", when(node.end_time, context))
    for disk in node.disks:
        space = (
            f"{size_of(disk.used_bytes, disk.total_bytes)} used, {units.size(disk.free_bytes)} free"
        )
        sheet.fact("disk", f"{space} on {disk.mount}")
    if node.resources:
        sheet.fact("allocated" if node.state == ALIVE else "it had", _resources(node))
    plots = machine_plots(node, context)
    if node.state != ALIVE:
        plots = _with_readings(plots)
    sheet.graphs(plots if sheet.tall else [])  # in a small window the tables come first
    rows = [GpuRow(node, gpu) for gpu in node.gpus]
    sheet.table(gpus.table_for(context), rows)
    _processes(sheet, rows, context)
    here = [actor for actor in context.unfiltered.actors if actor.node_id == node.id]
    sheet.table(actors.GROUPS._replace(name="actors"), actors.by_class(here), ("cpu", "mem"))
    _fabric(sheet, node)
    sheet.graphs([] if sheet.tall else plots)
    if node.state == ALIVE:
        sheet.say(
            f"Readings from {node.source or units.UNKNOWN}, {units.duration(node.age_s)} old.", DIM
        )
    return sheet.page()


def _fabric(sheet: Sheet, node: Node) -> None:
    ports = [rdma.PortRow(node, port) for port in node.rdma]
    sheet.table(rdma.TABLE._replace(target=lambda _: None), ports, ("node", "users", "events"))
    for port in node.rdma:
        said = [rdma.events_text(port), *map(rdma.user_text, port.users or ()), port.note]
        if any(said):
            sheet.fact(f"{port.device}:{port.port} ", "; ".join(filter(None, said)))


def gpu_page(node_id: str, label: str, context: Context, room: Viewport) -> List[Pane]:
    row = find_gpu(node_id, label, context)
    if row is None:
        return gone("GPU", context, room)
    node, gpu = row
    sheet = Sheet(f"{gpu.kind} {row.id}" + (f" ({gpu.name})" if gpu.name else ""), context, room)
    sheet.say(line.plain(nodes.trouble(node, context)), WARN)
    sheet.say(gpu.note, WARN)
    sheet.findings(lambda finding: row.id in finding.gpus)
    for owner in gpu.owners:
        # The title may hide the actor's name, and a name hides its class.
        titled = owner.rank is not None or owner.deployment
        about = [
            owner.name if titled else None,
            owner.class_name if titled or owner.name else None,
            f"pid {owner.pid}" if owner.pid else None,
            f"share {owner.share:g}",
        ]
        said = f"{gpus.owner_title(owner, context)} ({', '.join(filter(None, about))})"
        target = ("actor", owner.actor_id) if owner.actor_id else ("job", owner.job or "")
        sheet.fact("owner", said, target)
    if not gpu.owners and gpu.allocation in _UNOWNED:
        sheet.fact("owner", _UNOWNED[gpu.allocation])
    sheet.fact("node", node.hostname, ("node", node.id))
    sheet.facts(_gpu_facts(gpu))
    if gpu.uuid:
        sheet.fact("uuid", gpu.uuid)
    _processes(sheet, [row], context)
    sheet.graphs(_gpu_plots(row, context))
    return sheet.page()


def _gpu_facts(gpu: Gpu) -> List[Tuple[str, str]]:
    """The usual readings, then those that only some sources give."""
    limit = f" of {units.whole(gpu.power_limit_watts)} W" if gpu.power_limit_watts else ""
    facts = [
        ("utilization", percent(gpu.util_percent)),
        ("GRAM", f"{gpus.gram_text(gpu)} GiB, {percent(gpu.mem_percent)}"),
        ("power", units.whole(gpu.power_watts, " W") + limit),
        ("temperature", units.whole(gpu.temperature_c, " C")),
    ]
    if gpu.tensor_percent is not None:
        facts.append(("tensor", f"{percent(gpu.tensor_percent)} active"))
    for link, received, sent in (
        ("NVLink", gpu.nvlink_rx_bytes_per_s, gpu.nvlink_tx_bytes_per_s),
        ("PCIe", gpu.pcie_rx_bytes_per_s, gpu.pcie_tx_bytes_per_s),
    ):
        if received is not None or sent is not None:
            facts.append((link, f"{units.speed(received)} in, {units.speed(sent)} out"))
    if gpu.pcie_width:
        facts.append(("PCIe link", f"x{gpu.pcie_width}"))
    if gpu.throttle_reasons is not None or gpu.ecc_uncorrected is not None:
        reasons = units.UNKNOWN if gpu.throttle_reasons is None else ", ".join(gpu.throttle_reasons)
        facts += [("throttle", reasons or "none"), ("ECC errors", units.whole(gpu.ecc_uncorrected))]
    rest = (("row remap", gpu.row_remap), ("recovery", gpu.recovery_action), ("last XID", gpu.xid))
    return facts + [(label, str(value)) for label, value in rest if value]


def _gpu_plots(row: GpuRow, context: Context) -> List[Plot]:
    key, link_key = history.gpu_key(*row), history.link_key(*row)
    usual = [
        Plot("utilization", context.samples(key, "util"), percent, 100),
        Plot("GRAM", context.samples(key, "mem"), percent, 100, FILL),
        Plot("power", context.samples(key, "power"), _watts, row.gpu.power_limit_watts),
    ]
    rare = [
        Plot("tensor", context.samples(link_key, "tensor"), percent, 100),
        Plot("NVLink in", context.samples(link_key, "nvlink_rx"), units.speed),
        Plot("NVLink out", context.samples(link_key, "nvlink_tx"), units.speed),
        Plot("PCIe in", context.samples(link_key, "pcie_rx"), units.speed),
        Plot("PCIe out", context.samples(link_key, "pcie_tx"), units.speed),
    ]
    return usual + _with_readings(rare)


def _with_readings(plots: List[Plot]) -> List[Plot]:
    return [plot for plot in plots if any(each.value is not None for each in plot.samples)]


def _watts(value: Optional[float]) -> str:
    return units.whole(value, "W")


def find_gpu(node_id: str, label: str, context: Context) -> Optional[GpuRow]:
    node = context.nodes.get(node_id)
    return (
        next((GpuRow(node, gpu) for gpu in node.gpus if gpu.label == label), None) if node else None
    )
