"""Start and stop cases in the lab that this process runs in."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import requests

from tests.support import wait_for
from tests.support.replay import DASHBOARD
from tests.system.ray.support import RAYLAB, STATE
from tests.system.workloads.cases import ENDS

PATIENCE_S = 900
DRIVERS = {}  # the plain ones that run, by name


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
    folder = STATE if name.startswith("plain-") else STATE / "ray" / "session_latest" / "logs"
    return folder / f"job-driver-{name}.log"


def start(case):
    """Return the submission's id. A plain driver has none, and if it ends it has by then."""
    if case.plain and case.ready == ENDS:
        raylab("driver", *case.command.split(), check=False)
        return None
    if case.plain:  # only this suite reads its log: raytop is not told of it
        with log_file(f"plain-{case.name}").open("w") as log:
            command = [sys.executable, str(RAYLAB), "driver", *case.command.split()]
            DRIVERS[f"plain-{case.name}"] = subprocess.Popen(
                command, stdout=log, stderr=log, start_new_session=True
            )
        return f"plain-{case.name}"
    # Ray takes an id only once, and a lab may run a case again.
    name = case.name if not log_file(case.name).exists() else f"{case.name}-{os.getpid()}"
    raylab("submit", name, *case.command.split())
    return name


def stop(names):
    submitted = [name for name in names if name and name not in DRIVERS]
    if submitted:
        raylab("stop", *submitted)
    for driver in [DRIVERS.pop(name) for name in names if name in DRIVERS]:
        if driver.poll() is None:
            os.killpg(driver.pid, signal.SIGKILL)
        driver.wait()


def wait_for_line(name, pattern):
    """Wait for the job's log to say that, or with ENDS for the job to end."""

    def ready():
        time.sleep(2)
        log = log_file(name).read_text(errors="replace") if log_file(name).exists() else ""
        if name in DRIVERS:
            ended = DRIVERS[name].poll() is not None
        else:
            ended = ask(f"/api/jobs/{name}")["status"] not in ("PENDING", "RUNNING")
        assert pattern == ENDS or not ended, f"{name} ended:\n{log[-4000:]}"
        return ended if pattern == ENDS else re.search(pattern, log)

    if name:
        wait_for(ready, f"{name} to say {pattern!r}", PATIENCE_S)
