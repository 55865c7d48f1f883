"""The help page: the keys, the view's columns, and the state of each source."""

from typing import List

from raytop import units
from raytop.tui import keys
from raytop.views import catalog
from raytop.views.sheet import Sheet
from raytop.widgets import line
from raytop.widgets.context import Context, Viewport
from raytop.widgets.line import DIM, KEY, PLAIN, WARN
from raytop.widgets.panes import Pane

_NAME_CELLS = 18


def page(view: str, context: Context, room: Viewport) -> List[Pane]:
    sheet = Sheet("Help", context, room)

    def entry(name: str, about: str, style: str = PLAIN) -> None:
        for part in line.wrap(about, (room.width or 80) - _NAME_CELLS):
            sheet.add([(name.ljust(_NAME_CELLS), KEY), (part, style)])
            name = ""

    for binding in keys.BINDINGS:
        if binding.help:
            entry(" ".join((binding.label, *filter(_is_f_key, binding.keys[:-1]))), binding.help)
    sheet.say("? is unknown, - does not apply; a blank in a graph is a time with no data.", DIM)
    for table in catalog.view(view).tables:
        sheet.section(f"Columns of the {table.name}, as --sort and the filter name them")
        for column in table.valued:
            entry(column.id, column.help or column.title)
    sheet.section("Sources")
    for source in context.unfiltered.sources:
        age = "" if source.age_s is None else f"read {units.duration(source.age_s)} ago"
        said = "; ".join(filter(None, (age, source.error, source.note)))
        entry(source.name, said or "fine", PLAIN if source.ok else WARN)
    return sheet.page()


def _is_f_key(key: str) -> bool:
    return key[0] == "F" and key[1:].isdigit()
