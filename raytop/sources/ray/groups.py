"""Placement groups."""

from raytop.sources.ray.demands import GROUPS

ROUTE = GROUPS
