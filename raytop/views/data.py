"""Ray Data: the running datasets, and their operators in order."""

from typing import Any, Callable, List, NamedTuple, Optional, Sequence

from raytop import units
from raytop.model import Dataset, Operator, Sources
from raytop.views import jobs
from raytop.views.view import View
from raytop.widgets.context import Context, Query, Target, Viewport
from raytop.widgets.line import BOLD, PLAIN, WARN
from raytop.widgets.panes import Pane, TablePane, notes
from raytop.widgets.table import HIDDEN, NONE, Column, Getter, Table, number, percent


class OperatorRow(NamedTuple):
    dataset: Dataset
    operator: Operator


def _rows(context: Context) -> List[OperatorRow]:
    datasets = context.cluster.datasets
    return [OperatorRow(each, operator) for each in datasets for operator in each.operators]


def _of(field: str) -> Getter:
    return lambda row, _: getattr(row.operator, field)


def _if(applies: Callable[[Operator], object], field: str) -> Getter:
    return lambda row, _: getattr(row.operator, field) if applies(row.operator) else NONE


def _rate(row: OperatorRow, _: Context) -> str:
    rate = row.operator.rows_per_s
    return ("~" if row.dataset.lifetime and rate is not None else "") + units.count(rate)


def _name(row: OperatorRow, _: Context) -> str:
    return ("> " if row.operator.bottleneck else "  ") + row.operator.name


def _slowest(dataset: Dataset, _: Context) -> Optional[str]:
    name = next((each.name for each in dataset.operators if each.bottleneck), None)
    if name or dataset.note:
        return name
    return NONE if dataset.blocked_percent is None else "its consumer"


def _target(dataset: Dataset) -> Optional[Target]:
    return ("job", dataset.job) if dataset.job else None


def _job(dataset_of: Callable[[Any], Dataset], drop: int) -> Column:
    return Column(
        "job",
        "JOB",
        "its job",
        lambda row, _: dataset_of(row).job,
        text=lambda row, context: context.job_title(dataset_of(row).job) or units.UNKNOWN,
        min_width=8,
        max_width=28,
        drop=drop,
    )


# fmt: off
DATASETS = Table(
    "datasets",
    (
        _job(lambda dataset: dataset, 0),
        Column("dataset", "DATASET", "its name", lambda dataset, _: dataset.name, min_width=12,
               max_width=40),
        number("time", "TIME", "since it started",
               lambda dataset, context: context.age(dataset.start_time), units.duration, unit="s"),
        number("blocked", "BLOCKED", "share of its consumers' time spent waiting for a batch",
               lambda dataset, _: NONE if dataset.blocked_percent is None and not dataset.note
               else dataset.blocked_percent, percent, unit="percent"),
        Column("slowest", "BOTTLENECK", "the operator that sets its pace", _slowest, min_width=16,
               max_width=60, style=lambda *_: BOLD),
    ),
    lambda context: context.cluster.datasets,
    key=lambda dataset: (dataset.job_id, dataset.name),
    target=_target,
)
TABLE = Table(
    "operators",
    (
        _job(lambda row: row.dataset, 1),
        Column("dataset", "DATASET", "its dataset", lambda row, _: row.dataset.name, min_width=12,
               max_width=16, drop=6),
        Column("operator", "  OPERATOR", "its name; > marks the bottleneck", _of("name"),
               text=_name, min_width=20, max_width=60,
               style=lambda row, _: WARN if row.operator.bottleneck else PLAIN),
        Column("state", "STATE", "its state", _of("state"), drop=5),
        number("rows", "ROWS", "rows put out", _of("rows"), units.count),
        number("total_rows", "OF", "rows expected", _of("total_rows"), units.count),
        number("rate", "ROWS/s", "in the last minute; ~ is since the dataset started",
               _of("rows_per_s"), units.count, unit="per_s", text=_rate),
        number("queued", "QUEUE", "blocks that wait for it", _of("queued_blocks"), units.count),
        number("tasks", "TASKS", "running, or sent to its actors", _of("running_tasks"), str),
        number("actors", "ACTORS", "in its pool", _if(lambda each: each.actors, "actors"), str,
               drop=4),
        number("cpus", "CPUS", "held", _of("cpus"), units.amount),
        number("gpus", "GPUS", "held", _of("gpus"), units.amount),
        number("busy", "BUSY", "share of its actors' time spent on blocks",
               _if(lambda each: each.actors or each.uses_gpus, "busy_percent"), percent,
               unit="percent", drop=2),
        number("util", "UTIL", "its actors' GPU utilization",
               _if(lambda each: each.uses_gpus, "gpu_util_percent"), percent, unit="percent",
               drop=3),
        Column("bottleneck", "", "whether it sets its dataset's pace",
               lambda row, _: None if row.dataset.note else str(row.operator.bottleneck).lower(),
               drop=HIDDEN),
        number("blocked", "", "share of the dataset's consumers' time spent waiting",
               lambda row, _: row.dataset.blocked_percent, percent, unit="percent", drop=HIDDEN),
        number("data_age", "", "since its series were read", lambda row, _: row.dataset.age_s,
               units.duration, unit="s", drop=HIDDEN),
    ),
    _rows,
    key=lambda row: (row.dataset.job_id, row.dataset.name, row.operator.name),
    target=lambda row: _target(row.dataset),
    faded=lambda row: row.operator.state == "FINISHED",
)
# fmt: on


def remarks(datasets: Sequence[Dataset]) -> List[str]:
    missing = {each.note: None for each in datasets if each.note}
    said = [f"{note[:1].upper()}{note[1:]}." for note in missing]
    if any(each.lifetime for each in datasets):
        said.append("~ is the mean since the dataset started; recent rates need 20 s of watching.")
    return said


def page(context: Context, query: Query, room: Viewport) -> List[Pane]:
    rows = TABLE.select(context, query)
    shown = {id(row.dataset) for row in rows}
    datasets = [each for each in context.cluster.datasets if id(each) in shown]
    said = remarks(context.cluster.datasets)
    empty = "" if said else jobs.nothing(context, "running datasets", Sources.ACTORS)
    operators = TablePane("Operators", TABLE, context, query, room.width, rows, empty)
    operators.main = True
    if not rows:
        return [operators, notes(said, room)]
    datasets = list(DATASETS.ordered(datasets, context, query))
    top = TablePane("Datasets", DATASETS, context, query, room.width, datasets)
    top.min_rows = min(top.count, 3)
    return [top, operators, notes(said, room)]


VIEW = View(
    "data",
    page,
    TABLE,
    "datasets",
    child="operators",
    # One that stands for what could not be read may be any job's.
    of_job=lambda dataset, label: dataset.job == label or not dataset.operators,
    log_kind="operator",
    has_tab=lambda cluster: cluster.datasets,
    also_sorted=(DATASETS,),
)
