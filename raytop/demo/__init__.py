"""A simulated Ray cluster behind real HTTP on loopback, for --demo, tests and benchmarks."""

from raytop.demo.cluster import Demo
from raytop.demo.command import serve
from raytop.demo.scenarios import SCENARIOS

__all__ = ["SCENARIOS", "Demo", "serve"]
