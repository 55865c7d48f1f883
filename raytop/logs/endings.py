"""How a run ended: by an error, by its own word, by its last step, or only by the look of it."""

import re
from itertools import takewhile
from typing import Iterator, List, NamedTuple, Optional, Sequence

from raytop.logs import closing, numbered, signatures, totals
from raytop.logs.cause import Errors
from raytop.logs.facts import trials_in
from raytop.logs.formats import Step
from raytop.logs.lines import likeness
from raytop.logs.points import Point
from raytop.logs.runs import Entry, Run
from raytop.logs.signatures import EXIT
from raytop.logs.tracebacks import Counts, Report
from raytop.model import Cause

# What one of a job's files may show, and so disprove the ending of another.
ANY_STEPS, LATER_STEPS, A_GOOD_TRIAL, RAYS_NODES = "steps", "later steps", "good trial", "nodes"

_LATE_STEPS, _STEPS_OF_A_FOLD = 3, 20
_MOST_ENDS = 64  # each rank may say that it is done
_LINES_AFTER_SHUTDOWN = 5
_LINES_AFTER_THE_END, _LINES_AFTER_NO_WORK = 200, 30  # that may follow a script's "done"
_BARE_DONE = r"(?i)(?:^|[^a-z ] *)done\W*$"  # it does not say what is done
_NEXT_OF_MANY = (
    r"(?i)\W*(?:\w+[]:] )?(?:(?:(?:starting|running) \w+|experiment|fold) \d+ ?(?:/|of) ?\d"
    r"|(?:start(?:ing)?|(?<=\* )running) training\b)"
)


class Ending(NamedTuple):
    name: Optional[str] = None  # if the log proves it
    looks_finished: bool = False
    trouble: Optional[Cause] = None  # an error that it had not got over when its user ended it
    cause: Optional[Cause] = None  # if it failed
    disproof: Optional[str] = None  # it did not end so, if another of the job's files shows this


def ending_of(
    run: Run,
    points: Sequence[Point],
    total: Optional[int] = None,
    count: Optional[numbered.Count] = None,
) -> Ending:
    """`count` is the last numbered line of a run that has no points."""
    errors = Errors([run])
    failure = errors.failure()
    if failure:
        name, cause = failure
        trouble = errors.before_the_stop() if name in ("cancelled", "interrupted") else None
        fatal = cause if name == "failed" else None
        return Ending(name, trouble=trouble, cause=fatal, disproof=_disproof(run))
    if _may_have_given_up(run) and not count:
        return Ending()
    due = totals.reports_due(points, total)
    is_said_over = due == totals.UNKNOWN and points and _has_ended_last_epoch(run)
    is_short = due != totals.AT_TOTAL and points
    if is_said_over or (is_short and _has_last_epochs_loss(run, points[-1].step)):
        due = totals.NONE_DUE
    is_counted_out = due in (totals.NONE_DUE, totals.AT_TOTAL)
    said = [last for means in signatures.ENDINGS for last in run.meaning(means)[-1:]]
    if due == totals.MORE_DUE and points[-1].step.total and not closing.may_close(run, due):
        said = [each for each in said if each[1].place != run.last_notices["job-over"].place]
    busy_at = _still_at_work(run, points) if said or is_counted_out else 0
    if any(entry.place >= busy_at and _is_the_end(run, entry, at.steps) for entry, at in said):
        return Ending("finished", disproof=LATER_STEPS)  # it may have been a stage of the script
    shut_down = run.last_notices["shut-down"]
    is_last = shut_down.place and run.calm_lines - shut_down.calm_lines <= _LINES_AFTER_SHUTDOWN
    if is_last and not points:
        return Ending("shut_down")
    is_cut_off = run.last_stream and run.last_stream.is_in_traceback
    if is_counted_out and (is_cut_off or busy_at or _starts_again(run, points[-1].step)):
        return Ending()
    if due == totals.AT_TOTAL:
        if not _has_gone_far_past(run, points[-1].step):
            return Ending("finished")
        due = totals.UNKNOWN  # of a later stage
    if count and 0 < count.done == count.total and closing.is_calm_after(run, count.entry.place):
        return Ending(looks_finished=True)
    if any(_ends_one_of_many(run, *each) for each in said) and closing.may_close(run, due):
        return Ending(looks_finished=True)
    has_trained = bool(points) and totals.is_training(points)
    return Ending(looks_finished=closing.looks_finished(run, due, has_trained))


def _disproof(run: Run) -> Optional[str]:
    """What the job's stdout would have to show, for this stderr's errors not to be its end."""
    last = run.reports[-1].errors[-1]
    if last.signature.name == "trials" and not (last.frame or last.in_library):
        return A_GOOD_TRIAL  # Tune lists there only those that failed
    errors = [error for each in run.reports for error in each.errors]
    is_slurms = all(e.signature.name == "step-cancelled" or e.role == EXIT for e in errors)
    if is_slurms and errors[0].role != EXIT:
        return RAYS_NODES  # whose steps Slurm cancels when the script ends
    if not run.steps and all(map(_is_of_set_up, run.reports)):
        return ANY_STEPS
    is_job_over = run.is_over or closing.is_job_over(run)
    return None if is_job_over else LATER_STEPS  # of the next run of a sweep


def _is_of_set_up(report: Report) -> bool:
    """Such as `module: command not found`, and no program's death of a missing package."""
    return report.proof <= signatures.RAISED and report.errors[-1].kind == "environment"


def _may_have_given_up(run: Run) -> bool:
    """A script may catch every error and then say "done", though it has shown no work."""
    raised = [r for r in run.reports if r.proof > signatures.HANDLED and r.errors[-1].frame]
    has_worked = run.steps or run.meaning(signatures.FINISHED, signatures.EXITED)
    has_worked = has_worked or any(run.last_notices[n].place for n in ("shut-down", "task-retried"))
    is_near = raised and run.entries[-1].place - raised[-1].end.place < _LINES_AFTER_THE_END
    unstarted = filter(_is_of_set_up, run.reports[-1:])
    is_near = is_near or any(run.entries[-1].place == each.end.place + 1 for each in unstarted)
    return bool(is_near) and not has_worked


def _still_at_work(run: Run, points: Sequence[Point]) -> int:
    """The place of a later stage's line, if the log ends in the middle of that stage; else 0."""
    own = [each for each in run.entries[-_LINES_AFTER_THE_END:] if not each.line.writer.is_daemon]
    if not own:
        return 0
    if own[-1].is_trailer:  # wandb's last lines may be those of the stage before
        said = next((each for each in own[::-1] if not each.is_trailer), None)
        has_exited = run.last_notices[signatures.EXITED].place
        return own[-1].place if said and _announces_work(said) and not has_exited else 0
    if {"RUNNING", "PENDING"} & trials_in(run).keys():  # what has ended is one trial of a sweep
        return max(run.last_notices[name].place for name in ("trials", "trial-done"))
    if _announces_work(own[-1]):
        return own[-1].place
    is_a_step = points and own[-1].step and own[-1].step.counter == points[-1].step.counter
    count = numbered.last_count(run) if not is_a_step and "/" in own[-1].line.text else None
    if count and count.entry is own[-1] and count.done < count.total - 1:
        return own[-1].place
    bars = [(each.place, each.step) for each in own if each.step and each.step.is_bar]
    if not bars or (points and bars[-1][1].counter == points[-1].step.counter):
        return 0
    place, bar = bars[-1]
    before = [at for at, each in bars if each.counter == bar.counter and each.step != bar.step]
    is_due = before and own[-1].place - place <= place - before[-1]
    return place if is_due and 0 < (bar.step or 0) < (bar.total or 0) - 1 else 0


def _announces_work(entry: Entry) -> bool:
    """A plain print may have waited in a buffer since the program began, but a logger's has not."""
    line = entry.line
    is_logged = not line.writer.pid and (line.stamp or "INFO" in line.text)
    return bool(is_logged and signatures.compiled(signatures.UNDER_WAY).search(line.text[:300]))


def _is_the_end(run: Run, entry: Entry, steps_before: int) -> bool:
    later = [each for each in run.entries if each.place > entry.place]
    # A bar is drawn once more as it closes, and a last step's line may be late.
    has_stepped = run.steps - steps_before >= _LATE_STEPS and not _is_buffer(run, entry, later)
    if has_stepped or any(map(_is_next_of_many, later)):
        return False
    if entry.notice and entry.notice.means != signatures.SAYS_DONE:
        return True
    if entry.line.writer.pid and trials_in(run):
        return False  # one trial says so, and Tune will tell of the whole
    said_at = _steps_when_said(run, entry)
    if sum(at < steps_before for at in said_at) > 1 or (len(said_at) > _MOST_ENDS and later):
        return False  # it is said after each epoch, fold or request
    if steps_before:
        return sum(map(closing.has_words, later)) <= _LINES_AFTER_THE_END
    # It may speak of a stage of start-up, or be a model's own words.
    has_begun = run.steps or len(later) > _LINES_AFTER_NO_WORK or any(map(_begins, later))
    return not (has_begun or entry.line.writer.pid or re.search(_BARE_DONE, entry.line.text))


def _is_buffer(run: Run, entry: Entry, later: List[Entry]) -> bool:
    """Whether the later steps were flushed at exit: a few with no count, or the same ones again."""
    counts = [each.step for each in later if each.step and each.step.step]
    if not counts:
        return entry.is_trailer and len(later) < _LINES_AFTER_NO_WORK
    earlier = [
        e.step for e in run.entries[: -len(later)] if e.step and e.step.unit == counts[-1].unit
    ]
    is_its_own = any(each.counter == counts[-1].counter for each in earlier)
    return not is_its_own and any(each.step == counts[-1].step for each in earlier[-1:])


def _ends_one_of_many(run: Run, entry: Entry, at: Counts) -> bool:
    """Whether the log ends in a "done" that follows each fold. A kill seldom falls there."""
    is_rare = run.steps >= _STEPS_OF_A_FOLD * len(set(_steps_when_said(run, entry)))
    is_last = run.steps - at.steps < _LATE_STEPS
    return is_rare and is_last and closing.is_calm_after(run, entry.place)


def _steps_when_said(run: Run, entry: Entry) -> List[int]:
    like = likeness(entry.line.text)
    return [at.steps for each, at in run.notices if likeness(each.line.text) == like]


def _has_ended_last_epoch(run: Run) -> bool:
    counts = (e.step for e in reversed(run.entries) if e.step and e.step.step and not e.step.is_bar)
    last = next(counts, None)
    return bool(last and last.is_over and last.step == last.total)


def _has_last_epochs_loss(run: Run, reached: Step) -> bool:
    """Whether a line gives it after that epoch's bar, which may stop short of full."""
    if not (reached.is_bar and reached.epochs):
        return False
    since = (each.step for each in _since(run, reached) if each.step and each.step.metrics)
    return any(e.unit == "epoch" and e.step == e.total == reached.epoch for e in since)


def _since(run: Run, last: Step) -> Iterator[Entry]:
    newest_first = reversed(run.entries)
    return takewhile(lambda e: not (e.step and e.step.counter == last.counter), newest_first)


def _starts_again(run: Run, last: Step) -> bool:
    return any(map(_is_next_of_many, _since(run, last)))


def _has_gone_far_past(run: Run, last: Step) -> bool:
    said = (e for e in _since(run, last) if not (e.step or e.is_trailer or e.line.writer.pid))
    return sum(map(closing.has_words, said)) > _LINES_AFTER_THE_END


def _is_next_of_many(entry: Entry) -> bool:
    """As when a script trains once for each seed or fold. The line may be a step or a pause too."""
    return bool(re.match(_NEXT_OF_MANY, entry.line.text))


def _begins(entry: Entry) -> bool:
    means = entry.notice.means if entry.notice else entry.step and entry.step.activity
    return means in (*signatures.START_UP, signatures.WAITING, signatures.START, signatures.RESUME)
