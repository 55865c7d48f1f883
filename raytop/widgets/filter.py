"""The filter's syntax: words, !word, globs, host ranges, a|b, and comparisons with a column."""

import operator
import re
from typing import Any, Callable, Dict, List, Match, NamedTuple, Optional, Sequence, Tuple

from raytop.units import UNKNOWN

_RELATIONS: Dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_WILDCARD = r"(\*+|\?|\[[0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*\])"
# A name ends with its cell, with an item of a list, or with the job or host in `job/actor`
# and `host:3`. An item may be followed by a count, as in `rl/engine x2`.
_NAME_END = r"(?=[\n,/:]| x[0-9]|\Z)"

TextTest = Callable[[str], bool]


class Term(NamedTuple):
    text: str
    negated: bool
    column: Optional[str] = None
    relation: str = ""
    values: Sequence[str] = ()  # any one of them will do


def terms(wanted: str) -> List[Term]:
    """Splits a filter into its terms. A comparison that is still being typed is left out."""
    if not wanted:
        return []
    found = []
    for written in re.sub(r" *(!=|[<>=]=?|\|) *", r"\1", wanted.lower()).split():
        negated, word = written.startswith("!"), written.lstrip("!")
        parts = re.fullmatch(r"(\w+)(!=|[<>=]=?)(.*)", word)
        name, relation, value = parts.groups() if parts else (None, "", word)
        if relation in ("!=", "=="):
            negated, relation = negated != (relation == "!="), "="
        values = [each for each in value.split("|") if each]
        if values:
            found.append(Term(word, negated, name, relation, values))
    return found


def _in_ranges(digits: str, ranges: str) -> bool:
    """As Slurm reads `08-10,12`: the lower end's width is the least width."""
    for each in ranges.split(","):
        low, _, high = each.partition("-")
        number = int(digits)
        if int(low) <= number <= int(high or low) and digits == str(number).zfill(len(low)):
            return True
    return False


def _name_test(pattern: str, starts_after: Tuple[str, ...]) -> TextTest:
    """Whether a text holds a name that the glob or host range matches from end to end."""
    # A search that starts with plain text is many times quicker, so the start is checked apart.
    open_start, parts = pattern.startswith("*"), re.split(_WILDCARD, pattern.lstrip("*"))
    ranges = [part[1:-1] for part in parts[1::2] if part[0] == "["]
    wildcards = {"*": r"[^\n]*?", "?": r"[^\n]", "[": r"([0-9]{1,18})"}
    parts[::2] = map(re.escape, parts[::2])
    parts[1::2] = [wildcards[part[0]] for part in parts[1::2]]
    search = re.compile("".join(parts) + _NAME_END).search

    def holds(text: str, found: Match[str]) -> bool:
        start = found.start()
        starts = open_start or not start or text.endswith(starts_after, 0, start)
        return starts and all(map(_in_ranges, found.groups(), ranges))

    def test(text: str) -> bool:
        found = search(text)
        while found and not holds(text, found):
            found = search(text, found.start() + 1) if found.start() < len(text) else None
        return found is not None

    return test


def text_test(term: Term) -> TextTest:
    """For lower-case text. A plain word may be any part of it; the rest match entire names."""

    def one(value: str) -> TextTest:
        if term.column:
            return _name_test(value, ("\n", ",", ", "))
        if re.search(_WILDCARD, value) and value != UNKNOWN:
            return _name_test(value, ("\n", ",", " ", "/"))
        return lambda text: value in text

    tests = [one(value) for value in term.values if not (term.column and value == UNKNOWN)]
    return tests[0] if len(tests) == 1 else lambda text: any(test(text) for test in tests)


def _limit(written: str, scales: Dict[str, float]) -> Optional[float]:
    figure = re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)([a-z%]?)(i?b)?(/s)?", written)
    if figure and not float(figure.group(1)):
        return 0.0
    scale = scales.get(figure.group(2)) if figure else None
    return float(figure.group(1)) * scale if figure and scale else None


def is_understood(term: Term, numeric: bool, scales: Dict[str, float]) -> bool:
    if term.relation == "=" and not numeric:
        return True
    figures = [each for each in term.values if (term.relation, each) != ("=", UNKNOWN)]
    return all(_limit(each, scales) is not None for each in figures)


def comparison(
    term: Term, numeric: bool, scales: Dict[str, float], show: Callable[[Any], str]
) -> Callable[[Any], bool]:
    """Tests a column's value. Text matches as it is stored or as it is shown."""
    unknown_will_do = UNKNOWN in term.values
    if numeric or term.relation != "=":
        holds = _RELATIONS[term.relation]
        limits = [each for each in (_limit(v, scales) for v in term.values) if each is not None]

        def known(value: Any) -> bool:
            return isinstance(value, (int, float)) and any(holds(value, each) for each in limits)
    else:
        test = text_test(term)

        def known(value: Any) -> bool:
            return test(str(value).lower()) or (show is not str and test(show(value).lower()))

    return lambda value: unknown_will_do if value is None else value != "" and known(value)
