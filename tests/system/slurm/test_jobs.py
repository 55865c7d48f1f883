"""Jobs without Ray, and jobs that cannot be watched."""

import json
import sys
import time

import pytest

from raytop.sources.ssh.hostlist import expand
from tests.support import wait_for


@pytest.fixture(autouse=True)
def _empty_queue(lab):
    yield
    lab.cancel_all()


def readings(snapshot):
    return {node["hostname"]: node["mem_total_bytes"] is not None for node in snapshot["nodes"]}


@pytest.mark.parametrize(
    "expression",
    [
        *("n1", "n[1-2]", "n[08-10]", "n[8-10]", "n[1,03]", "n[098-101,7]", "n[0-0]", "n[1,1]"),
        *("a,b c", "gpu-a[1-2],cpu[009-011]", "r[1-2]n[1-2]", "r[1,3]n[01-02],x", "[1-2]n[3-4]"),
        *("a[1-2]b[3-4]c[5-6]", "a[1-2]b[1-3]c[1-2]d[1-2]", "n[1-2],n[1-2]", "n[1-3000]"),
    ],
)
def test_host_lists_expand_as_slurm_expands_them(lab, expression):
    assert expand(expression) == lab.run("scontrol", "show", "hostnames", expression).stdout.split()


def test_a_job_without_ray_is_watched_as_hosts_with_its_time_left(lab):
    job = lab.sleeper("-N2", "--time=1-02:00:00", "--job-name=a|b")
    snapshot = lab.snapshot("--slurm", job)
    assert readings(snapshot) == {"n1": True, "n2": True}
    allocation = snapshot["cluster"]["slurm"]
    assert (allocation["job_id"], allocation["name"], allocation["state"]) == (
        job,
        "a|b",
        "RUNNING",
    )
    end = lab.run("squeue", "-h", "-j", job, "-o", "%e", env={"SLURM_TIME_FORMAT": "%s"}).stdout
    assert allocation["end_time"] == pytest.approx(int(end), abs=30)
    assert allocation["end_time"] > time.time() + 25 * 3600


def test_with_ssh_closed_many_snapshots_share_one_step(lab):
    job = lab.sleeper("-N2", "--gpus=4")
    lab.restrict_key(None)
    done = lab.raytop("--slurm", job, "--json", "-n", "5", "-i", "0.5")
    snapshots = [json.loads(line) for line in done.stdout.splitlines()]
    assert [readings(each) for each in snapshots] == [{"n1": True, "n2": True}] * 5
    assert lab.steps_started(job) == 2  # one looked for Ray, and one carried the probes
    wait_for(lambda: not lab.processes("raytop"), "the probes to end")


def test_the_step_serves_only_the_node_that_ssh_cannot_reach(lab):
    job = lab.sleeper("-N2", "--gpus=4")
    (lab.home() / ".ssh/config").write_text("Host n2\n  Port 9\n")
    nodes = lab.snapshot("--slurm", job)["nodes"]
    assert {node["hostname"]: node["source"] for node in nodes} == {"n1": "ssh", "n2": "srun"}


def test_kill_9_leaves_no_step(lab):
    job = lab.sleeper("-N2")
    lab.restrict_key(None)
    with lab.spawn(sys.executable, "-m", "raytop", "--slurm", job, "--batch", "--json") as raytop:
        wait_for(lambda: len(lab.processes("^/bin/sh -s raytop-probe")) >= 2, "the probes")
        lab.run("kill", "-KILL", *lab.processes("-m raytop"))
        raytop.stdout.read()
    wait_for(lambda: not lab.processes("raytop"), "the probes to end")
    wait_for(lambda: "raytop" not in lab.run("squeue", "--steps").stdout, "the step to end")


def test_without_an_id_it_takes_this_job_or_the_only_one_or_lists_them(lab):
    assert "no Slurm job" in lab.complaint("--slurm", user="root")
    lab.sleeper("-w", "n2", user="bob")
    first = lab.sleeper("-w", "n1", "--job-name=first")
    assert lab.snapshot("--slurm")["cluster"]["slurm"]["job_id"] == first
    second = lab.sleeper("-w", "n2", "--job-name=second")
    listing = lab.complaint("--slurm")
    assert f"{first}  first  on n1" in listing and f"{second}  second  on n2" in listing
    assert readings(lab.snapshot("--slurm", env={"SLURM_JOB_ID": second})) == {"n2": True}


def test_a_task_of_an_array(lab):
    job = lab.sbatch("--array=1-2", "--exclusive", "--wrap", "sleep 1000")
    wait_for(lambda: lab.state(job).split() == ["RUNNING"] * 2, "both tasks")
    assert f"{job}_1" in lab.complaint("--slurm", job)
    lab.restrict_key(None)
    assert readings(lab.snapshot("--slurm", f"{job}_1")) == {"n1": True}


def test_jobs_that_cannot_be_watched(lab):
    held = lab.sbatch("--hold", "--wrap", "true")
    assert f"job {held} is pending (JobHeldUser)" in lab.complaint("--slurm", held)
    assert f"job {held} is pending" in lab.complaint("--slurm")
    lab.run("scancel", held)
    assert f"job {held} is over (CANCELLED)" in lab.complaint("--slurm", held)
    assert "no job 999999" in lab.complaint("--slurm", "999999")
    assert "belongs to bob" in lab.complaint("--slurm", lab.sleeper(user="bob"))
