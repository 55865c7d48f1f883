"""Crash loops, datasets, deployments, endings and joined facts, from the cluster to the page."""

import pytest

from raytop.diagnosis import diagnosis_of
from raytop.logs.progress import facts_of, follow
from raytop.model import (
    Bar,
    Cause,
    Dataset,
    Demand,
    Deployment,
    LogFacts,
    Operator,
    Owner,
    Progress,
    RdmaPort,
    RepeatedLine,
    Replica,
    Restarts,
    Source,
    StuckCollective,
    Suspect,
    TaskFailure,
    TaskGroup,
    Usage,
)
from tests.health.support import (
    DEADLOCK,
    IDLE,
    RANK_2_IDLE,
    RESTING,
    WAITING,
    WORK,
    WORKING,
    Screen,
    stepped,
)
from tests.support.findings import START, Watch, actor, cluster, gpu, job, node

TRUNCATED = Cause("OSError: truncated", "exception", "r1", None, 1, frame="load (t.py:17)")
LOOP = Restarts(3, TRUNCATED, 3, 80, 2, 180, 20, -1)


def restarted(restarts, step=40):
    screen, progress = Screen(), stepped(0, step, activity="checkpoint")
    screen.see(progress, WORKING, log_facts=LogFacts(restarts=restarts), gpus_held=4)
    return screen


def test_a_crash_loop_is_stalled_though_it_steps():
    screen = restarted(LOOP)
    said = "restarted 3 times and not passed step 80 (0.2 GPU-hours lost)"
    assert screen.warnings == {"job_restarting": f"rl has {said}: OSError: truncated"}
    assert screen.job.diagnosis[:5] == (
        "stalled",
        f"rl is STALLED: it has {said}.",
        ("each time: OSError: truncated",),
        "look at load (t.py:17); it will restart for ever (max_failures=-1)",
        (Suspect("r1", 1, frame="load (t.py:17)"),),
    )


@pytest.mark.parametrize(
    ("restarts", "step", "state", "warns"),
    [
        (LOOP, 80, "stalled", True),
        (LOOP, 81, "progressing", True),
        (LOOP._replace(times=2, without_gain=1, same_cause=2), 40, "stalled", True),
        (LOOP._replace(without_gain=1, same_cause=1), 40, "progressing", True),
        (LOOP._replace(times=2, without_gain=0), 40, "progressing", False),
        (LOOP._replace(age_s=3601), 81, "progressing", False),
    ],
)
def test_restarts_that_gain_steps_are_no_loop(restarts, step, state, warns):
    screen = restarted(restarts, step)
    assert (screen.job.diagnosis.state, bool(screen.warnings)) == (state, warns)


def test_a_loop_is_over_once_the_job_has_got_further_or_works_on_in_silence():
    screen, facts = restarted(LOOP, 81), LogFacts(restarts=LOOP)
    assert screen.see(stepped(0, 3, epoch=1), WORKING, log_facts=facts).state == "progressing"
    silent = [LogFacts(restarts=LOOP._replace(age_s=age_s)) for age_s in (600, 601)]
    states = [Screen().see(None, WORKING, log_facts=each).state for each in silent]
    assert states == ["stalled", "unknown"]


@pytest.mark.parametrize(
    ("fields", "kinds"),
    [
        ({}, {"job_restarting"}),
        ({"restarts": 2}, {"actor_restarted"}),
        ({"restart_time": START - 601}, {"actor_restarted"}),
        ({"internal": True, "gpus": ()}, set()),
    ],
)
def test_restarts_by_rays_own_count(fields, kinds):
    fields = {"restarts": 3, "restart_time": START - 600, "gpus": ("a:0",), **fields}
    screen = Screen()
    screen.see(None, [WORK], seen={"actors": [actor("engine", **fields)]}, gpus_held=1)
    assert set(screen.warnings) == kinds


def dataset(screen, rows, rate=0.0, lifetime=False, age_s=0, readings=WORKING):
    stages = (Operator("decode", rows=900, rows_per_s=5), Operator("Predict", rows=rows))
    stages = (stages[0], stages[1]._replace(running_tasks=2, rows_per_s=rate))
    own = Dataset("d", None, "rl", START - age_s, stages, lifetime=lifetime, age_s=0)
    return screen.see(Progress(rows, 8000, unit="row"), readings, seen={"datasets": [own]})


def test_a_dataset_progresses_only_while_its_rows_rise():
    diagnosis = dataset(Screen(), 0, age_s=240)
    assert diagnosis.state == "unknown"
    assert diagnosis.summary.startswith("rl is UNKNOWN: Predict has put out no row for at least 4m")
    assert dataset(Screen(), 40, 2.0).state == "progressing"
    screen = Screen()
    states = [dataset(screen, rows, 2.0, lifetime=True).state for rows in [40] + [60] * 8]
    assert states == ["unknown"] + ["progressing"] * 7 + ["unknown"]
    for readings, stalled_s in ((RESTING, 600), (WORKING, 1800)):
        ages = (stalled_s - 1, stalled_s)
        states = [dataset(Screen(), 0, age_s=each, readings=readings).state for each in ages]
        assert states == ["unknown", "stalled"]


def test_a_service_progresses_only_while_it_answers():
    def state(requests, failures):
        replica = Replica("r", recent_requests=requests, recent_failures=failures)
        own = Deployment("app", "Chat", "HEALTHY", job="rl", replicas=(replica,))
        return Screen().see(None, WORKING, seen={"serve_deployments": [own]}).state

    assert [state(20, 1), state(0, 0), state(None, None)] == ["progressing", "unknown", "unknown"]
    assert state(20, 20) == "failed"


@pytest.mark.parametrize("names", ["AAAB", "AAAA"])
def test_an_idle_replica_is_not_stuck(names):
    def replica(index, name):
        owner = Owner(None, f"r{index}", None, "RayWorkerProc", 1, "rl", 1, index, f"app/{name}")
        util, watts = IDLE if index == 3 else (100, 180)
        return gpu(index, util, watts=watts, owners=(owner,))

    machine = node("a", [replica(*each) for each in enumerate(names)])
    served = [Deployment("app", name, "HEALTHY", job="rl") for name in set(names)]
    assert Watch(interval_s=30).see(cluster(machine, serve_deployments=served), 900) == ()


def test_a_job_with_no_steps_whose_gpus_only_ever_wait():
    screen = Screen(interval_s=10)
    states = [screen.see(None, WAITING).state for _ in range(19)]
    assert states == ["unknown"] * 18 + ["stalled"]
    young = [Screen().see(None, RESTING, start_time=START - age_s).state for age_s in (599, 600)]
    assert young == ["starting", "unknown"]


@pytest.mark.parametrize("death", ["node_died", "ended"])  # Ray Train may be first to notice
def test_a_lost_node_its_retry_and_the_stall_are_one_story(death):
    dead = node("b", state="DEAD", end_time=START - 300, state_message="missed heartbeats")
    lost = actor("w", on="b", state="DEAD", death_kind=death)
    retry = Demand("placement_group", "train", ({"GPU": 8},) * 2, job="rl")
    seen = {"nodes": [node("a"), dead], "actors": [lost], "demands": [retry]}
    diagnosis = Screen().see(stepped(310), seen=seen)
    assert diagnosis.summary == "rl is STALLED: b died 5m ago, and its retry has found no room."
    starts = ("b is dead", "group rl/train wants", "no step for 5m")
    assert all(map(str.startswith, diagnosis.evidence, starts))
    assert (len(diagnosis.evidence), diagnosis.also) == (3, ())
    assert Screen().see(stepped(1), seen=seen).state == "progressing"


def test_a_slowed_job_names_the_gpu_that_finishes_last():
    phases = {"phases_s": {"gen": 25}, "usual_phases_s": {"gen": 5}}
    progress = stepped(1, 40, 30, usual_step_s=10, slow_steps=3, past={"step_s": (10,)}, **phases)

    def suspects(*turns):
        screen = Screen()
        for last in turns:
            diagnosis = screen.see(progress, [WORK if n == last else IDLE for n in range(4)])
        assert "gen grew from 5s to 25s" in diagnosis.summary
        return [each.gpu for each in diagnosis.suspects]

    assert (suspects(3), suspects(3, 3), suspects(3, 3, 1, 1)) == ([], ["a:3"], [])


@pytest.mark.parametrize(
    ("failed", "said"),
    [
        (4, "rl FAILED: all of its trials failed."),
        (3, "rl has ended, but 3 of its trials failed."),
        (0, "rl has ended: it succeeded."),
    ],
)
@pytest.mark.parametrize("kind", ["Fn", "ImplicitFunc"])  # a class, or a function
def test_a_sweep_is_judged_by_its_trials(failed, said, kind):
    failure = TaskFailure("KeyError", tasks=failed, trial=True, last_time=START)
    trials = [actor(f"t{n}", state="DEAD", class_name=kind, death_kind="ended") for n in range(4)]
    tasks = [TaskGroup("Fn.train", job="rl", failures=(failure,) if failed else ())]
    seen = {"tasks": tasks, "actors": trials}
    assert Screen().see(None, seen=seen, status="SUCCEEDED", end_time=START).summary == said


@pytest.mark.parametrize(
    ("status", "ending", "kind", "said"),
    [
        (None, "finished", None, "rl has ended: it finished at step 7."),
        ("SUCCEEDED", "finished", None, "rl has ended: it finished at step 7."),
        ("STOPPED", "interrupted", None, "it was interrupted (Ctrl-C or a hang-up) at step 7."),
        ("STOPPED", "cancelled", None, "rl has ended: it was cancelled at step 7."),
        ("FAILED", "time_limit", "time_limit", "rl reached its time limit at step 7, 1m ago."),
    ],
)
def test_an_ending_is_told_in_its_own_words(status, ending, kind, said):
    fields = {"status": status, "error_kind": kind, "end_time": START - 60}
    facts = LogFacts(ending, ("preempted", "unknown"))
    diagnosis = Screen().see(stepped(9000), log_facts=facts, **fields)
    assert diagnosis.summary.endswith(said)
    assert diagnosis.also == (
        "its log holds at least 2 earlier runs: 1 preempted or requeued, 1 with no known ending",
    )


@pytest.mark.parametrize(
    ("sparse", "last"), [({"unit": "epoch"}, "epoch 7"), ({"stride": 50}, "step 7")]
)
def test_a_job_may_be_stopped_far_past_a_count_that_it_logs_seldom(sparse, last):
    progress = stepped(9000)._replace(**sparse)
    diagnosis = Screen().see(progress, status="STOPPED", log_facts=LogFacts("cancelled"))
    assert diagnosis.summary.endswith(f"it was cancelled, and last logged {last}.")


@pytest.mark.parametrize(
    ("step", "silent_s", "said"),
    [
        (7, 21599, "rl is STALLED"),
        (7, 21600, "rl stopped writing 6h00m ago, at step 7: raytop finds no ending"),
        (0, 1799, "rl is starting"),
        (0, 1800, "rl is UNKNOWN: no step for 30m"),
    ],
)
def test_an_old_log_alone(step, silent_s, said):
    progress = stepped(silent_s, step, step_s=1 if step else None)
    fields = {"status": None, "start_time": None, "log_facts": LogFacts(silent_s=silent_s)}
    assert Screen().see(progress, seen={"nodes": []}, **fields).summary.startswith(said)


@pytest.mark.parametrize(
    ("status", "silent_s", "said"),
    [
        (None, 599, "rl is STALLED"),
        (None, 600, "rl seems to have finished 10m ago, at step 7: its log closes as"),
        ("RUNNING", 600, "rl is STALLED"),
    ],
)
def test_a_log_that_closes_with_results_counts_only_when_nothing_else_is_known(
    status, silent_s, said
):
    facts = LogFacts(silent_s=silent_s, looks_finished=True)
    fields = {"status": status, "start_time": None, "log_facts": facts}
    diagnosis = Screen().see(stepped(silent_s, 7, step_s=1), seen={"nodes": []}, **fields)
    assert diagnosis.summary.startswith(said)
    assert diagnosis.state != "ended"


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"total_steps": 7}, "rl stopped writing 2h00m ago"),
        ({"total_steps": 9}, "rl is STALLED"),
        ({"total_steps": 7, "activity": "loading"}, "rl stopped writing"),
        ({"total_steps": 7, "activity": "evaluation", "activity_total": 9}, "rl is STALLED"),
        ({"total_steps": 9, "stride": 5}, "rl stopped writing"),
        ({"total_steps": 7, "total_epochs": 4}, "rl stopped writing"),
        ({"total_steps": 7, "total_epochs": 9}, "rl is STALLED"),
    ],
)
def test_a_log_that_stops_at_the_end_of_an_epoch_may_have_finished(fields, said):
    job = {"status": None, "start_time": None, "log_facts": LogFacts(silent_s=7200)}
    diagnosis = Screen().see(stepped(7200, 7, epoch=3, **fields), seen={"nodes": []}, **job)
    assert diagnosis.summary.startswith(said)


@pytest.mark.parametrize(
    ("step", "fields", "said"),
    [
        (5000, {}, "rl stopped writing"),
        (5010, {}, "rl is STALLED"),
        (5000, {"total_steps": 9000}, "rl is STALLED"),
        (99, {"unit": "epoch"}, "rl stopped writing"),
        (97, {"unit": "epoch"}, "rl is STALLED"),
        (658, {"epoch": 59}, "rl stopped writing"),
        (658, {"epoch": 59, "total_epochs": 90}, "rl is STALLED"),
    ],
)
def test_a_log_with_no_total_that_stops_at_a_round_count_may_have_finished(step, fields, said):
    job = {"status": None, "start_time": None, "log_facts": LogFacts(silent_s=7200)}
    progress = stepped(7200, step, **fields)
    assert Screen().see(progress, seen={"nodes": []}, **job).summary.startswith(said)


@pytest.mark.parametrize("last_line", ["Generation 6", "Bye"])
def test_a_log_alone_with_no_steps_quotes_its_count_once(last_line):
    facts = LogFacts(silent_s=60, numbered_line="Generation 6", last_line=last_line)
    job = {"status": None, "start_time": None, "log_facts": facts}
    assert str(Screen().see(None, seen={"nodes": []}, **job).evidence).count("Generation 6") == 1


def test_a_full_bar_with_no_loss_may_have_been_over_long_before_the_time_limit():
    progress = stepped(60, 92, total_steps=92, may_not_be_training=True)
    job = {"status": "FAILED", "error_kind": "time_limit"}
    assert "time limit after 92 of 92" in Screen().see(progress, **job).summary


def test_a_log_that_ends_in_an_epilogue_is_not_progressing():
    job = {"status": None, "start_time": None, "log_facts": LogFacts(silent_s=1, has_epilogue=True)}
    diagnosis = Screen().see(stepped(1, 7), seen={"nodes": []}, **job)
    assert diagnosis.summary.startswith("rl is over, at step 7: its last lines say so")


@pytest.mark.parametrize("status", ["SUCCEEDED", "FAILED"])
def test_a_sweep_that_is_over_shows_how_many_trials_it_ran(status):
    facts = LogFacts(trials={"TERMINATED": 35})
    evidence = Screen().see(stepped(9), status=status, log_facts=facts).evidence
    assert "its trials, at Tune's last report: 35 TERMINATED" in evidence


@pytest.mark.parametrize(("status", "is_quoted"), [(None, False), ("RUNNING", True)])
def test_a_job_that_still_runs_keeps_its_repeated_line_though_it_looks_finished(status, is_quoted):
    facts = LogFacts(silent_s=600, looks_finished=True, repeated_line=RepeatedLine("acc 0.9", 5))
    fields = {"status": status, "start_time": None, "log_facts": facts}
    evidence = Screen().see(stepped(600, 7, step_s=1), seen={"nodes": []}, **fields).evidence
    assert ("near its end, its log has 5 lines like: acc 0.9" in evidence) == is_quoted


@pytest.mark.parametrize(
    ("status", "ending"),
    [(None, None), ("STOPPED", "cancelled"), ("FAILED", "failed"), ("FAILED", "time_limit")],
)
def test_a_job_with_no_steps_is_placed_by_its_last_bar(status, ending):
    facts = LogFacts(
        ending, silent_s=90000, last_bar=Bar(7, 90, "validation"), last_checkpoint="step_3"
    )
    fields = {"status": status, "start_time": None, "log_facts": facts, "error_kind": ending}
    said = {
        "its last progress bar (validation) reached 7 of 90",
        "the last checkpoint that it names is step_3",
    }
    assert said <= set(Screen().see(None, seen={"nodes": []}, **fields).evidence)
    assert not said & set(Screen().see(stepped(90000), seen={"nodes": []}, **fields).evidence)
    fields["log_facts"] = facts._replace(last_bar=Bar(2 * 10**9, 5 * 10**9, None))
    evidence = Screen().see(None, seen={"nodes": []}, **fields).evidence
    assert "its last progress bar reached 40%" in evidence


def test_a_job_with_no_steps_is_placed_by_a_line_that_counts():
    facts = LogFacts("cancelled", numbered_line="Generation 6")
    evidence = Screen().see(None, status="STOPPED", log_facts=facts).evidence
    assert "its log counts up to: Generation 6" in evidence


def test_the_last_line_of_a_log_with_no_known_ending_is_quoted():
    facts = LogFacts(silent_s=90000, last_line="Best epoch: 6")
    fields = {"status": None, "start_time": None, "log_facts": facts}
    evidence = Screen().see(stepped(90000), seen={"nodes": []}, **fields).evidence
    assert evidence[-1] == "its last line, at least 1d01h ago: Best epoch: 6"


def test_what_else_the_log_says():
    facts = LogFacts(repeated_error=RepeatedLine("TimeoutError", 41), tcp_collectives=True)
    error = "it has logged such an error at least 41 times: TimeoutError"
    assert Screen().see(stepped(0), WORKING, log_facts=facts).also == (error,)
    machine = {"rdma": (RdmaPort("mlx5_0", 1),)}
    assert "TCP" in Screen().see(stepped(0), WORKING, machine=machine, log_facts=facts).also[1]
    waits = LogFacts(repeated_line=RepeatedLine("still waiting", 9, "look at the engine"))
    diagnosis = Screen().see(stepped(900), RANK_2_IDLE, log_facts=waits)
    assert diagnosis.evidence[-1] == "near its end, its log has 9 lines like: still waiting"
    assert diagnosis.advice == "look at the engine"


@pytest.mark.parametrize(("kind", "ranks"), [("collective", [5]), ("gpu_memory", [1])])
def test_the_flight_recorder_names_the_rank_behind_a_time_out(kind, ranks):
    dumps, cause = StuckCollective((5,), ("rank 5 never came",)), TRUNCATED._replace(kind=kind)
    diagnosis = Screen().see(None, status="FAILED", cause=cause, stuck_collective=dumps)
    assert [each.rank for each in diagnosis.suspects] == ranks
    assert diagnosis.evidence[0] == "by the flight recorder, rank 5 never came"


def test_success_is_not_claimed_while_the_failed_tasks_are_unread():
    seen = {"sources": [Source("failed tasks", False, error="no answer yet")]}
    summary = Screen().see(None, seen=seen, status="SUCCEEDED", end_time=START).summary
    assert summary.endswith("whether any of its tasks or trials failed could not be read.")


def test_a_plain_driver_whose_steps_cannot_be_seen_is_not_called_starting():
    own = job(start_time=START - 180, log_facts=LogFacts())._replace(submission_id=None)
    diagnosis = diagnosis_of(own, cluster(jobs=[own]))
    assert (diagnosis.state, "--log FILE" in diagnosis.advice) == ("unknown", True)


def test_with_no_times_in_its_log_the_repeated_steps_tell_what_a_loop_has_lost():
    facts = LogFacts(restarts=LOOP._replace(lost_s=None), repeated_error=RepeatedLine("OSError", 9))
    diagnosis = Screen().see(stepped(0, 80, past_steps=320), log_facts=facts, gpus_held=4)
    assert (diagnosis.summary.endswith("(6.0 GPU-hours lost)."), diagnosis.also) == (True, ())


@pytest.mark.parametrize(
    ("counts", "age_s", "state"),
    [((81, 82), 10, "progressing"), ((81, 82), 11, "unknown"), ((82, 82), 0, "unknown")],
)
def test_a_bar_of_other_work_is_progress_while_it_moves(counts, age_s, state):
    text = "".join(f"\rEmbedding shards: 7%|#| {n}/1200 [01:26<15:07, 1.23it/s]" for n in counts)
    said = Screen().see(None, WORKING, log_facts=facts_of(follow(None, text, 0, age_s), 0))
    assert (said.state, "82/1200" in said.summary) == (state, state == "progressing")


def test_a_request_that_waits_its_turn_is_on_the_page_only_of_a_job_that_stands_still():
    full = node("a", resources={"CPU": Usage(8, 8)})
    seen = {"nodes": [full], "demands": [Demand("task", "read", ({"CPU": 1},), job="rl")]}
    pages = [Screen().see(stepped(age_s), seen=seen, gpus_held=4) for age_s in (1, 40)]
    assert ["waits for 1 CPU" in " ".join(each.evidence) for each in pages] == [False, True]


@pytest.mark.parametrize(("wanted", "state"), [("CPU", "unknown"), ("GPU", "waiting")])
def test_a_queue_of_tasks_with_no_gpus_does_not_make_a_job_waiting(wanted, state):
    full = node("a", resources={wanted: Usage(8, 8)})
    seen = {"nodes": [full], "demands": [Demand("task", "read", ({wanted: 1},), job="rl")]}
    assert Screen().see(None, seen=seen).state == state


@pytest.mark.parametrize(
    ("status", "is_doomed"),
    [
        ("3 ERROR | 1 RUNNING", True),
        ("2 ERROR | 1 RUNNING", False),
        ("9 ERROR | 1 TERMINATED", False),
    ],
)
def test_a_running_sweep_whose_every_trial_fails(status, is_doomed):
    facts = facts_of(follow(None, f"Trial status: {status}\n", 0), 0)
    summary = Screen().see(stepped(0), log_facts=facts).summary
    assert ("all 3 trials that have ended FAILED" in summary) == is_doomed
    assert ("is progressing" in summary) != is_doomed


def test_a_replica_that_does_not_come_up_is_named():
    replica = Replica("r", "STARTING", start_time=START - 120)
    own = Deployment("app", "Chat", "UPDATING", job="rl", replicas=(replica,))
    said = Screen().see(None, seen={"serve_deployments": [own]})
    assert said.summary == "rl is UNKNOWN: a replica of app/Chat has been starting for 2m."


def test_an_idle_gpu_is_not_called_the_gpu_of_another_suspect():
    evidence = Screen().see(stepped(99), RANK_2_IDLE, DEADLOCK).evidence
    assert evidence[0].startswith("its GPUs: 3 at 100% and 130 W, 1 idle")


def test_a_percent_is_told_as_a_part_of_its_epoch():
    progress = stepped(0, 35, unit="percent", total_steps=100, epoch=2, diverged_step=30)
    diagnosis = Screen().see(progress, status="SUCCEEDED", log_facts=LogFacts("cancelled"))
    assert diagnosis.summary.endswith(" at epoch 2.35.")
    assert "it had diverged by 30% of an epoch" in diagnosis.evidence
