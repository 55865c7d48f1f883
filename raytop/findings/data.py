"""GPUs that wait for a stage of Ray Data."""

import math
from typing import Iterator, Optional

from raytop import units
from raytop.findings.context import RuleContext, plural
from raytop.findings.rule import rule
from raytop.health.gpus import median
from raytop.model import INFO, WARNING, Dataset, Finding, Operator

STARVED_S = 30.0  # of waiting for data make it a warning
FIRST_ROWS_S = 300.0  # are allowed for a pipeline's first rows
BUSY_PERCENT = 50.0  # a GPU stage that works less than this is waiting
BLOCKED_PERCENT = 30.0  # a trainer that waits longer than this for its batches is starved


@rule("input_starved", "GPUs wait for a slower stage of Ray Data", order=160)
def input_starved(context: RuleContext) -> Iterator[Finding]:
    """A GPU stage is mostly idle, or a trainer is blocked on its iterator. Info for 30 s."""
    for job in context.cluster.jobs:
        if not job.active:
            continue
        own = [each for each in context.cluster.datasets if each.job == job.label and each.name]
        waits = (_starved(each, context) for each in own)
        said = next(filter(None, waits), None)
        key = ("starved", job.label)
        if said:
            flows = any(each.operators and each.operators[-1].rows for each in own)
            needs_s = STARVED_S if flows else FIRST_ROWS_S
            streak = context.memory.streak(key, needs_s, level=float(flows))
            severity = WARNING if streak.proven else INFO
            message = f"{job.title}: {said}"
            finding = Finding("input_starved", severity, job.label, message, context.began(streak))
            yield finding._replace(jobs=(job.label,), gist=said)
        elif not own:  # each epoch is a new dataset, and a scrape may fall between two
            context.memory.pause(key)


def _starved(dataset: Dataset, context: RuleContext) -> Optional[str]:
    slow = next((each for each in dataset.operators if each.bottleneck), None)
    waiting = _waiting_stage(dataset, slow) if slow and not slow.uses_gpus else None
    if slow and waiting:
        facts = [plural(math.ceil(waiting.gpus), "GPU") if waiting.gpus else "on GPUs"]
        if waiting.busy_percent is not None:
            facts.append(f"busy {waiting.busy_percent:.0f}% of the time")
        said = f"{slow.name} starves {waiting.name} ({', '.join(facts)})"
        return f"{said}; the slow stage has {_load(slow)}"
    if (dataset.blocked_percent or 0) >= BLOCKED_PERCENT and _feeds_a_trainer(
        dataset, slow, context
    ):
        waits = f"its GPU workers wait for data {dataset.blocked_percent:.0f}% of the time"
        return f"{slow.name} is too slow: {waits}; the stage has {_load(slow)}" if slow else waits
    return None


def _waiting_stage(dataset: Dataset, slow: Operator) -> Optional[Operator]:
    """A GPU stage after the slow one has nothing to do; one before it may not hand its work on."""
    is_after = False
    for operator in dataset.operators:
        is_after = is_after or operator is slow
        if not operator.uses_gpus or operator.state in ("FINISHED", "FAILED"):
            continue
        running, workers = operator.running_tasks, operator.actors or 1
        if operator.busy_percent is None:
            is_idle = running is not None and running < workers
        else:
            is_idle = operator.busy_percent < BUSY_PERCENT
        # Ray adds a task's time only as it ends, so long tasks look idle while they run.
        is_loaded = (running or 0) >= workers and (operator.gpu_util_percent or 0) >= BUSY_PERCENT
        has_input = (operator.queued_blocks or 0) > 2 * workers
        has_started = bool(operator.rows) or (is_after and bool(operator.actors))
        is_held_up = has_input and (slow.queued_blocks or 0) > (slow.running_tasks or 0)
        waits = not has_input if is_after else is_held_up
        if waits and is_idle and has_started and not is_loaded:
            return operator
    return None


def _feeds_a_trainer(dataset: Dataset, slow: Optional[Operator], context: RuleContext) -> bool:
    """Whether the job's actors hold GPUs outside its datasets."""
    holders = [
        actor
        for actors in context.residents.values()
        for actor in actors
        if actor.gpus and actor.job == dataset.job
        if not (actor.class_name or "").startswith(("MapWorker", "_MapWorker"))
    ]
    if holders and slow and slow.actors:
        # A pool may work through GPU actors of its own, as a vLLM stage does. Those are busy.
        return median(actor.gpu_util_percent or 0 for actor in holders) < BUSY_PERCENT
    return bool(holders)


def _load(operator: Operator) -> str:
    facts = [plural(operator.running_tasks or 0, "task")]
    if operator.queued_blocks:
        facts.append(f"{plural(operator.queued_blocks, 'block')} queued")
    if operator.rows_per_s:
        facts.append(f"{units.count(operator.rows_per_s)} rows/s")
    return ", ".join(facts)
