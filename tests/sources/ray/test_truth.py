"""What was true in the lab, from each version's recorded replies."""

import pytest

from raytop.model import FREE, MIB, Usage
from tests.support.staging import OLDEST, Stage, gpu, one

WITH_READINGS = ["ray-2.61.0", "ray-2.61.0-autoscaler-v2", "ray-2.49.2", OLDEST]


@pytest.fixture(scope="module", params=WITH_READINGS)
def stage(request):
    with Stage(request.param) as staged:
        yield staged


@pytest.fixture(scope="module", params=["always", "never"])
def cluster(stage, request):
    return stage.snapshot("--scrape", request.param)


def test_every_source_answers(cluster):
    assert [each for each in cluster.sources if not each.ok] == []


def test_nodes(cluster):
    states = {node.hostname: node.state for node in cluster.nodes}
    assert states == {"head": "ALIVE", "gpu-a": "ALIVE", "gpu-b": "ALIVE", "gpu-c": "DEAD"}
    assert one(cluster.nodes, head=True).hostname == "head"
    assert one(cluster.nodes, hostname="gpu-a").mem_total_bytes == 25273536512


def test_a_dead_node_has_no_readings(cluster):
    dead = one(cluster.nodes, state="DEAD")
    assert (dead.gpus, dead.cpu_percent, dead.mem_used_bytes, dead.age_s) == ((), None, None, None)
    assert dead.resources["GPU"] == Usage(None, 8)
    assert dead.end_time > dead.start_time


def test_placement_groups_do_not_add_to_the_totals(cluster):
    trains = any(job.label == "train" for job in cluster.jobs)
    assert cluster.resources["GPU"] == (8 if trains else 6, 16)
    assert cluster.resources["CPU"] == (4, 16)
    assert "accelerator_type:H100" in one(cluster.nodes, hostname="gpu-a").resources


def test_policy_workers_own_their_gpus(cluster):
    for index, util in enumerate([97, 96, 98, 31]):
        found = gpu(cluster, f"gpu-a:{index}")
        assert found.util_percent == util
        assert [(o.job, o.name, o.share) for o in found.owners] == [("rl", f"policy-{index}", 1)]
    first = gpu(cluster, "gpu-a:0")
    assert (first.mem_used_bytes, first.mem_total_bytes) == (79900 * MIB, 81559 * MIB)
    assert first.power_watts == (None if cluster.ray_version == "2.49.2" else 652)


def test_shared_and_idle_gpus(cluster):
    shared = gpu(cluster, "gpu-b:0").owners
    assert [(each.class_name, each.share) for each in shared] == [("RolloutEngine", 0.5)] * 2
    idle = gpu(cluster, "gpu-b:1")
    assert (idle.util_percent, idle.owners[0].name) == (0, "報酬モデル")


def test_a_squatted_gpu_is_free_to_ray(cluster):
    squatted = gpu(cluster, "gpu-a:6")
    assert (squatted.allocation, squatted.owners) == (FREE, ())
    assert squatted.mem_used_bytes == 52000 * MIB


def test_unsupported_is_unknown_and_not_0(cluster):
    found = gpu(cluster, "gpu-a:7")
    assert (found.util_percent, found.power_watts, found.temperature_c) == (None, None, None)
    assert found.mem_used_bytes == 0


def test_jobs(cluster):
    rl = one(cluster.jobs, submission_id="rl")
    assert (rl.status, rl.gpus_held, rl.gpu_util_percent) == ("RUNNING", 6, 64.3)
    assert rl.actor_counts == {"ALIVE": 9, "PENDING_CREATION": 120, "DEAD": 1}
    crash = one(cluster.jobs, submission_id="crash")
    assert crash.error == "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB"
    assert one(cluster.jobs, submission_id="queued").id is None


def test_actors(cluster):
    assert cluster.actor_counts["PENDING_CREATION"] == 121
    flaky = one(cluster.actors, name="flaky")
    assert flaky.restarts == 2
    assert flaky.restart_time > flaky.start_time
    broken = one(cluster.actors, class_name="BrokenLoader")
    assert broken.death_cause == "FileNotFoundError: shard-0042.parquet is missing"
    assert broken.death_kind == "crashed"
    assert broken.end_time > cluster.start_time
    supervisor = one(cluster.actors, name="_ray_internal_job_actor_crash")
    assert (supervisor.job, supervisor.death_kind) == ("crash", "ended")


def test_demands(cluster):
    assert [(d.kind, d.name, d.amount, d.bundles, d.strategy) for d in cluster.demands] == [
        ("job", "queued", 1, ({"GPU": 32},), None),
        ("actor", "TooBig", 120, ({"GPU": 16, "CPU": 1},), None),
        ("placement_group", "eval", 1, ({"GPU": 8},) * 2, "STRICT_SPREAD"),
    ]


def test_process_statistics_come_only_on_demand(stage, cluster):
    before = one(cluster.actors, name="policy-3")
    assert (before.cpu_percent, before.mem_bytes, before.method) == (None, None, None)
    after = one(stage.snapshot(actor_ids=frozenset([before.id])).actors, name="policy-3")
    assert (after.method, after.gpus, after.gpu_mem_bytes) == ("run", ("gpu-a:3",), 61000 * MIB)
    assert 50 * MIB < after.mem_bytes < 200 * MIB
    assert after.cpu_percent is not None


def test_gpus_that_ray_allocates_but_cannot_read():
    with Stage("ray-2.9.3-no-gpu-readings") as stage:
        cluster = stage.snapshot()
    unread = gpu(cluster, "gpu-a:3")
    assert (unread.util_percent, unread.mem_used_bytes, unread.mem_total_bytes) == (None,) * 3
    assert unread.owners[0].name == "policy-3"
    assert one(cluster.actors, name="policy-3").gpu_mem_bytes is None


def test_train_ranks():
    with Stage() as stage:
        run = one(stage.snapshot(train=True).train_runs, name="sft")
        assert stage.asked("/api/train") == []  # it would make the dashboard call ray.init()
    assert (run.job, run.state, run.active) == ("train", None, True)
    ranks = [(each.rank, each.gpus, round(each.blocked_s, 1)) for each in run.ranks]
    assert ranks == [(0, ("gpu-b:2",), 54.2), (1, ("gpu-b:3",), 0.2)]


def test_a_run_shows_without_metrics():
    with Stage() as stage:
        (run,) = stage.snapshot("--scrape", "never", train=True).train_runs
    assert (run.name, run.job) == (None, "train")
    assert sorted((each.gpus, each.blocked_s) for each in run.ranks) == [
        (("gpu-b:2",), None),
        (("gpu-b:3",), None),
    ]
