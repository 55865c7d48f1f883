import contextlib
import gzip
import io
import json
import os
import subprocess

import pytest

from raytop import connect, options
from raytop.errors import UsageError
from raytop.logs import excerpt
from raytop.model import Cluster, Source, Sources
from raytop.output import printer
from raytop.polling.poller import OnDemand
from raytop.sources.followed_file import MOST_FILES, FollowedFile, logs_among
from tests.logs.samples import (
    CAUGHT,
    GLOO,
    SEGFAULT,
    TIME_LIMIT,
    actor_died,
    avalanche,
    chatter,
    rank,
    steps,
    trace,
    under,
    worker,
)
from tests.logs.test_progress import bar
from tests.support import FakeClock, run_raytop
from tests.support.screens import InProcess, opener

CRASH = steps(0, 9) + trace("KeyError: 'y'")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.log"


@contextlib.contextmanager
def following(path, *flags):
    """Gives a function that takes the next snapshot, and the monitor."""
    clock = FakeClock()
    parsed = options.parse(["--log", str(path), "--timeout", "60", *flags])
    with contextlib.closing(connect.open_monitor(parsed, clock)) as monitor:

        def look(**on_demand):
            clock.advance(5)
            return monitor.snapshot(OnDemand(**on_demand))

        yield look, monitor


def job_in(path, data):
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    with following(path) as (look, _):
        (job,) = look().jobs
    return job


@pytest.mark.parametrize(
    "data",
    [
        CRASH,
        "\ufeff" + CRASH.replace("\n", "\r\n\r\n"),
        under(" 3: ", CRASH),
        under("[default0]:", CRASH),
        gzip.compress(CRASH.encode()),
        bytes(50_000) + b"\n" + CRASH.encode(),
        steps(0, 9).encode() + bytes(2_000_000) + trace("KeyError: 'y'").encode() + bytes(600_000),
        b"caf\xe9\n" + CRASH.encode(),
        "x" * 2_000_000 + "\n" + CRASH,
        CRASH.rstrip("\n").replace("\n", "\r"),
    ],
    ids="plain windows srun torchrun gzip hole holes latin-1 endless returns".split(),
)
def test_a_log_gives_the_same_answer_however_it_was_saved(path, data):
    job = job_in(path, data)
    assert (job.status, job.error, job.error_kind) == ("FAILED", "KeyError: 'y'", "exception")
    assert (job.title, job.progress.step, job.cause.frame) == ("out.log", 8, "main (train.py:11)")


@pytest.mark.parametrize(
    "data, words",
    [
        (b"", "is empty"),
        (bytes(range(256)) * 40, "is binary"),
        (CRASH.encode("utf-16"), "UTF-16"),
        (b"\xfd7zXZ\0", "packed with xz"),
        (None, "No such file"),
    ],
    ids="empty binary utf-16 xz missing".split(),
)
def test_what_is_no_log_gets_a_clear_message(path, data, words):
    if data is not None:
        path.write_bytes(data)
    done = run_raytop("--why", "--log", path)
    assert done.returncode != 0
    assert words in done.stderr and "Traceback" not in done.stderr


def test_why_needs_no_cluster(path):
    path.write_text(CRASH)
    assert "KeyError: 'y'" in run_raytop("--why", "--log", path).stdout
    (job,) = json.loads(run_raytop("--why", "--json", "--log", path).stdout)["jobs"]
    assert job["diagnosis"]["state"] == "failed"


@pytest.mark.parametrize(
    "text, words",
    [
        (trace("KeyError: 'y'") + chatter(100_000), "KeyError"),
        (worker(52, SEGFAULT) + worker(51, steps(0, 50_000)) + actor_died(52), "Segmentation"),
        (rank(2, trace("KeyError: 'y'")) + rank(1, trace(GLOO)) * 10_000, "KeyError"),
    ],
    ids="chatter steps echoes".split(),
)
def test_a_cause_far_from_the_end_is_found(path, text, words):
    assert len(text) > 4 * excerpt.CHUNK_BYTES * excerpt.TAIL_CHUNKS
    assert words in job_in(path, chatter(9000) + text).error


def test_an_ending_is_found_before_a_long_summary(path):
    text = "".join(f"[ROUND {n}]\n" for n in range(1, 5001)) + "Run finished 5000 rounds in 9s\n"
    job = job_in(path, text + "".join(f"round {n}: 0.123456789012\n" for n in range(20_000)))
    assert (job.status, job.progress.step) == ("SUCCEEDED", 5000)


def test_a_bar_that_is_cut_keeps_its_title():
    text = "".join(bar("Preprocessing data", n, 20_000, 1) for n in range(20_000))
    kept = excerpt.Excerpt()
    kept.read(io.BytesIO(text.encode()))
    assert {line[:13] for line in kept.text().splitlines()} == {"", "Preprocessing"}


def test_steps_that_are_far_apart_are_found(path):
    between = ("the model's answer " * 100 + "\n") * 400
    job = job_in(path, between.join(f"epoch 0, step {n}\n" for n in range(5)) + between)
    assert job.progress.step == 4


def test_errors_that_the_job_survived_are_no_failure(path):
    job = job_in(path, "".join(CAUGHT + steps(n, n + 100) for n in range(0, 30_000, 100)))
    assert (job.status, job.error, job.progress.step) == (None, None, 29_999)


def test_a_file_is_followed_as_it_grows_and_when_it_is_replaced(path):
    path.write_text(steps(0, 5))
    with following(path) as (look, monitor):
        assert look().jobs[0].progress.step == 4
        with path.open("a") as file:
            file.write(steps(5, 9) + trace("KeyError: 'y'")[:-9])
            file.flush()
            assert look().jobs[0].progress.step == 8
            file.write(trace("KeyError: 'y'")[-9:])
        assert look().jobs[0].error == "KeyError: 'y'"
        look(log=("job", "out.log"))
        assert monitor.poller.value("log").streams[0].lines[-1] == "KeyError: 'y'"
        path.write_text(steps(100, 300))  # the same inode, and longer
        assert (look().jobs[0].error, look().jobs[0].progress.step) == (None, 299)
        path.unlink()
        (source,) = look().sources
        assert not source.ok and "No such file" in source.error


@pytest.mark.parametrize(("trials", "is_told"), [("1 PENDING", 1), ("1 RUNNING | 1 PENDING", 0)])
def test_rays_warning_is_told_while_no_trial_has_started(path, trials, is_told):
    text = f"(autoscaler +8s) Error: No available node types can fulfill\nTrial status: {trials}\n"
    assert len(job_in(path, text).diagnosis.also) == is_told


def test_the_error_of_the_run_before_is_shown_unless_it_is_this_ones_too(path):
    text, said = CRASH + "nohup: ignoring input\n", "an earlier run failed with: KeyError"
    assert job_in(path, text + steps(0, 3)).diagnosis.also[-1].startswith(said)
    assert not job_in(path, text + CRASH).diagnosis.also[-1].startswith(said)


@pytest.mark.parametrize(("then", "is_told"), [("", 1), (TIME_LIMIT, 1), (steps(0, 3), 0)])
@pytest.mark.parametrize(
    ("heading", "warning"),
    [
        ("(autoscaler +2m) Error:", "No available node types can fulfill resource request."),
        ("(raylet) file_system_monitor.cc:9:", "/tmp/ray/a is over 95% full"),
    ],
)
def test_rays_warning_is_told_unless_the_job_went_on(path, heading, warning, then, is_told):
    diagnosis = job_in(path, f"Making the workers\n{heading} {warning}\n{then}").diagnosis
    assert diagnosis.also == (f"Ray has warned every job: {warning}",) * is_told


def test_a_growing_file_has_its_earlier_runs_counted_once(path):
    path.write_text(CRASH + "nohup: ignoring input\n")
    with following(path) as (look, _), path.open("a") as file:
        for step in range(3):
            assert look().jobs[0].log_facts.earlier_runs == ("failed",)
            file.write(steps(step, step + 1))
            file.flush()


def test_a_search_that_runs_out_of_time_says_so_and_reads_the_end(path):
    path.write_text(chatter(100_000) + CRASH)
    file = FollowedFile(str(path))
    file.refresh(within_s=0)
    assert "raise --timeout" in file.note
    assert file.excerpt.tail().endswith(CRASH)


def test_a_file_on_another_machine_is_read_by_commands_and_only_once(path):
    received = []

    def run(argv):
        received.append(subprocess.check_output(argv))
        return received[-1]

    path.write_text("a\n")
    file = FollowedFile(str(path), run=run)
    assert file.refresh(9) and not file.refresh(9)
    with path.open("a") as more:
        more.write("b\n")
    assert file.refresh(9)
    assert (file.excerpt.tail(), received[-1]) == ("a\nb\n", b"b\n")


@pytest.mark.parametrize("order", [1, -1])
def test_a_jobs_two_files_are_read_in_either_order(tmp_path, order):
    (tmp_path / "a.out").write_text(steps(0, 500) + "Job finished\n")
    (tmp_path / "a.err").write_text(trace("KeyError: 'y'"))
    first, second = (tmp_path / name for name in ("a.out", "a.err")[::order])
    with following(first, "--log", str(second)) as (look, _):
        (job,) = look().jobs
    assert (job.error, job.progress.step, job.log_facts.ending) == ("KeyError: 'y'", 499, "failed")


@pytest.mark.parametrize(("out", "ending"), [(steps(0, 9), None), ("Starting\n", "failed")])
def test_a_shells_complaint_in_stderr_ends_no_job_that_made_steps(tmp_path, out, ending):
    (tmp_path / "a.out").write_text(out)
    (tmp_path / "a.err").write_text("a.sh: line 9: module: command not found\n")
    with following(tmp_path) as (look, _):
        (job,) = look().jobs
    assert (job.log_facts.ending, job.status == "FAILED") == (ending, bool(ending))
    assert "command not found" in (job.error or job.log_facts.last_error.line)


@pytest.mark.parametrize(
    ("limit", "is_told"), [("10:09:00", True), ("10:00:40", False), ("15:45:40", False)]
)
def test_a_long_silence_before_the_time_limit_is_told(path, limit, is_told):
    text = "".join(f"2026-01-02 10:00:0{n} step {n} loss 0.5\n" for n in range(9))
    text += "srun: Job step aborted\n"
    text += f"error: *** JOB 7 ON a CANCELLED AT 2026-01-02T{limit} DUE TO TIME LIMIT ***\n"
    diagnosis = job_in(path, text).diagnosis
    assert ("rule out a hang" in diagnosis.advice) == is_told
    assert any("dated at least 8m" in each for each in diagnosis.evidence) == is_told


def job_in_two_files(folder, out, err, out_age_s, err_age_s):
    for name, text, age_s in (("a.out", out, out_age_s), ("a.err", err, err_age_s)):
        (folder / name).write_text(text)
        os.utime(folder / name, (0, FakeClock().wall() - age_s))
    with following(folder) as (look, _):
        (job,) = look().jobs
    return job


@pytest.mark.parametrize(
    ("then", "out_age_s", "has_failed"),
    [("", 0, False), ("", 590, True), ("Copying the results\n", 0, True)],
)
def test_steps_long_after_a_traceback_in_stderr_are_a_later_programs(
    tmp_path, then, out_age_s, has_failed
):
    job = job_in_two_files(tmp_path, steps(0, 9) + then, trace("KeyError: 'y'"), out_age_s, 600)
    assert (job.status == "FAILED") == has_failed
    assert "KeyError: 'y'" in " ".join((job.diagnosis.summary, *job.diagnosis.also))


def test_a_stdout_that_was_copied_later_does_not_undo_slurms_word(tmp_path):
    err = trace("KeyError: 'y'") + "srun: error: a: task 0: Exited with exit code 1\n"
    assert job_in_two_files(tmp_path, steps(0, 9), err, 0, 600).error == "KeyError: 'y'"


@pytest.mark.parametrize(("out_age_s", "ending"), [(600, None), (9, "finished")])
def test_done_long_before_the_steps_was_said_of_a_stage(tmp_path, out_age_s, ending):
    job = job_in_two_files(tmp_path, "Exit code: 0\n", steps(0, 9), out_age_s, 0)
    assert job.log_facts.ending == ending


@pytest.mark.parametrize(("out_age_s", "is_told"), [(540, True), (1, False)])
def test_a_silent_stderr_is_no_hang_while_stdout_goes_on(tmp_path, out_age_s, is_told):
    out = "".join(f"2026-01-02 10:00:0{n} step {n} loss 0.5\n" for n in range(9))
    err = "2026-01-02 10:00:00 WARNING no cache\n"
    err += "error: *** JOB 7 ON a CANCELLED AT 2026-01-02T10:09:00 DUE TO TIME LIMIT ***\n"
    advice = job_in_two_files(tmp_path, out, err, out_age_s, 0).diagnosis.advice
    assert ("rule out a hang" in advice) == is_told


def test_a_pause_is_a_share_of_the_step_that_it_lengthens(path):
    line = "2026-01-02 10:0{}:0{} step {} loss 0.5\n"
    rounds = ("".join(line.format(m, s, 10 * m + s) for s in range(10)) for m in range(4))
    said = "of a step with its pauses (6s): evaluation 5s (83%)"
    assert said in job_in(path, "Running evaluation\n".join(rounds)).diagnosis.evidence


@pytest.mark.parametrize("end", ["", "INFO : Run finished 3 rounds in 9.5s\n"])
@pytest.mark.parametrize("results", [0, 1])
def test_rounds_in_which_every_client_failed_are_no_success(path, end, results):
    lap = "INFO : [ROUND {}]\nINFO : aggregate_fit: received {} results and 2 failures\n"
    text = lap.format(1, 2) + lap.format(2, results) + lap.format(3, results) + end
    headline = job_in(path, text).diagnosis.summary
    assert ("but every client FAILED in its last 2 rounds" in headline) == (results == 0)


def test_a_bar_that_begins_again_for_each_item_shows_life(path):
    text = "".join(bar("", n, 9, 2) + "\n" for n in (*range(10), *range(5)))
    assert "a bar that moves" in job_in(path, text).diagnosis.summary


@pytest.mark.parametrize("text", ["a\n", steps(0, 2) + "a\n" * 9, steps(0, 2) + "Evaluating\n" * 9])
def test_a_log_that_was_just_written_is_given_no_silence_of_zero(path, text):
    path.write_text(text)
    os.utime(path, (0, FakeClock().wall() + 4.8))
    with following(path) as (look, _):
        diagnosis = look().jobs[0].diagnosis
    assert diagnosis.evidence and " 0s" not in " ".join((diagnosis.summary, *diagnosis.evidence))


def test_a_stalled_logs_last_line_is_quoted(path):
    path.write_text(steps(1, 8) + "Got SIGUSR1, leaving\n")
    os.utime(path, (0, path.stat().st_mtime - 7200))
    assert "ago: Got SIGUSR1, leaving" in run_raytop("--why", "--log", str(path)).stdout


def test_torchs_word_of_host_memory_is_quoted_whole(path):
    error = "RuntimeError: [enforce fail at alloc_cpu.cpp:9] err == 0. DefaultCPUAllocator: can't "
    error += "allocate memory: you tried to allocate 57600000000 bytes. Error code 12 (No memory)"
    assert job_in(path, trace(error)).diagnosis.summary.endswith(error)


@pytest.mark.parametrize("said", ["The node is low on memory", "Over 95% of the memory on node a"])
def test_rays_report_on_memory_is_shortened(path, said):
    error = f"ray.RayOutOfMemoryError: {said}. The top consumers are:" + " 81 9GiB python" * 20
    assert job_in(path, trace(error)).diagnosis.summary.endswith(said)


def test_a_folder_is_its_logs_and_nothing_else(tmp_path):
    with pytest.raises(UsageError, match="holds no log"), following(tmp_path):
        pass
    for number, error in enumerate([GLOO, "KeyError: 'y'", GLOO]):
        (tmp_path / str(number)).mkdir()
        (tmp_path / str(number) / "stderr.log").write_text(rank(number, trace(error)))
    (tmp_path / "train.py").write_text(trace("OSError: in a docstring"))
    (tmp_path / "state").write_bytes(b"\x80\x02}q\x00.")
    assert len(logs_among([str(tmp_path)])) == 3
    with following(tmp_path) as (look, _):
        (job,) = look().jobs
    assert (job.title, job.cause.rank, job.cause.followers) == (tmp_path.name, 1, 2)
    for number in range(MOST_FILES):
        (tmp_path / f"{number}.out").write_text("a")
    with pytest.raises(UsageError, match="more than 256 logs"):
        logs_among([str(tmp_path)])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_pipe_is_read_and_gives_no_age(pack):
    reading, writing = os.pipe()
    os.write(writing, pack(steps(0, 9).encode()))
    os.close(writing)
    with open(reading, "rb"), following(f"/dev/fd/{reading}") as (look, _):
        progress = look().jobs[0].progress
    assert (progress.step, progress.age_s) == (8, None)


def test_a_dash_is_stdin():
    assert "stdin FAILED: KeyError" in run_raytop("--why", "--log", "-", input=CRASH).stdout


def test_a_gzip_without_its_end_is_read_as_far_as_it_goes(path):
    path.write_bytes(gzip.compress(CRASH.encode())[:-8])
    with following(path) as (look, _):
        cluster = look()
    assert cluster.jobs[0].error == "KeyError: 'y'"
    assert "cut short" in cluster.sources[0].note


def test_one_rank_is_found_among_thousands_of_its_victims(path):
    job = job_in(path, steps(0, 9) + avalanche(4096))
    assert (job.error_kind, job.cause.rank, job.cause.followers) == ("gpu_memory", 1365, 4095)
    assert job.progress.step == 8


def test_a_read_that_runs_out_of_time_says_nothing_of_hosts():
    waiting = Cluster(time=0, sources=(Source(Sources.LOG_FILE, False, error="no answer yet"),))
    said = " ".join(filter(None, printer._troubles(waiting, 2).values()))
    assert "the log was not read within 2 s" in said and "host" not in said


def test_an_epochs_full_bar_is_no_ending(path):
    text = "".join(f"training: 9%|#| {n % 9 + 1}/9 [00:01<00:01, 1.0it/s]\n" for n in range(27))
    job = job_in(path, text)
    assert job.progress[:2] == (9, 9) and job.diagnosis.state != "ended"


@pytest.mark.parametrize(
    ("loss", "said"), [("", "8 of 90 on a progress bar"), (", loss=0.5", "step 8 of 90")]
)
def test_a_bar_with_no_title_and_no_loss_is_not_said_to_count_steps(path, loss, said):
    text = "".join(f" 9%|#| {n}/90 [00:0{n}<01:00, 1.0it/s{loss}]\n" for n in range(9))
    evidence = job_in(path, text + trace("KeyError: 'y'")).diagnosis.evidence
    assert f"the last progress in its log: {said}" in evidence


def test_a_graph_claims_no_span_that_is_unknown(path):
    path.write_text("{'loss': 0.7, 'epoch': 1.9}\n{'loss': 0.5, 'epoch': 2.35}\n")
    with opener(InProcess) as open_screen:
        screen = open_screen("--log", path)
        screen.see("out.log")
        screen.press("Enter")
        screen.see("0.5 to 0.7")
        assert "0.5 to 0.7," not in screen.text()


def test_a_log_in_another_encoding_is_not_binary(path):
    path.write_bytes(("正在训练模型\n" * 50 + steps(0, 5)).encode("gbk"))
    assert "step 4" in run_raytop("--why", "--log", path).stdout


@pytest.mark.parametrize(
    ("log", "may_have_hung"),
    [
        ("Trial status: 8 RUNNING\n", True),
        ("Trial status: 1 TERMINATED | 7 RUNNING\n", False),
        (steps(0, 5), False),
    ],
)
def test_more_time_is_no_help_to_a_job_that_hung(path, log, may_have_hung):
    advice = job_in(path, log + TIME_LIMIT).diagnosis.advice
    assert ("rule out a hang" in advice) == may_have_hung


def test_more_time_is_no_help_to_a_request_that_fits_no_node(path):
    warning = "(autoscaler +1s) Error: No available node types can fulfill resource request\n"
    assert "asks for more" in job_in(path, "Starting\n" + warning + TIME_LIMIT).diagnosis.advice


def test_first_lines_that_come_again_are_not_said_to_prove_a_run(path):
    lap = "Reading the settings\nBuilding the model\nOpening the data\n" + steps(0, 9)
    assert job_in(path, lap * 2).diagnosis.also == (
        "its log starts over at least once, for a new run or in a loop",
    )


def test_a_log_that_just_stops_may_have_come_to_its_end(path):
    path.write_text(steps(0, 8))
    os.utime(path, (0, path.stat().st_mtime - 7200))
    assert "a stall, a long pause, or its end" in run_raytop("--why", "--log", str(path)).stdout


@pytest.mark.parametrize(("status", "is_told"), [("ERROR", True), ("PAUSED", False)])
def test_a_sweep_that_finished_says_why_a_trial_failed(path, status, is_told):
    heading = "ray.exceptions.RayTaskError(KeyError): ray::ImplicitFunc.train() (pid=9, ip=a)"
    raised = trace(heading, "ray/air/event_manager.py:resolve_future") + "KeyError: 'y'\n"
    end = f"Trial status: 3 TERMINATED | 1 {status}\nTotal run time: 9.5 seconds\n"
    (said,) = job_in(path, raised + end).diagnosis.evidence
    assert said.endswith(f"1 {status}" + "; one failed with: KeyError: 'y'" * is_told)


def test_a_log_with_only_an_exit_code_asks_for_the_other_stream(path):
    advice = job_in(path, steps(0, 3) + "Exited with exit code 1.\n").diagnosis.advice
    assert (
        advice == "read the end of its log, and give --log its stderr too, if that is another file"
    )


def test_a_divergence_at_the_same_step_of_an_earlier_epoch_is_not_one_steps(path):
    losses = ("0.5",) * 4 + ("nan",) * 4
    text = "".join(f"Epoch [{n // 3}/9][{n % 3}/3] loss: {x}\n" for n, x in enumerate(losses))
    diagnosis = job_in(path, text).diagnosis
    assert "has DIVERGED" in diagnosis.summary
    assert "since step 1 in epoch 1 or before" in diagnosis.evidence[0]


@pytest.mark.parametrize(("before", "advice"), [("wandb: Synced 5 files", "ask"), ("", "raytop")])
def test_a_sweep_that_has_finished_runs_is_not_suspected_of_a_hang(path, before, advice):
    start = "wandb: Agent Starting Run: a with config:\nwandb:  lr: 0.1\n"
    diagnosis = job_in(path, f"{start}step 9 loss 0.5\n{before}\n{start}{TIME_LIMIT}").diagnosis
    assert diagnosis.advice.startswith(advice)


@pytest.mark.parametrize(("last", "state"), [(100, "unknown"), (103, "stalled")])
def test_a_bar_with_no_total_may_end_at_a_hundred(path, last, state):
    states = (f"\r{n}it [{n // 60:02}:{n % 60:02}, 1.00it/s, loss=0.5]" for n in range(last + 1))
    path.write_text("".join(states))
    os.utime(path, (0, path.stat().st_mtime - 7200))
    (job,) = json.loads(run_raytop("--json", "--log", str(path)).stdout)["jobs"]
    assert job["diagnosis"]["state"] == state


@pytest.mark.parametrize("later_steps", [0, 9])
def test_a_cancelled_job_tells_of_an_error_that_it_had_not_got_over(path, later_steps):
    error = worker(9, trace("KeyError: 'y'", "fit"))
    cancel = TIME_LIMIT.replace(" DUE TO TIME LIMIT", "")
    path.write_text(steps(0, 5) + error + steps(5, 5 + later_steps) + cancel)
    page = run_raytop("--why", "--log", str(path)).stdout
    assert "it was cancelled" in page
    assert ("from Worker in fit (train.py:10): KeyError" in page) == (not later_steps)
