"""What a user reads of the recorded workloads."""

import re

import pytest

from raytop import cli
from tests.support import run_raytop
from tests.support.replay import RECORDINGS, Replay
from tests.support.screens import InProcess, opener


@pytest.fixture(scope="module")
def training():
    with Replay(RECORDINGS / "workloads/training") as replay:
        yield ("--master", replay.url, "--timeout", "60")


@pytest.fixture(scope="module")
def services():
    with Replay(RECORDINGS / "workloads/services") as replay:
        yield ("--master", replay.url, "--timeout", "60")


@pytest.fixture
def opened():
    with opener(InProcess) as made:
        yield made


@pytest.fixture
def printed(capfd):
    def run(*flags):
        assert cli.main(list(flags)) == 0
        return capfd.readouterr().out

    return run


def test_a_tasks_error_is_the_culprits_though_its_peers_failed_more_often(training, printed):
    said = printed(*training, "--view", "tasks", "--job", "bare-buried")
    assert re.search(r"^bare-buried +Trainer.fit .* ValueError: corrupt sample", said, re.M)


def test_why_counts_the_gpus_that_it_cannot_place(training, printed):
    assert "its GPUs: 4 idle, 2 unknown" in printed(*training, "--why", "rl-stall")


def test_a_gpu_that_either_of_two_jobs_has_reserved_names_both(training, opened):
    screen = opened(*training, "--view", "gpus", "--filter", "gpu-c:6", size=(160, 50))
    screen.see("reserved")
    screen.press("Enter")
    screen.see("rl-stall", "rl-healthy", "does not say which")


def test_a_narrow_window_keeps_a_deployments_error(services, opened):
    screen = opened(*services, "--view", "serve")
    screen.until(lambda text: re.search("DEPLOY_FAILED.*FileNotFoundError", text), "the error")


def test_a_replica_is_named_by_its_deployment_and_is_not_called_idle(services, printed):
    said = printed(*services, "--view", "actors", "--filter", "name=overloaded/* owner=serve")
    assert re.search(r" overloaded/Chat#\w+ +ALIVE .* serve loop$", said, re.M)


def test_a_gpu_with_a_warning_is_marked_without_colour(opened, printed):
    flags = ("--demo", "--view", "gpus", "--filter", "node=gpu-05")
    opened(*flags).until(lambda text: re.findall(r"gpu-05:(\d)!", text) == ["6"], "one mark")
    assert "gpu-05:6!" not in printed(*flags)


def test_the_overview_marks_it_once(opened):
    screen = opened("--demo", "--filter", "node=gpu-05", size=(160, 50))
    screen.until(lambda text: re.search(r" 6! .* not allocated", text), "one mark")


def test_a_jobs_detail_names_keys_and_not_flags(opened):
    screen = opened("--demo", "--view", "jobs", "--filter", "distill", size=(160, 50))
    screen.see("STALLED")
    screen.press("Enter")
    screen.see("(the key s) shows where each worker is")
    screen.press("s")
    screen.see("Shards.__getitem__", "q quit")


def test_a_node_shows_no_memory_as_allocated_where_none_is(opened):
    screen = opened("--demo", "--view", "nodes", "--filter", "gpu-01", size=(160, 50))
    screen.see("gpu-01 ")
    screen.press("Enter")
    screen.see("allocated   8/8 GPU")
    assert not re.search(r"0B/|accelerator_type", screen.text())


@pytest.mark.parametrize(
    "flags, said",
    [
        (("--why", "--format", "csv"), "--why prints text or JSON, and not --format csv"),
        (("--report", "--format", "log"), "--report prints text or JSON, and not --format log"),
        (("--report", "--why"), "--report cannot be used with --why"),
    ],
)
def test_a_refusal_names_only_flags_that_were_given(flags, said):
    assert said in run_raytop("--replay", "run.jsonl", *flags).stderr
