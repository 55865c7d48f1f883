"""GPUs from nvidia-smi's CSV."""

import functools
import re
from typing import Dict, List, Optional, Tuple

from raytop.model import MIB, UNMANAGED, Gpu, Process
from raytop.sources.hosts.samples import number, to_int
from raytop.text import clean, mask

# The name comes last, since it may hold a comma. Every driver knows the basic fields.
BASIC_FIELDS = (
    "index,uuid,utilization.gpu,memory.used,memory.total,temperature.gpu,power.draw,power.limit"
)
FIELDS = BASIC_FIELDS + (
    ",enforced.power.limit,clocks_throttle_reasons.active"
    ",ecc.errors.uncorrected.volatile.total,mig.mode.current,pcie.link.width.current"
)
PROCESS_FIELDS = "gpu_uuid,pid,used_gpu_memory,process_name"

MIG_NOTE = "MIG is on, so the driver gives no utilization"
_THROTTLE_BITS = (
    "idle", "app_clocks", "power_cap", "hw_slowdown", "sync_boost",
    "sw_thermal", "hw_thermal", "power_brake", "display",
)  # fmt: skip
_NEEDS_RESET = "GPU requires reset"
_FAULTS = ("GPU is lost", _NEEDS_RESET)
_LOST = r"(?:gpu (\d{1,3}): )?(Unable to determine the device handle for GPU ?(?:(\d{1,3}): )?.*)"


def throttle_reasons(bits: int) -> Tuple[str, ...]:
    return tuple(name for bit, name in enumerate(_THROTTLE_BITS) if bits >> bit & 1)


def parse(
    fields: str, rows: List[str], apps: Optional[List[str]], processes: Dict[int, Process]
) -> Tuple[Tuple[Gpu, ...], Optional[str]]:
    """The GPUs, and the first line that describes none. `apps` is None if that query failed."""
    names = fields.split(",")
    running = None if apps is None else _running(apps, processes)
    gpus: Dict[int, Gpu] = {}
    lost: List[Tuple[Optional[str], str]] = []
    complaint = None
    for row in rows:
        cells = row.split(", ", len(names) - 1)
        if len(cells) == len(names) and cells[0].isdecimal() and len(cells[0]) < 4:
            fault = next((mark for mark in _FAULTS if mark in row), None) if "[" in row else None
            gpus[int(cells[0])] = _gpu(
                {**dict(zip(names, cells)), "index": cells[0]}, fault, running
            )
            continue
        gone = re.fullmatch(_LOST, row)
        if gone:
            lost.append((gone.group(1) or gone.group(3), clean(gone.group(2))))
        elif row.strip():
            complaint = complaint or clean(row.strip())
    for given, message in sorted(lost, key=lambda each: each[0] is None):
        index = free_index(gpus) if given is None else int(given)
        gpus.setdefault(index, Gpu(index, lost=True, note=message))
    return tuple(gpus[index] for index in sorted(gpus)), complaint


def free_index(gpus: Dict[int, Gpu]) -> int:
    return next(index for index in range(len(gpus) + 1) if index not in gpus)


def _gpu(
    cells: Dict[str, str], lost: Optional[str], running: Optional[Dict[str, List[Process]]]
) -> Gpu:
    util = number(cells.get("utilization.gpu"), 100)
    used = to_int(number(cells.get("memory.used"), 1e9), MIB)
    limit = number(cells.get("enforced.power.limit"), 1e5) or number(cells.get("power.limit"), 1e5)
    uuid = _text(cells.get("uuid"))
    note = None
    if lost:
        note = lost
    elif util is None and cells.get("mig.mode.current") == "Enabled":
        note = MIG_NOTE
    elif util is None or used is None:
        what, field = (
            ("memory", "memory.used") if used is None else ("utilization", "utilization.gpu")
        )
        note = clean(f"nvidia-smi gives {cells.get(field, 'nothing')} for {what}")
    return Gpu(
        index=int(cells["index"]),
        name=_text(cells.get("name")),
        util_percent=util,
        mem_used_bytes=used,
        mem_total_bytes=to_int(number(cells.get("memory.total"), 1e9), MIB),
        power_watts=number(cells.get("power.draw"), 1e5),
        power_limit_watts=limit or None,
        temperature_c=number(cells.get("temperature.gpu"), 500),
        uuid=uuid,
        processes=None if running is None or lost or not uuid else tuple(running.get(uuid, ())),
        allocation=UNMANAGED,
        throttle_reasons=_throttled(cells.get("clocks_throttle_reasons.active", "")),
        ecc_uncorrected=to_int(number(cells.get("ecc.errors.uncorrected.volatile.total"))),
        lost=bool(lost),
        note=note,
        pcie_width=to_int(number(cells.get("pcie.link.width.current"), 32)) or None,
        recovery_action="reset" if lost == _NEEDS_RESET else None,
    )


@functools.lru_cache(64)
def _throttled(cell: str) -> Optional[Tuple[str, ...]]:
    return throttle_reasons(int(cell, 16)) if re.fullmatch("0x[0-9a-fA-F]+", cell) else None


def _text(cell: Optional[str]) -> Optional[str]:
    return None if not cell or cell[0] == "[" or cell in ("N/A", "ERR!") else clean(cell)


def _running(apps: List[str], processes: Dict[int, Process]) -> Dict[str, List[Process]]:
    running: Dict[str, List[Process]] = {}
    for row in apps:
        cells = row.split(", ", 3)
        if len(cells) == 4 and cells[1].isdecimal() and len(cells[1]) < 11:
            pid = int(cells[1])
            known = processes.get(pid) or Process(pid, command=_text(mask(cells[3])))
            memory = to_int(number(cells[2], 1e9), MIB)
            running.setdefault(cells[0], []).append(known._replace(mem_bytes=memory))
    return running
