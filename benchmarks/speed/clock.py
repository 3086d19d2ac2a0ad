"""Times the steps of any transformers trainer. It needs nothing of Hyperlaunch, so it serves other environments."""

import json
import resource
import time
from typing import Any

import torch
from transformers import TrainerCallback


def peak_memory_gib() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


class Clock(TrainerCallback):
    """Prints the steps as one line of JSON at the end."""

    def __init__(self) -> None:
        self._rows: list[dict[str, float]] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self._rows.append({"seconds": time.perf_counter() - self._started, "peak_memory_gib": peak_memory_gib()})

    def on_train_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        figures = ({name: logged[name] for name in ("loss", "grad_norm")} for logged in state.log_history)
        print("\nSTEPS " + json.dumps([row | more for row, more in zip(self._rows, figures, strict=False)]))
