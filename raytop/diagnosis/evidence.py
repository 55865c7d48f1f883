"""The evidence on a running job, in words, and the workers that it points to."""

from typing import Iterator, List, Optional, Sequence

from raytop import units
from raytop.diagnosis.case import Case
from raytop.findings.context import shortened
from raytop.findings.steps import overdue_text, silence_text
from raytop.health import job as verdicts
from raytop.health import work
from raytop.health.job import PROGRESSING
from raytop.health.stacks import error_text
from raytop.health.startup import last_line_text
from raytop.model import INFO, Progress, Suspect, TaskGroup
from raytop.units import step_time

_PAUSES = {
    "checkpoint": "saving a checkpoint",
    "evaluation": "evaluating",
    "compilation": "compiling",
    "loading": "loading",
    "bar": "working through a progress bar",
}


def held_up_by(case: Case) -> Sequence[Suspect]:
    """Stacks follow the waits further than GPU readings do."""
    health = case.health
    by_stacks = health.stacks.suspects if health.stacks else ()
    by_gpus = case.owners(health.stuck or health.sample.awaited)
    if len(by_stacks) == len(by_gpus) == 1 and not by_stacks[0].gpu and not by_gpus[0].actor_id:
        return [by_stacks[0]._replace(gpu=by_gpus[0].gpu, pid=by_gpus[0].pid)]
    if len(by_stacks) == 1 and not by_stacks[0].pid:  # several workers are in one place
        return overdue_worker(case) or by_stacks
    return by_stacks or by_gpus or overdue_worker(case)


def overdue_worker(case: Case) -> List[Suspect]:
    """Unless it may only be waiting, for a peer or a server: then stacks must tell."""
    health = case.health
    if not health.overdue:
        return []
    suspect, waited_s, _, tasks, _ = health.overdue[0]
    if tasks:
        is_later = (waited_s / 2 < (each.longest_s or 0) < waited_s for each in health.tasks)
        is_last = tasks.running == 1 and (health.reason == verdicts.OVERDUE or health.sample.alone)
        if any(is_later) or not (is_last or health.state == PROGRESSING):
            return []
        suspect = suspect._replace(name=f"task {tasks.operator or tasks.name}")
    elif len(health.overdue) > 1:
        return []
    groups = case.job.stacks.groups if case.job.stacks else ()
    frames = (each.frame for g in groups for each in g.workers if each.pid == suspect.pid)
    return [suspect._replace(frame=next(frames, None))]


def while_silent(case: Case, suspects: Sequence[Suspect] = ()) -> List[Optional[str]]:
    health, doing = case.health, activity(case.health.progress)
    odd = health.stuck or health.sample.awaited
    if any(each.pid and each.gpu not in odd for each in suspects or held_up_by(case)):
        odd = frozenset()  # "its GPU" would be read as the suspect's
    said = [case.gpu_use(odd), *case.stack_lines()]
    said += map(overdue_text, health.overdue[health.reason == verdicts.OVERDUE : 2])
    if case.facts.last_error and not health.deployments:
        said.append(error_text(case.facts.last_error))
    said += [starting_replica(case), _constructors(case), trial_counts(case), failed_rounds(case)]
    said.append(None if health.progress or health.overdue else _task_counts(health.tasks))
    # These are routine while a job moves, but may be why it does not.
    minor = (case.found("waiting"), None if health.stacks else case.found("task_failing"))
    said += [each.message for each in minor if each and each.severity == INFO]
    if health.start_up:
        return [*health.start_up.evidence, *said]
    seems_finished = case.facts.looks_finished and health.reason == verdicts.ABANDONED
    said.append(f"after its last step it began {doing}" if doing and not seems_finished else None)
    repeated, last = case.facts.repeated_line, case.facts.last_line
    if health.deployments:  # its log has every application's lines
        return said
    if repeated and repeated.times > 1 and not seems_finished:
        said.append(f"near its end, its log has {repeated.times:,} lines like: {repeated.line}")
    # It may state an ending in words that raytop does not know.
    elif last and (repeated or not health.progress or case.is_log_alone):
        said.append(last_line_text(shortened(last), case.facts.silent_s))
    return said


def with_how_far(case: Case, evidence: List[Optional[str]]) -> List[Optional[str]]:
    """Puts first what places a job that has no steps, but for a line that is quoted already."""
    said = "\n".join(filter(None, evidence))
    line = shortened(case.facts.numbered_line or "")
    is_quoted = bool(line) and line in said
    return [*(e for e in case.how_far() if not (is_quoted and e and line in e)), *evidence]


def why_no_steps(case: Case) -> str:
    job = case.job
    if case.health.deployments:
        unused = "none of its deployments is known to have answered a request lately"
        return holding_replica(case) or starting_replica(case) or unused
    if job.log_note:
        return job.log_note
    if job.status is None:
        return "its log shows no fatal error, and no steps in a form that raytop knows"
    if job.submission_id or case.is_slurms:
        run = units.duration(case.cluster.time - job.start_time if job.start_time else None)
        return f"in the {run} that it has run, its log shows no step in a form that raytop knows"
    return "it is a plain driver, and none of its logs that could be read shows a step"


def starting_replica(case: Case) -> Optional[str]:
    found = work.starting_replica(case.health.deployments)
    if found is None:
        return None
    since = units.duration(case.cluster.time - (found[1].start_time or 0))
    return f"a replica of {found[0].label} has been starting for {since}"


def failed_requests(case: Case) -> Iterator[str]:
    """Too few for a finding."""
    for each in () if case.found("serve_failing") else case.health.deployments:
        failures = sum(replica.recent_failures or 0 for replica in each.replicas)
        if failures:
            requests = sum(replica.recent_requests or 0 for replica in each.replicas)
            error = next((r.request_error for r in each.replicas if r.request_error), None)
            said = f"{each.label} failed {failures} of its last {requests} requests"
            yield f"{said}: {shortened(error)}" if error else said


def holding_replica(case: Case) -> Optional[str]:
    for deployment, replica in work.holding_replicas(case.health.deployments):
        silent = units.duration(replica.silent_s)
        return f"a replica of {deployment.label} has a request, and last answered {silent} ago"
    return None


def _constructors(case: Case) -> Optional[str]:
    """An actor that has a process but is not alive yet is in its `__init__`."""
    own = (each for each in case.cluster.actors if each.job == case.job.label and each.pid)
    new = [each for each in own if each.state == "PENDING_CREATION" and not each.internal]
    if not new:
        return None
    more = f", as are {len(new) - 1:,} more" if len(new) > 1 else ""
    return f"actor {new[0].short_label} (pid {new[0].pid}) is still in its constructor{more}"


def trial_counts(case: Case) -> Optional[str]:
    counts = ", ".join(f"{count} {status}" for status, count in case.facts.trials.items())
    error, told = case.facts.trial_error, case.facts.repeated_error or case.facts.last_error
    if error and not (told or case.job.error or case.found("task_failing")):
        counts += f"; one failed with: {shortened(error)}"
    return f"its trials, at Tune's last report: {counts}" if counts else None


def failed_rounds(case: Case) -> Optional[str]:
    count = case.facts.failed_rounds
    rounds = f"{count} rounds" if count > 1 else "round"
    return f"every client FAILED in its last {rounds}" if count else None


def _task_counts(groups: Sequence[TaskGroup]) -> Optional[str]:
    """Of the kind that has the most left to do."""
    group = max(groups, key=lambda each: (each.waiting or 0) + (each.running or 0), default=None)
    if group is None or not group.finished or not (group.running or group.waiting):
        return None
    least = "at least " if group.lower_bounds else ""
    counts = f"{group.finished:,} finished, {group.running} running, {group.waiting:,} waiting"
    return f"its tasks {group.operator or group.name}: {least}{counts}"


def pace(case: Case) -> Optional[str]:
    """`step 41 of 500, 24s a step, 3h03m left`."""
    progress = case.job.progress
    if progress is None:
        return None
    parts = [case.position()]
    if progress.step_s and progress.unit == "row":
        parts.append(f"{units.count(1 / progress.step_s)} rows a second")
    elif progress.step_s:
        article = "an" if progress.unit in ("epoch", "episode", "iteration") else "a"
        parts.append(f"{step_time(progress.step_s)} {article} {progress.unit}")
    if progress.eta_s:
        is_whole = progress.epoch is None or progress.total_epochs
        parts.append(f"{units.duration(progress.eta_s)} left{'' if is_whole else ' of this epoch'}")
    return ", ".join(parts)


def work_without_steps(case: Case) -> str:
    if case.health.reason == verdicts.BAR:
        bar = shortened(case.facts.last_line or "")
        return f"its log shows no step, but a bar that moves: {bar}"
    if case.health.reason == verdicts.TASKS:
        counts = _task_counts(case.health.flow.finishing)
        return f"it logs no step, but keeps finishing {counts or 'its tasks'}"
    serving = list(filter(work.serves, case.health.deployments))
    ages = [r.silent_s for each in serving for r in each.replicas if r.silent_s is not None]
    is_idle = ages and min(ages) >= work.OVERDUE_S
    last = f", the last {units.duration(min(ages))} ago" if is_idle else ""
    return f"it answers requests ({', '.join(each.label for each in serving)}){last}"


def silence(case: Case) -> str:
    """`no step for 14m, where a step took 1.2s`."""
    health, progress = case.health, case.health.progress or Progress()
    said = silence_text(health)
    if health.stage:
        return f"{health.stage.name} has put out {said}"
    if progress.step_s:
        return f"{said}, where a step took {step_time(progress.step_s)}"
    if progress.interval_s and progress.interval_s < health.quiet_s:
        return f"{said}, where it logged one every {step_time(progress.interval_s)} or less"
    return said


def activity(progress: Optional[Progress]) -> Optional[str]:
    """`evaluating (3 of 8)`."""
    doing = _PAUSES.get(progress.activity or "") if progress else None
    if doing and progress and progress.activity_total and progress.activity_done is not None:
        return f"{doing} ({progress.activity_done} of {progress.activity_total})"
    return doing
