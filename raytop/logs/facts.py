"""What a log says besides its steps, ending and cause: its pauses, restarts and repeats."""

import re
from collections import Counter
from itertools import islice, takewhile
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from raytop.logs import formats, signatures
from raytop.logs.cause import COMPLAINT, LONGEST_CAUSE, Errors
from raytop.logs.choice import telling
from raytop.logs.closing import SAYS_NOTHING
from raytop.logs.counters import BRIEF_BAR_S
from raytop.logs.formats import Step
from raytop.logs.lines import likeness
from raytop.logs.runs import Entry, Run
from raytop.model import Bar, Cause, RepeatedLine
from raytop.text import mask

FEWEST_REPEATS = 3
_LAST_LINES = 5  # a line that the log ends in may alternate with a few others
_LONGEST_GAP = 100  # lines, between two copies of one that keeps repeating
_KINDS_WHILE_WAITING = 30  # of lines
_TROUBLE = r"[a-z]Error|error|[Ee]xception|[Ff]ail|[Cc]an.?t|[Cc]annot|[Uu]nable|[Tt]ime.{0,2}out"
_ROUNDS_RESULTS = (
    r"(?:aggregate_(?:fit|train):|fit_round \d+) [Rr]eceived "
    r"(?P<results>\d+) results and (?P<failures>\d+)"
)
_QUEUED_STEPS = 32  # that a job may still make on what a dead producer left
_MOST_RESTARTS = 20  # whose causes are looked for in one tail


class Activity(NamedTuple):
    """What keeps a job from its next step: checkpoint, evaluation, compilation, loading or bar."""

    name: Optional[str] = None
    done: Optional[int] = None
    total: Optional[int] = None


class Restart(NamedTuple):
    number: Optional[int]  # as the program counts them
    limit: Optional[int]
    cause: Optional[Cause]
    reached: Optional[Tuple[int, int]]  # the last epoch and step before it
    resumed: Optional[Tuple[int, int]]  # the first after it
    place: int
    stamp: Optional[float]
    seen_at: Optional[float] = None  # if it was seen to happen


def activity_after(entries: Sequence[Entry], activity: Activity) -> Activity:
    for at, entry in enumerate(entries):
        step, means = entry.step, entry.notice and entry.notice.means
        if step and (step.activity or (step.may_be_step_bar and step.unit != "epoch")):
            name = step.activity or activity.name or "bar"
            is_left = name == "bar" and not step.total and len(entries) - at > _LAST_LINES
            is_over = step.is_filled or is_left  # a bar with no total never fills
            activity = Activity() if is_over else Activity(name, step.step, step.total)
        elif means in signatures.ACTIVITIES:
            activity = Activity(means)
        elif means in (signatures.ACTIVITY_OVER, signatures.WAITING, signatures.RESTART):
            activity = Activity()
    return activity


def trials_in(run: Run) -> Dict[str, int]:
    """By status, in Tune's last summary of them, and with those that it has started since."""
    for entry, _ in reversed(run.notices):
        if entry.line.text.startswith(("Trial status: ", "Number of trials: ")):
            counts = re.findall(r"(\d{1,9}) ([A-Z]{5,12})\b", entry.line.text)
            trials = Counter({status: int(count) for count, status in counts[:8]})
            since = (e.line.text for e in run.entries if e.place > entry.place)
            started = sum(text.endswith(" started with configuration:") for text in since)
            started = min(started, trials["PENDING"])  # it sums up only twice a minute
            return dict(trials + Counter(RUNNING=started, PENDING=-started))
    return {}


def failed_rounds(run: Run) -> int:
    """Flower's last rounds in a row in which no client trained. It goes on, and ends well."""
    said = (each.line.text for each in reversed(run.entries) if "eceived" in each.line.text)
    rounds = filter(None, map(signatures.compiled(_ROUNDS_RESULTS).search, said))
    failed = takewhile(lambda each: each["results"] == "0" and each["failures"] != "0", rounds)
    return sum(1 for _ in failed)


def trial_error(run: Run) -> Optional[str]:
    """Tune's driver prints what each trial raised, and goes on with the others."""
    for report in reversed(run.reports):
        error = telling(report.errors)
        if report.proof == signatures.RAISED and error.role <= signatures.LOST:
            return mask(error.line)[:LONGEST_CAUSE]
    return None


def rays_warning(run: Run) -> Optional[str]:
    """Of a request that waits or a disk that fills, if the job has shown no life since."""
    has_waited = trials_in(run).keys() == {"PENDING"}  # Tune keeps printing its table meanwhile
    for entry in reversed(run.entries):
        if not (has_waited or entry.line.writer.is_daemon or entry.in_report or entry.is_trailer):
            break
        if entry.notice and entry.notice.name in ("resources", "disk-fills"):
            found = signatures.compiled(entry.notice.pattern).search(entry.line.text)
            return mask(entry.line.text[found.start() if found else 0 :])[:300]
    return None


def silence_at_limit_s(run: Run) -> Optional[float]:
    """At least: Slurm and the job may use two time zones, which differ by quarter hours."""
    lines = (each.line for each in run.entries)
    own = [line for line in lines if not (line.writer.is_daemon or line.text.startswith("srun: "))]
    at = next((at for at, line in enumerate(own) if "DUE TO TIME LIMIT" in line.text), 0)
    last, limit = (own[at - 1].stamp, own[at].stamp) if at else (None, None)
    if not (last and limit):
        return None
    silent_s = (limit - last) % 900
    return silent_s if silent_s < 800 else None  # else one clock may be a little ahead


def ends_in_a_bar(entries: Sequence[Entry]) -> bool:
    """Whether the last line is a bar of other work that has just counted on, and is not full."""
    bar = entries[-1].step if entries else None
    if not (bar and bar.is_bar and (bar.activity == "bar" or bar.may_be_step_bar)):
        return False
    if (bar.step or 0) >= (bar.total or 0):
        return False
    before = (each.step for each in entries[-_LAST_LINES:] if each.step)
    return any(each.counter == bar.counter and each.step != bar.step for each in before)


def last_bar(run: Run) -> Optional[Bar]:
    """None if it tells nothing of the work: it has not moved, or was a chore that is done."""
    done = run.last_notices["data-done"].place
    is_cut_short = run.is_over and any(each.place == done + 1 for each in run.reports)
    if run.last_notices["data-stage"].place > (0 if is_cut_short else done):  # Ctrl-C "finishes" it
        return _last_stage(run)
    bar = next((each.step for each in run.entries[::-1] if each.step and each.step.is_bar), None)
    if not (bar and bar.step and bar.total):
        return None
    is_chore = bar.activity in signatures.START_UP or (bar.clock_s or 0) < BRIEF_BAR_S
    if is_chore and bar.is_filled:
        return None
    title = re.split(r"  |[:([]", mask(bar.name))[0].strip()[:60]
    return Bar(bar.step, bar.total, title if re.search(r"[^\W\d]", title) else None)


def _last_stage(run: Run) -> Optional[Bar]:
    """With no terminal, Ray Data prints its bars as lines. A write counts its tasks, not rows."""
    stages = [stage for _, stage in run.facts("data-stage") if stage["name"] != "Write"]
    if not stages:
        return None
    return Bar(int(stages[-1]["done"]), int(stages[-1]["total"]), mask(stages[-1]["name"])[:60])


def repeated_line(
    entries: Sequence[Entry], old_lines: int, earlier: Optional[RepeatedLine]
) -> Optional[RepeatedLine]:
    """Of the lines since the last step. The first `old_lines` of the text were counted before."""
    said = [e for e in entries if not (e.step or e.in_report or SAYS_NOTHING.match(e.line.text))]
    waits = [e for e in entries[-_LAST_LINES:] if e.notice and e.notice.means == signatures.WAITING]
    for entry in (*waits[::-1], *(each for each in entries[::-1][:2] if each in said[-2:])):
        like = likeness(entry.line.text)
        same = _last_stretch([each for each in said if likeness(each.line.text) == like])
        repeated = _counted(
            entry.line.text, [(e.place, e.line.repeats) for e in same], old_lines, earlier
        )
        # A wait that is said only once is over as soon as another line follows.
        if entry.notice and entry in waits and (repeated.times > 1 or entry is entries[-1]):
            return repeated._replace(advice=entry.notice.advice)
        is_often = (
            len(same) >= FEWEST_REPEATS and same[-FEWEST_REPEATS] in entries[-2 * _LAST_LINES :]
        )
        is_worded = re.search("[a-z]{3}", like) and not like.endswith('",')  # as a list's item
        if is_often and is_worded and not (entry.line.writer.is_daemon or entry.is_trailer):
            return repeated
    return None


def _last_stretch(same: List[Entry]) -> List[Entry]:
    """A script may print a line at each of its stages, with much work between them."""
    gaps = (at for at in range(1, len(same)) if same[at].place - same[at - 1].place > _LONGEST_GAP)
    return same[max(gaps, default=0) :]


def repeated_error(
    run: Run, old_lines: int, earlier: Optional[RepeatedLine]
) -> Optional[RepeatedLine]:
    """The commonest error, unless it is only each rank's copy of one mishap."""
    errors = [
        (telling(each.errors).line, each.place, each.repeats, each.stream.writer)
        for each in run.reports
        if not each.stream.writer.is_controller
    ]
    errors += [
        (line.text, place, line.repeats, line.writer)
        for line, place, step, _, in_report in run.entries
        if not step
        and not in_report
        and not run.reports
        and COMPLAINT.match(line.text)
        and re.search(_TROUBLE, line.text)
        and not line.writer.is_daemon
    ]
    groups: Dict[str, List[Tuple[str, int, int, object]]] = {}
    for error in errors:
        groups.setdefault(likeness(error[0]), []).append(error)
    same = max(groups.values(), key=len, default=[])
    if not same:
        return None
    repeated = _counted(same[-1][0], [each[1:3] for each in same], old_lines, earlier)
    steps = [
        each.place for each in run.entries if each.step and each.step.counts > formats.READINGS
    ]
    is_old = sum(place > same[-1][1] for place in steps) > max(len(steps) / 2, 20)
    is_spread = not steps or same[-1][1] > steps[0]
    is_each_ranks = len({each[3] for each in same}) == repeated.times
    keeps_on = repeated.times >= FEWEST_REPEATS and is_spread and not is_old and not is_each_ranks
    return (
        repeated._replace(advice=signatures.signature_of(same[-1][0]).advice) if keeps_on else None
    )


def last_error(run: Run) -> Optional[Cause]:
    """A thread or worker that raised may be what the rest now wait for, once a queue ran dry."""
    kinds, since = set(), 0  # the lines from `since` on are of few kinds, as while it waits
    for entry in reversed(run.entries if run.reports else ()):
        if not entry.in_report and not entry.step:
            kinds.add(likeness(entry.line.text))
        if len(kinds) > _KINDS_WHILE_WAITING:
            since = entry.place
            break
    restart = run.last_notices[signatures.RESTART]
    recent = [
        each
        for each in run.reports[-_MOST_RESTARTS:]
        if each.proof > signatures.HANDLED and not each.errors[0].is_broadcast
        if each.errors[-1].frame or each.errors[-1].role != signatures.SYMPTOM  # a library retries
        if run.steps - each.end.steps <= (0 if each.is_launchers else _QUEUED_STEPS)
        and (each.end.steps or not run.steps)  # a job that began to step has survived its start
        and not (restart.place and each.end.steps <= restart.steps < run.steps)
        and each.end.place >= max(since, run.last_notices[signatures.RESUME].place)
    ]
    if not recent:
        return None
    return Errors([run]).between(recent[0].place - 1, run.entries[-1].place + 1)


def is_alike(first: Optional[Cause], second: Optional[Cause]) -> bool:
    return bool(first and second and likeness(first.line or "") == likeness(second.line or ""))


def _counted(
    text: str, seen: Sequence[Tuple[int, int]], old_lines: int, earlier: Optional[RepeatedLine]
) -> RepeatedLine:
    """`seen` has each one's place, and how many lines Ray folded into it."""
    line = mask(text.strip())[:LONGEST_CAUSE]
    times = sum(repeats or 1 for _, repeats in seen)
    if earlier and likeness(earlier.line) == likeness(line):
        times = max(times, earlier.times + sum(n or 1 for place, n in seen if place > old_lines))
    return RepeatedLine(line, times)


def restarts_in(run: Run, counter: Optional[Step]) -> List[Restart]:
    marks = [entry for entry, _ in run.meaning(signatures.RESTART)]
    if not marks:
        return []
    steps = [
        (each.place, each.step.reach, each.line.writer.pid)
        for each in run.entries
        if each.step and counter and each.step.counter == counter.counter and not each.line.repeats
    ]
    errors = Errors([run])
    places = [0, *(mark.place for mark in marks), run.entries[-1].place + 1]
    restarts = []
    for before, mark, after in list(zip(places, marks, places[2:]))[-_MOST_RESTARTS:]:
        own = (e.line for e in run.entries if e.place >= mark.place)
        said = " ".join(islice((line.text for line in own if line.writer == mark.line.writer), 4))
        if "Source: controller" in said:
            continue  # no worker has failed: it waits for room to start them
        made = [each for each in steps if before < each[0] < mark.place]
        gone = {each[2] for each in made} - {None}  # their last lines may come after the mark
        next_made = [each for each in steps if mark.place < each[0] < after and each[2] not in gone]
        # Ray Train prints the error both before and after it says that it will retry.
        start = made[0][0] if made else (before + mark.place) // 2 if before else 0
        end = next_made[0][0] if next_made else after
        cause = errors.between(made[-1][0] if made else start, end) or errors.between(start, end)
        if cause and signatures.signature_of(cause.line or "").role == signatures.WRAPPER:
            cause = None  # Ray holds back lines that it has seen lately, such as the same traceback
        reached, resumed = made[-1][1] if made else None, next_made[0][1] if next_made else None
        restarts.append(
            Restart(*_numbers(said), cause, reached, resumed, mark.place, mark.line.stamp)
        )
    return restarts


def _numbers(said: str) -> Tuple[Optional[int], Optional[int]]:
    """Which restart this is, and how many are allowed."""
    count = re.search(r"Error count: (\d{1,9}) \(max allowed: (\d{0,9})", said)
    left = re.search(r"(\d{1,9})/(\d{1,9}) attempts left", said)
    if left:
        return int(left.group(2)) - int(left.group(1)) + 1, int(left.group(2))
    return (int(count.group(1)), int(count.group(2) or -1)) if count else (None, None)


def joined_restarts(
    old: Tuple[Restart, ...], new: List[Restart], old_lines: int, seen_at: Optional[float]
) -> Tuple[Restart, ...]:
    """Successive tails overlap, and the latest restart's error and first step may come later."""
    again = [each for each in new if each.place <= old_lines]
    if old and again:
        last, more = old[-1], again[-1]
        old = (
            *old[:-1],
            more._replace(
                cause=last.cause or more.cause, reached=last.reached, seen_at=last.seen_at
            ),
        )
    fresh = (each._replace(seen_at=seen_at) for each in new if each.place > old_lines)
    return (*old, *fresh)[-10 * _MOST_RESTARTS :]
