"""Ranks that hold up the others."""

from collections import Counter
from typing import Iterator, Optional, Sequence

from raytop import units
from raytop.findings import peers
from raytop.findings.context import PeerGroup, RuleContext, labels, median
from raytop.findings.peers import Sample
from raytop.findings.progress import STRAGGLING_S
from raytop.findings.rule import rule
from raytop.findings.steps import is_late, steps_of
from raytop.model import INFO, WARNING, Finding, Job, Rank, gpu_id

WAITING_POINTS = 25.0
PROVEN_S = 30.0  # of GPU readings
RANK_FRESH_S = 60.0  # Ray exports Train's series every 10 s, and only after a report()


@rule("slow_rank", "the other ranks of a job wait for one", order=210)
def slow_rank(context: RuleContext) -> Iterator[Finding]:
    """By the GPUs' readings, or else by the time that Train's workers wait in `report`.

    Info for the first 30 s of readings, or the first minute of Train's times.
    """
    settled = set()
    for label, groups in peers.groups_by_job(context.peer_groups).items():
        job = context.jobs.get(label)
        if job is None or job.status != "RUNNING":
            continue
        progress = steps_of(job)
        if progress and is_late(progress):  # a checkpoint or a stall: there are no steps to judge
            settled.add(label)
            continue
        if not context.memory.uptime_s:
            continue  # one reading is no window
        finding = _by_gpus(context, job, groups, peers.window(context, job, groups))
        if finding:
            settled.add(label)
            yield finding
    yield from (each for each in _by_reports(context) if settled.isdisjoint(each.jobs))


def _by_gpus(
    context: RuleContext, job: Job, groups: Sequence[PeerGroup], samples: Sequence[Sample]
) -> Optional[Finding]:
    """A GPU that is odd in well over half of the readings, and that its peers have awaited."""
    step_s = job.progress.step_s if job.progress else None
    since_s = samples[-1].time_s - max(STRAGGLING_S + 2 * peers.SAMPLE_S, 3 * (step_s or 0))
    samples = [each for each in samples if each.time_s >= since_s and each.state]
    odd = Counter(name for each in samples for name in each.awaited | each.behind)
    names = frozenset(
        name
        for name, count in odd.items()
        if count >= len(samples) / 2 + 1.5 and any(name in each.awaited for each in samples)
    )
    places = [
        place
        for place in peers.places_of(groups, names)
        if _recurs(job, samples, gpu_id(*place), peers.may_be_rank_zero(place, groups, job.label))
    ]
    if not places:
        return None
    first = gpu_id(*places[0])
    proven = samples[-1].time_s - samples[0].time_s >= PROVEN_S
    verb, them = ("is", "it") if len(places) == 1 else ("are", "them")
    message = f"{job.title} {peers.named(places, job.label)} {verb} slow: the others were "
    message += f"ahead or waiting for {them} in {odd[first]} of {len(samples)} GPU readings"
    return Finding(
        "slow_rank",
        WARNING if proven else INFO,
        job.label,
        message,
        jobs=(job.label,),
        gpus=tuple(gpu_id(*place) for place in places),
        actor_id=peers.owner_of(places[0][1], job.label).actor_id,
    )


def _recurs(job: Job, samples: Sequence[Sample], name: str, may_be_rank_zero: bool) -> bool:
    """Whether the readings cover several steps. Within one, a rank may save or finish last."""
    odd = [each for each in samples if name in each.awaited or name in each.behind]
    if len({each.step for each in odd}) >= 3:
        return True
    progress = job.progress
    if progress and progress.activity:
        return False
    # With few steps in the log, only the GPU's own turns between idle and work show them.
    idle = [name in each.idle for each in samples]
    turns = sum(before != after for before, after in zip(idle, idle[1:]))
    covered_s = odd[-1].time_s - odd[0].time_s
    if progress and progress.step_s and covered_s < 2 * progress.step_s:
        return False
    if not any(idle):
        is_stepping = bool(progress and progress.step and progress.step_s)
        return is_stepping and not may_be_rank_zero and covered_s >= STRAGGLING_S
    return turns >= (4 if may_be_rank_zero else 2)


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
