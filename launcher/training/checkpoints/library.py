"""A run's checkpoints: one folder for each saved step."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from launcher.training.checkpoints.storage import Damaged, Reader, Writer
from launcher.training.checkpoints.stores import Store, store_at

WEIGHTS = "weights"
# It means `no_dist`, which we ask for.
warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)", UserWarning)


def _folder(step: int) -> str:
    return f"step-{step}"


@contextmanager
def _real_error() -> Iterator[None]:
    """DCP wraps every rank's error in one that is not even an Exception."""
    try:
        yield
    except CheckpointException as wrapper:
        raise next(iter(wrapper.failures.values()))[0] from None


class Checkpoints:
    def __init__(self, location: str, store: Store | None = None) -> None:
        self.location, self._store = location, store or store_at(location)

    def steps(self) -> list[int]:
        """Latest first, complete or not."""
        matches = (re.fullmatch(r"step-(\d+)", name) for name in self._store.folders())
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def open(self, step: int) -> Reader:
        return Reader(self._store, _folder(step))

    def read_into(self, reader: Reader, state: dict[str, torch.Tensor]) -> None:
        with _real_error():
            dcp.load(state, storage_reader=reader, no_dist=True)

    def weights_of(self, reader: Reader) -> Callable[[Any], dict[str, torch.Tensor]]:
        """A function that reads whole weights by name, leaving out those that were not trained."""

        def read(names: Any) -> dict[str, torch.Tensor]:
            keys = {name: f"{WEIGHTS}/{name}" for name in names if f"{WEIGHTS}/{name}" in reader.shapes}
            state = {key: torch.empty(reader.shapes[key]) for key in keys.values()}
            self.read_into(reader, state)
            return {name: state[key] for name, key in keys.items()}

        return read

    def write(self, state: dict[str, torch.Tensor], facts: dict[str, Any], metrics: str, rank: int, group: Any) -> None:
        writer = Writer(self._store, _folder(facts["step"]), rank, facts, metrics)
        with _real_error():
            dcp.save(state, storage_writer=writer, process_group=group, no_dist=group is None)

    def delete(self, step: int) -> None:
        self._store.delete(_folder(step))

    def prune(self, latest: int, keep: int) -> None:
        """Keep the last complete ones up to `latest`. Any later one was passed over as damaged."""
        for step in self.steps():
            if keep and step <= latest and self._is_complete(step):
                keep -= 1
            else:
                self.delete(step)

    def _is_complete(self, step: int) -> bool:
        try:
            self.open(step)
        except Damaged:
            return False
        return True
