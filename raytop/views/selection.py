"""What --job, --ignore, --filter and --sort leave of a Cluster."""

import argparse
from typing import Any, Dict, List, Optional, Sequence, Tuple

from raytop import findings
from raytop.errors import UsageError
from raytop.history import History
from raytop.model import Cluster
from raytop.views import catalog
from raytop.views.view import View
from raytop.widgets import table
from raytop.widgets.context import Context, Query
from raytop.widgets.graphics import Glyphs


def make_query(view_name: str, wanted: str, sort: Optional[str]) -> Query:
    view = catalog.view(view_name)
    fault = table.filter_fault(wanted, view.filtered_tables)
    if fault:
        raise UsageError(f"--filter: {fault}")
    if not sort:
        return Query(wanted)
    name = sort.lstrip("-")
    column = next(filter(None, (each.column(name) for each in view.tables)), None)
    if column is None:
        known = table.column_names(view.tables)
        raise UsageError(f"--sort: the {view.name} view has no column '{name}'. It has {known}")
    return Query(wanted, column.id, sort.startswith("-"))


def rows(view: View, context: Context, query: Query) -> Sequence[Any]:
    return (view.rows or view.table.select)(context, query)


def job_label(cluster: Cluster, wanted: str) -> Optional[str]:
    """The label of the job with this id, or else of the one that is shown under this name."""
    by_id = (job.label for job in cluster.jobs if wanted in (job.submission_id, job.id))
    by_title = (job.label for job in cluster.jobs if wanted == job.title)
    by_start = [job.label for job in cluster.jobs if job.label.startswith(wanted)]
    is_shortened = wanted.startswith("raysubmit_") and len(by_start) == 1
    return next(by_id, None) or next(by_title, None) or (by_start[0] if is_shortened else None)


def wanted_label(cluster: Cluster, wanted: Optional[str]) -> Optional[str]:
    """The label that --job or --why narrows to. None for the Slurm job around Ray's jobs."""
    if not wanted:
        return None
    held = cluster.slurm
    is_slurms = held and wanted in (held.name, held.job_id, held.job_id.partition("_")[0])
    return job_label(cluster, wanted) or (None if is_slurms else wanted)


def narrowed(cluster: Cluster, job: Optional[str], ignore: Sequence[str]) -> Cluster:
    if job is None:
        return cluster._replace(findings=findings.select(cluster, ignore)) if ignore else cluster
    label = job_label(cluster, job) or job
    lists: Dict[str, Any] = {
        view.field: tuple(each for each in getattr(cluster, view.field) if view.of_job(each, label))
        for view in catalog.views()
        if view.field and view.of_job
    }
    cluster = cluster._replace(findings=findings.select(cluster, ignore, label))._replace(**lists)
    groups = tuple(each for each in cluster.placement_groups if each.job == label)
    used = {each.node_id for each in cluster.actors} | {each.node_id for each in cluster.findings}
    used.update(each.driver_node_id for each in cluster.jobs)
    used.update(bundle.node_id for group in groups for bundle in group.bundles)
    nodes = []
    for node in cluster.nodes:
        held = tuple(gpu for gpu in node.gpus if any(owner.job == label for owner in gpu.owners))
        if held or node.id in used:
            nodes.append(node._replace(gpus=held))
    return cluster._replace(
        nodes=tuple(nodes),
        actor_counts=cluster.jobs[0].actor_counts if cluster.jobs else None,
        placement_groups=groups,
        demands=tuple(each for each in cluster.demands if each.job == label),
    )


def make_context(
    cluster: Cluster, past: History, glyphs: Glyphs, options: argparse.Namespace, recorded: bool
) -> Context:
    label = wanted_label(cluster, options.job)
    shown = narrowed(cluster, label, options.ignore)
    return Context(shown, past, glyphs, cluster, recorded, options.since, label)


def for_json(view: View, context: Context, query: Query) -> Cluster:
    """The view's own list is filtered and sorted, and the rest is left as it is."""
    if query == Query():
        return context.cluster
    if view.as_json:
        return view.as_json(context, query)
    found = rows(view, context, query)
    changes: Dict[str, Any] = {
        view.field: _regrouped(found, view.child) if view.child else tuple(found)
    }
    return context.cluster._replace(**changes)


def _regrouped(pairs: Sequence[Any], field: str) -> Tuple[Any, ...]:
    """Turns rows of (parent, child) back into parents, in the order of each one's first row."""
    parents: Dict[int, Any] = {}
    children: Dict[int, List[Any]] = {}
    for parent, child in pairs:
        parents.setdefault(id(parent), parent)
        kept = children.setdefault(id(parent), [])
        if getattr(parent, field):  # a parent with no children may still have a row
            kept.append(child)
    return tuple(
        parent._replace(**{field: tuple(children[key])}) for key, parent in parents.items()
    )
