"""The trainer: the one training loop, which every technique and every strategy runs."""

import logging
import math
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from launcher.planning.execution_plan import ExecutionPlan
from launcher.recipe.schema.best_step import VAL_PREFIX
from launcher.recipe.schema.recipe import recovers_in_memory
from launcher.support.errors import Failure
from launcher.training.checkpoints.manager import CheckpointManager
from launcher.training.checkpoints.pinned import release_pinned_memory
from launcher.training.context import TrainingContext
from launcher.training.early_stopping import EarlyStopping
from launcher.training.failures import Halt, Interrupted
from launcher.training.metrics import MetricsLog, finite_or_none
from launcher.training.model.fp8 import convert_to_fp8, require_fp8
from launcher.training.model.nf4 import verify_gathered_weights
from launcher.training.model.source import ModelSource
from launcher.training.model_runner import ModelRunner
from launcher.training.optimizer import build_optimizer
from launcher.training.self_check.check import SelfCheck
from launcher.training.techniques.base import Metrics, technique_class

logger = logging.getLogger(__name__)
_MAX_EXAMPLES_NAMED = 16


class Callback:
    """The base class of the trainer's hooks. They are listed in the order in which they first run."""

    def on_init_end(self, trainer: "Trainer") -> None:
        """Run once the model is built. It still has its starting weights."""

    def on_train_begin(self, trainer: "Trainer") -> None:
        """Run at each call of `train`: after a checkpoint is loaded, and again after each recovery from a fault."""

    def select_examples(self, indices: list[int]) -> list[int]:
        """Return the examples of a step that this job trains on."""
        return indices

    def on_step_end(self, trainer: "Trainer") -> None:
        """Run after a step has updated the weights, and before its validation. Its metrics are in `pending_metrics`."""

    def on_validation(self, trainer: "Trainer", metrics: Metrics) -> None:
        """Run after each validation, that of step 0 included. It may add to `metrics`."""

    def before_log(self, trainer: "Trainer", row: dict[str, Any]) -> None:
        """Run after a step and its validation. It may add to `row`."""

    def on_log(self, row: dict[str, Any]) -> None:
        """Run with each row that is added to metrics.jsonl. A value that is not finite is None."""

    def on_save(self, trainer: "Trainer") -> None:
        """Run once the step's checkpoint is being written. `checkpoint_manager.wait` returns when it is complete."""

    def close(self) -> None:
        """Run when the job ends, for whatever reason."""


class Trainer:
    """Holds a worker's model, optimizer and technique. All ranks build it, call `prepare`, and then call `train`.

    The mesh must have its groups already. The only collective allowed in `__init__` is `Mesh.all_gather`. A
    replacement for a dead worker builds its trainer alone, and replays the results of those calls.
    """

    def __init__(self, context: TrainingContext, plan: ExecutionPlan, callbacks: Sequence[Callback] = ()) -> None:
        self.context = context
        self._callbacks = callbacks
        self._mesh = context.mesh
        self._recipe = recipe = context.config.recipes
        self._total_steps = context.schedule.total_steps

        context.phase.name = "loading the model"
        technique = technique_class(recipe.technique.name)
        technique.check_installed(recipe)
        if recipe.training.fp8:
            require_fp8(self._mesh.device)
        source = ModelSource(context.config, with_images=context.data.has_images)
        if not context.data.has_images:
            recipe.tuning.require_no_vision(recipe.model)
        self.runner = ModelRunner(context, plan, source, context.checkpoints.token_ids)
        if recipe.training.fp8:
            convert_to_fp8(self.runner.model.network)
        if recipe.model.adapter:
            logger.info("Starting from the adapter in %s", recipe.model.adapter)
        self.optimizer = build_optimizer(self.runner.model.trainable_parameters(), recipe.training, self._mesh)
        self.checkpoint_manager = CheckpointManager(
            context.checkpoints, self.optimizer, self._mesh, recipe.exp_manager, context.extended
        )
        context.phase.name = f"setting up {recipe.technique.name}"
        self.technique = technique(context, self.runner)

        self.step = 0  # The last step that has updated the weights.
        self.pending_metrics: dict[str, Any] | None = None  # That step's metrics, until they are logged.
        self.metrics = MetricsLog(context.outputs.metrics_file if self._mesh.rank == 0 else None, self._total_steps)
        self.self_check: dict[str, Any] | None = None  # Its outcome, as state.json has it.
        self.initial_validation: dict[str, float | None] | None = None  # The validation metrics of step 0.
        self.early_stopping = EarlyStopping(recipe)
        self.stop_reason: str | None = None  # Why training is complete before the schedule's last step.
        self._skipped_in_a_row = 0
        self._has_probed_memory = False
        self._precompute_seconds = 0.0
        for callback in callbacks:
            callback.on_init_end(self)

    def state_dict(self) -> dict[str, Any]:
        """Return all of the training state except the weights and the optimizer's moments.

        A replacement worker is given all of it. A checkpoint stores what `CheckpointManager` lists.
        The position in the data and in the learning rate schedule follows from the step.
        """
        return {
            "step": self.step,
            "updates": self.optimizer.updates,  # A step has none if it is skipped, and in RL may have several.
            "metrics": self.metrics.text,
            "pending_metrics": self.pending_metrics,
            "initial_validation": self.initial_validation,
            "early_stopping": self.early_stopping.state_dict(),
            "stop_reason": self.stop_reason,
            "skipped_in_a_row": self._skipped_in_a_row,
            "has_probed_memory": self._has_probed_memory,
            "self_check": self.self_check,
            "runner": self.runner.state_dict(),
            "technique": self.technique.state_dict(),
            "technique_checkpoint": self.technique.checkpoint_state(self.step),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.optimizer.set_updates(state["updates"])
        self.metrics.replace(state["metrics"])
        self.pending_metrics = state["pending_metrics"]
        self.initial_validation = state["initial_validation"]
        self.early_stopping.load_state_dict(state["early_stopping"])
        self.stop_reason = state["stop_reason"]
        self._skipped_in_a_row = state["skipped_in_a_row"]
        self._has_probed_memory = state["has_probed_memory"]
        self._apply_self_check(state["self_check"])
        self.runner.load_state_dict(state["runner"])
        self.technique.load_state_dict(state["technique"])
        self.technique.load_checkpoint_state(self.step, state["technique_checkpoint"])

    def prepare(self) -> None:
        """Check the model, let the technique precompute, and load the latest checkpoint. Raises Interrupted."""
        phase = self.context.phase
        phase.name = "checking the model"
        verify_gathered_weights(self.runner.model.network, self._mesh)
        self._run_self_check()
        phase.name = f"setting up {self._recipe.technique.name}"
        started = time.perf_counter()
        self.technique.precompute()
        self._precompute_seconds = time.perf_counter() - started
        phase.name = "loading a checkpoint"
        saved = self.checkpoint_manager.load()
        self.load_state_dict(self.state_dict() | saved)
        if extended := self.checkpoint_manager.loaded_extended_run:
            stopped_early = self.stop_reason is not None
            if not self.early_stopping.begin_extension(extended, self.metrics.last_row(), stopped_early=stopped_early):
                self.initial_validation = None
            self.stop_reason = None
        if self.pending_metrics:
            self.checkpoint_manager.mark_unsaved()
        self._require_best_checkpoint()

    def _require_best_checkpoint(self) -> None:
        """Copy the best step's checkpoint here if the run was moved or extends another, or forget it if it is lost."""
        best_step = self.early_stopping.step_to_keep
        if best_step is None or self.checkpoint_manager.is_intact(best_step):
            return
        self._save_checkpoint(wait=True)  # First, so that a restart does not go back to the best step.
        if best_step != self.step and not self.checkpoint_manager.copy_here(best_step):
            logger.warning("The checkpoint of the best step, %d, is lost. The best is chosen anew.", best_step)
            self.early_stopping.best = None
            self.checkpoint_manager.mark_unsaved()

    @property
    def model_step(self) -> int:
        """The step that the model is written from."""
        return self.early_stopping.step_to_keep or self.step

    @property
    def is_complete(self) -> bool:
        return self.pending_metrics is None and (self.step == self._total_steps or self.stop_reason is not None)

    def stop_early(self, reason: str) -> None:
        """Make the current step the last one. All ranks call it together."""
        if self.step < self._total_steps and self.stop_reason is None:
            self.stop_reason = reason
            self.checkpoint_manager.mark_unsaved()

    def _run_self_check(self) -> None:
        enabled = self._recipe.training.self_check
        if enabled == "auto":
            enabled = self._mesh.device.type == "cuda"
        if not enabled:
            return
        result = SelfCheck(self.runner, self.context.data.train).run()
        self._apply_self_check(result.to_json())
        if not result.finite:
            raise Failure(
                f"The loss or gradient of {self._recipe.model.name_or_path} is not finite before any step, with plain "
                "transformers too. Check that its weights are intact, or try recipes.model.dtype=float32."
            )

    def _apply_self_check(self, outcome: dict[str, Any] | None) -> None:
        """Keep the self-check's outcome, and turn off the optimizations that it found at fault."""
        self.self_check = outcome
        if outcome:
            self.runner.model.disable(outcome["disabled"])

    def train(self) -> bool:
        """Train until the last step, an early stop or a stop signal, and save. Returns False after a stop signal."""
        for callback in self._callbacks:
            callback.on_train_begin(self)
        try:
            with suppress(Interrupted):
                self._train_loop()
        except Halt:
            failed_phase = self.context.phase.name
            self._save_checkpoint(wait=True)
            self.context.phase.name = failed_phase
            raise
        self._save_checkpoint(wait=True)
        return self.is_complete

    def _train_loop(self) -> None:
        if self.pending_metrics:
            self._finish_step(started=time.perf_counter() - self.pending_metrics["seconds"])
        if self.is_complete:
            return
        if self.step == self.early_stopping.step_to_keep:  # A fault may have come before it was saved.
            self._save_checkpoint(wait=True)
        # The time of precomputing and of the memory probe counts in the first step.
        started = time.perf_counter() - self._precompute_seconds
        self._precompute_seconds = 0.0
        if not self._has_probed_memory:
            self.context.phase.name = "probing memory"
            self.technique.probe_memory()
            self._has_probed_memory = True
        stop = self._mesh.any(self.context.stop_requested())
        if not stop:
            started += self._validate_at_start()
        while not stop and not self.is_complete:
            self.train_step(started)
            flags = self._mesh.all_gather(self.context.stop_requested(), self.checkpoint_manager.is_due(self.step))
            stop, save = flags.any(dim=0).tolist()
            started = time.perf_counter()
            if self.step == self.early_stopping.step_to_keep:
                # Checkpointless recovery never goes back, so these weights must be on disk before they change.
                self._save_checkpoint(wait=recovers_in_memory(self._recipe))
            elif save:
                self._save_checkpoint(wait=False)

    def _validate_at_start(self) -> float:
        """Validate the starting model, if that is still to do. Returns the seconds that it took."""
        is_wanted = self._recipe.training.val_at_start and self.context.data.val is not None
        if not is_wanted or self.step > 0 or self.initial_validation is not None:
            return 0.0
        started = time.perf_counter()
        metrics = self._validate()
        if not self._recipe.training.callbacks:  # A callback may add the metric only at the end of a step.
            self.early_stopping.require_metric(metrics)
        self.initial_validation = finite_or_none(metrics)
        logger.info("Before step 1: %s", " | ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
        return time.perf_counter() - started

    def _validate(self) -> Metrics:
        assert self.context.data.val is not None
        self.context.phase.name = "validating"
        self.context.phase.step = self.step
        metrics = {VAL_PREFIX + name: value for name, value in self.technique.validate(self.context.data.val).items()}
        for callback in self._callbacks:
            callback.on_validation(self, metrics)
        return metrics

    def _examples_of(self, step: int) -> list[int]:
        indices = self.context.schedule.examples(step)
        for callback in self._callbacks:
            indices = callback.select_examples(indices)
        return indices

    def train_step(self, started: float) -> None:
        """Take the next step. `started` is the `perf_counter` time from which its duration counts."""
        step = self.step + 1
        self.context.phase.name = "training"
        self.context.phase.step = step
        learning_rate = self.context.schedule.learning_rate(step)
        torch.manual_seed(zlib.crc32(f"{self._recipe.run.seed} {step} {self._mesh.rank}".encode()))  # For dropout.
        row: dict[str, Any] = {"step": step, "loss": math.nan, "learning_rate": learning_rate}
        finite = False
        for metrics in self.technique.forward_backward(step, self._examples_of(step)):
            grad_norm = self.optimizer.reduce_gradients(already_summed=self.runner.reducer.has_summed)
            self.runner.reducer.reset()
            row |= {"grad_norm": grad_norm, **metrics, "world_size": self._mesh.world_size}
            finite = math.isfinite(row["loss"]) and math.isfinite(grad_norm)
            if finite:
                self.optimizer.step(learning_rate, grad_norm)
            self.optimizer.zero_grad()
            if not finite:
                break
        row["seconds"] = time.perf_counter() - started
        if not finite:
            row["skipped"] = True
        self.step = step
        self.pending_metrics = row
        self._finish_step(started)

    def _finish_step(self, started: float) -> None:
        """Validate if it is due, and log the step.

        If validation is cut short, the step is logged without it. But where validation can decide the run's result,
        the step stays pending, and the next start finishes it.
        """
        for callback in self._callbacks:
            callback.on_step_end(self)
        assert self.pending_metrics
        row = dict(self.pending_metrics)  # A fault may make this method run again.
        has_val_data = self.context.data.val is not None
        validates = has_val_data and self.context.schedule.validates(self.step)
        interruption = None
        try:
            if validates:
                row |= self._validate()
        except (Interrupted, Halt) as error:
            if self._recipe.chooses_best_step or self._recipe.training.callbacks:
                raise
            interruption = error
        row["seconds"] = time.perf_counter() - started
        for callback in self._callbacks:
            callback.before_log(self, row)
        if has_val_data and self.stop_reason and not validates:  # A callback has made this step the last.
            validates = True
            row |= self._validate()
        if validates:
            self.early_stopping.require_metric(row)
        self.log_pending_metrics(row)
        if validates:
            self.early_stopping.update(row)
            if reason := self.early_stopping.stop_reason:
                self.stop_early(reason)
        if row.get("skipped"):
            self._handle_skipped_step()
        else:
            self._skipped_in_a_row = 0
        if interruption:
            raise interruption

    def log_pending_metrics(self, completed_row: dict[str, Any] | None = None) -> None:
        row = completed_row or self.pending_metrics
        assert row
        row["peak_memory_gib"] = self._mesh.peak_memory_gib()
        self.metrics.add(row)
        self.pending_metrics = None
        for callback in self._callbacks:
            callback.on_log(finite_or_none(row))

    def _handle_skipped_step(self) -> None:
        """Warn of a step whose loss or gradient was not finite, and fail after too many in a row."""
        self._skipped_in_a_row += 1
        indices = self._examples_of(self.step)
        named = ", ".join(self.context.data.train[index].origin for index in indices[:_MAX_EXAMPLES_NAMED])
        if len(indices) > _MAX_EXAMPLES_NAMED:
            named += f" and {len(indices) - _MAX_EXAMPLES_NAMED} more"
        logger.warning("Step %d is skipped: its loss or gradient is not finite. Its examples: %s.", self.step, named)
        never_updated = self.is_complete and not self.optimizer.updates
        if self._skipped_in_a_row >= self._recipe.training.max_skipped_steps or never_updated:
            self.checkpoint_manager.wait()
            raise Failure(
                f"{self._skipped_in_a_row} steps in a row had no finite loss or gradient, the last with {named}. "
                "Check those examples, or lower recipes.training.learning_rate. Earlier checkpoints are kept."
            )

    def _save_checkpoint(self, *, wait: bool) -> None:
        self.context.phase.name = "saving a checkpoint"
        self.optimizer.zero_grad()
        best_step = self.early_stopping.step_to_keep
        # While steps are being skipped the weights are suspect, and saving would push out the last good checkpoint.
        is_wanted = self.is_complete or self.step == best_step or not self._skipped_in_a_row
        if is_wanted and self.checkpoint_manager.save(self.state_dict(), best_step=best_step):
            for callback in self._callbacks:
                callback.on_save(self)
        if wait:
            self.checkpoint_manager.wait()

    def close(self) -> None:
        self.technique.close()
        self.runner.activation_offload.release()
        release_pinned_memory()
