"""The truths of `make test-workloads`, against its recordings.

A recording is of one moment, so the faults that must be watched for a while are left out.
"""

import json

import pytest

from tests.support import run_raytop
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


def test_a_plain_drivers_own_stack_is_asked_for_though_ray_lists_no_node_for_it():
    with Replay(RECORDINGS / "workloads" / "hangs") as replay:
        jobs = json.loads(replay.replies[DASHBOARD + "/api/jobs/"][2])
        (job,) = [each for each in jobs if each["entrypoint"] == "python stuck.py grader"]
        look = ("--once", "--json", "--stacks", "--job", job["job_id"], "--timeout", "120")
        run_raytop("--master", replay.url, *look)
    assert job["driver_node_id"] is None
    assert any(f"traceback?pid={job['driver_info']['pid']}&" in url for url, _ in replay.requests)


def test_the_driver_is_not_blamed_while_the_actors_are_unread():
    with Replay(RECORDINGS / "workloads" / "training") as replay:
        for url in (each for each in replay.replies if "/api/v0/actors" in each):
            replay.replies[url] = [500, "text/plain", "busy"]
        look = ("--once", "--json", "--stacks", "--job", "train-hang", "--timeout", "120")
        jobs = json.loads(run_raytop("--master", replay.url, *look).stdout)["jobs"]
    (stacks,) = [job["stacks"] for job in jobs if job["stacks"]]
    assert not stacks["groups"] and "actors has not been read" in stacks["note"]
