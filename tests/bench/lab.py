"""Against Ray's own commands, on a real Ray. These run under `raylab run`."""

import os
import statistics
import subprocess
import time
from pathlib import Path

from tests.bench import guest
from tests.bench.measure import (
    RAYTOP,
    against,
    at_least,
    cpu_seconds,
    median_costs,
    reported,
)
from tests.bench.terminal import Terminal

DASHBOARD = "http://127.0.0.1:8265"
ONCE = [*RAYTOP, "--master", DASHBOARD, "--once"]


def state():
    return Path(os.environ["RAYLAB_STATE"])


def lab_costs(commands, runs):
    env = {**os.environ, "HOME": str(state()), "RAY_USAGE_STATS_ENABLED": "0"}
    return median_costs(commands, runs, env)


def once():
    """--once against `ray status`."""
    ray = f"{(state() / 'venv').read_text()}/bin/ray"
    ours, theirs = lab_costs([ONCE, [ray, "status", "--address", "127.0.0.10:6379"]], runs=11)
    evidence = against(ours.wall_s, theirs.wall_s)
    evidence += f"; {ours.peak_mib:.0f} MiB against {theirs.peak_mib:.0f} MiB"
    yield at_least("ray status / --once", theirs.wall_s / ours.wall_s, 2, "x", evidence)


def head_pids():
    """The processes of the node called head, but for its jobs' drivers and workers."""
    listing = subprocess.check_output(["ip", "netns", "pids", os.environ["RAYLAB"]])
    pids = []
    for pid in map(int, listing.split()):
        try:
            command = Path(f"/proc/{pid}/cmdline").read_bytes().lower()
            on_head = os.readlink(f"/proc/{pid}/ns/uts")
        except OSError:
            continue
        if b"gcs_server" in command or b"dashboard" in command:
            pids.append((pid, on_head, b"/gcs_server\0" in command))
    (head_name,) = {name for _, name, is_gcs in pids if is_gcs}
    return [pid for pid, name, _ in pids if name == head_name]


def head():
    """The CPU that one live screen adds to the head, and the traffic for each refresh."""
    pids = head_pids()

    def core_share(wait):
        before = sum(map(cpu_seconds, pids))
        wait(30)
        return (sum(map(cpu_seconds, pids)) - before) / 30

    alone, watched = [], []
    for _ in range(2):
        alone.append(core_share(time.sleep))
        with Terminal("--master", DASHBOARD) as terminal:
            terminal.wait_for("policy-3")
            watched.append(core_share(terminal.listen))
    with_us, without = statistics.mean(watched), statistics.mean(alone)
    evidence = f"{with_us:.1%} against {without:.1%}: the dashboard, its agent and the GCS"
    yield reported("CPU added to the head", f"{with_us - without:.1%} of a core", evidence)
    first, later = guest.traffic(DASHBOARD)
    evidence = f"{later.reply_bytes / 1000:.0f} KB"
    evidence += f"; the first: {first.requests} and {first.reply_bytes / 1000:.0f} KB"
    yield reported("requests for each refresh, on the lab", f"{later.requests:.1f}", evidence)
