"""Splits a log into its runs: a requeued Slurm job appends to its file, and so does nohup.

Many runs leave no mark, so one is begun on a hint, and joined to the one before if that was false.
"""

import functools
import re
from typing import Callable, Dict, List, Optional, Tuple

from raytop.logs import formats, lines, signatures, steps
from raytop.logs.choice import is_a_steps_exit
from raytop.logs.runs import Entry, Run
from raytop.logs.signatures import LOST, NODE_STARTED, SYMPTOM
from raytop.logs.tracebacks import Error, Process

IsOwn = Callable[[Optional[str], int], bool]  # by a Ray worker's address and pid

_LINES_AT_EXIT = 100  # that a script and its scheduler may print after the program
_LAUNCHERS_OWN = re.compile(r"^\*+$|^Killing subprocess ")  # beside its notice of the launch


def read(text: str, is_own: Optional[IsOwn] = None, own: Optional[Process] = None) -> List[Run]:
    """The runs, oldest first: at least one."""
    return _of_text(text) if is_own is None and own is None else _split(text, is_own, own)


@functools.lru_cache(maxsize=2)  # a file is read for its progress, and then for its cause
def _of_text(text: str) -> List[Run]:
    return _split(text, None, None)


def _split(text: str, is_own: Optional[IsOwn], own: Optional[Process]) -> List[Run]:
    runs, parsed = [Run(own)], list(lines.parse(text))
    for place, line in enumerate(parsed, 1):
        if is_own and line.writer.pid and not is_own(line.writer.ip, line.writer.pid):
            continue
        entry = runs[-1].label(line, place)
        # Of a Ray job's log only the tail is read, whose first lines are no start-up.
        is_replay = not (own or is_own) and runs[-1].is_replayed_by(parsed, place - 1)
        if is_replay or (not own and runs[-1].is_followed_by(entry)):
            _rejoin(runs)
            runs.append(Run())
        runs[-1].add(entry)
    _rejoin(runs)
    runs[-1].size = len(parsed)
    last_stream = runs[-1].last_stream
    if last_stream:
        last_stream.end()
    for run in runs:
        run.reports = [report for report in run.reports if report.errors]
    return runs


def _rejoin(runs: List[Run]) -> None:
    """Only when a run is whole does it show whether its first line really began one."""
    if len(runs) > 1 and any(rule(runs[-1], runs[-2]) for rule in _FALSE_STARTS):
        for entry in runs.pop().entries:
            runs[-1].add(runs[-1].label(entry.line, entry.place))


def _is_launchers_buffer(run: Run, before: Run) -> bool:
    """A launcher's first lines may be flushed only as it exits."""
    rest = (each for each in run.entries if not (each.notice and each.notice.name == "launch"))
    return all(_LAUNCHERS_OWN.search(each.line.text) for each in rest)


def _is_closing_bar(run: Run, before: Run) -> bool:
    """A bar is drawn once more after a traceback."""
    return _begins_with_a_bar(run) and run.steps <= 1


def _is_scripts_last_word(run: Run, before: Run) -> bool:
    """A script may print the date, or the state of its GPUs, both first and last."""
    first = run.entries[0]
    is_marked = first.step or run.meaning(signatures.START, signatures.RESUME) or before.is_requeued
    is_start_up = run.opens_like(before) and not run.last_notices["nvidia-smi"].place
    is_start_up |= before.is_long_before(first.line)
    # Slurm tells of a kill for memory only when the script has ended.
    kills = sum(each.signature.name == "host-memory" and not each.frame for each in _errors(run))
    has_failed = len(run.reports) > kills
    return not (has_failed or is_marked or is_start_up) and _is_short(run)


def _is_another_rank(run: Run, before: Run) -> bool:
    """Each rank prints its first lines, and then fails to start in the same way."""
    errors, earlier = _errors(run), before.reports[-1].errors if before.reports else []
    is_same = bool(errors and earlier) and errors[0].line == earlier[-1].line
    is_marked = before.is_over or run.last_notices["nohup"].place
    return is_same and not (before.steps or run.steps or is_marked)


def _is_aftermath(run: Run, before: Run) -> bool:
    """Its errors only follow: other ranks lose their peer, or the next command lacks a file."""
    errors = _errors(run)
    if not errors or before.is_over or run.meaning(signatures.START):
        return False
    if run.opens_like(before) and run.meaning(signatures.RESUME):
        return False  # a late rank repeats the first lines too, but not a launcher's or Ray's
    if not before.steps and any(each.step and each.step.step for each in run.entries):
        return False  # it has got further than the one before
    if errors[0].signature.may_follow and _is_short(run) and not run.opens_like(before):
        return True
    return min(each.role for each in errors) > (LOST if _begins_with_a_bar(run) else SYMPTOM)


def _is_next_lap(run: Run, before: Run) -> bool:
    """A log may begin with lines that each epoch prints, but then a count goes on."""
    if before.may_be_over or run.meaning(signatures.START):
        return False
    reached, resumed = _counts(before.entries), _counts(run.entries[::-1])
    return any(count > reached.get(counter, count) for counter, count in resumed.items())


def _has_the_same_workers(run: Run, before: Run) -> bool:
    """Ray's workers end with their driver, though a new container may give out the same pids."""
    is_marked = run.meaning(signatures.START) or any("Ray" in e.line.text for e, _ in run.notices)
    return not is_marked and any(each.pid and each in before.streams for each in run.streams)


def _is_past_set_up(run: Run, before: Run) -> bool:
    """A script may prepare its data, say that this is done, and only then start Ray."""
    first = run.entries[0].notice
    if not first or first.means != signatures.RESUME or before.reports:
        return False
    has_ended = before.meaning(signatures.RESUME, signatures.FINISHED, signatures.EXITED)
    return not (has_ended or steps.read(before.entries, None).points)


def _is_first_driver(run: Run, before: Run) -> bool:
    """Ray's nodes come first, and one of them may fail to start."""
    starts = [e.line.text.endswith(NODE_STARTED) for e, _ in before.meaning(signatures.RESUME)]
    has_only_nodes = bool(starts) and all(starts) and not before.steps
    has_only_nodes &= all(map(is_a_steps_exit, _errors(before)))
    return has_only_nodes and "Connected to Ray" in run.entries[0].line.text


def _is_last_stage(run: Run, before: Run) -> bool:
    """A script may join Ray again to evaluate what it has trained, and then stop Ray."""
    first = run.entries[0].notice
    is_joined = first and first.means == signatures.RESUME and not run.meaning(signatures.START)
    has_closed = "-- Stopped all" in run.entries[-1].line.text and not (run.steps or run.reports)
    return bool(is_joined and has_closed and before.steps and before.meaning(signatures.FINISHED))


_FALSE_STARTS = (
    _is_first_driver,
    _is_last_stage,
    _is_past_set_up,
    _has_the_same_workers,
    _is_next_lap,
    _is_launchers_buffer,
    _is_closing_bar,
    _is_scripts_last_word,
    _is_another_rank,
    _is_aftermath,
)


def _begins_with_a_bar(run: Run) -> bool:
    first = run.entries[0].step
    return bool(first and first.may_be_step_bar)


def _is_short(run: Run) -> bool:
    return len(run.entries) < _LINES_AT_EXIT and not steps.read(run.entries, None).points


def _counts(entries: List[Entry]) -> Dict[Tuple[int, str], Tuple[int, int]]:
    """Each counter's last epoch and step."""
    counts = (each.step for each in entries if each.step and each.step.counts > formats.READINGS)
    return {step.counter: step.reach for step in counts}


def _errors(run: Run) -> List[Error]:
    return [error for report in run.reports for error in report.errors]
