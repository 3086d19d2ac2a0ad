"""A run's checkpoints: one folder for each saved step."""

import logging
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from launcher.recipe.keys import differences
from launcher.runs.outputs import CHECKPOINT_PREFIX
from launcher.support.errors import Failure, Refusal
from launcher.support.store import Store, store_at
from launcher.training.checkpoints.storage import CheckpointReader, CheckpointWriter, Damaged, Tensors, checkpoint_files

logger = logging.getLogger(__name__)
WEIGHTS = "weights"
BEST_STEP = "best_step"  # In the manifest, under keep_best: the best step up to that checkpoint.
_TOKEN_IDS = "trainable_token_ids"  # In the manifest, if there are any.


def _folder(step: int) -> str:
    return f"{CHECKPOINT_PREFIX}{step}"


@dataclass(frozen=True)
class TrainedWeights:
    """The weights in one checkpoint."""

    reader: CheckpointReader

    @property
    def token_ids(self) -> list[int]:
        """The trainable tokens, in the order of their rows."""
        return list(self.reader.manifest.get(_TOKEN_IDS, ()))

    def __call__(self, names: Sequence[str]) -> Tensors:
        """Read unsharded weights by name, and leave out those that were not trained."""
        keys = {name: f"{WEIGHTS}/{name}" for name in names if f"{WEIGHTS}/{name}" in self.reader.shapes}
        state = {key: torch.empty(self.reader.shapes[key]) for key in keys.values()}
        self.reader.read_into(state)
        return {name: state[key] for name, key in keys.items()}

    @property
    def names(self) -> list[str]:
        return [key.removeprefix(f"{WEIGHTS}/") for key in self.reader.shapes if key.startswith(f"{WEIGHTS}/")]

    def has(self, name: str) -> bool:
        return f"{WEIGHTS}/{name}" in self.reader.shapes


class CheckpointDirectory:
    """Lists, opens, writes and prunes the checkpoints at one location.

    `identity` is that of the run. `earlier_location` is where the run saved before it was copied or moved.
    `token_ids` are the run's trainable tokens, which each checkpoint records.
    """

    def __init__(
        self,
        location: str,
        store: Store | None = None,
        *,
        identity: dict[str, Any] | None = None,
        earlier_location: str | None = None,
        token_ids: Sequence[int] = (),
    ) -> None:
        self.token_ids = token_ids
        self.location = location
        self._store = store or store_at(location)
        self._identity = identity
        self._earlier_location = earlier_location

    def earlier(self) -> "CheckpointDirectory | None":
        """Return the checkpoints at the earlier location. They may still be another run's, so they are only read."""
        return CheckpointDirectory(self._earlier_location, identity=self._identity) if self._earlier_location else None

    def location_of(self, step: int) -> str:
        return f"{self.location.rstrip('/')}/{_folder(step)}"

    def steps(self) -> list[int]:
        """Return the saved steps, latest first. Partial checkpoints are included."""
        matches = (re.fullmatch(rf"{CHECKPOINT_PREFIX}(\d+)", name) for name in self._store.folders())
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def open(self, step: int) -> CheckpointReader:
        """Open a checkpoint, and refuse one of another run. Those of the first release name no run, and pass."""
        reader = CheckpointReader(self._store, _folder(step))
        saved = reader.manifest.get("identity")
        if saved is not None and self._identity is not None and (changes := differences(saved, self._identity)):
            raise Refusal(
                f"{self.location}/{_folder(step)} is a checkpoint of another run, which differs in "
                f"{', '.join(changes)}. Move it away, or add fresh=true to start again."
            )
        return reader

    def weight_reader(self, reader: CheckpointReader) -> TrainedWeights:
        return TrainedWeights(reader)

    def saved_token_ids(self) -> list[int] | None:
        """Return the trainable tokens of the latest checkpoint, here or at the earlier location, if any."""
        for step in self.steps():
            with suppress(Damaged, Refusal):  # Loading reports those.
                return TrainedWeights(self.open(step)).token_ids
        with suppress(Failure, Refusal, OSError):
            if earlier := self.earlier():
                return earlier.saved_token_ids()
        return None

    def write(
        self,
        state: Tensors,
        manifest: dict[str, Any],
        metrics: str,
        rank: int,
        group: Any,
        technique: bytes | None = None,
    ) -> None:
        """Write the checkpoint of `manifest["step"]`, together with the other ranks of `group`."""
        if self._identity is not None:
            manifest = manifest | {"identity": self._identity}
        if self.token_ids:
            manifest = manifest | {_TOKEN_IDS: list(self.token_ids)}
        writer = CheckpointWriter(self._store, _folder(manifest["step"]), rank, group)
        writer.write(state, manifest, metrics, technique)

    def delete(self, step: int) -> None:
        """Delete a checkpoint's own files, and leave any others in its folder."""
        if names := checkpoint_files(self._store.files(_folder(step))):
            self._store.delete_files(_folder(step), names)

    @contextmanager
    def ignoring_delete_errors(self) -> Iterator[None]:
        """Turn an error in deleting checkpoints into a warning: training does not depend on it."""
        try:
            yield
        except Exception as error:  # Of the file system or of boto3.
            logger.warning("Cannot delete old checkpoints in %s, so they stay: %s", self.location, error)

    def prune(self, latest: int, keep: int, damaged: Collection[int] = ()) -> None:
        """Delete all but the last `keep` valid checkpoints up to `latest`. Later valid ones and other runs' stay.

        So does the best step of each that is kept, because a restart may fall back to any of them.
        """
        steps: list[int] = []
        best_steps = set()
        with self.ignoring_delete_errors():
            steps = self.steps()
        for step in steps:
            with self.ignoring_delete_errors(), suppress(Refusal):
                manifest = self._manifest_if_complete(step)
                if manifest is None or step in damaged:
                    self.delete(step)
                elif step <= latest:
                    keep -= 1
                    if keep >= 0:
                        best_steps.add(manifest.get(BEST_STEP))
                    elif step not in best_steps:
                        self.delete(step)

    def _manifest_if_complete(self, step: int) -> dict[str, Any] | None:
        try:
            return self.open(step).manifest
        except Damaged:
            return None
