"""Invented logs in the shapes that Ray Train, Data and Serve print on a driver."""

import pytest

from raytop.logs.cause import failure_in
from raytop.logs.lines import parse
from raytop.logs.progress import facts_of, follow, progress_of
from raytop.model import Bar
from tests.logs.samples import GLOO, SEGFAULT, steps, trace, worker
from tests.support import run_raytop

RESULT = "Result(metrics=None, checkpoint=None, error=None, path='/a')\n"
RETRY = "[FailurePolicy] RETRY\n"
FAILED = trace("ray.train.WorkerGroupError: Training failed due to worker errors:")


def facts(text):
    return facts_of(follow(None, text, 0), 0)


def logged(source, *lines):
    return "".join(f"2026-01-02 10:00:00,1\tINFO {source}.py:23 -- {line}\n" for line in lines)


def controller(text):
    return worker(7, text, "TrainController")


@pytest.mark.parametrize(
    ("last", "ending"),
    [
        (RESULT, "finished"),
        (RESULT.replace("error=None", "error=WorkerGroupError('a')"), None),
        (logged("trainer", "Received SIGINT. Gracefully aborting the run"), "interrupted"),
        (logged("scripts", "Got KeyboardInterrupt, shutting down..."), "interrupted"),
    ],
)
def test_the_libraries_own_endings(last, ending):
    assert facts(worker(8, steps(0, 5)) + last).ending == ending


def test_a_bar_that_ray_folded_is_known_to_be_late():
    (line,) = parse(" 84%|## | 27/32 [00:01<00:00, 23.16it/s] [repeated 3x across cluster]\n")
    assert line.repeats == 3


@pytest.mark.parametrize(("said", "epoch"), [("Epoch 2", 2), ("Epoch 2 done", 3)])
def test_steps_after_an_epochs_end_are_the_next_ones(said, epoch):
    lap = "loss: 2.1  [   0/ 704]\nloss: 2.0  [ 320/ 704]\n"
    text = said.replace("2", "1") + f"\n{lap}{said}\n{lap}"
    assert progress_of(follow(None, text, 0), 0).epoch == epoch


def test_the_controller_is_no_rank():
    text = worker(9, SEGFAULT) + worker(8, trace(GLOO, "fit")) + controller(trace(GLOO, "fit"))
    assert failure_in(text + FAILED).followers == 1


def test_a_snippet_that_lacks_its_middle_takes_the_workers_own_frame():
    own = worker(8, trace("KeyError: 'y'", "fit", "validate"))
    snippet = trace("... (Output truncated. See individual worker logs)", "fit")
    last = (
        '  File "/a/site-packages/torch/nn.py", line 9, in forward\n    f()\n' + "KeyError: 'y'\n"
    )
    cause = failure_in(own + FAILED + "[Rank 0,1 Error Snippet]:\n" + snippet + last)
    assert (cause.frame, cause.same_error) == ("validate (train.py:11)", 1)


def test_one_retry_is_told_as_that_and_not_as_an_error_that_repeats(tmp_path):
    retried = controller(RETRY + trace("KeyError: 'y'", "fit") * 3)
    path = tmp_path / "out.log"
    path.write_text(worker(8, steps(0, 5)) + retried + worker(9, steps(3, 9)) + RESULT)
    page = run_raytop("--why", "--log", str(path)).stdout
    assert "it had restarted once" in page
    assert "such an error" not in page


def test_a_dataset_is_placed_by_its_last_stage_until_it_is_done():
    stages = ("Total Progress: 6/15", "Read: 90/90", "MapBatches(f): 24/90", "Write: 6/15")
    report = logged("logging_progress", *stages, "=" * 20)
    assert facts(report).last_bar == Bar(24, 90, "MapBatches(f)")
    assert facts(report).last_line.endswith("Write: 6/15")
    done = report + logged("executor", "Dataset a_0 execution finished in 9.1 seconds")
    assert facts(done).last_bar is None
    assert facts(done + trace("KeyboardInterrupt")).last_bar == Bar(24, 90, "MapBatches(f)")
    assert facts(done + logged("dataset", "Data sink Parquet finished. 90 rows.")).looks_finished


def test_the_help_of_ray_job_submit_is_not_the_jobs_last_line():
    said = ("Job 'a' submitted", "Next steps", "Request the job to be stopped:", "ray job stop a")
    assert facts(logged("cli", *said)).last_line.endswith("Job 'a' submitted")


def reports(first, last):
    return "".join(worker(8, f"Reporting training result {n}: A()") for n in range(first, last + 1))


@pytest.mark.parametrize(
    ("text", "position"),
    [
        (reports(1, 4) + "best_checkpoints=[(C(), {'loss': 1.4, 'epoch': 0})]\n", ("step", 4)),
        (reports(1, 1) + "".join(f"{{'loss': 1, 'epoch': {n}}}\n" for n in range(5)), ("epoch", 4)),
    ],
)
def test_printed_metrics_count_only_if_they_go_on(text, position):
    progress = progress_of(follow(None, text, 0), 0)
    assert (progress.unit, progress.step) == position


def test_an_error_is_old_once_a_retry_has_made_steps():
    failed = reports(1, 3) + worker(8, trace("KeyError: 'y'", "fit")) + controller(RETRY)
    assert facts(failed).last_error.line == "KeyError: 'y'"
    assert facts(failed + reports(4, 5)).last_error is None


def test_an_error_that_ray_data_ignores_is_not_the_last():
    said = logged("state", "A task raised. Ignoring this exception with max_errored_blocks=1.")
    assert facts(said + trace("KeyError: 'y'", "decode") + "3000\n").last_error is None


def test_replicas_that_find_no_room_are_a_wait():
    said = "Deployment 'A' has 1 replicas that have taken more than 30s to be scheduled."
    assert "more than is free" in facts(worker(7, said, "ServeController")).repeated_line.advice
