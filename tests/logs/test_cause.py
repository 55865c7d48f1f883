import json
import re

import pytest

from raytop.logs.cause import DIED, RAISED, Process, Witness, cause_in, failure_in, is_echo, summary
from tests.logs.samples import (
    CAUGHT,
    FAILED,
    GLOO,
    SEGFAULT,
    SURVIVED,
    actor_died,
    steps,
    task_error,
    under,
)
from tests.support import ROOT

FAILURES = ROOT / "tests" / "data" / "failures"
CASES = json.loads((FAILURES / "cases.json").read_text("utf-8"))


def log_of(name):
    return (FAILURES / f"{name}.log").read_text("utf-8")


@pytest.mark.parametrize("name", CASES)
def test_the_cause_of_each_failure(name):
    case = CASES[name]
    said = summary(cause_in(log_of(name), case["exit_code"]), case["exit_code"])
    assert re.search(case["cause"], said)
    assert not re.search(case["not"], said)


@pytest.mark.parametrize("name", FAILED)
def test_other_frameworks_and_shapes(name):
    text, words, fields = FAILED[name]
    for cause in (cause_in(text, 1), failure_in(text), failure_in(text.replace("\n", "\r\n"))):
        assert cause is not None
        assert words in cause.line
        assert {field: getattr(cause, field) for field in fields} == fields


@pytest.mark.parametrize("name", SURVIVED)
def test_errors_that_a_job_survived_are_no_failure(name):
    assert failure_in(SURVIVED[name]) is None


@pytest.mark.parametrize(
    "name, words, rank, frame",
    [
        ("torchrun_raise", "ValueError: sample 17 has no label", 2, "load (train.py:7)"),
        ("torchrun_segv", "SIGSEGV", 2, None),
        ("torchrun_kill", "SIGKILL", 2, None),
        ("spawn_loader", "FileNotFoundError: [Errno 2]", 1, "__getitem__ (loader.py:4)"),
        ("hydra_buffered", "KeyError: 'lr'", None, "build (hy.py:2)"),
        ("hydra_target", "invalid literal", None, None),
        ("hydra_override", "Could not override 'a.b'", None, None),
        ("group", "ZeroDivisionError", None, "score (group.py:2)"),
        ("pool", "JSONDecodeError", None, "parse (pool.py:2)"),
        ("syn", "SyntaxError", None, "syn.py:1"),
        ("shell_killed", "Killed", None, None),
    ],
)
def test_the_output_of_real_crashes(name, words, rank, frame):
    cause = failure_in((FAILURES.parent / "crashes" / f"{name}.log").read_text("utf-8"))
    assert words in cause.line
    assert (cause.rank, cause.frame) == (rank, frame)


@pytest.mark.parametrize("name", CASES)
def test_a_label_from_srun_changes_no_cause(name):
    code = CASES[name]["exit_code"]
    assert cause_in(under("0: ", log_of(name)), code)[:2] == cause_in(log_of(name), code)[:2]


@pytest.mark.parametrize(
    "text, exit_code, said",
    [
        (steps(0, 9), 3, "exit code 3; no error recognised"),
        (CAUGHT + steps(0, 9), 1, "exit code 1; no error recognised"),
        (CAUGHT, 139, "killed by SIGSEGV (exit code 139); no error recognised"),
        (
            "ERROR: pip's resolver found conflicts\n" + steps(0, 1),
            1,
            "exit code 1; no error recognised",
        ),
        ("", None, "no error recognised"),
        ("ERROR: the manifest is empty\n", 1, "ERROR: the manifest is empty"),
    ],
)
def test_the_last_line_is_not_passed_off_as_the_cause(text, exit_code, said):
    assert summary(cause_in(text, exit_code), exit_code) == said


def test_a_failed_task_explains_its_peers_but_not_a_silent_death():
    raised = Witness(
        Process("Worker", 53), task_error(53, "KeyError: 'y'").partition("Error): ")[2], RAISED
    )
    assert cause_in(task_error(51, GLOO), 1, [raised])[:2] == ("KeyError: 'y'", "exception")
    assert cause_in(actor_died(52), 1, [raised]).pid == 52


def test_a_workers_own_log_explains_its_death():
    cause = cause_in(actor_died(52), 1, [Witness(Process("Worker", 52), steps(0, 5) + SEGFAULT)])
    assert (cause.line, cause.pid) == ("Fatal Python error: Segmentation fault", 52)


def test_a_rank_that_train_killed_before_it_said_why():
    text = (FAILURES.parent / "crashes" / "train_killed_the_culprit.log").read_text("utf-8")
    cause = cause_in(text, 1)
    assert is_echo(cause.line) and "not in the log" in cause.note
    assert (cause.rank, cause.followers) == (None, 2)  # rank 0 is silent too


@pytest.mark.parametrize("others_gb, pid_by_log", [("0.08", 1407), ("9.00", 3657)])
def test_of_several_workers_killed_for_memory_the_jobs_own_is_named(others_gb, pid_by_log):
    text = (FAILURES.parent / "crashes" / "two_killed_for_memory.log").read_text("utf-8")
    text = text.replace("used=0.08GB", f"used={others_gb}GB")
    assert cause_in(text, 1).pid == pid_by_log  # a log alone cannot tell whose it is
    said = text.rpartition("OutOfMemoryError: ")[2].partition("Total non")[0]
    own = Witness(Process("Trainer", 1407, actor_id="ad99"), said, DIED)
    cause = cause_in(text, 1, [own])
    assert (cause.kind, cause.pid, cause.actor_id) == ("host_memory", 1407, "ad99")
