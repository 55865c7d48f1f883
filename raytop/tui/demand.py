"""What the sources should fetch for the page on screen, beyond the base set."""

from raytop.model import ALIVE
from raytop.polling.poller import OnDemand
from raytop.tui.state import UiState
from raytop.views import actors, catalog, train

_MOST_ITEMS = 200  # of one pane


def on_demand(ui: UiState) -> OnDemand:
    page, context, view = ui.page, ui.context, catalog.view(ui.view)
    kind, *ids = page.target
    # Only a job that the user has opened or named, since its details cost the head.
    job = ids[0] if kind == "job" else context.job
    wanted = OnDemand(
        view=view.name,
        jobs=frozenset([job] if job else []),
        stacks=tuple(ui.stacks_asked.items()),
    )
    if ui.in_log:
        return wanted if context.recorded else wanted._replace(log=(ids[0], ids[1]))
    shown = [slot.pane.target(item) for slot in page.slots for item in slot.items[:_MOST_ITEMS]]
    targets = [page.target, *filter(None, shown)]
    lists_actors = kind == "view" and view.table is actors.TABLE
    if lists_actors and (page.query.grouped or actors.needs_every_actor(page.query)):
        living = (actor.id for actor in context.cluster.actors if actor.state == ALIVE)
        wanted = wanted._replace(actor_ids=context.once("living", lambda: frozenset(living)))
    elif lists_actors or kind == "actor":
        wanted = wanted._replace(actor_ids=frozenset(t[1] for t in targets if t[0] == "actor"))
    return wanted._replace(
        node_ids=frozenset(each[1] for each in targets if each[0] in ("node", "gpu")),
        train=kind == "run" or (kind == "view" and view.table is train.RANKS),
    )
