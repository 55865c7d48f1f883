"""One thing that is asked of the dashboard: when, how, and how its reading joins the Cluster."""

from typing import (
    Any,
    Callable,
    Dict,
    Hashable,
    NamedTuple,
    Optional,
    Sequence,
    Tuple,
    Type,
    TypeVar,
    overload,
)

from raytop.model import Cluster
from raytop.polling.poller import NOTHING, Key, OnDemand, Poller, Reading, State
from raytop.sources.ray.api import Api
from raytop.sources.ray.job_names import JobNames

T = TypeVar("T")
SLOW_S = 30.0


class Context:
    """The readings, and what is remembered of one cluster. A restarted cluster gets a new one."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._kept: Dict[type, Any] = {}
        self._cached: Dict[object, Tuple[Tuple[object, ...], Any]] = {}

    def reading(self, name: str) -> Reading:
        return self.state.get(name, NOTHING)

    @overload
    def value(self, name: Key[T]) -> Optional[T]: ...

    @overload
    def value(self, name: str) -> Any: ...

    def value(self, name: str) -> Any:
        return self.reading(name).value

    def kept(self, kind: Type[T]) -> T:
        """The one instance of `kind`, for a source that keeps state."""
        instance: T = self._kept.get(kind) or self._kept.setdefault(kind, kind())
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
        self._derived: Dict[str, Tuple[Sequence[object], Any]] = {}

    @property
    def round_started(self) -> float:
        return self._poller.round_started

    def is_out(self, *names: str) -> bool:
        return any(map(self._poller.is_out, names))

    def derived(self, key: str, names: Sequence[str], make: Callable[[], T]) -> T:
        """Calls `make` again only when one of the named sources has a new value."""
        values = [self.value(name) for name in names]
        kept = self._derived.get(key)
        if kept is None or any(old is not new for old, new in zip(kept[0], values)):
            kept = self._derived[key] = (values, make())
        made: T = kept[1]
        return made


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
