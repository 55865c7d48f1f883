"""Everything that Ray's sources say, as one Cluster."""

from collections import Counter, defaultdict
from typing import DefaultDict, Dict, List, Optional, Sequence

from raytop.assemble.actors import assemble_actors, count_states
from raytop.assemble.jobs import assemble_demands, assemble_jobs
from raytop.assemble.nodes import assemble_nodes
from raytop.assemble.owners import Holder, JobNames, find_holders, owned_gpus, reservers
from raytop.assemble.train import TrainTracker
from raytop.model import ALIVE, Cluster, Gpu, Node, PlacementGroup, Source, Usage
from raytop.poller import NOTHING, State
from raytop.sources import dashboard
from raytop.sources.dashboard_actors import Actors
from raytop.sources.dashboard_api import LIST_LIMIT, Listing, Version
from raytop.sources.dashboard_jobs import Status
from raytop.sources.dashboard_nodes import Summary
from raytop.sources.scrape import METRICS, scrape_name

_WRONG_PROCESS_MEMORY = (2, 54)


class RayAssembler:
    """A step. It remembers what Ray forgets: dead nodes' names, and Train's series."""

    def __init__(self) -> None:
        self._session: Optional[str] = None
        self._hostnames: Dict[str, str] = {}
        self._train = TrainTracker()

    def __call__(self, cluster: Cluster, state: State, now: float) -> Cluster:
        summary: Optional[Summary] = state.get(dashboard.NODES, NOTHING).value
        version: Optional[Version] = state.get(dashboard.VERSION, NOTHING).value
        live: Optional[Actors] = state.get(dashboard.ACTORS, NOTHING).value
        others: Optional[Actors] = state.get(dashboard.OTHER_ACTORS, NOTHING).value
        status: Status = state.get(dashboard.DEMANDS, NOTHING).value or Status()
        listed_jobs = state.get(dashboard.JOBS, NOTHING).value or ()
        skew_s = summary.skew_s if summary else 0.0
        session = (summary and summary.session) or (version and version.session) or self._session
        if session != self._session:
            self._session, self._train = session, TrainTracker()

        names = JobNames({job.id: job.label for job in listed_jobs if job.id})
        groups = _groups(state.get(dashboard.GROUPS, NOTHING).value, names, skew_s)
        tasks = state.get(dashboard.TASKS, NOTHING).value or {}
        # A list that could not be refreshed says nothing of the actors that it lacks.
        known = live._replace(cut=True) if live and state[dashboard.ACTORS].error else live
        holders = find_holders(summary.reports, known, tasks, names) if summary else None
        nodes = assemble_nodes(state, now, self._hostnames)
        if version and version.release == _WRONG_PROCESS_MEMORY:
            nodes = [node._replace(gpus=tuple(map(_without_sizes, node.gpus))) for node in nodes]
        nodes = _with_occupants(nodes, holders or {}, groups, live)
        self._hostnames = {n.id: n.hostname for n in nodes if n.hostname != n.id[:8]}
        actors = assemble_actors(state, now, nodes, names, skew_s)
        jobs = assemble_jobs(listed_jobs, nodes, holders, groups, actors if live else None, skew_s)
        unread = {} if others else dict.fromkeys(dashboard.OTHER_STATES)
        if live and unread:
            jobs = [
                job._replace(actor_counts={**unread, **(job.actor_counts or {})}) for job in jobs
            ]
        requests = others.requests if others else {}
        # Until the pending actors are known, their shapes would pass for tasks.
        demands = assemble_demands(jobs, actors, requests, groups, status if others else Status())
        for node in nodes:
            scraped = state.get(scrape_name(node.id), NOTHING)
            if scraped.value and scraped.time is not None:
                self._train.take(scraped.value.train, scraped.time)
        tracked = state.get(dashboard.TRAIN, NOTHING).value or ()
        all_listed = known is not None and not known.cut
        heads = (node.start_time for node in nodes if node.head and node.state == ALIVE)
        return cluster._replace(
            ray=True,
            ray_version=version.ray_version if version else None,
            session=session,
            start_time=next(heads, None),
            resources=_total_resources(nodes, status.usage),
            nodes=tuple(nodes),
            jobs=tuple(jobs),
            actor_counts={**unread, **count_states(actors)} if live else None,
            actors=tuple(actors),
            placement_groups=tuple(groups),
            demands=tuple(demands),
            train_runs=tuple(self._train.runs(actors, tracked, now, cluster.time, all_listed)),
            sources=(*cluster.sources, *_sources(state, now), *_metrics_source(state, nodes, now)),
        )


def _groups(listing: Optional[Listing], names: JobNames, skew_s: float) -> List[PlacementGroup]:
    return [
        group._replace(
            job=names.label(group.job_id), start_time=group.start_time and group.start_time - skew_s
        )
        for group in (listing.rows if listing else ())
    ]


def _without_sizes(gpu: Gpu) -> Gpu:
    processes = gpu.processes and tuple(each._replace(mem_bytes=None) for each in gpu.processes)
    return gpu._replace(processes=processes)


def _with_occupants(
    nodes: List[Node],
    holders: Dict[str, List[Holder]],
    groups: Sequence[PlacementGroup],
    live: Optional[Actors],
) -> List[Node]:
    reserving = reservers(groups)
    counts = Counter(actor.node_id for actor in live.by_id.values()) if live else None
    return [
        node._replace(
            gpus=owned_gpus(node, holders.get(node.id, ()), reserving.get(node.id, [])),
            actor_count=None if counts is None else counts[node.id],
        )
        if node.state == ALIVE
        else node
        for node in nodes
    ]


def _total_resources(nodes: Sequence[Node], reported: Dict[str, Usage]) -> Dict[str, Usage]:
    """A sum is known only if every node's part is; else Ray's own, older total stands in."""
    parts: DefaultDict[str, List[Usage]] = defaultdict(list)
    for node in nodes:
        for name, usage in node.resources.items() if node.state == ALIVE else ():
            if not name.startswith(("node:", "accelerator_type:")):
                parts[name].append(usage)
    totals = {}
    for name in sorted(parts):
        used = [usage.used for usage in parts[name] if usage.used is not None]
        whole = len(used) == len(parts[name])
        totals[name] = Usage(
            round(sum(used), 4) if whole else reported.get(name, Usage()).used,
            sum(usage.total or 0 for usage in parts[name]),
        )
    return totals


def _sources(state: State, now: float) -> List[Source]:
    sources = []
    for name in dashboard.SOURCES:
        if name in state:
            value, note = state[name].value, None
            if isinstance(value, (Actors, Listing)) and value.cut:
                note = f"Ray cut this list at {LIST_LIMIT:,}; counts are lower bounds"
            elif isinstance(value, Summary) and value.skipped:
                note = f"{value.skipped} of its records could not be read"
            sources.append(state[name].source(name, now, note))
    return sources


def _metrics_source(state: State, nodes: Sequence[Node], now: float) -> List[Source]:
    """All the scrapes as one source."""
    if METRICS not in state:
        return []
    names = (scrape_name(node.id) for node in nodes if node.state == ALIVE)
    tried = [state[name].source(METRICS, now) for name in names if name in state]
    good = [each.age_s or 0.0 for each in tried if each.ok]
    failed = [each for each in tried if not each.ok]
    scrapes = (state.get(scrape_name(node.id), NOTHING).value for node in nodes)
    bad_lines = sum(scrape.bad_lines for scrape in scrapes if scrape)
    note = state[METRICS].value or (f"{bad_lines} bad lines skipped" if bad_lines else None)
    age_s = max(good, default=None)
    if not failed:
        return [Source(METRICS, True, age_s, None, note)]
    worst = max(failed, key=lambda each: each.failing_s or 0)
    error = f"{len(failed)} of {len(tried)} ports tried gave nothing ({worst.error})"
    if not state[dashboard.NODES].error:
        error += "; those nodes' readings come from the dashboard"
    return [Source(METRICS, False, age_s, error, note, worst.failing_s)]
