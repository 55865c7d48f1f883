"""The list of rules. Importing a subject's module declares its rules."""

from importlib import import_module
from typing import Dict

from raytop.findings.rule import DECLARED, Rule

_SUBJECTS = (
    "blind_spots data failures gpu_use gpus machines rdma scheduling serve slurm steps tasks train"
)

for _subject in _SUBJECTS.split():
    import_module(f"raytop.findings.{_subject}")

RULES: Dict[str, Rule] = dict(sorted(DECLARED.items(), key=lambda item: item[1].order))
KINDS: Dict[str, str] = {kind: each.description for kind, each in RULES.items()}
