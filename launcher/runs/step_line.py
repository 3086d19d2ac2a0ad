"""The log line for one step. Jobs write it, and the progress bar and `status` parse it from any backend's log."""

import re
import statistics
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

_LINE = re.compile(r"\bstep (\d+)/(\d+) \| (loss .*)")
_OPTIONAL_METRICS = ("reward", "accuracy", "val_loss", "val_kl", "val_reward", "val_accuracy")
_TIME_LEFT = re.compile(r"(?:(\d+) days?, )?(\d+):(\d\d):(\d\d) left")
STEPS_TO_AVERAGE = 50


def seconds_left(rows: list[dict[str, Any]], total_steps: int) -> float:
    """Estimate the time left from the latest steps. Step 1 includes precomputing, so it counts only when alone."""
    recent = [row for row in rows[-STEPS_TO_AVERAGE:] if row["step"] > 1] or rows
    return float(statistics.fmean(row["seconds"] for row in recent) * (total_steps - rows[-1]["step"]))


@dataclass(frozen=True)
class StepLine:
    """A line such as `step 3/80 | loss 1.2500 | 900 tokens/s | 0:01:02 left`."""

    step: int
    total_steps: int
    metrics: str  # All that follows the step.

    @classmethod
    def of(cls, row: dict[str, Any], total_steps: int, seconds_left: float) -> "StepLine":
        parts = ["loss not finite" if row["loss"] is None else f"loss {row['loss']:.4f}"]
        parts += [f"{name} {row[name]:.4f}" for name in _OPTIONAL_METRICS if row.get(name) is not None]
        parts += [f"{row['tokens'] / row['seconds']:,.0f} tokens/s", f"{timedelta(seconds=round(seconds_left))} left"]
        return cls(row["step"], total_steps, " | ".join(parts))

    @classmethod
    def parse(cls, line: str) -> "StepLine | None":
        match = _LINE.search(line)
        return cls(int(match[1]), int(match[2]), match[3].rstrip()) if match else None

    @property
    def loss(self) -> float | None:
        match = re.match(r"loss (-?\d+\.\d+)", self.metrics)
        return float(match[1]) if match else None

    @property
    def seconds_left(self) -> float | None:
        if match := _TIME_LEFT.search(self.metrics):
            days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
            return timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds).total_seconds()
        return None

    def __str__(self) -> str:
        return f"step {self.step}/{self.total_steps} | {self.metrics}"
