import gzip
import os
import resource
import stat
import threading

import pytest

from raytop.errors import Problem, UsageError
from raytop.model import Finding
from raytop.recording import LivePast, Recorder, Recording
from tests.recording.test_reader import START, line, numbers, snapshot

NAMES = ["run.jsonl", "run.jsonl.gz"]


def record(path, *which):
    recorder = Recorder(str(path))
    for n in which:
        recorder.write(line(n).decode())
    recorder.close()


def text_of(path):
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


@pytest.mark.parametrize("name", NAMES)
def test_a_recording_is_private_and_is_the_json_lines(tmp_path, name):
    path = tmp_path / name
    record(path, 0, 1)
    record(path, 2)
    assert text_of(path) == line(0) + line(1) + line(2)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("name", NAMES)
def test_a_later_run_appends_after_a_torn_tail(tmp_path, name):
    path = tmp_path / name
    record(path, 0, 1)
    os.truncate(str(path), path.stat().st_size - 40)
    record(path, 2, 3)
    recording = Recording(str(path))
    assert numbers(recording) == [0, 2, 3] and recording.skipped
    recording.close()


@pytest.mark.parametrize("name", NAMES)
def test_a_full_disk_leaves_no_half_line_and_recording_resumes(tmp_path, name):
    path = tmp_path / name
    recorder = Recorder(str(path))
    recorder.write(line(0).decode())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 50, limits[1]))
    try:
        with pytest.raises(Problem, match=r"cannot record to .*File too large"):
            recorder.write(line(1).decode())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    recorder.write(line(2).decode())
    recorder.close()
    assert text_of(path) == line(0) + line(2)


@pytest.mark.parametrize(
    "name, data, message",
    [
        ("a.gz", line(0), "does not hold gzip data"),
        ("a.jsonl", gzip.compress(line(0)), "holds gzip data"),
        ("a.tar.gz", gzip.compress(b"file" + bytes(508)), "not a recording"),
        ("model.pt", b"PK\x03\x04\0\0", "not a recording"),
    ],
    ids=["plain as gzip", "gzip as plain", "archive", "binary"],
)
def test_another_kind_of_file_is_left_alone(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UsageError, match=message):
        Recorder(str(tmp_path / name))
    assert (tmp_path / name).read_bytes() == data


def test_a_path_that_cannot_be_written_is_known_at_once(tmp_path):
    os.mkfifo(str(tmp_path / "fifo"))
    for name, message in (("no/run", "No such file"), ("", "directory"), ("fifo", "nothing reads")):
        with pytest.raises(UsageError, match=message):
            Recorder(str(tmp_path / name))


def test_the_live_past_stays_under_its_cap_and_is_held_by_time():
    past = LivePast(cap_bytes=20000)
    with pytest.raises(Problem):
        past.load(0)
    warning = (Finding("disk_full", "warning", "a", "full"),)
    for n in range(100):
        past.add(START + 10 * n, line(n, 2000).decode(), warning if n >= 95 else ())
        assert past.size_bytes <= 20000
    assert 10 <= len(past) <= 20
    assert past.load(past.index_at(START + 935)) == snapshot(93, 2000)
    assert past.load(past.index_at(START)) == snapshot(100 - len(past), 2000)
    assert past.time_at(past.next_finding(0)) == START + 950
    assert past.load(500) == snapshot(99, 2000)


def test_the_live_past_is_read_while_it_is_written():
    past = LivePast(cap_bytes=5000)

    def add(which):
        for n in which:
            past.add(START + 10 * n, line(n).decode(), ())

    add([0])
    writer = threading.Thread(target=add, args=(range(1, 1500),))
    writer.start()
    times = []
    while writer.is_alive():
        times.append(past.load(len(past) - 1).time)
    assert set(times) <= {START + 10 * n for n in range(1500)}
    assert past.load(len(past) - 1) == snapshot(1499)
