"""Goes once through the snapshots. Each stands for the time until the next, bar a gap."""

from collections import deque
from typing import Dict, Iterable, List, NamedTuple, Optional, Tuple

from raytop.errors import Problem, UsageError
from raytop.export import Selection
from raytop.findings import select
from raytop.model import Actor, Cluster, Gpu, Job, LogFacts, Node, Owner, Process, Progress
from raytop.report.episodes import Episode, Episodes
from raytop.report.usage import Account, Holding, JobUsage, holdings
from raytop.text import clean

# A gap: over three times the usual step nearby, and over 30 s; or over 15 minutes in any case.
GAP_STEPS = 3
SHORTEST_GAP_S = 30.0
LONGEST_STEP_S = 900.0
_NEARBY = 4  # steps on either side

_Key = Tuple[Optional[str], Optional[str]]  # a job's label is unique only in its Ray session


def fields_needed(of_one_job: bool) -> Selection:
    """What `build_report` reads of a snapshot. One job's findings depend on where it runs."""
    places = " actors placement_groups" if of_one_job else ""
    log = " progress log_facts"
    return (
        (Cluster, "time address demo session nodes jobs findings sources" + places),
        (Node, "id hostname state age_s gpus"),
        (Gpu, "index util_percent mem_used_bytes power_watts allocation owners processes"),
        (Process, ""),  # only whether there are any
        (Owner, "job_id job share"),
        (Actor, "id job state node_id"),
        (Job, f"id submission_id name status start_time end_time gpus_held driver_node_id{log}"),
        (LogFacts, "restarts"),
        (Progress, "step total_steps step_s metrics unit epoch"),
    )


class Report(NamedTuple):
    address: Optional[str]
    demo: bool
    start_time: float
    end_time: float
    snapshots: int
    repeated_snapshots: int  # of a time already covered, so left out
    seen_s: float
    unknown_s: float
    jobs: Tuple[JobUsage, ...]
    total: Optional[JobUsage]  # None in one job's report
    findings: Tuple[Episode, ...]
    findings_omitted: int


class _Moment(NamedTuple):
    time: float
    session: Optional[str]
    held: Optional[Dict[Optional[str], Holding]]
    jobs: Dict[str, Job]


class _Tally:
    def __init__(self) -> None:
        self.total = Account(None)
        self.accounts: Dict[_Key, Account] = {}
        self.runs: List[List[float]] = []  # from and to; a new one each time that time goes back
        self.seen_s = 0.0
        self._ahead: "deque[_Moment]" = deque()
        self._steps: "deque[float]" = deque(maxlen=2 * _NEARBY + 1)

    def covers(self, time: float) -> bool:
        return any(start <= time <= end for start, end in self.runs[-100:])

    def add(self, moment: _Moment) -> None:
        if self._ahead and moment.time > self._ahead[-1].time:
            self._steps.append(moment.time - self._ahead[-1].time)
            self.runs[-1][1] = moment.time
        else:
            self.finish()
            self.runs.append([moment.time, moment.time])
        self._ahead.append(moment)
        if len(self._ahead) > _NEARBY + 1:
            self._settle(self._ahead.popleft(), self._ahead[0])

    def finish(self) -> None:
        while self._ahead:
            moment = self._ahead.popleft()
            self._settle(moment, self._ahead[0] if self._ahead else moment)

    def _settle(self, moment: _Moment, following: _Moment) -> None:
        start, end = moment.time, following.time
        usual_s = sorted(self._steps)[(len(self._steps) - 1) // 2] if self._steps else 0.0
        is_gap = end - start > min(max(GAP_STEPS * usual_s, SHORTEST_GAP_S), LONGEST_STEP_S)
        held = moment.held
        self.seen_s += 0.0 if is_gap or held is None else end - start
        _book(self.total, held[None] if held else None, start, end, is_gap)
        later = following.jobs if following.session == moment.session else {}
        for label in {*moment.jobs, *later, *filter(None, held or ())}:
            job = later.get(label) or moment.jobs.get(label) or Job(label)
            key = (moment.session, label)
            ran = label in (held or ()) or (label in moment.jobs and moment.jobs[label].active)
            is_new = label not in moment.jobs and (job.active or (job.end_time or 0) > start)
            if ran or is_new:
                account = self.accounts.get(key) or self.accounts.setdefault(key, Account(label))
                since = start if ran else min(max(start, job.start_time or end), end)
                until = end if job.active else min(max(job.end_time or end, since), end)
                _book(account, held.get(label, Holding()) if held else None, since, until, is_gap)
            if key in self.accounts:
                self.accounts[key].note(moment.jobs.get(label, job))
                self.accounts[key].note(job)


def _book(account: Account, held: Optional[Holding], start: float, end: float, gap: bool) -> None:
    if gap:
        account.add(held, start, 0.0)  # its peaks still count
    account.add(None if gap else held, start, end - start)


def build_report(snapshots: Iterable[Cluster], job: Optional[str] = None) -> Report:
    """`job` is a job's submission id or its id. Raises Problem if there is nothing to report."""
    tally, episodes = _Tally(), Episodes()
    first: Optional[Cluster] = None
    session: Optional[str] = None
    wanted: Optional[Job] = None
    count = repeated = 0
    for cluster in snapshots:
        if tally.covers(cluster.time):
            repeated += 1
            continue
        first, session, count = first or cluster, cluster.session or session, count + 1
        jobs = {each.label: each for each in cluster.jobs}
        tally.add(_Moment(cluster.time, session, holdings(cluster), jobs))
        if job is not None:
            wanted = next(
                (each for each in cluster.jobs if job in (each.label, each.id, each.title)), wanted
            )
        episodes.add(cluster.time, select(cluster, job=wanted.label if wanted else job))
    if first is None:
        raise Problem("there is no snapshot to report on")
    tally.finish()
    start, end = min(run[0] for run in tally.runs), max(run[1] for run in tally.runs)
    findings = episodes.finish()
    return Report(
        address=first.address,
        demo=first.demo,
        start_time=start,
        end_time=end,
        snapshots=count,
        repeated_snapshots=repeated,
        seen_s=round(tally.seen_s, 3),
        unknown_s=round(max(end - start - tally.seen_s, 0.0), 3),
        jobs=_rows(list(tally.accounts.values()), job, wanted),
        total=tally.total.usage() if job is None else None,
        findings=findings,
        findings_omitted=episodes.omitted,
    )


def _rows(
    accounts: List[Account], job: Optional[str], wanted: Optional[Job]
) -> Tuple[JobUsage, ...]:
    if job is not None:
        accounts = [each for each in accounts if each.label == (wanted.label if wanted else job)]
        if not accounts and wanted:
            raise Problem(f"job {wanted.label} was over before this recording began")
        if not accounts:
            raise UsageError(f"--job: this recording has no job {clean(job)}")
    rows = [account.usage() for account in accounts]
    return tuple(sorted(rows, key=lambda row: (-(row.gpu_hours_held or 0), row.job or "")))
