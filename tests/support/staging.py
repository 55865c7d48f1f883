"""The real client on a recording of real Ray, which a test may edit first."""

import contextlib
import json
import traceback

from raytop import connect, options
from raytop.polling.poller import OnDemand
from tests.support import RECORDINGS
from tests.support.replay import DASHBOARD, Replay

NEWEST, OLDEST = "ray-2.61.0", "ray-2.9.3"
SUMMARY, ACTORS = "/nodes?view=summary", "/api/v0/actors?limit=10000&detail=1"
LONG_AGO = "10000d"  # recordings keep their dates, so --since must reach back to them


class Stage(Replay):
    def __init__(self, name=NEWEST, token=None):
        super().__init__(RECORDINGS / name, token=token)

    @contextlib.contextmanager
    def editing(self, route):
        reply = self.replies[DASHBOARD + route]
        decoded = json.loads(reply[2])
        yield decoded
        reply[2] = json.dumps(decoded)

    @contextlib.contextmanager
    def node(self, hostname):
        with self.editing(SUMMARY) as reply:
            yield next(
                each for each in reply["data"]["summary"] if each.get("hostname") == hostname
            )

    @contextlib.contextmanager
    def actor(self, **fields):
        with self.editing(ACTORS) as reply:
            rows = reply["data"]["result"]["result"]
            yield next(row for row in rows if fields.items() <= row.items())

    def metrics_of(self, ip):
        return next(
            reply for url, reply in self.replies.items() if url.startswith(f"http://{ip}:808")
        )

    def asked(self, part):
        return [headers for url, headers in self.requests if part in url]

    @contextlib.contextmanager
    def monitor(self, *flags, clock=None):
        parsed = options.parse(["--master", self.url, "--timeout", "60", *flags])
        with contextlib.closing(connect.open_monitor(parsed, clock)) as monitor:
            monitor.poller.on_bug = traceback.print_exc
            yield monitor

    def snapshot(self, *flags, **on_demand):
        with self.monitor(*flags) as monitor:
            cluster = monitor.snapshot(OnDemand(**on_demand))
        assert not [each for each in cluster.sources if each.name == "raytop"]
        return cluster


def one(records, **fields):
    found = [r for r in records if all(getattr(r, key) == fields[key] for key in fields)]
    assert len(found) == 1, f"{len(found)} records with {fields}"
    return found[0]


def gpu(cluster, name):
    hostname, index = name.split(":")
    return one(one(cluster.nodes, hostname=hostname).gpus, label=index)
