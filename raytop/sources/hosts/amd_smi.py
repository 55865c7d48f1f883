"""GPUs from amd-smi's JSON. Newer ROCm may have no rocm-smi."""

import json
import re
from typing import Any, Dict, List, Optional, Tuple

from raytop.model import GIB, MIB, Gpu, Process
from raytop.sources.hosts.samples import Extras, known, number, to_int
from raytop.text import clean, mask

METRIC_OPTIONS = "--usage --mem-usage --power --temperature"
STATIC_OPTIONS = "--asic --limit"
_BYTES = {"B": 1, "KB": 1024, "MB": MIB, "GB": GIB}  # it divides by powers of 1,024


def parse(
    metrics: str, process_lists: str, processes: Dict[int, Process]
) -> Tuple[Tuple[Gpu, ...], Optional[str]]:
    """The GPUs from `metric` and `process`, or else what amd-smi said instead."""
    entries, running = _by_gpu(metrics), _by_gpu(process_lists)
    gpus = tuple(
        _gpu(index, entries[index], _running(running.get(index), processes))
        for index in sorted(entries)
    )
    return gpus, None if gpus else clean(metrics.strip())[:200] or None


def parse_health(static: str, ecc: str) -> Extras:
    """What seldom changes, from `static` and `metric --ecc`."""
    facts, errors = _by_gpu(static), _by_gpu(ecc)
    extras: Extras = {}
    for index in facts.keys() | errors.keys():
        name, limit = _at(facts.get(index), "asic", "market_name"), _at(facts.get(index), "limit")
        limit_watts = _reading(1e4, limit, "socket_power", "current_power") or _reading(
            1e4, _at(limit, "ppt0"), "socket_power_limit"
        )
        counts = _at(errors.get(index), "ecc")
        extras[index] = known(
            name=clean(name) if isinstance(name, str) and name not in ("", "N/A") else None,
            power_limit_watts=limit_watts or None,
            ecc_uncorrected=to_int(_reading(1e15, counts, "total_uncorrectable_count")),
        )
    return extras


def _by_gpu(text: str) -> Dict[int, Any]:
    """By release, the entries are a list, one object, or a list under `gpu_data`."""
    start = re.search(r'\[\s*\{|\{\s*"', text)  # advice may come first
    try:
        report = json.JSONDecoder().raw_decode(text, start.start())[0] if start else []
    except (ValueError, RecursionError):
        return {}
    if isinstance(report, dict):
        report = report.get("gpu_data", [report])
    if not isinstance(report, list):
        return {}
    indexed = ((_at(entry, "gpu"), entry) for entry in report)
    return {index: entry for index, entry in indexed if type(index) is int and 0 <= index < 1000}


def _at(value: Any, *keys: str) -> Any:
    """Any section may be the string N/A."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _reading(most: float, section: Any, *keys: str) -> Optional[float]:
    """The first of these that is known. Old releases give bare numbers, and some other keys."""
    cells = (_at(section, key) for key in keys)
    values = (number(cell.get("value") if isinstance(cell, dict) else cell, most) for cell in cells)
    return next((value for value in values if value is not None), None)


def _size(section: Any, key: str, usual_unit: str) -> Optional[int]:
    unit = _BYTES.get(str(_at(section, key, "unit") or usual_unit))
    return to_int(_reading(1e15, section, key), unit) if unit else None


def _gpu(index: int, entry: Any, processes: Optional[Tuple[Process, ...]]) -> Gpu:
    util = _reading(100, _at(entry, "usage"), "gfx_activity", "gfx_usage")
    return Gpu(
        index=index,
        util_percent=util,
        mem_used_bytes=_size(_at(entry, "mem_usage"), "used_vram", "MB"),
        mem_total_bytes=_size(_at(entry, "mem_usage"), "total_vram", "MB"),
        power_watts=_reading(1e4, _at(entry, "power"), "socket_power", "current_power"),
        temperature_c=_reading(500, _at(entry, "temperature"), "edge", "hotspot"),
        processes=processes,
        note="amd-smi gives no utilization" if util is None else None,
    )


def _running(entry: Any, processes: Dict[int, Process]) -> Optional[Tuple[Process, ...]]:
    listed = _at(entry, "process_list")
    if not isinstance(listed, list):
        return None
    running: List[Process] = []
    for info in (_at(each, "process_info") for each in listed):
        pid, name = _at(info, "pid"), _at(info, "name")
        if type(pid) is int and 0 < pid < 1 << 31:
            command = mask(name) if isinstance(name, str) and name != "N/A" else None
            process = processes.get(pid) or Process(pid, command=command)
            memory = _size(_at(info, "memory_usage"), "vram_mem", "B")
            running.append(process._replace(mem_bytes=memory))
    return tuple(running)
