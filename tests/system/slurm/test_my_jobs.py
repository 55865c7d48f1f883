"""All of a user's jobs: alice's run now, and bob's have ended and are then forgotten.

They share one lab of their own, and are all submitted at the start, so that their waits overlap.
"""

import contextlib
import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import ROOT, screens, wait_for
from tests.system.slurm.conftest import open_lab

JOBS = ROOT / "tests/system/slurm/jobs"
TORCHRUN = ROOT / os.environ.get("WORKLOADS_VENV", ".venv-workloads") / "bin/torchrun"
STEPS = "for n in $(seq 20); do echo step $n/9000 loss 0.5; sleep {}; done"
SWEEP = """
import os
task = int(os.environ["SLURM_ARRAY_TASK_ID"])
if task in (1, 2):
    raise ValueError(f"sample {task} has 0 tokens")
"""
PATIENCE_S = 300


@pytest.fixture(scope="module")
def lab():
    with open_lab() as own:
        own.run("mount", "-t", "tmpfs", "tmpfs", "/usr/local/bin", user="root")
        own.run("ln", "-s", JOBS / "nvidia-smi", "/usr/local/bin", user="root")
        yield own


@pytest.fixture(scope="module")
def jobs(lab):
    """Their ids, by name."""
    assert TORCHRUN.exists(), "set WORKLOADS_VENV to a virtual environment that has torch"
    home = lab.home("bob")
    (home / "data.py").write_text(SWEEP)
    lab.run("mkdir", "logs", user="bob")
    ended = {
        "finetune": (
            "-ofinetune-%j.out",
            "-efinetune-%j.err",
            f"--wrap={STEPS.format(0)}; python -c 'lr'",
        ),
        "killed": ("-ologs/%x_%j.log", "--wrap=echo loading; exit 137"),
        "elsewhere": ("-ono-id.txt", "--wrap=python -c '1 / 0'"),
        "sweep": ("--array=0-3", "--wrap=python data.py"),
    }
    ids = {name: lab.sbatch("-J", name, *flags, user="bob") for name, flags in ended.items()}
    for name, gpus in (("hang", 1), ("healthy", 1), ("raise", 0)):
        words = (JOBS / "torchrun.sh", TORCHRUN, JOBS / "ranks.py", name)
        ids[name] = lab.sbatch("-J", name, *[f"--gpus-per-node={gpus}"] * gpus, *words)
    ids["stalled"] = lab.sbatch("-J", "stalled", "--wrap", f"{STEPS.format(0.5)}; sleep 3600")
    wait_for(lambda: not lab.run("squeue", "-h", "-u", "bob").stdout, "bob's jobs", PATIENCE_S)
    return ids


def why(lab, *flags, **options):
    done = lab.raytop(*flags, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextlib.contextmanager
def screen(lab, *flags, user="alice"):
    command = lab.command(sys.executable, "-m", "raytop", user=user, env={"TERM": "screen"})
    with pytest.MonkeyPatch.context() as patch, screens.opener(screens.Tmux) as opened:
        patch.setattr(screens, "RAYTOP", command)
        yield opened(*flags)


def assert_bobs_failures_are_explained(lab, jobs):
    page, sweep = why(lab, "--why", user="bob"), jobs["sweep"]
    assert "sweep: 2 of 4 failed, 2 completed" in page
    assert re.search(rf"{sweep}_1, {sweep}_2: ValueError: sample 1 has 0 tokens.*data.py:5", page)
    assert re.search(r"finetune FAILED at step 20 of 9000, .* ago: NameError", page)
    assert re.search(r"killed FAILED.*SIGKILL", page)  # though sacct gives 137 as 9
    for flags in ((sweep, "--why"), ("--why", sweep), ("--why", "sweep")):
        assert "2 of 4 failed" in why(lab, *flags, user="bob")
    said = lab.complaint(jobs["finetune"], user="bob")
    assert "is over (FAILED)" in said and "NameError" in said
    assert lab.raytop("--check", "--job", "finetune", user="bob").returncode == 3
    return page


def test_ended_jobs_while_the_controller_knows_them(lab, jobs):
    page = assert_bobs_failures_are_explained(lab, jobs)
    assert re.search("elsewhere FAILED.*ZeroDivisionError", page)
    lab.run(
        "sh", "-c", "echo MinJobAge=2 >>/etc/slurm/slurm.conf; scontrol reconfigure", user="root"
    )


def test_the_list_on_screen_has_failures_and_esc_returns_to_it(lab, jobs):
    with screen(lab, user="bob") as shown:
        shown.see("2 failed, 2 completed")
        rows = [row.split()[1] for row in shown.text().splitlines()[3:7]]
        shown.press(*["Down"] * rows.index("sweep"), "Enter")
        shown.see(f"{jobs['sweep']}_3")
        shown.press("Enter")
        shown.see("ValueError")
        shown.press("Esc")
        shown.see(f"{jobs['sweep']}_3")
        shown.press("Esc")
        shown.see("finetune")
        shown.press("q")
        shown.see_exit(0)


def test_torchrun_whose_rank_raises(lab, jobs):
    wait_for(
        lambda: lab.state(jobs["raise"]) == "FAILED" or "srun: error" in lab.output(jobs["raise"]),
        "its end",
        PATIENCE_S,
    )
    wait_for(lambda: "raise" not in lab.run("squeue", "-h").stdout, "its end", PATIENCE_S)
    page = why(lab, "--why", "raise")
    assert "raise FAILED: ValueError: shard 7 is empty" in page
    assert re.search(r"Suspect +rank 1\b.*load_batch", page)


def test_torchrun_that_is_healthy_owns_only_its_part_of_each_node(lab, jobs):
    wait_for(lambda: "step 20/" in lab.output(jobs["healthy"]), "steps", PATIENCE_S)
    assert "healthy is progressing" in why(lab, "--why", "healthy")
    snapshot = lab.snapshot("--job", "healthy")
    owners = [gpu["owners"][0] for node in snapshot["nodes"] for gpu in node["gpus"]]
    assert [(each["job"], each["rank"]) for each in owners] == [
        (jobs["healthy"], n) for n in (0, 1)
    ]
    assert not snapshot["findings"]
    assert lab.raytop("--check", jobs["healthy"]).returncode == 0


@pytest.mark.parametrize("name", ["hang", "stalled"])
def test_the_screen_why_and_check_agree_that_it_is_stalled(lab, jobs, name):
    with screen(lab, jobs[name]) as shown:
        wait_for(lambda: "STALLED" in shown.text(), "the verdict", PATIENCE_S)
    with ThreadPoolExecutor() as pool:
        check = pool.submit(lab.raytop, "--check", jobs[name])
        page = why(lab, "--why", jobs[name])
    assert f"{name} is STALLED" in page
    assert check.result().returncode in (1, 2)
    if name == "hang":
        assert re.search(r"Suspect +rank 1, n2:", page)


def test_all_of_my_jobs_with_live_trouble_first(lab, jobs):
    names = re.findall(r"^\d+ +(\w+)", why(lab, "--why"), re.M)
    assert (set(names[:2]), names[2:]) == ({"hang", "stalled"}, ["raise", "healthy"])


def test_the_morning_after(lab, jobs):
    everything = ("squeue", "-h", "-t", "all", "-u", "bob")
    wait_for(lambda: not lab.run(*everything).stdout, "Slurm to forget", PATIENCE_S)
    page = assert_bobs_failures_are_explained(lab, jobs)
    assert "elsewhere FAILED" in page and "ZeroDivisionError" not in page
    assert "--log FILE" in why(lab, "--why", "elsewhere", user="bob")
    page = why(lab, jobs["elsewhere"], "--why", "--log", "no-id.txt", user="bob")
    assert "ZeroDivisionError" in page and "--log FILE" not in page
    last = json.loads(why(lab, "--why", "--since", "1", "--json", user="bob"))["jobs"]
    assert len(last) == 1
