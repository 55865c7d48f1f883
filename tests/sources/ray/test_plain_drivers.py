"""A plain driver gets what a submitted job gets, from its workers' logs or from its own file."""

import os
import subprocess
import sys

import pytest

from raytop.demo import faults, training
from raytop.polling.poller import OnDemand
from raytop.sources.ray import plain_drivers
from tests.logs.samples import trace
from tests.support.staging import one
from tests.support.watching import watching

FLAGS = ("--scrape", "never", "--timeout", "120")


@pytest.fixture
def watch():
    with watching(*FLAGS, scenario="healthy") as watched:
        yield watched


def add_driver(demo, ranks=0, stalls=training.NEVER):
    with demo.changing():
        world, node = demo.world, demo.world.nodes[1]
        job = world.add_job(None, "python ppo.py", -1000)
        workers = [world.add_worker(job, "Policy", node, f"rank-{n}") for n in range(ranks)]
        job.speaker = world.add_worker(job, "TaskRunner", node)
        job.training = training.Training(training.verl, -900, 10, 500, stalls)
    return job, workers


def workers_asked(demo):
    paths = [each.path for each in demo.log if "actor_id=" in each.path and "logs" in each.path]
    return {path.partition("actor_id=")[2].partition("&")[0] for path in paths}


def test_the_steps_are_in_a_workers_log_which_is_then_followed_and_shown(watch):
    job, _ = add_driver(watch.demo, ranks=4)
    found = one(watch.after(0).jobs, id=job.id)
    assert (found.progress.step, found.progress.total_steps) == (90, 500)
    assert found.log_facts.last_line and found.log_note is None
    watch.demo.log.clear()
    found = one(watch.after(10, OnDemand(log=("job", job.id))).jobs, id=job.id)
    assert (found.progress.step, found.diagnosis.state) == (91, "progressing")
    assert workers_asked(watch.demo) == {job.speaker.id}
    out, err = watch.monitor.poller.value("log").streams
    assert (out.name, err.name) == ("TaskRunner's stdout", "TaskRunner's stderr")
    assert out.lines[-1].startswith("step:91")


@pytest.mark.parametrize("rank", [0, 299])
def test_few_of_many_ranks_are_asked_and_among_them_the_first_and_the_last(watch, rank):
    job, workers = add_driver(watch.demo, ranks=300)
    job.speaker = workers[rank]
    assert one(watch.after(0).jobs, id=job.id).progress.step == 90
    job.training = None
    assert one(watch.after(60).jobs, id=job.id).log_note is None
    assert len(workers_asked(watch.demo)) == plain_drivers.MOST_ACTORS


def test_the_steps_are_found_again_when_their_worker_is_replaced(watch):
    job, workers = add_driver(watch.demo, ranks=1)
    watch.after(0)
    with watch.demo.changing():
        job.speaker = workers[0]
    for _ in range(3):
        found = one(watch.after(20).jobs, id=job.id)
    assert found.progress.step == 96


def test_rays_marks_in_a_workers_file_are_not_the_jobs_output(watch):
    job, _ = add_driver(watch.demo)
    job.training = None
    assert one(watch.after(0).jobs, id=job.id).log_facts.last_line is None


def test_workers_logs_that_ray_refuses_are_unread_and_not_silent(watch):
    job, _ = add_driver(watch.demo, ranks=4)
    watch.demo.inject(faults.status(500, "it broke"), "/api/v0/logs/file")
    cluster = watch.after(0)
    assert "it broke" in one(cluster.jobs, id=job.id).log_note
    assert not one(cluster.sources, name="progress").ok
    assert len(workers_asked(watch.demo)) == 1


def test_a_plain_driver_that_stops_stepping_is_stalled(watch):
    job, _ = add_driver(watch.demo, stalls=5)
    for _ in range(12):
        cluster = watch.after(60)
    assert one(cluster.findings, kind="job_stalled").jobs == (job.id,)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs Linux's /proc")
@pytest.mark.parametrize("is_the_driver", [True, False])
def test_the_users_own_driver_on_this_machine_is_read_from_its_file(watch, tmp_path, is_the_driver):
    job, _ = add_driver(watch.demo)
    job.speaker = None
    folder = tmp_path / watch.demo.world.session / "logs"
    folder.mkdir(parents=True)
    rays_log = folder / f"python-core-driver-{job.id if is_the_driver else 'ff000000'}ffff_7.log"
    (tmp_path / "out").write_text("".join(f"step {n} loss 0.5\n" for n in range(1, 8)))
    with (tmp_path / "out").open("a") as out, rays_log.open("w") as held:
        command = [sys.executable, "-c", "import sys; sys.stdin.read()"]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=out, stderr=out, pass_fds=[held.fileno()]
        ) as driver:
            job.pid = driver.pid
            progress = one(watch.after(0).jobs, id=job.id).progress
        out.write(trace("ValueError: shard 7 has no rows"))
    assert (progress and progress.step) == (7 if is_the_driver else None)

    watch.after(30)  # Ray has yet to notice that it is gone
    with watch.demo.changing() as t:
        watch.demo.world.end_job(job, t, "SUCCEEDED")
    raised = {"data": {"result": {"result": [{"worker_id": job.id + 48 * "f", "pid": 0}]}}}
    watch.demo.inject(faults.rewrite(lambda _: raised), "/api/v0/workers")
    assert ("shard 7" in one(watch.after(10).jobs, id=job.id).error) == is_the_driver


@pytest.mark.parametrize("whose, step", [("own", 90), ("another job's", None), ("unlisted", 90)])
def test_a_line_counts_only_for_the_job_whose_worker_wrote_it(watch, whose, step):
    with watch.demo.changing():
        world = watch.demo.world
        job = world.add_job("rag", "python rag.py", -1000)
        job.speaker = world.add_worker(
            world.jobs[0] if whose == "another job's" else job, "Trainer", world.nodes[1]
        )
        if whose == "unlisted":
            world.remove_worker(job.speaker)
        job.training = training.Training(training.verl, -900, 10, 500)
    progress = one(watch.after(0).jobs, label="rag").progress
    assert (progress and progress.step) == step


def test_under_serve_an_unlisted_workers_lines_are_not_the_jobs(watch):
    with watch.demo.changing():
        world = watch.demo.world
        job = world.add_job("rag", "python rag.py", -1000)
        world.add_worker(job, "ServeController", world.nodes[0])
        job.speaker = world.add_worker(world.jobs[0], "Trainer", world.nodes[1])
        world.remove_worker(job.speaker)
        job.training = training.Training(training.verl, -900, 10, 500)
    assert one(watch.after(0).jobs, label="rag").progress is None
