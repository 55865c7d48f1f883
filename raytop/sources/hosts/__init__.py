"""Machines read through a shell probe or their exporters."""
