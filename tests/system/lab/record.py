"""Save the lab's replies and logs, for tests/support/replay.py. `raylab record` runs this.

index.json names a file for each URL. logs.json has the drivers' and workers' logs by node, and
truth.json what the workers said of themselves, by job. The lab's own paths are replaced.
"""

import json
import os
import re
import sys
import time
from pathlib import Path

from access import DASHBOARD, MACHINES, STATE, request

WHERE_STATE = "filter_keys=state&filter_predicates=%3D&filter_values="
# Ray Train polls each worker every two seconds, and the head takes long to list all that.
TASKS = "/api/v0/tasks?limit=10000&detail=1"
NO_POLLS = "&filter_keys=name&filter_predicates=!%3D&filter_values=RayTrainWorker.poll_status"
ROUTES = [
    "/api/version",
    "/api/authentication_mode",
    "/timezone",
    "/api/cluster_status",
    "/api/cluster_status?format=1",
    "/api/prometheus/sd",
    "/api/jobs/",
    "/nodes?view=summary",
    "/logical/actors",
    "/api/v0/nodes",
    "/api/v0/nodes?limit=10000&detail=1",
    "/api/v0/actors?limit=10000",
    "/api/v0/actors?limit=10000&detail=1",
    f"/api/v0/actors?limit=10000&{WHERE_STATE}ALIVE",
    "/api/v0/actors?limit=10001",
    "/api/v0/actors/summarize",
    "/api/v0/placement_groups?limit=10000&detail=1",
    f"/api/v0/tasks?limit=10000&{WHERE_STATE}RUNNING",
    TASKS,
    "/api/v0/workers?limit=10000",
    "/api/profiling_enabled",
    "/events",
    "/api/jobs/crash/logs",
    "/api/jobs/rl/logs",
]
MACHINE_AT = {address: name for name, (address, _) in MACHINES.items()}
RAY_ACTORS = re.compile(r"_|JobSupervisor|Serve|Datasets|ActorLocation|Synchroniz|PlacementGroup")


def neutral(text):
    for path, instead in [
        ((STATE / "venv").read_text(), "/opt/venv"),
        (os.path.realpath((STATE / "venv").read_text()), "/opt/venv"),
        (sys.base_prefix, "/opt/python"),
    ]:
        text = text.replace(path + "/", instead + "/")
    return text.replace(str(STATE), "/scratch")


def rows(kind, query=""):
    reply = request(f"{DASHBOARD}/api/v0/{kind}?limit=10000&detail=1{query}")
    return json.loads(reply[2])["data"]["result"]["result"]


def stack_routes(nodes, actors):
    if not re.search(r'Enabled": true', request(f"{DASHBOARD}/api/profiling_enabled")[2]):
        return []
    addresses = {node["node_id"]: node["node_ip"] for node in nodes}
    workers = [(a["pid"], a["node_id"]) for a in actors if not RAY_ACTORS.match(a["class_name"])]
    for task in rows("tasks", f"&{WHERE_STATE}RUNNING"):
        if task["type"] == "NORMAL_TASK":
            workers.append((task["worker_pid"], task["node_id"]))
    head = next(node["node_id"] for node in nodes if node["is_head_node"])
    for job in json.loads(request(f"{DASHBOARD}/api/jobs/")[2]):
        if job["status"] == "RUNNING" and job["driver_info"]:
            workers.append((job["driver_info"]["pid"], head))
    return [
        f"/worker/traceback?pid={pid}&ip={addresses[node_id]}&subprocesses=1"
        for pid, node_id in workers
    ]


def urls(nodes):
    actors = [actor for actor in rows("actors") if actor["state"] == "ALIVE"]
    routes = []
    if any(actor["class_name"] == "ServeController" for actor in actors):
        routes.append("/api/serve/applications/")
    # A submission with several drivers is listed under the last, but answers to each one's id.
    routes += [f"/api/jobs/{job_id}" for job_id in sorted({each["job_id"] for each in actors})]
    routes += [f"/nodes/{node['node_id']}" for node in nodes] + ROUTES
    status, _, discovery = request(f"{DASHBOARD}/api/prometheus/sd")
    targets = [f"127.0.0.1{number}:808{number}" for number in range(3)]
    if status == 200:
        targets = json.loads(discovery)[0]["targets"]
    scrapes = [f"http://{target}/metrics" for target in targets if target.startswith("127.")]
    # The stacks are slow to take, so they come first and the rest is of one moment.
    return [DASHBOARD + route for route in stack_routes(nodes, actors) + routes] + scrapes


def save_reply(url, number, folder):
    route = url.replace(DASHBOARD, "")
    try:
        # Ray answers these from a cache of any age, and refreshes it afterwards.
        if re.match(r"/(nodes\?|logical|events)", route):
            request(url)
            time.sleep(1)
        status, content_type, body = request(url + NO_POLLS if route == TASKS else url)
    except OSError as error:
        return {"error": str(error)}
    words = re.sub(r"\W+", "-", route.replace("http://", "").split("?")[0]).strip("-")[:32]
    name = f"{number:02}-{words}.{'json' if 'json' in (content_type or '') else 'txt'}"
    (folder / name).write_text(neutral(body))
    return {"status": status, "content_type": content_type, "file": name, "time": time.time()}


def log_folder(node):
    own = STATE / "logs" / MACHINE_AT[node["node_ip"]]
    return own if own.exists() else STATE / "ray" / "session_latest" / "logs"


def log_entry(file, start=0, end=None):
    text = file.read_bytes()[start:end].decode(errors="replace")
    return {"text": neutral(text), "modified": file.stat().st_mtime}


def logs(nodes, tasks):
    """Each node's files by name, and each failed task's part of them as `TASK.ATTEMPT.SUFFIX`."""
    folders = {node["node_id"]: log_folder(node) for node in nodes}
    found = {
        node_id: {
            file.name: log_entry(file)
            for pattern in ("worker-*", "job-driver-*")
            for file in sorted(folder.glob(pattern))
        }
        for node_id, folder in folders.items()
    }
    for task in tasks:
        where = task.get("task_log_info") or {}
        for suffix in ("out", "err"):
            if task["state"] == "FAILED" and where.get(f"std{suffix}_file"):
                file = folders[task["node_id"]] / Path(where[f"std{suffix}_file"]).name
                start, end = (int(where.get(f"std{suffix}_{e}") or 0) for e in ("start", "end"))
                name = f"{task['task_id']}.{task['attempt_number']}.{suffix}"
                found[task["node_id"]][name] = log_entry(file, start, end or None)
    return found


def truth():
    found = {}
    for file in STATE.glob("truth/*/*.json"):
        found.setdefault(file.parent.name, {})[file.stem] = json.loads(file.read_text())
    return found


def record(folder):
    folder.mkdir(parents=True, exist_ok=True)
    nodes = rows("nodes")
    index = {url: save_reply(url, number, folder) for number, url in enumerate(urls(nodes))}
    tasks = rows("tasks", f"&{WHERE_STATE}FAILED")
    for name, content in [("index", index), ("logs", logs(nodes, tasks)), ("truth", truth())]:
        (folder / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
