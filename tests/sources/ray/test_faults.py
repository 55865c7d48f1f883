"""Whatever the cluster does, nothing crashes, nothing stale looks fresh, and raytop recovers."""

import random
import threading
from collections import Counter

import pytest

from raytop.demo import faults
from raytop.model import ALIVE, DEAD, INFO
from raytop.polling.poller import OnDemand
from tests.support import wait_for
from tests.support.watching import watching

ROUTES = {
    "/api/version": "version",
    "/nodes": "nodes",
    "/api/v0/nodes": "node list",
    "/api/jobs/": "jobs",
    "/api/v0/actors": "actors",
    "/api/v0/placement_groups": "placement groups",
    "/api/v0/tasks": "tasks",
    "/api/cluster_status": "demands",
    "/logical/actors": "actor stats",
    "/metrics": "metrics",
}
SLOW = {
    "hang": faults.hang,
    "drip": faults.drip,
    "drip_headers": faults.drip_headers,
    "stall_half_way": faults.stall_half_way,
}
BROKEN = {
    "hang_up": (faults.hang_up, "closed"),
    "stop_half_way": (faults.stop_half_way, "closed before the reply was whole"),
    "html": (faults.html, "login page"),
    "endless": (faults.endless, "over the limit"),
    "gzip_bomb": (faults.gzip_bomb, "over the limit"),
    "deep_nesting": (faults.deep_nesting, "cannot read"),
    "429": (faults.status(429), "throttling"),
    "500": (faults.status(500, "\x1b[2Jit broke"), "HTTP 500: it broke"),
}
ODD_VALUES = [
    None, True, -1, 0, 1.5, 10**40, 10**400, 1e19, 1e-320, float("nan"), float("inf"), "", "7",
    "NaN", "\x1b[2J\n\u202e\ud800", "=1+1", "f" * 56, [], [None], [[]], [{}], {}, {"a": None},
]  # fmt: skip


def by_name(cluster):
    return {node.hostname: node for node in cluster.nodes}


def sources(cluster):
    return {source.name: source for source in cluster.sources}


def warnings(cluster):
    return {(each.kind, each.subject) for each in cluster.findings if each.severity != INFO}


def whole(watch, on_demand=None):
    """The first snapshot in which every source answers. A busy machine may need several tries."""

    def attempt():
        cluster = watch.after(35, on_demand)
        return all(source.ok for source in cluster.sources) and cluster

    return wait_for(attempt, "every source to answer")


def assert_kept_but_stale(before, after):
    assert [node.id for node in after.nodes] == [node.id for node in before.nodes]
    assert len(after.jobs) == len(before.jobs) and after.actor_counts == before.actor_counts
    assert not any(node.fresh for node in after.nodes)
    assert all(node.age_s >= 60 for node in after.nodes)
    assert not sources(after)["nodes"].ok and sources(after)["nodes"].age_s >= 60


@pytest.mark.parametrize("name", sorted(SLOW))
def test_no_request_outlives_its_deadline(name):
    with watching("--timeout", "0.5", nodes=2) as watch:
        before = whole(watch)
        watch.demo.inject(SLOW[name])
        watch.after(60)
        watch.let_requests_end()
        after = watch.after(0)
        assert_kept_but_stale(before, after)
        assert "no whole answer in 0.5 s" in sources(after)["nodes"].error
        watch.demo.heal()
        assert all(node.fresh for node in whole(watch).nodes)


@pytest.mark.parametrize("name", sorted(BROKEN))
def test_a_broken_reply_is_named_and_the_old_data_ages(name):
    fault, said = BROKEN[name]
    with watching("--timeout", "120", nodes=1) as watch:
        before = watch.after(0)
        watch.demo.inject(faults.hang_up if "limit" in said else fault)  # floods take a while
        for route in ("/nodes", "/api/version", "/metrics"):
            watch.demo.inject(fault, route)
        after = watch.after(60)
        assert_kept_but_stale(before, after)
        assert said in sources(after)["nodes"].error
        # These read from many places, and each node or job has the age of its own part.
        many = {"metrics", "progress", "ranks"}
        assert {each.name for each in after.sources if each.ok and each.age_s < 60} <= many
        stepping = [job for job in after.jobs if job.progress and job.progress.unit == "step"]
        assert stepping and all(job.progress.data_age_s >= 60 for job in stepping)
        watch.demo.heal()
        watch.let_requests_end()
        assert all(node.fresh for node in watch.after(60).nodes)


@pytest.mark.parametrize("route", sorted(ROUTES))
def test_a_route_that_never_works_takes_no_other_along(route):
    with watching("--timeout", "120") as watch:
        on_demand = OnDemand(actor_ids=frozenset(watch.demo.world.workers))
        watch.demo.inject(faults.status(500), route)
        cluster = watch.after(0, on_demand)
        failing = {source.name for source in cluster.sources if not source.ok}
        if route == "/api/v0/tasks":
            failing.remove("progress")  # only that list tells where a job of tasks has its logs
        assert failing - {"actor times", "other actors", "failed tasks"} == {ROUTES[route]}
        assert len(cluster.nodes) == 4 and bool(cluster.jobs) == (route != "/api/jobs/")
        assert (cluster.actor_counts is None) == (route == "/api/v0/actors")
        assert all(node.fresh == (route != "/nodes") for node in cluster.nodes)


@pytest.mark.parametrize("status", [429, 500])
def test_a_storm_is_met_with_fewer_requests(status):
    with watching("--timeout", "120") as watch:
        watch.after(0)
        watch.demo.inject(faults.status(status))
        for _ in range(10):
            watch.after(2)
        watch.demo.requests.clear()
        watch.demo.log.clear()
        for _ in range(30):
            watch.after(2)
        assert 3 <= watch.demo.requests["/nodes"] <= 8
        asked = Counter(each.path for each in watch.demo.log if each.path != "/metrics")
        assert max(asked.values()) <= 10
        watch.demo.heal()
        assert sources(watch.after(16))["nodes"].ok


def test_replies_that_fail_at_random_raise_no_false_alarm():
    chance = random.Random(7)
    spoilers = [faults.status(429), faults.status(500), faults.stop_half_way, faults.hang_up]
    with watching(scenario="healthy") as watch:
        for _ in range(25):
            watch.demo.heal()
            for route in chance.sample(sorted(ROUTES), 4):
                watch.demo.inject(chance.choice(spoilers), route)
            assert {kind for kind, _ in warnings(watch.after(10))} <= {"source_stale"}


def ids(cluster):
    owners = (owner for node in cluster.nodes for gpu in node.gpus for owner in gpu.owners)
    records = (*cluster.nodes, *cluster.actors, *cluster.placement_groups, *cluster.train_runs)
    return {each.id for each in records} | {each.actor_id for each in owners if each.actor_id}


@pytest.mark.parametrize("downtime_s", [0, 120])
def test_a_restarted_head_is_a_new_cluster(downtime_s):
    with watching() as watch:
        watch.after(0)
        old = watch.after(2)
        if downtime_s:
            watch.demo.inject(faults.hang_up)
            assert_kept_but_stale(old, watch.after(downtime_s))
            watch.demo.heal()
        watch.demo.restart_head()
        new = watch.after(2)
        assert new.session != old.session
        assert not ids(new) & ids(old)
        assert len(watch.monitor.history.frames) == 1
        settled = watch.after(16)
        assert len(ids(settled)) == len(ids(old)) and not ids(settled) & ids(old)
        assert all(source.ok for source in settled.sources)


def test_when_one_route_answers_again_all_are_asked(monkeypatch):
    monkeypatch.setattr("raytop.polling.schedule.random.uniform", lambda _least, most: most)
    with watching() as watch:
        old = watch.after(0)
        watch.demo.inject(faults.hang_up, "/nodes")
        for _ in range(6):
            watch.after(16)
        watch.demo.inject(faults.hang_up, "/api/jobs/")
        watch.after(2)
        watch.demo.heal()
        watch.demo.restart_head()
        assert watch.after(2).session != old.session


def test_a_restarted_head_never_lends_the_old_clusters_jobs_to_the_new():
    with watching("--timeout", "60") as watch:
        old = watch.after(0)
        watch.demo.restart_head()
        noticed = threading.Event()

        def fail_late(reply, wire):
            noticed.wait(60)
            return faults.status(500)(reply, wire)

        watch.demo.inject(fail_late, "/api/")
        watch.clock.advance(2)
        wait_for(lambda: watch.monitor.snapshot(timeout_s=0.05).session != old.session, "the news")
        watch.monitor.finish(OnDemand(), timeout_s=0)
        noticed.set()
        new = watch.after(0)
        assert not new.jobs and not ids(new) & ids(old)


def test_nodes_join_die_and_return():
    with watching(scenario="healthy") as watch:
        watch.after(0)
        watch.demo.add_node("gpu-04")
        joined = by_name(watch.after(5))["gpu-04"]
        assert joined.fresh and len(joined.gpus) == 8
        assert by_name(watch.after(5))["gpu-04"].source == "metrics"

        watch.demo.kill_node("gpu-01")
        for seconds in (5, 700):  # by the second, Ray has forgotten its name
            cluster = watch.after(seconds)
            dead = by_name(cluster)["gpu-01"]
            assert (dead.state, dead.gpus, dead.cpu_percent) == (DEAD, (), None)
            assert ("node_dead", "gpu-01") in warnings(cluster)
            assert not {"actor_died", "source_stale"} & {kind for kind, _ in warnings(cluster)}
            assert cluster.resources["GPU"] == (8, 24)

        watch.demo.return_node("gpu-01")
        watch.after(5)
        cluster = watch.after(5)
        (back,) = [n for n in cluster.nodes if n.hostname == "gpu-01" and n.state == ALIVE]
        assert back.id != dead.id and back.fresh and back.source == "metrics"
        assert not any(gpu.owners for gpu in back.gpus)
        assert cluster.resources["GPU"] == (8, 32)


@pytest.mark.parametrize("whose", ["clock", "head_clock"])
@pytest.mark.parametrize("step_s", [-86400, -90, 90, 86400])
def test_a_stepped_clock_makes_nothing_stale_and_nothing_fresh(whose, step_s):
    with watching(scenario="healthy") as watch:
        watch.after(0)
        getattr(watch, whose).step_s = step_s
        for _ in range(3):
            before = watch.after(5)
            assert all(0 <= node.age_s <= 10 for node in before.nodes)
            assert not warnings(before)
        watch.demo.inject(faults.hang_up)
        getattr(watch, whose).step_s = 0
        assert_kept_but_stale(before, watch.after(60))


def test_a_frozen_node_stays_stale_when_the_clocks_step_back():
    with watching(scenario="source_stale_node") as watch:
        for seconds in (0, 35, 60):
            watch.after(seconds)
        watch.clock.step_s = watch.head_clock.step_s = -60
        nodes = by_name(watch.after(5))
        assert not nodes["gpu-01"].fresh and nodes["gpu-02"].fresh


def spoiled(value, seed, share):
    """About `share` of its fields go missing or get an odd value."""

    def spoil(value, chance):
        if isinstance(value, list):
            return [spoil(each, chance) if chance.random() > share / 4 else None for each in value]
        if not isinstance(value, dict):
            return value
        kept = {}
        for key, each in value.items():
            if chance.random() >= share:
                kept[key] = spoil(each, chance)
            elif chance.random() > 0.15:
                kept[key] = chance.choice(ODD_VALUES)
        return kept

    return spoil(value, random.Random(seed))


@pytest.mark.parametrize("share", [0.03, 0.1, 0.3])
def test_any_field_may_be_missing_null_or_of_another_type(share):
    with watching("--scrape", "never", "--timeout", "120", nodes=6) as watch:
        on_demand = OnDemand(actor_ids=frozenset(watch.demo.world.workers), train=True)
        gpu_counts = set()
        for seed in range(int(100 * share), int(100 * share) + 4):
            watch.demo.inject(faults.rewrite(lambda reply, n=seed: spoiled(reply, n, share)))
            gpu_counts.add(sum(len(node.gpus) for node in watch.after(35, on_demand).nodes))
            watch.show_everything(seed)
        watch.demo.heal()
        healed = [watch.after(35, on_demand) for _ in range(2)][-1]
        assert [source for source in healed.sources if not source.ok] == []
        assert sum(node.fresh for node in healed.nodes) == 5
        whole_count = sum(len(node.gpus) for node in healed.nodes)
        assert gpu_counts != {whole_count}, "the spoiled replies never reached the snapshot"


def change_first_gpu_node(change):
    def rewrite(reply):
        summary = reply["data"]["summary"]
        summary[1] = change(summary[1])
        return reply

    return faults.rewrite(rewrite)


def test_one_spoiled_node_changes_no_others_readings():
    with watching("--scrape", "never", "-i", "0.1") as watch:
        others = [node for node in watch.after(0).nodes if node.hostname != "gpu-01"]
        for seed in range(20):
            change = change_first_gpu_node(lambda node, n=seed: spoiled(node, n, 0.25))
            watch.demo.inject(change, "/nodes")
            nodes = {node.id: node for node in watch.after(0.1).nodes}
            for node in others:
                assert [gpu[:10] for gpu in nodes[node.id].gpus] == [g[:10] for g in node.gpus]
                assert nodes[node.id].fresh and nodes[node.id].cpu_percent == node.cpu_percent


@pytest.mark.parametrize("odd", [None, "n/a", [], {}, False, -1, float("nan")], ids=repr)
def test_an_unreadable_reading_is_unknown_and_not_zero(odd):
    def change(node):
        readings = ("utilizationGpu", "memoryUsed", "powerMw", "temperatureC")
        gpus = [dict(gpu, **dict.fromkeys(readings, odd)) for gpu in node["gpus"]]
        return dict(node, gpus=gpus, cpu=odd, mem=odd, networkSpeed=odd)

    with watching("--scrape", "never") as watch:
        watch.demo.inject(change_first_gpu_node(change), "/nodes")
        node = by_name(watch.after(0))["gpu-01"]
    assert (node.cpu_percent, node.mem_used_bytes, node.net_rx_bytes_per_s) == (None,) * 3
    readings = {
        (g.util_percent, g.mem_used_bytes, g.power_watts, g.temperature_c) for g in node.gpus
    }
    assert readings == {(None,) * 4}
