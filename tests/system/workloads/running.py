"""Start and stop cases in the lab that this process runs in."""

import json
import os
import re
import subprocess
import sys
import time

import requests

from tests.support import wait_for
from tests.support.replay import DASHBOARD
from tests.system.ray.support import RAYLAB, STATE
from tests.system.workloads.cases import ENDS

PATIENCE_S = 900


def raylab(*arguments, check=True):
    subprocess.run([sys.executable, str(RAYLAB), *map(str, arguments)], check=check)


def ask(route):
    with requests.Session() as session:
        session.trust_env = False
        headers = {"Authorization": f"Bearer {os.environ.get('RAY_AUTH_TOKEN')}"}
        return session.get(DASHBOARD + route, headers=headers, timeout=60).json()


def truth():
    found = {}
    for file in STATE.glob("truth/*/*.json"):
        found.setdefault(file.parent.name, {})[file.stem] = json.loads(file.read_text())
    return found


def log_file(name):
    return STATE / "ray" / "session_latest" / "logs" / f"job-driver-{name}.log"


def start(case):
    """Return the submission's id. A plain driver has none, and has ended by then."""
    if case.plain:
        raylab("driver", *case.command.split(), check=False)
        return None
    # Ray takes an id only once, and a lab may run a case again.
    name = case.name if not log_file(case.name).exists() else f"{case.name}-{os.getpid()}"
    raylab("submit", name, *case.command.split())
    return name


def wait_for_line(name, pattern):
    """Wait for the job's log to say that, or with ENDS for the job to end."""

    def ready():
        time.sleep(2)
        log = log_file(name).read_text(errors="replace") if log_file(name).exists() else ""
        ended = ask(f"/api/jobs/{name}")["status"] not in ("PENDING", "RUNNING")
        assert pattern == ENDS or not ended, f"{name} ended:\n{log[-4000:]}"
        return ended if pattern == ENDS else re.search(pattern, log)

    if name:
        wait_for(ready, f"{name} to say {pattern!r}", PATIENCE_S)
