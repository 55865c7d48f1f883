"""Everything that Ray's sources say, as one Cluster."""

from collections import Counter, defaultdict
from typing import Any, Callable, DefaultDict, Dict, List, Optional, Sequence

from raytop.model import ALIVE, Cluster, Gpu, Node, PlacementGroup, Source, Sources, Usage
from raytop.polling.monitor import Step
from raytop.polling.poller import NOTHING, State
from raytop.sources.ray.actor_details import with_details
from raytop.sources.ray.actors import OTHER_STATES, Actors, assemble_actors, count_states
from raytop.sources.ray.api import LIST_LIMIT, Listing, Version
from raytop.sources.ray.demands import Status, assemble_demands, assemble_groups
from raytop.sources.ray.feed import ROUTES
from raytop.sources.ray.job_names import JobNames
from raytop.sources.ray.jobs import assemble_jobs
from raytop.sources.ray.metrics import scrape_name
from raytop.sources.ray.nodes import Summary, assemble_nodes
from raytop.sources.ray.owners import Holder, find_holders, owned_gpus, reservers
from raytop.sources.ray.route import Joining

_WRONG_PROCESS_MEMORY = (2, 54)
# In the order of Cluster.sources. A log says in its own place what went wrong with it.
_LISTED = tuple(dict.fromkeys((
    Sources.NODES, Sources.VERSION, Sources.NODE_LIST, Sources.JOBS, Sources.ACTORS,
    Sources.OTHER_ACTORS, Sources.ACTOR_TIMES,
    *(route.name for route in ROUTES if route.name != Sources.LOG),
)))  # fmt: skip


class RayAssembler:
    """Joins the readings. It remembers what Ray forgets, such as dead nodes' names."""

    def __init__(self) -> None:
        self._session: Optional[str] = None
        self._hostnames: Dict[str, str] = {}
        self._memory: Dict[type, Any] = {}
        self._joining: Optional[Joining] = None

    def steps(self) -> List[Step]:
        """Each join is a step of its own, so that a fault in one costs no other."""
        return [self._core, *(self._step(route.join) for route in ROUTES if route.join)]

    def _step(self, join: Callable[[Cluster, Joining], Cluster]) -> Step:
        return lambda cluster, _state, _now: (
            join(cluster, self._joining) if self._joining else cluster
        )

    def _core(self, cluster: Cluster, state: State, now: float) -> Cluster:
        self._joining = None
        summary: Optional[Summary] = state.get(Sources.NODES, NOTHING).value
        version: Optional[Version] = state.get(Sources.VERSION, NOTHING).value
        live: Optional[Actors] = state.get(Sources.ACTORS, NOTHING).value
        others: Optional[Actors] = state.get(Sources.OTHER_ACTORS, NOTHING).value
        status: Status = state.get(Sources.DEMANDS, NOTHING).value or Status()
        listed_jobs = state.get(Sources.JOBS, NOTHING).value or ()
        skew_s = summary.skew_s if summary else 0.0
        session = (summary and summary.session) or (version and version.session) or self._session
        if session != self._session:
            self._session, self._memory = session, {}

        names = JobNames({job.id: job.label for job in listed_jobs if job.id})
        joining = Joining(state, now, skew_s, names, self._memory)
        groups = assemble_groups(state.get(Sources.GROUPS, NOTHING).value, names, skew_s)
        tasks = state.get(Sources.TASKS, NOTHING).value or {}
        # A list that could not be refreshed says nothing of the actors that it lacks.
        known = live._replace(cut=True) if live and state[Sources.ACTORS].error else live
        holders = find_holders(summary.reports, known, tasks, names) if summary else None
        nodes = assemble_nodes(state, now, self._hostnames)
        if version and version.release == _WRONG_PROCESS_MEMORY:
            nodes = [node._replace(gpus=tuple(map(_without_sizes, node.gpus))) for node in nodes]
        nodes = _with_occupants(nodes, holders or {}, groups, live)
        self._hostnames = {n.id: n.hostname for n in nodes if n.hostname != n.id[:8]}
        actors = with_details(assemble_actors(joining, nodes), joining)
        jobs = assemble_jobs(listed_jobs, nodes, holders, groups, actors if live else None, skew_s)
        unread = {} if others else dict.fromkeys(OTHER_STATES)
        if live and unread:
            jobs = [
                job._replace(actor_counts={**unread, **(job.actor_counts or {})}) for job in jobs
            ]
        requests = others.requests if others else {}
        # Until the pending actors are known, their shapes would pass for tasks.
        demands = assemble_demands(jobs, actors, requests, groups, status if others else Status())
        self._joining = joining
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
            sources=(*cluster.sources, *_sources(state, now), *_metrics_source(state, nodes, now)),
        )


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
    for name in _LISTED:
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
    if Sources.METRICS not in state:
        return []
    names = (scrape_name(node.id) for node in nodes if node.state == ALIVE)
    tried = [state[name].source(Sources.METRICS, now) for name in names if name in state]
    good = [each.age_s or 0.0 for each in tried if each.ok]
    failed = [each for each in tried if not each.ok]
    scrapes = (state.get(scrape_name(node.id), NOTHING).value for node in nodes)
    bad_lines = sum(scrape.bad_lines for scrape in scrapes if scrape)
    note = state[Sources.METRICS].value or (f"{bad_lines} bad lines skipped" if bad_lines else None)
    age_s = max(good, default=None)
    if not failed:
        return [Source(Sources.METRICS, True, age_s, None, note)]
    worst = max(failed, key=lambda each: each.failing_s or 0)
    error = f"{len(failed)} of {len(tried)} ports tried gave nothing ({worst.error})"
    if not state[Sources.NODES].error:
        error += "; those nodes' readings come from the dashboard"
    return [Source(Sources.METRICS, False, age_s, error, note, worst.failing_s)]
