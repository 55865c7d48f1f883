"""Small hand-made clusters, and a judge that watches them over time."""

from raytop.findings import Judge
from raytop.history import History
from raytop.model import GIB, Actor, Cluster, Gpu, Job, Node, Owner, Usage

START = 1798189000.0


def gpu(index, util=95, gib=60, watts=600, job="rl", class_name="Policy", share=1.0, **fields):
    owner = Owner(None, f"{job}-{index}", None, class_name, share, job)
    fields = {
        "allocation": "owned" if job else "free",
        "owners": (owner,) if job else (),
        **fields,
    }
    used = None if gib is None else int(gib * GIB)
    return Gpu(index, "H100", util, used, 80 * GIB, watts, **fields)


def node(name, gpus=(), **fields):
    used = sum(owner.share for each in gpus for owner in each.owners)
    resources = {"GPU": Usage(used, 8), "CPU": Usage(0, 64)}
    fields = {"age_s": 1.0, "resources": resources, **fields}
    return Node(f"id-{name}", name, gpus=tuple(gpus), **fields)


def job(label="rl", status="RUNNING", **fields):
    return Job(f"{label}-id", label, status, **{"start_time": START - 7200, **fields})


def actor(name, job="rl", on="a", state="ALIVE", class_name="Worker", **fields):
    return Actor(f"{name}-id", class_name, name, state, None, f"id-{on}", job=job, **fields)


def cluster(*nodes, **fields):
    fields = {"jobs": [job()], **fields}
    fields = {name: tuple(each) if type(each) is list else each for name, each in fields.items()}
    return Cluster(START, ray=True, nodes=nodes or (node("a"),))._replace(**fields)


class Watch:
    def __init__(self, since_s=3600.0, interval_s=10):
        self.judge, self.history = Judge(since_s), History()
        self.time, self.interval_s = START - interval_s, interval_s

    def see(self, seen, seconds=0):
        """Looks at `seen` one interval from now, and then for `seconds` more."""
        for _ in range(seconds // self.interval_s + 1):
            self.time += self.interval_s
            seen = seen._replace(time=self.time)
            self.history = self.history.add(seen, self.interval_s)
            findings = self.judge.review(seen, self.history)
        return findings


def once(seen, **options):
    return Watch(**options).see(seen)


def said(findings):
    return [(finding.severity, finding.message) for finding in findings]


def judged(seen):
    return seen._replace(findings=once(seen))
