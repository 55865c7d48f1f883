"""Reads the text of logs and stacks. It does no I/O and knows nothing of Ray's API."""
