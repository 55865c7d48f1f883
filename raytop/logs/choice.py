"""Chooses the error that caused the others: the best of those that a few filters leave."""

import logging
import math
import re
from collections import Counter
from itertools import takewhile
from typing import Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

from raytop.logs import signatures
from raytop.logs.lines import likeness
from raytop.logs.runs import Run
from raytop.logs.signatures import (
    DIED,
    FOLLOWER,
    HANDLED,
    KILLED,
    LOGGED,
    LOST,
    OUTERMOST,
    ROOT,
    SYMPTOM,
    TIMEOUT,
    WRAPPER,
)
from raytop.logs.tracebacks import Error, Process, Report, Stream
from raytop.text import mask

STEPS_TO_SURVIVE = 3
LAST_LINES = 3  # a one-line message that may have been caught counts only this near the end
_LAST_WORDS = 100  # the same for a traceback
_EPILOGUE_LINES = 8  # that a shell script may print after its program has crashed
_LINES_OF_A_LAUNCH = 60  # more than a script and its scheduler print at their exit
_BUFFERED_STEPS = 300  # a dead program's buffered stdout may follow its traceback
_CONTROL_FLOW = (
    r"(?:\w+\.)*(?:(?:Key|Attribute|Index|Value|Timeout|\w+Decode|binascii\.)Error|Stop\w+|Empty)\b"
    r"|\S*HTTPError: HTTP Error 30\d"  # a redirect
)
_MOST_EXPLAINED = 20  # errors that lose for one reason
_log = logging.getLogger(__name__)


class Event(NamedTuple):
    """The telling error of one report, and what the rest of its run says of it."""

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

    @property
    def is_child_failure(self) -> bool:
        """torchrun gave up, because one of its ranks had failed."""
        return "ChildFailedError" in self.error.line

    @property
    def is_routine(self) -> bool:
        """A library logs it and goes on."""
        return any(each.signature.is_routine for each in self.report.errors)

    @property
    def is_stop(self) -> bool:
        """A user or a scheduler stopped the job, which did nothing wrong."""
        return self.error.signature.ending != "failed" and self.process.pid is None


def event_of(report: Report, run: Run, order: int) -> Event:
    error, stream = telling(report.errors), report.stream
    process = error.process
    if report.ranks and process.rank is None:
        process = process._replace(rank=report.ranks[0])
    is_final = not stream.is_worker and report.proof >= OUTERMOST and not error.is_broadcast
    survived, lines_after = _is_survived(report, run), stream.lines - report.end.own_lines
    return Event(error, process, report, report.proof, order, is_final, survived, lines_after)


def telling(errors: List[Error]) -> Error:
    """Of a chain, the first error that is neither a wrapper nor a library's own control flow."""
    for error, later in zip(errors, errors[1:]):
        is_flow = later.in_library and re.match(_CONTROL_FLOW, error.line) and not error.kind
        is_flow = is_flow and later.line != error.line  # a pool raises its worker's error again
        is_bare = " " not in error.line and error.signature.ending == "failed"
        is_translated = is_flow or is_bare or later.signature.ending != "failed"
        in_library = error.in_library or error.line.startswith("asyncio.")
        if error.role < WRAPPER and not (in_library and is_translated and later.role < WRAPPER):
            return error
    return errors[-1]


def _is_survived(report: Report, run: Run) -> bool:
    stream, end = report.stream, report.end
    own_steps, steps = stream.steps - end.own_steps, run.steps - end.steps
    last = run.last_notices
    if last[signatures.RESTART].place >= end.place > 0:
        return True
    if end.place < last["serving"].place < last["answered"].place:
        return True
    done = max(last[each] for each in signatures.ENDINGS)
    is_soon_after = done.place and 0 < report.place - done.place < _LAST_WORDS
    if is_soon_after and done.steps == run.steps and _is_teardown(report, run):
        return True
    resumed = last[signatures.RESUME]
    if resumed.place > end.place and run.steps - resumed.steps >= STEPS_TO_SURVIVE:
        return True
    if report.proof == DIED and not stream.is_worker:
        may_be_a_node = run.has_ray_apart and is_a_steps_exit(report.errors[0])
        return own_steps >= (STEPS_TO_SURVIVE if may_be_a_node else _BUFFERED_STEPS)
    if last[signatures.FINISHED].place > end.place:
        return True
    # A script says "done", or exits with 0, also after a crash, but then little comes between.
    went_on = stream.lines - end.own_lines
    may_be_caught = report.proof < OUTERMOST or stream.is_worker or went_on > _EPILOGUE_LINES
    # One that catches all errors only to print them exits with 0 too.
    is_printed_last = not (went_on or steps or stream.is_worker) and report.errors[-1].frame
    if last[signatures.EXITED].place > end.place and may_be_caught and not is_printed_last:
        return True
    is_done = last[signatures.SAYS_DONE].place > end.place
    is_done &= report.errors[-1].signature.ending != "interrupted" or stream.is_worker
    if report.proof == OUTERMOST and not stream.is_worker:
        has_run = is_done and not end.steps and went_on > _EPILOGUE_LINES
        driver = last["ray-driver"]  # an earlier command has failed, such as `ray status`
        has_run |= driver.place > end.place and run.calm_lines - driver.calm_lines > _LAST_WORDS
        return own_steps >= STEPS_TO_SURVIVE or has_run
    return steps >= STEPS_TO_SURVIVE or (is_done and (stream.is_worker or went_on >= LAST_LINES))


def is_a_steps_exit(error: Error) -> bool:
    """All that Slurm says of a step that could not start, gave up or was killed."""
    return bool(re.match(r"execve\(|srun: .*: (?:Exited with|Killed)", error.line))


def _is_teardown(report: Report, run: Run) -> bool:
    """When the work is done, the steps that ran Ray's nodes are stopped, and threads complain."""
    error = report.errors[0]
    is_sruns = error.line.startswith("srun: ") and (
        re.search(": (?:Terminated|Killed)", error.line)
        or any(
            e.signature.name == "step-cancelled" for each in run.reports[-9:] for e in each.errors
        )
    )
    is_told_to_stop = error.signature.name in ("sigterm", "step-cancelled", "head-gone")
    return bool(is_sruns) or is_told_to_stop or report.proof <= LOGGED


def is_last_word(report: Report, run: Run) -> bool:
    is_near = report.stream.lines - report.end.own_lines < LAST_LINES
    return is_near and run.steps == report.end.steps


def prove_failure(events: List[Event], run: Run) -> bool:
    proofs = [event for event in events if _proves_failure(event, run)]
    return bool(proofs) and not (all(each.is_final for each in proofs) and _is_launched_again(run))


def _proves_failure(event: Event, run: Run) -> bool:
    report, end = event.report, event.report.end
    if event.is_survived or event.proof == HANDLED or event.error.is_broadcast:
        return False
    if event.is_final:
        return event.proof < DIED or run.steps - end.steps < _BUFFERED_STEPS
    if event.proof == DIED:
        # Ray replaces a dead worker, so its crash counts only if all then fell silent.
        is_last = run.steps == end.steps and run.calm_lines - end.calm_lines < LAST_LINES
        return event.role != FOLLOWER and is_last
    if report.stream.is_worker and event.role == WRAPPER:  # an engine gives up on its workers
        return run.entries[-1].place == end.place and not run.steps
    if report.stream.is_worker or run.last_notices[signatures.RESTART].steps == run.steps > 0:
        return False
    if event.process.pid and run.last_notices["task-retried"].place:
        return False  # Ray prints each failed attempt of a task
    if event.is_routine:
        return False
    if event.error.frame or event.error.in_library or event.proof > LOGGED:
        is_last = is_last_word(report, run) and run.calm_lines == end.calm_lines
        return is_last and not _is_caught(event, run)
    # A script that could not be started, or a grave error, ends the log with its one line.
    return bool(event.error.kind) and run.entries[-1].place == end.place


def _is_launched_again(run: Run) -> bool:
    """Whether more follows than its buffer held: many losses, or much after a failed import."""
    last = run.reports[-1]
    after = takewhile(lambda each: each.place > last.end.place, reversed(run.entries))
    own = (each for each in after if each.step and each.line.writer == last.stream.writer)
    losses = sum("loss" in each.line.text.lower() for each in own)
    if last.proof == OUTERMOST and losses >= _BUFFERED_STEPS:
        return True
    error = last.errors[-1]
    is_at_import = error.line.startswith(("ImportError", "ModuleNotFoundError"))
    is_at_import &= (error.frame or "").startswith("<module>")
    return is_at_import and last.stream.lines - last.end.own_lines > _LINES_OF_A_LAUNCH


def _is_caught(event: Event, run: Run) -> bool:
    """A step's line follows, it is a server's, or the program has gone on after its like before."""
    report, last = event.report, run.entries[-1].step
    is_serving = run.last_notices["answered"].place > run.last_notices["shut-down"].place
    is_a_requests = is_serving and event.role == ROOT and not event.error.kind
    if is_a_requests or (last and not last.is_bar):
        return True
    first = next(each for each in run.reports if each.stream is report.stream)
    is_alike = likeness(telling(first.errors).line) == likeness(event.error.line)
    is_again = is_alike and first.end.steps < report.end.steps
    is_a_habit = first.proof == report.proof == LOGGED and bool(first.errors[0].frame)
    return is_again or (is_a_habit and report.place - first.end.place > LAST_LINES)


# Each filter is given the errors that are left, and says which of them lose.
_Loses = Callable[[Event], bool]


def _handled(events: List[Event]) -> _Loses:
    """the program said that it went on"""
    return lambda event: event.proof == HANDLED


def _earlier_launch(events: List[Event]) -> _Loses:
    """its launcher gave up, and one of its ranks has since died again of an error of its own"""
    first_deaths: Dict[Stream, int] = {}
    gave_up = start = -1
    for event in events:
        stream = event.report.stream
        if event.is_child_failure:
            gave_up = event.order
        elif stream.writer.rank is not None and event.proof == DIED:
            is_again = first_deaths.setdefault(stream, event.order) < gave_up
            if is_again and event.role == ROOT and not event.error.signature.may_follow:
                start = gave_up
    return lambda event: event.order <= start


def _aftermath(events: List[Event]) -> _Loses:
    """it came after the job was stopped, or is the shell's after the program had died"""
    stops = [each for each in events if each.is_stop and each.is_final and not each.is_survived]
    # A launcher also sends SIGTERM to the other ranks, before it says which one failed.
    first = min((each.order for each in stops if each.role <= KILLED), default=math.inf)
    deaths = (
        each for each in events if each.is_final and each.proof == DIED and each.role < WRAPPER
    )
    any_first = min((each.order for each in (*stops, *deaths)), default=math.inf)
    stopped = min((each.order for each in stops), default=math.inf)

    def loses(event: Event) -> bool:
        if is_shells(event):
            return event.order > any_first
        return event.order > (stopped if event.role == LOST else first)

    return loses


def is_shells(event: Event) -> bool:
    return event.proof == LOGGED and event.error.signature.name == "environment"


def _another_jobs(events: List[Event]) -> _Loses:
    """Ray tells it to every job, and this job lost nothing on that node"""
    own = [each for each in events if not each.error.is_broadcast and not each.is_survived]
    nodes = {each.process.node for each in own if each.role in (KILLED, LOST)}
    is_unexplained = all(each.role > LOST for each in events if not each.error.is_broadcast)
    victims = (TIMEOUT, FOLLOWER, WRAPPER) if is_unexplained else (TIMEOUT, FOLLOWER)
    has_raised = any(each.role == ROOT and each.proof >= signatures.RAISED for each in own)
    has_lost = any(e.role in victims or e.error.kind == "node" for e in own if not e.is_stop)
    if has_lost and not has_raised:
        nodes = nodes or {None}
    return lambda event: (
        event.error.is_broadcast
        and not (nodes and (None in nodes or event.process.node in (None, *nodes)))
    )


def _survived(events: List[Event]) -> _Loses:
    """the job went on after it"""
    dead = {
        each.process.pid for each in events if each.role in (KILLED, LOST) and not each.is_survived
    }
    # Other ranks' steps can follow a death, if a launcher then reports only its effects.
    left = [each for each in events if not each.is_survived]
    is_unexplained = bool(left) and all(each.role >= SYMPTOM and not each.is_stop for each in left)
    last_root = next((each for each in events[::-1] if each.is_final and each.role == ROOT), None)
    points_back = all(each.role >= WRAPPER for each in left)
    points_back &= any(each.role == WRAPPER and each.is_final for each in events)

    def is_meant(event: Event) -> bool:
        if event.is_final:
            is_buffered = event.proof == DIED and event.lines_after >= _BUFFERED_STEPS
            is_last = event is last_root and event.lines_after < _LAST_WORDS
            return is_unexplained and event.role == ROOT and (is_buffered or is_last)
        if event.proof == DIED:
            return event.process.pid is not None and event.process.pid in dead
        # Tune goes on with the other trials, and at last points back.
        is_raised = event.proof == signatures.RAISED or event.report.stream.is_worker
        is_a_threads = bool(event.error.frame) and event.lines_after < _LAST_WORDS
        return points_back and (is_raised or is_a_threads)

    return lambda event: event.is_survived and not is_meant(event)


def _rare(events: List[Event]) -> _Loses:
    """a sweep failed, and most of its trials had another error"""
    if not any(each.error.signature.name == "trials" for each in events):
        return lambda event: False
    times = Counter(likeness(each.error.line) for each in events if each.role == ROOT)
    fewest = max(times.values(), default=0) / 2
    return lambda event: (
        event.role == ROOT and not event.is_final and times[likeness(event.error.line)] < fewest
    )


def _replaced(events: List[Event]) -> _Loses:
    """the same script went on, and failed of something else"""
    final = [each for each in events if each.is_final and not each.report.ranks]
    ends = {each.report.stream: each for each in final}
    roots = {
        each.report.stream: each
        for each in final
        if each.role == ROOT and not each.is_stop and each.error.kind != "signal"
    }

    unranked = [each for stream, each in roots.items() if stream.writer.rank is None]
    last_place = max((each.report.place for each in unranked), default=0)

    def loses(event: Event) -> bool:
        if event.report.stream.writer.rank is not None and event.role == ROOT:
            return last_place > event.report.place + 10 * _LAST_WORDS  # an earlier launch's
        if not event.is_final or event.proof == DIED or event.report.ranks:
            return False
        end, root = ends[event.report.stream], roots.get(event.report.stream, event)
        went_on = event.lines_after - end.lines_after > 10 * _LAST_WORDS and end.role <= LOST
        # A launcher's ranks share a stream, and of their errors the first tells most.
        is_launched = end.role == signatures.EXIT and end.is_child_failure
        return went_on or (event.role == ROOT and root.order > event.order and not is_launched)

    return loses


def _far_from_the_end(events: List[Event]) -> _Loses:
    """it may have been caught, and its writer printed much more"""

    def loses(event: Event) -> bool:
        error = event.error
        is_grave = error.frame or error.in_library or error.kind not in (None, "environment")
        return event.proof == LOGGED and event.lines_after >= (
            _LAST_WORDS if is_grave else LAST_LINES
        )

    return lambda event: event.role != TIMEOUT and loses(event)


def _victim(events: List[Event]) -> _Loses:
    """it died after it had timed out or lost a peer"""
    waiting = [each for each in events if each.role in (TIMEOUT, FOLLOWER)]
    victims = {each.process.pid for each in waiting} - {None}
    timed_out = min((each.order for each in waiting if each.role == TIMEOUT), default=None)

    def loses(event: Event) -> bool:
        is_later = timed_out is not None and event.order > timed_out
        if event.role not in (KILLED, LOST) or event.error.kind in ("node", "host_memory"):
            return event.is_stop and is_later
        return event.process.pid in victims or is_later

    return loses


def _unrelated(events: List[Event]) -> _Loses:
    """it may have been caught, and what ended the job happened to another process"""
    sure = [each for each in events if each.is_final or each.proof == DIED or each.role == TIMEOUT]
    end = min(sure, key=_rank, default=None)
    if end is None or end.role > LOST:
        return lambda event: False
    pids = {each.process.pid for each in sure if each.role == end.role} - {None}

    def explains(event: Event, end: Event) -> bool:
        # Some servers log a child's error and then kill themselves.
        is_near = 0 <= event.lines_after - end.lines_after <= LAST_LINES and not end.is_stop
        is_just_before = is_near and event.report.stream is end.report.stream and end.role == KILLED
        # An actor's lines hold its children's, and one of them may tell of another's death.
        pid = event.report.stream.writer.pid
        is_its_child = end.role == LOST and pid is not None and pid == end.report.stream.writer.pid
        return event.role == ROOT and (event.process.pid in pids or is_just_before or is_its_child)

    return lambda event: (
        not event.is_final and event.proof < DIED and not (end and explains(event, end))
    )


def _out_of_memory(events: List[Event]) -> _Loses:
    """it crashed by a signal, and another line says that the job ran out of memory"""
    has_run_out = any(map(is_memory_kill, events))
    return lambda event: has_run_out and event.role == ROOT and event.error.kind == "signal"


def is_memory_kill(event: Event) -> bool:
    return (event.proof, event.role, event.error.kind) == (DIED, ROOT, "host_memory")


def _not_the_signal(events: List[Event]) -> _Loses:
    """a signal ended the driver, and this does not say why"""

    def is_last(event: Event) -> bool:
        return event.is_final and (event.proof == DIED or event.lines_after < _LAST_WORDS)

    if any(map(is_last, events)):
        return lambda event: event.is_final and not is_last(event)
    return lambda event: not is_memory_kill(event)


_FILTERS = (
    _handled,
    _earlier_launch,
    _aftermath,
    _another_jobs,
    _survived,
    _rare,
    _replaced,
    _far_from_the_end,
    _victim,
    _unrelated,
    _out_of_memory,
)


def _rank(event: Event) -> Tuple[int, ...]:
    """The most telling role first; then the surest, and then the earliest."""
    is_specific = event.role == KILLED and event.error.kind in ("node", "host_memory")
    doubt = (not event.is_final, event.proof < DIED and not event.is_final)
    doubt = doubt if event.role == ROOT else (False, False)
    is_broadcast, is_logged = event.error.is_broadcast, event.proof <= LOGGED
    return (event.role, not is_specific, is_broadcast, *doubt, is_logged, event.order)


def choose(
    events: List[Event], by_signal: bool = False, is_explained: bool = False
) -> Optional[Event]:
    verdicts: List[Tuple[List[Event], Optional[str]]] = []
    for rule in (*_FILTERS, _not_the_signal) if by_signal else _FILTERS:
        loses = rule(events)
        lost = [event for event in events if loses(event)]
        verdicts.append((lost, rule.__doc__))
        events = [event for event in events if not loses(event)] if lost else events
    events = sorted(events, key=_rank)
    verdicts.append((events[1:], "another error tells more, is surer, or came first"))
    if is_explained and _log.isEnabledFor(logging.DEBUG):
        for lost, why in verdicts:
            _explain(lost, f"lost: {why}")
        _explain(events[:1], "is the cause")
    return events[0] if events else None


def _explain(events: Sequence[Event], why: str) -> None:
    times: Dict[str, int] = {}
    for event in events:
        line = mask(event.error.line)[:120]
        times[line] = times.get(line, 0) + 1
    for line, count in list(times.items())[:_MOST_EXPLAINED]:
        _log.debug("%r%s %s", line, f" ({count} times)" * (count > 1), why)
