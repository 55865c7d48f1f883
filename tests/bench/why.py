"""How soon --why answers on a real Ray, from a login node. It runs under `raylab run`."""

import contextlib
import statistics
import subprocess
import sys
import time

from tests.bench.lab import DASHBOARD, lab_costs, state
from tests.bench.measure import RAYTOP, ROOT, against, at_most
from tests.support import wait_for

GROUP = "65534"  # its processes reach only the dashboard, while Ray's own still reach the agents
FROM_A_LOGIN_NODE = ["setpriv", "--regid", GROUP, "--keep-groups", *RAYTOP, "--master", DASHBOARD]
RAYLAB = [sys.executable, str(ROOT / "tests/system/lab/raylab")]


@contextlib.contextmanager
def closed_ports():
    rules = (
        "add table inet login; add chain inet login out { type filter hook output priority 0; }; "
        f"add rule inet login out meta skgid {GROUP} tcp dport != 8265 drop"
    )
    subprocess.run(["nft", rules], check=True)
    try:
        yield
    finally:
        subprocess.run(["nft", "delete table inet login"], check=True)


def one_look():
    """--why on a failed job and on a waiting one, against --once, with the nodes' ports closed."""
    names = ("crash", "queued")
    commands = [[*FROM_A_LOGIN_NODE, "--why", name] for name in names]
    with closed_ports():
        once, *whys = lab_costs([[*FROM_A_LOGIN_NODE, "--once"], *commands], runs=5)
    for name, why in zip(names, whys):
        evidence = against(why.wall_s, once.wall_s)
        yield at_most(f"--why {name} / --once", why.wall_s / once.wall_s, 3, "x", evidence)


def stacks():
    """--why --stacks on a hang that began before raytop did, with the nodes' ports closed."""
    subprocess.run([*RAYLAB, "submit", "hung", str(ROOT / "tests/bench/hung_job.py")], check=True)
    log, times = state() / "ray/session_latest/logs/job-driver-hung.log", []
    try:
        wait_for(lambda: log.exists() and "step 59/" in log.read_text(), "the hang", 300)
        with closed_ports():
            for _ in range(3):
                started = time.perf_counter()
                command = [*FROM_A_LOGIN_NODE, "--why", "hung", "--stacks"]
                page = subprocess.check_output(command, cwd=str(ROOT)).decode()
                times.append(time.perf_counter() - started)
                if "is STALLED" not in page or "Suspect  rank 1" not in page:
                    raise RuntimeError(f"the hang was not found:\n{page}")
    finally:
        subprocess.run([*RAYLAB, "stop", "hung"], check=True)
    evidence = "it named the rank each time: " + ", ".join(f"{each:.1f} s" for each in times)
    yield at_most("--why --stacks on a hang", statistics.median(times), 15, "s", evidence)
