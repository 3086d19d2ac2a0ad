"""Reading a log file that a job may still be writing."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

_POLL_SECONDS = 0.1


def read_lines(path: Path, *, offset: int = 0, while_true: Callable[[], bool] = lambda: False) -> Iterator[str]:
    pending = b""
    while True:
        more_may_come = while_true()  # Asked before reading, so that the last lines are never missed.
        if path.exists():
            with path.open("rb") as file:
                file.seek(offset)
                for piece in file:
                    offset += len(piece)
                    pending += piece
                    if pending.endswith(b"\n"):
                        yield pending[:-1].decode(errors="replace")
                        pending = b""
        if not more_may_come:
            break
        time.sleep(_POLL_SECONDS)
    if pending:
        yield pending.decode(errors="replace")
