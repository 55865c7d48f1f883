"""--record in a batch: nothing that happens to the output, or to the file's name, stops it."""

import contextlib
import gzip
import json
import os
import signal
import subprocess

import pytest

from raytop import export
from raytop.demo import Demo, faults
from raytop.model import Cluster, Job, Node
from raytop.output import outlet
from raytop.recording import Recorder, Recording
from tests.support import RAYTOP, raytop_env, run_raytop, wait_for


@contextlib.contextmanager
def recording(path, *flags, **streams):
    with Demo() as demo:
        command = [*RAYTOP, "--master", demo.url, "--timeout", "60", "--record", str(path), *flags]
        with subprocess.Popen(command, env=raytop_env(), **streams) as child:
            try:
                yield child
            finally:
                child.kill()


def lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


@pytest.mark.parametrize("reader", ["stalled", "gone"])
def test_the_recording_outlasts_the_outputs_reader(reader, tmp_path):
    path = tmp_path / "run.jsonl"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with recording(path, "--json", "-i", "0.05", **pipes) as child:
        if reader == "gone":
            child.stdout.close()
        wait_for(lambda: lines(path) >= 6, "more snapshots than a pipe holds")
        assert path.stat().st_size > 4 * 65536
        child.send_signal(signal.SIGTERM)
        assert child.wait(60) == 0


def test_an_outlet_drops_whole_pieces_when_too_much_waits(monkeypatch):
    monkeypatch.setattr(outlet, "MOST_WAITING_BYTES", 250_000)
    reading, writing = os.pipe()
    stalled = outlet.Outlet(writing)
    for letter in b"abcde":
        stalled.write(bytes([letter]) * 100_000)
    with open(reading, "rb") as pipe:
        assert pipe.read(300_000) == b"a" * 100_000 + b"b" * 100_000 + b"c" * 100_000
        stalled.drain(60)
        os.close(writing)
        assert (pipe.read(), stalled.dropped) == (b"", 2)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
@pytest.mark.parametrize(("flag", "status"), [("--once", 1), ("--check", 3)])
def test_one_snapshot_that_was_not_stored_is_a_failure(flag, status):
    done = run_raytop("--demo", flag, "--timeout", "60", "--record", "/dev/full")
    assert (done.returncode, "space" in done.stderr) == (status, True)


def test_an_error_at_the_first_look_does_not_end_the_window():
    with Demo(scenario="healthy") as demo:
        demo.inject(faults.status(503))
        flags = ["--master", demo.url, "--check", "--window", "5", "--timeout", "60"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen([*RAYTOP, *flags], env=raytop_env(), **pipes) as child:
            assert b"503" in child.stderr.readline()
            demo.heal()
            child.communicate(timeout=120)
    assert child.returncode == 0


def snapshot(number):
    return export.to_json(Cluster(1.8e9 + number, nodes=(Node("a", "a"),), jobs=(Job("01"),)))


@pytest.mark.parametrize("name", ["run.jsonl", "run.jsonl.gz"])
@pytest.mark.parametrize("away", [os.unlink, lambda path: os.rename(path, f"{path}.1")])
def test_a_file_that_is_deleted_or_rotated_is_opened_anew(name, away, tmp_path):
    path = str(tmp_path / name)
    with contextlib.closing(Recorder(path)) as recorder:
        recorder.write(snapshot(0))
        away(path)
        recorder.write(snapshot(1))
    with contextlib.closing(Recording(path)) as replay:
        assert [each.time for each in replay] == [1.8e9 + 1]


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_a_replay_follows_a_file_that_grows_even_from_half_a_snapshot(pack, tmp_path):
    path, pieces = tmp_path / "run", [pack(snapshot(n).encode()) for n in range(3)]
    path.write_bytes(pieces[0] + pieces[1][:-40])
    with contextlib.closing(Recording(str(path))) as replay:
        assert len(list(replay)) == 1 and replay.skipped and not replay.follow()
        with path.open("ab") as file:
            file.write(pieces[1][-40:] + pieces[2])
        assert replay.follow()
        assert [each.time - 1.8e9 for each in replay] == [0, 1, 2]
        assert (replay.skipped, replay.progress, replay.follow()) == (None, 1, False)


def test_an_old_recordings_credentials_are_masked(tmp_path):
    fields = json.loads(snapshot(0))
    fields["jobs"][0]["entrypoint"] = "HF_TOKEN=abcdefgh python a.py --max-tokens 4096"
    (tmp_path / "run").write_text(json.dumps(fields))
    shown = json.loads(run_raytop("--replay", tmp_path / "run", "--json").stdout)
    assert shown["jobs"][0]["entrypoint"] == "HF_TOKEN=*** python a.py --max-tokens 4096"
