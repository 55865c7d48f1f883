"""A column is one record, which the screen, text, CSV, --sort, --filter and help all read."""

import operator
from itertools import chain, compress, repeat
from typing import Any, Callable, Dict, Hashable, Iterator, List, NamedTuple, Optional, Sequence

from raytop import history, text, units
from raytop.widgets.context import Context, Query, Target
from raytop.widgets.filter import Term, comparison, is_understood, terms, text_test
from raytop.widgets.line import Line

NONE = ""  # does not apply, which is not the same as unknown
KEEP, HIDDEN = 0, 99  # drop priorities: the highest goes first; HIDDEN is never drawn

_ROWS_A_STEP = 250
_NATURAL_KEYS: Dict[str, str] = {}
_MOST_KEPT_KEYS = 50_000
_MOST_NAMED = 8  # of a column's values, when a filter matches none

Getter = Callable[[Any, Context], Any]


class Column(NamedTuple):
    id: str
    title: str
    help: str
    get: Optional[Getter]  # None for a picture, which has no value
    show: Callable[[Any], str] = str
    unit: str = ""
    numeric: bool = False  # right-aligned, and sorted from the largest
    drop: int = KEEP
    min_width: int = 0  # cells; 0 means never clipped
    max_width: int = 0
    draw: Optional[Callable[[Any, Context, int], Line]] = None  # in place of `show`
    style: Optional[Callable[[Any, Context], str]] = None
    # In place of `show`, where the text needs more than the value. Read it through `said`.
    text: Optional[Getter] = None
    scale: float = 0  # what a bare number in a filter is worth, if the cells show such numbers
    on_demand: bool = False  # needs the actors' process statistics
    sort_by: Optional[Getter] = None  # in place of `get`: rows that it ties are already in order
    added: bool = False  # in CSV it comes after `demo`, so that the older columns keep their places
    alias: str = ""  # another name that --sort and --filter take
    flagged: Optional[Getter] = None  # earns a "!", but not in print, whose names scripts cut out
    keeps: str = ""  # a pattern whose first group is the end that a shortened cell keeps

    @property
    def field(self) -> str:
        return f"{self.id}_{self.unit}" if self.unit else self.id

    def said(self, row: Any, context: Context) -> Any:
        """The text, or else the value. A row that the column does not apply to has no text."""
        value = self.get(row, context) if self.get else NONE
        return self.text(row, context) if self.text and value != NONE else value

    @property
    def getters(self) -> List[Getter]:
        """What a filter matches: the value, and the text where that differs."""
        both = (self.get, self.said if self.text and not self.numeric else None)
        return [each for each in both if each]

    def cell(self, row: Any, context: Context) -> str:
        value, show = self.said(row, context), str if self.text else self.show
        return units.UNKNOWN if value is None else "-" if value == NONE else show(value)


def _natural_keys(names: List[str]) -> List[str]:
    """Names seldom change between snapshots, so their keys are kept."""
    if len(_NATURAL_KEYS) > _MOST_KEPT_KEYS:
        _NATURAL_KEYS.clear()
    new = set(names).difference(_NATURAL_KEYS)
    _NATURAL_KEYS.update(zip(new, text.natural_keys(new)))
    return list(map(_NATURAL_KEYS.__getitem__, names))


def number(
    column_id: str, title: str, about: str, get: Getter, show: Callable[[Any], str], **more: Any
) -> Column:
    return Column(column_id, title, about, get, show, numeric=True, **more)


def job_title(record: Any, context: Context) -> Optional[str]:
    """The `text` of a column that holds the label in `record.job`."""
    return context.job_title(record.job)


def sparkline(about: str, key: Callable[[Any], history.Key], field: str, drop: int) -> Column:
    def draw(row: Any, context: Context, cells: int) -> Line:
        return context.sparkline(key(row), field, cells)

    return Column(
        "history", "HISTORY", about, None, drop=drop, min_width=10, max_width=40, draw=draw
    )


def source_age(name: str) -> Column:
    """So that a row in a CSV or a log cannot pass for fresh once its source has failed."""

    def get(_row: Any, context: Context) -> Optional[float]:
        return next((each.age_s for each in context.unfiltered.sources if each.name == name), None)

    about = "since Ray last gave this list"
    return number("data_age", "", about, get, units.duration, unit="s", drop=HIDDEN)


class Table(NamedTuple):
    name: str
    columns: Sequence[Column]
    rows: Callable[[Context], Sequence[Any]]
    key: Callable[[Any], Hashable]
    target: Callable[[Any], Optional[Target]]
    faded: Callable[[Any], bool] = lambda _row: False  # old data, or a thing that has ended

    @property
    def valued(self) -> List[Column]:
        return [column for column in self.columns if column.get]

    def column(self, name: Optional[str]) -> Optional[Column]:
        name = (name or "").lower()
        for spelling in ("id", "field", "title", "alias"):
            for column in self.valued:
                if name and getattr(column, spelling).lower() == name:
                    return column
        return None

    def all_rows(self, context: Context) -> Sequence[Any]:
        return context.once(("all", self.name), lambda: self.rows(context))

    def values(self, get: Getter, context: Context) -> List[Any]:
        """One value for each of `all_rows`. Sorts and filters share them."""
        rows = self.all_rows(context)
        return context.once((self.name, get), lambda: list(map(get, rows, repeat(context))))

    def select(self, context: Context, query: Query) -> Sequence[Any]:
        def make() -> Sequence[Any]:
            return self.ordered(self.matching(context, query.filter), context, query)

        return context.once(("rows", self.name), make, query[:3])

    def ordered(self, rows: Sequence[Any], context: Context, query: Query) -> Sequence[Any]:
        """Unknown comes last, whichever way the rest runs."""
        column = self.column(query.sort)
        if column is None or column.get is None:
            return rows[::-1] if query.inverted and not query.sort else rows
        # Built from `map` and `compress`, since a key press may wait for 10,000 rows.
        values = list(map(column.sort_by or column.get, rows, repeat(context)))
        last: List[Any] = []
        for missing in (NONE, None):
            last += compress(rows, map(operator.eq, values, repeat(missing)))
        if last:
            is_known = [value is not None and value != NONE for value in values]
            rows, values = list(compress(rows, is_known)), list(compress(values, is_known))
        if values and isinstance(values[0], str):
            values = _natural_keys(values)
        descending = column.numeric != query.inverted
        if descending and column.sort_by:
            rows, values = rows[::-1], values[::-1]
        places = sorted(range(len(values)), key=values.__getitem__, reverse=descending)
        return [*map(rows.__getitem__, places), *last]

    def gather_words(self, context: Context) -> Iterator[None]:
        """Makes the text that a plain word is looked for in, and pauses after each part of it."""
        rows = self.all_rows(context)
        words: List[str] = context.once(("words", self.name), list)
        searched = [each for each in self.valued if not (each.numeric or each.on_demand)]
        getters = [get for each in searched for get in each.getters]
        while len(words) < len(rows):
            words += [
                "\n".join([str(get(row, context) or "") for get in getters]).lower()
                for row in rows[len(words) : len(words) + _ROWS_A_STEP]
            ]
            yield

    def _passing(self, term: Term, context: Context) -> List[bool]:
        """For each of `all_rows`, whether the term holds."""
        column = self.column(term.column)
        if column and column.get:
            test = comparison(term, column.numeric, _scales(column), column.show)
            columns = [self.values(get, context) for get in column.getters]
            hits = set(filter(test, set(chain.from_iterable(columns))))
            held = list(map(any, zip(*(map(hits.__contains__, each) for each in columns))))
        elif term.column:  # of another table on the page
            held = [False] * len(self.all_rows(context))
        else:
            for _ in self.gather_words(context):
                pass
            held = list(map(text_test(term), context.once(("words", self.name), list)))
        return [not each for each in held] if term.negated else held

    def matching(self, context: Context, wanted: str) -> Sequence[Any]:
        rows = self.all_rows(context)
        tests = [self._passing(term, context) for term in terms(wanted)]
        return list(compress(rows, map(all, zip(*tests)))) if tests else rows

    def holds(self, term: Term, context: Context) -> Optional[str]:
        """Says what the term's column holds, if it is one of this table's."""
        column = self.column(term.column)
        if not column or not column.get:
            return None
        known = set(self.values(column.getters[-1], context)) - {None, NONE}
        if not known:
            return f"{column.id} has no known value"
        if column.numeric or term.relation != "=":
            low, high = (column.show(each) for each in (min(known), max(known)))
            return (
                f"{column.id} is always {low}" if low == high else f"{column.id} is {low} to {high}"
            )
        names = {item for each in known for item in column.show(each).split(", ")}
        if len(names) > _MOST_NAMED:  # the jobs of `job/actor` say more than a few of the actors
            names = {name.partition("/")[0] for name in names}
        listed = [name for _, name in sorted(zip(text.natural_keys(names), names))]
        more = f" and {len(listed) - _MOST_NAMED:,} more" if len(listed) > _MOST_NAMED else ""
        return f"{column.id} holds {', '.join(listed[:_MOST_NAMED])}{more}"


def no_match(what: str, wanted: str, tables: Sequence[Table], context: Context) -> str:
    """Says that a filter left nothing, and what its columns hold."""
    hints = [
        next(filter(None, (table.holds(term, context) for table in tables)), None)
        for term in terms(wanted)
    ]
    said = "; ".join(dict.fromkeys(filter(None, hints)))
    return f"No {what} match '{wanted}'" + (f": {said}." if said else ".")


def _scales(column: Column) -> Dict[str, float]:
    """What each suffix of a number in a filter is worth. A size needs one: 70 is not 70 bytes."""
    if column.unit == "s":
        return {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
    if "bytes" not in column.unit:
        return {"": 1, "%": 1, "w": 1, "c": 1, "k": 1e3, "m": 1e6}
    sizes = {suffix: 1024.0**power for power, suffix in enumerate("bkmgt")}
    return {**sizes, "": column.scale} if column.scale else sizes


def filter_fault(wanted: str, tables: Sequence[Table]) -> Optional[str]:
    """Why a filter can match nothing, whatever the rows."""
    for term in terms(wanted):
        column = next(filter(None, (table.column(term.column) for table in tables)), None)
        if term.column and not column:
            return f"there is no column '{term.column}'. There are {column_names(tables)}"
        if column and not is_understood(term, column.numeric, _scales(column)):
            like = "20G" if "bytes" in column.unit else "5m" if column.unit == "s" else "10"
            return f"'{term.text}' needs a number, such as {like}"
    return None


def column_names(tables: Sequence[Table]) -> str:
    return ", ".join({column.id: 0 for table in tables for column in table.valued})


def percent(value: Optional[float]) -> str:
    return units.whole(value, "%")


def mean(values: Sequence[Optional[float]]) -> Optional[float]:
    known = [value for value in values if value is not None]
    return round(sum(known) / len(known), 1) if known else None


def total(values: Sequence[Optional[float]]) -> Optional[float]:
    """Unknown if any part is."""
    known = [value for value in values if value is not None]
    return sum(known) if len(known) == len(values) else None


def size_of(used: Optional[float], limit: Optional[float]) -> str:
    """`9/71G`: both in the unit of the limit."""
    shown = units.size(limit)
    if used is None or not limit:
        return f"{units.size(used)}/{shown}"
    scaled = used / 1024 ** "BKMGTP".index(shown[-1])
    return f"{scaled:.{1 if 0.05 <= scaled < 9.95 else 0}f}/{shown}"
