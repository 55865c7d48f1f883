"""The real client on a simulated cluster, under a clock that the test moves."""

import contextlib
import traceback

from raytop import connect, export, options
from raytop.demo import Demo
from raytop.polling.poller import OnDemand
from tests.support import FakeClock, wait_for
from tests.support.soundness import assert_sound, show_everything


class SteppedClock(FakeClock):
    """Its wall clock can be stepped alone, as NTP or an administrator would."""

    step_s = 0.0

    def wall(self):
        return super().wall() + self.step_s


class Watch:
    def __init__(self, demo, monitor, clock, head_clock):
        self.demo, self.monitor, self.clock, self.head_clock = demo, monitor, clock, head_clock
        self.cluster, self.bugs = None, []
        monitor.poller.on_bug = self._note_bug

    def _note_bug(self):
        self.bugs.append(traceback.format_exc())

    def after(self, seconds, on_demand=None):
        """The snapshot that many seconds later."""
        self.clock.advance(seconds)
        self.head_clock.advance(seconds)
        cluster = self.monitor.snapshot(on_demand or OnDemand())
        assert not self.bugs, self.bugs[0]
        assert_sound(cluster)
        self.cluster = cluster
        return cluster

    def let_requests_end(self):
        def ended():
            self.monitor.idle(0.05)
            return not self.monitor.poller.busy

        wait_for(ended, "the requests to meet their deadlines", timeout_s=20)

    def show_everything(self, pick=0):
        assert export.from_json(export.to_json(self.cluster)) == self.cluster
        show_everything(self.cluster, self.monitor.history, pick)


@contextlib.contextmanager
def watching(*flags, **demo_options):
    clock, head_clock = SteppedClock(1.8e9), SteppedClock(1.8e9)
    with Demo(now=head_clock.wall, **demo_options) as demo:
        monitor = connect.open_monitor(options.parse(["--master", demo.url, *flags]), clock)
        with contextlib.closing(monitor):
            yield Watch(demo, monitor, clock, head_clock)
