"""GPUs from rocm-smi's JSON, whose keys change from one release to the next."""

import json
import re
from typing import Any, Dict, List, Optional, Tuple

from raytop.model import Gpu, Process
from raytop.sources.hosts.samples import number, to_int
from raytop.text import clean

OPTIONS = (
    "--showproductname --showuniqueid --showuse --showmeminfo vram --showpower --showmaxpower"
    " --showtemp --showpids --json"
)


def parse(
    text: str, pid_lines: List[str], processes: Dict[int, Process]
) -> Tuple[Tuple[Gpu, ...], Optional[str]]:
    """The GPUs, or else what rocm-smi said instead. `pid_lines` are from --showpidgpus."""
    try:
        # Warnings may stand before and after the object.
        report = json.JSONDecoder().raw_decode(text[text.index("{") :])[0]
    except (ValueError, RecursionError):
        return (), clean(text.strip())[:200] or None
    running = _running(pid_lines, report.get("system"), processes)
    gpus = []
    for card, fields in report.items():
        if re.fullmatch("card[0-9]{1,3}", card) and isinstance(fields, dict):
            index = int(card[4:])
            gpu = _gpu(index, {key.lower(): value for key, value in fields.items()})
            if running is not None:
                gpu = gpu._replace(processes=tuple(running.get(index, ())))
            gpus.append(gpu)
    return tuple(sorted(gpus, key=lambda gpu: gpu.index)), None


def _gpu(index: int, fields: Dict[str, Any]) -> Gpu:
    def reading(most: float, *keys: str) -> Optional[float]:
        values = (number(fields.get(key), most) for key in keys)
        return next((value for value in values if value is not None), None)

    def text(*keys: str) -> Optional[str]:
        values = (fields.get(key) for key in keys)
        return next((clean(v) for v in values if isinstance(v, str) and v not in ("", "N/A")), None)

    util = reading(100, "gpu use (%)")
    return Gpu(
        index=index,
        name=text("card series", "device name", "card model"),
        util_percent=util,
        mem_used_bytes=to_int(reading(1e15, "vram total used memory (b)")),
        mem_total_bytes=to_int(reading(1e15, "vram total memory (b)")),
        power_watts=reading(
            1e4, "average graphics package power (w)", "current socket graphics package power (w)"
        ),
        power_limit_watts=reading(1e4, "max graphics package power (w)") or None,
        temperature_c=reading(
            500, "temperature (sensor edge) (c)", "temperature (sensor junction) (c)"
        ),
        uuid=text("unique id"),
        note="rocm-smi gives no utilization" if util is None else None,
    )


def _running(
    lines: List[str], system: Any, processes: Dict[int, Process]
) -> Optional[Dict[int, List[Process]]]:
    text = "\n".join(lines)
    if "PID" not in text:  # not even the heading, or "No KFD PIDs"
        return None
    running: Dict[int, List[Process]] = {}
    for pid, cards in re.findall(
        r"(?a)PID (\d{1,9}) is using \d+ DRM device\(s\):\n([\d ]+)", text
    ):
        # NAME, GPUS, BYTES, ...: the bytes are a total over its GPUs.
        entry = system.get(f"PID{pid}") if isinstance(system, dict) else None
        cells = entry.rsplit(", ", 4) if isinstance(entry, str) else [""]
        indexes = re.findall(r"\d{1,3}", cards)
        memory = to_int(number(cells[2])) if len(cells) > 2 and len(indexes) == 1 else None
        known = processes.get(int(pid)) or Process(int(pid), command=clean(cells[0]) or None)
        for index in indexes:
            running.setdefault(int(index), []).append(known._replace(mem_bytes=memory))
    return running
