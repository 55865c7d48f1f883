"""A job of four ranks, and a raytop that watches it."""

from raytop.diagnosis import diagnose
from raytop.model import Owner, Progress, StackGroup, Stacks, Suspect
from tests.support.findings import Watch, cluster, gpu, job, node

WORK, WAIT, IDLE, UNPOWERED = (98, 650), (100, 130), (0, 90), (100, None)
WORKING, WAITING, RESTING = [WORK] * 4, [WAIT] * 4, [IDLE] * 4
RANK_0_IDLE, RANK_2_IDLE = (IDLE, WAIT, WAIT, WAIT), (WAIT, WAIT, IDLE, WAIT)


def ranks(*readings, **fields):
    def one(rank, util, watts):
        owner = Owner(None, f"r{rank}", None, "Worker", 1.0, "rl", 100 + rank, rank)
        return gpu(rank, util, watts=watts, owners=(owner,))

    return node("a", [one(rank, *each) for rank, each in enumerate(readings)], **fields)


def stepped(age_s, step=7, step_s=1, **fields):
    """The progress of a job whose last step is known to be that old."""
    times = {"age_s": age_s, "quiet_s": age_s, "most_age_s": age_s, "log_age_s": age_s}
    fields = {"interval_s": step_s, "data_age_s": 0, "past_steps": step, **times, **fields}
    return Progress(step, step_s=step_s, **fields)


def undated(watched_s, step=7, **fields):
    """The same behind closed ports, after it has been watched for that long."""
    return Progress(step, quiet_s=watched_s, data_age_s=0, past_steps=step, **fields)


def stack(ranks, frame, waits_in=None, role="Worker"):
    workers = tuple(Suspect(f"r{n}", n, f"a:{n}", frame, 100 + n) for n in ranks)
    ids, who = tuple(f"r{n}" for n in ranks), f"rank {ranks[0]}" if ranks else role
    group = StackGroup((frame,), frame, ids, tuple(ranks), len(ranks) or 1, frame, waits_in)
    return group._replace(who=who, role=role, workers=workers or (Suspect(frame=frame),))


def stuck_in(frame, rank=2):
    rest = [each for each in range(4) if each != rank]
    return stack([rank], frame), stack(rest, "backward (t.py:48)", "collective")


DEADLOCK = (stack([0], "log (t.py:5)", "collective"), stack([1, 2, 3], "b (t.py:9)", "collective"))
GRADER = (stack([], "grade (t.py:3)", role="Grader"), stack([], "run (t.py:9)", "ray", "Runner"))


class Screen:
    def __init__(self, interval_s=5):
        self.watch = Watch(interval_s=interval_s)

    def see(self, progress, readings=(), stacks=None, machine=None, seen=None, **fields):
        """One interval later. Returns the diagnosis; `stacks` are groups that were taken now."""
        now = self.watch.time + self.watch.interval_s
        if type(stacks) is tuple:
            stacks = Stacks(now, stacks)
        own = job(progress=progress, stacks=stacks, **fields)
        seen = cluster(ranks(*readings, **machine or {}), jobs=[own], **seen or {})
        seen = seen._replace(time=now, findings=self.watch.see(seen))
        self.cluster = diagnose(seen, 3600, self.watch.judge.health)
        self.job, self.health = self.cluster.jobs[0], self.watch.judge.health.get("rl")
        self.warnings = {f.kind: f.message for f in seen.findings if f.severity != "info"}
        return self.job.diagnosis


def state(*arguments, **fields):
    return Screen().see(*arguments, **fields).state
