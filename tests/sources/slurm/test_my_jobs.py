"""All of the user's jobs, arrays, and jobs that only accounting remembers."""

import json
import os
import re
import time

import pytest

from raytop import cli, connect
from raytop.errors import SeveralJobs, ToExplain
from raytop.model import Cluster, Gpu, Job, Node, Process
from raytop.output import slurm_jobs
from raytop.sources.slurm import assemble, choose, details, sacct
from raytop.sources.slurm.site import Site
from raytop.sources.slurm.squeue import Component, SlurmJob, list_jobs
from raytop.sources.slurm.track import Status
from raytop.views import header, selection
from tests.sources.slurm.rig import JOB, TIMEOUT_S, record, row

NOW = int(time.time())
HOUR = 3600
ERROR = 'Traceback (most recent call last):\n  File "/w/data.py", line 31, in load\n    f()\n{}\n'


@pytest.fixture(autouse=True)
def _no_ray_in_sight(monkeypatch):
    monkeypatch.setattr(connect, "_ray_in_sight", lambda: None)


def account(slurm, *jobs, newer="", release="22.05.8"):
    """Each job is its id, name, state and hours since its end; then perhaps its exit code."""
    lines = []
    for number, (job_id, name, state, hours, *code) in enumerate(jobs, 9000):
        end, raw = NOW - int(hours * HOUR), number if "_" in job_id else job_id
        cells = (
            "me",
            raw,
            job_id,
            state,
            *(code or ["1:0"]),
            end - 60,
            end,
            "n1",
            slurm.home,
            name,
        )
        lines.append("|".join(map(str, (*(newer.values() if newer else ()), *cells))))
    (slurm.home / "sacct.reply").write_text("\n".join(lines) + "\n")
    slurm.add(
        "sacct",
        f"case $1 in --helpformat) echo {' '.join(newer)} ;; --version) echo slurm {release} ;;\n"
        '*) cat "$HOME/sacct.reply" ;; esac',
    )


def write(slurm, name, text="", hours=0.1):
    path = slurm.home / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    os.utime(str(path), (NOW - hours * HOUR,) * 2)


def find(purpose, named=None, hint=None):
    """The ids of the jobs that are taken, explained or listed."""
    request = choose.Request(named, purpose, True, hint, since_s=HOUR, now=NOW)
    try:
        return choose.Finder(Site(), request, TIMEOUT_S).find().id
    except ToExplain as found:
        return {job.id for job in found.jobs}
    except SeveralJobs as several:
        return [job_id for job_id, _, _ in several.rows]


LAST_NIGHT = (("1", "old", "FAILED", 9), ("2", "eval", "COMPLETED", 7))
LATELY = (("3", "sft", "TIMEOUT", 0.5), ("4", "eval", "COMPLETED", 0.2))


@pytest.mark.parametrize(
    "running, ended, purpose, hint, expected",
    [
        (True, LAST_NIGHT + LATELY, "why", None, {"7", "3", "4"}),
        (True, LAST_NIGHT, "why", None, "7"),
        (False, LAST_NIGHT, "why", None, "2"),
        (False, LAST_NIGHT, "screen", None, ["1", "2"]),
        (True, LATELY, "screen", None, "7"),
        (True, LATELY, "list", None, ["7", "3"]),
        (True, LATELY, "once", None, "7"),
        (True, LATELY, "why", "sft", "3"),
        (True, LATELY, "why", "3", "3"),
        (True, LATELY, "once", "sft", "7"),  # it may be the name of a Ray job in 7
        (True, (), "why", "a-ray-job", "7"),
    ],
)
def test_which_jobs_are_meant(slurm, running, ended, purpose, hint, expected):
    slurm.queue(*[row(job_id="7")] * running)
    account(slurm, *(job for job in ended if hint in (None, *job[:2])))
    assert find(purpose, hint=hint) == expected
    asked = [call for call in slurm.calls("sacct") if "--noheader" in call]
    assert (len(slurm.calls("squeue")), len(asked) <= 1, slurm.calls("scontrol")) == (1, True, [])


def test_a_check_does_not_take_last_nights_job(slurm):
    account(slurm, *LAST_NIGHT)
    with pytest.raises(choose.NoJob):
        find("once")


def test_an_array_is_one_job_whose_failures_are_grouped_by_cause(slurm, capfd):
    states = ("FAILED", "FAILED", "FAILED", "COMPLETED", "COMPLETED")
    account(slurm, *((f"12_{n}", "sweep", state, 0.1) for n, state in enumerate(states)))
    slurm.queue(row("PENDING", "12_[5-9:2,20%2]", "12", "sweep", nodes=""))
    errors = ("ValueError: sample 10 is empty", "KeyError: 'x'", "ValueError: sample 7 is empty")
    for task, error in enumerate(errors):
        write(slurm, f"slurm-12_{task}.out", ERROR.format(error))
    assert cli.main(["12", "--why"]) == 0
    assert [each.strip() for each in capfd.readouterr().out.splitlines()[:3]] == [
        "12  sweep: 3 of 9 failed, 4 pending, 2 completed.",
        "12_0, 12_2: ValueError: sample 10 is empty, in load (data.py:31)",
        "12_1: KeyError: 'x', in load (data.py:31)",
    ]


@pytest.mark.parametrize("flag, status", [("--once", 1), ("--check", 3)])
def test_a_job_that_is_over_says_how_with_the_same_status(slurm, capfd, flag, status):
    account(slurm, ("4242", "finetune", "FAILED", 0.1))
    write(slurm, "finetune-4242.err", ERROR.format("KeyError: 'x'"))
    assert cli.main(["4242", flag]) == status
    printed = capfd.readouterr()
    assert not printed.out and re.search(r"is over \(FAILED\).*\n.*KeyError: 'x'", printed.err)


def test_without_accounting_the_last_task_does_not_speak_for_its_array(slurm, capfd):
    slurm.queue(row("COMPLETED", "12_3", JOB, "sweep", end=NOW))
    assert cli.main(["12", "--why"]) == 0
    printed = capfd.readouterr()
    assert printed.out.startswith("12_3 ") and "may be missing" in printed.err


def test_an_ended_job_has_one_line_with_its_step_and_its_age(slurm, capfd):
    account(slurm, ("11", "sft", "TIMEOUT", 0.11), ("12", "eval", "FAILED", 0.21))
    write(slurm, "slurm-11.out", "step 8200/9000 loss 0.5\n", 0.11)
    write(slurm, "slurm-12.out", "step 7/90 loss 0.5\n" + ERROR.format("KeyError: 'x'"), 0.21)
    assert cli.main(["--why"]) == 0
    assert re.sub(r"\d+m ago", "ago", capfd.readouterr().out).splitlines()[:2] == [
        "11  sft reached its time limit at step 8200 of 9000, ago.",
        "12  eval FAILED at step 7 of 90, ago: KeyError: 'x', in load (data.py:31)",
    ]


def test_past_the_limit_a_job_is_listed_as_not_read(slurm, capfd, monkeypatch):
    monkeypatch.setattr(slurm_jobs, "MOST_READ", 1)
    account(slurm, ("11", "eval", "COMPLETED", 0.1), ("12", "sft", "FAILED", 0.1))
    for number in (11, 12):
        write(slurm, f"slurm-{number}.out", ERROR.format("KeyError: 'x'"))
    assert cli.main(["--why", "--json"]) == 0
    jobs = json.loads(capfd.readouterr().out)["jobs"]
    assert [(job["id"], job["error"]) for job in jobs] == [("12", "KeyError: 'x'"), ("11", None)]
    assert "its log was not read" in jobs[1]["diagnosis"]["summary"]


def logs_of(slurm):
    (job,) = sacct.list_ended(Site(), "", HOUR, TIMEOUT_S)
    paths = details.read_details(Site(), job, TIMEOUT_S).logs
    return [os.path.relpath(path, str(slurm.home)) for path in paths]


def test_only_files_with_the_jobs_id_and_of_its_time_are_its_logs(slurm):
    account(slurm, ("4242", "finetune", "FAILED", 0.1))
    own = ["logs/run.4242.out", "train.sh.o4242", "finetune-4242.err"]
    for name in (*own, "slurm-42420.out", "slurm-4242_1.out", "model-4242.pt", "data/4242.txt"):
        write(slurm, name)
    write(slurm, "step-4242.log", hours=50)
    assert logs_of(slurm) == own
    account(slurm, ("1", "llama3", "FAILED", 0.1))
    assert logs_of(slurm) == []  # slurm-4242_1.out is a task of another job
    account(slurm, ("5151", "llama3", "FAILED", 0.1))
    write(slurm, "llama3_5151.out")
    assert logs_of(slurm) == ["llama3_5151.out"]


def test_the_restart_count_and_the_unique_id_are_filled_in(slurm):
    fields = {"StdOut": "%x-%2r-%S.out", "StdErr": "", "Restarts": 3, "SLUID": "s8G5M22WGXB100"}
    account(slurm, ("4242", "sft", "FAILED", 0.1), newer=fields)
    write(slurm, "sft-03-s8G5M22WGXB100.out")
    assert logs_of(slurm) == ["sft-03-s8G5M22WGXB100.out"]


@pytest.mark.parametrize(
    "release, written, code",
    [("25.05.3", "9:0", 137), ("25.11.0", "9:0", 9), ("22.05.8", "2:0", 2)],
)
def test_an_older_sacct_cuts_exit_codes(slurm, release, written, code):
    account(slurm, ("4242", "sft", "FAILED", 0.1, written), release=release)
    (job,) = sacct.list_ended(Site(), "4242", 0, TIMEOUT_S)
    assert details.read_details(Site(), job, TIMEOUT_S).exit_code == code


def test_log_works_for_a_job_that_slurm_has_forgotten(slurm, capfd):
    write(slurm, "train.log", ERROR.format("KeyError: 'x'"))
    assert cli.main(["4242", "--why", "--log", "train.log"]) == 0
    assert "FAILED: KeyError: 'x'" in capfd.readouterr().out


def test_a_job_past_its_limit_has_a_limit(slurm):
    slurm.queue(row(left="INVALID", end=NOW - 40))
    (job,) = list_jobs(Site(), None, TIMEOUT_S)
    held = assemble.allocation(Status(job, details.Details(), 0), NOW, 0)
    assert held.end_time == NOW - 40 and "past its time limit" in str(header._slurm(held, NOW))


def test_a_job_on_part_of_a_node_owns_that_part():
    job = SlurmJob("7", (Component("7", "n1"),), "RUNNING", user="me")
    users = ([], [], [Process(1, user="bob")], [Process(2, user="me", slurm_job="7")])
    users += ([Process(3, user="me", slurm_job="8")],)
    node = Node("n1", "n1", gpus=tuple(Gpu(n, processes=tuple(u)) for n, u in enumerate(users)))
    status = Status(job, details.Details(gpus={"n1": [1, 2, 4]}), 0)
    (node,) = assemble.with_job(Cluster(NOW, nodes=(node,)), status, {}, 0).nodes
    assert [gpu.index for gpu in node.gpus if gpu.owners] == [1, 3]


def test_the_slurm_jobs_name_means_all_of_its_ray_unless_a_ray_job_has_it(slurm):
    slurm.queue(row(name="grpo"))
    slurm.details(record())
    with slurm.watching("--job", "grpo") as watch:
        cluster = watch.monitor.blank._replace(jobs=(Job("01", "train"),))
    labels = [selection.wanted_label(cluster, word) for word in ("grpo", JOB, "train", "other")]
    assert labels == [None, None, "train", "other"]
    assert selection.wanted_label(cluster._replace(jobs=(Job("01", "grpo"),)), "grpo") == "grpo"
