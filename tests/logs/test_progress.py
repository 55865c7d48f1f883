"""Progress from the formats that trainers print, and its age."""

import calendar
import json
import random

import pytest

from raytop.logs.progress import facts_of, follow, progress_of
from tests.support import ROOT


def read(text, **options):
    run_s = options.pop("run_s", None)
    return progress_of(follow(None, text, 1000.0, **options), 1000.0, run_s)


def bar(title, count, total, step_s, extra=""):
    minutes, seconds = divmod(int(count * step_s), 60)
    rate = f"{step_s:.2f}s/it" if count else "?it/s"
    head = f"{title}: " if title else ""
    clock = f"{minutes:02}:{seconds:02}"
    return f"\r{head}{100 * count // total:3}%|#   | {count}/{total} [{clock}<?, {rate}{extra}]"


def verl(step, step_s=98.4, gen_s=61.2):
    return (
        f"\x1b[36m(TaskRunner pid=7)\x1b[0m step:{step} - actor/pg_loss:np.float64(-0.02) - "
        f"actor/kl_loss:9.0 - critic/rewards/mean:0.41 - timing_s/gen:{gen_s} - "
        f"timing_s/agent_loop/slowest/tool:5 - timing_s/update_actor:30.0 - "
        f"timing_s/step:{step_s} - timing_per_token_ms/gen:0.1 - perf/throughput:1210.5\n"
    )


def megatron(step, second=0, loss="lm loss: 2.914000E+00 |", nans=0, batch=256, ms=2310.4):
    return (
        f" [2026-01-02 10:00:{second:02}] iteration {step:8}/    5000 | consumed samples: 9 | "
        f"elapsed time per iteration (ms): {ms} | global batch size: {batch:5} | {loss} "
        f"loss scale: 1.0 | number of nan iterations: {nans:3} |\n"
    )


def titan(step, second):
    return (
        f"[rank0]:[titan] 2026-01-02 10:00:{second:02},120 - root - INFO - \x1b[31mstep: {step}  "
        "\x1b[32mloss:  6.12345  \x1b[34mtps: 6,012  \x1b[35mmfu: 35.20%\x1b[39m\n"
    )


NEMO = "".join(
    f"========================= Step {step}/100 =========================\n"
    "Training Results:\n  • Loss: 0.1234\n  • Avg Reward: 0.5\nTiming:\n"
    "  • Total step time: 74.20s\n  • generation: 50.00s (67.4%)\n"
    for step in (2, 3)
)
SLIME = "".join(
    f"rollout {n}: {{'rollout/raw_reward': 0.25}}\nstep {4 * n}: {{'train/loss': 0.5}}\n"
    f"perf {n}: {{'perf/train_time': 30.0, 'perf/step_time': 130.2}}\n"
    for n in (4, 5)
)
TRANSFORMERS = (
    bar("Loading checkpoint shards", 4, 4, 9)
    + bar("", 40, 200, 2)
    + "\n{'loss': '1.234', 'grad_norm': '0.81', 'epoch': '0.12'}\n"
    + bar("", 50, 200, 2)
    + bar("", 3, 8, 1)
)
OPENRLHF = "Global step 7: {'rollout/reward_mean': 0.3, 'timing/step_total': 88.1}\n"


@pytest.mark.parametrize(
    ("text", "counts", "metrics"),
    [
        (bar("Training Progress", 12, 100, 98.4), (12, 100, 98.4), {}),
        ("(pid=9) train:  2%|#  | 1.23k/5.00k [10:15<31:25, 2.00it/s]", (1230, 5000, 0.5), {}),
        (
            bar("Training tokenizer", 4, 4, 1) + "\nstep 1 loss 3\nstep 2 loss 2",
            (2, None, None),
            None,
        ),
        (
            "Reporting training result 5: TrainingReport(checkpoint=None, metrics={'loss': 0.5})",
            (5, None, None),
            {"loss": 0.5},
        ),
        ("1|12|Loss: 0.5:  12%|#  | 12/100 [00:10<01:28,  1.00it/s]", (12, 100, 1), {"loss": 0.5}),
        ("Train: 0 [ 100/1251 (  8%)]  Loss: 6.9 (6.91)", (100, 1251, None), {"loss": 6.9}),
        ("Epoch [2/5] loss is 0.5", (2, 5, None), {"loss": 0.5}),
        (bar("Epoch", 1, 3, 900) + "\nstep 700 loss 2", (700, None, None), {"loss": 2}),
        ("Train: 12it [00:06,  2.00it/s]", (12, None, 0.5), {}),
        (
            bar("Training Progress", 11, 100, 90) + "\n" + verl(12),
            (12, 100, 98.4),
            {"loss": -0.02, "reward": 0.41, "throughput": 1210.5},
        ),
        ("Total training steps: 435\n" + verl(3), (3, 435, 98.4), None),
        (TRANSFORMERS, (50, 200, 2), {"loss": 1.234}),
        (megatron(120), (120, 5000, 2.31), {"loss": 2.914}),
        (titan(30, 1) + titan(40, 21), (40, None, 2), {"loss": 6.12345, "throughput": 6012}),
        (OPENRLHF + bar("Train epoch [1/1]", 9, 16, 1), (7, None, 88.1), {"reward": 0.3}),
        (SLIME, (5, None, 130.2), {"loss": 0.5, "reward": 0.25}),
        (NEMO, (3, 100, 74.2), {"loss": 0.1234, "reward": 0.5}),
        (
            "Epoch 2:  40%|##  | 200/500 [01:40<02:30,  2.00it/s, loss=0.41, val_loss=9]"
            + bar("Validation DataLoader 0", 3, 9, 1),
            (200, 500, 0.5),
            {"loss": 0.41},
        ),
        ("Epoch 0/9 ━━━━╸━━ 200/500 0:01:40 • 0:02:30 2.00it/s loss: 0.4", (200, 500, 0.5), None),
        ("step 4 loss 0.310", (4, None, None), {"loss": 0.31}),
        ("3: iter 1,500 of 9,000: val loss 7, train loss 2", (1500, 9000, None), {"loss": 2}),
        ("Epoch [1/5], Step [100/600], Loss: 0.5", (100, 600, None), {"loss": 0.5}),
        ("Epoch: [3][ 20/391] Loss 1.5", (20, 391, None), {"loss": 1.5}),
        ('{"global_step": 9, "train/loss": 1e-3}', (9, None, None), {"loss": 0.001}),
        ("epoch 3/10 loss=0.2", (3, 10, None), {"loss": 0.2}),
        (
            '{"__magic_token__": "__ray_tqdm_magic_token__", "x": 5, "desc": "train", "total": 80}',
            (5, 80, None),
            {},
        ),
    ],
)
def test_formats(text, counts, metrics):
    for saved in (text, "\ufeff" + text.replace("\n", "\r\n\r\n")):
        progress = read(saved)
        assert (progress.step, progress.total_steps, progress.step_s) == counts
        assert metrics is None or progress.metrics == metrics


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Step 3/10: installing packages",
        bar("Loading checkpoint shards", 1, 4, 9),
        bar("Generating train split", 1, 4, 9),
        bar("Evaluating", 1, 4, 9),
        bar("Indexing", 4, 4, 9),
        "model.safetensors:  10%|#  | 500M/5.00G [00:10<01:30, 50.0MB/s]",
        "Namespace(max_steps=1000, num_iter=10, loss=0.5)",
        bar("Downloading train.parquet", 1, 4, 9),
        "eval step 3 loss 0.5",
        "{'save_steps': 500, 'loss_scale': 0}",
    ],
)
def test_what_is_no_progress(text):
    assert read(text) is None


@pytest.mark.parametrize(
    ("library", "step", "total", "loss"),
    [
        ("tqdm", 213, 5000, 0.477),
        ("ray_tqdm", 101, 5000, None),
        ("transformers", 160, 5000, 15.95),
        ("lightning", 78, 500, 3.46),
    ],
)
def test_real_output_as_ray_forwards_it(library, step, total, loss):
    """Each step slept for half a second."""
    progress = read((ROOT / "tests/data/progress" / f"{library}.log").read_bytes().decode())
    assert (progress.step, progress.total_steps, progress.metrics.get("loss")) == (
        step,
        total,
        loss,
    )
    assert progress.step_s == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize(("step_s", "whole_s"), [(100, 150), (150, 150)])
def test_verls_validation_counts_whether_or_not_its_step_holds_it(step_s, whole_s):
    line = verl(12, step_s).replace("\n", " - timing_s/testing:50 - timing_s/total:9000\n")
    progress = read(line)
    assert progress.step_s == whole_s
    assert progress.phases_s == {"gen": 61.2, "update_actor": 30.0, "testing": 50}


def test_lines_with_no_time_take_the_pace_of_their_bar():
    text = "".join(f"{bar('', n, 100, 2)}\nstep {n} loss 0.5\n" for n in range(1, 11))
    assert read(text)[:4] == (10, 100, 2, 180)


def test_phases_and_time_left():
    progress = read(bar("Training Progress", 12, 100, 90) + "\n" + verl(12))
    assert progress.phases_s == {"gen": 61.2, "update_actor": 30.0}
    assert progress.eta_s == round(88 * 98.4)


def test_late_lines_of_other_ranks_do_not_set_the_count_back():
    text = "(W pid=1) step 40 loss 1\n(W pid=2) step 39 loss 1\n"
    assert read(text + "(W pid=3) step 2 loss 1 [repeated 9x across cluster]\n").step == 40
    assert read(text + "(W pid=9) step 1 loss 1\n").step == 1


@pytest.mark.parametrize("said", ["step {} loss 1", "Reporting training result {}: R()", "step {}"])
@pytest.mark.parametrize(("counts", "quiet_s"), [((3, 5, 7, 9), 0), ((3, 5, 7, 7, 6), 20)])
def test_lines_that_ray_folded_are_steps_only_while_they_count_on(said, counts, quiet_s):
    text, track = "", None
    for look, count in enumerate(counts):
        text += f"(W pid=1) {said.format(count)} [repeated 4x across cluster]\n"
        track = follow(track, text, 10.0 * look)
    progress = progress_of(track, 10.0 * look)
    assert (progress.step, progress.quiet_s) == (max(counts), quiet_s)


def test_the_age_is_known_only_with_proof():
    text = "step 1 loss 1\nstep 2 loss 1\n"
    assert (read(text).age_s, read(text).quiet_s) == (None, 0)
    assert read(text, log_age_s=90).age_s == 90
    chatter = read(text + "heartbeat\n", log_age_s=90)
    assert (chatter.age_s, chatter.quiet_s) == (None, 90)
    assert read(megatron(1) + "[2026-01-02 10:05:00] heartbeat\n", log_age_s=9).age_s == 309
    noon = calendar.timegm((2026, 1, 2, 12, 0, 0))
    assert read(megatron(1), local_time=noon).age_s == 7200
    assert read(megatron(1), local_time=noon, run_s=600).age_s is None
    assert read(megatron(1), local_time=noon - 9000).age_s is None


def test_a_shorter_tail_of_the_same_log_is_no_sign_of_life():
    text = "".join(f"step {n} loss 1\n" for n in range(900))
    progress = progress_of(follow(follow(None, text, 0), text[-3000:], 5), 5)
    assert (progress.age_s, progress.most_age_s, progress.log_age_s) == (None, None, None)


def test_watching_times_the_steps_and_sees_them_stop():
    track = None
    for now in range(0, 200, 5):
        text = "".join(f"step {500 * n} loss 1\n" for n in range(min(now, 100) // 10 + 1))
        track = follow(track, text + f"heartbeat {now}\n", now)
    progress = progress_of(track, 197)
    assert (progress.step, progress.step_s, progress.interval_s) == (5000, 0.02, 10)
    assert (progress.age_s, progress.quiet_s) == (97, 95)
    unread = progress_of(track, 900)
    assert (unread.age_s, unread.quiet_s, unread.data_age_s) == (None, 95, 705)


def test_a_tail_with_only_an_evaluation_keeps_the_training_bar():
    track = follow(None, TRANSFORMERS, 0)
    progress = progress_of(follow(track, bar("", 5, 8, 1), 5), 5)
    assert (progress.step, progress.activity) == (50, "bar")


@pytest.mark.parametrize(
    ("after", "activity"),
    [
        ("Saving model checkpoint to out/checkpoint-500", "checkpoint"),
        ("saving checkpoint\nsuccessfully saved checkpoint", None),
        ("torch/utils/checkpoint.py:91: UserWarning: None of the inputs", None),
        ("***** Running Evaluation *****\n  Num examples = 9", "evaluation"),
        ("AUTOTUNE mm(4096x4096)", "compilation"),
    ],
)
def test_what_the_job_turned_to(after, activity):
    assert read(f"step 1 loss 1\n{after}\n").activity == activity


@pytest.mark.parametrize("quick_s", [1, 10])
@pytest.mark.parametrize(("slow", "is_slowed"), [(10, True), (100, True), (250, False)])
def test_a_slowdown_lasts_until_most_steps_have_had_the_new_pace(quick_s, slow, is_slowed):
    clocks = (quick_s * (n + 3 * max(n - 40, 0)) for n in range(40 + slow))
    log = "".join(
        f"[2026-01-02 {s // 3600:02}:{s // 60 % 60:02}:{s % 60:02}] step {n}/9000 loss 1.0\n"
        for n, s in enumerate(clocks)
    )
    assert bool(read(log).slow_steps) == is_slowed


def test_slower_steps_are_told_from_a_long_one():
    def slow_steps(*times):
        return read("".join(verl(n + 1, each, each - 30) for n, each in enumerate(times)))

    slowed = slow_steps(300, *[40] * 8, 100, 110, 120)
    assert (slowed.slow_steps, slowed.usual_step_s, slowed.usual_phases_s["gen"]) == (3, 40, 10)
    assert slow_steps(300, *[40] * 8, 400, 400).slow_steps == 0
    ramp = [megatron(n, batch=64 * (1 + n // 9), ms=999 * (1 + n // 9)) for n in range(27)]
    assert read("".join(ramp)).slow_steps == 0


@pytest.mark.parametrize(
    ("text", "since"),
    [
        ("step 1 loss 2\nstep 2 loss nan\nstep 3 loss inf\n", 2),
        ("step 1 loss nan\nstep 2 loss 2\n", None),
        ("step 1 loss 2 grad_norm nan val_loss nan\n", None),
        ("step 1 loss 2\nstep 2 loss info\n", None),
        (megatron(1) + megatron(2, loss="", nans=1), 2),
        (bar("", 9, 20, 1) + "\n{'loss': 0.0, 'grad_norm': nan, 'epoch': 1.0}", 9),
    ],
)
def test_divergence(text, since):
    progress = read(text)
    assert progress.diverged_step == since
    json.dumps(progress, allow_nan=False)


def test_steps_from_before_the_first_look_bound_the_earlier_pace():
    track = None
    for now in range(100, 125, 5):
        count = 50 + (now - 100) // 5
        track = follow(track, "".join(f"step {n} loss 1\n" for n in range(count + 1)), now, 0)
    progress = progress_of(track, 120, run_s=120)
    assert (progress.step_s, progress.usual_step_s, progress.slow_steps) == (5, 2, 4)
    assert progress_of(track, 120, run_s=270).slow_steps == 0


def test_a_second_counter_is_a_sign_of_life():
    track, text = None, "step 0 loss 1\nstep 500 loss 1\n"
    for now in range(0, 100, 5):
        text += f"Reporting training result {501 + now}: TrainingReport(checkpoint=None)\n"
        track = follow(track, text, now)
    progress = progress_of(track, 95)
    assert (progress.step, progress.age_s, progress.activity) == (500, 0, None)


def test_a_bar_of_start_up_is_forgotten_when_it_is_full():
    track = follow(None, bar("Indexing", 1, 3, 2), 0)
    assert progress_of(track, 0).interval_s is None
    assert progress_of(follow(track, bar("Indexing", 3, 3, 2), 5), 5) is None


def test_a_long_past_stays_small():
    track = None
    for now in range(0, 3000, 100):
        track = follow(track, "".join(f"step {n} loss {n}\n" for n in range(now, now + 101)), now)
    past = progress_of(track, 3000).past["loss"]
    assert len(track.points) <= 400
    assert (len(past), past[-1]) == (40, 3000)


def test_mangled_logs_give_finite_numbers():
    chance = random.Random(1)
    whole = TRANSFORMERS + NEMO + SLIME + OPENRLHF + verl(1) + megatron(2) + titan(3, 4)
    for _ in range(100):
        track = None
        for now in range(3):
            cuts = sorted(chance.sample(range(len(whole)), 4))
            odd = chance.choice(["9" * 400, "e999", "nan", "-", ",", "\r", "0", "."])
            text = whole[cuts[0] : cuts[1]] + odd + whole[cuts[2] : cuts[3]]
            track = follow(track, text, now, chance.choice([None, 0.5]))
            json.dumps(progress_of(track, now, 60), allow_nan=False)


def trials(**rows):
    lines = [f"│ {name}   {status}   {count} │" for name, (status, count) in rows.items()]
    return "\n".join(["Trial status: 1 RUNNING", "│ Trial name   status   iter │", *lines, ""])


@pytest.mark.parametrize(("counts", "quiet_s"), [((3, 6, 9), 0), ((9, 9, 9), 60)])
def test_a_sweep_moves_only_while_a_running_trial_counts_on(counts, quiet_s):
    text = "".join(trials(a=("RUNNING", n)) for n in (3, 6, 9))
    track = None
    for at, count in enumerate(counts):
        text += trials(b=("RUNNING", count), a=("TERMINATED", 10))
        track = follow(track, text, 30 * at, log_age_s=0)
    assert progress_of(track, 60).quiet_s == quiet_s


def test_an_iteration_with_no_samples_is_no_step():
    empty = "WARNING rollout_ops.py:120 -- No samples returned from remote workers.\n"
    text = "".join(f"{empty * (n > 5)}iter={n} episode_return_mean=9\n" for n in range(1, 9))
    track = follow(None, text, 0)
    assert progress_of(track, 0).step == 5
    assert "env runners" in facts_of(track, 0).repeated_line.advice


@pytest.mark.parametrize(("times", "age_s"), [(8, 0), (9, None)])
def test_a_line_that_keeps_naming_one_step_does_not_date_it(times, age_s):
    waits = "".join(
        f"Wait iteration {n}: buffer_size=0, step 6 ready=False\n" for n in range(times)
    )
    assert read(verl(5) + verl(6) + waits, log_age_s=0).age_s == age_s


def test_a_part_of_the_log_that_was_not_read_is_no_pause():
    def log(*counts, paused_s=0):
        return "".join(bar("Train", n, 900, 10 + paused_s / 50 * (n > 49)) for n in counts)

    assert read(log(*range(9), *range(700, 730))).longest_interval_s == 10
    assert read(log(*range(51), paused_s=300)).longest_interval_s == 310
    line = "[2026-01-02 1{0}:00:0{1}] epoch {0}, step {1}/900 loss 1.0\n".format
    reports = ((1, 0), (1, 1), (1, 2), (5, 3), (5, 4), (6, 0), (6, 1))
    assert read("".join(line(*each) for each in reports)).longest_interval_s == 1


def test_the_steps_that_a_resumed_job_skips_are_soon_forgotten():
    clocks = ((n, n // 50 + 3 * max(n - 2000, 0)) for n in range(2400))
    log = "".join(f"\r9%|# | {n}/9000 [{s // 60}:{s % 60:02}<?, 3.0s/it]" for n, s in clocks)
    assert read(log).slow_steps == 0


def test_a_trial_that_is_listed_again_keeps_the_time_of_its_iteration():
    row = "| a_0 | RUNNING | {} | {} |\n".format
    times = [900 * (n > 2) + 40 * n for n in range(1, 12)]
    log = "| Trial name | status | iter | total time (s) |\n"
    assert read(log + "".join(row(n, s) * 2 for n, s in enumerate(times, 1))).step_s == 40
