"""Gives jobs and actors the causes that were found, with Ray's names for nodes and workers."""

import time
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from raytop.model import Actor, Cause, Cluster, Job, Sources, gpu_id
from raytop.sources.ray.jobs import JobList
from raytop.sources.ray.route import JoinContext

MESSAGES_S = 1.5  # of processor time in a round, for the messages of jobs whose logs are not read
_KEPT_S = 180.0  # the GPU of a worker that is gone, unless a cause names it
WITH_THE_END_S = 60.0  # an actor that died this close to its job's end is part of that event
DRIVER_EXIT_S = 20.0  # from the error that ends a plain driver until Ray calls it ended
_NOT_READ = "only the last lines of its log, in Ray's message, were read"
_NO_EXIT_CODE = "Ray keeps no log or exit code of a plain driver; this actor died as it ended"


class Answer(NamedTuple):
    cause: Optional[Cause] = None  # None for a plain driver that did not raise
    tries: int = 1
    again_at: Optional[float] = None  # on the steady clock, if another look may tell more


Answers = Dict[Tuple[str, str], Answer]  # by ("job", label) or ("actor", id)


def last_to_die(
    job: Job, crashed: Sequence[Actor], within_s: float = WITH_THE_END_S
) -> List[Actor]:
    since = (job.end_time or 0) - within_s
    return [actor for actor in crashed if actor.end_time and actor.end_time >= since]


class _Joiner:
    """Remembers which GPUs each worker held, since Ray forgets that when the worker dies."""

    def __init__(self) -> None:
        self._held: Dict[Tuple[str, int], str] = {}  # by node id and pid
        self._left: Dict[Tuple[str, int], Tuple[str, float]] = {}  # and when it was last of use
        self._now = 0.0
        self._listing: Optional[JobList] = None
        self._from_messages: Dict[str, Cause] = {}
        self._until = 0.0
        self._jobs: Dict[str, Tuple[Job, Cause, Job]] = {}  # as listed, its cause, as joined

    def join(self, cluster: Cluster, context: JoinContext) -> Cluster:
        answers: Answers = context.value(Sources.CAUSES) or {}
        self._note_gpus(cluster, context.now)
        self._forget_unlisted(context.value(Sources.JOBS))
        actors = cluster.actors
        wanted = {key[1] for key, answer in answers.items() if key[0] == "job" and answer.cause}
        members: Dict[Optional[str], List[Actor]] = {}
        if any(answer.cause for answer in answers.values()):
            actors = tuple(self._actor(actor, cluster, answers) for actor in actors)
            for actor in actors:
                if actor.cause or actor.job in wanted:
                    members.setdefault(actor.job, []).append(actor)
        self._until = time.process_time() + MESSAGES_S
        jobs = tuple(
            self._job(job, cluster, answers, members.get(job.label, ()))
            if job.status == "FAILED"
            or (not job.submission_id and (job.label in members or job.label in wanted))
            else job
            for job in cluster.jobs
        )
        return cluster._replace(jobs=jobs, actors=actors)

    def _note_gpus(self, cluster: Cluster, now: float) -> None:
        held = {
            (node.id, owner.pid): gpu_id(node, gpu)
            for node in cluster.nodes
            for gpu in reversed(node.gpus)
            for owner in gpu.owners
            if owner.pid
        }
        self._left = {key: each for key, each in self._left.items() if now - each[1] < _KEPT_S}
        self._left.update({key: (self._held[key], now) for key in self._held.keys() - held.keys()})
        self._held, self._now = held, now

    def _gpu(self, node_id: str, pid: Optional[int]) -> Optional[str]:
        key = (node_id, pid or 0)
        if key not in self._left:
            return self._held.get(key)
        gpu = self._left[key][0]
        self._left[key] = (gpu, self._now)
        return gpu

    def _forget_unlisted(self, listing: Optional[JobList]) -> None:
        if listing and listing is not self._listing:
            self._listing = listing
            for kept in (self._from_messages, self._jobs):
                for label in kept.keys() - listing.by_label.keys():
                    del kept[label]

    def _actor(self, actor: Actor, cluster: Cluster, answers: Answers) -> Actor:
        answer = answers.get(("actor", actor.id)) if actor.death_kind else None
        if answer is None or answer.cause is None:
            return actor
        cause = self._located(answer.cause, cluster, [actor])
        line = cause.line or actor.death_cause
        return actor._replace(death_cause=line, cause=cause)

    def _job(self, job: Job, cluster: Cluster, answers: Answers, actors: Sequence[Actor]) -> Job:
        answer = answers.get(("job", job.label))
        if answer and answer.cause:
            cause: Optional[Cause] = self._located(answer.cause, cluster, actors)
        elif job.status == "FAILED":
            cause = self._from_message(job)
        else:
            cause = _of_plain_driver(job, actors)
        if cause is None:
            return job
        kept = self._jobs.get(job.label)
        if kept is None or kept[0] is not job or kept[1] != cause:
            from raytop.logs.errors import summary

            if cause.note == _NOT_READ:
                error = summary(cause, job.exit_code, "its log was not read")
            else:
                error = summary(cause, job.exit_code)
            joined = job._replace(error=error, error_kind=cause.kind, cause=cause)
            kept = self._jobs[job.label] = (job, cause, joined)
        return kept[2]

    def _from_message(self, job: Job) -> Optional[Cause]:
        """For a job whose log is not read, because it is old or its turn has not come."""
        if job.label not in self._from_messages and time.process_time() < self._until:
            from raytop.sources.ray.evidence import of_message

            cause = of_message(job)
            if cause.note and cause.kind == "collective":
                cause = Cause()  # a rank that only followed
            self._from_messages[job.label] = cause._replace(note=_NOT_READ)
        return self._from_messages.get(job.label)

    def _located(self, cause: Cause, cluster: Cluster, actors: Sequence[Actor]) -> Cause:
        """Puts Ray's names for the actor and the node in place of a log's pid and address."""
        nodes = [node for node in cluster.nodes if cause.node and node.ip == cause.node]
        found = [actor for actor in actors if actor.id == cause.actor_id]
        if not found and cause.pid:
            found = [actor for actor in actors if actor.pid == cause.pid]
            found = [a for a in found if not nodes or any(n.id == a.node_id for n in nodes)]
        if len(found) == 1:
            actor = found[0]
            nodes = [node for node in cluster.nodes if node.id == actor.node_id] or nodes
            rank = actor.rank if cause.rank is None else cause.rank
            cause = cause._replace(actor_id=actor.id, actor=actor.label, pid=actor.pid, rank=rank)
        if not nodes:
            return cause
        return cause._replace(node=nodes[0].hostname, gpu=self._gpu(nodes[0].id, cause.pid))


def _of_plain_driver(job: Job, actors: Sequence[Actor]) -> Optional[Cause]:
    """Ray calls it SUCCEEDED however it ended."""
    if job.active or not job.end_time:
        return None
    last = last_to_die(job, [actor for actor in actors if actor.cause], DRIVER_EXIT_S)
    first = min(last, key=lambda actor: actor.end_time or 0, default=None)
    if first is None or first.cause is None:
        return None
    return first.cause._replace(line=first.death_cause, note=_NO_EXIT_CODE)


def join(cluster: Cluster, context: JoinContext) -> Cluster:
    return context.kept(_Joiner).join(cluster, context)
