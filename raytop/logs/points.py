"""A job's reports of progress as a series, with the steps and the time between them."""

from typing import List, NamedTuple, Optional, Tuple

from raytop.logs.formats import Step


class Point(NamedTuple):
    """One report of progress."""

    step: Step
    steps: int = 0  # made since the point before; 0 if there is none, or the count began again
    took_s: Optional[float] = None  # since the point before
    pause: Optional[str] = None  # checkpoint or evaluation, if the log showed one in that time
    untold_s: float = 0.0  # that passed besides, where the program reports the steps' own time


def following(last: Step, step: Step) -> Point:
    made = max((step.step or 0) - (last.step or 0), 0)
    passed_s = None
    if made and step.clock_s is not None and last.clock_s is not None:
        passed_s = step.clock_s - last.clock_s if step.clock_s >= last.clock_s else None
    if made and step.trial and step.trial == last.trial and step.step_s and last.step_s:
        # Tune's table gives the mean since the trial began.
        took_s = step.step_s * (step.step or 0) - last.step_s * (last.step or 0)
        return Point(step, made, took_s if took_s > 0 else None)
    if made and step.step_s and not step.is_bar:
        return Point(
            step, made, step.step_s * made, None, max((passed_s or 0) - step.step_s * made, 0)
        )
    return Point(step, made, passed_s)


def with_readings(point: Point, more: Step) -> Point:
    if more.trial and point.step.step_s:  # Tune lists it again, or another trial, with a mean time
        more = more._replace(step_s=None)
    step = point.step._replace(
        metrics={**point.step.metrics, **more.metrics},
        phases_s={**point.step.phases_s, **more.phases_s},
        step_s=more.step_s or point.step.step_s,
    )
    if more.step_s and not more.is_bar and point.steps:
        point = point._replace(took_s=more.step_s * point.steps)
    return point._replace(step=step)


def joined(old: Tuple[Point, ...], new: List[Point]) -> Tuple[Point, ...]:
    if not old or old[-1].step.counter != new[-1].step.counter:
        return tuple(new)
    last = old[-1].step
    for at in reversed(range(len(new))):
        if new[at].step.position == last.position:
            return (*old[:-1], with_readings(old[-1], new[at].step), *new[at + 1 :])
    return (*old, following(last, new[0].step)._replace(pause=new[0].pause), *new[1:])


def merged(first: Point, second: Point) -> Point:
    took_s = None
    if first.took_s is not None and second.took_s is not None:
        took_s = first.took_s + second.took_s
    step = second.step if second.step.metrics else second.step._replace(metrics=first.step.metrics)
    pause, untold_s = second.pause or first.pause, first.untold_s + second.untold_s
    return Point(step, first.steps + second.steps, took_s, pause, untold_s)
