"""Turns a log's text into clean lines, each with the process that wrote it."""

import functools
import re
from typing import Iterator, NamedTuple, Optional, Pattern, Tuple

from raytop.text import clean

LONGEST_LINE = 8000  # verl prints a step's metrics, some 4,000 characters, on one line
_MOST_PREFIXES = 6

_COLOUR = r"\x1b\[[0-9;?]{0,40}[A-Za-z]"
_REPEATS = r" \[repeated (\d{1,9})x across cluster\]"
# pdsh's `host: ` is told from a program's text only by the rank after it. They nest:
# srun labels a driver's line, which Ray forwarded from a worker, which ran torchrun.
_PREFIX = r"""(?x)
    \((?:(?P<name>\S.{0,200}?)[ ])??pid=(?P<pid>\d{1,9})(?:,[ ]ip=(?P<ip>[^\s)]{1,64}))?\)(?:[ ]|$)
  | \((?P<daemon>raylet|gcs_server|autoscaler)
        (?:,[ ]ip=(?P<daemon_ip>[^\s)]{1,64})|[ ]\+\w{1,20})?\)(?:[ ]|$)
  | (?:[\w.-]{1,64}:[ ])?\[rank(?P<rank>\d{1,6})\]:[ ]?
  | \[(?P<torchrun>[a-z_]{1,20}\d{1,4})\]:
  | \[\d{1,9},(?P<mpi>\d{1,6})\]<std(?:out|err)>:
  | [ ]{0,5}(?P<task>\d{1,6}):(?:[ ]|$)
"""


class Writer(NamedTuple):
    """What a line's prefixes say of its process. All is None for the driver's own lines."""

    name: Optional[str] = None  # the actor's class, the task's name, or `raylet`
    pid: Optional[int] = None
    ip: Optional[str] = None  # Ray leaves it out on the driver's node
    rank: Optional[int] = None  # from torch's `[rank3]:`
    task: Optional[int] = None  # from `srun --label` or `mpirun --tag-output`
    child: Optional[str] = None  # under the worker or launcher: `EngineCore_0`, `default1`


class Line(NamedTuple):
    text: str  # without prefixes, colours or control characters; its indent is kept
    writer: Writer = Writer()
    repeats: int = 0  # the N of Ray's `[repeated Nx]`. Such a line is printed late.


def decode(data: bytes) -> str:
    return data.decode("utf-8", "replace")


def parse(text: str) -> Iterator[Line]:
    """The lines that are not blank, in order. Each state of a `\\r` bar is a line."""
    colour, prefix, repeats = _patterns()
    for raw in colour.sub("", text).replace("\ufeff", "").split("\n"):
        writer = Writer()
        for state in raw.split("\r"):
            start = 0
            found = prefix.match(state)
            if found:
                writer, start = _prefixes(state, writer)
            state = state[start : start + LONGEST_LINE]
            folded = repeats.search(state) if "[repeated " in state else None
            if folded:
                state = state[: folded.start()]
            state = clean(state).rstrip()
            if state:
                yield Line(state, writer, int(folded.group(1)) if folded else 0)


@functools.lru_cache(maxsize=None)
def _patterns() -> Tuple[Pattern[str], Pattern[str], Pattern[str]]:
    return re.compile(_COLOUR), re.compile(_PREFIX), re.compile(_REPEATS)


def _prefixes(state: str, earlier: Writer) -> Tuple[Writer, int]:
    """The writer, and where the text starts. srun labels only the first state of a bar."""
    prefix = _patterns()[1]
    writer, start = Writer(task=earlier.task), 0
    for _ in range(_MOST_PREFIXES):
        found = prefix.match(state, start)
        # Only the outermost prefix can be srun's: further in, `12: ` is the program's own text.
        if not found or (start and found.lastgroup == "task"):
            break
        writer, start = _with_prefix(writer, found.group()), found.end()
    return writer, start


@functools.lru_cache(maxsize=4096)
def _with_prefix(writer: Writer, text: str) -> Writer:
    found = _patterns()[1].match(text)
    parts = {key: clean(part) for key, part in found.groupdict("").items()} if found else {}
    if parts["pid"] and writer.pid is None:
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
