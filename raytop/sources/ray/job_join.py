"""Joins the jobs with what each one holds."""

from collections import Counter, defaultdict
from operator import itemgetter
from typing import Any, DefaultDict, Dict, List, Optional, Sequence, Tuple

from raytop.model import DEAD, Job, Node, PlacementGroup, Sources
from raytop.polling.poller import NOTHING, State
from raytop.sources.ray.actor_join import Joined
from raytop.sources.ray.actors import PENDING, Actors
from raytop.sources.ray.job_names import JobNames, script_names
from raytop.sources.ray.jobs import Followed, JobList, newer
from raytop.sources.ray.owners import Holder

_SHOWN_LINES = 12
Counts = Dict[str, Optional[int]]


class JobTable:
    """Every job, joined again only when one has changed: most of them ended long ago."""

    def __init__(self) -> None:
        self.names = JobNames({})
        self._read: Tuple[object, ...] = ()
        self._shown: Dict[str, Tuple[Job, Job, Tuple[Any, ...]]] = {}  # as read, as shown, place
        self._active: List[Job] = []
        self._ended: List[Job] = []
        self._counted_for: Tuple[object, ...] = ()
        self._counted: List[Job] = []
        self._counts: Dict[int, Tuple[Job, object, Job]] = {}  # by id(): before, counts, after
        self._places: Dict[Optional[str], int] = {}

    def update(self, state: State, skew_s: float) -> None:
        listing: JobList = state.get(Sources.JOBS, NOTHING).value or JobList()
        followed: Followed = state.get(Sources.ACTIVE_JOBS, NOTHING).value or Followed()
        read = (listing.by_label, followed.jobs, followed.submissions, skew_s)
        if read == self._read:
            return
        by_label = dict(listing.by_label)
        for label, job in followed.jobs.items():
            by_label[label] = newer(by_label.get(label), job)
        names = script_names(list(by_label.values()))
        earlier = self._shown if self._read[-1:] == (skew_s,) else {}
        self._shown = {}
        for label, job in by_label.items():
            kept = earlier.get(label)
            if not kept or kept[0] is not job or kept[1].name != names.get(label):
                shown = _as_shown(job, names.get(label), skew_s)
                kept = (job, shown, _place(shown))
            self._shown[label] = kept
        # A submission's own id goes last, so that its supervisor is filed under it.
        own = {job.id: label for label, job in by_label.items() if job.id}
        more = {
            key: label for key, label in followed.submissions.items() if label and key not in own
        }
        self.names = JobNames({**more, **own})
        self._read, self._counted_for = read, ()
        jobs = [kept[1] for kept in sorted(self._shown.values(), key=itemgetter(2))]
        self._active = [job for job in jobs if job.active]
        self._ended = [job for job in jobs if not job.active]

    def joined(
        self,
        state: State,
        nodes: Sequence[Node],
        held: Optional[Dict[Optional[str], float]],
        actors: Joined,
    ) -> List[Job]:
        """`nodes` are the live ones. `held` is None when the GPUs that jobs hold are not known."""
        live: Optional[Actors] = state.get(Sources.ACTORS, NOTHING).value
        others: Optional[Actors] = state.get(Sources.OTHER_ACTORS, NOTHING).value
        utils = _utilization(nodes)
        members: DefaultDict[Optional[str], Counts] = defaultdict(dict)
        for (label, status), count in Counter((a.job, a.state) for a in actors.living).items():
            members[label][status or "UNKNOWN"] = count

        def counted(job: Job, living: Counts, gpus: Optional[float], util: Optional[float]) -> Job:
            counts: Counts = dict(living) if others else {PENDING: None, DEAD: None, **living}
            if others and others.unlisted and not job.active:
                counts[DEAD] = None  # Ray's limit may have left some out
            elif job.label in actors.dead_by_job:
                counts[DEAD] = actors.dead_by_job[job.label]
            return job._replace(
                gpus_held=gpus, gpu_util_percent=util, actor_counts=counts if live else None
            )

        def in_full(job: Job) -> Job:
            gpus = None if held is None else round(held.get(job.label, 0), 3)
            return counted(job, members.get(job.label, {}), gpus, utils.get(job.label))

        counted_for = (actors.dead_by_job, held is None, not live, others and others.unlisted > 0)
        if counted_for != self._counted_for:
            earlier, self._counts, self._places = self._counts, {}, {}
            for at, job in enumerate(self._ended):
                label, kept = job.label, earlier.get(id(job))
                known = (actors.dead_by_job.get(label), counted_for[1:])
                if not kept or kept[1] != known:
                    kept = (job, known, counted(job, {}, None if held is None else 0, None))
                self._counts[id(job)], self._places[label] = kept, at
            self._counted = [kept[2] for kept in self._counts.values()]
            self._counted_for = counted_for
        # Detached actors outlive their job.
        ended = list(self._counted)
        lasting = [self._places[key] for key in {*members, *(held or ())} if key in self._places]
        for at in lasting:
            ended[at] = in_full(self._ended[at])
        if any(ended[at].gpus_held for at in lasting):
            ended.sort(key=lambda job: -(job.gpus_held or 0))
        return sorted(map(in_full, self._active), key=_place) + ended


def _as_shown(job: Job, name: Optional[str], skew_s: float) -> Job:
    return job._replace(
        start_time=job.start_time and job.start_time - skew_s,
        end_time=job.end_time and job.end_time - skew_s,
        message=job.message[-_SHOWN_LINES:],
        name=name,
    )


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


def _place(job: Job) -> Tuple[Any, ...]:
    latest = job.end_time or job.start_time or 0
    return (job.status != "RUNNING", -(job.gpus_held or 0), -latest, job.label)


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
