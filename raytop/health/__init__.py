"""Decides, once a snapshot, how each job is doing. Findings and diagnoses put that into words."""
