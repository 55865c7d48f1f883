"""Turns a log's text into clean lines, each with the process that wrote it and its time."""

import calendar
import functools
import re
from typing import Iterator, NamedTuple, Optional, Tuple

from raytop.text import clean

LONGEST_LINE = 8000  # verl prints a step's metrics, some 4,000 characters, on one line
_MOST_PREFIXES = 8
_END = 60  # characters of a long line's end that are looked at

_COLOUR = re.compile(r"(?:\x1b|\^\[|\u241b|#033)\[[0-9;?]{0,40}[A-Za-z]|[\0\ufeff]+")
# Ray's coloured prefix, after a line that its writer left open.
_GLUED = re.compile(r"\x1b\[36m\((?<=[^\s:m]\x1b\[36m\()")
# The driver draws Ray's own bars, and moves its cursor up after each: what follows is its own.
_AFTER_CURSOR_UP = re.compile(r"\x1b\[A(?=[^\x1b\s])")
_REPEATS = re.compile(r" \[repeated (\d{1,9})x across cluster\]")
_STAMP = re.compile(r"(20\d\d)[-/](\d\d)[-/](\d\d)[ T](\d\d):(\d\d):(\d\d)(?:[.,](\d{1,9}))?")
# A bar leaves its line open, so whatever is printed next stands on the end of it.
_BAR_END = re.compile(
    r"([<[][\d:?]{1,12}, +[\d.?]{1,12}"
    r"(?: ?\w{1,12}/\w{1,12}(?:, [^][]{0,400})?\]|[a-z/]{0,4}(?=[A-Z][a-z]{2})))"
    r" *(?=\S)(?!\[repeated \d)"
)
# wandb keeps a terminal's screen, on which a traceback's heading hides the start of the last bar.
_OVER_A_BAR = re.compile(
    r"(Traceback \(most recent call last\):)[^|\r\n]{0,300}(\| [1-9]\S*/\S+ \[.*)"
)
# Python and the shell begin their last words wherever a count was left open, or a bar cut short.
_LAST_WORDS = re.compile(
    r"(\| \d+/\d+ \[[^\r]{0,300}?(?=Traceback \(most recent)|[\d%)](?=(?:Killed|Terminated)$))"
)
# Keras leaves its bar open too, right after a number. A logger's next line begins with its date.
_AFTER_KERAS = re.compile(r"(?<=\d)(?=20\d\d-\d\d-\d\d \d\d:)")
# They nest: kubectl dates a driver's line, which Ray forwarded from a worker, which ran torchrun.
# pdsh's `host: ` is told from a program's text only by its digit, or by the rank after it.
# `cv2.error: ` has a digit too.
_PREFIX = re.compile(
    r"""(?x)
    \((?P<sky>[\w.-]{1,64}(?:,[ ]rank=\d{1,6})?),[ ]pid=\d{1,9}(?:,[ ]ip=[^\s)]{1,64})?\)(?:[ ]|$)
  | \((?:(?P<name>\S.{0,200}?)[ ])??pid=(?P<pid>\d{1,9})(?:,[ ]ip=(?P<ip>[^\s)]{1,64}))?\)(?:[ ]|$)
  | \((?P<daemon>raylet|gcs_server|autoscaler|scheduler)
        (?:,[ ]ip=(?P<daemon_ip>[^\s)]{1,64})|[ ]\+\w{1,20})?\)(?:[ ]|$)
  | (?:[\w.-]{1,64}:[ ])?\[rank(?P<rank>\d{1,6})\]:[ ]?
  | \[(?P<torchrun>[a-z_]{1,20}\d{1,4})\]:
  | \[\d{1,9},(?P<mpi>\d{1,6})\]<std(?:out|err)>:
  | [ ]{0,5}(?P<task>\d{1,6}):(?:[ ]|$)
  | \[pod/(?P<pod>[\w./-]{1,300})\](?:[ ]|$)
  | (?P<compose>[a-z][\w.-]{0,80}[-_]\d{1,3})[ ]{1,40}\|(?:[ ]|$)
  | (?P<pdsh>[a-z][a-z.-]{0,40}\d[a-z\d.-]{0,40}(?<!\.error)|\d{1,3}(?:\.\d{1,3}){3}):(?:[ ]|$)
  | (?P<time>\[20\d\d-\d\d-\d\d[ T][\d:.,]{8,18}(?:Z|[-+][\d:]{4,5})?\]
      | 20\d\d-\d\d-\d\d[ T][\d:.,]{8,18}(?:Z|[-+][\d:]{4,5})?
      | [A-Z][a-z]{2}[ ][ \d]\d[ ]\d\d:\d\d:\d\d(?:\.\d{1,9})?)
    (?:[ ][\w.-]{1,64}[ ][\w.@-]{1,64}\[\d{1,9}\]:|[ ]std(?:out|err)[ ][FP])?(?:[ \t]|$)
"""
)
_NCCLS_DETAIL = re.compile(r"nccl\w+Error: |Last error:$")
_VLLM_MAIN = "APIServer"  # `vllm serve` itself, though its prefix looks like a Ray worker's
_NO_DIGITS = str.maketrans("123456789", "0" * 9)


class Writer(NamedTuple):
    """What a line's prefixes say of its process. All is None for the driver's own lines."""

    name: Optional[str] = None  # the actor's class, the task's name, or `raylet`
    pid: Optional[int] = None
    ip: Optional[str] = None  # Ray leaves it out on the driver's node
    rank: Optional[int] = None  # from torch's `[rank3]:`
    task: Optional[int] = None  # from `srun --label` or `mpirun --tag-output`
    child: Optional[str] = None  # under the worker or launcher: `EngineCore_0`, `default1`
    host: Optional[str] = None  # a pod, a container, or a node of SkyPilot's or pdsh's

    @property
    def is_daemon(self) -> bool:
        """Ray copies the autoscaler's and the raylets' lines to every job's log."""
        return self.pid is None and self.name is not None

    @property
    def is_controller(self) -> bool:
        """Ray Train's controller is no rank, and prints its workers' errors several times."""
        return self.name == "TrainController"


class Line(NamedTuple):
    text: str  # without prefixes, colours or control characters; its indent is kept
    writer: Writer = Writer()
    repeats: int = 0  # the N of Ray's `[repeated Nx]`. Such a line is printed late.
    dated: str = ""  # the prefix that gives its time

    @property
    def message(self) -> str:
        """For quoting: without its indent, or the dash or pipe that followed its time."""
        return self.text.strip().lstrip("-| " if self.dated else "")

    @property
    def stamp(self) -> Optional[float]:
        """The time near its start, in seconds on its writer's clock and in its zone."""
        found = _STAMP.search(self.text, 0, 120) or _STAMP.search(self.dated)
        if not found or not 1 <= int(found.group(2)) <= 12:
            return None
        fraction = float(f"0.{found.group(7) or 0}")
        return calendar.timegm(tuple(map(int, found.groups()[:6]))) + fraction


def decode(data: bytes) -> str:
    return data.decode("utf-8", "replace")


def shape(text: str) -> str:
    """The same for two texts that differ only in their digits."""
    return text.translate(_NO_DIGITS)


def likeness(text: str) -> str:
    """The same for two messages that differ only in their numbers, ids and addresses."""
    return re.sub(r"\S*0\S*", "0", shape(text[:200]))


def abridged(text: str, size: int) -> str:
    """Its start and its end: a launcher gives the exit code after the whole command line."""
    return text if len(text) <= size else f"{text[: size - _END - 5]} ... {text[-_END:]}"


def parse(text: str) -> Iterator[Line]:
    """The lines that are not blank, in order. Each state of a `\\r` bar is a line."""
    text = _AFTER_CURSOR_UP.sub("\n", _GLUED.sub("\n(", text))
    text = _OVER_A_BAR.sub("|\\2\n\\1", text)
    last = Line("")
    for raw in _COLOUR.sub("", text).split("\n"):
        writer, dated = Writer(), ""
        if "%|" in raw or "/s]" in raw or "it [" in raw or "/? [" in raw:
            raw = _BAR_END.sub("\\1\r", raw)
        if " - loss: " in raw:
            raw = _AFTER_KERAS.sub("\r", raw)
        if "Traceback" in raw or raw.endswith(("Killed", "Terminated")):
            raw = _LAST_WORDS.sub("\\1\r", raw)
        for state in raw.split("\r"):
            start = 0
            if _PREFIX.match(state):
                writer, dated, start = _prefixes(state, writer)
            state = state[start : start + LONGEST_LINE]
            folded = _REPEATS.search(state) if "[repeated " in state else None
            if folded:
                state = state[: folded.start()]
            state = clean(state).rstrip()
            if state:
                if writer.rank != last.writer.rank and _continues_nccls_error(state, writer, last):
                    writer = last.writer
                last = Line(state, writer, int(folded.group(1)) if folded else 0, dated)
                yield last


def _continues_nccls_error(text: str, writer: Writer, last: Line) -> bool:
    """When torch's watchdog logs it, only the first of its four lines gets the rank's prefix."""
    goes_on = last.text == "Last error:" or _NCCLS_DETAIL.match(text)
    return bool(goes_on) and writer == last.writer._replace(rank=None)


def _prefixes(state: str, earlier: Writer) -> Tuple[Writer, str, int]:
    """The writer, the time, and where the text starts. Only a bar's first state has a label."""
    writer, dated, start = Writer(task=earlier.task, host=earlier.host), "", 0
    for _ in range(_MOST_PREFIXES):
        found = _PREFIX.match(state, start)
        # Inside a process's own prefix, `12: ` and `fc1: ` are the program's text.
        is_inside = writer.pid is not None or writer.rank is not None
        if not found or (is_inside and found.lastgroup in ("task", "pdsh", "compose")):
            break
        if found.lastgroup == "time":
            dated = found.group()
        else:
            writer = _with_prefix(writer, found.group())
        start = found.end()
    return writer, dated, start


@functools.lru_cache(maxsize=4096)
def _with_prefix(writer: Writer, text: str) -> Writer:
    found = _PREFIX.match(text)
    parts = {key: clean(part) for key, part in found.groupdict("").items()} if found else {}
    host = parts["sky"] or parts["pod"] or parts["compose"] or parts["pdsh"]
    if host:
        return writer._replace(host=host)
    if parts["pid"] and writer.pid is None and parts["name"] != _VLLM_MAIN:
        return writer._replace(
            name=parts["name"] or None, pid=int(parts["pid"]), ip=parts["ip"] or None
        )
    if parts["daemon"]:
        return writer._replace(name=parts["daemon"], ip=parts["daemon_ip"] or None)
    if parts["rank"]:
        return writer._replace(rank=int(parts["rank"]))
    if parts["task"] or parts["mpi"]:
        return writer._replace(task=int(parts["task"] or parts["mpi"]))
    return writer._replace(child=parts["torchrun"] or parts["name"] or parts["pid"])
