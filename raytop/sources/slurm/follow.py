"""The feed that follows a job, and changes what is watched as the job goes through its life."""

import threading
from typing import Callable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from raytop.model import Cluster, Source, Sources
from raytop.polling.monitor import SNAPSHOT, Step
from raytop.polling.poller import NOTHING, Feed, OnDemand, Poller
from raytop.sources.slurm import assemble
from raytop.sources.slurm.track import Status, Tracker

Parts = Tuple[List[Feed], List[Step]]
_KEPT = (Sources.SLURM, Sources.RAYTOP, SNAPSHOT)
_LONG_INTERVAL_S = 30.0


class _Stage(NamedTuple):
    """What is watched while the job is in one state. Each part lasts as long as it applies."""

    status: Status
    nodes: Parts  # Ray's, or hosts; none unless the job runs
    log: Parts


class JobFollower(Feed):
    """A feed made of others. It is also the monitor's steps, which change with them.

    A worker asks Slurm and prepares the next stage; the main thread only swaps it in.
    """

    def __init__(
        self,
        tracker: Tracker,
        watch_nodes: Callable[[], Parts],
        watch_log: Callable[[Sequence[str]], Parts],
    ) -> None:
        """`watch_nodes` goes by the tracker's status, and `watch_log` takes the log's files."""
        self._tracker = tracker
        self._watch_nodes, self._watch_log = watch_nodes, watch_log
        self._lock = threading.Lock()
        self._working = self._closed = self._wrong_ray = False
        self._next: Optional[_Stage] = None
        self._stage = self._stage_after(None)

    def _stage_after(self, last: Optional[_Stage]) -> _Stage:
        status = self._tracker.status
        job, nothing = status.job, _nothing()
        if last and last.status.run == status.run:
            if last.status.reached is status.reached:
                return last._replace(status=status)
            return _Stage(status, self._watch_nodes(), last.log)
        # Until the job starts, a file of its log's name is an earlier job's.
        log = self._watch_log(status.details.logs) if job.running or job.over else nothing
        has_nodes = job.running and self._tracker.with_nodes
        return _Stage(status, self._watch_nodes() if has_nodes else nothing, log)

    def tick(self, poller: Poller, on_demand: OnDemand) -> None:
        if not self._working:
            self._swap(poller)
            lost = self._wrong_ray or bool(poller.state.get(Sources.NODES, NOTHING).error)
            if self._tracker.is_due(poller.clock.steady(), lost):
                self._working = True
                if not poller.spawn(Sources.SLURM, lambda: self._work(poller, lost)):
                    self._working = False
                    poller.fail(Sources.SLURM, "no thread could be started: see ulimit -u")
        for feed in _feeds(self._stage):
            feed.tick(poller, on_demand)

    def _work(self, poller: Poller, ray_is_lost: bool) -> None:
        def advance() -> None:
            self._tracker.advance(poller.timeout_s, ray_is_lost)
            self._next = self._stage_after(self._stage)

        try:
            poller.attempt(Sources.SLURM, advance)
        finally:
            with self._lock:
                self._working = False
                if self._closed:
                    self._close_the_workers()
            poller.wake()

    def _swap(self, poller: Poller) -> None:
        old, new, self._next = self._stage, self._next, None
        if new is None:
            return
        for feed in _feeds(old):
            if feed not in _feeds(new):
                feed.close()
        if new.nodes is not old.nodes:
            self._wrong_ray = False
            kept = (*_KEPT, Sources.LOG_FILE) if new.log is old.log else _KEPT
            for name in list(poller.state):
                if name not in kept:
                    poller.forget(name)
        self._stage = new

    def settled(self, poller: Poller) -> bool:
        # At a long interval, news from Slurm would otherwise be shown a whole round late.
        if (self._working or self._next) and poller.interval_s >= _LONG_INTERVAL_S:
            return False
        return all(feed.settled(poller) for feed in _feeds(self._stage))

    def close(self) -> None:
        for feed in _feeds(self._stage):
            feed.close()
        with self._lock:
            self._closed = True
            if not self._working:
                self._close_the_workers()

    def _close_the_workers(self) -> None:
        """Closes what the worker has opened and the main thread has not taken over."""
        self._tracker.close()
        for feed in _feeds(self._next) if self._next else ():
            if feed not in _feeds(self._stage):
                feed.close()

    def __iter__(self) -> Iterator[Step]:
        status, nodes, log = self._stage
        yield from nodes[1]
        if status.reached:
            yield lambda cluster, _state, _now: self._if_the_jobs_own(cluster, status)
        yield lambda cluster, state, now: assemble.with_job(cluster, status, state, now)
        yield from log[1]
        yield lambda cluster, _state, _now: assemble.with_slurms_cause(cluster, status)

    def _if_the_jobs_own(self, cluster: Cluster, status: Status) -> Cluster:
        """Once the job's Ray has ended, another job's may take its port."""
        ours = status.reached.dashboard.session if status.reached else None
        self._wrong_ray = None not in (ours, cluster.session) and ours != cluster.session
        if not self._wrong_ray:
            return cluster
        error = f"the Ray that answers at {cluster.address} is not the one found in the job"
        source = Source(Sources.NODES, False, None, error, None, 0)
        return Cluster(cluster.time, cluster.address, ray=True, sources=(source,))

    def blank(self, cluster: Cluster) -> Cluster:
        """Adds what is known before the first round."""
        status = self._stage.status
        return cluster._replace(slurm=assemble.allocation(status, cluster.time, status.asked_at))


def _nothing() -> Parts:
    return [], []


def _feeds(stage: _Stage) -> List[Feed]:
    return stage.nodes[0] + stage.log[0]
