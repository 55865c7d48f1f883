"""What a filter keeps, and what it says when it keeps nothing."""

import pytest

from raytop.history import History
from raytop.model import FREE, OWNED, Actor, Cluster, Gpu, Job, Node, Owner
from raytop.views import actors, gpus
from raytop.widgets import graphics, table
from raytop.widgets.context import Context, Query

HOSTS = {
    "n1": ("grpo", "policy-1", 90),
    "n2": ("grpo", "policy-12", 50),
    "n10": ("grpo2", "grpo", 10),
    "n08": ("sft", "rank", 0),
    "xn1": (None, None, None),
}


@pytest.fixture(scope="module")
def context():
    nodes = []
    for host, (job, name, util) in HOSTS.items():
        owners = (Owner(actor_id=host, name=name, job=job),) if job else ()
        gpu = Gpu(0, util_percent=util, allocation=OWNED if job else FREE, owners=owners)
        nodes.append(Node(host, host, age_s=1, gpus=(gpu,)))
    cluster = Cluster(
        0,
        nodes=tuple(nodes),
        jobs=(Job("01000000", name="embed.py"),),
        actors=(Actor("a", job="01000000"), Actor("b", job="other")),
    )
    return Context(cluster, History(), graphics.ASCII)


@pytest.mark.parametrize(
    ("wanted", "hosts"),
    [
        ("n1", "n1 n10 xn1"),
        ("node=n1", "n1"),
        ("n[1-2]", "n1 n2"),
        ("n[1-10]", "n1 n2 n10"),
        ("n[08-10]", "n10 n08"),
        ("n[2,10]", "n2 n10"),
        ("n0[7-9]", "n08"),
        ("n[1-999999999]", "n1 n2 n10"),
        ("*[1-2]", "n1 n2 n10 xn1"),
        ("node=*n[1-2]", "n1 n2 xn1"),
        ("gpu=n[1-2]", "n1 n2"),
        ("!n[1-2]", "n10 n08 xn1"),
        ("n?", "n1 n2"),
        ("policy-*", "n1 n2"),
        ("policy-?", "n1"),
        ("node=*1", "n1 xn1"),
        ("sft|free", "n08 xn1"),
        ("SFT | Free", "n08 xn1"),
        ("!sft|free", "n1 n2 n10"),
        ("sft|", "n08"),
        ("owner=grpo", "n1 n2"),
        ("owner=grpo*", "n1 n2 n10"),
        ("owner=grpo/policy-1", "n1"),
        ("owner=grpo|sft util<60", "n2 n08"),
        ("owner!=grpo", "n10 n08 xn1"),
        ("util=0|90|?", "n1 n08 xn1"),
        ("n[", ""),
        ("(.+)", ""),
    ],
)
def test_what_a_filter_keeps(context, wanted, hosts):
    kept = gpus.TABLE.select(context, Query(wanted))
    assert [row.node.hostname for row in kept] == hosts.split()


@pytest.mark.parametrize("wanted", ["job=embed.py", "job=01000000", "embed"])
def test_a_job_is_found_by_its_title_and_by_its_label(context, wanted):
    assert [actor.id for actor in actors.TABLE.select(context, Query(wanted))] == ["a"]


@pytest.mark.parametrize(
    ("wanted", "said"),
    [
        ("node=m", "No gpus match 'node=m': node holds n1, n2, n08, n10, xn1."),
        ("util>95", "No gpus match 'util>95': util is 0 to 90."),
        ("temp>1", "No gpus match 'temp>1': temp has no known value."),
        ("nothing", "No gpus match 'nothing'."),
    ],
)
def test_an_empty_result_says_what_the_column_holds(context, wanted, said):
    assert table.no_match("gpus", wanted, [gpus.TABLE], context) == said
