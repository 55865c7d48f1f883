"""The pending and the dead actors."""

from raytop.sources.ray.actors import OTHERS

ROUTE = OTHERS
