import time

from raytop.model import UNREACHABLE, Cluster, Gpu, Node, Process
from raytop.output.top_cluster import top_cluster


def gpu(util, watts, used, processes):
    return Gpu(0, None, util, used, 100, watts, 700, processes=(Process(1),) * processes)


def test_the_table():
    nodes = (
        Node("a", "gpu01", age_s=0, gpus=(gpu(100, 700, 50, 2), gpu(50, 350, 25, 1))),
        Node("b", "a-long-host-name", age_s=0, gpus=(gpu(0, 70, 0, 0), Gpu(1))),
        Node("c", "down", state=UNREACHABLE),
        Node("d", "stale", age_s=99, gpus=(gpu(9, 9, 9, 9),)),
    )
    noon = time.mktime((2025, 6, 1, 12, 0, 5, 0, 0, -1))
    assert top_cluster(Cluster(noon + 0.25, nodes=nodes)) == (
        "===2025-06-01 12:00:05.250000\n"
        "      name\t      util\t     power\t    memory\t    nprocs\n"
        "   cluster\t     50.0%\t     53.3%\t     25.0%\t         3\n"
        "     gpu01\t     75.0%\t     75.0%\t     37.5%\t         3\n"
        "a-long-host-name\t      0.0%\t     10.0%\t      0.0%\t         0\n"
        "      down\t         ?\t         ?\t         ?\t         ?\n"
        "     stale\t         ?\t         ?\t         ?\t         ?\n"
        "===\n"
    )
