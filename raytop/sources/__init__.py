"""All input: each module turns one outside format into plain readings."""
