"""Each hang before the first step, on both sides of its threshold, and its healthy twin."""

import pytest

from raytop.diagnosis import diagnose
from raytop.health import stacks
from raytop.health.startup import KNOWN_HANG_S, LOADING_S, REPEATS, STANDSTILL_S, judge
from raytop.logs.stack_groups import DRIVER
from raytop.model import Cluster, Finding, Job, LogFacts, Progress, RepeatedLine
from tests.health.test_stacks import (
    BARRIER,
    BATON,
    EVENT,
    GETTING,
    NINJA,
    POLICIES,
    actor,
    job_with,
    rank,
    task,
)
from tests.logs.test_stacks import dump

WAITS = task(*BARRIER, "setup (t.py:9)")
JOINS = task("_create_c10d_store (torch/distributed/rendezvous.py:9)", "setup (t.py:8)")
LOADS = task("load_weights (t.py:3)")
RETRYING = RepeatedLine("Retrying in 5 s", REPEATS, "see that it can be reached")


def verdict(run_s, *dumps, gpus="idle", **facts):
    job = job_with({rank(n, task_s=None): each for n, each in enumerate(dumps)}) if dumps else Job()
    job, cluster = job._replace(start_time=1, log_facts=LogFacts(**facts)), Cluster(1 + run_s)
    return judge(job, cluster, stacks.read(job, cluster), gpus)


@pytest.mark.parametrize(
    "dumps, after_s, says, advice",
    [
        ((WAITS, task(*BATON), WAITS), KNOWN_HANG_S, "rank 1 waits for a build lock", "delete"),
        ((task(*BATON),) * 2, KNOWN_HANG_S, "2 ranks wait for a build lock", "delete"),
        ((task("acquire (filelock/_api.py:3)", "f (t.py:1)"),), KNOWN_HANG_S, "file lock", ".lock"),
        ((JOINS, JOINS), KNOWN_HANG_S, "in the rendezvous", "MASTER_ADDR"),
        ((WAITS, WAITS), KNOWN_HANG_S, "2 ranks wait in the first collective", "NCCL_DEBUG"),
        ((WAITS, WAITS, task(*BARRIER, "f (t.py:1)")), KNOWN_HANG_S, "each other", "same order"),
        (
            (task(*GETTING, "_wait_until_pg_ready (vllm/ray_utils.py:9)"),),
            KNOWN_HANG_S, "placement group", "more than is free",
        ),
        ((WAITS, task(*EVENT, "f (t.py:1)")), STANDSTILL_S, "rank 1 is in f (t.py:1)", "rank 1"),
        ((WAITS, LOADS), LOADING_S, "rank 1 is in load_weights", "rank 1"),
    ],
)  # fmt: skip
def test_a_hang_that_the_stacks_show(dumps, after_s, says, advice):
    assert not verdict(after_s - 1, *dumps).stuck
    found = verdict(after_s, *dumps)
    assert found.stuck and says in found.summary and advice in found.advice
    assert verdict(after_s, *dumps, gpus="working") is None


@pytest.mark.parametrize(
    "dumps",
    [
        (WAITS, LOADS),
        (JOINS, LOADS),
        (task(*BATON), task(*NINJA, "build (ops.py:7)")),
        (WAITS, task("codegen (torch/_inductor/graph.py:3)", "f (t.py:1)")),
        (WAITS, task("f (t.py:1)").replace("(idle)", "(active+gil)")),
    ],
)
@pytest.mark.parametrize("repeated", [None, RETRYING])
def test_twenty_minutes_of_work_are_no_stall(dumps, repeated):
    assert not verdict(1200, *dumps, gpus="waiting", repeated_line=repeated).stuck


def test_a_worker_that_moves_is_stuck_only_if_its_log_says_that_it_retries():
    moves = [task(f"f (t.py:{line})") for line in (1, 1, 2)]
    assert not verdict(1200, moves).stuck
    assert verdict(1200, moves, repeated_line=RETRYING).advice == RETRYING.advice


def test_without_gpus_only_a_wait_for_nothing_is_a_stall():
    assert verdict(STANDSTILL_S, task(*GETTING, "load_all (t.py:1)"), gpus=None).stuck
    assert not verdict(1200, task("f (t.py:1)"), gpus=None).stuck
    assert not verdict(1200, task("wait (subprocess.py:3)", "f (t.py:1)"), gpus=None).stuck


def test_a_driver_that_keeps_a_service_up_is_not_stuck():
    job = job_with({actor(DRIVER): dump(MainThread=("main (t.py:9)",)), **POLICIES}, start_time=1)
    assert not judge(job, Cluster(1200), stacks.read(job, Cluster(1200)), "idle").stuck


def test_a_server_without_requests_is_not_stuck():
    listens = task("select (selectors.py:4)", "serve_forever (socketserver.py:2)", "f (t.py:1)")
    assert verdict(1200, listens) is None


def test_a_log_that_goes_on_is_a_sign_of_life():
    dumps = (WAITS, task("f (t.py:1)"))
    assert not verdict(1200, *dumps, silent_s=STANDSTILL_S - 1).stuck
    assert verdict(1200, *dumps, silent_s=STANDSTILL_S).stuck


def test_a_request_retried_for_ever_needs_no_stacks():
    found = verdict(STANDSTILL_S, repeated_line=RETRYING)
    assert found.stuck and found.advice == RETRYING.advice
    assert found.evidence == (f"its log has {REPEATS} lines like this: Retrying in 5 s",)
    assert not verdict(STANDSTILL_S - 1, repeated_line=RETRYING).stuck
    assert not verdict(1200, repeated_line=RETRYING._replace(times=REPEATS - 1)).stuck
    assert not verdict(1200, repeated_line=RETRYING, activity="loading").stuck
    assert verdict(1200, repeated_line=RETRYING._replace(advice=None)) is None


def test_without_stacks_only_gpus_that_wait_for_long_are_a_stall():
    assert not verdict(LOADING_S - 1, gpus="waiting").stuck
    assert verdict(LOADING_S, gpus="waiting").stuck
    assert verdict(LOADING_S, gpus="idle") is None


def test_a_new_task_is_given_its_own_time_unless_it_is_one_more_try():
    def is_stuck(**facts):
        job = job_with({rank(0, task_s=5): task("f (t.py:1)")}, start_time=1)
        job = job._replace(log_facts=LogFacts(**facts))
        return judge(job, Cluster(1200), stacks.read(job, Cluster(1200)), "idle").stuck

    assert not is_stuck() and is_stuck(repeated_line=RETRYING)


def test_a_bar_at_zero_does_not_hide_a_request_that_cannot_fit():
    job = Job("01", "sft", "RUNNING", start_time=1, progress=Progress(0, 1))
    finding = Finding("cannot_fit", "warning", "sft", "no node has 60 CPU", jobs=("sft",))
    cluster = Cluster(200, ray=True, jobs=(job,), findings=(finding,))
    assert diagnose(cluster, 3600).jobs[0].diagnosis.state == "waiting"
