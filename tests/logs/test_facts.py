"""Trouble in a job that lives: restarts, errors and lines that repeat, and pauses."""

import pytest

from raytop.logs.progress import facts_of, facts_of_all, follow, progress_of, progress_of_all
from tests.logs.samples import CAUGHT, GLOO, child_failed, rank, steps, trace, worker
from tests.logs.test_progress import bar, verl

TRUNCATED = "OSError: image file is truncated"


def facts(text):
    return facts_of(follow(None, text, 0, 0), 0)


def watched(parts, tail=100_000):
    """Reads the log's end again as each part is added, ten seconds apart."""
    track, text = None, ""
    for at, part in enumerate(parts):
        text += part
        track = follow(track, text[-tail:], 10 * at, 0)
    return track


def attempt(number, first, last, error=TRUNCATED):
    failure = trace(error, "training_step")
    retry = f"[FailurePolicy] RETRY\n  Source: worker\n  Error count: {number} (max allowed: inf)\n"
    said = f"Error: Training failed due to worker errors:\n[Rank 1 Error Snippet]:\n{failure}"
    return [
        worker(10 + number, steps(first, last + 1)),
        worker(20 + number, failure) + worker(10 + number, trace(GLOO, "loop")),
        worker(9, retry + said, "TrainController"),
    ]


@pytest.mark.parametrize("tail", [100_000, 1500])
def test_a_crash_loop(tail):
    parts = [*attempt(1, 1, 8), *attempt(2, 6, 8), *attempt(3, 6, 8), worker(14, steps(6, 8))]
    for track in (watched(parts, tail), watched(["".join(parts)])):
        found = facts_of(track, 90)
        restarts = found.restarts
        assert (restarts.times, restarts.same_cause, restarts.without_gain) == (3, 3, 2)
        assert (restarts.furthest_step, restarts.limit, found.ending) == (8, -1, None)
        assert restarts.cause.line == TRUNCATED
    restarts = facts_of(watched(parts, tail), 90).restarts
    assert restarts.age_s == 10 and restarts.lost_s >= 60


def test_restarts_that_get_further_are_no_loop():
    assert facts("".join(attempt(1, 1, 8) + attempt(2, 6, 20))).restarts.without_gain == 0
    text = "".join(attempt(1, 1, 8) + attempt(2, 6, 8, "KeyError: 'y'"))
    assert (facts(text).restarts.without_gain, facts(text).restarts.same_cause) == (1, 1)
    assert facts(text + worker(13, steps(6, 10))).restarts.without_gain == 0


@pytest.mark.parametrize(("lines", "activity"), [(0, "bar"), (9, None)])
def test_a_bar_with_no_total_is_over_once_other_lines_follow(lines, activity):
    text = steps(0, 9) + "156it [00:01, 120.59it/s]\n" + "a row of a report\n" * lines
    assert facts(text).activity == activity


def test_a_list_of_compilers_is_no_compilation():
    assert facts("PyTorch compiling details: PyTorch built with:\n").activity is None
    assert facts("Compiling the model\n").activity == "compilation"


def test_the_lines_of_ray_stop_are_no_wait():
    assert facts("INFO scripts.py:1098 -- 1/1 stopped.\n" * 9).repeated_line is None


def test_waiting_for_room_is_no_restart():
    said = "[FailurePolicy] RETRY\n  Source: controller\n  Error count: 1 (max allowed: inf)\n"
    assert facts(worker(9, said)).restarts is None


def test_torchrun_restarts_without_saying_so():
    failed = steps(1, 7) + rank(1, trace(TRUNCATED)) + child_failed(1).partition("Traceback")[0]
    found = facts(failed * 3 + steps(1, 3))
    assert (found.ending, found.earlier_runs) == (None, ())
    assert (found.restarts.times, found.restarts.without_gain) == (3, 2)
    assert found.restarts.cause.line == TRUNCATED
    assert facts(failed * 3 + child_failed(1)).ending == "failed"


def test_an_error_that_repeats_is_counted_once_each_time():
    parts = [worker(5, CAUGHT) + steps(n, n + 2) for n in range(0, 40, 2)]
    for track in (watched(parts, 2000), watched(["".join(parts)])):
        assert facts_of(track, 0).repeated_error[:2] == ("ZeroDivisionError: division by zero", 20)
    assert facts("".join(parts) + steps(40, 200)).repeated_error is None
    finished = facts("".join(parts) + "FL finished in 5.8\n")
    assert (finished.ending, finished.repeated_error.times) == ("finished", 20)
    assert facts(steps(0, 2) + "".join(worker(n, CAUGHT) for n in (1, 2, 3))).repeated_error is None


@pytest.mark.parametrize(
    "text, times, advice",
    [
        ("Using /c/torch_extensions/py311 as PyTorch extensions root...\n", 1, "lock file"),
        ("Waiting in store based barrier to initialize process group\n" * 4, 4, "not joined"),
        ("2 of 4 workers have not yet joined\n", 1, "not joined"),
        ("a.py:7: UserWarning: a kernel was not registered to the Autograd key\n" * 3, 3, None),
        ("wandb: (3) Don't visualize my results\nwandb: Enter your choice: ", 1, "keyboard"),
        ("-> loss.backward()\n(Pdb) ", 1, "keyboard"),
        ("GET a failed\nRetrying in 8s [Retry 3/5].\n" * 5 + "GET a failed\n", 5, "reached"),
        (steps(0, 3) + "No available shared memory broadcast block found in 60 s\n" * 2, 2, "vLLM"),
        ("a stage begins\n" * 4 + "scoring\n" * 200 + "a stage begins\n" * 4, 4, None),
        ("".join(f"polling the queue, {n} s so far\n" for n in range(8, 12)), 4, None),
    ],
)
def test_the_line_that_a_log_ends_in(text, times, advice):
    line = facts(text).repeated_line
    assert line.times == times
    assert advice in line.advice if advice else line.advice is None


@pytest.mark.parametrize(
    "text",
    [
        "Using /c/torch_extensions/py311 as PyTorch extensions root...\nEmitting ninja\n",
        "Retrying in 8s\n" * 5 + steps(0, 1),
        "(autoscaler +9s) Error: No available node types can fulfill resource request\n" * 5,
    ],
)
def test_a_wait_that_is_over_or_another_jobs(text):
    assert facts(text)[2:5] == (None, None, None)


def test_other_jobs_lines_are_left_out():
    def is_own(ip, pid):
        return (ip, pid) == ("10.0.0.1", 51)

    text = worker(51, steps(0, 3)) + worker(52, steps(0, 90))
    track = follow(None, text, 0, 0, is_own=is_own)
    track = follow(track, text + worker(52, steps(90, 95)), 60, 0, is_own=is_own)
    assert (progress_of(track, 60).step, progress_of(track, 60).age_s) == (2, None)
    assert facts_of(track, 60).silent_s == 60


def test_collectives_over_sockets():
    assert facts("a:1:1 [0] NCCL INFO Using network Socket\n").tcp_collectives
    assert not facts("a:1:1 [0] NCCL INFO Using network IB\n").tcp_collectives


def test_an_evaluation_has_its_counts():
    progress = progress_of(follow(None, steps(0, 3) + bar("Evaluating", 3, 8, 1), 0), 0)
    assert (progress.activity, progress.activity_done, progress.activity_total) == (
        "evaluation",
        3,
        8,
    )


def timed(saves_s, unread=()):
    """Steps of 2 s, of 1000, and a save after each tenth."""
    text, now = "", 0
    for step in range(1, 10 * len(saves_s) + 3):
        now += 2
        if step not in unread:
            text += f"2026-01-02 10:{now // 60:02}:{now % 60:02} step {step}/1000 loss 1\n"
        if step % 10 == 0 and saves_s[step // 10 - 1]:
            text += "Saving checkpoint to out\n"
            now += saves_s[step // 10 - 1]
    return progress_of(follow(None, text + "Saving checkpoint\n", 0), 0)


def test_time_left_counts_the_saves_that_recur():
    assert timed([0] * 4).eta_s == 958 * 2
    progress = timed([10] * 4)
    assert (progress.eta_s, progress.slow_steps, progress.usual_pause_s) == (958 * 3, 0, 10)
    assert (progress.step_s, progress.mean_step_s) == (2, 3)


def test_saves_among_lines_that_were_not_read_are_not_taken_for_one():
    progress = timed([10] * 8, unread=range(16, 55))
    assert (progress.mean_step_s, progress.usual_pause_s) == (3, 10)


def test_saves_that_have_grown_slow_the_steps():
    progress = timed([10, 10, 10, 60, 60, 60])
    assert (progress.usual_phases_s, progress.phases_s) == ({"checkpoint": 1}, {"checkpoint": 6})
    assert (progress.usual_step_s, progress.step_s, progress.slow_steps) == (3, 8, 20)


def test_time_left_counts_a_trainers_own_long_steps():
    text = "".join(verl(n, 100 if n % 5 == 0 else 20) for n in range(1, 23))
    progress = progress_of(follow(None, "Total training steps: 122\n" + text, 0), 0)
    assert progress.eta_s == 100 * 36


def test_time_left_covers_all_the_epochs_where_their_number_is_known():
    def left(title):
        progress = progress_of(follow(None, bar(title, 20, 50, 1), 0), 0)
        return progress.eta_s, progress.total_epochs

    assert (left("Epoch 2/4"), left("Epoch 2")) == ((130, 4), (30, None))


def test_a_jobs_files_are_read_as_one():
    err = follow(
        None, bar("Training Progress", 3, 90, 9) + "\nNCCL INFO Using network Socket", 0, 9
    )
    tracks = [err, follow(None, verl(3) + "waiting\n", 0, 1)]
    assert progress_of_all(tracks, 0)[:2] == (3, 90)
    joined = facts_of_all(tracks, 0)
    assert (joined.last_line, joined.silent_s, joined.tcp_collectives) == ("waiting", 1, True)


@pytest.mark.parametrize(
    ("before", "after", "is_kept"), [(9, 32, True), (9, 33, False), (0, 2, False)]
)
def test_an_error_that_only_a_queue_outlasted(before, after, is_kept):
    died = "Exception in thread Thread-1 (produce):\n" + trace(TRUNCATED, "produce")
    error = facts(steps(1, before + 1) + died + steps(before + 1, before + after + 1)).last_error
    assert (error and error.line) == (TRUNCATED if is_kept else None)


def test_a_restart_whose_traceback_ray_holds_back_keeps_the_last_cause():
    bare = "[FailurePolicy] RETRY\nray.train.WorkerGroupError: failed due to worker errors:\n"
    text = "".join(attempt(1, 1, 8) + attempt(2, 6, 8)) + worker(13, steps(6, 9))
    restarts = facts(text + worker(9, bare, "TrainController")).restarts
    assert (restarts.times, restarts.cause.line) == (3, TRUNCATED)


@pytest.mark.parametrize(("frame", "is_kept"), [("produce", True), ("ray/train/a.py:ask", False)])
def test_a_librarys_own_time_out_is_not_kept(frame, is_kept):
    assert bool(facts(worker(5, trace("GetTimeoutError: late", frame))).last_error) == is_kept


def test_an_error_is_kept_while_the_lines_after_it_only_repeat():
    text = steps(1, 9) + worker(5, trace(TRUNCATED, "produce"))
    assert facts(text + "".join(f"buffer has 0 after {n}s\n" for n in range(99))).last_error
    assert not facts(text + "".join(f"{'x' * n} {'y' * (40 - n)}\n" for n in range(40))).last_error
