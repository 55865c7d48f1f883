"""The page of --why, which a job's detail also starts with."""

from typing import Iterator, List, Optional, Sequence, Tuple

from raytop import units
from raytop.diagnosis import diagnosis_of
from raytop.health.job import has_failed
from raytop.model import Cluster, Diagnosis, Job, Suspect
from raytop.widgets import line
from raytop.widgets.line import BOLD, CRIT, DIM, GOOD, PLAIN, WARN, Line

LABEL_CELLS = 9
# The worst first.
STYLES = {
    "failed": CRIT, "stalled": CRIT, "slow": WARN, "starved": WARN, "waiting": WARN,
    "unknown": BOLD, "starting": BOLD, "progressing": GOOD, "ended": BOLD,
}  # fmt: skip


def suspect_text(suspect: Suspect) -> str:
    is_anonymous = suspect.rank is None and not suspect.name
    parts = (
        suspect.name or (None if suspect.rank is None else f"rank {suspect.rank}"),
        suspect.gpu or suspect.node,
        f"pid {suspect.pid}" if suspect.pid else None,
        f"actor {suspect.actor_id[:8]}" if suspect.actor_id and is_anonymous else None,
        f"in {suspect.frame}" if suspect.frame else None,
    )
    return ", ".join(filter(None, parts)) if any(parts[:-1]) else suspect.frame or units.UNKNOWN


def rows(diagnosis: Diagnosis, cells: int) -> Iterator[Tuple[Line, Optional[str]]]:
    """Each line, with the id of the actor that it names."""
    for part in line.wrap(diagnosis.summary, cells):
        yield [(part, STYLES.get(diagnosis.state, BOLD))], None
    sections: Sequence[Tuple[str, Sequence[Tuple[str, Optional[str]]]]] = (
        ("Suspect", [(suspect_text(each), each.actor_id) for each in diagnosis.suspects]),
        ("Because", [(each, None) for each in diagnosis.evidence]),
        ("Also", [(each, None) for each in diagnosis.also]),
        ("Next", [(diagnosis.advice, None)] if diagnosis.advice else []),
    )
    for label, items in sections:
        for said, actor_id in items:
            first, *rest = line.wrap(said, cells - LABEL_CELLS - 2)
            yield [(label.ljust(LABEL_CELLS), DIM), (first, PLAIN)], actor_id
            yield from (([(" " * (LABEL_CELLS + 2) + part, PLAIN)], None) for part in rest)
            label = ""


def chosen(cluster: Cluster, label: Optional[str], since_s: float) -> List[Job]:
    """That job; without one, each that is active, or failed within `since_s`."""
    if label:
        return [job for job in cluster.jobs if job.label == label]
    if not cluster.ray:
        return list(cluster.jobs)
    return [
        job
        for job in cluster.jobs
        if job.active
        or job.status is None
        or (_went_wrong(job) and cluster.time - (job.end_time or cluster.time) <= since_s)
    ]


def _went_wrong(job: Job) -> bool:
    """Also a sweep that Ray calls SUCCEEDED though trials failed."""
    return has_failed(job) or (job.diagnosis is not None and "task_failing" in job.diagnosis.kinds)


def page(cluster: Cluster, label: Optional[str], since_s: float, cells: int) -> List[Line]:
    found = [diagnosis_of(job, cluster) for job in chosen(cluster, label, since_s)]
    order = {state: at for at, state in enumerate(STYLES)}
    lines: List[Line] = [[("DEMO", WARN)]] if cluster.demo else []
    for at, diagnosis in enumerate(sorted(found, key=lambda each: order.get(each.state, 0))):
        if at:
            lines.append([])
        lines += (drawn for drawn, _ in rows(diagnosis, cells))
    if not found:
        lines += ([(part, PLAIN)] for part in line.wrap(_nothing(cluster, since_s), cells))
    return lines


def _nothing(cluster: Cluster, since_s: float) -> str:
    if not cluster.ray:
        return "These hosts are watched without Ray, so give the job's log with --log FILE."
    older = " --why JOB explains an older one." if cluster.jobs or cluster.jobs_omitted else ""
    return f"No job is active, and none has failed in the last {units.duration(since_s)}.{older}"
