"""--why as a user runs it."""

import json
import os
import time

import pytest

from raytop.diagnosis import diagnose
from raytop.output.why import LONGEST_WATCH_S, READING_S, Watch
from tests.findings.test_steps import IDLE, WAIT, WORK, ranks
from tests.support import run_raytop
from tests.support.findings import cluster, job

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


def test_it_watches_only_while_a_rank_looks_odd():
    def goes_on(watch, readings, watched_s, status="RUNNING"):
        seen = diagnose(cluster(ranks(*readings), jobs=[job(status=status)]), 60)
        return watch.goes_on(seen, seen.jobs, watched_s)

    even, odd = [WORK] * 4, (WAIT, WAIT, IDLE, WAIT)
    assert not goes_on(Watch(), even, 0, "FAILED")
    assert not goes_on(Watch(), [WORK], 0)
    assert [goes_on(Watch(), even, at_s) for at_s in (0, READING_S)] == [True, False]
    watch = Watch()
    assert [goes_on(watch, odd, 5), goes_on(watch, even, 10), goes_on(watch, even, 17)] == [
        True,
        True,
        False,
    ]
    assert not goes_on(watch, odd, LONGEST_WATCH_S)
