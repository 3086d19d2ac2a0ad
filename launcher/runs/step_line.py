"""The log line for one step. Jobs write it; a terminal that follows any backend's log turns it into a bar."""

import re
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

_LINE = re.compile(r"\bstep (\d+)/(\d+) \| (loss .*)")
_ALSO_SHOWN = ("reward", "accuracy", "val_loss", "val_reward", "val_accuracy")


@dataclass(frozen=True)
class StepLine:
    step: int
    total_steps: int
    figures: str

    @classmethod
    def of(cls, row: dict[str, Any], total_steps: int, seconds_left: float) -> "StepLine":
        figures = ["loss not finite" if row["loss"] is None else f"loss {row['loss']:.4f}"]
        figures += [f"{name} {row[name]:.4f}" for name in _ALSO_SHOWN if row.get(name) is not None]
        figures += [f"{row['tokens'] / row['seconds']:,.0f} tokens/s", f"{timedelta(seconds=round(seconds_left))} left"]
        return cls(row["step"], total_steps, " | ".join(figures))

    @classmethod
    def parse(cls, line: str) -> "StepLine | None":
        match = _LINE.search(line)
        return cls(int(match[1]), int(match[2]), match[3].rstrip()) if match else None

    def __str__(self) -> str:
        return f"step {self.step}/{self.total_steps} | {self.figures}"
