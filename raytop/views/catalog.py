"""The views by name, and what --job, --ignore, --filter and --sort leave of a Cluster."""

from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence

from raytop import findings as rules
from raytop.errors import UsageError
from raytop.model import Cluster
from raytop.views import actors, findings, gpus, jobs, nodes, overview, rdma, train
from raytop.widgets import table
from raytop.widgets.context import Context, Query, Viewport
from raytop.widgets.panes import Pane
from raytop.widgets.table import Table


class View(NamedTuple):
    page: Callable[[Context, Query, Viewport], List[Pane]]
    table: Table  # its rows in CSV and in log lines
    others: Sequence[Table] = ()


VIEWS = {
    "overview": View(overview.page, nodes.TABLE, (gpus.TABLE, jobs.TABLE)),
    "gpus": View(gpus.page, gpus.TABLE),
    "jobs": View(jobs.page, jobs.TABLE),
    "actors": View(actors.page, actors.TABLE),
    "train": View(train.page, train.RANKS, (train.RUNS, train.NODES)),
    "rdma": View(rdma.page, rdma.TABLE),
    "findings": View(findings.page, findings.TABLE),
}


def filter_fault(view: str, wanted: str) -> Optional[str]:
    """Train's runs and nodes follow its ranks, so only those are filtered."""
    main, others = VIEWS[view].table, () if view == "train" else VIEWS[view].others
    return table.filter_fault(wanted, (main, *others))


def make_query(view: str, wanted: str, sort: Optional[str]) -> Query:
    fault = filter_fault(view, wanted)
    if fault:
        raise UsageError(f"--filter: {fault}")
    if not sort:
        return Query(wanted)
    tables = [VIEWS[view].table, *VIEWS[view].others]
    name = sort.lstrip("-")
    column = next(filter(None, (each.column(name) for each in tables)), None)
    if column is None:
        known = table.column_names(tables)
        raise UsageError(f"--sort: the {view} view has no column '{name}'. It has {known}")
    return Query(wanted, column.id, sort.startswith("-"))


def rows(view: str, context: Context, query: Query) -> Sequence[Any]:
    if view == "overview":
        return overview.selection(context, query).nodes
    if view == "findings":
        return findings.selected(context, query)
    return VIEWS[view].table.select(context, query)


def job_label(cluster: Cluster, wanted: str) -> Optional[str]:
    return next((job.label for job in cluster.jobs if wanted in (job.submission_id, job.id)), None)


def narrowed(cluster: Cluster, job: Optional[str], ignore: Sequence[str]) -> Cluster:
    if job is None:
        return cluster._replace(findings=rules.select(cluster, ignore)) if ignore else cluster
    label = job_label(cluster, job) or job
    found = rules.select(cluster, ignore, label)
    own = tuple(actor for actor in cluster.actors if actor.job == label)
    jobs_left = tuple(each for each in cluster.jobs if each.label == label)
    places = {actor.node_id for actor in own} | {finding.node_id for finding in found}
    kept = []
    for node in cluster.nodes:
        held = tuple(gpu for gpu in node.gpus if any(owner.job == label for owner in gpu.owners))
        if held or node.id in places:
            kept.append(node._replace(gpus=held))
    return cluster._replace(
        nodes=tuple(kept),
        jobs=jobs_left,
        actors=own,
        actor_counts=jobs_left[0].actor_counts if jobs_left else None,
        placement_groups=tuple(each for each in cluster.placement_groups if each.job == label),
        demands=tuple(each for each in cluster.demands if each.job == label),
        train_runs=tuple(run for run in cluster.train_runs if run.job == label),
        findings=found,
    )


def as_viewed(view: str, context: Context, query: Query) -> Cluster:
    """For JSON: the view's own list is filtered and sorted, and the rest is left whole."""
    cluster = context.cluster
    if query == Query():
        return cluster
    found = rows(view, context, query)
    if view == "overview":
        held = overview.selection(context, query).gpus
        return cluster._replace(
            nodes=tuple(n._replace(gpus=tuple(row.gpu for row in held[n.id])) for n in found),
            jobs=tuple(jobs.TABLE.select(context, query)),
        )
    if view == "train":
        return cluster._replace(train_runs=_regrouped(found, "ranks"))
    if view in ("gpus", "rdma"):
        return cluster._replace(nodes=_regrouped(found, view))
    changes: Dict[str, Any] = {view: tuple(found)}
    return cluster._replace(**changes)


def _regrouped(pairs: Sequence[Any], field: str) -> Any:
    """Rows of (parent, child) back into parents, in the order of each one's first row."""
    parents: Dict[int, Any] = {}
    children: Dict[int, List[Any]] = {}
    for parent, child in pairs:
        parents.setdefault(id(parent), parent)
        children.setdefault(id(parent), []).extend([child] if getattr(parent, field) else [])
    return tuple(
        parent._replace(**{field: tuple(children[key])}) for key, parent in parents.items()
    )


def warm_up(context: Context) -> None:
    """What the next key may need, for a worker to derive beforehand."""
    _ = context.actors, gpus.table_for(context), gpus.TABLE.all_rows(context)
    if not _is_small(context):
        overview.selection(context, Query())
        actors.TABLE.all_rows(context)


def _is_small(context: Context) -> bool:
    return len(context.gpu_rows) + len(context.cluster.actors) < 3000


def can_filter_at_once(view: str, context: Context) -> bool:
    tables = (VIEWS[view].table, *VIEWS[view].others)
    return _is_small(context) or all(context.has(("words", each.name)) for each in tables)


def gather_words(view: str, context: Context) -> None:
    for each in (VIEWS[view].table, *VIEWS[view].others):
        each.words(context)
