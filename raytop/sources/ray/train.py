"""Ray Train runs, from series that come and go, and from the actors when there are none."""

import re
from collections import deque
from typing import (
    Any,
    Deque,
    Dict,
    List,
    Optional,
    Sequence,
    Tuple,
)

from raytop.model import (
    ALIVE,
    ENDED,
    Actor,
    Cluster,
    Rank,
    Sources,
    TrainRun,
)
from raytop.polling.poller import Key
from raytop.sources.ray.actors import (
    ACTORS,
    TRAIN_CONTROLLER,
    TRAIN_STATE,
    TRAIN_WORKER,
    has_live,
)
from raytop.sources.ray.api import (
    VERSION,
    collect,
)
from raytop.sources.ray.fields import (
    identifier,
    integer,
    number,
    record,
    records,
    string,
)
from raytop.sources.ray.metrics import DRAINING_RELEASES, METRICS, TrainPoint, scrape_name
from raytop.sources.ray.route import FetchContext, JoinContext, Route

RECENT_S = 300.0  # the shares cover about this long
SHORTEST_WINDOW_S = 45.0  # Ray exports every 10 s, so a shorter one is mostly noise
FORGET_S = 3600.0
MOST_ENDED_RUNS = 50
_TRAIN_ERRORS = r"TrainingFailedError|WorkerGroupError|ControllerError|Error Snippet|ray/train/"
TRAIN: Key[Tuple[TrainRun, ...]] = Key(Sources.TRAIN)
_TIMES = ("blocked_s", "sync_s", "transfer_s")


class _Worker:
    def __init__(self, rank: Optional[int]) -> None:
        self.rank = rank
        self.totals: Dict[str, float] = {}
        self.seen = 0.0
        # Totals move in steps, so shares are measured from one step to a later one.
        self.steps: Deque[Tuple[float, Dict[str, float]]] = deque(maxlen=200)

    def take(self, totals: Dict[str, float], at: float) -> None:
        before = self.totals
        if before and not any(totals.values()):
            return  # a finished run resets its series to 0
        if any(value < before.get(field, 0) for field, value in totals.items()):
            self.steps.clear()
        elif before and totals.get("blocked_s", 0) > before.get("blocked_s", 0):
            self.steps.append((at, {**before, **totals}))
        while len(self.steps) > 2 and at - self.steps[1][0] >= RECENT_S:
            self.steps.popleft()
        self.totals, self.seen = {**before, **totals}, at

    def shares(self, lived_s: Optional[float]) -> Dict[str, Any]:
        window_s = self.steps[-1][0] - self.steps[0][0] if self.steps else 0.0
        lifetime = window_s < SHORTEST_WINDOW_S
        if not lifetime:
            first, last = self.steps[0][1], self.steps[-1][1]
        elif lived_s and lived_s > 0:
            first, last, window_s = dict.fromkeys(self.totals, 0.0), self.totals, lived_s
        else:
            return {}
        shares = {
            field[:-1] + "percent": round(
                min(100 * (last[field] - first[field]) / window_s, 100), 1
            )
            for field in _TIMES
            if field in first and field in last
        }
        return {**shares, "window_s": round(window_s, 1), "lifetime": lifetime}


class _Run:
    def __init__(self, run_id: str) -> None:
        self.run = TrainRun(id=run_id)
        self.workers: Dict[str, _Worker] = {}
        self.seen = 0.0
        self.state_seen: Optional[float] = None


class TrainTracker:
    """In recent Ray a series vanishes 20 s after it was set, so the last values are kept here."""

    def __init__(self) -> None:
        self._runs: Dict[str, _Run] = {}

    def take(self, points: Sequence[TrainPoint], at: float) -> None:
        """One node's scrape, made at `at` on the steady clock. Taking it twice changes nothing."""
        totals: Dict[Tuple[str, str], Dict[str, float]] = {}
        for point in points:
            if not point.value and point.run_id not in self._runs and point.field not in _TIMES:
                continue
            kept = self._runs.setdefault(point.run_id, _Run(point.run_id))
            kept.seen = max(kept.seen, at)
            changes: Dict[str, Any] = {"name": point.run_name or kept.run.name}
            if point.field in _TIMES and point.actor_id:
                kept.workers.setdefault(point.actor_id, _Worker(point.rank))
                totals.setdefault((point.run_id, point.actor_id), {})[point.field] = point.value
            elif point.field == "state" and point.value:
                changes["state"], kept.state_seen = point.state, at
            elif point.field.startswith("worker_group") and point.value:
                changes[point.field] = point.value
            kept.run = kept.run._replace(**changes)
        for (run_id, actor_id), values in totals.items():
            self._runs[run_id].workers[actor_id].take(values, at)

    def runs(
        self,
        actors: Sequence[Actor],
        tracked: Sequence[TrainRun],
        now: float,
        wall: float,
        all_listed: bool = True,
    ) -> List[TrainRun]:
        """`tracked` is what Ray's own Train route says, where a job has turned it on."""
        members = {a.id: a for a in actors if a.class_name in (TRAIN_WORKER, TRAIN_CONTROLLER)}
        for told in tracked:
            if any(a.job_id == told.job_id and a.state == ALIVE for a in members.values()):
                self._take_tracked(told, now)
        runs = [self._run(kept, members, now, wall) for kept in self._runs.values()]
        if not all_listed:  # a worker that we cannot see has not thereby ended
            runs = [run._replace(active=True) for run in runs]
        runs = _with_unmeasured(runs, members)
        ended = [self._runs[run.id or ""] for run in runs if not run.active]
        for count, kept in enumerate(sorted(ended, key=lambda each: -each.seen)):
            if now - kept.seen > FORGET_S or count >= MOST_ENDED_RUNS:
                del self._runs[kept.run.id or ""]
        return sorted(runs, key=lambda run: (not run.active, run.name or "", run.id or ""))

    def _take_tracked(self, told: TrainRun, now: float) -> None:
        kept = self._runs.setdefault(told.id or "", _Run(told.id or ""))
        kept.run = kept.run._replace(name=told.name, job_id=told.job_id, state=told.state)
        kept.seen = kept.state_seen = now
        for rank in told.ranks:
            if rank.actor_id:
                kept.workers.setdefault(rank.actor_id, _Worker(rank.rank))

    def _run(self, kept: _Run, members: Dict[str, Actor], now: float, wall: float) -> TrainRun:
        alive = {key for key in kept.workers if key in members and members[key].state == ALIVE}
        if alive:  # after a restart, the earlier attempt's workers give way
            replaced = {kept.workers[key].rank for key in alive}
            kept.workers = {
                key: worker
                for key, worker in kept.workers.items()
                if key in alive or worker.rank not in replaced
            }
        ranks = []
        for actor_id, worker in kept.workers.items():
            actor = members.get(actor_id, Actor(actor_id))
            age_s = now - worker.seen if worker.totals else None
            lived_s = actor.start_time and wall - (age_s or 0) - actor.start_time
            rank = Rank(
                worker.rank, actor_id, actor.node_id, actor.gpus, age_s=age_s and round(age_s, 1)
            )
            readings: Dict[str, Any] = {**worker.totals, **worker.shares(lived_s)}
            ranks.append(rank._replace(**readings))
            if actor.job_id:
                kept.run = kept.run._replace(job_id=actor.job_id, job=actor.job)
        ranks.sort(key=lambda rank: (rank.rank is None, rank.rank))
        return kept.run._replace(
            ranks=tuple(ranks),
            state_age_s=None if kept.state_seen is None else round(now - kept.state_seen, 1),
            active=bool(alive) or (not kept.workers and now - kept.seen < 60),
        )


def _with_unmeasured(runs: List[TrainRun], members: Dict[str, Actor]) -> List[TrainRun]:
    """Live Train actors that no series names join their job's run, or stand for one."""
    measured = {rank.actor_id for run in runs for rank in run.ranks}
    by_job: Dict[Optional[str], List[Actor]] = {}
    for actor in members.values():
        if actor.state == ALIVE:
            by_job.setdefault(actor.job_id, []).append(actor)
    for job_id, actors in by_job.items():
        workers = [a for a in actors if a.class_name == TRAIN_WORKER and a.id not in measured]
        ranks = tuple(Rank(None, a.id, a.node_id, a.gpus) for a in workers)
        # Workers come and go as a run restarts, but a second run has a second controller.
        own = (a for a in members.values() if a.job_id == job_id)
        only_run = [a.state for a in own if a.class_name == TRAIN_CONTROLLER] == [ALIVE]
        places = [at for at, run in enumerate(runs) if run.job_id == job_id and run.active]
        if not places and only_run:
            places = [at for at, run in enumerate(runs) if run.job_id == job_id]
        if not places and len(by_job) == 1:  # only the controller's series have been seen
            places = [at for at, run in enumerate(runs) if not run.job_id and not run.ranks][-1:]
        if len(places) == 1:
            run = runs[places[0]]
            ranks = run.ranks + ranks if run.active else ranks or run.ranks
            runs[places[0]] = run._replace(
                job_id=job_id, job=actors[0].job, active=True, ranks=ranks
            )
        elif ranks or not places:
            note = "no Train metrics have been read, so its name, state and times are unknown"
            runs.append(TrainRun(job_id=job_id, job=actors[0].job, ranks=ranks, note=note))
    if any(not run.id for run in runs):  # a run that no job can be found for is one of these
        return [run for run in runs if run.job_id or run.ranks]
    return runs


def with_failed(runs: List[TrainRun], cluster: Cluster) -> List[TrainRun]:
    """A failed run's series are gone at once, so it is known by its job and its dead actors."""
    failed = [job for job in cluster.jobs if job.status == "FAILED" and job.end_time]
    failed.sort(key=lambda job: -(job.end_time or 0))
    members: Dict[Optional[str], List[Actor]] = {job.label: [] for job in failed[:MOST_ENDED_RUNS]}
    if not members:
        return runs
    for actor in cluster.actors:
        if actor.class_name in (TRAIN_WORKER, TRAIN_CONTROLLER) and actor.job in members:
            members[actor.job].append(actor)
    runs = list(runs)
    for job in failed[:MOST_ENDED_RUNS]:
        actors = members[job.label]
        # The job may have failed after its run had finished.
        crashed = any(actor.death_kind not in (None, ENDED) for actor in actors)
        errored = crashed or re.search(_TRAIN_ERRORS, " ".join(job.message))
        places = [at for at, run in enumerate(runs) if run.job == job.label]
        if actors and not places:
            workers = (each for each in actors if each.class_name == TRAIN_WORKER)
            ranks = tuple(Rank(None, each.id, each.node_id) for each in workers)
            note = "its job failed before its metrics were read"
            places.append(len(runs))
            runs.append(
                TrainRun(None, None, job.id, job.label, active=False, ranks=ranks, note=note)
            )
        for at in places:
            if errored and runs[at].state != "FINISHED":
                runs[at] = runs[at]._replace(state="ERRORED", state_age_s=None, active=False)
    return runs


def tracked_run(entry: Any) -> Optional[TrainRun]:
    get = record(entry).get
    attempts = records(get("attempts"))
    attempts.sort(key=lambda attempt: number(attempt.get("start_time_ns")) or 0)
    workers = records(attempts[-1].get("workers")) if attempts else []
    ranks = (Rank(integer(w.get("world_rank")), identifier(w.get("actor_id"))) for w in workers)
    run = TrainRun(
        name=string(get("name")),
        id=string(get("id")),
        job_id=identifier(get("job_id")),
        state=string(get("status")),
        ranks=tuple(ranks),
    )
    return run if run.id else None


def _fetch(context: FetchContext) -> Tuple[TrainRun, ...]:
    runs: List[TrainRun] = []
    context.api.each("/api/train/v2/runs/v1", r'"train_runs":\s*\[', collect(runs, tracked_run))
    return tuple(runs)


def _is_tracked(context: FetchContext) -> bool:
    """Without its state actor, this route would make the dashboard call ray.init()."""
    return context.on_demand.train and has_live(context, TRAIN_STATE)


def _join(cluster: Cluster, context: JoinContext) -> Cluster:
    tracker = context.kept(TrainTracker)
    for node in cluster.nodes:
        scraped = context.reading(scrape_name(node.id))
        if scraped.value and scraped.time is not None:
            tracker.take(scraped.value.train, scraped.time)
    live = context.reading(ACTORS)
    all_listed = bool(live.value) and not live.value.cut and not live.error
    tracked = context.value(TRAIN) or ()
    runs = tracker.runs(cluster.actors, tracked, context.now, cluster.time, all_listed)
    runs = with_failed(runs, cluster)
    # In these releases the scrapes leave a note unless --scrape always asks for them in each view.
    version, (first, last) = context.value(VERSION), DRAINING_RELEASES
    if version and first <= version.release <= last and context.value(METRICS):
        runs = [run._replace(on_demand=True) for run in runs]
    return cluster._replace(train_runs=tuple(runs))


ROUTE = Route(TRAIN, _fetch, _join, 10.0, _is_tracked, pool="demand", needs=(ACTORS,))
