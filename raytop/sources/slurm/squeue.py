"""What Slurm's controller says of a job, asked here or on the --via host."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
from typing import Dict, List, NamedTuple, Optional, Sequence

from raytop import units
from raytop.errors import Problem, UsageError
from raytop.model import Allocation, Cluster, Sources
from raytop.polling.poller import NOTHING, Feed, OnDemand, Poller, State
from raytop.sources.ssh import command as ssh
from raytop.sources.ssh import hostlist
from raytop.sources.ssh.tunnel_parts import ssh_command
from raytop.text import clean

ASK_EVERY_S = 60.0  # whatever the interval, and after a failure too: the controller is everyone's
_MOST_LISTED = 20
_FORMAT = "@job|%A|%i|%U|%u|%T|%L|%N|%r|%j"
_NOT_STARTED = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT")
_PAUSED = ("SUSPENDED", "STOPPED", "RESV_DEL_HOLD")
_RUNNING = ("RUNNING", "RESIZING", "SIGNALING")


class SlurmJob(NamedTuple):
    number: str  # unique even within an array
    id: str  # as squeue shows it: 12, 12_3 or 12+1
    mine: bool
    user: str
    state: str
    left_s: Optional[float]
    nodes: str
    reason: str
    name: str

    @property
    def hosts(self) -> List[str]:
        return hostlist.unique(hostlist.expand(self.nodes))

    @property
    def running(self) -> bool:
        return self.state in _RUNNING

    @property
    def over(self) -> bool:
        return self.state not in _RUNNING + _PAUSED + _NOT_STARTED


class JobGone(Problem):
    """It has ended, or was never there."""


class Answer(NamedTuple):
    status: int
    lines: List[str]
    said: List[str]

    def marked(self, mark: str) -> List[str]:
        """The rest of each line that opens with `mark`. Login scripts print other lines."""
        return [line[len(mark) :] for line in self.lines if line.startswith(mark)]


def environment() -> Dict[str, str]:
    """The allocation that we run in, and the user's defaults, must not shape our commands."""
    shaping = re.compile("(SLURM|SRUN|SQUEUE)_(?!CONF|JWT)")
    return {name: value for name, value in ssh.environment().items() if not shaping.match(name)}


def run(command: Sequence[str], script: str, timeout_s: float, what: str) -> Answer:
    """Feeds `script` to `command`. Whatever that started ends with it."""
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment(), start_new_session=True
        )
    except OSError as error:
        raise Problem(f"cannot run {command[0]}: {error.strerror}") from None
    try:
        streams = process.communicate(script.encode(), max(timeout_s, 0.1))
    except subprocess.TimeoutExpired:
        raise Problem(f"{what} gave no answer in {timeout_s:.2g} s") from None
    finally:
        for number in (signal.SIGTERM, signal.SIGKILL):  # on TERM, srun ends its step
            if process.returncode is None:
                with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, number)
                    process.communicate(timeout=0.3)
    lines, said = (stream.decode("utf-8", "replace").split("\n") for stream in streams)
    return Answer(process.returncode, lines, [clean(line)[:300] for line in said if line.strip()])


class Site(NamedTuple):
    """Where Slurm's commands and the user's home are."""

    via: Optional[str] = None

    def command(self, words: Sequence[str]) -> List[str]:
        if self.via is None:
            return list(words)
        return ssh_command(self.via, "exec", *map(shlex.quote, words))

    def shell(self, script: str, timeout_s: float, what: str) -> Answer:
        where = what if self.via is None else f"{what} on {self.via}"
        answer = run(self.command(["/bin/sh", "-s"]), script, timeout_s, where)
        if self.via and answer.status == 255:
            raise Problem(f"ssh to {self.via}: {ssh.cause(answer.said) or 'it hung up'}")
        return answer

    def jobs(self, job_id: Optional[str], timeout_s: float) -> List[SlurmJob]:
        """That job in whatever state, or else the user's current ones: a single request."""
        which = f"--states=all --jobs={shlex.quote(job_id)}" if job_id else '--user="$me"'
        script = (
            "unset SQUEUE_ACCOUNT SQUEUE_NAMES SQUEUE_PARTITION SQUEUE_QOS SQUEUE_STATES"
            ' SQUEUE_USERS SQUEUE_FORMAT2; me=$(id -u); echo; echo "@me|$me"\n'
            "command -v squeue >/dev/null || exit 127\n"
            f"exec squeue --noheader --all {which} --format='{_FORMAT}'\n"
        )
        answer = self.shell(script, timeout_s, "Slurm's controller")
        if answer.status == 127:
            if self.via:
                raise Problem(f"{self.via} has no Slurm: there is no squeue in its PATH under ssh")
            raise Problem(
                "this machine has no Slurm: there is no squeue in PATH. "
                "Run raytop on a login node, or add --via LOGIN_NODE."
            )
        rows = [clean(row).split("|", 8) for row in answer.marked("@job|")]
        failed = answer.status or (not rows and "squeue: error" in "".join(answer.said))
        if failed and not any("Invalid job id" in line for line in answer.said):
            raise Problem(f"squeue failed: {(answer.said or [f'exit status {answer.status}'])[-1]}")
        me = answer.marked("@me|")
        return [_job(row, me) for row in rows if len(row) == 9 and row[0].isdecimal()]


def _job(row: List[str], me: List[str]) -> SlurmJob:
    number, job_id, uid, user, state, left, nodes, reason, name = row
    return SlurmJob(number, job_id, uid in me, user, state, seconds(left), nodes, reason, name)


def seconds(duration: str) -> Optional[float]:
    """Of `[DAYS-][HOURS:]MINUTES:SECONDS`. UNLIMITED, NOT_SET and INVALID are unknown."""
    match = re.fullmatch(r"(?:(\d{1,9})-)?(?:(\d{1,9}):)?(\d\d?):(\d\d)", duration.strip())
    if not match:
        return None
    days, hours, minutes, rest = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60.0 + rest


def find_job(site: Site, job_id: Optional[str], timeout_s: float) -> SlurmJob:
    """The running job that the user means, or a Problem that says why there is none."""
    inherited = None if job_id or site.via else os.environ.get("SLURM_JOB_ID")
    job_id = job_id or inherited or None
    if job_id and not re.fullmatch(r"[1-9][0-9]{0,8}([_+][0-9]{1,9})?", job_id):
        raise UsageError(f"'{clean(job_id)}' is not a Slurm job's id; it looks like 4242 or 4242_7")
    jobs = site.jobs(job_id, timeout_s)
    if not jobs and job_id:
        raise JobGone(
            f"Slurm shows no job {job_id}: the id is wrong, or the job ended a while ago. "
            "`squeue --me` lists yours."
        )
    if not jobs:
        raise Problem("you have no Slurm job, running or pending")
    jobs = [job for job in jobs if job_id == (job.number if inherited else job.id)] or jobs
    jobs = [job for job in jobs if job.running] or [job for job in jobs if not job.over] or jobs
    job = jobs[0]
    if not job.mine:
        raise Problem(f"job {job_id} belongs to {job.user}; --slurm watches only your own jobs")
    if len(jobs) > 1 and not job.over:
        raise Problem(_several(jobs))
    if not job.running:
        raise (JobGone if job.over else Problem)(_not_running(job))
    return job


def _several(jobs: List[SlurmJob]) -> str:
    if jobs[0].running:
        lines = [f"{len(jobs)} of your jobs are running. Choose one with --slurm JOBID:"]
    else:
        lines = ["none of these jobs is running yet:"]
    for job in jobs[:_MOST_LISTED]:
        left = "" if job.left_s is None else f", {units.duration(job.left_s)} left"
        where = f"on {job.nodes}{left}" if job.running else f"{job.state.lower()} ({job.reason})"
        lines.append(f"  {job.id}  {job.name}  {where}")
    if len(jobs) > _MOST_LISTED:
        lines.append(f"  and {len(jobs) - _MOST_LISTED} more")
    return "\n".join(lines)


def _not_running(job: SlurmJob) -> str:
    if job.over:
        return f"job {job.id} is over ({job.state})"
    reason = "" if job.reason in ("", "None") else f" ({job.reason})"
    return f"job {job.id} is {job.state.lower()}{reason}. Try again once it is running."


class SlurmFeed(Feed):
    """Follows the job's state and time limit. No snapshot ever waits for the controller."""

    def __init__(self, site: Site, job: SlurmJob, note: Optional[str] = None) -> None:
        self._site, self._job, self._note = site, job, note
        self._due: Optional[float] = None
        self._asking = False

    def tick(self, poller: Poller, on_demand: OnDemand) -> None:
        now = poller.clock.steady()
        if self._due is None:
            poller.publish(Sources.SLURM, self._job)
        elif now < self._due or self._asking or self._job.over:
            return
        else:
            self._asking = True
            if not poller.spawn(Sources.SLURM, lambda: self._ask(poller)):
                self._asking = False
                poller.fail(Sources.SLURM, "no thread could be started to ask Slurm: see ulimit -u")
        self._due = now + ASK_EVERY_S

    def _ask(self, poller: Poller) -> None:
        try:
            poller.attempt(
                Sources.SLURM, lambda: self._fetch(max(poller.timeout_s, ASK_EVERY_S / 2))
            )
        finally:
            self._asking = False
            poller.wake()

    def _fetch(self, timeout_s: float) -> SlurmJob:
        jobs = self._site.jobs(self._job.number, timeout_s)
        forgotten = self._job._replace(state="ENDED")
        self._job = next((job for job in jobs if job.number == self._job.number), forgotten)
        return self._job

    def step(self, cluster: Cluster, state: State, now: float) -> Cluster:
        reading = state.get(Sources.SLURM, NOTHING)
        job: SlurmJob = reading.value or self._job
        source = reading.source(Sources.SLURM, now, self._note)
        end_time = None
        if not job.running:
            source = source._replace(ok=False, error=_not_running(job).partition(". ")[0])
        elif job.left_s is not None and reading.time is not None:
            end_time = round(cluster.time - (now - reading.time) + job.left_s)
        allocation = Allocation(job.id, job.name, end_time, job.state)
        return cluster._replace(slurm=allocation, sources=(*cluster.sources, source))
