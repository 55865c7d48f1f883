"""What a view declares about itself. Tabs, help, print and --job all read this record."""

from typing import Any, Callable, List, Mapping, NamedTuple, Optional, Sequence, Tuple

from raytop.model import Cluster
from raytop.widgets.context import Context, Query, Viewport
from raytop.widgets.panes import Pane
from raytop.widgets.table import Table

ActorAndJob = Tuple[Optional[str], Optional[str]]  # an actor's id, and a job's label


def has_ray(cluster: Cluster) -> bool:
    return cluster.ray


class Detail(NamedTuple):
    """The page that Enter opens for one kind of target."""

    page: Callable[..., List[Pane]]  # takes the target's ids, a Context and a Viewport
    # Whose log `l` and `L` open. It takes the target's ids and a Context.
    owner: Callable[..., ActorAndJob] = lambda *_: (None, None)


class View(NamedTuple):
    name: str
    page: Callable[[Context, Query, Viewport], List[Pane]]
    table: Table  # its rows in CSV and in log lines
    field: str = ""  # Cluster's list of its records, which a filter cuts down in JSON
    # Set where a row is a pair: a record, and an item of this field of the record.
    child: str = ""
    # Whether --job keeps a record. None leaves the list alone.
    of_job: Optional[Callable[[Any, str], bool]] = lambda record, label: record.job == label
    log_kind: str = ""  # the word that starts a row's log line; without it, rows get none
    has_tab: Callable[[Cluster], object] = lambda _: True
    details: Mapping[str, Detail] = {}  # by the kind of target
    also_filtered: Sequence[Table] = ()  # other tables on its page
    also_sorted: Sequence[Table] = ()  # other tables, whose rows follow from those of `table`
    rows: Optional[Callable[[Context, Query], Sequence[Any]]] = None  # in place of table.select
    as_json: Optional[Callable[[Context, Query], Cluster]] = None  # in place of `field`
    lists_findings: bool = False  # so print does not put them above its page
    recent_only: bool = False  # its page leaves out what ended before --since

    def scope(self, context: Context) -> Context:
        return context.recent if self.recent_only else context

    def panes(self, context: Context, query: Query, room: Viewport) -> List[Pane]:
        return self.page(self.scope(context), query, room)

    @property
    def filtered_tables(self) -> Sequence[Table]:
        return (self.table, *self.also_filtered)

    @property
    def tables(self) -> Sequence[Table]:
        return (*self.filtered_tables, *self.also_sorted)
