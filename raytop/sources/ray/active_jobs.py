"""Asks about single jobs."""

from raytop.model import Sources
from raytop.sources.ray.route import Route

ROUTE = Route(Sources.ACTIVE_JOBS, lambda _: None, wanted=lambda _: False)
