"""Makes files the log of a job: they give the job's cause of death, progress and log view."""

import os
import re
import time
from collections import Counter
from typing import FrozenSet, List, NamedTuple, Optional, Sequence, Tuple

from raytop.errors import Problem, UsageError
from raytop.logs.cause import Errors, last_runs, signal_name, summary
from raytop.logs.progress import Track, facts_of_all, follow, is_disproved, progress_of_all
from raytop.logs.tails import continued, shown_lines
from raytop.model import MIB, Cause, Cluster, Job, Log, LogStream, Sources
from raytop.polling.monitor import Step
from raytop.polling.poller import NOTHING, Feed, OnDemand, Poller, State
from raytop.sources.followed_file import FollowedFile, Run, is_binary, logs_among
from raytop.text import clean

UNNAMED_BYTES = 64 * MIB  # of a log that the user did not name, only this much is searched
REMOTE_EVERY_S = 10.0
_SHARE_OF_TIMEOUT = 0.5  # for the search; what it finds must still be parsed
_NEAR_S = 30.0
_MOST_DRIVERS = 20
_STATUSES = {
    "finished": "SUCCEEDED",
    **dict.fromkeys(("interrupted", "cancelled", "shut_down"), "STOPPED"),
}


class Contents(NamedTuple):
    job: Optional[str]  # the label of the job that it was last attached to
    texts: Tuple[str, ...]  # each file's excerpt
    tails: Tuple[Tuple[str, str], ...]  # each file's name and end
    tracks: Tuple[Track, ...]
    pids: FrozenSet[int]  # of the Ray workers that wrote lately
    modified: Optional[float]
    note: Optional[str]


def watch(
    paths: Sequence[str], job: Optional[str] = None, run: Optional[Run] = None, named: bool = True
) -> Tuple[List[Feed], List[Step]]:
    """`run` runs a command where the files are. `named` is for a path that the user gave."""
    logs = logs_among(paths) if named and not run else paths
    if not logs:
        raise UsageError(
            f"--log {paths[0]} holds no log: no text file named like *.log, *.out or *.err"
        )
    most_bytes = None if named else UNNAMED_BYTES
    files = [FollowedFile(path, most_bytes, run) for path in dict.fromkeys(logs)]
    name = os.path.basename(os.path.abspath(paths[0] if logs[0] != paths[0] else files[0].name))
    feed = _LogFiles(files, name, job, REMOTE_EVERY_S if run else 0.0, named)
    return [feed], [feed.step]


class _LogFiles(Feed):
    def __init__(
        self, files: List[FollowedFile], name: str, job: Optional[str], every_s: float, named: bool
    ) -> None:
        self._files, self._wanted, self._every_s, self._named = files, job, every_s, named
        self._name = clean(name)
        self._label: Optional[str] = None
        self._judged: Tuple[object, Tuple[Optional[str], Optional[Cause]]] = (None, (None, None))

    def tick(self, poller: Poller, on_demand: OnDemand) -> None:
        poller.poll(Sources.LOG_FILE, lambda: self._read(poller), self._every_s, pool="log file")
        if self._label and on_demand.log == ("job", self._label):
            subject = ("job", self._label)
            poller.poll(Sources.LOG, lambda: _shown(subject, poller), pool="demand")

    def _read(self, poller: Poller) -> Contents:
        last: Optional[Contents] = poller.value(Sources.LOG_FILE)
        until = time.monotonic() + _SHARE_OF_TIMEOUT * poller.timeout_s
        problems, texts, tails, tracks = [], [], [], []
        for at, file in enumerate(self._files):
            excerpt, has_changed = file.excerpt, False
            try:
                has_changed = file.refresh((until - time.monotonic()) / (len(self._files) - at))
            except Problem as problem:
                problems.append(str(problem))
            is_same = not has_changed and file.excerpt is excerpt
            texts.append(last.texts[at] if last and is_same else file.excerpt.text())
            tails.append(
                last.tails[at] if last and is_same else (clean(file.name), file.excerpt.tail())
            )
            if is_binary(texts[-1]) and not re.search("Error|Traceback", texts[-1]):
                problems.append(f"{file.name} is binary, not a log")
                texts[-1] = ""
            age_s = None if file.modified is None else poller.clock.wall() - file.modified
            track = last.tracks[at] if last and file.excerpt is excerpt else None
            tracks.append(follow(track, texts[-1], poller.clock.steady(), age_s))
        if len(problems) == len(self._files):
            raise Problem(problems[0])
        notes = [*problems, *(file.note for file in self._files if file.note)]
        if not any(text.strip("\ufeff \r\n") for text in texts):
            if self._named:
                raise Problem(notes[0] if notes else f"{self._files[0].name} is empty")
            notes.append(f"{self._files[0].name} is empty")
        pids = frozenset(
            int(pid) for _, tail in tails for pid in re.findall(r"pid=(\d{1,9})", tail)
        )
        modified = max((file.modified for file in self._files if file.modified), default=None)
        note = clean("; ".join(notes[:3])) or None
        return Contents(
            self._label, tuple(texts), tuple(tails), tuple(tracks), pids, modified, note
        )

    def step(self, cluster: Cluster, state: State, now: float) -> Cluster:
        reading = state.get(Sources.LOG_FILE, NOTHING)
        contents: Optional[Contents] = reading.value
        note = contents.note if contents else None
        found = self._owner(cluster, contents) if contents else None
        if contents and not found and cluster.jobs and self._named and not self._wanted:
            note = note or f"no job is known to have written {self._name}: name it with --job"
        source = reading.source(Sources.LOG_FILE, now, note)
        if not self._named and not source.ok:
            source = source._replace(ok=True, error=None, note=source.error, failing_s=None)
        cluster = cluster._replace(sources=(*cluster.sources, source))
        # Slurm's log is no job of its own: under Ray, it waits for a driver that wrote it.
        if contents is None or (cluster.ray and not found and (self._wanted or not self._named)):
            return cluster
        name = self._wanted or self._name
        job = self._with_log(found or Job(id=name, name=name), contents, cluster.time, now)
        self._label = job.label
        if found is None:
            return cluster._replace(jobs=(*cluster.jobs, job))
        return cluster._replace(jobs=tuple(job if each is found else each for each in cluster.jobs))

    def _owner(self, cluster: Cluster, contents: Contents) -> Optional[Job]:
        """The job that was named, or whose workers write to the log, or that ran at its time."""
        for job in cluster.jobs:
            if self._wanted and self._wanted in (job.submission_id, job.id, job.name):
                return job
        if not cluster.ray:
            return next(iter(cluster.jobs), None)
        votes = Counter(actor.job for actor in cluster.actors if actor.pid in contents.pids)
        voted = max(cluster.jobs, key=lambda job: votes[job.label], default=None)
        if voted and votes[voted.label]:
            return voted
        drivers = [job for job in cluster.jobs if not job.submission_id]
        ran = [job for job in drivers if _ran_at(job, contents.modified)]
        scripts = (
            (job, (job.name or "").partition("#")[0]) for job in ran or drivers[:_MOST_DRIVERS]
        )
        likely = [
            job
            for job, script in scripts
            if script and any(script in text for text in contents.texts)
        ] or ran
        return likely[0] if len(likely) == 1 else None

    def _with_log(self, job: Job, contents: Contents, wall: float, now: float) -> Job:
        run_s = wall - job.start_time if job.start_time and job.active else None
        progress = progress_of_all(contents.tracks, now, run_s)
        facts = facts_of_all(contents.tracks, now)
        job = job._replace(progress=progress or job.progress, log_facts=facts)
        if job.active or job.status == "STOPPED":
            return job
        ending, cause = self._failure(job, contents)
        if ending:
            job = job._replace(log_facts=facts._replace(ending=ending))
        status = _STATUSES.get(ending or facts.ending or "")
        if status and job.status != "FAILED":
            return job._replace(status=job.status or status)
        if cause is None or (job.error and not cause.line):
            return job
        known = job.cause or Cause()
        if known.kind and cause.pid is not None and known.pid == cause.pid:
            cause = known._replace(note=cause.note)  # it has Ray's names, and the worker's own log
        elif known.kind and (cause.note or not cause.kind):
            return job
        notes = [note for note in (cause.note, contents.note) if note]
        return job._replace(
            status=job.status or "FAILED",
            error=summary(cause, job.exit_code),
            error_kind=cause.kind,
            cause=cause._replace(note="; ".join(notes) or None),
        )

    def _failure(self, job: Job, contents: Contents) -> Tuple[Optional[str], Optional[Cause]]:
        texts = [
            text
            for text, track in zip(contents.texts, contents.tracks)
            if job.status == "FAILED" or not is_disproved(track, contents.tracks)
        ]
        key = (texts, job.status, job.exit_code)
        if key != self._judged[0]:
            errors = Errors(last_runs(texts), is_explained=True)
            if job.status == "FAILED":
                self._judged = (key, (None, errors.cause(signal_name(job.exit_code) is not None)))
            else:
                self._judged = (key, errors.failure() or (None, None))
        return self._judged[1]


def _ran_at(job: Job, moment: Optional[float]) -> bool:
    if moment is None:
        return True
    if job.start_time and job.start_time > moment + _NEAR_S:
        return False
    return job.active or abs((job.end_time or 0) - moment) <= _NEAR_S


def _shown(subject: Tuple[str, str], poller: Poller) -> Log:
    reading = poller.state.get(Sources.LOG_FILE, NOTHING)
    last: Optional[Log] = poller.value(Sources.LOG)
    before = {each.name: each for each in last.streams} if last and last.subject == subject else {}
    streams = []
    for name, tail in reading.value.tails if reading.value else ():
        streams.append(continued(before.get(name) or LogStream(name, ()), shown_lines(tail)))
    return Log(subject, tuple(streams), reading.error)
