"""Every column of every view is drawn, filtered, searched and sorted, whatever a row lacks."""

import functools
from typing import get_type_hints

import pytest

from raytop.history import History
from raytop.model import ALIVE, Cluster, TaskFailure, TaskGroup
from raytop.output import formats
from raytop.views import catalog, tasks
from raytop.views.details import DETAILS
from raytop.widgets import graphics
from raytop.widgets.context import Context, Query, Viewport

NOW = 1.8e9
PLAIN = {str: "x", int: 1, float: 1.0, bool: False}
STATES = {"state": ALIVE, "status": "RUNNING"}


@functools.lru_cache(maxsize=None)
def samples(kind):
    """Values of a type, the emptiest first. A record comes bare, with bare parts, and full."""
    if kind in PLAIN:
        return [PLAIN[kind]]
    if hasattr(kind, "_fields"):
        choices = {name: samples(hint) for name, hint in get_type_hints(kind).items()}
        choices.update((name, [STATES[name]]) for name in STATES if name in choices)
        required = len(kind._fields) - len(kind.__new__.__defaults__ or ())
        made = [kind(*(choices[name][0] for name in kind._fields[:required]))]
        for at in (1, -1):
            made.append(kind(**{k: v[at] if len(v) > 1 else v[0] for k, v in choices.items()}))
        return made
    first, last = kind.__args__[0], kind.__args__[-1]
    if last is type(None):
        return [None, *samples(first)]
    if last is Ellipsis:
        return [(), tuple(samples(first)[:1]), tuple(samples(first))]
    return [{}, {"x": samples(last)[-1]}]


def mixed():
    lists = {}
    for name, hint in get_type_hints(Cluster).items():
        if getattr(hint, "__args__", [None])[-1] is Ellipsis:
            lists[name] = samples(hint)[-1]
    return Context(Cluster(NOW, ray=True, **lists), History(), graphics.ASCII)


def draw(panes, wanted="x"):
    for pane in panes:
        pane.all_lines()
        list(map(pane.finder(wanted), range(pane.count)))
    return panes


@pytest.mark.parametrize("view", catalog.views(), ids=catalog.NAMES)
def test_every_column(view):
    context, room = mixed(), Viewport(120, 40)
    assert len(view.table.all_rows(context)) >= 3
    for table in view.filtered_tables:
        count = len(table.all_rows(context))
        for name in (column.id for column in table.valued):
            for term in ("x", f"{name}=x", f"{name}=?", f"{name}>0", f"{name}=1", f"{name}<0"):
                found, rest = (table.matching(context, each) for each in (term, f"!{term}"))
                assert len(found) + len(rest) == count, term
            draw(view.panes(context, Query(f"{name}=nothing"), room), f"{name}=x")
            draw(view.panes(context, Query(f"{name}<0"), room))
            for inverted in (False, True):
                assert len(table.select(context, Query("", name, inverted))) == count
    for name in {column.id for table in view.tables for column in table.valued}:
        draw(view.panes(context, Query("", name), room))
    for write in (formats.as_text, formats.as_csv, formats.as_log, formats.as_json):
        assert "".join(write(context, formats.Style(view.name, Query("!nothing"))))
    for pane in draw(view.panes(context, Query(grouped=True), room)):
        for kind, *ids in filter(None, map(pane.target, range(pane.count))):
            if kind in DETAILS:
                draw(DETAILS[kind].page(*ids, context, room))


@pytest.mark.parametrize("wanted", ["disk", "error=*disk*", "recovered"])
def test_a_filter_passes_over_tasks_that_never_failed(wanted):
    failure = TaskFailure("OSError: disk", outcome="recovered")
    groups = (TaskGroup("fine"), TaskGroup("flaky", failures=(failure,)))
    context = Context(Cluster(NOW, tasks=groups), History(), graphics.ASCII)
    assert tasks.TABLE.matching(context, wanted) == [groups[1]]
