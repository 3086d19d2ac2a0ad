"""Reading a log file that a job may still be writing."""

import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from launcher.runs.folder import RunFolder

_POLL_SECONDS = 0.1


def log_file(folder: RunFolder) -> Path:
    return folder.logs_dir / "job.log"


class _Tail:
    def __init__(self, path: Path, offset: int) -> None:
        self.path, self.offset, self.pending = path, offset, b""

    def whole_lines(self) -> Iterator[str]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for piece in file:
                self.offset += len(piece)
                self.pending += piece
                if self.pending.endswith(b"\n"):
                    line, self.pending = self.pending[:-1], b""
                    yield line.decode(errors="replace")


def read_lines(offsets: Mapping[Path, int], *, while_true: Callable[[], bool] = lambda: False) -> Iterator[str]:
    """The lines of each file from its offset on, and those that arrive for as long as the condition holds."""
    tails = [_Tail(path, offset) for path, offset in offsets.items()]
    while True:
        more_may_come = while_true()  # Asked before reading, so that the last lines are never missed.
        for tail in tails:
            yield from tail.whole_lines()
        if not more_may_come:
            break
        time.sleep(_POLL_SECONDS)
    yield from (tail.pending.decode(errors="replace") for tail in tails if tail.pending)
