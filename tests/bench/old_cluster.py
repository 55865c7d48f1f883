"""A cluster with months behind it, against the same cluster when it was new."""

import contextlib
import subprocess
import tempfile
import time
from pathlib import Path

from tests.bench.guest import Relay
from tests.bench.measure import RAYTOP, ROOT, against, at_most, cost, cpu_seconds, reported, server
from tests.bench.terminal import Terminal

PAST = "5,000 ended jobs, 1,000 drained nodes, 12,000 dead actors"
FIRST_MINUTE_S, MEASURED_S = 60, 120
TIMEOUT_S = 10


def cluster(jobs):
    return server("tests.support.old_cluster", jobs)


def snapshot_bytes(url):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "one.jsonl")
        command = [*RAYTOP, "--master", url, "--once", "--timeout", "60", "--record", str(path)]
        subprocess.run(command, cwd=str(ROOT), stdout=subprocess.DEVNULL, check=True)
        return path.stat().st_size


def watched(urls):
    """The screen's CPU seconds and the head's bytes for each, side by side."""
    with contextlib.ExitStack() as stack:
        relays = [stack.enter_context(Relay(url)) for url in urls]
        terminals = [stack.enter_context(Terminal("--master", each.url)) for each in relays]
        for relay in relays:
            stack.callback(relay.shutdown)

        def after(seconds):
            until = time.monotonic() + seconds
            while time.monotonic() < until:
                for terminal in terminals:
                    terminal.listen(0.2)
            return [
                (cpu_seconds(terminal._child.pid), relay.total().reply_bytes)
                for terminal, relay in zip(terminals, relays)
            ]

        starts, ends = after(FIRST_MINUTE_S), after(MEASURED_S)
    return [(end[0] - start[0], end[1] - start[1]) for start, end in zip(starts, ends)]


def months():
    """A cluster with months behind it, against a new one. In both a job starts every 30 s."""
    with cluster(5000) as old, cluster(0) as new:
        old_size, new_size = snapshot_bytes(old), snapshot_bytes(new)
        (old_s, old_bytes), (new_s, new_bytes) = watched([old, new])
    sizes = f"{old_size / 1000:,.0f} KB against {new_size / 1000:,.0f} KB"
    yield at_most(f"{PAST}: a recorded snapshot", old_size / new_size, 1.5, "x", sizes)
    old_mb, new_mb = (count * 60 / MEASURED_S / 1e6 for count in (old_bytes, new_bytes))
    rates = f"{old_mb:.1f} MB a minute against {new_mb:.1f}"
    yield at_most("  bytes from the head after a minute", old_mb / new_mb, 5, "x", rates)
    yield reported(
        "  the screen's CPU after a minute", f"{old_s / new_s:.1f} x", against(old_s, new_s)
    )


def many_jobs():
    """--once at 50,000 jobs, against its time-out."""
    with cluster(50_000) as url:
        for form in ("text", "json"):
            command = [*RAYTOP, "--master", url, "--once", "--format", form]
            wall_s, cpu_s, peak_mib = cost([*command, "--timeout", str(TIMEOUT_S)])
            evidence = f"{cpu_s:.1f} s of CPU, {peak_mib:.0f} MiB"
            yield at_most(f"50,000 jobs: --once as {form}", wall_s, TIMEOUT_S, "s", evidence)
