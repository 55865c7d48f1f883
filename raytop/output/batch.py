"""Everything but the live screen: one snapshot or many, from a cluster or a recording."""

import argparse
import contextlib
import itertools
import logging
import time
from typing import Iterator, Optional

from raytop import stdio
from raytop.connect import open_monitor
from raytop.model import Cluster
from raytop.options import first_deadline
from raytop.output import why
from raytop.output.printer import Printer
from raytop.output.recorder import BatchRecording
from raytop.polling.monitor import Monitor
from raytop.polling.poller import OnDemand
from raytop.recording import Recording
from raytop.report.tally import fields_needed


@contextlib.contextmanager
def _printer(options: argparse.Namespace) -> Iterator[Printer]:
    """A reader that has left, or a signal after the first snapshot, is a normal end."""
    printer = Printer(options)
    try:
        yield printer
    except BrokenPipeError:
        pass
    except KeyboardInterrupt:
        if not printer.printed:
            raise


def _count(options: argparse.Namespace) -> Optional[int]:
    """None: until interrupted."""
    if options.once or options.check:
        return 1
    endless = options.batch or options.record or options.format == "top-cluster"
    count: Optional[int] = options.count or (None if endless else 1)
    return count


def wanted_by(options: argparse.Namespace) -> OnDemand:
    return OnDemand(
        train=options.view == "train",
        view=options.view,
        recording=bool(options.record),
        jobs=frozenset(filter(None, (options.job, options.why))),
        only_job=None if options.record else options.why or options.job,
    )


def print_live(options: argparse.Namespace) -> int:
    count = _count(options)
    purpose = "batch" if count != 1 else "once" if options.why is None else "why"
    if options.check and purpose == "why":
        purpose = "batch"  # its exit status is about one job
    recording = BatchRecording(options, count) if options.record else None
    with contextlib.ExitStack() as stack:
        monitor = stack.enter_context(contextlib.closing(open_monitor(options, None, purpose)))
        if options.debug:
            monitor.poller.on_bug = stdio.print_traceback
            logging.getLogger("raytop").setLevel(logging.DEBUG)
            logging.getLogger("raytop").addHandler(logging.StreamHandler())
        monitor.begin(wanted_by(options))
        printer = stack.enter_context(_printer(options))
        if recording:
            stack.enter_context(recording)
        clusters = snapshots(monitor, options, printer)
        if options.why is not None:
            clusters = why.watched(monitor, clusters, wanted_by(options), options)
        for cluster in itertools.islice(clusters, count):
            last = cluster.slurm is not None and cluster.slurm.ended
            if recording:
                recording.offer(cluster, last)
                monitor.poller.interval_s = recording.interval_s(monitor.poller.interval_s)
                for topic, message in recording.troubles().items():
                    printer.complain(topic, message)
            if options.debug:
                stdio.complain("\n".join(map(str, cluster.sources)))
            printer.offer(cluster, alone=count == 1, unread=bool(recording and recording.is_unread))
            if last:
                if options.job or options.format in ("csv", "top-cluster"):  # they leave it out
                    ends = (each for each in cluster.findings if each.kind == "slurm_job_ended")
                    printer.complain("end", next((each.message for each in ends), None))
                break
    if recording and not recording.stored:
        return 3 if options.check else 1
    return printer.status


def snapshots(monitor: Monitor, options: argparse.Namespace, printer: Printer) -> Iterator[Cluster]:
    """One a round, from the end of --window on. The first round has begun."""
    on_demand, started = wanted_by(options), time.monotonic()
    first_at = started + options.window
    give_up = first_deadline(options)
    while True:
        cluster = monitor.finish(on_demand, max(give_up - started, options.timeout / 4))
        in_window = started < first_at
        if in_window and not cluster.has_data:
            printer.tell_troubles(cluster)  # a wrong address should not be a long silence
        elif not in_window:
            if options.view == "actors":
                before = on_demand
                on_demand = on_demand._replace(actor_ids=printer.actors_to_measure(cluster))
                if on_demand != before:
                    cluster = monitor.finish(on_demand, give_up - time.monotonic())
            yield cluster
        next_at = started + monitor.poller.interval_s
        monitor.idle((min(next_at, first_at) if in_window else next_at) - time.monotonic())
        started = time.monotonic()
        give_up = started + options.timeout
        if in_window and started >= first_at:
            monitor.poller.end_rests()  # a verdict must not rest on what we chose not to ask
        monitor.begin(on_demand)


def print_recording(options: argparse.Namespace) -> int:
    with _printer(options) as printer, contextlib.closing(Recording(options.replay)) as recording:
        if options.report:
            printer.print_report(recording.selected(fields_needed(bool(options.job))))
        elif options.batch or options.count:
            for cluster in itertools.islice(recording, options.count):
                printer.offer(cluster, alone=False)
        else:
            printer.offer(recording.last(), alone=True)
        printer.complain("skipped", recording.skipped and f"{options.replay}: {recording.skipped}")
    return printer.status
