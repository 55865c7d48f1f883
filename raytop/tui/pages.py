"""What a target stands for: its panes, the actor and job that own it, and its id."""

from typing import List, Optional, Sequence

from raytop.views import catalog
from raytop.views.details import DETAILS
from raytop.views.view import ActorAndJob
from raytop.widgets.context import Context, Query, Target, Viewport
from raytop.widgets.panes import Pane


def panes(target: Target, context: Context, query: Query, room: Viewport) -> List[Pane]:
    kind, *ids = target
    if kind == "view":
        return catalog.view(ids[0]).panes(context, query, room)
    return DETAILS[kind].page(*ids, context, room)


def _subject(target: Optional[Target]) -> Target:
    """A log stands for its job or actor."""
    if not target:
        return ("",)
    return target[1:] if target[0] == "log" else target


def owner(targets: Sequence[Optional[Target]], context: Context) -> ActorAndJob:
    """Of the first target that has one. Failing that, the only job that there is."""
    for kind, *ids in map(_subject, targets):
        if kind in DETAILS:
            found = DETAILS[kind].owner(*ids, context)
            if any(found):
                return found
        elif kind == "view" and len(ids) > 2 and ids[2]:
            return None, ids[2]
    jobs = context.cluster.jobs
    return None, jobs[0].label if len(jobs) == 1 else None


def id_of(target: Optional[Target], context: Context) -> Optional[str]:
    kind, *ids = _subject(target)
    if kind == "gpu":
        return f"{context.hostname(ids[0])}:{ids[1]}"
    return ids[-1] if kind in DETAILS else None
