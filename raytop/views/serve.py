"""Ray Serve: its deployments and their replicas, and what Enter shows of a deployment."""

from typing import Any, Callable, List, NamedTuple, Optional, Sequence

from raytop import units
from raytop.model import Deployment, Replica, Sources
from raytop.views import jobs
from raytop.views.sheet import Sheet, gone
from raytop.views.view import ActorAndJob, Detail, View
from raytop.widgets.context import Context, Query, Viewport
from raytop.widgets.line import BOLD, CRIT, DIM, GOOD, PLAIN
from raytop.widgets.panes import Pane, TablePane, notes
from raytop.widgets.table import HIDDEN, KEEP, NONE, Column, Table, number, percent, source_age

_STATUS_STYLES = {"HEALTHY": GOOD, "UNHEALTHY": CRIT, "DEPLOY_FAILED": CRIT}
_ENGINE_COLUMNS = ("tokens", "waiting", "kv_cache")


class ReplicaRow(NamedTuple):
    deployment: Deployment
    replica: Replica


def _latency(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    return f"{seconds:.1f}s" if seconds < 100 else units.duration(seconds)


def _has_engine(deployment: Deployment) -> bool:
    return deployment.waiting_requests is not None or deployment.tokens_per_s is not None


def _load(
    column_id: str, title: str, about: str, field: str, show: Callable[[Any], str], **more: Any
) -> Column:
    """A reading that applies only while replicas run."""

    def get(deployment: Deployment, _: Context) -> object:
        value = getattr(deployment, field)
        is_idle = deployment.replicas_running == 0 or (
            field in ("latency_s", "queued_s") and deployment.requests_per_s == 0
        )
        lacks_engine = column_id in _ENGINE_COLUMNS and not deployment.note
        return NONE if value is None and (is_idle or lacks_engine) else value

    def text(deployment: Deployment, _: Context) -> str:
        value = getattr(deployment, field)
        mark = "~" if deployment.lifetime and field.endswith("_s") else ""
        return units.UNKNOWN if value is None else mark + show(value)

    return number(column_id, title, about, get, show, text=text, **more)


def _replicas(deployment: Deployment, _: Context) -> str:
    return f"{units.whole(deployment.replicas_running)}/{units.whole(deployment.replicas_wanted)}"


def _replica_rows(deployments: Sequence[Deployment]) -> List[ReplicaRow]:
    return [ReplicaRow(each, replica) for each in deployments for replica in each.replicas]


# fmt: off
TABLE = Table(
    "deployments",
    (
        Column("deployment", "DEPLOYMENT", "its application and name", lambda each, _: each.label,
               min_width=14, max_width=48, style=lambda *_: BOLD),
        Column("status", "STATUS", "as Serve has it", lambda each, _: each.status,
               style=lambda each, _: _STATUS_STYLES.get(each.status, PLAIN)),
        number("running", "UP", "replicas running, of those wanted",
               lambda each, _: each.replicas_running, str, text=_replicas),
        number("wanted", "", "replicas wanted", lambda each, _: each.replicas_wanted, str,
               drop=HIDDEN),
        number("gpus", "GPUS", "held", lambda each, _: each.gpus_held, units.amount),
        number("util", "UTIL", "its GPUs' utilization",
               lambda each, _: each.gpu_util_percent if each.gpus_held != 0 else NONE, percent,
               unit="percent"),
        _load("requests", "REQ/s", "answered in the last minute; ~ is since its replicas started",
              "requests_per_s", units.count, unit="per_s"),
        _load("errors", "ERR/s", "requests that raised", "errors_per_s", units.count, unit="per_s"),
        _load("latency", "LATENCY", "a request's mean time in a replica", "latency_s", _latency,
              unit="s"),
        _load("queued", "QUEUED", "a request's mean wait for a replica", "queued_s", _latency,
              unit="s"),
        _load("ongoing", "ACTIVE", "requests now in its replicas", "ongoing_requests", str, drop=2),
        _load("tokens", "TOK/s", "tokens that vLLM generates", "tokens_per_s", units.count,
              unit="per_s", drop=HIDDEN),
        _load("waiting", "WAITING", "requests that wait in vLLM", "waiting_requests", str,
              drop=HIDDEN),
        _load("kv_cache", "KV CACHE", "share of vLLM's KV cache in use", "kv_cache_percent",
              percent, unit="percent", drop=HIDDEN),
        Column("app_status", "APP STATUS", "its application's status",
               lambda each, _: each.app_status, drop=3),
        Column("error", "ERROR", "why it failed", lambda each, _: each.error or NONE,
               min_width=24, max_width=100, drop=1, style=lambda *_: CRIT),
        Column("app", "", "its application", lambda each, _: each.app, drop=HIDDEN),
        Column("job", "", "the job that started Serve", lambda each, _: each.job, drop=HIDDEN),
        source_age(Sources.SERVE),
    ),
    lambda context: context.cluster.serve_deployments,
    key=lambda each: each.label,
    target=lambda each: ("deployment", each.label),
)
ENGINES = TABLE._replace(name="vLLM engines", columns=[
    column._replace(drop=0) for column in TABLE.columns
    if column.id in ("deployment", *_ENGINE_COLUMNS)
])
REPLICAS = Table(
    "replicas",
    (
        Column("deployment", "DEPLOYMENT", "its deployment", lambda row, _: row.deployment.label,
               min_width=14, max_width=48),
        Column("replica", "REPLICA", "its id", lambda row, _: row.replica.id, drop=2),
        Column("state", "STATE", "its state", lambda row, _: row.replica.state),
        Column("node", "NODE", "its host",
               lambda row, context: context.hostname(row.replica.node_id) or NONE, min_width=6,
               max_width=24),
        Column("gpu", "GPU", "its GPUs' indexes",
               lambda row, _: ",".join(gpu.rpartition(":")[2] for gpu in row.replica.gpus),
               min_width=3, max_width=16),
        number("util", "UTIL", "its GPUs' utilization",
               lambda row, _: row.replica.gpu_util_percent if row.replica.gpus else NONE, percent,
               unit="percent"),
        number("ongoing", "ACTIVE", "requests now in it",
               lambda row, _: row.replica.ongoing_requests
               if row.replica.state in ("RUNNING", "ALIVE") else NONE, str),
        number("age", "AGE", "since it was started",
               lambda row, context: NONE if row.replica.error
               else context.age(row.replica.start_time), units.duration, unit="s", drop=3),
        Column("error", "ERROR", "why it died", lambda row, _: row.replica.error or NONE,
               min_width=16, max_width=100),
    ),
    lambda context: _replica_rows(context.cluster.serve_deployments),
    key=lambda row: (row.deployment.label, row.replica.id),
    target=lambda row: ("actor", row.replica.actor_id) if row.replica.actor_id else None,
    faded=lambda row: bool(row.replica.error),
)
# fmt: on


def remarks(deployments: Sequence[Deployment]) -> List[str]:
    missing = {each.note: None for each in deployments if each.note}
    said = [f"{note[:1].upper()}{note[1:]}." for note in missing][:3]
    if any(each.lifetime for each in deployments):
        said.append("~ is the mean since the replicas started; recent rates need 20 s of watching.")
    return said


def _table_for(context: Context) -> Table:
    """In a narrow window an error outlasts the rates; with none, its column takes no room."""
    failing = any(each.error for each in context.cluster.serve_deployments)
    drops = {"error": KEEP, "errors": 1, "latency": 1, "gpus": 1} if failing else {"error": HIDDEN}
    return TABLE._replace(
        columns=[each._replace(drop=drops.get(each.id, each.drop)) for each in TABLE.columns]
    )


def page(context: Context, query: Query, room: Viewport) -> List[Pane]:
    empty = jobs.nothing(context, "Serve deployments", Sources.SERVE)
    top = TablePane("Deployments", _table_for(context), context, query, room.width, empty=empty)
    top.main, top.min_rows = True, max(min(top.count, 8), 1)
    panes: List[Pane] = [top]
    engines = [each for each in top.rows if _has_engine(each)]
    replicas = REPLICAS.ordered(_replica_rows(top.rows), context, query)
    for title, table, rows in (("vLLM", ENGINES, engines), ("Replicas", REPLICAS, replicas)):
        if rows:
            panes.append(TablePane(title, table, context, query, room.width, rows))
            panes[-1].min_rows = min(len(rows), 3)
    return [*panes, notes(remarks(top.rows), room)]


def _find(label: str, context: Context) -> Optional[Deployment]:
    deployments = context.unfiltered.serve_deployments
    return next((each for each in deployments if each.label == label), None)


def _deployment_page(label: str, context: Context, room: Viewport) -> List[Pane]:
    deployment = _find(label, context)
    if deployment is None:
        return gone("deployment", context, room)
    sheet = Sheet(f"Deployment {label}", context, room)
    sheet.findings(lambda finding: finding.subject == label)
    status, app = deployment.status or units.UNKNOWN, deployment.app_status or units.UNKNOWN
    sheet.fact("status", f"{status}; its application is {app}")
    job = deployment.job
    sheet.fact("job", context.job_title(job), ("job", job) if job else None)
    columns = [each for each in TABLE.columns if each.numeric and each.title]
    names = (f"{each.id}/s" if each.unit == "per_s" else each.id for each in columns)
    cells = zip(names, (each.cell(deployment, context) for each in columns))
    sheet.facts([(name, cell) for name, cell in cells if cell != "-"])
    for said in remarks([deployment]):
        sheet.say(said, DIM)
    sheet.table(REPLICAS._replace(name="serve"), _replica_rows([deployment]), ("deployment",))
    if deployment.message:
        sheet.section("Serve's message")
    for each in deployment.message:
        sheet.say(each)
    return sheet.page()


def _owner(label: str, context: Context) -> ActorAndJob:
    """The log of a failing deployment is that of its last dead replica."""
    deployment = _find(label, context)
    if deployment is None:
        return None, None
    replicas = sorted(
        deployment.replicas, key=lambda each: bool(each.error) != bool(deployment.error)
    )
    return next((each.actor_id for each in replicas if each.actor_id), None), deployment.job


VIEW = View(
    "serve",
    page,
    TABLE,
    "serve_deployments",
    log_kind="deployment",
    has_tab=lambda cluster: cluster.serve_deployments,
    details={"deployment": Detail(_deployment_page, _owner)},
    also_sorted=(REPLICAS,),
)
