"""Ray Serve's deployments: fetches their state, and names the series that measure their load."""

from typing import TYPE_CHECKING, Any, Dict, FrozenSet, Iterator, NamedTuple, Optional, Tuple

from raytop.errors import Problem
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
from raytop.sources.ray.logs import actor_tail
from raytop.sources.ray.metrics import Series
from raytop.sources.ray.route import Joining, Known, Route

if TYPE_CHECKING:
    from raytop.sources.ray.replica_deaths import Death

SERVE_CONTROLLER, SERVE_REPLICA = "ServeController", "ServeReplica:"
_LOG_LINES = 2000
_MOST_DEATHS = 200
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


class Status(NamedTuple):
    deployments: Tuple[Deployment, ...] = ()
    deaths: Dict[str, "Death"] = {}  # by replica id, the oldest first
    troubles: FrozenSet[Tuple[str, str]] = frozenset()  # as of the last reading of the log


def _serve_nodes(known: Known) -> FrozenSet[str]:
    """The time queued is exported by the callers: proxies, other replicas and drivers."""
    if not has_live(known, SERVE_CONTROLLER):
        return frozenset()
    live: Actors = known.value(Sources.ACTORS)
    classes = (SERVE_CONTROLLER, SERVE_REPLICA, "ProxyActor")
    ids = [a.node_id for a in live.living.values() if (a.class_name or "").startswith(classes)]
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


def _fetch(known: Known) -> Status:
    last: Status = known.value(Sources.SERVE) or Status()
    apps = record(known.api.decoded("/api/serve/applications/"), "applications")
    deployments = tuple(each for name in apps for each in _deployments(name, record(apps, name)))
    troubles = frozenset(
        (each.label, " ".join(f"{replica.id} {replica.state}" for replica in each.replicas))
        for each in deployments
        if each.name and (each.error or each.status in ("UNHEALTHY", "DEPLOY_FAILED"))
    )
    if troubles <= last.troubles:
        return Status(deployments, last.deaths, troubles)
    try:
        deaths = {**last.deaths, **_read_deaths(known)}
    except Problem:  # the status stands without the log, which is tried again next time
        return last._replace(deployments=deployments)
    return Status(deployments, dict(list(deaths.items())[-_MOST_DEATHS:]), troubles)


def _read_deaths(known: Known) -> Dict[str, "Death"]:
    from raytop.sources.ray.replica_deaths import deaths_in

    living = known.value(Sources.ACTORS).living.values()
    controller = next((each for each in living if each.class_name == SERVE_CONTROLLER), None)
    return deaths_in(actor_tail(known.api, controller, "err", _LOG_LINES)) if controller else {}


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
