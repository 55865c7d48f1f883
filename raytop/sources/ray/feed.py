"""The table of the dashboard's routes, and the feed that polls them."""

from typing import Optional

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
from raytop.sources.ray.route import SLOW_S, Known, Route

# They are asked, and their joins run, in this order.
ROUTES = (
    nodes.SUMMARY,
    Route(Sources.VERSION, lambda known: known.api.version(), every_s=SLOW_S),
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
        self._known: Optional[Known] = None
        self._session: Optional[str] = None

    def close(self) -> None:
        self._api.client.close()

    def tick(self, poller: Poller, on_demand: OnDemand) -> None:
        known = self._known = self._known or Known(self._api, poller)
        known.on_demand = on_demand
        self._forget_an_earlier_cluster(poller)
        for route in ROUTES:
            poller.guarded(route.name, _poll, poller, route, known)

    def _forget_an_earlier_cluster(self, poller: Poller) -> None:
        summary: Optional[nodes.Summary] = poller.value(Sources.NODES)
        if summary and summary.session not in (None, self._session):
            for route in ROUTES[1:] if self._session else ():
                poller.forget(route.name)
            self._session = summary.session


def _poll(poller: Poller, route: Route, known: Known) -> None:
    if not route.ready(known):
        return
    if route.wanted(known):
        version = route.version(known)
        poller.poll(route.name, lambda: route.fetch(known), route.every_s, version, route.pool)
    else:
        poller.forget(route.name)
