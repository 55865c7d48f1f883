"""Fills Job.stacks when the user asks. Nothing else in raytop touches a worker."""

import functools
import time
from typing import TYPE_CHECKING, Dict, Optional

from raytop.model import Cluster, Sources, Stacks
from raytop.polling.poller import NOTHING, Feed, OnDemand, Poller, State

if TYPE_CHECKING:
    from raytop.sources.ray.api import Api

LONGEST_S = 30.0  # from the request to its result


def _name(label: str) -> str:
    return f"{Sources.STACKS}:{label}"


class StacksFeed(Feed):
    """Not a route: it is asked once and not polled, and it needs the workers from a snapshot."""

    def __init__(self, api: "Optional[Api]", via: Optional[str] = None) -> None:
        """Without `api` it serves a job without Ray, whose workers are the hosts' GPU processes."""
        self._api, self._via = api, via
        self._cluster: Optional[Cluster] = None
        self._served: Dict[str, int] = {}  # the last request for each job
        self._taking: Dict[str, bool] = {}

    def tick(self, poller: Poller, on_demand: OnDemand) -> None:
        cluster = self._cluster
        for label, request in on_demand.stacks:
            if cluster is None or self._served.get(label) == request:
                continue
            self._served[label] = request
            if not self._taking.get(label):  # a key that is held down takes them only once
                self._taking[label] = True
                poller.publish(_name(label), Stacks(poller.clock.wall(), taking=True))
                give_up = time.monotonic() + LONGEST_S
                work = functools.partial(self._take, poller, cluster, label, give_up)
                if not poller.spawn(Sources.STACKS, work):
                    self._taking[label] = False
                    poller.fail(_name(label), "no thread could be started: see ulimit -u")

    def settled(self, poller: Poller) -> bool:
        return not any(self._taking.values())

    def step(self, cluster: Cluster, state: State, now: float) -> Cluster:
        if cluster.ray and self._api is None:  # a Slurm job's Ray has come, with a feed of its own
            self._cluster = None
            return cluster
        self._cluster = cluster
        if not self._served:
            return cluster
        jobs = []
        for job in cluster.jobs:
            reading = state.get(_name(job.label), NOTHING)
            stacks: Optional[Stacks] = reading.value
            if stacks and reading.error:
                stacks = Stacks(stacks.time, note=f"No stacks: {reading.error}")
            jobs.append(job._replace(stacks=stacks) if stacks else job)
        return cluster._replace(jobs=tuple(jobs))

    def _take(self, poller: Poller, cluster: Cluster, label: str, give_up: float) -> None:
        def take() -> Stacks:
            from raytop.sources.ray.stack_sampler import Sampler

            return Sampler(self._api, self._via, cluster, label, give_up).take(poller.clock.wall())

        try:
            poller.attempt(_name(label), take)
        finally:
            self._taking[label] = False
            poller.wake()
