"""Snapshots kept for later: in a file of --json lines, or in memory behind the live screen."""

from raytop.recording.past import LivePast
from raytop.recording.reader import Recording
from raytop.recording.timeline import Timeline
from raytop.recording.writer import Recorder

__all__ = ["LivePast", "Recorder", "Recording", "Timeline"]
