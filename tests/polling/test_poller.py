import contextlib
import fcntl
import os
import socket
import threading
import traceback
import weakref

import pytest

from raytop.errors import Problem
from raytop.polling import deadline
from raytop.polling.poller import Poller
from raytop.sources.ssh.children import allow_open_files
from tests.support import FakeClock, wait_for


@pytest.fixture
def poller():
    with contextlib.closing(Poller(2.0, 10.0, FakeClock())) as made:
        yield made


def asked_at(poller, fetch, rounds, version=lambda: None, **options):
    """The seconds at which `fetch` ran."""
    times = []

    def noted():
        times.append(poller.clock.elapsed)
        return fetch()

    for _ in range(rounds):
        poller.round_started = poller.clock.steady()
        for _ in range(2):
            poller.poll("source", noted, version=version(), **options)
            wait_for(lambda: not poller.busy, "the worker")
        poller.clock.advance(2)
    return times


def test_once_a_round(poller):
    assert asked_at(poller, lambda: 1, 3) == [0, 2, 4]


def test_a_slow_source_is_polled_early_when_its_version_changes(poller):
    times = asked_at(poller, lambda: 1, 20, lambda: poller.clock.elapsed >= 2, every_s=30)
    assert times == [0, 6, 36]


def test_a_source_rests_ten_times_as_long_as_it_took(poller):
    assert asked_at(poller, lambda: poller.clock.advance(1), 7) == [0, 11]


def test_one_stall_earns_no_long_rest_but_a_head_that_stays_slow_does(poller):
    takes = iter([0, 0, 8, 0, 8, 8])
    times = asked_at(poller, lambda: poller.clock.advance(next(takes, 0)), 46)
    assert times == [0, 2, 4, 14, 16, 26, 114]


def test_errors_back_off_and_keep_the_last_value(poller):
    def fail():
        raise Problem("down")

    asked_at(poller, lambda: "good", 1)
    times = asked_at(poller, fail, 40)
    gaps = [later - earlier for earlier, later in zip(times, times[1:])]
    assert gaps[0] == 2
    assert 8 <= gaps[-1] <= 16
    source = poller.state["source"].source("source", poller.clock.steady())
    assert (poller.value("source"), source.error, source.age_s, source.failing_s) == (
        "good",
        "down",
        82,
        80,
    )


def test_a_bug_stays_with_its_source(poller):
    asked_at(poller, lambda: 1 / 0, 1)
    assert "ZeroDivisionError" in poller.state["source"].error


def test_work_is_done_even_if_no_thread_can_be_started(poller, monkeypatch):
    def refuse(_thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    poller.poll("source", threading.current_thread)
    assert poller.value("source") is threading.main_thread()


def test_closing_frees_the_pools_and_starts_no_more(poller):
    poller.poll("source", threading.current_thread)
    wait_for(lambda: not poller.busy, "the worker")
    pool = weakref.ref(poller._pools["dashboard"])
    poller.close()
    poller.value("source").join(40)
    assert pool() is None
    poller.spawn("dashboard", lambda: None)
    assert not poller._pools


def test_a_head_that_times_out_is_asked_no_more_often_than_a_slow_one(poller):
    def time_out():
        poller.clock.advance(10)
        raise Problem("no answer")

    times = asked_at(poller, time_out, 120)
    assert [later - earlier for earlier, later in zip(times[1:], times[2:])] == [110, 110]


def test_ending_the_rests_asks_a_slow_source_in_the_next_round(poller):
    asked_at(poller, lambda: poller.clock.advance(8), 1, every_s=30)
    poller.end_rests()
    assert asked_at(poller, lambda: 1, 1, every_s=30) == [10]


def test_an_exception_outside_a_fetch_is_reported(poller):
    seen = []
    poller.on_bug = lambda: seen.append(traceback.format_exc())
    poller.run("load", lambda: 1 / 0)
    assert "ZeroDivisionError" in wait_for(lambda: poller.state.get("raytop"), "the report").error
    assert "ZeroDivisionError" in seen[0]


def test_closing_one_poller_shuts_only_its_own_sockets(poller):
    def request(ours):
        with deadline.Deadline(600):
            deadline.guard(ours)
            guarded.release()
            return ours.recv(1)

    guarded, other = threading.Semaphore(0), Poller(2.0, 10.0)
    (ours, far), (theirs, far_too) = socket.socketpair(), socket.socketpair()
    with ours, far, theirs, far_too:
        poller.poll("source", lambda: request(ours))
        other.poll("source", lambda: request(theirs))
        assert guarded.acquire(timeout=40) and guarded.acquire(timeout=40)
        other.close()
        wait_for(lambda: not other.busy, "the closed one's request to end")
        far.send(b"x")
        wait_for(lambda: not poller.busy, "the answer")
    assert (poller.value("source"), other.value("source")) == (b"x", b"")


def test_it_waits_on_descriptors_past_1024(poller):
    allow_open_files(2048)
    reading, writing = os.pipe()
    high = fcntl.fcntl(reading, fcntl.F_DUPFD, 1500)
    try:
        assert not poller.wait(0, high)
        os.write(writing, b"x")
        assert poller.wait(40, high)
    finally:
        for descriptor in (reading, writing, high):
            os.close(descriptor)
