import pytest

from raytop.model import Cause, Demand, Usage
from tests.support.findings import START, Watch, actor, cluster, gpu, job, node, once, said

HEARTBEATS = "health check failed due to missing too many heartbeats"
DEAD = node("c", state="DEAD", end_time=START - 100, state_message=HEARTBEATS)


def died(name, kind="crashed", cause="ValueError: bad", ago=100, **fields):
    end_time = None if ago is None else START - ago
    return actor(
        name, state="DEAD", death_kind=kind, death_cause=cause, end_time=end_time, **fields
    )


def test_a_dead_node_takes_its_actors_and_names_their_jobs():
    actors = [died("x", "node_died", on="c"), died("y", on="c", job="sft")]
    actors.append(died("earlier", "ended", on="c", job="old", ago=3000))
    (finding,) = once(cluster(node("a"), DEAD, actors=actors))
    assert finding[:3] == ("node_dead", "critical", "c")
    assert finding.message == "c is dead: missed heartbeats, 8 GPUs and 2 actors lost"
    assert (finding.since, finding.jobs, finding.node_id) == (START - 100, ("rl", "sft"), "id-c")


def test_a_scale_down_and_an_old_death_are_not_news():
    victim = [died("x", "node_died", on="c")]
    assert once(cluster(DEAD._replace(expected_death=True), actors=victim)) == ()
    assert once(cluster(DEAD, actors=victim), since_s=99) == ()
    assert len(once(cluster(DEAD, actors=victim), since_s=100)) == 1


def test_sigterm_counts_only_under_a_running_job():
    ended = DEAD._replace(
        expected_death=True, state_message="Expected termination: received SIGTERM"
    )
    victim = [died("x", "node_died", on="c")]
    assert said(once(cluster(ended, actors=victim))) == [
        ("critical", "c is dead: it was sent SIGTERM, 8 GPUs and 1 actor lost")
    ]
    assert once(cluster(ended)) == ()
    done = job("rl", "SUCCEEDED", end_time=START - 200)
    assert once(cluster(ended, actors=victim, jobs=[done])) == ()


def test_a_death_without_a_date_counts_from_first_sight():
    watch, undated = Watch(since_s=60), cluster(DEAD._replace(end_time=None))
    assert watch.see(undated)[0].since is None
    assert watch.see(undated, 50)[0].since == START
    assert watch.see(undated) == watch.see(undated, 100) == ()


def test_a_restart_that_a_nodes_death_caused_goes_under_the_node():
    watch = Watch()
    watch.see(cluster(node("a"), node("c"), actors=[actor("x", on="c", restarts=0)]))
    moved = actor("x", restarts=1, restart_time=START + 5)
    (finding,) = watch.see(cluster(node("a"), DEAD, actors=[moved]), 30)
    assert (finding.kind, finding.jobs) == ("node_dead", ("rl",))
    again = watch.see(cluster(node("a"), DEAD, actors=[moved._replace(restarts=2)]))
    assert [each.kind for each in again] == ["node_dead", "actor_restarted"]


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"error": "RuntimeError: CUDA out of memory"}, "RuntimeError: CUDA out of memory"),
        ({"error": "killed", "error_kind": "host_memory"}, "out of memory (killed)"),
        (
            {
                "error": "KeyError: 1",
                "cause": Cause("KeyError: 1", rank=2, gpu="b:3", frame="f (a.py:1)", followers=3),
            },
            "KeyError: 1 [rank 2 on b:3, in f (a.py:1), 3 ranks failed because of it]",
        ),
        ({"exit_code": 3}, "exit code 3"),
        ({"error": "E" * 50 + ". " + "More. " * 3 + "x" * 200}, "E" * 50 + ". More. More. More"),
        ({}, "Ray gives no cause"),
    ],
)
def test_a_failed_job_gives_its_root_cause(fields, cause):
    failed = cluster(jobs=[job("j", "FAILED", end_time=START - 10, **fields)])
    assert said(once(failed)) == [("warning", f"job j failed: {cause}")]
    assert once(failed, since_s=5) == ()


def test_the_actor_that_brought_a_job_down_is_told_under_the_job():
    failed = job("rl", "FAILED", end_time=START - 95, error="ActorDiedError")
    actors = [died("x"), died("big", "out_of_memory", None)]
    actors.append(died("boss", class_name="JobSupervisor", ago=3000))
    assert said(once(cluster(jobs=[failed], actors=actors))) == [
        ("warning", "job rl failed: actor big died: out of memory; ActorDiedError")
    ]


def test_equal_deaths_are_one_line_and_another_error_is_another():
    actors = [died(f"w{n}", cause=f"OSError: shard {n}", ago=100 - n) for n in range(50)]
    findings = once(cluster(actors=[*actors, died("odd", cause="KeyError: 'k'")]))
    assert [(each.subject, each.message, each.actor_id) for each in findings] == [
        ("odd", "actor rl/odd died: KeyError: 'k'", "odd-id"),
        ("Worker", "50 rl/Worker actors died: OSError: shard 0", "w0-id"),
    ]


def test_the_ends_of_a_healthy_or_stopped_job_are_no_failures():
    stopped = job("rl", "STOPPED", end_time=START - 100)
    assert once(cluster(actors=[died("x", "ended"), died("y", None), died("z", ago=4000)])) == ()
    assert once(cluster(jobs=[stopped], actors=[died("x"), died("y", ago=None)])) == ()
    assert len(once(cluster(jobs=[stopped], actors=[died("x", ago=500)]))) == 1


def test_restarts():
    flaky = actor("flaky", restarts=2, restart_time=START - 50)
    assert said(once(cluster(actors=[flaky]))) == [("warning", "actor rl/flaky restarted twice")]
    assert once(cluster(actors=[flaky]), since_s=40) == ()
    starved = actor(
        "x", restarts=1, restart_time=START, death_kind="out_of_memory", death_cause="k"
    )
    assert said(once(cluster(actors=[flaky, starved]))) == [
        ("warning", "2 rl/Worker actors restarted 3 times in all: out of memory (k)")
    ]


FULL = node("a", [gpu(n, job="big") for n in range(8)])
EMPTY = node("b")


def wanting(*demands, nodes=(FULL, EMPTY)):
    return cluster(*nodes, demands=demands, jobs=[job(), job("big"), job("q", "PENDING")])


def group(bundles, strategy=None, ago=100):
    return Demand("placement_group", "g", tuple(bundles), 1, "rl", strategy, False, START - ago)


@pytest.mark.parametrize(
    "demand, message",
    [
        (
            Demand("job", "q", ({"GPU": 12},), job="q", start_time=START - 480),
            "job q wants 12 GPU; no node has over 8 GPU; Ray gives up in 7m",
        ),
        (
            Demand("job", "q", ({"GPU": 12},), job="q", start_time=START - 1000),
            "job q wants 12 GPU; no node has over 8 GPU",
        ),
        (
            Demand("actor", "A", ({"GPU": 1, "tpu": 1},), 120, "rl"),
            "120 rl/A actors each want 1 GPU, 1 tpu; no node has any tpu",
        ),
        (group([{"GPU": 5}] * 2, "STRICT_PACK"), "group rl/g wants 10 GPU; no node has over 8 GPU"),
        (
            group([{"GPU": 1}] * 3, "STRICT_SPREAD"),
            "group rl/g wants 3 x 1 GPU; only 2 nodes can hold one",
        ),
        (group([{"GPU": 5}] * 3, "PACK"), "group rl/g wants 3 x 5 GPU; only 2 fit"),
        (
            group([{"GPU": 8}, {"GPU": 7}, {"GPU": 6}]),
            "group rl/g wants 21 GPU in 3 bundles; the cluster has 16 GPU",
        ),
    ],
)
def test_what_cannot_fit(demand, message):
    (finding,) = once(wanting(demand))
    assert (finding.kind, finding.severity, finding.message) == ("cannot_fit", "warning", message)
    assert finding.jobs == (demand.job,)


def test_fitting_is_judged_node_by_node_and_among_the_living():
    small, wide = {"GPU": Usage(0, 8), "CPU": Usage(0, 4)}, {"CPU": Usage(0, 64)}
    nodes = (node("a", resources=small), node("b", resources=wide), DEAD._replace(end_time=0))
    (finding,) = once(wanting(Demand("task", "f", ({"GPU": 1, "CPU": 8},)), nodes=nodes))
    assert finding.message == "task f wants 1 GPU, 8 CPU; no node has them all"


@pytest.mark.parametrize(
    "wanted",
    [
        {"GPU_group_0_d39a0b1c2d3e": 1},
        {"GPUGroup0D39A0B1C2D3E": 1},
        {"bundle": 0.001},
        {"node:__internal_implicit_resource_app": 0.5},
        {"GPU": 0},
    ],
)
def test_a_name_that_no_node_lists_as_its_own_proves_nothing(wanted):
    assert once(wanting(Demand("actor", "A", (wanted,), job="rl"))) == ()


def test_nothing_is_too_big_while_a_nodes_size_is_unknown():
    demand = Demand("actor", "A", ({"GPU": 16},), job="rl")
    (finding,) = once(wanting(demand, nodes=(FULL, node("b", resources={}))))
    assert (finding.kind, finding.severity) == ("waiting", "info")


def test_waiting_names_the_holders_and_is_info_for_a_minute():
    message = "group rl/g waits for 2 x 8 GPU, held by big"
    for ago, severity in ((59, "info"), (60, "warning")):
        demand = group([{"GPU": 8}] * 2, "STRICT_SPREAD", ago)
        inside = Demand("actor", "A", ({"GPU": 8},), job="rl", in_group=True)
        assert said(once(wanting(demand, inside))) == [(severity, message)]


def test_an_undated_wait_is_timed_by_watching():
    watch, seen = Watch(), wanting(Demand("actor", "A", ({"GPU": 1},), 2, "rl"), nodes=(FULL,))
    assert said(watch.see(seen, 50)) == [("info", "2 rl/A actors wait for 1 GPU, held by big")]
    assert [(each.severity, each.since) for each in watch.see(seen)] == [("warning", START)]


def test_a_slow_start_and_a_queue_of_tasks_are_only_info():
    starting = Demand("job", "q", ({"GPU": 8},), job="q", start_time=START - 300)
    assert [each.severity for each in once(wanting(starting))] == ["info"]
    for owner, severity in (("big", "info"), (None, "info"), ("rl", "warning")):
        tasks = wanting(Demand("task", "f", ({"GPU": 1},), 500, owner), nodes=(FULL,))
        assert [each.severity for each in Watch().see(tasks, 120)] == [severity]


@pytest.mark.parametrize(
    "line, is_echo",
    [
        ("RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer", True),
        ("RuntimeError: NCCL error: Duplicate GPU detected", False),
    ],
)
def test_a_peers_complaint_is_not_passed_off_as_the_cause(line, is_echo):
    failed = job(status="FAILED", end_time=START - 5, error=line, cause=Cause(line, "collective"))
    (finding,) = once(cluster(jobs=[failed]))
    assert ("raytop found no cause; a peer says" in finding.message) == is_echo
    assert line in finding.message
