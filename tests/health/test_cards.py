"""The table of cards, against readings that people have published with their hangs and runs."""

import pytest

from raytop.health import cards
from raytop.model import Gpu

HUNG, HEALTHY, CANNOT_TELL = True, False, None
PUBLISHED = [
    ("NVIDIA H100 80GB HBM3", (100, 152), HUNG),
    ("NVIDIA H100 80GB HBM3", (250, 690), HEALTHY),
    ("NVIDIA H100 PCIe", (69, 72), HUNG),
    ("NVIDIA B200", (187, 197), HUNG),
    ("Tesla V100-SXM2-32GB", (65, 76), HUNG),
    ("NVIDIA A100-SXM4-80GB", (150,), HEALTHY),
    ("AMD Instinct MI300X", (191,), HUNG),  # its draw when idle
    ("Tesla T4", (40,), CANNOT_TELL),  # hung
    ("NVIDIA GeForce RTX 3090", (150,), CANNOT_TELL),  # hung
    ("NVIDIA A40", (96,), CANNOT_TELL),  # healthy
]


def waits(name, watts, limit=None):
    return cards.waits(Gpu(0, name, 100, power_watts=watts, power_limit_watts=limit))


@pytest.mark.parametrize(("name", "readings", "expected"), PUBLISHED)
def test_published_readings(name, readings, expected):
    assert {waits(name, watts) for watts in readings} == {expected}


@pytest.mark.parametrize(
    ("name", "limit", "watts", "below"),
    [
        ("NVIDIA H200", None, 210, HUNG),
        ("NVIDIA H100 80GB HBM3", 400, 210, HUNG),  # a site's cap
        ("NVIDIA GB200", None, 360, HUNG),
        ("NVIDIA A100 80GB PCIe", None, 90, HUNG),
        ("Tesla T4", None, 49, CANNOT_TELL),
        ("NVIDIA A10G", None, 210, CANNOT_TELL),
        ("a new card", 200, 140, CANNOT_TELL),
        ("a new card", None, 300, CANNOT_TELL),
    ],
)
def test_the_power_from_which_a_card_works(name, limit, watts, below):
    assert (waits(name, watts - 1, limit), waits(name, watts, limit)) == (below, HEALTHY)


def test_no_power_tells_nothing():
    assert waits("NVIDIA H100 80GB HBM3", None) is waits(None, 0) is CANNOT_TELL
