"""Logs that state no ending: those that look finished, and their twins that do not."""

# ruff: noqa: E501

import re

import pytest

from raytop.logs.closing import CLOSING_WORDS
from raytop.logs.progress import facts_of, follow
from tests.logs.samples import worker
from tests.logs.test_runs import bars, each

SEFF = "Job ID: 7\nState: RUNNING\nCPU Utilized: 00:00:00\nWARNING: Efficiency statistics may be\n"
EPOCHS = each("epoch {n} loss 0.5", 1, 20)
OF_90 = each("epoch {n}/90 loss 0.5", 1, 20)
AT_EXIT = "Warning: destroy_process_group() was not called before program exit\n"
RESULTS = "Results saved to out.json\n"

TWINS = {
    "the shell's time, and a line": ("real\t81m3.1s\nuser\t3m1.0s\nsys\t0m1.0s\nSo\nlong\n", "So\nlong\n"),
    "results": (RESULTS, "Dataset saved to out.json\n"),
    "then a rule": (RESULTS + "=" * 40 + "\n", RESULTS + "Loading the next model\n"),
    "then seff's lines": (RESULTS + SEFF, RESULTS + each("row {n}", 1, 9) + SEFF),
    "said once": (EPOCHS + "Test acc: 0.9\n", each("epoch {n} loss 0.5\nTest acc: 0.9", 1, 20)),
    "no steps left": (EPOCHS + RESULTS, OF_90 + RESULTS),
    "an early stop": (OF_90 + "EarlyStop!\n" + RESULTS, OF_90 + "EarlyStop counter: 1\n" + RESULTS),
    "after the last step": (EPOCHS + RESULTS, RESULTS + EPOCHS),
    "its last report": (each("step {n}0/205 loss 0.5", 1, 20) + "Bye\n", each("step {n}0/215 loss 0.5", 1, 20) + "Bye\n"),
    "an inner loop": (each("step {n}0/95 loss 0.5", 1, 9) + "Bye\n", (each("step {n}0/95 loss 0.5", 1, 9) + "Bye\n") * 2),
    "epochs from 0": (each("[{n}/9][39/40] loss 0.5\nBye", 0, 8), each("[{n}/9][39/40] loss 0.5\nBye", 1, 8)),
    "mmdetection": tuple(f"workflow: [], max: {n} epochs\n" + each("Epoch [7][{n}0/95] loss: 0.5", 1, 9) + "AP 0.4\n" for n in (7, 8)),
    "torch's warning at exit": (EPOCHS + AT_EXIT, OF_90 + AT_EXIT),
    "then a matrix": (RESULTS + each("[{n} 7]", 1, 9), RESULTS + "Computing the scores\n"),
    "a stage of start-up": ("Evaluation completed\n", "Precomputation completed\n"),
    "too early to tell": tuple(each("epoch {n} loss 0.5", 1, last) + "Best model saved\n" for last in (3, 1)),
    "one epoch short": tuple(each("Epoch {n}0/55 loss 0.5", 1, last) + "Bye\n" for last in (5, 4)),
    "the driver's": (RESULTS, worker(9, RESULTS)),
    "a count at its total": tuple(each("[{n}/9] a.jpg: cat", 1, last) + "{\n}\n" for last in (9, 8)),
    "a count, and the next stage": tuple(each("[{n}/9] a.jpg: cat", 1, 9) + said for said in ("", "Loading a\nb\n")),
    "the last of its folds": tuple((each("epoch {n}/9 loss 0.5", 1, 9) + "Bye\n") * 2 + each("epoch {n}/9 loss 0.5", 1, last) + "Bye\n" for last in (9, 7)),
    "what closes each epoch": tuple(each("Epoch {n} / 9\nstep 1 loss 0.5\nstep 2 loss 0.5\nSaved model", 1, last) for last in (9, 8)),
    "the end of its last epoch": tuple(each("epoch: {n}, iters: 100\nepoch: {n}, iters: 200\nEnd of epoch {n} / 9", 1, last) for last in (9, 8)),
    "the last epoch's loss": tuple(each("Epoch {n}/9\n" + bars("Train", 38, 40) + "Epoch {n}/9: loss 0.5\nBye", 1, last) for last in (9, 8)),
    "then Slurm's trouble with a cgroup": tuple(said + "slurmstepd: error: error unlocking cgroup 'a'\n" * 5 for said in (RESULTS, "Loading a\n")),
    "a question": (RESULTS, "Is the result saved? (y/n)\n"),
    "an older torch's warning": tuple(log + "Warning: process group has NOT been destroyed before we destruct it\n" for log in (EPOCHS, OF_90)),
    "done after each fold": ((EPOCHS + "Finished Training\n") * 3, each("epoch {n} loss 0.5\nFinished Training", 1, 60)),
    "done after each early stop": tuple((OF_90 + stop + "Finished Training\n") * 3 for stop in ("Early stopping for fold 2!\n", "")),
    "its last epoch is done": tuple(each("step 1 loss 0.5\nstep 2 loss 0.5\nEpoch {n}/9 done", 1, last) for last in (9, 8)),
    "wandb's service closes": tuple(bars("", n, 4000) + "2026/01/02 10:00:00 INFO server is closed\n" for n in (4000, 3000)),
    "results long after its total": tuple(each("step {n}/9 loss 0.5", 1, 9) + each("class a{n}b", 1, 300) + said for said in (RESULTS, "")),
    "a bar of start-up": (bars("Scoring", 40, 40), bars("Initialize env", 40, 40)),
    "a bare done": ("[12:00:00] a.py:9 INFO: Done\n", "unpacking the data\ndone\nLoading the model\n"),
    "a full bar": (bars("Generating", 40, 40), bars("Generating", 39, 40)),
    "a bar of work": (bars("Evaluating", 40, 40), bars("Loading checkpoint shards", 40, 40)),
    "a bar with no steps": (bars("Evaluating", 40, 40), EPOCHS + bars("Evaluating", 40, 40)),
}  # fmt: skip


def facts(text):
    return facts_of(follow(None, text, 0), 0)


@pytest.mark.parametrize(("pattern", "example"), CLOSING_WORDS)
def test_each_rows_example(pattern, example):
    assert re.search(pattern, example.lower())
    assert facts(example + "\n").looks_finished


@pytest.mark.parametrize("name", TWINS)
def test_twins(name):
    finished, unfinished = map(facts, TWINS[name])
    assert (finished.looks_finished, unfinished.looks_finished) == (True, False)
    assert (finished.ending, unfinished.ending) == (None, None)


def test_the_schedulers_accounting_is_not_the_jobs_last_line():
    assert facts("Reading part 3\n" + SEFF).last_line == "Reading part 3"


def test_a_scripts_echo_shows_that_the_job_is_over():
    echo = "Job ended at Fri Jan  2 10:00:00\n"
    assert facts(OF_90 + echo).has_epilogue
    assert not facts(echo + OF_90).has_epilogue


def test_a_sites_epilogue_shows_that_the_job_is_over():
    epilogue = "-" * 20 + "\nBegin Slurm Epilog: Jan-02-2026\nAccount: a\nPartition: gpu\nQOS: b\n"
    said = facts(EPOCHS + "Bye\n" + epilogue)
    assert (said.has_epilogue, said.last_line, said.looks_finished) == (True, "Bye", False)
    assert facts(EPOCHS + RESULTS + epilogue).looks_finished
    assert not facts(epilogue + EPOCHS).has_epilogue
    assert facts(EPOCHS + "=== JOB_STATISTICS ===\n= Job-ID : 7\n").has_epilogue
