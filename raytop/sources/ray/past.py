"""Keeps what ended long ago out of the joins and the rules, which would walk it in every round."""

from typing import FrozenSet, NamedTuple, Optional, Tuple, Union

from raytop.model import DEAD, Actor, Cluster, Job, Node, Sources
from raytop.polling.poller import NOTHING, State

_FEW_RECORDS = 500
_JOINED_AGAIN_S = 120.0
# A new reading of one of these may say more about an old job or actor.
_TELLING = (Sources.JOBS, Sources.ACTOR_TIMES, Sources.ACTOR_STATS, Sources.CAUSES)


class _Records(NamedTuple):
    """As they were once every step had seen them."""

    nodes: Tuple[Node, ...]
    jobs: Tuple[Job, ...]
    actors: Tuple[Actor, ...]
    node_ids: FrozenSet[str]
    job_keys: FrozenSet[Tuple[Optional[str], Optional[str]]]  # both ids
    actor_ids: FrozenSet[str]


class Past:
    """Now and then a round takes everything along, and the old records are kept as it left them."""

    def __init__(self) -> None:
        self._last: Optional[Tuple[Cluster, float]] = None  # with everything, and --since
        self._records: Optional[_Records] = None
        self._readings: Tuple[object, ...] = ()
        self._joined_at = float("-inf")
        self._is_set_aside = False

    def set_aside(self, cluster: Cluster, state: State, now: float) -> Cluster:
        readings = tuple(state.get(name, NOTHING).value for name in _TELLING)
        is_same = all(new is old for new, old in zip(readings, self._readings))
        if not self._last or not is_same or now - self._joined_at >= _JOINED_AGAIN_S:
            self._readings, self._joined_at = readings, now
            return cluster
        past = self._records = self._records or _old_records(*self._last)
        node_ids, job_keys, actor_ids = past.node_ids, past.job_keys, past.actor_ids
        present = cluster._replace(
            nodes=tuple([node for node in cluster.nodes if node.id not in node_ids]),
            jobs=tuple([job for job in cluster.jobs if job[:2] not in job_keys]),
            actors=tuple([actor for actor in cluster.actors if actor.id not in actor_ids]),
        )
        # Ray may have forgotten some of them, or the head may be a new one.
        self._is_set_aside = _size(present) + _size(past) == _size(cluster)
        return present if self._is_set_aside else cluster

    def put_back(self, cluster: Cluster, since_s: float) -> Cluster:
        past, was_set_aside, self._is_set_aside = self._records, self._is_set_aside, False
        if past and was_set_aside:
            return cluster._replace(
                nodes=cluster.nodes + past.nodes,
                jobs=cluster.jobs + past.jobs,
                actors=cluster.actors + past.actors,
            )
        ended = len(cluster.jobs) + ((cluster.actor_counts or {}).get(DEAD) or 0)
        ended += sum(node.state == DEAD for node in cluster.nodes)
        # Only so many failed jobs' messages are read in a round.
        is_read = all(job.cause for job in cluster.jobs if job.status == "FAILED")
        self._last = (cluster, since_s) if ended > _FEW_RECORDS and is_read else None
        self._records = None
        return cluster


def _size(records: Union[Cluster, _Records]) -> int:
    return len(records.nodes) + len(records.jobs) + len(records.actors)


def _old_records(cluster: Cluster, since_s: float) -> _Records:
    from raytop.findings.recent import recent  # not before the first requests are out

    present = recent(cluster, since_s)
    kept = set(map(id, (*present.nodes, *present.jobs, *present.actors)))
    nodes = tuple(node for node in cluster.nodes if id(node) not in kept)
    jobs = tuple(job for job in cluster.jobs if id(job) not in kept)
    actors = tuple(actor for actor in cluster.actors if id(actor) not in kept)
    return _Records(
        nodes,
        jobs,
        actors,
        frozenset(node.id for node in nodes),
        frozenset((job.id, job.submission_id) for job in jobs),
        frozenset(actor.id for actor in actors),
    )
