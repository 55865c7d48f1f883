"""The simulated cluster as a process of its own."""

import argparse
import contextlib
import os
import sys
from typing import Optional, Sequence

from raytop.demo.cluster import Demo
from raytop.demo.scenarios import SCENARIOS
from raytop.errors import UsageError


def serve(argv: Optional[Sequence[str]] = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m raytop.demo",
        description="Print a simulated Ray cluster's URL, and serve it until stdin closes.",
        epilog="scenarios:\n"
        + "\n".join(f"  {name:26}{each.description}" for name, each in SCENARIOS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("nodes", nargs="?", type=int, default=4, metavar="NODES")
    parser.add_argument("--padded", action="store_true", help="give replies their real sizes")
    parser.add_argument("--no-metrics", action="store_true", help="close the metrics ports")
    parser.add_argument("--scenario", default="default", help="one of those below")
    options = parser.parse_args(argv)
    try:
        demo = Demo(
            options.nodes, options.scenario, padded=options.padded, metrics=not options.no_metrics
        )
    except UsageError as error:
        parser.error(str(error))
    except (OSError, RuntimeError) as error:
        print(f"the demo could not start: {error}", file=sys.stderr)
        return 1
    with demo, contextlib.suppress(KeyboardInterrupt, OSError):
        demo.warm_up()
        print(demo.url, flush=True)
        while os.read(0, 4096):
            pass
    return 0
