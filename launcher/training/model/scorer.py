"""A transformers model, run on a packed micro-batch."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from launcher.planning.architectures import architecture_of
from launcher.planning.choices import Choices
from launcher.support.errors import Refusal
from launcher.training.batches import MicroBatch
from launcher.training.model.attention import PACKED_ATTENTION, Runs, attending
from launcher.training.model.copies import copies_at
from launcher.training.model.last_block import skip_unread_places
from launcher.training.model.parts import blocks_of
from launcher.training.model.scores import ChunkedScores, PlainScores, Scores

logger = logging.getLogger(__name__)
LossOf = Callable[[Scores, MicroBatch], torch.Tensor]


def _has_dropout(network: Any) -> bool:
    settings = network.config.get_text_config().to_dict()
    in_config = any(value for key, value in settings.items() if key.endswith(("dropout", "jitter_noise")))
    return in_config or any(isinstance(module, nn.Dropout) and module.p for module in network.get_decoder().modules())


class Scorer(nn.Module):
    """The root module. The loss is made inside its forward pass, where FSDP has the head's weight at hand."""

    def __init__(self, network: Any, choices: Choices, router_aux_loss: bool) -> None:
        super().__init__()
        self.network = network
        self.dtype: torch.dtype = getattr(torch, choices.dtype)
        self._chunk_tokens = choices.logit_chunk_tokens
        config = network.config.get_text_config()
        self._architecture = architecture_of(config.to_dict())
        self._soft_cap = getattr(config, "final_logit_softcapping", None)
        self._aux_weight = 0.0
        if router_aux_loss or getattr(config, "output_router_logits", False):
            self._aux_weight = getattr(network, "router_aux_loss_coef", 0.0)
            if router_aux_loss and not self._aux_weight:
                raise Refusal(f"recipes.training.router_aux_loss: {config.model_type} has no such loss. Remove it.")
        # The balancing loss counts each token as often as it occurs, and dropout draws for each occurrence.
        self.may_share = self.packs and not self._aux_weight and not _has_dropout(network)
        if self.packs:
            config._attn_implementation = PACKED_ATTENTION
            skip_unread_places(list(blocks_of(network).values())[-1])
        else:
            logger.warning("%s takes one example a pass: packing is not known to be exact for it.", config.model_type)

    @property
    def packs(self) -> bool:
        return self._architecture.packs

    def turn_on_checkpointing(self, layers: int | None = None) -> None:
        """For the first `layers`, or all. They are the last to be recomputed, when the others' memory is free."""
        self.network.activation_checkpointing_enable({"use_reentrant": False})
        self.network.disable_input_require_grads()  # Only reentrant checkpointing needs that.
        used = [block for block in blocks_of(self.network).values() if not next(block.parameters()).is_meta]
        for block in used[layers:] if layers is not None else ():
            block.gradient_checkpointing = False  # type: ignore[assignment]

    def _run(self, batch: MicroBatch) -> tuple[Scores, Any]:
        inputs = {"input_ids": batch.ids[None], "position_ids": batch.positions[None], "use_cache": False}
        if self._aux_weight:
            inputs["output_router_logits"] = True
        if not self._architecture.known:
            output = self.network(input_ids=inputs["input_ids"], use_cache=False)
            return PlainScores(output.logits[0, batch.label_inputs], batch.labels), output
        head, seen = self.network.get_output_embeddings(), []

        def divert(_: nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
            seen.append(copies_at(arguments[0], batch.label_inputs)[0])
            return arguments[0].detach()[:, :0]  # So the head itself computes nothing.

        read_places = batch.read_places if len(batch.read_places) < len(batch.ids) else None
        with head.register_forward_pre_hook(divert), attending(Runs(batch.lengths, batch.paths), read_places):
            output = self.network(**inputs)
        return ChunkedScores(seen[0], head.weight, batch.labels, self._soft_cap, self._chunk_tokens, self.dtype), output

    def forward(self, batch: MicroBatch, loss_of: LossOf) -> torch.Tensor:
        device_type, mixed = batch.ids.device.type, self.dtype != torch.float32
        # The cache would keep a second copy of every trained weight until the pass ends.
        with torch.autocast(device_type, self.dtype, enabled=mixed, cache_enabled=False):
            scores, output = self._run(batch)
        loss = loss_of(scores, batch)
        if self.training and getattr(output, "aux_loss", None) is not None:
            loss = loss + self._aux_weight * output.aux_loss * (len(batch.labels) if batch.examples else 0)
        return loss

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.network.named_parameters() if weight.requires_grad}
