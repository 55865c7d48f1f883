"""What raytop cannot see, and since when."""

from typing import Iterator, List, Optional

from raytop import units
from raytop.findings.scene import Scene, listed, shortened
from raytop.model import ALIVE, INFO, STALE_S, UNREACHABLE, WARNING, Finding, Node, Source

MOST_NODES_APART = 8

# Asked only for a view, and findings never depend on the view.
_ON_DEMAND = ("actor stats", "log", "train")
# The tunnel first: when it fails, it is why the others do.
_DASHBOARD = (
    "tunnel", "nodes", "jobs", "actors", "node list", "other actors", "placement groups",
    "restarting actors", "demands", "tasks", "actor times", "version",
)  # fmt: skip
# Without these some detail is missing, but no rule is blind.
_MINOR = ("metrics", "exporter", "slurm", "tasks", "actor times", "version")


def source_stale(scene: Scene) -> Iterator[Finding]:
    """A source has failed for 30 s, or has never answered. Info before that, and for a minor one.

    All of the dashboard's routes make one line.
    """
    sources = [each for each in scene.cluster.sources if each.name not in _ON_DEMAND]
    failing = {source.name: source for source in sources if not source.ok}
    if any(node.state == UNREACHABLE for node in scene.cluster.nodes):
        failing.pop("ssh", None)  # host_unreachable has it
    dashboard = [failing.pop(name) for name in _DASHBOARD if name in failing]
    for group in [dashboard] + [[source] for source in failing.values()]:
        if group:
            yield _failure(scene, group)
    for source in sources:
        if source.ok and source.note:
            yield Finding("source_stale", INFO, source.name, f"{source.name}: {source.note}")


def node_stale(scene: Scene) -> Iterator[Finding]:
    """source_stale too: a live node's readings are 30 s older than the reply that brought them.

    Info for a node that has had none, and while raytop itself lets a slow dashboard rest.
    """
    summary = next((each for each in scene.cluster.sources if each.name == "nodes"), None)
    if len(scene.fresh) == len(scene.cluster.nodes) or (summary and not summary.ok):
        return
    late_s = STALE_S + ((summary.age_s if summary else None) or 0.0)
    stale = [node for node in scene.cluster.nodes if node.state == ALIVE and not node.fresh]
    frozen = [node for node in stale if (node.age_s or 0.0) > late_s]
    others = [node for node in stale if (node.age_s or 0.0) <= late_s]
    for severity, nodes in ((WARNING, frozen), (INFO, others)):
        groups = [nodes] if len(nodes) > MOST_NODES_APART else [[node] for node in nodes]
        yield from (_unread(scene, severity, group) for group in groups)


def gpus_unread(scene: Scene) -> Iterator[Finding]:
    """source_stale too, as info: no GPU of a node has a reading, so the GPU rules are blind."""
    names = [
        node.hostname
        for node in scene.cluster.nodes
        if node.fresh
        and node.gpus
        and all(gpu.util_percent is None and gpu.mem_used_bytes is None for gpu in node.gpus)
        and not any(gpu.lost for gpu in node.gpus)
    ]
    if names:
        message = f"no GPU readings from {listed(names, 2)}, so their GPUs cannot be judged"
        yield Finding("source_stale", INFO, "GPU readings", message)


def _failure(scene: Scene, sources: List[Source]) -> Finding:
    first = max(sources, key=lambda source: source.failing_s is not None)
    serious = [source for source in sources if _is_serious(scene, source)]
    subject = first.name if len(sources) == 1 else "dashboard"
    what = listed([source.name for source in sources], 2)
    if any(source.name == "nodes" for source in sources) and len(sources) > 2:
        what = "the dashboard"
    message = f"cannot read {what}: {first.error or 'no answer'}"
    age_s = first.failing_s if first.age_s is None else first.age_s
    return Finding(
        "source_stale", WARNING if serious else INFO, subject, message, _ago(scene, age_s)
    )


def _is_serious(scene: Scene, source: Source) -> bool:
    if source.name.startswith(_MINOR):
        return False
    if source.failing_s is None and source.name != "raytop":
        return scene.memory.known_for_s(("silent", source.name)) >= STALE_S
    return source.age_s is None or (source.failing_s or 0.0) >= STALE_S


def _unread(scene: Scene, severity: str, nodes: List[Node]) -> Finding:
    first = nodes[0]
    since = _ago(scene, first.age_s)
    if len(nodes) > 1:
        names = listed([node.hostname for node in nodes], 2)
        message = f"{len(nodes)} nodes have no fresh readings: {names}"
        return Finding("source_stale", severity, "readings", message, since)
    message = f"{first.hostname} has sent no readings"
    message += "" if first.age_s is None else f" for {units.duration(first.age_s)}"
    message += f": {shortened(first.note)}" if first.note else ""
    return Finding("source_stale", severity, first.hostname, message, since, node_id=first.id)


def _ago(scene: Scene, age_s: Optional[float]) -> Optional[float]:
    return None if age_s is None else round(scene.now - age_s, 1)


RULES = (source_stale, node_stale, gpus_unread)
