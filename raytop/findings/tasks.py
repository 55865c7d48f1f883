"""Tasks that keep failing, were killed for memory, or are failed Tune trials."""

from typing import Iterator, Optional

from raytop import units
from raytop.findings.context import RuleContext, labels, plural, shortened
from raytop.findings.rule import rule
from raytop.model import INFO, WARNING, Finding, TaskFailure, TaskGroup

REPEATED = 3  # failures of one task in a row, or tasks that gave up, are a warning
STILL_FAILING_S = 600.0  # after the last failure, it is only info


@rule("task_failing", "a task keeps failing or was killed for memory, or a trial failed", order=75)
def task_failing(context: RuleContext) -> Iterator[Finding]:
    """One line for each name and error. A failed job has its own, and a stopped one needs none."""
    for group in context.cluster.tasks:
        job = context.jobs.get(group.job or "")
        if job and job.status in ("STOPPED", "FAILED"):
            continue
        for failure in group.failures:
            severity = _severity(context, group, failure)
            if severity and context.is_recent(failure.last_time, failure.task_id):
                yield _finding(context, group, failure, severity)


def _severity(context: RuleContext, group: TaskGroup, failure: TaskFailure) -> Optional[str]:
    if failure.outcome in ("recovered", "cancelled"):
        return None
    if failure.trial:
        return WARNING
    if failure.outcome == "retrying" and context.has_ended(group.job):
        return None
    if failure.kind == "host_memory" and failure.outcome:
        return WARNING
    if failure.outcome and max(failure.in_a_row, failure.gave_up or 0) >= REPEATED:
        is_over = context.now - (failure.last_time or context.now) > STILL_FAILING_S
        return INFO if is_over or context.has_ended(group.job) else WARNING
    return INFO if failure.outcome == "gave_up" or failure.attempts >= REPEATED else None


def _finding(
    context: RuleContext, group: TaskGroup, failure: TaskFailure, severity: str
) -> Finding:
    job = context.title(group.job) if group.job else units.UNKNOWN
    at_least = "at least " if group.lower_bounds else ""
    task = "GPU task" if group.gpus_each else "task"
    if failure.trial:
        trainable = group.name.rpartition(".")[0]
        what = f"{at_least}{plural(failure.tasks, 'Tune trial')} of {trainable} failed"
    elif (failure.gave_up or 0) > 1:
        what = f"{at_least}{failure.gave_up} {group.name} {task}s failed for good"
    elif failure.in_a_row > 1 and failure.outcome:
        what = f"{task} {group.name} failed {failure.in_a_row} times in a row"
    else:
        times = "" if failure.attempts == 1 else f" {at_least}{failure.attempts} times"
        what = f"{task} {group.name} failed{times}"
    node = context.nodes.get(failure.node_id or "")
    where = f" on {node.hostname}" if node and failure.kind == "host_memory" else ""
    gist = f"{what}{where}: {shortened(failure.error)}"
    # One name may have several errors, and each is a problem of its own.
    is_first = failure is min(group.failures, key=lambda each: each.first_time or 0)
    subject = group.name if is_first else f"{group.name} ({failure.error.partition(':')[0][:40]})"
    finding = Finding("task_failing", severity, subject, f"{job}: {gist}", failure.first_time)
    return finding._replace(jobs=labels([group.job]), gist=gist)
