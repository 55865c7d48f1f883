"""Works out which job the user means, with at most one squeue and one sacct."""

import collections
import os
import re
from typing import Dict, List, NamedTuple, Optional, Sequence, Set, Tuple

from raytop import stdio, units
from raytop.errors import Problem, SeveralJobs, ToExplain, UsageError
from raytop.sources.slurm import details, sacct, squeue
from raytop.sources.slurm.site import Site, countdown
from raytop.sources.slurm.squeue import SlurmJob, is_id
from raytop.text import clean

# What the job is wanted for. LIST is the screen's list of jobs, even if there is only one.
ONCE, BATCH, WHY, SCREEN, LIST = "once", "batch", "why", "screen", "list"
_DAY_S = 86400.0
_MOST_LISTED = 20


class Request(NamedTuple):
    named: Optional[str] = None  # the id or name given with --slurm
    purpose: str = BATCH
    bare: bool = False  # no flag says what to watch
    hint: Optional[str] = None  # given with --why or --job, so it may be a Ray job's instead
    has_log: bool = False  # given with --log
    since_s: float = 0.0
    now: float = 0.0


class NoJob(Problem):
    """Slurm knows no such job."""


class Finder:
    def __init__(self, site: Site, request: Request, timeout_s: float) -> None:
        self._site, self._request, self._left_s = site, request, countdown(timeout_s)
        self._purpose = request.purpose
        self._lack: Optional[str] = None  # why accounting was no help

    def find(self) -> SlurmJob:
        """Raises SeveralJobs if the user must choose, and ToExplain."""
        jobs = self._candidates()
        live, purpose = [job for job in jobs if not job.over], self._purpose
        asked = (jobs[0].key, self._request.named, self._request.hint)
        is_rest_of_array = not live and self._lack and jobs[0].id not in asked
        if (purpose == WHY and (jobs[1:] or is_rest_of_array)) or (purpose == ONCE and not live):
            raise ToExplain(
                f"job {jobs[0].key} is over ({totals(jobs) if jobs[1:] else jobs[0].state}).",
                jobs,
                self._lack,
            )
        if not self._request.bare:  # a bare `raytop` may be typed for the job just submitted
            live = [job for job in live if job.running] or live
        if purpose == LIST or (purpose == SCREEN and (live or jobs)[1:]):
            raise _several(jobs)
        if live[1:]:
            raise _several(live)
        return live[0] if live else min(jobs, key=_urgency)

    def _candidates(self) -> List[SlurmJob]:
        """Those named; or else the allocation that we run in, or the user's own. At least one."""
        named, hint, purpose = self._request.named, self._request.hint, self._purpose
        is_outside = self._site.via or named or purpose == LIST
        inside = "" if is_outside else os.environ.get("SLURM_JOB_ID", "")
        queue = self._queue(named or ("" if hint else inside))
        if named:
            return self._called(named, queue, 30 * _DAY_S) or self._unknown(named)
        around_us = [job for job in queue if inside in (each.number for each in job.components)]
        if not hint:
            return around_us or self._recent(queue)
        live = [job for job in queue if not job.over]
        if not live or (purpose == WHY and is_id(hint)):
            return self._called(hint, queue, 30 * _DAY_S) or self._unknown(hint)
        # An old Slurm job must not hide a Ray job of that name, in a Slurm job that runs now.
        called = self._called(hint, queue if purpose == WHY else live, _DAY_S * (purpose == WHY))
        if purpose == WHY and not called:
            self._purpose = BATCH
        return called or around_us or live

    def _queue(self, wanted: str) -> List[SlurmJob]:
        job_id = wanted.partition("+")[0] if is_id(wanted) else None
        jobs = squeue.list_jobs(self._site, job_id, self._left_s())
        if len(jobs) == 1 and jobs[0].id.isdecimal() and jobs[0].id != jobs[0].number:
            # The number of a heterogeneous job's later component lists only that component.
            jobs = squeue.list_jobs(self._site, jobs[0].id, self._left_s())
        if jobs and not jobs[0].mine:
            raise Problem(f"job {jobs[0].id} belongs to {jobs[0].user}; raytop watches only yours")
        return jobs

    def _with_ended(self, jobs: List[SlurmJob], wanted: str, since_s: float) -> List[SlurmJob]:
        known = {job.number for job in jobs}
        try:
            ended = sacct.list_ended(self._site, wanted, since_s, self._left_s())
        except Problem as problem:
            self._lack, ended = str(problem), []
        return jobs + [job for job in ended if job.number not in known]

    def _called(self, wanted: str, jobs: List[SlurmJob], since_s: float) -> List[SlurmJob]:
        """The jobs or arrays of that id or name that are not over, or else the last to end."""
        if not (is_id(wanted) and self._request.named):  # or squeue has listed only these
            jobs = [job for job in jobs if wanted in (job.id, job.key, job.name)]
        # The controller forgets the tasks of an array one by one.
        if since_s and (not jobs or any(job.id not in (wanted, job.key) for job in jobs)):
            jobs = self._with_ended(jobs, wanted, since_s)
        keys = {job.key for job in jobs if not job.over} or _last(jobs)
        return [job for job in jobs if job.key in keys]

    def _recent(self, jobs: List[SlurmJob]) -> List[SlurmJob]:
        """The jobs that are not over, and those of the ended ones that the purpose calls for."""
        purpose, live = self._purpose, [job for job in jobs if not job.over]
        if purpose in (WHY, LIST) or (purpose == SCREEN and len(live) != 1):
            jobs = self._with_ended(jobs, "", max(self._request.since_s, _DAY_S))
        if not jobs:
            raise NoJob("you have no Slurm job, running or pending")
        keys, failed = {job.key for job in live}, {job.key for job in jobs if job.failed}
        if purpose == WHY:
            since = self._request.now - self._request.since_s
            keys.update(job.key for job in jobs if (job.end_time or 0) >= since)
        keys = (keys or _last(jobs)) | (failed if purpose in (SCREEN, LIST) else set())
        if purpose == WHY and failed - keys:
            stdio.complain(f"{len(failed - keys)} more of your jobs failed earlier: add --since 1d")
        return [job for job in jobs if job.key in keys]

    def _unknown(self, wanted: str) -> List[SlurmJob]:
        """A job that only a log tells of: the one given, or one in the current folder."""
        if not is_id(wanted):
            raise (UsageError if self._request.named else NoJob)(
                f"'{clean(wanted)}' is not a Slurm job's id, like 4242 or 4242_7, "
                "or the name of a job of yours. `squeue --me` lists them."
            )
        lack, parts = self._lack, (squeue.Component(wanted, ""),)
        folder = {"WorkDir": "." if self._site.via else os.getcwd()}
        job = SlurmJob(
            wanted, parts, squeue.FORGOTTEN, record=folder, lack=lack or squeue.NO_RECORD
        )
        if self._request.has_log or details.read_details(self._site, job, self._left_s()).logs:
            return [job]
        raise NoJob(
            f"Slurm shows no job {wanted}: the id is wrong, or the job ended a while ago. "
            + (f"{lack[0].upper()}{lack[1:]}. " if lack else "")
            + ("--why --log FILE reads its log." if lack else "`squeue --me` lists yours.")
        )


def grouped(jobs: Sequence[SlurmJob]) -> List[List[SlurmJob]]:
    """The tasks of each array together, and each other job alone. The most urgent come first."""
    groups: Dict[str, List[SlurmJob]] = {}
    for job in sorted(jobs, key=_urgency):
        groups.setdefault(job.key, []).append(job)
    return list(groups.values())


def _urgency(job: SlurmJob) -> Tuple[bool, bool, bool, float]:
    return job.over, not job.running, not job.failed, -(job.end_time or 0) * job.over


def _last(jobs: List[SlurmJob]) -> Set[str]:
    """The key of the job that ended last, if there is one."""
    return {job.key for job in sorted(jobs, key=lambda job: job.end_time or 0)[-1:]}


def totals(tasks: Sequence[SlurmJob]) -> str:
    """As in `1 failed, 3 completed`."""
    counts: Dict[str, int] = collections.Counter()
    for task in sorted(tasks, key=_urgency):
        counts["failed" if task.failed else task.state.lower()] += task.tasks
    return ", ".join(f"{count} {state}" for state, count in counts.items())


def _several(jobs: List[SlurmJob]) -> SeveralJobs:
    groups = grouped(jobs)
    rows = [_row(each) for each in (groups if groups[1:] else [[job] for job in groups[0]])]
    lines = [f"you have {len(rows)} Slurm jobs. Choose one with --slurm JOBID:"]
    lines += ["  " + "  ".join(row) for row in rows[:_MOST_LISTED]]
    if len(rows) > _MOST_LISTED:
        lines.append(f"  and {len(rows) - _MOST_LISTED} more")
    return SeveralJobs("\n".join(lines), rows)


def _row(group: List[SlurmJob]) -> Tuple[str, str, str]:
    job = group[0]
    if group[1:]:
        return job.key, job.name or "", totals(group)
    if job.running:
        left = "" if job.left_s is None else f", {units.duration(job.left_s)} left"
        left = ", past its time limit" if job.left_s == 0 else left
        state = f"on {job.nodes}{left}"
    elif job.over:
        state = f"{job.state} at {units.local_time(job.end_time, '%a %H:%M')}"
    else:
        state = job.state.lower() + (f" ({job.reason})" if job.reason else "")
    # What is left of an array is chosen by its next task.
    return re.sub(r"_\[([0-9]+).*", r"_\1", job.id), job.name or "", state
