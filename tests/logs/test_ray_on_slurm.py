"""A batch script runs Ray's nodes as steps, and Slurm ends these when the script ends."""

import pytest

from raytop.logs.cause import failure_in
from raytop.logs.progress import facts_of_all, follow
from tests.logs.samples import (
    HEAD_GONE,
    NODE_DEAD,
    START,
    actor_died,
    chatter,
    steps,
    task_error,
    trace,
    worker,
)
from tests.logs.test_facts import facts
from tests.logs.test_runs import each

DRIVER = "INFO worker.py:1831 -- Connecting to existing Ray cluster at address: a:6379...\n"
NODE = "SUCC scripts.py:1265 -- Ray runtime started.\n"
EXITED = "srun: error: n2: task 0: Exited with exit code 1\n"
KILLED = "srun: error: n2: task 0: Killed\n"
SEGFAULT = "srun: error: n1: task 0: Segmentation fault\n"
FAILED = "FAILED (non-zero exit code or other failure mode)"


def tidy_up(how="CANCELLED AT 2026-01-02T10:00:00", last=KILLED):
    return (
        "srun: Job step aborted: Waiting up to 32 seconds for job step to finish.\n"
        f"slurmstepd-n2: error: *** STEP 7.1 ON n2 {how} ***\n"
        f"INFO node.py:719 -- Node ab12 received SIGTERM. Draining for up to 30.0 seconds.\n{last}"
    )


def died(process):
    return f"2026-01-02 10:00:00,000\tERR scripts.py:86 -- {process} [exit code=-9]\n{EXITED}"


def facts_of_two(out, err):
    return facts_of_all([follow(None, out, 0, 9), follow(None, err, 0, 0)], 0)


@pytest.mark.parametrize("start", [DRIVER, NODE])
@pytest.mark.parametrize("last", [KILLED, EXITED])
def test_the_end_of_rays_steps_says_only_that_the_job_is_over(start, last):
    found = facts(start + steps(0, 9) + tidy_up(last=last))
    assert (found.ending, found.has_epilogue) == (None, True)


@pytest.mark.parametrize(
    ("then", "ending"),
    [
        ("step 9/9 loss 0.1\n" + tidy_up(), "finished"),
        (tidy_up(FAILED), "failed"),
        (KILLED + tidy_up(), "failed"),
        (tidy_up(last=SEGFAULT), "failed"),
        (SEGFAULT + steps(9, 20) + tidy_up(), "failed"),
        (tidy_up(last="srun: error: n2: task 0: Out Of Memory\n"), "failed"),
        (tidy_up("CANCELLED AT 2026-01-02T10:00:00 DUE TO TIME LIMIT"), "time_limit"),
        ("error: *** JOB 7 ON n1 CANCELLED AT 2026-01-02T10:00:00 ***\n" + tidy_up(), "cancelled"),
        ("*** SIGTERM received at time=1 on cpu 0 ***\n" + tidy_up(), "cancelled"),
    ],
)
def test_other_lines_say_how_it_ended(then, ending):
    assert facts(DRIVER + steps(0, 9) + then).ending == ending


def test_a_step_that_outlasts_its_cancellation_was_not_killed_for_memory():
    assert facts(steps(0, 9) + tidy_up()).ending == "cancelled"


def test_slurms_kill_does_not_hide_a_workers_death():
    assert failure_in(DRIVER + steps(0, 9) + actor_died(5) + tidy_up(FAILED)).pid == 5


def test_the_heads_death_is_the_cause_of_the_drivers():
    cause = failure_in(DRIVER + died("gcs_server") + HEAD_GONE + tidy_up(FAILED))
    assert (cause.line, cause.kind) == ("gcs_server [exit code=-9]", "node")


@pytest.mark.parametrize(("then", "ending"), [(steps(9, 20), None), ("", "failed")])
def test_a_job_may_outlive_a_node(then, ending):
    assert facts(DRIVER + steps(0, 9) + died("raylet") + then).ending == ending


@pytest.mark.parametrize(("start", "ending"), [(NODE, "finished"), ("", "cancelled")])
def test_only_stdout_may_show_that_the_steps_were_rays(start, ending):
    err = tidy_up(last=EXITED + KILLED)
    assert facts_of_two(start + "Job 'a' succeeded\n", err).ending == ending


def test_the_last_line_is_the_jobs_and_not_rays():
    assert facts_of_two("kept 9 rows\n", DRIVER + tidy_up()).last_line == "kept 9 rows"
    assert "Connecting" in facts_of_two("kept 9 rows\n", DRIVER).last_line


def test_a_node_that_did_not_start_is_no_earlier_run():
    error = "slurmstepd-n2: error: execve(): ray: No such file or directory\n"
    assert facts(NODE + EXITED + error + DRIVER + START + "Reserving\n").earlier_runs == ()
    assert facts(NODE + EXITED + error + DRIVER + START + steps(0, 9)).ending is None
    assert facts(NODE + START + trace("KeyError: 'y'") + START).earlier_runs == ("failed",)
    assert facts(NODE + trace("KeyError: 'y'") + START).ending is None


def test_a_lost_object_points_to_the_node_that_died():
    lost = trace("ray.exceptions.ObjectReconstructionFailedError: Failed to retrieve object ab.")
    assert failure_in(DRIVER + NODE_DEAD + lost).kind == "node"


@pytest.mark.parametrize(
    ("end", "ending"),
    [
        ("Exit code: 0\n", "finished"),
        ("Exit code: 1\n", "failed"),
        ("Preprocessing exit code: 0\n", None),
        (each("step {n}/90 loss 0.5", 1, 9) + "Exit code: 0\n", None),  # of `tee`, after a kill
        ("rsync exit code: 23\n", None),
        ("Exit code: 1\nThe tool has failed, so I will\ntry it\nanother way\n", None),
        (worker(5, "Exit code: 1"), None),
        (worker(5, "Exit code: 0"), None),
    ],
)
def test_a_script_may_echo_its_programs_exit_code(end, ending):
    assert facts(DRIVER + end).ending == ending


def test_trials_that_have_started_no_longer_wait():
    text = "Trial status: 3 PENDING\n" + "Trial a_0 started with configuration:\n" * 2
    assert facts(text).trials == {"PENDING": 1, "RUNNING": 2}


def test_a_job_that_goes_on_after_a_step_was_cancelled_is_not_over():
    found = facts(DRIVER + tidy_up() + chatter(9))
    assert (found.has_epilogue, found.last_line) == (False, "uploading part 8 of 9")


def test_a_step_that_was_cancelled_before_the_error_is_quoted():
    cause = failure_in(DRIVER + tidy_up() + actor_died(5) + tidy_up(FAILED, EXITED))
    assert cause.pid == 5 and "Slurm had ended a step: *** STEP 7.1 ON n2 CANCELLED" in cause.note
    assert "Slurm" not in failure_in(DRIVER + actor_died(5) + tidy_up()).note


def test_results_in_stdout_count_when_stderr_says_that_it_is_over():
    out = steps(0, 9) + "Results saved to a.json\n"
    assert facts_of_two(out, DRIVER + tidy_up()).looks_finished
    assert not facts_of_two(out, DRIVER).looks_finished


@pytest.mark.parametrize(("others", "ending"), [("2 TERMINATED | ", "finished"), ("", "failed")])
def test_stderr_lists_only_the_trials_that_failed(others, ending):
    out = f"Trial status: {others}1 ERROR\n│ Trial name   status │\n"
    err = task_error(5, "KeyError: 'y'") + "ERROR tune.py:9 -- Trials did not complete: [a_2]\n"
    assert facts_of_two(out + "Number of errored trials: 1\n", err).ending == ending


@pytest.mark.parametrize(
    ("heading", "then", "has_failed"),
    [
        ("[ERROR] item 3 failed, skipping\n", chatter(9), False),
        ("[ERROR] item 3 failed, skipping\n", "", True),
        ("[WARNING] skipping item 3\n", chatter(9), True),
    ],
)
def test_a_script_may_log_an_error_at_its_top_level_and_go_on(heading, then, has_failed):
    assert bool(failure_in(heading + trace("KeyError: 'y'") + then)) == has_failed


@pytest.mark.parametrize(
    ("function", "name", "kind"),
    [
        ("_execute_child", "conda", "environment"),
        ("_execute_child", "/data/run", "exception"),
        ("load", "conda", "exception"),
    ],
)
def test_a_missing_program_is_told_from_a_missing_file(function, name, kind):
    error = f"FileNotFoundError: [Errno 2] No such file or directory: '{name}'"
    assert failure_in(trace(error, "<module>", f"subprocess.py:{function}")).kind == kind
