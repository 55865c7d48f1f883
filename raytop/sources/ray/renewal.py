"""Asks a quick source again within a round that a slow one holds open."""

from typing import Callable, Hashable

from raytop.sources.ray.route import FetchContext

_RENEWED_S = 15.0  # well before a reading counts as old


def when_old(name: str) -> Callable[[FetchContext], Hashable]:
    """A Route's `version` that changes each time a reading of `name` has waited too long."""

    def version(context: FetchContext) -> Hashable:
        last_old = context.derived(f"last old {name}", (), lambda: [0.0])
        read_at = context.reading(name).time
        if read_at is not None and context.api.clock.steady() - read_at > _RENEWED_S:
            last_old[0] = read_at
        return last_old[0]

    return version
