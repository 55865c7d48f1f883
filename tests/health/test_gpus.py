"""What one look, or a few, at a job's GPUs shows. Each threshold is tried from both sides."""

import pytest

from raytop.findings import check_status
from raytop.health import gpus
from raytop.model import Rank, TrainRun
from tests.health.support import (
    IDLE,
    RANK_0_IDLE,
    UNPOWERED,
    WAIT,
    WORK,
    WORKING,
    Screen,
    ranks,
    stepped,
)
from tests.support.findings import cluster, once


def sample(*readings, name="H100"):
    machine = ranks(*readings)
    machine = machine._replace(gpus=tuple(gpu._replace(name=name) for gpu in machine.gpus))
    return gpus.sample(gpus.peer_groups(cluster(machine)))


@pytest.mark.parametrize(
    ("readings", "state"),
    [
        ([(4.9, 90)] * 2, "idle"),
        ([(5, 90)] * 2, "working"),
        ([(94.9, 130)] * 2, "working"),
        ([(95, 130)] * 2, "waiting"),
        ([WAIT], "unclear"),
        ([UNPOWERED] * 2, "unclear"),
        ([WORK, (None, None)], None),
    ],
)
def test_the_state_of_a_jobs_gpus(readings, state):
    assert sample(*readings).state == state


@pytest.mark.parametrize(
    ("name", "watts", "state"),
    [("B200", 197, "waiting"), ("A100-SXM4-80GB", 150, "working"), ("Tesla T4", 40, "unclear")],
)
def test_it_depends_on_the_card(name, watts, state):
    assert sample(*[(100, watts)] * 2, name=name).state == state


def test_on_any_card_a_far_lower_power_than_a_peers_is_a_wait():
    awaited = [sample((100, 250), (100, watts), name="A40").awaited for watts in (99, 100)]
    assert awaited == [{"a:0"}, set()]


@pytest.mark.parametrize(
    ("peers", "own", "is_behind"), [(90, 65, True), (90, 66, False), (50, 9, True), (49, 9, False)]
)
def test_a_gpu_that_is_behind(peers, own, is_behind):
    assert bool(sample(*[(peers, 500)] * 3, (own, 500)).behind) == is_behind


@pytest.mark.parametrize(
    ("powers", "warns"),
    [((299,), True), ((300,), False), ((250, 277), True), ((250, 279), False)],
)
def test_a_drop_in_power_must_be_deep_and_flat(powers, warns):
    screen = Screen(interval_s=30)
    screen.see(None, [(100, 600)] * 2)
    for watts in (powers * 7)[:7]:
        assert screen.warnings == {}
        screen.see(None, [(100, watts)] * 2)
    assert ("hang_suspected" in screen.warnings) == warns


def test_a_slow_rank_is_forgotten_after_a_minute_of_even_readings():
    screen, found = Screen(), []
    for look in range(30):
        screen.see(stepped(0, 100 + look), (WAIT, WAIT, IDLE, WAIT) if look < 20 else WORKING)
        found.append(
            [each.severity for each in screen.cluster.findings if each.kind == "slow_rank"]
        )
    assert found == [[]] * 2 + [["info"]] * 4 + [["warning"]] * 19 + [[]] * 5


def test_a_slowed_job_is_a_warning_after_half_a_minute_of_slow_steps():
    def warnings(step_s):
        screen = Screen()
        screen.see(stepped(0, 40, step_s, usual_step_s=1, slow_steps=3), WORKING)
        return list(screen.warnings)

    assert (warnings(9.9), warnings(10)) == ([], ["job_slowed"])


@pytest.mark.parametrize(("others", "is_slow"), [(26, True), (25.9, False)])
def test_a_rank_that_waits_less_in_trains_report(others, is_slow):
    waits = tuple(Rank(n, sync_percent=each) for n, each in enumerate((others, 1)))
    assert bool(once(cluster(train_runs=[TrainRun("sft", ranks=waits)]))) == is_slow


@pytest.mark.parametrize(("activity", "kinds"), [(None, ["slow_rank"]), ("checkpoint", [])])
def test_rank_0_is_not_slow_for_the_saves_that_its_log_names(activity, kinds):
    screen = Screen()
    for look in range(12):  # the log shows only some of the saves that the readings do
        screen.see(stepped(0, 10 * look + 1, activity=None if look % 5 else activity), RANK_0_IDLE)
    assert list(screen.warnings) == kinds


def test_check_is_never_0_while_the_page_says_slow():
    screen, seen = Screen(), []
    for look in range(7):
        state = screen.see(stepped(0, 10 + look), (WAIT, WAIT, IDLE, WAIT)).state
        seen.append((state, check_status(screen.cluster)))
    assert seen == [("progressing", 0)] * 2 + [("slow", 3)] * 4 + [("slow", 1)]
    assert screen.job.diagnosis.kinds == ("gpu_outlier", "slow_rank")


@pytest.mark.parametrize(
    ("turns", "steps_a_look", "state"),
    [
        ([WORKING, *[(IDLE, IDLE, WORK, IDLE)] * 4], 1, "slow"),
        ([(IDLE, IDLE, WORK, IDLE)], 1, "progressing"),  # the others may be spare
        ([WORKING, *[(IDLE, IDLE, WORK, IDLE)] * 4], 0, "progressing"),  # one step's long tail
        ([WORKING, (IDLE, IDLE, WORK, IDLE), (IDLE, WORK, IDLE, IDLE)], 1, "progressing"),
    ],
)
def test_a_worker_whose_peers_rest_until_it_is_done(turns, steps_a_look, state):
    screen = Screen()
    for look in range(10):
        said = screen.see(stepped(0, 10 + look * steps_a_look), turns[look % len(turns)])
    assert (said.state, [each.rank for each in said.suspects]) == (state, [2] * (state == "slow"))
