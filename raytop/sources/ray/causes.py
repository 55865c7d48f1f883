"""Why jobs failed and actors died: when that is looked into, and how the answers are joined."""

from collections import Counter
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from raytop.model import CRASHED, DEAD, OUT_OF_MEMORY, Actor, Cause, Cluster, Job, Sources, gpu_id
from raytop.polling.poller import NOTHING
from raytop.sources.ray.actors import Actors, are_listed
from raytop.sources.ray.job_names import SUPERVISOR_PREFIX
from raytop.sources.ray.jobs import find_job, recent_jobs
from raytop.sources.ray.nodes import Summary, live_nodes
from raytop.sources.ray.route import Joining, Known, Route

JOBS_A_ROUND, ACTORS_A_ROUND = 8, 8
ACTORS_A_CLASS = 4  # of one job. The first to die know the most.
MESSAGES_A_ROUND = 200
WITH_THE_END_S = 60.0  # an actor that died this close to its job's end is part of that event
_AGAIN_S, _MOST_TRIES = 15.0, 3
_MOST_REMEMBERED = 20_000
_NOT_READ = "only the last lines of its log, in Ray's message, were read"
_NO_EXIT_CODE = "Ray keeps no log or exit code of a plain driver; this actor died as it ended"


class Answer(NamedTuple):
    cause: Cause
    tries: int
    again_at: Optional[float]  # on the steady clock, if another look may tell more


Answers = Dict[Tuple[str, str], Answer]  # by ("job", label) or ("actor", id)


def _head_time(known: Known) -> float:
    summary: Optional[Summary] = known.value(Sources.NODES)
    return known.api.clock.wall() + (summary.skew_s if summary else 0.0)


def _crashed(known: Known) -> List[Actor]:
    """The dated crashes, the earliest first, with times on the head's clock."""

    def dated() -> List[Actor]:
        others: Optional[Actors] = known.value(Sources.OTHER_ACTORS)
        times = known.value(Sources.ACTOR_TIMES)
        if not others or not times:
            return []
        actors = []
        for actor_id in others.dated.keys() & times.lives.keys():
            actor, life = others.by_id[actor_id], times.lives[actor_id]
            if _is_crash(actor):
                actors.append(actor._replace(end_time=life.end_time or life.changed_time))
        return sorted(actors, key=lambda actor: (actor.end_time or 0, actor.id))

    return known.derived("crashed", (Sources.OTHER_ACTORS, Sources.ACTOR_TIMES), dated)


def _is_crash(actor: Actor) -> bool:
    if actor.state != DEAD or actor.death_kind not in (CRASHED, OUT_OF_MEMORY):
        return False
    return not (actor.name or "").startswith(SUPERVISOR_PREFIX)


def _is_due(known: Known, key: Tuple[str, str]) -> bool:
    answer: Optional[Answer] = (known.value(Sources.CAUSES) or {}).get(key)
    if answer is None:
        return True
    return answer.again_at is not None and known.api.clock.steady() >= answer.again_at


def _asked_jobs(known: Known) -> List[Job]:
    return [job for job in (find_job(known, label) for label in known.on_demand.jobs) if job]


def _due_jobs(known: Known) -> List[Job]:
    """Those that the user asked for, then the latest."""
    since = _head_time(known) - known.since_s
    failed = [job for job in recent_jobs(known) if job.status == "FAILED"]
    failed = [job for job in failed if (job.end_time or since) >= since]
    failed.sort(key=lambda job: -(job.end_time or 0))
    jobs = {job.label: job for job in [*_asked_jobs(known), *failed] if job.status == "FAILED"}
    return [job for job in jobs.values() if _is_due(known, ("job", job.label))][:JOBS_A_ROUND]


def _due_actors(known: Known) -> List[Actor]:
    since, asked = _head_time(known) - known.since_s, {job.id for job in _asked_jobs(known)}
    seen: "Counter[Tuple[Optional[str], ...]]" = Counter()
    due = []
    for actor in _crashed(known):
        is_shown = len(known.on_demand.actor_ids) == 1 and actor.id in known.on_demand.actor_ids
        if is_shown or actor.job_id in asked or (actor.end_time or since) >= since:
            seen[actor.job_id, actor.class_name] += 1
            is_early = seen[actor.job_id, actor.class_name] <= ACTORS_A_CLASS
            if (is_shown or is_early) and _is_due(known, ("actor", actor.id)):
                due.append(actor)
    return sorted(due, key=lambda actor: actor.job_id in asked)[-ACTORS_A_ROUND:]


def _is_ready(known: Known) -> bool:
    needed = (Sources.NODES, Sources.JOBS)
    if any(known.reading(name) is NOTHING for name in needed) or not are_listed(known):
        return False
    if known.is_out(Sources.CAUSES, Sources.ACTOR_TIMES):
        return False
    return bool(_due_jobs(known) or _due_actors(known))


def _fetch(known: Known) -> Answers:
    from raytop.sources.ray.evidence import Evidence  # a healthy cluster never needs the parser

    summary: Optional[Summary] = known.value(Sources.NODES)
    evidence = Evidence(known.api, live_nodes(summary) if summary else None)
    clock, head_time = known.api.clock, _head_time(known)
    answers: Answers = dict(list((known.value(Sources.CAUSES) or {}).items())[-_MOST_REMEMBERED:])

    def keep(key: Tuple[str, str], cause: Cause, end_time: Optional[float]) -> None:
        # Ray lists a job's dead actors and failed tasks some seconds after the job's end.
        is_vague = bool(cause.note or not cause.kind)
        is_early = head_time - (end_time or 0) < WITH_THE_END_S
        tries = answers[key].tries + 1 if key in answers else 1
        again = is_vague and (is_early or evidence.was_refused) and tries < _MOST_TRIES
        answers[key] = Answer(cause, tries, clock.steady() + _AGAIN_S * tries if again else None)

    for job in _due_jobs(known):
        crashed = [actor for actor in _crashed(known) if job.id and actor.job_id == job.id]
        keep(("job", job.label), evidence.of_job(job, _last_to_die(job, crashed)), job.end_time)
        if evidence.is_late:
            return answers
    for actor in _due_actors(known):
        keep(("actor", actor.id), evidence.of_actor(actor), actor.end_time)
        if evidence.is_late:
            break
    return answers


def _last_to_die(job: Job, crashed: Sequence[Actor]) -> List[Actor]:
    since = (job.end_time or 0) - WITH_THE_END_S
    return [actor for actor in crashed if actor.end_time and actor.end_time >= since]


class _Joiner:
    """Remembers which GPUs each worker held, since Ray forgets that when the worker dies."""

    def __init__(self) -> None:
        self._gpus: Dict[Tuple[Optional[str], Optional[int]], str] = {}  # by node id and pid
        self._from_messages: Dict[str, Cause] = {}
        self._messages_left = 0
        self._jobs: Dict[str, Tuple[Job, Cause, Job]] = {}  # as listed, its cause, as joined

    def join(self, cluster: Cluster, answers: Answers) -> Cluster:
        self._note_gpus(cluster)
        actors = cluster.actors
        members: Dict[Optional[str], List[Actor]] = {}
        if answers:
            actors = tuple(self._actor(actor, cluster, answers) for actor in actors)
            wanted = {label for kind, label in answers if kind == "job"}
            for actor in actors:
                if actor.cause or actor.job in wanted:
                    members.setdefault(actor.job, []).append(actor)
        self._messages_left = MESSAGES_A_ROUND
        jobs = tuple(
            self._job(job, cluster, answers, members.get(job.label, ()))
            if job.status == "FAILED" or (members and not job.submission_id)
            else job
            for job in cluster.jobs
        )
        return cluster._replace(jobs=jobs, actors=actors)

    def _note_gpus(self, cluster: Cluster) -> None:
        if len(self._gpus) > _MOST_REMEMBERED:
            self._gpus = dict(list(self._gpus.items())[_MOST_REMEMBERED // 2 :])
        for node in cluster.nodes:
            for gpu in node.gpus:
                for owner in gpu.owners:
                    if owner.pid and (node.id, owner.pid) not in self._gpus:
                        self._gpus[node.id, owner.pid] = gpu_id(node, gpu)

    def _actor(self, actor: Actor, cluster: Cluster, answers: Answers) -> Actor:
        answer = answers.get(("actor", actor.id)) if actor.death_kind else None
        if answer is None:
            return actor
        cause = self._located(answer.cause, cluster, [actor])
        line = cause.line or actor.death_cause
        return actor._replace(death_cause=line, cause=cause)

    def _job(self, job: Job, cluster: Cluster, answers: Answers, actors: Sequence[Actor]) -> Job:
        answer = answers.get(("job", job.label))
        if answer:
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

            error = summary(cause, job.exit_code)
            joined = job._replace(error=error, error_kind=cause.kind, cause=cause)
            kept = self._jobs[job.label] = (job, cause, joined)
        return kept[2]

    def _from_message(self, job: Job) -> Optional[Cause]:
        """For a job whose log is not read, because it is old or its turn has not come."""
        if job.label not in self._from_messages and self._messages_left:
            from raytop.sources.ray.evidence import of_message

            self._messages_left -= 1
            self._from_messages[job.label] = of_message(job)._replace(note=_NOT_READ)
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
        return cause._replace(node=nodes[0].hostname, gpu=self._gpus.get((nodes[0].id, cause.pid)))


def _of_plain_driver(job: Job, actors: Sequence[Actor]) -> Optional[Cause]:
    """Ray calls it SUCCEEDED however it ended."""
    if job.active or not job.end_time:
        return None
    last = _last_to_die(job, [actor for actor in actors if actor.cause])
    first = min(last, key=lambda actor: actor.end_time or 0, default=None)
    if first is None or first.cause is None:
        return None
    return first.cause._replace(line=first.death_cause, note=_NO_EXIT_CODE)


def _join(cluster: Cluster, joining: Joining) -> Cluster:
    return joining.kept(_Joiner).join(cluster, joining.value(Sources.CAUSES) or {})


ROUTE = Route(Sources.CAUSES, _fetch, _join, ready=_is_ready, pool="causes")
