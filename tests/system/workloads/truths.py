"""What is true of one workload or another, beyond its findings and its diagnosis.

Each takes raytop's JSON, the job in it, and the workers' own account of themselves, by role.
"""

import re

import pytest


def _gpus(snapshot):
    return {
        f"{node['hostname']}:{gpu['index']}": gpu
        for node in snapshot["nodes"]
        for gpu in node["gpus"]
    }


def _messages(snapshot, *kinds):
    return [each["message"] for each in snapshot["findings"] if each["kind"] in kinds]


def progress(total, step_s, loss=True):
    def check(snapshot, job, workers):
        found = job["progress"]
        assert found["step"] > 0
        assert total is None or found["total_steps"] == total
        # Evaluations and a busy machine make steps longer. Nothing makes them shorter.
        assert found["step_s"] is None or 0.9 * step_s < found["step_s"] < 4 * step_s
        assert ("loss" in found["metrics"]) == loss

    return check


def colocated(snapshot, job, workers):
    assert job["gpus_held"] == pytest.approx(6, abs=0.01)
    gpus = _gpus(snapshot)
    for role in ("rank0", "rank1", "rank2", "rank3", "engine0", "engine1"):
        # Where two jobs reserve GPUs of one node, which are an engine's cannot be known.
        gpu = gpus.get(workers[role]["gpus"][0])
        assert gpu["allocation"] != "free" if gpu else role.startswith("engine"), role
    assert _messages(snapshot, "gpu_unaccounted") == []


def rl_progress(snapshot, job, workers):
    colocated(snapshot, job, workers)
    progress(500, 12)(snapshot, job, workers)
    assert {"reward", "throughput"} <= set(job["progress"]["metrics"])
    assert 5.9 < job["progress"]["phases_s"]["gen"] < 24
    assert job["gpu_util_percent"] > 0


def slow_rank(snapshot, job, workers):
    (message,) = _messages(snapshot, "slow_rank")
    assert "rank 2" in message


def holds(*roles):
    def check(snapshot, job, workers):
        assert job["gpus_held"] == len(roles)
        for role in roles:
            (owner,) = _gpus(snapshot)[workers[role]["gpus"][0]]["owners"]
            assert owner["actor_id"] == workers[role]["actor_id"]
            assert owner["job"] == job["submission_id"]

    return check


def plain_driver(snapshot, job, workers):
    assert job["status"] == "SUCCEEDED"
    assert job["name"].startswith("drivers")


def blames_no_job(snapshot, job, workers):
    assert "held by" not in " ".join(_messages(snapshot, "cannot_fit", "waiting"))


def one_waiting_line(snapshot, job, workers):
    assert len(_messages(snapshot, "cannot_fit", "waiting")) <= 1


def bottleneck(stage):
    def check(snapshot, job, workers):
        (dataset,) = [each for each in snapshot["datasets"] if each["job_id"] == job["id"]]
        (marked,) = [each for each in dataset["operators"] if each["bottleneck"]]
        assert stage in marked["name"]
        assert job["progress"]["total_steps"] == 8000

    return check


def served(snapshot, job, workers):
    alarms = [each["message"] for each in snapshot["findings"] if each["severity"] != "info"]
    assert not re.search("Embedder|Captioner|ray.kill", " ".join(alarms))
    owners = {owner["deployment"] for gpu in _gpus(snapshot).values() for owner in gpu["owners"]}
    assert {"healthy/Embedder", "idle/Captioner", "overloaded/Chat"} <= owners


def spilled(snapshot, job, workers):
    (message,) = _messages(snapshot, "object_store_full")
    assert re.search("small.*spilled", message)


def stuck_in(frame, says):
    def check(snapshot, job, workers):
        found = job["diagnosis"]
        assert [frame in each["frame"] for each in found["suspects"]] == [True], found
        page = " ".join([found["summary"], *found["evidence"], f"Next: {found['advice']}"])
        assert re.search(says, page), page

    return check


def no_steps(snapshot, job, workers):
    assert job["progress"] is None
