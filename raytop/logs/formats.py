"""The lines in which programs report progress: a table, in which the first match holds.

Patterns are matched in lower case. Each row's example is its test.
"""

import functools
import math
import re
from typing import Dict, List, NamedTuple, Optional, Tuple

from raytop.logs.signatures import compiled

# What a line counts. Of the counters that a log has, the highest is taken for the job's steps.
OTHER_WORK = 0  # a download, an evaluation, the microbatches of one step
READINGS = 1  # nothing: it adds a loss, a total or a time to the step before it
NAMED_BAR, NUMBERED, REPORTS, EPOCHS, BARE_BAR, STEPS, TRAINING_BAR, TRAINER = range(2, 10)
MINOR_BARS = (NAMED_BAR, BARE_BAR)
WITHIN_EPOCHS = ("keras", "nemo-rl", "quickstart")  # they name the epoch on a line of its own
OUTRUN_BY_BARS = ("dapo",)  # its bar counts batches, of which a step may take several
PERCENT = "percent"  # of an epoch: the unit of last resort

_LARGEST = 1e18
_MOST_ODD_STEPS = 10**7  # a larger total that is not round is a download's size in bytes
_SHORTEST_STEP_S = 1e-5  # a faster bar counts bytes too
_LONGEST_REMEMBERED = 500
_NUMBER = r"[-+]?(?:\d{1,3}(?:,\d{3})+(?:\.\d+)?|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan\b|inf\b)"
_VALUE = (
    r"(?: ?\((?:avg|mean|train|ema|running|smoothed)\))?"
    r"""["']?(?:(?:\s{0,9}[:=]|\s{0,60}[|│])\s*|\s+(?:is )?)"""
    r"""["'[]?(?:(?:np\.)?(?:float\d\d|tensor)\(\[?)?"""
    rf"({_NUMBER})"
)
_COUNT = r"(?:\d{1,3}(?:[,_]\d{3}){1,4}|\d{1,12})(?!\.?\d|[a-z_]|:\d\d:\d\d)"
_IS = r"""["']?\s{0,9}[:=#-]?\s{0,12}[\[(]?\s{0,9}"""
_OF = r"\s{0,9}(?:/|of|out of)\s{0,9}"
_TOTAL = rf"(?:{_OF}(?P<total>{_COUNT}))?"
_STEP = rf"(?P<step>{_COUNT}){_TOTAL}"
_CELL_STEP = rf"(?P<step>{_COUNT}|\d(?:\.\d{{1,5}})?e\+0\d){_TOTAL}"  # a narrow table rounds it
_EPOCH = rf"(?<![a-z_])epoch(?:\(train\))?{_IS}(?P<epoch>{_COUNT})(?:{_OF}(?P<epochs>{_COUNT}))?"
_EPOCH_ALONE = rf"^(?!\{{).*?(?<![a-z_])(?<!each )(?<!per )epoch(?: num(?:ber)?)?{_IS}{_STEP}"
_WORD = (
    r"(?<![a-z_])(?<!per )(?<!max )(?<!total )(?<!warmup )(?:(?:train|training|cur|current)[_ ]?)?"
)
_STEP_WORD = rf"{_WORD}(?:steps?|iter(?:ation|s)?|itr?|updates?)(?:[_ ](?:index|idx|number))?"
_STEP_OF_EPOCH = (
    rf"{_EPOCH}.{{0,60}}?(?:(?:{_STEP_WORD}|batch(?:_idx)?){_IS}|[\[(|,:] *(?=\d+ ?/ *\d)){_STEP}"
)
_ANY_READING = r"\W+(?:\w+\W+){0,6}\d+\.\d"
_VERL = r"(?<![\w/])step:(?P<step>\d{1,12}) - [\w@.-]+/\S*:"
_SCALED = r"\d{1,12}(?:\.\d\d?)?[kmg]?"  # Ray's own bars print `1.23k`
_CLOCK = r"(?P<clock>(?:\d{1,4} days?, )?\d{1,5}(?::\d\d){1,2})"
_YOLO = r"^ *(\d{1,9})/(\d{1,9}) +[\d.]+g +\d+\.\d"  # the epoch, the GPU's memory and a loss
_EVALUATING = r"(?<![a-z_/])(?<!\W-)(?<!train-)(?:eval|valid|val\b|test(?:ing)?\b|sanity|predict)"
_BEFORE_A_COUNT = r"^(?:(?!step|iter|epoch).){0,300}?"
_CHECKPOINT = r"(?<![\w=.-])[\w=.-]{1,99}\.(?:ckpt|pth?)\b"  # the count in its name is no step
_CHORES = (
    r"map\b|filter|token|resolv|generat|process|warm|extract|convert|rollout|sampl|request|running"
    r"|dataset|pars|prompt|experience|forward|trajector|scor|encod|embed|comput|calcul|build|read"
    r"|creat|prepar|infer|collect|merg|quantiz|calibrat|cach|copy|pack|format|apply|render"
    r"|agent"
)


class Format(NamedTuple):
    name: str
    counts: int
    hint: str  # looked for first, since that is many times quicker than the pattern
    pattern: str  # its groups: step, total, epoch, epochs, over; for a bar, title, clock and rest
    example: str  # which is at step 7, if it has a step
    needs: str = ""  # a line counts only with a reading that matches this
    unit: str = "step"


_TRAINS = "loss|reward|step_s"
# fmt: off
FORMATS = (
    # Bars. What one counts is told by its title.
    Format("ray-tqdm", BARE_BAR, "__ray_tqdm_magic_token__",
        r'"x": (?P<step>\d{1,12}),.*?"desc": "(?P<title>.{0,200}?)", "total": (?P<total>\d{1,12})?'
        r"(?P<rest>.*)", '{"a": "__ray_tqdm_magic_token__", "x": 7, "desc": "", "total": 80}'),
    Format("tqdm", BARE_BAR, " [",
        rf"^(?P<title>.{{0,300}}?)(?: *\d+%)?(?:\|[^|]*\| *| )(?P<step>{_SCALED})/"
        rf"(?P<total>{_SCALED}|\?) \[(?:{_CLOCK}|(?= ?[\d.?]+(?:it/s|s/it)|[\d:]*$))(?P<rest>.*)",
        " 7%|#  | 7/100 [00:07<01:33, 1.00it/s]"),
    Format("tqdm-endless", BARE_BAR, " [",
        rf"^(?P<title>.{{0,300}}?)(?<![\d.])(?P<step>\d{{1,12}}) ?[a-z]{{1,9}} "
        rf"\[{_CLOCK}(?P<rest>,.*)", "7it [00:07,  1.00it/s]"),
    Format("tqdm-loggable", BARE_BAR, "progress on:",
        rf"progress on:(?P<title>.{{0,80}}?) (?:(?P<step>{_SCALED})it|-)/(?P<total>{_SCALED})"
        rf"(?=(?P<rest>.*)).*elapsed:{_CLOCK}",
        "Progress on: 7it/2.0kit rate:1.4it/s elapsed:00:05"),
    Format("rich", BARE_BAR, " • ",
        rf"^(?P<title>epoch \d+(?:/\d+)?) \D*?(?P<step>\d{{1,12}})/(?P<total>\d{{1,12}}) +{_CLOCK}"
        r"(?P<rest>.*)", "Epoch 0/9 ━━╸━━ 7/500 0:00:07 • 0:08:13 1.00it/s"),
    Format("tqdm-rich", BARE_BAR, " [ ",
        rf"^(?P<title>.{{0,80}}?) *\d+% [━╸╺ ]+(?P<step>{_COUNT})/(?:(?P<total>{_COUNT}) |\S+…)"
        rf" +\[ {_CLOCK}(?P<rest>.*)", "  7% ━╺━━━ 7/100  [ 0:00:07 < 0:01:33 , 1 it/s ]"),
    Format("mmcv", BARE_BAR, " task/s, ",
        r"^\[[> ]*\](?P<title>) (?P<step>\d{1,12})/(?P<total>\d{1,12})(?P<rest>, .*)",
        "[>>    ] 7/977, 0.7 task/s, elapsed: 10s, ETA: 772s"),
    Format("yolo", STEPS, "g ", rf"(?={_YOLO}) *{_STEP}",
        "  7/99  6.61G  0.0775  0.011  77  640: 100%|###| 204/204 33:22", unit="epoch"),
    Format("keras", STEPS, " - ", rf"^ *{_STEP} (?:\[[=>.]+\] -|━+|-(?=.*/step)) ",
        "7/9 [====>..] - 1s 9ms/step - loss: 0.5", "loss"),
    # Trainers
    Format("dapo", TRAINER, "num_gen_batches:", _VERL, "step:7 - train/num_gen_batches:3"),
    Format("verl", TRAINER, " - ", _VERL, "step:7 - actor/pg_loss:0.1 - timing_s/step:9.0"),
    Format("megatron", TRAINER, "consumed samples", rf"iteration +{_STEP} \|",
        " iteration 7/ 50 | consumed samples: 9 | elapsed time per iteration (ms): 9.0 |"),
    Format("nemo-rl", TRAINER, "=====",
        r"={5} step (?P<begun>\d{1,12})(?:/(?P<total>\d{1,12}))? ={5}", "===== Step 8/100 ====="),
    Format("slime", TRAINER, ": {", r"\bperf (?P<step>\d{1,12}): \{",
        "perf 7: {'perf/step_time': 9}", "step_s"),
    Format("slime-rollout", READINGS, ": {", r"\b(?:rollout|perf) \d+: \{",
        "rollout 7: {'rollout/raw_reward': 0.5}"),
    Format("openrlhf", TRAINER, "global step", rf"global step {_STEP}: \{{",
        "Global step 7: {'a': 1}"),
    Format("areal", TRAINER, "train step", rf"train step {_STEP} done",
        "Epoch 1/2 Step 7/9 Train step 7/18 done."),
    Format("swift", TRAINER, "max_steps", rf"global_step/max_steps': '{_STEP}",
        "{'loss': 0.5, 'global_step/max_steps': '7/90'}"),
    Format("fairseq", TRAINER, "num_updates", rf"num_updates\W{{1,4}}(?P<step>{_COUNT})",
        "epoch 001: 7 / 90 loss=0.5, num_updates=7", "loss"),
    Format("olmo-composer", TRAINER, "=", r"\[(?:step|batch)=(?P<step>\d+)/(?P<total>\d+)[],]",
        "[step=7/90]"),
    Format("rsl-rl", TRAINER, "learning iteration", rf"learning iteration {_STEP}",
        "Learning iteration 7/90", unit="iteration"),
    Format("boosting", TRAINER, "]",
        r"(?:^|\] |:\d\d\])\[(?P<step>\d{1,9})\]\s+(?:\S+ )?(?:\w+[-'])?(?:s )?[\w@.-]+: ?-?\d.*",
        "[7] train-logloss:0.5 eval-logloss:0.6", unit="round"),
    Format("catboost", TRAINER, "learn: ", rf"^{_STEP}:\s+learn: ", "7:  learn: 0.9  total: 2s",
        unit="round"),
    Format("nerfstudio", TRAINER, "%) ", rf"^{_STEP} \([\d.]+%\)  +[\d.]+ m?s\b",
        "7 (0.02%)     227.674 ms     1 h, 24 m, 7 s"),
    Format("stylegan", TRAINER, " kimg ", rf"^tick {_STEP} +kimg ", "tick 7  kimg 35",
        unit="tick"),
    Format("flower", TRAINER, "round", rf"(?:\[(?=round \d+(?:/\d+)?\]$)|\bfit_)round {_STEP}",
        "INFO: [ROUND 7]", unit="round"),
    Format("deepspeed-start", OTHER_WORK, "skipped=", r"step=0, skipped=", "step=0, skipped=0"),
    Format("deepspeed", REPORTS, "skipped=", r"step=(?P<step>\d{1,12}), skipped=",
        "[Rank 0] step=7, skipped=0, lr=[0.1]"),
    Format("deepspeed-timer", STEPS, "micro_step=", rf"micro_step=\d+/global_step={_STEP}",
        "epoch=0/micro_step=14/global_step=7, RunningAvgSamplesPerSec=0.7"),
    Format("ray-train", REPORTS, "reporting training result",
        rf"result (?:.*{_STEP_WORD}{_IS})?(?P<step>{_COUNT})",
        "Reporting training result 7: Report()"),
    Format("tune-limit", OTHER_WORK, "training_iteration",
        r"^(?!.*(?:time_t|metrics=)).*[{,] ?['\"]training_iteration",
        "stop={'training_iteration': 100}"),
    Format("tune", REPORTS, "iteration",
        rf"(?:(?:trial (?P<trial>\S+)|training) (?:finished iteration|(?:completed|errored) after)"
        rf"|training_iteration\W{{1,60}}?) ?(?P<step>{_COUNT})",
        "Trial a_0 finished iteration 7 at noon", unit="iteration"),
    Format("stable-baselines", REPORTS, "step",
        rf"^\| +(?:\w+/)?(?:total.timesteps|steps?) +\| {_CELL_STEP} ",
        "|    total_timesteps | 7 |"),
    Format("table", REPORTS, "|",
        rf"^\| +(?:\w+/)?(?:iteration|n?updates?|itr)(?:/nupdates)? +\| +{_CELL_STEP} +\|$",
        "| iteration | 7 |", unit="iteration"),
    Format("pymarl", REPORTS, "t_env: ", rf"t_env: {_STEP}$", "t_env: 7 / 2050000"),
    Format("wenet", STEPS, "train batch", r"train batch (?P<epoch>\d+)/(?P<step>\d+) loss .* rank ",
        "TRAIN Batch 2/7 loss 9.5 lr 0.001 rank 0"),
    Format("lerobot", STEPS, " smpl:", rf"step:(?P<step>{_SCALED}) smpl:",
        "step:7 smpl:2K loss:0.5"),
    Format("openpcdet", STEPS, "train: ",
        rf"train: +(?P<epoch>\d+)/(?P<epochs>\d+) \( *\d+%\) \[ *{_STEP}",
        "Train:   2/20 ( 10%) [   7/900 (  1%)]  Loss: 0.5", "loss"),
    Format("roll", REPORTS, "pipeline step", rf"pipeline step {_STEP} finished",
        "pipeline step 7 finished"),
    Format("rl-games", EPOCHS, "fps total: ", rf"fps total: \d+ epoch: {_STEP} frames",
        "fps step: 900 fps total: 800 epoch: 7/500 frames: 9000", unit="epoch"),
    Format("sample-factory", REPORTS, "fps is", rf"total num frames: {_STEP}\. throughput",
        "Fps is (10 sec: 9.5). Total num frames: 7. Throughput: 0: 9.5.", unit="frame"),
    Format("espnet", STEPS, "epoch:train:", r"(?P<epoch>\d+)epoch:train:\d+-(?P<step>\d+)batch: ",
        "INFO: 3epoch:train:1-7batch: loss=45.1"),
    Format("total", READINGS, "total",
        rf"total (?:training|optimization|train) steps ?[:=] ?(?P<total>{_COUNT})",
        "Total training steps: 90"),
    Format("total-epochs", READINGS, "epochs",
        rf"(?:\b(?:num|max)[ _]epochs ?[:=] ?|(?:, max:|start training for) (?=\d+ epochs$))"
        rf"(?P<epochs>{_COUNT})",
        "  Num Epochs = 3"),
    # What only looks like a step
    Format("shell-trace", OTHER_WORK, "+ ", r"^\++ (?:(?:export )?\w+=|.* --\w)",
        "+ TRAIN_ITERS=15"),
    Format("evaluation", OTHER_WORK, "",
        rf"^(?=.*(?:val|test|san|pred))(?:(?!step|iter|epoch|loss).){{0,200}}?{_EVALUATING}"
        r"\w*\W{1,9}(?:\w+ )?(?:step|iter|epoch|batch|loss|\d+/\d|\d+\]\[)",
        "eval step 3 loss 0.5"),
    Format("epochs-evaluation", OTHER_WORK, "epoch",
        rf"epoch\W+[\d/]+\W+{_EVALUATING}\w*\W+(?:step|iter|batch)\W+\d+ ?/",
        "Epoch 2 Validation batch 3/9 | loss: 0.5"),
    Format("mmengine-val", OTHER_WORK, ")", r"(?:epoch|iter)\((?:val|test)\)", "Iter(val) [3/9]"),
    Format("best-epoch", OTHER_WORK, "epoch",
        rf"{_BEFORE_A_COUNT}\b(?:best|checkpoint|improved|pretrained model|(?:max|min) \w+:)"
        r"(?:(?!step|iter).){0,50}?\bepoch\W{1,3}\d", "Max accuracy: 0.9 | Epoch: 3"),
    Format("best-trial", OTHER_WORK, "current best trial", r"^current best trial: ",
        "Current best trial: a_1 with loss=0.5 and params={'batch': 32}"),
    Format("agent-turn", OTHER_WORK, "step",
        r"step\W+\d.*\b(?:done|action|observation|terminated)['\"]? ?[=:] ?['\"]?[a-z[]",
        "Step 3: reward=0, done=False"),
    Format("prose", OTHER_WORK, "step",
        r"^\W*step \d+\W+(?:\w+ ){0,2}(?:the|an?|we|to|of|for|and|that|this|its?) [a-z]",
        "Step 3: The loss is 20 dollars."),
    # PyTorch's own examples, which many copy, count samples. A total of few may be of batches.
    Format("mnist", STEPS, "train epoch",
        rf"train {_EPOCH} \[ *(?=\d+/\d{{5}}){_STEP} \( *(?P<percent>\d{{1,3}})%\)\]",
        "Train Epoch: 1 [7/60000 (0%)] Loss: 2.3", "loss", "sample"),
    Format("quickstart", STEPS, "loss: ", rf"^loss: +\S+ +\[ *{_STEP}\]",
        "loss: 2.3  [    7/60000]", "loss", "sample"),
    # Anybody's print
    Format("global-step", STEPS, "global", rf"global[_ ]?steps?{_IS}{_STEP}",
        "epoch 1, global_step=7, episodic_return=9", _TRAINS),
    Format("epoch-and-length", EPOCHS, "steps", rf"{_EPOCH_ALONE}, steps: \d+ \|",
        "Epoch: 7, Steps: 264 | Train Loss: 0.5", "loss", "epoch"),
    Format("ddp-tutorial", NUMBERED, "batchsize",
        rf"{_EPOCH_ALONE} \| batchsize: \d+ \| steps: \d+$",
        "[GPU0] Epoch 7 | Batchsize: 32 | Steps: 64", unit="epoch"),
    Format("two-brackets", STEPS, "][",
        rf"(?:\[(?=\d+/)|train: \[)(?P<epoch>\d+)(?:/(?P<epochs>\d+))?\]\[ *{_STEP}\]",
        "Train: [2/30][7/140] loss 0.5", "loss"),
    Format("step-of-epoch", STEPS, "epoch", _STEP_OF_EPOCH, "Epoch [1/5], Step [7/600], Loss: 0.5",
        _TRAINS),
    Format("step", STEPS, "", rf"{_STEP_WORD}(?:\(train\))?{_IS}{_STEP}",
        "step 7 loss 0.5", _TRAINS),
    Format("epoch", EPOCHS, "epoch", _EPOCH_ALONE,
        "epoch 7/10 loss=0.2", _TRAINS + "|accuracy", "epoch"),
    Format("json-epoch", EPOCHS, "epoch", rf"^\{{.*['\"]epoch['\"]: {_STEP}[,}}]",
        '{"train_loss": 0.5, "epoch": 7}', "loss", "epoch"),
    Format("batch", STEPS, "",
        rf"(?:(?<![a-z_])(?:mini)?batch{_IS}"
        rf"|(?:^|\[) *(?=\d+ ?/ ?\d+[^/\d])(?!.*\[ *\d+/\d)){_STEP}",
        "Train: 0 [7/1251 (8%)]  Loss: 6.9", "loss"),
    Format("episode", EPOCHS, "episode", rf"(?<![a-z_])episode{_IS}{_STEP}",
        "Episode 7: reward 0.5", _TRAINS, "episode"),
    Format("round", EPOCHS, "round", rf"(?<![a-z_])round{_IS}{_STEP}",
        "Round 7: loss 0.5", _TRAINS, "round"),
    Format("after-steps", STEPS, "after", rf"after {_STEP} (?:step|iter|batch|update)\w*: +\d",
        "Loss after 7 steps: 0.5"),
    Format("after-epochs", EPOCHS, "after", rf"after {_STEP} epochs?: +\d",
        "Loss after 7 epochs: 0.5", unit="epoch"),
    Format("cifar", NUMBERED, "] ", rf"\[(?P<epoch>\d{{1,4}}), +{_STEP}\](?: loss| - )",
        "[1,     7] loss: 2.2", "loss"),
    Format("leading-count", NUMBERED, "loss", rf"^[(\[]? *{_STEP}(?: +\||[]),]| +loss)",
        "[7 | 9.5] loss=0.5", "loss"),
    Format("clu", NUMBERED, "logging_writer", rf"logging_writer\.py:\d+\] \[{_STEP}\] ",
        "I0102 logging_writer.py:48] [7] accuracy=0.5, loss=2.1", "loss"),
    # With no loss, these count only once they have gone up a few times.
    Format("bare-step-of-epoch", NUMBERED, "epoch", _STEP_OF_EPOCH, "epoch 0, step 7"),
    Format("epoch-ends", NUMBERED, "end of epoch", rf"(?P<over>end) of epoch{_IS}{_STEP}",
        "End of epoch 7 / 200  Time Taken: 195 sec", unit="epoch"),
    Format("bare-epoch", NUMBERED, "epoch",
        rf"{_EPOCH_ALONE}(?:\W{{1,3}}(?P<over>done|finished|completed?)\b"
        rf"|\W*$|{_ANY_READING}| (?:fin|com|beg|start))",
        "Epoch 7/10", unit="epoch"),
    Format("epoch-begins", NUMBERED, "epoch", rf"start(?:ing)? (?:training )?epoch{_IS}{_STEP}",
        "Start training epoch 7, 3511 iters", unit="epoch"),
    Format("epochs-done", NUMBERED, " epochs ", rf"^{_STEP} epochs (?:have |are )?(?:fin|done|com)",
        "7 epochs have finished", unit="epoch"),
    Format("bare-batch", NUMBERED, "batch", rf"^\W*(?:processing )?batch{_IS}(?=\d+{_OF}){_STEP}",
        "batch 7/90"),
    Format("bare-round", NUMBERED, "round",
        rf"(?:^|[^a-z_ ] *)round{_IS}{_STEP}(?:\W*$|(?=[],]|: [a-z]){_ANY_READING}|[^a-z]*===$)",
        "Round 7", unit="round"),
    Format("bare-episode", NUMBERED, "episode",
        rf"^(?:current )?episode{_IS}{_STEP}(?:$|{_ANY_READING})", "current episode: 7",
        unit="episode"),
    Format("time-steps", NUMBERED, "step",
        rf"^\W*(?:total )?(?:time|agent|env)[ _]?steps?{_IS}{_STEP}\W*$", "Time steps: 7"),
    Format("easyr1", NUMBERED, "step ", rf"^step {_STEP}$", "Step 7"),
    Format("bare-step", NUMBERED, "",
        r"(?:^|[^a-z ]|[^a-z] |(?:finished|completed|starting|running|info) ) ?"
        rf"(?:global[_ ]?step(?=[ :=])|{_STEP_WORD}){_IS}{_STEP}"
        r"(?!/|[:.)\]] *(?!accura)[a-z]+ [a-z]{2})",
        "finished iteration 7"),
    Format("named-step", NUMBERED, "",
        rf"^(?:(?!eval|val|test)[a-z]+ ){{1,2}}{_STEP_WORD}: ?{_STEP}$", "Generator loop step:7"),
    Format("at-step", NUMBERED, " at ",
        rf"^(?!.*(?:sav|checkpoint|ckpt|resum|load)).* at {_STEP_WORD} {_STEP}\W*$",
        "target network replaced at step 7"),
    Format("readings", READINGS, "", "", "{'loss': 0.5, 'epoch': 0.1}", _TRAINS + "|phase"),
)

# A bar's title and unit, what it then counts, and the activity that it shows.
_TITLES = (
    (r"^train epoch \[|actor train|micro.?batch|mini.?batch", OTHER_WORK, "bar"),
    (rf"^[^=]*?{_EVALUATING}(?![\w/ ]{{0,12}}(?:loss|acc|dataset|split))[^|]*\|",
        OTHER_WORK, "evaluation"),
    (r"^class +images |task/s, elapsed", OTHER_WORK, "evaluation"),  # YOLO's and mmcv's
    (r"^(?:saving|writing)", OTHER_WORK, "checkpoint"),
    (r"^\w+: (?:scanning|caching) ", OTHER_WORK, "loading"),  # YOLO's, of its `train` split
    (r"captur|compil|autotun", OTHER_WORK, "compilation"),
    (r"^(?:[^=]*?(?:load(?!er)|fetch)|initiali).*\||\|.*[\d?] ?[kmg]?i?b/s", OTHER_WORK, "loading"),
    (r"\|.*(?:\b|\d)rows?\b", OTHER_WORK, None),  # Ray Data's, which runs beside the steps
    (r"\|.*(?:\b|\d)(?:examples|ex|files?|shards?|ba|toks|workers?|req\w*)\b", OTHER_WORK, "bar"),
    (r"^(?:generat|collect|sampl|rollout|preprocess|comput|read|scan)(?!.*loss)",
        OTHER_WORK, "bar"),
    (r"^epochs?\||^train epoch\|", NAMED_BAR, None),  # an outer bar: a count of steps tells more
    (_YOLO, TRAINING_BAR, None),
    (r"train(?![.-]|ed|\w* (?:split|data|token))|epoch|\bsteps?\b|\biter|^(?:\w+ )?episode|loss",
        TRAINING_BAR, None),
    (_CHORES, OTHER_WORK, "bar"),
    (r"^\||^[^|]*[:=] *-?\d+\.\d[^|]*\|", BARE_BAR, None),  # no title, or readings in its place
    ("", NAMED_BAR, None),
)
_NOT_HELD_OUT = r"(?<![\w/-])(?<!val )(?<!eval )(?<!test )(?<!valid )(?<!validation )"
# A reading, a quick test for it, and its names: the first that is there counts.
_READINGS = (
    ("loss", "loss", (
        rf"{_NOT_HELD_OUT}(?:train(?:ing)?[_/])?loss",
        r"(?:pg|policy|actor|lm|gpt|train|total|avg|mean|batch|running|ce)[_/]?loss(?:_step)?",
        r"(?<![\w/-])(?!val|eval|test|best)[\w/]{1,30}[_/]loss",
        r"(?<![\w/-])loss[_/](?!scale|weight|coef)\w{1,20}",
        rf"{_NOT_HELD_OUT}loss (?!scal|weight|coef|val|test|eval)[a-z]{{2,20}}(?=: )")),
    ("reward", "reward|score|return", (
        r"critic/rewards/mean|rollout/(?:raw_)?reward(?:_mean)?|critic/score/mean",
        r"(?<![\w/])(?:train/|mean_|avg_|episode_|total_)?rewards?(?:[_/ ]mean)?",
        r"episod(?:e|ic)_return(?:_mean)?|(?:mean|avg)[_ ](?:train )?return")),
    ("throughput", "throughput|tps|tok|tflop", (
        r"perf/throughput|(?<![\w/])(?:throughput|tps|tok(?:en)?s?(?:/|_per_)s(?:ec(?:ond)?)?)",
        r"tflop/s/gpu\)")),
    ("grad_norm", "norm", (r"grad(?:ient)?[_ ]?norm|gnorm",)),
    ("accuracy", "acc", (r"(?<![a-z])acc(?:uracy)?",)),
)
# fmt: on
_PHASE = rf"(?:timing_s/|timing/|perf/(?=\w+_time\b))([\w/]{{1,40}}){_VALUE}"
_BULLET = rf"^\s*• ([\w/ ]{{1,40}}): ({_NUMBER})s\b"
_STEP_TIMES = ("step", "step_total", "step_time", "total step time")
_VERLS_WORK = ("gen", "old_log_prob", "ref", "values", "update_actor", "update_critic")
_VERLS_PAUSES = ("testing", "save_checkpoint")
_WORDS = re.compile(
    r"step|iter|epoch|loss|reward|episode|update|\d\]| \[\d|\bitr?\b|•|tqdm|it/|result|round"
    r"|kimg|^(?:processing )?batch|t_env|learn: |\dg  |task/s|%\)  |progress on:"
    r"|fps is"
)
_TRIAL_ROW = re.compile(r"^[|│] *\S+ +\|? *(?:running|terminated|paused|error) ")
_CELL = r"[^\s,|│]+"
_HEADING = r"[\s|│]*(?:[a-z][\w/@.()%-]*[\s,|│]+){2,}[a-z][\w/@.()%-]*[\s|│]*"
_COUNTED = frozenset(("epoch", "step", "iter", "iteration"))


class Step(NamedTuple):
    counts: int
    step: Optional[int] = None
    total: Optional[int] = None
    epoch: Optional[int] = None  # set when `step` may count within it
    epochs: Optional[int] = None
    clock_s: Optional[float] = None  # a bar's elapsed time, or the line's time stamp
    step_s: Optional[float] = None  # as the program reports it
    metrics: Dict[str, float] = {}  # they may be NaN or infinite
    phases_s: Dict[str, float] = {}
    name: str = ""  # tells a log's counters apart
    unit: str = "step"
    resolution: int = 1  # steps between two counts that it can show
    is_bar: bool = False
    is_over: bool = False  # it says that the epoch which it counts has ended
    activity: Optional[str] = None  # that it shows, if it counts other work
    trial: Optional[str] = ""  # Tune's name for it, if given; None for one that is not running

    @property
    def position(self) -> Tuple[Optional[int], ...]:
        """Equal for two reports of one step."""
        return self[:4]

    @property
    def reach(self) -> Tuple[int, int]:
        """Its epoch and step, to tell which of two reports is further."""
        return self.epoch or 0, self.step or 0

    @property
    def counter(self) -> Tuple[int, str]:
        return self.counts, self.name

    @property
    def is_filled(self) -> bool:
        """Whether it is a bar that has reached its total, or passed it."""
        return self.is_bar and self.total is not None and (self.step or 0) >= self.total

    @property
    def may_be_step_bar(self) -> bool:
        """Whether it is a bar that is not known to count other work."""
        return self.is_bar and self.counts > READINGS


def step_of(line: str) -> Optional[Step]:
    return (_remembered if len(line) < _LONGEST_REMEMBERED else _step_of)(line)


def _step_of(line: str) -> Optional[Step]:
    found = matched(line)
    return found and found[1]


# Most of a tail's lines were in the tail before it.
_remembered = functools.lru_cache(4096)(_step_of)


def matched(line: str) -> Optional[Tuple[Format, Step]]:
    text = line.lower()
    if not _WORDS.search(text):
        return None
    if ".ckpt" in text or ".pt" in text:
        text = compiled(_CHECKPOINT).sub("", text)
    read = None
    for row in FORMATS:
        found = compiled(row.pattern).search(text) if row.hint in text else None
        if not found:
            continue
        parts = found.groupdict()
        if "title" in parts:
            return row, _bar(parts)
        read = read or _readings(text)
        has = [*read.metrics, "step_s" * bool(read.step_s), "phase" * bool(read.phases_s)]
        if not row.needs or compiled(row.needs).search(" ".join(has)):
            return row, _counted(row, parts, read, text)
    return None


def trial_of(heading: str, line: str) -> Optional[Step]:
    """A row of Tune's table of trials."""
    if not _TRIAL_ROW.match(line.lower()):
        return None
    gap = r" *\| *" if heading.count("|") > 2 else " {2,}"
    cells = dict(zip(*(re.split(gap, each.strip("|│ ")) for each in (heading, line))))
    iterations = cells.get("iter") or cells.get("training_iteration", "")
    if not iterations.isdecimal():
        return None
    metrics = _readings(", ".join(f"{name}: {cell}" for name, cell in cells.items())).metrics
    clock_s = _seconds(cells.get("total time (s)", ""))
    count = int(iterations[:12])
    step_s = clock_s / count if clock_s and count else None
    step = Step(REPORTS, count, step_s=step_s, metrics=metrics, name="tune", unit="iteration")
    name = cells.get("Trial name", "").lower()
    return step._replace(trial=name if cells.get("status") == "RUNNING" else None)


def columns_of(line: str) -> List[str]:
    """The names in the heading of a table that counts, such as fastai's, or else none."""
    is_heading = len(line) < _LONGEST_REMEMBERED and compiled(_HEADING).fullmatch(line.lower())
    names = re.findall(_CELL, line.lower()) if is_heading else []
    return names if _COUNTED.intersection(names) and any("loss" in n for n in names) else []


def row_of(columns: List[str], line: str) -> Optional[Step]:
    cells = re.findall(_CELL, line[:_LONGEST_REMEMBERED].lower())
    row = dict(zip(columns, cells)) if len(cells) == len(columns) else {}
    counts = {name: cell for name, cell in row.items() if name in _COUNTED and cell.isdecimal()}
    if not counts or not any(re.search(r"\.\d|nan", row[each]) for each in row if "loss" in each):
        return None
    name = max(counts, key=lambda each: each != "epoch")
    readings = (f"{each}: {cell}" for each, cell in row.items() if each not in _COUNTED)
    return step_of(", ".join([f"{name} {counts[name]}", *readings]))


def share_of_epoch(line: str) -> Optional[Step]:
    """Transformers' lines have no step, so without its bar they count the percent of an epoch."""
    found = re.search(
        r"\{'(?:loss|eval_loss|train_runtime)': .*'epoch': '?(\d{1,9})\.?(\d{0,2})(?![\d.]*e)", line
    )
    epoch, percent = divmod(int(found.group(1) + found.group(2).ljust(2, "0")) if found else 0, 100)
    if not epoch and not percent:  # a count of 0 would say that it has made no step
        return None
    return _readings(line.lower())._replace(
        counts=EPOCHS, step=percent, total=100, epoch=epoch, name=PERCENT, unit=PERCENT
    )


def _counted(row: Format, parts: Dict[str, str], read: Step, text: str) -> Step:
    step, total, epoch, epochs, begun = (
        _scaled(parts[name])[0] if parts.get(name) else None
        for name in ("step", "total", "epoch", "epochs", "begun")
    )
    metrics = read.metrics
    if not total and f"iteration {step}/" in text:  # NeMo's, beside its global step
        total = _scaled((re.findall(r"iteration \d+/(\d{1,12})", text) or ["0"])[0])[0] or None
    percent = int(parts.get("percent") or 0)
    if total and percent > 1.5 * 100 * (step or 0) / total + 1:
        total = None  # the whole dataset's, of which this rank counts only its share
    if row.name == "boosting":  # the last metric is of the data that is held out
        named = re.findall(rf"([a-z][\w@.]*): ?({_NUMBER})", text)[-1:]
        metrics = {name[:40]: float(value.replace(",", "")) for name, value in named}
    # Megatron's steps grow with its batch, so each size is a counter of its own.
    batch = re.search(r"global batch size: *(\d+)", text) if row.name == "megatron" else None
    is_timed = row.counts == STEPS and (read.step_s or "mfu" in text)
    return read._replace(
        counts=TRAINER if is_timed else row.counts,
        step=step if begun is None else max(begun - 1, 0),
        total=total,
        epoch=epoch,
        epochs=epochs,
        metrics=metrics,
        name=row.name + (batch.group(1) if batch else ""),
        unit=row.unit,
        resolution=_scaled(parts["step"])[1] if parts.get("step") else 1,
        is_over=bool(parts.get("over")),
        trial=parts.get("trial") or "",
        activity="evaluation" if row.name == "evaluation" and "loss" not in text else None,
    )


def _bar(parts: Dict[str, str]) -> Step:
    title, rest = parts["title"].replace("|", " ").strip(" :"), parts["rest"]
    counts, activity = next(
        row[1:] for row in _TITLES if compiled(row[0]).search(f"{title}|{rest.partition(',')[2]}")
    )
    days, _, clock = (parts.get("clock") or "").rpartition(" ")
    elapsed_s = 86400.0 * int(days.partition(" ")[0] or 0)
    elapsed_s += sum(int(part or 0) * 60**at for at, part in enumerate(clock.split(":")[::-1]))
    rate = re.search(r"([\d.]{1,12}) ?(s/[a-z]+|[a-z]+/s)", rest)
    step_s = _seconds(rate.group(1)) if rate else None
    if rate and step_s and not rate.group(2).startswith("s/"):
        step_s = 1 / step_s
    total = _scaled(parts["total"])[0] if parts.get("total") not in (None, "?") else None
    is_in_bytes = total and total > _MOST_ODD_STEPS and total % 1000
    if not title and (is_in_bytes or 0 < (step_s or 0) < _SHORTEST_STEP_S):
        counts, activity = OTHER_WORK, "loading"
    done, resolution = _scaled(parts["step"] or "0")
    episode = re.match(r"episode \[([1-9]\d{0,5})/(\d{1,6})\]$", title)
    if episode and total:  # OpenRLHF's steps count on through its episodes
        done += total * (int(episode.group(1)) - 1)
        total *= int(episode.group(2))
    epoch = re.search(r"epoch\W{0,3}(\d{1,9})(?: ?/ ?(\d{1,9}))?", title)
    epoch = epoch or re.match(_YOLO, title)
    return Step(
        counts,
        done,
        total,
        int(epoch.group(1)) if epoch else None,
        int(epoch.group(2)) if epoch and epoch.group(2) else None,
        elapsed_s if clock else None,
        step_s or None,
        _readings(f"{title} {rest}").metrics,
        # Transformers names neither its training bar nor its evaluation's.
        name=(counts != BARE_BAR and re.sub(r"(?<=loss).*|\d.*", "", title).rstrip()) or str(total),
        unit="epoch" if title in ("epoch", "epochs") else "sample" if "img/s" in rest else "step",
        resolution=resolution,
        is_bar=True,
        activity=activity,
    )


def _scaled(count: str) -> Tuple[int, int]:
    """A count such as `1.2k` or `1.2e+03`, and what its last digit is worth."""
    count = count.replace(",", "").replace("_", "")[:18]
    digits, _, power = count.rstrip("kmg").partition("e+")
    scale = 10 ** int(power or 3 * ("kmg".find(count[-1]) + 1))
    return round(float(digits) * scale), max(scale // 10 ** len(digits.partition(".")[2]), 1)


def _readings(text: str) -> Step:
    metrics = {}
    for metric, hints, names in _READINGS:
        for name in names if compiled(hints).search(text) else ():
            value = _value(name, text)
            if value is not None:
                metrics[metric] = math.inf if abs(value) >= _LARGEST else value
                break
    # Transformers leaves NaN out of the mean that it prints, and Megatron prints no loss at all.
    is_hidden = metrics.get("loss") == 0 and math.isnan(metrics.get("grad_norm", 0))
    if is_hidden or ("loss" not in metrics and _value("number of nan iterations", text)):
        metrics["loss"] = math.nan
    step_s, phases_s = _timings(text)
    return Step(READINGS, step_s=step_s or None, metrics=metrics, phases_s=phases_s)


def _timings(text: str) -> Tuple[Optional[float], Dict[str, float]]:
    """The time of a step, and that of each of its phases."""
    timed = compiled(_PHASE).findall(text) if "timing" in text or "perf/" in text else []
    timed = compiled(_BULLET).findall(text) if "•" in text else timed
    # Names with a further slash are statistics of a phase, such as its slowest sample.
    pairs = ((name, _seconds(value)) for name, value in timed)
    phases_s = {name: took for name, took in pairs if took is not None and "/" not in name}
    step_s = next((phases_s.pop(name) for name in _STEP_TIMES if name in phases_s), None)
    phases_s = {name: took for name, took in phases_s.items() if not name.startswith("total")}
    if step_s:
        work_s = sum(phases_s.get(name, 0) for name in _VERLS_WORK)
        pauses_s = sum(phases_s.get(name, 0) for name in _VERLS_PAUSES)
        if work_s <= step_s < work_s + pauses_s:
            step_s += pauses_s  # newer versions of verl time these outside the step
    megatron_ms = _value(r"time per iteration \(ms\)", text) if "(ms)" in text else None
    if megatron_ms and 0 < megatron_ms < _LARGEST:
        step_s = megatron_ms / 1000
    return step_s, phases_s


def _value(name: str, text: str) -> Optional[float]:
    found = compiled(f"(?:{name}){_VALUE}").search(text)
    return float(found.group(1).replace(",", "")) if found else None


def _seconds(text: str) -> Optional[float]:
    try:
        value = float(text.replace(",", ""))
    except ValueError:
        return None
    return value if 0 <= value < 1e9 else None
