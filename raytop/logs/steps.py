"""Recognises one line of a log as a report of progress: a step's line, or a bar."""

import calendar
import functools
import math
import re
from typing import Dict, NamedTuple, Optional, Tuple

# Step.form. Of those that a log has, the highest counts the job's steps.
SIDE_BAR, METRICS, NAMED_BAR, REPORT_LINE, EPOCH_LINE = range(5)
BARE_BAR, STEP_LINE, TRAINING_BAR, TRAINER_LINE = range(5, 9)
MINOR_BARS = (NAMED_BAR, BARE_BAR)
BARS = (*MINOR_BARS, TRAINING_BAR)

_LARGEST = 1e18

_NUMBER = r"[-+]?(?:\d{1,3}(?:,\d{3})+(?:\.\d+)?|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan\b|inf\b)"
_VALUE = rf"""["']?(?:\s?[:=]\s*|\s+(?:is )?)["']?(?:(?:np\.)?(?:float\d\d|tensor)\()?({_NUMBER})"""
_CLOCK = r"(?:(\d{1,4}) days?, )?(\d{1,5}(?::\d\d){1,2})"
_COUNT = r"(\d{1,3}(?:,\d{3}){1,4}(?!\d)|\d{1,12})"
_SCALED = r"\d{1,12}(?:\.\d\d?)?[km]?"  # Ray's own bars print `1.23k`
_TQDM = rf"(?:\|[ ]*({_SCALED})/({_SCALED}|\?)|(?<![\d.])(\d{{1,12}})[a-z]{{1,9}}) \[{_CLOCK}(.*)"
_RATE = r"([\d.]{1,12}) ?(s/[a-z]+|[a-z]+/s)"
_RICH = rf"^(epoch \d+(?:/\d+)?) \D*?(\d{{1,12}})/(\d{{1,12}}) +{_CLOCK} . (.*)"
_COUNTER = (
    rf"""["']?\s{{0,9}}[:=#]?\s{{0,12}}\[?\s{{0,9}}{_COUNT}(?![.\d]\d|\w)"""
    rf"(?:\s{{0,9}}(?:/|of)\s{{0,9}}{_COUNT})?"
)
# Not settings, such as `max_steps`.
_STEP = (
    r"(?<![a-z_])(?:(?:global|train|training|current)[_ ]?)?(?:steps?|iter(?:ation)?)" + _COUNTER
)
_EPOCH = r"(?<![a-z_])epoch" + _COUNTER
_BATCH = r"(?:(?<![a-z_])batch|(?:^|\[)(?= *\d+/\d+[^/\d])(?!.*\[ *\d+/\d))" + _COUNTER
_STAMP = r"(20\d\d)[-/](\d\d)[-/](\d\d)[ tT](\d\d):(\d\d):(\d\d)(?:[.,](\d{1,9}))?"
_PHASE = rf"(?:timing_s/|timing/|perf/(?=\w+_time\b))([\w/]{{1,40}}){_VALUE}"
_BULLET = rf"^\s*• ([\w/ ]{{1,40}}): ({_NUMBER})s\b"
_OTHER_WORK = (
    r"load|fetch|map\b|filter|token|resolv|generat|process|captur|warm|extract|convert|writ|"
    r"rollout|sampling|request|running|dataset"
)
_FINISHED = (
    r"training (?:is |has )?(?:finished|complete|done)|finished training|train_runtime|"
    r"`max_(?:epochs|steps)=\d+` reached"
)
_EVALUATING = r"(?<![a-z])(?:eval|valid|val\b|test|sanity|predict)"

# The first name that a line has is the one that counts.
_NAMES = {
    "loss": (
        r"(?<![\w/])(?<!val )(?<!eval )(?<!test )(?<!validation )(?:train(?:ing)?[_/])?loss",
        r"(?:pg|policy|actor|lm|gpt|train|total|avg|mean)[_/]loss(?:_step)?",
    ),
    "reward": (
        r"critic/rewards/mean|rollout/(?:raw_)?reward(?:_mean)?|critic/score/mean",
        r"(?<![\w/])(?:train/|mean_|avg_|episode_)?rewards?(?:[_/]mean)?",
    ),
    "throughput": (
        r"perf/throughput|(?<![\w/])(?:throughput|tps|tok(?:en)?s(?:/|_per_)s(?:ec(?:ond)?)?)",
        r"tflop/s/gpu\)",
    ),
}
_HINTS = {  # quicker than the names to rule out
    "loss": ("loss",),
    "reward": ("reward", "score"),
    "throughput": ("throughput", "tps", "tok", "tflop"),
}
_LONGEST_REMEMBERED = 500
_STEP_TIMES = ("step", "step_total", "step_time", "total step time")


class Step(NamedTuple):
    form: int
    step: Optional[int] = None  # None where the line only adds readings to the step before
    total: Optional[int] = None
    epoch: Optional[int] = None  # set when `step` counts within it
    clock_s: Optional[float] = None  # a bar's elapsed time, or the line's time stamp
    step_s: Optional[float] = None  # as the program reports it
    metrics: Dict[str, float] = {}  # the loss may be NaN or infinite
    phases_s: Dict[str, float] = {}
    name: str = ""  # tells a log's counters apart
    resolution: int = 1  # steps between two counts that it can show

    @property
    def position(self) -> Tuple[Optional[int], ...]:
        """Equal for two reports of one step."""
        return self[:4]


def recognise(line: str) -> Optional[Step]:
    return (_remembered if len(line) < _LONGEST_REMEMBERED else _recognise)(line)


def _recognise(line: str) -> Optional[Step]:
    text = line.lower()
    if "__ray_tqdm_magic_token__" in text:
        return _ray_bar(text)
    bar = re.search(_TQDM, text) if " [" in text and "]" in text else None
    if bar:
        return _tqdm(text[: bar.start()], *bar.groups())
    rich = re.match(_RICH, text) if text.startswith("epoch ") else None
    if rich:
        return _tqdm(rich.group(1), rich.group(2), rich.group(3), None, *rich.groups()[3:])
    if text.startswith("reporting training result"):
        return _train_report(text)
    if "•" in text:
        return _bullet(text)
    if any(word in text for word in ("step", "loss", "iter", "reward")):
        return _step_line(text)
    return None


# Most of a tail's lines were in the tail before it.
_remembered = functools.lru_cache(4096)(_recognise)


def stamp(line: str) -> Optional[float]:
    """The time near a line's start, in seconds on its writer's clock and in its zone."""
    found = re.search(_STAMP, line[:120])
    if not found or not 1 <= int(found.group(2)) <= 12:
        return None
    fraction = float(f"0.{found.group(7) or 0}")
    return calendar.timegm(tuple(map(int, found.groups()[:6]))) + fraction


def activity(line: str, earlier: Optional[str]) -> Optional[str]:
    """What keeps a job from its next step, once it has written this line.

    It is checkpoint, evaluation, compilation, bar (other work that has one), finished, or None.
    """
    text = line[:400].lower()
    if earlier == "finished" or (re.search(_FINISHED, text) and not re.search(r"epoch \d", text)):
        return "finished"
    if re.search(r"warning|error|^reporting training result|^\s*file \"", text):
        return earlier
    if re.search(r"\b(?:saved|finished|completed?|done|end|successfully|took)\b|100%\|", text):
        return None
    for name, words in (
        ("checkpoint", r"checkpoint|\bsaving\b|\bckpt|model shards"),
        ("evaluation", r"(?<![a-z])(?:eval|validat|val_|test_gen|testing|sanity check)"),
        ("compilation", r"compil|autotun|cuda graph"),
    ):
        if re.search(words, text):
            return name
    return "bar" if re.search(r"\d%\|", text) else earlier


def _tqdm(
    head: str,
    count: Optional[str],
    total: Optional[str],
    bare_count: Optional[str],
    days: Optional[str],
    clock: str,
    rest: str,
) -> Step:
    title = re.sub(r"(?:\d{1,3}%)?\|[^|]*$", "", head[-300:]).strip(" :")
    epoch = re.search(r"epoch\W{0,3}(\d{1,9})", title)
    form = _bar_form(title) if "row" not in rest and "b/s" not in rest else SIDE_BAR
    elapsed_s = 86400.0 * int(days or 0)
    for power, part in enumerate(reversed(clock.split(":"))):
        elapsed_s += int(part) * 60**power
    rate = re.search(_RATE, rest)
    step_s = _finite(rate.group(1)) if rate else None
    if rate and step_s and not rate.group(2).startswith("s/"):
        step_s = 1 / step_s
    steps = _scaled(total)[0] if total and total != "?" else None
    done, resolution = _scaled(count or bare_count or "0")
    return Step(
        form,
        done,
        steps,
        int(epoch.group(1)) if epoch else None,
        elapsed_s,
        step_s or None,
        _metrics(f"{title} {rest}"),
        # Transformers names neither its training bar nor its evaluation's.
        name=re.split(r"\d", title)[0] or str(steps),
        resolution=resolution,
    )


def _scaled(count: str) -> Tuple[int, int]:
    """A bar's count, and what its last digit is worth."""
    digits, scale = count.rstrip("km"), {"k": 1000, "m": 1_000_000}.get(count[-1], 1)
    return round(float(digits) * scale), max(scale // 10 ** len(digits.partition(".")[2]), 1)


def _bar_form(title: str) -> int:
    if re.search(_EVALUATING, title):
        return SIDE_BAR
    if title in ("epoch", "epochs"):  # an outer bar: any count of steps tells more
        return NAMED_BAR
    if re.search(r"train(?![.-]|\w* (?:split|data))|epoch|\bsteps?\b|\biter|episode|loss", title):
        return TRAINING_BAR
    if re.search(_OTHER_WORK, title):
        return SIDE_BAR
    return NAMED_BAR if title else BARE_BAR


def _ray_bar(text: str) -> Optional[Step]:
    found = re.search(r'"x": (\d{1,12}),.*?"desc": "(.{0,200}?)", "total": (\d{1,12})?', text)
    if not found:
        return None
    count, title, total = found.groups()
    form = SIDE_BAR if '"unit": "row' in text else _bar_form(title)
    return Step(form, int(count), int(total) if total else None, name=title)


def _train_report(text: str) -> Optional[Step]:
    """Ray Train logs each call of `report`, also for a job that prints nothing itself."""
    count = re.search(_STEP, text) or re.search(r"result (\d{1,12})", text)
    return Step(REPORT_LINE, _count(count.group(1)), metrics=_metrics(text)) if count else None


def _bullet(text: str) -> Optional[Step]:
    """NeMo-RL lists a step's results under its banner."""
    timed = re.match(_BULLET, text)
    seconds = _finite(timed.group(2)) if timed else None
    if timed and seconds is not None:
        if timed.group(1) in _STEP_TIMES:
            return Step(METRICS, step_s=seconds)
        return Step(METRICS, phases_s={timed.group(1): seconds})
    metrics = _metrics(text)
    return Step(METRICS, metrics=metrics) if metrics else None


def _step_line(text: str) -> Optional[Step]:
    banner = re.search(r"={5} step (\d{1,12})/(\d{1,12}) ={5}", text)
    if banner:  # NeMo-RL's, at the start of the step that it names
        done = max(int(banner.group(1)) - 1, 0)
        return Step(TRAINER_LINE, done, int(banner.group(2)), clock_s=stamp(text))
    total = re.search(r"total (?:training|optimization) steps ?[:=] ?([\d,]{0,14}\d)", text)
    if total:
        return Step(METRICS, total=_count(total.group(1)))
    if re.search(_EVALUATING, re.split(r"step|iter|epoch|loss", text, maxsplit=1)[0][-24:]):
        return None
    metrics, phases_s = _metrics(text), _phases(text)
    step_s = next((phases_s.pop(name) for name in _STEP_TIMES if name in phases_s), None)
    megatron_ms = _value(r"elapsed time per iteration \(ms\)", text)
    if megatron_ms is not None and 0 < megatron_ms < _LARGEST:
        step_s = megatron_ms / 1000
        if _value("number of nan iterations", text):
            metrics.setdefault("loss", math.nan)  # it prints no loss when every one was NaN
    if not (step_s or "loss" in metrics or "reward" in metrics):
        return None
    step = Step(METRICS, None, None, None, stamp(text), step_s or None, metrics, phases_s)
    slime = re.search(r"\b(?:perf|rollout) (\d{1,12}): \{", text)
    if slime:
        return step._replace(form=TRAINER_LINE, step=int(slime.group(1)))
    if re.search(r"\bstep \d+: \{'train/", text):
        # Slime's optimizer steps, of which a rollout may have several.
        return step._replace(form=STEP_LINE, step=_count(re.findall(_STEP, text)[0][0]))
    return _counted(step, text)


def _counted(step: Step, text: str) -> Step:
    counter, epoch = re.search(_STEP, text) or re.search(_BATCH, text), re.search(_EPOCH, text)
    if counter and epoch and counter.start(1) == epoch.start(1):  # `Epoch [1/5]`
        counter = None
    if not counter:
        if not epoch or text.startswith("{"):  # in transformers' dict it is a fraction
            return step
        return step._replace(
            form=EPOCH_LINE, step=_count(epoch.group(1)), total=_count(epoch.group(2))
        )
    # Megatron's steps grow with its batch, so each size is a counter of its own.
    batch = re.search(r"global batch size: *(\d+)", text)
    own = step.step_s or re.search(r"global step \d+: \{|\bmfu\b", text)
    within = epoch and epoch.start() <= counter.start() and "global" not in counter.group()
    return step._replace(
        form=TRAINER_LINE if own else STEP_LINE,
        step=_count(counter.group(1)),
        total=_count(counter.group(2)),
        epoch=_count(epoch.group(1)) if epoch and within else None,
        name=batch.group(1) if batch else "",
    )


def _metrics(text: str) -> Dict[str, float]:
    metrics = {}
    for metric, names in _NAMES.items():
        if not any(hint in text for hint in _HINTS[metric]):
            continue
        value = next((each for each in (_value(n, text) for n in names) if each is not None), None)
        if value is not None and (abs(value) < _LARGEST or metric == "loss"):
            metrics[metric] = math.inf if abs(value) >= _LARGEST else value
    # Transformers leaves NaN out of the mean that it prints, which is then 0.
    if metrics.get("loss") == 0 and math.isnan(_value("grad_norm", text) or 0):
        metrics["loss"] = math.nan
    return metrics


def _phases(text: str) -> Dict[str, float]:
    found = re.findall(_PHASE, text) if "timing" in text or "perf/" in text else []
    # Names with a further slash are statistics of a phase, such as its slowest sample.
    pairs = ((name, _finite(value)) for name, value in found if "/" not in name)
    return {name: seconds for name, seconds in pairs if seconds is not None}


def _value(name: str, text: str) -> Optional[float]:
    found = re.search(f"(?:{name}){_VALUE}", text)
    return float(found.group(1).replace(",", "")) if found else None


def _finite(text: str) -> Optional[float]:
    try:
        value = float(text.replace(",", ""))
    except ValueError:
        return None
    return value if 0 <= value < 1e9 else None


def _count(text: Optional[str]) -> Optional[int]:
    return int(text.replace(",", "")) if text else None
