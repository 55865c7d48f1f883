"""A simulated week leaves memory, threads and open files flat."""

import gc
import os
import sys
import threading

from raytop.demo import faults
from raytop.demo.world import OUT_OF_MEMORY
from raytop.polling.poller import POOL_WORKERS, OnDemand
from tests.support import wait_for
from tests.support.watching import watching

ROUND_S, ROUNDS_A_DAY, ACTORS_A_ROUND = 7200, 12, 40


def live_a_day(watch, day):
    """Actors come, go and crash; a node and a job are replaced each round; replies fail."""
    demo, world = watch.demo, watch.demo.world
    for turn in range(ROUNDS_A_DAY):
        name = f"spot-{day}-{turn}"
        demo.churn(ACTORS_A_ROUND)
        demo.add_node(name)
        with demo.changing() as t:
            newest = list(world.workers.values())[-ACTORS_A_ROUND:]
            for actor in newest[::2]:
                actor.end(t, OUT_OF_MEMORY)
            for old in [node for node in world.nodes if node.hostname.startswith("spot")][:-1]:
                world.nodes.remove(old)
            world.jobs[-1].name = name
        demo.heal()
        if turn % 6 == 3:
            demo.inject(faults.stop_half_way if turn % 12 == 3 else faults.status(500))
        ids = frozenset(actor.id for actor in newest[:4])
        watch.after(ROUND_S, OnDemand(actor_ids=ids, train=True, log=("actor", newest[1].id)))
    watch.show_everything()
    demo.log.clear()


def footprint():
    gc.collect()
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    threads = [each for each in threading.enumerate() if each.name.startswith("raytop")]
    return sys.getallocatedblocks(), len(threads), len(os.listdir("/dev/fd"))


def test_a_week_of_churn_leaves_nothing_behind():
    files_before, threads_before = footprint()[2], set(threading.enumerate())
    with watching("-i", str(ROUND_S)) as watch:
        days = []
        for day in range(7):
            live_a_day(watch, day)
            days.append(footprint())
        assert all(source.ok for source in watch.cluster.sources)
        assert watch.cluster.actor_counts["DEAD"] > 200
    blocks, threads, files = zip(*days)
    # They swing by some 900. One object kept for each actor would add 1,920.
    assert min(blocks[-2:]) - max(blocks[:2]) < 1200
    assert max(threads) <= sum(POOL_WORKERS.values())
    assert files[-1] - files[0] <= 2 * POOL_WORKERS["dashboard"]  # both ends of kept connections
    wait_for(lambda: set(threading.enumerate()) <= threads_before, "its threads to end")
    wait_for(lambda: footprint()[2] <= files_before, "its files to be closed")
