"""A row for each finding, and the few at the top of the overview."""

from typing import Dict, List, Optional, Sequence

from raytop import units
from raytop.findings.context import listed
from raytop.model import CRITICAL, INFO, SEVERITY_RANK, WARNING, Finding
from raytop.views.view import View
from raytop.widgets import line
from raytop.widgets.context import Context, Query, Target, Viewport
from raytop.widgets.line import ACCENT, BOLD, CRIT, DIM, KEY, PLAIN, WARN, Line
from raytop.widgets.panes import Pane, Row, RowsPane
from raytop.widgets.table import Column, Table, no_match, number

_TAGS = {CRITICAL: ("CRIT", CRIT), WARNING: ("WARN", WARN), INFO: ("info", ACCENT)}
_INDENT = 5
_PAST_EVENTS = ("job_failed", "actor_died", "actor_restarted")
_OLD_S = 900.0
_FOLDED = "earlier failures"


def _by_urgency(findings: Sequence[Finding]) -> List[Finding]:
    """What is wrong now, then what failed earlier, then what is only worth knowing."""
    return sorted(findings, key=lambda each: (each.severity == INFO, each.kind in _PAST_EVENTS))


def _is_history(finding: Finding, context: Context) -> bool:
    """Whether it is the failure of a job that ended long ago, or whose command has run again."""

    def last_starts() -> Dict[Optional[str], float]:
        started = sorted(context.unfiltered.jobs, key=lambda job: job.start_time or 0)
        return {job.entrypoint: job.start_time or 0 for job in started if job.entrypoint}

    job = context.jobs.get(finding.jobs[0]) if finding.jobs else None
    if finding.kind not in _PAST_EVENTS or context.job or not job or not job.end_time or job.active:
        return False
    again = context.once("last starts", last_starts).get(job.entrypoint, 0) > job.end_time
    return again or context.now - job.end_time > _OLD_S


def current(context: Context) -> List[Finding]:
    return _by_urgency([f for f in context.cluster.findings if not _is_history(f, context)])


def headlines(context: Context) -> List[Finding]:
    """The current findings, and one line for the failures that are history."""
    past = [each for each in context.cluster.findings if _is_history(each, context)]
    if len(past) > 1:
        past.sort(key=lambda each: -(each.since or 0))
        names = list({str(context.job_title(each.jobs[0])): 0 for each in past})
        said = f"{len(past)} earlier failures, of {listed(names)}; the findings view has them"
        past = [Finding(_FOLDED, WARNING, "", said, past[0].since)]
    return sorted(current(context) + past, key=lambda each: each.severity == INFO)


def target(finding: Finding, context: Context) -> Optional[Target]:
    if finding.kind == _FOLDED:
        return ("view", "findings")
    on_gpus = context.gpus_named(finding.node_id, finding.gpus)
    if len(finding.gpus) == 1 and on_gpus:
        return on_gpus[0].target
    if finding.actor_id and finding.actor_id in context.actors:
        return ("actor", str(finding.actor_id))
    if finding.node_id in context.nodes:
        return ("node", str(finding.node_id))
    return next((("job", label) for label in finding.jobs if label in context.jobs), None)


def _tag(finding: Finding) -> Line:
    return [_TAGS.get(finding.severity, _TAGS[INFO]), (" ", PLAIN)]


def _age(finding: Finding, context: Context) -> str:
    age_s = context.age(finding.since)
    return units.duration(age_s) if age_s and age_s >= 1 else ""


def is_about_source(name: str, context: Context) -> bool:
    """Whether a finding tells of this source's trouble, so that print need not repeat it."""
    return any((f.kind, f.subject) == ("source_stale", name) for f in context.cluster.findings)


# fmt: off
TABLE = Table(
    "findings",
    (
        Column("severity", "SEVERITY", "info, warning or critical", lambda each, _: each.severity),
        Column("kind", "KIND", "as --ignore takes it", lambda each, _: each.kind),
        Column("subject", "SUBJECT", "what it is about", lambda each, _: each.subject),
        number("age", "AGE", "since it began, or since raytop first saw it",
               lambda each, context: context.age(each.since), units.duration, unit="s"),
        Column("job", "JOB", "the jobs that it is about", lambda each, _: ",".join(each.jobs),
               text=lambda each, context: ",".join(map(str, map(context.job_title, each.jobs)))),
        Column("message", "MESSAGE", "its evidence", lambda each, _: each.message),
    ),
    lambda context: context.cluster.findings,
    key=lambda each: (each.kind, each.subject),
    target=lambda _: None,
)
# fmt: on


def selected(context: Context, query: Query) -> Sequence[Finding]:
    findings = TABLE.select(context, query)
    if query.sort == "severity":  # by rank, not by the alphabet
        return sorted(
            findings, key=lambda f: SEVERITY_RANK.get(f.severity, 0), reverse=not query.inverted
        )
    return findings


def _dated(finding: Finding, context: Context) -> str:
    age = _age(finding, context)
    return f"{finding.message} [{age}]" if age else finding.message


def rows(findings: Sequence[Finding], context: Context, cells: Optional[int]) -> List[Row]:
    """Each in full, over as many lines as it takes."""
    made = []
    for finding in findings:
        words = _dated(finding, context)
        first, *rest = line.wrap(words, cells - _INDENT) if cells else [words]
        made.append(Row([*_tag(finding), (first, PLAIN)], target(finding, context)))
        made += [Row([(" " * _INDENT + part, PLAIN)]) for part in rest]
    return made


def top(findings: Sequence[Finding], context: Context, room: Viewport, most_lines: int = 0) -> Pane:
    """A line for each, as far as they go. Lines to spare are for the ends of long messages."""
    if room.width is None:
        return RowsPane("Findings", rows(findings, context, None), None)
    shown, made = findings[:most_lines], []
    spare = most_lines - len(shown)
    for finding in shown:
        tail: Line = [(_age(finding, context), DIM)]
        if finding is shown[-1] and len(findings) > len(shown):
            tail += [(f"  +{len(findings) - len(shown)} more ", BOLD), ("[!]", KEY)]
        first, *rest = line.wrap(finding.message, room.width - _INDENT - line.width(tail) - 1)
        if len(rest) > spare:
            first, rest = finding.message, []
        spare -= len(rest)
        said = line.spread([*_tag(finding), (first, PLAIN)], tail, room.width, context.glyphs.cut)
        made.append(Row(said, target(finding, context)))
        made += [Row([(" " * _INDENT + part, PLAIN)]) for part in rest]
    pane = RowsPane("Findings", made, room.width)
    pane.min_rows = len(made)
    return pane


def page(context: Context, query: Query, room: Viewport) -> List[Pane]:
    made = []
    found = selected(context, query)
    kind_cells = max((len(each.kind) for each in found), default=0)
    for finding in found if query.sort or query.inverted else _by_urgency(found):
        if room.width is None:
            kind = (f"{finding.kind:{kind_cells}}  ", ACCENT)
            made.append(Row([*_tag(finding), kind, (_dated(finding, context), PLAIN)]))
            continue
        about = [
            (f"{finding.kind}  ", ACCENT),
            (finding.subject, BOLD),
            (f"  {_age(finding, context)}", DIM),
        ]
        made.append(Row([*_tag(finding), *about], target(finding, context)))
        parts = line.wrap(finding.message, room.width - _INDENT)
        made += [Row([(" " * _INDENT + part, PLAIN)]) for part in parts]
    pane = RowsPane("Findings", made, room.width)
    pane.sortable = TABLE.valued
    pane.empty = "No findings."
    if context.cluster.findings and not found:
        pane.empty = no_match("findings", query.filter, [TABLE], context)
    return [pane]


VIEW = View("findings", page, TABLE, "findings", of_job=None, rows=selected, lists_findings=True)
