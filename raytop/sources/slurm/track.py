"""Keeps up with a job: asks the controller for its state, and looks for its Ray. It blocks."""

import contextlib
import math
from typing import Callable, NamedTuple, Optional, Tuple

from raytop.errors import Problem
from raytop.polling.poller import Clock
from raytop.polling.schedule import JOB_STEP, Backoff, Schedule
from raytop.sources.slurm import details, find_ray, squeue
from raytop.sources.slurm.details import Details
from raytop.sources.slurm.find_ray import Dashboard, Search, Sighting
from raytop.sources.slurm.reach import Reached, reach
from raytop.sources.slurm.site import Site, countdown
from raytop.sources.slurm.squeue import SlurmJob
from raytop.sources.slurm.srun import Steps
from raytop.text import clean

ASK_EVERY_S = 60.0  # whatever the interval, and after a failure too: the controller is everyone's
_ASK_SOONER = Backoff(4.0, 2 * ASK_EVERY_S)  # while a change is expected
_LOOK_AGAIN = Backoff(2.0, 15.0)
_END_EXPECTED_S = 30.0  # after a sign of it
_PATIENCE_S = 30.0  # in the background, where nobody waits


class Status(NamedTuple):
    """What is known of the job."""

    job: SlurmJob
    details: Details
    asked_at: float  # on the steady clock, when the controller last answered
    error: Optional[str] = None  # of the last request to the controller
    reached: Optional[Reached] = None
    note: Optional[str] = None  # why no Ray is shown, or what else is left out

    @property
    def run(self) -> Tuple[object, ...]:
        """Changes when the job starts, stops, is requeued or resized, or its details come late."""
        job = self.job
        if not job.running:
            return (job.over,)
        return job.number, job.start_time, job.nodes, self.details.lack is None


class Tracker:
    """For one thread at a time, but for `is_due`."""

    def __init__(
        self, site: Site, job: SlurmJob, known: Details, clock: Clock, with_nodes: bool
    ) -> None:
        """Without `with_nodes`, the job's nodes are left alone, and only its log is read."""
        self.site, self._clock, self.with_nodes = site, clock, with_nodes
        self._tried_at = now = clock.steady()
        self.status = Status(job, known, now)
        self._asks = Schedule(_ASK_SOONER)
        self._asks.failed(now)
        self._end_expected_until = -math.inf
        self._search: Optional[Search] = None
        self._begin_run()

    def _begin_run(self) -> None:
        self.close()
        self._search = None
        self._looks, self._reaches = Schedule(_LOOK_AGAIN), Schedule(JOB_STEP)
        self._trust_record = True

    def close(self) -> None:
        if self._search:
            self._search.close()

    @property
    def steps(self) -> Steps:
        return Steps(self.site, self.status.job, self.status.details)

    def is_due(self, now: float, ray_is_lost: bool) -> bool:
        return self._ask_is_due(now, ray_is_lost) or self._look_is_due(now, ray_is_lost)

    def _ask_is_due(self, now: float, ray_is_lost: bool) -> bool:
        if self.status.job.over:
            return False
        sooner = self._expects_change(now, ray_is_lost) and now >= self._asks.not_before
        return sooner or now >= self._tried_at + ASK_EVERY_S

    def _expects_change(self, now: float, ray_is_lost: bool) -> bool:
        job = self.status.job
        out_of_time = job.left_s is not None and now >= self.status.asked_at + job.left_s
        return not job.running or out_of_time or ray_is_lost or now < self._end_expected_until

    def _look_is_due(self, now: float, ray_is_lost: bool) -> bool:
        wanted = self.status.job.running and (self.status.reached is None or ray_is_lost)
        return wanted and self.with_nodes and now >= self._looks.not_before

    def advance(self, timeout_s: float, ray_is_lost: bool) -> None:
        """Does what is due. Whatever fails is told in `status`."""
        timeout_s = max(timeout_s, _PATIENCE_S)
        if ray_is_lost:
            self._end_expected_until = self._clock.steady() + _END_EXPECTED_S
        if self._ask_is_due(self._clock.steady(), ray_is_lost):
            self._ask(timeout_s)
        if self._look_is_due(self._clock.steady(), ray_is_lost):
            with contextlib.suppress(Problem):
                self.look(countdown(timeout_s))

    def _ask(self, timeout_s: float) -> None:
        before, now = self.status, self._clock.steady()
        self._tried_at = now
        if not self._expects_change(now, False):
            self._asks.failures = 0
        self._asks.failed(now)
        try:
            job = squeue.refresh(self.site, before.job, timeout_s)
        except Problem as problem:
            self.status = before._replace(error=str(problem))
            return
        known = before.details
        if job is None:
            job, known = details.after_the_end(self.site, before.job, known, timeout_s)
        status = before._replace(job=job, details=known, asked_at=now, error=None)
        if job.state != before.job.state:
            self._asks.failures = 0
            self._asks.failed(now)
        if known is before.details and (status.run != before.run or known.lack):
            status = status._replace(details=details.read_details(self.site, job, timeout_s))
        if status.run != before.run:
            self._begin_run()
            status = status._replace(reached=None, note=None)
            if job.over:
                status = status._replace(note=left_in_docker(self.site, job.id, timeout_s))
        self.status = status

    def look(self, left_s: Callable[[], float]) -> None:
        """Updates `status.reached`. Raises Problem if the job has a Ray that cannot be shown."""
        now = self._clock.steady()
        try:
            self._choose(self._sighting(left_s, now), left_s, now)
        except Problem as problem:
            self.status = self.status._replace(note=str(problem))
            raise
        finally:
            self._looks.failed(self._clock.steady())
            if self._search and self._search.saw_an_end() and not self.status.reached:
                self._asks = Schedule(_ASK_SOONER)  # an earlier false alarm has slowed it
                self._end_expected_until = self._clock.steady() + _END_EXPECTED_S

    def _sighting(self, left_s: Callable[[], float], now: float) -> Optional[Sighting]:
        job = self.status.job
        if self._trust_record:
            recorded = find_ray.read_record(self.site, job.number, left_s())
            # Another cluster may share this home. An older launcher names no session, so its
            # record is good only for the first Ray.
            first = self.status.reached is None
            if recorded and recorded.node in job.hosts and (recorded.session or first):
                return Sighting((recorded,))
            self._trust_record = False
        self._search = self._search or Search(self.steps)
        try:
            return self._search.look(left_s, now)
        except Problem as problem:
            self.status = self.status._replace(note=f"could not look for Ray in the job: {problem}")
            return None

    def _choose(self, seen: Optional[Sighting], left_s: Callable[[], float], now: float) -> None:
        reached = self.status.reached
        if seen is None or (reached and reached.dashboard in seen.dashboards):
            return
        if not seen.dashboards:
            self.status = self.status._replace(reached=None, note=seen.why_none)
            return
        self.status = self.status._replace(reached=None)
        if now < self._reaches.not_before:
            return
        try:
            reached = reach(self.steps, seen.dashboards[0], left_s)
        except Problem:
            self._reaches.failed(now)
            raise
        self.status = self.status._replace(reached=reached, note=_others(seen.dashboards))
        self._looks.failures = 0
        self.close()


def _others(dashboards: Tuple[Dashboard, ...]) -> Optional[str]:
    if len(dashboards) == 1:
        return None
    return f"the job has {len(dashboards)} separate Rays, and only the first is shown"


def start(tracker: Tracker, left_s: Callable[[], float], running_only: bool) -> None:
    """Finds the job's Ray, if it has one.

    With `running_only`, a job that cannot be shown now is a Problem, and is not waited for.
    """
    job = tracker.status.job
    if running_only and not job.running:
        reason = f" ({job.reason})" if job.reason else ""
        raise Problem(
            f"job {job.id} is {job.state.lower()}{reason}. The screen and --batch wait for it."
        )
    if job.running and not job.hosts:
        raise Problem(f"Slurm lists no nodes for job {job.id}")
    try:
        if job.running and tracker.with_nodes:
            tracker.look(left_s)
        elif job.over:
            note = left_in_docker(tracker.site, job.id, left_s())
            tracker.status = tracker.status._replace(note=note)
    except Problem:
        if running_only:
            tracker.close()
            raise


def left_in_docker(site: Site, job_id: str, timeout_s: float) -> Optional[str]:
    """How to watch a Ray that the launcher has left in containers, which outlive the job."""
    with contextlib.suppress(Problem):
        left = job_id.isdecimal() and find_ray.read_record(site, job_id, timeout_s)
        if left and left.in_docker:
            via, host = ("", left.node) if left.outside else (f"--via {left.node} ", left.inside)
            return clean(
                f"Its Ray was left running in Docker: raytop {via}--master {host}:{left.port} "
                f"--token-file {left.token_file}"
            )
    return None
