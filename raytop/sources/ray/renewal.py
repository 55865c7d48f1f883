"""Asks a quick source again within a round that a slow one holds open."""

from typing import Callable, Hashable

from raytop.sources.ray.route import Known

_RENEWED_S = 15.0  # well before a reading counts as old


def when_old(name: str) -> Callable[[Known], Hashable]:
    """A Route's `version` that changes each time a reading of `name` has waited too long."""

    def version(known: Known) -> Hashable:
        last_old = known.derived(f"last old {name}", (), lambda: [0.0])
        read_at = known.reading(name).time
        if read_at is not None and known.api.clock.steady() - read_at > _RENEWED_S:
            last_old[0] = read_at
        return last_old[0]

    return version
