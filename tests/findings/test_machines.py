import math

import pytest

from raytop.model import GIB, Disk, Node, Process, RdmaPort, Source
from tests.support.findings import START, Watch, actor, cluster, node, once, said


def memory(gib, **fields):
    return cluster(node("a", mem_used_bytes=gib * GIB, mem_total_bytes=100 * GIB, **fields))


def test_memory_near_the_kill_level_does_not_flap():
    watch = Watch()
    assert watch.see(memory(89)) == ()
    assert said(watch.see(memory(90))) == [
        ("warning", "a memory is 90% full (90G of 100G); Ray kills workers at 95%")
    ]
    assert [len(watch.see(memory(gib))) for gib in (89, 88, 87, 89)] == [1, 1, 0, 0]


def test_old_readings_raise_nothing_and_clear_nothing():
    assert [each.kind for each in once(memory(99, age_s=31))] == ["source_stale"]
    watch = Watch()
    watch.see(memory(99))
    assert watch.see(memory(10, age_s=31))[-1].message.endswith("(last seen 10s ago)")
    assert watch.see(memory(10)) == ()


def disks(*rows):
    disks = [Disk(mount, used * GIB, free * GIB, (used + free) * GIB) for mount, used, free in rows]
    return cluster(node("a", disks=tuple(disks)))


def test_disks():
    assert once(disks(("/", 89, 11))) == ()
    assert said(once(disks(("/", 91, 9), ("/tmp", 96, 4)))) == [
        ("warning", "a disk /tmp is 96% full (4.0G left); Ray cannot spill past 95%")
    ]
    assert once(disks(("/", 20, 0), ("/tmp", 5, 95)))[0].severity == "info"
    assert once(disks(("/", 20, 0), ("/tmp", 20, 0)))[0].severity == "warning"
    assert once(cluster(node("a", disks=(Disk("/", 100, 0, 100), Disk("/tmp"))))) == ()


def test_the_object_store():
    def store(gib):
        return cluster(node("a", object_store_used_bytes=gib, object_store_total_bytes=100))

    assert once(store(74)) == once(store(None)) == ()
    assert once(store(75))[0][:3] == ("object_store_full", "warning", "a")


def test_an_unreachable_host_is_told_once():
    down = Node("b", "b", state="UNREACHABLE", state_message="Permission denied (publickey)")
    ssh = Source("ssh", False, None, "no answer from 1 of 2 hosts", failing_s=1)
    assert said(once(cluster(node("a"), down, sources=[ssh]))) == [
        ("critical", "b is unreachable: Permission denied (publickey)")
    ]
    watch, connecting = Watch(), cluster(down._replace(state_message="connecting"))
    assert said(watch.see(connecting, 20)) == [("info", "b has not answered yet")]
    assert said(watch.see(connecting)) == [("critical", "b is unreachable: no answer")]


def fabric(*states):
    spare = RdmaPort("mlx5_9", 1, "DOWN")
    ports = [(spare, RdmaPort("mlx5_0", 1, state)) if state else (spare,) for state in states]
    return cluster(*(node(f"n{n}", rdma=each) for n, each in enumerate(ports)))


def test_a_port_is_down_by_its_peers():
    assert once(fabric("DOWN")) == once(fabric("DOWN", "DOWN", "DOWN", "ACTIVE")) == ()
    (finding,) = once(fabric("ACTIVE", "DOWN", "ACTIVE"))
    assert finding.message == "n1:mlx5_0/1 is DOWN, but up on 2 of 2 other hosts"
    assert (finding.kind, finding.node_id) == ("rdma_link_down", "id-n1")


@pytest.mark.parametrize("state, word", [("DOWN", "DOWN"), ("INIT", "INIT"), (None, "gone")])
def test_a_port_is_down_by_its_past(state, word):
    watch = Watch()
    watch.see(fabric("ACTIVE"))
    assert said(watch.see(fabric(state), 900)) == [("warning", f"n0:mlx5_0/1 is {word}; it was up")]
    assert watch.see(fabric("ACTIVE")) == ()


def faults(total, rise=0):
    events, rises = ({"symbol_error": each} if each else {} for each in (total, rise))
    port = RdmaPort("mlx5_0", 1, "ACTIVE", health_events=events, health_rises=rises)
    return cluster(node("a", rdma=(port,)))


def test_fault_counters_count_by_their_rise():
    watch = Watch()
    assert watch.see(faults(5000), 30) == watch.see(faults(0)) == ()
    assert said(watch.see(faults(3, 3), 20)) == [
        ("warning", "a:mlx5_0/1 counts faults: symbol_error +3")
    ]
    assert watch.see(faults(10), 300)[0].message.endswith("symbol_error +10")
    assert watch.see(faults(10)) == watch.see(faults(2)) == ()
    assert once(faults(5000, 2))[0].message.endswith("symbol_error +2")


def test_a_counter_that_could_not_be_read_once_has_not_risen():
    watch = Watch()
    assert watch.see(faults(5000)) == watch.see(faults(0)) == watch.see(faults(5000)) == ()


@pytest.mark.parametrize(
    "source, severity",
    [
        (Source("jobs", False, 40, "500", failing_s=38), "warning"),
        (Source("jobs", False, None, "500", failing_s=0), "warning"),
        (Source("jobs", False, 4, "500", failing_s=2), "info"),
        (Source("jobs", False, None, "no answer yet"), "info"),
        (Source("jobs", True, 1, note="Ray cut this list"), "info"),
        (Source("metrics", False, None, "closed", failing_s=900), "info"),
        (Source("exporter 9400", False, None, "closed", failing_s=900), "info"),
        (Source("raytop", False, None, "a bug"), "warning"),
        (Source("log", False, None, "500", failing_s=900), None),
        (Source("jobs", True, 1), None),
    ],
)
def test_sources(source, severity):
    assert [each.severity for each in once(cluster(sources=[source]))] == [severity] * bool(
        severity
    )


def test_a_dashboard_that_is_down_is_one_line():
    names = ("version", "nodes", "jobs", "actors")
    sources = [Source(name, False, 120, "nothing listens", failing_s=118) for name in names]
    (finding,) = once(cluster(node("a", age_s=120), node("b", age_s=120), sources=sources))
    assert finding[1:4] == ("warning", "dashboard", "cannot read the dashboard: nothing listens")
    assert finding.since == START - 120


def test_nodes_without_readings():
    def kinds(reply_age_s, *ages):
        nodes = [node(f"n{n}", age_s=age_s) for n, age_s in enumerate(ages)]
        return said(once(cluster(*nodes, sources=[Source("nodes", True, reply_age_s)])))

    assert kinds(1, 1, 90) == [("warning", "n1 has sent no readings for 1m")]
    assert kinds(1, None) == [("info", "n0 has sent no readings")]
    assert kinds(40, *[42] * 20) == [
        ("info", "20 nodes have no fresh readings: n0, n1 and 18 more")
    ]


def forecasts(fill, seconds, interval_s=10, grower=None):
    """When memory_rising was raised, and what it said. `fill` gives the percent at each second."""
    watch, raised = Watch(interval_s=interval_s), {}
    actors = [actor("buffer", pid=7), actor("other", job="eval", pid=8)]
    for t in range(0, seconds + 1, interval_s):
        workers = (Process(8, 30 * GIB), Process(7, int(grower(t) * GIB))) if grower else ()
        seen = memory(fill(t), workers=workers)._replace(actors=tuple(actors))
        raised.update((t, each) for each in watch.see(seen) if each.kind == "memory_rising")
    return raised


@pytest.mark.parametrize("interval_s", [1, 2, 5, 10, 15, 30, 45, 60])
def test_a_leak_is_forecast_within_an_interval_of_the_same_moment(interval_s):
    raised = forecasts(lambda t: 45 + t / 8, 360, interval_s)
    first = min(raised)
    assert 240 <= first < 240 + interval_s
    assert list(raised) == list(range(first, 361, interval_s))
    assert raised[360].message == (
        "a memory is 90% full and rises by 7.5G a minute: Ray will kill a worker in about 40s"
    )


TWINS = {
    "a cache that levels off": lambda t: 84 - 60 * math.exp(-t / 90),
    "a cache that fills to its size": lambda t: min(20 + t / 5, 74),
    "a model that loads": lambda t: 30 + min(max(t - 150, 0), 55),
    "peaks that recur": lambda t: 60 + (t + 299) % 300 / 12,
}


@pytest.mark.parametrize("interval_s", [2, 10, 30, 60])
@pytest.mark.parametrize("twin", TWINS)
def test_memory_that_levels_off_is_no_leak(twin, interval_s):
    assert forecasts(TWINS[twin], 720, interval_s) == {}


@pytest.mark.parametrize(
    "fill, seconds, is_raised",
    [
        (lambda t: 62.9 + t / 10, 120, False),  # RISING_FROM_PERCENT
        (lambda t: 63.1 + t / 10, 120, True),
        (lambda t: 70 + t / 10, 110, False),  # RISING_S
        (lambda t: 70 + t / 10, 120, True),
        (lambda t: 76.9 + t / 20, 120, False),  # FORECAST_FACTOR
        (lambda t: 77.1 + t / 20, 120, True),
        (lambda t: 70 + t / 10 - 0.041 * max(t - 80, 0), 120, False),  # STEADY_SHARE
        (lambda t: 70 + t / 10 - 0.039 * max(t - 80, 0), 120, True),
    ],
)
def test_each_side_of_a_rises_thresholds(fill, seconds, is_raised):
    assert bool(forecasts(fill, seconds)) == is_raised


def test_a_slow_leak_is_forecast_an_hour_ahead_and_a_kill_ends_it():
    raised = forecasts(lambda t: 60 + t / 300 if t < 7200 else 30, 7260, 60)
    assert 10500 - min(raised) > 3600
    assert max(raised) == 7140


@pytest.mark.parametrize("share, jobs", [(0.51, ("rl",)), (0.49, ("eval", "rl"))])
def test_the_worker_that_grows_is_named_only_if_it_explains_the_rise(share, jobs):
    finding = forecasts(lambda t: 70 + t / 10, 120, grower=lambda t: share * t / 10)[120]
    assert finding.jobs == jobs
    assert finding.message.endswith("buffer (pid 7) grows most, and holds 6.1G") == (share > 0.5)
