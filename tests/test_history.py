from raytop import history
from raytop.history import History
from raytop.model import FREE, OWNED, Cluster, Gpu, Node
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


def test_each_gpu_keeps_its_own_series_while_others_come_and_go():
    past = History()
    for time, indexes in enumerate([(0, 1, 2), (2,), (0, 1)], 1):
        gpus = (Gpu(0, kind="TPU", power_watts=7), *(Gpu(n, power_watts=n) for n in indexes))
        past = past.add(Cluster(time, nodes=(Node("n0", "h", age_s=1, gpus=gpus),)), 1)
    assert [each.value for each in past.series(("gpu", "n0", "2"), "power")] == [2, 2, None]
    assert [each.value for each in past.series(("gpu", "n0", "TPU0"), "power")] == [7, 7, 7]


def test_link_rates_take_room_only_where_they_are_known():
    plain = cluster_at(2, 50, nodes=20)
    node = plain.nodes[0]
    gpu = node.gpus[7]._replace(pcie_tx_bytes_per_s=0.0)
    linked = plain._replace(nodes=(node._replace(gpus=(*node.gpus[:7], gpu)), *plain.nodes[1:]))
    without, with_links = History().add(plain, 2), History().add(linked, 2)
    assert len(with_links.frames[0].values) - len(without.frames[0].values) == 8 * 5
    key = history.link_key(node, gpu)
    assert [past.series(key, "pcie_tx")[0].value for past in (without, with_links)] == [None, 0]


def test_the_clusters_figure_leaves_out_free_gpus():
    gpus = (Gpu(0, util_percent=80, allocation=OWNED), Gpu(1, util_percent=0, allocation=FREE))
    for some, mean in ((gpus, 80), (gpus[1:], 0)):
        past = History().add(Cluster(1, nodes=(Node("n", "h", age_s=1, gpus=some),)), 1)
        assert past.series(history.CLUSTER_KEY, "util")[0].value == mean
