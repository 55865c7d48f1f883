"""Says how a job or a worker ended and why, from its logs."""

import re
import signal
from itertools import islice, takewhile
from typing import Dict, List, NamedTuple, Optional, Sequence, Set, Tuple, Union

from raytop.logs import split, steps
from raytop.logs.choice import (
    LAST_LINES,
    Event,
    choose,
    event_of,
    is_memory_kill,
    is_shells,
    prove_failure,
)
from raytop.logs.lines import Writer, likeness
from raytop.logs.runs import Entry, Run
from raytop.logs.signatures import (
    DIED,
    EXIT,
    FINISHED,
    FOLLOWER,
    KILLED,
    LOGGED,
    LOST,
    OUTERMOST,
    RAISED,
    ROOT,
    SAYS_DONE,
    SYMPTOM,
    TIMEOUT,
    WRAPPER,
    notice_of,
    signature_of,
)
from raytop.logs.tracebacks import Error, Process, Stream
from raytop.model import Cause
from raytop.text import mask

__all__ = ["DIED", "RAISED", "Process", "Witness", "cause_in", "failure_in", "is_echo", "summary"]

LONGEST_CAUSE = 500
COMPLAINT = re.compile(r"^.{0,100}?(?:ERROR|CRITICAL|FATAL|^[Ee]rror:|^fatal:)\W.{8}")
_MAY_BE_CAUGHT = "the log does not prove that this error ended the job: it may have been caught"
_UNEXPLAINED = "died, and Ray does not know why"
_NOTES = {
    TIMEOUT: "the ranks that time out are waiting for another, which printed no error",
    FOLLOWER: "this follows from another process's end, whose own error is not in the log",
    WRAPPER: "this points to an earlier error, which raytop did not find in the log",
}
_Texts = Union[str, Sequence[str]]  # a log, or a job's several files


class Witness(NamedTuple):
    """A worker's own log, or Ray's message on its failed task (RAISED) or its death (DIED)."""

    process: Process
    text: str
    proof: int = LOGGED


def cause_in(
    texts: _Texts, exit_code: Optional[int] = None, witnesses: Sequence[Witness] = ()
) -> Cause:
    """Why the job or the process that wrote this failed. `line` is None if nothing says."""
    return Errors(last_runs(texts), witnesses, is_explained=True).cause(
        signal_name(exit_code) is not None
    )


def failure_in(texts: _Texts) -> Optional[Cause]:
    """The same for a job whose fate is unknown: None unless the log shows that it failed."""
    failure = Errors(last_runs(texts)).failure()
    return failure[1] if failure else None


def last_runs(texts: _Texts) -> List[Run]:
    return [split.read(text)[-1] for text in ([texts] if isinstance(texts, str) else texts)]


class Errors:
    """The errors in the files of one run, and in its witnesses."""

    def __init__(
        self, files: Sequence[Run], witnesses: Sequence[Witness] = (), is_explained: bool = False
    ) -> None:
        """`is_explained` has --debug say why each error lost."""
        self._files, self._is_explained = list(files), is_explained
        self._is_proved = False
        events: List[Event] = []
        for witness in witnesses:  # they come first: they wrote before the driver heard of it
            (run,) = split.read(witness.text, own=witness.process)
            if witness.proof > LOGGED and not run.reports and witness.text.strip():
                Stream(Writer(), run.reports, witness.process).add_error(
                    " ".join(witness.text.split())
                )
            events += [_witnessed(event_of(each, run, 0), witness) for each in run.reports]
            self._files.append(run)
        for run in files:
            own = [event_of(report, run, 0) for report in run.reports]
            self._is_proved |= prove_failure(own, run)
            events += own
        self._workers = {  # as Ray Train lists them
            (fact["ip"], int(fact["pid"])): int(fact["rank"])
            for _, fact in self._facts("train-rank")
        }
        self._ranks_by_pid: Dict[Optional[int], List[Tuple[str, int]]] = {}
        for (node, pid), rank in self._workers.items():
            self._ranks_by_pid.setdefault(pid, []).append((node, rank))
        # With one launcher a node, srun's label is the node's number. A lone task is no rank.
        self._tasks_are_ranks = not any(_is_launchers(each) for each in events) and (
            any(each.process.task for each in events)
            or any(writer.task for run in files for writer in run.streams)
        )
        self.events = [
            event._replace(order=order, process=self._ranked(event.process))
            for order, event in enumerate(events)
        ]

    def _facts(self, name: str) -> List[Tuple[Writer, Dict[str, str]]]:
        return [fact for run in self._files for fact in run.facts(name)]

    def _file_of(self, event: Event) -> Run:
        return next(each for each in self._files if event.report in each.reports)

    def _ranked(self, process: Process) -> Process:
        if process.rank is not None:
            return process
        listed = self._ranks_by_pid.get(process.pid, ())
        ranks = [rank for node, rank in listed if process.node in (None, node)]
        task = process.task if self._tasks_are_ranks else None
        return process._replace(rank=ranks[0] if len(ranks) == 1 else task)

    def cause(self, by_signal: bool = False) -> Cause:
        """For a job that is known to have failed."""
        chosen = choose(self.events, by_signal, self._is_explained)
        if chosen and chosen.role != EXIT:
            return self._described(chosen)
        return Cause(kind="signal") if by_signal else self._complaint(chosen)

    def failure(self) -> Optional[Tuple[str, Cause]]:
        """How it ended and why, if the log proves that it did not end well."""
        chosen = choose(self.events, False, self._is_explained) if self._is_proved else None
        if chosen is None:
            return None
        if chosen.role != EXIT:
            ending = chosen.error.signature.ending if chosen.is_stop else "failed"
            return ending, self._described(chosen)
        return "failed", self._complaint(chosen)

    def before_the_stop(self) -> Optional[Cause]:
        """An error that it had not got over, and which may be why its user ended it."""
        stop = choose(self.events)
        return self._briefly(self._trouble_before(stop)) if stop else None

    def between(self, start: int, end: int) -> Optional[Cause]:
        """Why an attempt ended between these two lines."""
        near = (each for each in self.events if start < each.report.place < end)
        chosen = choose([each._replace(is_survived=False, lines_after=0) for each in near])
        return self._briefly(chosen)

    def _briefly(self, chosen: Optional[Event]) -> Optional[Cause]:
        """For an error that did not end the job."""
        return self._described(chosen)._replace(note=None, followers=None) if chosen else None

    def _complaint(self, exit_event: Optional[Event]) -> Cause:
        """What the driver logged as an error, if these were its last words."""
        note = exit_event and f"raytop finds only: {_quoted(exit_event.error.line)}"
        for run in self._files:
            end = exit_event.report.place if exit_event and exit_event.report in run.reports else 0
            said = _last_said(run, end)
            for entry in reversed(said):
                notice = notice_of(entry.line.text)
                is_telling = notice and notice.name in ("shell", "says-failed") and end
                if is_telling or (not entry.in_report and COMPLAINT.match(entry.line.text)):
                    row = signature_of(entry.line.text)
                    return Cause(
                        _quoted(entry.line.message), row.kind or "exception", advice=row.advice
                    )
            if end and len(said) > 1 and not (said[-2].notice or said[-2].in_report):
                note = f"{note}, after: {_quoted(said[-2].line.message)[:200]}"  # of `sys.exit`
        return Cause(note=note)

    def _described(self, chosen: Event) -> Cause:
        error = chosen.error
        process, frame = self._culprit(chosen)
        waiting = [e for e in self.events if e.role in (TIMEOUT, FOLLOWER) and not e.is_survived]
        # An engine that gives up says so by an error that points to its worker's.
        has_given_up = self._is_proved and self.events[-1].role == WRAPPER
        is_sure = has_given_up or any(event.proof >= OUTERMOST for event in self.events)
        # Ranks that write at once may cut a message off from its class.
        whole = (e.error.line for e in self.events if e.error.line.startswith(f"{error.line}: "))
        line = _plain(next(whole, error.line))
        note = _NOTES.get(chosen.role) if is_sure else _MAY_BE_CAUGHT
        kind: Optional[str] = error.kind or "exception"
        advice = error.signature.advice
        if chosen.role == TIMEOUT:
            process, frame = Process(rank=self._awaited_rank(waiting)), None
        elif chosen.role == FOLLOWER and kind == "signal":
            line = _loss(line, process)
            note = "it was told to stop, by a user, a scheduler or a launcher"
        elif chosen.role == LOST:
            line, kind = _loss(line, process), error.kind
            if line.endswith(_UNEXPLAINED):
                note = (
                    "no error of its own was found, as after SIGKILL (often for memory) or os._exit"
                )
        elif chosen.error.signature.ending in ("time_limit", "preempted"):
            trouble = self._trouble_before(chosen)
            note = _also_logged(trouble.error.line) if trouble else note
            if trouble and not trouble.is_routine:
                advice = "see whether that error held it up, before you resume"
        elif any(each.error.kind == "time_limit" for each in self.events):
            note = "the job did not exit after this error, but ran on to its time limit"
        else:
            kills = (e for e in self.events if is_memory_kill(e) and not e.is_survived)
            also = (_also_logged(each.error.line) for each in kills if kind != "host_memory")
            note = self._kernels_word(error) or next(also, note) or self._end_before(chosen)
            note = self._bad_set_up(chosen) or note
        if chosen.role in (LOST, SYMPTOM):
            note = self._step_lost_before(chosen) or note
        if chosen.is_stop or (chosen.role == FOLLOWER and kind != "signal"):
            process, frame = Process(), None  # all ranks get such an error
        # torch may print an error again, with its rank
        ranks = {*self._ranks_with(error), process.rank} - {None}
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
            advice=advice,
            same_error=len(ranks) - 1 if len(ranks) > 1 else None,
        )

    def _ranks_with(self, error: Error) -> Set[Optional[int]]:
        """Each rank's message has its own numbers, and one about memory its own units too."""
        like = likeness(error.line)
        return {
            rank
            for each in self.events
            if each.role == ROOT and not each.is_survived
            if each.error.kind == error.kind == "gpu_memory" or likeness(each.error.line) == like
            for rank in each.report.ranks or (each.process.rank,)
        }

    def _kernels_word(self, error: Error) -> Optional[str]:
        """CUDA's own message does not say which assertion failed."""
        said = self._facts("kernel-assert") if error.signature.name == "device-assert" else []
        return _quoted(f"a kernel said: {said[0][1]['said']}") if said else None

    def _bad_set_up(self, chosen: Event) -> Optional[str]:
        """A shell goes on, with other packages, if `conda activate` or `module load` fails."""
        earlier = self.events[: chosen.order] if chosen.error.kind == "environment" else []
        return next((_also_logged(e.error.line) for e in earlier if is_shells(e)), None)

    def _step_lost_before(self, chosen: Event) -> Optional[str]:
        """That step may have run one of Ray's nodes."""
        run = self._file_of(chosen)
        ended = (entry for entry, _ in run.named("tidy-up") if entry.place < chosen.report.place)
        said = next((each.line.text for each in ended if "*** STEP" in each.line.text), None)
        return said and f"before that, Slurm had ended a step: {_quoted(said[said.index('*') :])}"

    def _end_before(self, chosen: Event) -> Optional[str]:
        """If only a later stage has failed, its training need not be run again."""
        run = self._file_of(chosen)
        for entry, at in reversed(run.meaning(FINISHED, SAYS_DONE)):
            is_before = entry.place < chosen.report.place and not entry.is_trailer
            if is_before and at.steps == run.steps > 0:
                said = f"after its last step it had logged: {_quoted(entry.line.message)[:200]}"
                return said if steps.read(run.entries, None).points else None
        return None

    def _trouble_before(self, stop: Event) -> Optional[Event]:
        """A job may run out of time, or be stopped, because a part of it had failed."""

        def is_trouble(event: Event) -> bool:
            error = event.error
            is_grave = event.role <= TIMEOUT and (event.proof >= RAISED or bool(error.frame))
            is_own = error.signature.ending == "failed" and not error.is_broadcast
            is_before = event.order < stop.order or error.kind == "host_memory"  # Slurm's is last
            return is_grave and is_own and is_before and not event.is_survived

        return choose(list(filter(is_trouble, self.events)))

    def _culprit(self, chosen: Event) -> Tuple[Process, Optional[str]]:
        """All that the log says of the process that had this error, and where it was."""
        error, process, frame = chosen.error, chosen.process, chosen.error.frame
        if len(error.killed) > 1:
            # Ray lists all that it killed on that node, other jobs' workers too.
            own = {each.process.pid: each.process for each in self.events if each.process.actor_id}
            pids = [pid for _, pid in sorted(error.killed, reverse=True)]
            process = next((own[pid] for pid in pids if pid in own), process)
        if chosen.report.is_abridged:  # the worker's own traceback has all its frames
            whole = (e.error for e in self.events if not e.report.is_abridged and e.error.frame)
            frame = next((each.frame for each in whole if each.line == error.line), frame)
        if chosen.role == ROOT:
            frames = (each.frame for each in chosen.report.errors if each.process == error.process)
            frame = frame or next(filter(None, frames), None)
        same = [each for each in self.events if _is_same_process(process, each.process)]
        # A launcher names the process that failed first, after the lines that say why.
        named = [
            each
            for each in self.events
            if each.is_child_failure and each.report.stream is chosen.report.stream
        ]
        is_launchers_own = chosen.report.is_launchers and chosen.role == ROOT
        if (
            process.rank is None
            and not (chosen.is_stop or is_launchers_own)
            and (len(named) == 1 or chosen.role == KILLED)
        ):
            same += [each for each in named[:1] if process.pid in (None, each.process.pid)]
        for event in same:
            merged = (own if own is not None else new for own, new in zip(process, event.process))
            process = Process(*merged)  # type: ignore[arg-type]
            if not event.is_survived and event.proof > LOGGED and event.role != EXIT:
                frame = frame or event.error.frame
        places = [place for place, rank in self._workers.items() if rank == process.rank]
        if process.pid is None and places:
            process = process._replace(node=places[-1][0], pid=places[-1][1])
        return process, frame

    def _awaited_rank(self, waiting: List[Event]) -> Optional[int]:
        """The one rank that did not wait. A rank that timed out is a victim, however far behind."""
        ranks = {rank for each in waiting for rank in each.report.ranks or (each.process.rank,)}
        if ranks == {None}:
            # NCCL's own numbers count within a process group, so they must all differ.
            lines = {(each.report.stream, each.error.line) for each in waiting}
            said = [re.match(r"\[Rank (\d{1,6})\] Watchdog", line) for _, line in lines]
            numbers = [int(each.group(1)) for each in said if each]
            ranks = set(numbers) if len(set(numbers)) == len(numbers) else ranks
        known = {rank for rank in ranks if rank is not None}
        idle = {
            writer.rank
            for writer, work in self._facts("nccl-work")
            if work["enqueued"] == work["completed"] and writer.rank not in known
        }
        if len(idle) == 1 and known:
            return idle.pop()
        if len(known) < 2 or any(event.report.repeats for event in waiting):
            return None
        seen = (writer.rank or 0 for run in self._files for writer in run.streams)
        sizes = (int(fact["size"]) - 1 for _, fact in self._facts("world-size"))
        size = max(*known, *seen, *sizes, *self._workers.values()) + 1
        return next(iter(set(range(size)) - known)) if len(known) == size - 1 else None


def _last_said(run: Run, end: int) -> List[Entry]:
    """The driver's last lines since a step, up to the one at `end` if that is given."""
    said = (
        each
        for each in reversed(run.entries)
        if not run.streams[each.line.writer].is_worker and (not end or each.place <= end)
        if not each.is_trailer
        if not re.search(r"-{9}|Sending process \d+ closing|launch\.py:\d+:", each.line.text)
    )
    return list(takewhile(lambda each: not each.step, islice(said, LAST_LINES + bool(end))))[::-1]


def _witnessed(event: Event, witness: Witness) -> Event:
    process = event.process
    is_about_it = witness.proof == DIED and (process.pid is None or event.error.killed)
    if process.pid == witness.process.pid or is_about_it:
        event = event._replace(process=witness.process)
    return (
        event._replace(proof=max(event.proof, witness.proof)) if witness.proof > LOGGED else event
    )


def _is_launchers(event: Event) -> bool:
    return bool(re.search("local_rank: |ChildFailedError|return code = ", event.error.line))


def _is_same_process(ours: Process, theirs: Process) -> bool:
    if ours.pid is not None and theirs.pid is not None:
        is_same_node = None in (ours.node, theirs.node) or ours.node == theirs.node
        return ours.pid == theirs.pid and is_same_node
    return ours.rank is not None and ours.rank == theirs.rank


def signal_name(exit_code: Optional[int]) -> Optional[str]:
    """A negative exit code is a signal, and a shell reports one as 128 more than its number."""
    if exit_code is None or 0 <= exit_code <= 128:
        return None
    number = -exit_code if exit_code < 0 else exit_code - 128
    return next((each.name for each in signal.Signals if each == number and number < 32), None)


def is_echo(line: str) -> bool:
    """Whether it is the error of a rank that lost its peer."""
    return signature_of(line)[1:3] == (FOLLOWER, "collective")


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


def _plain(line: str) -> str:
    """Names the signal in a launcher's exit code, and drops a node's long id."""
    code = re.search(r"(?:exitcode:|return code =|with (?:exit )?code) (-\d{1,2}|1[34]\d)\b", line)
    name = signal_name(int(code.group(1))) if code else None
    if code and name:
        return f"a process was killed by {name} (exit code {code.group(1)})"
    return re.sub(r"with node id: \w+ and address: (\S+) and node name: \S+", r"\1", line)


def _loss(line: str, process: Process) -> str:
    """Ray's message for a lost worker lists guesses, and they are not the cause."""
    if not re.search("(?:actor|worker) died (?:unexp|or was)|worker process has died", line):
        return line
    detail = line.partition("Worker exit detail: ")[2]
    detail = "it received SIGTERM" if "receives a SIGTERM" in detail else detail
    if detail and "connection error code" not in detail:
        return f"{process.name or 'a worker'} died: {detail.partition('. ')[0]}"
    return f"{process.name or 'a worker'} {_UNEXPLAINED}"


def _followers(waiting: List[Event], culprit: Process) -> int:
    """One rank may be told of by its pid and by its number, so the two are counted apart."""
    ranks: Set[Optional[int]] = set()
    nodes: Dict[Optional[int], Set[Optional[str]]] = {}
    folded = 0
    for event in waiting:
        process = event.process
        if event.error.kind == "collective" and not event.error.line.startswith("ray."):
            ranks.update(event.report.ranks or (process.rank,))
            is_a_rank = process.pid is not None and not event.report.stream.writer.is_controller
            if is_a_rank and not _is_same_process(culprit, process):
                nodes.setdefault(process.pid, set()).add(process.node)
            folded = max(folded, event.report.repeats and event.report.repeats + 1)
    if any(event.report.ranks for event in waiting):
        folded = 0  # Train's controller quotes each error, and Ray counts those copies too
    workers = sum(len(each - {None}) or 1 for each in nodes.values())
    return max(len(ranks - {None, culprit.rank}), workers, folded)


def _also_logged(line: str) -> str:
    return f"it had also logged: {_quoted(line)[:200]}"


def _quoted(line: str) -> str:
    return mask(line.strip())[:LONGEST_CAUSE]
