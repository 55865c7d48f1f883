"""What a job is called, and which drivers are its."""

import json

import pytest

from raytop.findings import check_status
from raytop.model import Job
from raytop.sources.ray.actors import listed_actor
from raytop.sources.ray.job_names import script_names
from tests.support.replay import DASHBOARD
from tests.support.staging import Stage, gpu, one


@pytest.mark.parametrize(
    ("entrypoint", "name"),
    [
        ("python train.py --config a.py", "train.py"),
        ("/opt/venv/bin/python3.11 -u -X faulthandler /home/me/sft.py", "sft.py"),
        ("python -m verl.trainer.main_ppo data.size=8", "verl.trainer.main_ppo"),
        ("python -c 'import ray; ray.init()'", "python"),
        ("(interactive_shell) /usr/bin/python3", "python3"),
        ("./serve-all --port 8000", "serve-all"),
        (None, None),
    ],
)
def test_a_plain_driver_is_named_by_its_script(entrypoint, name):
    assert script_names([Job("01000000", entrypoint=entrypoint)]).get("01000000") == name


def test_drivers_of_one_script_are_told_apart():
    states = {"02000000": "SUCCEEDED", "00010000": "RUNNING"}
    jobs = [Job(key, None, status, "python a.py") for key, status in states.items()]
    assert script_names(jobs) == {"02000000": "a.py#2", "00010000": "a.py"}
    assert script_names([*jobs, Job("03000000", "a.py")])["00010000"] == "a.py#256"


def test_a_submission_keeps_what_its_first_driver_holds():
    with Stage() as stage:
        with stage.editing("/api/jobs/") as jobs:
            rl = next(job for job in jobs if job["submission_id"] == "rl")
            answer = [200, "application/json", json.dumps(rl)]
            stage.replies[f"{DASHBOARD}/api/jobs/{rl['job_id']}"] = answer
            rl["job_id"] = "7f000000"
        cluster = stage.snapshot("--scrape", "never")
    rl = one(cluster.jobs, submission_id="rl")
    assert (rl.id, rl.gpus_held, rl.actor_counts["ALIVE"]) == ("7f000000", 6, 9)
    assert gpu(cluster, "gpu-a:0").owners[0].job == "rl"
    assert one(cluster.findings, kind="cannot_fit", subject="TooBig").jobs == ("rl",)


@pytest.mark.parametrize(
    ("context", "said", "kind"),
    [
        ("actor_died_error_context", "The actor is dead because its job has finished.", "ended"),
        ("actor_died_error_context", "Job 02 started pip, which has finished with 1", "crashed"),
        ("runtime_env_failed_context", "pip: the job finished with status 'error'", "crashed"),
    ],
)
def test_a_quoted_log_is_no_normal_end(context, said, kind):
    row = {"actor_id": "ab", "state": "DEAD", "death_cause": {context: {"error_message": said}}}
    assert listed_actor(row).death_kind == kind


def test_the_jobs_are_not_known_while_a_driver_cannot_be_asked_about():
    with Stage() as stage:
        with stage.editing("/api/jobs/") as jobs:
            rl = next(job for job in jobs if job["submission_id"] == "rl")
            stage.replies[f"{DASHBOARD}/api/jobs/{rl['job_id']}"] = [500, "text/plain", "broken"]
            rl["job_id"] = "7f000000"
        cluster = stage.snapshot("--scrape", "never")
    assert check_status(cluster._replace(findings=())) == 3
