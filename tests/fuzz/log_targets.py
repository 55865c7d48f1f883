"""What must hold for any bytes that reach a parser of logs or stacks."""

import io
import json

from raytop.health.stacks import describe
from raytop.logs import cause as errors
from raytop.logs import formats, lines, progress, signatures, stack_groups, stacks
from raytop.logs.cause import DIED, Process, Witness
from raytop.logs.excerpt import Excerpt
from raytop.text import mask
from tests.logs import samples
from tests.logs.test_facts import attempt
from tests.logs.test_runs import LOGS
from tests.support.soundness import assert_sound

_PROGRESS = """\r 12%|#   | 12/100 [19:40<2:24:19, 98.40s/it]\r 13%|#   | 13/100 [21:20<2:24:19, 1.5it/s]
(Runner pid=4) step:12 - critic/rewards/mean:0.41 - timing_s/gen:61.2 - timing_s/step:98.4
{'loss': '1.234', 'grad_norm': '0.81', 'epoch': '0.12'}
 [2026-01-02 10:00:01] iteration  120/ 5000 | elapsed time per iteration (ms): 2310.4 | lm loss: 2.9E+00 |
[titan] 2026-01-02 10:00:01,120 - root - INFO - step: 40  loss:  6.12345  tps: 6,012  mfu: 35.20%
Global step 7: {'rollout/reward_mean': 0.3, 'timing/step_total': 88.1}
===== Step 3/100 =====
Epoch 2:  40%|####  | 200/500 [01:40<02:30,  2.00it/s, loss=0.41]
step 14/100 loss nan
"""  # noqa: E501
_STACK = """Process 7: ray::Worker.fit
Python v3.11.7 (/usr/bin/python3.11)

Thread 8 (idle): "MainThread"
    {} (torch/distributed/distributed_c10d.py:29)
    loop (train.py:48)
"""


def log_lines(data):
    for line in lines.parse(lines.decode(data)):
        assert_sound(line)
        assert line.text.strip()


def secrets(data):
    masked = mask(lines.decode(data))
    assert_sound(masked)
    return masked


def log_errors(data):
    text = lines.decode(data)
    excerpt = Excerpt()
    excerpt.read(io.BytesIO(data))
    assert excerpt.text() == text + "\n" or not data or b"\0" in data
    cause = errors.cause_in(text, 1)
    witnessed = errors.cause_in("", -9, [Witness(Process("Worker", 52), text, DIED)])
    assert_sound((cause, witnessed, errors.failure_in(text), errors.summary(cause, 1)))
    assert len(cause.line or "") <= errors.LONGEST_CAUSE
    return cause


def log_progress(data):
    """The log is seen when half written, and then whole."""
    text = lines.decode(data)
    track = progress.follow(progress.follow(None, text[: len(text) // 2], 0.0), text, 5.0, 1.0)
    found, facts = progress.progress_of_all([track], 5.0, 60.0), progress.facts_of(track, 5.0)
    json.dumps((found, facts), allow_nan=False)
    assert_sound((found, facts))
    return found


def stack_dumps(data):
    """Workers' dumps, between form feeds."""
    parsed = enumerate(map(stacks.parse, lines.decode(data).split("\f")))
    groups = stack_groups.merge(
        {
            stack_groups.Worker(str(n), None, n, rank=n): [stack]
            for n, stack in parsed
            if stack is not None
        }
    )
    assert_sound((groups, [describe(group) for group in groups]))
    return groups


def _examples():
    """Each row's example, and whole logs of runs and restarts."""
    rows = (*formats.FORMATS, *signatures.NOTICES)
    texts = [f"{row.example}\n" * 3 for row in rows] + [each[0] for each in LOGS.values()]
    texts.append("".join(attempt(1, 1, 4) + attempt(2, 2, 4)))
    return [text.encode() for text in texts]


def _logs():
    texts = [text for text, _, _ in samples.FAILED.values()] + list(samples.SURVIVED.values())
    texts += [row.example for row in signatures.SIGNATURES]
    return [text.encode() for text in texts if len(text) < 8192]


TARGETS = {
    "secrets": (secrets, lambda: [b"HF_TOKEN=hf_abcdefgh a --api-key 'b c' https://me:pw@host/"]),
    "lines": (log_lines, _logs),
    "errors": (log_errors, _logs),
    "progress": (
        log_progress,
        lambda: (
            [line.encode() * 2 for line in _PROGRESS.split("\n") if line]
            + [_PROGRESS.encode(), *_examples()]
        ),
    ),
    "stacks": (
        stack_dumps,
        lambda: ["\f".join(map(_STACK.format, ("all_reduce", "all_reduce", "read"))).encode()],
    ),
}
