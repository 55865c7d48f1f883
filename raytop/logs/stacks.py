"""Parses py-spy's dumps, and merges the samples of many workers into a few groups."""

import re
from collections import Counter
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from raytop.model import StackGroup
from raytop.text import clean

COLLECTIVE, RAY, IDLE = "collective", "ray", "idle"  # StackGroup.waits_in
MOST_GROUPS = 8
_FEW_GROUPS = 3  # beyond this, the workers that move are one group
_MOST_FRAMES = 200  # read of one thread
_KEPT_FRAMES = 30
_LONGEST_LINE = 400
_VARIOUS = "various places"

# py-spy cuts a path down to its package, so only these names tell a library from the user's code.
# RL frameworks such as verl are left out: for their users, they are the program.
_STANDARD = frozenset(
    """
    _collections_abc _pyio _weakrefset abc argparse ast asyncio base64 bz2 codecs
    collections concurrent contextlib copy csv ctypes dataclasses encodings enum fnmatch functools
    genericpath glob gzip hashlib http importlib inspect json linecache logging lzma multiprocessing
    os pathlib pickle posixpath queue random re runpy selectors shutil socket socketserver sqlite3
    ssl subprocess tarfile tempfile threading tokenize traceback typing urllib weakref zipfile
    """.split()
)
_PACKAGES = frozenset(
    """
    PIL accelerate aiobotocore aiohttp anyio apex boto3 botocore click cloudpickle cupy cv2 datasets
    deepspeed filelock fire flash_attn fsspec gcsfs google grpc h5py horovod httpcore httpx
    huggingface_hub hydra jax keras lightning lightning_fabric lightning_utilities megatron mlflow
    mpi4py numpy omegaconf opentelemetry pandas peft psutil pyarrow pytorch_lightning ray requests
    s3fs safetensors scipy sglang sklearn tensorboard tensordict tensorflow tokenizers torch
    torchdata torchmetrics torchvision tqdm transformer_engine transformers triton trl urllib3
    uvloop vllm wandb webdataset wrapt zmq
    """.split()
)
_COLLECTIVE_FILES = (
    "torch/distributed/distributed_c10d.py", "torch/distributed/rendezvous.py",
    "torch/distributed/_functional_collectives.py", "deepspeed/comm/", "horovod/", "mpi4py/",
    "ray/util/collective/", "ray/train/collective/",
)  # fmt: skip
# These wait for the other ranks in native code, below the innermost Python frame.
_COLLECTIVE_CALLS = (
    ("torch/autograd/", ("_engine_run_backward", "backward")),
    ("torch/cuda/", ("synchronize",)),
    ("torch/nn/parallel/distributed.py", ("_pre_forward", "_distributed_broadcast_coalesced")),
    ("torch/distributed/utils.py", ("_sync_params_and_buffers",)),
    ("torch/distributed/utils.py", ("_verify_param_shape_across_processes",)),
)  # fmt: skip
_RAY_WAITS = ("get", "get_objects", "wait")
# Wrappers and other inner calls, whose names tell the user nothing.
_PLUMBING = (
    "wrapper", "wrapped", "wrapped_fn", "inner", "decorate_context", "auto_init_wrapper",
    "get_objects",
)  # fmt: skip


class StackFrame(NamedTuple):
    function: str  # with its class, where py-spy knows it
    file: str
    line: str

    @property
    def call(self) -> str:
        return self.function.rpartition(".")[2]

    @property
    def is_users(self) -> bool:
        top, slash, _ = self.file.partition("/")
        if slash:
            return top not in _PACKAGES and top not in _STANDARD
        return not top.startswith("<") and top.partition(".")[0] not in _STANDARD

    def text(self, short: bool = False) -> str:
        file = self.file.rpartition("/")[2] if short else self.file
        return f"{self.function} ({file}:{self.line})"


Stack = Tuple[StackFrame, ...]  # innermost first; empty while the worker runs no task


class Worker(NamedTuple):
    name: str  # `rank 2`, an actor's label, or `the driver`
    node_id: Optional[str]
    pid: int
    actor_id: Optional[str] = None
    rank: Optional[int] = None
    helper: bool = False  # it has no GPU or rank, in a job whose other workers do


class _Seen(NamedTuple):
    worker: Worker
    stack: Optional[Stack]  # where most of its samples were; None if they were all over
    moving: bool


def parse(dump: str) -> Optional[Stack]:
    """The stack of the thread that does the job's work. None if this is no dump."""
    threads: List[Tuple[str, List[StackFrame]]] = []
    for line in dump[: 1 << 20].split("\n"):
        line = line[:_LONGEST_LINE].rstrip()
        if line.startswith("Thread "):
            threads.append((line.partition(': "')[2], []))
        elif line.startswith("    ") and threads and len(threads[-1][1]) < _MOST_FRAMES:
            frame = re.fullmatch(r" {4}(\S+) \((.+):(\d+)\)", line)
            if frame:
                function, file, number = map(clean, frame.groups())
                file = file.rpartition("-packages/")[2]
                threads[-1][1].append(StackFrame(function.rpartition("<locals>.")[2], file, number))
    if not any(frames for _, frames in threads):
        return None
    scored = [(_score(name, frames), frames) for name, frames in threads if frames]
    score, frames = max(scored, key=lambda each: each[0])
    return tuple(frames) if any(score) else ()


def _score(name: str, frames: List[StackFrame]) -> Tuple[bool, bool, bool]:
    """How likely a thread is to be the one that works. All false for a background thread."""
    if name.startswith("TrainingThread"):  # Ray Train's
        return True, True, True
    # A worker's main thread rests in main_loop. Threaded and async actors run tasks on others.
    busy_main = name.startswith("MainThread") and frames[0].call != "main_loop"
    files = [frame.file for frame in frames]
    calls_user = any(frame.is_users for frame in frames)
    runs_task = name.startswith("AsyncIO Thread") or any(file.startswith("ray/") for file in files)
    in_task = "ray/_private/function_manager.py" in files
    return calls_user and (busy_main or runs_task), busy_main, in_task


def merge(samples: Dict[Worker, List[Stack]]) -> Tuple[StackGroup, ...]:
    """Groups the workers by where they are: the minority first, then helpers, then the idle."""
    seen = [_seen(worker, stacks) for worker, stacks in samples.items() if stacks]
    ranks_wait = any(_waits_in(each.stack) == COLLECTIVE for each in seen)
    seen = [each for each in seen if not each.worker.helper or _matters(each.stack, ranks_wait)]
    alike = _by_place(seen)
    if len(alike) > _FEW_GROUPS:
        alike = _by_place([each._replace(stack=None) if each.moving else each for each in seen])
    alike.sort(key=len)
    if len(alike) > MOST_GROUPS:
        middle = slice(MOST_GROUPS - 3, -2)
        alike[middle] = [[each._replace(stack=None) for group in alike[middle] for each in group]]
    ordered = sorted(((_group(each), each[0].worker.helper) for each in alike), key=_order)
    return tuple(group for group, _ in ordered)


def describe(group: StackGroup) -> str:
    """One line, such as `3 ranks wait in all_reduce < backward < loop (ddp.py:48)`."""
    several = group.size > 1
    if group.waits_in == IDLE:
        return f"{group.who} {'are' if several else 'is'} idle"
    if group.moving:
        where = f"mostly in {group.summary}" if group.frames else f"in {group.summary}"
        return f"{group.who} {'move' if several else 'moves'}, {where}"
    if group.waits_in:
        return f"{group.who} {'wait' if several else 'waits'} in {group.summary}"
    return f"{group.who} {'are' if several else 'is'} in {group.summary}"


def _seen(worker: Worker, stacks: List[Stack]) -> _Seen:
    summary, times = Counter(map(_summary, stacks)).most_common(1)[0]
    usual = next(stack for stack in stacks if _summary(stack) == summary)
    return _Seen(worker, usual if 2 * times > len(stacks) else None, len(set(stacks)) > 1)


def _matters(stack: Optional[Stack], ranks_wait: bool) -> bool:
    """Whether to show a helper. A driver that only waits for stuck ranks is no news."""
    if not stack or _user_frame(stack) is None:
        return False
    return not (ranks_wait and _waits_in(stack) == RAY)


def _by_place(seen: List[_Seen]) -> List[List[_Seen]]:
    alike: Dict[Tuple[bool, str], List[_Seen]] = {}
    for each in seen:
        alike.setdefault((each.worker.helper, _summary(each.stack)), []).append(each)
    return list(alike.values())


def _order(each: Tuple[StackGroup, bool]) -> Tuple[object, ...]:
    group, helper = each
    return group.waits_in == IDLE, helper, group.size, bool(group.waits_in), group.summary


def _group(members: List[_Seen]) -> StackGroup:
    workers, stack = [each.worker for each in members], members[0].stack
    user_frame = _user_frame(stack or ())
    return StackGroup(
        frames=tuple(frame.text() for frame in (stack or ())[:_KEPT_FRAMES]),
        user_frame=user_frame.text(short=True) if user_frame else None,
        actor_ids=tuple(sorted(worker.actor_id for worker in workers if worker.actor_id)),
        ranks=tuple(sorted(worker.rank for worker in workers if worker.rank is not None)),
        size=len(workers),
        summary=_summary(stack),
        waits_in=_waits_in(stack),
        moving=any(each.moving for each in members),
        who=_who(workers),
    )


def _who(workers: Sequence[Worker]) -> str:
    if len(workers) == 1:
        return workers[0].name
    noun = "workers" if any(worker.rank is None for worker in workers) else "ranks"
    return f"{len(workers):,} {noun}"


def _user_frame(stack: Stack) -> Optional[StackFrame]:
    return next((frame for frame in stack if frame.is_users), None)


def _library_part(stack: Stack) -> Stack:
    """The frames that the user's innermost one has called."""
    user_frame = _user_frame(stack)
    return stack[: stack.index(user_frame)] if user_frame else stack


def _summary(stack: Optional[Stack]) -> str:
    """The innermost library call, the one that the user made, and the user's own frame."""
    if not stack:
        return _VARIOUS if stack is None else IDLE
    called, user_frame = _library_part(stack), _user_frame(stack)
    public = [frame for frame in called if _is_public(frame.call)] or list(called)
    if user_frame is None:
        return public[0].text()
    calls = dict.fromkeys(frame.call for frame in public[:1] + public[-1:])
    return " < ".join([*calls, user_frame.text(short=True)])


def _is_public(call: str) -> bool:
    return call.endswith("__") or not (call.startswith(("_", "<")) or call in _PLUMBING)


def _waits_in(stack: Optional[Stack]) -> Optional[str]:
    if not stack:
        return None if stack is None else IDLE
    called, innermost = _library_part(stack), stack[0]
    if any(frame.file.startswith(_COLLECTIVE_FILES) for frame in called) or any(
        innermost.file.startswith(file) and innermost.call in calls
        for file, calls in _COLLECTIVE_CALLS
    ):
        return COLLECTIVE
    if innermost.file == "ray/_private/worker.py" and innermost.call in _RAY_WAITS:
        # Ray Train's report() is a barrier, built on an actor.
        reports = any(
            each.file.startswith("ray/train/") and each.call == "report" for each in called
        )
        return COLLECTIVE if reports else RAY
    return None
