"""The diagnosis of a job that waits or runs. The first of the stories that applies gives it."""

from typing import List, Optional, Sequence

from raytop import units
from raytop.diagnosis.case import Case
from raytop.diagnosis.ended import GIVE_STDERR, advice_for, suspects_of
from raytop.diagnosis.evidence import (
    activity,
    failed_requests,
    failed_rounds,
    held_up_by,
    holding_replica,
    overdue_worker,
    pace,
    silence,
    starting_replica,
    trial_counts,
    while_silent,
    why_no_steps,
    with_how_far,
    work_without_steps,
)
from raytop.findings.context import named_gpus, shortened
from raytop.findings.steps import grown_phase, overdue_text, restarts_text, silence_text
from raytop.health import gpus
from raytop.health import job as verdicts
from raytop.health.job import PENDING, PROGRESSING, STALLED, STARTING
from raytop.model import CRITICAL, INFO, Cause, Diagnosis, Suspect

# With no progress to report, these are the news. Each has its advice.
_FAULTS = {
    "serve_failing": "fix that error; the serve view shows each deployment",
    "serve_unhealthy": "fix that deployment; the serve view shows its replicas",
    "task_failing": "fix that task; the tasks view shows its failures",
    "job_restarting": "read the log of the worker that dies; the actors view lists it",
    "actor_died": "read that actor's log; the actors view lists it",
    "actor_restarted": "read that actor's log; the actors view lists it",
    "memory_rising": "find what that process keeps, before it is killed for memory",
    "gpu_error": "report that GPU to the site, and run again without its node",
}
# A job that makes progress now will not get to its end because of these.
_THREATS = {
    "job_diverged": "stop it, and resume from an earlier checkpoint with a lower learning rate",
    "memory_rising": _FAULTS["memory_rising"],
    "slurm_time_short": "see that it saves a checkpoint in time, or ask for a longer time limit",
    "serve_failing": _FAULTS["serve_failing"],
}
_SYMPTOMS = ("job_stalled", "hang_suspected", "gpu_outlier", "gpu_idle", "slow_rank")
_MANY_TRIALS = 3
_STALL_OR_KILL = "a log alone cannot tell a stall from a kill"
_WATCH = "watch for longer, as with --window 2m"


def running(case: Case) -> Diagnosis:
    stories = (
        _out_of_date, _abandoned, _lost_a_node, _crash_loop, _stalled, _not_serving, _waiting,
        _slow, _starved, _progressing, _faulty, _starting,
    )  # fmt: skip
    return next(filter(None, (story(case) for story in stories)), None) or _unknown(case)


def _out_of_date(case: Case) -> Optional[Diagnosis]:
    source = verdicts.old_job_list(case.cluster)
    if source is None:
        return None
    summary = f"{case.job.title} is UNKNOWN: it was {(case.job.status or '').lower()} "
    summary += f"{units.duration(source.age_s)} ago, when Ray last listed its jobs."
    return case.verdict("unknown", summary, [source.error], "check Ray's dashboard")


def _abandoned(case: Case) -> Optional[Diagnosis]:
    if case.health.reason != verdicts.ABANDONED:
        return None
    title, ago = case.job.title, units.duration(case.facts.silent_s)
    where = f"at {case.position()}" if case.position() else "with no step"
    evidence = with_how_far(case, while_silent(case))
    if case.facts.looks_finished:
        where = f", {where}" if case.position() else ""
        summary = f"{title} seems to have finished {ago} ago{where}: "
        summary += "its log closes as a finished run's does, and shows no fatal error."
        advice = "if it had more to do, see whether it still runs"
        return case.verdict("unknown", summary, evidence, advice)
    if case.facts.has_epilogue:
        summary = f"{title} is over, {where}: its last lines say so, but not how it ended."
        advice = f"ask the scheduler (sacct), and {GIVE_STDERR}"
        return case.verdict("unknown", summary, evidence, advice)
    summary = f"{title} stopped writing {ago} ago, {where}"
    summary += ": raytop finds no ending and no fatal error in its log."
    doubt = "a log alone cannot tell a hang from a kill, a silent finish or a copy"
    return case.verdict("unknown", summary, [doubt, *evidence], _where_to_look(case, ()))


def _lost_a_node(case: Case) -> Optional[Diagnosis]:
    """A node died, what ran on it fits nowhere else, and so the job makes no step."""
    health, death = case.health, case.found("node_dead")
    demand = case.found("cannot_fit", "waiting")
    if demand and demand.severity == INFO and case.job.gpus_held:
        demand = None  # it only waits its turn
    if death is None or health.state == PROGRESSING or not (demand or health.state == STALLED):
        return None
    if demand is None and (death.since or 0) < case.cluster.time - health.quiet_s - 120:
        return None  # it made steps after that
    state = "stalled" if health.state == STALLED else "waiting"
    ago = f" {units.duration(case.cluster.time - death.since)} ago" if death.since else ""
    then = "its retry has found no room" if demand else "it has made no step since"
    evidence = [
        death.message,
        demand.message if demand else None,
        f"{silence_text(health)} ({case.position()})" if health.progress else None,
    ]
    return case.verdict(
        state,
        f"{case.job.title} is {state.upper()}: {death.subject} died{ago}, and {then}.",
        evidence,
        "bring that node back or add one, or run again on fewer workers from the last checkpoint",
        quoted=[death, demand],
        skip_kinds=(*_SYMPTOMS, "job_restarting"),
    )


def _crash_loop(case: Case) -> Optional[Diagnosis]:
    health, restarts = case.health, case.health.restarts
    if health.reason != verdicts.CRASH_LOOP or restarts is None:
        return None
    cause, evidence = restarts.cause or Cause(), []
    if cause.line:
        each = "each time" if restarts.same_cause >= restarts.times else "the last time"
        evidence.append(f"{each}: {shortened(cause.line)}")
    advice = advice_for(cause)
    if cause.actor and not cause.line:
        evidence.append(f"its actor {cause.actor} keeps dying, and Ray does not say why")
        advice = _FAULTS["actor_restarted"]
    if restarts.limit is not None:
        limit = "for ever" if restarts.limit < 0 else f"up to {restarts.limit} times"
        advice += f"; it will restart {limit} (max_failures={restarts.limit})"
    return case.verdict(
        "stalled",
        f"{case.job.title} is STALLED: it has {restarts_text(restarts, True, health.lost_gpu_s)}.",
        evidence,
        advice,
        suspects_of(cause),
        skip_kinds=(*_SYMPTOMS, "job_restarting", "actor_died", "actor_restarted"),
    )


def _stalled(case: Case) -> Optional[Diagnosis]:
    health, start_up, drop = case.health, case.health.start_up, case.found("hang_suspected")
    if health.state != STALLED:
        return None
    if start_up:
        summary = start_up.summary
    elif health.reason == verdicts.OVERDUE:
        summary = overdue_text(health.overdue[0])
        summary += f" ({case.position()})" if health.progress else ""
    elif health.progress:
        summary = f"{silence(case)} ({case.position()})"
    elif drop:
        summary = f"it has {drop.gist}"
    else:
        places = gpus.places_of(health.groups, health.stuck)
        summary = f"the others have waited for {named_gpus(places, case.job.label)} for at least "
        summary += units.duration(health.quiet_s)
    suspects = held_up_by(case)
    evidence = [
        drop.gist if drop and health.progress else None,
        *while_silent(case),
        _STALL_OR_KILL if case.is_log_alone else None,
    ]
    advice = (start_up.advice if start_up else None) or _where_to_look(case, suspects)
    summary = f"{case.job.title} is STALLED: {summary}."
    return case.verdict("stalled", summary, evidence, advice, suspects, skip_kinds=_SYMPTOMS)


def _where_to_look(case: Case, suspects: Sequence[Suspect]) -> str:
    stacks, repeated = case.health.stacks, case.facts.repeated_line
    if stacks and stacks.advice:
        return stacks.advice
    if repeated and repeated.advice and not case.health.deployments:
        return repeated.advice
    if case.is_log_alone:
        return "see whether the job still runs, and what the scheduler says of it"
    if not suspects and case.stacks_hint:
        return case.stacks_hint
    who = _who(suspects[0]) if suspects else "each worker"
    return f"look at what {who} is doing: {case.stacks_hint or 'run py-spy dump on its node'}"


def _who(suspect: Suspect) -> str:
    if suspect.rank is not None:
        return f"rank {suspect.rank}"
    if suspect.gpu:
        return f"the process on {suspect.gpu}"
    return f"pid {suspect.pid}" if suspect.pid else "it"


def _not_serving(case: Case) -> Optional[Diagnosis]:
    faults = [each for each in case.findings if each.kind in ("serve_failing", "serve_unhealthy")]
    fault = next((each for each in faults if each.severity == CRITICAL), None)
    if fault is None:
        return None
    summary = f"{case.job.title} runs, but a deployment has FAILED: {fault.message.rstrip('.')}."
    advice, suspects = _FAULTS[fault.kind], _actor(case, fault.actor_id)
    return case.verdict("failed", summary, case.stack_lines(), advice, suspects, [fault])


def _actor(case: Case, actor_id: Optional[str]) -> List[Suspect]:
    actors = (each for each in case.cluster.actors if each.id == actor_id)
    return [Suspect(a.id, a.rank, next(iter(a.gpus), None), pid=a.pid) for a in actors]


def _waiting(case: Case) -> Optional[Diagnosis]:
    job, health, finding = case.job, case.health, case.found("cannot_fit", "waiting")
    if health.state != PENDING:
        # Some of a job's requests may wait their turn while the rest of it works.
        if finding is None or health.state == PROGRESSING or health.gpus == gpus.WORKING:
            return None
        has_stepped = job.progress and job.progress.step  # not a bar that stands at 0
        is_blocked = health.stacks and health.stacks.is_unplaced and health.stacks.still
        is_under_way = (job.gpus_held or has_stepped) and not is_blocked
        if finding.severity == INFO and _queues_only_cpu_tasks(case) and not is_blocked:
            return None
        if is_under_way and (finding.severity == INFO or (has_stepped and not health.is_late)):
            return None
    elif case.is_slurms:
        reason = job.message[0] if job.message else "Slurm has not started it"
        return case.verdict("waiting", f"{job.title} is WAITING: {reason}", job.message[1:])
    if finding is None:
        said = f"{job.title} is starting: Ray has not run its command yet."
        return case.verdict("starting", said, job.message[-1:])
    if finding.kind == "cannot_fit":
        advice = "change the request, or add a node that fits it"
    else:
        advice = "wait, ask for less, or stop what holds the resources"
    summary = f"{job.title} is WAITING: {finding.gist or finding.message}."
    suspects = health.stacks.suspects if health.stacks and health.stacks.is_unplaced else ()
    advice = (health.stacks.advice if health.stacks and suspects else None) or advice
    evidence = case.stack_lines() if suspects else ()
    return case.verdict("waiting", summary, evidence, advice, suspects, [finding])


def _queues_only_cpu_tasks(case: Case) -> bool:
    """Ray does not say whose tasks hold anything but GPUs, and most often they are its own."""
    demands = [each for each in case.cluster.demands if each.job == case.job.label]
    wants_gpus = any("GPU" in bundle for each in demands for bundle in each.bundles)
    return {each.kind for each in demands} == {"task"} and not wants_gpus


def _slow(case: Case) -> Optional[Diagnosis]:
    health, finding = case.health, case.found("slow_rank", "job_slowed", "serve_overloaded")
    if finding is None or (health.is_late and health.state != PROGRESSING):
        return None
    slowed, summary, odd = case.found("job_slowed"), finding.gist or finding.message, health.stuck
    evidence: List[Optional[str]] = [case.position()]
    suspects = []
    if finding.kind == "slow_rank":
        odd = frozenset(finding.gpus) & health.sample.odd
        suspects = case.owners(finding.gpus) or _actor(case, finding.actor_id)
        who = _who(suspects[0]) if suspects else "one rank"
        summary = f"the others wait for {who}"
        advice = _with_hint(f"compare what {who} reads and computes with its peers", case)
        evidence = [finding.message, slowed.gist if slowed else None, pace(case)]
    elif health.progress and slowed:
        last = gpus.last_at_work(case.job, health.samples)
        odd, suspects = last & health.sample.alone, case.owners(last)
        phase = grown_phase(health.progress)
        advice = "look at what changed: its data, its storage, or its nodes' other work"
        if phase:
            advice = f"look at what {phase} waits for"
            advice = "look at the storage that it saves to" if phase == "checkpoint" else advice
        if suspects:
            names = ", ".join(sorted(last))
            evidence.insert(0, f"{names} was still at work while its peers were idle")
            advice = f"compare the worker on {names} with its peers: its inputs, and its GPU"
    else:
        advice = "add replicas, or send fewer requests; the serve view shows the queues"
    evidence += [case.gpu_use(odd if suspects else frozenset()), *case.stack_lines()]
    return case.verdict(
        "slow",
        f"{case.job.title} is SLOW: {summary}.",
        [*evidence, *case.readings()],
        advice,
        suspects,
        [finding, slowed],
        ("gpu_outlier",) if suspects else (),
    )


def _starved(case: Case) -> Optional[Diagnosis]:
    finding = case.found("input_starved")
    if finding is None:
        return None
    return case.verdict(
        "starved",
        f"{case.job.title} is STARVED: {finding.gist or finding.message}.",
        [case.gpu_use(), pace(case), *case.stack_lines()],
        "give that stage more tasks or CPUs; the data view shows each stage",
        quoted=[finding],
    )


def _progressing(case: Case) -> Optional[Diagnosis]:
    job, health = case.job, case.health
    if health.state != PROGRESSING:
        return None
    remark = advice = None
    last = gpus.last_at_work(job, health.samples)
    if health.reason == verdicts.NAMED_PAUSE:
        doing = activity(health.progress) or "past its last step"
        remark = f"its log says that it is {doing}"
        if health.progress and (health.progress.quiet_s or 0) >= 1:
            remark = f"{silence_text(health)}, but {remark}"
    elif health.reason == verdicts.USUAL_PAUSE:
        remark = f"{silence_text(health)}, but it has paused as long before"
    elif health.sample.awaited:
        awaited = gpus.places_of(health.groups, health.sample.awaited)
        remark = f"at this look the others wait for {named_gpus(awaited, job.label)}"
        advice = f"{_WATCH}, to see whether that lasts"
    elif last:
        remark = f"only {', '.join(sorted(last))} was seen at work, while its peers were idle"
        advice = f"{_WATCH}, to see whether they wait for it"
    elif len(health.samples) > 1 and all(each.state == gpus.IDLE for each in health.samples):
        remark = f"yet its GPUs were idle in all of {len(health.samples)} readings"
        advice = case.stacks_hint
    threats = [each for each in map(case.found, _THREATS) if each]
    summary = f"{job.title} is progressing: {pace(case) or work_without_steps(case)}."
    worst = next((each for each in threats if each.severity != INFO), None)
    if worst:
        advice = _THREATS[worst.kind]
        if worst.kind == "job_diverged":
            summary = f"{job.title} is stepping, but has DIVERGED: {pace(case)}."
        elif worst.kind == "serve_failing":
            summary = f"{job.title} runs, but is FAILING: {worst.message.rstrip('.')}."
    suspects = _actor(case, worst.actor_id) if worst else []
    if health.overdue and not worst:
        summary = f"{job.title} goes on, but a part is STUCK: {overdue_text(health.overdue[0])}."
        remark, suspects = pace(case) or work_without_steps(case), overdue_worker(case)
        advice = _with_hint("look at what it waits for, and give that a time-out", case)
    if case.facts.only_failed_trials >= _MANY_TRIALS:
        count = case.facts.only_failed_trials
        summary = f"{job.title} is stepping, but all {count} trials that have ended FAILED."
        advice = "stop it, and fix their error; the tasks view shows each trial's"
    elif case.facts.failed_rounds:
        summary = f"{job.title} is stepping, but {failed_rounds(case)}."
        advice = "stop it, and fix the clients' error"
    evidence = [*(each.message for each in threats if each.message not in summary), remark]
    evidence += [*failed_requests(case), *case.readings(), case.gpu_use()]
    evidence += [trial_counts(case), starting_replica(case), *case.stack_lines()]
    return case.verdict("progressing", summary, evidence, advice, suspects, threats)


def _faulty(case: Case) -> Optional[Diagnosis]:
    fault = next((f for f in case.findings if f.kind in _FAULTS and f.severity != INFO), None)
    if fault is None or case.health.progress:
        return None
    summary = f"{case.job.title} runs, but {(fault.gist or fault.message).rstrip('.')}."
    suspects = _actor(case, fault.actor_id)
    evidence = [*while_silent(case, suspects), why_no_steps(case)]
    return case.verdict("unknown", summary, evidence, _FAULTS[fault.kind], suspects, [fault])


def _starting(case: Case) -> Optional[Diagnosis]:
    job, start_up = case.job, case.health.start_up
    if case.health.state != STARTING:
        return None
    if start_up:
        summary = f"{job.title} is starting: {start_up.summary}."
        advice = start_up.advice or case.stacks_hint
        return case.verdict("starting", summary, while_silent(case), advice)
    summary = f"{job.title} is starting: no step is done yet."
    if job.progress is None:
        run = units.duration(case.cluster.time - (job.start_time or 0))
        summary = f"{job.title} may be starting: no step in the {run} that it has run."
    return case.verdict("starting", summary, while_silent(case), case.stacks_hint)


def _unknown(case: Case) -> Diagnosis:
    job, health, progress = case.job, case.health, case.health.progress
    evidence, advice = while_silent(case), _with_hint(_WATCH, case)
    is_awaited = health.stacks and health.stacks.awaited and health.gpus != gpus.WORKING
    is_held_up = health.is_late or health.overdue or is_awaited
    suspects = held_up_by(case) if is_held_up or (health.stuck and not progress) else ()
    if progress is None:
        summary = health.start_up.summary if health.start_up else why_no_steps(case)
        evidence = with_how_far(case, evidence) if case.is_log_alone else evidence
        if job.log_note:
            advice = _with_hint("ask again with --why JOB and a longer --timeout", case)
        elif health.deployments:
            advice = "send it a request; the serve view shows each deployment"
            if starting_replica(case) or holding_replica(case):
                advice = _with_hint("read that replica's log; the serve view lists it", case)
        elif health.gpus == gpus.WORKING:
            advice = "print `step N loss X` now and then, or give its output with --log FILE"
        elif not job.submission_id and not case.is_slurms:
            advice = _with_hint("give its output with --log FILE", case)
    elif health.reason == verdicts.OLD_LOG:
        summary = f"it was last read {units.duration(progress.data_age_s)} ago"
    elif progress.activity == "finished":
        summary = f"it made its last step {units.duration(health.quiet_s)} ago, and has not exited"
    elif health.reason == verdicts.LATE:
        summary = silence(case)
        if case.is_log_alone:
            summary += ": a stall, a long pause, or its end"
            evidence.append(_STALL_OR_KILL)
        elif health.gpus != gpus.WORKING:
            summary += ": a stall, or a long pause"
    else:
        summary = f"its last {progress.unit} cannot be dated"
        if health.quiet_s >= 1:
            summary += f", and none came in {units.duration(health.quiet_s)}"
        if job.status and progress.log_age_s is None and progress.unit != "row":
            evidence.append("a log's age comes from the node's agent, whose port may be closed")
    if health.gpus == gpus.WORKING and not health.deployments:
        summary += "; its GPUs are at work, which does not prove progress"
    if suspects or case.facts.repeated_line or (health.stacks and health.stacks.cause):
        advice = _where_to_look(case, suspects)
    elif not job.status:
        advice = ""
    summary = f"{job.title} is UNKNOWN: {summary}" + (f" ({case.position()})." if progress else ".")
    return case.verdict("unknown", summary, evidence, advice or None, suspects)


def _with_hint(advice: str, case: Case) -> str:
    return f"{advice}; {case.stacks_hint}" if case.stacks_hint else advice
