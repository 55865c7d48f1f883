"""Figures that can be checked by hand: a minute a snapshot, so that 60 steps make an hour."""

import contextlib
import json

import pytest

from raytop import export
from raytop.errors import Problem
from raytop.model import (
    GIB,
    Cause,
    Cluster,
    Finding,
    Job,
    LogFacts,
    Node,
    Owner,
    Process,
    Progress,
    Restarts,
    Source,
)
from raytop.recording import Recording
from raytop.report import build_report, report_json, report_text
from raytop.report.tally import fields_needed
from tests.support import ROOT, run_raytop
from tests.support.findings import START, cluster, gpu, job, node


def story(*chapters):
    """Each is a cluster, or None for no snapshot, and its minutes. The last is seen to its end."""
    minute = 0
    for seen, minutes in chapters:
        for _ in range(minutes):
            if seen:
                yield seen._replace(time=START + 60 * minute)
            minute += 1
    yield seen._replace(time=START + 60 * minute)


def pair(**readings):
    return cluster(node("a", [gpu(0, **readings), gpu(1, **readings)]))


def test_an_hour():
    busy, idle = pair(util=100, gib=70, watts=600), pair(util=0, gib=10, watts=100)
    report = build_report(story((busy, 20), (idle, 10), (busy, 10), (idle, 20)))
    (rl,) = report.jobs
    assert (report.snapshots, report.seen_s, report.unknown_s) == (61, 3600, 0)
    assert (rl.gpu_hours_held, rl.gpu_hours_busy, rl.mean_util_percent) == (2, 1, 50)
    assert (rl.peak_gpu_mem_bytes, rl.peak_total_gpu_mem_bytes) == (70 * GIB, 140 * GIB)
    assert (rl.energy_kwh, rl.longest_idle_s, rl.longest_idle_start) == (0.7, 1200, START + 2400)
    assert report.total.gpu_hours_held == 2
    row = next(line for line in report_text(report).splitlines() if line.startswith("rl"))
    assert row.split() == ["rl", "RUNNING", "2.00", "1.00", "50%", "70G", "0.70", "20m", "0s"]


def test_a_shared_gpu_is_split_by_share():
    owners = (Owner(job="rl", share=0.25), Owner(job="rl", share=0.5), Owner(job="b", share=0.25))
    shared = node("a", [gpu(0, 80, 40, 400, owners=owners), gpu(1, job=None)])
    report = build_report(story((cluster(shared, jobs=[job(), job("b")]), 60)))
    assert [(r.job, r.gpu_hours_held, r.gpu_hours_busy, r.energy_kwh) for r in report.jobs] == [
        ("rl", 0.75, 0.6, 0.3),
        ("b", 0.25, 0.2, 0.1),
    ]
    assert (report.total.gpu_hours_held, report.total.energy_kwh) == (1, 0.4)


STALE = cluster(node("a", [gpu(0, 0), gpu(1, 0)], age_s=99))
BLIND = pair(util=0)._replace(sources=(Source("nodes", False, 99, "down"),))


@pytest.mark.parametrize("nothing, unknown_minutes", [(None, 61), (STALE, 60), (BLIND, 60)])
def test_time_without_data_is_unknown_and_ends_an_idle_stretch(nothing, unknown_minutes):
    report = build_report(story((pair(util=0), 15), (nothing, 60), (pair(util=0), 16)))
    (rl,) = report.jobs
    assert report.unknown_s == rl.unknown_s == 60 * unknown_minutes
    assert rl.gpu_hours_held == pytest.approx(2 * (91 - unknown_minutes) / 60, abs=1e-5)
    assert rl.longest_idle_s == 960


def test_a_gap_at_the_start_and_a_lone_snapshot():
    assert build_report(story((pair(), 1), (None, 9), (pair(), 5))).unknown_s == 600
    (rl,) = build_report([pair()]).jobs
    assert (rl.gpu_hours_held, rl.energy_kwh, rl.peak_gpu_mem_bytes) == (None, None, 60 * GIB)


def test_one_stale_node_leaves_the_others_counted():
    seen = cluster(node("a", [gpu(0, 0)]), node("b", [gpu(0, 0)], age_s=99))
    (rl,) = build_report(story((seen, 60))).jobs
    assert (rl.gpu_hours_held, rl.unknown_s, rl.longest_idle_s) == (1, 3600, 0)


def test_missing_readings_are_not_zeros():
    report = build_report(story((pair(util=None, watts=None, gib=None), 60)))
    (rl,) = report.jobs
    assert (rl.gpu_hours_held, rl.gpu_hours_unrated, rl.gpu_hours_unmetered) == (2, 2, 2)
    assert {rl.gpu_hours_busy, rl.mean_util_percent, rl.energy_kwh, rl.longest_idle_s} == {None}
    assert "rl: no power reading for 2.00 of its GPU-hours" in report_text(report)
    (half,) = build_report(story((pair(util=None), 30), (pair(util=80), 30))).jobs
    assert (half.gpu_hours_busy, half.mean_util_percent, half.gpu_hours_unrated) == (0.8, 80, 1)
    (unlisted,) = build_report(story((cluster(jobs=[job(gpus_held=4)]), 60))).jobs
    assert (unlisted.gpu_hours_held, unlisted.gpu_hours_busy) == (4, None)


def test_jobs_come_and_go():
    old = job("old", "SUCCEEDED", end_time=START - 50)
    unseen = job("unseen", "FAILED", start_time=START + 2400, end_time=START + 3000)
    over = cluster(jobs=[old, unseen, job("rl", "FAILED", end_time=START + 2100)])
    snapshots = list(story((pair()._replace(jobs=(old, job())), 31), (None, 59), (over, 30)))
    rows = build_report(snapshots).jobs
    assert [(r.job, r.status, r.gpu_hours_held, r.unknown_s) for r in rows] == [
        ("rl", "FAILED", 1, 300),
        ("unseen", "FAILED", None, 600),
    ]
    assert build_report(snapshots, "rl-id").jobs == rows[:1]
    for label, message in (("old", "was over before"), ("typo", "has no job typo")):
        with pytest.raises(Problem, match=message):
            build_report(snapshots, label)


def test_files_joined_out_of_order_or_twice():
    early = list(story((pair(), 30)))
    late = [each._replace(time=each.time + 3600) for each in early]
    report = build_report(late + early + late)
    assert (report.jobs[0].gpu_hours_held, report.repeated_snapshots) == (2, 31)
    assert (report.start_time, report.seen_s, report.unknown_s) == (START, 3600, 1800)


def test_one_name_in_two_clusters_is_two_jobs():
    report = build_report(story(*((pair()._replace(session=name), 30) for name in "ab")))
    assert [row.gpu_hours_held for row in report.jobs] == [1, 1]


def test_hosts_without_ray_have_a_total():
    used = gpu(0, 50, job=None, allocation="unmanaged", processes=(Process(1),))
    spare = gpu(1, 0, job=None, allocation="unmanaged", processes=())
    report = build_report(story((cluster(node("a", [used, spare]), jobs=[]), 60)))
    assert (report.jobs, report.total.gpu_hours_held, report.total.gpu_hours_busy) == ((), 1, 0.5)


def test_the_timeline_has_each_problem_once():
    info = Finding("gpu_outlier", "info", "a:3", "at 31%", START, ("rl",), "id-a")
    warning = info._replace(severity="warning", message="at 30%")
    other = Finding("job_failed", "warning", "b", "job b failed", jobs=("b",))
    chapters = [((info,), 1), ((warning,), 4), ((), 1), ((warning,), 4), ((), 5), ((other,), 5)]
    snapshots = list(story(*((pair()._replace(findings=f), n) for f, n in chapters)))
    report = build_report(snapshots)
    data = json.loads(report_json(report))
    keys = ("severity", "message", "first_seen", "cleared")
    assert [[each[key] for key in keys] for each in data["findings"]] == [
        ["warning", "at 30%", START, START + 600],
        ["warning", "job b failed", START + 900, None],
    ]
    assert (data["format"], data["jobs"][0]["job"], data["total"]["job"]) == (1, "rl", None)
    assert "10m  WARN  at 30%" in report_text(report)
    assert "5m+  WARN  job b failed" in report_text(report)
    assert [each.subject for each in build_report(snapshots, "rl").findings] == ["a:3"]


def test_a_jobs_steps_are_summed_up_even_after_it_has_ended():
    def at(minute, step, step_s):
        progress = step and Progress(step, 900, step_s, metrics={"loss": 1 / step})
        job = Job("01", None, "RUNNING" if step else "SUCCEEDED", name="sft.py", progress=progress)
        return Cluster(1.8e9 + 60 * minute, nodes=(Node("a", "a", age_s=1),), jobs=(job,))

    made = build_report([at(0, 10, 1.0), at(1, 70, 2.0), at(2, 100, 9.0), at(3, None, None)])
    assert "sft.py: steps 10 to 100 of 900, 2s a step, last loss 0.01\n" in report_text(made)
    row = json.loads(report_json(made))["jobs"][0]
    assert (row["job"], row["last_step"], row["metrics"]) == ("01", 100, {"loss": 0.01})


@pytest.mark.parametrize("job", [None, "rl"])
def test_reading_only_the_needed_fields_gives_the_same_report(job):
    path = str(ROOT / "tests" / "data" / "format-1.jsonl.gz")
    with contextlib.closing(Recording(path)) as full, contextlib.closing(Recording(path)) as lean:
        made = build_report(lean.selected(fields_needed(bool(job))), job)
        assert made == build_report(full, job) and made.jobs and made.findings


def test_another_list_named_actors_does_not_spoil_a_report(tmp_path):
    snapshot = json.loads(export.to_json(Cluster(1.8e9, nodes=(Node("a", "a", age_s=1),))))
    snapshot["nodes"][0]["actors"] = ["a field of a later release"]
    (tmp_path / "run").write_text(json.dumps(snapshot, separators=(",", ":")))
    done = run_raytop("--replay", tmp_path / "run", "--report", "--json")
    assert (json.loads(done.stdout)["snapshots"], done.stderr) == (1, "")


def test_polling_trouble_is_one_line_and_lingering_memory_is_none():
    unread = Finding("source_stale", "warning", "jobs", "cannot read jobs")
    frozen = Finding("source_stale", "warning", "a", "a has sent no readings", node_id="id-a")
    held = Finding("gpu_unaccounted", "warning", "a:0", "a:0 lingers", node_id="id-a")
    rogue = held._replace(subject="a:1", message="a:1 is taken")
    over = pair()._replace(jobs=(job("rl", "SUCCEEDED", end_time=START + 1070),))
    chapters = [(pair()._replace(findings=(unread,)), 1), (pair(), 5)] * 3
    chapters += [(over._replace(findings=(held, rogue, frozen)), 1)]
    chapters += [(over._replace(findings=(rogue,)), 1), (over, 2)]
    report = build_report(story(*chapters))
    text = report_text(report)
    assert text.count("cannot read jobs") == 1 and "(3 times)" in text
    assert "lingers" not in text and "a:1 is taken" in text and "a has sent no" in text
    assert len(json.loads(report_json(report))["findings"]) == 6


def test_a_crash_loop_is_summed_up_even_after_the_job_has_ended(tmp_path):
    def after(times, gpus):
        loop = Restarts(times, Cause("OSError: truncated"), furthest_step=80, lost_s=120 * times)
        return pair()._replace(jobs=(job(gpus_held=gpus, log_facts=LogFacts(restarts=loop)),))

    ended = pair()._replace(jobs=(job("rl", "STOPPED"),))
    snapshots = story((after(1, 2), 2), (after(3, 0), 2), (ended, 1))
    (tmp_path / "run").write_text("".join(export.to_json(each) + "\n" for each in snapshots))
    with contextlib.closing(Recording(str(tmp_path / "run"))) as recording:
        text = report_text(build_report(recording.selected(fields_needed(False))))
    said = "rl: 3 restarts, furthest step 80, 0.20 GPU-hours lost; last error: OSError: truncated"
    assert said in text
