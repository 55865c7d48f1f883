"""Adds tasks, actors and series, in the shapes that Ray 2.61 gives them, to a staged cluster."""

import json
import time

from tests.support.replay import DASHBOARD
from tests.support.staging import ACTORS, SUMMARY, Stage

HEAD, GPU_A = "127.0.0.10", "127.0.0.11"


def raised(line, file="work.py"):
    return f'User exception:\nray::f() (pid=7, ip=1.2.3.4)\n  File "{file}", line 5, in f\n{line}'


class LibraryStage(Stage):
    """Its job `rl` is running."""

    def __init__(self):
        super().__init__()
        self.job_id = self.job_row("rl")["job_id"]
        self._metrics = {ip: self.metrics_of(ip)[2] for ip in (HEAD, GPU_A)}
        self.set_tasks([])

    def job_row(self, name):
        jobs = json.loads(self.replies[DASHBOARD + "/api/jobs/"][2])
        return next(job for job in jobs if job["submission_id"] == name)

    def end_job(self, status):
        with self.editing("/api/jobs/") as jobs:
            row = next(job for job in jobs if job["submission_id"] == "rl")
            row.update(status=status, end_time=int(time.time() * 1000) - 60_000)

    def node_id(self, ip):
        nodes = json.loads(self.replies[DASHBOARD + SUMMARY][2])["data"]["summary"]
        raylets = (node["raylet"] for node in nodes)
        return next(each["nodeId"] for each in raylets if each["nodeManagerAddress"] == ip)

    def serve(self, route, reply):
        self.replies[DASHBOARD + route] = [200, "application/json", json.dumps(reply)]

    def task(self, name, number, state, attempt=0, error=None, ago_s=90, **fields):
        return {
            "task_id": f"{number + 1:048x}",
            "attempt_number": attempt,
            "name": name,
            "func_or_class_name": name,
            "state": state,
            "job_id": self.job_id,
            "type": "NORMAL_TASK",
            "error_type": error and "TASK_EXECUTION_EXCEPTION",
            "error_message": error,
            "start_time_ms": (time.time() - ago_s) * 1000,
            "end_time_ms": (time.time() - ago_s + attempt + number / 1000) * 1000,
            **fields,
        }

    def set_tasks(self, rows, total=None):
        for url in [url for url in self.replies if "/api/v0/tasks" in url]:
            del self.replies[url]
        page = {"total": total or len(rows), "num_after_truncation": len(rows), "result": rows}
        self.serve("/api/v0/tasks?limit=10000", {"result": True, "data": {"result": page}})

    def add_actor(self, class_name, ip=HEAD, **fields):
        with self.editing(ACTORS) as reply:
            page = reply["data"]["result"]
            row = {
                "actor_id": f"{len(page['result']):032x}",
                "class_name": class_name,
                "state": "ALIVE",
                "job_id": self.job_id,
                "node_id": self.node_id(ip),
                "pid": 90_000 + len(page["result"]),
                **fields,
            }
            page["result"].append(row)
        return row["actor_id"]

    def rename_class(self, old, new):
        """Returns the rows of those actors, which keep their GPUs."""
        with self.editing(ACTORS) as reply:
            rows = [row for row in reply["data"]["result"]["result"] if row["class_name"] == old]
            for row in rows:
                row["class_name"] = new
        return rows

    def export(self, ip, series):
        """Replaces the series added to that node. Each is a name, labels and a value."""
        lines = (
            "ray_{}{{{}}} {}\n".format(
                name, ",".join(f'{k}="{v}"' for k, v in labels.items()), value
            )
            for name, labels, value in series
        )
        self.metrics_of(ip)[2] = self._metrics[ip] + "".join(lines)


def found(cluster, kind):
    return [(each.severity, each.message) for each in cluster.findings if each.kind == kind]
