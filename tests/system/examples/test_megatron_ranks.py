"""The Megatron example's placement and rank set-up, on the Slurm lab's two nodes of two GPUs."""

import json
import shutil

import pytest

from tests.support import ROOT
from tests.system.slurm.conftest import (
    RAY_START_S,
)


@pytest.fixture(scope="module")
def submit(lab):
    job = lab.launch()
    code = lab.home() / "code"
    shutil.copytree(ROOT / "examples/megatron", code)
    shutil.copy(ROOT / "tests/system/examples/all_reduce.py", code)
    words = (f".ray/slurm/{job}/run", "ray", "job", "submit", "--working-dir", code, "--")

    def run(*flags):
        done = lab.run(*words, "python3", "all_reduce.py", *flags, check=False, timeout=RAY_START_S)
        return done.stdout + done.stderr

    return run


def ranks(said):
    assert "RESULT " in said, said
    return json.loads(said.partition("RESULT ")[2].splitlines()[0])


def test_ranks_are_packed_by_node_and_each_takes_the_gpu_that_ray_gave_it(submit):
    found = ranks(submit("--master-port=29612"))
    assert [(each["rank"], each["total"], each["port"]) for each in found] == [
        (rank, 1111, "29612") for rank in range(4)
    ]
    assert "".join(each["host"] for each in found) in ("n1n1n2n2", "n2n2n1n1")
    assert len({(each["host"], each["device"]) for each in found}) == 4
    assert all(each["device"] == each["rays_device"] for each in found)


def test_two_groups_never_share_a_node(submit):
    found = ranks(submit("--nodes=2", "--gpus-per-node=1"))
    assert sorted((each["host"], each["total"]) for each in found) == [("n1", 11), ("n2", 11)]


def test_one_failed_rank_ends_the_job(submit):
    said = submit("--nodes=1", "--model-path=fail-in-rank-1")
    assert "this rank has failed" in said and "RESULT " not in said


def test_what_cannot_fit_is_refused_at_once(submit):
    assert "3 nodes with 2 GPUs and as many CPUs are needed" in submit("--nodes=3")
