"""Ray Data and spilling, from the series to the findings."""

import time

import pytest

from tests.support import FakeClock
from tests.support.libraries import GPU_A, HEAD, LibraryStage, found
from tests.support.staging import one

NAMES = (
    "output_rows operator_queued_blocks num_tasks_running num_alive_actors gpu_usage_cores "
    "block_generation_time"
)
AGE_S = 100


@pytest.fixture
def stage():
    with LibraryStage() as staged:
        staged.add_actor("_StatsActor")
        staged.started = int(time.time()) - AGE_S
        yield staged


def export(stage, operators, consumer=None, state=1):
    """Each operator has the values of NAMES. A consumer has its blocked and its own seconds."""
    own = {"dataset": "dataset_7_0"}
    about = {**own, "job_id": stage.job_id, "start_time": stage.started}
    series = [("data_dataset_state", about, state)]
    for place, (name, values) in enumerate({"Input": (0,) * 6, **operators}.items()):
        labels = {**own, "operator": f"{name}_{place}"}
        series += [(f"data_{each}", labels, value) for each, value in zip(NAMES.split(), values)]
        series += [("data_operator_estimated_total_rows", labels, 4000)]
    for name, value in zip(("total_blocked", "user"), consumer or ()):
        series.append((f"data_iter_{name}_seconds", {**own, "split": "split_0"}, value))
    stage.export(HEAD, series[::-1])


def starved(t=AGE_S):
    return {"decode": (2 * t, 380, 2, 0, 0, 2 * t), "Predict": (2 * t, 0, 0, 2, 2, 0.1 * t)}


def fed(t=AGE_S):
    return {"decode": (9 * t, 300, 2, 0, 0, t), "Predict": (2 * t, 60, 4, 2, 2, 1.9 * t)}


def test_one_snapshot_waits_for_the_head_and_names_the_slow_stage(stage):
    export(stage, starved())
    cluster = stage.snapshot()
    decode, predict = one(cluster.datasets, job="rl").operators
    assert (decode.name, decode.queued_blocks, decode.bottleneck) == ("decode", 380, True)
    assert (predict.rows, predict.gpus, predict.bottleneck) == (200, 2, False)
    ((severity, message),) = found(cluster, "input_starved")
    assert severity == "info"
    assert message.startswith("rl: decode starves") and "2 tasks, 380 blocks queued" in message
    assert "starves Predict (2 GPUs, busy " in message
    progress = one(cluster.jobs, label="rl").progress
    assert (progress.step, progress.total_steps, progress.unit) == (200, 4000, "row")
    assert not stage.asked("/api/data")


@pytest.mark.parametrize(("operators", "severities"), [(starved, ["warning"]), (fed, [])])
def test_lasting_starvation_warns_and_rates_are_recent(stage, operators, severities):
    clock = FakeClock(time.time())
    with stage.monitor("-i", "10", clock=clock) as monitor:
        for t in range(1000, 1080, 10):
            export(stage, operators(t))
            cluster = monitor.snapshot()
            clock.advance(10)
    assert [severity for severity, _ in found(cluster, "input_starved")] == severities
    assert not cluster.datasets[0].lifetime
    assert cluster.datasets[0].operators[1].rows_per_s == 2
    assert one(cluster.jobs, label="rl").progress.eta_s == (4000 - 2140) / 2


@pytest.mark.parametrize(
    ("predict", "write", "slow"),
    [
        ((200, 2, 2, 2, 2, 10), None, "decode"),
        ((200, 90, 0, 2, 2, 10), (20, 40, 2, 0, 0, 190), "Write"),
        ((200, 90, 4, 2, 2, 10), (190, 1, 1, 0, 0, 1), None),
        ((0, 90, 4, 2, 2, 0), None, None),
        ((0, 90, 0, 0, 2, 0), None, None),
    ],
    ids=["a burst", "a slow writer", "a quick writer", "long first tasks", "the model is loading"],
)
def test_which_stage_is_blamed(stage, predict, write, slow):
    operators = {"decode": starved()["decode"], "Predict": predict}
    export(stage, {**operators, "Write": write} if write else operators)
    blamed = [message.split()[1] for _, message in found(stage.snapshot(), "input_starved")]
    assert blamed == ([slow] if slow else [])


def test_the_wait_for_the_first_block_is_no_warning(stage):
    export(stage, {"decode": (0, 380, 2, 0, 0, 0), "Predict": (0, 0, 0, 2, 2, 0)})
    clock = FakeClock(time.time())
    with stage.monitor("-i", "10", clock=clock) as monitor:
        for _ in range(7):
            assert [each for each, _ in found(monitor.snapshot(), "input_starved")] == ["info"]
            clock.advance(10)


def test_a_trainer_that_waits_for_its_batches(stage):
    operators = {"decode": starved()["decode"]}
    export(stage, operators, consumer=(80, 20))
    ((_, message),) = found(stage.snapshot(), "input_starved")
    assert message.startswith("rl: decode is")
    assert "is too slow: its GPU workers wait for data 80% of the time; the stage has" in message
    export(stage, operators, consumer=(2, 98))
    cluster = stage.snapshot()
    assert found(cluster, "input_starved") == []
    assert not cluster.datasets[0].operators[0].bottleneck


def test_a_driver_that_waits_for_busy_gpus_is_not_starved(stage):
    for class_name in ("PolicyWorker", "RolloutEngine", "RewardModel"):
        stage.rename_class(class_name, "MapWorker(Predict)")
    export(stage, fed(), consumer=(99, 1))
    assert found(stage.snapshot(), "input_starved") == []


def test_a_stage_that_works_through_gpu_actors_of_its_own_is_no_trainer(stage):
    for class_name in ("RolloutEngine", "RewardModel"):
        stage.rename_class(class_name, "MapWorker(Other)")
    export(stage, {"vLLM": (200, 60, 4, 2, 0, 190)}, consumer=(99, 1))
    assert found(stage.snapshot(), "input_starved") == []


def test_a_gpu_stage_of_tasks_is_known_between_its_tasks(stage):
    clock = FakeClock(time.time())
    with stage.monitor("-i", "10", clock=clock) as monitor:
        for gpus in (1, 0):
            export(stage, {"decode": starved()["decode"], "score": (200, 0, gpus, 0, gpus, 5)})
            ((_, message),) = found(monitor.snapshot(), "input_starved")
            clock.advance(11)
    assert "starves score (on GPUs, busy " in message


def test_a_finished_dataset_and_an_ended_jobs_are_gone(stage):
    export(stage, starved(), state=2)
    assert stage.snapshot().datasets == ()
    export(stage, starved())
    stage.end_job("STOPPED")
    assert stage.snapshot().datasets == ()


def test_without_the_ports_the_dashboard_gives_the_operators(stage):
    stage.rename_class("PolicyWorker", "MapWorker(Predict)")
    stage.set_tasks([stage.task("decode", 0, "RUNNING", func_or_class_name="_map_task")])
    stage.metrics_of(HEAD)[0] = 503
    (dataset,) = stage.snapshot(view="data").datasets
    assert {
        each.name: (each.running_tasks, each.gpus, each.rows) for each in dataset.operators
    } == {
        "decode": (1, None, None),
        "Predict": (0, 4, None),
    }
    assert "HTTP 503" in dataset.note


@pytest.mark.parametrize("on_demand", [{}, {"view": "data"}, {"view": "train", "train": True}])
def test_a_release_whose_gauges_a_scrape_empties_gives_no_view_a_finding(stage, on_demand):
    export(stage, starved())
    with stage.editing("/api/version") as reply:
        reply["ray_version"] = "2.54.0"
    cluster = stage.snapshot(**on_demand)
    assert found(cluster, "input_starved") == []
    assert "Prometheus" in cluster.datasets[0].note
    assert "train" in on_demand or not stage.asked("/metrics")
    assert found(stage.snapshot("--scrape", "always"), "input_starved")


def test_a_cluster_without_data_or_serve_is_asked_nothing_about_them():
    with LibraryStage() as stage:
        for view in ("data", "serve"):
            cluster = stage.snapshot(view=view)
            assert cluster.datasets == cluster.serve_deployments == ()
            assert not {"data tasks", "serve"} & {source.name for source in cluster.sources}
        assert not stage.asked("/api/serve")


def test_what_has_spilled_and_whether_it_still_does(stage):
    def after(*spilled_mib):
        for mib in spilled_mib:
            on_disk = ("object_store_memory", {"Location": "SPILLED"}, mib << 20)
            ever = ("spill_manager_objects_bytes", {"State": "Spilled"}, mib << 20)
            stage.export(GPU_A, [on_disk, ever])
            clock.advance(20)
            ((severity, message),) = found(monitor.snapshot(), "object_store_full")
        return severity, message.partition("; ")[2]

    clock = FakeClock(time.time())
    with stage.monitor("-i", "20", clock=clock) as monitor:
        assert after(100) == ("info", "100M has spilled to disk")
        assert after(200) == ("warning", "200M has spilled to disk, and it is still spilling")
        assert after(*[200] * 4) == (
            "info",
            "200M has spilled to disk, and it is no longer spilling",
        )
