"""The table of the dashboard's routes, and the feed that polls them."""

from typing import Optional, Set

from raytop.model import Sources
from raytop.polling.poller import Feed, OnDemand, Poller
from raytop.sources.ray import (
    active_jobs,
    actor_details,
    actors,
    causes,
    data,
    demands,
    gpu_tasks,
    groups,
    jobs,
    logs,
    nodes,
    other_actors,
    progress,
    ranks,
    serve,
    spill,
    tasks,
    train,
)
from raytop.sources.ray.api import Api
from raytop.sources.ray.route import SLOW_S, FetchContext, Route

# They are asked, and their joins run, in this order.
ROUTES = (
    nodes.SUMMARY,
    Route(Sources.VERSION, lambda context: context.api.version(), every_s=SLOW_S),
    actors.LIVE,
    jobs.ROUTE,
    other_actors.ROUTE,
    nodes.LIST,
    groups.ROUTE,
    demands.ROUTE,
    gpu_tasks.ROUTE,
    actors.RARE,
    active_jobs.ROUTE,
    nodes.CLOCKS,
    actor_details.TIMES,
    actor_details.OLD_RAY_TIMES,
    actor_details.STATS,
    train.ROUTE,
    ranks.ROUTE,
    progress.ROUTE,
    causes.ROUTE,
    *tasks.ROUTES,
    data.ROUTE,
    serve.ROUTE,
    spill.ROUTE,
    *logs.ROUTES,
)


class DashboardFeed(Feed):
    def __init__(self, api: Api) -> None:
        self._api = api
        self._context: Optional[FetchContext] = None
        self._session: Optional[str] = None

    def close(self) -> None:
        self._api.client.close()

    def tick(self, poller: Poller, on_demand: OnDemand) -> None:
        context = self._context = self._context or FetchContext(self._api, poller)
        context.on_demand = on_demand
        self._forget_an_earlier_cluster(poller)
        unanswered: Set[str] = set()
        for route in ROUTES:
            if not unanswered.isdisjoint(route.needs):
                unanswered.add(route.name)
                continue
            poller.guarded(route.name, _poll, poller, route, context)
            if poller.is_out(route.name):
                unanswered.add(route.name)

    def _forget_an_earlier_cluster(self, poller: Poller) -> None:
        summary: Optional[nodes.Summary] = poller.value(Sources.NODES)
        if summary and summary.session not in (None, self._session):
            for route in ROUTES[1:] if self._session else ():
                poller.forget(route.name)
            self._session = summary.session


def _poll(poller: Poller, route: Route, context: FetchContext) -> None:
    if not route.ready(context):
        return
    if route.wanted(context):
        version = route.version(context)
        poller.poll(route.name, lambda: route.fetch(context), route.every_s, version, route.pool)
    else:
        poller.forget(route.name)
