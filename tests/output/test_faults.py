"""The command itself, when the cluster, the disk or the terminal lets it down."""

import json
import os
import select
import subprocess
import sys

import pytest

from raytop.demo import Demo, faults
from tests.support import raytop_env, run_raytop, wait_for


@pytest.mark.parametrize(
    "fault",
    [faults.hang, faults.drip, faults.html, faults.endless],
    ids=lambda fault: fault.__name__,
)
def test_once_ends_with_one_plain_line_when_nothing_answers(fault):
    with Demo() as demo:
        demo.inject(fault)
        done = run_raytop("--master", demo.url, "--once", "--timeout", "1")
    assert (done.returncode, done.stdout) == (1, "")
    assert len(done.stderr.splitlines()) == 1 and "internal error" not in done.stderr


def test_once_does_not_wait_for_scrapes_that_hang():
    with Demo() as demo:
        demo.inject(faults.hang, "/metrics")
        done = run_raytop("--master", demo.url, "--json", "--timeout", "600")
    assert done.returncode == 0
    assert {node["source"] for node in json.loads(done.stdout)["nodes"]} == {"dashboard"}


def test_check_cannot_tell_when_the_jobs_cannot_be_read():
    with Demo(scenario="job_failed") as demo:
        demo.inject(faults.status(500), "/api/jobs/")
        done = run_raytop("--master", demo.url, "--check", "--timeout", "60")
    assert done.returncode in (1, 3) and "jobs" in done.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_a_full_disk_ends_the_recording_but_not_the_output():
    with Demo() as demo:
        flags = ["--json", "-n", "2", "-i", "0.05", "--timeout", "60", "--record", "/dev/full"]
        done = run_raytop("--master", demo.url, *flags)
    assert len([json.loads(line) for line in done.stdout.splitlines()]) == 2
    assert len(done.stderr.splitlines()) == 1 and "space" in done.stderr


def test_the_screen_ends_when_its_terminal_goes_without_a_signal():
    ours, theirs = os.openpty()
    shown = bytearray()

    def shows_a_node():
        while select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 65536))
        return b"gpu-01" in shown

    with Demo() as demo:
        child = subprocess.Popen(
            [sys.executable, "-m", "raytop", "--master", demo.url],
            stdin=theirs,
            stdout=theirs,
            stderr=subprocess.PIPE,
            env=raytop_env({"TERM": "xterm"}),
            start_new_session=True,
        )
        try:
            wait_for(shows_a_node, "the first snapshot")
            os.close(ours)
            assert b"Traceback" not in child.communicate(timeout=60)[1]
        finally:
            os.close(theirs)
            child.kill()
            child.wait()
