"""metrics.jsonl and the log's step lines."""

import json
import logging
import math
import statistics
from collections import deque
from pathlib import Path
from typing import Any

from launcher.runs.step_line import StepLine
from launcher.support.files import write_atomically

logger = logging.getLogger(__name__)
_STEPS_TO_AVERAGE = 50


class Metrics:
    """Kept by rank 0. Checkpoints carry the rows, so after a restart no step is missing or there twice."""

    def __init__(self, path: Path, earlier: str, total_steps: int) -> None:
        self._path, self._total_steps, self._lines = path, total_steps, [earlier]
        self._recent_seconds: deque[float] = deque(maxlen=_STEPS_TO_AVERAGE)
        write_atomically(path, earlier)

    @property
    def text(self) -> str:
        return "".join(self._lines)

    def add(self, row: dict[str, Any]) -> None:
        row = {name: value if math.isfinite(value) else None for name, value in row.items()}  # JSON has no NaN.
        self._lines.append(json.dumps(row) + "\n")
        with self._path.open("a") as file:
            file.write(self._lines[-1])
        self._recent_seconds.append(row["seconds"])
        seconds_left = statistics.fmean(self._recent_seconds) * (self._total_steps - row["step"])
        logger.info("%s", StepLine.of(row, self._total_steps, seconds_left))
