"""Ray Serve's deployments: fetches their state, and names the series that measure their load."""

from typing import Any, Dict, FrozenSet, Iterator, Optional, Tuple

from raytop.model import Cluster, Deployment, Replica, Sources
from raytop.sources.ray.actors import Actors, are_listed, has_live
from raytop.sources.ray.fields import (
    identifier,
    integer,
    last_lines,
    moment,
    record,
    records,
    string,
)
from raytop.sources.ray.jobs import recent_jobs
from raytop.sources.ray.metrics import Series
from raytop.sources.ray.route import Joining, Known, Route
from raytop.sources.ray.tasks import SERVE_CONTROLLER, SERVE_REPLICA

_MESSAGE_LINES = 30
# Each series, by the name that it has here. Older Ray keeps the colon in vLLM's names.
FIELDS = {
    "ray_serve_deployment_request_counter_total": "requests",
    "ray_serve_deployment_error_counter_total": "errors",
    "ray_serve_deployment_processing_latency_ms_sum": "latency_ms",
    "ray_serve_deployment_processing_latency_ms_count": "timed",
    "ray_serve_replica_processing_queries": "ongoing",
    "ray_serve_request_router_fulfillment_time_ms_sum": "queued_ms",
    "ray_serve_request_router_fulfillment_time_ms_count": "routed",
    **{
        f"ray_vllm{mark}{name}": field
        for mark in "_:"
        for name, field in (
            ("generation_tokens_total", "tokens"),
            ("num_requests_waiting", "waiting"),
            ("kv_cache_usage_perc", "kv_cache"),
        )
    },
}


def _serve_nodes(known: Known) -> FrozenSet[str]:
    """The time queued is exported by the callers: proxies, other replicas and drivers."""
    if not has_live(known, SERVE_CONTROLLER):
        return frozenset()
    live: Actors = known.value(Sources.ACTORS)
    classes = (SERVE_CONTROLLER, SERVE_REPLICA, "ProxyActor")
    ids = [a.node_id for a in live.by_id.values() if (a.class_name or "").startswith(classes)]
    ids += [job.driver_node_id for job in recent_jobs(known) if job.active]
    return frozenset(filter(None, ids))


SERIES = Series(("ray_serve_",), tuple(FIELDS), _serve_nodes)


def _deployments(app_name: str, app: Dict[str, Any]) -> Iterator[Deployment]:
    blank = Deployment(string(app_name) or "?", app_status=string(app.get("status")))
    listed = record(app, "deployments")
    for name in listed:
        yield _deployment(blank._replace(name=string(name)), record(listed, name))
    if not listed:  # its code could not be imported, or has not been yet
        yield _with_message(blank._replace(status=blank.app_status), app.get("message"))


def _deployment(blank: Deployment, entry: Dict[str, Any]) -> Deployment:
    get, config = entry.get, record(entry, "deployment_config")
    replicas = [_replica(each) for each in records(get("replicas"))]
    deployment = _with_message(blank._replace(status=string(get("status"))), get("message"))
    if deployment.status == "DEPLOY_FAILED" and deployment.error:
        dead = records(get("recent_dead_replicas"))
        failed = (each for each in dead if each.get("version", "") == get("target_version"))
        replicas += [_replica(each)._replace(error=deployment.error) for each in failed]
    most = config.get("max_ongoing_requests") or config.get("max_concurrent_queries")
    return deployment._replace(
        replicas_wanted=integer(get("target_num_replicas", config.get("num_replicas"))),
        replicas_running=sum(replica.state == "RUNNING" for replica in replicas),
        replicas=tuple(replicas),
        max_ongoing_requests=integer(most),
    )


def _with_message(deployment: Deployment, message: Any) -> Deployment:
    lines = last_lines(message, _MESSAGE_LINES)
    error = None
    if lines and ("Error:\n" in message or "Traceback (most recent" in message):
        from raytop.logs.errors import cause_in

        error = cause_in(message[-20_000:]).line or lines[-1].strip()
    return deployment._replace(error=error, message=lines)


def _replica(entry: Dict[str, Any]) -> Replica:
    """Its start time is on the head's clock."""
    get = entry.get
    return Replica(
        string(get("replica_id")) or "?",
        string(get("state")),
        identifier(get("actor_id")),
        identifier(get("node_id")),
        integer(get("pid")) or None,
        moment(get("start_time_s"), 1),
    )


def _fetch(known: Known) -> Tuple[Deployment, ...]:
    apps = record(known.api.decoded("/api/serve/applications/"), "applications")
    return tuple(each for name in apps for each in _deployments(name, record(apps, name)))


def _has_controller(known: Known) -> bool:
    """This route makes the dashboard call ray.init(), so it is asked only where Serve runs."""
    return has_live(known, SERVE_CONTROLLER)


def _is_ready(known: Known) -> bool:
    """A list that could not be refreshed does not prove that the controller still lives."""
    return are_listed(known) and not known.reading(Sources.ACTORS).error


def _join(cluster: Cluster, joining: Joining) -> Cluster:
    live: Optional[Actors] = joining.value(Sources.ACTORS)
    if not live or SERVE_CONTROLLER not in live.classes:
        return cluster
    from raytop.sources.ray import deployments

    return deployments.with_deployments(cluster, joining)


ROUTE = Route(Sources.SERVE, _fetch, _join, 10.0, _has_controller, _is_ready)
