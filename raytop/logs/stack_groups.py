"""Merges the samples of many workers' stacks into a few groups."""

from collections import Counter
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from raytop.logs import frames
from raytop.logs.stacks import (
    CHILD,
    COLLECTIVE,
    IDLE,
    MESSAGE,
    RAY,
    Stack,
    StackFrame,
    library_part,
    user_frame,
    waits_in,
)
from raytop.model import StackGroup, Suspect

MOST_GROUPS = 8
DRIVER = "the driver"  # its name and its role
CHILDREN = "children of "  # begins the role of a worker's child
_FEW_GROUPS = 3  # beyond this, the workers that move are one group
_KEPT_FRAMES, _KEPT_WORKERS = 30, 8
# Wrappers and other inner calls, whose names tell the user nothing.
_PLUMBING = (
    "wrapper", "wrapped", "wrapped_fn", "inner", "decorate_context", "auto_init_wrapper",
    "get_objects",
)  # fmt: skip


class Worker(NamedTuple):
    name: str  # `rank 2`, an actor's label, or DRIVER
    node_id: Optional[str]
    pid: int
    actor_id: Optional[str] = None
    rank: Optional[int] = None
    helper: bool = False  # it has no GPU or rank, in a job whose other workers do
    role: str = ""  # the same for peers: an actor's class, or a task's name
    gpu: Optional[str] = None
    host: Optional[str] = None
    task: Optional[str] = None  # the newest that it runs
    task_s: Optional[float] = None  # since that began
    parent: Optional[int] = None  # the worker's pid, if this is a descendant of one
    has_namesakes: bool = False

    def child(self, pid: int) -> "Worker":
        name, role = f"a child of {self.name}", CHILDREN + (self.role or "workers")
        return self._replace(name=name, role=role, pid=pid, parent=self.pid)


class _Seen(NamedTuple):
    worker: Worker
    stack: Optional[Stack]  # where its samples were; None if they were all over
    moving: bool
    waits_in: Optional[str]


def merge(samples: Dict[Worker, List[Stack]]) -> Tuple[StackGroup, ...]:
    """Groups the workers by where they are: the minority first, then helpers, then the idle."""
    seen = _with_children([_seen(worker, stacks) for worker, stacks in samples.items() if stacks])
    # A driver or a launcher that only waits for stuck ranks is no news.
    dull = (IDLE, RAY, CHILD) if any(each.waits_in == COLLECTIVE for each in seen) else (IDLE,)
    seen = [
        each
        for each in seen
        if not each.worker.helper
        or (each.waits_in not in dull and not all(f.is_runtime for f in each.stack or ()))
    ]
    alike = _by_place(seen)
    if len(alike) > _FEW_GROUPS:
        busy = {each.worker.role for each in seen if each.moving and each.stack is None}
        places = Counter(group[0].worker.role for group in alike if group[0].moving)
        busy.update(role for role, count in places.items() if count > 1)
        alike = _by_place([_vague(e) if e.moving and e.worker.role in busy else e for e in seen])
    alike.sort(key=lambda group: (len(group), group[0].waits_in is not None))
    if len(alike) > MOST_GROUPS:
        middle = slice(MOST_GROUPS - 3, -2)
        alike[middle] = [[_vague(each) for group in alike[middle] for each in group]]
    return tuple(sorted((_group(each, alike) for each in alike), key=_order))


def _vague(each: _Seen) -> _Seen:
    return each._replace(stack=None, waits_in=None)


def _seen(worker: Worker, stacks: List[Stack]) -> _Seen:
    summary, times = Counter(map(_summary, stacks)).most_common(1)[0]
    usual = next(stack for stack in stacks if _summary(stack) == summary)
    moving = len({tuple(frame.text() for frame in stack) for stack in stacks}) > 1
    if 2 * times > len(stacks):
        return _Seen(worker, usual, moving, waits_in(usual))
    # An endless loop stays within one call, however it moves there.
    depth = 0
    for level in zip(*map(reversed, stacks)):
        if len({(frame.function, frame.file) for frame in level}) > 1:
            break
        depth += 1
    shared = usual[len(usual) - depth :]
    return _Seen(worker, shared if user_frame(shared) else None, True, None)


def _with_children(seen: List[_Seen]) -> List[_Seen]:
    """Marks the workers that wait for a child, and drops the children that nobody waits for."""
    own = {(each.worker.node_id, each.worker.pid): each for each in seen if not each.worker.parent}
    kept = []
    for each in seen:
        key = (each.worker.node_id, each.worker.parent or 0)
        parent = own.get(key)
        if parent is None or (each.worker.node_id, each.worker.pid) in own:
            continue
        is_stuck = not each.moving and user_frame(each.stack or ())
        if each.waits_in == MESSAGE:
            if parent.waits_in == MESSAGE:  # each waits for the other; the task is the parent's
                kept.append(each._replace(worker=each.worker._replace(task_s=None)))
        # A parent that seems to wait for nobody may be sleeping between looks at its child.
        elif parent.waits_in != COLLECTIVE and (parent.waits_in or is_stuck):
            kept.append(each)
            if parent.waits_in != IDLE:
                own[key] = parent._replace(waits_in=CHILD)
    return [*own.values(), *kept]


def _callers(each: _Seen) -> Stack:
    """Ranks that reach one collective by different ways are not in the same one."""
    stack = each.stack if each.stack and each.waits_in == COLLECTIVE else ()
    return tuple(frame._replace(on_cpu=False) for frame in stack if frame.is_users)


def _by_place(seen: List[_Seen]) -> List[List[_Seen]]:
    alike: Dict[object, List[_Seen]] = {}
    for each in seen:
        place = (_summary(each.stack), each.waits_in, _callers(each))
        alike.setdefault((each.worker.helper, each.worker.role, place), []).append(each)
    return list(alike.values())


def _order(group: StackGroup) -> Tuple[object, ...]:
    return group.waits_in == IDLE, group.helper, group.size, bool(group.waits_in), group.summary


def _group(members: List[_Seen], everyone: List[List[_Seen]]) -> StackGroup:
    workers, first = [each.worker for each in members], members[0]
    stack, summary = first.stack or (), _summary(first.stack)
    for other, *_ in everyone:
        if _summary(other.stack) == _summary(first.stack):
            differ = [frame for frame in _callers(first) if frame not in _callers(other)]
            summary = f"{_summary(stack)} < {differ[0].text(short=True)}" if differ else summary
    own = user_frame(stack)
    place = own.text(short=True) if own else _library_frames(stack)[0].text() if stack else None
    several_roles = len({group[0].worker.role for group in everyone if len(group) > 1}) > 1
    return StackGroup(
        frames=tuple(frame.text() for frame in stack[:_KEPT_FRAMES]),
        user_frame=place if own else None,
        actor_ids=tuple(sorted({worker.actor_id for worker in workers if worker.actor_id})),
        ranks=tuple(sorted({worker.rank for worker in workers if worker.rank is not None})),
        size=len(workers),
        summary=summary,
        waits_in=first.waits_in,
        moving=any(each.moving for each in members),
        who=_who(workers, several_roles),
        role=first.worker.role,
        helper=first.worker.helper,
        on_cpu=any(each.stack[0].on_cpu for each in members if each.stack),
        task_s=min((each.task_s for each in workers if each.task_s is not None), default=None),
        workers=tuple(
            Suspect(each.actor_id, each.rank, each.gpu, place, each.pid, each.name, each.host)
            for each in workers[:_KEPT_WORKERS]
        ),
    )


def _who(workers: Sequence[Worker], several_roles: bool) -> str:
    first = workers[0]
    if len(workers) == 1:
        return f"{first.name} (pid {first.pid})" if first.has_namesakes else first.name
    if first.parent:
        return f"{len(workers):,} {first.role}"
    noun = "workers" if any(worker.rank is None for worker in workers) else "ranks"
    return f"{len(workers):,} {noun}" + (f" of {first.role}" if several_roles else "")


def _library_frames(stack: Stack) -> List[StackFrame]:
    """The calls below the user's frame that a reader would know, innermost first."""
    called = library_part(stack)
    public = [frame for frame in called if _is_public(frame.call)] or list(called)
    return [frame for frame in public if not frames.is_standard(frame.file)] or public


def _summary(stack: Optional[Stack]) -> str:
    """The innermost library call, the one that the user made, and the user's own frame."""
    if not stack:
        return "various places" if stack is None else IDLE
    called, own = _library_frames(stack), user_frame(stack)
    if own is None:
        return called[0].text()
    inner = [frame for frame in called[:1] if not frames.is_standard(frame.file)]
    calls = dict.fromkeys(f.function if f.call == "wait" else f.call for f in inner + called[-1:])
    return " < ".join([*calls, own.text(short=True)])


def _is_public(call: str) -> bool:
    return call.endswith("__") or not (call.startswith(("_", "<")) or call in _PLUMBING)
