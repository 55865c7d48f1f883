"""Derives beforehand what a key press would wait for."""

from raytop.views import actors, gpus, overview
from raytop.views.view import View
from raytop.widgets.context import Context, Query


def warm_up(context: Context) -> None:
    """What the next key may need, for a worker to derive beforehand."""
    _ = context.actors, gpus.table_for(context), gpus.TABLE.all_rows(context)
    if not _is_small(context):
        overview.selection(context, Query())
        actors.TABLE.all_rows(context)


def _is_small(context: Context) -> bool:
    return len(context.gpu_rows) + len(context.cluster.actors) < 3000


def can_filter_at_once(view: View, context: Context) -> bool:
    tables = view.tables
    return _is_small(context) or all(context.has(("words", each.name)) for each in tables)


def gather_words(view: View, context: Context) -> None:
    for each in view.tables:
        each.words(context)
