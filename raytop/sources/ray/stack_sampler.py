"""Samples one job's workers with py-spy: through the dashboard, or else over ssh."""

import functools
import re
import time
from collections import Counter
from concurrent import futures
from typing import Callable, Dict, Iterable, List, Optional, Tuple, TypeVar
from urllib.parse import urlencode

from raytop.errors import Problem
from raytop.logs import stacks
from raytop.logs.stacks import Stack, Worker
from raytop.model import ALIVE, MIB, Cluster, Job, Sources, Stacks
from raytop.sources.hosts.roster import Machine, Roster
from raytop.sources.hosts.samples import NO_ADDRESS
from raytop.sources.http.client import Refused
from raytop.sources.ray.api import Api
from raytop.sources.ssh import py_spy
from raytop.text import mask

T = TypeVar("T")

AT_A_TIME = 8
PAUSES_S = (0.0, 0.4, 0.7)  # before each sample; uneven, so that they match no step's length
_FIRST_SAMPLE_SHARE = 0.6  # of the time; the rest is for telling the stuck from the moving
_GATE = "RAY_DASHBOARD_ENABLE_PROFILING"
_GATE_IS_CLOSED = "profiling is off"
_RAYS_OWN = (
    "JobSupervisor", "TrainController", "TrainStateActor", "SynchronizationActor", "DatasetManager",
    "PlacementGroupCleaner", "AutoscalingRequester", "ServeController", "ProxyActor",
    "_AutoscalingCoordinatorActor", "_StatsActor",
)  # fmt: skip


def _ray_workers(cluster: Cluster, job: Job) -> List[Worker]:
    """The job's processes. Those on the least busy GPUs come first, in case time runs out."""
    found: Dict[Tuple[Optional[str], int], Tuple[float, Worker]] = {}
    for node in cluster.nodes:
        for gpu in node.gpus:
            for owner in gpu.owners:
                if owner.job == job.label and owner.pid and not owner.actor_id:
                    name = f"{owner.name or 'a task'} (pid {owner.pid})"
                    found[node.id, owner.pid] = (
                        gpu.util_percent or 0,
                        Worker(name, node.id, owner.pid),
                    )
    for actor in cluster.actors:
        mine = actor.job == job.label and actor.state == ALIVE
        if mine and actor.pid and actor.class_name not in _RAYS_OWN:
            name = actor.name or f"{actor.label} (pid {actor.pid})"
            if actor.rank is not None:
                name = f"rank {actor.rank}"
            helper = not actor.gpus and actor.rank is None
            worker = Worker(name, actor.node_id, actor.pid, actor.id, actor.rank, helper)
            found[actor.node_id, actor.pid] = (actor.gpu_util_percent or 0, worker)
    ordered = sorted(found.values(), key=lambda each: (each[1].helper, each[0]))
    workers = [worker for _, worker in ordered]
    if all(worker.helper for worker in workers):
        workers = [worker._replace(helper=False) for worker in workers]
    if job.driver_pid and job.driver_node_id and (job.driver_node_id, job.driver_pid) not in found:
        workers.append(
            Worker("the driver", job.driver_node_id, job.driver_pid, helper=bool(workers))
        )
    return workers


def _gpu_processes(cluster: Cluster) -> List[Worker]:
    """Without Ray. The other users' are left out once their host has said whose they are."""
    places = ((node, gpu) for node in cluster.nodes for gpu in node.gpus)
    workers = (
        Worker(f"pid {process.pid} on {node.hostname}", node.id, process.pid)
        for node, gpu in sorted(places, key=lambda place: place[1].util_percent or 0)
        for process in gpu.processes or ()
    )
    return list(dict.fromkeys(workers))


class Sampler:
    def __init__(
        self, api: Optional[Api], via: Optional[str], cluster: Cluster, label: str, give_up: float
    ) -> None:
        self._api, self._via, self._cluster, self._give_up = api, via, cluster, give_up
        self._ips = {node.id: node.ip for node in cluster.nodes}
        job = next((job for job in cluster.jobs if job.label == label), None)
        workers = []
        if job and (job.active or job.status is None):  # a log alone gives no status
            workers = _ray_workers(cluster, job) if api else _gpu_processes(cluster)
        self._ranks: Dict[Worker, int] = {}  # from their environment, where there is no Ray
        self._samples: Dict[Worker, List[Stack]] = {worker: [] for worker in workers}
        self._dashboard_errors: Dict[Worker, str] = {}
        self._ssh_errors: Dict[Worker, str] = {}
        self._answered = self._has_no_route = False
        self._refused_login: Optional[py_spy.Dumps] = None

    def take(self, now: float) -> Stacks:
        if self._api:
            self._through_dashboard(self._api)
        # The demo's hosts are invented, and a server without this route is not Ray's.
        if not self._cluster.demo and not self._has_no_route:
            self._over_ssh()
        samples = {
            worker: list(each)
            for worker, each in self._samples.items()
            if self._api or self._ssh_errors.get(worker) != py_spy.NOT_OURS
        }
        if not samples:
            return Stacks(round(now, 3), note="No stacks: no running process of this job is known.")
        missing = [worker for worker, each in samples.items() if not each and not worker.helper]
        total = sum(not worker.helper for worker in samples)
        note = self._note(missing, total) if missing else None
        for worker, rank in self._ranks.copy().items():
            samples[worker._replace(name=f"rank {rank}", rank=rank)] = samples.pop(worker)
        return Stacks(round(now, 3), stacks.merge(samples), note, missing=len(missing))

    def _each(self, work: Callable[[T], None], items: Iterable[T], start_by: float) -> None:
        """Runs `work` on a few items at a time. Ray sets no limit on a dump, so we set one."""

        def in_time(item: T) -> None:
            if time.monotonic() < start_by:
                work(item)

        pool = futures.ThreadPoolExecutor(AT_A_TIME, "raytop-stacks")
        try:
            started = [pool.submit(in_time, item) for item in items]
        finally:
            pool.shutdown(wait=False)
        for each in futures.wait(started, self._left_s()).done:
            each.result()  # raises what `work` did

    def _left_s(self) -> float:
        return max(self._give_up - time.monotonic(), 0)

    def _through_dashboard(self, api: Api) -> None:
        ask = functools.partial(self._ask_dashboard, api)
        first_by = time.monotonic() + _FIRST_SAMPLE_SHARE * self._left_s()
        self._each(ask, self._samples, first_by)
        # One whose dump failed is asked again too: it may only have met a busy agent.
        failed = self._dashboard_errors
        asked = [worker for worker, each in self._samples.items() if each or worker in failed]
        for pause_s in PAUSES_S[1:]:
            if self._answered and pause_s < self._left_s():
                time.sleep(pause_s)
                self._each(ask, asked, self._give_up)

    def _ask_dashboard(self, api: Api, worker: Worker) -> None:
        errors = self._dashboard_errors
        if len(errors) >= AT_A_TIME and not self._answered:
            # Each try runs `sudo -n` on the node, which a site may log.
            errors[worker] = next(iter(errors.copy().values()))
            return
        # Old Ray finds the node by `ip`. An operator may have made the other two the default.
        place = {"ip": self._ips.get(worker.node_id or "") or "", "node_id": worker.node_id}
        query = urlencode({"pid": worker.pid, **place, "native": 0, "subprocesses": 0})
        try:
            with api.client.get(f"/worker/traceback?{query}", MIB) as reply:
                error = self._add(worker, b"".join(reply.pieces).decode("utf-8", "replace"))
        except Refused as refusal:
            self._has_no_route = self._has_no_route or refusal.status == 404
            error = _refusal(refusal)
        except Problem as problem:
            error = str(problem)
        if error:
            errors[worker] = error
        else:
            self._answered = True

    def _over_ssh(self) -> None:
        by_node: Dict[Optional[str], List[Worker]] = {}
        wanted = list(self._dashboard_errors if self._api else self._samples)
        for worker in wanted:
            if not self._samples[worker]:
                by_node.setdefault(worker.node_id, []).append(worker)
        if all(worker.helper for workers in by_node.values() for worker in workers):
            return
        nodes = tuple(node for node in self._cluster.nodes if node.id in by_node)
        if self._api:
            on_the_head = self._api.client.access.is_local
            machines = Roster((), False, lambda _: nodes, on_the_head).machines({})
        else:  # a host's name is what the user gave for it
            machines = tuple(
                Machine(node.id, (node.hostname,), node.source == Sources.LOCAL, (node.id,))
                for node in nodes
            )

        def visit(machine: Machine) -> None:
            self._ask_machine(machine, [w for each in machine.node_ids for w in by_node[each]])

        # One login first, so that a site that refuses it sees one failure and not eight.
        self._each(visit, machines[:1], self._give_up)
        self._each(visit, machines[1:], self._give_up)

    def _ask_machine(self, machine: Machine, workers: List[Worker]) -> None:
        pids = [worker.pid for worker in workers]
        dumps = py_spy.Dumps({}, NO_ADDRESS)
        for name in machine.names:
            host, left_s = None if machine.local else name, 0.9 * self._left_s()
            dumps = self._refused_login or py_spy.dump(
                host, self._via, pids, PAUSES_S, left_s, of_ray=self._api is not None
            )
            if dumps.login_refused:
                self._refused_login = dumps
            if not dumps.failure:
                break
        for worker in workers:
            errors = [self._add(worker, dump) for dump in dumps.by_pid.get(worker.pid, ())]
            error = dumps.failure or next(filter(None, errors), None)
            if error:
                self._ssh_errors[worker] = error

    def _add(self, worker: Worker, dump: str) -> Optional[str]:
        """Keeps a sample, or says why this is none."""
        stack = stacks.parse(dump)
        if stack is None:
            return _py_spy_error(dump) or "py-spy gave no stack"
        self._samples[worker].append(stack)
        rank = None if self._api else py_spy.rank_in(dump)
        if rank is not None:
            self._ranks[worker] = rank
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


def _commonest(errors: Dict[Worker, str], workers: List[Worker]) -> Optional[str]:
    counts = Counter(errors[worker] for worker in workers if worker in errors)
    return counts.most_common(1)[0][0].rstrip(".") if counts else None


def _refusal(refusal: Refused) -> str:
    if _GATE in refusal.body:
        return _GATE_IS_CLOSED
    if refusal.status == 404:
        return "it has no route for stacks"
    return _py_spy_error(refusal.body) or str(refusal)


def _py_spy_error(text: str) -> Optional[str]:
    """py-spy's own sentence, which Ray wraps in advice to run it as root."""
    said = re.search(r"^(?:Error: |(?=Permission Denied)|(?=Failed to execute: ))(.+)", text, re.M)
    return mask(said.group(1)).strip().partition(": Try running")[0][:200] if said else None


def _cures(dashboard: str, ssh: str) -> List[str]:
    cures = []
    if dashboard == _GATE_IS_CLOSED:
        cures.append(f"start the Ray head with {_GATE}=1")
    if re.search("Permission Denied|not permitted", dashboard + ssh):
        cures.append(
            "let your workers be traced: call ctypes.CDLL(None).prctl(0x59616D61, "
            "ctypes.c_ulong(-1), 0, 0, 0) in each, and give a container CAP_SYS_PTRACE"
        )
    if re.search("no py-spy|py-spy is not installed", dashboard + ssh):
        cures.append("pip install py-spy in the job's environment")
    return cures
