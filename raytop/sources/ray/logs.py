"""Reads the tail of a job's or a worker's log, and follows the one that is on screen."""

import re
from typing import List, Optional, Sequence, Tuple
from urllib.parse import quote

from raytop.errors import Problem
from raytop.logs.lines import decode
from raytop.logs.tails import continued, joined, shown_lines
from raytop.model import MIB, Actor, Job, Log, LogStream, Node, Sources
from raytop.polling.poller import NOTHING
from raytop.sources.http.client import Refused
from raytop.sources.ray.actors import actor_lists, pick
from raytop.sources.ray.api import Api
from raytop.sources.ray.jobs import find_job
from raytop.sources.ray.nodes import live_nodes
from raytop.sources.ray.route import FetchContext, Route
from raytop.text import clean_lines

FIRST_LINES, FOLLOW_LINES = 1000, 100
LONGEST_TAIL = 16 * MIB  # that is received. Ray counts lines, and a `\r` bar is one line.
KEPT_TAIL = MIB
REFUSED = "Ray cannot give this log: "
_FIRST_WITHOUT_MARKS = (2, 45)


def job_tail(api: Api, job: Job, lines: int, kept_bytes: int = KEPT_TAIL) -> str:
    """The raw end of a job's log. Raises Problem, with a sentence that says why there is none."""
    return _text(api, _job_files(job)[1][0][1], lines, kept_bytes)


def actor_tail(api: Api, actor: Actor, suffix: str, lines: int, kept_bytes: int = KEPT_TAIL) -> str:
    """The same of an actor's own `out` or `err` file."""
    return _text(api, dict(_actor_files(actor)[1])[f"std{suffix}"], lines, kept_bytes)


def _text(api: Api, query: str, count: int, kept_bytes: int) -> str:
    """Asks for fewer lines when they are too long together."""
    for asked in (count, 1 + count // 20):
        data = _received(api, f"/api/v0/logs/file?lines={asked}&{query}")
        if data is not None:
            break
    else:
        raise Problem(f"The last lines of this log are longer than {LONGEST_TAIL // MIB} MiB.")
    if len(data) > kept_bytes:
        data = data[-kept_bytes:]
        cut = re.search(rb"[\r\n]", data)
        data = data[cut.end() :] if cut else data
    return decode(data)


def _received(api: Api, path: str) -> Optional[bytes]:
    """None if it is over the limit."""
    pieces, size = [], 0
    try:
        with api.client.get(path) as reply:
            if re.search("html|json", reply.headers.get("Content-Type", "")):
                raise Problem("What answered is not a log, but perhaps a proxy's own page.")
            for piece in reply.pieces:
                size += len(piece)
                if size > LONGEST_TAIL:
                    return None
                pieces.append(piece)
    except Refused as refusal:
        if refusal.said and "throttling" not in str(refusal):
            raise Problem(f"{REFUSED}{refusal.said}") from None
        raise
    # Old Ray starts each chunk with "1", or with "0" when the rest is an error.
    if api.release < _FIRST_WITHOUT_MARKS and all(piece[:1] in b"01" for piece in pieces):
        if pieces and pieces[-1].startswith(b"0"):
            raise Problem(f"{REFUSED}{clean_lines(decode(pieces[-1]))[-1]}")
        pieces = [piece[1:] for piece in pieces]
    return b"".join(pieces)


def tail(
    api: Api,
    subject: Tuple[str, str],
    last: Optional[Log],
    job: Optional[Job],
    actor: Optional[Actor],
    nodes: Optional[Sequence[Node]],
) -> Log:
    """A log that cannot be had is a sentence in its place, not a failed source."""
    before = {stream.name: stream for stream in last.streams} if last else {}
    try:
        if subject[0] == "job":
            node_id, queries = _job_files(job)
        elif subject[0] == "task":
            node_id, queries = "", _task_files(subject[1])
        else:
            node_id, queries = _actor_files(actor)
        if node_id and nodes is not None and all(node.id != node_id for node in nodes):
            raise Problem("Its node is dead, and Ray keeps a log only on the node that wrote it.")
        return Log(subject, tuple(_follow(api, n, query, before.get(n)) for n, query in queries))
    except Problem as problem:
        return Log(subject, last.streams if last else (), str(problem))


def _job_files(job: Optional[Job]) -> Tuple[str, List[Tuple[str, str]]]:
    if job is None:
        raise Problem("Ray no longer lists this job.")
    if not job.submission_id:
        raise Problem(
            "This is a plain driver: it prints to the terminal that started it, and Ray keeps no "
            "copy. Its actors have logs."
        )
    if not job.driver_node_id:
        why = "has not started, so it has no log yet" if job.active else "never started"
        raise Problem(f"This job {why}.")
    query = f"node_id={job.driver_node_id}&submission_id={quote(job.submission_id, safe='')}"
    return job.driver_node_id, [("stdout and stderr", query)]


def _actor_files(actor: Optional[Actor]) -> Tuple[str, List[Tuple[str, str]]]:
    if actor is None:
        raise Problem("Ray no longer lists this actor.")
    if not actor.node_id or not actor.pid:
        raise Problem("This actor has no process, so it has no log.")
    suffixes = ("out", "err")
    return actor.node_id, [
        (f"std{each}", f"actor_id={actor.id}&suffix={each}") for each in suffixes
    ]


def _task_files(attempt_id: str) -> List[Tuple[str, str]]:
    """`attempt_id` is TASK:ATTEMPT. Ray gives the part of the worker's files that it wrote."""
    task_id, _, attempt = (quote(part, safe="") for part in attempt_id.partition(":"))
    query = f"task_id={task_id}&attempt_number={attempt or 0}"
    return [(f"std{each}", f"{query}&suffix={each}") for each in ("out", "err")]


def _follow(api: Api, name: str, query: str, last: Optional[LogStream]) -> LogStream:
    if last and last.lines:
        fresh = shown_lines(_text(api, query, FOLLOW_LINES, LONGEST_TAIL))
        if joined(last.lines, fresh) is not None:
            return continued(last, fresh)
    fresh = shown_lines(_text(api, query, FIRST_LINES, LONGEST_TAIL))
    return continued(last or LogStream(name, ()), fresh)


def _fetch(context: FetchContext) -> Optional[Log]:
    subject, summary = context.on_demand.log, context.value(Sources.NODES)
    if subject is None:
        return None
    last, job = context.value(Sources.LOG), find_job(context, subject[1])
    actor = next(iter(pick(subject[1:], actor_lists(context.value))), None)
    return tail(context.api, subject, last, job, actor, live_nodes(summary) if summary else None)


def _is_ready(context: FetchContext) -> bool:
    file = context.value(Sources.LOG_FILE)
    if file and context.on_demand.log == ("job", file.job):
        return False  # --log supplies this one
    needed = (Sources.VERSION, Sources.JOBS, Sources.ACTORS)
    return not context.is_out(Sources.LOG) and all(
        context.reading(n) is not NOTHING for n in needed
    )


def _is_open(context: FetchContext) -> bool:
    """False once when the user opens another log, which drops the last one."""
    last: Optional[Log] = context.value(Sources.LOG)
    return context.on_demand.log is not None and (not last or last.subject == context.on_demand.log)


ROUTES = (Route(Sources.LOG, _fetch, wanted=_is_open, ready=_is_ready, pool="demand"),)
