"""Run the benchmarks, or those that are named: `python -m tests.bench [--list] [NAME...]`.

Those on a real Ray need root and RAY_VENV; under `raylab run` they use that lab instead.
"""

import argparse
import compileall
import importlib
import json
import os
import platform
import subprocess
import sys

from tests.bench.measure import ROOT, Row, reported

# name: module.function. Each function yields Rows.
SIMULATED = {
    "replay": "once.replay",
    "scale": "once.scale",
    "keys": "screen.keys",
    "why-log": "logfile.why_log",
    "only-errors": "logfile.only_errors",
    "dumps": "dumps.dumps",
    "requests": "guest.requests",
    "jobs-check": "jobs.check",
    "jobs-screen": "jobs.screen",
    "old-cluster": "old_cluster.months",
    "many-jobs": "old_cluster.many_jobs",
}
ON_THE_LAB = {
    "lab-once": "lab.once",
    "lab-head": "lab.head",
    "why": "why.one_look",
    "why-stacks": "why.stacks",
}
BENCHMARKS = {**ON_THE_LAB, **SIMULATED}


def function(name):
    module, attribute = BENCHMARKS[name].split(".")
    return getattr(importlib.import_module(f"tests.bench.{module}"), attribute)


def print_rows(names):
    for name in names:
        print(f"measuring {name}", file=sys.stderr, flush=True)
        for row in function(name)():
            print(json.dumps(row), flush=True)


def measured(names, wrapper=()):
    """In a new process, so that no benchmark inherits another's memory."""
    command = [*wrapper, sys.executable, "-m", "tests.bench", "--rows", *names]
    done = subprocess.run(command, cwd=str(ROOT), stdout=subprocess.PIPE)
    rows = [Row(*json.loads(line)) for line in done.stdout.splitlines()]
    return rows + (
        [Row(" ".join(names), "broke", "", False, "see above")] if done.returncode else []
    )


def on_the_lab(names):
    if not names or "RAYLAB_STATE" in os.environ:
        return measured(names) if names else []
    venv = os.environ.get("RAY_VENV", "")
    if os.geteuid() != 0 or not os.path.exists(os.path.join(venv, "bin", "ray")):
        return [reported(name, "skipped", "needs root and RAY_VENV") for name in names]
    # Down again before the others run: an idle Ray takes much of two cores.
    return measured(
        names, [sys.executable, "tests/system/lab/raylab", "during", venv, "--profiling"]
    )


def print_table(rows):
    verdicts = {True: "met", False: "MISSED", None: ""}
    lines = [("work", "measured", "target", "verdict", "")]
    lines += [row._replace(met=verdicts[row.met]) for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths)).rstrip())


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--list", action="store_true", help="say what each benchmark measures")
    parser.add_argument("--rows", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = options.names or list(BENCHMARKS)
    if set(names) - set(BENCHMARKS):
        parser.error("the benchmarks are " + ", ".join(BENCHMARKS))
    if options.list:
        for name in names:
            print(f"{name:13} {function(name).__doc__.splitlines()[0]}")
        return 0
    if options.rows:
        print_rows(names)
        return 0
    for folder in ("raytop", "tests/bench"):
        compileall.compile_dir(str(ROOT / folder), quiet=1)
    machine = f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores"
    print(f"{machine}, load {os.getloadavg()[0]:.1f} at the start", flush=True)
    rows = on_the_lab([name for name in names if name in ON_THE_LAB])
    rows += [row for name in names if name in SIMULATED for row in measured([name])]
    print_table(rows)
    return 1 if any(row.met is False for row in rows) else 0


sys.exit(main())
