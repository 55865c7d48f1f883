"""python -m tests.fuzz TARGET [SECONDS] [libFuzzer's flags]; it needs `pip install atheris`.

An input that fails is left in the working folder. Keep it in tests/test_fuzz_seeds.py.
"""

import random
import re
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["raytop"]):
    from tests.fuzz.targets import TARGETS

ODD_WORDS = (
    rb"""0 -1 0.5 1e-320 1e-9 1e12 1e19 1e29 1e308 1e999 NaN +Inf 4294967295 null true [] {} ""
"\ud800" "\u001b[2J" [N/A]""".split()
    + [b"9" * 5000, b"\x1b[2J", "\u00b2".encode(), "\u0661".encode()]
)


def mutate(data, most_bytes, seed):
    """Coverage sees nothing inside float() or a regular expression, so odd values need help."""
    chance = random.Random(seed)
    values = list(re.finditer(rb'(?<=[\s:=,[])(?:[-+\d.e]+|"[^"]*"|null|true|false)', data))
    if not values or chance.random() < 0.6:
        return atheris.Mutate(data, most_bytes)
    start, end = chance.choice(values).span()
    return (data[:start] + chance.choice(ODD_WORDS) + data[end:])[:most_bytes]


if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
    sys.exit(f"{__doc__}\nThe targets are {', '.join(TARGETS)}.")
name, seconds, *flags = sys.argv[1:] + ["60"] * (len(sys.argv) == 2)
check, seeds = TARGETS[name]
corpus = Path(
    tempfile.gettempdir(), f"raytop-corpus-{name}"
)  # kept, so each run builds on the last
corpus.mkdir(mode=0o700, exist_ok=True)
for number, seed in enumerate(seeds()):
    (corpus / f"seed-{number}").write_bytes(seed)
limits = [
    "-max_len=8192",
    "-len_control=0",
    f"-max_total_time={seconds}",
    "-timeout=20",
    "-rss_limit_mb=1024",
]
atheris.Setup(
    [sys.argv[0], str(corpus), f"-artifact_prefix={name}-", *limits, *flags],
    check,
    custom_mutator=mutate,
)
atheris.Fuzz()
