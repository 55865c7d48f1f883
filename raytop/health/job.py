"""One record for each job: whether it moves, and if not, who holds it up."""

from typing import Dict, FrozenSet, List, NamedTuple, Optional, Sequence, Tuple

from raytop.health import gpus, silence, stacks, startup, work
from raytop.health.gpus import PeerGroup, PowerDrop, Sample, Straggler
from raytop.health.memory import Memory
from raytop.health.silence import Allowance, Evidence
from raytop.health.stacks import StackReading
from raytop.health.startup import StartUp
from raytop.health.work import Flow, Overdue
from raytop.model import (
    STALE_S,
    Actor,
    Cause,
    Cluster,
    Deployment,
    Job,
    LogFacts,
    Operator,
    Progress,
    Restarts,
    Source,
    Sources,
    TaskGroup,
)

STARTING_S = 600.0  # a job this young that has logged no step may only be starting
STEPLESS_S = 60.0  # a job that logs no steps is stalled once a rank has been stuck for this long
OLD_READ_S = 120.0  # a log that was last read longer ago proves no progress
LOOPING_RESTARTS = 2  # restarts in a row that got no further make a crash loop
LOOPING_S = 600.0  # with no steps to go by, restarts are a loop while the last is this recent
ABANDONED_S = 6 * 3600.0  # a log read alone that is silent this long was cut off, or its job killed
FINISHED_S = 600.0  # a log read alone that may have finished is no stall after this much silence
SAME_SAMPLES = 3  # the latest GPU readings of a silence that must agree

PROGRESSING, STALLED, STARTING, UNKNOWN = "progressing", "stalled", "starting", "unknown"
PENDING, FAILED, ENDED = "pending", "failed", "ended"

# Health.reason. A job is progressing by one of these,
STEP, NAMED_PAUSE, USUAL_PAUSE, REQUESTS = "step", "named pause", "usual pause", "requests"
BAR, TASKS = "bar", "tasks"
# stalled by one of these,
SILENCE, CRASH_LOOP, POWER_DROP, START_UP = "silence", "crash loop", "power drop", "start-up"
OVERDUE = "overdue"
# and unknown for one of these.
OLD_LIST, OLD_LOG, LATE, UNDATED, NO_STEPS = "old list", "old log", "late", "undated", "no steps"
ABANDONED = "abandoned"


class Health(NamedTuple):
    state: str
    reason: Optional[str] = None
    progress: Optional[Progress] = None  # a dataset's has the times that watching it gave
    quiet_s: float = 0.0  # proved to have passed with no progress
    groups: Sequence[PeerGroup] = ()
    samples: Sequence[Sample] = (Sample(),)
    gpus: Optional[str] = None  # their state over the latest readings
    stuck: FrozenSet[str] = frozenset()  # the GPUs that are idle while their peers wait
    stacks: Optional[StackReading] = None  # if they were taken since its last step
    start_up: Optional[StartUp] = None
    restarts: Optional[Restarts] = None
    lost_gpu_s: Optional[float] = None  # to those restarts
    power_drop: Optional[PowerDrop] = None
    straggler: Optional[Straggler] = None
    stage: Optional[Operator] = None  # of its dataset: the last one that has work
    deployments: Sequence[Deployment] = ()
    is_late: bool = False  # it has gone without a step for longer than usual
    is_pausing: bool = False  # its log names a pause that may still be going on
    due_s: Optional[float] = None  # this much more of the same silence would make it stalled
    needs_stacks: bool = False  # new ones would make it stalled, if they are like the last
    failed_trials: int = 0
    tasks: Sequence[TaskGroup] = ()  # they are counted only for a job that the user looks at
    flow: Flow = Flow()  # of those
    overdue: Sequence[Overdue] = ()  # the likeliest cause first

    @property
    def sample(self) -> Sample:
        return self.samples[-1]


def assess(cluster: Cluster, memory: Memory, groups: Sequence[PeerGroup]) -> Dict[str, Health]:
    """By Job.label. `memory` has begun this look, and `groups` are the cluster's."""
    by_job = gpus.groups_by_job(groups)
    restarted = [
        actor
        for actor in cluster.actors
        if (actor.restarts or 0) > LOOPING_RESTARTS and not actor.internal
    ]
    return {
        job.label: _ended(job, cluster)
        or (Health(PENDING) if job.status == "PENDING" else None)
        or _running(job, cluster, memory, by_job.get(job.label, []), restarted)
        for job in cluster.jobs
    }


def has_failed(job: Job) -> bool:
    """Ray calls a plain driver SUCCEEDED even when it crashed."""
    return job.status == "FAILED" or (not job.active and job.cause is not None)


def old_job_list(cluster: Cluster) -> Optional[Source]:
    failing = (each for each in cluster.sources if each.name == Sources.JOBS and not each.ok)
    return next((each for each in failing if (each.age_s or 0) > STALE_S), None)


def _ended(job: Job, cluster: Cluster) -> Optional[Health]:
    if job.active:
        return None
    if has_failed(job) or (job.stuck_collective and not job.status):
        return Health(FAILED, restarts=job.log_facts.restarts if job.log_facts else None)
    if job.status is None:  # only its log is known
        return Health(ENDED) if job.log_facts and job.log_facts.ending else None
    failed, trials = _trials(job, cluster) if job.status == "SUCCEEDED" else (0, 0)
    return Health(FAILED if 0 < failed == trials else ENDED, failed_trials=failed)


def _trials(job: Job, cluster: Cluster) -> Tuple[int, int]:
    """How many of Tune's trials failed, and of how many. Each trial is an actor."""
    failed, classes = 0, {"ImplicitFunc"}  # the class of every trial that is a function
    for group in (each for each in cluster.tasks if each.job == job.label):
        for failure in (each for each in group.failures if each.trial):
            failed += failure.tasks
            classes.add(group.name.rpartition(".")[0])
    actors = cluster.actors if failed else ()
    return failed, sum(each.job == job.label and each.class_name in classes for each in actors)


def _running(
    job: Job, cluster: Cluster, memory: Memory, groups: List[PeerGroup], restarted: List[Actor]
) -> Health:
    progress, stage = job.progress, None
    if progress and progress.unit == "row":
        progress, stage = _rows(job, progress, cluster, memory)
    quiet_s = _quiet_s(job, progress, memory)
    samples = gpus.window(memory, job, groups)
    latest = samples[-SAME_SAMPLES:]
    if progress:
        latest = [each for each in latest if samples[-1].time_s - each.time_s <= quiet_s]
    states = {each.state for each in latest}
    is_late = progress is not None and quiet_s > silence.recent_s(progress)
    held = max(job.gpus_held or 0, memory.recall(("GPUs held", job.label), 0))
    memory.keep(("GPUs held", job.label), held)  # it holds none between two attempts
    restarts = _restarts(job, cluster, memory, restarted)
    health = Health(
        UNKNOWN,
        progress=progress,
        quiet_s=quiet_s,
        groups=groups,
        samples=samples,
        gpus=gpus.WORKING if gpus.WORKING in states else samples[-1].state,
        stuck=frozenset.intersection(*(each.stuck for each in latest)),
        restarts=restarts,
        lost_gpu_s=restarts.lost_s * held if restarts and restarts.lost_s and held else None,
        straggler=None if is_late else gpus.straggler(job, groups, samples),
        stage=stage,
        deployments=[each for each in cluster.serve_deployments if each.job == job.label],
        is_late=is_late,
    )
    health = _with_work(job, cluster, memory, health)
    health = health._replace(stacks=_stacks(job, health, cluster))
    evidence = _evidence(job, cluster, health, latest)
    if progress:
        health = _with_steps(job, cluster, memory, health, evidence)
    else:
        health = _without_steps(job, cluster, memory, health, evidence)
    is_excused = health.state == PROGRESSING or health.is_pausing or bool(health.deployments)
    drop = gpus.power_drop(memory, job.label, groups, is_excused)
    if old_job_list(cluster):
        return Health(UNKNOWN, OLD_LIST, groups=groups)
    longest_s = FINISHED_S if health.state != PROGRESSING and _may_be_done(job) else ABANDONED_S
    is_over = (job.log_facts and job.log_facts.has_epilogue) or _log_silent_s(job) >= longest_s
    if job.status is None and not cluster.nodes and is_over:
        return health._replace(state=UNKNOWN, reason=ABANDONED, start_up=None)
    if _is_crash_loop(job, health, memory):
        return health._replace(state=STALLED, reason=CRASH_LOOP)
    if health.state != STALLED and _is_held_up(health):
        waited_s = health.overdue[0].waited_s
        return health._replace(state=STALLED, reason=OVERDUE, quiet_s=waited_s, start_up=None)
    if drop and health.state != STALLED:
        return health._replace(state=STALLED, reason=POWER_DROP, power_drop=drop)
    return health


def _may_be_done(job: Job) -> bool:
    """Whether its log looks finished, or stops at a count that may be the last."""
    facts, progress = job.log_facts or LogFacts(), job.progress or Progress()
    made = (progress.step or 0) + (0 if progress.epoch is None else progress.stride or 1)
    is_counted_out = progress.total_steps <= made if progress.total_steps else _is_round(progress)
    is_waiting = facts.last_error or (facts.repeated_line and facts.repeated_line.advice)
    epochs_made = (progress.epoch or 0) + 1  # if it counts from 0
    has_epochs_left = epochs_made < (progress.total_epochs or 0)
    is_midway = progress.activity == "checkpoint" or progress.activity_total
    has_more_to_do = has_epochs_left or is_midway or is_waiting
    return facts.looks_finished or (is_counted_out and not has_more_to_do)


def _is_round(progress: Progress) -> bool:
    """A run's length is most often a round number, on which a hang seldom falls."""
    count, is_epochs = progress.step or 0, progress.unit in ("epoch", "round")
    if progress.epoch is not None:
        count, is_epochs = progress.epoch, True
    whole = 10 if is_epochs else 100 if progress.stride == 1 else 1000
    return count > 0 and count % whole in (0, whole - 1)  # it may count from 0


def _with_work(job: Job, cluster: Cluster, memory: Memory, health: Health) -> Health:
    tasks = [each for each in cluster.tasks if each.job == job.label]
    flow = work.flow(tasks, memory, health.gpus == gpus.WORKING)
    # A task of Ray Data also stands still while the stage after it has no room for its output.
    is_fed = health.progress or flow.finishing
    judged = [
        each
        for each in tasks
        if not (each.operator and is_fed) or (health.stage and each.operator == health.stage.name)
    ]
    overdue = [*work.overdue_requests(health.deployments, memory), *work.overdue_tasks(judged)]
    health = health._replace(tasks=tasks, flow=flow, overdue=overdue)
    is_undated = health.is_late and health.progress and health.progress.age_s is None
    if is_undated and overdue and not health.stage and flow.quiet_s >= work.TASKS_RECENT_S:
        # No step comes and no task ends, so the task that holds them up dates the silence.
        return health._replace(quiet_s=max(health.quiet_s, overdue[0].waited_s))
    return health


def _is_held_up(health: Health) -> bool:
    """By an overdue task or request. A job with steps may be saving, so its silence decides."""
    has_steps = health.progress and health.progress.unit != "row"
    if not health.overdue or has_steps or health.state == PROGRESSING:
        return False
    first = health.overdue[0]
    is_alone = health.flow.quiet_s >= max(work.TASKS_RECENT_S, 2 * first.usual_s)
    return first.tasks is None or (is_alone and health.gpus != gpus.WORKING)


def _with_steps(
    job: Job, cluster: Cluster, memory: Memory, health: Health, evidence: Evidence
) -> Health:
    progress, quiet_s = evidence.progress, health.quiet_s
    by_gpus = silence.allowance(silence.BY_GPUS, evidence)
    assert by_gpus  # the last row always applies
    due_s = by_gpus.stalled_s - quiet_s
    if by_gpus.is_direct:
        # Its log may tell of a step only now and then, but the readings show that none was made.
        step_s = silence.LATE_INTERVALS * (progress.step_s or 0)
        watched_s = gpus.stuck_for_s(health.samples, health.stuck)
        due_s = min(due_s, max(silence.UNTIMED_STEP_S, step_s) - watched_s)
    by_stacks = _stacks_allowance(evidence)
    if by_stacks and job.stacks:
        since_stacks_s = max(cluster.time - job.stacks.time - (progress.data_age_s or 0), 0)
        due_s = min(due_s, by_stacks.stalled_s - (quiet_s - since_stacks_s))
        health = health._replace(needs_stacks=quiet_s >= by_stacks.stalled_s)
    health = health._replace(due_s=due_s, is_pausing=bool(progress.activity) and due_s > 0)
    # Readings that go missing cure nothing.
    key = ("stalled", job.label, progress.epoch, progress.step, progress.activity_done)
    if due_s <= 0 or (evidence.has_unread_gpus and memory.recall(key)):
        memory.keep(key, True)
        return health._replace(state=STALLED, reason=SILENCE, is_pausing=False)
    if (progress.data_age_s or 0) > OLD_READ_S:
        return health._replace(reason=OLD_LOG)
    if not progress.step and not progress.past_steps and progress.unit != "row":
        state = STARTING if quiet_s < startup.LOADING_S else UNKNOWN
        return _starting(job, cluster, health) or health._replace(state=state, reason=LATE)
    proof = _proof(job, health, evidence, by_gpus)
    if proof:
        return health._replace(state=PROGRESSING, reason=proof)
    return health._replace(reason=LATE if health.is_late or progress.age_s else UNDATED)


def _proof(job: Job, health: Health, evidence: Evidence, row: Allowance) -> Optional[str]:
    """What shows that the job moved lately. It counts from when the log was read."""
    progress, read_s = evidence.progress, evidence.progress.data_age_s or 0
    age_s = None if progress.most_age_s is None else max(progress.most_age_s - read_s, 0)
    is_held_up = evidence.gpus == gpus.WAITING or _stacks_allowance(evidence)
    has_crashed = job.log_facts is not None and job.log_facts.ending == "failed"
    recent_s = silence.recent_s(progress)
    if is_held_up or has_crashed:  # then only a step that is not yet due will do
        recent_s = min(recent_s, max(1.5 * (progress.step_s or 0), silence.LATE_S / 2))
    if age_s is not None and age_s <= recent_s and not health.is_late:
        return STEP
    if has_crashed or (evidence.still and not evidence.may_be_saving):
        return None
    if progress.activity == "finished" and evidence.gpus != gpus.WORKING:
        return None
    if progress.activity:
        is_dated = progress.age_s is not None or progress.log_age_s is not None
        return NAMED_PAUSE if is_dated and health.quiet_s <= row.pause_s else None
    usual_s = min(1.5 * (progress.longest_interval_s or 0), silence.LONGEST_EXCUSE_S)
    is_usual = age_s is not None and age_s <= usual_s
    return USUAL_PAUSE if is_usual and evidence.idle_rank != silence.OTHER_RANK else None


def _without_steps(
    job: Job, cluster: Cluster, memory: Memory, health: Health, evidence: Evidence
) -> Health:
    if health.deployments:
        if work.is_serving(health.deployments, health.overdue):
            return health._replace(state=PROGRESSING, reason=REQUESTS)
        is_starting = work.starting_replica(health.deployments)
        # Serve copies every application's lines to its log, which is therefore never silent.
        started = _starting(job._replace(log_facts=None), cluster, health) if is_starting else None
        return started or health._replace(reason=NO_STEPS)
    if health.flow.finishing:
        return health._replace(state=PROGRESSING, reason=TASKS)
    bar_age_s = job.log_facts.silent_s if job.log_facts and job.log_facts.ends_in_a_bar else None
    if bar_age_s is not None and bar_age_s <= silence.LATE_S and not job.log_note:
        return health._replace(state=PROGRESSING, reason=BAR)
    run_s = cluster.time - job.start_time if job.start_time else None
    has_worked = health.gpus == gpus.WORKING or memory.recall(("worked", job.label), False)
    memory.keep(("worked", job.label), has_worked)
    if evidence.idle_rank == silence.OTHER_RANK and (has_worked or (run_s or 0) >= STARTING_S):
        watched_s = gpus.stuck_for_s(health.samples, health.stuck)
        health = health._replace(quiet_s=watched_s, due_s=STEPLESS_S - watched_s)
        if watched_s >= STEPLESS_S:
            return health._replace(state=STALLED, reason=SILENCE)
    is_young = run_s is not None and run_s < STARTING_S
    is_under_way = health.overdue or work.is_under_way(health.tasks)
    if is_under_way and not health.stacks:
        return health._replace(reason=NO_STEPS)
    is_unclear = job.log_note or has_worked or health.sample.awaited or is_under_way
    may_start = is_young and _has_whole_log(job, cluster) and not is_unclear
    return _starting(job, cluster, health) or health._replace(
        state=STARTING if may_start else UNKNOWN, reason=NO_STEPS
    )


def _starting(job: Job, cluster: Cluster, health: Health) -> Optional[Health]:
    state = health.gpus
    if state == gpus.UNCLEAR or (state == gpus.WAITING and not _has_always_waited(health)):
        state = None
    start_up = None if job.log_note else startup.judge(job, cluster, health.stacks, state)
    if start_up is None:
        return None
    run_s = cluster.time - job.start_time if job.start_time else _log_silent_s(job)
    is_preparing = job.progress or (job.log_facts and job.log_facts.activity)
    may_start = run_s < startup.LOADING_S and (is_preparing or _has_whole_log(job, cluster))
    may_start = may_start and not health.overdue and not work.is_under_way(health.tasks)
    state = STALLED if start_up.stuck else STARTING if may_start else UNKNOWN
    return health._replace(state=state, reason=START_UP, start_up=start_up)


def _has_whole_log(job: Job, cluster: Cluster) -> bool:
    """A plain driver may be printing its steps to a terminal, which nobody else can read."""
    return job.submission_id is not None or job.status is None or not cluster.ray


def _log_silent_s(job: Job) -> float:
    return (job.log_facts.silent_s if job.log_facts else None) or 0.0


def _has_always_waited(health: Health) -> bool:
    """A job that trains in silence waits in a collective too, for a moment of each step."""
    samples = health.samples
    is_long = health.stacks or samples[-1].time_s - samples[0].time_s >= gpus.DROP_S
    return bool(is_long) and all(each.state in (gpus.WAITING, None) for each in samples)


def _quiet_s(job: Job, progress: Optional[Progress], memory: Memory) -> float:
    """While the bar of an evaluation or the like moves, that is the job's progress."""
    if progress is None:
        return 0.0
    quiet_s = progress.quiet_s or 0.0
    if progress.log_age_s is None or (progress.activity != "bar" and not progress.activity_total):
        return quiet_s
    if progress.activity_done is None:
        return min(quiet_s, progress.log_age_s)
    same_s = memory.known_for_s(("bar", job.label, progress.step, progress.activity_done))
    return min(quiet_s, max(progress.log_age_s, same_s - (progress.data_age_s or 0)))


def _rows(
    job: Job, progress: Progress, cluster: Cluster, memory: Memory
) -> Tuple[Progress, Optional[Operator]]:
    """Dates a dataset's last row. Earlier stages go on for a while after a later one has hung."""
    dataset = next((each for each in cluster.datasets if each.job == job.label and each.name), None)
    if dataset is None or not dataset.operators:
        return progress, None
    working = [each for each in dataset.operators if each.running_tasks]
    stage = (working or dataset.operators)[-1]
    quiet_s = memory.known_for_s(("rows", job.label, dataset.name, stage.name, stage.rows))
    quiet_s = max(quiet_s - (dataset.age_s or 0), 0)
    if stage.rows == 0 and working and dataset.start_time and not progress.step:
        quiet_s = max(quiet_s, cluster.time - dataset.start_time - (dataset.age_s or 0))
    key = ("rows seen", job.label, dataset.name)
    before: Dict[str, Optional[int]] = memory.recall(key, {})
    has_moved = before.get(stage.name, stage.rows) != stage.rows
    memory.keep(key, {each.name: each.rows for each in dataset.operators})
    has_moved = has_moved or memory.recall(("rows moved", job.label), False)
    memory.keep(("rows moved", job.label), has_moved)
    is_dated = has_moved or (bool(stage.rows_per_s) and not dataset.lifetime)
    return progress._replace(
        quiet_s=quiet_s,
        most_age_s=quiet_s + (dataset.age_s or 0) if is_dated else None,
        data_age_s=dataset.age_s,
    ), stage


def _stacks(job: Job, health: Health, cluster: Cluster) -> Optional[StackReading]:
    progress, valid_s = health.progress, OLD_READ_S
    if progress and progress.step and not (health.stage and health.overdue):
        valid_s = health.quiet_s + (progress.data_age_s or 0) + 1
    is_current = job.stacks is not None and cluster.time - job.stacks.time <= valid_s
    return stacks.read(job, cluster) if is_current else None


def _stacks_allowance(evidence: Evidence) -> Optional[Allowance]:
    is_working = evidence.gpus == gpus.WORKING
    return None if is_working else silence.allowance(silence.BY_STACKS, evidence)


def _evidence(job: Job, cluster: Cluster, health: Health, latest: Sequence[Sample]) -> Evidence:
    idle_rank = None
    places = gpus.places_of(health.groups, health.stuck)
    if places:
        is_zero = all(gpus.may_be_rank_zero(each, health.groups, job.label) for each in places)
        idle_rank = silence.RANK_ZERO if is_zero else silence.OTHER_RANK
    # Without Ray, a host that has not answered yet may have any number of GPUs.
    may_have_gpus = health.groups or job.gpus_held or (not cluster.ray and _any_unread(cluster))
    return Evidence(
        health.progress or Progress(),
        health.gpus,
        has_unread_gpus=health.gpus is None and bool(may_have_gpus),
        idle_rank=idle_rank,
        awaits_a_gpu=any(each.awaited for each in latest),
        is_writing=any(each.is_writing for each in latest),
        still=_standing_still(health.stacks),
        frames_pause=health.stacks is not None and health.stacks.in_pause,
    )


def _any_unread(cluster: Cluster) -> bool:
    return not all(node.fresh for node in cluster.nodes)


def _standing_still(reading: Optional[StackReading]) -> Optional[str]:
    if reading is None or not reading.awaited:
        return None
    if reading.deadlock:
        return silence.DEADLOCK
    ranks = {rank for group in reading.awaited for rank in group.ranks}
    return silence.OTHER_RANK if ranks - {0} else silence.RANK_ZERO if ranks else silence.WORKER


def _restarts(
    job: Job, cluster: Cluster, memory: Memory, restarted: List[Actor]
) -> Optional[Restarts]:
    """By its log, or else by Ray's count of the restarts of one of the `restarted` actors."""
    restarts, progress = job.log_facts.restarts if job.log_facts else None, job.progress
    if restarts and not restarts.lost_s and progress and progress.epoch is None and job.start_time:
        # With no times in the log, the share of its steps that were done again tells the loss.
        new_steps = max(restarts.furthest_step or 0, progress.step or 0)
        if progress.past_steps > new_steps > 0:
            share = 1 - new_steps / progress.past_steps
            return restarts._replace(lost_s=share * (cluster.time - job.start_time))
    if restarts:
        return restarts
    step = progress.step if progress else None
    for actor in (each for each in restarted if each.job == job.label):
        times = actor.restarts or 0
        key = ("restarts at", actor.id, progress and progress.epoch, step)
        before = memory.recall(key, times)
        memory.keep(key, before)
        in_vain = times - before if progress else 0
        age_s = cluster.time - actor.restart_time if actor.restart_time else None
        is_recent = actor.gpus and age_s is not None and age_s <= LOOPING_S
        if is_recent or in_vain >= LOOPING_RESTARTS:
            cause = (actor.cause or Cause(actor.death_cause))._replace(actor_id=actor.id)
            cause = cause._replace(actor=actor.short_label)
            return Restarts(times, cause, 0, step if in_vain else None, in_vain, age_s=age_s)
    return None


def _is_crash_loop(job: Job, health: Health, memory: Memory) -> bool:
    restarts, progress = health.restarts, health.progress
    if restarts is None:
        return False
    # Meeting the same error again at the same step leaves no more doubt than a third attempt.
    if restarts.without_gain + (restarts.same_cause > 1) < LOOPING_RESTARTS:
        return False
    if progress is None:  # it may train in silence
        is_recent = restarts.age_s is not None and restarts.age_s <= LOOPING_S
        return health.gpus != gpus.WORKING or is_recent
    key = ("got further", job.label, restarts.times)
    has_passed = memory.recall(key) or (progress.step or 0) > (restarts.furthest_step or 0)
    memory.keep(key, has_passed)  # the next epoch counts from 0 again
    return not has_passed
