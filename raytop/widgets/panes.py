"""Lists that scroll. A page is a few panes; only the lines on screen are ever drawn."""

import re
from typing import Any, Callable, Hashable, List, NamedTuple, Optional, Sequence

from raytop import text
from raytop.widgets import line
from raytop.widgets.context import Context, Query, Target, Viewport
from raytop.widgets.graphics import FILL, WORK
from raytop.widgets.line import DIM, HEADING, PLAIN, SELECTED, SORTED, Line
from raytop.widgets.table import HIDDEN, KEEP, Column, Table, no_match

_MEASURED_ROWS = 60
_PRINTED_BAR = 1  # cells more than its least


class Pane:
    title = ""
    count = 0  # of items
    per_line = 1
    min_rows = 1  # lines that it keeps when another pane wants them
    main = False  # it has the focus at first, and the room that is left
    focusable = True
    follows = False  # the cursor sticks to the end
    empty = ""  # said in place of no items
    sortable: Sequence[Column] = ()

    @property
    def line_count(self) -> int:
        return -(-self.count // self.per_line)

    def line_of(self, item: int) -> int:
        return item // self.per_line

    def items_on(self, lines: range) -> Sequence[int]:
        return range(lines.start * self.per_line, min(lines.stop * self.per_line, self.count))

    def below(self, item: int, lines: int) -> int:
        return item + lines * self.per_line

    def beside(self, item: int, direction: int) -> int:
        return item + direction if self.per_line > 1 else item

    def heading(self) -> List[Line]:
        return []

    def line(self, number: int, selected: Optional[int] = None) -> Line:
        """`selected` is the item under the cursor, on this line or not."""
        raise NotImplementedError

    def key(self, item: int) -> Hashable:
        """What the cursor follows when the order changes."""
        return item

    def target(self, item: int) -> Optional[Target]:
        return None

    def item_at(self, number: int, x: int) -> int:
        return number

    def column_at(self, x: int) -> Optional[Column]:
        return None

    def describe(self, item: int) -> str:
        """For the footer, where the row itself cannot say what is selected."""
        return ""

    def finder(self, wanted: str) -> Callable[[int], bool]:
        """Gives a test of whether an item matches a search."""
        return lambda item: wanted.lower() in line.plain(self.line(self.line_of(item))).lower()

    def empty_lines(self, cells: Optional[int]) -> List[Line]:
        parts = line.wrap(self.empty, cells) if cells else [self.empty]
        return [[(part, DIM)] for part in parts if part]

    def all_lines(self) -> List[Line]:
        rows = [self.line(number) for number in range(self.line_count)]
        return self.heading() + rows if rows else self.empty_lines(None)


class Layout:
    """Which columns fit, and how wide each is. `cells` is None in print, where nothing is cut."""

    def __init__(
        self,
        columns: Sequence[Column],
        rows: Sequence[Any],
        context: Context,
        cells: Optional[int],
        sort: Optional[str] = None,
    ) -> None:
        self._context, self._sort, self.cells = context, sort, cells
        graphs = cells and context.has_past
        shown = [each for each in columns if each.drop != HIDDEN and (graphs or each.get)]
        if cells is None:
            self.columns, self.gap = shown, 2
            self.widths = [
                min(each.min_width + _PRINTED_BAR, each.max_width)
                if each.draw
                else self._natural(each, rows)
                for each in shown
            ]
            return
        rows = rows[:: len(rows) // _MEASURED_ROWS + 1]
        self.gap = 2 if cells >= 100 else 1
        wanted = [each.max_width if each.draw else self._natural(each, rows) for each in shown]
        wanted = [min(want, each.max_width or want) for each, want in zip(shown, wanted)]
        least = [min(each.min_width or want, want) for each, want in zip(shown, wanted)]
        while sum(least) + self.gap * (len(shown) - 1) > cells:
            drops = [KEEP if each.id == sort else each.drop for each in shown]
            if max(drops) == KEEP:
                break
            place = len(drops) - 1 - drops[::-1].index(max(drops))
            del shown[place], wanted[place], least[place]
        self.columns, self.widths = shown, least
        spare = cells - sum(least) - self.gap * (len(shown) - 1)
        while spare > 0 and self.widths != wanted:
            for place, column in enumerate(shown):
                step = min(1 if column.draw else 2, wanted[place] - self.widths[place], spare)
                self.widths[place] += step
                spare -= step

    def _natural(self, column: Column, rows: Sequence[Any]) -> int:
        texts = {column.cell(row, self._context) for row in rows}
        mark = bool(column.flagged and self.cells)
        return max(map(text.width, (column.title, *texts))) + mark

    def heading(self) -> Line:
        cells: Line = []
        for column, width in zip(self.columns, self.widths):
            style = SORTED if column.id == self._sort else HEADING
            right = column.numeric and not column.draw
            cells += line.fit([(column.title, style)], width, right=right, fill=HEADING)
            cells.append((" " * self.gap, HEADING))
        return line.fit(cells[:-1], self.cells, fill=HEADING) if self.cells else cells[:-1]

    def row(self, row: Any) -> Line:
        context, cells = self._context, []
        for place, column in enumerate(self.columns):
            if column.draw:
                cell = column.draw(row, context, self.widths[place])
            else:
                words = column.cell(row, context)
                if column.flagged and self.cells and column.flagged(row, context):
                    words += "!"
                style = column.style(row, context) if column.style else PLAIN
                if column.keeps and text.width(words) > self.widths[place]:
                    words = _with_its_end(words, column, self.widths[place], context.glyphs.cut)
                cell = [(words, DIM if words in "?-" else style)]
                if not column.min_width:  # a row that was not measured may not lose a digit
                    self.widths[place] = max(self.widths[place], text.width(words))
            cells += line.fit(
                cell, self.widths[place], context.glyphs.cut, column.numeric and not column.draw
            )
            cells.append((" " * self.gap, PLAIN))
        return cells[:-1]

    def column_at(self, x: int) -> Optional[Column]:
        for column, width in zip(self.columns, self.widths):
            x -= width + self.gap
            if x < 0:
                return column
        return None


def _with_its_end(words: str, column: Column, cells: int, mark: str) -> str:
    found = re.search(column.keeps, words)
    end = mark + found.group(1) if found else ""
    return text.clip(words, cells - len(end)) + end if 0 < len(end) < cells else words


def highlighted(styled: Line, cells: Optional[int]) -> Line:
    """Bars keep their colours, which reverse video would turn inside out."""
    kept = [
        (words, f"{SELECTED} {style}" if style[:4] in (WORK, FILL) else SELECTED)
        for words, style in styled
    ]
    return line.fit(kept, cells or 0, fill=SELECTED)


class TablePane(Pane):
    def __init__(
        self, title: str, table: Table, context: Context, query: Query, cells: Optional[int],
        rows: Optional[Sequence[Any]] = None, empty: str = "",
    ) -> None:  # fmt: skip
        self.title, self.table, self._context = title, table, context
        self.rows = table.select(context, query) if rows is None else rows
        self.count, self.sortable = len(self.rows), table.valued
        self.empty = empty
        if query.filter and not self.rows and table.all_rows(context):
            self.empty = no_match(table.name, query.filter, [table], context)
        sorted_by = table.column(query.sort)
        sort = sorted_by.id if sorted_by else None
        self.layout = Layout(table.columns, self.rows, context, cells, sort)

    def heading(self) -> List[Line]:
        return [self.layout.heading()]

    def line(self, number: int, selected: Optional[int] = None) -> Line:
        row = self.rows[number]
        drawn = self.layout.row(row)
        drawn = line.restyle(drawn, DIM) if self.table.faded(row) else drawn
        return highlighted(drawn, self.layout.cells) if number == selected else drawn

    def key(self, item: int) -> Hashable:
        return self.table.key(self.rows[item])

    def target(self, item: int) -> Optional[Target]:
        return self.table.target(self.rows[item])

    def column_at(self, x: int) -> Optional[Column]:
        return self.layout.column_at(x)

    def finder(self, wanted: str) -> Callable[[int], bool]:
        found = set(map(self.table.key, self.table.matching(self._context, wanted)))
        return lambda item: self.key(item) in found


class Row(NamedTuple):
    line: Line
    target: Optional[Target] = None


class RowsPane(Pane):
    """Ready-made lines. The cursor shows only on those that lead somewhere."""

    def __init__(self, title: str, rows: Sequence[Row], cells: Optional[int]) -> None:
        self.title, self.count = title, len(rows)
        self._rows, self._cells = rows, cells

    def line(self, number: int, selected: Optional[int] = None) -> Line:
        drawn, target = self._rows[number]
        return highlighted(drawn, self._cells) if target and number == selected else drawn

    def key(self, item: int) -> Hashable:
        return self._rows[item].target or item

    def target(self, item: int) -> Optional[Target]:
        return self._rows[item].target


def notes(sentences: Sequence[str], room: Viewport, style: str = DIM) -> Pane:
    """Plain sentences in place. With none, the pane takes no room."""
    parts = [part for each in sentences for part in line.wrap(each, room.width or len(each) * 2)]
    pane = RowsPane("", [Row([(part, style)]) for part in parts], room.width)
    pane.min_rows, pane.focusable = min(len(parts), 4), False
    return pane
