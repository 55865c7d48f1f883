"""Watches for as long as --why needs, and takes the stacks that --stacks asks for."""

import argparse
import math
import os
import shutil
import time
from typing import Dict, Iterator, List, Optional

from raytop import stdio
from raytop.diagnosis.case import Cases
from raytop.findings import peers
from raytop.model import LOG_NOT_READ, Cluster, Job, Sources
from raytop.options import first_deadline
from raytop.polling.monitor import Monitor
from raytop.polling.poller import OnDemand
from raytop.views import selection, why
from raytop.widgets.line import Line

READING_S = 5.5  # by then Ray has new readings
UNDATED_S = 15.0
LONGEST_WATCH_S = 40.0
_LOOK_EVERY_S = 1.0
_WIDEST, _UNWRAPPED = 120, 10_000


def watched(
    monitor: Monitor, first: Iterator[Cluster], on_demand: OnDemand, options: argparse.Namespace
) -> Iterator[Cluster]:
    """Yields one snapshot: the first that can tell, or the last of LONGEST_WATCH_S."""
    cluster = next(first)
    jobs = _running(cluster, options)

    def left_s() -> float:
        """A --timeout that the user gave bounds all of it."""
        return (
            first_deadline(options) + options.window - time.monotonic()
            if options.timeout_given
            else math.inf
        )

    if options.stacks and jobs:
        from raytop.sources.stacks import LONGEST_S

        on_demand = on_demand._replace(stacks=tuple((job.label, 1) for job in jobs))
        asked = time.monotonic()
        cluster = monitor.finish(on_demand, min(options.timeout + LONGEST_S, left_s()))
        if time.monotonic() - asked > READING_S and left_s() > _LOOK_EVERY_S:
            # The readings have aged meanwhile, and may pass for those of a silent node.
            monitor.poller.end_rests()
            cluster = monitor.snapshot(on_demand, min(options.timeout, left_s()))
    on_demand = on_demand._replace(jobs=frozenset(job.label for job in jobs))
    started, watch, is_told = time.monotonic() - options.window, Watch(), False
    read_at = time.monotonic()
    while watch.goes_on(cluster, _running(cluster, options), time.monotonic() - started):
        if left_s() < 2 * _LOOK_EVERY_S:
            stdio.complain("--timeout ended the watch; a longer one may show a slow or stuck rank")
            break
        if not is_told and os.isatty(2):
            stdio.complain(f"one look cannot tell; watching for up to {LONGEST_WATCH_S:.0f} s")
        is_told = True
        monitor.idle(_LOOK_EVERY_S)
        if any(job.log_note == LOG_NOT_READ for job in _running(cluster, options)):
            monitor.poller.end_rests()  # after a slow round, its turn would come too late
        if time.monotonic() - read_at >= peers.SAMPLE_S:
            # A slow head's rests would leave the watch with one or two readings.
            monitor.poller.end_rests(Sources.NODES, Sources.PROGRESS)
            read_at = time.monotonic()
        later = monitor.snapshot(on_demand, min(options.timeout, left_s()))
        if not later.has_data:
            break
        cluster = later
    yield cluster


def page(cluster: Cluster, options: argparse.Namespace) -> List[Line]:
    """Wrapped only for a terminal, so that a pipe gets each sentence on one line."""
    cells = min(shutil.get_terminal_size().columns, _WIDEST) if os.isatty(1) else _UNWRAPPED
    return why.page(cluster, _label(cluster, options), options.since, cells)


def _label(cluster: Cluster, options: argparse.Namespace) -> Optional[str]:
    return selection.wanted_label(cluster, options.why or options.job)


def _running(cluster: Cluster, options: argparse.Namespace) -> List[Job]:
    jobs = why.chosen(cluster, _label(cluster, options), options.since)
    return [job for job in jobs if job.status == "RUNNING" or (not job.status and cluster.nodes)]


class Watch:
    """Decides whether another look may change a diagnosis."""

    def __init__(self) -> None:
        self._odd_at_s: Dict[str, float] = {}

    def goes_on(self, cluster: Cluster, jobs: List[Job], watched_s: float) -> bool:
        cases = Cases(cluster)
        needed_s = [self._needed_s(job, cases, watched_s) for job in jobs]
        return watched_s < min(max(needed_s, default=0.0), LONGEST_WATCH_S)

    def _needed_s(self, job: Job, cases: Cases, watched_s: float) -> float:
        state = job.diagnosis.state if job.diagnosis else None
        if state not in ("progressing", "starting", "unknown"):
            return 0.0
        groups = cases.groups(job.label)
        sample = peers.sample(groups)
        if sample.awaited or sample.behind:
            self._odd_at_s[job.label] = watched_s
        # One reading may miss a straggler, and one that shows it may be chance.
        needed_s = READING_S if any(len(group.places) > 1 for group in groups) else 0.0
        if job.label in self._odd_at_s:
            needed_s = self._odd_at_s[job.label] + 2 * READING_S
        age_s = job.progress.age_s if job.progress else None
        if state == "unknown" and age_s is not None and age_s < UNDATED_S:
            return LONGEST_WATCH_S  # it is stepping, so the next steps will tell its pace
        if job.log_note == LOG_NOT_READ or (state == "unknown" and job.progress):
            return max(needed_s, UNDATED_S)
        return needed_s
