"""Reading recordings as they turn up: torn, appended to, mixed with logs, or not recordings."""

import gzip
import json
import os
import random
import threading

import pytest

from raytop import export
from raytop.errors import Problem, UsageError
from raytop.model import MIB, Cluster, Finding, Job
from raytop.recording import Recording, reader, scanner, streams

START = 1798189000.0


def snapshot(n, size=0, findings=()):
    """Noise for padding, so that compression does not make every size tiny."""
    noise = format(random.Random(n).getrandbits(4 * size), "x") if size else ""
    job = Job("01", "報酬", "RUNNING", 'echo {"format":1,"time":5}' + noise)
    return Cluster(START + 10 * n, jobs=(job,), findings=findings)


def line(n, size=0, findings=()):
    return export.to_json(snapshot(n, size, findings)).encode()


def lines(count, size=0):
    return [line(n, size) for n in range(count)]


@pytest.fixture
def opened(tmp_path):
    recordings = []

    def open_(data):
        path = tmp_path / f"recording{len(recordings)}"
        path.write_bytes(data)
        recordings.append(Recording(str(path)))
        return recordings[-1]

    yield open_
    for recording in recordings:
        recording.close()


def numbers(recording):
    return [round((cluster.time - START) / 10) for cluster in recording]


def members(parts):
    return b"".join(map(gzip.compress, parts))


def pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def srun(parts, size):
    """`srun --label` cuts long lines, and another task's lines come in between."""
    cut = (piece for part in parts for piece in pieces(part.rstrip(), size))
    return b"".join(b" 0: " + piece + b"\n10: step done\n" for piece in cut)


def rewritten(parts, **options):
    texts = (json.dumps(json.loads(part.decode()), **options) + "\n" for part in parts)
    return "".join(texts).encode("utf-8")


FORMS = {
    "plain": b"".join,
    "members": members,
    "gzipped whole": lambda parts: gzip.compress(b"".join(parts)),
    "gzipped in blocks": lambda parts: members(pieces(b"".join(parts), 700)),
    "CRLF and a BOM": lambda parts: b"\xef\xbb\xbf" + b"".join(parts).replace(b"\n", b"\r\n"),
    "CR": lambda parts: b"".join(parts).replace(b"\n", b"\r"),
    "no last newline": lambda parts: b"".join(parts).rstrip(),
    "blank lines": b"\n \n".join,
    "labels": lambda parts: b"".join(b"3: " + part for part in parts),
    "timestamps": lambda parts: b"".join(b"[03:00 {n1}] " + part for part in parts),
    "sorted, with spaces": lambda parts: rewritten(parts, sort_keys=True),
    "UTF-8": lambda parts: rewritten(parts, ensure_ascii=False),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_snapshots(opened, form):
    recording, expected = opened(FORMS[form](lines(5, 2000))), [snapshot(n, 2000) for n in range(5)]
    assert recording.load(0) == expected[0]
    assert list(recording) == expected
    assert [recording.load(n) for n in (3, 1, 4)] == [expected[3], expected[1], expected[4]]
    assert (recording.last(), recording.skipped, recording.progress) == (expected[-1], None, 1)


def test_a_slurm_log_gives_its_snapshots_and_counts_the_rest(opened):
    first, second, third = lines(3)
    log = [b"srun: \xff\xfe\x1b[31m\n", first, b'{"format": 7, "level": "x"}\n', b"50%\r" + second]
    recording = opened(b"".join([*log, third[:80] + b"slurmstepd: killed\n", b"bye\n"]))
    assert numbers(recording) == [0, 1]
    assert recording.skipped == "skipped 1 incomplete snapshot and 3 other lines"


@pytest.mark.parametrize("size", [64, 1024, 100000])
def test_lines_that_srun_cut_are_joined(opened, size):
    recording = opened(srun([line(0, 3000), line(1, 3000)[:-50], line(2, 3000)], size))
    assert list(recording) == [snapshot(0, 3000), snapshot(2, 3000)]
    assert recording.skipped.startswith("skipped 1 incomplete snapshot and ")


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_a_tear_at_any_byte_costs_only_that_snapshot(opened, pack):
    first, torn, *later = map(pack, lines(4))
    for kept in range(12, len(torn) - 12, 3):
        for rest, expected in (([], [0]), (later, [0, 2, 3])):
            recording = opened(b"".join([first, torn[:kept], *rest]))
            assert numbers(recording) == expected, kept
            assert recording.skipped
            assert recording.last() == snapshot(expected[-1])
            recording.close()


def test_a_flipped_bit_in_gzip_data_never_gives_a_wrong_number(opened):
    first, middle, last = map(gzip.compress, lines(3))
    for at in range(10, len(middle)):
        spoilt = middle[:at] + bytes([middle[at] ^ 1]) + middle[at + 1 :]
        recording = opened(first + spoilt + last)
        assert list(recording) in ([snapshot(0), snapshot(2)], [snapshot(n) for n in range(3)])
        recording.close()


def test_a_file_gzipped_whole_and_then_cut_keeps_its_start(opened):
    data = gzip.compress(b"".join(lines(100, 2000)))
    recording = opened(data[: len(data) // 2])
    found = numbers(recording)
    assert found == list(range(len(found))) and 45 <= len(found) <= 50
    assert "1 damaged part of the gzip data" in recording.skipped


@pytest.mark.parametrize("form", ["plain", "members", "gzipped whole", "gzipped in blocks"])
def test_a_long_file_opens_before_it_is_indexed_and_seeks(opened, monkeypatch, form):
    monkeypatch.setattr(streams, "_BOOKMARK_BYTES", MIB // 8)
    recording = opened(FORMS[form](lines(150, 20000)))
    assert 0 < len(recording) < 75 and 0 < recording.progress < 0.5
    steps = [recording.progress]
    while recording.index_some():
        steps.append(recording.progress)
    assert steps == sorted(steps) and len(recording) == 150
    for n in (149, 0, 77, 13, 120, 76):
        assert recording.load(recording.index_at(START + 10 * n + 9)) == snapshot(n, 20000)


@pytest.mark.parametrize("form", ["plain", "members", "gzipped whole"])
def test_the_last_snapshot_comes_from_the_end(opened, monkeypatch, form):
    monkeypatch.setattr(reader, "_READ_THROUGH_BYTES", 0)
    recording = opened(FORMS[form]([*lines(150, 20000), line(150)[:-20]]))
    assert recording.last() == snapshot(149, 20000)
    assert recording.skipped == "skipped 1 incomplete snapshot"
    assert (len(recording) == 150) == (form == "gzipped whole")


def test_long_lines_are_indexed_by_their_ends(opened):
    warning = Finding("disk_full", "warning", "a", "a disk is full")
    holed = line(1, MIB)[:1000] + b"\0" * 100 + line(1, MIB)[1100:]
    glued = line(2, MIB)[:-500] + line(3, MIB, (warning,))
    recording = opened(line(0, MIB) + holed + glued)
    assert numbers(recording) == [0, 3]
    assert recording.load(1) == snapshot(0, MIB)
    assert recording.next_finding(0) == 2
    assert recording.skipped == "skipped 1 incomplete snapshot and 1 damaged snapshot"


@pytest.mark.parametrize("form", ["plain", "members"])
def test_a_pipe(form):
    source, sink = os.pipe()

    def pour():
        with open(sink, "wb", 0) as stream:
            data = FORMS[form](lines(30, 9000))
            stream.writelines([data[:1], data[1:2], *pieces(data[2:], 4000)])

    threading.Thread(target=pour, daemon=True).start()
    recording = Recording(f"/dev/fd/{source}")
    assert recording.last() == snapshot(29, 9000)
    assert recording.load(3) == snapshot(3, 9000)
    recording.close()
    os.close(source)


def test_times_that_go_back_keep_their_order(opened):
    order = [100, 101, 0, 1, 1, 2, 200]
    recording = opened(b"".join(map(line, order)))
    assert numbers(recording) == order
    times = [recording.time_at(index) for index in range(len(order))]
    assert [recording.index_at(time) for time in times] == list(range(len(order)))
    assert (times[3] - times[2], times[-1]) == (10, START + 2000)
    assert (recording.index_at(0), recording.index_at(1e12)) == (0, 6)


def test_the_next_finding_is_a_new_warning_or_a_worse_one(opened):
    info = Finding("gpu_outlier", "info", "a:3", "at 31%")
    warning = info._replace(severity="warning")
    dead = Finding("node_dead", "critical", "c", "dead")
    story = [(), (info,), (warning,), (warning._replace(message="30%"),), (dead, warning), (dead,)]
    recording = opened(b"".join(line(n, 0, findings) for n, findings in enumerate(story)))
    assert len(list(recording)) == 6
    assert [recording.next_finding(n) for n in range(6)] == [2, 2, 4, 4, None, None]
    assert [recording.next_finding(n, -1) for n in range(6)] == [None, None, None, 2, 2, 4]


def test_a_newer_format_is_refused(opened):
    newer = line(1).replace(b'{"format":1', b'{"format":2', 1)
    for data in (newer, b'{"format": 2}', b"log\n" + newer * 3, gzip.compress(newer)):
        with pytest.raises(export.NewerFormat, match=r"has format 2.*use a newer raytop"):
            opened(data)
    upgraded = opened(line(0) + newer)
    assert (numbers(upgraded), upgraded.skipped) == ([0], "skipped 1 snapshot of a newer format")
    with pytest.raises(export.NewerFormat):
        upgraded.last()


@pytest.mark.parametrize(
    "data, message",
    [
        (b"", "is empty"),
        (b"gpu01\ngpu02\n", "no whole raytop snapshot .skipped 2 other lines"),
        (line(0)[:-9], "1 incomplete snapshot"),
        (rewritten([line(0)], indent=2), "one snapshot a line"),
        (line(0).decode().encode("utf-16"), "is UTF-16"),
        (b"\xfd7zXZ\0", "xz"),
        (b"\x1f\x8b", "damaged part"),
        (b'{"format":1,"time":NaN}', "no whole"),
        (b'{"format":1,"time":5,"nodes":7}', "1 damaged snapshot"),
        (b'{"format":1,"time":5,"findings":[[],{"kind":[]}]}', "1 damaged snapshot"),
        (b'{"format":1,"time":5,"x":' + b"[" * 200000, "1 incomplete snapshot"),
        (b'{"format":1,"time":5,"x":[' + b"[]," * 2100000 + b"[]]}", "too large"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_is_no_recording_says_why(opened, data, message):
    with pytest.raises(Problem, match=message):
        opened(data)


def test_a_path_that_cannot_be_read(tmp_path):
    for path, message in ((tmp_path / "none", "No such file"), (tmp_path, "Is a directory")):
        with pytest.raises(UsageError, match=message):
            Recording(str(path))


def test_the_limits(opened, monkeypatch):
    monkeypatch.setattr(scanner, "LONGEST_LINE_BYTES", MIB)
    monkeypatch.setattr(reader, "LONGEST_BARREN_BYTES", 4 * MIB)
    monkeypatch.setattr(reader, "MOST_SNAPSHOTS", 3)
    wide = opened(line(0) + line(1, 2 * MIB) + line(2))
    assert (numbers(wide), wide.skipped) == ([0, 2], "skipped 1 line too large to be a snapshot")
    bomb = opened(members([line(0)]) + members([b" " * MIB]) * 4000 + members([line(1)]))
    assert numbers(bomb) == [0] and "4 MiB went by without a snapshot" in bomb.skipped
    many = opened(b"".join(lines(5)))
    assert numbers(many) == [0, 1, 2] and "over 3 snapshots" in many.skipped
    with pytest.raises(Problem, match="4 MiB went by"):
        Recording("/dev/zero")


def test_a_file_emptied_under_the_reader(opened):
    recording = opened(members(lines(3)))
    os.truncate(recording.path, 0)
    with pytest.raises(Problem, match="has changed since it was opened"):
        recording.load(1)
