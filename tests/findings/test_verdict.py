"""What counts for --check, and what holds for any cluster at all."""

import re

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from raytop import export
from raytop.findings import KINDS, check_status, select
from raytop.model import GIB, SEVERITY_RANK, Cluster, Demand, Disk, Process, Rank, Source, TrainRun
from tests.support import ROOT
from tests.support.findings import START, Watch, actor, cluster, gpu, job, judged, node

HOT = {"throttle_reasons": ("hw_thermal",)}
SHARED_NODE = node("a", [gpu(0), gpu(1, job="theirs", **HOT)])
LOST = actor("x", on="c", state="DEAD", death_kind="node_died")
DEAD = node("c", state="DEAD", end_time=START)
JOBS = [job(), job("theirs"), job("crash", "FAILED", end_time=START)]


def status(seen, **options):
    seen = judged(seen)
    return check_status(seen._replace(findings=select(seen, **options)))


def test_the_worst_finding_decides():
    assert status(cluster()) == 0
    assert status(cluster(jobs=JOBS)) == 1
    assert status(cluster(node("a"), DEAD, jobs=JOBS)) == 2
    assert status(cluster(node("a"), DEAD, jobs=JOBS), ignore=["node_dead"]) == 1
    assert status(cluster(node("a"), DEAD, jobs=JOBS), ignore=["node_dead", "job_failed"]) == 0


def test_someone_elses_failure_does_not_fail_my_job():
    theirs = actor("y", "theirs", state="DEAD", death_kind="crashed", end_time=START)
    elsewhere = node("b", [gpu(0, job=None)], mem_used_bytes=99, mem_total_bytes=100)
    actors = [theirs, LOST._replace(job="theirs")]
    seen = cluster(SHARED_NODE, elsewhere, DEAD, jobs=JOBS, actors=actors)
    assert [status(seen, job=label) for label in ("rl", "crash", "theirs")] == [0, 1, 2]


@pytest.mark.parametrize(
    "seen, expected",
    [
        (cluster(SHARED_NODE, DEAD, actors=[LOST]), 2),
        (cluster(node("a"), DEAD, jobs=[job(driver_node_id="id-c")]), 2),
        (cluster(SHARED_NODE._replace(mem_used_bytes=99, mem_total_bytes=100)), 1),
        (cluster(node("a", [gpu(0, job=None)]), actors=[actor("cpu only")]), 1),
        (cluster(node("a", [gpu(0), gpu(1, job="theirs", lost=True)])), 2),
        (cluster(sources=[Source("demands", False, None, "500", failing_s=0)]), 1),
    ],
)
def test_what_befalls_my_nodes_does(seen, expected):
    assert status(seen, job="rl") == expected


def test_not_seeing_is_never_fine():
    assert check_status(Cluster(START)) == 3
    for name in ("nodes", "jobs", "actors", "other actors", "raytop"):
        for source in (Source(name, False, None, "x"), Source(name, False, 99, "x", None, 97)):
            assert status(cluster(sources=[source])) == 3
            assert status(cluster(sources=[source]), ignore=["source_stale"]) == 3
            assert status(cluster(sources=[source], jobs=JOBS)) == 1
    assert (
        status(cluster(node("a"), node("b", state="UNREACHABLE", state_message="connecting"))) == 3
    )
    assert status(cluster(sources=[Source("metrics", False, None, "closed", None, 99)])) == 0


def test_every_kind_is_in_the_manual():
    page = (ROOT / "docs" / "findings.rst").read_text(encoding="utf-8")
    assert set(re.findall(r"^``(\w+_?\w+)``", page, re.M)) >= set(KINDS)


def test_the_memory_does_not_grow_with_churn():
    watch, sizes = Watch(), []
    for n in range(200):
        gpus = [gpu(i, 10 if i == 3 else 95, 79, job=f"j{n}") for i in range(8)]
        actors = [actor(f"x{n}", f"j{n}", state="DEAD", death_kind="crashed")]
        dead = node(f"d{n}", state="DEAD")
        watch.see(cluster(node(f"n{n}", gpus), dead, jobs=[job(f"j{n}")], actors=actors))
        sizes.append((len(watch.judge.memory), len(watch.judge.memory.recall("climbs", ()))))
    assert sizes[100] == sizes[-1]


def maybe(*values):
    return st.sampled_from([None, *values])


def few(strategy, most=3):
    return st.lists(strategy, max_size=most).map(tuple)


_labels, _times = maybe("rl", "theirs"), maybe(START - 9999, START, START + 9999)
_bundles = st.dictionaries(st.sampled_from(["GPU", "x"]), st.sampled_from([0, 0.5, 16]))
_disks = st.tuples(st.just("/"), maybe(0, 9), maybe(0), maybe(0, GIB)).map(lambda row: Disk(*row))
_ranks = maybe(0, 70).map(lambda wait: Rank(sync_percent=wait))
_demands = st.tuples(
    st.sampled_from(["job", "task", "placement_group"]), st.just("d"), few(_bundles), st.just(2),
    _labels, maybe("STRICT_PACK", "STRICT_SPREAD"), st.booleans(), _times,
).map(lambda row: Demand(*row))  # fmt: skip
_gpus = st.builds(
    gpu, st.integers(0, 7), maybe(0, 30, 100), maybe(0, 79), maybe(0, 100, 600), _labels,
    maybe("A", "task"), xid=maybe(0, 79),
    processes=maybe((), (Process(1),), (Process(1, 2 * GIB, None, "a"),)),
    allocation=maybe("free", "unmanaged"),
)  # fmt: skip
_nodes = st.builds(
    node, st.sampled_from("ab"), few(_gpus, 6), age_s=maybe(1, 1, 99), end_time=_times,
    state=st.sampled_from(["ALIVE", "ALIVE", "DEAD", "UNREACHABLE"]), mem_used_bytes=maybe(9),
    mem_total_bytes=maybe(0, 9), disks=few(_disks),
)  # fmt: skip
_clusters = st.builds(
    cluster,
    nodes=few(_nodes),
    jobs=few(st.builds(job, st.just("rl"), maybe("RUNNING", "FAILED"), end_time=_times)),
    actors=few(st.builds(
        actor, st.just("x"), _labels, state=maybe("ALIVE", "DEAD"), restarts=maybe(2),
        death_kind=maybe("crashed", "node_died"), end_time=_times,
    )),
    demands=few(_demands),
    train_runs=few(few(_ranks).map(lambda ranks: TrainRun(ranks=ranks))),
)  # fmt: skip


@settings(
    derandomize=True,
    max_examples=150,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(_clusters, min_size=1, max_size=3))
def test_any_cluster_gets_findings_worst_first_that_survive_a_recording(clusters):
    watch = Watch(interval_s=300)
    for seen in clusters:
        findings = watch.see(seen, 900)
        ranks = [SEVERITY_RANK[finding.severity] for finding in findings]
        assert ranks == sorted(ranks, reverse=True)
        assert all(each.kind in KINDS and (each.since or 0) <= watch.time for each in findings)
        assert all("None" not in each.message for each in findings)
        assert export.from_json(export.to_json(Cluster(0, findings=findings))).findings == findings
