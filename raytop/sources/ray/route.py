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
    TypeVar,
)

from raytop.model import Cluster
from raytop.polling.poller import NOTHING, OnDemand, Poller, Reading, State
from raytop.sources.ray.api import Api
from raytop.sources.ray.job_names import JobNames

T = TypeVar("T")
SLOW_S = 30.0


class Known:
    """What a route may look at: the latest readings, and what the user has asked for."""

    def __init__(self, api: Api, poller: Poller) -> None:
        self.api, self._poller = api, poller
        self.since_s = poller.since_s
        self.on_demand = OnDemand()
        self._derived: Dict[str, Tuple[Sequence[object], Any]] = {}

    @property
    def round_started(self) -> float:
        return self._poller.round_started

    def reading(self, name: str) -> Reading:
        return self._poller.state.get(name, NOTHING)

    def value(self, name: str) -> Any:
        return self._poller.value(name)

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


class Joining(NamedTuple):
    """What a join reads, besides the Cluster so far."""

    state: State
    now: float  # on the steady clock
    skew_s: float  # the head's clock less ours
    names: JobNames
    memory: Dict[type, Any]

    def value(self, name: str) -> Any:
        return self.state.get(name, NOTHING).value

    def kept(self, kind: "type[T]") -> T:
        """The one instance of `kind` that lasts as long as the cluster's session."""
        if kind not in self.memory:
            self.memory[kind] = kind()
        instance: T = self.memory[kind]
        return instance


class Route(NamedTuple):
    """`fetch` and `join` run in workers. The other functions run between a key and its paint."""

    name: str  # one of model.Sources
    fetch: Callable[[Known], object]
    join: Optional[Callable[[Cluster, Joining], Cluster]] = None  # runs even with no reading
    every_s: float = 0.0  # 0 is each round
    wanted: Callable[[Known], object] = lambda _: True  # when false, its reading is dropped
    ready: Callable[[Known], object] = lambda _: True  # when false, its reading stays as it is
    version: Callable[[Known], Hashable] = lambda _: None  # a change makes it due sooner
    pool: str = "dashboard"
