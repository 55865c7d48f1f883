"""Finds torch's flight-recorder dumps, and adds what they show to the job that wrote them."""

import contextlib
import faulthandler
import glob
import os
import pickle
import re
import resource
import signal
import tempfile
import time
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple, Union

from raytop.logs import flight_recorder
from raytop.logs.flight_recorder import Dump
from raytop.model import MIB, Cause, Cluster, Job, StuckCollective
from raytop.polling.poller import State
from raytop.text import clean

LONGEST_DUMP = 32 * MIB
BEFORE_END_S, AFTER_END_S = 900.0, 120.0  # a dump of this time is the job's
_MEMORY_BYTES, _SECONDS_EACH = 512 * MIB, 10
_NAME = re.compile(r"(.*?)(\d{1,6})(?:\.pkl|\.pickle)?")  # a prefix, and the rank


class File(NamedTuple):
    path: str
    rank: int
    modified: float


def split(paths: Sequence[str]) -> Tuple[List[File], List[str]]:
    """The dumps among these files and folders, and the paths that may hold a log."""
    dumps, others = [], []
    for path in paths:
        inside = glob.glob(os.path.join(glob.escape(path), "*")) or [path]
        found = _one_run(inside)
        dumps += found
        if len(found) < sum(map(os.path.isfile, inside)) or not found:
            others.append(path)
    return list({file.rank: file for file in dumps}.values()), others


def _one_run(paths: Sequence[str]) -> List[File]:
    """The files that share the newest pickle's prefix and time. Damaged ones are among them."""
    files: Dict[File, str] = {}
    pickles = []
    for path in paths:
        name = _NAME.fullmatch(path)
        if name and os.path.isfile(path):
            file = File(os.path.abspath(path), int(name.group(2)), os.path.getmtime(path))
            files[file] = name.group(1)
            with contextlib.suppress(OSError), open(path, "rb") as opened:
                pickles += [file] if opened.read(1) == pickle.PROTO else []
    if not pickles:
        return []
    newest = max(pickles, key=lambda file: file.modified)
    recent = (file for file in files if abs(file.modified - newest.modified) <= BEFORE_END_S)
    return sorted(file for file in recent if files[file] == files[newest])


def _own_dumps(job: Job, now: float) -> List[File]:
    """The user's own, where torch writes them, from the time of the job's end."""
    silent_s = job.log_facts.silent_s if job.log_facts else None
    end = job.end_time or (None if silent_s is None else now - silent_s)
    if end is None:
        return []
    start = max(job.start_time or 0, end - BEFORE_END_S)
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    prefixes = [
        os.environ.get("TORCH_FR_DUMP_TEMP_FILE"),
        os.environ.get("TORCH_NCCL_DEBUG_INFO_TEMP_FILE"),
        os.path.join(cache, "torch", "comm_lib_trace_rank_"),
        os.path.join(tempfile.gettempdir(), "nccl_trace_rank_"),
    ]
    paths = []
    for prefix in filter(None, prefixes):
        for path in glob.glob(glob.escape(prefix) + "[0-9]*"):
            with contextlib.suppress(OSError):
                status = os.stat(path)
                in_time = start <= status.st_mtime <= end + AFTER_END_S
                paths += [path] if in_time and status.st_uid == os.getuid() else []
    return _one_run(paths)


class DumpFiles:
    """A step, and not a feed: only a snapshot tells which job failed in a collective, and when."""

    def __init__(self, named: Sequence[File], job: Optional[str], timeout_s: float) -> None:
        """`named` are the dumps that --log gave, and `job` the name that the user gave."""
        self._named, self._wanted, self._timeout_s = named, job, timeout_s
        self._found: Dict[str, Optional[StuckCollective]] = {}

    def step(self, cluster: Cluster, _state: State, _now: float) -> Cluster:
        jobs = list(cluster.jobs)
        if self._named and not jobs and not cluster.ray:
            name = self._wanted or clean(os.path.basename(os.path.dirname(self._named[0].path)))
            jobs.append(Job(id=name, name=name))
        for at, job in enumerate(jobs):
            is_named = len(jobs) == 1 or self._wanted in (job.label, job.title)
            if job.label not in self._found:
                if self._named and is_named:
                    self._found[job.label] = analyse(self._named, self._timeout_s)
                elif job.error_kind == "collective" and not job.active:
                    files = _own_dumps(job, cluster.time)
                    self._found[job.label] = analyse(files, self._timeout_s) if files else None
            found = self._found.get(job.label)
            if found:
                jobs[at] = _with_dumps(job, found)
        return cluster._replace(jobs=tuple(jobs))


def _with_dumps(job: Job, found: StuckCollective) -> Job:
    if found.evidence and not job.status:
        cause = Cause("a collective timed out", "collective")
        job = job._replace(status="FAILED", error=cause.line, error_kind=cause.kind, cause=cause)
    return job._replace(stuck_collective=found)


def analyse(files: Sequence[File], timeout_s: float) -> StuckCollective:
    give_up = time.monotonic() + timeout_s
    dumps: Dict[int, Dump] = {}
    damaged: Dict[File, str] = {}
    while len(dumps) + len(damaged) < len(files):
        rest = files[len(dumps) + len(damaged) :]
        if time.monotonic() > give_up:
            return StuckCollective(note=f"{len(rest):,} dumps were not read: raise --timeout")
        for file, loaded in zip(rest, _loaded(rest, give_up)):
            if isinstance(loaded, str):
                damaged[file] = clean(f"{os.path.basename(file.path)} {loaded}")
            else:
                dumps[file.rank] = loaded
    found = flight_recorder.stuck_collective(dumps, (file.rank for file in damaged))
    more = [f"{len(damaged) - 2} more cannot be read"] if len(damaged) > 2 else []
    notes = [found.note, *list(damaged.values())[:2], *more]
    return found._replace(note="; ".join(filter(None, notes)) or None)


def _loaded(files: Sequence[File], give_up: float) -> List[Union[Dump, str]]:
    """Each dump or why there is none, up to one that kills its reader.

    A child process reads them, since five damaged bytes can make `pickle` fill gigabytes.
    """
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        try:
            os.close(reading)
            _load_in_child(files, writing, give_up)
        finally:
            os._exit(0)
    os.close(writing)
    loaded = []
    with open(reading, "rb") as pipe, contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            loaded.append(pickle.load(pipe))  # what our own child wrote
    was_killed = os.waitpid(child, 0)[1] != 0
    return [*loaded, "is damaged"] if was_killed or not loaded else loaded


def _load_in_child(files: Sequence[File], writing: int, give_up: float) -> None:
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError, ValueError), open("/proc/self/statm") as sizes:
        limit = int(sizes.read().split()[0]) * resource.getpagesize() + _MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    with open(writing, "wb") as pipe:
        for file in files:
            signal.alarm(_SECONDS_EACH)
            loaded = _load(file.path)
            signal.alarm(0)
            pickle.dump(loaded, pipe)
            pipe.flush()
            if time.monotonic() > give_up:
                return


def _load(path: str) -> Union[Dump, str]:
    try:
        if os.path.getsize(path) > LONGEST_DUMP:
            return f"is over the limit of {LONGEST_DUMP // MIB} MiB"
        with open(path, "rb") as file:
            return flight_recorder.read(file.read())
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    except Exception:
        return "is damaged, or is no flight-recorder dump"
