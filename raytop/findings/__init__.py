"""Names what is wrong. docs/findings.rst says what each finding means."""

from raytop.findings.catalog import KINDS
from raytop.findings.judge import Judge
from raytop.findings.rule import identity
from raytop.findings.verdict import check_status, select

__all__ = ["KINDS", "Judge", "check_status", "identity", "select"]
