"""Turns an assessment into JSON: the content of plan.json, with the warnings and the assumptions."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from launcher.planning.alternatives import Alternative
from launcher.planning.assessment import Assessment, Range
from launcher.planning.context_parallel import usable_degrees
from launcher.planning.estimation.allocator import GIB
from launcher.planning.estimation.estimate import CHECKPOINT_BYTES
from launcher.planning.estimation.generation import GenerationEstimate
from launcher.planning.estimation.speed import FAST, SLOW, peak_tflops
from launcher.planning.estimation.vllm_memory import offloaded_bytes, vllm_engine
from launcher.planning.estimation.workload import JobProfile, Workload, training_workload
from launcher.planning.execution_plan import ExecutionPlan
from launcher.planning.hardware import gpu_specs
from launcher.planning.long_context_report import long_context_json, long_context_warnings
from launcher.planning.model.lookup import micro_batch_settings, stored_parameters
from launcher.planning.model.weights import weights_of
from launcher.planning.search import best_of
from launcher.recipe.defaults.demo import DEMO_DATA
from launcher.recipe.defaults.model_size import billions_in_name, guessed_billions, training_defaults
from launcher.recipe.schema import Config
from launcher.recipe.schema.base import as_list
from launcher.recipe.schema.recipe import ResolvedEvaluation, recovers_in_memory, replica_count
from launcher.recipe.schema.techniques.grpo import VLLM_CHOICE_KEY, VLLM_KEY
from launcher.support.logs import redact
from launcher.support.text import format_count

_BY_BLOCKS = "The model is gathered block by block for every generated token, which is slow."
_ANSWER_LENGTH = f"are assumed to reach {FAST.answer_share:.0%} to {SLOW.answer_share:.0%} of their limit."
_MIN_FP8_GAIN = 0.05
_MAX_NAME_ROUNDING = 1.25  # A name rounds the size: a "4B" model may have 3.8B parameters.


def _gib(size: float | None) -> float | None:
    return None if size is None else round(size, 2)


def _range(ends: Range | None) -> list[float] | None:
    return None if ends is None else [float(f"{end:.3g}") for end in ends]


def _idle_gpus(assessment: Assessment) -> Iterator[str]:
    recipe = assessment.config.recipes
    work = training_workload(recipe, assessment.data)
    # One rank generates all the completions of a prompt.
    per_replica = work.batch_size // work.rollouts.group_size if work.rollouts else work.batch_size
    degree = 1 if work.rollouts else assessment.plan.context_parallel
    if not assessment.machines.on_gpu or per_replica * degree >= assessment.machines.ranks:
        return
    gpus = assessment.machines.ranks * replica_count(recipe)
    examples = min(recipe.training.global_batch_size, per_replica * replica_count(recipe))
    what = "prompts" if work.rollouts else "examples"
    when = " during generation" if work.rollouts else ""
    too_little_data = assessment.data is not None and assessment.data.examples * degree < gpus
    fix = "Add data" if too_little_data else f"Set recipes.training.global_batch_size={gpus // degree} or more"
    if assessment.job and work.is_long and not work.rollouts:
        degrees = usable_degrees(assessment.config, assessment.job.shape, assessment.machines.ranks)
        if busy := next((each for each in degrees if each * per_replica >= assessment.machines.ranks), None):
            fix += f", set recipes.trainer.context_parallel={busy}"
    yield (
        f"{gpus - examples * degree} of {gpus} GPUs would sit idle{when}: a step has only {examples} {what}. "
        f"{fix}, or use fewer GPUs."
    )


def _wrong_defaults(assessment: Assessment) -> Iterator[str]:
    """Warn of a default learning rate that the model's name gave, and that its real size would not have."""
    recipe = assessment.config.recipes
    name = recipe.model.name_or_path
    guess = guessed_billions(name)
    guessed = training_defaults(recipe.technique.name, recipe.tuning.method, guess)
    if recipe.training.learning_rate != guessed.get("learning_rate"):
        return
    parameters = assessment.job.shape.parameters if assessment.job else stored_parameters(name)
    if parameters is None:
        return
    billions = parameters / 1e9
    right = training_defaults(recipe.technique.name, recipe.tuning.method, billions)
    name_has_size = billions_in_name(name) is not None
    name_is_right = name_has_size and max(guess / billions, billions / guess) <= _MAX_NAME_ROUNDING
    if name_is_right or right["learning_rate"] == guessed["learning_rate"]:
        return
    overrides = [
        f"recipes.training.{key}={value:g}"
        for key, value in right.items()
        if getattr(recipe.training, key) == guessed[key] != value
    ]
    basis = "as the model's name says" if name_has_size else "as the model's name gives no size"
    yield (
        f"The learning rate {recipe.training.learning_rate:g} is the default for {guess:g}B parameters, {basis}, but "
        f"the model has {billions:.3g}B. The defaults for that size are: {' '.join(overrides)}"
    )


def _old_gpu(assessment: Assessment) -> Iterator[str]:
    node = assessment.machines.node
    if node.has_bf16_gpus or not node.gpu_count:
        return
    if assessment.config.recipes.model.dtype != "float32":
        yield f"The {node.gpu} has no hardware for bfloat16. Set recipes.model.dtype=float32, or use a newer GPU."
    if gpu_specs(node.gpu).is_older_than(7.5):
        yield f"CUDA 13, which AWS's current images have, does not run on the {node.gpu}. Use torch for CUDA 12.6."


def _fp8_without_gain(assessment: Assessment) -> Iterator[str]:
    job = assessment.job
    if not (job and job.fp8 and assessment.fits and assessment.machines.on_gpu):
        return
    with_fp8, without = assessment.tokens_per_second, replace(assessment, job=replace(job, fp8=False)).tokens_per_second
    if with_fp8 and without and (gain := with_fp8[1] / without[1] - 1) < _MIN_FP8_GAIN:
        yield f"recipes.training.fp8 changes the result, and changes this job's modelled speed by only {gain:+.0%}."


def _sizes_vllm(config: Config) -> bool:
    rollouts = config.recipes.technique.compute_profile().rollouts
    assert rollouts
    return (rollouts.vllm_tensor_parallel, rollouts.vllm_memory_share, rollouts.vllm_sleep) != (None, None, None)


def _generation_warnings(assessment: Assessment) -> Iterator[str]:
    generation = assessment.estimate.generation if assessment.estimate else None
    if not (assessment.fits and generation):
        return
    if not generation.by_blocks:
        if assessment.built_in_reason and _sizes_vllm(assessment.config):
            yield f"The settings for vLLM have no effect, as it is not used: {assessment.built_in_reason}."
        return
    advice = f"To generate with vLLM, set {VLLM_KEY}=auto."
    if assessment.built_in_reason:
        advice = f"vLLM is not used: {assessment.built_in_reason}."
    elif getattr(assessment.config.recipes.technique, "vllm", None) == "auto":  # A run keeps its generator.
        advice = f"To switch this run to vLLM, add {VLLM_CHOICE_KEY}=colocate."
    yield f"{_BY_BLOCKS} {advice}"


def warnings_of(assessment: Assessment) -> list[str]:
    recipe = assessment.config.recipes
    estimate = assessment.estimate
    ranks = assessment.machines.ranks
    found = list(_old_gpu(assessment))
    if assessment.unchecked_reason and recipe.technique.job_kind != "script" and not recipe.evaluation.answers:
        found.append(f"Memory is not checked: {assessment.unchecked_reason}.")
    if assessment.fits and estimate and not estimate.has_headroom:
        on_host = estimate.host_load > estimate.device_load
        where = "host memory" if on_host else f"the memory of each {assessment.device_name}"
        found.append(f"A tight fit: the job takes {estimate.load:.0%} of {where}.")
    if assessment.fits and assessment.needs_offload:
        found.append("The job needs CPU offload, which is slow.")
    if recipe.technique.job_kind == "train":
        found += [
            *_generation_warnings(assessment),
            *_wrong_defaults(assessment),
            *_idle_gpus(assessment),
            *_fp8_without_gain(assessment),
            *long_context_warnings(assessment),
        ]
        if recipe.data.train == DEMO_DATA and (billions_in_name(recipe.model.name_or_path) or 0) >= 1:
            found.append("The job trains on the demo's data. To use your own, set recipes.data.train.")
    if recovers_in_memory(recipe) and assessment.plan.shard_size >= ranks:
        fix = "Use two processes or more." if ranks == 1 else "Set recipes.trainer.strategy=auto."
        problem = "Checkpointless recovery has no second replica, so each fault falls back to the last checkpoint."
        found.append(f"{problem} {fix}")
    return found


def _vllm_assumptions(assessment: Assessment, job: JobProfile, generation: GenerationEstimate) -> Iterator[str]:
    plan = assessment.plan
    engine = vllm_engine(job, assessment.machines, plan)
    if plan.vllm == "server" and not assessment.machines.split.has_servers:
        yield "The vLLM server is assumed to have the same GPUs as the job. Its memory and price are not counted."
    yield (
        f"A vLLM engine holds {engine.weights / GIB:,.1f} GiB of weights per GPU, and generates "
        f"{generation.batch_size} of its {generation.sequences:,} sequences at a time."
    )
    if offloaded_bytes(job, assessment.machines, plan):
        yield "While vLLM sleeps, its base weights are in host RAM."
    if plan.vllm == "server" and job.workload.rollouts and job.workload.rollouts.max_staleness:
        yield "Generation overlaps training, so a step takes as long as the slower of the two."


def _rollout_assumptions(assessment: Assessment, job: JobProfile, generation: GenerationEstimate) -> Iterator[str]:
    work = job.workload
    yield f"A step has {work.batch_size:,} sequences of up to {work.max_length:,} tokens, counting the prompt."
    if assessment.built_in_reason:
        yield f"vllm=auto chose the built-in generator: {assessment.built_in_reason}."
    if assessment.plan.vllm == "none":
        yield f"A process generates {generation.batch_size} at a time."
    else:
        yield from _vllm_assumptions(assessment, job, generation)
    yield f"Completions {_ANSWER_LENGTH}"
    if generation.by_blocks:
        yield _BY_BLOCKS
    yield "The time of rewards, judges and tools is not counted."


def _evaluation_assumptions(assessment: Assessment, work: Workload, generation: GenerationEstimate) -> Iterator[str]:
    evaluation = ResolvedEvaluation(assessment.config.recipes)
    if assessment.data:
        yield f"{work.batch_size:,} examples of up to {work.max_length:,} tokens, prompt and answer together."
    else:
        yield f"The examples are not known here, so each is assumed to have {work.max_length:,} tokens."
    if evaluation.base:
        yield "The model and its base are loaded one after the other."
    if work.new_tokens:
        yield f"A process generates up to {generation.batch_size} answers at a time."
        yield f"Answers {_ANSWER_LENGTH}"
    if generation.by_blocks:
        yield _BY_BLOCKS
    if evaluation.judge:
        yield "The judge's time, memory and price are not counted."


def _workload_assumptions(assessment: Assessment, job: JobProfile) -> Iterator[str]:
    recipe = assessment.config.recipes
    work = job.workload
    generation = assessment.estimate.generation if assessment.estimate else None
    if generation and work.trains:
        yield from _rollout_assumptions(assessment, job, generation)
    elif generation:
        yield from _evaluation_assumptions(assessment, work, generation)
    elif assessment.data:
        yield f"The data has {work.mean_length:,.0f} tokens per example on average, and {work.max_length:,} at most."
    else:
        state = "The data is not accessible from here" if recipe.data.train else "No data is given"
        yield f"{state}, so every example is assumed to have {work.max_length:,} tokens."
    for name in recipe.technique.compute_profile().extra_models:
        yield f"The job also loads {name}, whose memory is not counted."
    if job.reference and job.reference.is_second_model:
        size = format_count(job.reference.shape.parameters)
        yield f"Memory and time include a frozen second model of {size} parameters."
    if work.shared_tokens and job.shape.packs:
        groups = assessment.plan.data_parallel(assessment.machines.ranks)
        _, with_sharing = work.busiest_rank(groups, assessment.plan.micro_batch_tokens)
        _, without = work.busiest_rank(groups, None)
        if (saved := 1 - with_sharing / without) >= 0.005:
            yield f"Shared prefixes save {saved:.0%} of a step's tokens."


def _time_and_cost_assumptions(assessment: Assessment, work: Workload) -> Iterator[str]:
    node = assessment.machines.node
    if work.steps is None and not work.trains:
        yield "Time and cost need the number of examples. For a benchmark or remote data, only the job knows it."
    elif work.steps is None:
        yield "Time and cost need the data's size, or recipes.training.max_steps."
    elif not (peak := peak_tflops(assessment.machines, assessment.plan)):
        yield f"Time and cost need the hardware's speed: set hardware.{'bf16_tflops' if node.gpu_count else 'vcpus'}."
    else:
        rate = f"{SLOW.flops_share:.0%} to {FAST.flops_share:.0%} of {peak:g} TFLOP/s per process"
        if work.trains and assessment.machines.on_gpu and not work.rollouts:
            rate = f"{SLOW.kernel_share:.0%} to {FAST.kernel_share:.0%} of the modelled speed of this GPU"
        elif work.trains and assessment.machines.on_gpu:
            rate += (
                f" in generation, and {SLOW.kernel_share:.0%} to {FAST.kernel_share:.0%} of training's modelled speed"
            )
        yield (
            f"Time is for {work.steps:,} {'steps' if work.trains else 'model(s)'} at {rate}, with communication and "
            "the model's download, and without the queue or validation."
        )
    if node.usd_per_hour is None:
        yield "No price is known: set hardware.usd_per_hour."
    else:
        yield f"A node costs ${node.usd_per_hour:g} an hour ({node.price_basis})."


def _assumptions(assessment: Assessment, job: JobProfile) -> Iterator[str]:
    recipe = assessment.config.recipes
    machines = assessment.machines
    yield from _workload_assumptions(assessment, job)
    if quantization := job.shape.quantization:
        yield f"FSDP cannot shard weights in {quantization.method}: every GPU holds them all."
    if job.shape.frozen_vision_parameters:
        frozen = format_count(job.shape.frozen_vision_parameters)
        yield f"Every GPU holds the {frozen} frozen vision parameters. They encode each picture once."
    if job.shape.unused_parameters and job.images:
        yield f"About {format_count(job.shape.unused_parameters)} parameters serve audio, and are never loaded."
    elif job.shape.unused_parameters:
        yield f"{job.shape.unused_parameters:,} parameters serve images or audio, and are never loaded."
    if not machines.free and (idle := machines.node.gpu_count - machines.split.devices) > 0:
        yield f"recipes.trainer.devices leaves {idle} of a node's {machines.node.gpu_count} GPUs idle but paid for."
    if recipe.elastic_policy.is_elastic:
        yield "The job is elastic: this plan is for its fewest nodes."
    if recipe.trainer.strategy == "diloco":
        yield f"DiLoCo: memory and time are one replica's, without its syncs; cost is for all {assessment.replicas}."
    if job.workload.trains and ResolvedEvaluation(recipe):
        yield "The evaluation at the end is not in the time and cost."
    if assessment.fits is not False:
        yield from _time_and_cost_assumptions(assessment, job.workload)


def _best_of_each_strategy(assessment: Assessment) -> Iterator[dict[str, Any]]:
    """Yield the best that each strategy can do without offload, to show why one was chosen."""
    on_device = [each for each in assessment.candidates if not each.plan.cpu_offload]
    for strategy in dict.fromkeys(each.plan.strategy for each in on_device):
        best = best_of([each for each in on_device if each.plan.strategy == strategy])
        tight = best.fits and not best.has_headroom
        yield {"strategy": strategy, "peak_memory_gib": _gib(best.peak_gib), "fits": best.fits, "tight": tight}


def layout_dependent_settings(config: Config, plan: ExecutionPlan) -> list[str]:
    """List the settings under which other micro-batches or another sharding would train another model."""
    recipe = config.recipes
    found = []
    if recipe.tuning.uses_adapters and recipe.tuning.dropout:
        found.append(f"recipes.tuning.dropout={recipe.tuning.dropout:g}")
    if recipe.training.router_aux_loss:
        found.append("recipes.training.router_aux_loss=true")
    if recipe.training.optimizer == "adamw_8bit":
        found.append("recipes.training.optimizer=adamw_8bit")
    if plan.vllm != "none":
        found.append(f"recipes.technique.vllm={plan.vllm}")
    return found + [f"the model's {key}" for key in micro_batch_settings(config)]


def _hyperparameters_json(assessment: Assessment) -> dict[str, Any]:
    """Return the keys of plan.json that describe a training step. They are null for a job that trains nothing."""
    recipe = assessment.config.recipes
    trains = recipe.technique.job_kind == "train"
    work = training_workload(recipe, assessment.data)
    step_examples = work.batch_size * replica_count(recipe)
    if not work.rollouts:
        step_examples = min(step_examples, recipe.training.global_batch_size)
    content = {
        "global_batch_size": recipe.training.global_batch_size,
        "learning_rate": recipe.training.learning_rate,
        "tokens_per_step": round(step_examples * work.mean_length),
        "tokens_per_step_is_upper_bound": assessment.data is None or work.rollouts is not None,
        "data_sources": [redact(source) for source in as_list(recipe.data.train or [])],
        "layout_dependent_settings": layout_dependent_settings(assessment.config, assessment.plan) if trains else None,
    }
    return content if trains else dict.fromkeys(content)


def _summary(assessment: Assessment) -> dict[str, Any]:
    machines = assessment.machines
    return {
        "instance_type": machines.node.name,
        "nodes": machines.split.nodes,
        "devices": machines.split.devices,
        "strategy": "diloco" if assessment.config.recipes.trainer.strategy == "diloco" else assessment.plan.strategy,
        "cpu_offload": assessment.plan.cpu_offload,
        "tiled_mlp": assessment.plan.tiled_mlp,
        "activation_offload": assessment.plan.activation_offload,
        "context_parallel": assessment.plan.context_parallel,
        "vllm": assessment.plan.vllm,
        "peak_memory_gib": _gib(assessment.estimate.peak_gib) if assessment.estimate else None,
        "usable_memory_gib": _gib(machines.usable_gib),
        "hours": _range(assessment.hours),
        "usd": _range(assessment.usd),
        "usd_per_hour": assessment.usd_per_hour and round(assessment.usd_per_hour, 3),
    }


def _generator(assessment: Assessment) -> str | None:
    """Name what generates an RL job's completions."""
    if not assessment.config.recipes.technique.compute_profile().rollouts:
        return None
    return "built-in" if assessment.plan.vllm == "none" else "vllm"


def alternative_json(alternative: Alternative) -> dict[str, Any]:
    return {"overrides": alternative.overrides, "description": alternative.description, **_summary(alternative.result)}


def assessment_json(assessment: Assessment) -> dict[str, Any]:
    recipe = assessment.config.recipes
    job = assessment.job
    estimate = assessment.estimate
    trainable = memory_gib = None
    if job and estimate:
        weights = weights_of(job.shape, job.tuning, assessment.plan.compute_bytes)
        trainable = weights.total.trainable if job.workload.trains else 0
        memory_gib = {name: _gib(size / GIB) for name, size in estimate.tensors._asdict().items()}
        memory_gib["overhead"] = _gib(estimate.overhead_gib)
    # A new checkpoint is complete before the oldest is deleted.
    disk_gib = trainable and trainable * CHECKPOINT_BYTES * (recipe.exp_manager.keep_checkpoints + 1) / GIB
    return {
        "fits": assessment.fits,
        "model": recipe.model.name_or_path,
        "technique": recipe.technique.name,
        "tuning": recipe.tuning.method,
        "parameters": job.shape.parameters if job else None,
        "trainable_parameters": trainable,
        "gpu": assessment.device_name if assessment.machines.on_gpu else None,
        **_summary(assessment),
        **{name: value for name, value in asdict(assessment.plan).items() if name != "strategy"},
        "replicas": assessment.replicas,
        "generator": _generator(assessment),
        "vllm_server_gpus": assessment.machines.server_gpus,
        "vllm_server_nodes": assessment.machines.server_nodes,
        "memory_gib": memory_gib,
        "host_ram_gib": _gib(estimate.host_gib) if estimate else None,
        "usable_host_ram_gib": _gib(assessment.machines.usable_host_gib_for(assessment.plan)),
        "long_context": long_context_json(assessment),
        "checkpoint_disk_gib": _gib(disk_gib),
        "steps": job.workload.steps if job and job.workload.trains else None,
        "tokens_per_second": _range(assessment.tokens_per_second),
        **_hyperparameters_json(assessment),
        "layouts": list(_best_of_each_strategy(assessment)) if assessment.machines.ranks > 1 else [],
        "problems": assessment.problems,
        "warnings": warnings_of(assessment),
        "assumptions": list(_assumptions(assessment, job)) if job else [],
    }
