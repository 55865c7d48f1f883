"""Says why a job or a worker failed, from its logs."""

import re
import signal
from typing import List, Optional, Sequence, Set

from raytop.logs import lines
from raytop.logs.error_choice import Event, Witness, choose, events_of, is_last_word, proves_failure
from raytop.logs.error_kinds import (
    EXIT,
    FOLLOWER,
    KILLED,
    LOST,
    ROOT,
    TIMEOUT,
    WRAPPER,
    kind_of,
    role_of,
)
from raytop.logs.error_lines import LOGGED, OUTERMOST
from raytop.logs.error_records import Process
from raytop.logs.error_reports import Scan
from raytop.model import Cause
from raytop.text import mask

LONGEST_CAUSE = 500
_MAY_BE_CAUGHT = "the log does not prove that this error ended the job: it may have been caught"
_UNEXPLAINED = "died, and Ray does not know why"
_NOTES = {
    TIMEOUT: "the ranks that time out are waiting for another, which printed no error",
    FOLLOWER: "this follows from another process's end, whose own error is not in the log",
    WRAPPER: "this points to an earlier error, which is not in the log",
}


def cause_in(
    text: str, exit_code: Optional[int] = None, witnesses: Sequence[Witness] = ()
) -> Cause:
    """Why the job or the process that wrote `text` failed. `line` is None if nothing says."""
    scan = Scan(lines.parse(text))
    events = events_of(scan, witnesses)
    ended_by = signal_name(exit_code)
    chosen = choose(events, ended_by is not None)
    if chosen and chosen.role != EXIT:
        return _cause(chosen, events, scan)
    last = scan.complaint
    if last and not ended_by and not chosen and is_last_word(last, scan):
        return Cause(_quoted(last.errors[0].line), last.errors[0].kind or "exception")
    return Cause(kind="signal" if ended_by else None)


def failure_in(text: str) -> Optional[Cause]:
    """The same for a job whose fate is unknown: None unless the log shows that it failed."""
    scan = Scan(lines.parse(text))
    events = events_of(scan, ())
    if not any(proves_failure(event, scan) for event in events):
        return None
    chosen = choose(events, by_signal=False)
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


def is_echo(line: str) -> bool:
    """Whether it is the error of a rank that lost its peer."""
    return role_of(line) == FOLLOWER and kind_of(line) == "collective"


def summary(cause: Cause, exit_code: Optional[int], otherwise: str = "no error recognised") -> str:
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
    return f"{how}; {otherwise}" if how else otherwise


def _cause(chosen: Event, events: List[Event], scan: Scan) -> Cause:
    error, process, frame = chosen.error, chosen.process, chosen.error.frame
    if len(error.killed) > 1:
        # Ray lists all that it killed on that node, other jobs' workers too.
        pids = [pid for _, pid in sorted(error.killed, reverse=True)]
        own = {each.process.pid: each.process for each in events if each.process.actor_id}
        process = next((own[pid] for pid in pids if pid in own), process)
        chosen = chosen._replace(process=process)
    if chosen.role == ROOT:
        frames = (each.frame for each in chosen.report.errors if each.process == error.process)
        frame = frame or next(filter(None, frames), None)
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
    elif chosen.role == FOLLOWER and kind == "signal":
        note = "it was told to stop, by a user, a scheduler or a launcher"
        if process.pid is None:
            process, frame = Process(), None  # all ranks get that signal
    elif chosen.role == FOLLOWER:
        process, frame = Process(), None
    elif chosen.role == LOST:
        line, kind = _loss(line, process), error.kind
        if line.endswith(_UNEXPLAINED):
            note = "no error of its own was found, as after SIGKILL (often for memory) or os._exit"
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


def _is_same_process(chosen: Event, other: Event) -> bool:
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
    code = re.search(r"(?:exitcode:|return code =|with code) (-\d{1,2})\b", line)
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
    return f"{process.name or 'a worker'} {_UNEXPLAINED}"


def _awaited_rank(waiting: List[Event], scan: Scan) -> Optional[int]:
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


def _followers(waiting: List[Event], culprit: Process) -> int:
    """One rank may be told of by its pid and by its number, so the two are counted apart."""
    ranks: Set[Optional[int]] = set()
    pids: Set[Optional[int]] = set()
    folded = 0
    for event in waiting:
        if event.error.kind != "signal" and not event.error.line.startswith("ray."):
            ranks.update(event.report.ranks or (event.process.rank,))
            pids.add(event.process.pid)
            folded = max(folded, event.report.repeats and event.report.repeats + 1)
    if any(event.report.ranks for event in waiting):
        folded = 0  # Train's controller quotes each error, and Ray counts those copies too
    return max(len(ranks - {None, culprit.rank}), len(pids - {None, culprit.pid}), folded)


def _quoted(line: str) -> str:
    return mask(line.strip())[:LONGEST_CAUSE]
