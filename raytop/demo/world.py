"""The simulated cluster's nodes, jobs and workers. Each knows its state at any time.

Times are seconds since the demo started; what happened before that has a negative time.
"""

import hashlib
import time
from typing import Callable, Dict, List, NamedTuple, Optional, Sequence, Set, Tuple

from raytop.demo.loads import Load
from raytop.demo.training import NEVER, Training

UPTIME_S = 3 * 3600 + 17 * 60
JOB_START_TIMEOUT_S = 900
GIB = 1 << 30
RAY_VERSION = "2.61.0"
MISSED_HEARTBEATS = (
    "UNEXPECTED_TERMINATION",
    "Unexpected termination",
    "health check failed due to missing too many heartbeats",
)
SCALED_DOWN = (
    "AUTOSCALER_DRAIN_IDLE",
    "Terminated due to idle (no Ray activity)",
    "Termination of node that's idle for 300.12 seconds.",
)

Resources = Dict[str, float]


class Death(NamedTuple):
    reason: str  # Ray's name for it; CREATION has a traceback for its text
    text: str


_WORKER_DIED = "The actor is dead because its worker process has died. Worker exit type: "
KILLED = Death("RAY_KILL", "The actor is dead because it was killed by `ray.kill`.")
OUT_OF_SCOPE = Death(
    "REF_DELETED",
    "The actor is dead because all references to the actor were removed"
    " including lineage ref count.",
)
OWNER_DIED = Death(
    "OWNER_DIED",
    "The actor is dead because its owner has died. Owner Id: 02000000"
    + "f" * 48
    + " Owner Ip address: 127.0.0.1 Owner worker exit type: INTENDED_USER_EXIT"
    " Worker exit detail: Owner's worker process has crashed.",
)
EXITED = Death(
    "WORKER_DIED",
    _WORKER_DIED + "INTENDED_USER_EXIT Worker exit detail: User requested to exit the actor.",
)
OUT_OF_MEMORY = Death(
    "OUT_OF_MEMORY",
    "1 worker(s) were killed due to the node running low on memory. "
    f"Memory on the node (IP: 127.0.0.1, ID: {'0' * 56}) was 980.12GB used / 1024.00GB limit"
    " (0.957148)\nOOM kill reason: Memory usage 1052395835822B exceeded threshold of"
    " 1044536046387B (95.0% of 1099511627776B limit)",
)


def traceback(function: str, error: str) -> str:
    return (
        "Traceback (most recent call last):\n"
        f'  File "/scratch/rl/main.py", line 112, in {function}\n    step(batch)\n{error}\n'
    )


class Node:
    def __init__(self, identity: str, slot: int, hostname: str, address: Tuple[str, int]) -> None:
        self.id, self.slot, self.hostname = identity, slot, hostname
        self.ip, self.metrics_port = address
        self.head = slot == 0
        self.kind = "GPU"  # or MIG, TPU, NPU
        self.devices = 8
        self.born, self.died = 20.0 - UPTIME_S, NEVER
        self.death = MISSED_HEARTBEATS
        self.frozen = NEVER  # its agent stops reporting, though Ray thinks it is alive
        self.custom: Resources = {}
        self.workers: List[Worker] = []
        self.strays: Dict[int, Tuple[int, int]] = {}  # device -> pid and MiB that are not Ray's
        self.blind: Set[int] = set()  # devices that support no readings but memory
        self.reads_power = True
        self.agent_unbound = False
        self.mem_share: Optional[float] = None
        self.hoarders: List[Worker] = []  # whose `hoard` adds to that
        self.disk_share, self.store_share = 0.22 + slot % 7 * 0.05, 0.04 + slot % 5 * 0.06
        self.mem_bytes, self.store_bytes, self.cpus = 1024 * GIB, 200 * GIB, 96

    @property
    def resource(self) -> str:
        return "GPU" if self.kind == "MIG" else self.kind

    def totals(self) -> Resources:
        totals = {f"node:{self.ip}": 1.0, "memory": 0.75 * self.mem_bytes, **self.custom}
        totals["object_store_memory"] = float(self.store_bytes)
        if self.head:
            totals["node:__internal_head__"] = 1.0
        if self.devices:
            totals.update({"CPU": float(self.cpus), self.resource: float(self.devices)})
        if self.devices and self.resource == "GPU":
            totals["accelerator_type:H100"] = 1.0
        return totals

    def running(self, t: float) -> List["Worker"]:
        return [worker for worker in self.workers if worker.born <= t < worker.died]


class Job:
    def __init__(self, number: int, name: Optional[str], entrypoint: str, start: float) -> None:
        self.id = number.to_bytes(4, "little").hex()
        self.name, self.entrypoint, self.start = name, entrypoint, start
        self.pid = 4000 + 37 * number
        self.end, self.outcome, self.error = NEVER, "SUCCEEDED", ""
        self.placed = True
        self.retries = 0  # of its workers, each after the steps of `training` and then `error`
        self.training: Optional[Training] = None
        self.speaker: Optional[Worker] = None  # who prints its steps

    def status(self, t: float) -> str:
        return self.outcome if t >= self.end else "RUNNING" if self.placed else "PENDING"


class Group:
    def __init__(self, identity: str, job: Job, name: str, asked: float) -> None:
        self.id, self.job, self.name, self.asked = identity, job, name, asked
        self.bundles: List[Tuple[Resources, Optional[Node]]] = []
        self.obstacle = ""  # NO_RESOURCES or INFEASIBLE, for a group that is not placed

    def state(self, t: float) -> str:
        if t >= self.job.end:
            return "REMOVED"
        lost = any(node and t >= node.died for _, node in self.bundles)
        return "PENDING" if self.obstacle else "RESCHEDULING" if lost else "CREATED"


class Worker:
    """An actor, or a task's process when it has no class."""

    def __init__(self, identity: str, number: int, job: Job, class_name: str, name: str) -> None:
        self.id, self.worker_id = identity[:24] + job.id, identity[8:]
        self.number, self.job, self.class_name, self.name = number, job, class_name, name
        self.pid = self.gpu_pid = 10000 + number % 4000000
        self.node: Optional[Node] = None
        self.wants: Resources = {}
        self.device: Optional[int] = None
        self.load: Optional[Load] = None
        self.bundle: Optional[Tuple[Group, int]] = None
        self.method = ""
        self.frames: Sequence[str] = ()  # that its method has called, innermost first
        self.asked = self.born = job.start + 5
        self.died, self.death = NEVER, KILLED
        self.restarts: Sequence[float] = ()
        self.hoard: Callable[[float], float] = lambda t: 0.0  # bytes beyond its usual memory
        self.request_error, self.fails_one_in = "", 0  # of a Serve replica

    def state(self, t: float) -> str:
        return "DEAD" if t >= self.died else "ALIVE" if t >= self.born else "PENDING_CREATION"

    def restarted(self, t: float) -> int:
        return sum(at <= t for at in self.restarts) if self.restarts else 0

    def end(self, t: float, death: Death) -> None:
        if t < self.died:
            self.died, self.death = t, death

    def required(self) -> Resources:
        """Inside a placement group Ray renames each resource, and lists it twice."""
        if not self.bundle:
            return self.wants
        group, index = self.bundle
        return {
            f"{name}_group_{part}{group.id}": amount
            for name, amount in {**self.wants, "bundle": 0.001}.items()
            for part in (f"{index}_", "")
        }


class Run(NamedTuple):
    """A Ray Train run."""

    name: str
    controller: Worker
    ranks: List[Tuple[Worker, float]]  # each with the share of its time that it is blocked


class TaskStream(NamedTuple):
    """Tasks that one worker runs in turn. One that fails is tried again."""

    worker: Worker
    takes_s: float
    fails_every: int  # turns; with 1, the first task never succeeds
    error: str


class Pipeline(NamedTuple):
    """A Ray Data job. The times are a block's."""

    stats_actor: Worker
    pool: List[Worker]
    decode_s: float
    predict_s: float


class Deployment(NamedTuple):
    """A Ray Serve deployment."""

    job: Job
    app: str
    name: str
    replicas: List[Worker]
    requests_per_s: float = 0.0
    latency_s: float = 0.0
    queued_s: float = 0.002
    slots: int = 16  # of each replica
    error: str = ""  # that its replicas raise as they start

    @property
    def ongoing(self) -> float:
        return self.requests_per_s * self.latency_s


class World:
    def __init__(self, epoch: float, generation: int, address: Callable[[int], Tuple[str, int]]):
        self.epoch, self._generation, self._address = epoch, generation, address
        started = time.strftime("%Y-%m-%d_%H-%M-%S", time.gmtime(max(epoch - UPTIME_S, 0)))
        self.session = f"session_{started}_000000_{generation + 2}"
        self.nodes: List[Node] = []
        self.jobs: List[Job] = []
        self.workers: Dict[str, Worker] = {}
        self.groups: List[Group] = []
        self.runs: List[Run] = []
        self.task_streams: List[TaskStream] = []
        self.pipelines: List[Pipeline] = []
        self.deployments: List[Deployment] = []
        self.broken: Dict[str, float] = {}  # path -> when it starts to answer 500
        self.windows = False
        self._count = 0

    def _identity(self) -> str:
        self._count += 1
        return hashlib.sha256(b"%d %d" % (self._generation, self._count)).hexdigest()

    def ms(self, t: float) -> int:
        return int((self.epoch + t) * 1000)

    def actors(self, t: float) -> List[Worker]:
        return [each for each in self.workers.values() if each.class_name and each.asked <= t]

    def add_node(self, hostname: str, slot: Optional[int] = None) -> Node:
        """A node that returns takes its old slot, and so its old address, under a new id."""
        slot = len(self.nodes) if slot is None else slot
        self.nodes.append(Node(self._identity()[:56], slot, hostname, self._address(slot)))
        return self.nodes[-1]

    def kill(self, node: Node, t: float, death: Tuple[str, str, str] = MISSED_HEARTBEATS) -> None:
        node.died, node.death = t, death
        text = f"The actor died because its node has died. Node Id: {node.id}\n\t{death[2]}"
        for worker in node.workers:
            worker.end(t, Death("NODE_DIED", text))

    def add_job(self, name: Optional[str], entrypoint: str, start: float) -> Job:
        """One without a name is a plain driver."""
        job = Job(len(self.jobs) + 2, name, entrypoint, start)
        self.jobs.append(job)
        if name:
            client = Job(1, None, "", start - 5)
            name = f"_ray_internal_job_actor_{name}"
            self.add_worker(client, "JobSupervisor", self.nodes[0], name)
        return job

    def supervisor(self, job: Job) -> Worker:
        name = f"_ray_internal_job_actor_{job.name}"
        return next(worker for worker in self.nodes[0].workers if worker.name == name)

    def queue_job(self, name: str, entrypoint: str, start: float, wants: Resources) -> None:
        job = self.add_job(name, entrypoint, start)
        job.placed, job.outcome, job.end = False, "FAILED", start + JOB_START_TIMEOUT_S
        supervisor = self.supervisor(job)
        supervisor.node, supervisor.born, supervisor.wants = None, NEVER, wants
        supervisor.end(job.end, KILLED)

    def end_job(self, job: Job, t: float, outcome: str, error: str = "") -> None:
        job.end, job.outcome, job.error = t, outcome, error
        for worker in self.workers.values():
            if worker.job is job:
                worker.end(t, OWNER_DIED)
        if job.name:
            self.supervisor(job).end(t, EXITED)

    def add_worker(self, job: Job, class_name: str, node: Optional[Node], name: str = "") -> Worker:
        """One without a node stays pending."""
        worker = Worker(self._identity(), self._count, job, class_name, name)
        self.workers[worker.id] = worker
        worker.node = node
        if node:
            node.workers.append(worker)
        else:
            worker.born = NEVER
        return worker

    def remove_worker(self, worker: Worker) -> None:
        del self.workers[worker.id]
        if worker.node:
            worker.node.workers.remove(worker)

    def add_group(self, job: Job, name: str, asked: float) -> Group:
        self.groups.append(Group(self._identity()[:28] + job.id, job, name, asked))
        return self.groups[-1]
