"""The module that runs a transformers model on a micro-batch, with the optimizations that are turned on."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from launcher.planning.execution_plan import ExecutionPlan
from launcher.planning.job_constants import MIN_COMPILED_HIDDEN_SIZE
from launcher.planning.model.architectures import architecture_of
from launcher.recipe.schema.optimizations import Optimization
from launcher.recipe.schema.training import TrainingConfig
from launcher.support.errors import Refusal
from launcher.training.batching.micro_batch import MicroBatch, PaddedBatch, PrefixKeys, content_keys
from launcher.training.batching.token_shard import TokenShard
from launcher.training.distributed.context_parallel import ContextParallelGroup
from launcher.training.distributed.mesh import Mesh
from launcher.training.model.attention import PACKED_ATTENTION, AttentionFunction, PackedAttention, use_attention
from launcher.training.model.compute_copies import needs_compute_copies
from launcher.training.model.context_parallel import ShardedHeadOutput, UlyssesAttention, load_balancing_loss
from launcher.training.model.flash_attention import use_flash_attention_3
from launcher.training.model.fused.lora import FastLoraLinear
from launcher.training.model.fused.registry import FastForwards
from launcher.training.model.llama4 import take_over_temperature
from launcher.training.model.lm_head import AdaptedHeadOutput, ChunkedHeadOutput, HeadOutput, PlainHeadOutput
from launcher.training.model.optimizations import skip_unused_mlp_tokens, usable
from launcher.training.model.recurrent.layers import RecurrentLayers
from launcher.training.model.structure import decoder_blocks
from launcher.training.model.tiling import Tiling
from launcher.training.model.token_selection import select_tokens
from launcher.training.model.trainable_tokens import ROWS
from launcher.training.model.vision.encoder import ImageEncoder

logger = logging.getLogger(__name__)
LossFunction = Callable[[HeadOutput, MicroBatch], torch.Tensor]


def _has_dropout(network: Any) -> bool:
    """Return whether the text model uses dropout or router jitter.

    The self-check's search for rates to zero is wider on purpose. Here a false match would turn off prefix sharing.
    """
    settings = network.config.get_text_config().to_dict()
    in_config = any(value for key, value in settings.items() if key.endswith(("dropout", "jitter_noise")))
    return in_config or any(isinstance(module, nn.Dropout) and module.p for module in network.get_decoder().modules())


def _has_attention_dropout(config: Any) -> bool:
    return bool(getattr(config, "attention_dropout", 0) or getattr(config, "dropout", 0))


def _no_aux_loss_error(network: Any) -> Refusal:
    model_type = network.config.get_text_config().model_type
    return Refusal(f"recipes.training.router_aux_loss: {model_type} has no such loss. Remove it.")


class ModelWrapper(nn.Module):
    """The root module. It computes the loss inside its forward pass, while FSDP has the LM head's weight gathered."""

    def __init__(
        self,
        network: Any,
        plan: ExecutionPlan,
        training: TrainingConfig,
        mesh: Mesh,
        image_encoder: ImageEncoder | None = None,
    ) -> None:
        super().__init__()
        router_aux_loss = training.router_aux_loss
        self.network = network
        self.image_encoder = image_encoder  # Only in a job with pictures.
        self.prefix_keys: PrefixKeys = image_encoder.family.prefix_keys if image_encoder else content_keys
        self.dtype: torch.dtype = getattr(torch, plan.dtype)
        self.chunk_tokens = plan.logit_chunk_tokens
        config = network.config.get_text_config()
        self._soft_cap = getattr(config, "final_logit_softcapping", None)
        self._plain_attention = config._attn_implementation
        self._requires_aux_loss = router_aux_loss
        self._aux_loss_weight = 0.0
        if router_aux_loss or getattr(config, "output_router_logits", False):
            self._aux_loss_weight = getattr(network, "router_aux_loss_coef", 0.0)
            if router_aux_loss and not self._aux_loss_weight:
                raise _no_aux_loss_error(network)
        architecture = architecture_of(config.to_dict())
        self._compiles_blocks = training.compile
        self._fast_forwards = FastForwards(network.get_decoder() if image_encoder else network)
        available = set(Optimization) - self._fast_forwards.without_modules
        if not needs_compute_copies(network, plan):
            available.remove(Optimization.COMPUTE_COPIES)
        self.tiling = Tiling(network)
        if not (plan.tiled_mlp and self.tiling.has_mlps):
            available.remove(Optimization.TILED_MLP)
        if not plan.activation_offload:
            available.remove(Optimization.ACTIVATION_OFFLOAD)
        self._cp_group = ContextParallelGroup(mesh)
        if plan.context_parallel == 1:
            available.remove(Optimization.CONTEXT_PARALLEL)
        if not (image_encoder and image_encoder.can_cache):
            available.remove(Optimization.IMAGE_CACHE)
        if not architecture.known:
            available.remove(Optimization.CHUNKED_LOSS)
        # The load-balancing loss counts a token as often as it occurs, and dropout is drawn for each occurrence.
        if not plan.share_prefixes or self._aux_loss_weight or _has_dropout(network):
            available.remove(Optimization.SHARED_PREFIXES)
        if _has_attention_dropout(config):
            available.remove(Optimization.FLASH_ATTENTION_3)
        self.is_recurrent = architecture.recurrent
        self.recurrent_layers = None
        self._disabled_by_recipe = frozenset(map(Optimization, training.disabled_optimizations))
        if self.is_recurrent:
            wants_kernel = Optimization.SCAN_KERNEL in usable(available - self._disabled_by_recipe)
            self.recurrent_layers = RecurrentLayers.find(network, self.dtype, wants_kernel=wants_kernel)
        if not self.recurrent_layers:  # Whether the kernel runs does not count, as each rank falls back by itself.
            available.remove(Optimization.SCAN_KERNEL)
        if architecture.packs and (self.recurrent_layers or not self.is_recurrent):
            skip_unused_mlp_tokens(list(decoder_blocks(network).values())[-1])
            take_over_temperature(network, PACKED_ATTENTION)
        else:
            available.remove(Optimization.PACKING)
            logger.warning("%s runs one example per micro-batch: packing may not be exact for it.", config.model_type)
        self.applicable = usable(available)  # To this model, whatever the recipe says.
        self.available = usable(self.applicable - self._disabled_by_recipe)
        self.disable([])

    def _set_optimizations(self, optimizations: Iterable[Optimization]) -> None:
        self.optimizations = usable(optimizations)
        config = self.network.config.get_text_config()
        config._attn_implementation = PACKED_ATTENTION if self.packs else self._plain_attention
        self.tiling.remove()
        self._fast_forwards.use(self.optimizations)
        if self.uses(Optimization.TILED_MLP):
            self.tiling.install()
        if self.recurrent_layers:
            self.recurrent_layers.wants_kernel = self.uses(Optimization.SCAN_KERNEL)
        if self.image_encoder:
            self.image_encoder.uses_cache = self.uses(Optimization.IMAGE_CACHE)
        use_flash_attention_3(self.uses(Optimization.FLASH_ATTENTION_3))
        for module in self.network.modules():
            if isinstance(module, FastLoraLinear):
                module.fast = self.uses(Optimization.LORA_LAYERS)

    def disable(self, names: Iterable[str]) -> None:
        """Use all available optimizations except these, and those that require them."""
        self.disabled = self._disabled_by_recipe | frozenset(map(Optimization, names))
        self._set_optimizations(self.available - self.disabled)

    @contextmanager
    def using(self, optimizations: Iterable[Optimization]) -> Iterator[None]:
        """Use only these optimizations in the block. With none, the model runs as in plain transformers and PEFT."""
        previous = self.optimizations
        self._set_optimizations(optimizations)
        try:
            yield
        finally:
            self._set_optimizations(previous)

    def uses(self, optimization: Optimization) -> bool:
        return optimization in self.optimizations

    @property
    def packs(self) -> bool:
        return self.uses(Optimization.PACKING)

    @property
    def cp_group(self) -> ContextParallelGroup | None:
        """The ranks that divide each micro-batch's tokens, or None if this one runs all of them."""
        return self._cp_group if self.uses(Optimization.CONTEXT_PARALLEL) else None

    def compiles(self, device: torch.device, *, backward: bool) -> bool:
        """Tell whether a micro-batch should run compiled: the whole blocks if the recipe asks, or else fused/."""
        if not self.uses(Optimization.COMPILE):
            return False
        if self._compiles_blocks:
            return backward
        return device.type == "cuda" and self.network.config.get_text_config().hidden_size >= MIN_COMPILED_HIDDEN_SIZE

    def enable_activation_checkpointing(self, layers: int | None = None) -> None:
        """Checkpoint the first `layers`, or all. The first are recomputed last, when the others' memory is free."""
        self.network.activation_checkpointing_enable({"use_reentrant": False})
        self.network.disable_input_require_grads()  # Only reentrant checkpointing needs that.
        if layers is not None:
            used = [block for block in decoder_blocks(self.network).values() if not next(block.parameters()).is_meta]
            for block in used[layers:]:
                block.gradient_checkpointing = False  # type: ignore[assignment]

    def _run_network(self, batch: MicroBatch | PaddedBatch, shard: TokenShard | None) -> Any:
        if not self.image_encoder:
            return self._run_text_model(batch, shard)
        family = self.image_encoder.family
        packed = isinstance(batch, MicroBatch)
        rows, columns = (1, sum((shard or batch).lengths)) if isinstance(batch, MicroBatch) else batch.ids.shape
        images = self.image_encoder.batch(batch.sequences, batch.token_indices, (rows, columns))
        if shard:
            start = shard.group.rank * len(shard.ids)
            images = replace(images, own_tokens=slice(start, start + len(shard.ids)))
        inputs = family.model_inputs(images, packed=packed)
        with family.with_features(images, packed=packed):
            return self._run_text_model(batch, shard, partial(family.packed_attention, batch=images), **inputs)

    def _run_text_model(
        self,
        batch: MicroBatch | PaddedBatch,
        shard: TokenShard | None,
        adapt_attention: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> Any:
        options["use_cache"] = False
        if self._aux_loss_weight:
            options["output_router_logits"] = True
        if isinstance(batch, PaddedBatch):
            # Attention is faster without a mask, and needs none. The load-balancing loss needs it to skip the padding.
            if self._aux_loss_weight and batch.attention_mask is not None:
                options["attention_mask"] = batch.attention_mask
            return self.network(input_ids=batch.ids, **options)
        own = shard or batch
        packed = PackedAttention(own.lengths, own.paths, varlen=self.uses(Optimization.VARLEN_ATTENTION))
        if adapt_attention:
            packed = adapt_attention(packed)
        attention: AttentionFunction = UlyssesAttention(packed, shard) if shard else packed
        if self.recurrent_layers:
            options |= self.recurrent_layers.options(batch)
        skips_tokens = self.uses(Optimization.LAST_MLP_AT_LABELS) and len(own.output_indices) < len(own.ids)
        options.setdefault("position_ids", own.positions[None])
        with use_attention(attention, own.output_indices if skips_tokens else None):
            return self.network(input_ids=own.ids[None], **options)

    def _run(self, batch: MicroBatch, shard: TokenShard | None) -> tuple[HeadOutput, Any]:
        """Return the LM head's output at this rank's labels, and the network's own output."""
        inputs = batch if self.packs else batch.padded()
        logit_indices = (shard or inputs).logit_indices
        labels = batch.labels[shard.labels] if shard else batch.labels
        if not self.uses(Optimization.CHUNKED_LOSS):
            output = self._run_network(inputs, shard)
            logits = output.logits.flatten(0, 1)[logit_indices]
            return PlainHeadOutput(shard.to_own_labels(logits) if shard else logits, labels), output
        lm_head = self.network.get_output_embeddings()
        hidden = []

        def capture_hidden(_: nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
            states = select_tokens(arguments[0].flatten(0, 1)[None], logit_indices)[0]
            hidden.append(shard.to_own_labels(states) if shard else states)
            return arguments[0].detach()[:, :0]  # So the LM head itself computes nothing.

        with lm_head.register_forward_pre_hook(capture_hidden):
            output = self._run_network(inputs, shard)
        fused = batch.ids.is_cuda and self.compiles(batch.ids.device, backward=torch.is_grad_enabled())
        head = ChunkedHeadOutput(
            hidden[0], lm_head.weight, labels, self._soft_cap, self.chunk_tokens, self.dtype, fused=fused
        )
        if isinstance(lm_head, LoraLayer) or hasattr(lm_head, ROWS):
            return AdaptedHeadOutput(**vars(head), layer=lm_head), output
        return head, output

    def forward(self, batch: MicroBatch, loss_function: LossFunction) -> torch.Tensor:
        # A dummy batch is not divided: ranks run it on their own, after an error for example.
        shard = TokenShard(batch, self.cp_group) if self.cp_group and batch.examples else None
        mixed_precision = self.dtype != torch.float32
        # Autocast's cache would keep a second copy of every trainable weight until the forward pass ends.
        with torch.autocast(batch.ids.device.type, self.dtype, enabled=mixed_precision, cache_enabled=False):
            head_output, output = self._run(batch, shard)
        if shard:
            head_output = ShardedHeadOutput(head_output, shard.labels, len(batch.labels), shard.group, batch.ids.device)
        loss = loss_function(head_output, batch)
        has_aux_loss = torch.is_tensor(getattr(output, "aux_loss", None))
        if self._requires_aux_loss and not has_aux_loss:
            raise _no_aux_loss_error(self.network)
        if self.training and has_aux_loss:
            aux_loss = output.aux_loss
            if shard:
                aux_loss = load_balancing_loss(output.router_logits, self.network.num_experts_per_tok, shard)
            loss = loss + self._aux_loss_weight * aux_loss * (len(batch.labels) if batch.examples else 0)
        return loss

    def trainable_parameters(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.network.named_parameters() if weight.requires_grad}
