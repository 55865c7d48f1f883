"""`--once`, from the start of the process to its end, against the floor."""

import json
import subprocess

from tests.bench.measure import (
    FLOOR,
    RAYTOP,
    RECORDING,
    ROOT,
    against,
    at_most,
    median_costs,
    reported,
    server,
    simulator,
)


def once_json(url):
    return [*RAYTOP, "--master", url, "--once", "--json", "--timeout", "60"]


def size_seen(url):
    """Checks that the work was done: a run that gave up early would look quick."""
    snapshot = json.loads(subprocess.check_output(once_json(url), cwd=str(ROOT)))
    nodes, actors = map(int, subprocess.check_output([*FLOOR, url], cwd=str(ROOT)).split())
    alive = snapshot["actor_counts"]["ALIVE"]
    if len(snapshot["nodes"]) != nodes or alive < 0.95 * actors:  # the simulator's actors churn
        raise RuntimeError(f"raytop missed some of {nodes} nodes and {actors} actors")
    gpus = sum(len(node["gpus"]) for node in snapshot["nodes"])
    return f"{nodes:,} nodes, {gpus:,} GPUs, {alive:,} live actors"


def replay():
    """--once on a recording of the lab, against the floor."""
    with server("tests.support.replay", RECORDING) as url:
        ours, floor = median_costs([[*RAYTOP, "--master", url, "--once"], [*FLOOR, url]], runs=21)
        size_seen(url)
    evidence = against(ours.wall_s, floor.wall_s)
    yield at_most("--once on a recording / floor", ours.wall_s / floor.wall_s, 2.5, "x", evidence)


def scale():
    """--once --json at 1,000 nodes, with the metrics ports closed and open."""
    with simulator(1000, metrics=False) as closed:
        ours, floor = median_costs([once_json(closed), [*FLOOR, closed]], runs=7)
        with simulator(1000) as opened:
            scraping, floor_then = median_costs([once_json(opened), [*FLOOR, opened]], runs=5)
        size = size_seen(closed)
    work = "--once --json, 1,000 nodes"
    evidence = f"{against(ours.wall_s, floor.wall_s)}; {size}"
    yield at_most(f"{work} / floor", ours.wall_s / floor.wall_s, 3.5, "x", evidence)
    yield at_most(
        "  peak memory", ours.peak_mib, 150, "MiB", f"the floor: {floor.peak_mib:.0f} MiB"
    )
    evidence = f"{against(scraping.wall_s, floor_then.wall_s)}; {scraping.peak_mib:.0f} MiB"
    yield reported(
        "  with the metrics ports open", f"{scraping.wall_s / floor_then.wall_s:.2f} x", evidence
    )
