"""Fills Job.stacks when the user asks: through Ray's dashboard, or else over ssh.

Nothing else in raytop touches a worker.
"""

import functools
import re
import time
from collections import Counter
from concurrent import futures
from typing import Callable, Dict, List, NamedTuple, Optional, Sequence, TypeVar

from raytop.errors import Problem
from raytop.logs import stack_groups, stacks
from raytop.logs.stack_groups import Worker
from raytop.logs.stacks import Stack
from raytop.model import Cluster, Job, Node, Sources, Stacks, gpu_id
from raytop.polling.poller import NOTHING, Feed, OnDemand, Poller, State
from raytop.sources.hosts.roster import Machine, Roster
from raytop.sources.hosts.samples import NO_ADDRESS
from raytop.sources.ssh import py_spy

T = TypeVar("T")

LONGEST_S = 30.0  # from the request to its result
ENOUGH_S = 5.0  # after this, a round of samples takes only its first ALWAYS workers
ALWAYS, AT_A_TIME = 32, 8
PAUSES_S = (0.0, 0.4, 0.7)  # before each sample; uneven, so that they match no step's length
GATE, GATE_IS_CLOSED = "RAY_DASHBOARD_ENABLE_PROFILING", "profiling is off"
NO_ROUTE = "it has no route for stacks"


class Dashboard(NamedTuple):
    """What Ray adds. Both functions block."""

    workers: Callable[[Cluster, Job, State], List[Worker]]  # the likeliest suspects first
    dump: Callable[[Worker, str], str]  # given the node's address; it raises Problem
    is_local: bool


def _name(label: str) -> str:
    return f"{Sources.STACKS}:{label}"


class StacksFeed(Feed):
    """Not a route: it is asked once and not polled, and it needs the workers from a snapshot."""

    def __init__(self, via: Optional[str], dashboard: Optional[Dashboard] = None) -> None:
        """Without `dashboard` it serves a job without Ray, whose hosts tell its processes."""
        self._via, self._dashboard = via, dashboard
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
        if cluster.ray and not self._dashboard:  # a Slurm job's Ray has come, with its own feed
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
            sampler = _Sampler(self._dashboard, self._via, cluster, give_up)
            return sampler.take(label, poller.state, round(poller.clock.wall(), 3))

        try:
            poller.attempt(_name(label), take)
        finally:
            self._taking[label] = False
            poller.wake()


class _Sampler:
    def __init__(
        self, dashboard: Optional[Dashboard], via: Optional[str], cluster: Cluster, give_up: float
    ) -> None:
        self._dashboard, self._via, self._cluster, self._give_up = dashboard, via, cluster, give_up
        self._enough = time.monotonic() + ENOUGH_S
        self._nodes = {node.id: node for node in cluster.nodes}
        self._samples: Dict[Worker, List[Stack]] = {}
        self._dashboard_errors: Dict[Worker, str] = {}
        self._ssh_errors: Dict[Worker, str] = {}
        self._answered = False
        self._refused_login: Optional[py_spy.Dumps] = None

    def take(self, label: str, state: State, now: float) -> Stacks:
        job = next((job for job in self._cluster.jobs if job.label == label), None)
        if job and (job.active or job.status is None):  # a log alone gives no status
            if self._dashboard:
                self._with_ray(self._dashboard, self._dashboard.workers(self._cluster, job, state))
            else:
                self._without_ray()
        # Two nodes that are one machine both find each rank. The one with its GPU is right.
        found = sorted(self._samples.copy().items(), key=lambda each: each[0].gpu is not None)
        once = {w if w.rank is None else (w.rank, w.pid, w.actor_id): (w, s) for w, s in found}
        samples = {worker: list(each) for worker, each in once.values()}
        if not samples:
            return Stacks(now, note="No stacks: no running process of this job is known.")
        needed = [worker for worker in samples if not worker.helper and not worker.parent]
        missing = [worker for worker in needed if not samples[worker]]
        note = self._note(missing, len(needed)) if missing else None
        return Stacks(now, stack_groups.merge(samples), note, missing=len(missing))

    def _each(self, work: Callable[[T], None], items: Sequence[T]) -> None:
        """Runs `work` on a few items at a time. Ray sets no limit on a dump, so we set one."""

        def in_time(at: int, item: T) -> None:
            if time.monotonic() < (self._give_up if at < ALWAYS else self._enough):
                work(item)

        pool = futures.ThreadPoolExecutor(AT_A_TIME, "raytop-stacks")
        try:
            started = [pool.submit(in_time, *each) for each in enumerate(items)]
        finally:
            pool.shutdown(wait=False)
        for each in futures.wait(started, self._left_s()).done:
            each.result()  # raises what `work` did

    def _left_s(self) -> float:
        return max(self._give_up - time.monotonic(), 0)

    def _with_ray(self, dashboard: Dashboard, workers: List[Worker]) -> None:
        self._samples = {worker: [] for worker in workers}
        ask, failed = functools.partial(self._ask_dashboard, dashboard), self._dashboard_errors
        self._each(ask, workers)
        # One whose dump failed is asked again too: it may only have met a busy agent.
        asked = (worker for worker in workers if worker in failed or self._samples[worker])
        again = [w for w in asked if not w.helper or self._samples[w] != [()]]
        again.sort(key=self._only_waits)
        for pause_s in PAUSES_S[1:]:
            if again and self._answered and pause_s < self._left_s():
                time.sleep(pause_s)
                self._each(ask, again)
            # Where all wait, a third sample tells a deadlock from a slow collective.
            again = [worker for worker in again if not self._only_waits(worker)] or again
        failures = [worker for worker in workers if worker in failed and not self._samples[worker]]
        # The demo's hosts are invented, and a server without this route is not Ray's.
        is_real = not self._cluster.demo and NO_ROUTE not in failed.copy().values()
        if is_real and not all(worker.helper for worker in failures):
            ids = dict.fromkeys(worker.node_id or "" for worker in failures)
            nodes = tuple(self._nodes[each] for each in ids if each in self._nodes)
            machines = Roster((), False, lambda _: nodes, dashboard.is_local).machines({})
            self._over_ssh(machines, failures)

    def _only_waits(self, worker: Worker) -> bool:
        """Whether its samples show it idle, or waiting for another worker, in one place."""
        places = set(self._samples[worker])
        waits = (stacks.IDLE, stacks.RAY, stacks.COLLECTIVE)
        return len(places) == 1 and stacks.waits_in(places.pop()) in waits

    def _ask_dashboard(self, dashboard: Dashboard, worker: Worker) -> None:
        errors = self._dashboard_errors
        if len(errors) >= AT_A_TIME and not self._answered:
            # Each try runs `sudo -n` on the node, which a site may log.
            errors[worker] = next(iter(errors.copy().values()))
            return
        node = self._nodes.get(worker.node_id or "")
        try:
            error = self._add(worker, dashboard.dump(worker, (node and node.ip) or ""))
        except Problem as problem:
            error = str(problem)
        if error:
            errors[worker] = error
        else:
            self._answered = True

    def _without_ray(self) -> None:
        """Its processes are those on the GPUs, and those that each host finds."""
        nodes = self._cluster.nodes
        places = ((node, gpu) for node in nodes for gpu in node.gpus)
        slurm_job = self._cluster.slurm.job_id if self._cluster.slurm else None
        workers: Dict[object, Worker] = {}
        for node, gpu in sorted(places, key=lambda place: place[1].util_percent or 0):
            for each in gpu.processes or ():
                if gpu.owners or slurm_job is None or each.slurm_job in (None, slurm_job):
                    worker = _process(node, each.pid, each.rank)._replace(gpu=gpu_id(node, gpu))
                    is_owner = any(owner.pid == each.pid for owner in gpu.owners)
                    if is_owner or (node.id, each.pid) not in workers:
                        workers[node.id, each.pid] = worker
        self._samples = {worker: [] for worker in workers.values()}
        # A host's name is what the user gave for it.
        machines = [
            Machine(node.id, (node.hostname,), node.source == Sources.LOCAL, (node.id,))
            for node in sorted(nodes, key=lambda n: sum(gpu.util_percent or 0 for gpu in n.gpus))
        ]
        self._over_ssh(machines, list(workers.values()), py_spy.finder(slurm_job))

    def _over_ssh(self, machines: Sequence[Machine], workers: List[Worker], find: str = "") -> None:
        def visit(machine: Machine) -> None:
            self._ask_machine(machine, [w for w in workers if w.node_id in machine.node_ids], find)

        # One login first, so that a site that refuses it sees one failure and not eight.
        self._each(visit, machines[:1])
        self._each(visit, machines[1:])

    def _ask_machine(self, machine: Machine, workers: List[Worker], find: str) -> None:
        known = {worker.pid: worker for worker in workers}
        dumps = py_spy.Dumps({}, NO_ADDRESS)
        for name in machine.names:
            host, left_s = None if machine.local else name, 0.9 * self._left_s()
            dumps = self._refused_login or py_spy.dump(
                host, self._via, list(known), find, PAUSES_S, left_s
            )
            if dumps.login_refused:
                self._refused_login = dumps
            if not dumps.failure:
                break
        node = self._nodes[machine.node_ids[0]]
        if dumps.failure and not known:
            known[0] = _process(node, 0, None)  # it stands for the processes that were not seen
        ranks = {pid: py_spy.rank_in(texts[0]) for pid, texts in dumps.by_pid.items()}
        has_ranks = bool(known) or any(rank is not None for rank in ranks.values())
        for pid in sorted({*known, *ranks}):
            rank = ranks.get(pid)
            worker = known.get(pid) or _process(node, pid, None)._replace(helper=has_ranks)
            if find and rank is not None and worker.rank is None:
                self._samples.pop(worker, None)
                worker = _process(node, pid, rank)._replace(gpu=worker.gpu)
            self._samples.setdefault(worker, [])
            errors = [self._add(worker, text) for text in dumps.by_pid.get(pid, ())]
            error = dumps.failure or next(filter(None, errors), None)
            if find and error == py_spy.NOT_OURS:
                del self._samples[worker]
            elif error:
                self._ssh_errors[worker] = error

    def _add(self, worker: Worker, dump: str) -> Optional[str]:
        """Keeps a sample, or says why this is none."""
        stack = stacks.parse(dump, worker.task)
        if stack is None:
            return py_spy.error_in(dump) or "py-spy gave no stack"
        self._samples[worker].append(stack)
        for pid, stack in stacks.children(dump).items():
            self._samples.setdefault(worker.child(pid), []).append(stack)
        return None

    def _note(self, missing: List[Worker], total: int) -> str:
        lead = f"No stack of {len(missing):,} of {total:,} workers."
        if len(missing) == total:
            lead = "No stacks."
        dashboard = _commonest(self._dashboard_errors, missing)
        ssh = _commonest(self._ssh_errors, missing)
        if not dashboard and not ssh:
            return f"{lead} Time ran out; those on the least busy GPUs were taken first."
        cures = _cures(dashboard or "", ssh or "")
        sentences = [
            lead,
            dashboard and f"The dashboard: {dashboard}.",
            ssh and f"Over ssh: {ssh}.",
            f"To allow them, {', or '.join(cures)}." if cures else None,
        ]
        return " ".join(filter(None, sentences))


def _process(node: Node, pid: int, rank: Optional[int]) -> Worker:
    name = "a process" if rank is None else f"rank {rank}"
    return Worker(name, node.id, pid, rank=rank, host=node.hostname, has_namesakes=rank is None)


def _commonest(errors: Dict[Worker, str], workers: List[Worker]) -> Optional[str]:
    counts = Counter(errors[worker] for worker in workers if worker in errors)
    return counts.most_common(1)[0][0].rstrip(".") if counts else None


def _cures(dashboard: str, ssh: str) -> List[str]:
    cures = []
    if dashboard == GATE_IS_CLOSED:
        cures.append(f"start the Ray head with {GATE}=1")
    if py_spy.is_denied(dashboard + ssh):
        cures.append(
            "let your workers be traced: call ctypes.CDLL(None).prctl(0x59616D61, "
            "ctypes.c_ulong(-1), 0, 0, 0) in each, and give a container CAP_SYS_PTRACE"
        )
    if re.search("no py-spy|py-spy is not installed", dashboard + ssh):
        cures.append("pip install py-spy in the job's environment")
    return cures
