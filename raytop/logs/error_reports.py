"""Finds the errors that a log reports: tracebacks, native crashes and launchers' messages.

Many processes write to one log, so each writer's lines are followed apart.
"""

import re
from typing import Dict, Iterable, List, Optional, Tuple

from raytop.logs import error_kinds as roles
from raytop.logs.error_lines import (
    ANOTHER,
    ANY_JOB,
    DIED,
    HANDLED,
    LOGGED,
    OUTERMOST,
    RAISED,
    WRITER,
    reported,
)
from raytop.logs.error_records import Error, Process, Report, Stream, Traceback
from raytop.logs.lines import Line, Writer

_LONGEST_PAUSE = 12  # of a writer's lines, within one traceback
_LONGEST_MESSAGE = 60  # lines after an error that may still belong to it
_LONGEST_LOOK = 1500
_AS_ZEROS = str.maketrans("123456789", "0" * 9)

_FRAME = r'File "([^"]{1,500})", line (\d{1,9})(?:,? in (\S{1,200}))?'
_LIBRARY = r"(?:site|dist)-packages/|/lib(?:64)?/python\d|^<|\.p(?:yx|xi)$"
_TASK = r"ray::(\S.{0,200}?)(?:\(\))? \(pid=(\d{1,9}), ip=([^\s,)]{1,64})(?:, actor_id=(\w{1,64}))?"
_EXCEPTION = (
    r"(?:[\w.]{0,200}(?:Error|Exception|Interrupt|Exit|Failure|Timeout|Group)(?:\(\w{1,80}\))?"
    r")(?::(?: |$)|$)"
)
# After a traceback's frames any class name will do, but not a word such as `wandb:` or `INFO:`.
_ANY_CLASS = r"(?:\w[\w.<>]*\.(?:_?[A-Z]\w*|\w*(?:error|timeout))|_?[A-Z]+[a-z]\w*)(?::(?: |$)|$)"
_RICH_FRAME = r"^│ ([^\s:]{1,500}):(\d{1,9}) in (\S{1,200})"
_STEP = (
    r"(?i)^\W{0,9}(?:step|iter|iteration|epoch)\W{1,12}\d"
    r"|(?:step|iter|iteration|epoch)\W{1,12}\d{1,12}(?: ?/|.{0,80}\d\.\d)"
    r"|loss['\"]?[ :=]{1,4}['\"]?\d|^ *\d{1,3}%\|.{0,200}(?:it/s|s/it)"
)
_FIELD_LINE = r"(?:class_name|actor_id|pid|ip|host|rank|exitcode) *: |Memory on the|Selected to k"
_GOES_ON = r"(?i)exception ignored|error in atexit|logging error|retrying|skipping|falling back"
_COMPLAINS = r"(?:ERROR|CRITICAL|FATAL|^[Ee]rror:)\W.{8}"
_STARTS = r"(?i)Running entrypoint|Connected to Ray cluster|Started a local Ray|\bresum|restart"
_ENDS_WELL = (
    r"(?i)\b(?:training|job|run)(?: '\S+'| is| has)? (?:completed?|finished|succeeded|done)\b"
    r"(?!.{0,40}(?:error|fail|code|status))|after training is done|^(?:all )?done[.!]?$"
)


class Scan:
    """The reports in some lines. `own` is the process, where the lines are one worker's file."""

    def __init__(self, lines: Iterable[Line], own: Optional[Process] = None) -> None:
        self.reports: List[Report] = []
        self.ranks: Dict[Tuple[str, int], int] = {}  # by address and pid, as Ray Train lists them
        self.behind: Dict[int, int] = {}  # by rank, the last collective that it has enqueued
        self.steps = 0
        self.steps_at_start = 0  # when the program last started anew
        self.place = 0  # the number of the line
        self.started = self.ended_well = self._stopped = 0  # the last such places
        self.calm_lines = 0  # by writers that have reported no error lately
        self.complaint: Optional[Report] = None  # the last line logged at the level ERROR
        self._own = own
        self._streams: Dict[Writer, Stream] = {}
        self._is_step, self._is_exception = re.compile(_STEP).search, re.compile(_EXCEPTION).match
        for line in lines:
            self.place += 1
            stream = self._streams.get(line.writer) or self._new_stream(line.writer)
            stream.lines += 1
            self._take(stream, line)
            stream.previous = line.text
        self.reports = [report for report in self.reports if report.errors]

    def add_message(self, text: str) -> None:
        """Takes as an error some text that is known to be one."""
        if text:
            stream = self._new_stream(Writer())
            self._new_report(stream, LOGGED).errors.append(Error(text, stream.process))

    def _new_stream(self, writer: Writer) -> Stream:
        rank = writer.task if writer.rank is None and not writer.child else writer.rank
        process = self._own or Process(writer.name, writer.pid, writer.ip)
        if rank is not None and (process.pid is None or writer.rank is not None):
            process = process._replace(rank=rank)
        is_worker = bool(self._own or writer.pid or writer.name)
        stream = self._streams[writer] = Stream(process, is_worker, writer.rank is not None)
        return stream

    def _take(self, stream: Stream, line: Line) -> None:
        text = line.text[:_LONGEST_LOOK]
        if stream.report:
            waited = stream.lines - stream.report.own_lines
            if waited > _LONGEST_PAUSE:
                stream.traceback = None
            if waited > _LONGEST_MESSAGE:
                stream.report, stream.margin = None, ""
        body = _without_margin(text, stream.margin)
        if (
            self._traceback_line(stream, text, body, line.repeats > 0)
            or self._continuation(stream, body)
            or self._message(stream, text)
            or self._exception(stream, body)
        ):
            report = stream.report
            if report:
                report.own_lines, report.own_steps = stream.lines, stream.steps
                report.steps, report.calm_lines = self.steps, self.calm_lines
                report.repeats = max(report.repeats, line.repeats)
        elif not line.repeats and not (stream.traceback and body.startswith(" ")):
            self._ordinary(stream, text)

    def _new_report(self, stream: Stream, proof: int) -> Report:
        report = stream.report = Report(stream, proof, self.place)
        stream.traceback = None
        self.reports.append(report)
        return report

    def _open(self, stream: Stream, before: str) -> Traceback:
        """Starts a traceback, in the report that announced it or else in a new one."""
        report = stream.report
        if not report or not _expects_more(report, stream):
            said = f"{stream.previous[:300]} {before}"
            proof = HANDLED if re.search(_GOES_ON, said) or "WARN" in before else LOGGED
            if "Error executing job with overrides" in said:
                proof = DIED
            report = self._new_report(stream, proof)
        report.is_chained = False
        # Train's controller and a launcher quote other processes' errors, by rank.
        process = Process() if report.ranks else stream.process
        if report.errors:
            process = report.errors[-1].process
        traceback = stream.traceback = Traceback(process)
        return traceback

    def _traceback_line(self, stream: Stream, text: str, body: str, is_late: bool) -> bool:
        if "Traceback (most recent call last)" in text:
            before = text.partition("Traceback (most")[0]
            self._message(stream, before)
            self._wrap(stream, _without_margin(before, stream.margin))
            if not stream.traceback or stream.traceback.frames:
                self._open(stream, before)
            if text.startswith("Traceback") and stream.is_marked:
                self._prove(stream, RAISED)
            return True
        task = re.search(_TASK, text) if "ray::" in text else None
        if task:
            traceback = stream.traceback or self._open(stream, text[: task.start()])
            name, pid, node, actor_id = task.groups()
            if int(pid) != traceback.process.pid:
                owner = name.partition(".")[0] if actor_id else name
                traceback = Traceback(Process(owner, int(pid), node, None, actor_id))
            traceback.method, traceback.frames, stream.traceback = name, 1, traceback
            self._prove(stream, RAISED)
            return True
        frame = re.search(_FRAME, text) if 'File "' in text else None
        if frame and ", line " + frame.group(2) + " in " in text:
            return self._native_frame(stream, frame.groups())
        if text.startswith("│") and stream.traceback:
            frame = re.match(_RICH_FRAME, text)
            if not frame:
                return True
        if frame:
            self._frame(stream, text[: frame.start()], frame.groups(), is_late)
            return True
        if stream.report and body.startswith(("During handling of the", "The above exception was")):
            stream.report.is_chained = True
            return True
        return False

    def _wrap(self, stream: Stream, before: str) -> None:
        """An exception whose message is another traceback is only its wrapper."""
        report = stream.report
        if stream.traceback and self._is_exception(before):
            self._exception(stream, before)
        elif not report or not report.errors or not report.errors[-1].line.endswith(":"):
            return
        if report and report.errors and report.errors[-1].role == roles.ROOT:
            report.errors[-1].role, report.is_chained = roles.WRAPPER, True

    def _prove(self, stream: Stream, proof: int) -> None:
        if stream.report and stream.report.proof != HANDLED:
            stream.report.proof = max(stream.report.proof, proof)

    def _frame(self, stream: Stream, before: str, parts: Tuple[str, ...], is_late: bool) -> None:
        path, number, function = parts
        traceback = stream.traceback or self._open(stream, "")
        stream.margin = before[:-2] if before.endswith("  ") else before
        report = stream.report
        if report and not traceback.frames and not is_late:
            # A caught exception's traceback starts at the function that caught it.
            if function == "_run_module_as_main":
                report.proof = DIED
            elif function == "<module>" and not re.search("ERROR|WARN|INFO", before):
                report.proof = max(report.proof, DIED if stream.is_marked else OUTERMOST)
            elif function is None:  # a syntax error has no frames above it
                self._prove(stream, OUTERMOST)
        traceback.frames += 1
        traceback.in_library = bool(re.search(_LIBRARY, path))
        if not traceback.in_library:
            method = traceback.method or ""
            name = method if method.endswith(f".{function}") else function
            traceback.frame = _frame_text(name, path, number)

    def _native_frame(self, stream: Stream, parts: Tuple[str, ...]) -> bool:
        """A frame from Python's fault handler, which lists the innermost first."""
        path, number, function = parts
        if not stream.report or not stream.report.errors:
            return False
        error = stream.report.errors[0]
        if error.frame is None and not re.search(_LIBRARY, path):
            error.frame = _frame_text(function, path, number)
        return True

    def _exception(self, stream: Stream, body: str) -> bool:
        traceback = stream.traceback
        if traceback and traceback.frames:
            follows_code = _without_margin(stream.previous, stream.margin).startswith((" ", "╰"))
            if not self._is_exception(body) and not (
                follows_code and re.match(_ANY_CLASS, body[:300])
            ):
                return False
            error = Error(body, traceback.process, traceback.frame)
            error.in_library = traceback.in_library
        elif self._is_exception(body) and re.match(r"\S+[a-z](?:Error|Exception)\S*: ", body):
            # Its traceback was cut off, folded by Ray, or mixed with another rank's.
            error = Error(body, self._open(stream, "").process)
        else:
            return False
        if error.role in (roles.KILLED, roles.LOST) and not body.startswith("KeyboardInterrupt"):
            error.frame = None
            if body.startswith("ray."):
                error.process = Process()  # the one that raised it only waited for the dead one
        elif body.startswith("ray.exceptions.OutOfMemoryError"):
            error.process, error.frame = Process(), None
        error.note_process(body)
        stream.traceback = None
        if stream.report:
            stream.report.errors.append(error)
        return True

    def _continuation(self, stream: Stream, body: str) -> bool:
        """A line after an error that completes it."""
        report = stream.report
        if not report:
            return False
        if "HYDRA_FULL_ERROR=1 for" in body:
            report.proof = DIED
            return True
        ranks = re.match(r"\[Rank ([\d,]{1,9000}) Error Snippet\]|-- Process (\d{1,6}) term", body)
        if ranks:
            numbers = re.findall(r"\d{1,6}", ranks.group(1) or ranks.group(2))
            snippet = self._new_report(stream, max(report.proof, RAISED))
            snippet.ranks, snippet.is_chained = tuple(map(int, numbers)), True
            return True
        if not report.errors or stream.traceback:
            return False
        error, said = report.errors[-1], body.strip()
        is_next = stream.lines == report.own_lines + 1
        if stream.previous.endswith("Last error:") and not re.match("wandb: |Set the|During", said):
            lost_peer = error.role == roles.FOLLOWER and "NET/IB" not in said
            error.restate(said)
            if lost_peer:
                error.role = roles.FOLLOWER
        elif said.startswith("what():"):
            error.restate(re.sub(r"^what\(\): +(?:.{0,200}terminated with exception: )?", "", said))
        elif is_next and error.line.startswith("Error in call to target"):
            error.restate(said)
        elif is_next and error.line.endswith(":") and error.role == roles.ROOT:
            error.restate(f"{error.line} {said}")
        elif error.role == roles.LOST and re.match(r"The actor (?:is dead|died) because", said):
            error.note_process(said)
            error.restate(said)
        elif said.startswith("the actor's node was terminated"):
            error.line = f"The actor's node died: {said.rpartition(': ')[2]}"
        elif "Root Cause (first observed failure)" in said:
            error.process = Process()
        elif error.role in (roles.KILLED, roles.LOST, roles.EXIT) or error.kind == "host_memory":
            is_field = bool(re.match(_FIELD_LINE, said))
            if is_field:
                error.note_process(said)
            return is_field
        elif is_next and re.search(_GOES_ON, said[:100]):
            if report.proof < DIED and not re.match("(?i)exception ignored|error in", said):
                report.proof = HANDLED
            return False
        else:
            return bool(re.match(r"Last error:|nccl[A-Z]\w+: ", said))
        return True

    def _message(self, stream: Stream, text: str) -> bool:
        found = None if stream.traceback and text.startswith("  ") else reported(text)
        if not found or (
            stream.traceback and self._is_exception(_without_margin(text, stream.margin))
        ):
            return False
        form, line = found
        error = Error(line, stream.process if form.about == WRITER else Process())
        if form.role is not None:
            error.role = form.role
        elif form.about == ANOTHER and error.role == roles.ROOT and not error.kind:
            error.role = roles.EXIT
        error.is_broadcast = form.about == ANY_JOB
        error.note_process(text)
        if " CANCELLED AT " in line:
            self._stopped = self.place
        report = stream.report
        if not report or not _expects_more(report, stream):
            if report and report.errors and _is_the_same_crash(report, stream, error):
                return True
            traceback = stream.traceback  # a launcher's line may fall inside another's traceback
            self._new_report(stream, form.proof).errors.append(error)
            if traceback:
                stream.report, stream.traceback = report, traceback
            return True
        report.errors.append(error)
        report.is_chained = False
        return True

    def _ordinary(self, stream: Stream, text: str) -> None:
        if stream.report is None:
            self.calm_lines += 1
        if self._is_step(text, 0, 400):
            self._step(stream, text)
        elif "world_rank=" in text:
            worker = re.search(r"\(ip=([^\s,]{1,64}), pid=(\d{1,9})\) world_rank=(\d{1,6})", text)
            if worker:
                self.ranks[worker.group(1), int(worker.group(2))] = int(worker.group(3))
        elif "ast enqueued" in text:
            work = re.search(r"Rank (\d{1,6})\].*?ast enqueued (?:NCCL )?work: (\d{1,18})", text)
            if work:
                self.behind[int(work.group(1))] = int(work.group(2))
        elif self.reports and re.search(_STARTS, text[:300]):
            self.started, self.steps_at_start = self.place, self.steps
        elif self.reports and not stream.is_worker and re.search(_ENDS_WELL, text[:300]):
            self.ended_well = self.place
        elif not stream.is_worker and re.search(_COMPLAINS, text[:100]):
            report = self.complaint = Report(stream, LOGGED, self.place)
            report.own_lines, report.steps = stream.lines, self.steps
            report.errors.append(Error(text, stream.process))

    def _step(self, stream: Stream, text: str) -> None:
        """A job that Slurm stopped has started anew once its steps go back."""
        found = re.search(r"(?i)(?:step|iter|iteration)\W{1,12}(\d{1,12})", text[:400])
        if found:
            number = int(found.group(1))
            if self._stopped > self.started and number < stream.last_step:
                self.started, self.steps_at_start = self.place, self.steps
            stream.last_step = number
        stream.steps += 1
        self.steps += 1


def _without_margin(text: str, margin: str) -> str:
    """A logger's prefix differs from line to line only in its digits."""
    if margin and text[: len(margin)].translate(_AS_ZEROS) == margin.translate(_AS_ZEROS):
        return text[len(margin) :]
    return text


def _expects_more(report: Report, stream: Stream) -> bool:
    if report.is_chained:
        return True
    near = stream.lines - report.own_lines <= 5
    return near and bool(report.errors) and report.errors[-1].role == roles.WRAPPER


def _is_the_same_crash(report: Report, stream: Stream, error: Error) -> bool:
    """A dying process has several handlers, and each reports the signal."""
    first = report.errors[0]
    if report.proof != DIED or stream.lines - report.own_lines > _LONGEST_MESSAGE:
        return False
    if not error.line.startswith(("SIG", "Fatal Python")) or first.process != error.process:
        return False
    if first.line.startswith("SIG") and error.role == first.role:
        first.line = error.line
    return first.line.startswith(("SIG", "Fatal Python")) or error.role == roles.KILLED


def _frame_text(function: Optional[str], path: str, number: str) -> str:
    place = f"{path.rpartition('/')[2]}:{number}"
    return f"{function} ({place})" if function else place
