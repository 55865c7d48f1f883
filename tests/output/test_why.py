"""--why as a user runs it."""

import json
import os
import time

import pytest

from raytop.model import Source
from raytop.output.why import LONGEST_WATCH_S, READING_S, wait_for, wait_for_sources
from tests.health.support import RANK_2_IDLE, WORK, WORKING, Screen, stepped, undated
from tests.support import run_raytop
from tests.support.findings import cluster

DEMO = ("--demo", "--timeout", "60")


def test_the_page_names_the_rank_and_its_frame():
    done = run_raytop(*DEMO, "--why", "distill", "--stacks")
    lines = done.stdout.splitlines()
    assert (done.returncode, done.stderr, lines[0]) == (0, "", "DEMO")
    assert lines[1].startswith("distill is STALLED: no step for 14m, where a step took 1.2s")
    assert lines[2].startswith("Suspect  rank 2, ")
    assert lines[2].endswith("in Shards.__getitem__ (shards.py:35)")
    assert lines[-1].startswith("Next     ")


def test_a_recording_gives_the_same_page_and_json_is_the_usual_snapshot(tmp_path):
    recording = tmp_path / "run.jsonl"
    live = run_raytop(*DEMO, "--why", "distill", "--record", recording)
    assert "STALLED" in live.stdout
    assert run_raytop("--replay", recording, "--why", "distill").stdout == live.stdout
    snapshot = json.loads(run_raytop("--replay", recording, "--why", "--json").stdout)
    states = {each["submission_id"]: each["diagnosis"]["state"] for each in snapshot["jobs"]}
    assert (states["distill"], states["dpo"], states["pretrain"]) == (
        "stalled",
        "failed",
        "waiting",
    )
    table = run_raytop("--replay", recording, "--view", "jobs", "--format", "csv").stdout
    header, *rows = (line.split(",") for line in table.splitlines())
    row = dict(zip(header, next(row for row in rows if "distill" in row)))
    assert (row["status"], row["state"], row["step"]) == ("RUNNING", "stalled", "812")
    missing = run_raytop("--replay", recording, "--why", "nothing")
    assert missing.returncode == 2
    assert "--why: there is no job 'nothing'" in missing.stderr


@pytest.mark.parametrize(
    ("last", "age_s", "said"),
    [
        (7, 0, "is progressing: step 7 of 90, 20s a step, 27m left."),
        (7, 4000, "is STALLED: no step for 1h06m, where a step took 20s (step 7 of 90)."),
        (90, 4000, "has ended: it finished at step 90 of 90."),
    ],
)
def test_a_log_alone(tmp_path, last, age_s, said):
    path = tmp_path / "train.log"
    line = "iteration {}/90 | elapsed time per iteration (ms): 20000 | lm loss: 2 |\n"
    path.write_text("".join(map(line.format, range(1, last + 1))))
    os.utime(path, (time.time() - age_s,) * 2)
    assert run_raytop("--why", "--log", path).stdout.splitlines()[0] == f"train.log {said}"


def test_it_watches_only_while_another_look_may_change_the_answer():
    def until_s(*looks, **fields):
        screen = Screen()
        for look in looks:
            screen.see(*look, **fields)
        return wait_for(screen.job, screen.health).until_s

    even, odd = (stepped(0), WORKING), (stepped(0), RANK_2_IDLE)
    assert until_s(even, status="FAILED") == until_s((stepped(99), RANK_2_IDLE)) == 0
    assert until_s((stepped(0), [WORK])) == 0
    assert until_s(even) == READING_S
    assert until_s(even, odd, even, even) == 5 + 2 * READING_S
    assert until_s((undated(0), WORKING)) == LONGEST_WATCH_S


def test_it_waits_for_a_first_answer_but_not_for_a_source_that_has_failed():
    awaited = Source("failed tasks", False, error="no answer yet")
    sources = (awaited, awaited._replace(failing_s=1), awaited._replace(name="metrics"))
    waits = [wait_for_sources(cluster(sources=[each])).until_s for each in sources]
    assert waits == [LONGEST_WATCH_S, 0, 0]
