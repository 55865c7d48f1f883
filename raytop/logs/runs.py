"""One run of a log: it gives each line one label, and says which line may begin the next run."""

import re
from collections import defaultdict
from typing import Dict, Iterable, List, NamedTuple, Optional, Sequence, Tuple

from raytop.logs import formats, lines, signatures
from raytop.logs.bars import Bars
from raytop.logs.formats import Step
from raytop.logs.lines import Line, Writer
from raytop.logs.signatures import DIED, EXIT, LOST, OUTERMOST, Notice
from raytop.logs.tracebacks import Counts, Process, Report, Stream

_OPENING_LINES = 12
_SHARE_REPLAYED = 0.6  # of them, that the next run prints too: warnings come and go
_COMPARED = 70  # characters of each
_PYTHONS_WARNING = re.compile(r"\S{1,300}\.py:\d+: \w*Warning: ")
_ZEROS = re.compile("00+")
_LONGEST_PAUSE_S = 3600.0
_LATE_STEPS = 20  # that other ranks may still print after a run's end
# The last words of wandb, uvicorn and Ray's nodes follow a crash too, and are no sign of life.
_TRAILER = re.compile(
    r"^wandb:|resource_tracker: There appear"
    r"|^INFO: +(?:Shutting down|(?:Waiting for a|A)pplication shutdown|Finished server process)"
    r"|^20\S+ \S+ INFO (?:handleInformTeardown:|server(?::| is) (?:shut|clos|list)|connection: )"
    r"|node\.py:\d+ -- (?:Node \w+ received SIGTERM|Local node finished draining)"
    r"|before absl::InitializeLog|: Got goaway "
    r"|scripts\.py:\d+ -- (?:Send termination|Stopped all|Attempted to stop|\d+/\d+ stopped)"
)
_RESTART = Notice("restart", signatures.RESTART, "", "")
_TIDY_UP = Notice("tidy-up", signatures.ACCOUNTING, "", "")
_ENDED_BY_SLURM = (": Killed", ": Terminated")  # the ends of srun's lines about a task
_PAUSES = (*signatures.ACTIVITIES, signatures.ACTIVITY_OVER, signatures.NOTHING)


class Entry(NamedTuple):
    """A line and its label: a step, a notice, a part of an error's report, or none of these."""

    line: Line
    place: int  # its number in the whole text
    step: Optional[Step] = None
    notice: Optional[Notice] = None
    in_report: bool = False

    @property
    def is_trailer(self) -> bool:
        means = self.notice and self.notice.means
        is_like = means == signatures.ACCOUNTING or _TRAILER.search(self.line.text[:300])
        return bool(is_like) and means not in signatures.ERROR_NOTICES


class Run:
    def __init__(self, own: Optional[Process] = None) -> None:
        """`own` is the process, where the lines are one worker's file."""
        self.entries: List[Entry] = []
        self.reports: List[Report] = []
        self.notices: List[Tuple[Entry, Counts]] = []  # but errors and pauses
        self.last_notices: Dict[str, Counts] = defaultdict(Counts)  # by meaning, and by name
        self.streams: Dict[Writer, Stream] = {}
        self.steps = self.calm_lines = 0
        self.size = 0  # the lines of the whole text up to its end, other jobs' too
        self.is_over = False  # its job has ended, and not only one of its processes
        self.has_ray_apart = False  # from the driver, as in the steps of a Slurm job
        self._own = own
        self._ended_at: Optional[int] = None  # its steps, when a line said that it may be over
        self._is_refused = False  # its last line says that a lone program could not be started
        self.is_requeued = False  # Slurm has preempted it, and so starts its script again
        self._is_cancelled = False  # Slurm has said that it ends the job or one of its steps
        self._is_quoted = False  # Ray repeats a failed job's last lines
        self._opening: Dict[str, List[int]] = {}  # where the likes of its first lines stand
        self._work_at: Optional[int] = None  # where its first step stands
        self._last_steps: Dict[Tuple[int, str], int] = {}
        self._failure: Optional[Entry] = None  # torchrun's word that a rank failed
        self._bars = Bars()
        self._heading = ""  # of Tune's table
        self._columns: List[str] = []  # of a table of epochs or steps

    @property
    def last_stream(self) -> Optional[Stream]:
        """That of the last line's writer."""
        return self.streams[self.entries[-1].line.writer] if self.entries else None

    @property
    def may_be_over(self) -> bool:
        return self.is_over or self._ended_at is not None

    def meaning(self, *means: str) -> List[Tuple[Entry, Counts]]:
        return [each for each in self.notices if each[0].notice and each[0].notice.means in means]

    def named(self, name: str) -> List[Tuple[Entry, Counts]]:
        return [each for each in self.notices if each[0].notice and each[0].notice.name == name]

    def facts(self, name: str) -> Iterable[Tuple[Writer, Dict[str, str]]]:
        """The named groups of each notice of this name."""
        for entry, _ in self.named(name):
            found = entry.notice and signatures.compiled(entry.notice.pattern).search(
                entry.line.text
            )
            if found:
                yield entry.line.writer, found.groupdict()

    def label(self, line: Line, place: int) -> Entry:
        step = formats.step_of(line.text)
        step = step and self._bars.in_context(step)
        before = self.entries[-1].notice if self.entries else None
        if before and before.name in ("empty-step", "best-round"):
            step = None  # RLlib counts an iteration with no samples too, and LightGBM repeats one
        if step and (step.is_bar or step.counts == formats.TRAINER):
            return Entry(line, place, step)
        notice = signatures.notice_of(line.text)
        if line.text[0] in "|│":
            self._heading = line.text if "Trial name" in line.text else self._heading
            step = formats.trial_of(self._heading, line.text) or step
        if not (step or notice):
            has_loss = "oss" in line.text
            self._columns = (formats.columns_of(line.text) if has_loss else []) or self._columns
            step = formats.row_of(self._columns, line.text) if self._columns else None
        if notice and notice.name in ("trials-failed", "trials-errored"):
            notice = self._of_sweep(notice)
        if notice and self._is_tidying_up(notice, line.text):
            notice = _TIDY_UP
        if step and step.counts == formats.REPORTS and notice and notice.name == "settings":
            return Entry(line, place, step)  # Tune's results hold the trial's settings
        # A step's line may mention a checkpoint, but a notice's numbers are no step.
        if step and notice and notice.means in (*_PAUSES, signatures.FACT):
            is_named = step.counts == formats.NUMBERED and notice.means == signatures.ACTIVITY_OVER
            if is_named or step.metrics or step.counts == formats.REPORTS:
                return Entry(line, place, step)
        return Entry(line, place, None if notice else step, notice)

    def _is_tidying_up(self, notice: Notice, text: str) -> bool:
        """Whether Slurm is only ending the steps that still ran when the job's fate was settled."""
        if notice.name == "slurm-cancel":  # Ray's nodes run until the batch script ends
            return self.has_ray_apart and "*** STEP" in text and "DUE TO" not in text
        aborted = self.last_notices["srun-aborts"]
        if notice.name != "srun-task" or not aborted.place or self.steps > aborted.steps + 1:
            return False
        if self.has_ray_apart:  # `ray start --block` exits with 1 when it is told to stop
            return text.endswith((*_ENDED_BY_SLURM, ": Exited with exit code 1"))
        return self._is_cancelled and text.endswith(_ENDED_BY_SLURM)

    def _of_sweep(self, failure: Notice) -> Optional[Notice]:
        """Tune counts its errors at the end, but in every report beside its older, ruled table."""
        if failure.name == "trials-errored" and (not self._heading or self._heading.count("|") > 2):
            return None
        has_a_result = self.last_notices["trial-done"].place
        return failure._replace(means=signatures.FINISHED) if has_a_result else failure

    def add(self, entry: Entry) -> None:
        line = entry.line
        if line.writer not in self.streams:
            self.streams[line.writer] = Stream(line.writer, self.reports, self._own)
        stream = self.streams[line.writer]
        if entry.notice and entry.notice.name in ("torchrun", "restart"):
            self._failure = entry if entry.notice.name == "torchrun" else None
        elif self._failure and entry.step and entry.step.counts > formats.READINGS:
            if not self.is_over:  # it started them again, which it says only at the level INFO
                self._note_line(self._failure._replace(notice=_RESTART), stream)
            self._failure = None
        is_alone = not (self.last_notices["launch"].place or stream.is_worker or line.writer.task)
        known = len(self.reports)
        means = entry.notice and entry.notice.means
        has_died = entry.notice and entry.notice.proof == DIED and means == signatures.OWN_ERROR
        self._is_refused = bool(is_alone and has_died and entry.notice and entry.notice.at_start)
        if entry.is_trailer or (means == signatures.SAYS_DONE and not stream.is_in_traceback):
            stream.place = entry.place
            entry = entry._replace(step=None)
            self._note_line(entry, stream, is_calm=False)
        elif stream.take(line, entry.place, entry.notice):
            entry = Entry(line, entry.place, in_report=True)
            for report in filter(None, (stream.report, *self.reports[known:])):
                self._note_report(report, line)
        elif not line.repeats:
            self._note_line(entry, stream)
        self.entries.append(entry)

    def _counts(self, stream: Stream) -> Counts:
        return Counts(stream.place, self.steps, self.calm_lines, stream.lines, stream.steps)

    def _note_report(self, report: Report, line: Line) -> None:
        report.end = self._counts(report.stream)
        if report.errors:  # the heading and the frames may be folded with other errors' too
            report.repeats = max(report.repeats, line.repeats)
        if report.errors and report.proof >= OUTERMOST and not report.stream.is_worker:
            error = report.errors[-1]
            is_whole_job = error.role == EXIT or error.signature.ending != "failed"
            self.is_over |= is_whole_job and "local_rank" not in error.line  # torchrun may retry
            # A launcher's ranks die one by one, and then it says so itself.
            is_a_rank = line.writer.rank is not None or self.last_notices["launch"].place
            is_a_worker = error.role == LOST and report.proof == DIED  # Ray replaces it
            self._ended_at = self._ended_at if is_a_rank or is_a_worker else self.steps
            self.is_requeued |= error.signature.ending == "preempted"
            self._is_cancelled |= error.line.startswith(("*** JOB", "*** STEP"))
            self._is_quoted |= "last available logs" in line.text

    def _note_line(self, entry: Entry, stream: Stream, is_calm: bool = True) -> None:
        step, notice = entry.step, entry.notice
        self.calm_lines += is_calm and stream.report is None
        if step and step.trial is None:
            pass  # Tune lists the trials that have ended after it has said so
        elif step and (step.counts > formats.READINGS or "loss" in step.metrics):
            self._work_at = self._work_at if self.steps else len(self.entries)
            if step.step is None or self._last_steps.get(step.counter) != step.step:
                self.steps, stream.steps = self.steps + 1, stream.steps + 1
            self._last_steps[step.counter] = step.step or 0
        elif notice and notice.means not in _PAUSES:
            self.notices.append((entry, self._counts(stream)))
            is_a_node = entry.line.text.endswith(signatures.NODE_STARTED)
            self.has_ray_apart |= is_a_node or notice.name == "ray-driver"
            if not (stream.is_worker and notice.means == signatures.SAYS_DONE):
                self.last_notices[notice.means] = self._counts(stream)
                self.last_notices[notice.name] = self._counts(stream)
            self._ended_at = (
                self.steps if notice.means in signatures.ENDINGS and self.steps else self._ended_at
            )
        if step:
            return
        # Of the trailers, which are never calm, only wandb's lines also begin a run.
        if is_calm or not entry.is_trailer or entry.line.text.startswith("wandb:"):
            self._note_opening(entry.line)

    def _note_opening(self, line: Line) -> None:
        like = _like(line)
        is_early = len(self.entries) < _OPENING_LINES and not (self.reports or self._ended_at)
        if is_early and self.steps:
            texts = (line.text, *(each.line.text for each in self.entries[-1:]))
            if any(map(_PYTHONS_WARNING.match, texts)):
                return  # a warning and its source line, which an evaluation may print again
        has_reading = is_early and re.search(r"(?<![:\d])\d+\.\d{3}", line.text)
        is_opening = is_early and re.search(r"[^\W\d]{3}.{6}", line.text) and not has_reading
        if is_opening or like in self._opening:
            self._opening.setdefault(like, []).append(len(self.entries))

    def _opens(self, line: Line) -> bool:
        """Whether it began with such a line, once or from each rank, and then printed no more."""
        return self._is_once(self._opening.get(_like(line), []))

    def _is_once(self, places: List[int]) -> bool:
        start_up = len(self.entries) // 4 if self._work_at is None else self._work_at
        return len(places) == 1 or (bool(places) and places[-1] < start_up)

    def is_replayed_by(self, text: Sequence[Line], at: int) -> bool:
        """Whether its first line comes again here, and most of those that followed it."""
        line = text[at]
        is_past_start = self.may_be_over or (self.steps > 1 and self._work_at)
        if not is_past_start or self._is_quoted or line.writer.pid:
            return False
        if _like(line) != next(iter(self._opening), None):
            return False
        if self.is_long_before(line):
            return True
        if not self._opens(line):
            return False
        once = {
            shape: places[0] for shape, places in self._opening.items() if self._is_once(places)
        }
        coming = {_like(each) for each in text[at : at + 2 * max(once.values()) + 2]}
        return len(once.keys() & coming) >= max(2, _SHARE_REPLAYED * len(self._opening))

    def is_long_before(self, line: Line) -> bool:
        """Whether it was silent before this line for longer than it had run. Loggers append."""
        first, last, then = self.entries[0].line.stamp, self.entries[-1].line.stamp, line.stamp
        return bool(first and last and then and then - last > max(last - first, _LONGEST_PAUSE_S))

    def opens_like(self, other: "Run") -> bool:
        """Whether it has most of the other's first lines among its own."""
        return 2 * len(self._opening.keys() & other._opening.keys()) > len(other._opening)

    def _fails_to_start(self, entry: Entry) -> bool:
        """Whether a program failed before its first line, when this run was past that."""
        if not (entry.notice and entry.notice.at_start):
            return False
        stream = self.streams.get(entry.line.writer)
        # srun's word of the exit may overtake the program's own
        has_said_why = any(error.role != EXIT for each in self.reports for error in each.errors)
        is_past = self.steps or (self.is_over and has_said_why)
        return bool(is_past) and not (stream and stream.is_in_traceback)

    def _has_run_with(self, settings: Line) -> bool:
        """Whether it began by listing such settings, and made steps or paused for long since."""
        listed, like = self.meaning(signatures.SETTINGS), _like(settings)
        same = [at for each, at in listed if _like(each.line) == like]
        if not same or same[0].steps:  # each evaluation may list its own
            return False
        return self.steps > same[-1].steps + 1 or self.is_long_before(settings)

    def is_followed_by(self, entry: Entry) -> bool:
        """Whether this line seems to be the first of another run."""
        line, step, means = entry.line, entry.step, entry.notice and entry.notice.means
        if self._is_quoted or line.repeats or line.writer.pid:
            return "Job submission server" in line.text
        if (means == signatures.START and self.steps) or self._fails_to_start(entry):
            return True
        if means == signatures.SETTINGS and self._has_run_with(line):
            return True
        if self._is_refused and means not in signatures.ERROR_NOTICES:
            return True
        if self.is_requeued and entry.notice and entry.notice.name == "nvidia-smi":
            return True
        has_gone_on = self._ended_at is None or self.steps > self._ended_at + _LATE_STEPS
        if has_gone_on and not self.is_over:
            return False
        if means in (signatures.START, signatures.RESUME):
            is_again = any(each.notice is entry.notice for each, _ in self.notices)
            return bool(is_again or self.steps or any(r.proof == DIED for r in self.reports))
        if step and (step.may_be_step_bar or (step.is_bar and step.activity == "loading")):
            has_died = self.steps and self.reports and self.reports[-1].proof == DIED
            may_retry = self._failure or self.last_notices[signatures.RESTART].place
            return bool(self.is_over or (has_died and not may_retry)) and step.step == 0
        if step:
            is_count = step.counts > formats.READINGS and not step.is_bar and step.epoch is None
            has_gone_back = (step.step or 0) + 1 < self._last_steps.get(step.counter, 0)
            return is_count and has_gone_back and self.is_over
        ends = (self.last_notices[each].place for each in (signatures.FINISHED, signatures.EXITED))
        is_sure = self.reports or any(ends)  # "done" is not
        return bool(is_sure) and self._opens(line)


def _like(line: Line) -> str:
    """The same for a line of start-up in each run, whose settings may differ."""
    if _PYTHONS_WARNING.match(line.text):  # it is given once, but again if a number in it differs
        return line.text
    return _ZEROS.sub("0", lines.shape(line.text[: 2 * _COMPARED]))[:_COMPARED]
