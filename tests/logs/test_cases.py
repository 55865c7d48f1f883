"""One small log for each kind of misreading, through the whole of `--why --log`."""

import contextlib
import json
import os
import re
import time

import pytest

from raytop import connect, options
from raytop.logs.cause import failure_in
from raytop.logs.progress import facts_of, follow, progress_of
from raytop.polling.poller import OnDemand
from tests.logs.test_progress import verl
from tests.support import ROOT

DATA = ROOT / "tests" / "data"
CASES = json.loads((DATA / "logs" / "cases.json").read_text("utf-8"))
PREFIXES = {
    "kubectl": "[pod/train-0/main] 2026-12-27T09:00:01.123456789Z ",
    "compose": "trainer-1  | ",
    "journald": "Dec 27 09:00:01 gpu-a python[4242]: ",
    "ts": "Dec 27 09:00:01 ",
    "skypilot": "\x1b[36m(train, pid=812)\x1b[0m ",
    "skypilot's nodes": "\x1b[36m(head, rank=0, pid=812)\x1b[0m ",
}
LOGS = sorted(
    path for kind in ("logs", "failures", "crashes") for path in DATA.glob(f"{kind}/*.log")
)


def job_of(path):
    parsed = options.parse(["--why", "--log", str(path), "--timeout", "60"])
    with contextlib.closing(connect.open_monitor(parsed)) as monitor:
        (job,) = monitor.snapshot(OnDemand()).jobs
    return job


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_log(name, tmp_path):
    case, path = CASES[name], tmp_path / "job.log"
    path.write_bytes((DATA / "logs" / f"{name}.log").read_bytes())
    os.utime(str(path), (time.time() - case["age_s"],) * 2)
    job = job_of(path)
    page = " ".join([job.diagnosis.summary, *job.diagnosis.evidence, job.diagnosis.advice or ""])
    texts = {"state": job.diagnosis.state, "kind": job.error_kind, "cause": job.error, "says": page}
    values = {
        "step": job.progress and job.progress.step,
        "total": job.progress and job.progress.total_steps,
        "rank": job.cause and job.cause.rank,
    }
    for key in texts.keys() & case.keys():
        assert re.search(case[key], texts[key] or ""), page
    for key in values.keys() & case.keys():
        assert values[key] == case[key]
    assert "never" not in case or not re.search(case["never"], page)


@pytest.mark.parametrize("kept_by", PREFIXES)
def test_a_prefix_changes_no_answer(kept_by):
    def answer(text):
        track = follow(None, text, 0)
        progress, facts = progress_of(track, 0), facts_of(track, 0)
        return progress and progress[:2], facts.ending, facts.earlier_runs, failure_in(text)

    for path in LOGS:
        text = path.read_bytes().decode()
        prefixed = "".join(f"{PREFIXES[kept_by]}{line}\n" for line in text.split("\n"))
        assert answer(prefixed) == answer(text), path.name


def test_the_phases_of_a_long_last_step_are_shares_of_that_step(tmp_path):
    path = tmp_path / "job.log"
    path.write_text("".join(verl(step, 100, 50) for step in range(1, 6)) + verl(6, 200, 100))
    assert "of the last step (200s): gen 100s (50%)" in " ".join(job_of(path).diagnosis.evidence)
