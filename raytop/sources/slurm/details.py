"""What scontrol, and for a forgotten job sacct, add to squeue: log files, GPUs, the exit code."""

import contextlib
import os
import re
import shlex
from typing import Dict, List, NamedTuple, Optional, Tuple

from raytop.errors import Problem
from raytop.sources.slurm import squeue
from raytop.sources.slurm.choose import is_id
from raytop.sources.slurm.site import Site
from raytop.sources.slurm.squeue import Component, SlurmJob
from raytop.sources.ssh import hostlist
from raytop.text import clean

_WRITTEN_LATE_S = 300  # a log that changed later than this after the job's end is another job's
_ACCOUNTING_FIELDS = "User,JobIDRaw,JobID,State,ExitCode,Start,End,NodeList,WorkDir,JobName"


class Details(NamedTuple):
    logs: Tuple[str, ...] = ()  # StdOut, then StdErr if it is another file
    command: Optional[str] = None
    exit_code: Optional[int] = None
    signal: Optional[int] = None
    restarts: Optional[int] = None
    gpus: Dict[str, int] = {}  # how many the job has on each node
    asked_per_node: Tuple[str, ...] = ()  # the components that asked for their GPUs by the node
    release: Optional[Tuple[int, int]] = None  # Slurm's
    lack: Optional[str] = None  # what could not be learned


def read_details(site: Site, job: SlurmJob, timeout_s: float) -> Details:
    """One request to the controller. If it fails, `lack` says so."""
    which = job.id if is_id(job.id) else job.number
    script = f"scontrol --version; exec scontrol --details show job {shlex.quote(which)}"
    try:
        answer = site.shell(script, timeout_s, "scontrol")
    except Problem as problem:
        return Details(lack=f"{problem}, so the job's log is not known")
    text = "\n".join(answer.lines)
    version = re.search(r"^slurm\S* (\d{1,4})\.(\d{1,4})", text, re.M)
    release = (int(version.group(1)), int(version.group(2))) if version else None
    records = {_word(each, "JobId"): each for each in re.split(r"\n(?=JobId=)", text)}
    record = records.get(job.number)
    if record is None:
        said = (answer.said or ["no such job"])[-1]
        return Details(release=release, lack=f"scontrol failed ({said}), so its log is not known")
    parts = {each.number: records.get(each.number, "") for each in job.components}
    restarts, command = _word(record, "Restarts"), _line(record, "Command")
    paths = (_line(record, "StdOut"), _line(record, "StdErr"))
    details = Details(
        _log_files(paths, job, _word(record, "BatchHost"), _line(record, "WorkDir")),
        None if command in ("", "(null)") else clean(command),
        *_exit(_word(record, "ExitCode")),
        int(restarts) if squeue.is_number(restarts) else None,
        _gpus("\n".join(parts.values())),
        tuple(number for number in parts if "gpu" in _word(parts[number], "TresPerNode")),
        release,
    )
    if not any(paths) and job.nodes:
        lack = "Slurm keeps no log of an interactive job; --log FILE names one"
        return details._replace(lack=lack if job.over else None)
    return _with_own_logs(site, job, details, timeout_s) if job.over else details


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


def _gpus(records: str) -> Dict[str, int]:
    """From lines like `Nodes=n[1-2] CPU_IDs=0-3 Mem=0 GRES=gpu:a100:2(IDX:0,3)`."""
    gpus: Dict[str, int] = {}
    for nodes, rest in re.findall(r"^ +Nodes=(\S+) CPU_IDs=(.*)", records, re.M):
        lists = re.findall(r"[=,]gpu\b[^(,]*\(IDX:([0-9,-]+)\)", rest)
        count = sum(len(hostlist.expand(f"n[{each}]")) for each in lists)
        for node in hostlist.expand(nodes):
            gpus[node] = gpus.get(node, 0) + count
    return gpus


def _log_files(paths: Tuple[str, ...], job: SlurmJob, host: str, folder: str) -> Tuple[str, ...]:
    """Fills in the patterns of sbatch's --output. scontrol leaves some, and sacct all."""
    array, _, task = job.id.partition("_")
    numbers = {"j": job.number, "J": job.number, "A": array, "a": task or "4294967294"}
    numbers.update(n="0", t="0", b=task[-1:])
    names = {"N": host, "s": "batch", "u": job.user or "", "x": job.name or "", "%": "%"}

    def fill(match: "re.Match[str]") -> str:
        width, letter = match.groups()
        if letter in numbers:
            return numbers[letter].zfill(min(int(width or 0), 10))
        return names.get(letter, match.group())

    filled = (re.sub(r"%(\d{0,2})(.)", fill, path) for path in paths if path)
    return tuple({os.path.join(folder, path): None for path in filled if path != "/dev/null"})


def _with_own_logs(site: Site, job: SlurmJob, details: Details, timeout_s: float) -> Details:
    """Of a job that is over. A file such as train.log may by now hold another job's output."""
    if not job.nodes or not details.logs:
        return details._replace(logs=())
    script = "\n".join(
        f'echo "@changed|$(stat -L -c %Y -- {shlex.quote(path)})"' for path in details.logs
    )
    try:
        times = site.shell(script, timeout_s, "the job's log").marked("@changed|")
    except Problem as problem:
        return details._replace(logs=(), lack=str(problem))
    logs, lack = [], details.lack
    for path, changed in zip(details.logs, map(squeue.moment, times)):
        if changed is None:
            lack = lack or f"its log is not at {clean(path)}; --log FILE names one"
        elif job.end_time and changed > job.end_time + _WRITTEN_LATE_S:
            lack = lack or f"{clean(path)} has been written since the job ended, so it is not read"
        else:
            logs.append(path)
    return details._replace(logs=tuple(logs), lack=lack)


def recall(site: Site, wanted: str, timeout_s: float) -> Optional[Tuple[SlurmJob, Details]]:
    """From accounting, the last of the user's ended jobs with that id, or that name in a month.

    Raises Problem where there is no accounting.
    """
    if is_id(wanted):
        which = f"--jobs={wanted.partition('+')[0]}"
    else:
        which = f"--starttime=now-30days --name={shlex.quote(wanted)}"
    sacct = f'sacct --noheader --allocations --parsable2 --user="$me" {which} --format='
    # Accounting has kept StdOut and StdErr since 24.05. Before, asking for them is an error.
    script = (
        "command -v sacct >/dev/null || exit 127\n"
        "if sacct --helpformat | grep -qw StdOut\n"
        f"then echo @paths; exec {sacct}StdOut,StdErr,{_ACCOUNTING_FIELDS}\n"
        f"else exec {sacct}{_ACCOUNTING_FIELDS}; fi"
    )
    answer = site.shell(script, timeout_s, "Slurm's accounting")
    if answer.status == 127 or "storage is disabled" in "".join(answer.said):
        raise Problem("accounting is off here, so Slurm keeps no record of how a job ended")
    if answer.status:
        raise Problem(f"sacct failed ({(answer.said or [f'exit status {answer.status}'])[-1]})")
    no_paths = "" if answer.marked("@paths") else "||"
    rows = [(no_paths + line).split("|", 11) for line in answer.lines]
    by_number = {row[3]: row for row in rows if len(row) == 12 and squeue.is_number(row[3])}
    jobs = squeue.joined([_accounted(row) for row in by_number.values()])
    job = max((job for job in jobs if job.over), key=lambda job: job.end_time or 0, default=None)
    if job is None:
        return None
    out, err, *_, exit_code, _, _, _, folder, _ = by_number[job.number]
    usual = "slurm-%A_%a.out" if "_" in job.id else "slurm-%j.out"
    logs = _log_files((out or usual, err), job, next(iter(job.hosts), ""), folder)
    status, signal = _exit(exit_code)
    return job, _with_own_logs(site, job, Details(logs, None, status, signal), timeout_s)


def _accounted(row: List[str]) -> SlurmJob:
    user, number, job_id, state, _, start, end, nodes, _, name = map(clean, row[2:])
    return SlurmJob(
        job_id,
        (Component(number, "" if nodes.startswith("None") else nodes),),
        state.partition(" ")[0],  # as in `CANCELLED by 1000`
        name,
        user=user,
        start_time=squeue.moment(start),
        end_time=squeue.moment(end),
    )


def by_usual_log(site: Site, wanted: str, lack: str) -> Optional[Tuple[SlurmJob, Details]]:
    """A job known only by sbatch's default log in the current folder."""
    path = os.path.abspath(f"slurm-{wanted}.out")
    if site.via or not is_id(wanted) or not os.path.isfile(path):
        return None
    job = SlurmJob(wanted, (Component(wanted, ""),), squeue.FORGOTTEN)
    return job, Details((path,), lack=f"{lack}; only {clean(os.path.basename(path))} was read")


def after_the_end(
    site: Site, job: SlurmJob, known: Details, timeout_s: float
) -> Tuple[SlurmJob, Details]:
    """Of a job that the controller forgot between two of our requests."""
    lack = "Slurm has no record of how it ended"
    with contextlib.suppress(Problem):
        recalled = recall(site, job.id, timeout_s) if is_id(job.id) else None
        if recalled:
            job, details = recalled
            return job, details._replace(logs=known.logs, lack=None) if known.logs else details
    forgotten = job._replace(state=squeue.FORGOTTEN, reason=None, end_time=None)
    return forgotten, Details(known.logs, known.command, lack=lack)
