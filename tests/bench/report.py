"""Making a recording in a batch job, and summing it up."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.bench.measure import (
    RAYTOP,
    ROOT,
    against,
    at_most,
    cpu_seconds,
    median_costs,
    simulator,
)
from tests.bench.recording import write

READ_ALL = "import gzip, json, sys\nfor line in gzip.open(sys.argv[1]): json.loads(line)"
SETTLE_S, WATCH_S = 15, 60


def report():
    """--report on a .gz recording, against only unpacking and decoding it."""
    for nodes, snapshots in ((16, 720), (128, 180)):
        with tempfile.TemporaryDirectory() as folder:
            one, path = Path(folder, "one.jsonl"), Path(folder, "run.jsonl.gz")
            command = [*RAYTOP, "--demo", str(nodes), "--once", "--timeout", "60", "--record", one]
            subprocess.check_output(list(map(str, command)), cwd=str(ROOT))
            write(path, json.loads(one.read_bytes()), snapshots)
            summing = [*RAYTOP, "--replay", str(path), "--report", "--json"]
            made = json.loads(subprocess.check_output(summing, cwd=str(ROOT)))
            if made["snapshots"] != snapshots or not made["total"]["gpu_hours_busy"]:
                raise RuntimeError("the report missed part of the recording")
            ours, peer = median_costs(
                [summing, [sys.executable, "-c", READ_ALL, str(path)]], runs=3
            )
        work = f"--report / gunzip and json.loads, {nodes} nodes"
        yield at_most(work, ours.wall_s / peer.wall_s, 1.5, "x", against(ours.wall_s, peer.wall_s))


def sidecar():
    """--batch --record to /dev/null at 128 nodes, against the same with -i 10."""
    with simulator(128) as url, tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("plain.jsonl", "slow.jsonl")]
        children = [
            subprocess.Popen(
                [*RAYTOP, "--master", url, "--batch", "--record", str(path), *flags],
                cwd=str(ROOT),
                stdout=subprocess.DEVNULL,
            )
            for path, flags in zip(paths, ([], ["-i", "10"]))
        ]
        try:
            time.sleep(SETTLE_S)
            before = [cpu_seconds(child.pid) for child in children]
            time.sleep(WATCH_S)
            ours, peer = (cpu_seconds(c.pid) - spent for c, spent in zip(children, before))
        finally:
            for child in children:
                child.terminate()
                child.wait()
        counts = [path.read_bytes().count(b"\n") for path in paths]
    if abs(counts[0] - counts[1]) > 1 or min(counts) < WATCH_S // 10:
        raise RuntimeError(f"the two recorded {counts} snapshots")
    evidence = f"{ours / WATCH_S:.1%} of a core against {peer / WATCH_S:.1%}"
    # The two do the same work, so the target leaves room for noise.
    yield at_most(
        "--batch --record, 128 nodes / the same with -i 10", ours / peer, 1.15, "x", evidence
    )
