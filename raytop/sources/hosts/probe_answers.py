"""Reads the answer of each part of the probe."""

import functools
import re
from typing import Dict, List, Optional, Tuple

from raytop.model import Gpu, Process
from raytop.sources.hosts import amd_smi, nvidia, nvidia_extras, ranks, rdma, rocm
from raytop.sources.hosts.samples import Extras, MachineCounters, Users, number, to_int
from raytop.text import clean, mask

NO_GPU_TOOL = "no nvidia-smi, rocm-smi or amd-smi on the PATH"
_LONGEST_COMMAND = 500
_KILLED = "137"


def machine(lines: List[str]) -> Optional[MachineCounters]:
    rows: Dict[str, List[str]] = {}
    interfaces = {}
    for words in filter(None, map(str.split, lines)):
        if words[0] != "net":
            rows[words[0]] = words[1:]
        elif len(words) == 4:
            received, sent = number(words[2]), number(words[3])
            if received is not None and sent is not None:
                interfaces[words[1]] = (received, sent)

    def first(name: str) -> Optional[float]:
        return number(rows[name][0]) if rows.get(name) else None

    time_s = first("time")
    if time_s is None:
        return None
    # user, nice, system, idle, iowait, irq, softirq, steal. Guest time is within user already.
    ticks = [number(word) or 0.0 for word in rows.get("cpu", [])[:8]]
    return MachineCounters(
        time_s=time_s,
        cpu_busy=sum(ticks) - sum(ticks[3:5]) if len(ticks) > 3 else None,
        cpu_total=sum(ticks) if len(ticks) > 3 else None,
        cpu_count=to_int(first("cpus")),
        mem_total_bytes=to_int(first("MemTotal:"), 1024),
        mem_available_bytes=to_int(first("MemAvailable:"), 1024),
        mem_shared_bytes=to_int(first("Shmem:"), 1024),
        interfaces=interfaces,
    )


def gpus(lines: List[str]) -> Tuple[Tuple[Gpu, ...], Optional[str]]:
    """The GPUs, or why there are none."""
    sections = _sections(lines)
    processes = _processes(sections)
    reasons = []
    if "nvidia" in sections:
        apps = sections.get("apps")
        # Some failures, such as a corrupt infoROM, still come with the full list.
        if sections.get("apps-status") not in (["0"], ["14"]) and ", " not in "".join(apps or ()):
            apps = None
        fields = "".join(sections.get("fields", ())) or nvidia.FIELDS
        found, complaint = nvidia.parse(fields, sections["nvidia"], apps, processes)
        if found:
            return found, None
        status = clean("".join(sections.get("status", ())))
        if status == _KILLED:
            complaint = "it hung, and was killed"
        reasons.append(f"nvidia-smi: {(complaint or f'no GPU listed (exit {status})')[:200]}")
    if "amd" in sections:
        found, complaint = rocm.parse(
            _json(sections, "amd"), sections.get("amd-pids", []), processes
        )
        if found:
            return found, None
        reasons.append(f"rocm-smi: {complaint or 'no GPU listed'}")
    if "amd-metric" in sections:
        metrics, running = _json(sections, "amd-metric"), _json(sections, "amd-process")
        found, complaint = amd_smi.parse(metrics, running, processes)
        if found:
            return found, None
        reasons.append(f"amd-smi: {complaint or 'no GPU listed'}")
    return (), "; ".join(reasons) or NO_GPU_TOOL


def links(lines: List[str]) -> Extras:
    sections = _sections(lines)
    parts = (sections.get(name, []) for name in ("dmon", "nvlink-before", "nvlink-after"))
    return nvidia_extras.parse_links(*parts)


def health(lines: List[str]) -> Extras:
    sections = _sections(lines)
    if "amd-static" in sections:
        return amd_smi.parse_health(_json(sections, "amd-static"), _json(sections, "amd-ecc"))
    return nvidia_extras.parse_health([sections.get("health", []), sections.get("remaps", [])])


def users(lines: List[str]) -> Tuple[Optional[Users], Optional[str]]:
    sections = _sections(lines)
    if "all" in sections:
        return rdma.parse_users(sections["all"], _processes(sections)), None
    if "own" in sections:
        found = rdma.parse_users(sections["own"], _processes(sections))
        return found or None, "the rdma tool is missing or failed, so only your own processes show"
    return None, None


def _sections(lines: List[str]) -> Dict[str, List[str]]:
    sections: Dict[str, List[str]] = {}
    current: List[str] = []
    for line in lines:
        if line.startswith("#") and line[1:] not in sections:
            current = sections[line[1:]] = []
        else:
            current.append(line)
    return sections


def _json(sections: Dict[str, List[str]], name: str) -> str:
    return "".join(line[1:] for line in sections.get(name, ()))


@functools.lru_cache(1024)
def _command(line: str) -> str:
    """Masked before it is cut, which could hide the flag from the mask. Each round repeats it."""
    return mask(line).strip()[:_LONGEST_COMMAND]


def _processes(sections: Dict[str, List[str]]) -> Dict[int, Process]:
    processes = {}
    for line in sections.get("ps", ()):
        row = re.match(r" *([0-9]{1,10}) +(\S+) +(.*)", line)
        if row:
            pid, command = int(row.group(1)), _command(row.group(3))
            processes[pid] = Process(pid, None, clean(row.group(2)), command)
    return ranks.from_environments(processes, sections.get("environ", []))
