"""Simulated days on the live screen leave memory, threads and open files flat."""

import contextlib
import gc
import os
import sys
import threading

from raytop import connect
from raytop.demo import Demo, faults
from raytop.demo.world import OUT_OF_MEMORY
from raytop.polling.poller import POOL_WORKERS
from tests.support import FakeClock, wait_for
from tests.support.screens import InProcess

ROUND_S, ROUNDS_A_DAY, ACTORS_A_ROUND = 3600, 6, 80  # an hour of history is two frames
PAST_BYTES = 200_000  # in place of the real cap, which a week of these rounds would not reach
TOUR = [["1"], ["4", "Enter", "l"], ["5"], ["3", "Enter"], ["2", "/", "gpu", "Enter", ">", "Esc"]]


def next_snapshot(screen, clock):
    def shown():
        screen.text()
        # The clock must not jump under a worker, which would seem to have taken half an hour.
        at_rest = screen.app.tick() > 1 and not screen.player._monitor._assembling
        now = screen.player.shown
        return at_rest and now and now.cluster.time >= clock.wall()

    clock.advance(ROUND_S)
    wait_for(shown, "the round's snapshot")


def live_a_day(screen, demo, clock, day):
    """Actors come, go and crash; a node and a job are replaced each round; replies fail."""
    world = demo.world
    for turn in range(ROUNDS_A_DAY):
        name = f"spot-{day}-{turn}"
        demo.churn(ACTORS_A_ROUND)
        demo.add_node(name)
        with demo.changing() as t:
            for actor in list(world.workers.values())[-ACTORS_A_ROUND::2]:
                actor.end(t, OUT_OF_MEMORY)
            for old in [node for node in world.nodes if node.hostname.startswith("spot")][:-1]:
                world.nodes.remove(old)
            world.jobs[-1].name = name
        demo.heal()
        if turn == 3:
            demo.inject(faults.stop_half_way if day % 2 else faults.status(500))
        screen.press(*TOUR[turn % 6 % len(TOUR)])
        next_snapshot(screen, clock)
    demo.log.clear()


def footprint():
    gc.collect()
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    threads = [each for each in threading.enumerate() if each.name.startswith("raytop")]
    return sys.getallocatedblocks(), len(threads), len(os.listdir("/dev/fd"))


def test_a_week_of_churn_leaves_nothing_behind(monkeypatch):
    files_before, threads_before = footprint()[2], set(threading.enumerate())
    clock, days = FakeClock(1.8e9), []
    monkeypatch.setattr(connect, "Clock", lambda: clock)
    with Demo(3, now=clock.wall) as demo:
        flags = ["--master", demo.url, "-i", str(ROUND_S), "--timeout", "60"]
        with contextlib.closing(InProcess(flags, (120, 40))) as screen:
            past = screen.player.timeline
            past.cap_bytes = PAST_BYTES
            for day in range(7):
                live_a_day(screen, demo, clock, day)
                days.append(footprint())
            cluster, history, _ = screen.player.shown
    assert all(source.ok for source in cluster.sources)
    assert cluster.actor_counts["DEAD"] > 200
    assert len(history.frames) == 2
    assert PAST_BYTES / 2 < past.size_bytes <= PAST_BYTES and 2 < len(past) < 24
    blocks, threads, files = zip(*days)
    # They swing by some 900. One object kept for each actor would add 1,920.
    assert min(blocks[-2:]) - max(blocks[:2]) < 1200
    assert max(threads) <= sum(POOL_WORKERS.values())
    assert files[-1] - files[0] <= 2 * POOL_WORKERS["dashboard"]  # both ends of kept connections
    wait_for(lambda: set(threading.enumerate()) <= threads_before, "its threads to end")
    wait_for(lambda: footprint()[2] <= files_before, "its files to be closed")
