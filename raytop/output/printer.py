"""Prints a snapshot in the chosen format, and says on stderr what it lacks."""

import argparse
import itertools
import os
from typing import Dict, FrozenSet, Iterator, List, Optional

from raytop import report, stdio, text
from raytop.errors import Problem, UsageError
from raytop.findings import check_status
from raytop.history import History
from raytop.model import ALIVE, UNREACHABLE, Cluster, Sources
from raytop.output import formats, why
from raytop.output.top_cluster import top_cluster
from raytop.views import actors, selection
from raytop.widgets import graphics, themes
from raytop.widgets.context import Context
from raytop.widgets.line import Line


class Printer:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        query = selection.make_query(options.view, options.filter, options.sort)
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
        self.status = 3 if options.check else 1

    def _context(self, cluster: Cluster) -> Context:
        options = self._options
        return selection.make_context(
            cluster, History(), self._glyphs, options, bool(options.replay)
        )

    def complain(self, topic: str, message: Optional[str]) -> None:
        """Once for each change: a batch would else repeat itself all night."""
        if message and message not in self._complaints.values():
            stdio.complain(message)
        self._complaints[topic] = message

    def actors_to_measure(self, cluster: Cluster) -> FrozenSet[str]:
        """Those that are printed, or all if the order or the filter depends on their statistics."""
        context, query = self._context(cluster), self._style.query
        everyone = actors.needs_every_actor(query)
        rows = context.cluster.actors if everyone else actors.TABLE.select(context, query)
        return frozenset(actor.id for actor in rows if actor.state == ALIVE or actor.pid)

    def tell_troubles(self, cluster: Cluster) -> None:
        for topic, message in _troubles(cluster, self._options.timeout).items():
            self.complain(topic, message)

    def offer(self, cluster: Cluster, alone: bool, unread: bool = False) -> None:
        """`alone`: no other snapshot will follow, so what is missing now is an error."""
        options = self._options
        self.tell_troubles(cluster)
        # The table of top-cluster has a row for a host that does not answer.
        lists_the_silent = options.format == "top-cluster" and cluster.nodes and not alone
        if not cluster.has_data and not lists_the_silent:
            return
        flag, wanted = ("--why", options.why) if options.why else ("--job", options.job)
        missing = None if wanted is None else _missing_job(cluster, wanted, flag)
        if missing and alone:
            raise missing
        self.complain("job", str(missing) if missing else None)
        if not missing and unread:
            self.printed, self.status = self.printed + 1, 0
        elif not missing:
            self._print(cluster)
        elif isinstance(missing, UsageError) and not self.printed:
            self.status = 2

    def _print(self, cluster: Cluster) -> None:
        options, context = self._options, self._context(cluster)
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
            pieces = ["DEMO\n" if cluster.demo else "", top_cluster(context.cluster)]
        elif options.why is not None:
            pieces = formats.rendered(why.page(context.cluster, options), self._style)
        else:
            pieces = itertools.chain(
                ["\n" if self.printed else ""], formats.as_text(context, self._style)
            )
        self.printed += 1
        stdio.output_pieces(pieces)

    def print_lines(self, lines: List[Line]) -> None:
        stdio.output_pieces(formats.rendered(lines, self._style))

    def print_report(self, snapshots: Iterator[Cluster]) -> None:
        options = self._options
        counted = (selection.narrowed(each, None, options.ignore) for each in snapshots)
        made = report.build_report(counted, options.job)
        said = report.report_json(made) if options.format == "json" else report.report_text(made)
        self.printed, self.status = 1, 0
        stdio.output(text.to_ascii(said) if self._style.ascii else said)


def _troubles(cluster: Cluster, timeout_s: float) -> Dict[str, Optional[str]]:
    """With no data at all, one cause is enough: every source has the same."""
    late = (
        f"{cluster.address or 'the hosts'} gave no answer within {timeout_s:g} s. "
        "Check the address, or raise --timeout."
    )
    if all(source.name == Sources.LOG_FILE for source in cluster.sources) and cluster.sources:
        late = f"the log was not read within {timeout_s:g} s: raise --timeout."
    failed = [source for source in cluster.sources if not source.ok]
    if cluster.has_data:
        down = any(source.name == Sources.NODES for source in failed)
        told = [
            each
            for each in failed
            if each.name == Sources.NODES or not (down or each.name == Sources.METRICS)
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
        source.error
        for source in failed
        if source.failing_s is not None or source.name == Sources.RAYTOP
    ]
    return {"": errors[0] if errors else late if failed else f"{cluster.address} lists no nodes"}


def _missing_job(cluster: Cluster, wanted: str, flag: str) -> Optional[Problem]:
    if selection.job_label(cluster, wanted) or not selection.wanted_label(cluster, wanted):
        return None
    if any(source.name == Sources.JOBS and source.age_s is None for source in cluster.sources):
        return Problem(f"cannot find job {wanted}, since the list of jobs could not be read")
    labels: List[str] = [job.title for job in cluster.jobs]
    known = (
        f"There are {', '.join(labels[:8])}" + ", ..." * (len(labels) > 8)
        if labels
        else "There are none"
    )
    return UsageError(f"{flag}: there is no job '{wanted}'. {known}")
