"""The lab's truth table (docs/development.rst), through --once --json."""

import json
import os
import time

import pytest

from tests.system.ray.support import (
    HAS_TRAIN,
    MIB,
    RELEASE,
    STATE,
    VERSION,
    gpu,
    needs_train,
    one,
    snapshot,
)

POLICY_UTIL = [97, 96, 98, 31]
TRAIN_GPUS = 2 if HAS_TRAIN else 0
# Between these releases Ray reads neither power nor temperature, and then unknown is right.
MUST_KNOW_POWER = RELEASE == (2, 9) or RELEASE >= (2, 61)


def pids_on(hostname, index):
    lines = (STATE / "gpus" / hostname / str(index)).read_text().splitlines()
    return [int(line.split()[0]) for line in lines[1:]]


def test_the_cluster(cluster):
    assert cluster["cluster"]["ray_version"] == VERSION
    assert cluster["cluster"]["resources"]["GPU"] == {"used": 6 + TRAIN_GPUS, "total": 16}
    assert cluster["cluster"]["resources"]["CPU"]["total"] == 16
    assert (STATE / "token").stat().st_mtime - 2 < cluster["cluster"]["start_time"] < time.time()
    # On a busy machine a snapshot does not wait for a slow scrape.
    assert {source["name"] for source in cluster["sources"] if not source["ok"]} <= {"metrics"}


def test_the_nodes(cluster):
    assert {
        node["hostname"]: (node["ip"], node["state"], node["head"]) for node in cluster["nodes"]
    } == {
        "head": ("127.0.0.10", "ALIVE", True),
        "gpu-a": ("127.0.0.11", "ALIVE", False),
        "gpu-b": ("127.0.0.12", "ALIVE", False),
        "gpu-c": ("127.0.0.13", "DEAD", False),
    }
    for hostname, gpus in [("head", 0), ("gpu-a", 8), ("gpu-b", 8)]:
        node = one(cluster["nodes"], hostname=hostname)
        assert [each["index"] for each in node["gpus"]] == list(range(gpus))
        assert 0 <= node["age_s"] < 30
        assert 0 <= node["cpu_percent"] <= 100
        assert 100 * MIB < node["mem_used_bytes"] < node["mem_total_bytes"]
    assert not {"CPU", "GPU"} & set(one(cluster["nodes"], hostname="head")["resources"])


def test_the_dead_node_has_no_readings_and_its_gpus_are_lost(cluster):
    node = one(cluster["nodes"], hostname="gpu-c")
    assert (node["cpu_percent"], node["mem_used_bytes"], node["gpus"]) == (None, None, [])
    assert node["resources"]["GPU"]["total"] == 8


@pytest.mark.parametrize("rank", range(4))
def test_a_policy_workers_gpu(cluster, actors, rank):
    card, util = gpu(cluster, "gpu-a", rank), POLICY_UTIL[rank]
    assert (card["name"], card["util_percent"]) == ("NVIDIA H100 80GB HBM3", util)
    assert card["mem_used_bytes"] == (79900 if rank == 0 else 61000) * MIB
    assert card["mem_total_bytes"] == 81559 * MIB
    for field, truth in [("power_watts", 6 * util + 70), ("temperature_c", 40 + util // 3)]:
        assert card[field] == truth or (card[field] is None and not MUST_KNOW_POWER)
    actor = one(actors, name=f"policy-{rank}")
    (owner,) = card["owners"]
    assert (owner["actor_id"], owner["name"], owner["share"]) == (actor["id"], actor["name"], 1)
    assert owner["class_name"] == "PolicyWorker"
    assert owner["job_id"] == one(cluster["jobs"], submission_id="rl")["id"]
    assert [actor["pid"]] == pids_on("gpu-a", rank)
    assert (actor["gpus"], actor["gpu_mem_bytes"]) == ([f"gpu-a:{rank}"], card["mem_used_bytes"])
    assert (actor["state"], actor["restarts"], actor["method"]) == ("ALIVE", 0, "run")
    assert 0 <= actor["cpu_percent"] < 100
    assert 10 * MIB < actor["mem_bytes"] < 2000 * MIB


def test_a_strangers_memory_on_a_gpu_that_ray_counts_as_free(cluster):
    card = gpu(cluster, "gpu-a", 6)
    assert (card["mem_used_bytes"], card["allocation"], card["owners"]) == (52000 * MIB, "free", [])
    pids = [process["pid"] for process in card["processes"] or ()]
    assert pids == [4000001] or (pids == [] and RELEASE < (2, 61))  # older Ray may not list it


def test_unsupported_readings_are_unknown(cluster):
    card = gpu(cluster, "gpu-a", 7)
    assert (card["util_percent"], card["power_watts"], card["temperature_c"]) == (None,) * 3
    assert (card["mem_used_bytes"], card["mem_total_bytes"]) == (0, 81559 * MIB)


def test_two_actors_share_a_gpu(cluster):
    card = gpu(cluster, "gpu-b", 0)
    assert (card["util_percent"], card["mem_used_bytes"]) == (64, 60000 * MIB)
    assert [(each["class_name"], each["share"]) for each in card["owners"]] == [
        ("RolloutEngine", 0.5)
    ] * 2
    assert sorted(each["pid"] for each in card["owners"]) == sorted(pids_on("gpu-b", 0))


def test_an_allocated_gpu_that_is_idle(cluster):
    card = gpu(cluster, "gpu-b", 1)
    assert (card["util_percent"], card["allocation"]) == (0, "owned")
    assert [(each["class_name"], each["name"]) for each in card["owners"]] == [
        ("RewardModel", "報酬モデル")
    ]


def test_the_other_gpus_are_free(cluster):
    free = [
        (node["hostname"], card["index"])
        for node in cluster["nodes"]
        for card in node["gpus"]
        if card["allocation"] == "free" and not card["owners"]
    ]
    expected = [("gpu-a", index) for index in range(4, 8)]
    assert sorted(free) == expected + [("gpu-b", index) for index in range(2 + TRAIN_GPUS, 8)]


def test_the_jobs(cluster):
    statuses = {job["submission_id"]: job["status"] for job in cluster["jobs"]}
    expected = {"crash": "FAILED", "rl": "RUNNING", "queued": "PENDING"}
    assert statuses == {**expected, **({"train": "RUNNING"} if HAS_TRAIN else {})}
    rl = one(cluster["jobs"], submission_id="rl")
    assert (rl["entrypoint"], rl["gpus_held"]) == ("python workload.py rl", 6)
    assert rl["gpu_util_percent"] == pytest.approx((sum(POLICY_UTIL) + 64 + 0) / 6, abs=0.5)
    assert rl["driver_pid"] > 0
    crash = one(cluster["jobs"], submission_id="crash")
    assert crash["error"] == "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB"
    assert crash["start_time"] < crash["end_time"] < time.time()
    assert one(cluster["jobs"], submission_id="queued")["id"] is None


def test_the_actors(cluster, actors):
    assert one(actors, name="flaky")["restarts"] == 2
    loader = one(actors, class_name="BrokenLoader")
    assert loader["state"] == "DEAD"
    assert loader["death_cause"] == "FileNotFoundError: shard-0042.parquet is missing"
    too_big = [actor for actor in actors if actor["class_name"] == "TooBig"]
    assert len(too_big) == 120
    assert {
        (each["state"], each["node_id"], each["pid"], each["mem_bytes"]) for each in too_big
    } == {("PENDING_CREATION", None, None, None)}
    assert cluster["actor_counts"]["PENDING_CREATION"] == 121  # and the supervisor of `queued`
    assert sum(cluster["actor_counts"].values()) == len(actors)
    for node in cluster["nodes"]:
        residents = [
            each for each in actors if (each["node_id"], each["state"]) == (node["id"], "ALIVE")
        ]
        assert (node["actor_count"] or 0) == len(residents)


def test_the_placement_groups(cluster):
    policy = one(cluster["placement_groups"], name="policy")
    gpu_a = one(cluster["nodes"], hostname="gpu-a")["id"]
    assert (policy["state"], policy["job"]) == ("CREATED", "rl")
    assert [bundle["node_id"] for bundle in policy["bundles"]] == [gpu_a] * 4
    waiting = one(cluster["placement_groups"], name="eval")
    assert waiting["state"] == "PENDING"
    assert (
        waiting["bundles"] == [{"resources": {"GPU": 8}, "node_id": None, "label_selector": {}}] * 2
    )


@needs_train
def test_the_train_runs_gpus(cluster):
    for index in (2, 3):
        card = gpu(cluster, "gpu-b", index)
        assert card["util_percent"] == 88
        assert [(each["class_name"], each["job"]) for each in card["owners"]] == [
            ("RayTrainWorker", "train")
        ]


@needs_train
def test_rank_0_waits_for_rank_1_about_60_percent_of_the_time():
    run = one(snapshot("--view", "train", "--window", "35")["train_runs"], name="sft")
    fast, slow = one(run["ranks"], rank=0), one(run["ranks"], rank=1)
    assert 45 < fast["blocked_percent"] < 75
    assert slow["blocked_percent"] < 20
    if RELEASE >= (2, 61) or fast["sync_s"] is not None:  # 2.54 has no such series
        assert fast["blocked_s"] >= fast["sync_s"] > slow["sync_s"]
    assert sorted(fast["gpus"] + slow["gpus"]) == ["gpu-b:2", "gpu-b:3"]


def test_no_secret_is_printed(cluster, actors):
    text = json.dumps([cluster, actors])
    assert "runtime_env" not in text
    assert os.environ.get("RAY_AUTH_TOKEN", "lab-token") not in text
