"""Every job is covered, however many there are, and no failure is remembered as an answer."""

import threading

import pytest

from raytop.demo import faults
from raytop.findings import check_status
from raytop.polling.poller import POOL_WORKERS, OnDemand
from raytop.sources.ray import progress
from tests.support import wait_for
from tests.support.old_cluster import DAY_S, add_ended_job, add_past, add_running_jobs
from tests.support.staging import one
from tests.support.watching import watching

FLAGS = ("--scrape", "never", "--timeout", "120")
LOGS = "/api/v0/logs/file"


@pytest.fixture
def watch():
    with watching(*FLAGS, scenario="healthy") as watched:
        yield watched


def logs_read(demo):
    """The jobs' names, from the dashboard's route and the agents'."""
    marks = ("submission_id=", "/logs/job-driver-")
    paths = [each.path for each in demo.log]
    return [p.partition(m)[2].replace(".log", "") for p in paths for m in marks if m in p]


def close_agents(demo):
    for job in demo.world.jobs:
        demo.inject(faults.hang_up, f"/logs/job-driver-{job.name}.log")


def test_one_look_reads_every_log_and_finds_the_one_stall(watch):
    add_running_jobs(watch.demo, 20, stalled=13)
    cluster = watch.after(0)
    assert sum(bool(job.progress) for job in cluster.jobs if job.label.startswith("run-")) == 20
    assert one(cluster.findings, kind="job_stalled").jobs == ("run-13",)
    assert one(cluster.sources, name="progress").ok


def test_logs_are_read_a_few_at_a_time_and_the_unread_are_no_pass(watch):
    add_running_jobs(watch.demo, 30)
    close_agents(watch.demo)
    held, release = [], threading.Event()

    def hold(reply, _wire):
        held.append(reply)
        release.wait(60)
        return reply

    watch.demo.inject(hold, LOGS)
    wanted = OnDemand(jobs=frozenset(["run-29"]))
    wait_for(
        lambda: watch.monitor.finish(wanted, 0.01) and len(held) >= POOL_WORKERS["logs"], "logs"
    )
    cluster = watch.monitor.finish(wanted, 0.05)
    count, asked = len(held), logs_read(watch.demo)
    release.set()
    assert count == POOL_WORKERS["logs"]
    assert "run-29" in asked
    assert one(cluster.jobs, label="run-20").log_pending
    assert "running jobs are unread" in one(cluster.sources, name="progress").error
    assert check_status(cluster) == 3
    assert check_status(watch.monitor.finish(wanted)) == 0


def test_a_log_that_cannot_be_read_is_said_and_tried_again(watch):
    close_agents(watch.demo)
    watch.demo.inject(faults.status(503, "not now"), LOGS)
    cluster = watch.after(0)
    assert "not now" in one(cluster.sources, name="progress").error
    assert "not now" in cluster.jobs[0].log_note and not cluster.jobs[0].log_pending
    assert check_status(cluster) == 3
    watch.demo.heal()
    assert check_status(watch.after(4)) == 0


def test_with_many_jobs_each_log_is_read_less_often_but_within_30_s(watch, monkeypatch):
    monkeypatch.setattr(progress, "LOGS_A_SECOND", 0.1)
    add_running_jobs(watch.demo, 6)
    watch.after(0)
    watch.demo.log.clear()
    for _ in range(15):
        cluster = watch.after(4, OnDemand(jobs=frozenset(["run-0"])))
        assert max(job.progress.data_age_s for job in cluster.jobs if job.progress) < 30
    assert (logs_read(watch.demo).count("run-0"), logs_read(watch.demo).count("run-1")) == (15, 2)


def add_failures(demo, count):
    with demo.changing():
        for number in range(count):
            add_ended_job(demo.world, f"bad-{number}", -900, -600 + number, failed=True)


def test_every_recent_failure_is_explained_from_its_log(watch):
    add_failures(watch.demo, 40)
    failed = [job for job in watch.after(0).jobs if job.status == "FAILED"]
    assert [job.error for job in failed] == ["KeyError: 'grade'"] * 40
    assert {job.label for job in failed} <= set(logs_read(watch.demo))
    watch.demo.log.clear()
    watch.monitor.poller.end_rests()
    watch.after(100)
    assert not [name for name in logs_read(watch.demo) if name.startswith("bad")]


@pytest.mark.parametrize("name", ["bad-3", "run-2"])
def test_a_question_about_one_job_reads_no_other_log(watch, name):
    add_failures(watch.demo, 5)
    add_running_jobs(watch.demo, 5)
    cluster = watch.after(0, OnDemand(jobs=frozenset([name]), only_job=name))
    assert set(logs_read(watch.demo)) == {name}
    assert all(source.ok for source in cluster.sources)


def test_a_job_that_is_deleted_between_two_polls_is_gone(watch):
    demo = watch.demo
    add_past(demo, jobs=120, nodes=0, actors=0)
    watch.after(0)
    add_running_jobs(demo, 1)
    for _ in range(3):
        cluster = watch.after(5)
    assert one(cluster.jobs, label="run-0").active and demo.requests["/api/jobs/"] == 1
    with demo.changing() as t:
        demo.world.end_job(demo.world.jobs[-1], t, "STOPPED")
        demo.world.jobs.pop()
    for _ in range(3):
        cluster = watch.after(5)
    assert "run-0" not in {job.label for job in cluster.jobs}
    assert check_status(cluster) == 0


@pytest.mark.parametrize("route", ["/api/jobs/run-0", "/timezone"])
def test_one_refusal_does_not_keep_a_stall_undated(route):
    with watching(*FLAGS, scenario="healthy") as watch:
        add_running_jobs(watch.demo, 1, stalled=0, stamped=route == "/timezone")
        if route == "/timezone":
            close_agents(watch.demo)
        for each in (route, "/api/jobs/main"):  # any job's row tells the agent's port
            watch.demo.inject(faults.status(503), each)
        assert one(watch.after(0).jobs, label="run-0").progress.age_s is None
        watch.demo.heal()
        assert one(watch.after(30).jobs, label="run-0").progress.age_s > 900


@pytest.mark.parametrize("behind_s", [2 * DAY_S, -2 * DAY_S])
def test_what_is_recent_goes_by_the_heads_clock_whichever_answer_comes_first(watch, behind_s):
    add_failures(watch.demo, 1)
    watch.clock.step_s = behind_s

    def after_the_jobs(reply, _wire):
        wait_for(lambda: watch.monitor.poller.value("jobs"), "the list of jobs")
        return reply

    watch.demo.inject(after_the_jobs, "/nodes")
    watch.after(0)
    assert "bad-0" in logs_read(watch.demo)
