"""Every scenario of the demo, through the real client, on an injected clock."""

import pytest

from raytop import options
from raytop.connect import open_monitor
from raytop.demo import SCENARIOS, Demo
from raytop.demo.scenarios import Scenario, Stage
from raytop.findings import KINDS, check_status
from tests.support import FakeClock

# What the one warning must say, beside being of the scenario's kind.
EVIDENCE = {
    "node_dead": "missed heartbeats, 8 GPUs and 8 actors lost",
    "job_failed": "CUDA out of memory",
    "actor_died": "FileNotFoundError",
    "actor_oom": "out of memory",
    "actor_restarted": "main/sandbox restarted twice",
    "cannot_fit": "120 main/TooBig actors each want 16 GPU, 1 CPU; no node has over 8 GPU",
    "cannot_fit_job": "job pretrain wants 32 GPU; no node has over 8 GPU; Ray gives up in 1",
    "cannot_fit_group": "eval wants 16 GPU; no node has over 8 GPU",
    "waiting": "waits for 2 x 8 GPU, held by main",
    "gpu_unaccounted": ":6 holds 51G, but Ray thinks it is free (pid 4000001)",
    "gpu_idle": "job main has left its 8 GPUs idle for 11m",
    "gpu_outlier": "while the rest of main/PolicyWorker is at 9",
    "slow_rank": "sft rank 1",
    "hang_suspected": "job main may hang: 8 GPUs near 100% at a flat 12",
    "job_stalled": "distill has made no step for 14m; rank 2",
    "job_restarting": "main has restarted 3 times and not passed step 80",
    "job_slowed": "a step takes 48",
    "task_failing": "illegal memory access",
    "input_starved": "MapBatches(decode)",
    "serve_unhealthy": "FileNotFoundError",
    "serve_failing": "fails 100% of its requests (40 of the last 40): RuntimeError: CUDA error",
    "memory_rising": "rises by 60G a minute: Ray will kill a worker in about 2m",
    "serve_overloaded": "chat/Qwen is overloaded: a request waits 31s",
    "gpu_memory_high": "and rising",
    "gpu_memory_above_peers": "memory is 98% full; its peers are at 49%",
    "memory_high": "memory is 94% full",
    "disk_full": "is 97% full",
    "object_store_full": "object store is 96% full",
    "source_stale": "cannot read jobs",
    "source_stale_node": "has sent no readings for 2m",
}
HEALTHY = [name for name, each in SCENARIOS.items() if not each.finding and name != "default"]
FAULTY = [name for name, each in SCENARIOS.items() if each.finding]


def watch(name, nodes=3):
    """The snapshots of a whole scenario. Long ones are sampled less often, to keep this quick."""
    watch_s = int(SCENARIOS[name].watch_s)
    step_s = 5 if watch_s <= 120 else 10 if watch_s <= 300 else 30
    clock = FakeClock(1798189470.0)
    with Demo(nodes, name, now=clock.wall) as demo:
        flags = ["--master", demo.url, "-i", str(step_s), "--timeout", "60"]
        monitor = open_monitor(options.parse(flags), clock)
        try:
            clusters = [monitor.snapshot()]
            for _ in range(watch_s // step_s):
                clock.advance(step_s)
                clusters.append(monitor.snapshot())
        finally:
            monitor.close()
    return clusters


def alarms(cluster):
    return [finding for finding in cluster.findings if finding.severity != "info"]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_cluster_never_gets_a_warning(name):
    for cluster in watch(name):
        assert any(node.fresh and node.gpus for node in cluster.nodes)
        assert alarms(cluster) == []
        assert check_status(cluster) == 0


@pytest.mark.parametrize("name", FAULTY)
def test_one_fault_makes_one_warning(name):
    clusters = watch(name)
    kind = SCENARIOS[name].finding
    assert {finding.kind for cluster in clusters for finding in alarms(cluster)} == {kind}
    (finding,) = alarms(clusters[-1])
    assert EVIDENCE.get(name, "") in finding.message
    assert name != "memory_rising" or "; policy-2 (pid " in finding.message
    assert check_status(clusters[-1]) != 0


def test_each_of_rays_kinds_has_a_scenario():
    of_hosts = {"rdma_link_down", "rdma_errors", "gpu_throttled", "gpu_error", "host_unreachable"}
    of_slurm = {"slurm_job_ended", "slurm_time_short"}
    assert {SCENARIOS[name].finding for name in FAULTY} >= set(KINDS) - of_hosts - of_slurm


@pytest.mark.parametrize(("share", "is_read"), [(0.59, False), (0.61, True)])
def test_workers_memory_is_read_only_on_a_node_that_is_filling(monkeypatch, share, is_read):
    def build(world, count):
        Stage(world, count, -7200).busy[0].mem_share = share

    monkeypatch.setitem(SCENARIOS, "filling", Scenario("", build))
    (cluster,) = watch("filling")
    assert sorted(len(node.workers) for node in cluster.nodes)[-1] == (8 if is_read else 0)
