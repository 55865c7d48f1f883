"""The filter's little language: words, !word, and comparisons with a column."""

import operator
import re
from typing import Any, Callable, Dict, List, NamedTuple, Optional

from raytop.units import UNKNOWN

_RELATIONS: Dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Term(NamedTuple):
    whole: str
    negated: bool
    column: Optional[str] = None
    relation: str = ""
    value: str = ""


def terms(wanted: str) -> List[Term]:
    """A comparison that is still being typed is left out."""
    found = []
    for word in re.sub(r" *(!=|[<>=]=?) *", r"\1", wanted.lower()).split() if wanted else ():
        negated, word = word.startswith("!"), word.lstrip("!")
        parts = re.fullmatch(r"(\w+)(!=|[<>=]=?)(.*)", word)
        if parts and parts.group(3):
            name, relation, value = parts.groups()
            equality = relation in ("!=", "==")
            negated = negated != (relation == "!=")
            found.append(Term(word, negated, name, "=" if equality else relation, value))
        elif word and not parts:
            found.append(Term(word, negated))
    return found


def _limit(written: str, scales: Dict[str, float]) -> Optional[float]:
    figure = re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)([a-z%]?)(i?b)?(/s)?", written)
    if figure and not float(figure.group(1)):
        return 0.0
    scale = scales.get(figure.group(2)) if figure else None
    return float(figure.group(1)) * scale if figure and scale else None


def is_understood(term: Term, numeric: bool, scales: Dict[str, float]) -> bool:
    is_text = term.relation == "=" and (not numeric or term.value == UNKNOWN)
    return is_text or _limit(term.value, scales) is not None


def comparison(
    term: Term, numeric: bool, scales: Dict[str, float], show: Callable[[Any], str]
) -> Callable[[Any], bool]:
    """Text equals a cell as it is stored or as it is shown, or one item of a list."""
    written, holds = term.value, _RELATIONS[term.relation]
    if written == UNKNOWN:
        return lambda value: value is None
    if numeric or term.relation != "=":
        limit = _limit(written, scales)
        return lambda value: (
            limit is not None and isinstance(value, (int, float)) and holds(value, limit)
        )
    return lambda value: (
        value is not None
        and written
        in (
            show(value).lower(),
            *str(value).lower().replace(", ", ",").split(","),
        )
    )
