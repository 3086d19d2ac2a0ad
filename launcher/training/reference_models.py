"""Frozen models that run on each micro-batch beside the one that trains: a teacher, or the model as it started.

Each is a `ReferenceModel`.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.func import functional_call

from launcher.recipe.schema import Config
from launcher.recipe.schema.optimizations import Optimization
from launcher.training.batching.micro_batch import MicroBatch
from launcher.training.context import JobContext
from launcher.training.distributed.sharding import local_shard
from launcher.training.model.context_parallel import ShardedHeadOutput
from launcher.training.model.lm_head import AdaptedHeadOutput, HeadOutput
from launcher.training.model.nf4 import verify_gathered_weights
from launcher.training.model.optimizations import compiled_only_if
from launcher.training.model.source import ModelSource
from launcher.training.model.structure import ParameterRef
from launcher.training.model.wrapper import ModelWrapper
from launcher.training.model_runner import ModelRunner


def _head_output(model: ModelWrapper, batch: MicroBatch) -> HeadOutput:
    """Run a model with no gradient. FSDP leaves its LM head gathered afterwards, as it does for any root module."""
    outputs = []

    def keep(output: HeadOutput, _: MicroBatch) -> torch.Tensor:
        outputs.append(output)
        return batch.ids.new_zeros(())

    with torch.no_grad(), compiled_only_if(bool(batch.examples) and model.compiles(batch.ids.device, backward=False)):
        model(batch, keep)
    return outputs[0]


class FrozenModel:
    """A second model, which is sharded and offloaded as the trained one is."""

    def __init__(self, config: Config, student: ModelRunner, *, with_images: bool) -> None:
        self._student = student
        outer = student.context
        context = JobContext(config, outer.mesh, outer.phase, outer.stop_requested)
        plan = replace(student.plan, activation_checkpointing=False, activation_offload=False, reduce_once=False)
        self.runner = ModelRunner(context, plan, ModelSource(config, with_images=with_images), frozen=True)
        self.runner.model.eval()
        # A rank that runs out of memory can then send what it missed, whichever of the two models it was in.
        self.runner.sharding.count_with(student.sharding)
        self._is_prepared = False

    def prepare(self) -> None:
        if self._is_prepared:
            return
        student = self._student.model
        disabled = set(student.disabled)  # By the recipe or the self-check.
        if not student.uses(Optimization.FLASH_ATTENTION_3):  # That choice holds for the whole process.
            disabled.add(Optimization.FLASH_ATTENTION_3)
        self.runner.model.disable(disabled)
        self.runner.sharding.begin_micro_batch()
        verify_gathered_weights(self.runner.model.network, self.runner.context.mesh)
        self._is_prepared = True

    def reset(self) -> None:
        self._is_prepared = False

    @contextmanager
    def running_on(self, batch: MicroBatch) -> Iterator[HeadOutput]:
        try:
            yield _head_output(self.runner.model, batch)
        finally:
            self.runner.sharding.reset()


def _trainable_refs(module: nn.Module, owner: nn.Module) -> Iterator[tuple[nn.Module, ParameterRef]]:
    """Yield each trainable weight, with the module whose forward pass gathers it: the root, if there is no FSDP."""
    owner = module if isinstance(module, FSDPModule) else owner
    for name, weight in module.named_parameters(recurse=False):
        if weight.requires_grad:
            yield owner, ParameterRef(module, name)
    for child in module.children():
        yield from _trainable_refs(child, owner)


class StartingAdapters:
    """The model as it started, under PEFT: the trained model itself, with the starting values of all that trains.

    New adapters then change nothing, as if they were off. A starting adapter, `modules_to_save` and trainable tokens
    are as they were loaded. Each rank keeps those values whole, so no weight is written and no collective is added.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self._model = runner.model
        self._mesh = runner.context.mesh
        self._refs_by_owner: dict[nn.Module, list[ParameterRef]] = defaultdict(list)
        self._weight_of: dict[ParameterRef, torch.Tensor] = {}  # Tied layers have the same one.
        for owner, ref in _trainable_refs(self._model, self._model):
            self._refs_by_owner[owner].append(ref)
            self._weight_of[ref] = ref.get()
        weights = dict.fromkeys(self._weight_of.values())
        self._shards = {weight: local_shard(weight).to("cpu", copy=True) for weight in weights}
        self._values: dict[torch.Tensor, torch.Tensor] = {}

    def _gathered(self, weight: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
        if not isinstance(weight, DTensor):
            return shard.to(self._mesh.device)
        whole = torch.zeros(weight.shape, dtype=shard.dtype, device=self._mesh.device)
        self._mesh.own_shard(whole).copy_(shard)
        self._mesh.merge_shards(whole)
        return whole

    def prepare(self) -> None:
        if not self._values:
            self._values = {weight: self._gathered(weight, shard) for weight, shard in self._shards.items()}

    def reset(self) -> None:
        self._values = {}

    def _starting_value(self, ref: ParameterRef) -> torch.Tensor:
        return self._values[self._weight_of[ref]].to(ref.get().dtype)  # FSDP gathers in the compute dtype.

    @contextmanager
    def _swapped_in(self, refs: list[ParameterRef]) -> Iterator[None]:
        current = {ref: ref.module._parameters[ref.attribute] for ref in refs}
        try:
            for ref in refs:
                ref.module._parameters[ref.attribute] = self._starting_value(ref)  # type: ignore[assignment]
            yield
        finally:
            for ref, weight in current.items():
                ref.module._parameters[ref.attribute] = weight

    @contextmanager
    def _applied_to(self, owner: nn.Module, refs: list[ParameterRef]) -> Iterator[None]:
        """Swap the values in after FSDP has gathered a module's weights, and out before it frees them."""
        with (
            ExitStack() as running,
            owner.register_forward_pre_hook(lambda *_: running.enter_context(self._swapped_in(refs))),
            owner.register_forward_hook(lambda *_: running.close(), prepend=True),
        ):
            yield

    def _with_starting_head(self, output: HeadOutput) -> HeadOutput:
        """Keep the starting values for an LM head with adapters, which runs when the loss is computed."""
        if isinstance(output, ShardedHeadOutput):
            return replace(output, own=self._with_starting_head(output.own))
        if not isinstance(output, AdaptedHeadOutput):
            return output
        names = {module: name for name, module in output.layer.named_modules()}
        values = {
            f"{names[ref.module]}.{ref.attribute}".lstrip("."): self._starting_value(ref)
            for ref in self._weight_of
            if ref.module in names
        }
        layer: Any = partial(functional_call, output.layer, values)
        return replace(output, layer=layer)

    @contextmanager
    def running_on(self, batch: MicroBatch) -> Iterator[HeadOutput]:
        model = self._model
        with ExitStack() as stack:
            for owner, refs in self._refs_by_owner.items():
                stack.enter_context(self._applied_to(owner, refs))
            stack.callback(model.train, model.training)
            output = _head_output(model.eval(), batch)
        yield self._with_starting_head(output)
