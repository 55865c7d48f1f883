"""Hold raytop, run as a user runs it, to what is true of a case."""

import json
import re

from tests.support import run_raytop
from tests.system.workloads.cases import Case

ALARMING = {"slow", "starved", "stalled", "failed"}
# The lab's nodes report the memory and the disk of the machine that runs it.
OF_THIS_MACHINE = ("--ignore", "memory_high", "--ignore", "disk_full")


def job_of(case: Case, jobs):
    """The newest run of a case, among Ray's or raytop's jobs."""
    runs = [job for job in jobs if job["entrypoint"] == f"python {case.command}"]
    return max(runs, key=lambda job: job["start_time"])


def check_findings(case, snapshot, label):
    alarms = [
        each
        for each in snapshot["findings"]
        if each["severity"] != "info" and label in each["jobs"]
    ]
    said = [(each["kind"], each["message"]) for each in alarms]
    assert [each for each in said if each[0] not in {*case.warnings, *case.also}] == []
    for kind, pattern in case.warnings.items():
        assert any(each[0] == kind and re.search(pattern, each[1]) for each in said), (kind, said)


def check_diagnosis(case, job, workers):
    diagnosis = job["diagnosis"]
    if case.states:
        assert diagnosis["state"] in case.states, diagnosis
    elif not case.warnings:
        assert diagnosis["state"] not in ALARMING, diagnosis
    if case.error_kind:
        assert job["error_kind"] == case.error_kind, job["error"]
        assert re.search(case.why, job["error"])
    if case.culprit:
        truth = workers[case.culprit]
        assert [each["actor_id"] for each in diagnosis["suspects"]] == [truth["actor_id"]], (
            diagnosis
        )
        (suspect,) = diagnosis["suspects"]
        assert suspect["rank"] == truth.get("rank")
        # Ray forgets which GPU a dead worker had.
        assert suspect["gpu"] in (truth["gpus"] or [None]) + ([None] if case.error_kind else [])
        assert not case.frame or case.frame in suspect["frame"], diagnosis


def judge(case, jobs, truth, replay=None):
    """`jobs` is Ray's own list, and `truth` the workers' accounts by job id.

    In a replay nothing changes, so there raytop takes one look and does not watch.
    """
    listed = job_of(case, jobs)
    label = listed["submission_id"] or listed["job_id"]
    # A second driver hides the id of the first, whose workers these are.
    earlier = [key for key in truth if key not in {job["job_id"] for job in jobs}]
    workers = truth.get(listed["job_id"]) or truth.get(max(earlier, default=None), {})
    common = ["--timeout", "120", *OF_THIS_MACHINE]
    if "object_store_full" not in case.also:  # any job may have an actor on the node that spills
        common += ["--ignore", "object_store_full"]
    look = ["--stacks"] if "stalled" in case.states else []
    if replay:
        common += ["--master", replay.url]
    else:
        look += ["--why", label, "--window", case.window_s] if case.window_s else ["--why", label]

    def run(*arguments):
        done = run_raytop(*common, *arguments, timeout=180 + case.window_s)
        assert "internal error" not in done.stderr
        return done

    done = run("--check", "--job", label, "--json", *look)
    snapshot = json.loads(done.stdout)
    (job,) = [each for each in snapshot["jobs"] if label in (each["submission_id"], each["id"])]
    check_findings(case, snapshot, label)
    check_diagnosis(case, job, workers)
    if case.more:
        case.more(snapshot, job, workers)
    if case.warnings:
        assert done.returncode in (1, 2)
    elif not case.also:
        assert done.returncode == 0, (snapshot["findings"], snapshot["sources"])
    if case.why and not case.window_s and (not replay or case.error_kind):
        # Without stacks, which a user must ask for.
        assert re.search(case.why, " ".join(run("--why", label).stdout.split()))
