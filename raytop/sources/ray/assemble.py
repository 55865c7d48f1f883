"""Everything that Ray's sources say, as one Cluster."""

from collections import Counter, defaultdict
from typing import Callable, DefaultDict, Dict, List, Optional, Sequence, cast

from raytop.model import DEAD, Cluster, Gpu, Node, PlacementGroup, Sources, Usage
from raytop.polling.monitor import LastStep, Step
from raytop.polling.poller import NOTHING, State
from raytop.sources.ray.actor_join import Joined, join_actors
from raytop.sources.ray.actors import PENDING, Actors, actor_lists
from raytop.sources.ray.api import Version
from raytop.sources.ray.demands import Status, join_demands
from raytop.sources.ray.feed import ROUTES
from raytop.sources.ray.groups import Groups, join_groups, some_are_missing
from raytop.sources.ray.health import dashboard_sources, metrics_source
from raytop.sources.ray.inventory import Inventory, without_doubles
from raytop.sources.ray.job_join import JobTable, gpus_held
from raytop.sources.ray.node_join import join_dead_nodes, join_live_nodes
from raytop.sources.ray.nodes import Summary
from raytop.sources.ray.owners import Holder, find_holders, owned_gpus
from raytop.sources.ray.past import Past
from raytop.sources.ray.reservations import find_reservations
from raytop.sources.ray.route import JoinContext

# These releases give a process's share of the memory's bandwidth as its share of the memory.
_WRONG_PROCESS_MEMORY = ((2, 53), (2, 56))
_ACTORS_BEHIND_S = 10.0


class RayAssembler:
    """Joins the readings. What it remembers lasts as long as the cluster's session."""

    def __init__(self) -> None:
        self._session: Optional[str] = None
        self._jobs = JobTable()
        self._past = Past()
        self._context = JoinContext({})
        self._joining: Optional[JoinContext] = None

    def steps(self) -> List[Step]:
        """Each join is a step of its own, so that a fault in one costs no other."""
        joins = (self._step(route.join) for route in ROUTES if route.join)
        last = cast(Step, LastStep(self._past.put_back))
        return [self._core, self._past.set_aside, *joins, last]

    def _step(self, join: Callable[[Cluster, JoinContext], Cluster]) -> Step:
        return lambda cluster, _state, _now: (
            join(cluster, self._joining) if self._joining else cluster
        )

    def _core(self, cluster: Cluster, state: State, now: float) -> Cluster:
        self._joining = None
        summary: Optional[Summary] = state.get(Sources.NODES, NOTHING).value
        version: Optional[Version] = state.get(Sources.VERSION, NOTHING).value
        others: Optional[Actors] = state.get(Sources.OTHER_ACTORS, NOTHING).value
        status: Status = state.get(Sources.DEMANDS, NOTHING).value or Status()
        skew_s = summary.skew_s if summary else 0.0
        session = (summary and summary.session) or (version and version.session) or self._session
        if session != self._session:
            self._session, self._context = session, JoinContext(state)
        self._jobs.update(state, skew_s)
        context = self._context
        context.state, context.now, context.skew_s = state, now, skew_s
        context.names = self._jobs.names

        groups, holders = join_groups(context), _holders(context)
        nodes = _live_nodes(context, holders, groups)
        actors = join_actors(context, nodes)
        held = gpus_held(nodes, holders, groups) if _knows_holdings(context) else None
        jobs = self._jobs.joined(state, nodes, held, actors)
        lists = actor_lists(context.value)
        selectors = {key: each.selectors[key] for each in lists for key in each.selectors}
        # Until the pending actors are known, their shapes would pass for tasks.
        shapes = status if others else Status()
        unlisted = _unlisted_actors(context)
        self._joining = context
        return cluster._replace(
            ray=True,
            ray_version=version.ray_version if version else None,
            session=session,
            start_time=next((node.start_time for node in nodes if node.head), None),
            resources=_total_resources(nodes, status.resources.usage),
            nodes=(*nodes, *join_dead_nodes(context)),
            jobs=tuple(jobs),
            actor_counts=_actor_counts(context, actors, unlisted),
            actors=(*actors.living, *actors.dead),
            actors_omitted=unlisted,
            placement_groups=tuple(groups),
            demands=tuple(join_demands(jobs, actors.living, selectors, groups, shapes)),
            launching_nodes=status.launching,
            sources=(
                *cluster.sources,
                *dashboard_sources(state, now),
                *metrics_source(state, nodes, now),
            ),
        )


class _Holders:
    found_from: object = None
    by_node: Dict[str, List[Holder]] = {}


def _holders(context: JoinContext) -> Dict[str, List[Holder]]:
    nodes, actors = (context.state.get(name, NOTHING) for name in (Sources.NODES, Sources.ACTORS))
    if not nodes.value:
        return {}
    live: Optional[Actors] = actors.value
    # A list that is behind the summary says nothing of the actors that it lacks.
    if live and (actors.error or (nodes.time or 0) - (actors.time or 0) > _ACTORS_BEHIND_S):
        live = live._replace(cut=True)
    tasks, kept = context.value(Sources.TASKS) or {}, context.kept(_Holders)
    # Equal parts are mostly the same objects, so this comparison is quick.
    workers = [(each.node.id, each.node.state, each.workers) for each in nodes.value.reports]
    found_from = (workers, live and (live.by_id, live.cut), tasks, context.names)
    if found_from != kept.found_from:
        found = find_holders(nodes.value.reports, live, tasks, context.names)
        kept.found_from, kept.by_node = found_from, found
    return kept.by_node


def _live_nodes(
    context: JoinContext, holders: Dict[str, List[Holder]], groups: Sequence[PlacementGroup]
) -> List[Node]:
    """Those with GPUs first."""
    live: Optional[Actors] = context.value(Sources.ACTORS)
    version: Optional[Version] = context.value(Sources.VERSION)
    nodes = context.kept(Inventory).with_unread_gpus(join_live_nodes(context))
    if version and _WRONG_PROCESS_MEMORY[0] <= version.release <= _WRONG_PROCESS_MEMORY[1]:
        nodes = [node._replace(gpus=tuple(map(_without_sizes, node.gpus))) for node in nodes]
    reservations = find_reservations(groups, live, context.names)
    counts = Counter([actor.node_id for actor in live.by_id.values()]) if live else None
    nodes = [
        node._replace(
            gpus=owned_gpus(node, holders.get(node.id, ()), reservations.get(node.id, ())),
            actor_count=None if counts is None else counts[node.id],
        )
        for node in nodes
    ]
    return sorted(without_doubles(nodes), key=lambda node: not node.gpus)


def _without_sizes(gpu: Gpu) -> Gpu:
    processes = gpu.processes and tuple(each._replace(mem_bytes=None) for each in gpu.processes)
    return gpu._replace(processes=processes)


def _knows_holdings(context: JoinContext) -> bool:
    """A job holds its workers' GPUs and its groups'."""
    summary: Optional[Summary] = context.value(Sources.NODES)
    groups: Optional[Groups] = context.value(Sources.GROUPS)
    if not summary:
        return False
    if groups and not some_are_missing(groups, context.value(Sources.DEMANDS)):
        return True
    return bool(summary.resources) and "GPU" not in dict(summary.reserved)


def _unlisted_actors(context: JoinContext) -> int:
    """The dead ones that Ray's limit left out."""
    others: Optional[Actors] = context.value(Sources.OTHER_ACTORS)
    rare: Optional[Actors] = context.value(Sources.RARE_ACTORS)
    return max(others.unlisted - len(rare.by_id if rare else ()), 0) if others else 0


def _actor_counts(
    context: JoinContext, actors: Joined, unlisted: int
) -> Optional[Dict[str, Optional[int]]]:
    if not context.value(Sources.ACTORS):
        return None
    counts: Dict[str, Optional[int]] = {}
    if not context.value(Sources.OTHER_ACTORS):
        counts = {DEAD: None, PENDING: None}
    elif actors.dead or unlisted:
        counts = {DEAD: len(actors.dead) + unlisted}
    return {**counts, **Counter([actor.state or "UNKNOWN" for actor in actors.living])}


def _total_resources(nodes: Sequence[Node], reported: Dict[str, Usage]) -> Dict[str, Usage]:
    """A sum is known only if every node's part is; else Ray's own, older total stands in."""
    parts: DefaultDict[str, List[Usage]] = defaultdict(list)
    for node in nodes:
        for name, usage in node.resources.items():
            if not name.startswith(("node:", "accelerator_type:")):
                parts[name].append(usage)
    totals = {}
    for name in sorted(parts):
        used = [usage.used for usage in parts[name] if usage.used is not None]
        is_known = len(used) == len(parts[name])
        totals[name] = Usage(
            round(sum(used), 4) if is_known else reported.get(name, Usage()).used,
            sum(usage.total or 0 for usage in parts[name]),
        )
    return totals
