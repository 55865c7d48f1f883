"""py-spy's text, and how the workers' samples are merged."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raytop.health.stacks import describe
from raytop.logs import stack_groups, stacks
from raytop.logs.stack_groups import Worker, merge

RESTING = (
    "Worker.main_loop (ray/_private/worker.py:1067)",
    "<module> (ray/_private/workers/default_worker.py:329)",
)
THREAD = ("Thread.run (threading.py:982)", "Thread._bootstrap (threading.py:1002)")
TASK = ("actor_method_executor (ray/_private/function_manager.py:693)",)
BACKWARD = (
    "_engine_run_backward (torch/autograd/graph.py:979)",
    "Tensor.backward (torch/_tensor.py:623)",
    "loop (ddp.py:48)",
)
LOADING = (
    "loop.<locals>.Shards.__getitem__ (ddp.py:35)",
    "_MapDatasetFetcher.fetch (torch/utils/data/_utils/fetch.py:54)",
    "loop (ddp.py:43)",
)
GETTING = (
    "Worker.get_objects (ray/_private/worker.py:980)",
    "get (ray/_private/worker.py:2900)",
    "wrapper (ray/_private/client_mode_hook.py:104)",
)


def dump(**threads):
    lines = ["Process 7: ray::Worker", "Python v3.11.7 (/usr/bin/python3.11)", ""]
    for name, frames in threads.items():
        lines += [f'Thread 7 (idle): "{name}"', *(f"    {frame}" for frame in frames)]
    return "\n".join(lines) + "\n"


def at(*frames):
    return stacks.parse(dump(MainThread=(*frames, *TASK, *RESTING)))


def rank(number):
    return Worker(f"rank {number}", "n", 100 + number, f"a{number}", number)


def lines(samples):
    return [describe(group) for group in merge(samples)]


def test_a_thousand_ranks_are_two_lines_and_the_odd_one_is_first():
    samples = {rank(number): [at(*BACKWARD)] * 3 for number in range(1001)}
    samples[rank(617)] = [at(*LOADING)] * 3
    assert lines(samples) == [
        "rank 617 is in Shards.__getitem__ (ddp.py:35)",
        "1,000 ranks wait in backward < loop (ddp.py:48)",
    ]
    odd, rest = merge(samples)
    assert (odd.ranks, odd.actor_ids, odd.waits_in, odd.moving) == ((617,), ("a617",), None, False)
    assert odd.user_frame == "Shards.__getitem__ (ddp.py:35)"
    assert (rest.size, rest.waits_in, rest.frames[0]) == (1000, "collective", BACKWARD[0])


def test_of_two_ranks_the_one_that_does_not_wait_is_first():
    groups = merge({rank(0): [at(*BACKWARD)], rank(1): [at(*LOADING)]})
    assert [group.ranks for group in groups] == [(1,), (0,)]


def test_a_healthy_job_is_one_group_that_moves():
    samples = {
        rank(number): [at(f"step (model.py:{number + turn % 2})") for turn in range(3)]
        for number in range(50)
    }
    assert lines(samples) == ["50 ranks move, in various places"]


def test_a_rank_that_retries_in_one_place_moves_and_is_still_named():
    retrying = [at("read (io.py:5)"), at("read (io.py:9)"), at("read (io.py:5)")]
    assert lines({rank(0): retrying}) == ["rank 0 moves, mostly in read (io.py:5)"]


def test_there_are_few_groups_and_no_worker_is_lost():
    groups = merge({rank(n): [at(f"step (model.py:{n % 40})")] for n in range(100)})
    assert len(groups) == stack_groups.MOST_GROUPS and sum(group.size for group in groups) == 100


@pytest.mark.parametrize(
    "frames, summary, waits_in",
    [
        (
            (
                "all_reduce (torch/distributed/distributed_c10d.py:2810)",
                "wrapper (torch/distributed/c10d_logger.py:81)",
                "Trainer.train (transformers/trainer.py:2240)",
                "main (my/sft.py:80)",
            ),
            "all_reduce < train < main (sft.py:80)",
            "collective",
        ),
        (
            (*GETTING, "report (ray/train/v2/api/train_fn_utils.py:120)", "loop (t.py:9)"),
            "get < report < loop (t.py:9)",
            "collective",
        ),
        ((*GETTING, "fit (verl/trainer.py:9)"), "get < fit (trainer.py:9)", "ray"),
        (("read (ssl.py:1)", "load (datasets.py:4)"), "read < load (datasets.py:4)", None),
        (("backward (my/layer.py:3)", *BACKWARD), "backward (layer.py:3)", None),
        (("step (vllm/engine.py:3)",), "step (vllm/engine.py:3)", None),
    ],
)
def test_where_a_worker_is(frames, summary, waits_in):
    (group,) = merge({rank(0): [at(*frames)]})
    assert (group.summary, group.waits_in) == (summary, waits_in)


def test_the_thread_that_works_is_chosen():
    beat = ("beat (my/heartbeat.py:4)", *THREAD)
    train = dump(MainThread=RESTING, Beat=beat, TrainingThread=(*BACKWARD, *THREAD))
    assert stacks.parse(train)[0].call == "_engine_run_backward"
    threaded = dump(MainThread=RESTING, Beat=beat, Dummy=("score (rm.py:2)", *TASK))
    assert stacks.parse(threaded)[0].call == "score"
    assert stacks.parse(dump(MainThread=RESTING, Beat=beat)) == ()
    assert stacks.parse(train.replace("\n", "\r\n")) == stacks.parse(train)


def test_helpers_show_only_when_they_may_explain_something():
    names = enumerate(("driver", "rm", "log"))
    driver, reward, logger = (Worker(name, "n", pid, helper=True) for pid, name in names)
    helpers = {driver: [at(*GETTING, "fit (rl.py:9)")], logger: [()]}
    assert lines({rank(0): [at(*BACKWARD)], **helpers}) == [
        "rank 0 waits in backward < loop (ddp.py:48)"
    ]
    assert lines({rank(0): [()], rank(1): [()], reward: [at("score (rm.py:2)")], **helpers}) == [
        "rm is in score (rm.py:2)",
        "driver waits in get < fit (rl.py:9)",
        "2 ranks are idle",
    ]


@pytest.mark.parametrize("text", ["", "500 Internal Server Error", "Thread 1 (idle)\n", "x" * 5000])
def test_what_is_no_dump_is_not_an_idle_worker(text):
    assert stacks.parse(text) is None


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.text(max_size=8) | st.sampled_from([" (", ":1)", "\n    ", "\x1b[2J", "/"])))
def test_any_text_gives_printable_lines(pieces):
    stack = stacks.parse(dump(MainThread=("".join(pieces), "f\x1b[2J (a.py:1)")))
    assert all(line.isprintable() for line in lines({rank(0): [stack]}))


def test_a_trial_of_tune_is_where_its_own_thread_is():
    waiting = ("Queue.get (queue.py:180)", "get_next (ray/train/_internal/session.py:294)", *TASK)
    own = ("flush (sweep.py:11)", "RunnerThread.run (ray/air/_internal/util.py:107)", *THREAD)
    stack = stacks.parse(dump(MainThread=waiting, Thread=own))
    assert stack[0].text() == "flush (sweep.py:11)"
