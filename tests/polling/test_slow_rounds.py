"""What counts as watched, when rounds take far longer than the interval."""

from tests.support.watching import watching


def severity(cluster):
    return next(each.severity for each in cluster.findings if each.kind == "gpu_outlier")


def test_rounds_that_wait_for_a_slow_source_still_prove_a_finding():
    with watching("--timeout", "60", scenario="gpu_outlier") as watch:

        def slow(reply, _wire):
            watch.clock.advance(15)
            watch.head_clock.advance(15)
            return reply

        watch.demo.inject(slow, "/api/version")
        for _ in range(8):
            watch.monitor.poller.end_rests()
            watch.after(2)
        assert severity(watch.cluster) == "warning"


def test_the_same_time_spent_asleep_proves_nothing():
    with watching("--timeout", "60", scenario="gpu_outlier") as watch:
        for _ in range(8):
            watch.after(17)
        assert severity(watch.cluster) == "info"
