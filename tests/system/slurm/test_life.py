"""Ordinary job scripts, followed from sbatch to their end."""

import contextlib
import json
import re
import sys
import threading

import pytest

from tests.support import ROOT, wait_for
from tests.system.slurm.conftest import RAY_START_S

JOBS = ROOT / "tests/system/slurm/jobs"
TRAIN = f"python {JOBS}/train.py"
RAY_ENV = {
    "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": "100000000",
    # On a busy machine, Ray would give up on its own start.
    "RAY_raylet_start_wait_time_s": 60,
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": RAY_START_S,
    "RAY_agent_register_timeout_ms": RAY_START_S * 1000,
}


@pytest.fixture(autouse=True)
def _empty_queue(lab):
    """`ray.init()` would join what an earlier job left, and symmetric-run would refuse to start."""

    def no_ray_is_left():
        left = lab.processes("gcs_server|raylet|ray/dashboard|ray-dashboard|ray::")
        if left:
            lab.run("kill", "-KILL", *left, check=False)
        return not left

    lab.cancel_all()
    wait_for(no_ray_is_left, "the earlier jobs' Ray to end")
    lab.run("rm", "-f", lab.folder / "tmp/ray/ray_current_cluster")
    yield
    lab.cancel_all()
    # `ray.init()` makes a token, which raytop would find in every later test.
    lab.run("rm", "-f", lab.home() / ".ray/auth_token")


class Batch:
    """The snapshots of a running `raytop --batch --json`."""

    def __init__(self, process):
        self.process, self.snapshots, self.said, self._seen = process, [], [], 0
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    def _read(self):
        for line in self.process.stdout:
            if line.startswith("{"):
                self.snapshots.append(json.loads(line))
            else:
                self.said.append(line)

    def until(self, what, condition):
        """The next snapshot that meets the condition."""

        def found():
            running = self.reader.is_alive()
            while self._seen < len(self.snapshots):
                self._seen += 1
                if condition(self.snapshots[self._seen - 1]):
                    return self.snapshots[self._seen - 1]
            assert running, (what, self.said, self.snapshots[-1:])
            return None

        return wait_for(found, what, RAY_START_S)

    def end(self):
        """The last snapshot, once raytop has ended by itself."""
        assert self.process.wait(RAY_START_S) == 0, self.said
        self.reader.join()
        return self.snapshots[-1]


@contextlib.contextmanager
def batch(lab, *flags):
    words = (sys.executable, "-m", "raytop", "--batch", "--json", "-i", "1", "--timeout=60")
    with lab.spawn(*words, *flags) as process:
        watch = Batch(process)
        try:
            yield watch
        finally:
            lab.run("kill", *lab.processes("-m raytop"), check=False)
            watch.reader.join()


def findings(snapshot, kind):
    return [each for each in snapshot["findings"] if each["kind"] == kind]


def slurm(snapshot):
    return snapshot["cluster"]["slurm"]


def note(snapshot):
    return next(each["note"] or "" for each in snapshot["sources"] if each["name"] == "slurm")


def read_nodes(snapshot):
    return sorted(node["hostname"] for node in snapshot["nodes"] if node["mem_total_bytes"])


def has_steps(snapshot):
    return any((job["progress"] or {}).get("step") for job in snapshot["jobs"])


def await_steps(lab, job):
    ended = "step 3/|Traceback|srun: error|Failed to start Ray"
    wait_for(lambda: re.search(ended, lab.output(job)), "the driver", RAY_START_S)
    assert "step 3/" in lab.output(job), lab.output(job)


def stop(lab, job, how=""):
    lab.run("sh", "-c", f"echo {how} >next && mv next stop-{job}")


def test_a_job_without_ray_from_pending_through_a_requeue_to_its_exception(lab):
    flags = ("--hold", "-N2", "--time=20", "-J", "sft", "-o", "%x-%N-%3j.out", "-e", "%J.err")
    job = lab.sbatch(*flags, "--wrap", TRAIN)
    with batch(lab, "--record", "sft.jsonl") as watch:  # no flag names the job
        waiting = watch.until("a snapshot", slurm)
        assert (slurm(waiting)["state"], slurm(waiting)["reason"]) == ("PENDING", "JobHeldUser")
        lab.run("scontrol", "release", job)
        short = watch.until("the warning", lambda each: findings(each, "slurm_time_short"))
        assert read_nodes(short) == ["n1", "n2"] and has_steps(short)
        assert lab.steps_started(job) == 1  # however often it has looked for Ray

        lab.run("scontrol", "requeuehold", job)
        assert not watch.until("the wait", lambda each: slurm(each)["state"] == "PENDING")["nodes"]
        lab.run("scontrol", "release", job)
        lab.run("scontrol", "update", f"JobId={job}", "StartTime=now", user="root")
        again = watch.until("the second run", lambda each: has_steps(each) and read_nodes(each))
        assert slurm(again)["restarts"] == 1
        stop(lab, job, "fail")
        last = watch.end()
    (ended,) = findings(last, "slurm_job_ended")
    assert ended["severity"] == "warning" and not last["nodes"]
    assert "exit code 1" in ended["message"] and "KeyError: 'grade'" in ended["message"]
    assert ended["message"] in (lab.home() / "sft.jsonl").read_text().splitlines()[-1]
    for how in ((job,), ("--slurm", "sft"), ("--slurm", job, "--via", "login")):
        why = lab.raytop(*how, "--why")
        assert (why.returncode, "KeyError: 'grade'" in why.stdout) == (0, True), why.stderr
    wait_for(lambda: not lab.processes("raytop"), "its processes to end")


@pytest.mark.starts_ray
def test_rays_guide_with_a_token_in_the_environment_and_a_restart(lab):
    lab.restrict_key(None)
    job = lab.sbatch("--hold", JOBS / "guide.sh", env=RAY_ENV)
    with batch(lab, job) as watch:
        watch.until("a snapshot", slurm)
        lab.run("scontrol", "release", job)
        first = watch.until(
            "both nodes", lambda each: each["cluster"]["resources"].get("GPU", {}).get("total") == 4
        )["cluster"]
        assert first["address"] == "n1:8265"  # though it listens on the head's loopback
        assert not lab.processes("token-of-the")
        lab.run("touch", f"restart-{job}")
        watch.until(
            "the second Ray",
            lambda each: each["cluster"]["session"] not in (None, first["session"]),
        )
        lab.run("scancel", job)
        (ended,) = findings(watch.end(), "slurm_job_ended")
    assert "was cancelled" in ended["message"]
    assert "token-of-the" not in json.dumps(watch.snapshots) + "".join(watch.said)


@pytest.mark.starts_ray
def test_two_jobs_on_a_node_each_show_only_their_own_ray(lab):
    plain = lab.sbatch("-w", "n1", "--wrap", f"{TRAIN} --ray", env=RAY_ENV)
    await_steps(lab, plain)
    blind = lab.sbatch("-w", "n1", "--wrap", f"{TRAIN} --ray --no-dashboard", env=RAY_ENV)
    await_steps(lab, blind)
    snapshot = lab.snapshot(blind)
    assert snapshot["cluster"]["session"] is None and read_nodes(snapshot) == ["n1"]
    assert "include_dashboard=False" in note(snapshot) and has_steps(snapshot)
    snapshot = lab.snapshot("--slurm", "--job", plain)  # in Ray, the job has another id
    assert snapshot["cluster"]["session"] and has_steps(snapshot)
    snapshot = lab.snapshot(lab.sleeper("-w", "n1"))
    assert snapshot["cluster"]["session"] is None and not note(snapshot)


@pytest.mark.starts_ray
def test_symmetric_run_to_its_completion(lab):
    lab.run("sh", "-c", "mkdir -p .ray && echo a-token-for-ray-start >.ray/auth_token")
    job = lab.sbatch(JOBS / "symmetric.sh", JOBS / "train.py", "--ray", env=RAY_ENV)
    with batch(lab, "--slurm") as watch:
        await_steps(lab, job)
        watch.until("the driver", lambda each: each["cluster"]["session"] and has_steps(each))
        stop(lab, job)
        (ended,) = findings(watch.end(), "slurm_job_ended")
    assert (ended["severity"], "completed" in ended["message"]) == ("info", True)


def test_a_heterogeneous_job_is_one_job(lab):
    job = lab.sleeper("-w", "n1", ":", "-w", "n2")
    lab.restrict_key(None)
    for flags in ((), (str(int(job) + 1),)):
        snapshot = lab.snapshot(*flags)
        assert (slurm(snapshot)["job_id"], read_nodes(snapshot)) == (job, ["n1", "n2"])


@pytest.mark.parametrize(
    "flags, seen",
    [
        (("-n3", "--gpus-per-task=1"), ["n1 0,1", "n2 0"]),
        (("--exclusive",), ["n1 0,1", "n2 0,1"]),
        (("--exclusive", "--gpus-per-node=1"), ["n1 0", "n2 0"]),
    ],
)
def test_the_probes_step_has_the_jobs_gpus(lab, flags, seen):
    """The lab confines no devices, so a stand-in for nvidia-smi notes what its step was given."""
    job = lab.sleeper("-N2", *flags)
    lab.restrict_key(None)
    tool, notes = lab.home() / "tools/nvidia-smi", lab.home() / f"gpus-{job}"
    tool.parent.mkdir(exist_ok=True)
    tool.write_text(f'#!/bin/sh\necho "$SLURMD_NODENAME $SLURM_STEP_GPUS" >>{notes}\n')
    tool.chmod(0o755)
    lab.snapshot(job, env={"PATH": f"{tool.parent}:/usr/bin:/bin"})
    assert sorted(set(notes.read_text().splitlines())) == seen
