"""What scontrol or sacct add to squeue: a job's log files, its GPUs and its exit code."""

import contextlib
import os
import re
import shlex
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from raytop.errors import Problem
from raytop.sources.slurm import sacct, squeue
from raytop.sources.slurm.site import Site
from raytop.sources.slurm.squeue import SlurmJob
from raytop.sources.ssh import hostlist
from raytop.text import clean

_WRITTEN_LATE_S = 300  # a log that changed later than this after the job's end is another job's
_NAME_ONE = "--log FILE names one"
# Where a log is looked for, under the job's folder, when Slurm no longer names it.
_LOG_FOLDERS = ("", "*log*/", "*out*/", "*slurm*/")


class Details(NamedTuple):
    logs: Tuple[str, ...] = ()  # StdOut, then StdErr if it is another file
    command: Optional[str] = None
    exit_code: Optional[int] = None
    signal: Optional[int] = None
    restarts: Optional[int] = None
    gpus: Dict[str, List[int]] = {}  # the job's on each node, by Slurm's index
    asked_per_node: Tuple[str, ...] = ()  # the components that asked for their GPUs by the node
    release: Optional[Tuple[int, int]] = None  # Slurm's
    lack: Optional[str] = None  # what could not be learned


def read_details(site: Site, job: SlurmJob, timeout_s: float) -> Details:
    return read_all(site, [job], timeout_s)[job.id]


def read_all(site: Site, jobs: Sequence[SlurmJob], timeout_s: float) -> Dict[str, Details]:
    """Of one job, or of tasks of one array, by id. At most one request to the controller."""
    asked = [job for job in jobs if job.record is None and job.has_run]
    found = {job.id: _recalled(job) if job.has_run else Details() for job in jobs}
    if asked:
        which = asked[0].key if asked[1:] or not squeue.is_id(asked[0].id) else asked[0].id
        script = f"scontrol --version; exec scontrol --details show job {shlex.quote(which)}"
        try:
            answer = site.shell(script, timeout_s, "scontrol")
            text = "\n".join(answer.lines)
            records = {_word(each, "JobId"): each for each in re.split(r"\n(?=JobId=)", text)}
            failure = f"scontrol failed ({(answer.said or ['no such job'])[-1]})"
        except Problem as problem:
            text, records, failure = "", {}, str(problem)
        unknown = Details(lack=f"{failure}, so the job's log is not known")
        for job in asked:
            shown = _shown(job, records) if job.number in records else unknown
            found[job.id] = shown._replace(release=sacct.release(text))
    return _with_own_logs(site, [job for job in jobs if job.over and job.has_run], found, timeout_s)


def _shown(job: SlurmJob, records: Dict[str, str]) -> Details:
    record = records[job.number]
    parts = {each.number: records.get(each.number, "") for each in job.components}
    fields = {name: _word(record, name) for name in ("BatchHost", "Restarts", "SLUID")}
    fields.update((name, _line(record, name)) for name in ("StdOut", "StdErr", "WorkDir"))
    command = _line(record, "Command")
    no_log = f"Slurm keeps no log of an interactive job; {_NAME_ONE}"
    return Details(
        _log_files(job, fields),
        None if command in ("", "(null)") else clean(command),
        *_exit(_word(record, "ExitCode")),
        int(fields["Restarts"]) if squeue.is_number(fields["Restarts"]) else None,
        _gpus("\n".join(parts.values())),
        tuple(number for number in parts if "gpu" in _word(parts[number], "TresPerNode")),
        lack=no_log if job.over and not fields["StdOut"] else None,
    )


def _recalled(job: SlurmJob) -> Details:
    fields = job.record or {}
    status, signal = _exit(fields.get("ExitCode", ""))
    return Details(_log_files(job, fields), None, status, signal, lack=job.lack)


def _word(record: str, name: str) -> str:
    found = re.search(rf"(?:^|\s){name}=(\S*)", record)
    return found.group(1) if found else ""


def _line(record: str, name: str) -> str:
    found = re.search(rf"^ +{name}=(.*)", record, re.M)
    return found.group(1) if found else ""


def _exit(written: str) -> Tuple[Optional[int], Optional[int]]:
    """The status and the signal in `STATUS:SIGNAL`. A process has one or the other."""
    found = re.fullmatch(r"(\d{1,3}):(\d{1,3})", written)
    if not found:
        return None, None
    status, signal = map(int, found.groups())
    return (None, signal) if signal else (status, None)


def _gpus(records: str) -> Dict[str, List[int]]:
    """From lines like `Nodes=n[1-2] CPU_IDs=0-3 Mem=0 GRES=gpu:a100:2(IDX:0,3)`."""
    gpus: Dict[str, List[int]] = {}
    for nodes, rest in re.findall(r"^ +Nodes=(\S+) CPU_IDs=(.*)", records, re.M):
        lists = re.findall(r"[=,]gpu\b[^(,]*\(IDX:([0-9,-]+)\)", rest)
        indices = [int(name[1:]) for each in lists for name in hostlist.expand(f"n[{each}]")]
        for node in hostlist.expand(nodes):
            gpus[node] = gpus.get(node, []) + indices
    return gpus


def _log_files(job: SlurmJob, fields: Dict[str, str]) -> Tuple[str, ...]:
    """Fills in the patterns of sbatch's --output. scontrol leaves some, and sacct all."""
    task = job.id.partition("_")[2]
    numbers = {"j": job.number, "J": job.number, "A": job.key, "a": task or "4294967294"}
    numbers.update(n="0", t="0", b=task[-1:], r=fields.get("Restarts") or "0")
    names = {"s": "batch", "u": job.user or "", "x": job.name or "", "%": "%"}
    names.update(N=fields.get("BatchHost") or "".join(job.hosts[:1]), S=fields.get("SLUID", ""))

    def fill(match: "re.Match[str]") -> str:
        width, letter = match.groups()
        if letter in numbers:
            return numbers[letter].zfill(min(int(width or 0), 10))
        return names.get(letter, match.group())

    paths = filter(None, (fields.get("StdOut"), fields.get("StdErr")))
    filled = (re.sub(r"%(\d{0,2})(.)", fill, path) for path in paths if path != "/dev/null")
    return tuple({os.path.join(fields.get("WorkDir", ""), path): None for path in filled})


def _with_own_logs(
    site: Site, ended: List[SlurmJob], found: Dict[str, Details], timeout_s: float
) -> Dict[str, Details]:
    """Keeps the logs that exist, and that no later job has written to, as it may to train.log."""
    words = {shlex.quote(path) for job in ended for path in found[job.id].logs}
    for job in ended:
        if job.record and not found[job.id].logs:
            folder = shlex.quote(job.record["WorkDir"])
            for number in (job.key, job.number):
                words.update(f"{folder}/{each}*{shlex.quote(number)}*" for each in _LOG_FOLDERS)
    script = f'for f in {" ".join(words)}; do [ -f "$f" ] && stat -L -c "@file|%Y|%n" "$f"; done'
    try:
        files = site.shell(script, timeout_s, "the job's log").marked("@file|") if words else []
    except Problem as problem:
        return {**found, **{j.id: found[j.id]._replace(logs=(), lack=str(problem)) for j in ended}}
    changed = {path: squeue.moment(at) or 0 for at, _, path in (f.partition("|") for f in files)}
    for job in ended:
        known, logs, lacks = found[job.id], [], []
        for path in known.logs or _named_after(job, changed):
            if path not in changed:
                lacks.append(f"its log is not at {path}; {_NAME_ONE}")
            elif job.end_time and changed[path] > job.end_time + _WRITTEN_LATE_S:
                lacks.append(f"{path} has been written since the job ended, so it is not read")
            else:
                logs.append(path)
        if job.record and not logs:
            lacks.append(f"no log in {job.record['WorkDir']} has the job's id; {_NAME_ONE}")
        lack = known.lack or clean("".join(lacks[:1])) or None
        found[job.id] = known._replace(logs=tuple(logs), lack=lack)
    return found


def _named_after(job: SlurmJob, changed: Dict[str, float]) -> List[str]:
    """The files, such as finetune-4242.err, that bear its id and are of its time. Output first."""
    task = job.id.partition("_")[2]
    ids = rf"{job.number}(?!_\d)" + (rf"|{job.key}[_.-]0*{re.escape(task)}" if task else "")
    if len(job.number) < 4:  # small enough to be the task in another job's slurm-12_3.out
        ids = rf"(?<!\d_){ids}"
    name = re.compile(rf"(?<![0-9])({ids})((?![0-9])[^/]*\.(out|err|log|txt|stdout|stderr))?$")
    paths = (path for path in changed if name.search(path))
    own = (path for path in paths if changed[path] >= (job.start_time or 0) - _WRITTEN_LATE_S)
    return sorted(own, key=lambda path: (path.endswith("err"), path))[:8]


def after_the_end(
    site: Site, job: SlurmJob, known: Details, timeout_s: float
) -> Tuple[SlurmJob, Details]:
    """Of a job that the controller forgot between two of our requests."""
    with contextlib.suppress(Problem):
        for ended in sacct.list_ended(site, job.id, 0, timeout_s) if squeue.is_id(job.id) else ():
            details = read_details(site, ended, timeout_s)
            return ended, details._replace(logs=known.logs, lack=None) if known.logs else details
    forgotten = job._replace(state=squeue.FORGOTTEN, reason=None, end_time=None)
    return forgotten, Details(known.logs, known.command, lack=squeue.NO_RECORD)
