"""What must hold for any snapshot, however odd the replies that it was made from."""

import csv
import math

from raytop import export
from raytop.output import formats
from raytop.views import (
    actor_detail,
    catalog,
    header,
    job_detail,
    machine_details,
    run_detail,
    train,
)
from raytop.widgets import graphics, line
from raytop.widgets.context import Context, Query, Viewport


def assert_sound(value):
    """Everything in it is finite or printable."""
    if isinstance(value, float):
        assert math.isfinite(value), value
    elif isinstance(value, str):
        assert value.isprintable(), ascii(value)
    elif isinstance(value, dict):
        assert_sound(list(value.items()))
    elif isinstance(value, (tuple, list)):
        for item in value:
            assert_sound(item)


def show_everything(cluster, history, pick=0):
    """Prints every view in every format, and draws each on a screen, with some details.

    `pick` chooses the sorted column and the rows whose details are opened.
    """
    context = Context(cluster, history, graphics.BLOCKS)
    room = Viewport(78, 20, 2) if pick % 2 else Viewport(198, 56, 2)
    pages = _details(context, room, pick)
    for view in catalog.views():
        columns = view.table.valued
        style = formats.Style(view.name, Query(sort=columns[pick % len(columns)].id))
        for write in (formats.as_text, formats.as_log):
            assert_sound("".join(write(context, style)).split("\n"))
        header_row, *rows = csv.reader([formats.csv_header(style), *formats.as_csv(context, style)])
        assert all(len(row) == len(header_row) for row in rows)
        pages.append(view.panes(context, Query(grouped=pick % 3 == 0), room))
    assert export.from_json("".join(formats.as_json(context, formats.Style()))).time == cluster.time
    drawn = [header.title(context, room.width, []), *header.summary(context, room.width)]
    drawn.append(header.short_summary(context, room.width))
    drawn += (each for page in pages for pane in page for each in pane.all_lines())
    assert_sound([line.plain(each) for each in drawn])


def _details(context, room, pick):
    def one(records):
        return records[pick % len(records) :][:1] if records else ()

    cluster, pages = context.cluster, []
    for node in one(cluster.nodes):
        pages.append(machine_details.node_page(node.id, context, room))
    for node, gpu in one(context.gpu_rows):
        pages.append(machine_details.gpu_page(node.id, gpu.label, context, room))
    pages += (job_detail.job_page(job.label, context, room) for job in one(cluster.jobs))
    pages += (actor_detail.actor_page(actor.id, context, room) for actor in one(cluster.actors))
    for run in one(cluster.train_runs):
        pages.append(run_detail.run_page(train.run_key(run), context, room))
    return pages
