"""Ranks that hold up the others."""

from typing import Iterator, Optional

from raytop import units
from raytop.findings.context import RuleContext, labels, named_gpus
from raytop.findings.rule import rule
from raytop.health import gpus
from raytop.health.gpus import STRAGGLING_S, Straggler, median
from raytop.health.job import STALLED
from raytop.model import INFO, WARNING, Finding, Rank

WAITING_POINTS = 25.0  # by which a slow rank waits less in Train's report() than the others do
PROVEN_S = 30.0  # of GPU readings make a slow rank a warning
RANK_FRESH_S = 60.0  # after a rank's last report(), Train's times for it are too old


@rule("slow_rank", "the other ranks of a job wait for one", order=210)
def slow_rank(context: RuleContext) -> Iterator[Finding]:
    """By the GPUs' readings, or else by the time that Train's workers wait in `report`.

    Info for the first 30 s of readings, or the first minute of Train's times.
    """
    settled = set()
    for label, health in context.health.items():
        if health.is_late or health.state == STALLED:  # there are no steps to judge
            settled.add(label)
        elif health.straggler:
            settled.add(label)
            yield _by_gpus(context, label, health.straggler)
    yield from (each for each in _by_reports(context) if settled.isdisjoint(each.jobs))


def _by_gpus(context: RuleContext, label: str, straggler: Straggler) -> Finding:
    places = straggler.places
    verb, them = ("is", "it") if len(places) == 1 else ("are", "them")
    message = (
        f"{context.title(label)} {named_gpus(places, label)} {verb} slow: the others were ahead "
        f"or waiting for {them} in {straggler.times} of {straggler.readings} GPU readings"
    )
    severity = WARNING if straggler.covered_s >= PROVEN_S else INFO
    finding = Finding("slow_rank", severity, label, message, jobs=(label,), gpus=gpus.ids(places))
    return finding._replace(actor_id=gpus.owner_of(places[0][1], label).actor_id)


def _by_reports(context: RuleContext) -> Iterator[Finding]:
    """The rank that waits least: under half of the others' median, and 25 points less.

    Time spent uploading a checkpoint is not waiting.
    """
    for run in context.cluster.train_runs:
        ranks = [rank for rank in run.ranks if _waits(rank) is not None]
        if len(ranks) < 2 or not run.active or run.on_demand:
            continue
        slowest, *others = sorted(ranks, key=lambda rank: _waits(rank) or 0.0)
        own, typical = _waits(slowest) or 0.0, median(_waits(rank) or 0.0 for rank in others)
        if typical - own < WAITING_POINTS or own > typical / 2:
            continue
        job, health = context.jobs.get(run.job or ""), context.health.get(run.job or "")
        if slowest.rank == 0 and job and health and gpus.logs_pauses(job, health.samples):
            continue
        key = ("rank", run.id, run.name, slowest.rank)
        age_s = slowest.age_s or 0.0
        is_old = age_s > RANK_FRESH_S
        streak = context.memory.pause(key) if is_old else context.memory.streak(key, STRAGGLING_S)
        proven = streak is not None and streak.proven and not slowest.lifetime
        name = run.name or run.job or "a Train run"
        where = f" ({slowest.gpus[0]})" if slowest.gpus else ""
        who = "the other waits" if len(others) == 1 else "the others wait"
        message = f"{name} rank {units.whole(slowest.rank)}{where} is slow: "
        message += f"{who} for it {typical:.0f}% of the time"
        message += f" (last seen {units.duration(age_s)} ago)" if is_old else ""
        finding = Finding("slow_rank", WARNING if proven else INFO, name, message)
        yield finding._replace(jobs=labels([run.job]), gpus=slowest.gpus, actor_id=slowest.actor_id)


def _waits(rank: Rank) -> Optional[float]:
    if rank.sync_percent is not None or rank.blocked_percent is None:
        return rank.sync_percent
    return rank.blocked_percent - (rank.transfer_percent or 0.0)
