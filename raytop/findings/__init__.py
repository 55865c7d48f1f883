"""Names what is wrong. docs/findings.rst lists the rules and their thresholds."""

from raytop.findings.catalog import KINDS
from raytop.findings.judge import Judge
from raytop.findings.rule import identity
from raytop.findings.verdict import check_status, select

__all__ = ["KINDS", "Judge", "check_status", "identity", "select"]
