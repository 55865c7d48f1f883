"""Chooses, among the errors in a job's logs, the one that caused the others."""

import re
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from raytop.logs import lines
from raytop.logs.error_kinds import FOLLOWER, KILLED, LOST, PIPE, ROOT, TIMEOUT, WRAPPER
from raytop.logs.error_lines import DIED, HANDLED, LOGGED, OUTERMOST
from raytop.logs.error_records import Error, Process, Report
from raytop.logs.error_reports import Scan

_STEPS_TO_SURVIVE = 3
_BUFFERED_STEPS = 300  # a dead program's buffered stdout may follow its traceback
_LAST_WORDS = 100  # an error that may have been caught counts only this near its writer's end
_LAST_LINES = 3  # the same for a one-line message
_CONTROL_FLOW = r"(?:\w+\.)*(?:KeyError|AttributeError|IndexError|ValueError|Stop\w+|Empty)\b"


class Witness(NamedTuple):
    """A worker's own log, or Ray's message on its failed task (RAISED) or its death (DIED)."""

    process: Process
    text: str
    proof: int = LOGGED


class Event(NamedTuple):
    error: Error
    process: Process
    report: Report
    proof: int
    order: int
    is_final: bool  # the driver or its launcher ended with it
    is_survived: bool
    lines_after: int  # by the same writer

    @property
    def role(self) -> int:
        return self.error.role


def events_of(scan: Scan, witnesses: Sequence[Witness]) -> List[Event]:
    """The witnesses come first: they wrote before the driver heard of it."""
    events: List[Event] = []
    for witness in witnesses:
        own = Scan(lines.parse(witness.text), witness.process)
        scan.behind.update(own.behind)
        if witness.proof > LOGGED and not own.reports:
            own.add_message(" ".join(witness.text.split()))
        events += [_event(report, own, scan, len(events), witness) for report in own.reports]
    start = len(events)
    return events + [_event(report, scan, scan, start + report.place) for report in scan.reports]


def _event(
    report: Report, scan: Scan, job: Scan, order: int, witness: Optional[Witness] = None
) -> Event:
    error = _first_telling(report.errors)
    process, stream = error.process, report.stream
    is_about_it = witness and witness.proof == DIED and (process.pid is None or error.killed)
    if witness and (process.pid == witness.process.pid or is_about_it):
        process = witness.process
    if report.ranks and process.rank is None:
        process = process._replace(rank=report.ranks[0])
    if process.rank is None:
        ranks = [
            rank
            for (node, pid), rank in job.ranks.items()
            if pid == process.pid and process.node in (None, node)
        ]
        process = process._replace(rank=ranks[0] if len(ranks) == 1 else None)
    proof = max(report.proof, witness.proof) if witness and witness.proof > LOGGED else report.proof
    is_final = not stream.is_worker and proof >= OUTERMOST and not error.is_broadcast
    survived = _is_survived(report, scan)
    return Event(
        error, process, report, proof, order, is_final, survived, stream.lines - report.own_lines
    )


def _first_telling(errors: List[Error]) -> Error:
    """Of a chain, the first error that is neither a wrapper nor a library's own control flow."""
    for error, later in zip(errors, errors[1:]):
        translated = error.in_library and later.in_library and re.match(_CONTROL_FLOW, error.line)
        if error.role >= WRAPPER or (translated and later.role < WRAPPER and not error.kind):
            continue
        if " " in error.line or not error.in_library or later.role >= WRAPPER:
            return error
    return errors[-1]


def _is_survived(report: Report, scan: Scan) -> bool:
    stream = report.stream
    own_steps, steps = stream.steps - report.own_steps, scan.steps - report.steps
    restarted = scan.started > report.place
    if restarted and scan.steps - scan.steps_at_start >= _STEPS_TO_SURVIVE:
        return True
    if report.proof == DIED and not stream.is_worker:
        return own_steps >= _BUFFERED_STEPS
    if scan.ended_well > report.place:
        return True
    if report.proof == OUTERMOST and not stream.is_worker:
        return own_steps >= _STEPS_TO_SURVIVE
    return steps >= _STEPS_TO_SURVIVE


def is_last_word(report: Report, scan: Scan) -> bool:
    return report.stream.lines - report.own_lines < _LAST_LINES and scan.steps == report.steps


def proves_failure(event: Event, scan: Scan) -> bool:
    report = event.report
    if event.is_survived or event.proof == HANDLED or event.error.is_broadcast:
        return False
    if event.is_final:
        return event.proof < DIED or scan.steps - report.steps < _BUFFERED_STEPS
    if event.proof == DIED:
        # Ray replaces a dead worker, so its crash counts only if all then fell silent.
        is_last = scan.steps == report.steps and scan.calm_lines - report.calm_lines < _LAST_LINES
        return event.role != FOLLOWER and is_last
    if report.stream.is_worker:
        return False
    if event.error.frame or event.error.in_library:
        return is_last_word(report, scan) and scan.calm_lines == report.calm_lines
    # A script that could not be started ends on the shell's own line.
    is_shell = re.match(r"\S+: (?:line )?\d+: ", event.error.line)
    return bool(is_shell) and scan.place == report.place


def choose(events: List[Event], by_signal: bool) -> Optional[Event]:
    events = _without_aftermath([event for event in events if event.proof != HANDLED])
    events = [each for each in events if not each.error.is_broadcast or _is_felt(each, events)]
    final = _latest([event for event in events if event.is_final and not event.is_survived])
    if by_signal:
        final = [each for each in final if each.proof == DIED or each.lines_after < _LAST_WORDS]
    if any(event.role == ROOT for event in final):
        return _most_telling(final)
    # The job ended on an echo, or on nothing. Who died, by the last word on it?
    ends = [each for each in events if each.role in (KILLED, LOST) and not each.is_survived]
    dead = {event.process.pid for event in ends} - {None}
    deaths = [
        event
        for event in events
        if not event.is_final
        and event.proof == DIED
        and (not event.is_survived or event.process.pid in dead)
    ]
    if by_signal and not final:
        deaths = [each for each in deaths if each.role == ROOT and each.error.kind == "host_memory"]
        return _most_telling(deaths)
    sure = _unexplained([*final, *deaths], events)
    best = _most_telling(sure)
    others = [event for event in events if _is_plausible(event)]
    if best and best.role <= PIPE and best.role != TIMEOUT:
        # An error that may have been caught explains only its own process's death.
        pids = {event.process.pid for event in sure if event.role == best.role} - {None}
        others = [
            event
            for event in others
            if event.role == ROOT and (event.process.pid in pids or _comes_just_before(event, best))
        ]
    if best and best.role == ROOT:
        return best
    if best and best.role >= PIPE:
        others += [
            each
            for each in events
            if each.is_final
            and each.proof == DIED
            and each.lines_after >= _BUFFERED_STEPS
            and each.role == ROOT
        ]
    return _most_telling([*sure, *others])


def _is_felt(broadcast: Event, events: List[Event]) -> bool:
    """Whether this job lost something that may have been on that node."""
    own = [each for each in events if not each.error.is_broadcast and not each.is_survived]
    node = broadcast.process.node
    lost = [each for each in own if each.role in (KILLED, LOST)]
    if lost:
        return any(node is None or each.process.node in (None, node) for each in lost)
    return any(each.role in (TIMEOUT, FOLLOWER) and each.error.kind != "signal" for each in own)


def _comes_just_before(event: Event, end: Event) -> bool:
    """Some servers log a child's error and then kill themselves."""
    is_near = 0 <= event.lines_after - end.lines_after <= _LAST_LINES
    return is_near and event.report.stream is end.report.stream and end.role == KILLED


def _without_aftermath(events: List[Event]) -> List[Event]:
    """What comes after Slurm has stopped a job is the effect of its signal."""
    for place, event in enumerate(events):
        if " CANCELLED AT " in event.error.line and event.role == ROOT and not event.is_survived:
            return events[: place + 1]
    return events


def _latest(final: List[Event]) -> List[Event]:
    """Drops an error after which the same script went on to fail of something else."""
    last: Dict[object, Event] = {}
    for event in final:
        if event.role == ROOT and event.error.kind != "signal" and not event.report.ranks:
            last[event.report.stream] = event
    ends = {event.report.stream: event for event in final}
    kept = []
    for event in final:
        stream = event.report.stream
        if event.proof < DIED and not event.report.ranks:
            went_on = event.lines_after - ends[stream].lines_after > 10 * _LAST_WORDS
            replaced = event.role == ROOT and last.get(stream, event).order > event.order
            if replaced or (went_on and ends[stream].role <= LOST):
                continue
        kept.append(event)
    return kept


def _is_plausible(event: Event) -> bool:
    if event.is_survived or (event.proof >= OUTERMOST and not event.report.stream.is_worker):
        return False
    if event.proof > LOGGED:
        return event.proof < DIED
    error = event.error
    is_grave = error.frame or error.in_library or error.kind not in (None, "environment")
    return event.lines_after < (_LAST_WORDS if is_grave else _LAST_LINES)


def _unexplained(sure: List[Event], events: List[Event]) -> List[Event]:
    """Without the deaths of ranks that had timed out or lost a peer: they are the victims."""
    waiting = [each for each in events if each.role in (TIMEOUT, FOLLOWER) and not each.is_survived]
    victims = {event.process.pid for event in waiting} - {None}
    timed_out = min((event.order for event in waiting if event.role == TIMEOUT), default=None)

    def is_victim(event: Event) -> bool:
        if event.role not in (KILLED, LOST) or event.error.kind in ("node", "host_memory"):
            return False
        return event.process.pid in victims or (timed_out is not None and event.order > timed_out)

    return [event for event in sure if not is_victim(event)] + [
        event for event in waiting if event.role == TIMEOUT
    ]


def _most_telling(events: List[Event]) -> Optional[Event]:
    def key(event: Event) -> Tuple[int, ...]:
        is_specific = event.role == KILLED and event.error.kind in ("node", "host_memory")
        return (
            event.role,
            not is_specific,
            event.error.is_broadcast,
            event.proof <= LOGGED,
            event.order,
        )

    return min(events, key=key, default=None)
