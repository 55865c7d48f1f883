"""Why a request waits, and who is really in its way."""

import pytest

from raytop.model import Bundle, Demand, PlacementGroup, Usage
from raytop.sources.ray.scheduling import cluster_status, join_demands
from tests.support.findings import START, Watch, actor, cluster, gpu, job, node, once, said

H100 = {"accelerator": "H100"}
JOBS = [job(), job("big"), job("small")]


def wants(*bundles, name="g", **fields):
    return Demand("placement_group", name, bundles, job="rl", start_time=START - 300, **fields)


def holds(label, *bundles):
    placed = tuple(Bundle(each, "id-a") for each in bundles)
    return PlacementGroup(f"{label}-group", job=label, state="CREATED", bundles=placed)


def full(name="a", gpus=8, cpus=0, **fields):
    return node(name, resources={"GPU": Usage(gpus, 8), "CPU": Usage(cpus, 64)}, **fields)


@pytest.mark.parametrize(
    ("condition", "matches"),
    [("H100", True), ("A100", False), ("!H100", False), ("!A100", True),
     ("in(A100, H100)", True), ("in(A100,L4)", False), ("!in(A100,H100)", False)],
)  # fmt: skip
def test_a_selector_that_no_node_meets_is_named(condition, matches):
    demand = wants({"GPU": 1}, label_selectors=({"accelerator": condition},))
    groups = [holds("big", {"GPU": 8})]
    (finding,) = once(cluster(full(labels=H100), demands=[demand], placement_groups=groups))
    unmatched = (
        f"group rl/g wants 1 GPU; no node matches its label selector accelerator={condition}"
    )
    assert finding.message == ("group rl/g waits for 1 GPU, held by big" if matches else unmatched)


def test_room_on_a_node_that_the_selector_rules_out_does_not_help():
    demand = Demand("actor", "A", ({"GPU": 1},), job="rl", label_selectors=(H100,))
    nodes = full(labels=H100), full("b", gpus=0, labels={})
    seen = cluster(*nodes, demands=[demand], placement_groups=[holds("big", {"GPU": 8})])
    assert said(Watch().see(seen, 60)) == [("warning", "actor rl/A waits for 1 GPU, held by big")]


def test_only_those_who_hold_what_is_short_are_named():
    actors = [actor("fat", "big", resources={"CPU": 64}), actor("thin", "small", resources={})]
    seen = cluster(
        full(gpus=1, cpus=64)._replace(gpus=(gpu(0, job="small"),)),
        jobs=JOBS,
        actors=actors,
        demands=[wants({"GPU": 1, "CPU": 4})],
    )
    assert said(once(seen)) == [("warning", "group rl/g waits for 1 GPU, 4 CPU, held by big")]


def test_nobody_is_named_while_there_is_room():
    seen = cluster(node("a", [gpu(0, job="big")]), jobs=JOBS, demands=[wants({"GPU": 1})])
    assert [each.message for each in once(seen)] == ["group rl/g waits for 1 GPU"]


@pytest.mark.parametrize(
    ("own", "util", "severity"),
    [({"GPU": 4}, 90, "info"), ({"GPU": 4}, 0, "warning"), ({"GPU": 8}, 90, "warning")],
)
def test_trials_queue_behind_their_own_job_but_an_idle_job_is_stuck(own, util, severity):
    seen = cluster(
        full(),
        jobs=[job(gpu_util_percent=util)],
        demands=[wants({"GPU": 4}, name=f"t{number}") for number in range(11)],
        placement_groups=[holds("rl", own)],
    )
    assert said(once(seen)) == [(severity, "11 groups of rl wait for 4 GPU, held by rl itself")]


def test_gpus_that_ray_did_not_register_are_named():
    gpus = [gpu(index, 0, 0, job=None, allocation="unmanaged") for index in range(8)]
    bare = node("b", gpus, resources={"CPU": Usage(0, 64)})
    (finding,) = once(cluster(bare, demands=[wants({"GPU": 1})]))
    assert finding.message.endswith("no node has any GPU; Ray did not register the 8 GPUs of b")


def test_nodes_that_are_launching_are_named():
    text = "Active:\n 1 head\nPending:\n h200, 2 launching\n 10.0.0.7: h200, setting-up\n"
    text += "Recent failures:\n a100: NodeTerminated (ip: 10.0.0.2), gone\n"
    launching = cluster_status({"data": {"clusterStatus": text}}).launching
    for ago, severity in ((10, "info"), (300, "warning")):
        demand = wants({"GPU": 16})._replace(start_time=START - ago)
        (finding,) = once(cluster(demands=[demand], launching_nodes=launching))
        assert finding.severity == severity
        assert finding.message.endswith("no node has over 8 GPU; 3 nodes launching (h200)")


@pytest.mark.parametrize(
    "wanted",
    [{"node:__internal_head__": 0.001}, {"CPU": 1, "node:__internal_implicit_resource_a:D": 1}],
)
def test_serves_internal_resources_are_no_finding(wanted):
    worker = node("a", resources={"CPU": Usage(0, 64), "node:10.0.0.2": Usage(None, 1)})
    seen = cluster(worker, demands=[Demand("actor", "Replica", (wanted,), job="rl")])
    assert Watch().see(seen, 120) == ()


def test_a_waiting_task_names_its_job():
    text = "Demands:\n {'CPU': 1.0, 'GPU': 16.0}: 3+ pending tasks/actors\n"
    status = cluster_status({"data": {"clusterStatus": text}})
    jobs = [job("rl"), job("sft")]
    asked = status._replace(askers=frozenset({((("CPU", 1.0), ("GPU", 16.0)), "sft-id")}))

    def said(jobs, status):
        demands = tuple(join_demands(jobs, (), {}, (), status))
        machine = node("a", resources={"CPU": Usage(0, 8), "GPU": Usage(0, 8)})
        (finding,) = once(cluster(machine, jobs=jobs, demands=demands))
        return finding.message.partition(" each want")[0]

    assert said(jobs, asked) == "3 tasks of sft"
    assert said(jobs[:1], status) == "3 tasks of rl"
    assert said(jobs, status) == "3 tasks"
