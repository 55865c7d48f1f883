"""Against Ray's own commands, on a real Ray. These run under `raylab run`."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tests.bench import guest
from tests.bench.measure import (
    FLOOR,
    RAYTOP,
    ROOT,
    against,
    at_least,
    at_most,
    cpu_seconds,
    median_costs,
    reported,
)
from tests.bench.terminal import Terminal

DASHBOARD = "http://127.0.0.1:8265"
ONCE = [*RAYTOP, "--master", DASHBOARD, "--once"]
INTERVAL_S = 2
NOTE_REQUESTS = """
import os, urllib3, raytop.cli
ask = urllib3.HTTPConnectionPool.urlopen
def noted(pool, method, path, **options):
    reply = ask(pool, method, path, **options)
    if reply.status != 401:
        os.write(2, f"http://{pool.host}:{pool.port}{path}\\n".encode())
    return reply
urllib3.HTTPConnectionPool.urlopen = noted
raytop.cli.run()
"""


def state():
    return Path(os.environ["RAYLAB_STATE"])


def ray(*words):
    address = "127.0.0.10:6379" if words == ("status",) else DASHBOARD
    return [f"{(state() / 'venv').read_text()}/bin/ray", *words, "--address", address]


def lab_costs(commands, runs):
    env = {**os.environ, "HOME": str(state()), "RAY_USAGE_STATS_ENABLED": "0"}
    return median_costs(commands, runs, env)


def once():
    """--once against `ray status`, `ray list` and `ray job list`."""
    peers = [("status",), ("list", "nodes"), ("list", "actors"), ("job", "list")]
    noting = [sys.executable, "-c", NOTE_REQUESTS, *ONCE[len(RAYTOP) :]]
    notes = subprocess.run(
        noting, cwd=str(ROOT), stderr=subprocess.PIPE, check=True, stdout=subprocess.DEVNULL
    )
    asked = [word for word in notes.stderr.decode().split() if word.startswith("http://")]
    lighter = {
        "--once --scrape never": [*ONCE, "--scrape", "never"],
        "the floor": [*FLOOR, DASHBOARD],
        f"its {len(asked)} requests alone": [sys.executable, "-m", "tests.bench.fetch", *asked],
    }
    commands = [ONCE, *(ray(*words) for words in peers), *lighter.values()]
    ours, *theirs = lab_costs(commands, runs=11)
    for words, peer in zip(peers, theirs):
        evidence = against(ours.wall_s, peer.wall_s)
        evidence += f"; {ours.peak_mib:.0f} MiB against {peer.peak_mib:.0f} MiB"
        row = at_least(
            f"ray {' '.join(words)} / --once", peer.wall_s / ours.wall_s, 4, "x", evidence
        )
        yield row if words == ("status",) else reported(row.work, row.figure, evidence)
    status_s = theirs[0].wall_s
    for name, cost in zip(lighter, theirs[len(peers) :]):
        evidence = against(cost.wall_s, status_s)
        yield reported(f"ray status / {name}", f"{status_s / cost.wall_s:.1f} x", evidence)


def firewall():
    """What dropped metrics ports add to --once."""
    times = {"on": [], "off": []}
    for position in ["on", "off"] * 3:
        subprocess.run(
            [sys.executable, str(ROOT / "tests/system/lab/raylab"), "firewall", position],
            check=True,
        )
        times[position].append(lab_costs([ONCE], runs=1)[0].wall_s)
    dropped_s, open_s = statistics.median(times["on"]), statistics.median(times["off"])
    yield at_most(
        "--once, added by dropped ports", dropped_s - open_s, 1, "s", against(dropped_s, open_s)
    )


def screen_cpu():
    """The live screen's CPU for each refresh, against that of one `ray status`."""
    with Terminal("--master", DASHBOARD, columns=120, rows=40) as terminal:
        terminal.wait_for("policy-3")
        terminal.listen(2 * INTERVAL_S)
        ours_s = terminal.core_share(60) * INTERVAL_S
    (status,) = lab_costs([ray("status")], runs=5)
    evidence = against(ours_s, status.cpu_s)
    yield at_least("CPU of ray status / of a refresh", status.cpu_s / ours_s, 50, "x", evidence)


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
