"""format-1.jsonl.gz was recorded from the lab. Users keep such files: never make it anew."""

import contextlib

import pytest

from raytop.model import MIB
from raytop.recording import Recording
from raytop.report import build_report
from tests.support import ROOT

PATH = str(ROOT / "tests" / "data" / "format-1.jsonl.gz")


@pytest.fixture
def recording():
    with contextlib.closing(Recording(PATH)) as opened:
        yield opened


def test_its_values(recording):
    last = recording.last()
    assert (len(recording), recording.skipped, last.ray_version) == (5, None, "2.61.0")
    assert last.resources["GPU"] == (8, 16)
    gpus = next(node.gpus for node in last.nodes if node.hostname == "gpu-a")
    assert [gpu.util_percent for gpu in gpus] == [97, 96, 98, 31, 0, 0, 0, None]
    assert (gpus[0].mem_used_bytes, gpus[0].power_watts) == (79900 * MIB, 652)
    assert (gpus[3].owners[0].job, gpus[3].owners[0].name) == ("rl", "policy-3")
    assert {job.label: job.gpus_held for job in last.jobs if job.active} == {"rl": 6, "train": 2}
    assert last.actor_counts == {"ALIVE": 18, "PENDING_CREATION": 120, "DEAD": 3}
    assert "報酬モデル" in {actor.name for actor in last.actors}
    assert [rank.rank for rank in last.train_runs[0].ranks] == [0, 1]
    assert [(each.kind, each.subject) for each in last.findings[1:]] == [
        ("gpu_unaccounted", "gpu-a:6"),
        ("job_failed", "crash"),
        ("job_failed", "queued"),
        ("actor_died", "BrokenLoader"),
        ("actor_restarted", "flaky"),
        ("cannot_fit", "TooBig"),
        ("waiting", "eval"),
        ("gpu_memory_high", "gpu-a:0"),
        ("gpu_outlier", "gpu-a:3"),
        ("slow_rank", "sft"),
    ]
    assert last.findings[0][:2] == ("node_dead", "critical")


def test_its_report(recording):
    report = build_report(recording)
    rl, train = report.jobs
    hours = (report.end_time - report.start_time) / 3600
    assert hours == pytest.approx(80 / 3600, rel=0.02) and report.unknown_s == 0
    assert rl.gpu_hours_held == pytest.approx(6 * hours, abs=1e-6)
    assert rl.mean_util_percent == pytest.approx((97 + 96 + 98 + 31 + 64 + 0) / 6, abs=0.001)
    assert train.energy_kwh == pytest.approx(2 * 0.520 * hours, abs=1e-6)
    assert build_report(recording.snapshots(actors=False)) == report
    assert not any(cluster.actors for cluster in recording.snapshots(actors=False))
