"""The least that a monitor can do: import requests, fetch and decode the nodes and live actors."""

import os
import sys

import requests

LIVE_ACTORS = "limit=10000&filter_keys=state&filter_predicates=%3D&filter_values=ALIVE"

session = requests.Session()
session.trust_env = False  # a proxy in the environment would only slow it
if os.environ.get("RAYLAB_STATE") and os.environ.get("RAY_AUTH_TOKEN"):
    session.headers["Authorization"] = f"Bearer {os.environ['RAY_AUTH_TOKEN']}"
nodes = session.get(f"{sys.argv[1]}/nodes?view=summary").json()["data"]["summary"]
actors = session.get(f"{sys.argv[1]}/api/v0/actors?{LIVE_ACTORS}").json()["data"]["result"][
    "result"
]
print(len(nodes), len(actors))
