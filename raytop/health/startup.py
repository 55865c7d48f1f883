"""The verdict on a job that has made no step yet: is it at work, or in a well-known hang?"""

import re
from typing import NamedTuple, Optional, Tuple

from raytop import units
from raytop.health.stacks import StackReading, absent_rank, calls_ray_from_a_child
from raytop.logs.stack_groups import DRIVER
from raytop.logs.stacks import COLLECTIVE, IDLE, LOCK, MESSAGE, RAY
from raytop.model import Cluster, Job, LogFacts, StackGroup

KNOWN_HANG_S = 60.0  # in one of the well-known hangs, with no worker at work, is a stall
STANDSTILL_S = 180.0  # asleep in any other place, with a silent log and no GPU at work, is one
LOADING_S = 1800.0  # of silence is allowed for loading or compiling, or where there are no stacks
REPEATS = 10  # of a line that says that it waits or retries is a stall, after STANDSTILL_S
_PREPARES = re.compile(
    r"(?i)^\S*(?:(?<![a-z])(?:down)?load(?!er)|from_pretrained|compil|ninja|warm_?up|capture|tune"
    r"|tokeniz|preprocess)|\((?:torch/_(?:inductor|dynamo)|triton|safetensors|datasets)/"
    r"|\(subprocess.py"
)
_SERVES = re.compile(r"^\S*serve(?:_forever)? |\(uvicorn/")


class Hang(NamedTuple):
    """Where the waits end in a well-known hang."""

    waits_in: Optional[str]  # None is any
    frames: str  # a pattern for one of the frames
    doing: str
    advice: str


HANGS = (
    Hang(LOCK, r"file_baton", "for a build lock, and no worker is building",
         "a killed run left that lock: delete the file `lock` in the extension's folder, under "
         "~/.cache/torch_extensions or TORCH_EXTENSIONS_DIR"),
    Hang(LOCK, r"", "for a file lock that no worker is seen to hold",
         "find who holds that .lock file; on a shared file system, move the cache to a local disk"),
    Hang(COLLECTIVE, r"rendezvous|_store|^\S*init_(?:custom_)?process_group",
         "in the rendezvous, for ranks that have not come",
         "see that as many ranks started as the world size says, with one MASTER_ADDR and "
         "MASTER_PORT that every node can reach"),
    Hang(COLLECTIVE, r"", "in the first collective, which no rank is late for",
         "run with NCCL_DEBUG=INFO; check NCCL_SOCKET_IFNAME, that each rank has a GPU of its own, "
         "and whether NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1 gets past it"),
    Hang(None, r"placement_group|_pg_ready", "for a placement group",
         "it asks for more than is free: compare its request with the cluster's GPUs and CPUs"),
)  # fmt: skip


class StartUp(NamedTuple):
    stuck: bool
    summary: str  # follows `NAME is STALLED: ` or `NAME is starting: `
    evidence: Tuple[str, ...] = ()
    advice: Optional[str] = None


def judge(
    job: Job, cluster: Cluster, stacks: Optional[StackReading], gpus: Optional[str]
) -> Optional[StartUp]:
    """`gpus` is idle, waiting or working. None is returned where nothing points either way."""
    facts = job.log_facts or LogFacts()
    run_s = cluster.time - job.start_time if job.start_time else None
    known_s = run_s or facts.silent_s or 0.0
    repeated = facts.repeated_line if facts.repeated_line and facts.repeated_line.advice else None
    # A log that only repeats itself, or that cannot be dated, shows no sign of life.
    quiet_s = known_s if repeated or facts.silent_s is None else facts.silent_s
    end = stacks.ends[0] if stacks and stacks.ends else None

    def verdict(stuck: bool, reason: str, advice: Optional[str] = None) -> StartUp:
        since = f"in the {units.duration(run_s)} that it has run" if run_s else "yet"
        return StartUp(stuck, f"no step {since}; {reason}", _evidence(facts), advice)

    is_serving = end and end.waits_in == MESSAGE and any(map(_SERVES.search, end.frames))
    if gpus == "working" or (is_serving and not repeated):
        return None
    if stacks and end:
        here_s = known_s if end.task_s is None else min(end.task_s, known_s)
        if stacks.cause:  # a request that waits its turn is no stall
            is_stuck = not stacks.is_unplaced and here_s >= KNOWN_HANG_S
            return verdict(is_stuck, stacks.cause, stacks.advice)
        hang = _known_hang(end, stacks)
        if hang:
            reason = f"{end.who} {'wait' if end.size > 1 else 'waits'} {hang.doing}"
            return verdict(here_s >= KNOWN_HANG_S, reason, hang.advice)
        place = f"{end.who} {'are' if end.size > 1 else 'is'} "
        place += "idle" if end.waits_in == IDLE else f"in {end.user_frame or end.summary}"
        if end.waits_in not in (COLLECTIVE, RAY) and any(map(_PREPARES.search, end.frames)):
            is_stuck = stacks.still and not end.on_cpu and quiet_s >= LOADING_S
            return verdict(is_stuck, place, stacks.advice if is_stuck else None)
        if stacks.deadlock:
            return verdict(here_s >= KNOWN_HANG_S, "its ranks wait for each other", stacks.advice)
        # Sleep in the job's own code may be a driver that keeps a service up, or a CPU job's pace.
        is_held = bool(end.waits_in) or (bool(gpus) and end.role != DRIVER)
        if not end.on_cpu and (repeated or (is_held and not end.moving)):
            # Each try may be a new task, so a log that repeats itself dates the wait better.
            is_retrying = repeated is not None and repeated.times >= REPEATS
            is_stuck = (quiet_s if is_retrying else min(here_s, quiet_s)) >= STANDSTILL_S
            advice = repeated.advice if repeated and not stacks.awaited else stacks.advice
            return verdict(is_stuck, place, advice)
        return verdict(gpus == "waiting" and quiet_s >= LOADING_S, place, stacks.advice)
    if repeated:
        is_stuck = repeated.times >= REPEATS and known_s >= STANDSTILL_S
        is_stuck = is_stuck and (not facts.activity or known_s >= LOADING_S)
        said = "keeps saying that it waits" if repeated.times > 1 else "ends where it may wait"
        return verdict(is_stuck, f"its log {said}", repeated.advice)
    if gpus == "waiting":
        return verdict(quiet_s >= LOADING_S, "its GPUs wait in a collective")
    if facts.activity in ("loading", "compilation") and quiet_s < LOADING_S:
        return verdict(False, "it is loading" if facts.activity == "loading" else "it is compiling")
    return None


def _known_hang(end: StackGroup, stacks: StackReading) -> Optional[Hang]:
    if (end.waits_in == COLLECTIVE and end.moving) or calls_ray_from_a_child(end):
        return None
    for hang in HANGS:
        is_there = any(re.search(hang.frames, frame) for frame in end.frames)
        if is_there and hang.waits_in in (None, end.waits_in):
            is_whole = not stacks.deadlock and absent_rank(end) is None
            return hang if hang.frames or hang.waits_in == LOCK or is_whole else None
    return None


def _evidence(facts: LogFacts) -> Tuple[str, ...]:
    repeated = facts.repeated_line or facts.repeated_error
    if repeated and repeated.times > 1:
        return (f"its log has {repeated.times:,} lines like this: {repeated.line}",)
    return (last_line_text(facts.last_line, facts.silent_s),) if facts.last_line else ()


def last_line_text(line: str, silent_s: Optional[float]) -> str:
    if silent_s is None:
        return f"its last line: {line}"
    ago = "just now" if silent_s < 1 else f"at least {units.duration(silent_s)} ago"
    return f"its last line, {ago}: {line}"
