"""Work that is not getting on: idle, hung, or waiting for a straggler."""

from typing import Dict, Iterator, List, Optional, Tuple

from raytop import units
from raytop.findings.scene import (
    IDLE_PERCENT,
    Place,
    Scene,
    Team,
    about_gpus,
    labels,
    median,
    plural,
    shortened,
)
from raytop.model import GIB, INFO, WARNING, Finding, Rank, gpu_id

IDLE_S = 600.0
LOADING_BYTES = GIB // 4  # a GPU's memory moves by more while a model loads
EMPTY_BYTES = 2 * GIB
START_UP_S = 1800.0

BUSY_PERCENT = 50.0
FEWEST_PEERS = 3
STRAGGLING_S = 60.0
WAITING_POINTS = 25.0
RANK_FRESH_S = 60.0  # Ray exports Train's series every 10 s, and only after a report()

SPINNING_PERCENT = 95.0
HANG_S = 180.0
HANG_POWER_SHARE = 0.5
FLAT_SHARE = 0.1
_SMOOTHING_S = 30.0


def gpu_idle(scene: Scene) -> Iterator[Finding]:
    """Every GPU of a job under 5% for ten minutes, while their memory stands still.

    Info while they are still empty in the job's first half hour: it may be fetching its model.
    """
    for label, teams in _by_job(scene).items():
        job, key = scene.jobs.get(label), ("idle", label)
        if job is None or not job.active:
            continue
        if any((gpu.util_percent or 0) >= IDLE_PERCENT for team in teams for _, gpu in team.places):
            scene.memory.keep(("worked", label), True)
            continue
        worked = scene.memory.recall(("worked", label), False)
        scene.memory.keep(("worked", label), worked)
        places = [place for team in teams for place in team.places]
        if _partly_unseen(teams) or len(places) < (job.gpus_held or 0) - 0.01:
            scene.memory.pause(key)
            continue
        held_bytes = sum(gpu.mem_used_bytes or 0 for _, gpu in places) / len(places)
        streak = scene.memory.streak(key, IDLE_S, level=held_bytes, drift=LOADING_BYTES)
        if streak.proven:
            young = job.start_time is not None and scene.now - job.start_time < START_UP_S
            starting = young and not worked and held_bytes < EMPTY_BYTES
            message = f"job {label} has left its {plural(len(places), 'GPU')} idle"
            message += f" for {units.duration(streak.held_s)}"
            message += "; it may still be starting" if starting else ""
            severity, since = INFO if starting else WARNING, scene.began(streak)
            yield Finding("gpu_idle", severity, label, message, since, (label,), gpus=_ids(places))


def hang_suspected(scene: Scene) -> Iterator[Finding]:
    """For three minutes a job's GPUs are at 95% or idle, and those at 95% draw a flat power
    (within 10%) that is under half of their own earlier draw: a collective that waits forever.
    """
    draws = {id(team): _draw(scene, team) for team in scene.teams}
    launches = {team.name: [team] for team in scene.teams if not team.jobs}
    for name, teams in {**launches, **_by_job(scene)}.items():
        key = ("hang", name)
        spinning = [draw for draw in (draws[id(team)] for team in teams) if draw]
        if not spinning or any(team.unseen for team in teams):
            if _partly_unseen(teams):
                scene.memory.pause(key)
            continue
        if any(watts >= HANG_POWER_SHARE * earlier for watts, earlier in spinning):
            continue
        places = [place for team in teams for place in team.places]
        if not all(_spins(place) or _rests(place) for place in places):
            continue
        watts, earlier = spinning[0]
        streak = scene.memory.streak(key, HANG_S, level=watts, drift=FLAT_SHARE * watts)
        if streak.proven:
            jobs = () if name in launches else (name,)
            subject = name if jobs else shortened(name, 40)
            busy = plural(sum(map(_spins, places)), "GPU")
            message = f"{'job ' * len(jobs)}{subject} may hang: {busy} near 100%"
            message += f" at a flat {watts:.0f} W, down from {earlier:.0f} W"
            since = scene.began(streak)
            yield Finding(
                "hang_suspected", WARNING, subject, message, since, jobs, None, _ids(places)
            )


def gpu_outlier(scene: Scene) -> Iterator[Finding]:
    """Up to a quarter of a class's GPUs under half the median, while three or more peers work.

    Info for the first minute. A GPU that has given up its memory is asleep, not slow.
    """
    for team in scene.teams:
        utils = [gpu.util_percent for _, gpu in team.places if gpu.util_percent is not None]
        typical = median(utils) if len(utils) > FEWEST_PEERS else 0.0
        if typical < BUSY_PERCENT:
            # Between two steps, or in another phase: nothing is learnt about a straggler.
            note = ("outliers", team.jobs, team.name)
            suspects = scene.memory.recall(note, ())
            scene.memory.keep(note, [key for key in suspects if scene.memory.pause(key)])
            continue
        if min(utils) >= typical / 2:
            continue
        low = [place for place in team.places if _is_under(place, typical / 2)]
        if len(low) > len(utils) // 4:
            continue
        awake_bytes = median(gpu.mem_used_bytes or 0 for _, gpu in team.places) / 4
        low = [each for each in low if not _rests(each) or not _holds_under(each, awake_bytes)]
        yield from _outliers(scene, team, low, typical)


def slow_rank(scene: Scene) -> Iterator[Finding]:
    """The rank that waits least: under half of the others' median, and 25 points less.

    Info for the first minute. Time spent uploading a checkpoint is not waiting.
    """
    for run in scene.cluster.train_runs:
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
        streak = scene.memory.pause(key) if is_old else scene.memory.streak(key, STRAGGLING_S)
        proven = streak is not None and streak.proven and not slowest.lifetime
        name = run.name or run.job or "a Train run"
        where = f" ({slowest.gpus[0]})" if slowest.gpus else ""
        who = "the other waits" if len(others) == 1 else "the others wait"
        message = f"{name} rank {units.whole(slowest.rank)}{where} is slow: "
        message += f"{who} for it {typical:.0f}% of the time"
        message += f" (last seen {units.duration(age_s)} ago)" if is_old else ""
        finding = Finding("slow_rank", WARNING if proven else INFO, name, message)
        yield finding._replace(jobs=labels([run.job]), gpus=slowest.gpus, actor_id=slowest.actor_id)


def _outliers(scene: Scene, team: Team, low: List[Place], typical: float) -> Iterator[Finding]:
    """One line for each node, and a proven straggler apart from a passing dip."""
    keys = [("outlier", node.id, gpu.label) for node, gpu in low]
    scene.memory.keep(("outliers", team.jobs, team.name), keys)
    alike: Dict[Tuple[str, bool], List[Place]] = {}
    for key, (node, gpu) in zip(keys, low):
        proven = scene.memory.streak(key, STRAGGLING_S, node.id).proven
        alike.setdefault((node.id, proven), []).append((node, gpu))
    for (_, proven), places in alike.items():
        util = max(gpu.util_percent or 0.0 for _, gpu in places)
        peers = "/".join([*team.jobs[:1], shortened(team.name, 30)])
        text = f"at {util:.0f}% while the rest of {peers} is at {typical:.0f}%"
        yield about_gpus("gpu_outlier", WARNING if proven else INFO, places, text)


def _draw(scene: Scene, team: Team) -> Optional[Tuple[float, float]]:
    """The mean watts of a team's spinning GPUs, and the most that its busy ones have sustained."""
    key = ("draw", team.jobs, team.name)
    smoothed, highest = scene.memory.recall(key, (None, 0.0))
    busy = [gpu for _, gpu in team.places if (gpu.util_percent or 0) >= BUSY_PERCENT]
    powers = [gpu.power_watts for gpu in busy if gpu.power_watts]
    if not powers or len(powers) < len(busy):
        scene.memory.keep(key, (smoothed, highest))
        return (0.0, 0.0) if busy else None  # at work, for all that anyone can tell
    watts = sum(powers) / len(powers)
    weight = min(scene.memory.step_s / _SMOOTHING_S, 1.0)
    smoothed = watts if smoothed is None else smoothed + weight * (watts - smoothed)
    scene.memory.keep(key, (smoothed, max(highest, smoothed)))
    return watts, highest


def _by_job(scene: Scene) -> Dict[str, List[Team]]:
    jobs: Dict[str, List[Team]] = {}
    for team in scene.teams:
        for label in team.jobs:
            jobs.setdefault(label, []).append(team)
    return jobs


def _partly_unseen(teams: List[Team]) -> bool:
    return any(
        team.unseen or any(gpu.util_percent is None for _, gpu in team.places) for team in teams
    )


def _spins(place: Place) -> bool:
    return (place[1].util_percent or 0) >= SPINNING_PERCENT


def _rests(place: Place) -> bool:
    return _is_under(place, IDLE_PERCENT)


def _is_under(place: Place, percent: float) -> bool:
    util = place[1].util_percent
    return util is not None and util < percent


def _holds_under(place: Place, size_bytes: float) -> bool:
    held = place[1].mem_used_bytes
    return held is not None and held < size_bytes


def _waits(rank: Rank) -> Optional[float]:
    if rank.sync_percent is not None or rank.blocked_percent is None:
        return rank.sync_percent
    return rank.blocked_percent - (rank.transfer_percent or 0.0)


def _ids(places: List[Place]) -> Tuple[str, ...]:
    return tuple(gpu_id(*place) for place in places)


RULES = (gpu_idle, hang_suspected, gpu_outlier, slow_rank)
