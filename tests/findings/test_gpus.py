import pytest

from raytop.model import GIB, Process, Rank, TrainRun
from tests.support.findings import START, Watch, actor, cluster, gpu, job, node, once, said


def eight(odd=None, age_s=1.0, **readings):
    """One node of equal GPUs. `odd` changes GPU 3's readings."""
    gpus = [gpu(n, **{**readings, **(odd if odd and n == 3 else {})}) for n in range(8)]
    return cluster(node("a", gpus, age_s=age_s))


def severities(findings):
    return [(each.kind, each.severity) for each in findings]


STRAY = gpu(6, 0, 51, job=None, processes=(Process(4000001, 51 * GIB, "bob"),))


def test_memory_on_a_free_gpu():
    (finding,) = once(cluster(node("a", [STRAY])))
    assert finding.message == "a:6 holds 51G, but Ray thinks it is free (pid 4000001, bob)"
    assert finding[1:3] == ("warning", "a:6")
    assert (finding.gpus, finding.node_id, finding.since) == (("a:6",), "id-a", None)


@pytest.mark.parametrize(
    "change",
    [{"mem_used_bytes": size} for size in (GIB, None)]
    + [{"allocation": each} for each in ("owned", "reserved", "unmanaged", None)],
)
def test_memory_that_may_be_accounted_for(change):
    assert once(cluster(node("a", [STRAY._replace(**change)]))) == ()


def test_an_actor_that_never_asked_for_its_gpu_is_named():
    (finding,) = once(cluster(node("a", [STRAY]), actors=[actor("sly", pid=4000001)]))
    assert finding.message.endswith("(pid 4000001, actor sly)") and finding.jobs == ("rl",)


def test_a_gpu_that_changes_hands_gets_time_for_ray_to_catch_up():
    watch = Watch()
    watch.see(cluster(node("a", [gpu(6)])), 60)
    assert watch.see(cluster(node("a", [STRAY])), 10)[0].severity == "info"
    assert watch.see(cluster(node("a", [STRAY])))[0].severity == "warning"


def test_idle_takes_ten_minutes_of_every_gpu():
    watch = Watch()
    assert watch.see(eight(util=0), 590) == ()
    (finding,) = watch.see(eight(util=0))
    assert finding[:4] == ("gpu_idle", "warning", "rl", "job rl has left its 8 GPUs idle for 10m")
    assert (finding.since, len(finding.gpus)) == (START, 8)
    assert watch.see(eight({"util": 5}, util=0)) == watch.see(eight(util=0), 500) == ()


@pytest.mark.parametrize("odd", [{"util": None}, {"util": 40}])
def test_one_gpu_that_works_or_may_work_is_not_idle(odd):
    assert Watch(interval_s=60).see(eight(odd, util=0), 1200) == ()


def test_loading_is_not_idle():
    watch = Watch(interval_s=60)
    assert [watch.see(eight(util=0, gib=3 + minute)) for minute in range(20)] == [()] * 20
    fetching = eight(util=0, gib=0.5)._replace(jobs=(job(start_time=START),))
    watch = Watch(interval_s=60)
    assert severities(watch.see(fetching, 1740)) == [("gpu_idle", "info")]
    assert severities(watch.see(fetching)) == [("gpu_idle", "warning")]


@pytest.mark.parametrize("jump_s", [100, 3600, -100, -86400])
def test_a_gap_or_a_stepped_clock_is_no_evidence(jump_s):
    watch = Watch()
    watch.see(eight(util=0), 550)
    watch.time += jump_s
    assert watch.see(eight(util=0), 40) == ()
    (finding,) = watch.see(eight(util=0), 600)
    assert finding.kind == "gpu_idle" and finding.since <= watch.time - 600


def test_a_stale_node_is_no_evidence():
    watch = Watch()
    watch.see(eight(util=0), 500)
    assert severities(watch.see(eight(util=0, age_s=40), 100)) == [("source_stale", "warning")]
    assert watch.see(eight(util=0), 90) == ()
    assert severities(watch.see(eight(util=0))) == [("gpu_idle", "warning")]


def test_a_finding_out_of_sight_is_not_cured():
    watch = Watch()
    watch.see(eight({"util": 31}), 60)
    for blind in (eight(age_s=100), eight({"util": None}), cluster(node("a"))):
        finding = watch.see(blind, 110)[-1]
        assert (finding.kind, finding.severity, finding.since) == ("gpu_outlier", "warning", START)
    assert finding.message.endswith("is at 95% (last seen 6m ago)")
    assert watch.see(eight()) == ()


def test_a_warning_is_back_at_once_after_an_outage():
    watch = Watch()
    watch.see(eight(util=0), 600)
    watch.see(eight(util=0, age_s=99), 600)
    watch.time += 3600
    assert said(watch.see(eight(util=0))) == [
        ("warning", "job rl has left its 8 GPUs idle for 10m")
    ]


def test_an_outlier_is_info_for_a_minute():
    watch, message = Watch(), "a:3 at 31% while the rest of rl/Policy is at 95%"
    assert said(watch.see(eight({"util": 31}), 50)) == [("info", message)]
    (finding,) = watch.see(eight({"util": 31}))
    assert finding[1:4] == ("warning", "a:3", message) and finding.actor_id == "rl-3"
    watch.see(eight())
    assert said(watch.see(eight({"util": 31}))) == [("info", message)]


def test_an_outlier_is_followed_across_short_phases():
    watch = Watch()
    for _ in range(3):
        assert watch.see(eight(util=0), 20) == ()
        findings = watch.see(eight({"util": 31}), 20)
    assert severities(findings) == [("gpu_outlier", "warning")]


def test_two_looks_are_no_trend_however_far_apart():
    assert Watch(interval_s=300).see(eight({"util": 31}), 300)[0].severity == "info"


@pytest.mark.parametrize(
    "gpus",
    [
        [gpu(0), gpu(1), gpu(2, 10)],
        [gpu(0), gpu(1), gpu(2), gpu(3, 10, class_name="Critic")],
        [gpu(0), gpu(1), gpu(2), gpu(3, 10, job="other")],
        [gpu(0), gpu(1), gpu(2), gpu(3, 0, gib=2)],
        [gpu(0), gpu(1), gpu(2), gpu(3, None)],
        [gpu(n, 10 if n < 3 else 95) for n in range(8)],
    ],
    ids=["few peers", "class", "job", "asleep", "unknown", "many"],
)
def test_what_is_no_outlier(gpus):
    assert Watch().see(cluster(node("a", gpus)), 100) == ()


def unmanaged(index, util, watts=600):
    process = Process(100 + index, 60 * GIB, "ann", f"/opt/bin/python t.py --local-rank={index}")
    return gpu(index, util, watts=watts, job=None, allocation="unmanaged", processes=(process,))


def test_without_ray_the_peers_are_those_with_the_same_command():
    host = node("a", [unmanaged(n, 20 if n in (2, 5) else 99) for n in range(8)])
    (finding,) = Watch().see(cluster(host, ray=False, jobs=[]), 60)
    assert finding.message == "a:2,5 at 20% while the rest of ann's python t.py is at 99%"
    assert (finding.severity, finding.subject, finding.gpus) == ("warning", "a", ("a:2", "a:5"))
    watch = Watch()
    watch.see(cluster(node("a", [unmanaged(0, 99)]), jobs=[]), 60)
    (finding,) = watch.see(cluster(node("a", [unmanaged(0, 100, 120)]), jobs=[]), 180)
    assert finding.message.startswith("ann's python t.py may hang")


def test_a_hang_is_full_use_at_a_flat_low_power():
    watch = Watch()
    watch.see(eight(), 60)
    assert watch.see(eight(util=100, watts=120), 170) == ()
    assert said(watch.see(eight(util=100, watts=125))) == [
        ("warning", "job rl may hang: 8 GPUs near 100% at a flat 125 W, down from 600 W")
    ]
    culprit = watch.see(eight({"util": 0, "watts": 70}, util=100, watts=120))
    assert culprit[0].message.startswith("job rl may hang: 7 GPUs")
    assert watch.see(eight()) == ()


@pytest.mark.parametrize(
    "before, after",
    [
        (600, [eight(util=100, watts=None)]),
        (None, [eight(util=100, watts=120)]),
        (250, [eight(util=100, watts=240)]),
        (600, [eight(util=100, watts=310)]),
        (600, [eight(util=70, watts=120)]),
        (600, [eight(util=100, watts=120), eight(util=100, watts=200)]),
        (600, [eight({"class_name": "Engine", "watts": 600}, util=100, watts=120)]),
    ],
    ids=["no power", "none earlier", "always low", "high", "not full", "not flat", "one works"],
)
def test_what_is_no_hang(before, after):
    watch = Watch(interval_s=30)
    watch.see(eight(watts=before), 60)
    assert [watch.see(seen) for seen in after * 12] == [()] * 12 * len(after)


def test_gpu_memory_must_rise_or_stand_out():
    assert Watch().see(eight(gib=72), 300) == Watch().see(eight(gib=79), 300) == ()
    watch = Watch()
    assert [watch.see(eight(gib=gib)) for gib in (50, 79, 50, 79, 50, 79)] == [()] * 6
    watch = Watch()
    assert [watch.see(eight(gib=gib)) for gib in (76.2, 76.8, 77.4)] == [()] * 3
    assert said(watch.see(eight(gib=78))) == [
        ("warning", "a:0,1,2,3,4,5,6,7 memory is 98% full and rising: 2.0G left")
    ]
    assert watch.see(eight(gib=78), 900) == ()


def test_gpu_memory_above_its_peers_is_info_for_a_minute():
    watch, message = Watch(), "a:3 memory is 98% full; its peers are at 75%"
    assert said(watch.see(eight({"gib": 78}), 50)) == [("info", message)]
    assert said(watch.see(eight({"gib": 78}))) == [("warning", message)]
    assert once(eight({"gib": 78}, gib=72)) == once(eight({"gib": 72}, gib=20)) == ()


def training(*waits, **fields):
    ranks = tuple(
        Rank(n, f"r{n}", gpus=(f"a:{n}",), sync_percent=wait, **{"age_s": 1, **fields})
        for n, wait in enumerate(waits)
    )
    return cluster(train_runs=[TrainRun("sft", "1", job="rl", ranks=ranks)])


def test_the_slow_rank_is_the_one_that_waits_least():
    watch, message = Watch(), "sft rank 1 (a:1) is slow: the others wait for it 60% of the time"
    assert said(watch.see(training(60, 1, 58), 50)) == [("info", message)]
    (finding,) = watch.see(training(60, 1, 58))
    assert finding[1:4] == ("warning", "sft", message)
    assert (finding.actor_id, finding.jobs, finding.gpus) == ("r1", ("rl",), ("a:1",))
    assert said(watch.see(training(60, 1, 58, age_s=400), 400)) == [
        ("warning", message + " (last seen 6m ago)")
    ]


def test_what_is_no_slow_rank():
    assert once(training(20, 1)) == once(training(90, 60)) == once(training(60, None)) == ()
    for unproven in (training(60, 1, lifetime=True), training(60, 1, age_s=100)):
        assert Watch().see(unproven, 120)[0].severity == "info"
    uploader = Rank(0, blocked_percent=60, transfer_percent=59), Rank(1, blocked_percent=1)
    assert once(cluster(train_runs=[TrainRun("sft", ranks=uploader)])) == ()


def test_throttling():
    normal = ("idle", "app_clocks", "power_cap", "sync_boost")
    assert once(eight(throttle_reasons=normal)) == ()
    assert once(eight(util=0, throttle_reasons=("sw_thermal",))) == ()
    hot = {"throttle_reasons": ("hw_slowdown", "hw_thermal"), "temperature_c": 91}
    assert said(once(eight(hot))) == [("warning", "a:3 throttled: too hot (91 C)")]
    assert len(once(eight(throttle_reasons=("power_brake",)))) == 1


@pytest.mark.parametrize(
    "odd, expected",
    [
        ({"lost": True}, [("critical", "a:3 lost: the driver cannot reach it")]),
        ({"ecc_uncorrected": 2}, [("critical", "a:3 reports uncorrected ECC errors: 2")]),
        ({"xid": 79}, [("critical", "a:3 last reported XID 79: fell off the bus")]),
        ({"xid": 31}, [("info", "a:3 last reported XID 31: a program's bad address")]),
        ({"xid": 109}, [("critical", "a:3 last reported XID 109: needs a reset")]),
        ({"xid": 92}, [("info", "a:3 last reported XID 92: needs no action")]),
        ({"xid": 63}, [("info", "a:3 last reported XID 63: a memory row awaits remapping")]),
        (
            {"recovery_action": "bus reset"},
            [("critical", "a:3 needs its PCIe bus reset, says its driver")],
        ),
        ({"xid": 200}, [("warning", "a:3 last reported XID 200")]),
        ({"xid": 0, "ecc_uncorrected": 0}, []),
    ],
)
def test_gpu_errors(odd, expected):
    assert said(once(eight(odd))) == expected
