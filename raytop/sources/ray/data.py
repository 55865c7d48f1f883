"""Ray Data's running datasets, from the series of its stats actor.

The dashboard's own route for datasets must not be asked: it creates a detached actor.
"""

from collections import Counter
from typing import Any, Dict, FrozenSet, Optional, Tuple

from raytop.model import ALIVE, Cluster, Sources
from raytop.sources.ray.actors import Actors, are_listed, has_live
from raytop.sources.ray.api import only
from raytop.sources.ray.failed_tasks import function_name, task_name
from raytop.sources.ray.fields import common_identifier
from raytop.sources.ray.jobs import recent_jobs
from raytop.sources.ray.metrics import Series
from raytop.sources.ray.route import Joining, Known, Route

STATS_ACTOR, POOL_ACTOR = "_StatsActor", "MapWorker("
# Each series, by the name that it has here.
FIELDS = {
    "ray_data_dataset_state": "dataset_state",
    "ray_data_operator_state": "state",
    "ray_data_output_rows": "rows",
    "ray_data_operator_estimated_total_rows": "total_rows",
    "ray_data_operator_queued_blocks": "queued_blocks",
    "ray_data_num_external_outqueue_blocks": "untaken_blocks",
    "ray_data_num_tasks_running": "running_tasks",
    "ray_data_num_alive_actors": "actors",
    "ray_data_cpu_usage_cores": "cpus",
    "ray_data_gpu_usage_cores": "gpus",
    "ray_data_block_generation_time": "busy_s",
    "ray_data_iter_total_blocked_seconds": "blocked_s",
    "ray_data_iter_time_to_first_batch_seconds": "warm_up_s",
    "ray_data_iter_user_seconds": "user_s",
}

Stage = Tuple[Optional[str], str]  # a job's id, and an operator's name


def _may_run(known: Known) -> bool:
    """The stats actor outlives the job that started it."""
    return has_live(known, STATS_ACTOR) and any(job.active for job in recent_jobs(known))


def _stats_nodes(known: Known) -> FrozenSet[str]:
    if not _may_run(known):
        return frozenset()
    live: Actors = known.value(Sources.ACTORS)
    actors = (each for each in live.living.values() if each.class_name == STATS_ACTOR)
    return frozenset(actor.node_id for actor in actors if actor.node_id)


SERIES = Series(("ray_data_",), tuple(FIELDS), _stats_nodes)


def pool_operator(class_name: str) -> str:
    """An actor in an operator's pool has the class MapWorker(OPERATOR)."""
    return class_name[len(POOL_ACTOR) : -1]


def _stage(row: Any) -> Optional[Stage]:
    function = function_name(row)
    if function.startswith(POOL_ACTOR) and function.endswith(".submit"):
        name = pool_operator(function.rpartition(".")[0])
    elif function.endswith("_map_task"):
        name = task_name(row)
    else:
        return None
    return common_identifier(row.get("job_id")), name


def _fetch(known: Known) -> Dict[Stage, int]:
    """The running tasks of each operator, which the view shows when there are no series."""
    return Counter(known.api.listing("tasks", _stage, only("state", "RUNNING")).rows)


def _is_wanted(known: Known) -> bool:
    return known.on_demand.view == "data" and _may_run(known)


def _join(cluster: Cluster, joining: Joining) -> Cluster:
    live: Optional[Actors] = joining.value(Sources.ACTORS)
    if not live or STATS_ACTOR not in live.classes or not any(job.active for job in cluster.jobs):
        return cluster
    from raytop.sources.ray import datasets

    alive = [actor for actor in cluster.actors if actor.state == ALIVE]
    return datasets.with_datasets(cluster, joining, alive)


ROUTE = Route(Sources.DATA, _fetch, _join, 10.0, _is_wanted, are_listed, pool="demand")
