"""Replies of Ray that give plausible wrong numbers if they are taken at their word."""

import copy
import json
import time

import pytest

from raytop import export
from raytop.model import FREE, GIB, MIB, RESERVED
from raytop.polling.poller import OnDemand
from raytop.sources.ray.actors import listed_actor
from tests.support import FakeClock
from tests.support.replay import DASHBOARD
from tests.support.staging import ACTORS, OLDEST, SUMMARY, Stage, gpu, one


@pytest.fixture
def stage():
    with Stage() as staged:
        yield staged


def worker_with(node, pid):
    return next(each for each in node["raylet"]["coreWorkersStats"] if each["pid"] == pid)


def set_usage(stage, hostname, before, after):
    with stage.node(hostname) as node:
        node_id = node["raylet"]["nodeId"]
    with stage.editing(SUMMARY) as reply:
        lines = reply["data"]["nodeLogicalResources"]
        assert before in lines[node_id]
        lines[node_id] = lines[node_id].replace(before, after)


def test_the_pid_beats_a_slot_that_indexes_cuda_visible_devices(stage):
    with stage.node("gpu-a") as node:
        node["gpus"][5]["processesPids"] = node["gpus"][3].pop("processesPids")
    cluster = stage.snapshot()
    assert gpu(cluster, "gpu-a:5").owners[0].name == "policy-3"
    assert gpu(cluster, "gpu-a:3").owners == ()


def test_a_stray_context_or_a_childs_pid_does_not_move_an_owner(stage):
    with stage.node("gpu-a") as node:
        node["gpus"][0]["processesPids"].append({"pid": 988, "gpuMemoryUsage": 500})
        node["gpus"][1]["processesPids"][0]["pid"] = 31337
    cluster = stage.snapshot()
    assert [[o.name for o in gpu(cluster, f"gpu-a:{n}").owners] for n in (0, 1, 3)] == [
        ["policy-0"],
        ["policy-1"],
        ["policy-3"],
    ]


@pytest.mark.parametrize(("used", "expected"), [(4, FREE), (6, None), (8, RESERVED)])
def test_a_bundle_without_a_worker_leaves_the_rest_not_all_free(stage, used, expected):
    set_usage(stage, "gpu-a", "4.0/8.0 GPU", f"{used}.0/8.0 GPU")
    assert gpu(stage.snapshot(), "gpu-a:4").allocation == expected


def test_a_task_owns_a_gpu(stage):
    with stage.node("gpu-b") as node:
        worker = worker_with(node, 1078)
        worker["actorId"] = "f" * 32
    route = next(url for url in stage.replies if "/api/v0/tasks?" in url)[len(DASHBOARD) :]
    with stage.editing(route) as reply:
        task = reply["data"]["result"]["result"][0]
        task.update(
            worker_id=worker["workerId"],
            type="NORMAL_TASK",
            name="embed",
            node_id=node["raylet"]["nodeId"],
        )
    (owner,) = gpu(stage.snapshot(), "gpu-b:1").owners
    assert (owner.actor_id, owner.class_name, owner.name, owner.job) == (
        None,
        "task",
        "embed",
        "rl",
    )


def test_a_slot_of_an_actor_that_has_died_is_not_an_owner(stage):
    with stage.actor(name="policy-3") as row:
        row["state"] = "DEAD"
    assert gpu(stage.snapshot(), "gpu-a:3").owners == ()


def test_without_per_node_usage_nothing_is_called_free(stage):
    with stage.editing(SUMMARY) as reply:
        reply["data"]["nodeLogicalResources"] = {}
    cluster = stage.snapshot()
    assert gpu(cluster, "gpu-a:6").allocation is None
    assert cluster.resources["GPU"] == (8, 16)


def test_a_purged_node_keeps_the_name_that_we_knew(stage):
    clock = FakeClock()
    with stage.monitor(clock=clock) as monitor:
        monitor.snapshot()
        with stage.node("gpu-c") as node:
            raylet = {"nodeId": node["raylet"]["nodeId"], "state": "DEAD"}
            node.clear()
            node["raylet"] = raylet
        clock.advance(60)
        assert one(monitor.snapshot().nodes, state="DEAD").hostname == "gpu-c"
    newcomer = one(stage.snapshot().nodes, state="DEAD")
    assert (newcomer.hostname, newcomer.resources["GPU"].total) == ("127.0.0.13", 8)


def test_old_rays_cache_is_asked_again():
    class Cached(Stage):
        def answer(self, origin, target, headers):
            status, kind, text = super().answer(origin, target, headers)
            if target.startswith("/nodes?") and len(self.asked("/nodes?view")) == 1:
                reply = json.loads(text)
                for node in reply["data"]["summary"]:
                    node.update(now=node["now"] - 600, cpu=1.5)
                text = json.dumps(reply)
            return status, kind, text

    with Cached(OLDEST) as stage:
        node = one(stage.snapshot("--scrape", "never").nodes, hostname="gpu-a")
    assert node.cpu_percent == 26.7
    assert node.fresh


def test_a_node_that_stopped_reporting_is_not_fresh(stage):
    with stage.node("gpu-a") as node:
        node["now"] -= 600
    cluster = stage.snapshot("--scrape", "never")
    assert 600 < one(cluster.nodes, hostname="gpu-a").age_s < 660
    assert one(cluster.actors, name="policy-0").gpu_util_percent is None


def test_ages_are_judged_by_the_heads_clock(stage):
    with stage.monitor("--scrape", "never", clock=FakeClock(time.time() + 7200)) as monitor:
        assert one(monitor.snapshot().nodes, hostname="gpu-a").fresh


def test_a_list_that_ray_cut_says_so(stage):
    with stage.editing(ACTORS) as reply:
        reply["data"]["result"].update(total=25_000, num_after_truncation=10_000)
    cluster = stage.snapshot()
    assert "cut this list" in one(cluster.sources, name="actors").note
    assert one(cluster.actors, class_name="BrokenLoader").state == "DEAD"


def test_rare_states_are_asked_for_only_when_the_total_does_not_add_up(stage):
    stage.snapshot()
    assert stage.asked("RESTARTING") == []
    with stage.actor(name="flaky") as row:
        row["state"] = "RESTARTING"
    assert stage.snapshot().actor_counts["RESTARTING"] == 1


def test_no_process_statistics_is_unknown_with_a_reason(stage):
    with stage.editing("/logical/actors") as reply:
        for actor in reply["data"]["actors"].values():
            actor.update(processStats=None, gpus=[])
    for url, reply in stage.replies.items():
        if url.startswith(DASHBOARD + "/nodes/"):
            reply[2] = json.dumps({"data": {"detail": {"workers": []}}})
    flaky = one(stage.snapshot().actors, name="flaky")
    flaky = one(stage.snapshot(actor_ids=frozenset([flaky.id])).actors, name="flaky")
    assert (flaky.cpu_percent, flaky.mem_bytes, flaky.restarts) == (None, None, 2)
    assert "Windows" in flaky.note


def test_a_deaths_date_is_asked_for_once(stage):
    clock = FakeClock()
    with stage.monitor(clock=clock) as monitor:
        for _ in range(3):
            monitor.snapshot(OnDemand())
            clock.advance(31)
    assert len(stage.asked("/logical/actors")) == 1


def test_other_accelerators_and_mig_slices(stage):
    with stage.node("gpu-b") as node:
        slices = copy.deepcopy(node["gpus"][:2])
        for number, part in enumerate(slices):
            part.update(index=1000 + number, uuid=f"MIG-{number}", utilizationGpu=-1)
        node["gpus"] = slices
        node["tpus"] = [
            {
                "index": 0,
                "tpuType": "v6e",
                "dutyCycle": 80.0,
                "memoryUsed": GIB,
                "memoryTotal": 32 * GIB,
            }
        ]
        node["npus"] = [{"index": 0, "name": "910B", "utilizationAicore": 7, "memoryTotal": None}]
    cluster = stage.snapshot("--scrape", "never")
    found = one(cluster.nodes, hostname="gpu-b").gpus
    assert [(g.kind, g.label, g.util_percent, g.mem_used_bytes) for g in found] == [
        ("MIG", "1000", None, 60000 * MIB),
        ("MIG", "1001", None, 14000 * MIB),
        ("TPU", "TPU0", 80, GIB),
        ("NPU", "NPU0", 7, None),
    ]
    assert found[1].owners[0].name == "報酬モデル"


def test_no_runtime_env_reaches_the_output(stage):
    with stage.actor(name="flaky") as row:
        row["serialized_runtime_env"] = '{"env_vars": {"KEY": "hunter2-secret"}}'
    with stage.editing("/api/jobs/") as jobs:
        jobs[0]["runtime_env"] = {"env_vars": {"KEY": "hunter2-secret"}}
        jobs[0]["message"] = (
            'runtime_env setup failed: {"env_vars": {"KEY": "hunter2-secret"}}\nOSError: no pip'
        )
    printed = export.to_json(stage.snapshot())
    assert "OSError: no pip" in printed
    assert "hunter2" not in printed


DIED = "The actor is dead because "
CRASH = "Worker exit detail: Worker unexpectedly exits. (1) The process is killed by OOM killer"


@pytest.mark.parametrize(
    ("said", "kind", "cause"),
    [
        (f"{DIED}it was killed by `ray.kill`.", "ended", "it was killed by `ray.kill`"),
        (f"{DIED}its owner has died. Owner Id: 1 {CRASH}", "ended", "its owner has died"),
        (f"{DIED}its node has died. Node Id: 2", "node_died", "its node has died"),
        (f"{DIED}its worker process has died. {CRASH}", "crashed", "Worker unexpectedly exits"),
        ("The node is low on memory.\nTop 10 users", "out_of_memory", "The node is low on memory"),
    ],
)
def test_deaths_are_told_apart(said, kind, cause):
    context = {"actor_died_error_context": {"error_message": said}}
    row = {"actor_id": "ab", "state": "DEAD", "death_cause": context}
    actor = listed_actor(row)
    assert (actor.death_kind, actor.death_cause) == (kind, cause)


def error_of(stage, message):
    with stage.editing("/api/jobs/") as jobs:
        next(job for job in jobs if job["submission_id"] == "crash")["message"] = message
    return one(stage.snapshot("--scrape", "never").jobs, submission_id="crash").error


def test_a_jobs_error_is_its_exception_even_if_workers_print_after_it(stage):
    message = "Traceback:\n  x()\nValueError: bad shard\n(Worker pid=7) step 9\n"
    assert error_of(stage, message) == "ValueError: bad shard"


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ("RuntimeError: CUDA out of memory.", "RuntimeError: CUDA out of memory."),
        (
            "The actor 40 is unavailable: RpcError: refused",
            "The actor 40 is unavailable: RpcError: refused",
        ),
        ("Error count: 1", "ray.train.WorkerGroupError: Training failed due to worker errors:"),
    ],
)
def test_the_last_exception_of_a_train_job_is_only_a_heading(stage, said, expected):
    lines = [
        said + "\x1b[32m [repeated 7x across cluster]\x1b[0m",
        "[FailurePolicy] RAISE",
        "Error: Training failed due to worker errors:",
        "[Rank 0,1 Error Snippet]: [repeated 2x across cluster]",
        "ray.train.WorkerGroupError: Training failed due to worker errors:",
    ]
    message = "".join(f"\x1b[36m(TrainController pid=6418)\x1b[0m {line}\n" for line in lines)
    assert error_of(stage, message) == expected


@pytest.mark.parametrize(
    "hostname, severities", [("head", ["warning"]), ("gpu-a", ["info"]), (None, [])]
)
def test_an_agent_that_could_not_bind_its_port_is_a_finding(hostname, severities):
    with Stage() as stage:
        if hostname:
            with stage.node(hostname) as node:
                node["raylet"]["dashboardAgentListenPort"] = -1
        findings = stage.snapshot("--scrape", "never").findings
    assert [each.severity for each in findings if each.kind == "agent_port_taken"] == severities
