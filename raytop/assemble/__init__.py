"""Readings in, a Cluster out: joins, owners and rates, with no I/O."""
