"""ray.sbatch with a real Ray, and raytop on the job."""

import contextlib
import re
import stat

import pytest

from tests.support import wait_for
from tests.system.slurm.conftest import LAUNCHER, RAY_START_S, SMALL_RAY

RAY_PROCESSES = "raylet|gcs_server|dashboard|ray::|ray start|ray.sbatch"


def route(snapshot):
    """Asserts that both nodes show; gives the address and the tunnel that were used."""
    nodes = {node["hostname"]: (node["state"], node["head"]) for node in snapshot["nodes"]}
    assert nodes == {"n1": ("ALIVE", True), "n2": ("ALIVE", False)}
    assert snapshot["cluster"]["resources"]["GPU"]["total"] == 4
    tunnels = [source for source in snapshot["sources"] if source["name"] == "tunnel"]
    kinds = ("srun" if "a step of the job" in str(each["note"]) else "ssh" for each in tunnels)
    return snapshot["cluster"]["address"], next(kinds, None)


def folder(lab, job):
    return lab.home() / ".ray/slurm" / job


@contextlib.contextmanager
def without_the_record(lab, job):
    """As if the user had started Ray with a script of their own."""
    record = folder(lab, job) / "dashboard"
    kept = record.read_text()
    record.write_text("unreadable\n")
    yield
    record.write_text(kept)


def assert_nothing_is_left(lab):
    wait_for(lambda: not lab.processes(RAY_PROCESSES), "Ray to end")
    assert not list(lab.home().glob(".ray/slurm/*/token"))
    assert not list((lab.folder / "tmp").glob("ray-*"))


@pytest.fixture(scope="class")
def job(lab, request):
    yield from request.cls.start(lab)


@pytest.mark.starts_ray
class TestBatchJob:
    @staticmethod
    def start(lab):
        yield lab.launch()
        lab.cancel_all()

    def test_raytop_shows_both_nodes_directly_at_the_cost_of_no_step(self, lab, job):
        assert f"  raytop --slurm {job}\n" in lab.output(job)
        steps = lab.steps_started(job)
        snapshot = lab.snapshot("--slurm", job, env={"RAY_AUTH_TOKEN": "of-another-cluster"})
        assert route(snapshot) == ("n1:8265", None)
        assert lab.steps_started(job) == steps

    def test_the_token_is_needed_and_private(self, lab, job):
        token = folder(lab, job) / "token"
        assert stat.S_IMODE(token.stat().st_mode) == 0o600
        assert "wants a token" in lab.complaint("--master", "n1:8265", user="bob")
        assert not lab.processes(token.read_text())
        assert token.read_text() not in lab.output(job)

    def test_both_printed_submit_lines_work(self, lab, job):
        lines = [line for line in lab.output(job).splitlines() if "ray job submit" in line]
        assert len(lines) == 2
        for line in lines:
            command = line.replace("train.py", "-c 'print(6 * 7000)'")
            assert "42000" in lab.run("bash", "-c", command, timeout=RAY_START_S).stdout

    def test_slurm_and_the_token_on_the_via_host(self, lab, job):
        snapshot = lab.snapshot("--slurm", "--via", "login", env={"HOME": "/nonexistent"})
        assert route(snapshot) == ("n1:8265", "ssh")

    def test_probes_join_rays_nodes(self, lab, job):
        lab.restrict_key(None)
        snapshot = lab.snapshot("--slurm", job, "--ssh")
        assert route(snapshot) == ("n1:8265", None)
        assert [each for each in snapshot["sources"] if "ssh" in each["name"] and each["ok"]]

    def test_a_second_launch_in_the_job_is_refused(self, lab, job):
        inside = {"SLURM_JOB_ID": job, "SLURM_JOB_NODELIST": "n[1-2]"}
        assert "already" in lab.run("bash", LAUNCHER, env=inside, check=False).stderr
        assert (folder(lab, job) / "token").exists()

    def test_scancel_leaves_nothing(self, lab, job):
        lab.cancel_all()
        assert_nothing_is_left(lab)


@pytest.mark.starts_ray
class TestDashboardOnLoopbackUnderSalloc:
    @staticmethod
    def start(lab):
        words = ("bash", LAUNCHER, "--dashboard-host=127.0.0.1", *SMALL_RAY)
        with lab.spawn("salloc", "-N2", "--gpus-per-node=2", "--exclusive", *words) as salloc:
            try:
                said = ""
                while "raytop --slurm" not in said:
                    line = salloc.stdout.readline()
                    assert line, said
                    said += line
                yield said.split()[-1]
            finally:
                lab.cancel_all()

    def test_raytop_tunnels_by_itself(self, lab, job):
        assert route(lab.snapshot("--slurm", job)) == ("n1:8265", "ssh")

    @pytest.mark.parametrize("key_options", [None, "no-port-forwarding"])
    def test_without_ssh_it_relays_through_one_step(self, lab, job, key_options):
        lab.restrict_key(key_options)
        steps = lab.steps_started(job)
        assert route(lab.snapshot("--slurm", job)) == ("n1:8265", "srun")
        assert lab.steps_started(job) == steps + 1
        wait_for(lambda: not lab.processes("raytop"), "the relay to end")

    def test_from_the_via_host(self, lab, job):
        assert route(lab.snapshot("--slurm", job, "--via", "login"))[1] == "srun"

    @pytest.mark.parametrize("key_options, tunnel", [("", "ssh"), (None, "srun")])
    def test_ray_and_its_token_are_found_without_the_record(self, lab, job, key_options, tunnel):
        lab.restrict_key(key_options)
        with without_the_record(lab, job):
            assert route(lab.snapshot("--slurm", job)) == ("n1:8265", tunnel)

    def test_ctrl_c_leaves_nothing_but_the_users_other_processes(self, lab, job):
        with lab.spawn("bash", "-c", "exec -a bystander-raylet-like sleep 1000") as bystander:
            lab.run("kill", "-INT", *lab.processes(f"^bash {LAUNCHER} --dashboard"))
            wait_for(lambda: lab.state(job) not in ("RUNNING", "COMPLETING"), "the job to end")
            assert bystander.poll() is None
            lab.run("kill", *lab.processes("^bystander"))
        assert_nothing_is_left(lab)
        assert not folder(lab, job).exists()


@pytest.mark.parametrize(
    "on_n2, flags, verdict",
    [
        ("exit 3", (), "Ray did not start on: n2"),
        ("exec sleep 1000", ("--timeout=5",), "after 5 s, not registered:( n1)? n2"),
    ],
)
def test_a_node_that_does_not_join_fails_the_job_with_its_log(lab, on_n2, flags, verdict):
    """Here `ray` is a stand-in, which on n1 only says that it has joined."""
    ray = lab.home() / "ray"
    ray.write_text(
        '#!/bin/sh\n[ "$1" = --version ] && exec echo ray, version 2.61.0\n'
        '[ "$SLURMD_NODENAME" = n1 ] && echo n1 >~/.ray/slurm/"$SLURM_JOB_ID"/joined &&\n'
        "exec sleep 1000\n"
        f"echo no space left on n2; {on_n2}\n"
    )
    ray.chmod(0o755)
    path = f"{lab.home()}:{lab.ray_venv}/bin:/usr/bin:/bin"
    job = lab.sbatch("-N2", LAUNCHER, *flags, env={"PATH": path})
    wait_for(lambda: lab.state(job) == "FAILED", "the job to fail")
    assert re.search(verdict, lab.output(job))
    assert f"{folder(lab, job)}/n2.log" in lab.output(job)
    if not flags:  # a loaded machine may not get this far within the time-out
        assert "no space left on n2" in lab.output(job)
    assert_nothing_is_left(lab)


def test_docker_containers_outlive_the_job_and_stop_gets_the_nodes_back(lab):
    """Here `docker` is a stand-in, whose containers only say that the cluster has formed."""
    docker = lab.home() / "docker"
    docker.write_text(
        '#!/bin/sh\necho "$1 on $(hostname)" >>~/docker.calls\n[ "$1" = ps ] && echo an-id\n'
        '[ "$1 $(hostname)" = "run n1" ] && echo 2 4 >~/.ray/slurm/"$SLURM_JOB_ID"/ready\nexit 0\n'
    )
    docker.chmod(0o755)
    env = {"PATH": f"{lab.home()}:/usr/bin:/bin"}
    job = lab.sbatch("-N2", LAUNCHER, "--image=ray:1", env=env)
    wait_for(lambda: lab.state(job) == "COMPLETED", "the job to end")
    assert "Docker: raytop --master n1:8265 --token-file" in lab.complaint("--slurm", job)
    assert "rm on" not in (lab.home() / "docker.calls").read_text()
    lab.run("bash", LAUNCHER, "--stop", env=env)
    assert {"rm on n1", "rm on n2"} <= set((lab.home() / "docker.calls").read_text().splitlines())
    assert not folder(lab, job).exists()
