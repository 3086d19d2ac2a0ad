"""One worker's part in a training job: open the output folder, plan, train, evaluate, and write the model."""

import logging
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch

from launcher.data.examples import DataProfile, image_table
from launcher.data.model.adapter import was_trained_on_images
from launcher.data.prepare import PreparedData, prepare
from launcher.planning.context_parallel import require_usable_degree
from launcher.planning.execution_plan import ExecutionPlan
from launcher.recipe.extension import require_more_steps
from launcher.recipe.schema import Config
from launcher.recipe.schema.recipe import ResolvedEvaluation
from launcher.runs.outputs import RunState
from launcher.runs.ownership import has_content
from launcher.support.errors import EXIT_STOPPED, Failure
from launcher.training.checkpoints.directory import CheckpointDirectory
from launcher.training.checkpoints.extended_run import ExtendedRun
from launcher.training.checkpoints.storage import Damaged
from launcher.training.context import JobContext, TrainingContext
from launcher.training.distributed.mesh import Mesh
from launcher.training.distributed.parallel_dims import RankInfo
from launcher.training.failures import Interrupted, Phase
from launcher.training.model.source import ModelSource
from launcher.training.model.untrained_tokens import choose_trainable_tokens
from launcher.training.model_runner import release_cached_memory
from launcher.training.outputs.claim import claim_outputs
from launcher.training.outputs.export import write_results
from launcher.training.outputs.inputs import require_same_base
from launcher.training.outputs.sample import show_before_and_after
from launcher.training.progress import ProgressCallback, log_end_of_training, warn_of_too_few_validations
from launcher.training.schedule import Schedule
from launcher.training.trackers.callback import TrackerCallback
from launcher.training.trainer import Callback, Trainer
from launcher.training.user_callbacks import UserCallback

logger = logging.getLogger(__name__)


def _checkpoints_of(run_state: RunState) -> CheckpointDirectory:
    assert run_state.checkpoints
    return CheckpointDirectory(
        run_state.checkpoints,
        identity=run_state.identity,
        earlier_location=run_state.earlier_checkpoints,
        token_ids=run_state.trainable_token_ids or (),
    )


class TrainingJob:
    """Everything that a worker does around its `Trainer`. Rank 0 keeps the run's state in state.json."""

    _needs_checkpoint_to_resume = True

    def __init__(self, config: Config, rank_info: RankInfo, phase: Phase, stop_requested: Callable[[], bool]) -> None:
        self._config = config
        self._phase = phase
        self._is_rank_zero = rank_info.rank == 0
        self._evaluates = bool(ResolvedEvaluation(config.recipes))
        self._self_check: dict[str, Any] | None = None
        self._callbacks: list[Callback] = [TrackerCallback()] if self._is_rank_zero else []
        self._training_progress = ProgressCallback()
        self._callbacks += [self._training_progress, *map(UserCallback, config.recipes.training.callbacks)]
        phase.name = "joining the other processes"
        self._mesh = self._create_mesh(rank_info, timedelta(minutes=config.recipes.trainer.timeout_minutes))
        self._context = JobContext(config, self._mesh, phase, stop_requested)
        self._outputs = self._context.outputs

    def _create_mesh(self, rank_info: RankInfo, timeout: timedelta) -> Mesh:
        return Mesh(rank_info, timeout)

    def run(self) -> int:
        """Run the job, and return its exit status."""
        try:
            run_state = self._run_on_all_ranks()
            if run_state.state == "stopped":
                logger.info("The job has received a stop signal.")
                return EXIT_STOPPED
            if run_state.state == "finished" and self._is_rank_zero and not self._outputs.has_model():
                self._rewrite_model(run_state)
            elif run_state.state == "finished":
                logger.info("This run is finished already: %s", self._outputs.model_dir)
            elif self._is_rank_zero:
                self._finish(run_state)
            return 0
        finally:
            for callback in self._callbacks:
                callback.close()

    def _run_on_all_ranks(self) -> RunState:
        """Do the work that needs collectives. The state is still `running` if only the model is left to write."""
        mesh = self._mesh
        self._phase.name = "opening the output folder"
        run_state = mesh.broadcast_object(self._starting_state if self._is_rank_zero else None)
        assert run_state and run_state.checkpoints
        if run_state.state == "finished":
            mesh.close()
            return run_state
        checkpoints = _checkpoints_of(run_state)
        schedule = Schedule(self._config.recipes, len(self._data.train), image_table(self._data.train))
        extended = ExtendedRun.of(self._config.recipes.run.extends, run_state)
        if extended:
            require_more_steps(extended.step, schedule.total_steps)
        context = TrainingContext(
            **vars(self._context), data=self._data, schedule=schedule, checkpoints=checkpoints, extended=extended
        )
        warn_of_too_few_validations(context)
        plan = self._choose_plan()
        if run_state.vllm not in (None, plan.vllm):
            logger.warning("This run had vllm=%s at its last start, and has vllm=%s now.", run_state.vllm, plan.vllm)
        planned = {"dtype": plan.dtype, "vllm": plan.vllm, "predicted_peak_memory_gib": plan.predicted_peak_memory_gib}
        if self._config.recipes.model.adapter:  # It may be gone when a checkpoint is exported.
            rope_settings = ModelSource(self._config).rope_settings or run_state.rope_settings
            run_state = replace(run_state, rope_settings=rope_settings)
        has_images = self._data.has_images or was_trained_on_images(self._config.recipes.model.adapter)
        run_state = self._update_state(run_state, total_steps=schedule.total_steps, has_images=has_images, **planned)
        mesh.create_groups(plan.shard_size, plan.cpu_offload, plan.context_parallel)
        complete = self._train(context, plan)
        peak_gib = mesh.peak_memory_gib()
        if complete and self._evaluates:
            complete = self._evaluate(context, plan)
        state = "running" if complete else "stopped"
        run_state = self._update_state(run_state, state=state, measured_peak_memory_gib=peak_gib)
        mesh.close()  # Writing the model can take longer than any collective would wait.
        return run_state

    @cached_property
    def _claimed_state(self) -> RunState:
        return claim_outputs(self._config, self._outputs)

    @cached_property
    def _starting_state(self) -> RunState:
        """The claimed state with the trainable tokens. A run keeps those that it began with, under any release."""
        run_state = self._claimed_state
        if run_state.state == "finished" or not self._config.recipes.tuning.uses_adapters:
            return run_state
        token_ids = _checkpoints_of(run_state).saved_token_ids()
        if token_ids is None and not self._needs_checkpoint_to_resume and self._outputs.metrics():
            token_ids = run_state.trainable_token_ids or []
        if token_ids is None and (extended := ExtendedRun.of(self._config.recipes.run.extends, run_state)):
            token_ids = extended.token_ids()
        if token_ids is None:
            data = self._data.train
            self._phase.name = "loading the model"
            token_ids = choose_trainable_tokens(self._config, data)
        return replace(run_state, trainable_token_ids=token_ids)

    @cached_property
    def _data(self) -> PreparedData:
        self._phase.name = "reading the data"
        return prepare(self._config)

    def _update_state(self, run_state: RunState, **changes: Any) -> RunState:
        """Return the state with these changes and what the trainer has recorded. Rank 0 writes it to state.json."""
        changes |= self._training_progress.fields
        if self._self_check is not None:
            changes["self_check"] = self._self_check
        run_state = replace(run_state, **changes)
        if self._is_rank_zero:
            self._outputs.write_state(run_state)
        return run_state

    def _choose_plan(self) -> ExecutionPlan:
        val_has_images = self._data.val is not None and bool(len(image_table(self._data.val)))
        plan = self._context.choose_plan(replace(DataProfile.of(self._data.train), val_has_images=val_has_images))
        require_usable_degree(self._config, self._mesh.world_size, plan.context_parallel)
        hardware = f"{plan.strategy} on {self._mesh.world_size} x {self._context.device_name} in {plan.dtype}"
        tokens = f"{plan.micro_batch_tokens:,} tokens per micro-batch"
        if plan.context_parallel > 1:
            tokens += f", context parallelism over {plan.context_parallel} ranks"
        checkpointing = "on" if plan.activation_checkpointing else "off"
        options = {"tiled MLP": plan.tiled_mlp, "activation offload": plan.activation_offload}
        options["CPU offload"] = plan.cpu_offload
        in_use = "".join(f", {name}" for name, is_on in options.items() if is_on)
        logger.info("%s: %s, activation checkpointing %s%s", hardware, tokens, checkpointing, in_use)
        return plan

    def _train(self, context: TrainingContext, plan: ExecutionPlan) -> bool:
        """Train, and return whether training is complete."""
        with closing(Trainer(context, plan, self._callbacks)) as trainer, suppress(Interrupted):
            self._prepare(trainer)
            return self._run_trainer(trainer)
        return False

    def _run_trainer(self, trainer: Trainer) -> bool:
        complete = trainer.train()
        self._training_progress.record(trainer)
        if complete:
            log_end_of_training(trainer)
        return complete

    def _prepare(self, trainer: Trainer) -> None:
        """Prepare the trainer, and record its self-check in state.json even if that fails."""
        earlier_rows = self._outputs.metrics() if self._is_rank_zero else []
        try:
            trainer.prepare()
        finally:
            self._self_check = trainer.self_check
            if self._is_rank_zero and (run_state := self._outputs.read_state()):
                self._outputs.write_state(replace(run_state, self_check=self._self_check))
        if earlier_rows and trainer.step == 0 and self._needs_checkpoint_to_resume:
            logger.warning(
                "This run had reached step %d, but there is no valid checkpoint in %s. It starts again from step 1.",
                earlier_rows[-1]["step"],
                trainer.context.checkpoints.location,
            )

    def _evaluate(self, context: TrainingContext, plan: ExecutionPlan) -> bool:
        """Write the model and evaluate it. Returns False if a stop signal came first."""
        from launcher.training.evaluation.job import evaluate_after_training

        return evaluate_after_training(context, plan, self._training_progress.fields["model_step"])

    def _write_model(self, run_state: RunState, location: str | None) -> None:
        step = run_state.step_of_model
        assert location and step and run_state.dtype
        checkpoints = CheckpointDirectory(location, identity=run_state.identity)
        write_results(self._config, self._outputs, checkpoints, step, getattr(torch, run_state.dtype))

    def _rewrite_model(self, run_state: RunState) -> None:
        """Write a finished run's model again, from the same checkpoint."""
        self._phase.name = "writing the model"
        location = self._outputs.checkpoints_location()
        logger.info("%s is gone. Writing it again from its checkpoint.", self._outputs.model_dir)
        require_same_base(self._config, self._outputs, with_tokenizer=True)
        try:
            self._write_model(run_state, location)
        except Damaged as damage:
            raise Failure(
                f"The checkpoint of step {run_state.step_of_model} in {location} cannot be read: {damage}. "
                "Restore it or the model, or train again with fresh=true."
            ) from damage

    def _finish(self, run_state: RunState) -> None:
        """Write the model, mark the run as finished, and show a sample. Only rank 0 calls it."""
        recipe = self._config.recipes
        self._phase.name = "writing the model"
        release_cached_memory()
        if not self._evaluates:
            self._write_model(run_state, run_state.checkpoints)
        self._update_state(run_state, state="finished")
        merges = recipe.exp_manager.merge and recipe.tuning.uses_adapters
        if not merges and has_content(self._outputs.merged_dir):
            logger.warning(
                "%s holds the export of an earlier step. `hyperlaunch export` replaces it.", self._outputs.merged_dir
            )
        if recipe.exp_manager.show_sample:
            show_before_and_after(self._config, self._outputs, (self._data.val or self._data.train)[0])
