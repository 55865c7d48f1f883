"""The truths of `make test-workloads`, against its recordings.

A recording is of one moment, so the faults that must be watched for a while are left out.
"""

import json

import pytest

from tests.support.replay import DASHBOARD, RECORDINGS, Replay, read_extra
from tests.system.workloads.cases import WAVES
from tests.system.workloads.judge import judge

CASES = [
    pytest.param(wave, case, id=f"{wave}-{case.name}")
    for wave, cases in WAVES.items()
    for case in cases
    if not case.must_be_watched and (RECORDINGS / "workloads" / wave).is_dir()
]


@pytest.mark.parametrize(("wave", "case"), CASES)
def test_raytop_tells_the_truth(wave, case):
    folder = RECORDINGS / "workloads" / wave
    with Replay(folder) as replay:
        jobs = json.loads(replay.replies[DASHBOARD + "/api/jobs/"][2])
        judge(case, jobs, read_extra(folder, "truth"), replay)
