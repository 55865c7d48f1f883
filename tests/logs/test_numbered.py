"""Lines that count work in an unknown form, and lines that are only numbered."""

import pytest

from raytop.logs.progress import facts_of, follow
from tests.logs.test_runs import each


def numbered_line(text):
    return facts_of(follow(None, text + "Bye\n", 0), 0).numbered_line


@pytest.mark.parametrize(
    ("form", "last"),
    [
        ("Generation {n}", 3),
        ("Start of the {n} epoch", 9),
        ("[I 2026-01-02 10:00:00,123] Trial {n} finished with value: 0.5", 9),
        ("picture {n}/90 /data/a.jpg: 9.1ms", 9),
        ("Ep:{n}00 lr0.007", 9),
        ("{n} /data/a.jpg", 100),
        ("Processing batch {n}/900", 1),
    ],
)
def test_it_is_quoted(form, last):
    assert numbered_line(each(form, 1, last)) == form.format(n=last)


@pytest.mark.parametrize(
    "text",
    [
        each("Generation {n}", 1, 2),
        "".join(f"Matched {n}/7\n" for n in (5, 1, 2, 3, 0, 6, 2, 1)),
        "Trial 1\nTrial 7\nTrial 9\n",
        "It takes 1/4 pound of butter\n",
        each("Current Ground State: {n}", 1, 9),
        each("Cache size = 90 bytes, {n} items", 1, 3),
        each("wandb:  epoch {n}", 1, 9),
        "Using 300/900 samples\n",
        each("    {n},", 1, 140),
        each("({n}): BatchNorm1d(256)", 1, 99),
        each("NCCL INFO Channel {n}/32 : 0", 1, 9),
        each("This is rank {n} of 8", 1, 7),
        each("Prefetching files ({n}/9)", 1, 9),
        each("Step {n}: reward=0, done=False", 1, 9),
        each("Generation {n}\nstep {n} loss 0.5", 1, 9),
    ],
)
def test_it_is_not(text):
    assert numbered_line(text) is None


def test_the_items_that_it_counts_may_have_names():
    text = "".join(f"Processing dataset: {name} ({n}/3)\n" for n, name in enumerate("abc", 1))
    assert numbered_line(text) == "Processing dataset: c (3/3)"


def test_a_secret_in_it_is_hidden():
    assert "hunter" not in numbered_line(each("Trial {n} password=hunter2", 1, 3))


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (each("[Rank 1] Saved model to /a/global_step_{n}0/actor/b.pt", 1, 2), "global_step_20"),
        ("Saving model checkpoint to out/checkpoint-500\n", "checkpoint-500"),
        ("Loaded model from /a/global_step_90/actor/b.pt\n", None),
        ("step 3 loss 0.5\nSaving model checkpoint to out/checkpoint-3\n", None),
    ],
)
def test_a_run_with_no_steps_is_placed_by_the_checkpoint_that_it_saved(text, name):
    assert facts_of(follow(None, text, 0), 0).last_checkpoint == name


def test_a_count_that_has_begun_again_is_quoted_at_its_newest():
    assert numbered_line(each("image {n}/36", 1, 36) + "image 3/36\n") == "image 3/36"


@pytest.mark.parametrize(("last", "line"), [(12, "[Game 144_000]"), (9, None)])
def test_a_count_that_rises_unevenly_needs_longer(last, line):
    text = "".join(f"[Game {n * n}_000]\n" for n in range(1, last + 1))
    assert numbered_line(text) == line


def test_wandbs_summary_tells_how_far_a_run_came():
    summary = "wandb: Run summary:\nwandb: best_epoch 3\nwandb: train/epoch 49\nwandb: loss 0.5\n"
    assert numbered_line(summary) == "wandb: train/epoch 49"
