"""Running and ending child processes, and the tunnel's use of them."""

import contextlib
import os
import time

import pytest

from raytop.errors import Problem
from raytop.polling.poller import OnDemand, Poller
from raytop.sources.ssh import children
from raytop.sources.ssh.tunnel import Tunnel
from tests.support.hosts import processes_with, put, until


def test_run_gives_the_status_the_output_and_clean_errors():
    script = "echo noise; echo '@a 1'; printf '\\033[31mbad\\n\\n' >&2; exit 3"
    answer = children.run(["/bin/sh", "-s"], script, 30, "sh", dict(os.environ))
    assert (answer.status, answer.marked("@a "), answer.said) == (3, ["1"], ["bad"])


def test_at_the_time_out_all_that_it_started_is_ended(tmp_path):
    env = dict(os.environ, OURS=str(tmp_path))
    with pytest.raises(Problem, match=r"sh gave no answer in 0\.2 s"):
        children.run(["/bin/sh", "-s"], "trap '' TERM; sleep 600 & sleep 600", 0.2, "sh", env)
    until(lambda: not processes_with(f"OURS={tmp_path}"), "both sleeps to end")


def test_a_missing_program_is_named():
    with pytest.raises(Problem, match="cannot run /no/such: No such file"):
        children.run(["/no/such"], "", 30, "it", {})


def test_the_tunnel_never_sleeps_while_its_ssh_is_slow_to_end(tmp_path, monkeypatch):
    calls = tmp_path / "calls"
    stubborn = f"trap '' TERM; echo >>{calls}; exec sleep 600 >&- 2>&-"
    put(tmp_path / "ssh", f'#!/bin/sh\ncase "$*" in *-L*) {stubborn};; esac', 0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    tunnel = Tunnel("login", "127.0.0.1", 8265)
    with contextlib.closing(Poller(2, 2)) as poller, contextlib.closing(tunnel):
        with pytest.raises(Problem, match="hung up"):
            tunnel.open(30)

        def without_sleep(work):
            with monkeypatch.context() as patch:
                patch.setattr(time, "sleep", pytest.fail)
                work()

        def started_again():
            without_sleep(lambda: tunnel.tick(poller, OnDemand()))
            return len(calls.read_text()) > 1

        until(started_again, "a second ssh")
        without_sleep(tunnel.close)
    until(lambda: not children.collect(), "the last ssh to be killed")
