from raytop import history
from raytop.history import History
from raytop.model import Cluster, Gpu, Node
from raytop.widgets import graphics, line

KEY = ("gpu", "n0", "0")


def cluster_at(time, util, age_s=1.0, nodes=1):
    gpus = tuple(Gpu(index, util_percent=util) for index in range(8))
    return Cluster(
        time, nodes=tuple(Node(f"n{n}", "h", age_s=age_s, gpus=gpus) for n in range(nodes))
    )


def drawn(past, end, window_s, cells):
    values = graphics.columns(past.series(KEY, "util"), end, window_s, cells)
    return line.plain(graphics.graph(values, 100, 1, graphics.WORK, graphics.ASCII)[0])


def test_zero_is_a_mark_but_unknown_stale_and_unwatched_are_gaps():
    past = History()
    for time, util, age_s in [
        (2, 100, 1),
        (4, 0, 1),
        (6, None, 1),
        (8, 100, 99),
        (10, 100, 1),
        (30, 60, 1),
    ]:
        past = past.add(cluster_at(time, util, age_s), 2)
    assert drawn(past, 30, 30, 15) == "#_  #         -"


def test_an_hour_is_kept_without_gaps_under_the_cap(monkeypatch):
    monkeypatch.setattr(history, "CAP_BYTES", 100_000)
    past = History()
    for time in range(0, 5000, 5):
        past = past.add(cluster_at(time, 100, nodes=4), 5)
        assert past.size_bytes <= 100_000
    assert drawn(past, 4995, 3500, 50) == "#" * 50
    assert past.frames[0].time >= 4995 - 3600


def test_a_clock_that_went_back_drops_what_now_lies_ahead():
    past = History().add(cluster_at(1000, 10), 2).add(cluster_at(500, 20), 2)
    assert [each.value for each in past.series(KEY, "util")] == [20]
