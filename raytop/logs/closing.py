"""Whether a log that states no ending closes as a finished script's does: with its results.

The same words may close one stage of a longer job, so they are a hint, and never an ending.
"""

import math
import re
from itertools import islice, takewhile
from typing import Iterator, List, Optional

from raytop.logs import formats, signatures, totals
from raytop.logs.counters import BRIEF_BAR_S, is_full
from raytop.logs.formats import Step
from raytop.logs.lines import likeness
from raytop.logs.runs import Entry, Run
from raytop.logs.signatures import compiled

_LAST_WORDS, _MOST_ROWS, _MOST_RESULTS, _LONGEST_EPILOGUE = 4, 16, 60, 30  # lines
_LONGEST_LOOK = 300
# A warning's source line, a rule, or the help that `ray job submit` prints.
SAYS_NOTHING = re.compile(
    r"  (?:warnings\.warn\(|\w+Warning\))|(?:[A-Z]+ \S+ -- | {0,4})(?:[-=#*_+|─━ ]{9,}|Next steps"
    r"|ray job (?:logs|status|stop) \S+|Query the \w+ of the job:|Request the job to be stopped:)$"
)
_SCORE = (
    r"(?:acc(?:uracy)?|f1|auc|auroc|bleu|rouge\w*|[rm]?mse|mae|m?iou|map|psnr|ssim|fid|wer|ppl"
    r"|perplexity|precision|recall|score|top.?[15]|pass@\d+|r@\d+|ndcg|mrr|success rate"
    r"|results?|metrics?|准确率)"
)
_OUTCOME = (
    r"(?<![a-z])(?:result|metric|predict|output|report|summar|plot|fig|graph|eval|test|infer|final"
    r"|all\b|every|bench|experiment|task|job|generat|model\b|compar)|结果|处理|所有|任务"
)
_OVER = r"\b(?:saved?|written|wrote|exported|done|finished|completed?|succeeded)\b|保存|完成"
# fmt: off
CLOSING_WORDS = (  # a pattern, in lower case, and its example
    (rf"^(?=.*(?:{_OUTCOME})).*(?:{_OVER})", "Results saved to out.json"),
    (r"^(?:\S+ ){0,2}(?:done|finished|goodbye)\W*$|^(?:the )?end\W*$", "cleaning done"),
    (r"\w\.(?:py|sh) (?:completed|finished)\b", "finetune.sh completed at noon"),
    (r"^(?:all )?(?:done|finished)[.!] ", "Done. Open a.html"),
    (r"^\W*(?:done|finished) (?:saving|writing|exporting)\b", "Finished saving mesh."),
    (rf"(?<![a-z]){_SCORE}(?![a-z]).{{0,30}}?\d(?:\.\d| ?%)", "Accuracy: 93%"),
    (r"\bdata sink \w+ finished\b", "Data sink Parquet finished. 9 rows written."),
    (r"\bcopypaste: [\d.]+,", "d2.evaluation.testing INFO: copypaste: 27.79,64.75"),
    (r"\b(?:best|final|test)[ _].{0,30}\d\.\d", "Best loss: 0.2"),
    (r"\b(?:total|execution|running|end)(?: \w+)? ?time\b.{0,20}\d|^(?:real|sys)\s+\d+m\d",
        "Total time: 81 s"),
    (r"^time (?:run|taken|elapsed|used)\b.{0,9}\d|^(?:elapsed:|(?:elapsed|run) ?time\b).{0,9}\d",
        "Time run: 1666 seconds"),
    (r"\b(?:run|experiment|script|job)s? took \d", "Run took 0:15:37"),
    (r"\btime (?:\w+ ){1,2}(?:in|for) training\b.{0,9}\d", "Time spent in training: 81"),
)
# fmt: on
_SUMMARY = r"[^a-z]*(?:(?:final|training|run|experiment) )?(?:summary|results)(?: \(.*\))?\W*$"
_EARLY_STOP = r"(?i)early.?stop(?!.*(?:count|patience))|early.?stop.* (\d+) ?(?:/|out of) ?\1\b"
# Two wordings of a warning that torch gives as a program exits.
_CLEAN_EXIT = r"destroy_process_group\(\) was not called before|group has not been destroyed before"
# A line about getting ready, or one that announces more work.
_MORE_TO_COME = (
    r"(?<![a-z])(?:(?:down)?load|init|start|begin|prepar|tokeni|compil|build|built|set.?up|resum"
    r"|restor|warm|cach|captur|connect|wait|retry|launch|dataset|config|new best)|\.\.\.$|加载|开始"
)


def last_words(run: Run) -> Iterator[Entry]:
    """The job's own lines that say something, newest first."""
    end = epilogue_at(run) or math.inf
    for entry in reversed(run.entries):
        line, means = entry.line, entry.notice and entry.notice.means
        is_own = not line.writer.is_daemon and means != signatures.ACCOUNTING and entry.place < end
        if is_own and not SAYS_NOTHING.match(line.text):
            yield entry


def epilogue_at(run: Run) -> Optional[int]:
    """The place of the lines that a site's scheduler adds once a job is over, if they end it."""
    last = takewhile(lambda each: not each.step, run.entries[: -_LONGEST_EPILOGUE - 1 : -1])
    places = [e.place for e in last if e.notice and e.notice.name == "epilogue"]
    places += [  # a job may also lose one of Ray's nodes, and go on
        entry.place
        for entry, at in run.named("tidy-up")
        if run.calm_lines - at.calm_lines < _LAST_WORDS and run.steps == at.steps
    ]
    return min(places, default=None)


def is_job_over(run: Run) -> bool:
    """Whether its scheduler or its batch script says so, though perhaps not how it ended."""
    said = run.last_notices["job-over"]
    is_last = said.place and said.steps == run.steps and run.size - said.place < _LONGEST_EPILOGUE
    return bool(is_last) or epilogue_at(run) is not None


def looks_finished(run: Run, due: str, has_trained: bool) -> bool:
    """With no report due any calm line will do; with an unknown total, only results."""
    if due == totals.NONE_DUE:
        return _is_calm(list(_after_the_steps(run)))
    return may_close(run, due) and (_closes(run, has_trained) or _ends_in_a_summary(run))


def may_close(run: Run, due: str) -> bool:
    """Whether it has no total, or has said that it stops short of it."""
    early_stops = (re.search(_EARLY_STOP, each.line.text) for each in _after_the_steps(run))
    return due == totals.UNKNOWN or any(early_stops)


def is_calm_after(run: Run, place: int) -> bool:
    """Whether few lines follow this one, and they tell of no error and no more work."""
    after = list(takewhile(lambda each: each.place >= place, last_words(run)))
    if len(after) > _MOST_RESULTS or not _is_calm(after):
        return False
    return not any(compiled(_MORE_TO_COME).search(_words(each)) for each in after)


def has_words(entry: Entry) -> bool:
    """A row of a matrix has none."""
    return bool(re.search(r"[^\W\d]", entry.line.text))


def _is_calm(last_lines: List[Entry]) -> bool:
    if not last_lines or any(each.in_report for each in last_lines):
        return False
    return not compiled(_MORE_TO_COME).search(_words(last_lines[0]))


def _closes(run: Run, has_trained: bool) -> bool:
    said = (e for e in last_words(run) if not e.is_trailer and has_words(e))
    for entry in islice(said, _LAST_WORDS):
        step, words = entry.step, _words(entry)
        if re.search(_CLEAN_EXIT, words):
            return not run.reports
        if step and step.is_bar:
            return not has_trained and _is_full_bar_of_work(step, words)
        if "warning: " in words:
            continue
        is_at_work = entry.in_report or entry.line.writer.pid or (step and step.step is not None)
        is_at_work = is_at_work or (entry.notice and entry.notice.means == signatures.WAITING)
        if is_at_work or compiled(_MORE_TO_COME).search(words):
            return False
        says_done = entry.notice and entry.notice.means == signatures.SAYS_DONE
        if says_done or any(compiled(pattern).search(words) for pattern, _ in CLOSING_WORDS):
            return not _is_routine(entry, run)
        if compiled(signatures.UNDER_WAY).search(words):
            return False
    return False


def _ends_in_a_summary(run: Run) -> bool:
    """Its heading tells, where its rows may have any words."""
    for rows, entry in enumerate(islice(_after_the_steps(run), _MOST_ROWS)):
        if re.match(_SUMMARY, _words(entry)):
            return rows > 0 and not (entry.line.writer.pid or _is_routine(entry, run))
        if entry.in_report or not re.search(r"[:=] *\d", entry.line.text):
            break
    return False


def _words(entry: Entry) -> str:
    """In lower case, and without paths and Ray's source files, which may hold any word."""
    return re.sub(r"\S*[/\\]\S{3,}|\w+\.py:\d+ -- ", "", entry.line.text[:_LONGEST_LOOK].lower())


def _after_the_steps(run: Run) -> Iterator[Entry]:
    return takewhile(lambda e: not e.step or e.step.counts <= formats.NUMBERED, last_words(run))


def _is_full_bar_of_work(bar: Step, words: str) -> bool:
    is_start_up = bar.activity in signatures.START_UP or "examples" in words
    return is_full(bar) and not is_start_up and (bar.clock_s or 0) >= BRIEF_BAR_S


def _is_routine(entry: Entry, run: Run) -> bool:
    """Whether it was said before, as after each epoch or each item, and the program went on."""
    like = likeness(entry.line.text)
    # The last few may be rows of one table of results.
    first_row = min(each.place for each in (entry, *islice(_after_the_steps(run), _MOST_ROWS)))
    # What closed each earlier epoch closes the run, if it is said in the last one.
    earlier = (each for each in reversed(run.entries) if each.place < first_row)
    before = takewhile(lambda each: not _names_the_last_epoch(each.step), earlier)
    start = like[:8].partition("0")[0]
    return any(e.line.text.startswith(start) and likeness(e.line.text) == like for e in before)


def _names_the_last_epoch(step: Optional[Step]) -> bool:
    return bool(step and step.unit == "epoch" and step.step == step.total)
