"""Finds the nearest jobs that fit, as overrides to paste. Each one is planned before it is offered."""

import difflib
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import PurePath
from typing import Any

from launcher.planning.assessment import Assessment, assess
from launcher.planning.device_split import split_devices
from launcher.planning.estimation.workload import JobProfile, Workload
from launcher.planning.hardware import Instance, instance_catalog, instance_for
from launcher.planning.long_context import further_options, given_options
from launcher.planning.model.lookup import catalog_shape, model_catalog
from launcher.planning.model.shape import ModelShape
from launcher.planning.vllm_choice import unsupported_model
from launcher.recipe.defaults.model_size import guessed_billions, training_defaults
from launcher.recipe.saved import with_overrides
from launcher.recipe.schema import Config
from launcher.recipe.schema.techniques.base import RolloutProfile
from launcher.support.errors import Refusal

Change = dict[str, Any]  # New values, by config key.
_TUNING = "recipes.tuning.method"
_MODEL = "recipes.model.name_or_path"
_TEACHER_IN_4_BITS = "recipes.technique.teacher_load_in_4bit"
_OPTION_KEYS = {
    "tiled_mlp": "recipes.training.tiled_mlp",
    "activation_offload": "recipes.training.activation_offload",
    "context_parallel": "recipes.trainer.context_parallel",
}
_MIN_LENGTH = 512
_NODE_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_DESCRIPTIONS = {
    _MODEL: "the unquantized model of the same shape (check that it is this checkpoint's base)",
    "recipes.model.dtype": "bfloat16",
    "recipes.trainer.strategy": "shard the model",
    "recipes.checkpointless.enabled": "one copy of the model, and recovery from checkpoints",
    "recipes.trainer.devices": "one process per device",
    "recipes.training.activation_checkpointing": "activation checkpointing",
    "recipes.training.tiled_mlp": "tiled MLP",
    "recipes.training.activation_offload": "activation offload",
    "recipes.trainer.context_parallel": "context parallelism",
    "recipes.training.micro_batch_tokens": "smaller micro-batches",
    "recipes.training.optimizer": "8-bit optimizer state",
    _TEACHER_IN_4_BITS: "the teacher in 4 bits",
    "recipes.technique.rollout_batch_size": "generate fewer sequences at a time",
    "recipes.technique.gather": "generate block by block",
    "recipes.technique.vllm": "generate without vLLM",
    "recipes.technique.vllm_tensor_parallel": "let the planner size vLLM",
    "recipes.technique.vllm_memory_share": "let the planner size vLLM",
    "recipes.technique.vllm_sleep": "let vLLM sleep while the model trains",
    "recipes.data.max_length": "shorter examples",
    "recipes.trainer.num_nodes": "more nodes",
    "recipes.elastic_policy.min_nodes": "more nodes",
    "instance_type": "another instance type",
    "cluster": "on a cluster",
}
_METHOD_NAMES = {"lora": "LoRA", "qlora": "QLoRA"}
_LIGHTER_METHODS = {"full": ("lora", "qlora"), "dora": ("lora", "qlora"), "lora": ("qlora",)}


@dataclass(frozen=True)
class Alternative:
    """A change to the config, and the assessment of the job with it."""

    change: Change
    result: Assessment

    @property
    def overrides(self) -> list[str]:
        values = {"tuning" if key == _TUNING else key: value for key, value in self.change.items()}
        as_text = {key: json.dumps(value) for key, value in values.items() if value is None or value is True}
        return [f"{key}={value}" for key, value in (values | as_text).items()]

    @property
    def description(self) -> str:
        words = (_METHOD_NAMES[new] if key == _TUNING else _DESCRIPTIONS.get(key) for key, new in self.change.items())
        return ", ".join(dict.fromkeys(filter(None, words)))


def _without_redundant(found: Iterable[Alternative | None]) -> list[Alternative]:
    """Drop repeats, and each alternative that only adds to another which is as good. Comfortable ones come first."""
    offers = {frozenset(each.change.items()): each for each in found if each}
    comfortable = {change: offer.result.is_comfortable for change, offer in offers.items()}
    kept = [
        offer
        for change, offer in offers.items()
        if not any(other < change and comfortable[other] >= comfortable[change] for other in offers)
    ]
    return sorted(kept, key=lambda offer: not offer.result.is_comfortable)


def _price_order(option: tuple[int, Instance]) -> tuple[float, int, int]:
    nodes, instance = option
    return nodes * (instance.usd_per_hour or math.inf), nodes, instance.gpu_count * (instance.gpu_memory_mib or 0)


def _cost_order(alternative: Alternative) -> tuple[bool, bool, float]:
    """Order by the job's cost, and then those without a price by their time, if that is known."""
    result = alternative.result
    duration = result.estimate.step_seconds if result.estimate else 0
    if hours := result.hours:
        duration = sum(hours)
    return result.usd_per_hour is None, not hours, duration * (result.usd_per_hour or 1)


class Advisor:
    """Searches the settings and the instance types around one job."""

    def __init__(self, start: Assessment) -> None:
        self._start = start
        self._recipe = start.config.recipes
        self._machines = start.machines
        self._here = start.machines.node if start.machines.free else None
        more_nodes = [count for count in _NODE_COUNTS if count > start.machines.split.nodes]
        self._more_nodes = [] if self._recipe.trainer.strategy == "diloco" else more_nodes

    def _default_batch_size(self, change: Change) -> int | None:
        billions = guessed_billions(change.get(_MODEL, self._recipe.model.name_or_path))
        method = change.get(_TUNING, self._recipe.tuning.method)
        return training_defaults(self._recipe.technique.name, method, billions).get("global_batch_size")

    def _vllm_cannot_start(self, config: Config, here: Instance | None) -> bool:
        """Tell whether vLLM lacks the model, or its servers leave no device to train. That needs no slow search."""
        rollouts = config.recipes.technique.compute_profile().rollouts
        if not (rollouts and rollouts.requires_vllm):
            return False
        job = self._start.job
        is_same_model = config.recipes.model.name_or_path == self._recipe.model.name_or_path
        if job and is_same_model and unsupported_model(job.shape):
            return True
        split = split_devices(config.recipes, (here or instance_for(config)).gpu_count)
        return split.has_servers and bool(split.problems(rollouts.vllm_tensor_parallel))

    def _try(self, change: Change) -> Alternative | None:
        """Plan the job with this change. Returns None if it is invalid or does not fit."""
        values = {key: value for key, value in change.items() if key != "cluster"}
        variants = [values]
        # The default batch size follows the tuning and the model. The user may have typed it, so both must fit.
        batch_size = self._recipe.training.global_batch_size
        if change.keys() & {_TUNING, _MODEL} and batch_size == self._default_batch_size({}):
            variants.append(values | {"recipes.training.global_batch_size": self._default_batch_size(change)})
        for variant in variants:
            try:
                config = with_overrides(self._start.config, variant)
            except Refusal:
                return None
            here = None if "instance_type" in change else self._here
            if self._vllm_cannot_start(config, here):
                return None
            result = assess(config, self._start.data, here)
            if not result.fits:
                return None
        return Alternative(change, result)

    def _first_that_fits(self, changes: Iterable[Change], *, allow_tight: bool = False) -> Alternative | None:
        """Return the first that fits comfortably. A tight fit will do if allowed, or if the job itself does not fit."""
        fallback = None
        for change in filter(None, changes):
            found = self._try(change)
            if found and found.result.is_comfortable:
                return found
            fallback = fallback or found
        return fallback if allow_tight or not self._start.fits else None

    def _relaxations(self) -> list[Change]:
        """List changes that undo the user's settings which cost memory: each one alone, then all together."""
        recipe = self._recipe
        machines = self._machines
        relaxed: Change = {}
        if recipe.trainer.strategy in ("ddp", "hsdp") and machines.ranks > 1:
            relaxed["recipes.trainer.strategy"] = "auto" if recipe.checkpointless.enabled else "fsdp"
        if recipe.checkpointless.enabled and self._start.replicas > 1:
            relaxed["recipes.checkpointless.enabled"] = "false"
        if recipe.training.activation_checkpointing is False:
            relaxed["recipes.training.activation_checkpointing"] = "true"
        if recipe.training.tiled_mlp is False:
            relaxed["recipes.training.tiled_mlp"] = "auto"
        if recipe.training.activation_offload != "auto":
            relaxed["recipes.training.activation_offload"] = "auto"
        if recipe.trainer.context_parallel != "auto":
            relaxed["recipes.trainer.context_parallel"] = "auto"
        if recipe.training.micro_batch_tokens != "auto":
            relaxed["recipes.training.micro_batch_tokens"] = "auto"
        if machines.split.devices != max(machines.node.gpu_count, 1):
            relaxed["recipes.trainer.devices"] = "auto"
        if recipe.model.dtype == "float32" and machines.on_gpu:
            relaxed["recipes.model.dtype"] = "bfloat16"
        rollouts = self._start.job.workload.rollouts if self._start.job else None
        if rollouts and rollouts.batch_size is not None:
            relaxed["recipes.technique.rollout_batch_size"] = "auto"
        if rollouts and rollouts.gather == "whole":
            relaxed["recipes.technique.gather"] = "auto"
        if rollouts:
            relaxed |= self._vllm_relaxations(rollouts)
        each_alone = [{key: value} for key, value in relaxed.items()]
        return [*each_alone, relaxed] if len(relaxed) > 1 else each_alone

    def _vllm_relaxations(self, rollouts: RolloutProfile) -> Change:
        is_colocated = rollouts.vllm in ("auto", "colocate")
        is_fixed = {
            "vllm_tensor_parallel": rollouts.vllm != "none" and rollouts.vllm_tensor_parallel is not None,
            "vllm_memory_share": is_colocated and rollouts.vllm_memory_share is not None,
            "vllm_sleep": is_colocated and rollouts.vllm_sleep is False,
        }
        return {f"recipes.technique.{key}": "auto" for key, fixed in is_fixed.items() if fixed}

    def _with_relaxations(self, changes: Iterable[Change]) -> Iterator[Change]:
        """Yield each change alone, and then with each relaxation, unless it fails even with all of them."""
        relaxations = self._relaxations()
        for change in changes:
            yield change
            if relaxations and self._try(change | relaxations[-1]):
                yield from (change | relaxation for relaxation in relaxations)

    def _unquantized_model(self, shape: ModelShape) -> str | None:
        """Return the catalog's model of the same shape whose name is closest."""
        name = PurePath(self._recipe.model.name_or_path).name.lower()
        same_width = [each for each, row in model_catalog().items() if row["hidden_size"] == shape.hidden_size]
        same_size = [each for each in same_width if catalog_shape(each).parameters == shape.parameters]
        return max(same_size, default=None, key=lambda each: difflib.SequenceMatcher(None, name, each.lower()).ratio())

    def _lighter_tunings(self, shape: ModelShape) -> list[Change]:
        method = self._recipe.tuning.method
        if not shape.quantization:
            return [{_TUNING: lighter} for lighter in _LIGHTER_METHODS.get(method, ())]
        base = self._unquantized_model(shape)
        changes = [{_MODEL: base, _TUNING: "qlora"}] if base else []
        return changes if method == "lora" else [*changes, {_TUNING: "lora"}]

    def _memory_options(self, job: JobProfile) -> Iterator[Change]:
        """Yield the options that `auto` leaves off for short examples. For long ones, it has tried them all."""
        if job.workload.is_long or not (job.workload.trains and self._machines.on_gpu):
            return
        config = self._start.config
        given = given_options(config, job.shape, self._machines.ranks)
        changes = [
            {_OPTION_KEYS[name]: value for name, value in options._asdict().items() if value != getattr(given, name)}
            for options in further_options(config, job.shape, self._machines.ranks)
        ]
        if changes and self._try(changes[-1]):
            yield from changes

    def _shorter_lengths(self, work: Workload) -> Iterator[Change]:
        minimum = max(_MIN_LENGTH, 2 * work.new_tokens)  # A prompt needs room beside its completion.
        if self._start.data:  # Below the data's mean length, most of it would be truncated.
            minimum = max(minimum, work.mean_length / work.sequences_per_example)
        length = 2 ** math.ceil(math.log2(min(self._recipe.data.max_length, work.max_sequence_length)) - 1)
        while length >= minimum:
            yield {"recipes.data.max_length": length}
            length //= 2

    def _on_nodes(self, nodes: int) -> Change:
        if nodes == self._machines.split.nodes:
            return {}
        if not self._recipe.elastic_policy.is_elastic:
            return {"recipes.trainer.num_nodes": nodes}
        maximum = {"recipes.elastic_policy.max_nodes": nodes} if nodes > self._recipe.node_range[1] else {}
        return {"recipes.elastic_policy.min_nodes": nodes, **maximum}

    def _on_instance(self, instance: Instance, nodes: int) -> Change:
        change: Change = {"instance_type": instance.name, **self._on_nodes(nodes)}
        if self._recipe.trainer.devices not in ("auto", instance.gpu_count):
            change["recipes.trainer.devices"] = "auto"
        if instance.name != self._machines.node.name:  # `hardware` describes the user's type, not this one.
            change |= {f"hardware.{key}": None for key in self._start.config.hardware.model_dump(exclude_none=True)}
        return change | {"cluster": "slurm"} if self._here else change

    def _other_instances(self, node_counts: Iterable[int]) -> list[Change]:
        """List other instance types by their hourly price, unknown ones last. Only fast networks get more nodes."""
        machines = self._machines
        others = [
            each for each in instance_catalog().values() if each.has_bf16_gpus and each.name != machines.node.name
        ]
        return [
            self._on_instance(instance, nodes)
            for nodes, instance in sorted(product(node_counts, others), key=_price_order)
            if nodes == machines.split.nodes or instance.efa_interfaces > 1
        ]

    def _tuning_alternatives(self, shape: ModelShape) -> list[Alternative | None]:
        tunings = self._lighter_tunings(shape)
        found = [self._first_that_fits(self._with_relaxations([tuning])) for tuning in tunings]
        if not tunings or any(found):
            return found
        # No lighter tuning is enough on these machines, so try the lightest on others.
        lightest = min(tunings, key=lambda tuning: tuning[_TUNING] != "qlora")
        elsewhere = [lightest | change for change in self._other_instances([self._machines.split.nodes])]
        return [self._first_that_fits(self._with_relaxations(elsewhere))]

    def alternatives(self) -> list[Alternative]:
        """Return the smallest change of each kind that makes the job fit."""
        job = self._start.job
        if job is None:
            return _without_redundant([self._first_that_fits(self._relaxations())])
        required: Change = {_TUNING: "lora"} if job.shape.quantization and self._recipe.tuning.method != "lora" else {}
        has_float32_optimizer = self._recipe.tuning.method == "full" and self._recipe.training.optimizer == "adamw"
        teacher = self._recipe.technique.compute_profile().teacher
        can_quantize = teacher and not teacher.load_in_4bit and job.reference and not job.reference.shape.quantization
        kinds: list[Iterable[Change]] = [
            [{_TEACHER_IN_4_BITS: True}] if can_quantize else [],
            [{"recipes.training.optimizer": "adamw_8bit"}] if has_float32_optimizer else [],
            [{"recipes.technique.vllm": "none"}] if self._start.plan.vllm == "colocate" else [],
            self._shorter_lengths(job.workload),
            [] if self._here else map(self._on_nodes, self._more_nodes),
            self._other_instances([self._machines.split.nodes, *self._more_nodes]),
        ]
        found = [self._first_that_fits(required | relaxation for relaxation in self._relaxations())]
        found.append(self._first_that_fits(required | change for change in self._memory_options(job)))
        found += self._tuning_alternatives(job.shape)
        found += [self._first_that_fits(self._with_relaxations(required | each for each in kind)) for kind in kinds]
        return _without_redundant(found)

    def ranking(self) -> list[Alternative]:
        """Return each instance type on the fewest nodes that hold the job, the cheapest first."""
        node_counts = (self._machines.split.nodes, *self._more_nodes)
        found = [
            self._first_that_fits((self._on_instance(instance, nodes) for nodes in node_counts), allow_tight=True)
            for instance in instance_catalog().values()
            if instance.has_bf16_gpus
        ]
        return sorted(filter(None, found), key=_cost_order)
