"""The table, the findings, --check, --why and --report say the same of a job, at any interval."""

import json
import random

import pytest

from raytop import export
from raytop.findings import check_status
from raytop.model import Cause, LogFacts, Restarts
from raytop.report import build_report, report_json
from raytop.views import jobs, why
from tests.health.support import (
    DEADLOCK,
    GRADER,
    IDLE,
    RANK_0_IDLE,
    RANK_2_IDLE,
    RESTING,
    UNPOWERED,
    WAIT,
    WAITING,
    WORK,
    WORKING,
    Screen,
    stepped,
    stuck_in,
    undated,
)

INTERVALS = range(1, 61)
STALL_KINDS = {"job_stalled", "hang_suspected", "job_restarting"}
READINGS = [WORKING, WAITING, RESTING, RANK_0_IDLE, RANK_2_IDLE, [UNPOWERED] * 4, ()]
STACKS = [None, None, DEADLOCK, GRADER, stuck_in("load (t.py:3)"), stuck_in("save (t.py:9)", 0)]
LOOP = LogFacts(restarts=Restarts(2, Cause("OSError"), 2, 9000, 2))


@pytest.mark.parametrize("interval_s", INTERVALS)
def test_every_output_says_the_same(interval_s):
    pick = random.Random(interval_s)
    screen, snapshots, stalls = Screen(interval_s), [], 0
    for step in (0, 7, 50):
        silent_s, activity = pick.choice([0, 20, 170, 2000]), pick.choice([None, "checkpoint"])
        kind, facts = pick.choice([stepped, undated, None]), pick.choice([None] * 5 + [LOOP])
        for look in range(4):
            progress = kind and kind(silent_s + look * interval_s, step, activity=activity)
            looked = (progress, pick.choice(READINGS), pick.choice(STACKS))
            state = screen.see(*looked, log_facts=facts).state
            seen, is_stalled = screen.cluster, screen.health.state == "stalled"
            headline = why.page(seen, "rl", 3600, 1000)[0][0][0]
            assert (state == "stalled") == is_stalled
            assert (jobs.status_word(screen.job) == "STALLED") == is_stalled
            assert headline.startswith("rl is STALLED") == is_stalled
            assert bool(STALL_KINDS & set(screen.warnings)) == is_stalled
            assert check_status(seen) == 1 or not is_stalled
            assert state != "progressing" or (progress and progress.age_s is not None)
            stalls += is_stalled
            snapshots.append(seen)
    assert export.from_json(export.to_json(seen)).jobs[0].diagnosis == screen.job.diagnosis
    report = json.dumps(json.loads(report_json(build_report(snapshots))))
    assert any(f'"{kind}"' in report for kind in STALL_KINDS) == bool(stalls)


def first_warning_s(interval_s, look, longest_s):
    """When the first warning comes, and its kind. `look` gives the progress and the readings."""
    screen = Screen(interval_s)
    for now_s in range(0, longest_s + 1, interval_s):
        screen.see(*look(now_s))
        if screen.warnings:
            return (now_s, *screen.warnings)
    return None, None


def straggles(now_s):
    readings = RANK_2_IDLE if now_s % 7 else (WAIT, WAIT, WORK, WAIT)
    return stepped(now_s % 7, 100 + now_s // 7, 7), readings


def rests(now_s):
    """Each of its 20 s steps ends in 6 s with one rank idle, and a different one each time."""
    last = [IDLE if rank == now_s // 20 % 4 else WAIT for rank in range(4)]
    return stepped(now_s % 20, 100 + now_s // 20, 20), last if now_s % 20 > 13 else WORKING


@pytest.mark.parametrize("interval_s", INTERVALS)
def test_no_interval_turns_a_rule_off(interval_s):
    for look, kind, needs_s, looks in (
        (lambda s: (stepped(s), RANK_2_IDLE), "job_stalled", 30, 1),
        (lambda s: (undated(s), RANK_2_IDLE), "job_stalled", 30, 1),
        (lambda s: (None, RANK_2_IDLE), "job_stalled", 60, 1),
        (straggles, "slow_rank", 30, 2),
    ):
        at_s, found = first_warning_s(interval_s, look, needs_s + 8 + looks * interval_s)
        assert (found, at_s >= needs_s) == (kind, True)
    assert first_warning_s(interval_s, rests, max(80, 12 * interval_s)) == (None, None)
