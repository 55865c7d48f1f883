"""What nvidia-smi is asked seldom: tensor activity, link rates, and a card's health."""

from typing import Dict, List, Optional, Tuple

from raytop.sources.hosts.samples import Extras, known, number

# Newer drivers give gpu_recovery_action, and some older ones reset_status in its place.
HEALTH_FIELDS = (
    "uuid,remapped_rows.pending,remapped_rows.failure,gpu_recovery_action"
    ",reset_status.reset_required"
)
REMAP_FIELDS = "gpu_uuid,remapped_rows.pending,remapped_rows.failure"
TENSOR_METRIC = "5"  # NVML_GPM_METRIC_ANY_TENSOR_UTIL, which dmon heads `mmaact`
# In the order of NVML's nvmlDeviceGpuRecoveryAction_t, which DCGM passes on.
RECOVERY_ACTIONS = (
    "none", "reset", "reboot", "drain p2p", "drain and reset", "recover imex domain", "bus reset",
    "system reboot",
)  # fmt: skip

_FLAGS = {"Yes": True, "1": True, "No": False, "0": False}
_DMON_MB = 1e6
_SHORTEST_SPAN_S = 0.5
_Totals = Dict[int, Tuple[float, ...]]  # by GPU: its links, and their KiB in and out


def row_remap(pending: Optional[bool], failed: Optional[bool]) -> Optional[str]:
    """The value of Gpu.row_remap."""
    if pending or failed:
        return "failed" if failed else "pending"
    return None if pending is None and failed is None else "none"


def parse_health(tables: List[List[str]]) -> Extras:
    """By UUID. Each table is a line of field names, the first of them the UUID, and its rows."""
    cells: Dict[str, Dict[str, str]] = {}
    for header, *rows in filter(None, tables):
        names = header.split(",")
        for row in (row.split(", ") for row in rows):
            if len(row) >= len(names) and row[0].startswith("GPU-"):
                cells.setdefault(row[0], {}).update(zip(names, row))
    return {uuid: _health(each) for uuid, each in cells.items()}


def _health(cells: Dict[str, str]) -> Dict[str, object]:
    pending, failed, needs_reset = (
        _FLAGS.get(cells.get(name, ""))
        for name in (
            "remapped_rows.pending",
            "remapped_rows.failure",
            "reset_status.reset_required",
        )
    )
    # `Reset` is `GPU Reset` in some drivers, and `Reboot` is `Node Reboot`.
    said = cells.get("gpu_recovery_action", "").lower().replace("gpu ", "").replace("node ", "")
    action = said if said in RECOVERY_ACTIONS else None
    if action is None and needs_reset is not None:
        action = "reset" if needs_reset else "none"
    return known(row_remap=row_remap(pending, failed), recovery_action=action)


def parse_links(dmon: List[str], nvlink_before: List[str], nvlink_after: List[str]) -> Extras:
    """By index."""
    extras: Extras = {}
    names: List[str] = []
    for words in map(str.split, dmon):
        if words[:1] == ["gpu"]:
            names = words
        elif words and len(words) == len(names) and _is_index(words[0]):
            cells = dict(zip(names, words))  # the first sample has no tensor activity
            received, sent = (number(cells.get(name), 1e7) for name in ("rxpci", "txpci"))
            readings = known(
                tensor_percent=number(cells.get("mmaact"), 100),
                pcie_rx_bytes_per_s=None if received is None else received * _DMON_MB,
                pcie_tx_bytes_per_s=None if sent is None else sent * _DMON_MB,
            )
            extras.setdefault(int(words[0]), {}).update(readings)
    (began_s, before), (ended_s, after) = _totals(nvlink_before), _totals(nvlink_after)
    if began_s is not None and ended_s is not None and ended_s - began_s >= _SHORTEST_SPAN_S:
        for index in before.keys() & after.keys():
            links, received, sent = (new - old for old, new in zip(before[index], after[index]))
            if links == 0 and received >= 0 and sent >= 0:  # else a link came, went or was reset
                extras.setdefault(index, {}).update(
                    nvlink_rx_bytes_per_s=round(1024 * received / (ended_s - began_s), 0),
                    nvlink_tx_bytes_per_s=round(1024 * sent / (ended_s - began_s), 0),
                )
    return extras


def _totals(lines: List[str]) -> Tuple[Optional[float], _Totals]:
    """From a line with the node's uptime, and `INDEX LINKS RX TX` for each GPU."""
    totals: _Totals = {}
    for words in map(str.split, lines[1:]):
        counts = [value for value in map(number, words[1:]) if value is not None]
        if len(words) == 4 and len(counts) == 3 and _is_index(words[0]):
            totals[int(words[0])] = tuple(counts)
    return number(lines[0].partition(" ")[0]) if lines else None, totals


def _is_index(word: str) -> bool:
    return word.isdecimal() and len(word) < 4
