"""A cluster with 200 running jobs, whose nodes' ports are closed as they are to a login node."""

import json
import re
import subprocess
import time
from collections import defaultdict

from tests.bench.guest import Relay
from tests.bench.measure import RAYTOP, ROOT, Row, against, at_most, median_costs, server
from tests.bench.terminal import Terminal

MANY, FEW = 200, 20
TIMEOUT_S = 10  # the default
SETTLING_S, MEASURED_S = 30, 60


def cluster(running):
    return server("tests.support.old_cluster", 0, running)


def check():
    """--check with 200 running jobs, against 20."""
    with cluster(MANY) as many, cluster(FEW) as few:
        # Status 3 stays a failure here: it would mean that a log was not read.
        quiet = ["--check", "--scrape", "never", "--ignore", "job_stalled"]
        slow, quick = median_costs([[*RAYTOP, "--master", url, *quiet] for url in (many, few)], 3)
        command = [*RAYTOP, "--master", many, "--once", "--format", "json"]
        jobs = json.loads(subprocess.check_output(command, cwd=str(ROOT)))["jobs"]
    read = sum(bool(job["progress"]) for job in jobs if job["submission_id"].startswith("run-"))
    yield Row(f"{MANY} running jobs: logs read in one look", str(read), str(MANY), read == MANY, "")
    evidence = against(slow.wall_s, quick.wall_s)
    yield at_most(f"  --check, against {FEW} jobs", slow.wall_s / quick.wall_s, 10, "x", evidence)
    yield at_most("  --check", slow.wall_s, TIMEOUT_S, "s", f"{slow.cpu_s:.1f} s of CPU")


def screen():
    """The screen with 200 running jobs: how old a log gets, and the bytes from the head."""
    with cluster(MANY) as url, Relay(url) as relay, Terminal("--master", relay.url) as terminal:
        started, totals = time.monotonic(), []
        for until in (started + SETTLING_S, started + SETTLING_S + MEASURED_S):
            while time.monotonic() < until:
                terminal.listen(0.2)
            totals.append(relay.total().reply_bytes)
        relay.shutdown()
    reads = defaultdict(list)
    for at, request in list(relay.requests):
        for number in re.findall(rb"submission_id=run-(\d+)", request):
            reads[int(number)].append(at)
    turns = [[started, *reads[number], until] for number in range(MANY)]
    longest_s = max(late - early for each in turns for early, late in zip(each, each[1:]))
    yield at_most(f"{MANY} running jobs: a log's longest wait on screen", longest_s, 30, "s", "")
    rate = (totals[1] - totals[0]) * 60 / MEASURED_S / 1e6
    yield at_most("  bytes from the head", rate, 30, "MB a minute", "")
