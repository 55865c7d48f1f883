"""Everything that is printed: text, JSON, CSV and log lines."""
