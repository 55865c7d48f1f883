"""The GPU view's owners and rare columns, in text and in CSV."""

import csv

import pytest

from raytop.history import History
from raytop.model import OWNED, RESERVED, Cluster, Gpu, Job, Node, Owner
from raytop.output import formats
from raytop.views import gpus, machine_details
from raytop.widgets import graphics, line
from raytop.widgets.context import Context, Query, Viewport

OWNERS = (
    Owner("01", "a1", None, "RayTrainWorker", job="sft", rank=2),
    Owner("02", "a2", "SERVE_REPLICA::chat#Qwen#x", "Replica", job="02", deployment="chat/Qwen"),
    Owner("03", "a3", "engine", "Engine", job="03"),
)
JOBS = (Job("01", "sft", "RUNNING"), Job("03", None, "RUNNING", name="eval.py"))


def context_of(*cards):
    cluster = Cluster(9.0, ray=True, nodes=(Node("n", "gpu-a", age_s=1, gpus=cards),), jobs=JOBS)
    return Context(cluster, History().add(cluster, 2), graphics.ASCII)


def owned():
    return context_of(*(Gpu(n, allocation=OWNED, owners=(o,)) for n, o in enumerate(OWNERS)))


def drawn(panes):
    return "\n".join(line.plain(each) for pane in panes for each in pane.all_lines())


def as_csv(context):
    style = formats.Style("gpus")
    return list(csv.DictReader([formats.csv_header(style), *formats.as_csv(context, style)]))


def test_owners_are_shown_by_title_and_exported_by_name():
    text = drawn(gpus.page(owned(), Query(), Viewport()))
    assert all(title in text for title in ("sft/rank 2", "chat/Qwen", "eval.py/engine"))
    assert [row["owner"] for row in as_csv(owned())] == [
        "sft/RayTrainWorker",
        "02/SERVE_REPLICA::chat#Qwen#x",
        "03/engine",
    ]


@pytest.mark.parametrize(
    "wanted, indexes",
    [("owner=sft", [0]), ("owner=chat", [1]), ("owner=eval.py|sft", [0, 2]), ("owner=sf", [])],
)
def test_a_filter_on_the_owner_takes_the_jobs_name(wanted, indexes):
    assert [row.gpu.index for row in gpus.TABLE.select(owned(), Query(wanted))] == indexes


def test_engines_that_share_a_reserved_gpu_are_named():
    assert gpus.owner_text(Gpu(0, allocation=RESERVED, owners=OWNERS[2:] * 2)) == "03/engine x2"


def test_link_columns_and_graphs_appear_only_with_their_readings():
    plain, linked = Gpu(0), Gpu(1, tensor_percent=42, pcie_rx_bytes_per_s=0)
    assert "TENSOR" not in drawn(gpus.page(context_of(plain), Query(), Viewport()))
    context = context_of(plain, linked)
    heading, first, second = drawn(gpus.page(context, Query(), Viewport())).split("\n")[-3:]
    assert "TENSOR  PCIE IN" in heading and "NVL" not in heading
    assert "42%" in second and "%" not in first
    assert [row["pcie_rx_bytes_per_s"] for row in as_csv(context)] == ["", "0"]
    pages = [drawn(machine_details.gpu_page("n", n, context, Viewport(120, 40))) for n in "01"]
    assert ["tensor 42%" in page for page in pages] == [False, True]
