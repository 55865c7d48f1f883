"""The command as scripts use it: formats, flags and exit statuses."""

import csv
import gzip
import json
import re
import signal
import subprocess
import sys

import pytest

from raytop import cli
from raytop.options import VIEWS
from tests.support import RAYTOP, raytop_env, run_raytop
from tests.support.staging import LONG_AGO, Stage

HOSTILE = "=cmd|' /c x'!A1;@SUM(1) \x1b]0;title\x07\x1b[2J\"a\"\nb=c"

# Scripts rely on these. Fields may be added; none may be renamed or removed.
PROMISED = {
    "": "format time cluster nodes jobs actor_counts actors train_runs findings sources",
    "cluster": "ray_version resources",
    "nodes": "id hostname ip state head age_s cpu_percent mem_used_bytes mem_total_bytes gpus rdma",
    "nodes.gpus": "index name util_percent mem_used_bytes mem_total_bytes power_watts "
    "power_limit_watts temperature_c owners processes",
    "nodes.gpus.owners": "job_id actor_id name class_name share",
    "nodes.gpus.processes": "pid mem_bytes",
    "jobs": "id submission_id status entrypoint",
    "actors": "id class_name name state restarts cpu_percent mem_bytes gpu_mem_bytes",
    "train_runs": "name state ranks",
    "train_runs.ranks": "rank blocked_s sync_s transfer_s",
    "findings": "kind severity subject message",
    "sources": "name ok age_s error",
}


@pytest.fixture
def stage():
    with Stage() as staged:
        yield staged


@pytest.fixture
def call(stage, capfd, monkeypatch):
    monkeypatch.setattr("raytop.stdio.speaks_utf8", lambda: True)

    def called(*flags, status=0):
        common = ["--master", stage.url, "--timeout", "600", "--since", LONG_AGO]
        assert cli.main([*common, *flags]) == status
        return capfd.readouterr()

    return called


def table(printed):
    return list(csv.DictReader(printed.out.splitlines()))


def test_json_has_the_promised_fields(call):
    snapshot = json.loads(call("--json", "--view", "train").out)
    for path, names in PROMISED.items():
        record = snapshot
        for name in filter(None, path.split(".")):
            record = record[name][0] if isinstance(record[name], list) else record[name]
        assert set(names.split()) <= set(record), path
    assert snapshot["format"] == 1
    assert snapshot["cluster"]["resources"]["GPU"] == {"used": 8, "total": 16}


def test_text_tells_which_gpu_whose_and_why(call):
    printed = call("--once").out
    assert re.search(r"Ray 2\.61\.0 .* 3 alive, 1 dead +\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", printed)
    assert re.search(r"3 +\[#{3}\.{7}\] +31 +\[#+\.+\] 60/80 +256 +50C +rl/policy-3", printed)
    assert re.search(r"\n  7 +\? +\[\.+\] +0/80 +\? +\? +free", printed)
    assert "8/16 allocated, 70% busy" in printed
    assert "gpu-a:6 holds 51G" in printed


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("form", ["text", "json", "csv", "log"])
def test_text_from_a_cluster_stays_text(stage, call, view, form):
    with stage.actor(name="policy-3") as row:
        row.update(name=HOSTILE, class_name=HOSTILE)
    with stage.node("gpu-a") as node:
        node["hostname"] = node["gpus"][0]["name"] = HOSTILE
    with stage.editing("/api/jobs/") as jobs:
        jobs[0].update(entrypoint=HOSTILE, message=HOSTILE, submission_id=HOSTILE)
    printed = call("--view", view, "--format", form)
    assert all(each.isprintable() for each in printed.out.split("\n"))
    assert "u001b" not in printed.out
    if form == "csv":
        cells = [cell for row in table(printed) for cell in row.values()]
        assert not [cell for cell in cells if re.search("(^|;)[=+@-]", cell)]
    if form == "log":
        pair = r' \w+=("(\\.|[^"\\])*"|[^ "=]+)'
        assert all(re.fullmatch(rf"\S+Z \w+({pair})+", each) for each in printed.out.splitlines())


def test_csv_has_one_header_and_plain_numbers(call):
    rows = table(call("--format", "csv", "--view", "gpus", "-n", "2", "-i", "0.05"))
    assert len(rows) == 32
    assert (rows[0]["gpu"], rows[0]["util_percent"], rows[0]["gram_bytes"]) == (
        "gpu-a:0",
        "97",
        "83781222400",
    )
    assert rows[7]["util_percent"] == ""


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--sort util --filter gpu-a", "a:2 a:0 a:1 a:3 a:4 a:5 a:6 a:7"),
        ("--sort=-gpu --filter index<2", "b:1 b:0 a:1 a:0"),
        ("--sort=-util --filter gpu-a", "a:4 a:5 a:6 a:3 a:1 a:0 a:2 a:7"),
        ("--filter POLICY-3", "a:3"),
        ("--filter util<50_gram>20G", "a:3 a:6"),
        ("--filter job=rl_!policy", "b:0 b:1"),
        ("--filter gram>70", "a:0"),
        ("--filter util_==_97", "a:0"),
        ("--filter util=?", "a:7"),
        ("--job train", "b:2 b:3"),
        ("--job 04000000", "b:2 b:3"),
    ],
)
def test_filter_sort_and_job_hold_in_every_format(call, flags, expected):
    flags = ["--view", "gpus", *(each.replace("_", " ") for each in flags.split())]
    expected = ["gpu-" + name for name in expected.split()]
    assert [row["gpu"] for row in table(call(*flags, "--format", "csv"))] == expected
    assert re.findall(r"^gpu-\S+", call(*flags, "--once").out, re.M) == expected
    nodes = json.loads(call(*flags, "--json").out)["nodes"]
    assert [f"{n['hostname']}:{gpu['index']}" for n in nodes for gpu in n["gpus"]] == expected


@pytest.mark.parametrize(
    "wanted", ["rank=1", "f39bd834", "gpu=3", "sft rank>0",
               "run_id=d3525c72160c46989acc383688595b4b !rank=0",
               "node=gpu-b type=worker h100 gpu=3"],
)  # fmt: skip
def test_train_filters(call, wanted):
    (run,) = json.loads(call("--view", "train", "--filter", wanted, "--json").out)["train_runs"]
    assert [each["rank"] for each in run["ranks"]] == [1]


def test_heavy_data_is_fetched_only_for_the_actors_that_are_printed(stage, call):
    (actor,) = json.loads(call("--view", "actors", "--filter", "policy-3", "--json").out)["actors"]
    assert (actor["cpu_percent"], actor["mem_bytes"], actor["method"]) == (0.4, 123248640, "run")
    assert stage.requests[-1][0].endswith(f"ids={actor['id']}")


def test_sorting_on_a_statistic_fetches_it_for_all(call):
    rows = table(call("--view", "actors", "--sort", "mem", "--format", "csv"))
    sizes = [int(row["mem_bytes"]) for row in rows if row["state"] == "ALIVE"]
    assert len(sizes) == 18
    assert sizes == sorted(sizes, reverse=True)


def test_a_filter_takes_a_state_as_it_is_shown(call):
    assert (
        len(table(call("--view", "actors", "--filter", "state=pending", "--format", "csv"))) == 121
    )


def test_check(call):
    call("--check", status=2)
    call("--check", "--ignore", "node_dead", status=1)
    call("--check", "--job", "train", status=0)
    call("--check", "--job", "crash", status=1)
    assert "no job 'nobody'" in call("--check", "--job", "nobody", status=3).err


def test_a_partial_snapshot_is_printed_and_says_what_it_lacks(stage, call):
    stage.replies["http://127.0.0.1:8265/api/jobs/"][0] = 500
    printed = call("--once")
    assert "03000000/policy-3" in printed.out
    assert "The jobs are unknown" in printed.out
    assert printed.err.startswith("raytop: jobs: ")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--sort nothing", "no column 'nothing'. It has node,"),
        ("--filter nothing=1", "no column 'nothing'"),
        ("--filter util>abc", "needs a number"),
        ("--filter mem>70", "such as 20G"),
        ("--filter status>running", "needs a number"),
        ("--view train --filter cores>0", "no column 'cores'"),
        ("--record=", "is empty"),
        ("--job nobody -n 2 -i 0.05", "no job 'nobody'"),
        ("--ignore nothing", "no kind 'nothing'"),
        ("-i 0", "must be from"),
        ("-i nan", "not a time"),
        ("-n 0", "whole number"),
        ("--once --batch", "give one"),
        ("--demo", "give one"),
        ("--report", "--replay"),
        ("--token-file /nonexistent", "No such file"),
        ("--record /nonexistent/file", "No such file"),
        ("--job nobody", "There are rl, train"),
    ],
)
def test_a_wrong_call(call, flags, words):
    printed = call(*flags.split(), status=2)
    assert words in printed.err
    assert (printed.out, printed.err.count("\n")) == ("", 1)


def test_a_recording_is_whole_whatever_was_shown(call, tmp_path, capfd):
    path = str(tmp_path / "run.jsonl.gz")
    call("--record", path, "-n", "2", "-i", "0.05", "--view", "jobs", "--job", "crash")
    with gzip.open(path) as lines:
        assert [len(json.loads(each)["nodes"]) for each in lines] == [4, 4]
    assert cli.main(["--replay", path, "--once", "--view", "gpus"]) == 0
    assert "rl/policy-3" in capfd.readouterr().out
    assert cli.main(["--replay", path, "--check"]) == 2
    assert cli.main(["--replay", path, "--report", "--json"]) == 0


@pytest.mark.parametrize("form", ["text", "csv", "log", "top-cluster"])
def test_the_demo_is_marked(form, capfd):
    assert cli.main(["--demo", "2", "--once", "--format", form, "--timeout", "600"]) == 0
    assert "DEMO" in capfd.readouterr().out


@pytest.mark.parametrize("locale", [{"LC_ALL": "C"}, {"LC_ALL": "", "LC_CTYPE": "", "LANG": "C"}])
def test_outside_utf8_all_is_ascii(stage, locale):
    done = run_raytop("--master", stage.url, "--timeout", "60", env=locale)
    assert "rl/??????????" in done.stdout
    assert max(done.stdout) < "\x7f"


def test_printing_imports_no_curses(stage):
    script = (
        "import sys, raytop.cli as c; c.main(sys.argv[1:]); print('curses' in str(sys.modules))"
    )
    command = [sys.executable, "-c", script, "--master", stage.url, "--once", "--timeout", "60"]
    printed = subprocess.check_output(command, env=raytop_env())
    assert b"policy-3" in printed
    assert printed.endswith(b"False\n")


@pytest.mark.parametrize("ending", ["pipe", signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_batch_ends_quietly(stage, ending):
    command = [*RAYTOP, "--master", stage.url, "--batch", "--json", "-i", "0.1"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=raytop_env(), stdout=pipe, stderr=pipe) as batch:
        assert json.loads(batch.stdout.readline())["nodes"]
        if ending == "pipe":
            batch.stdout.close()
        else:
            batch.send_signal(ending)
            assert all(json.loads(each) for each in batch.stdout)
        assert (batch.wait(60), batch.stderr.read()) == (0, b"")
