import re

import pytest

from raytop.demo import faults
from raytop.logs.tails import joined
from raytop.polling.poller import OnDemand
from raytop.sources.ray import log_tail
from tests.support.replay import DASHBOARD
from tests.support.staging import OLDEST, Stage, one
from tests.support.watching import watching


@pytest.fixture
def watch():
    with watching("--timeout", "60", nodes=6) as watched:
        watched.after(0)
        yield watched


def log_of(watch, *subject):
    watch.after(60, OnDemand(log=subject))
    return watch.monitor.poller.value("log")


def test_a_jobs_log_is_clean_and_followed_by_its_tail_alone(watch):
    (first,) = log_of(watch, "job", "grpo").streams
    (later,) = log_of(watch, "job", "grpo").streams
    assert len(later.lines) > len(first.lines) > 10
    assert later.lines[: len(first.lines) - 1] == first.lines[:-1]
    assert all(each.isprintable() and "[0m" not in each for each in later.lines)
    assert not [path for path in watch.demo.requests if re.fullmatch("/api/jobs/.*/logs", path)]


def test_an_actor_has_both_streams(watch):
    actor = one(watch.cluster.actors, name="policy-3")
    assert [each.name for each in log_of(watch, "actor", actor.id).streams] == ["stdout", "stderr"]


def test_what_has_no_log_says_why(watch):
    assert "has not started" in log_of(watch, "job", "pretrain").note
    with watch.demo.changing():
        without_workers = watch.demo.world.add_job(None, "python ppo.py", -1000)
    driver = one(watch.after(60).jobs, id=without_workers.id)
    assert "plain driver" in log_of(watch, "job", driver.label).note
    actor = one(watch.cluster.actors, name="policy-3")
    watch.demo.kill_node(one(watch.cluster.nodes, id=actor.node_id).hostname)
    watch.after(60)
    assert "node is dead" in log_of(watch, "actor", actor.id).note


def test_a_throttled_route_keeps_the_lines_that_it_had(watch):
    before = log_of(watch, "job", "grpo")
    watch.demo.inject(faults.status(429), "/api/v0/logs")
    after = log_of(watch, "job", "grpo")
    assert "throttling" in after.note
    assert after.streams == before.streams


@pytest.mark.parametrize(("name", "body"), [(OLDEST, "110 steps\n"), ("ray-2.61.0", "10 steps\n")])
def test_only_old_ray_marks_its_chunks(name, body):
    with Stage(name) as stage, stage.monitor() as monitor:
        stage.replies[DASHBOARD + "/api/v0/logs/file"] = [200, "text/plain", body]
        monitor.snapshot(OnDemand(log=("job", "rl")))
        assert monitor.poller.value("log").streams[0].lines == ("10 steps",)


def test_tails_are_joined_where_they_overlap():
    assert joined(list("abcd") + ["e 10%"], ["c", "d", "e 100%", "f"]) == [*"abcd", "e 100%", "f"]
    assert joined(list("abc"), list("xyz")) is None


def test_a_cut_tail_does_not_begin_inside_another_workers_bar(tmp_path):
    path, bar = tmp_path / "log", b"(Other pid=7) \r 1/9 [00:01<00:08]\r 2/9 [00:02<00:07]\n"
    path.write_bytes(bar + b"own\n")
    assert log_tail._local_end(str(path), len(bar), 0).text == "own\n"
    path.write_bytes(bar)
    assert log_tail._local_end(str(path), 30, 0).text == " 2/9 [00:02<00:07]\n"
