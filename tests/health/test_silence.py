"""Each row of the tables of silence, and each threshold of a job's health, from both sides."""

import math

import pytest

from raytop.health import silence
from raytop.model import Stacks
from tests.health.support import (
    DEADLOCK,
    GRADER,
    IDLE,
    RANK_0_IDLE,
    RANK_2_IDLE,
    RESTING,
    UNPOWERED,
    WAITING,
    WORK,
    WORKING,
    Screen,
    state,
    stepped,
    stuck_in,
    undated,
)
from tests.support.findings import START

LOADS, SAVES = stuck_in("load (t.py:3)"), stuck_in("save_model (t.py:9)")
SAVING, EVALUATING = {"activity": "checkpoint"}, {"activity": "evaluation"}
UNTIMED = {"step_s": None}

# The silence from which it is stalled; its progress, readings and stacks.
STALLS = [
    (math.inf, {"total_steps": 7}, WORKING, None),
    (600, {"step": 0}, RANK_2_IDLE, None),
    (120, SAVING, RANK_2_IDLE, None),
    (30, {}, RANK_2_IDLE, None),
    (30, EVALUATING, RANK_2_IDLE, None),
    (30, {"longest_interval_s": 900}, RANK_2_IDLE, None),
    (60, {"step_s": 20}, RANK_2_IDLE, None),
    (360, {"interval_s": 300, **UNTIMED}, RANK_2_IDLE, None),
    (30, {}, (UNPOWERED, UNPOWERED, (0, None), UNPOWERED), None),
    (math.inf, UNTIMED, WORKING, None),
    (1800, {}, WORKING, None),
    (1800, {}, (IDLE, IDLE, IDLE, WORK), None),
    (180, EVALUATING, RANK_0_IDLE, None),
    (600, SAVING, RANK_0_IDLE, None),
    (60, {"usual_pause_s": 4, **SAVING}, RANK_0_IDLE, None),
    (200, {"usual_pause_s": 40, **SAVING}, RANK_0_IDLE, None),
    (600, {"activity": "bar"}, RESTING, None),
    (1800, SAVING, RESTING, None),
    (1800, UNTIMED, RESTING, None),
    (600, {}, [UNPOWERED] * 4, None),
    (600, {}, [(None, None)] * 4, None),
    (600, {"step": 50}, RESTING, None),
    (600, {"step": 49}, RESTING, None),
    (60, {"step": 48}, RESTING, None),
    (180, {}, RANK_0_IDLE, None),
    (60, {}, RESTING, None),
    (60, {}, WAITING, None),
    (60, {}, (), None),
    (1500, {"step_s": 300}, RESTING, None),
    (400, {"longest_interval_s": 200}, RESTING, None),
    (8, {}, WAITING, DEADLOCK),
    (8, {"interval_s": 100, **SAVING}, WAITING, DEADLOCK),
    (20, {"step_s": 10}, WAITING, DEADLOCK),
    (1800, {}, WORKING, DEADLOCK),
    (60, {}, (), SAVES),
    (8, {}, (), LOADS),
    (8, EVALUATING, RANK_2_IDLE, stuck_in("evaluate (t.py:3)")),
    (600, {"step": 50}, (), stuck_in("save_model (t.py:9)", 0)),
    (30, {}, RESTING, GRADER),
    (60, {"step": 50}, (), stuck_in("load (t.py:3)", 0)),
    (60, EVALUATING, RANK_0_IDLE, stuck_in("evaluate (t.py:3)", 0)),
]
ROWS = [
    (1800, {"unit": "row", **UNTIMED}, WORKING, None),
    (120, {"unit": "row", **UNTIMED}, (), GRADER),
    (600, {"unit": "row", **UNTIMED}, RESTING, None),
]


@pytest.mark.parametrize(("stalled_s", "fields", "readings", "stacks"), STALLS + ROWS)
def test_the_less_the_evidence_the_longer_it_waits(stalled_s, fields, readings, stacks):
    screen = Screen()
    before = screen.see(stepped(min(stalled_s - 1, 7000), **fields), readings, stacks)
    assert (before.state != "stalled", screen.warnings) == (True, {})
    if stalled_s < math.inf:
        assert state(stepped(stalled_s, **fields), readings, stacks) == "stalled"


def test_every_row_is_tried_above(monkeypatch):
    used, choose = set(), silence.allowance

    def noting(table, evidence):
        row = choose(table, evidence)
        used.add(row and row.when)
        return row

    monkeypatch.setattr(silence, "allowance", noting)
    for _, fields, readings, stacks in [*STALLS, *ROWS]:
        state(stepped(20, **fields), readings, stacks)
    assert used >= {row.when for row in silence.BY_GPUS + silence.BY_STACKS}


@pytest.mark.parametrize(
    ("proved_s", "fields", "readings"),
    [
        (10, {}, WORKING),
        (60, {"step_s": 20}, WORKING),
        (30, {"step_s": 20}, WAITING),
        (5, {}, RANK_2_IDLE),
        (30, UNTIMED, WORKING),
        (300, {"longest_interval_s": 200}, RESTING),
        (3600, {"longest_interval_s": 70000}, RESTING),
        (1799, EVALUATING, WORKING),
        (600, SAVING, RESTING),
        (60, SAVING, RANK_0_IDLE),
        (100, {"usual_pause_s": 40, **SAVING}, RESTING),
        (30, SAVING, RANK_2_IDLE),
        (30, EVALUATING, RANK_0_IDLE),
        (30, {"activity": "bar"}, RESTING),
        (30, {"activity_total": 4, **EVALUATING}, RESTING),
        (200, {"activity_total": 100, "usual_pause_s": 10_000, **EVALUATING}, RESTING),
    ],
)
def test_progress_needs_a_recent_step_or_a_pause_within_its_time(proved_s, fields, readings):
    assert state(stepped(proved_s, **fields), readings) == "progressing"
    assert state(stepped(proved_s + 1, **fields), readings) in ("unknown", "stalled")


def test_busy_gpus_are_no_progress():
    for progress in (None, stepped(120), undated(0), undated(0, **EVALUATING)):
        diagnosis = Screen().see(progress, WORKING)
        assert diagnosis.state == "unknown"
        assert "its GPUs are at work" in diagnosis.summary


def test_an_old_read_of_the_log_proves_nothing():
    read = [stepped(0, most_age_s=age_s, data_age_s=age_s) for age_s in (120, 121)]
    assert [state(each, WORKING) for each in read] == ["progressing", "unknown"]


def test_heavy_writing_may_be_a_save():
    rates = [{"disk_write_bytes_per_s": rate} for rate in (49e6, 50e6)]
    assert [state(stepped(300), RESTING, machine=each) for each in rates] == ["stalled", "unknown"]


@pytest.mark.parametrize(
    ("stalled_s", "fields", "stacks"),
    [
        (8, {"interval_s": 400, "stride": 10}, DEADLOCK),
        (8, {"interval_s": 5}, LOADS),
        (8, {"interval_s": 400}, LOADS),
        (24, {"interval_s": 20, "stride": 10}, LOADS),
        (80, {"interval_s": 400, "stride": 10}, LOADS),
        (8, {}, stuck_in("train_fn_with_final_checkpoint_flush (ray/train/worker.py:169)")),
    ],
)
def test_behind_closed_ports_stacks_settle_it_soon(stalled_s, fields, stacks):
    states = [state(undated(s, **fields), (), stacks) for s in (stalled_s - 1, stalled_s)]
    assert states == ["unknown", "stalled"]


def test_stacks_count_for_the_silence_at_their_own_time():
    screen = Screen()
    assert screen.see(stepped(20), (), Stacks(START - 13, LOADS)).state == "unknown"
    assert screen.health.needs_stacks
    assert state(stepped(20), (), Stacks(START - 12, LOADS)) == "stalled"
    assert Screen().see(stepped(20), (), Stacks(START - 30, LOADS)).suspects == ()


def test_a_stall_is_taken_back_when_readings_come_but_not_when_they_go():
    screen, unread = Screen(), [(None, None)] * 4
    assert screen.see(stepped(700), unread).state == "stalled"
    assert (screen.see(stepped(705), WORKING).state, screen.warnings) == ("unknown", {})
    screen = Screen()
    states = [screen.see(stepped(90), each).state for each in (RESTING, unread)]
    assert states == ["stalled", "stalled"]


def test_an_evaluation_lasts_for_as_long_as_its_bar_moves():
    def evaluating(age_s, done):  # other lines keep the log new
        return stepped(age_s, log_age_s=0, activity_done=done, activity_total=900, **EVALUATING)

    screen = Screen()
    diagnosis = screen.see(evaluating(5000, 3), WORKING)
    assert diagnosis.state == "progressing"
    assert "it is evaluating (3 of 900)" in diagnosis.evidence[0]
    states = [screen.see(evaluating(5005 + s, 4), RANK_2_IDLE).state for s in range(0, 45, 5)]
    assert (states[0], states[-1]) == ("progressing", "stalled")
