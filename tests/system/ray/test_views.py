"""The truth table as printed, and on the live screen in a real tmux."""

import csv
import io
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support import raytop_env, wait_for
from tests.system.ray.support import line_with, needs_train, printed


class Screen:
    def __init__(self, folder):
        self._tmux = ["tmux", "-u", "-f", os.devnull, "-S", str(folder / "tmux")]
        command = f"{shlex.quote(sys.executable)} -m raytop; read line"
        self.tmux("new-session", "-d", "-x", "160", "-y", "50", "sh", "-c", command)

    def tmux(self, *arguments):
        return subprocess.check_output([*self._tmux, *arguments], env=raytop_env()).decode()

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def shows(self, pattern):
        try:
            return wait_for(lambda: re.search(pattern, self.tmux("capture-pane", "-p")), pattern)
        except AssertionError as error:
            raise AssertionError(f"{error} in:\n{self.tmux('capture-pane', '-p')}") from None

    def open(self, view, words, row):
        """Finds one row of a view by the filter, and opens it."""
        self.press(view, "/", words, "Enter")
        self.shows(row)
        self.press("g", "Enter")


@pytest.fixture
def screen(tmp_path_factory):
    if not shutil.which("tmux"):
        pytest.skip("needs tmux")
    screen = Screen(tmp_path_factory.mktemp("tmux"))
    try:
        screen.shows(r"rl/policy-3")
        yield screen
    finally:
        screen.tmux("kill-server")


def test_the_overview():
    text = printed()
    assert "\x1b" not in text
    line_with(text, "raytop", "3 alive", "1 dead")
    line_with(text, " 97 ", "78/80", "rl/policy-0")
    line_with(text, " 31 ", "60/80", "rl/policy-3")
    line_with(text, " 64 ", "59/80", "rl/RolloutEngine x2")
    line_with(text, " 0 ", "14/80", "rl/報酬モデル")
    line_with(text, "51/80", "not allocated")
    line_with(text, "CRIT gpu-c is dead")
    line_with(text, "rl", "RUNNING", "python workload.py rl")
    line_with(text, "queued", "PENDING")


def test_the_gpus_view_sorts_unknown_last():
    rows = list(
        csv.reader(io.StringIO(printed("--view", "gpus", "--sort", "util", "--format", "csv")))
    )
    names = [row[rows[0].index("gpu")] for row in rows[1:]]
    assert (len(names), names[:3], names[-1]) == (16, ["gpu-a:2", "gpu-a:0", "gpu-a:1"], "gpu-a:7")
    assert line_with(printed("--view", "gpus"), "gpu-a:7").count("?") >= 3


def test_the_jobs_and_actors_views():
    line_with(printed("--view", "jobs"), "crash", "FAILED")
    actors = printed("--view", "actors", "--job", "rl")
    line_with(actors, "PolicyWorker", "policy-3", "ALIVE", "gpu-a:3", "31%")
    line_with(actors, "BrokenLoader", "DEAD", "FileNotFoundError")
    assert actors.count("\nTooBig ") == 120


def test_from_an_odd_gpu_to_its_actor_and_its_jobs_log(screen):
    screen.open("2", "gpu-a:3", r"gpu-a:3 .* 31 ")
    screen.shows(r"owner +rl/policy-3")
    screen.press("Enter")
    screen.shows(r"Actor policy-3 \(PolicyWorker\)")
    screen.shows(r"running +run ")
    screen.press("L")
    screen.shows(r"job rl")
    steps = re.findall(
        r"\(PolicyWorker\) step (\d+) loss", screen.shows(r"(?s).*step \d+ loss.*")[0]
    )
    screen.shows(rf"\(PolicyWorker\) step {int(steps[-1]) + 1} loss")  # it follows


def test_why_brokenloader_died(screen):
    screen.open("4", "BrokenLoader", r"BrokenLoader.*DEAD")
    screen.shows(r"Actor BrokenLoader.*\n\W*FileNotFoundError: shard-0042.parquet is missing")


def test_a_failed_jobs_log_ends_with_its_error(screen):
    screen.open("3", "crash", r"crash .*FAILED")
    screen.shows(r"Job crash.*\n\W*crash FAILED: RuntimeError: CUDA out of memory")
    screen.press("l")
    screen.shows(r"job crash(?:.*\n)+.*RuntimeError: CUDA out of memory")


def test_a_pending_job_says_what_it_waits_for_and_that_it_has_no_log(screen):
    screen.open("3", "queued", r"queued .*PENDING")
    screen.shows(r"waits for .*32 GPU")
    screen.press("l")
    screen.shows(r"Log of job queued: \w+")


@needs_train
def test_the_train_view_shows_who_waits(screen):
    screen.press("5")
    screen.shows(r"sft +0 .*gpu-b.*[ ~][56]\d%")
