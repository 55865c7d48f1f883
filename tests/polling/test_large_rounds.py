"""When the screen of a large cluster gets a new snapshot."""

import pytest

from raytop.model import Sources
from raytop.polling import monitor
from raytop.polling.poller import OnDemand
from tests.support import wait_for
from tests.support.old_cluster import add_past
from tests.support.watching import watching


@pytest.fixture
def watch(monkeypatch):
    monkeypatch.setattr(monitor, "least_round_s", lambda nodes: 5.0)
    with watching() as watch:
        watch.made = []
        watch.monitor.on_snapshot = watch.made.append
        yield watch


def run(watch, seconds):
    def at_rest():
        return watch.monitor.tick(OnDemand()) >= 1 and not watch.monitor._assembling

    for _ in range(seconds):
        watch.clock.advance(1)
        watch.head_clock.advance(1)
        wait_for(at_rest, "the workers")


def test_a_snapshot_follows_each_summary(watch):
    run(watch, 5)
    watch.made.clear()
    run(watch, 30)
    assert len(watch.made) == 6


def test_without_a_summary_the_rest_is_shown_later(watch):
    run(watch, 5)
    watch.monitor.poller._schedules[Sources.NODES].not_before = float("inf")
    watch.made.clear()
    run(watch, 30)
    assert 3 <= len(watch.made) <= 4


def test_a_summary_of_many_dead_nodes_costs_no_snapshot_between_rounds(watch, monkeypatch):
    monkeypatch.setattr(monitor, "least_round_s", lambda nodes: 0.0)
    add_past(watch.demo, jobs=0, nodes=200, actors=0)
    run(watch, 5)
    watch.made.clear()
    run(watch, 30)
    assert len(watch.made) == 15
