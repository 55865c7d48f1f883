"""What raytop cannot see, and since when."""

from typing import Iterator, List, Optional

from raytop import units
from raytop.findings.context import RuleContext, listed, shortened
from raytop.findings.rule import rule
from raytop.model import ALIVE, INFO, STALE_S, UNREACHABLE, WARNING, Finding, Node, Source, Sources

MOST_NODES_APART = 8


@rule("source_stale", "raytop cannot see something", order=50)
def source_stale(context: RuleContext) -> Iterator[Finding]:
    yield from _failing_sources(context)
    yield from _stale_nodes(context)
    yield from _unread_gpus(context)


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
    names = [
        node.hostname
        for node in context.cluster.nodes
        if node.fresh
        and node.gpus
        and all(gpu.util_percent is None and gpu.mem_used_bytes is None for gpu in node.gpus)
        and not any(gpu.lost for gpu in node.gpus)
    ]
    if names:
        message = f"no GPU readings from {listed(names, 2)}, so their GPUs cannot be judged"
        yield Finding("source_stale", INFO, "GPU readings", message)


def _failure(context: RuleContext, sources: List[Source]) -> Finding:
    first = max(sources, key=lambda source: source.failing_s is not None)
    serious = [source for source in sources if _is_serious(context, source)]
    subject = first.name if len(sources) == 1 else "dashboard"
    what = listed([source.name for source in sources], 2)
    if any(source.name == Sources.NODES for source in sources) and len(sources) > 2:
        what = "the dashboard"
    message = f"cannot read {what}: {first.error or 'no answer'}"
    age_s = first.failing_s if first.age_s is None else first.age_s
    return Finding(
        "source_stale", WARNING if serious else INFO, subject, message, _ago(context, age_s)
    )


def _is_serious(context: RuleContext, source: Source) -> bool:
    if source.name.startswith(Sources.MINOR):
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
        return Finding("source_stale", severity, "readings", message, since)
    message = f"{first.hostname} has sent no readings"
    message += "" if first.age_s is None else f" for {units.duration(first.age_s)}"
    message += f": {shortened(first.note)}" if first.note else ""
    return Finding("source_stale", severity, first.hostname, message, since, node_id=first.id)


def _ago(context: RuleContext, age_s: Optional[float]) -> Optional[float]:
    return None if age_s is None else round(context.now - age_s, 1)
