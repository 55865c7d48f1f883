"""A Cluster in, styled lines out, for the screen and for print alike."""
