"""What is kept of the errors in a log, and of those who wrote them."""

import re
from typing import List, NamedTuple, Optional, Tuple

from raytop.logs import error_kinds as roles

_FIELDS = (
    ("name", r"^class_name: (\S{1,200})$"),
    ("actor_id", r"^actor_id: (\w{1,64})$"),
    ("pid", r"(?:^pid: |Worker PID: |\(pid: )(\d{1,9})\b"),
    ("pid", r"name=\S{1,200}, pid=(\d{1,9})\b"),
    ("node", r"(?:^ip: |^host +: |IP address: |and address: |\bIP: |on node )([\w.:-]{1,255})"),
    ("node", r"^srun: error: ([\w.-]{1,255}): task|^srun: error: Node failure on (\S+)"),
    ("rank", r"process (\d{1,6}) terminated with|\[rank: (\d{1,6})\] Child"),
    ("rank", r"^srun: error: \S+ task (\d{1,6}): "),
    ("rank", r"^rank +: (\d{1,6}) |\[Rank (\d{1,6})\] Watchdog|process rank (\d{1,6}) "),
)
_VICTIM = r"Selected to kill.{0,600}, pid=(\d{1,9})\b(?:, actual memory used=(\d{1,6}\.\d{1,6})GB)?"


class Process(NamedTuple):
    name: Optional[str] = None
    pid: Optional[int] = None
    node: Optional[str] = None
    rank: Optional[int] = None
    actor_id: Optional[str] = None


class Error:
    """One exception or message."""

    def __init__(self, line: str, process: Process, frame: Optional[str] = None) -> None:
        self.line, self.process, self.frame = line, process, frame
        self.role, self.kind = roles.role_of(line), roles.kind_of(line)
        self.in_library = False  # its innermost frame is
        self.is_broadcast = False  # Ray tells it to every job
        self.killed: List[Tuple[float, int]] = []  # for memory, by Ray: each one's GB and pid

    def restate(self, line: str) -> None:
        """Takes a later line that says more."""
        self.line, self.role = line, roles.role_of(line)
        self.kind = roles.kind_of(line) or self.kind

    def note_process(self, text: str) -> None:
        """Takes from the text what is not yet known of the process that this is about."""
        known = self.process._asdict()
        victim = re.match(_VICTIM, text)
        if victim:
            self.killed.append((float(victim.group(2) or 0), int(victim.group(1))))
            known["pid"] = max(self.killed)[1]
        for field, pattern in _FIELDS:
            found = re.search(pattern, text) if known[field] is None else None
            if found:
                value = found.group(found.lastindex or 0)
                known[field] = int(value) if field in ("pid", "rank") else value
        self.process = Process(**known)


class Stream:
    """What one writer has printed so far."""

    def __init__(self, process: Process, is_worker: bool, is_marked: bool) -> None:
        self.process, self.is_worker = process, is_worker
        self.is_marked = is_marked  # torch puts `[rank3]:` before an exception that nothing caught
        self.lines = self.steps = self.last_step = 0
        self.previous = ""
        self.report: Optional[Report] = None  # the one that its next lines may belong to
        self.traceback: Optional[Traceback] = None
        self.margin = ""  # what its logger puts before each line of that report


class Report:
    """A chain of errors, the first raised first, and how far the log had come by its end."""

    def __init__(self, stream: Stream, proof: int, place: int) -> None:
        self.stream, self.proof, self.place = stream, proof, place
        self.errors: List[Error] = []
        self.ranks: Tuple[int, ...] = ()  # that Ray Train says had this error
        self.repeats = 0
        self.own_lines = self.own_steps = self.steps = self.calm_lines = 0
        self.is_chained = False  # another traceback is announced


class Traceback:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.method: Optional[str] = None  # `Class.method`, from Ray's heading
        self.frames = 0
        self.frame: Optional[str] = None
        self.in_library = False
