"""Joins the jobs with what each one holds."""

from collections import Counter, defaultdict
from typing import DefaultDict, Dict, List, NamedTuple, Optional, Sequence

from raytop.model import DEAD, Job, Node, PlacementGroup
from raytop.sources.ray.actor_details import Joined
from raytop.sources.ray.actors import ACTORS, OTHER_ACTORS, PENDING
from raytop.sources.ray.jobs import Jobs, all_jobs
from raytop.sources.ray.owners import Holder
from raytop.sources.ray.route import JoinContext

_SHOWN_LINES = 12
Counts = Dict[str, Optional[int]]


class _Counting(NamedTuple):
    """What is known of each job's actors."""

    dead_by_job: Dict[Optional[str], int]
    has_live: bool
    has_others: bool
    some_dead_unlisted: bool  # Ray's limit left them out

    def of(self, job: Job, living: Counts) -> Optional[Counts]:
        counts: Counts = dict(living) if self.has_others else {PENDING: None, DEAD: None, **living}
        if self.some_dead_unlisted and not job.active:
            counts[DEAD] = None
        elif job.label in self.dead_by_job:
            counts[DEAD] = self.dead_by_job[job.label]
        return counts if self.has_live else None


def join_jobs(
    context: JoinContext,
    nodes: Sequence[Node],
    held: Optional[Dict[Optional[str], float]],
    actors: Joined,
) -> List[Job]:
    """`nodes` are the live ones. `held` is None when the GPUs that jobs hold are not known."""
    live, others = context.value(ACTORS), context.value(OTHER_ACTORS)
    counting = _Counting(
        actors.dead_by_job, bool(live), bool(others), bool(others and others.unlisted)
    )
    jobs = context.cached(
        _without_holdings, all_jobs(context), context.skew_s, counting, held is not None
    )
    utils = _utilization(nodes)
    members: DefaultDict[Optional[str], Counts] = defaultdict(dict)
    for (label, status), count in Counter((a.job, a.state) for a in actors.living).items():
        members[label][status or "UNKNOWN"] = count
    holding = {  # detached actors outlive their job
        label: jobs[label]._replace(
            gpus_held=None if held is None else round(held.get(label, 0), 3),
            gpu_util_percent=utils.get(label),
            actor_counts=counting.of(jobs[label], members[label]),
        )
        for label in {*members, *(held or ())}
        if label in jobs
    }
    return sorted(
        {**jobs, **holding}.values(),
        key=lambda job: (not job.active, job.status == "PENDING", -(job.gpus_held or 0)),
    )


def _without_holdings(
    jobs: Jobs, skew_s: float, counting: _Counting, knows_gpus: bool
) -> Dict[Optional[str], Job]:
    """By label, the latest first."""
    ordered = sorted(
        jobs.latest_first, key=lambda job: (-(job.end_time or job.start_time or 0), job.label)
    )
    return {
        job.label: job._replace(
            start_time=job.start_time and job.start_time - skew_s,
            end_time=job.end_time and job.end_time - skew_s,
            message=job.message[-_SHOWN_LINES:],
            name=jobs.script_names.get(job.label),
            gpus_held=0 if knows_gpus else None,
            actor_counts=counting.of(job, {}),
        )
        for job in ordered
    }


def _utilization(nodes: Sequence[Node]) -> Dict[Optional[str], float]:
    utils: DefaultDict[Optional[str], List[float]] = defaultdict(list)
    for node in nodes:
        if not node.fresh:
            continue
        for gpu in node.gpus:
            owners, util = gpu.owners, gpu.util_percent
            if util is None:
                continue
            if len(owners) == 1:
                utils[owners[0].job].append(util)
            else:
                for label in {owner.job for owner in owners}:
                    utils[label].append(util)
    return {label: round(sum(each) / len(each), 1) for label, each in utils.items()}


def gpus_held(
    nodes: Sequence[Node], holders: Dict[str, List[Holder]], groups: Sequence[PlacementGroup]
) -> Dict[Optional[str], float]:
    """A bundle is held whether or not a worker uses it."""
    direct: DefaultDict[Optional[str], float] = defaultdict(float)
    grouped: DefaultDict[Optional[str], float] = defaultdict(float)
    bundled: DefaultDict[Optional[str], float] = defaultdict(float)
    live = {node.id for node in nodes}
    for node_id in live:
        for holder in holders.get(node_id, ()):
            tally = grouped if holder.worker.in_group else direct
            tally[holder.job] += sum(holder.worker.shares.values())
    for group in groups:
        placed = (bundle for bundle in group.bundles if bundle.node_id in live)
        bundled[group.job] += sum(bundle.resources.get("GPU", 0) for bundle in placed)
    labels = {*direct, *grouped, *bundled}
    return {label: direct[label] + max(grouped[label], bundled[label]) for label in labels}
