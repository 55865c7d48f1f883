"""What Ray Data and Ray Serve report: their series, and Serve's route."""

from typing import Dict, Iterator, Tuple

from raytop.demo.hardware import Json
from raytop.demo.loads import wobble
from raytop.demo.world import Deployment, Node, Pipeline, Worker, World, traceback

Series = Tuple[str, str, object]  # name, labels, value; a value of None leaves the series out
BLOCK_ROWS, BLOCKS = 2000, 4000
DECODERS = 8


def _dataset_series(world: World, pipeline: Pipeline, t: float, own: str) -> Iterator[Series]:
    """Read, decode on CPUs, predict on GPUs. The blocks queue before the slower of the last two."""
    job, actors = pipeline.stats_actor.job, len(pipeline.pool)
    own += f',dataset="dataset_{pipeline.stats_actor.worker_id[:22]}_0"'
    started = f'job_id="{job.id}",start_time="{int(world.epoch + job.start)}"'
    yield "data_dataset_state", f"{own},{started}", 1
    decoded_per_s, predicted_per_s = DECODERS / pipeline.decode_s, actors / pipeline.predict_s
    done = min(int((t - job.start) * min(decoded_per_s, predicted_per_s)), BLOCKS - 400)
    starved = decoded_per_s < predicted_per_s
    waiting = 0 if starved else 120
    predict = pipeline.pool[0].class_name[len("MapWorker(") : -1]
    names = "output_rows operator_queued_blocks num_tasks_running num_alive_actors"
    names += " cpu_usage_cores gpu_usage_cores block_generation_time"
    operators = {
        "ReadParquet_1": (done + 380, BLOCKS - done - 381, 1, 0, 1, 0, 0.2),
        "MapBatches(decode)_2": (
            done + waiting, 372 - waiting, DECODERS, 0, DECODERS, 0, pipeline.decode_s
        ),
        f"{predict}_3": (
            done, waiting, 0 if starved else 2 * actors, actors, actors, actors, pipeline.predict_s
        ),
    }  # fmt: skip
    for tag, (blocks, *gauges, each_s) in operators.items():
        labels = f'{own},operator="{tag}"'
        yield "data_operator_state", labels, 1
        yield "data_operator_estimated_total_rows", labels, BLOCKS * BLOCK_ROWS
        for name, value in zip(names.split(), (blocks * BLOCK_ROWS, *gauges, blocks * each_s)):
            yield f"data_{name}", labels, value


def _replica_series(each: Deployment, replica: Worker, t: float, own: str) -> Iterator[Series]:
    requests = int(_requests(each, t) / len(each.replicas))
    labels = f'{own},replica="{replica.id[:8]}"'
    yield "serve_replica_processing_queries", labels, round(each.ongoing / len(each.replicas))
    labels += ',route=""'
    errors = requests // replica.fails_one_in if replica.fails_one_in else 0
    yield "serve_deployment_request_counter_total", labels, requests - errors
    raised = f'{labels},exception_type="RuntimeError"'
    yield "serve_deployment_error_counter_total", raised, errors or None
    yield "serve_deployment_processing_latency_ms_count", labels, requests
    yield "serve_deployment_processing_latency_ms_sum", labels, requests * each.latency_s * 1000


def _requests(each: Deployment, t: float) -> float:
    return each.requests_per_s * (t - each.job.start + 4 * wobble(t / 4, 5))


def series(world: World, node: Node, t: float, labels: str) -> Iterator[Series]:
    """`labels` are a worker's, with %s for its id."""
    for pipeline in world.pipelines:
        stats = pipeline.stats_actor
        if stats.node is node and stats.state(t) == "ALIVE":
            yield from _dataset_series(world, pipeline, t, labels % stats.worker_id)
    for each in world.deployments:
        own = f'{labels},application="{each.app}",deployment="{each.name}"'
        for replica in each.replicas:
            if replica.node is node and replica.state(t) == "ALIVE":
                yield from _replica_series(each, replica, t, own % replica.worker_id)
        if node.head and each.requests_per_s:
            router = own % (each.job.id + "f" * 48) + ',actor_id="DRIVER",handle_source="UNKNOWN"'
            routed = int(_requests(each, t))
            name = "serve_request_router_fulfillment_time_ms"
            yield f"{name}_count", router, routed
            yield f"{name}_sum", router, routed * each.queued_s * 1000


def _replica(world: World, replica: Worker, t: float) -> Json:
    return {
        "node_id": replica.node.id if replica.node else None,
        "node_ip": replica.node.ip if replica.node else None,
        "actor_id": replica.id,
        "actor_name": replica.name,
        "worker_id": replica.worker_id,
        "replica_id": replica.id[:8],
        "state": "RUNNING" if t < replica.died else "STOPPED",
        "pid": replica.pid,
        "start_time_s": world.epoch + replica.born + 0.0,
    }


def _deployment(world: World, each: Deployment, t: float) -> Json:
    replicas = [_replica(world, replica, t) for replica in each.replicas]
    message = ""
    if each.error:
        message = "The deployment failed to start 3 times in a row. This may be due to a problem"
        message += " with its constructor or initial health check failing. See controller logs for"
        message += f" details. Error:\nRuntimeError: {traceback('__init__', each.error)}"
    return {
        "name": each.name,
        "status": "DEPLOY_FAILED" if each.error else "HEALTHY",
        "status_trigger": "REPLICA_STARTUP_FAILED" if each.error else "CONFIG_UPDATE_COMPLETED",
        "message": message,
        "deployment_config": {
            "name": each.name,
            "num_replicas": len(replicas),
            "max_ongoing_requests": each.slots,
            "ray_actor_options": {"num_cpus": 4.0, "num_gpus": 1.0},
        },
        "target_num_replicas": len(replicas),
        "required_resources": {"CPU": 4, "GPU": 1},
        "replicas": [row for row in replicas if row["state"] == "RUNNING"],
        "recent_dead_replicas": [row for row in replicas if row["state"] != "RUNNING"],
    }


def applications(world: World, t: float) -> Json:
    """/api/serve/applications/. Each application has one deployment."""
    found: Dict[str, Json] = {}
    for each in world.deployments:
        found[each.app] = {
            "name": each.app,
            "route_prefix": f"/{each.app}",
            "status": "DEPLOY_FAILED" if each.error else "RUNNING",
            "message": f"Failed to update the deployments ['{each.name}']." if each.error else "",
            "last_deployed_time_s": world.epoch + each.job.start + 0.0,
            "deployments": {each.name: _deployment(world, each, t)},
        }
    return {"proxy_location": "Disabled", "proxies": {}, "applications": found}
