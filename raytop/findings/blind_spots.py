"""What raytop cannot see, and since when."""

from typing import Iterator, List, Optional, Tuple

from raytop import units
from raytop.findings.context import SUPERVISOR, RuleContext, labels, listed, plural, shortened
from raytop.findings.rule import rule
from raytop.model import (
    ALIVE,
    INFO,
    STALE_S,
    UNREACHABLE,
    WARNING,
    Finding,
    Gpu,
    Node,
    Source,
    Sources,
)

MOST_NODES_APART = 8  # more nodes without readings than this make one finding
# The subjects of the findings about several nodes or actors. They name the jobs that they concern.
READINGS, GPU_READINGS, CRASHES = "readings", "GPU readings", "crashes"


@rule("source_stale", "raytop cannot see something", order=50)
def source_stale(context: RuleContext) -> Iterator[Finding]:
    yield from _failing_sources(context)
    yield from _stale_nodes(context)
    yield from _unread_gpus(context)
    yield from _missing_gpus(context)
    yield from _undated_crashes(context)


def _failing_sources(context: RuleContext) -> Iterator[Finding]:
    """A source has failed for 30 s, or has never answered. Info before that, and for a minor one.

    All of the dashboard's routes make one line.
    """
    sources = [each for each in context.cluster.sources if each.name not in Sources.ON_DEMAND]
    failing = {source.name: source for source in sources if not source.ok}
    if any(node.state == UNREACHABLE for node in context.cluster.nodes):
        failing.pop(Sources.SSH, None)  # host_unreachable has it
    dashboard = [failing.pop(name) for name in Sources.DASHBOARD if name in failing]
    for group in [dashboard] + [[source] for source in failing.values()]:
        if group:
            yield _failure(context, group)
    for source in sources:
        if source.ok and source.note:
            yield Finding("source_stale", INFO, source.name, f"{source.name}: {source.note}")


def _stale_nodes(context: RuleContext) -> Iterator[Finding]:
    """A live node's readings are 30 s older than the reply that brought them.

    Info for a node that has had none, and while raytop itself lets a slow dashboard rest.
    """
    summary = next((each for each in context.cluster.sources if each.name == Sources.NODES), None)
    if len(context.fresh) == len(context.cluster.nodes) or (summary and not summary.ok):
        return
    late_s = STALE_S + ((summary.age_s if summary else None) or 0.0)
    stale = [node for node in context.cluster.nodes if node.state == ALIVE and not node.fresh]
    frozen = [node for node in stale if (node.age_s or 0.0) > late_s]
    others = [node for node in stale if (node.age_s or 0.0) <= late_s]
    for severity, nodes in ((WARNING, frozen), (INFO, others)):
        groups = [nodes] if len(nodes) > MOST_NODES_APART else [[node] for node in nodes]
        yield from (_unread(context, severity, group) for group in groups)


def _unread_gpus(context: RuleContext) -> Iterator[Finding]:
    """Info: no GPU of a node has a reading, so the GPU rules are blind."""
    nodes = [
        node
        for node in context.fresh
        if node.gpus and all(map(_is_unread, node.gpus)) and not any(gpu.lost for gpu in node.gpus)
    ]
    if nodes:
        names = listed([node.hostname for node in nodes], 2)
        message = f"no GPU readings from {names}, so their GPUs cannot be judged"
        yield Finding("source_stale", INFO, GPU_READINGS, message, jobs=_jobs_on(context, nodes))


def _missing_gpus(context: RuleContext) -> Iterator[Finding]:
    """Ray allocates more GPUs than it reads, and nothing tells whether one is lost."""
    for node in context.fresh:
        gpus = node.gpus
        if not gpus or gpus[-1].uuid or not gpus[-1].note or _is_unread(gpus[0]):
            continue
        read = sum(not _is_unread(gpu) for gpu in gpus)
        if "GPU" in node.resources and read < len(gpus) and not any(gpu.lost for gpu in gpus):
            message = (
                f"{node.hostname} lists only {read} of the {len(gpus)} GPUs that Ray allocates: "
                f"GPU {read} is lost, or --num-gpus is too high"
            )
            yield Finding("source_stale", WARNING, node.hostname, message, node_id=node.id)


def _is_unread(gpu: Gpu) -> bool:
    return gpu.util_percent is None and gpu.mem_used_bytes is None


def _undated_crashes(context: RuleContext) -> Iterator[Finding]:
    """Info: in a job older than --since, a crash without a date may be of any age."""
    actors = [actor for actor in context.undated_crashes if actor.class_name != SUPERVISOR]
    if actors:
        jobs = labels(actor.job for actor in actors)
        of_jobs = f" of {listed([context.title(job) for job in jobs], 2)}" if jobs else ""
        message = f"{plural(len(actors), 'actor')}{of_jobs} crashed, but Ray has not said when"
        yield Finding("source_stale", INFO, CRASHES, message, jobs=jobs)


def _jobs_on(context: RuleContext, nodes: List[Node]) -> Tuple[str, ...]:
    jobs = [actor.job for node in nodes for actor in context.residents.get(node.id, ())]
    return labels(jobs + [each.job for node in nodes for gpu in node.gpus for each in gpu.owners])


def _failure(context: RuleContext, sources: List[Source]) -> Finding:
    first = max(sources, key=lambda source: source.failing_s is not None)
    serious = [source for source in sources if _is_serious(context, source)]
    subject = first.name if len(sources) == 1 else "dashboard"
    what = listed([source.name for source in sources], 2)
    if any(source.name == Sources.NODES for source in sources) and len(sources) > 2:
        what = "the dashboard"
    message = f"cannot read {what}: {first.error or 'no answer'}"
    age_s = first.failing_s if first.age_s is None else first.age_s
    if _is_only_cut_or_old(first):
        message, age_s = f"{what}: {first.error}", None
    return Finding(
        "source_stale", WARNING if serious else INFO, subject, message, _ago(context, age_s)
    )


def _is_only_cut_or_old(source: Source) -> bool:
    return source.failing_s is None and source.age_s is not None


def _is_serious(context: RuleContext, source: Source) -> bool:
    if source.name.startswith(Sources.MINOR) or _is_only_cut_or_old(source):
        return False
    if source.failing_s is None and source.name != Sources.RAYTOP:
        return context.memory.known_for_s(("silent", source.name)) >= STALE_S
    return source.age_s is None or (source.failing_s or 0.0) >= STALE_S


def _unread(context: RuleContext, severity: str, nodes: List[Node]) -> Finding:
    first = nodes[0]
    since = _ago(context, first.age_s)
    if len(nodes) > 1:
        names = listed([node.hostname for node in nodes], 2)
        message = f"{len(nodes)} nodes have no fresh readings: {names}"
        return Finding("source_stale", severity, READINGS, message, since, _jobs_on(context, nodes))
    message = f"{first.hostname} has sent no readings"
    if severity == WARNING:
        message += f" for {units.duration(first.age_s)}"
    elif first.age_s is not None:
        message = f"{first.hostname} was last read {units.duration(first.age_s)} ago"
    message += f": {shortened(first.note)}" if first.note else ""
    return Finding("source_stale", severity, first.hostname, message, since, node_id=first.id)


def _ago(context: RuleContext, age_s: Optional[float]) -> Optional[float]:
    return None if age_s is None else round(context.now - age_s, 1)
