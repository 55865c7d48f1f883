"""Real workloads on a real Ray. raytop starts only after each fault, and is judged once.

With RECORD=FOLDER, each wave is also recorded there.
"""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import run_raytop
from tests.system.ray.support import STATE
from tests.system.workloads import running
from tests.system.workloads.cases import NODES, WAVES, Case
from tests.system.workloads.judge import judge

pytestmark = pytest.mark.skipif(
    not (STATE / "ready").exists(), reason="needs the lab: run `make test-workloads`"
)


@pytest.fixture(scope="module")
def verdicts(request):
    """Run a wave's selected cases, and judge them side by side, since judging mostly waits."""
    wave = request.param
    chosen = [getattr(item, "callspec", None) for item in request.session.items]
    cases = [
        case for case in WAVES[wave] if any(c and c.params.get("case") is case for c in chosen)
    ]
    names = {}

    def run(case):
        if case.name not in names:
            names[case.name] = running.start(case)
        running.wait_for_line(names[case.name], case.ready)
        if case.kills:
            running.raylab("kill", case.kills)
        # The fault's age is part of its truth: a short pause is no stall.
        time.sleep(case.lasts_s)

    def verdict(case):
        runs[case.name].result()
        judge(case, running.ask("/api/jobs/"), running.truth())

    for node in NODES.get(wave, ()):
        if not (STATE / f"{node}.pid").exists():
            running.raylab("add", node)
    try:
        first = [case for case in cases if case.placed]
        names.update((case.name, running.start(case)) for case in first)
        for case in first:
            running.wait_for_line(names[case.name], case.placed)
        with ThreadPoolExecutor(len(cases)) as pool:
            runs = {case.name: pool.submit(run, case) for case in cases}
        with ThreadPoolExecutor(len(cases)) as pool:
            judged = {case.name: pool.submit(verdict, case) for case in cases}
        if "RECORD" in os.environ:
            running.raylab("record", Path(os.environ["RECORD"], wave))
    finally:
        running.stop(list(names.values()))
    return judged


@pytest.mark.parametrize(
    ("verdicts", "case"),
    [
        pytest.param(wave, case, id=f"{wave}-{case.name}")
        for wave, cases in WAVES.items()
        for case in cases
    ],
    indirect=["verdicts"],
    scope="module",
)
def test_raytop_tells_the_truth(verdicts, case):
    verdicts[case.name].result()


def test_a_job_that_dies_while_it_is_watched_is_reported_dead():
    case, trigger = Case("dies", "restarts.py dies", "step 5/"), STATE / "die"
    name = running.start(case)
    try:
        running.wait_for_line(name, case.ready)
        with ThreadPoolExecutor(1) as pool:
            watch = pool.submit(run_raytop, "--why", name, "--window", "5")
            trigger.touch()
        assert re.match(f"{name} FAILED: OSError: image file", watch.result().stdout)
    finally:
        trigger.unlink()
