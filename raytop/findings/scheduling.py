"""Requests that Ray has not placed: those that never fit, and those that are held up."""

from collections import Counter
from typing import Dict, Iterator, List, NamedTuple, Optional, Set, Tuple

from raytop import units
from raytop.findings.capacity import SLACK, Capacity, Selector, Wanted, has
from raytop.findings.context import RuleContext, labels, listed, plural
from raytop.findings.rule import rule
from raytop.health.gpus import IDLE_PERCENT
from raytop.model import INFO, UNMANAGED, WARNING, Bundle, Demand, Finding, Node, Sources

PATIENCE_S = 60.0  # a request that fits may wait this long before it is a warning
JOB_START_TIMEOUT_S = 900.0  # after which Ray by default gives up on a pending job


class _Need(NamedTuple):
    """Equal bundles of one request."""

    wanted: Wanted
    selector: Selector
    times: int


_Placed = Dict[Optional[str], List[Tuple[Optional[str], Bundle]]]  # by node id, with their jobs


@rule("cannot_fit", "a request fits no current node", order=110)
@rule("waiting", "a request fits, but is held up", order=120)
def unplaced(context: RuleContext) -> Iterator[Finding]:
    """cannot_fit at once, for a request too large for the nodes even if they were empty.

    Any other is `waiting`: info for a minute, then a warning if it lacks room.
    """
    demands = [each for each in context.cluster.demands if _counts(context, each)]
    if not demands:
        return
    capacity = Capacity(context.cluster.nodes)
    placed: _Placed = {}
    for group in context.cluster.placement_groups:
        for bundle in group.bundles:
            placed.setdefault(bundle.node_id, []).append((group.job, bundle))
    awaiting_groups = {each.job for each in demands if each.kind == "placement_group"}
    for demand in _merged(demands):
        if demand.in_group and demand.job in awaiting_groups:
            continue
        needs = _needs(capacity, demand)
        obstacle = None if demand.in_group else _obstacle(capacity, demand, needs)
        if obstacle:
            text = f"{_what(needs)}; {obstacle}{_unregistered(capacity, needs)}"
            # A node that is on its way may be the one that it needs.
            patient = context.cluster.launching_nodes and _waited_s(context, demand) < PATIENCE_S
            yield _finding(context, "cannot_fit", INFO if patient else WARNING, demand, text)
        else:
            yield from _waiting(context, capacity, placed, demand, needs)


def _counts(context: RuleContext, demand: Demand) -> bool:
    """Serve places its controller and spreads its replicas with resources of Ray's own."""
    names = [name for bundle in demand.bundles for name in bundle]
    is_internal = bool(names) and all(name.startswith("node:__internal") for name in names)
    return not is_internal and not context.has_ended(demand.job)


def _merged(demands: List[Demand]) -> List[Demand]:
    """One job's equal groups are one request, as a sweep's trials are. It dates from the first."""
    alike: Dict[object, Demand] = {}
    for at, demand in enumerate(demands):
        key: object = at
        if demand.kind == "placement_group" and demand.job:
            key = (
                demand.job,
                demand.strategy,
                repr((_sorted(demand.bundles), demand.label_selectors)),
            )
        first = alike.setdefault(key, demand)
        if first is not demand:
            since = min(filter(None, (first.start_time, demand.start_time)), default=None)
            amount = first.amount + demand.amount
            alike[key] = first._replace(name=demand.job or "", amount=amount, start_time=since)
    return list(alike.values())


def _sorted(bundles: Tuple[Wanted, ...]) -> List[List[Tuple[str, float]]]:
    return [sorted(bundle.items()) for bundle in bundles]


def _needs(capacity: Capacity, demand: Demand) -> List[_Need]:
    bundles = [capacity.real(bundle) for bundle in demand.bundles]
    selectors = [*demand.label_selectors, *[{}] * (len(bundles) - len(demand.label_selectors))]
    if demand.strategy == "STRICT_PACK" or not bundles:
        selector = {key: value for each in selectors for key, value in each.items()}
        return [_Need(_sum([_Need(bundle, {}, 1) for bundle in bundles]), selector, 1)]
    counts = Counter(
        (tuple(sorted(bundle.items())), tuple(sorted(selector.items())))
        for bundle, selector in zip(bundles, selectors)
    )
    return [_Need(dict(wanted), dict(pairs), times) for (wanted, pairs), times in counts.items()]


def _obstacle(capacity: Capacity, demand: Demand, needs: List[_Need]) -> Optional[str]:
    """Only what is certain: a packing that this cannot rule out counts as one that fits."""
    if not capacity.known:
        return None
    spread = demand.strategy == "STRICT_SPREAD"
    for need in needs:
        selected = capacity.selecting(need.selector)
        selector = ", ".join(f"{key}={value}" for key, value in need.selector.items())
        if not selected.nodes:
            return f"no node matches its label selector {selector}"
        obstacle = _lack(selected, need, spread)
        if obstacle:
            return f"with the label selector {selector}, {obstacle}" if selector else obstacle
    if spread and sum(need.times for need in needs) > len(capacity.nodes):
        return f"the cluster has {plural(len(capacity.nodes), 'node')}"
    for name, value in _sum(needs).items():
        if capacity.total(name) + SLACK / 2 < value:
            return f"the cluster has {units.resources({name: capacity.total(name)})}"
    return None


def _lack(capacity: Capacity, need: _Need, spread: bool) -> Optional[str]:
    room = capacity.room(need.wanted)
    if not room:
        most = {name: capacity.most(name) for name in need.wanted}
        short = {name: best for name, best in most.items() if best + SLACK / 2 < need.wanted[name]}
        absent = sorted(name for name, best in short.items() if not best)
        if absent:
            return f"no node has any {listed(absent)}"
        return f"no node has over {units.resources(short)}" if short else "no node has them all"
    places = sum(len(nodes) * (1 if spread else times) for nodes, times in room)
    if places < need.times and (spread or need.wanted):
        return f"only {plural(places, 'node')} can hold one" if spread else f"only {places} fit"
    return None


def _unregistered(capacity: Capacity, needs: List[_Need]) -> str:
    """Names the nodes whose GPUs would help, had Ray found them. A head's are often kept back."""
    most = max(need.wanted.get("GPU", 0) for need in needs)
    if not most:
        return ""
    nodes = [
        node
        for node in capacity.nodes
        if node.resources and not has(node, "GPU") and (not node.head or not capacity.total("GPU"))
    ]
    counts = {
        node.hostname: sum(gpu.allocation == UNMANAGED for gpu in node.gpus) for node in nodes
    }
    names = [name for name, count in counts.items() if count >= most]
    if not names:
        return ""
    count = sum(counts[name] for name in names)
    return f"; Ray did not register the {plural(count, 'GPU')} of {listed(names, 2)}"


def _waited_s(context: RuleContext, demand: Demand) -> float:
    key = ("waiting", demand.kind, demand.job, demand.name, repr(_sorted(demand.bundles[:1])))
    unseen = _failing(context, Sources.OTHER_ACTORS, Sources.GROUPS, Sources.DEMANDS)
    streak = context.memory.pause(key) if unseen else context.memory.streak(key, PATIENCE_S)
    if demand.start_time is not None:
        return context.now - demand.start_time
    return streak.held_s if streak else 0.0


def _waiting(
    context: RuleContext, capacity: Capacity, placed: _Placed, demand: Demand, needs: List[_Need]
) -> Iterator[Finding]:
    overdue = _waited_s(context, demand) >= PATIENCE_S
    if _is_starting(capacity, demand, needs[0]):
        # A replica past `max_replicas_per_node` waits by design.
        is_spread = any("__internal_implicit" in name for each in demand.bundles for name in each)
        if overdue and demand.kind != "task" and not is_spread:
            text = "to start, though not for lack of room on the nodes"
            yield _finding(context, "waiting", INFO, demand, text)
        return
    holders = labels(job for need in needs for job in _in_the_way(context, capacity, placed, need))
    names = [context.title(job) + (" itself" if job == demand.job else "") for job in holders]
    text = f"for {_what(needs)}" + (f", held by {listed(names)}" if names else "")
    text += _unregistered(capacity, needs)
    serious = overdue and not _is_queued(context, demand, holders)
    yield _finding(context, "waiting", WARNING if serious else INFO, demand, text)


def _is_queued(context: RuleContext, demand: Demand, holders: Tuple[str, ...]) -> bool:
    """Tasks queue behind their own job's all day, and so do a sweep's trials."""
    if demand.kind == "task":
        return not demand.job or not holders or demand.job in holders
    if demand.kind != "placement_group" or demand.job not in holders:
        return False
    wanted = _sorted(demand.bundles)
    has_its_like = any(
        group.job == demand.job
        and group.state == "CREATED"
        and _sorted(tuple(bundle.resources for bundle in group.bundles)) == wanted
        for group in context.cluster.placement_groups
    )
    # A job that needs all its groups at once does no work while it waits for the last one.
    job = context.jobs.get(demand.job or "")
    is_idle = job and job.gpu_util_percent is not None and job.gpu_util_percent < IDLE_PERCENT
    actors = context.cluster.actors
    return has_its_like and (
        not is_idle or any(a.job == demand.job and a.class_name == "ImplicitFunc" for a in actors)
    )


def _failing(context: RuleContext, *names: str) -> bool:
    return any(not source.ok and source.name in names for source in context.cluster.sources)


def _is_starting(capacity: Capacity, demand: Demand, need: _Need) -> bool:
    """Ray also calls a request pending while it builds its runtime environment."""
    if demand.kind == "placement_group":
        return False
    if demand.in_group or not need.wanted:
        return True
    return bool(capacity.selecting(need.selector).room(need.wanted, free=True))


def _in_the_way(
    context: RuleContext, capacity: Capacity, placed: _Placed, need: _Need
) -> Set[Optional[str]]:
    """The jobs that hold what it lacks, on the nodes that could take it."""
    jobs: Set[Optional[str]] = set()
    for nodes, times in capacity.selecting(need.selector).room(need.wanted):
        for node in nodes:
            for name, amount in need.wanted.items():
                if has(node, name, free=True) + SLACK / 2 < amount * min(times, need.times):
                    jobs.update(_holding(context, placed, node, name))
    return jobs


def _holding(context: RuleContext, placed: _Placed, node: Node, name: str) -> List[Optional[str]]:
    """Ray does not say which tasks hold anything but GPUs."""
    jobs = [job for job, bundle in placed.get(node.id, ()) if name in bundle.resources]
    if name == "GPU":
        jobs += [owner.job for gpu in node.gpus for owner in gpu.owners]
    actors = context.residents.get(node.id, ())
    return jobs + [actor.job for actor in actors if name in (actor.resources or ())]


def _finding(context: RuleContext, kind: str, severity: str, demand: Demand, text: str) -> Finding:
    """`text` follows `job X wants` or `job X waits`."""
    verb = "want" if kind == "cannot_fit" else "wait"
    launching = context.cluster.launching_nodes
    if launching:
        types = listed(sorted(launching), 2)
        text += f"; {plural(sum(launching.values()), 'node')} launching ({types})"
    if demand.kind == "job" and demand.start_time is not None:
        left_s = demand.start_time + JOB_START_TIMEOUT_S - context.now
        text += f"; Ray gives up in {units.duration(left_s)}" if left_s > 0 else ""
    jobs = labels([demand.job or (demand.name if demand.kind == "job" else None)])
    message = f"{_who(context, demand, verb)} {text}"
    gist = f"it {verb}s {text}" if demand.kind == "job" else None
    return Finding(kind, severity, demand.name, message, demand.start_time, jobs, gist=gist)


def _who(context: RuleContext, demand: Demand, verb: str) -> str:
    noun = "group" if demand.kind == "placement_group" else demand.kind
    job = context.title(demand.job) if demand.job and noun != "job" else None
    name = f"{job}/{demand.name}" if job else demand.name
    unnamed = demand.name == f"{noun}s"  # Ray's status does not name the tasks that wait
    of_job = f" of {job}" if job else ""
    if demand.amount == 1:
        return f"a task{of_job} {verb}s" if unnamed else f"{noun} {name} {verb}s"
    what = f"{noun}s{of_job}" if unnamed or (noun == "group" and job) else f"{name} {noun}s"
    return f"{demand.amount} {what} {'each ' if verb == 'want' else ''}{verb}"


def _what(needs: List[_Need]) -> str:
    count = sum(need.times for need in needs)
    if any(need.wanted != needs[0].wanted for need in needs):
        return f"{units.resources(_sum(needs))} in {count} bundles"
    each = units.resources(needs[0].wanted) or "a node"
    return each if count == 1 else f"{count} x {each}"


def _sum(needs: List[_Need]) -> Wanted:
    total: Wanted = {}
    for need in needs:
        for name, value in need.wanted.items():
            total[name] = total.get(name, 0.0) + value * need.times
    return total
