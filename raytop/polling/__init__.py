"""Runs the sources in thread pools, and turns their readings into snapshots."""
