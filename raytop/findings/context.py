"""One cluster, indexed once for all the rules."""

from typing import Dict, Iterable, List, Optional, Sequence, Tuple

from raytop.health.gpus import GpuRef, owner_of, peer_groups
from raytop.health.job import Health
from raytop.health.memory import Memory, Streak
from raytop.model import DEAD, ENDED, NODE_DIED, Actor, Cluster, Finding, gpu_id

SUPERVISOR = "JobSupervisor"


class RuleContext:
    def __init__(self, cluster: Cluster, memory: Memory, since_s: float) -> None:
        self.cluster, self.memory, self.since_s = cluster, memory, since_s
        self.now = cluster.time
        self.nodes = {node.id: node for node in cluster.nodes}
        self.fresh = [node for node in cluster.nodes if node.fresh]
        self.jobs = {job.label: job for job in cluster.jobs}
        self.peer_groups = peer_groups(cluster)
        self.health: Dict[str, Health] = {}  # by Job.label; the judge fills it in
        self.residents: Dict[Optional[str], List[Actor]] = {}  # live actors, by node
        self.dead_actors: List[Actor] = []
        self.undated_crashes: List[Actor] = []  # which may be of any age
        for actor in cluster.actors:
            if actor.state != DEAD:
                self.residents.setdefault(actor.node_id, []).append(actor)
            elif actor.end_time or not self._may_be_of_any_age(actor):
                self.dead_actors.append(actor)
            else:
                self.undated_crashes.append(actor)

    def _may_be_of_any_age(self, actor: Actor) -> bool:
        """Whether this is a crash that neither its node's death nor its job's times can date."""
        job, node = self.jobs.get(actor.job or ""), self.nodes.get(actor.node_id or "")
        if actor.death_kind in (ENDED, None) or (job and job.submission_id and not job.active):
            return False
        if actor.death_kind == NODE_DIED and node and node.state == DEAD:
            return False
        began = (job.start_time if job else None) or self.cluster.start_time
        return began is not None and self.now - began > self.since_s

    def is_recent(self, moment: Optional[float], key: object) -> bool:
        """Whether an event is within --since. If Ray gives no time, it counts from first sight."""
        age_s = self.memory.known_for_s(("event", key)) if moment is None else self.now - moment
        return age_s <= self.since_s

    def title(self, label: str) -> str:
        """How a message names that job."""
        return self.jobs[label].title if label in self.jobs else label

    def has_ended(self, job: Optional[str]) -> bool:
        known = self.jobs.get(job or "")
        return known is not None and known.status is not None and not known.active

    def began(self, streak: Streak) -> Optional[float]:
        """Unknown while all there is to go by is the first look."""
        uptime_s = self.memory.uptime_s
        return round(self.now - (uptime_s - streak.began_s), 1) if uptime_s else None


def about_gpus(kind: str, severity: str, places: Sequence[GpuRef], text: str) -> Finding:
    """A finding whose message is the GPUs' names, then `text`."""
    node, gpu = places[0]
    jobs = labels(owner.job for _, each in places for owner in each.owners)
    names = tuple(gpu_id(*place) for place in places)
    if any(other is not node for other, _ in places):
        subject = jobs[0] if jobs else node.hostname
        message = f"{names[0]} and {plural(len(names) - 1, 'more GPU')} {text}"
        return Finding(kind, severity, subject, message, jobs=jobs, gpus=names)
    subject = names[0] if len(names) == 1 else node.hostname
    message = f"{node.hostname}:{','.join(each.label for _, each in places)} {text}"
    actor_id = gpu.owners[0].actor_id if len(names) == 1 and gpu.owners else None
    return Finding(kind, severity, subject, message, None, jobs, node.id, names, actor_id)


def labels(jobs: Iterable[Optional[str]]) -> Tuple[str, ...]:
    return tuple(sorted({job for job in jobs if job}))


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def listed(names: Sequence[str], most: int = 3) -> str:
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more} more" if more > 0 else "")


def shortened(text: str, most: int = 160) -> str:
    """To whole sentences, where that leaves something. The subject's detail has all of it."""
    if len(text) <= most:
        return text
    end = text.rfind(". ", most // 4, most * 3 // 4)
    return text[:end] if end > 0 else text[: most - 3] + "..."


def named_gpus(places: Sequence[GpuRef], label: str) -> str:
    """`rank 2 (gpu-b:3)`, or the GPU alone."""
    names = []
    for node, gpu in places:
        rank, name = owner_of(gpu, label).rank, gpu_id(node, gpu)
        names.append(name if rank is None else f"rank {rank} ({name})")
    return listed(names)
