"""How long a job may go without a step. The less the evidence of a hang, the longer."""

import math
from typing import Callable, NamedTuple, Optional, Sequence

from raytop.health.gpus import IDLE, UNCLEAR, WAITING, WORKING
from raytop.model import Progress

LATE_INTERVALS = 3  # a step is late after this many usual intervals between two progress lines
LATE_S = 10.0  # but never sooner than this
LONGEST_PAUSES = 2  # a stall also lasts this many times the longest pause seen
LONGEST_EXCUSE_S = 3600.0  # past this, having paused as long before is no sign of progress
USUAL_PAUSES = 5  # a save or an evaluation is stuck after this many times its earlier length
SHORTEST_PAUSE_S = 60.0  # but never sooner than this
UNTIMED_STEP_S = 30.0  # the most that a step is taken to last, where nothing has timed one
UNTIMED_INTERVALS = 1.2  # times the run time per progress line, where that is all that is known
ROUND_STEPS = 50  # jobs often save, and do not say so, at multiples of this step

# Whom the others wait for. WORKER has no rank: a driver, an engine, a reward function.
RANK_ZERO, OTHER_RANK, WORKER, DEADLOCK = "rank 0", "another rank", "a worker", "deadlock"
_SLOW_ALONE = ("checkpoint", "compilation", "loading")  # one rank may take far longer over these


class Evidence(NamedTuple):
    """What is known of a job while it makes no step."""

    progress: Progress
    gpus: Optional[str] = None  # their state during the silence; None if it has none, or unread
    has_unread_gpus: bool = False
    idle_rank: Optional[str] = None  # that is idle while its peers' GPUs wait
    awaits_a_gpu: bool = False  # its peers wait for it, idle or not
    is_writing: bool = False
    still: Optional[str] = None  # who stands still in its stacks while the others wait
    frames_pause: bool = False  # those frames are of a save, an evaluation or the like

    @property
    def may_be_saving(self) -> bool:
        activity = self.progress.activity
        return activity in _SLOW_ALONE or (self.frames_pause and activity != "evaluation")

    @property
    def is_outside_the_loop(self) -> bool:
        return not self.progress.step or is_finished(self.progress)


class Allowance(NamedTuple):
    when: str
    applies: Callable[[Evidence], object]
    stalled_s: float  # the silence from which the job is stalled
    intervals: float = 5  # it must also last this many usual intervals
    pause_s: float = 0.0  # until then, a pause that its log names counts as progress
    is_direct: bool = False  # the evidence is of this very hang, so no earlier pause excuses it


# fmt: off
# In each table the first row that applies counts. A job is stalled once either table says so.
# Here the silence is the one at the time of the stacks, and GPUs at work rule out every row.
BY_STACKS = (
    Allowance("its ranks stand still in different collectives",
              lambda e: e.still == DEADLOCK, 8, 2, is_direct=True),
    Allowance("a worker of a dataset stands still",
              lambda e: e.still and e.progress.unit == "row", 120),
    Allowance("a rank other than 0 stands still in a save or a compilation, or before step 1",
              lambda e: e.still == OTHER_RANK and (e.may_be_saving or e.is_outside_the_loop),
              60, 3),
    Allowance("a rank other than 0 stands still, and its peers wait for it",
              lambda e: e.still == OTHER_RANK, 8, 3, is_direct=True),
    Allowance("rank 0 or another worker stands still in a save or a compilation, or before step 1",
              lambda e: e.still and (e.may_be_saving or e.is_outside_the_loop), math.inf),
    Allowance("a worker with no rank stands still, and the others wait for it",
              lambda e: e.still == WORKER and not e.progress.activity, 30),
    Allowance("rank 0 stands still, or a worker does in an evaluation, and the others wait for it",
              lambda e: e.still, 60, 3),
)
BY_GPUS = (
    Allowance("its GPUs work after its last step",
              lambda e: is_finished(e.progress) and e.gpus == WORKING, math.inf),
    Allowance("a rank other than 0 is idle before the first step or after the last, and peers wait",
              lambda e: e.idle_rank == OTHER_RANK and e.is_outside_the_loop, 600),
    Allowance("a rank other than 0 is idle in a save or a compilation, and its peers wait",
              lambda e: e.idle_rank == OTHER_RANK and e.may_be_saving, 120, 3, pause_s=30),
    Allowance("a rank other than 0 is idle, and its peers wait",
              lambda e: e.idle_rank == OTHER_RANK, 30, 3, is_direct=True),
    Allowance("a dataset puts out no rows, but its GPUs are at work",
              lambda e: e.progress.unit == "row" and e.gpus == WORKING, 1800),
    Allowance("its log does not tell the pace, and its GPUs are not seen to be idle or waiting",
              lambda e: e.progress.interval_s is None and e.gpus not in (IDLE, WAITING),
              math.inf, pause_s=600),
    Allowance("its GPUs are at work",
              lambda e: e.gpus == WORKING, 1800, pause_s=1800),
    Allowance("its log names an evaluation, but its GPUs wait",
              lambda e: e.progress.activity == "evaluation" and e.gpus == WAITING, 180, pause_s=30),
    Allowance("its log names a save, but its GPUs wait and its nodes write little",
              lambda e: e.progress.activity == "checkpoint" and e.gpus == WAITING
              and not e.is_writing, 600, pause_s=60),
    Allowance("a dataset puts out no rows",
              lambda e: e.progress.unit == "row", 600, pause_s=120),
    Allowance("the bar of an evaluation, or of other work, does not move",
              lambda e: e.progress.activity == "bar"
              or (e.progress.activity == "evaluation" and e.progress.activity_total),
              600, pause_s=30),
    Allowance("its log names a pause, or does not tell the pace; before step 1, or after the last",
              lambda e: e.progress.activity or e.is_outside_the_loop or not e.progress.interval_s,
              1800, pause_s=600),
    Allowance("its GPUs have not been read, or their power cannot tell work from a wait",
              lambda e: e.has_unread_gpus or e.gpus == UNCLEAR, 600),
    Allowance("it may be saving in silence: the step is round, or a node writes fast",
              lambda e: _is_round(e.progress) or e.is_writing, 600),
    Allowance("the others wait for rank 0, or for a rank that works",
              lambda e: e.awaits_a_gpu, 180),
    Allowance("its GPUs are idle or all wait, or it has none",
              lambda e: True, 60),
)
# fmt: on


def allowance(table: Sequence[Allowance], evidence: Evidence) -> Optional[Allowance]:
    """The row that applies, with its times fitted to this job's pace."""
    row = next((row for row in table if row.applies(evidence)), None)
    if row is None:
        return None
    progress, stalled_s, pause_s = evidence.progress, row.stalled_s, row.pause_s
    if progress.activity and progress.usual_pause_s and evidence.gpus != WORKING:
        stalled_s = min(stalled_s, max(SHORTEST_PAUSE_S, USUAL_PAUSES * progress.usual_pause_s))
        silent_s = progress.usual_pause_s / (progress.activity_total or 1)  # a bar shows each item
        pause_s = max(min(pause_s, stalled_s / 2), LONGEST_PAUSES * silent_s)
    return row._replace(stalled_s=max(stalled_s, _by_pace_s(row, evidence)), pause_s=pause_s)


def _by_pace_s(row: Allowance, evidence: Evidence) -> float:
    progress = evidence.progress
    interval_s = progress.interval_s
    if not row.is_direct:
        longest_s = LONGEST_PAUSES * (progress.longest_interval_s or 0)
        return max(row.intervals * (interval_s or 0), longest_s)
    if evidence.still == DEADLOCK:  # it cannot have gone on unseen, however seldom it logs
        return row.intervals * (progress.step_s or 0)
    if progress.step_s:
        return row.intervals * (interval_s or progress.step_s)
    # The interval is then only an upper bound, and with no date the hang itself stretches it.
    untimed_s = row.stalled_s * (progress.stride or 1)
    bound_s = UNTIMED_INTERVALS * interval_s if interval_s else UNTIMED_STEP_S
    return bound_s if progress.age_s is not None else min(bound_s, untimed_s)


def recent_s(progress: Progress) -> float:
    """For how long a step shows that the job moves."""
    if progress.step_s and progress.interval_s:
        return max(LATE_INTERVALS * progress.interval_s, LATE_S)
    return max(progress.interval_s or 0, UNTIMED_STEP_S)


def is_finished(progress: Progress) -> bool:
    at_end = progress.step == progress.total_steps and progress.epoch is None
    return (at_end and progress.step is not None) or progress.activity == "finished"


def _is_round(progress: Progress) -> bool:
    """Whether it is a step at which jobs save: a round one, or the last of a run or an epoch."""
    step = progress.step or 0
    # Some count from 0, and a bar shows the step before the one that saves.
    if step > 1 and (step + 1) % ROUND_STEPS <= 1:
        return True
    stride = (progress.interval_s or 0) / progress.step_s if progress.step_s else 1
    return progress.total_steps is not None and progress.total_steps - step < stride + 0.5
