"""A Cluster in, styled lines out, for the screen and for print alike."""

# In the order of their digits, 1 to 9 and then 0. Here, so that --help need not import the views.
NAMES = (
    "overview", "gpus", "jobs", "actors", "train", "rdma", "findings", "tasks", "data", "serve",
    "nodes",
)  # fmt: skip
