"""One snapshot as text, JSON, CSV or log lines."""

import re
from collections import Counter
from typing import (
    Any,
    Dict,
    Iterable,
    Iterator,
    List,
    NamedTuple,
    Optional,
    Sequence,
    Tuple,
    Union,
)

from raytop import export, text, units
from raytop.model import CRITICAL, WARNING, Sources, Usage
from raytop.views import catalog, findings, header, selection
from raytop.widgets import line, themes
from raytop.widgets.context import Context, Query, Viewport
from raytop.widgets.line import BOLD, PLAIN, WARN, Line
from raytop.widgets.table import NONE, Column


class Style(NamedTuple):
    view: str = "overview"
    query: Query = Query()
    looks: Optional[Dict[str, themes.TextAttrs]] = None  # None: no escape codes
    ascii: bool = False


def as_text(context: Context, style: Style) -> Iterator[str]:
    stamp = [(units.local_time(context.now, "%Y-%m-%d %H:%M:%S %z"), BOLD)]
    lines = [header.title(context, None, stamp), *header.summary(context, None)]
    view = catalog.view(style.view)
    panes = view.panes(context, style.query, Viewport())
    if not view.lists_findings:
        panes.insert(0, findings.top(findings.current(context), context, Viewport()))
    lines += [[(said, WARN)] for said in header.old_lists(context, beside_findings=True)]
    for pane in panes:
        body = pane.all_lines()
        if body:
            lines += [[], *body]
    return rendered(lines, style)


def rendered(lines: Iterable[Line], style: Style) -> Iterator[str]:
    for styled in lines:
        words = (
            themes.ansi(_trimmed(styled), style.looks)
            if style.looks
            else line.plain(styled).rstrip()
        )
        yield (text.to_ascii(words) if style.ascii else words) + "\n"


def _trimmed(styled: Line) -> Line:
    return line.clip(styled, text.width(line.plain(styled).rstrip())) + [("", PLAIN)]


def as_json(context: Context, style: Style) -> Iterable[str]:
    view = catalog.view(style.view)
    cluster = selection.for_json(view, context, style.query)
    return export.json_pieces(
        cluster if view.field == "actors" else export.without_quiet_actors(cluster)
    )


def _values(
    columns: Sequence[Column], context: Context, style: Style
) -> Iterator[List[Tuple[str, Any]]]:
    for row in selection.rows(catalog.view(style.view), context, style.query):
        yield [(column.field, column.get and column.get(row, context)) for column in columns]


def _fields(context: Context, style: Style) -> Iterator[List[Tuple[str, Any]]]:
    columns = catalog.view(style.view).table.valued
    return _values(sorted(columns, key=lambda column: column.added), context, style)


def _csv_columns(style: Style) -> List[Column]:
    stamp = Column("time", "", "", lambda _, context: units.utc_time(context.now))
    demo = Column("demo", "", "", lambda _, context: "DEMO" if context.cluster.demo else NONE)
    columns = [stamp, *catalog.view(style.view).table.valued, demo]
    return sorted(columns, key=lambda column: column.added)


def csv_header(style: Style) -> str:
    return ",".join(column.field for column in _csv_columns(style)) + "\n"


def as_csv(context: Context, style: Style) -> Iterator[str]:
    for fields in _values(_csv_columns(style), context, style):
        yield ",".join(_csv_cell(value, style) for _, value in fields) + "\n"


def _csv_cell(value: Union[str, float, None], style: Style) -> str:
    if not isinstance(value, str):
        return "" if value is None else _figure(value)
    if value.lstrip().startswith(("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")):
        value = "'" + value  # a spreadsheet would run it
    # Where a spreadsheet splits at semicolons, a formula could also start after one.
    value = _escaped(re.sub(r';(?=[ "]*[=+@-])', ";'", value), style)
    return '"' + value.replace('"', '""') + '"' if re.search('[",;]', value) else value


def as_log(context: Context, style: Style) -> Iterator[str]:
    cluster, sums = context.unfiltered, header.totals_of(context)
    gpus = cluster.resources.get("GPU", Usage())
    severities = Counter(finding.severity for finding in context.cluster.findings)
    summary = {
        "address": cluster.address or NONE,
        "nodes_alive": sums.alive,
        "nodes_dead": sums.dead,
        "nodes_reporting": sums.reporting,
        "gpus": sums.gpus,
        "gpus_allocated": gpus.used if gpus.total else NONE,
        "gpu_util_percent": sums.gpu_util_percent if sums.gpus else NONE,
        "jobs_running": None
        if context.error_of(Sources.JOBS)
        else sum(job.status == "RUNNING" for job in context.cluster.jobs),
        "critical": severities[CRITICAL],
        "warnings": severities[WARNING],
    }
    start = units.utc_time(context.now) + (" DEMO" if cluster.demo else "")
    yield _log_line(start, "summary", summary.items(), style)
    view = catalog.view(style.view)
    for fields in _fields(context, style if view is findings.VIEW else Style("findings")):
        yield _log_line(start, "finding", fields, style)
    if view.log_kind:
        for fields in _fields(context, style):
            yield _log_line(start, view.log_kind, fields, style)


def _log_line(start: str, kind: str, fields: Iterable[Tuple[str, Any]], style: Style) -> str:
    pairs = (f"{name}={_log_value(value, style)}" for name, value in fields if value != NONE)
    return " ".join((start, kind, *pairs)) + "\n"


def _log_value(value: Any, style: Style) -> str:
    if not isinstance(value, str):
        return units.UNKNOWN if value is None else _figure(value)
    if re.search(r'[ "=\\]', value):
        value = '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return _escaped(value, style)


def _figure(value: float) -> str:
    if isinstance(value, int):
        return str(value)
    return f"{value:.3g}" if 0 < abs(value) < 0.1 else units.amount(value)


def _escaped(value: str, style: Style) -> str:
    """Unlike a question mark, an escape loses nothing."""
    return value.encode("ascii", "backslashreplace").decode() if style.ascii else value
