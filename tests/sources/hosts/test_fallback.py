"""One labelled channel that carries the probes of several hosts, as srun does."""

from raytop.model import ALIVE, UNREACHABLE
from raytop.sources.hosts.probe import Probe
from raytop.sources.hosts.watch import PROBE_COMMAND, Channel
from tests.support.hosts import free_port, put, until

# Copies its input to a task for each machine, and labels their output, in the order given.
SRUN = r"""#!/bin/bash
task() {
    MACHINE=$2 SLURMD_NODENAME=${2##*/} PATH=$2/bin:$PATH RAYTOP_SYSFS=$2/sys setsid "${@:3}" |
        sed -u "s/^/ $1: /"
}
exec 3>&1
tee >(task 0 "$1" "${@:3}" >&3) | task 1 "$2" "${@:3}"
"""


def test_hosts_that_refuse_ssh_share_one_channel(remote, watch, tmp_path):
    closed = f"Port {free_port()}"
    one, two = remote("n1", closed), remote("n2", closed)
    remote("outside", closed)
    remote("open")
    two.gpus({"utilization.gpu": 22})
    put(tmp_path / "srun", SRUN, 0o755)
    asked = []

    def fallback(names):
        asked.append(list(names))
        # Task 0 lands on n2: Slurm does not keep the order of its node list.
        argv = [str(tmp_path / "srun"), str(two.folder), str(one.folder), *PROBE_COMMAND]
        return [Channel(argv, ["n1", "n2"])] if {"n1", "n2"} <= set(names) else []

    watching = watch("n1", "n2", "outside", "open", fallback=fallback)
    n1, n2, outside, reached = watching.snapshot().nodes
    assert asked[0] == ["n1", "n2", "outside"]
    assert [(node.state, node.source) for node in (n1, n2, reached)] == [
        (ALIVE, "srun"),
        (ALIVE, "srun"),
        (ALIVE, "ssh"),
    ]
    assert (n1.gpus[0].util_percent, n2.gpus[0].util_percent) == (97, 22)
    assert n1.cpu_percent is not None and n2.cpu_percent is not None
    assert outside.state == UNREACHABLE and "refused" in outside.state_message
    watching.close()
    until(lambda: not one.processes() and not two.processes(), "the tasks to end")


def test_each_channel_has_its_own_hosts_and_both_failures_are_named(remote, watch):
    def fallback(names):
        return [Channel(["sh", "-c", f"echo 'srun: error: {n}' >&2"], [n]) for n in names]

    names = [remote(name, f"Port {free_port()}").name for name in ("n1", "n2")]
    for node in watch(*names, fallback=fallback).snapshot().nodes:
        assert f"Connection refused; srun: error: {node.hostname}" in node.state_message


def test_an_answer_to_another_hosts_request_makes_no_rate():
    probe = Probe("srun", 8)

    def answer(now):
        probe.take(f"@m time {now}", now)
        return probe.take("@m.", now)

    probe.asked(probe.due(0.0, False), 0.0)
    assert answer(0.01) and not answer(0.02)
    assert probe.due(0.6, False) == ["m"]
    probe.asked(["m"], 0.6)
    assert "m" in probe.due(1.7, False)  # in case the probe was busy, and dropped it
    assert answer(1.8)
    assert (probe.sample.machine_before.time_s, probe.sample.machine.time_s) == (0.01, 1.8)
