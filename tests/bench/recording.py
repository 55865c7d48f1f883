"""Opening a long recording."""

import gzip
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

from tests.bench.measure import RAYTOP, ROOT, against, at_most, reported
from tests.bench.terminal import Terminal

STEP_S = 10
SNAPSHOTS = 24 * 3600 // STEP_S
FIRST_SCREEN = r"\d+ alive.*REPLAY"


def write(path, snapshot, count):
    """One snapshot of the simulator at `count` times; in a .gz, a member each, as --record does."""
    start = snapshot["time"] - count * STEP_S
    head, _, rest = json.dumps({**snapshot, "time": "NOW"}, separators=(",", ":")).partition(
        '"NOW"'
    )
    with path.open("wb") as file:
        for number in range(count):
            line = f"{head}{start + number * STEP_S:.3f}{rest}\n".encode()
            file.write(gzip.compress(line, 1) if path.suffix == ".gz" else line)


def first_screen_s(path):
    with Terminal("--replay", path, columns=120, rows=40) as terminal:
        return terminal.wait_for(FIRST_SCREEN)


def day():
    """A day of 16 nodes at 10 s, plain and compressed: the first screen, and the index."""
    with tempfile.TemporaryDirectory() as folder:
        command = [*RAYTOP, "--demo", "16", "--once", "--record", f"{folder}/one.jsonl"]
        subprocess.check_output(command, cwd=str(ROOT))
        snapshot = json.loads(Path(folder, "one.jsonl").read_bytes())
    for suffix in (".jsonl", ".jsonl.gz"):
        with tempfile.TemporaryDirectory() as folder:
            long, short = Path(folder, f"day{suffix}"), Path(folder, f"minute{suffix}")
            write(long, snapshot, SNAPSHOTS)
            write(short, snapshot, 6)
            turns = [(first_screen_s(long), first_screen_s(short)) for _ in range(5)]
            long_s, short_s = map(statistics.median, zip(*turns))
            with Terminal("--replay", long, columns=120, rows=40) as terminal:
                indexed_s = terminal.wait_for(rf"REPLAY \d+/{SNAPSHOTS} ", timeout_s=600)
                peak_mib = terminal.peak_mib()
            work = f"a day's {suffix} ({long.stat().st_size / 1e6:.0f} MB): first screen"
        yield at_most(work, long_s, 1, "s", f"{against(long_s, short_s)} for a minute's")
        yield reported("  wholly indexed", f"{indexed_s:.1f} s", f"{peak_mib:.0f} MiB")
