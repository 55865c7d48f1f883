"""Reads the answer of each part of the probe."""

import re
from typing import Dict, List, Optional, Tuple

from raytop.model import Gpu, Process
from raytop.sources.hosts import nvidia, rdma, rocm
from raytop.sources.hosts.samples import MachineCounters, Users, number, to_int
from raytop.text import clean

NO_GPU_TOOL = "no nvidia-smi or rocm-smi on the PATH"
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
        text = "".join(line[1:] for line in sections["amd"])
        found, complaint = rocm.parse(text, sections.get("amd-pids", []), processes)
        if found:
            return found, None
        reasons.append(f"rocm-smi: {complaint or 'no GPU listed'}")
    return (), "; ".join(reasons) or NO_GPU_TOOL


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


def _processes(sections: Dict[str, List[str]]) -> Dict[int, Process]:
    processes = {}
    for line in sections.get("ps", ()):
        row = re.match(r" *([0-9]{1,10}) +(\S+) +(.*)", line)
        if row:
            pid, command = int(row.group(1)), clean(row.group(3)).strip()[:_LONGEST_COMMAND]
            processes[pid] = Process(pid, None, clean(row.group(2)), command)
    return processes
