"""Who held up a collective, by torch's flight-recorder dumps."""

import os
import pickle
import random
import shutil
import time

import pytest

from raytop.model import Cluster, Job
from raytop.sources import dump_files
from tests.logs.dumps import call, dump, write_dumps
from tests.support import SHARED, needs_shared

SAMPLES = SHARED / "samples" / "flight-recorder"


def analysed(folder):
    return dump_files.analyse(dump_files.split([str(folder)])[0], 60)


def four(**odd):
    """Four ranks wait in all_reduce 7, but for those that are given as rank0= to rank3=."""
    return [odd.get(f"rank{rank}", dump(4, [call(7)])) for rank in range(4)]


@needs_shared
@pytest.mark.parametrize(
    ("sample", "guilty", "words"),
    [
        ("gpu_error", (12, 14), "rank 12 did not finish all_gather 42806 of group 41 (TENSOR_"),
        ("lock_gil", (9, 14), "ranks 9, 14 never joined"),
    ],
)
def test_the_public_samples_name_the_guilty_alone(sample, guilty, words):
    found = analysed(SAMPLES / sample)
    assert (found.ranks, found.note) == (guilty, None)
    assert words in " ".join(found.evidence)


@needs_shared
@pytest.mark.parametrize(("sample", "guilty"), [("gpu_error", (12, 14)), ("lock_gil", (9, 14))])
def test_an_innocent_ranks_missing_file_costs_no_other(sample, guilty, tmp_path):
    for path in (SAMPLES / sample).iterdir():
        if path.name != "_dump_3":
            shutil.copy(str(path), str(tmp_path))
    found = analysed(tmp_path)
    assert (found.ranks, found.note) == (guilty, "there is no dump of rank 3")


PAIR = {"5": ("DATA", [0, 1])}
CASES = {
    "absent": (
        four(rank2=dump(4, [call(6, state="completed")])),
        (2,),
        "rank 2 never joined all_reduce 7 of the default group, and ranks 0, 1, 3 waited",
    ),
    "behind": (four(rank1=dump(4, [call(6), call(7)], finished=5)), (1,), "did not finish"),
    "another kind": (
        four(rank3=dump(4, [call(7, "broadcast")])),
        (3,),
        "kinds of collective differ at number 7 of the default group: broadcast on rank 3",
    ),
    "another size": (
        four(rank0=dump(4, [call(7, size=9, state="completed")])),
        (0,),
        "sizes of all_reduce differ at number 7 of the default group: [[9]]",
    ),
    "two against two": (
        four(rank0=dump(4, [call(7, size=9)]), rank1=dump(4, [call(7, size=9)])),
        (),
        "sizes of all_reduce differ",
    ),
    "uneven by design": (
        [dump(4, [call(7, "all_to_all", size=rank)]) for rank in range(4)],
        (),
        "ranks 0, 1, 2, 3 waited in all_to_all 7",
    ),
    "a broadcast's root is ahead": (
        [dump(2, [call(7, "broadcast", state="completed")]), dump(2, [call(7, "broadcast")])],
        (),
        "rank 1 waited in broadcast 7",
    ),
    "a wait across groups": (
        four(rank1=dump(4, [call(3, group="5")], groups=PAIR), rank0=dump(4, [], groups=PAIR)),
        (0,),
        "rank 0 never joined",
    ),
    "a circle": (
        four(rank1=dump(4, [call(3, group="5")], groups=PAIR)),
        (),
        "rank 1 waited in all_reduce 3 of group 5 (DATA)",
    ),
    "a pipeline": (
        [dump(3, [call(4, "recv 0<-1")]), dump(3, [call(4, "recv 1<-2")]), dump(3, [])],
        (2,),
        "rank 2 never answered rank 1's recv 4",
    ),
    "no dump": (four(rank2=None), (2,), "rank 2 may not have joined"),
    "one node's dumps": ([dump(8, [call(7)])] * 4, (), "ranks 0, 1, 2, 3 waited"),
}


@pytest.mark.parametrize("name", CASES)
def test_who_is_named(name, tmp_path):
    dumps, guilty, words = CASES[name]
    found = analysed(write_dumps(tmp_path, dumps))
    assert found.ranks == guilty
    assert words in " ".join(found.evidence)


def test_ranks_in_no_collective_are_not_blamed(tmp_path):
    found = analysed(write_dumps(tmp_path, [dump(2, [call(7, state="completed")])] * 2))
    assert (found.ranks, found.evidence, found.note) == ((), (), None)


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("damage", ["code", "memo", "nested", "cut", "empty", "list", "large"])
def test_a_damaged_file_is_said_and_costs_no_other(damage, tmp_path):
    write_dumps(tmp_path, four(rank2=dump(4, [])))
    path = tmp_path / "nccl_trace_rank_1"
    data = {
        "code": pickle.dumps(Runs(str(tmp_path / "ran")), 2),
        "memo": b"\x80\x02}r\xff\xff\xff\x7f.",
        "nested": b"\x80\x02})" + b"\x85" * 1000000 + b"Ns.",
        "cut": path.read_bytes()[:100],
        "list": pickle.dumps([1], 2),
    }
    path.write_bytes(data.get(damage, b""))
    if damage == "large":
        os.truncate(str(path), dump_files.LONGEST_DUMP + 1)
    found = analysed(tmp_path)
    assert found.ranks == (2,)
    assert f"rank_1 is {'over the limit' if damage == 'large' else 'damaged'}" in found.note
    assert not (tmp_path / "ran").exists()


def test_a_damaged_file_does_not_make_its_rank_guilty(tmp_path):
    (write_dumps(tmp_path, four()) / "nccl_trace_rank_1").write_bytes(b"")
    assert analysed(tmp_path).ranks == ()


def test_any_bytes_changed_give_printable_words(tmp_path):
    chance = random.Random(1)
    write_dumps(tmp_path, [dump(200, [call(6, state="completed"), call(7)])] * 200)
    for path in sorted(tmp_path.iterdir())[1:]:
        data = bytearray(path.read_bytes())
        data[chance.randrange(len(data))] = chance.randrange(256)
        path.write_bytes(data)
    found = analysed(tmp_path)
    assert found.evidence
    assert " ".join([*found.evidence, found.note]).isprintable()


def test_a_read_that_runs_out_of_time_blames_nobody(tmp_path):
    files, _ = dump_files.split([str(write_dumps(tmp_path, four()))])
    assert dump_files.analyse(files, -1) == ((), (), "4 dumps were not read: raise --timeout")


@pytest.mark.parametrize(
    ("ended_s_later", "kind", "uid", "guilty"),
    [
        (dump_files.BEFORE_END_S - 30, "collective", os.getuid(), (2,)),
        (dump_files.BEFORE_END_S + 30, "collective", os.getuid(), None),
        (30 - dump_files.AFTER_END_S, "collective", os.getuid(), (2,)),
        (-30 - dump_files.AFTER_END_S, "collective", os.getuid(), None),
        (0, "gpu_memory", os.getuid(), None),
        (0, "collective", os.getuid() + 1, None),
    ],
)
def test_a_failed_job_gets_the_users_own_dumps_of_its_time(
    ended_s_later, kind, uid, guilty, tmp_path, monkeypatch
):
    write_dumps(tmp_path, four(rank2=dump(4, [])))
    monkeypatch.setenv("TORCH_FR_DUMP_TEMP_FILE", str(tmp_path / "nccl_trace_rank_"))
    monkeypatch.setattr(os, "getuid", lambda: uid)
    end = time.time() + ended_s_later
    job = Job("1", status="FAILED", error_kind=kind, end_time=end)
    (job,) = dump_files.DumpFiles([], None, 60).step(Cluster(end, jobs=(job,)), {}, 0).jobs
    assert (job.stuck_collective and job.stuck_collective.ranks) == guilty
