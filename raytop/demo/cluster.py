"""The simulated cluster behind its server, with the controls that tests use."""

import collections
import contextlib
import threading
import time
from typing import Callable, Counter, Deque, Dict, Iterator, NamedTuple, Optional

from raytop.demo import world as ray
from raytop.demo.faults import Fault
from raytop.demo.routes import Routes
from raytop.demo.scenarios import SCENARIOS
from raytop.demo.server import Reply, Request, Server, Wire, plain
from raytop.errors import UsageError

MOST_NODES = 10000
MOST_LOGGED = 2000
MOST_CHURNED = 200  # Ray, too, forgets the oldest of its dead actors


class Served(NamedTuple):
    path: str  # with its query
    bytes: int
    authorization: Optional[str]
    slot: Optional[int]  # of the scraped node, in the order of `world.nodes`


class Demo:
    """What it serves depends only on `now()`, and on the changes that were made to it."""

    def __init__(
        self,
        nodes: int = 4,
        scenario: str = "default",
        now: Callable[[], float] = time.time,
        padded: bool = False,
        metrics: bool = True,
        token: Optional[str] = None,
    ) -> None:
        if not 1 <= nodes <= MOST_NODES:
            raise UsageError(f"the demo has from 1 to {MOST_NODES} nodes, not {nodes}")
        if scenario not in SCENARIOS:
            raise UsageError(f"the demo has no scenario {scenario!r}: {', '.join(SCENARIOS)}")
        self._nodes, self._scenario, self._now = nodes, SCENARIOS[scenario], now
        self._padded, self._metrics = padded, metrics and self._scenario.metrics
        self._token = token
        self.log: Deque[Served] = collections.deque(maxlen=MOST_LOGGED)
        self.requests: Counter[str] = collections.Counter()  # by path, without the query
        self.bytes_sent: Counter[str] = collections.Counter()
        self._faults: Dict[str, Fault] = {}
        self._lock = threading.RLock()
        self._generation = 0
        self._churned: Deque[ray.Worker] = collections.deque()
        self._server = Server(self._handle, now)
        self.url = self._server.url
        try:
            self._routes = self._build()
            self._server.start()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "Demo":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._server.close()

    @property
    def world(self) -> ray.World:
        return self._routes.world

    def _build(self) -> Routes:
        world = ray.World(
            self._now(), self._generation, lambda n: self._server.node_address(n, self._metrics)
        )
        self._scenario.build(world, self._nodes)
        return Routes(world, self._padded)

    def warm_up(self) -> None:
        """Keeps the cost of a first reply out of a benchmark, and out of a request's time-out."""
        with self._lock:
            self._routes.warm_up()

    def _handle(self, request: Request, wire: Wire) -> Optional[Reply]:
        route = "/nodes/ID" if request.path.startswith("/nodes/") else request.path
        with self._lock:
            reply = self._answer(request)
            size = len(reply.body) if reply else 0
            given = request.headers.get("authorization")
            self.log.append(Served(request.target, size, given, request.slot))
            if route in self.requests or len(self.requests) < MOST_LOGGED:
                self.requests[route] += 1
                self.bytes_sent[route] += size
            matches = [prefix for prefix in self._faults if request.target.startswith(prefix)]
            fault = self._faults[max(matches, key=len)] if matches else None
        return fault(reply, wire) if fault and reply else reply

    def _answer(self, request: Request) -> Optional[Reply]:
        headers = request.headers
        given = [headers[key] for key in ("authorization", "x-ray-authorization") if key in headers]
        if request.path == "/api/authentication_mode":
            mode = b"token" if self._token else b"disabled"
            return Reply(200, b'{"authentication_mode": "%s"}' % mode)
        if self._token and not given:
            return plain(401, "Unauthorized: Missing authentication token")
        if self._token and f"Bearer {self._token}" not in given:
            return plain(403, "Forbidden: Invalid authentication token")
        if request.slot is None:
            return self._routes.dashboard(request, self._now())
        return self._routes.node_port(request, self._now())

    def inject(self, fault: Fault, prefix: str = "/") -> None:
        """Spoils the replies to every path that starts with `prefix`; scrapes are /metrics."""
        with self._lock:
            self._faults[prefix] = fault

    def heal(self) -> None:
        with self._lock:
            self._faults.clear()

    @contextlib.contextmanager
    def changing(self) -> Iterator[float]:
        """Holds requests back while `world` is changed. Gives the world's time."""
        with self._lock:
            self._routes.forget()
            yield self._routes.time(self._now())

    def _node(self, hostname: str) -> ray.Node:
        return {node.hostname: node for node in self.world.nodes}[hostname]

    def kill_node(self, hostname: str, expected: bool = False) -> None:
        with self.changing() as t:
            death = ray.SCALED_DOWN if expected else ray.MISSED_HEARTBEATS
            self.world.kill(self._node(hostname), t, death)

    def add_node(self, hostname: str) -> None:
        with self.changing() as t:
            self.world.add_node(hostname).born = t

    def return_node(self, hostname: str) -> None:
        """As in Ray, it has its old name and address but a new id, and its dead entry stays."""
        with self.changing() as t:
            self.world.add_node(hostname, self._node(hostname).slot).born = t

    def restart_head(self) -> None:
        """A new cluster on the same ports: a new session, new ids, and the scenario from 0 s."""
        with self._lock:
            self._generation += 1
            self._churned.clear()
            self._routes = self._build()
        self._server.hang_up()

    def churn(self, count: int) -> None:
        """Ends the actors of the call before, and starts `count` new ones."""
        with self.changing() as t:
            world = self.world
            for worker in self._churned:
                worker.end(t, ray.KILLED)
            while len(self._churned) > MOST_CHURNED:
                world.remove_worker(self._churned.popleft())
            alive = [node for node in world.nodes if t < node.died]
            for number in range(count):
                worker = world.add_worker(world.jobs[0], "Episode", alive[number % len(alive)])
                worker.asked = worker.born = t
                self._churned.append(worker)
