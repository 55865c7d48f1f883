import contextlib
import json
import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT, wait_for
from tests.system.slurm import lab as slurm_lab

LAUNCHER = ROOT / "examples/ray/ray.sbatch"
SMALL_RAY = ("--", "--object-store-memory=100000000")
RAY_START_S = 300


class Cluster(slurm_lab.Lab):
    """The lab, with what the tests do in it."""

    def raytop(self, *flags, **options):
        words = (sys.executable, "-m", "raytop", "--timeout=60", *flags)
        return self.run(*words, check=False, **options)

    def snapshot(self, *flags, **options):
        done = self.raytop("--once", "--json", *flags, **options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def complaint(self, *flags, **options):
        done = self.raytop("--once", *flags, **options)
        assert (done.returncode, done.stdout) == (1, ""), done.stderr
        assert "Traceback" not in done.stderr
        return done.stderr

    def spawn(self, *words, **options):
        return subprocess.Popen(
            self.command(*words, **options),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )

    def sbatch(self, *words, **options):
        return self.run("sbatch", "--parsable", *words, **options).stdout.strip()

    def state(self, job):
        return self.run("squeue", "-h", "-t", "all", "-j", job, "-o", "%T").stdout.strip()

    def sleeper(self, *flags, **options):
        job = self.sbatch(*flags, "--wrap", "sleep 1000", **options)
        wait_for(lambda: set(self.state(job).split()) == {"RUNNING"}, f"job {job} to run")
        return job

    def output(self, job):
        path = self.home() / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def launch(self, *flags):
        job = self.sbatch("-N2", "--gpus-per-node=2", "--time=90", LAUNCHER, *flags, *SMALL_RAY)
        ended = re.compile("^ray.sbatch: |ray job submit", re.M)
        wait_for(lambda: ended.search(self.output(job)), "the launcher", RAY_START_S)
        assert "Ray is up" in self.output(job), self.output(job)
        return job

    def cancel_all(self):
        self.run("scancel", "--partition=lab", user="root")
        wait_for(lambda: not self.run("squeue", "-h").stdout, "the jobs to end")

    def steps_started(self, job):
        log = (self.folder / "slurmd-n1.log").read_text()
        return len(re.findall(rf"launch task StepId={job}\.", log))

    def processes(self, pattern):
        """Pids within the lab, by command line."""
        listing = self.run("ps", "-ww", "-u", "alice", "-o", "pid=,args=", user="root", check=False)
        rows = (line.split(None, 1) for line in listing.stdout.splitlines())
        return {pid: command for pid, command in rows if re.search(pattern, command)}

    def restrict_key(self, options):
        """None shuts alice out of every sshd."""
        keys = self.home() / ".ssh"
        key = (keys / "id_ed25519.pub").read_text()
        (keys / "authorized_keys").write_text("" if options is None else f"{options} {key}")


def pytest_configure(config):
    config.addinivalue_line("markers", "starts_ray: `make test-slurm` runs these beside the rest")


def open_lab():
    if os.geteuid() != 0:
        pytest.skip("the Slurm lab needs root")
    assert not slurm_lab.missing_programs(), (
        "install the packages in tests/system/slurm/packages.txt"
    )
    assert os.environ.get("RAY_VENV"), "set RAY_VENV to a virtual environment that has Ray"
    return contextlib.closing(Cluster(os.environ["RAY_VENV"]))


@pytest.fixture(scope="session")
def lab():
    with open_lab() as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _ssh_as_it_was(lab):
    yield
    lab.restrict_key("")
    (lab.home() / ".ssh/config").write_text("")
