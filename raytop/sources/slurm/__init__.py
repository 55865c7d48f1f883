"""A Slurm job: its state, its nodes and the way to its Ray."""
