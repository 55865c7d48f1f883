"""The detail pages, by the kind of target: those that every view links to, and the views' own."""

from typing import Dict

from raytop.views import actor_detail, catalog, job_detail, machine_details, run_detail, train
from raytop.views.view import ActorAndJob, Detail
from raytop.widgets.context import Context


def _gpu_owner(node_id: str, label: str, context: Context) -> ActorAndJob:
    row = machine_details.find_gpu(node_id, label, context)
    owners = row.gpu.owners if row else ()
    return (owners[0].actor_id, owners[0].job) if owners else (None, None)


def _actor_owner(actor_id: str, context: Context) -> ActorAndJob:
    actor = context.actors.get(actor_id)
    return (actor.id, actor.job) if actor else (None, None)


def _run_owner(key: str, context: Context) -> ActorAndJob:
    runs = context.unfiltered.train_runs
    return None, next((run.job for run in runs if train.run_key(run) == key), None)


DETAILS: Dict[str, Detail] = {
    "node": Detail(machine_details.node_page),
    "gpu": Detail(machine_details.gpu_page, _gpu_owner),
    "job": Detail(job_detail.job_page, lambda label, _: (None, label)),
    "actor": Detail(actor_detail.actor_page, _actor_owner),
    "run": Detail(run_detail.run_page, _run_owner),
    **{kind: detail for view in catalog.views() for kind, detail in view.details.items()},
}
