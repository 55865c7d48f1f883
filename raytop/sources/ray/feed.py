"""The table of the dashboard's routes, and the feed that polls them."""

from typing import Optional, Tuple, Union

from raytop.polling.poller import Feed, OnDemand, Poller
from raytop.sources.ray import (
    actor_details,
    actors,
    causes,
    data,
    demands,
    gpu_tasks,
    groups,
    jobs,
    log_tail,
    nodes,
    other_actors,
    progress,
    ranks,
    serve,
    spill,
    tasks,
    train,
)
from raytop.sources.ray.api import VERSION, Api
from raytop.sources.ray.route import SLOW_S, FetchContext, PerKeyRoute, Route

# They are asked, and their joins run, in this order.
ROUTES: Tuple[Union[Route, PerKeyRoute], ...] = (
    nodes.SUMMARY,
    Route(VERSION, lambda context: context.api.version(), every_s=SLOW_S),
    actors.LIVE,
    jobs.ROUTE,
    other_actors.ROUTE,
    nodes.LIST,
    groups.ROUTE,
    demands.ROUTE,
    gpu_tasks.ROUTE,
    other_actors.RARE,
    jobs.ACTIVE,
    nodes.CLOCKS,
    actor_details.TIMES,
    actor_details.OLD_RAY_TIMES,
    actor_details.STATS,
    train.ROUTE,
    ranks.ROUTE,
    progress.ROUTE,
    causes.EXITS,
    causes.ROUTE,
    *tasks.ROUTES,
    data.ROUTE,
    serve.ROUTE,
    spill.ROUTE,
    log_tail.ROUTE,
)


class DashboardFeed(Feed):
    def __init__(self, api: Api) -> None:
        self._api = api
        self._context: Optional[FetchContext] = None
        self._session: Optional[str] = None

    def close(self) -> None:
        self._api.client.close()

    def tick(self, poller: Poller, on_demand: OnDemand) -> None:
        self._forget_an_earlier_cluster(poller)
        context = self._context = self._context or FetchContext(self._api, poller)
        context.on_demand, context.unanswered = on_demand, set()
        poller.publish(jobs.ONLY_JOB, on_demand.only_job)
        for route in ROUTES:
            is_held_up = context.awaits(*route.needs, *route.also_needs(context))
            if not is_held_up:
                poller.guarded(route.name, route.poll, poller, context)
            if is_held_up or poller.is_out(route.name):
                context.unanswered.add(route.name)

    def _forget_an_earlier_cluster(self, poller: Poller) -> None:
        summary = self._context.value(nodes.NODES) if self._context else None
        if summary and summary.session not in (None, self._session):
            if self._session:
                self._context = None
                for route in ROUTES[1:]:
                    poller.forget(route.name)
            self._session = summary.session
