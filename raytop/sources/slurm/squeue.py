"""The state of a job, as squeue gives it."""

import re
import shlex
from typing import Dict, List, NamedTuple, Optional, Tuple

from raytop.errors import Problem
from raytop.sources.slurm.site import Site
from raytop.sources.ssh import hostlist
from raytop.text import clean

FORGOTTEN = "ENDED"  # not one of Slurm's states: it no longer knows how the job ended
NO_RECORD = "Slurm has no record of how it ended"
COMPLETING = "COMPLETING"  # a requeue also passes through it
_FORMAT = "@job|%A|%i|%U|%u|%T|%L|%N|%r|%S|%e|%j"
_RUNNING = ("RUNNING", "RESIZING", "SIGNALING")
# Any other state is waited for, since newer releases add kinds of waiting, such as EXPEDITING.
_OVER = (
    "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "DEADLINE", "OUT_OF_MEMORY", "NODE_FAIL",
    "BOOT_FAIL", "LAUNCH_FAILED", "PREEMPTED", "REVOKED", FORGOTTEN,
)  # fmt: skip
_NOT_FAILED = ("COMPLETED", "CANCELLED", "PREEMPTED", "REVOKED", FORGOTTEN)


class NoAnswer(Problem):
    """squeue failed, as it does on a machine that has the program and no cluster."""


class Component(NamedTuple):
    """One part of a heterogeneous job, or the whole of any other."""

    number: str
    nodes: str

    @property
    def hosts(self) -> List[str]:
        return hostlist.unique(hostlist.expand(self.nodes)) if self.nodes else []


class SlurmJob(NamedTuple):
    id: str  # 12, or in an array 12_3 or 12_[4-9]
    components: Tuple[Component, ...]
    state: str
    name: Optional[str] = None
    mine: bool = True
    user: Optional[str] = None
    left_s: Optional[float] = None
    reason: Optional[str] = None
    start_time: Optional[float] = None  # while it waits, the expected one
    end_time: Optional[float] = None
    record: Optional[Dict[str, str]] = None  # sacct's fields, once the controller has forgotten it
    lack: Optional[str] = None  # why its state is not known

    @property
    def number(self) -> str:
        """Its own id, which is unique even within an array."""
        return self.components[0].number

    @property
    def nodes(self) -> str:
        return ",".join(each.nodes for each in self.components if each.nodes)

    @property
    def hosts(self) -> List[str]:
        return hostlist.unique([host for each in self.components for host in each.hosts])

    @property
    def running(self) -> bool:
        return self.state in _RUNNING

    @property
    def over(self) -> bool:
        return self.state in _OVER

    @property
    def has_run(self) -> bool:
        return self.running or (self.over and bool(self.nodes)) or self.state == FORGOTTEN

    @property
    def failed(self) -> bool:
        return self.over and self.state not in _NOT_FAILED

    @property
    def key(self) -> str:
        """The id of its array, or else its own."""
        return self.id.partition("_")[0]

    @property
    def tasks(self) -> int:
        """How many it stands for: those of an array that never started are one, as 12_[4-9:2]."""
        ranges = re.findall(r"[\[,](\d+)(?:-(\d+)(?::([1-9]\d*))?)?", self.id)
        return sum(len(range(int(a), int(b or a) + 1, int(by or 1))) for a, b, by in ranges) or 1


def is_id(word: str) -> bool:
    return bool(re.fullmatch(r"[1-9][0-9]{0,8}([_+][0-9]{1,9})?", word))


def list_jobs(site: Site, job_id: Optional[str], timeout_s: float) -> List[SlurmJob]:
    """That job, or else the user's, in whatever state: a single request to the controller."""
    which = f"--jobs={shlex.quote(job_id)}" if job_id else '--user="$me"'
    script = (
        "export SLURM_BITSTR_LEN=0\n"  # or a long list of an array's tasks is cut
        "unset SQUEUE_ACCOUNT SQUEUE_NAMES SQUEUE_PARTITION SQUEUE_QOS SQUEUE_STATES"
        " SQUEUE_USERS SQUEUE_FORMAT2\n"
        "command -v squeue >/dev/null || exit 127\n"
        f"exec squeue --noheader --all --states=all {which} --format='{_FORMAT}'"
    )
    answer = site.shell(script, timeout_s, "Slurm's controller")
    if answer.status == 127:
        if site.via:
            raise Problem(f"{site.via} has no Slurm: there is no squeue in its PATH under ssh")
        raise Problem(
            "this machine has no Slurm: there is no squeue in PATH. "
            "Run raytop on a login node, or add --via LOGIN_NODE."
        )
    rows = [clean(row).split("|", 10) for row in answer.marked("@job|")]
    failed = answer.status or (not rows and "squeue: error" in "".join(answer.said))
    if failed and not any("Invalid job id" in line for line in answer.said):
        raise NoAnswer(f"squeue failed: {(answer.said or [f'exit status {answer.status}'])[-1]}")
    me = answer.marked("@me|")
    return joined([_job(row, me) for row in rows if len(row) == 11 and is_number(row[0])])


def _job(row: List[str], me: List[str]) -> SlurmJob:
    number, job_id, uid, user, state, left, nodes, reason, start, end, name = row
    return SlurmJob(
        job_id,
        (Component(number, nodes),),
        state,
        name,
        uid in me,
        user,
        0.0 if left == "INVALID" else seconds(left),  # as squeue prints a negative time
        None if reason in ("", "None") else reason,
        moment(start),
        moment(end),
    )


def joined(rows: List[SlurmJob]) -> List[SlurmJob]:
    """Makes one job, 12, of the components 12+0 and 12+1."""
    jobs: Dict[str, SlurmJob] = {}
    for row in sorted(rows, key=lambda each: int(each.number)):
        job_id = row.id.partition("+")[0]
        if job_id in jobs and job_id != row.id:
            components = jobs[job_id].components + row.components
            jobs[job_id] = jobs[job_id]._replace(components=components)
        else:
            jobs[job_id] = row._replace(id=job_id)
    return list(jobs.values())


def refresh(site: Site, job: SlurmJob, timeout_s: float) -> Optional[SlurmJob]:
    """The job as it is now, or None if the controller has forgotten it."""
    # The tasks of an array share one number until each starts.
    array, bracket, _ = job.id.partition("_[")
    jobs = list_jobs(site, array, timeout_s)
    if bracket:
        return min(jobs, key=lambda each: (not each.running, each.over), default=None)
    return next((each for each in jobs if each.id == job.id), None)


def is_number(word: str) -> bool:
    return bool(re.fullmatch("[0-9]{1,10}", word))


def seconds(duration: str) -> Optional[float]:
    """Of `[DAYS-][HOURS:]MINUTES:SECONDS`. UNLIMITED and NOT_SET are unknown."""
    match = re.fullmatch(r"(?:(\d{1,9})-)?(?:(\d{1,9}):)?(\d\d?):(\d\d)", duration.strip())
    if not match:
        return None
    days, hours, minutes, rest = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60.0 + rest


def moment(written: str) -> Optional[float]:
    """Of Unix seconds. N/A, NONE and Unknown are unknown."""
    return float(written) if re.fullmatch(r"[1-9][0-9]{0,10}", written) else None
