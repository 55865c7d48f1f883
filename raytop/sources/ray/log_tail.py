"""Reads the end of a job's or a worker's log, and follows the one that is on screen.

The dashboard gives any log but not its age. A node's agent gives both, where its port is open.
"""

import email.utils
import os
import re
from typing import Dict, NamedTuple, Optional, Tuple
from urllib.parse import quote

from raytop.errors import Problem
from raytop.logs.lines import LONGEST_LINE, decode
from raytop.logs.tails import continued, joined, shown_lines
from raytop.model import MIB, Actor, Job, Log, LogStream, Sources
from raytop.polling.poller import Key
from raytop.polling.schedule import Backoff, Schedule
from raytop.sources.http.address import is_host, is_loopback
from raytop.sources.http.client import Refused
from raytop.sources.http.metrics_port import MetricsClient
from raytop.sources.ray.actors import ACTORS, actor_lists, pick
from raytop.sources.ray.api import VERSION, Api
from raytop.sources.ray.fields import record, string
from raytop.sources.ray.jobs import JOBS, find_job, job_row
from raytop.sources.ray.nodes import live_reports
from raytop.sources.ray.route import FetchContext, Route
from raytop.text import clean, clean_lines

FIRST_LINES, FOLLOW_LINES = 1000, 100
LONGEST_TAIL = 16 * MIB  # that is received. Ray counts lines, and a `\r` bar is one line.
KEPT_TAIL = MIB
_FIRST_END = re.compile(rb"\A[^\n]{0,%d}\n(?=.)|[\r\n]" % LONGEST_LINE)
_FIRST_WITHOUT_MARKS = (2, 45)
_AGENT_TIMEOUT_S = 5.0  # a busy node is slow to answer; a closed port shows sooner
_CLOSED_PORT = Backoff(60.0, 60.0)
_WALLED_AFTER = 3  # agents that gave nothing, while none has answered

LOG: Key[Log] = Key(Sources.LOG)
Endpoint = Tuple[str, int]


class NoLog(Problem):
    """Ray's own reason why it cannot give a log."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"Ray cannot give this log: {reason}")
        self.reason = reason


class LogFile(NamedTuple):
    title: str
    node_id: Optional[str] = None
    query: Optional[str] = None  # by which the dashboard finds it
    name: Optional[str] = None  # in its node's log folder: a glob, until that has been listed
    path: Optional[str] = None  # of a file on this machine, which Ray does not have


class FileEnd(NamedTuple):
    text: str
    age_s: Optional[float] = None


class DriverFiles(Dict[str, Tuple[LogFile, ...]]):
    """By label, the files that stand for each plain driver's log. The first two are shown."""


def job_file(job: Job) -> LogFile:
    if not job.submission_id:
        raise Problem(
            "This is a plain driver: it prints to the terminal that started it, and Ray keeps no "
            "copy. No log of its workers has been read."
        )
    if not job.driver_node_id:
        why = "has not started, so it has no log yet" if job.active else "never started"
        raise Problem(f"This job {why}.")
    query = f"node_id={job.driver_node_id}&submission_id={quote(job.submission_id, safe='')}"
    return LogFile(
        "stdout and stderr", job.driver_node_id, query, f"job-driver-{job.submission_id}.log"
    )


def worker_files(worker: Actor) -> Tuple[LogFile, ...]:
    """Its stdout and its stderr. A worker that runs tasks has no id."""
    if not worker.node_id or not worker.pid:
        raise Problem("This actor has no process, so it has no log.")
    query = f"actor_id={worker.id}" if worker.id else f"node_id={worker.node_id}&pid={worker.pid}"
    return tuple(
        LogFile(
            f"std{each}", worker.node_id, f"{query}&suffix={each}", f"worker-*-{worker.pid}.{each}"
        )
        for each in ("out", "err")
    )


def _task_files(attempt_id: str) -> Tuple[LogFile, ...]:
    """`attempt_id` is TASK:ATTEMPT. Ray gives the part of the worker's files that it wrote."""
    task_id, _, attempt = (quote(part, safe="") for part in attempt_id.partition(":"))
    query = f"task_id={task_id}&attempt_number={attempt or 0}"
    return tuple(LogFile(f"std{each}", None, f"{query}&suffix={each}") for each in ("out", "err"))


def actor_tail(api: Api, actor: Actor, suffix: str, lines: int) -> str:
    """Of an actor's own `out` or `err` file."""
    return tail(api, worker_files(actor)[suffix == "err"], lines).text


def tail(api: Api, file: LogFile, lines: int, kept_bytes: int = KEPT_TAIL) -> FileEnd:
    """The raw end of a log. Raises Problem, with a sentence that says why there is none."""
    if file.path:
        return _local_end(file.path, kept_bytes, api.clock.wall())
    for asked in (lines, 1 + lines // 20):  # fewer when they are too long together
        data = received(api, file, asked, LONGEST_TAIL)
        if len(data) <= LONGEST_TAIL:
            return FileEnd(_whole_lines(data[-kept_bytes:], len(data) > kept_bytes))
    raise Problem(f"The last lines of this log are longer than {LONGEST_TAIL // MIB} MiB.")


def _whole_lines(data: bytes, is_cut: bool) -> str:
    """A bar's later states lack the prefix that says whose they are, so a short line goes whole."""
    first_end = _FIRST_END.search(data) if is_cut else None
    return decode(data[first_end.end() :] if first_end else data)


def _local_end(path: str, size: int, now: float) -> FileEnd:
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            start = file.seek(max(status.st_size - size, 0))
            return FileEnd(_whole_lines(file.read(size), start > 0), max(now - status.st_mtime, 0))
    except OSError as error:
        raise Problem(f"{clean(path)}: {error.strerror}") from None


def received(api: Api, file: LogFile, lines: int, limit: int) -> bytes:
    """The last lines of a log, from the dashboard. It stops soon after `limit` bytes."""
    pieces, size = [], 0
    try:
        with api.client.get(f"/api/v0/logs/file?lines={lines}&{file.query}") as reply:
            if re.search("html|json", reply.headers.get("Content-Type", "")):
                raise Problem("What answered is not a log, but perhaps a proxy's own page.")
            for piece in reply.pieces:
                size += len(piece)
                pieces.append(piece)
                if size > limit + len(pieces):
                    break
    except Refused as refusal:
        if refusal.said and refusal.status != 429:
            raise NoLog(refusal.said) from None
        raise
    # Old Ray starts each chunk with "1", or with "0" when the rest is an error.
    if api.release < _FIRST_WITHOUT_MARKS and all(piece[:1] in b"01" for piece in pieces):
        if pieces and pieces[-1].startswith(b"0"):
            raise NoLog(clean_lines(decode(pieces[-1]))[-1])
        pieces = [piece[1:] for piece in pieces]
    return b"".join(pieces)


class Agents:
    """The nodes' agents: their ports, and which of those are closed."""

    def __init__(self) -> None:
        self._client: Optional[MetricsClient] = None
        self._ports: Dict[Optional[str], Optional[int]] = {}  # by node id, from its jobs' rows
        self._closed: Dict[Endpoint, Schedule] = {}
        self._has_answered = False
        self._names: Dict[Tuple[Optional[str], str], str] = {}  # by node id and glob

    def learn_port(self, context: FetchContext, job: Job) -> None:
        """Old Ray tells an agent's port only in the row of a job that was submitted to it."""
        report = live_reports(context).get(job.driver_node_id)
        if report and not report.agent_port and job.driver_node_id not in self._ports:
            address = string(job_row(context.api, job.label).get("driver_agent_http_address"))
            port = re.search(r":(\d{1,5})/?$", address or "")
            self._ports[job.driver_node_id] = int(port.group(1)) if port else None

    def read(self, context: FetchContext, file: LogFile, size: int) -> Optional[FileEnd]:
        """The last `size` bytes of a file; None if they cannot be had from its node's agent."""
        agent = self._open_agent(context, file.node_id)
        name = agent and self._name(context.api, file)
        if not agent or not name:
            return None
        client = self._client = self._client or MetricsClient(context.api.client)
        path, wanted = f"/logs/{quote(name, safe='')}", {"Range": f"bytes=-{size}"}
        try:
            answer = client.get(*agent, path, wanted, _AGENT_TIMEOUT_S)
        except Problem as problem:
            if not (isinstance(problem, Refused) and problem.status in (404, 416)):  # or empty
                self._closed.setdefault(agent, Schedule(_CLOSED_PORT)).failed(
                    context.api.clock.steady()
                )
            return None
        if "Last-Modified" not in answer.headers:
            return None  # a proxy's own page, and not a file
        self._has_answered = True
        # Both times are the node's own, so its clock may be off.
        sent, written = (_time(answer.headers.get(key)) for key in ("Date", "Last-Modified"))
        text = _whole_lines(answer.body[-size:], len(answer.body) >= size)
        return FileEnd(text, max(sent - written, 0) if sent and written else None)

    def _open_agent(self, context: FetchContext, node_id: Optional[str]) -> Optional[Endpoint]:
        report, now = live_reports(context).get(node_id), context.api.clock.steady()
        if report is None:
            return None
        # One command starts all the nodes, as a rule with the same port.
        ports = (report.agent_port, self._ports.get(node_id), *self._ports.copy().values())
        host, port = report.node.ip or "", next(filter(None, ports), 0)
        if not is_host(host) or (is_loopback(host) and not context.api.client.access.is_local):
            return None
        closed = [agent for agent, turn in self._closed.copy().items() if now < turn.not_before]
        is_walled = len(closed) >= _WALLED_AFTER and not self._has_answered
        return None if is_walled or (host, port) in closed or not 0 < port < 65536 else (host, port)

    def _name(self, api: Api, file: LogFile) -> Optional[str]:
        """A worker's file is named after an id that Ray's lists do not give."""
        if not file.name or not file.name.startswith("worker-*"):
            return file.name
        key = (file.node_id, file.name)
        if key not in self._names:
            reply = api.decoded(f"/api/v0/logs?node_id={file.node_id}&glob={file.name}")
            lists = [
                each for each in record(reply, "data", "result").values() if type(each) is list
            ]
            names = [name for each in lists for name in each if type(name) is str]
            if len(names) == 1:
                self._names[key] = names[0]
        return self._names.get(key)


def _time(header: Optional[str]) -> Optional[float]:
    try:
        parts = email.utils.parsedate_tz(header or "")
        return email.utils.mktime_tz(parts) if parts else None
    except (ValueError, OverflowError):
        return None


def _files(context: FetchContext, kind: str, name: str) -> Tuple[LogFile, ...]:
    if kind == "task":
        return _task_files(name)
    job = find_job(context, name) if kind == "job" else None
    if job:
        return context.kept(DriverFiles).get(job.label, ())[:2] or (job_file(job),)
    for actor in pick([name], actor_lists(context)):
        return worker_files(actor)
    raise Problem(f"Ray no longer lists this {'job' if kind == 'job' else 'actor'}.")


def _follow(api: Api, file: LogFile, last: Optional[LogStream]) -> LogStream:
    size = KEPT_TAIL if file.path else LONGEST_TAIL
    if last and last.lines:
        fresh = shown_lines(tail(api, file, FOLLOW_LINES, size).text)
        if joined(last.lines, fresh) is not None:
            return continued(last, fresh)
    fresh = shown_lines(tail(api, file, FIRST_LINES, size).text)
    return continued(last or LogStream(file.title, ()), fresh)


def _fetch(context: FetchContext) -> Optional[Log]:
    """A log that cannot be had is a sentence in its place, not a failed source."""
    subject, last, alive = context.on_demand.log, context.value(LOG), live_reports(context)
    if subject is None:
        return None
    before = {stream.name: stream for stream in last.streams} if last else {}
    try:
        files = _files(context, *subject)
        if alive and any(file.node_id and file.node_id not in alive for file in files):
            raise Problem("Its node is dead, and Ray keeps a log only on the node that wrote it.")
        return Log(
            subject, tuple(_follow(context.api, file, before.get(file.title)) for file in files)
        )
    except Problem as problem:
        return Log(subject, last.streams if last else (), str(problem))


def _is_rays_to_give(context: FetchContext) -> bool:
    """--log supplies one job's log itself."""
    file = context.reading(Sources.LOG_FILE).value
    return not (file and context.on_demand.log == ("job", file.job))


def _is_open(context: FetchContext) -> bool:
    """False once when the user opens another log, which drops the last one."""
    last = context.value(LOG)
    return context.on_demand.log is not None and (not last or last.subject == context.on_demand.log)


def _first_answers(context: FetchContext) -> Tuple[str, ...]:
    """The user waits for it, so it waits for nothing that has answered before."""
    names = (VERSION, JOBS, ACTORS)
    return tuple(name for name in names if context.reading(name).time is None)


ROUTE = Route(
    LOG, _fetch, wanted=_is_open, ready=_is_rays_to_give, pool="demand", also_needs=_first_answers
)
