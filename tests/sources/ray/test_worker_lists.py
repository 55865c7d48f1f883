"""Taking the lists of workers out of a summary changes nothing that is read from it."""

import json

import pytest

from raytop.sources.ray.devices import listed_workers
from raytop.sources.ray.worker_lists import WorkerLists


def worker(pid, slot=0, **more):
    held = {"GPU": {"resourceSlots": [{"slot": slot, "allocation": 1}]}}
    return {"pid": pid, "pad": "x" * 900, "usedResources": held, **more}


def read(nodes, earlier, piece_bytes):
    text, lists = json.dumps(nodes, ensure_ascii=False).encode(), WorkerLists(earlier)
    pieces = [text[at : at + piece_bytes] for at in range(0, len(text), piece_bytes)]
    decoded = json.loads(b"".join(lists.taken_out(pieces)).decode())
    assert [node["name"] for node in decoded] == [node["name"] for node in nodes]
    found = [lists.workers(node["coreWorkersStats"]) for node in decoded]
    assert found == [listed_workers(node["coreWorkersStats"]) for node in nodes]
    return found, lists.texts


@pytest.mark.parametrize("piece_bytes", [997, 1 << 16, 1 << 30])
def test_only_the_lists_that_changed_are_read_again(piece_bytes):
    lists = [[worker(10 * node + n, n) for n in range(3)] for node in range(1, 300)]
    lists += [[], None, [worker(n) for n in range(1, 400)], [worker(7, title="報酬")]]
    nodes = [{"name": '"coreWorkersStats": [{}]', "coreWorkersStats": each} for each in lists]
    first, texts = read(nodes, {}, piece_bytes)
    lists[5][2] = worker(99_999)
    second, _ = read(nodes, texts, piece_bytes)
    assert [at for at in range(200) if second[at] is not first[at]] == [5]
