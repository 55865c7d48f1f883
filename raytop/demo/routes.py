"""One cluster's answers, by path."""

import json
import re
from typing import Dict, Optional
from urllib.parse import unquote

from raytop.demo import libraries, logs, metrics, nodes, state, tasks
from raytop.demo.server import Reply, Request, plain
from raytop.demo.state import MOST_ROWS, Query
from raytop.demo.world import RAY_VERSION, World

TICK_S = 5  # Ray's readings change this often
MOST_CACHED = 32
MOST_LOG_LINES = 100000
SERVER_ERROR = plain(500, "500 Internal Server Error\n\nServer got itself in trouble")


def _json(value: object, status: int = 200) -> Reply:
    return Reply(status, json.dumps(value).encode())


class Routes:
    def __init__(self, world: World, padded: bool) -> None:
        self.world, self._padded = world, padded
        self._summary = nodes.Summary(world, padded)
        self._actors = state.ActorList(world)
        self._scrapes = metrics.Scrapes(world, padded)
        self._cache: Dict[str, Reply] = {}
        self._cached_tick = 0.0

    def _tick(self, now: float) -> float:
        return (now - self.world.epoch) // TICK_S * TICK_S

    def time(self, now: float) -> float:
        """The world's time. A clock stepped back past the start does not undo the world."""
        return max(self._tick(now), 0.0)

    def warm_up(self) -> None:
        """The first of these replies costs several times what the later ones do."""
        self._summary.encode(0, 0)
        self._actors.encode({"detail": ["1"], "limit": [str(MOST_ROWS)]}, 0)

    def forget(self) -> None:
        self._cache.clear()

    def node_port(self, request: Request, now: float) -> Optional[Reply]:
        """One port stands for two of a node's: its metrics, and its agent's log files."""
        t = self.time(now)
        for node in self.world.nodes:
            if node.slot == request.slot and node.born <= t < min(node.died, node.frozen):
                if request.path.startswith("/logs/"):
                    return self._log_file(request, t)
                gzip = "gzip" in request.headers.get("accept-encoding", "")
                body = self._scrapes.encode(node, t, gzip)
                return Reply(200, body, "text/plain; version=0.0.4; charset=utf-8", gzip)
        return None

    def dashboard(self, request: Request, now: float) -> Reply:
        tick, t = self._tick(now), self.time(now)
        if tick != self._cached_tick or len(self._cache) >= MOST_CACHED:
            self._cached_tick = tick
            self._cache.clear()
        if request.target not in self._cache:
            try:
                self._cache[request.target] = self._answer(request.path, request.query, t, tick - t)
            except ValueError as error:
                return plain(400, str(error))
        return self._cache[request.target]

    def _answer(self, path: str, query: Query, t: float, drift_s: float) -> Reply:
        world = self.world
        if t >= world.broken.get(path, float("inf")):
            return SERVER_ERROR
        if path == "/api/version":
            version = {"version": "4", "ray_version": RAY_VERSION, "ray_commit": "0" * 40}
            return _json(dict(version, session_name=world.session))
        if path == "/timezone":
            return _json({"offset": "+00:00", "value": "Etc/UTC"})
        if path == "/nodes":
            return Reply(200, self._summary.encode(t, drift_s))
        if path.startswith("/nodes/"):
            return _json(nodes.node_detail(world, path[len("/nodes/") :], t, self._padded))
        if path == "/logical/actors":
            ids = query["ids"][0].split(",") if "ids" in query else None
            return _json(nodes.logical_actors(world, ids, t, self._padded))
        if path == "/api/jobs/":
            return _json([state.job_row(world, job, t) for job in world.jobs if job.start <= t])
        if path.startswith("/api/jobs/"):
            return self._job(unquote(path[len("/api/jobs/") :]), t)
        if path == "/api/cluster_status" and query.get("format") == ["1"]:
            report = {"clusterStatus": state.autoscaler_report(world, t)}
            return _json(nodes.answer("Got formatted cluster status.", report))
        if path == "/api/prometheus/sd":
            targets = [f"{n.ip}:{n.metrics_port}" for n in world.nodes if n.born <= t < n.died]
            return _json([{"labels": {"job": "ray"}, "targets": targets}])
        if path == "/api/serve/applications/":
            return _json(libraries.applications(world, t))
        if path == "/worker/traceback":
            return self._stack(int(query.get("pid", ["0"])[0]), t)
        if path == "/api/v0/logs":
            return _json(nodes.answer("", {"result": {}}))
        if path == "/api/v0/logs/file":
            return self._log({key: values[0] for key, values in query.items()}, t)
        return self._list(path, query, t)

    def _job(self, name: str, t: float) -> Reply:
        for job in self.world.jobs:
            if job.start <= t and (name == job.name or (job.placed and name == job.id)):
                return _json(state.job_row(self.world, job, t))
        return plain(404, f"Job {name} does not exist")

    def _list(self, path: str, query: Query, t: float) -> Reply:
        world = self.world
        limit = int(query.get("limit", ["100"])[0])
        if limit > MOST_ROWS:
            message = f"Given limit {limit} exceeds the supported limit {MOST_ROWS}."
            return _json({"result": False, "msg": message, "data": {"result": None}}, 400)
        if path == "/api/v0/actors":
            return Reply(200, self._actors.encode(query, t))
        if path == "/api/v0/nodes":
            rows = [state.node_row(world, node, t) for node in world.nodes if node.born <= t]
        elif path == "/api/v0/placement_groups":
            rows = [state.group_row(world, group, t) for group in world.groups if group.asked <= t]
        elif path == "/api/v0/workers":
            rows = []  # asked only about plain drivers that have ended
        elif path == "/api/v0/tasks":
            # Making a row for every busy actor is slow in a large cluster.
            actors_too = not {"NORMAL_TASK", "FAILED"} & set(query.get("filter_values", ()))
            rows = tasks.rows(world, t, state.wants_detail(query), actors_too)
        else:
            return plain(404, "404: Not Found")
        early = () if path == "/api/v0/placement_groups" else ("state", "job_id", "task_id")
        return Reply(200, state.listing(rows, query, dict.get, json.dumps, early))

    def _stack(self, pid: int, t: float) -> Reply:
        for worker in self.world.workers.values():
            if worker.pid == pid and worker.state(t) == "ALIVE":
                return plain(200, logs.stack(worker))
        return plain(500, "Failed to execute py-spy: No such file or directory (os error 2)")

    def _log_file(self, request: Request, t: float) -> Reply:
        name = unquote(request.path[len("/logs/") :])
        job = next((job for job in self.world.jobs if name == f"job-driver-{job.name}.log"), None)
        if not job:
            return plain(404, "404: Not Found")
        end = re.fullmatch(r"bytes=-(\d{1,9})", request.headers.get("range", ""))
        # No line is shorter than 50 bytes.
        count = int(end.group(1)) // 50 + 1 if end else MOST_LOG_LINES
        body = logs.job_tail(self.world, job, t, count).encode()
        if end:
            body = body[-int(end.group(1)) :]
        modified = self.world.epoch + logs.written_at(job, t)
        return Reply(206 if end else 200, body, "application/octet-stream", modified=modified)

    def _log(self, query: Dict[str, str], t: float) -> Reply:
        count = int(query.get("lines", "1000"))
        count = count if 0 < count < MOST_LOG_LINES else MOST_LOG_LINES
        if "actor_id" in query or "task_id" in query:
            key = query.get("actor_id") or query["task_id"][-32:]  # which is its worker's id
            actor = self.world.workers.get(key)
            if not actor:
                return plain(500, f"Actor ID ActorID({key}) not found.")
            if not actor.node or t < actor.born:
                unplaced = f"Worker ID for Actor ID {key} not found. Actor is not scheduled yet."
                return plain(500, unplaced)
            if t >= actor.node.died:
                return plain(500, f"Agent for node id: {actor.node.id} doesn't exist.")
            return plain(
                200, logs.worker_tail(self.world, actor, query.get("suffix", "out"), t, count)
            )
        for worker in self.world.workers.values() if "pid" in query else ():
            if str(worker.pid) == query["pid"]:
                return plain(
                    200, logs.worker_tail(self.world, worker, query.get("suffix", "out"), t, count)
                )
        name = query.get("submission_id")
        job = next((job for job in self.world.jobs if name and job.name == name), None)
        if not job or "node_id" not in query:
            return SERVER_ERROR
        if not job.placed:
            return plain(500, f"Job {name} has no driver node id info.")
        return plain(200, logs.job_tail(self.world, job, t, count))
