"""A recording's log files, found and cut as Ray's dashboard and node agents do."""

import fnmatch
import json
import re
from email.utils import formatdate

MISSING = "Could not find a log file. Please make sure the given option exists in the cluster."


def _tail(text, lines):
    """Ray counts lines by newline alone, and -1 means all."""
    if lines < 0:
        return text
    pieces = re.findall(r"[^\n]*\n|[^\n]+", text)
    return "".join(pieces[max(len(pieces) - lines, 0) :])


def _worker_file(pid, suffix):
    return rf"worker-.*-{pid}\.{suffix}"


def _locate(asked, rows):
    """Return the node's id, and patterns for the file's name, the best first."""
    suffix = asked.get("suffix", "out")
    for actor in rows("actors") if "actor_id" in asked else []:
        if actor["actor_id"] == asked["actor_id"]:
            return actor["node_id"], [_worker_file(actor["pid"], suffix)]
    if "task_id" in asked:
        attempt = (asked["task_id"], int(asked.get("attempt_number", 0)))
        for task in rows("tasks"):
            if (task["task_id"], task["attempt_number"]) == attempt and task.get("task_log_info"):
                own = re.escape("{}.{}.{}".format(*attempt, suffix))
                return task["node_id"], [own, _worker_file(task["worker_pid"], suffix)]
    node_id = asked.get("node_id")
    if "node_ip" in asked:
        node_id = {node["node_ip"]: node["node_id"] for node in rows("nodes")}.get(asked["node_ip"])
    if "submission_id" in asked:
        return None, [re.escape(f"job-driver-{asked['submission_id']}.log")]
    if "pid" in asked:
        return node_id, [_worker_file(re.escape(asked["pid"]), suffix)]
    return node_id, [re.escape(asked.get("filename", ""))]


def _find(logs, node_id, patterns):
    for pattern in patterns:
        for files in logs.values() if node_id is None else [logs.get(node_id, {})]:
            for name, file in files.items():
                if re.fullmatch(pattern, name):
                    return file
    return None


def from_dashboard(logs, query, rows):
    """Answer /api/v0/logs/file. `rows(kind)` gives a recorded list of the state API."""
    asked = {key: values[0] for key, values in query.items()}
    if not {"node_id", "node_ip", "actor_id", "task_id"} & set(asked):
        return 500, "text/plain", "500 Internal Server Error\n\nServer got itself in trouble"
    file = _find(logs, *_locate(asked, rows))
    if file is None:
        return 500, "text/plain", MISSING
    return 200, "text/plain", _tail(file["text"], int(asked.get("lines", 1000)))


def names(logs, query):
    """Answer /api/v0/logs, which lists a node's files by kind."""
    found = {}
    for name in fnmatch.filter(logs.get(query["node_id"][0], {}), query.get("glob", ["*"])[0]):
        if name.startswith(("worker-", "job-driver-")):
            kind = "driver" if name.startswith("job") else f"worker_{name[-3:]}"
            found.setdefault(kind, []).append(name)
    reply = {"result": True, "msg": "", "data": {"result": found}}
    return 200, "application/json", json.dumps(reply)


def from_agent(logs, name, headers):
    """Answer a node agent's /logs/NAME with the status, the headers and the body."""
    file = _find(logs, None, [re.escape(name)])
    if file is None:
        return 404, {}, b""
    body = file["text"].encode()
    reply = {"Last-Modified": formatdate(file["modified"], usegmt=True), "Accept-Ranges": "bytes"}
    wanted = re.fullmatch(r"bytes=(\d*)-(\d*)", headers.get("Range", ""))
    if not wanted:
        return 200, reply, body
    first, last = wanted.groups()
    start = int(first) if first else max(len(body) - int(last), 0)
    end = min(int(last) + 1, len(body)) if first and last else len(body)
    if start >= len(body):
        return 416, {**reply, "Content-Range": f"bytes */{len(body)}"}, b""
    return 206, {**reply, "Content-Range": f"bytes {start}-{end - 1}/{len(body)}"}, body[start:end]
