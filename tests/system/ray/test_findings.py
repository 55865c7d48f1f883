"""Every fault in the lab is found, and there is no warning beyond them."""

import pytest

from tests.support import run_raytop
from tests.system.ray.support import HAS_TRAIN, SCRAPES_DRAIN, line_with, one, printed, snapshot

# (kind, subject): its severity, and the evidence that its message gives.
FAULTS = {
    ("node_dead", "gpu-c"): ("critical", "8 GPUs"),
    ("job_failed", "crash"): ("warning", "CUDA out of memory"),
    ("actor_died", "BrokenLoader"): ("warning", "FileNotFoundError: shard-0042.parquet"),
    ("actor_restarted", "flaky"): ("warning", "twice"),
    ("cannot_fit", "TooBig"): ("warning", "120"),
    ("cannot_fit", "queued"): ("warning", "32"),
    ("gpu_unaccounted", "gpu-a:6"): ("warning", "51G"),
}
# These are info until they have lasted a minute.
LASTING = {
    ("waiting", "eval"): ("warning", "rl"),
    ("gpu_outlier", "gpu-a:3"): ("warning", "31%"),
    ("gpu_memory_high", "gpu-a:0"): ("warning", "98%"),
}
# The lab's nodes share this machine's disk and memory, which may really be full.
THIS_MACHINES = ("disk_full", "memory_high")


def alarms(cluster):
    return sorted(
        (finding["kind"], finding["subject"])
        for finding in cluster["findings"]
        if finding["severity"] != "info" and finding["kind"] not in THIS_MACHINES
    )


def assert_found(cluster, faults):
    for (kind, subject), (severity, evidence) in faults.items():
        finding = one(cluster["findings"], kind=kind, subject=subject)
        assert finding["severity"] == severity, finding
        assert evidence in finding["message"]


def test_one_snapshot_finds_the_faults_and_no_more(cluster):
    assert_found(cluster, FAULTS)
    for kind, subject in LASTING:
        one(cluster["findings"], kind=kind, subject=subject)
    # Ray dates a placement group, so one look can tell that it has waited for a minute.
    assert [alarm for alarm in alarms(cluster) if alarm != ("waiting", "eval")] == sorted(FAULTS)


def test_seventy_seconds_add_those_that_last_and_no_more():
    cluster = snapshot("--window", "70")
    expected = {**FAULTS, **LASTING}
    if HAS_TRAIN and not SCRAPES_DRAIN:
        expected["slow_rank", "sft"] = ("warning", "rank 1")
    assert alarms(cluster) == sorted(expected)
    assert_found(cluster, expected)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ([], 2),
        (["--ignore", "node_dead"], 1),
        (["--job", "crash"], 1),
        (["--job", "crash", "--since", "1s"], 0),
    ],
)
def test_check_exits_by_the_worst_finding(arguments, status):
    ignored = [word for kind in THIS_MACHINES for word in ("--ignore", kind)]
    done = run_raytop("--check", *arguments, *ignored)
    assert done.returncode == status, done.stdout + done.stderr


def test_the_findings_view_and_the_log_name_each_fault():
    view, log = printed("--view", "findings"), printed("--format", "log")
    for (kind, subject), (_, evidence) in FAULTS.items():
        line_with(view, subject, evidence)
        line_with(log, f"kind={kind}", subject, evidence)
