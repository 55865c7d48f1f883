"""ray.sbatch's container command lines, with stand-ins. tests/system has a real Slurm."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, wait_for
from tests.support.standins import StandIns

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Slurm's nodes run Linux")
LAUNCHER = ROOT / "examples/ray/ray.sbatch"

SRUN = """
[[ $1 == --help ]] && { echo "usage: srun $SRUN_HELP"; exit; }
nodes="n1 n2"
while [[ $1 == --* ]]; do
    [[ $1 == --nodelist=* ]] && nodes=$(tr , ' ' <<<"${1#*=}")
    [[ $1 == --container-image=* ]] && pyxis=1
    shift
done
[[ $pyxis && $4 == start_node ]] && exec become-ready
[[ $pyxis ]] && exit
set -m  # a signal reaches every process of a step
trap 'for pid in $pids; do kill -- -$pid; done' USR1
for node in $nodes; do SLURMD_NODENAME=$node SLURM_STEP_GPUS=2,3 "$@" & pids+=" $!"; done
for pid in $pids; do wait $pid || status=1; done
exit ${status:-0}
"""
# As the head does once all nodes have joined; then it lives as long as the launcher's folder.
BECOME_READY = """
state=$HOME/.ray/slurm/7
echo 2 4 >"$state/$$" && mv "$state/$$" "$state/ready"
[[ $1 ]] || while [[ -d $state ]]; do sleep 0.1; done
"""
DOCKER = """
case $1 in
load) echo "Loaded image: loaded:1" ;;
run) [[ $SLURMD_NODENAME != "$BROKEN" ]] || { echo "docker: no such image" >&2; exit 125; }
     [[ $BROKEN ]] || become-ready detached ;;
ps) echo "id-$SLURMD_NODENAME" ;;
esac
"""


class Site:
    def __init__(self, folder):
        self.home = folder / "my home"
        self.home.mkdir()
        self.launcher = LAUNCHER
        self.state = self.home / ".ray/slurm/7"
        self.programs = programs = StandIns(folder)
        programs.add("srun", SRUN)
        programs.add("become-ready", BECOME_READY)
        programs.add("scontrol", '[[ $3 ]] && printf "n1\\nn2\\n"')
        programs.add("squeue")
        programs.add("getent", 'echo 127.0.1.1; echo "127.0.0.1${2#n} STREAM"')
        programs.add("docker", "exit 1")  # installed, but not for this user
        self.env = {"PATH": programs.path, "HOME": str(self.home), "HF_TOKEN": "hub-secret"}
        self.allocation = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-2]"}

    def start(self, *words):
        return subprocess.Popen(
            ["bash", str(self.launcher), *words],
            cwd=str(self.home),
            env={**self.env, **self.allocation},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )

    def run(self, *words):
        launcher = self.start(*words)
        said = launcher.communicate(timeout=120)[0]
        return launcher.returncode, said

    def run_until_up(self, *words):
        """For the runtimes under which it must stay in the foreground."""
        with self.start(*words) as launcher:
            wait_for(
                lambda: launcher.poll() is not None or (self.state / "dashboard").exists(), "it"
            )
            assert launcher.poll() is None, launcher.stdout.read()
            launcher.terminate()
            launcher.stdout.read()
        assert not self.state.exists()

    def calls(self, program, verb):
        return [call for call in self.programs.calls(program) if call[0] == verb]


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def values(call, option):
    return [value for name, value in zip(call, call[1:]) if name == option]


def test_docker_containers_stay_until_stop(site):
    site.programs.add("docker", DOCKER)
    (site.home / "image.tar").touch()
    status, said = site.run("--image", "image.tar")
    assert status == 0, said
    assert "raytop --slurm 7\n" in said and "raytop --master http://127.0.0.11:" in said
    assert [values(call, "--input") for call in site.calls("docker", "load")] == [
        [f"{site.home}/image.tar"]
    ] * 2
    runs = site.calls("docker", "run")
    names = [f"ray-{os.getuid()}-7-{node}" for node in ("n1", "n2")]
    assert sorted(values(call, "--name")[0] for call in runs) == names
    for call in runs:
        assert "--detach" in call and values(call, "--network") == ["host"]
        if not os.path.exists("/dev/kfd"):
            assert values(call, "--gpus") == ['"device=2,3"']
        assert ("/dev/infiniband" in call) == os.path.exists("/dev/infiniband")
        assert values(call, "--volume") == [f"{site.home}:{site.home}"]
        assert "HF_TOKEN" in values(call, "--env")
        assert call[-4:] == ["loaded:1", f"{site.state}/ray.sbatch", "--call", "run_ray"]
    everything = str(site.programs.calls("docker") + site.programs.calls("srun")) + said
    assert (site.state / "token").read_text() not in everything and "hub-secret" not in everything
    assert not site.calls("docker", "rm")

    subprocess.run([str(site.state / "run"), "ray", "status"], env=site.env, check=True)
    (call,) = site.calls("docker", "exec")
    assert names[0] in call and call[-2:] == ["ray", "status"]

    site.allocation = {}  # the job has ended
    assert site.run("--stop") == (0, "Removed the containers of job 7 from n1 n2.\n")
    assert "--nodelist=n1,n2" in site.programs.calls("srun")[-1]
    filters = sorted(values(call, "--filter")[0] for call in site.calls("docker", "ps"))
    assert filters == [f"name=^{name}$" for name in names]
    assert sorted(call[-1] for call in site.calls("docker", "rm")) == ["id-n1", "id-n2"]
    assert not site.state.exists()
    assert "no Docker containers" in site.run("--stop")[1]


def test_a_container_that_does_not_start_takes_the_others_with_it(site):
    site.programs.add("docker", DOCKER)
    site.env["BROKEN"] = "n2"
    status, said = site.run("--image", "registry.example/ray:1")
    assert status == 1 and "docker: no such image" in said and "did not start on: n2" in said
    assert all("registry.example/ray:1" in call for call in site.calls("docker", "run"))
    assert len(site.calls("docker", "rm")) == 2
    assert sorted(path.name for path in site.state.iterdir()) == ["n1.log", "n2.log"]


@pytest.mark.parametrize(
    "image, origin",
    [("ray.sif", None), ("ray.tar", "docker-archive:{}/ray.tar"), ("a/b:1", "docker://a/b:1")],
)
def test_apptainer_converts_the_image_once(site, image, origin):
    site.programs.add("apptainer", "[[ $1 == build ]] || exec become-ready")
    for name in ("ray.sif", "ray.tar"):
        (site.home / name).touch()
    site.run_until_up("--image", image, "--mount", "/usr")
    sif = f"{site.state}/image.sif" if origin else f"{site.home}/ray.sif"
    builds = [["build", sif, origin.format(site.home)]] if origin else []
    assert site.calls("apptainer", "build") == builds
    for call in site.calls("apptainer", "exec") or [[]]:
        assert values(call, "--bind") == [str(site.home), "/usr"]
        assert call[-6] in ("--nv", "--rocm") and call[-5:-3] == [sif, "bash"]


@pytest.mark.parametrize(
    "image, given",
    [("nvcr.io/nvidia/x:1", "nvcr.io#nvidia/x:1"), ("a/b:1", "a/b:1"), ("x.sqsh", "{}/x.sqsh")],
)
def test_pyxis(site, image, given):
    site.env["SRUN_HELP"] = "--container-image"
    site.programs.add("docker", DOCKER)
    (site.home / "x.sqsh").touch()
    site.run_until_up("--image", image, "--runtime=pyxis")
    call = site.programs.calls("srun")[-1]
    assert f"--container-image={given.format(site.home)}" in call
    assert f"--container-mounts={site.home}:{site.home}" in call
    assert not site.calls("docker", "run")


@pytest.mark.parametrize(
    "words, status, message",
    [
        (["--image", "a/b"], 1, "found nothing on n1"),
        (["--image", "x.tar", "--runtime", "pyxis"], 1, "pyxis cannot run"),
        (["--image", "missing.tar"], 2, "no such image file"),
        (["--image"], 2, "--image needs a value"),
        (["--runtime", "docker"], 2, "--runtime needs --image"),
        (["--timeout", "soon"], 2, "whole seconds"),
        (["--nodes=2"], 2, "unknown option: --nodes"),
    ],
)
def test_wrong_calls_say_why_and_leave_nothing(site, words, status, message):
    (site.home / "x.tar").touch()
    done = site.run(*words)
    assert done[0] == status and message in done[1]
    assert not site.state.exists()


def test_a_ray_without_token_authentication_is_refused(site):
    site.programs.add("ray", "echo ray, version 2.9.3")
    status, said = site.run()
    assert status == 1 and "Ray 2.9.3 has no token authentication" in said
    assert not site.calls("ray", "start")


def test_outside_an_allocation_it_says_how_to_call_it(site):
    site.allocation = {}
    status, said = site.run()
    assert status == 2 and "not a Slurm allocation" in said and "sbatch -N 2" in said


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_shellcheck():
    scripts = [LAUNCHER, *ROOT.glob("examples/*/*.sh"), *ROOT.glob("tests/system/examples/*.sh")]
    subprocess.run(["shellcheck", *map(str, scripts)], check=True)


@pytest.mark.parametrize("amd, seen", [(True, "HIP=2,3 ROCR="), (False, "HIP= ROCR=")])
def test_ray_gets_amds_gpus_in_the_variable_that_it_accepts(site, amd, seen):
    device = site.home.parent / "kfd"
    if amd:
        device.touch()
    site.launcher = site.home / "ray.sbatch"
    site.launcher.write_text(LAUNCHER.read_text().replace("/dev/kfd", str(device)))
    site.env["ROCR_VISIBLE_DEVICES"] = "2,3"
    site.programs.add(
        "ray",
        "[[ $1 == --version ]] && exec echo ray, version 2.61.0\n"
        'echo "HIP=$HIP_VISIBLE_DEVICES ROCR=$ROCR_VISIBLE_DEVICES."; exit 1',
    )
    site.programs.add("python3")
    assert f"{seen}.\n" in site.run()[1]
