"""When one source fails, nothing that came from it passes for fresh, whole or fine."""

import csv

import pytest

from raytop.findings import check_status
from raytop.history import History
from raytop.output import formats
from raytop.widgets import graphics
from raytop.widgets.context import Context
from tests.support import FakeClock
from tests.support.staging import Stage, gpu, one


class Failing(Stage):
    failing = "nothing"

    def answer(self, origin, target, headers):
        if self.failing in origin + target:
            return 503, "text/plain", "down"
        return super().answer(origin, target, headers)


@pytest.fixture
def stage():
    with Failing() as staged:
        yield staged


def after_outage(stage, route, seconds):
    clock = FakeClock()
    with stage.monitor("--scrape", "never", clock=clock) as monitor:
        monitor.snapshot()
        stage.failing = route
        clock.advance(seconds)
        return monitor.snapshot()


def printed(form, cluster, view):
    return "".join(form(Context(cluster, History(), graphics.ASCII), formats.Style(view)))


def test_check_cannot_tell_while_the_head_is_away(stage):
    assert check_status(after_outage(stage, "/", 12)._replace(findings=())) == 3


def test_check_cannot_tell_without_any_readings(stage):
    with stage.editing("/nodes?view=summary") as reply:
        reply["data"]["summary"] = [{"raylet": n["raylet"]} for n in reply["data"]["summary"]]
    assert check_status(stage.snapshot("--scrape", "never")._replace(findings=())) == 3


def test_gpus_without_readings_are_a_finding():
    with Stage("ray-2.9.3-no-gpu-readings") as stage:
        found = one(stage.snapshot().findings, subject="GPU readings")
    assert "gpu-a" in found.message


def test_counts_that_were_not_read_are_not_0(stage):
    stage.failing = "PENDING_CREATION"
    cluster = stage.snapshot()
    assert cluster.actor_counts == {"ALIVE": 18, "PENDING_CREATION": None, "DEAD": None}
    assert "18 alive, ? pending, ? dead" in printed(formats.as_text, cluster, "overview")


def test_without_the_actors_a_run_goes_on_and_gpus_keep_their_jobs(stage):
    stage.failing = "/api/v0/actors"
    cluster = stage.snapshot(train=True)
    assert one(cluster.train_runs, name="sft").active
    assert gpu(cluster, "gpu-a:3").owners[0].job == "rl"


@pytest.mark.parametrize("view", ["jobs", "actors"])
def test_csv_rows_carry_the_age_of_their_source(stage, view):
    cluster = after_outage(stage, "/", 50)
    header = formats.csv_header(formats.Style(view))
    rows = csv.DictReader((header + printed(formats.as_csv, cluster, view)).splitlines())
    assert {row["data_age_s"] for row in rows} == {"50"}


def test_the_train_view_shows_no_old_readings(stage):
    assert "88%" in printed(formats.as_text, stage.snapshot(), "train")
    assert "88%" not in printed(formats.as_text, after_outage(stage, "/", 50), "train")
