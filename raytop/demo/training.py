"""A job's steps, and the lines that it prints for each, in a real trainer's format."""

from typing import Callable, List, NamedTuple

from raytop.demo.loads import wobble

NEVER = float("inf")
SLOWER = 4


class Training(NamedTuple):
    """Times are the demo's. The first step ends `step_s` after `start`."""

    style: "Callable[[Training, int], List[str]]"
    start: float
    step_s: float
    total: int
    stalls: float = NEVER
    slows: float = NEVER  # steps that begin after this take SLOWER times as long
    diverges: float = NEVER

    def _quick_steps(self) -> float:
        return NEVER if self.slows == NEVER else (self.slows - self.start) // self.step_s

    def time_of(self, step: int) -> float:
        slow = max(step - self._quick_steps(), 0)
        return self.start + (step + slow * (SLOWER - 1)) * self.step_s

    def steps_by(self, t: float) -> int:
        steps = max(min(t, self.stalls) - self.start, 0) / self.step_s
        slow = max(steps - self._quick_steps(), 0)
        return min(int(steps - slow + slow / SLOWER), self.total)

    def took_s(self, step: int) -> float:
        return self.time_of(step) - self.time_of(step - 1)

    def loss(self, step: int) -> float:
        if self.time_of(step) >= self.diverges:
            return float("nan")
        return 0.2 + 2.2 / (1 + 12 * step / self.total) + 0.03 * wobble(step * 5, 1)


def _clock(seconds: float) -> str:
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute:02}:{second:02}"


def _bar(training: Training, step: int, title: str = "", postfix: str = "") -> str:
    share, took_s = step / training.total, training.took_s(step)
    times = f"{_clock(training.time_of(step) - training.start)}"
    times += f"<{_clock((training.total - step) * took_s)}, {took_s:5.2f}s/it"
    filled = "\N{FULL BLOCK}" * int(10 * share)
    return f"\r{title}{100 * share:3.0f}%|{filled:10}| {step}/{training.total} [{times}{postfix}]"


def tqdm(training: Training, step: int) -> List[str]:
    return [_bar(training, step, "train: ", f", loss={training.loss(step):.3g}")]


def transformers(training: Training, step: int) -> List[str]:
    epoch = 3 * step / training.total
    values = f"'loss': '{training.loss(step):.4g}', 'grad_norm': '0.81', 'epoch': '{epoch:.4g}'"
    return [_bar(training, step), f"{{{values}}}"]


def verl(training: Training, step: int) -> List[str]:
    took_s = training.took_s(step)
    update_s = 0.5 * training.step_s + wobble(step * 7, 3)
    metrics = {
        "actor/pg_loss": training.loss(step) / 2,
        "critic/rewards/mean": step / (step + 250) + 0.03 * wobble(step * 5, 2),
        "timing_s/gen": took_s - update_s - 2,
        "timing_s/reward": 2.0,
        "timing_s/update_actor": update_s,
        "timing_s/step": took_s,
        "perf/throughput": 78800 / took_s + 40 * wobble(step * 3, 4),
    }
    fields = "".join(f" - {name}:{value:.3f}" for name, value in metrics.items())
    return [f"step:{step}{fields}", _bar(training, step, "Training Progress: ")]
