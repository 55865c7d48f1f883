"""One thing that is asked of the dashboard: when, how, and how its reading joins the Cluster."""

import functools
import math
from typing import (
    Any,
    Callable,
    Dict,
    Hashable,
    NamedTuple,
    Optional,
    Sequence,
    Set,
    Tuple,
    Type,
    TypeVar,
)

from raytop.model import Cluster
from raytop.polling.poller import NOTHING, Key, OnDemand, Poller, Reading, State
from raytop.sources.ray.api import Api
from raytop.sources.ray.job_names import JobNames

T = TypeVar("T")
SLOW_S = 30.0
OLDEST_S = 15.0  # for the core readings: well before one counts as stale


class Context:
    """The readings, and what is remembered of one cluster. A restarted cluster gets a new one."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._kept: Dict[type, Any] = {}
        self._cached: Dict[object, Tuple[Tuple[object, ...], Any]] = {}

    def reading(self, name: str) -> Reading:
        return self.state.get(name, NOTHING)

    def value(self, name: Key[T]) -> Optional[T]:
        value: Optional[T] = self.reading(name).value
        return value

    def kept(self, kind: Type[T]) -> T:
        """The one instance of `kind`, for a source that keeps state."""
        instance: T = (
            self._kept[kind] if kind in self._kept else self._kept.setdefault(kind, kind())
        )
        return instance

    def cached(self, function: Callable[..., T], *inputs: object) -> T:
        """`function(*inputs)`, which must read nothing else. It runs only when they change."""
        last = self._cached.get(function)
        result: T = last[1] if last and last[0] == inputs else function(*inputs)
        self._cached[function] = (inputs, result)
        return result


class FetchContext(Context):
    """What a route sees when it decides and fetches."""

    def __init__(self, api: Api, poller: Poller) -> None:
        super().__init__(poller.state)
        self.api, self._poller = api, poller
        self.since_s = poller.since_s
        self.on_demand = OnDemand()
        self.unanswered: Set[str] = set()  # the earlier routes that are out, or wait for one

    @property
    def round_started(self) -> float:
        return self._poller.round_started

    def awaits(self, *names: str) -> bool:
        """For a route that needs these earlier ones only in some cases."""
        return not self.unanswered.isdisjoint(names)


class JoinContext(Context):
    """What a join reads, besides the Cluster so far. The assembler sets it for each snapshot."""

    now = 0.0  # on the steady clock
    skew_s = 0.0  # the head's clock less ours
    names = JobNames({})


class Route(NamedTuple):
    """`fetch` and `join` run in workers. The other functions run between a key and its paint."""

    name: str  # one of model.Sources
    fetch: Callable[[FetchContext], object]
    join: Optional[Callable[[Cluster, JoinContext], Cluster]] = None  # runs even with no reading
    every_s: float = 0.0  # 0 is each round
    wanted: Callable[[FetchContext], object] = lambda _: True  # when false, its reading is dropped
    ready: Callable[[FetchContext], object] = lambda _: True  # when false, its reading stays
    version: Callable[[FetchContext], Hashable] = lambda _: None  # a change makes it due sooner
    pool: str = "dashboard"
    needs: Tuple[str, ...] = ()  # earlier routes. It waits until each has answered or failed.
    also_needs: Callable[[FetchContext], Tuple[str, ...]] = lambda _: ()  # in some cases only
    oldest_s: float = math.inf  # a reading this old is renewed even within a long round

    def poll(self, poller: Poller, context: FetchContext) -> None:
        if not self.ready(context):
            return
        if not self.wanted(context):
            poller.forget(self.name)
            return
        fetch = functools.partial(self.fetch, context)
        poller.poll(self.name, fetch, self.every_s, self.version(context), self.pool, self.oldest_s)


class PerKeyRoute(NamedTuple):
    """One request for each of many things. Its value is a dict, with a Reading for each key."""

    name: str
    keys: Callable[[FetchContext], Sequence[Any]]  # in the order of their first turns
    fetch: Callable[[FetchContext, Any], object]
    join: Callable[[Cluster, JoinContext], Cluster]
    every_s: Callable[[FetchContext, Any], float]
    pool: str
    needs: Tuple[str, ...]
    also_needs: Callable[[FetchContext], Tuple[str, ...]] = lambda _: ()
    first: Callable[[FetchContext, Any], bool] = lambda _context, _key: False  # passes the queue

    def poll(self, poller: Poller, context: FetchContext) -> None:
        keys = self.keys(context)
        if not keys:
            poller.forget(self.name)
            return
        poller.poll_each(
            self.name,
            keys,
            lambda key: self.fetch(context, key),
            lambda key: self.every_s(context, key),
            lambda key: self.first(context, key),
            self.pool,
        )
