"""Train's series are cumulative, move in steps, and vanish."""

from raytop.model import Actor, Cluster, Job, Rank, TrainRun
from raytop.sources.ray.metrics import TrainPoint
from raytop.sources.ray.train import TrainTracker, with_failed


def worker(actor_id="a0", state="ALIVE"):
    return Actor(actor_id, "RayTrainWorker", state=state, job_id="04", job="train", start_time=1000)


def blocked(seconds, actor_id="a0"):
    return TrainPoint("r1", "sft", "blocked_s", seconds, None, 0, actor_id)


def run_at(tracker, now, actors=None, tracked=()):
    (run,) = tracker.runs(actors or [worker()], tracked, now, 1000 + now)
    return run


def test_one_sample_gives_only_the_mean_since_the_start():
    tracker = TrainTracker()
    tracker.take([blocked(30)], 100)
    rank = run_at(tracker, 100).ranks[0]
    assert (rank.blocked_percent, rank.lifetime, rank.window_s) == (30, True, 100)


def test_the_recent_share_forgets_the_distant_past():
    tracker = TrainTracker()
    for now in range(1000, 1400, 2):
        tracker.take([blocked(6 * ((now - 990) // 10))], now)
    rank = run_at(tracker, 1400).ranks[0]
    assert (rank.blocked_percent, rank.lifetime, rank.window_s) == (60, False, 300)


def test_expired_series_keep_their_last_value_with_its_age():
    tracker = TrainTracker()
    tracker.take([blocked(30), TrainPoint("r1", "sft", "state", 1, "RUNNING", None, None)], 100)
    tracker.take([], 150)
    run = run_at(tracker, 190)
    assert (run.state, run.state_age_s, run.active) == ("RUNNING", 90, True)
    assert (run.ranks[0].blocked_s, run.ranks[0].age_s) == (30, 90)


def test_the_reset_at_the_end_does_not_erase_the_totals():
    tracker = TrainTracker()
    tracker.take([blocked(30)], 100)
    tracker.take([blocked(0)], 110)
    run = run_at(tracker, 110, [worker(state="DEAD")])
    assert (run.active, run.ranks[0].blocked_s) == (False, 30)


def test_a_restarted_groups_workers_replace_the_old_ones():
    tracker = TrainTracker()
    tracker.take([blocked(30)], 100)
    tracker.take([blocked(2, "b0")], 200)
    run = run_at(tracker, 200, [worker(state="DEAD"), worker("b0")])
    assert [(each.actor_id, each.blocked_s) for each in run.ranks] == [("b0", 2)]


def test_rays_own_tracking_names_a_run_without_metrics():
    told = TrainRun("sft", "r1", "04", state="RUNNING", ranks=(Rank(3, "a0"),))
    run = run_at(TrainTracker(), 100, tracked=[told])
    assert (run.name, run.state, run.ranks[0].rank, run.ranks[0].blocked_s) == (
        "sft",
        "RUNNING",
        3,
        None,
    )


def test_a_failed_run_is_known_by_its_job_and_its_dead_workers():
    def runs(said, known=()):
        job = Job("04", "train", "FAILED", end_time=90, message=(said,))
        dead = worker(state="DEAD")._replace(death_kind="ended")
        found = with_failed(list(known), Cluster(100, jobs=(job,), actors=(dead,)))
        return [(run.job, run.state, run.active, len(run.ranks)) for run in found]

    error = "ray.train.WorkerGroupError: Training failed due to worker errors:"
    assert runs(error) == [("train", "ERRORED", False, 1)]
    assert runs("KeyError: 'after fit'") == [("train", None, False, 1)]
    assert runs(error, [TrainRun(job="train", state="RUNNING")]) == [("train", "ERRORED", False, 0)]


def test_a_run_appears_once_while_its_new_workers_have_no_series():
    tracker, controller = TrainTracker(), worker("c")._replace(class_name="TrainController")
    tracker.take([blocked(30)], 100)
    actors = [worker(state="DEAD"), worker("b0"), controller]
    run = run_at(tracker, 200, actors)
    assert (run.name, run.active, [each.actor_id for each in run.ranks]) == ("sft", True, ["b0"])
    earlier = controller._replace(id="d", state="DEAD")
    assert [run.name for run in tracker.runs([*actors, earlier], (), 200, 1200)] == [None, "sft"]


def test_a_run_that_may_be_either_jobs_is_not_a_third():
    tracker = TrainTracker()
    tracker.take([TrainPoint("r1", "sft", "state", 1, "RUNNING", None, None)], 100)
    actors = [worker(), worker("b0")._replace(job_id="05")]
    assert [run.job_id for run in tracker.runs(actors, (), 100, 1100)] == ["04", "05"]
