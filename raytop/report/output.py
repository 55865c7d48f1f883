"""A report as text and as JSON."""

import json
from typing import Iterator, List, Optional, Sequence

from raytop import text, units
from raytop.export import FORMAT
from raytop.findings.context import listed, plural
from raytop.model import CRITICAL, INFO, WARNING
from raytop.report.episodes import Episode
from raytop.report.tally import Report
from raytop.report.usage import JobUsage

_SEVERITIES = {CRITICAL: "CRIT", WARNING: "WARN"}
_ALL = "(all GPUs)"
_LINGERS_S = 60.0  # the most that a job's GPU memory outlasts it


def report_json(report: Report) -> str:
    """One line, with its newline."""
    fields = {"format": FORMAT, **report._asdict()}
    fields["jobs"] = [row._asdict() for row in report.jobs]
    fields["total"] = report.total._asdict() if report.total else None
    fields["findings"] = [episode._asdict() for episode in report.findings]
    return json.dumps(fields, separators=(",", ":")) + "\n"


def report_text(report: Report) -> str:
    """Times are local. Ends with a newline."""
    rows = [*report.jobs, *([report.total] if report.total else [])]
    lines = [*_heading(report), ""]
    header = ["JOB", "STATUS", "HELD", "BUSY", "UTIL", "GRAM", "KWH", "IDLE", "UNKNOWN"]
    lines += _table([header, *map(_usage_cells, rows)], numbers_from=2)
    lines += [
        "HELD, BUSY: GPU-hours, BUSY weighted by utilization. GRAM: one GPU's peak memory.",
        "IDLE: the longest stretch. UNKNOWN: time without data, left out of the rest.",
    ]
    lines += [_progress(row) for row in rows if row.last_step is not None]
    lines += [_crash_loop(row) for row in rows if row.restarts]
    lines += [note for row in rows for note in _notes(row)]
    lines.append("")
    unread = [each for each in report.findings if _is_polling_trouble(each)]
    shown = [f for f in report.findings if not _is_polling_trouble(f) and not _lingered(f, report)]
    if shown:
        header = ["FIRST SEEN", "FOR", "", "FINDING"]
        lines += _table([header, *map(_episode_cells, shown)], numbers_from=4)
    else:
        lines.append("No findings.")
    if any(episode.cleared is None for episode in shown):
        lines.append("+ still there in the last snapshot")
    if unread:
        longest, times = max(unread, key=_lasted_s), plural(len(unread), "time")
        lines.append(
            f"raytop could not read {listed(sorted({each.subject for each in unread}))} ({times}); "
            f"the longest, for {units.duration(_lasted_s(longest))}: {longest.message}"
        )
    if report.findings_omitted:
        lines.append(f"{plural(report.findings_omitted, 'later finding')} left out")
    return "\n".join(lines) + "\n"


def _is_polling_trouble(episode: Episode) -> bool:
    """A warning about one node is that node's trouble."""
    return episode.kind == "source_stale" and (episode.severity == INFO or not episode.node_id)


def _lingered(episode: Episode, report: Report) -> bool:
    """Whether it is only memory that a worker or a job gave back a moment after it ended."""
    if episode.kind != "gpu_unaccounted" or episode.cleared is None:
        return False
    ends = (row.end_time for row in report.jobs if row.end_time)
    near = any(abs(episode.first_seen - end) <= _LINGERS_S for end in ends)
    return episode.severity == INFO or (near and _lasted_s(episode) <= _LINGERS_S)


def _lasted_s(episode: Episode) -> float:
    return (episode.cleared or episode.last_seen) - episode.first_seen


def _crash_loop(row: JobUsage) -> str:
    parts = [plural(row.restarts or 0, "restart")]
    if row.furthest_step is not None:
        parts.append(f"furthest step {row.furthest_step}")
    if row.gpu_hours_lost:
        parts.append(f"{_decimal(row.gpu_hours_lost)} GPU-hours lost")
    return f"{row.name}: {', '.join(parts)}; last error: {row.restart_error or units.UNKNOWN}"


def _heading(report: Report) -> Iterator[str]:
    yield " ".join(filter(None, ["raytop report", "DEMO" if report.demo else None, report.address]))
    end = units.local_time(report.end_time, "%Y-%m-%d %H:%M:%S %Z")
    yield f"{units.local_time(report.start_time)} to {end}"
    times = f"{units.duration(report.seen_s)} seen, {units.duration(report.unknown_s)} unknown"
    if report.repeated_snapshots:
        times += f"; {plural(report.repeated_snapshots, 'repeat')} left out"
    yield f"{plural(report.snapshots, 'snapshot')}: {times}"


def _usage_cells(row: JobUsage) -> List[str]:
    readings = [
        units.whole(row.mean_util_percent, "%"),
        units.size(row.peak_gpu_mem_bytes),
        _decimal(row.energy_kwh),
        units.duration(row.longest_idle_s),
    ]
    if row.gpu_hours_held == 0 and row.peak_gpu_mem_bytes is None:
        readings = ["-"] * len(readings)
    status = "" if row.job is None else row.status or units.UNKNOWN
    hours = [_decimal(row.gpu_hours_held), _decimal(row.gpu_hours_busy)]
    return [row.name or _ALL, status, *hours, *readings, units.duration(row.unknown_s)]


def _progress(row: JobUsage) -> str:
    total = "" if row.total_steps is None else f" of {row.total_steps}"
    parts = [f"{row.step_unit}s {row.first_step} to {row.last_step}{total}"]
    if row.median_step_s:
        parts.append(f"{row.median_step_s:.3g}s a {row.step_unit}")
    parts += [f"last {name} {value:.4g}" for name, value in row.metrics.items()]
    return f"{row.name}: {', '.join(parts)}"


def _notes(row: JobUsage) -> Iterator[str]:
    for hours, what in ((row.gpu_hours_unrated, "utilization"), (row.gpu_hours_unmetered, "power")):
        if hours:
            yield f"{row.name or _ALL}: no {what} reading for {_decimal(hours)} of its GPU-hours"


def _episode_cells(episode: Episode) -> List[str]:
    return [
        units.local_time(episode.first_seen, "%m-%d %H:%M:%S"),
        units.duration(_lasted_s(episode)) + ("+" if episode.cleared is None else ""),
        _SEVERITIES.get(episode.severity, "info"),
        episode.message,
    ]


def _decimal(value: Optional[float]) -> str:
    if value is None:
        return units.UNKNOWN
    return "<0.01" if 0 < value < 0.005 else f"{value:.2f}"


def _table(rows: Sequence[List[str]], numbers_from: int) -> Iterator[str]:
    widths = [max(map(text.width, column)) for column in zip(*rows)]
    for row in rows:
        gaps = [" " * (width - text.width(cell)) for cell, width in zip(row, widths)]
        cells = [
            gap + cell if column >= numbers_from else cell + gap
            for column, (cell, gap) in enumerate(zip(row, gaps))
        ]
        yield "  ".join(cells).rstrip()
