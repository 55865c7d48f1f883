"""Works out which job the user means."""

import os
import re
from typing import List, Optional, Tuple

from raytop import units
from raytop.errors import Problem, SeveralJobs, UsageError
from raytop.sources.slurm.site import Site
from raytop.sources.slurm.squeue import SlurmJob, list_jobs
from raytop.text import clean

_MOST_LISTED = 20


class NoJob(Problem):
    """The controller knows no such job. Accounting still may."""


def is_id(word: str) -> bool:
    return bool(re.fullmatch(r"[1-9][0-9]{0,8}([_+][0-9]{1,9})?", word))


def find_job(site: Site, wanted: Optional[str], timeout_s: float, bare: bool = False) -> SlurmJob:
    """The job with that id or name; without one, the allocation that we run in, or the user's own.

    A running job goes before a waiting one, except with `bare`: that may have been typed for the
    job just submitted. Of jobs that are all over, it takes the last to end.
    """
    inherited = None if wanted or site.via else os.environ.get("SLURM_JOB_ID")
    if inherited and is_id(inherited):
        jobs = _by_id(site, inherited, timeout_s)
        jobs = [job for job in jobs if job.number == inherited] or jobs
    elif wanted and is_id(wanted):
        jobs = _by_id(site, wanted, timeout_s)
    else:
        jobs = [job for job in list_jobs(site, None, timeout_s) if wanted in (None, job.name)]
    if not jobs:
        raise NoJob("you have no Slurm job, running or pending")
    if not jobs[0].mine:
        raise Problem(
            f"job {jobs[0].id} belongs to {jobs[0].user}; --slurm watches only your own jobs"
        )
    live = [job for job in jobs if not job.over]
    if not bare:
        live = [job for job in live if job.running] or live
    if len(live) > 1:
        raise _several(live)
    return live[0] if live else max(jobs, key=lambda job: job.end_time or 0)


def _by_id(site: Site, job_id: str, timeout_s: float) -> List[SlurmJob]:
    jobs = list_jobs(site, job_id.partition("+")[0], timeout_s)
    if len(jobs) == 1 and jobs[0].id.isdecimal() and jobs[0].id != jobs[0].number:
        # The number of a heterogeneous job's later component lists only that component.
        return list_jobs(site, jobs[0].id, timeout_s)
    return jobs


def unknown_job(wanted: str, lack: Optional[str]) -> Problem:
    """The error for an id or a name that leads nowhere. `lack` is why accounting was no help."""
    if not is_id(wanted):
        return UsageError(
            f"'{clean(wanted)}' is not a Slurm job's id, like 4242 or 4242_7, "
            "or the name of a job of yours. `squeue --me` lists them."
        )
    return NoJob(
        f"Slurm shows no job {wanted}: the id is wrong, or the job ended a while ago. "
        + (f"{lack[0].upper()}{lack[1:]}. " if lack else "")
        + ("--why --log FILE reads its log." if lack else "`squeue --me` lists yours.")
    )


def _several(jobs: List[SlurmJob]) -> SeveralJobs:
    rows = [_row(job) for job in jobs]
    lines = [f"you have {len(jobs)} Slurm jobs. Choose one with --slurm JOBID:"]
    lines += ["  " + "  ".join(row) for row in rows[:_MOST_LISTED]]
    if len(rows) > _MOST_LISTED:
        lines.append(f"  and {len(rows) - _MOST_LISTED} more")
    return SeveralJobs("\n".join(lines), rows)


def _row(job: SlurmJob) -> Tuple[str, str, str]:
    if job.running:
        left = "" if job.left_s is None else f", {units.duration(job.left_s)} left"
        where = f"on {job.nodes}{left}"
    else:
        where = job.state.lower() + (f" ({job.reason})" if job.reason else "")
    # What is left of an array is chosen by its next task.
    return re.sub(r"_\[([0-9]+).*", r"_\1", job.id), job.name or "", where
