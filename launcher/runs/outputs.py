"""A job's output folder: the one list of its files, from the metrics and the state to the model."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from launcher.recipe.schema import Config
from launcher.recipe.schema.techniques.registry import job_kind_of
from launcher.support.files import damaged_file_error, read_dataclass, read_json, write_json
from launcher.support.folders import PRIVATE_DIR, SET_ASIDE, set_aside_path
from launcher.support.logs import warn_once

CHECKPOINT_PREFIX = "step-"  # A checkpoint's folder is named this, and then its step.


@dataclass(frozen=True)
class BestStep:
    """The step with the best value of a validation metric."""

    step: int
    metric: str
    value: float
    greater_is_better: bool


@dataclass(frozen=True)
class RunState:
    """The content of state.json: the job's progress, and what identifies its run."""

    state: Literal["running", "stopped", "failed", "finished"]
    total_steps: int | None = None
    identity: dict[str, Any] | None = None
    fresh_at: str | None = None
    checkpoints: str | None = None  # The folder or S3 prefix.
    dtype: str | None = None
    vllm: str | None = None  # Where vLLM generated at the latest start: none, colocate or server.
    predicted_peak_memory_gib: float | None = None
    measured_peak_memory_gib: float | None = None
    self_check: dict[str, Any] | None = None  # Its outcome at the latest start.
    inputs: dict[str, str] | None = None  # Fingerprints of the base model, the adapter and the data.
    earlier_checkpoints: str | None = None  # Where they were before the run was copied or moved.
    trainable_token_ids: list[int] | None = None  # The tokens whose embeddings are trained beside the adapters.
    initial_validation: dict[str, float | None] | None = None  # The validation metrics before step 1.
    best: BestStep | None = None  # So far, under keep_best or early stopping.
    last_step: int | None = None  # Set once training is complete. It is below `total_steps` after an early stop.
    model_step: int | None = None  # Set once training is complete: the step that model/ is written from.
    stop_reason: str | None = None  # Why training ended before `total_steps`.
    has_images: bool = False  # Whether its data has pictures, or its starting adapter was trained on some.
    rope_settings: dict[str, Any] | None = None  # The RoPE scaling of a run that starts from an adapter.

    @property
    def step_of_model(self) -> int | None:
        """The step that model/ holds. Earlier releases recorded no `model_step`, and always wrote the last."""
        return self.model_step or self.total_steps


def _metrics_row(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    if not isinstance(row, dict) or not isinstance(row.get("step"), int):
        return None
    has_numbers = isinstance(row.get("loss"), int | float | None) and isinstance(row.get("seconds", 0), int | float)
    return row if has_numbers else None


@dataclass(frozen=True)
class FolderEntry:
    """A class attribute whose value is the path of this file or subfolder, under the instance's `path`."""

    name: str

    def __get__(self, folder: Any, _: type) -> Path:
        return folder.path / self.name


@dataclass(frozen=True)
class OutputFolder:
    """The folder that a job writes to: `exp_manager.exp_dir`, or else the run folder."""

    path: Path

    metrics_file = FolderEntry("metrics.jsonl")
    state_file = FolderEntry("state.json")
    owner_file = FolderEntry(".owner.json")
    failure_file = FolderEntry("failure.json")
    checkpoints_dir = FolderEntry("checkpoints")
    model_dir = FolderEntry("model")
    merged_dir = FolderEntry("merged")
    completions_dir = FolderEntry("completions")
    starts_file = FolderEntry("starts.json")
    data_file = FolderEntry("data_summary.json")
    sample_file = FolderEntry("sample.json")
    eval_file = FolderEntry("eval.json")
    predictions_dir = FolderEntry("predictions")
    report_file = FolderEntry("report.html")
    tensorboard_dir = FolderEntry("tensorboard")
    job_lock_file = FolderEntry(f"{PRIVATE_DIR}/job.lock")
    entry_lock_file = FolderEntry(f"{PRIVATE_DIR}/entry.lock")
    previous_failure_file = FolderEntry(f"{PRIVATE_DIR}/previous-failure.json")

    @classmethod
    def of(cls, config: Config) -> "OutputFolder":
        recipe = config.recipes
        return cls(Path(recipe.exp_manager.exp_dir or Path(config.base_results_dir) / (recipe.run.name or "")))

    def metrics(self) -> list[dict[str, Any]]:
        if not self.metrics_file.exists():
            return []
        # The text after the last newline is a row that is still being written, or was cut off by a kill.
        rows = [_metrics_row(line) for line in self.metrics_file.read_bytes().split(b"\n")[:-1]]
        if None in rows:
            number = rows.index(None) + 1
            warn_once(f"{self.metrics_file}, line {number}: not a row of metrics. Such lines are left out.")
        return [row for row in rows if row is not None]

    def read_state(self) -> RunState | None:
        return read_dataclass(self.state_file, RunState)

    def write_state(self, run_state: RunState) -> None:
        write_json(self.state_file, asdict(run_state))

    def failure(self) -> dict[str, Any] | None:
        """Read the first real error of any rank: `error`, `message`, `phase`, `rank`, `step` and `traceback`."""
        failure = read_json(self.failure_file)
        if failure is not None and not {"error", "message", "phase"} <= failure.keys():
            raise damaged_file_error(self.failure_file, "it lacks error, message or phase")
        return failure

    def merged_step_dir(self, step: int) -> Path:
        """Return where `export --step` writes if merged/ is taken."""
        return self.path / f"merged-step-{step}"

    def export_dir(self, format: str, quantization: str | None, step: int | None) -> Path:
        """Return where `export` writes an adapter or a GGUF file."""
        parts = ["export", format, quantization, None if step is None else f"step-{step}"]
        return self.path / "-".join(filter(None, parts))

    def export_dirs(self) -> list[Path]:
        """List the folders besides merged/ that `export` has written here."""
        patterns = ("merged-step-*", "export-adapter", "export-adapter-step-*", "export-gguf", "export-gguf-*")
        return [path for pattern in patterns for path in self.path.glob(pattern)]

    def has_images(self) -> bool:
        """Tell whether the run, or the adapter that it continues, was trained on pictures. Its model takes them too."""
        run_state = self.read_state()
        return bool(run_state and run_state.has_images)

    def has_model(self) -> bool:
        return any(self.model_dir.glob("*.safetensors"))

    def checkpoints_location(self) -> str:
        """Return where the checkpoints are now. state.json has where they were written; the folder may have moved."""
        run_state = self.read_state()
        if not (run_state and run_state.checkpoints):
            return str(self.checkpoints_dir)
        moved_too = self.checkpoints_dir in self.results_of(run_state) and self.checkpoints_dir.is_dir()
        return str(self.checkpoints_dir) if moved_too else run_state.checkpoints

    def clear_failure(self) -> None:
        """Move an earlier start's failure.json away. Pods that are still ending read it there, in k8s_pod.py."""
        try:
            self.failure_file.replace(self.previous_failure_file)
        except OSError:
            self.failure_file.unlink(missing_ok=True)

    def records(self) -> list[Path]:
        """Return the files that any job writes about itself. The state and the owner are last: see `set_aside`."""
        written = [self.starts_file, self.data_file, self.report_file, self.failure_file]
        return [*written, self.state_file, self.owner_file]

    def results(self, technique: str | None, *, with_checkpoints: bool = True) -> list[Path]:
        """Return what a job of this technique may write beside the records. A script's files are the user's."""
        # A trainer that is not ours, or a technique in state.json that this version lacks, may write any of them.
        job_kind = job_kind_of(technique) or "train"
        if job_kind == "script":
            return []
        paths = [self.tensorboard_dir, self.predictions_dir, self.eval_file]
        if with_checkpoints:
            paths.append(self.checkpoints_dir)
        if job_kind == "train":
            paths += [self.model_dir, self.merged_dir, self.completions_dir, self.sample_file, self.metrics_file]
        return paths

    def results_of(self, run_state: RunState | None) -> list[Path]:
        """Return the results that belong to the job that wrote this state."""
        if run_state is None or run_state.identity is None:
            return []
        locations = filter(None, (run_state.checkpoints, run_state.earlier_checkpoints))
        saved_here = any(Path(location).name == self.checkpoints_dir.name for location in locations)
        return self.results(run_state.identity.get("recipes.technique.name", "sft"), with_checkpoints=saved_here)

    def fetched_files(self) -> list[Path]:
        """Return the files that `fetch` copies from a cluster to the run folder."""
        files = [self.metrics_file, self.state_file, self.failure_file, self.eval_file, self.report_file]
        return [*files, self.starts_file, self.data_file, self.sample_file]

    def fetched_folders(self) -> list[Path]:
        """Return the folders that `fetch` copies. Checkpoints stay where the job can continue from them."""
        return [self.model_dir, self.merged_dir, *self.log_folders()]

    def log_folders(self) -> list[Path]:
        """Return the fetched folders that hold no weights."""
        return [self.completions_dir, self.predictions_dir, self.tensorboard_dir]

    def entries(self) -> list[Path]:
        """Return all that belongs to the last job here, whether or not it has been written."""
        return [*self.export_dirs(), *self.results_of(self.read_state()), *self.records()]

    def set_aside(self) -> None:
        """Move an earlier job's outputs into a subfolder, leaving whatever else the user keeps here."""
        aside = set_aside_path(self.path / "outputs")
        aside.mkdir()
        # The state goes after the results: until then, an interrupted move is taken up again.
        for path in self.entries():
            with suppress(FileNotFoundError):
                path.rename(aside / path.name)

    def set_aside_earlier(self) -> list["OutputFolder"]:
        """List the folders that `set_aside` has made, the latest first."""
        return [OutputFolder(path) for path in sorted(self.path.glob(f"outputs{SET_ASIDE}*"), reverse=True)]


# The same lists as names, for a folder on another machine.
RELATIVE_OUTPUTS = OutputFolder(Path())
FETCHED = tuple(path.name for path in RELATIVE_OUTPUTS.fetched_files() + RELATIVE_OUTPUTS.fetched_folders())
