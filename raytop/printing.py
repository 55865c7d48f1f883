"""Everything but the live screen: one snapshot or many, from a cluster or a recording."""

import argparse
import contextlib
import itertools
import os
import time
from typing import Dict, Iterator, List, Optional

from raytop import formats, stdio, text
from raytop.errors import Problem, UsageError
from raytop.findings import check_status
from raytop.history import History
from raytop.model import ALIVE, UNREACHABLE, Cluster
from raytop.monitor import Monitor
from raytop.poller import Wants
from raytop.views import actors, catalog, graphics, themes
from raytop.views.context import Context, Query

_STARTED = time.monotonic()
_TIME_TO_PRINT_S = 0.5  # kept back from --timeout, for Python's start and for the output


class Printer:
    def __init__(self, options: argparse.Namespace, query: Query) -> None:
        self._options = options
        terminal = os.isatty(1)
        ascii_only = options.ascii or not stdio.speaks_utf8()
        plain = (
            options.no_color
            or os.environ.get("NO_COLOR")
            or os.environ.get("TERM", "dumb") == "dumb"
        )
        colours = 256 if "256" in os.environ.get("TERM", "") else 8
        looks = themes.looks(options.theme, colours) if terminal and not plain else None
        self._style = formats.Style(options.view, query, looks, ascii_only)
        self._glyphs = graphics.BLOCKS if terminal and not ascii_only else graphics.ASCII
        self._complaints: Dict[str, Optional[str]] = {}
        self.printed = 0
        self.status = 1

    def context(self, cluster: Cluster) -> Context:
        shown = catalog.narrowed(cluster, self._options.job, self._options.ignore)
        return Context(shown, History(), self._glyphs, cluster, bool(self._options.replay))

    def complain(self, topic: str, message: Optional[str]) -> None:
        """Once for each change: a batch would else repeat itself all night."""
        if message and message not in self._complaints.values():
            stdio.complain(message)
        self._complaints[topic] = message

    def print(self, cluster: Cluster) -> None:
        options, context = self._options, self.context(cluster)
        self.status = (
            check_status(context.cluster._replace(nodes=cluster.nodes)) if options.check else 0
        )
        if options.format == "json":
            pieces = formats.as_json(context, self._style)
        elif options.format == "csv":
            first = [] if self.printed else [formats.csv_header(self._style)]
            pieces = itertools.chain(first, formats.as_csv(context, self._style))
        elif options.format == "log":
            pieces = formats.as_log(context, self._style)
        elif options.format == "top-cluster":
            from raytop.views.top_cluster import top_cluster

            pieces = ["DEMO\n" * cluster.demo, top_cluster(context.cluster)]
        else:
            pieces = itertools.chain(
                ["\n"] * bool(self.printed), formats.as_text(context, self._style)
            )
        self.printed += 1
        stdio.output("".join(pieces))

    def print_report(self, report: str) -> None:
        self.printed, self.status = 1, 0
        stdio.output(text.to_ascii(report) if self._style.ascii else report)


def print_snapshots(options: argparse.Namespace, query: Query) -> int:
    printer = Printer(options, query)
    try:
        if options.replay:
            _print_recording(options, printer)
        else:
            _print_live(options, query, printer)
    except BrokenPipeError:
        pass
    except KeyboardInterrupt:
        if not printer.printed:
            raise
    return printer.status if printer.printed or not options.check else 3


def _count(options: argparse.Namespace) -> Optional[int]:
    """None: until interrupted."""
    if options.once or options.check:
        return 1
    endless = (
        options.batch or options.record or (options.format == "top-cluster" and not options.replay)
    )
    count: Optional[int] = options.count or (None if endless else 1)
    return count


def _print_live(options: argparse.Namespace, query: Query, printer: Printer) -> None:
    from raytop.connect import open_monitor

    count = _count(options)
    with contextlib.ExitStack() as stack:
        archive = None
        if options.record:
            from raytop.archive import Archive

            archive = stack.enter_context(
                contextlib.closing(Archive(options.record, options.interval))
            )
        monitor = stack.enter_context(contextlib.closing(open_monitor(options)))
        if options.debug:
            monitor.poller.on_bug = stdio.print_traceback
        for number, cluster in enumerate(_snapshots(monitor, options, query, printer), 1):
            if archive:
                archive.offer(cluster, time.monotonic(), always=count is not None)
                printer.complain("record", archive.error)
            if options.debug:
                stdio.complain("\n".join(map(str, cluster.sources)))
            _print_if_useful(cluster, options, printer, count == 1)
            if number == count:
                return


def _snapshots(
    monitor: Monitor, options: argparse.Namespace, query: Query, printer: Printer
) -> Iterator[Cluster]:
    wants = Wants(train=options.view == "train")
    first_at = time.monotonic() + options.window
    # --once ends within --timeout, counted from the start of the process.
    give_up = _STARTED + options.timeout - min(_TIME_TO_PRINT_S, options.timeout / 4)
    while True:
        started = time.monotonic()
        cluster = monitor.snapshot(wants, max(give_up - started, options.timeout / 4))
        if started >= first_at or not cluster.has_data:
            if options.view == "actors":
                before, wants = wants, _actor_wants(printer.context(cluster), query)
                if wants != before:
                    cluster = monitor.amend(wants, give_up - time.monotonic())
            yield cluster
        next_at = started + monitor.poller.interval_s
        monitor.idle((min(next_at, first_at) if started < first_at else next_at) - time.monotonic())
        give_up = time.monotonic() + options.timeout


def _actor_wants(context: Context, query: Query) -> Wants:
    rows = (
        context.cluster.actors
        if actors.needs_every_actor(query)
        else actors.TABLE.select(context, query)
    )
    return Wants(frozenset(actor.id for actor in rows if actor.state == ALIVE or actor.pid))


def _print_if_useful(
    cluster: Cluster, options: argparse.Namespace, printer: Printer, alone: bool
) -> None:
    for topic, message in _troubles(cluster, options.timeout).items():
        printer.complain(topic, message)
    # The table of top-cluster has a row for a host that does not answer.
    if not cluster.has_data and not (
        options.format == "top-cluster" and cluster.nodes and not alone
    ):
        return
    if options.job is not None:
        missing = _missing_job(cluster, options.job)
        if missing and alone:
            raise missing
        printer.complain("job", str(missing) if missing else None)
        if missing:
            return
    printer.print(cluster)


def _troubles(cluster: Cluster, timeout_s: float) -> Dict[str, Optional[str]]:
    """With no data at all, one cause is enough: every source has the same."""
    late = (
        f"{cluster.address or 'the hosts'} gave no answer within {timeout_s:g} s. "
        "Check the address, or raise --timeout."
    )
    failed = [source for source in cluster.sources if not source.ok]
    if cluster.has_data:
        down = any(source.name == "nodes" for source in failed)
        told = [
            each for each in failed if each.name == "nodes" or not (down or each.name == "metrics")
        ]
        troubles: Dict[str, Optional[str]] = dict.fromkeys(
            ("", *(each.name for each in cluster.sources))
        )
        return {**troubles, **{each.name: f"{each.name}: {each.error}" for each in told}}
    hosts = [
        f"{node.hostname}: {node.state_message}"
        for node in cluster.nodes
        if node.state == UNREACHABLE
    ]
    if hosts:
        return {"": f"no host answered. {'; '.join(hosts[:3])}" + "; ..." * (len(hosts) > 3)}
    errors = [
        source.error for source in failed if source.failing_s is not None or source.name == "raytop"
    ]
    return {"": errors[0] if errors else late if failed else f"{cluster.address} lists no nodes"}


def _missing_job(cluster: Cluster, wanted: str) -> Optional[Problem]:
    if catalog.job_label(cluster, wanted):
        return None
    if any(source.name == "jobs" and source.age_s is None for source in cluster.sources):
        return Problem(f"cannot find job {wanted}, since the list of jobs could not be read")
    labels: List[str] = [job.label for job in cluster.jobs]
    known = (
        f"There are {', '.join(labels[:8])}" + ", ..." * (len(labels) > 8)
        if labels
        else "There are none"
    )
    return UsageError(f"--job: there is no job '{wanted}'. {known}")


def _print_recording(options: argparse.Namespace, printer: Printer) -> None:
    from raytop.recording import Recording

    with contextlib.closing(Recording(options.replay)) as recording:
        if options.report:
            from raytop import report

            recorded = recording.snapshots(actors=bool(options.job))
            snapshots = (catalog.narrowed(each, None, options.ignore) for each in recorded)
            made = report.build_report(snapshots, options.job)
            said = (
                report.report_json(made) if options.format == "json" else report.report_text(made)
            )
            printer.print_report(said)
        elif options.batch or options.count:
            for cluster in itertools.islice(recording, options.count):
                _print_if_useful(cluster, options, printer, False)
        else:
            _print_if_useful(recording.last(), options, printer, True)
        printer.complain("skipped", recording.skipped and f"{options.replay}: {recording.skipped}")
