"""Chooses, among the errors in a job's logs, the one that caused the others."""

import re
import signal
from typing import Dict, List, NamedTuple, Optional, Sequence, Set, Tuple

from raytop.logs import lines
from raytop.logs.error_kinds import EXIT, FOLLOWER, KILLED, LOST, PIPE, ROOT, TIMEOUT, WRAPPER
from raytop.logs.error_lines import DIED, HANDLED, LOGGED, OUTERMOST
from raytop.logs.error_reports import Error, Process, Report, Scan
from raytop.model import Cause
from raytop.text import mask

LONGEST_CAUSE = 500
_STEPS_TO_SURVIVE = 3
_BUFFERED_STEPS = 300  # a dead program's buffered stdout may follow its traceback
_LAST_WORDS = 100  # an error that may have been caught counts only this near its writer's end
_LAST_LINES = 3  # the same for a one-line message
_CONTROL_FLOW = r"(?:\w+\.)*(?:KeyError|AttributeError|IndexError|ValueError|Stop\w+|Empty)\b"
_MAY_BE_CAUGHT = "this is the last error in the log, but the program may have caught it"
_NOTES = {
    TIMEOUT: "the ranks that time out are waiting for another, which printed no error",
    FOLLOWER: "this follows from another process's end, whose own error is not in the log",
    WRAPPER: "this points to an earlier error, which is not in the log",
}


class Witness(NamedTuple):
    """A worker's own log, or Ray's message on its failed task (RAISED) or its death (DIED)."""

    process: Process
    text: str
    proof: int = LOGGED


class _Event(NamedTuple):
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


def cause_in(
    text: str, exit_code: Optional[int] = None, witnesses: Sequence[Witness] = ()
) -> Cause:
    """Why the job or the process that wrote `text` failed. `line` is None if nothing says."""
    scan = Scan(lines.parse(text))
    events = _events(scan, witnesses)
    ended_by = signal_name(exit_code)
    chosen = _choose(events, ended_by is not None)
    if chosen and chosen.role != EXIT:
        return _cause(chosen, events, scan)
    last = scan.complaint
    if last and not ended_by and not chosen and _is_last_word(last, scan):
        return Cause(_quoted(last.errors[0].line), last.errors[0].kind or "exception")
    return Cause(kind="signal" if ended_by else None)


def failure_in(text: str) -> Optional[Cause]:
    """The same for a job whose fate is unknown: None unless the log shows that it failed."""
    scan = Scan(lines.parse(text))
    events = _events(scan, ())
    if not any(_proves_failure(event, scan) for event in events):
        return None
    chosen = _choose(events, by_signal=False)
    if not chosen or chosen.role == EXIT:
        said = next((each.error.line for each in events if re.search(r"\d", each.error.line)), "")
        return Cause(note=f"the log says only: {_quoted(said)}" if said else None)
    return _cause(chosen, events, scan)


def signal_name(exit_code: Optional[int]) -> Optional[str]:
    """A negative exit code is a signal, and a shell reports one as 128 more than its number."""
    if exit_code is None or 0 <= exit_code <= 128:
        return None
    number = -exit_code if exit_code < 0 else exit_code - 128
    return next((each.name for each in signal.Signals if each == number and number < 32), None)


def summary(cause: Cause, exit_code: Optional[int]) -> str:
    """The cause's line, or else how the job ended."""
    if cause.line:
        return cause.line
    name = signal_name(exit_code)
    if name == "SIGKILL":
        how = f"killed by SIGKILL (exit code {exit_code}), as the kernel does when out of memory"
    elif name:
        how = f"killed by {name} (exit code {exit_code})"
    else:
        how = "" if exit_code is None else f"exit code {exit_code}"
    return f"{how}; no error recognised" if how else "no error recognised"


def _events(scan: Scan, witnesses: Sequence[Witness]) -> List[_Event]:
    """The witnesses come first: they wrote before the driver heard of it."""
    events: List[_Event] = []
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
) -> _Event:
    error = _first_telling(report.errors)
    process, stream = error.process, report.stream
    is_about_it = witness and witness.proof == DIED and process.pid is None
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
    return _Event(
        error, process, report, proof, order, is_final, survived, stream.lines - report.own_lines
    )


def _first_telling(errors: List[Error]) -> Error:
    """Of a chain, the first error that is neither a wrapper nor a library's own control flow."""
    for error, later in zip(errors, errors[1:]):
        translated = error.in_library and later.in_library and re.match(_CONTROL_FLOW, error.line)
        if error.role >= WRAPPER or (translated and later.role < WRAPPER and not error.kind):
            continue
        if " " in error.line or later.role >= WRAPPER:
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


def _is_last_word(report: Report, scan: Scan) -> bool:
    return report.stream.lines - report.own_lines < _LAST_LINES and scan.steps == report.steps


def _proves_failure(event: _Event, scan: Scan) -> bool:
    report = event.report
    if event.is_survived or event.proof == HANDLED or event.error.is_broadcast:
        return False
    if event.is_final:
        return event.proof < DIED or scan.steps - report.steps < _BUFFERED_STEPS
    if event.proof == DIED:
        # Ray replaces a dead worker, so its crash counts only if all then fell silent.
        is_last = scan.steps == report.steps and scan.calm_lines - report.calm_lines < _LAST_LINES
        return event.role != FOLLOWER and is_last
    # A script that could not be started ends on the shell's own line.
    is_shell = re.match(r"\S+: (?:line )?\d+: ", event.error.line)
    return bool(is_shell) and not report.stream.is_worker and scan.place == report.place


def _choose(events: List[_Event], by_signal: bool) -> Optional[_Event]:
    events = _without_aftermath([event for event in events if event.proof != HANDLED])
    events = [each for each in events if not each.error.is_broadcast or _is_felt(each, events)]
    final = _latest([event for event in events if event.is_final and not event.is_survived])
    if by_signal:
        final = [each for each in final if each.proof == DIED or each.lines_after < _LAST_WORDS]
    if any(event.role == ROOT for event in final):
        return _most_telling(final)
    # The job ended on an echo, or on nothing. Who died, by the last word on it?
    dead = {event.process.pid for event in final if event.role in (KILLED, LOST)} - {None}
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


def _is_felt(broadcast: _Event, events: List[_Event]) -> bool:
    """Whether this job lost something that may have been on that node."""
    own = [each for each in events if not each.error.is_broadcast and not each.is_survived]
    node = broadcast.process.node
    lost = [each for each in own if each.role in (KILLED, LOST)]
    if lost:
        return any(node is None or each.process.node in (None, node) for each in lost)
    return any(each.role in (TIMEOUT, FOLLOWER) and each.error.kind != "signal" for each in own)


def _comes_just_before(event: _Event, end: _Event) -> bool:
    """Some servers log a child's error and then kill themselves."""
    is_near = 0 <= event.lines_after - end.lines_after <= _LAST_LINES
    return is_near and event.report.stream is end.report.stream and end.role == KILLED


def _without_aftermath(events: List[_Event]) -> List[_Event]:
    """What comes after Slurm has stopped a job is the effect of its signal."""
    for place, event in enumerate(events):
        if " CANCELLED AT " in event.error.line and event.role == ROOT and not event.is_survived:
            return events[: place + 1]
    return events


def _latest(final: List[_Event]) -> List[_Event]:
    """Drops an error after which the same script went on to fail of something else."""
    last: Dict[object, _Event] = {}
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


def _is_plausible(event: _Event) -> bool:
    if event.is_survived or (event.proof >= OUTERMOST and not event.report.stream.is_worker):
        return False
    if event.proof > LOGGED:
        return event.proof < DIED
    error = event.error
    is_grave = error.frame or error.in_library or error.kind not in (None, "environment")
    return event.lines_after < (_LAST_WORDS if is_grave else _LAST_LINES)


def _unexplained(sure: List[_Event], events: List[_Event]) -> List[_Event]:
    """Without the deaths of ranks that had timed out or lost a peer: they are the victims."""
    waiting = [each for each in events if each.role in (TIMEOUT, FOLLOWER) and not each.is_survived]
    victims = {event.process.pid for event in waiting} - {None}
    timed_out = min((event.order for event in waiting if event.role == TIMEOUT), default=None)

    def is_victim(event: _Event) -> bool:
        if event.role not in (KILLED, LOST) or event.error.kind in ("node", "host_memory"):
            return False
        return event.process.pid in victims or (timed_out is not None and event.order > timed_out)

    return [event for event in sure if not is_victim(event)] + [
        event for event in waiting if event.role == TIMEOUT
    ]


def _most_telling(events: List[_Event]) -> Optional[_Event]:
    def key(event: _Event) -> Tuple[int, ...]:
        is_specific = event.role == KILLED and event.error.kind in ("node", "host_memory")
        return event.role, not is_specific, event.error.is_broadcast, event.proof <= LOGGED, event.order

    return min(events, key=key, default=None)


def _cause(chosen: _Event, events: List[_Event], scan: Scan) -> Cause:
    error, process, frame = chosen.error, chosen.process, chosen.error.frame
    for event in events:
        if _is_same_process(chosen, event):
            merged = (own if own is not None else new for own, new in zip(process, event.process))
            process = Process(*merged)  # type: ignore[arg-type]
            if not event.is_survived and event.proof > LOGGED:
                frame = frame or event.error.frame
    if process.pid is None and process.rank is not None:
        places = [place for place, rank in scan.ranks.items() if rank == process.rank]
        if places:
            process = process._replace(node=places[-1][0], pid=places[-1][1])
    waiting = [each for each in events if each.role in (TIMEOUT, FOLLOWER) and not each.is_survived]
    is_sure = any(event.proof >= OUTERMOST for event in events)
    line, note = _plain(error.line), _NOTES.get(chosen.role) if is_sure else _MAY_BE_CAUGHT
    kind: Optional[str] = error.kind or "exception"
    if chosen.role == TIMEOUT:
        process, frame, kind = Process(rank=_awaited_rank(waiting, scan)), None, "collective"
    elif chosen.role == FOLLOWER:
        process, frame = Process(), None
        if kind == "signal":
            note = "it was told to stop, by a user, a scheduler or a launcher"
    elif chosen.role == LOST:
        line, kind = _loss(line, process), error.kind if "worker process" not in line else None
    return Cause(
        line=_quoted(line),
        kind=kind,
        actor_id=process.actor_id,
        actor=process.name,
        rank=process.rank,
        node=process.node,
        pid=process.pid,
        frame=frame,
        followers=_followers(waiting, process) or None,
        note=note,
    )


def _is_same_process(chosen: _Event, other: _Event) -> bool:
    ours, theirs = chosen.process, other.process
    if ours.pid is not None and theirs.pid is not None:
        return ours.pid == theirs.pid and (
            None in (ours.node, theirs.node) or ours.node == theirs.node
        )
    if ours.rank is not None and theirs.rank is not None:
        return ours.rank == theirs.rank
    # A launcher names the process that failed first, after the lines that say why.
    return (
        "ChildFailedError" in other.error.line
        and not chosen.report.stream.is_worker
        and chosen.role == KILLED
    )


def _plain(line: str) -> str:
    """Names the signal in a launcher's exit code, and drops a node's long id."""
    code = re.search(r"(?:exitcode:|return code =) (-\d{1,2})\b", line)
    name = signal_name(int(code.group(1))) if code else None
    if code and name:
        return f"a process was killed by {name} (exit code {code.group(1)})"
    return re.sub(r"with node id: \w+ and address: (\S+) and node name: \S+", r"\1", line)


def _loss(line: str, process: Process) -> str:
    """Ray's message for a lost worker lists guesses, and they are not the cause."""
    if not re.search("(?:actor|worker) died (?:unexp|or was)|worker process has died", line):
        return line
    detail = line.partition("Worker exit detail: ")[2]
    if detail and "connection error code" not in detail:
        return f"{process.name or 'a worker'} died: {detail.partition('. ')[0]}"
    return f"{process.name or 'a worker'} died and printed no error, as after SIGKILL or os._exit"


def _awaited_rank(waiting: List[_Event], scan: Scan) -> Optional[int]:
    """The one rank that is behind the others, or the one that is missing among those that wait."""
    least = min(scan.behind.values(), default=None)
    behind = [rank for rank, work in scan.behind.items() if work == least]
    if len(behind) == 1 and len(scan.behind) > 2:
        return behind[0]
    ranks = {rank for each in waiting for rank in each.report.ranks or (each.process.rank,)}
    known = {rank for rank in ranks if rank is not None}
    if len(known) < 2 or any(event.report.repeats for event in waiting):
        return None
    size = max(*known, *scan.ranks.values()) + 1
    return next(iter(set(range(size)) - known)) if len(known) == size - 1 else None


def _followers(waiting: List[_Event], culprit: Process) -> int:
    """One rank may be told of by its pid and by its number, so the two are counted apart."""
    ranks: Set[Optional[int]] = set()
    pids: Set[Optional[int]] = set()
    folded = 0
    for event in waiting:
        if event.error.kind != "signal" and not event.error.line.startswith("ray."):
            ranks.update(event.report.ranks or (event.process.rank,))
            pids.add(event.process.pid)
            folded = max(folded, event.report.repeats and event.report.repeats + 1)
    return max(len(ranks - {None, culprit.rank}), len(pids - {None, culprit.pid}), folded)


def _quoted(line: str) -> str:
    return mask(line.strip())[:LONGEST_CAUSE]
