"""Gathers the lines of one writer's errors into reports: tracebacks, crashes and notices."""

import re
from typing import List, NamedTuple, Optional, Tuple

from raytop.logs import signatures
from raytop.logs.frames import is_torchruns, is_users, short_path
from raytop.logs.lines import Line, Writer, abridged, shape
from raytop.logs.signatures import (
    CUT_OFF,
    DIED,
    EXIT,
    FOLLOWER,
    HANDLED,
    KILLED,
    LOGGED,
    LOST,
    LOST_THE_JOB,
    OUTERMOST,
    RAISED,
    ROOT,
    STARTING_A_PROGRAM,
    WRAPPER,
    Notice,
    compiled,
    signature_of,
)

_LONGEST_PAUSE = 12  # of a writer's lines, within one traceback
_LONGEST_MESSAGE = 60  # lines after an error that may still belong to it
_LONGEST_LOOK = 1500

# Numba's warnings quote a place too, but put a colon after it.
_FRAME = r'File "([^"]{1,500})", line (\d{1,9})(?![\d:])(?:,? in (\S{1,200}))?'
_RICH_FRAME = r"^│ ([^\s:]{1,500}):(\d{1,9}) in (\S{1,200})"
_TASK = r"ray::(\S.{0,200}?)(?:\(\))? \(pid=(\d{1,9}), ip=([^\s,)]{1,64})(?:, actor_id=(\w{1,64}))?"
_EXCEPTION = re.compile(
    r"[\w.]{0,200}(?:Error|Exception|Interrupt|Exit|Failure|Timeout|Group)(?:\(\w{1,80}\))?"
    r"(?::(?: |$)|$)"
)
# After a traceback's frames any class name will do, but not a word such as `wandb:` or `INFO:`.
_ANY_CLASS = r"(?:\w[\w.<>]*\.(?:_?[A-Z]\w*|\w*(?:error|timeout))|_?[A-Z]+[a-z]\w*)(?::(?: |$)|$)"
# Ray copies its daemons' tracebacks to every driver, which goes on.
_RAYS_DAEMON = r"/ray/(?:\w*dashboard/\w+|(?:\w+/){0,2}(?:log_)?monitor)\.py$"
# These of multiprocessing print an error and go on.
_HELPERS = r"/multiprocessing/(?:resource_sharer|util)\.py$"
_GOES_ON = (
    r"(?i)exception ignored|error in atexit|logging error|retrying|skipping|falling back"
    r"|^handle: <(?:Timer)?Handle "  # asyncio logs a callback's error
    r"|exception iterating responses"  # and gRPC a stream's
    r"|ignoring this exception"  # Ray Data, while it may lose more blocks
)
_CHAINS = ("During handling of the", "The above exception was", "Original exception was:")
_FIELD_LINE = (
    r"(?:class_name|actor_id|pid|ip|host|rank|exitcode) *: |Memory on the|Selected to k"
    r"|PID\s+MEM|\d+\s+\d+\.\d+(?:GiB)?\s|In addition, up to |--- (?:Tip|To conn)"
)
_FIELDS = (
    ("name", r"^class_name: (?:\S{1,200}<locals>\.)?(\S{1,200})$"),
    ("actor_id", r"^actor_id: (\w{1,64})$"),
    ("pid", r"(?:^pid: |Worker PID: |\(pid: )(\d{1,9})\b|name=\S{1,200}, pid=(\d{1,9})\b"),
    ("node", r"(?:^ip: |IP address: |and address: |\bIP: |on node )([\w.:-]{0,254}\w)"),
    ("node", r"^host +: (?!localhost$)([\w.:-]{1,255})"),
    ("node", r"^srun: error: ([\w.-]{1,255}): task|^srun: error: Node failure on (\S+)"),
    ("rank", r"process (\d{1,6}) terminated with|\[rank: (\d{1,6})\] Child"),
    ("rank", r"^rank +: (\d{1,6}) |process rank (\d{1,6}) "),
    ("task", r"^srun: error: \S+ task (\d{1,6}): "),
)
_VICTIM = r"Selected to kill.{0,600}, pid=(\d{1,9})\b(?:, actual memory used=(\d{1,6}\.\d{1,6})GB)?"


class Process(NamedTuple):
    name: Optional[str] = None
    pid: Optional[int] = None
    node: Optional[str] = None
    rank: Optional[int] = None
    actor_id: Optional[str] = None
    task: Optional[int] = None  # srun's or mpirun's number, which need not be a rank


class Error:
    """One exception or message."""

    def __init__(self, line: str, process: Process, frame: Optional[str] = None) -> None:
        self.process, self.frame = process, frame
        self.kind: Optional[str] = None
        self.in_library = False  # its innermost frame is
        self.is_broadcast = False  # Ray tells it to every job
        self.killed: List[Tuple[float, int]] = []  # for memory, by Ray: each one's GB and pid
        self.restate(line)

    def restate(self, line: str) -> None:
        """Takes a later line that says more."""
        self.line, self.signature = line, signature_of(line)
        self.role, self.kind = self.signature.role, self.signature.kind or self.kind

    def note_process(self, text: str) -> None:
        """Takes from the text what is not yet known of the process that this is about."""
        known = self.process._asdict()
        victim = compiled(_VICTIM).match(text)
        if victim:
            self.killed.append((float(victim.group(2) or 0), int(victim.group(1))))
            known["pid"] = max(self.killed)[1]
        for field, pattern in _FIELDS:
            found = compiled(pattern).search(text) if known[field] is None else None
            if found:
                value = found.group(found.lastindex or 0)
                known[field] = int(value) if field in ("pid", "rank", "task") else value
        self.process = Process(**known)


class Counts(NamedTuple):
    """How far a run's log had come."""

    place: int = 0  # the number of the line
    steps: int = 0
    calm_lines: int = 0  # by writers that had reported no error lately
    own_lines: int = 0  # by one writer
    own_steps: int = 0


class Report:
    """A chain of errors, the first raised first."""

    def __init__(self, stream: "Stream", proof: int) -> None:
        self.stream, self.proof = stream, proof
        self.errors: List[Error] = []
        self.ranks: Tuple[int, ...] = ()  # that Ray Train says had this error
        self.repeats = 0
        self.place = stream.place  # of its first line
        self.end = Counts(own_lines=stream.lines)
        self.is_launchers = False  # it was raised in torchrun itself, and so in no rank
        self.is_abridged = False  # Ray Train has cut the middle out of it
        self.is_chained = False  # another traceback is announced


class _Traceback:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.method: Optional[str] = None  # `Class.method`, from Ray's heading
        self.frames = 0
        self.frame: Optional[str] = None
        self.in_library = False
        self.source = ""  # the innermost frame's line of code
        self.function: Optional[str] = None  # the innermost
        self.is_logged = False  # after a line of the level ERROR that says the program goes on
        self.is_ray_jobs = False  # it was raised in `ray job`, and so not in the job


class Stream:
    """One writer's lines. Many processes write to one log, so each is followed apart."""

    def __init__(self, writer: Writer, reports: List[Report], own: Optional[Process]) -> None:
        """It adds to `reports`. `own` is the process, where the lines are one worker's file."""
        process = own or Process(writer.name, writer.pid, writer.ip)
        self.process = process._replace(
            rank=process.rank if writer.rank is None else writer.rank,
            task=None if writer.child or process.pid else writer.task,
        )
        self.writer, self._reports = writer, reports
        self.is_worker = bool(own or writer.pid or writer.name)
        self.lines = self.steps = self.place = 0
        self.report: Optional[Report] = None  # the one that its next lines may belong to
        self._traceback: Optional[_Traceback] = None
        self._previous = ""
        self._margin = ""  # what its logger puts before each line of that report

    def take(self, line: Line, place: int, notice: Optional[Notice]) -> bool:
        """Whether the line is a part of an error's report."""
        self.lines, self.place = self.lines + 1, place
        text = abridged(line.text, _LONGEST_LOOK)
        waited = self.lines - self.report.end.own_lines if self.report else 0
        if waited > _LONGEST_PAUSE:
            self._traceback = None
        if waited > _LONGEST_MESSAGE:
            self.report, self._margin = None, ""
        body = self._unindented(text)
        is_taken = (
            self._traceback_line(text, body, line.repeats > 0)
            or self._continuation(body, notice)
            or self._notice(text, notice)
            or self._exception(body)
        )
        self._previous = text
        return is_taken

    @property
    def is_in_traceback(self) -> bool:
        return self._traceback is not None

    def add_error(self, text: str) -> None:
        """Takes as an error some text that is known to be one."""
        self._new_report(LOGGED).errors.append(Error(text, self.process))

    def end(self) -> None:
        """For the writer of a log's last line: a program's last traceback may be cut off."""
        report, traceback = self.report, self._traceback
        if report and traceback and not report.errors and report.proof >= OUTERMOST:
            source = f", after: {traceback.source}" * traceback.source.startswith("raise ")
            report.errors.append(Error(CUT_OFF + source, traceback.process, traceback.frame))

    def _unindented(self, text: str) -> str:
        """A logger's prefix differs from line to line only in its digits."""
        size = len(self._margin)
        return text[size:] if size and shape(text[:size]) == shape(self._margin) else text

    def _new_report(self, proof: int) -> Report:
        report = self.report = Report(self, proof)
        self._traceback = None
        self._reports.append(report)
        return report

    def _announcing(self) -> Optional[Report]:
        """The report so far, if it has said that another error follows."""
        report = self.report
        if report and report.errors and not report.is_chained:
            is_near = self.lines - report.end.own_lines <= 5
            is_near |= report.errors[-1].line.endswith("following cell:")  # its code comes first
            return report if is_near and report.errors[-1].role == WRAPPER else None
        return report if report and report.is_chained else None

    def _open(self, before: str) -> _Traceback:
        """Starts a traceback, in the report that announced it or else in a new one."""
        report = self._announcing()
        if not report:
            said = f"{self._previous[:300]} {before}"
            headings = filter(None, map(signatures.notice_of, (self._previous, before)))
            proof = max((each.announces for each in headings), default=LOGGED)
            goes_on = proof == LOGGED and (re.search(_GOES_ON, said) or "WARN" in before)
            report = self._new_report(HANDLED if goes_on else proof)
        report.is_chained = False
        # Train's controller and a launcher quote other processes' errors, by rank.
        process = Process() if report.ranks else self.process
        traceback = _Traceback(report.errors[-1].process if report.errors else process)
        traceback.is_logged = report.proof == HANDLED and "ERROR" in self._previous
        self._traceback = traceback
        return traceback

    def _prove(self, proof: int) -> None:
        if self.report and self.report.proof != HANDLED:
            self.report.proof = max(self.report.proof, proof)

    def _traceback_line(self, text: str, body: str, is_late: bool) -> bool:
        if "Traceback (most recent call" in text:
            before = text.partition("Traceback (most")[0]
            self._notice(before, signatures.notice_of(before))
            self._wrap(self._unindented(before))
            if not self._traceback or self._traceback.frames:
                self._open(before)
            # torch puts `[rank3]:` before an exception that nothing caught.
            if not before and self.writer.rank is not None:
                self._prove(RAISED)
            return True
        task = compiled(_TASK).search(text) if "ray::" in text else None
        if task:
            traceback = self._traceback or self._open(text[: task.start()])
            name, pid, node, actor_id = task.groups()
            if int(pid) != traceback.process.pid:
                owner = name.partition(".")[0] if actor_id else name
                traceback = _Traceback(Process(owner, int(pid), node, None, actor_id))
            traceback.method, traceback.frames, self._traceback = name, 1, traceback
            self._prove(RAISED)
            return True
        frame = compiled(_FRAME).search(text) if 'File "' in text else None
        if frame and f", line {frame.group(2)} in " in text:
            return self._native_frame(*frame.groups())
        if text.startswith("│") and self._traceback:
            frame = re.match(_RICH_FRAME, text)
            if not frame:
                return True
            start = re.fullmatch(r"│ (/[^\s:]+) │", self._previous)  # of a path that was wrapped
            frame = (start and re.match(_RICH_FRAME, f"│ {start.group(1)}{text[2:]}")) or frame
        if frame:
            self._frame(text[: frame.start()], frame.groups(), is_late)
            return True
        if self.report and body.startswith("... (Output truncated."):
            self.report.is_abridged = True
            return True
        if self.report and body.startswith(_CHAINS):
            for error in self.report.errors if body.startswith("Original") else ():
                error.role = WRAPPER  # that of a broken `sys.excepthook`
            self.report.is_chained = True
            return True
        if self._traceback and body.startswith("    "):
            if 'File "' in self._previous:
                self._traceback.source = body.strip()
            return 'File "' in self._previous or not body.strip(" ^~")
        return False

    def _wrap(self, before: str) -> None:
        """An exception whose message is another traceback is only its wrapper."""
        report = self.report
        if self._traceback and _EXCEPTION.match(before):
            self._exception(before)
            is_wrapper = True
        else:  # Ray also puts a traceback after its word that a worker died
            is_wrapper = "Worker exit detail" in before
        error = report.errors[-1] if report and report.errors else None
        if (
            report
            and error
            and error.role in (ROOT, LOST)
            and (is_wrapper or error.line[-1:] == ":")
        ):
            error.role, report.is_chained = WRAPPER, True

    def _frame(self, before: str, parts: Tuple[str, ...], is_late: bool) -> None:
        path, number, function = parts[0].replace("\\", "/"), parts[1], parts[2]
        traceback = self._traceback or self._open("")
        self._margin = before[:-2] if before.endswith(("  ", "> ")) else before
        report = self.report
        if report and not traceback.frames and not is_late:
            # A caught exception's traceback starts at the function that caught it.
            is_loggings = self._previous == "Call stack:"
            if is_loggings or re.search(f"{_RAYS_DAEMON}|{_HELPERS}", path):
                self._new_report(HANDLED)
                self._traceback = traceback
            elif function == "_run_module_as_main":
                report.proof = DIED
            elif path == "<string>" and report.errors:
                pass  # code that the program gave to `exec`
            elif short_path(path) != path and function == "<module>":
                pass  # a package caught it as it was imported
            elif function == "<module>" and traceback.is_logged:
                report.proof = LOGGED  # that line may have been about another error
            elif function == "<module>" and not re.search("ERROR|WARN|INFO", before):
                report.proof = max(report.proof, OUTERMOST if self.writer.rank is None else DIED)
            elif function is None:  # a syntax error has no frames above it
                self._prove(OUTERMOST)
        if self.report and is_torchruns(path):
            self.report.is_launchers = True
        if self.report and function == "_tail_logs" and path.endswith("/modules/job/cli.py"):
            self.report.proof, traceback.is_ray_jobs = LOGGED, True
        traceback.frames += 1
        traceback.in_library, traceback.source = not is_users(path), ""
        traceback.function = function
        if traceback.method and traceback.method.endswith(f".{function}"):
            function, traceback.method = traceback.method, None  # a deeper one is another class's
        if not traceback.in_library:
            traceback.frame = _frame_text(function, path, number)

    def _native_frame(self, path: str, number: str, function: str) -> bool:
        """A frame from Python's fault handler, which lists the innermost first."""
        if not self.report or not self.report.errors:
            return False
        error = self.report.errors[0]
        if error.frame is None and is_users(path):
            error.frame = _frame_text(function, path, number)
        return True

    def _exception(self, body: str) -> bool:
        traceback = self._traceback
        if traceback and traceback.frames:
            follows_code = self._unindented(self._previous).startswith((" ", "╰"))
            if not _EXCEPTION.match(body) and not (follows_code and re.match(_ANY_CLASS, body)):
                return False
            if body.rstrip(":") == "AssertionError" and traceback.source.startswith("assert"):
                body = f"AssertionError: {traceback.source}"
            if traceback.function == "_execute_child" and re.match("FileNotF[^/]*$", body):
                body = f"{body}, {STARTING_A_PROGRAM}"
            body = f"{LOST_THE_JOB}: {body}" if traceback.is_ray_jobs else body
            error = Error(body, traceback.process, traceback.frame)
            error.in_library = traceback.in_library
        elif _EXCEPTION.match(body) and re.match(r"\S+[a-zS](?:Error|Exception)\S*: ", body):
            # Its traceback was cut off, folded by Ray, or mixed with another rank's.
            error = Error(body, self._open("").process)
            if self.writer.rank is not None:
                self._prove(RAISED)
        else:
            return False
        if error.role in (KILLED, LOST) and error.signature.ending == "failed":
            error.frame = None
        if body.startswith("ray.") and (error.role in (KILLED, LOST) or "OutOfMemory" in body[:40]):
            error.process, error.frame = Process(), None  # it only waited for the dead one
        error.note_process(body)
        self._traceback = None
        if self.report:
            self.report.errors.append(error)
        return True

    def _continuation(self, body: str, notice: Optional[Notice]) -> bool:
        """A line after an error that completes it."""
        report = self.report
        if not report:
            return False
        if notice and notice.settles is not None and report.errors:
            report.proof = notice.settles
            return True
        ranks = re.match(r"\[Rank ([\d,]{1,9000}) Error Snippet\]|-- Process (\d{1,6}) term", body)
        if ranks:
            numbers = re.findall(r"\d{1,6}", ranks.group(1) or ranks.group(2))
            snippet = self._new_report(max(report.proof, RAISED))
            snippet.ranks, snippet.is_chained = tuple(map(int, numbers)), True
            return True
        is_quoted = report.errors and report.errors[-1].line.endswith("in user code:")
        if is_quoted and _EXCEPTION.match(body.strip()):  # TensorFlow indents it
            report.errors[-1].restate(body.strip())
            self._traceback = None
            return True
        if not report.errors or self._traceback:
            return False
        error, said = report.errors[-1], body.strip()
        is_next = self.lines == report.end.own_lines + 1
        if self._previous.endswith("Last error:") and not re.match("wandb: |Set the|During", said):
            lost_peer = error.role == FOLLOWER and "NET/IB" not in said
            error.restate(said)
            error.role = FOLLOWER if lost_peer else error.role
        elif said.startswith("what():"):
            error.restate(re.sub(r"^what\(\): +(?:.{0,200}terminated with exception: )?", "", said))
        elif is_next and error.line.startswith("Error in call to target"):
            error.restate(said)
        elif is_next and _is_unfinished(error) and not _EXCEPTION.match(said):
            if re.search(r"\w", said):  # and not a rule of stars above the message
                error.restate(f"{error.line} {said}")
        elif error.role == LOST and re.match(r"The actor (?:is dead|died) because", said):
            error.note_process(said)
            error.restate(said)
        elif said.startswith("the actor's node was terminated"):
            error.line = f"The actor's node died: {said.rpartition(': ')[2]}"
        elif "Root Cause (first observed failure)" in said:
            error.process = Process(task=error.process.task)
        elif error.role in (KILLED, LOST, EXIT) or error.kind == "host_memory":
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

    def _notice(self, text: str, notice: Optional[Notice]) -> bool:
        if not notice or notice.means not in signatures.ERROR_NOTICES:
            return False
        found = compiled(notice.pattern).search(text)
        is_its_end = text.startswith("  ") or _EXCEPTION.match(self._unindented(text))
        if not found or (self._traceback and is_its_end):
            return False
        is_own = notice.means == signatures.OWN_ERROR
        error = Error(found.group(1), self.process if is_own else Process())
        if not is_own and error.role == ROOT and not error.kind:
            error.role = EXIT
        error.is_broadcast = notice.means == signatures.ANY_JOBS_ERROR
        if error.is_broadcast:
            error.role = max(error.role, KILLED)
        error.note_process(text)
        report, traceback = self.report, self._traceback
        if report and self._announcing() and error.role != EXIT:
            report.errors.append(error)
            report.is_chained = False
        elif not (report and report.errors and self._is_the_same_crash(report, error)):
            self._new_report(notice.proof).errors.append(error)
            if traceback:  # a launcher's line may fall inside another's traceback
                self.report, self._traceback = report, traceback
        return True

    def _is_the_same_crash(self, report: Report, error: Error) -> bool:
        """A dying process has several handlers, and each reports the signal."""
        first, handlers = report.errors[0], ("SIG", "Fatal Python")
        if first.line.startswith("execve(") and self.lines == report.end.own_lines + 1:
            return error.role == EXIT  # srun's word of a step that never ran: the script goes on
        if report.proof not in (DIED, HANDLED) or not error.line.startswith(handlers):
            return False
        if first.process != error.process:
            return False
        if first.line.startswith("SIG") and error.role == first.role:
            first.line = error.line
        return first.line.startswith(handlers) or (error.role, report.proof) == (KILLED, DIED)


def _is_unfinished(error: Error) -> bool:
    """Whether its message starts, or gets to its point, on the next line."""
    leads_in = r":$|\d validation errors? for \S+$|root error\(s\) found\.$"
    return error.role == ROOT and bool(re.search(leads_in, error.line))


def _frame_text(function: Optional[str], path: str, number: str) -> str:
    place = f"{path.rpartition('/')[2]}:{number}"
    return f"{function} ({place})" if function else place
