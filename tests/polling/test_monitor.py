"""A bug in one step or rule costs nothing else, and nothing that was already proven."""

import pytest

from raytop.findings import gpus
from raytop.sources.ray import assemble, train
from tests.support.watching import watching


def broken(*_, **__):
    raise ZeroDivisionError


def warnings(cluster):
    return {each.kind for each in cluster.findings if each.severity == "warning"}


def look_with_bugs(watch):
    watch.clock.advance(2)
    watch.head_clock.advance(2)
    cluster = watch.monitor.snapshot()
    assert "ZeroDivisionError" in watch.bugs.pop()
    watch.bugs.clear()
    assert "ZeroDivisionError" in next(s.error for s in cluster.sources if s.name == "raytop")
    return cluster


@pytest.fixture
def watch():
    """A straggler, which takes a minute's watching to prove."""
    with watching("--timeout", "60", "-i", "20", scenario="gpu_outlier") as made:
        for _ in range(7):
            made.after(20)
        assert "gpu_outlier" in warnings(made.cluster)
        yield made


def test_a_bug_in_the_assembler_is_no_new_cluster(watch, monkeypatch):
    frames = len(watch.monitor.history.frames)
    with monkeypatch.context() as patch:
        patch.setattr(assemble, "_total_resources", broken)
        look_with_bugs(watch)
    assert "gpu_outlier" in warnings(watch.after(2))
    assert len(watch.monitor.history.frames) > frames


def test_a_bug_in_one_join_costs_only_its_own_records(watch, monkeypatch):
    monkeypatch.setattr(train.TrainTracker, "runs", broken)
    cluster = look_with_bugs(watch)
    assert cluster.nodes and cluster.jobs and "gpu_outlier" in warnings(cluster)


def test_a_bug_in_one_rule_costs_no_other_finding(watch, monkeypatch):
    monkeypatch.setattr(gpus, "_rising", broken)
    assert "gpu_outlier" in warnings(look_with_bugs(watch))


def test_a_rule_that_failed_keeps_what_it_had_proven(watch, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("raytop.health.memory.Memory.streak", broken)
        kept = [each for each in look_with_bugs(watch).findings if each.kind == "gpu_outlier"]
    assert "last seen" in kept[0].message
    again = [each for each in watch.after(2).findings if each.kind == "gpu_outlier"]
    assert again[0].severity == "warning" and "last seen" not in again[0].message
