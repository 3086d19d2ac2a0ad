"""One worker's part in an evaluation: as the whole job, or at the end of training."""

import logging
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch

from launcher.data.evaluation import EvaluationData
from launcher.data.examples import DataProfile
from launcher.planning.execution_plan import ExecutionPlan
from launcher.recipe.schema import Config
from launcher.runs.outputs import OutputFolder
from launcher.support.errors import EXIT_STOPPED, Failure
from launcher.support.store import Store, store_at
from launcher.training.context import JobContext, TrainingContext
from launcher.training.distributed.mesh import Mesh
from launcher.training.distributed.parallel_dims import RankInfo
from launcher.training.evaluation.benchmarks import run_benchmarks
from launcher.training.evaluation.context import EvaluationContext
from launcher.training.evaluation.evaluated_model import EvaluatedModel, ModelSpec, delete_cached_work
from launcher.training.evaluation.inputs import with_model
from launcher.training.evaluation.results import BASE, MODEL, Row
from launcher.training.evaluation.scoring import AnswerScorer
from launcher.training.evaluation.user_data import generate_answers, measure_perplexity, saved_answers
from launcher.training.failures import Interrupted, Phase
from launcher.training.generation.episodes import Episode
from launcher.training.model.download import with_local_models
from launcher.training.model.source import ModelSource
from launcher.training.model_runner import release_cached_memory
from launcher.training.outputs.claim import claim_outputs
from launcher.training.outputs.export import FullyTunedSource, write_model_cards, write_results, write_tuned_model
from launcher.training.user_code.sandbox import Sandbox

logger = logging.getLogger(__name__)


def _run_models(context: EvaluationContext, tuned: ModelSpec, store: Store) -> dict[str, list[Episode]]:
    """Run the model and then its base, one in memory at a time. Returns their answers, by role."""
    data = EvaluationData.of(context.config)
    for warning in data.warnings:
        context.warn_once(warning)
    rollouts = context.config.recipes.technique.compute_profile().rollouts
    if rollouts and rollouts.multi_turn:
        context.warn_once("Evaluation runs one turn and no tool; val_reward in metrics.jsonl is for whole episodes.")
    specs = {MODEL: tuned}
    if base := context.resolved.base:
        config = with_model(context.config, base)
        specs[BASE] = ModelSpec(config, ModelSource(config, with_images=data.has_images), tuned.plan)
    answers = {}
    for role, spec in specs.items():
        context.phase.name = f"loading the {role} to evaluate"
        release_cached_memory()
        with closing(EvaluatedModel(role, spec, context, store)) as model:
            if data.full_examples:
                measure_perplexity(model, data.full_examples, context)
            if data.prompts:
                answers[role] = generate_answers(model, data.prompts, context)
            if context.settings.benchmarks:
                run_benchmarks(model, context)
    return answers


def _evaluate(context: EvaluationContext, store: Store, model: ModelSpec | None) -> None:
    """Evaluate a model, or saved answers if there is none, and write eval.json.

    All ranks call it together. After a stop signal it raises Interrupted on all of them.
    """
    settings = context.settings
    results = context.results
    parts = {"Evaluating": results.names[MODEL], "with": results.names["adapter"], "against": results.names[BASE]}
    logger.info("%s", " ".join(f"{word} {name}" for word, name in parts.items() if name))
    with closing(Sandbox(settings.timeout_seconds)) as sandbox:
        context.phase.name = "loading the metrics"
        scorer = AnswerScorer(context, sandbox)
        answers = _run_models(context, model, store) if model else saved_answers(context)
        release_cached_memory()
        try:
            scorer.score(answers)
        except Failure:
            if context.mesh.rank == 0:
                results.write_predictions(str(context.outputs.path))
            context.mesh.barrier()  # Or another rank's failure could end the job first.
            raise

    def write() -> None:
        results.write(context.outputs, settings.copy_to, settings.confidence)
        delete_cached_work(store)

    context.phase.name = "writing eval.json"
    context.run_on_rank_zero(write)


def _choose_plan(context: JobContext) -> ExecutionPlan:
    data = EvaluationData.of(context.config)
    split = data.prompts or data.full_examples
    plan = context.choose_plan(DataProfile.of(split.examples) if split else None)
    logger.info("%s on %d x %s in %s", plan.strategy, context.mesh.world_size, context.device_name, plan.dtype)
    return plan


def run_evaluation_job(given: Config, rank_info: RankInfo, phase: Phase, stop_requested: Callable[[], bool]) -> int:
    """Run a job that only evaluates, and return its exit status."""
    config = with_local_models(given)
    outputs = OutputFolder.of(given)
    phase.name = "joining the other processes"
    mesh = Mesh(rank_info, timedelta(minutes=config.recipes.trainer.timeout_minutes))
    context = EvaluationContext(config, mesh, phase, stop_requested)
    phase.name = "opening the output folder"
    run_state = mesh.broadcast_object(claim_outputs(config, outputs) if mesh.rank == 0 else None)
    assert run_state and run_state.checkpoints
    if run_state.state == "finished":
        logger.info("This run is finished already: %s", outputs.path)
        mesh.close()
        return 0
    store = store_at(run_state.checkpoints)
    settings = config.recipes.evaluation
    model = None
    context.results.names = {MODEL: settings.answers, "adapter": None, BASE: settings.base_answers}
    if not settings.answers:
        plan = _choose_plan(context)
        mesh.create_groups(plan.shard_size, plan.cpu_offload)
        named = config.recipes.model
        context.results.names = {MODEL: named.name_or_path, "adapter": named.adapter, BASE: context.resolved.base}
        model = ModelSpec(config, ModelSource(config, with_images=EvaluationData.of(config).has_images), plan)
        run_state = replace(run_state, dtype=plan.dtype, predicted_peak_memory_gib=plan.predicted_peak_memory_gib)
    complete = False
    with suppress(Interrupted):
        _evaluate(context, store, model)
        complete = True
    peak_gib = mesh.peak_memory_gib()
    if mesh.rank == 0:
        run_state = replace(run_state, state="finished" if complete else "stopped", measured_peak_memory_gib=peak_gib)
        outputs.write_state(run_state)
    if not complete:
        logger.info("The job has received a stop signal.")
    mesh.close()
    return 0 if complete else EXIT_STOPPED


def _disabled_optimizations(context: JobContext) -> list[str]:
    """Return what the training's self-check turned off. Only rank 0 is sure to reach state.json."""
    run_state = context.outputs.read_state() if context.mesh.rank == 0 else None
    outcome = context.mesh.broadcast_object(run_state.self_check if run_state else None)
    return outcome["disabled"] if outcome else []


def evaluate_after_training(training: TrainingContext, plan: ExecutionPlan, step: int) -> bool:
    """Write the model, so that no later failure can cost it, and evaluate it. Returns False if told to stop.

    The weights come from the checkpoint of `step`: unlike the output folder, every node can read that.
    """
    config = training.config
    outputs = training.outputs
    checkpoints = training.checkpoints
    context = EvaluationContext(with_local_models(config), training.mesh, training.phase, training.stop_requested)
    context.disabled_optimizations = _disabled_optimizations(training)
    name = config.recipes.model.name_or_path
    dtype = getattr(torch, plan.dtype)
    context.phase.name = "writing the model"
    context.phase.step = None
    release_cached_memory()
    context.run_on_rank_zero(lambda: write_results(config, outputs, checkpoints, step, dtype))
    read = checkpoints.weight_reader(checkpoints.open(step))
    with_images = EvaluationData.of(context.config).has_images
    with tempfile.TemporaryDirectory() as scratch, suppress(Interrupted):
        if config.recipes.tuning.uses_adapters:
            adapter = Path(scratch, "adapter")
            write_tuned_model(config, read, dtype, adapter)
            source = ModelSource(config, with_images=with_images, trained=read.names)
            model = ModelSpec(with_model(config, name, str(adapter)), source, plan)
            names: Row = {MODEL: name, "adapter": str(outputs.model_dir)}
        else:
            model = ModelSpec(config, FullyTunedSource(config, read, with_images=with_images), plan)
            names = {MODEL: str(outputs.model_dir), "adapter": None}
        context.results.names = names | {BASE: context.resolved.base}
        _evaluate(context, store_at(checkpoints.location), model)
        context.run_on_rank_zero(lambda: write_model_cards(config, outputs, step))
        return True
    return False  # It was interrupted.
