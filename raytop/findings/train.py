"""Ranks of a Ray Train run that hold up the others."""

from typing import Iterator, Optional

from raytop import units
from raytop.findings.context import (
    RuleContext,
    labels,
    median,
)
from raytop.findings.progress import STRAGGLING_S
from raytop.findings.rule import rule
from raytop.model import INFO, WARNING, Finding, Rank

WAITING_POINTS = 25.0
RANK_FRESH_S = 60.0  # Ray exports Train's series every 10 s, and only after a report()


@rule("slow_rank", "the other ranks of a Train run wait for one", order=210)
def slow_rank(context: RuleContext) -> Iterator[Finding]:
    """The rank that waits least: under half of the others' median, and 25 points less.

    Info for the first minute. Time spent uploading a checkpoint is not waiting.
    """
    for run in context.cluster.train_runs:
        ranks = [rank for rank in run.ranks if _waits(rank) is not None] if run.active else []
        if len(ranks) < 2:
            continue
        slowest, *others = sorted(ranks, key=lambda rank: _waits(rank) or 0.0)
        own, typical = _waits(slowest) or 0.0, median(_waits(rank) or 0.0 for rank in others)
        if typical - own < WAITING_POINTS or own > typical / 2:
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
