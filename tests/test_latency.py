"""What keeps the keys quick on a large cluster."""

import gc
import threading
import weakref

import pytest

from raytop.latency import Collector
from raytop.polling.monitor import rest_s
from raytop.views import warm
from raytop.widgets.table import Table
from tests.support.screens import InProcess, opener
from tests.support.staging import Stage


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def garbage():
    gc.disable()
    yield weakref.ref(Cycle())
    gc.enable()


def test_cycles_are_collected_once_a_minute(garbage):
    collector = Collector(0)
    for now in range(60):
        collector.turn(now, typed=False)
    assert garbage() is not None
    collector.turn(60, typed=False)
    assert garbage() is None


def test_a_collection_waits_for_a_lull_in_the_keys(garbage):
    collector = Collector(0)
    for now in range(103):
        collector.turn(now, typed=now <= 100)
    assert garbage() is not None
    collector.turn(103, typed=False)
    assert garbage() is None


def test_a_key_that_is_stuck_does_not_stop_collections(garbage):
    collector = Collector(0)
    for now in range(301):
        collector.turn(now, typed=True)
    assert garbage() is None


@pytest.mark.parametrize(
    ("took_s", "unhurried", "expected_s"),
    [(0.01, True, 0.1), (0.4, True, 4.0), (1.0, True, 4.0), (2.0, True, 6.0), (0.4, False, 1.2)],
)
def test_slow_snapshots_come_less_often_but_keep_up_with_ray(took_s, unhurried, expected_s):
    assert rest_s(took_s, unhurried) == pytest.approx(expected_s)


def test_a_large_filter_is_never_prepared_between_a_key_and_its_paint(monkeypatch):
    gathered_on, release, gather = set(), threading.Event(), Table.words

    def words(table, context):
        if not context.has(("words", table.name)):
            gathered_on.add(threading.current_thread())
            release.wait(5)
        return gather(table, context)

    monkeypatch.setattr(warm, "_is_small", lambda _: False)
    monkeypatch.setattr(Table, "words", words)
    with Stage() as stage, opener(InProcess) as open_screen:
        screen = open_screen("--master", stage.url, "--view", "gpus", "-i", "0.2")
        screen.see("rl/policy-3")
        screen.press("Space", "/", "policy-3", "Enter")
        screen.see("/policy-3")
        release.set()
        screen.lose("policy-2")
        screen.press("Enter", "Space")
        for _ in range(2):  # the first may have been under way before the keys
            before = screen.player.shown
            screen.until(lambda _, before=before: screen.player.shown is not before, "a refresh")
        screen.press("Esc")
        screen.see("/policy-3")
    assert gathered_on
    assert threading.main_thread() not in gathered_on
