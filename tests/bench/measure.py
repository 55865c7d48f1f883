"""What every benchmark shares: timed commands, servers in other processes, and result rows."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import namedtuple
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RECORDING = ROOT / "tests" / "data" / "recordings" / "ray-2.61.0"
RAYTOP = [sys.executable, "-m", "raytop"]
FLOOR = [sys.executable, "-m", "tests.bench.floor"]

Cost = namedtuple("Cost", "wall_s cpu_s peak_mib")
# `met` is None on a row that only reports.
Row = namedtuple("Row", "work figure target met evidence")


def at_most(work, value, limit, unit, evidence):
    return Row(work, f"{value:.2f} {unit}", f"<= {limit:g} {unit}", value <= limit, evidence)


def at_least(work, value, limit, unit, evidence):
    return Row(work, f"{value:.1f} {unit}", f">= {limit:g} {unit}", value >= limit, evidence)


def reported(work, figure, evidence=""):
    return Row(work, figure, "", None, evidence)


def against(ours_s, theirs_s):
    return f"{ours_s * 1000:,.1f} ms against {theirs_s * 1000:,.1f} ms"


def cost(command, output=subprocess.DEVNULL, env=None):
    """Runs it once. Linux starts a child's peak at its parent's, so keep this process small."""
    with tempfile.TemporaryFile() as errors:
        started = time.perf_counter()
        child = subprocess.Popen(
            command, cwd=str(ROOT), env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=errors
        )
        _, child.returncode, usage = os.wait4(child.pid, 0)
        wall_s = time.perf_counter() - started
        if child.returncode:
            errors.seek(0)
            raise RuntimeError(f"{' '.join(command)} failed:\n{errors.read().decode()}")
    return Cost(wall_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def median_costs(commands, runs, env=None):
    """The commands take turns, so that a busy moment costs them all. The first turn warms up."""
    turns = [[cost(command, env=env) for command in commands] for _ in range(runs + 1)][1:]
    return [Cost(*map(statistics.median, zip(*costs))) for costs in zip(*turns)]


def cpu_seconds(pid):
    """Of a running process, with all its threads, to the nanosecond."""
    process_clock = (~pid << 3) | 2  # what clock_getcpuclockid(3) gives on Linux
    return time.clock_gettime(process_clock)


@contextlib.contextmanager
def server(module, *arguments):
    """Gives the URL that the module prints when it listens."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with subprocess.Popen(
        command, cwd=str(ROOT), stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        try:
            words = child.stdout.readline().decode().split()
            urls = [word for word in words if word.startswith("http://")]
            if not urls:
                raise RuntimeError(f"{module} printed no URL")
            yield urls[0]
        finally:
            child.kill()


def simulator(nodes, metrics=True):
    return server("raytop.demo", nodes, "--padded", *([] if metrics else ["--no-metrics"]))
